"""Threads, blocks and branches."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace

from xdsl.ir import Region

from boxlift.dialects import gpu, scf
from boxlift.hopper.elements import Element
from boxlift.language.builder import emit, entered, nested_scope, pure
from boxlift.language.values import Value


def thread_index() -> Value:
    return Value(pure("thread", gpu.ThreadIdOp), Element.I64).cast(Element.U32)


def block_index() -> Value:
    return Value(pure("block", gpu.BlockIdOp), Element.I64).cast(Element.U32)


def sync_threads() -> None:
    """Waits for every thread of the block, and orders their ordinary memory accesses."""
    emit(gpu.BarrierOp())


@contextmanager
def when(condition: Value | bool) -> Iterator[None]:
    """Runs the body in the threads where the condition holds. `True` needs no branch."""
    if not isinstance(condition, Value):
        assert condition, "Python cannot skip the body of a `with`"
        yield
        return
    with entered(nested_scope()) as body:
        yield
        emit(scf.YieldOp())
    emit(scf.IfOp(condition.ssa, [], Region(body)))


def either(condition: Value | bool, if_true: Callable[[], Value], if_false: Callable[[], Value]) -> Value:
    """Unlike `select`, runs only the side that is chosen."""
    if not isinstance(condition, Value):
        return if_true() if condition else if_false()
    regions = []
    for side in if_true, if_false:
        with entered(nested_scope()) as body:
            value = side()
            emit(scf.YieldOp(value.ssa))
        regions.append(Region(body))
    return replace(
        value, ssa=emit(scf.IfOp(condition.ssa, [value.ssa.type], regions[0], regions[1])).results[0]
    )
