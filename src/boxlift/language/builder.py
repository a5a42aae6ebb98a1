"""Where ops go while a kernel's Python runs, and the line that each one comes from."""

import os
import sys
from collections import ChainMap
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from functools import lru_cache
from types import FrameType
from typing import TypeVar

from xdsl.dialects.builtin import FileLineColLoc, IntAttr, StringAttr
from xdsl.ir import Block, Operation, SSAValue

from boxlift.dialects.diagnostics import Diagnostic, InvalidProgram, Place
from boxlift.errors import InputError

OpT = TypeVar("OpT", bound=Operation)

_LANGUAGE_FOLDER = os.path.dirname(__file__) + os.sep


@dataclass(eq=False)
class Cell:
    """What a mutable thing holds at the point that the trace has reached."""

    ssa: SSAValue


@dataclass(eq=False)
class Scope:
    threads: range
    """Those of the block that may be here: all, or the warps of a role."""
    barrier: int = 0
    """The named barrier at which they meet."""
    opened_at: Place | None = None
    block: Block = field(default_factory=Block)
    known: ChainMap[Hashable, SSAValue] = field(default_factory=ChainMap)
    """Results of the pure ops in this block and in those around it."""
    cells: list[Cell] = field(default_factory=list)
    """Those that were made in this block and in those around it."""


@dataclass(eq=False)
class Builder:
    """The state of one kernel while it is traced."""

    threads: int
    cluster: int
    checking: bool
    """Whether to look for mistakes that are slow to find. The built-in kernels have tests instead."""
    scopes: list[Scope] = field(default_factory=list)
    shared_in_use: int = 0
    shared_bytes: int = 0
    barrier_count: int = 0
    roles: dict[range, int] = field(default_factory=dict)
    """The named barrier of each set of threads."""
    sets_registers: bool = False

    @property
    def scope(self) -> Scope:
        return self.scopes[-1]

    def open(self) -> Scope:
        outer = self.scope
        scope = Scope(
            outer.threads, outer.barrier, _place(), Block(), outer.known.new_child(), [*outer.cells]
        )
        self.scopes.append(scope)
        return scope

    def close(self, scope: Scope) -> None:
        if (innermost := self.scopes.pop()) is not scope:
            message = "this loop was left early, which a kernel's loop cannot be: give it other bounds"
            raise InvalidProgram(Diagnostic(innermost.opened_at, message))


_builder: ContextVar[Builder] = ContextVar("boxlift_builder")


def current() -> Builder:
    try:
        return _builder.get()
    except LookupError:
        raise InputError(
            "boxlift.language can be used only inside a function decorated with `kernel`"
        ) from None


@contextmanager
def entered(builder: Builder, scope: Scope) -> Iterator[None]:
    token = _builder.set(builder)
    builder.scopes.append(scope)
    try:
        yield
        builder.close(scope)
    finally:
        _builder.reset(token)


def emit(op: OpT) -> OpT:
    builder = current()
    if builder.checking:
        for operand in op.operands:
            _require_in_scope(builder, operand)
    builder.scope.block.add_op(located(op))
    return op


def _require_in_scope(builder: Builder, value: SSAValue) -> None:
    block = value.owner if isinstance(value.owner, Block) else value.owner.parent
    if not any(scope.block is block for scope in builder.scopes):
        raise mistake(
            "this uses a value that was made inside a loop or branch that has ended, or in another kernel; "
            "carry it out in a `Variable` that is made before"
        )


def pure(key: Hashable, make: Callable[[], Operation]) -> SSAValue:
    """The result of an op without effects, which is emitted only if no op with that key is in scope."""
    known = current().scope.known
    if key not in known:
        known[key] = emit(make()).results[0]
    return known[key]


def mistake(message: str, line: int | None = None) -> InvalidProgram:
    """An error at the author's current line, or at another of that file."""
    place = _place()
    return InvalidProgram(Diagnostic(Place(place.file, line or place.line, place.column), message))


def author_frame() -> FrameType:
    """That of the nearest caller that is not part of the language."""
    frame = sys._getframe(1)
    while frame.f_back and (
        frame.f_code.co_filename.startswith(_LANGUAGE_FOLDER)
        or frame.f_globals.get("__name__") == "contextlib"
    ):
        frame = frame.f_back
    return frame


def located(op: OpT) -> OpT:
    frame = author_frame()
    op.location = location(frame.f_code.co_filename, frame.f_lineno)
    return op


@lru_cache(maxsize=4096)
def location(file: str, line: int) -> FileLineColLoc:
    return FileLineColLoc(StringAttr(file), IntAttr(line), IntAttr(1))


def _place() -> Place:
    frame = author_frame()
    return Place(frame.f_code.co_filename, frame.f_lineno, 1)
