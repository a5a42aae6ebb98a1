"""Where ops go while a kernel's Python runs, and the line that each one comes from."""

import os
import sys
from collections import ChainMap
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from functools import lru_cache
from typing import TypeVar

from xdsl.dialects.builtin import FileLineColLoc, IntAttr, StringAttr
from xdsl.ir import Block, Operation, SSAValue

OpT = TypeVar("OpT", bound=Operation)

_LANGUAGE_FOLDER = os.path.dirname(__file__) + os.sep


@dataclass(frozen=True)
class Scope:
    block: Block
    known: ChainMap[Hashable, SSAValue] = field(default_factory=ChainMap)
    """Results of the pure ops in this block and in those around it."""


_scope: ContextVar[Scope] = ContextVar("boxlift_scope")


@contextmanager
def entered(scope: Scope) -> Iterator[Block]:
    token = _scope.set(scope)
    try:
        yield scope.block
    finally:
        _scope.reset(token)


def nested_scope() -> Scope:
    return Scope(Block(), _scope.get().known.new_child())


def emit(op: OpT) -> OpT:
    _scope.get().block.add_op(located(op))
    return op


def pure(key: Hashable, make: Callable[[], Operation]) -> SSAValue:
    """The result of an op without effects, which is emitted only if no op with that key is in scope."""
    known = _scope.get().known
    if key not in known:
        known[key] = emit(make()).results[0]
    return known[key]


def located(op: OpT) -> OpT:
    """Gives an op the line of the nearest caller that is not part of the language."""
    frame = sys._getframe(1)
    while frame.f_back and (
        frame.f_code.co_filename.startswith(_LANGUAGE_FOLDER)
        or frame.f_globals.get("__name__") == "contextlib"
    ):
        frame = frame.f_back
    op.location = _location(frame.f_code.co_filename, frame.f_lineno)
    return op


@lru_cache(maxsize=4096)
def _location(file: str, line: int) -> FileLineColLoc:
    return FileLineColLoc(StringAttr(file), IntAttr(line), IntAttr(1))
