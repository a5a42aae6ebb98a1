"""Finds Python that would trace to something other than it says.

The body of a kernel's loop or branch runs exactly once, while the kernel is built. So it cannot jump, and a
Python name cannot carry a value into the next iteration or out of the branch.
"""

import ast
import linecache
from collections.abc import Iterable, Iterator
from functools import lru_cache
from numbers import Number

from boxlift.language.builder import author_frame, current, mistake
from boxlift.language.values import Value

_FUNCTIONS = (ast.FunctionDef, ast.Lambda)


class Body:
    """Made as the author's `for` or `with` starts. At a bare prompt, with no source, it is blind."""

    def __init__(self, kind: type[ast.For] | type[ast.With]) -> None:
        self._statement: ast.For | ast.With | None = None
        self._function: ast.FunctionDef | None = None
        if not current().checking:
            return
        self._frame = frame = author_frame()
        source = "".join(linecache.getlines(frame.f_code.co_filename, frame.f_globals))
        self._statement, self._function = _headers(source).get((kind, frame.f_lineno), (None, None))
        if self._statement is None:
            return
        self._before = dict(frame.f_locals)
        for jump in _jumps(self._statement.body):
            if kind is ast.With or not isinstance(jump, ast.Continue):
                raise mistake(
                    f"`{type(jump).__name__.lower()}` cannot leave a kernel's loop or branch: "
                    "put what it would skip under `when`",
                    jump.lineno,
                )

    def end(self) -> None:
        statement = self._statement
        if statement is None or self._function is None:
            return
        if isinstance(statement, ast.For):
            later, goal = _names([statement.target, *statement.body]), "into the next iteration"
        else:
            names = _names(self._function.body)
            later, goal = (n for n in names if n.lineno > (statement.end_lineno or 0)), "out of the branch"
        first_mentions: dict[str, ast.Name] = {}
        for node in later:
            first_mentions.setdefault(node.id, node)
        for name, value in self._frame.f_locals.items():
            old, mention = self._before.get(name), first_mentions.get(name)
            is_read = mention is not None and isinstance(mention.ctx, ast.Load)
            if is_read and old is not value and isinstance(old, Value | Number):
                stores = (n for n in _names(statement.body) if n.id == name and isinstance(n.ctx, ast.Store))
                raise mistake(
                    f"assigning to `{name}` cannot carry a value {goal}: make it a `Variable`, "
                    f"and assign to `{name}.value`",
                    next(stores, statement).lineno,
                )


@lru_cache(maxsize=16)
def _headers(source: str) -> dict[tuple[type, int], tuple[ast.For | ast.With, ast.FunctionDef]]:
    """Each `for` and `with` under the lines of its header, with the function that it is in."""
    found: dict[tuple[type, int], tuple[ast.For | ast.With, ast.FunctionDef]] = {}
    for function in ast.walk(ast.parse(source)):
        for node in ast.walk(function) if isinstance(function, ast.FunctionDef) else ():
            if isinstance(node, ast.For | ast.With) and isinstance(function, ast.FunctionDef):
                for line in range(node.lineno, max(node.body[0].lineno, node.lineno + 1)):
                    found[type(node), line] = node, function
    return found


def _jumps(nodes: Iterable[ast.AST]) -> Iterator[ast.Return | ast.Break | ast.Continue]:
    """Those that leave these statements."""
    for node in nodes:
        if isinstance(node, ast.Return | ast.Break | ast.Continue):
            yield node
        elif not isinstance(node, _FUNCTIONS):
            is_loop = isinstance(node, ast.For | ast.While)
            inner = _jumps(ast.iter_child_nodes(node))
            yield from (jump for jump in inner if isinstance(jump, ast.Return) or not is_loop)


def _names(nodes: Iterable[ast.AST]) -> Iterator[ast.Name]:
    """In the order in which Python reads and writes them."""
    for node in nodes:
        if isinstance(node, ast.Name):
            yield node
        elif isinstance(node, ast.Assign):
            yield from _names([node.value, *node.targets])
        elif isinstance(node, ast.AugAssign) and isinstance(node.target, ast.Name):
            yield ast.copy_location(ast.Name(node.target.id, ast.Load()), node)
            yield from _names([node.value, node.target])
        elif isinstance(node, ast.ListComp | ast.SetComp | ast.DictComp | ast.GeneratorExp):
            own = {name.id for loop in node.generators for name in _names([loop.target])}
            yield from (name for name in _names(ast.iter_child_nodes(node)) if name.id not in own)
        elif not isinstance(node, _FUNCTIONS):
            yield from _names(ast.iter_child_nodes(node))
