"""Threads, blocks and branches."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace

from xdsl.ir import Region

from boxlift.dialects import gpu, scf
from boxlift.hopper.elements import Element
from boxlift.hopper.limits import WARP_THREADS
from boxlift.language.builder import emit, entered, nested_scope, pure
from boxlift.language.values import Value, concatenate, constant


def thread_index() -> Value:
    return Value(pure("thread", gpu.ThreadIdOp), Element.I64).cast(Element.U32)


def block_index() -> Value:
    return Value(pure("block", gpu.BlockIdOp), Element.I64).cast(Element.U32)


def sync_threads() -> None:
    """Waits for every thread of the block, and orders their ordinary memory accesses."""
    emit(gpu.BarrierOp())


def butterfly(vector: Value, lane_mask: int) -> Value:
    """Trades 32- or 64-bit elements with the lane `lane ^ lane_mask`. The whole warp takes part."""
    mask, width = (constant(number, Element.I32).ssa for number in (lane_mask, WARP_THREADS))

    def traded(word: Value) -> Value:
        return replace(word, ssa=emit(gpu.ShuffleOp("xor", word.ssa, mask, width)).result).broadcast(1)

    words = vector.bitcast(Element.I32)
    return concatenate([traded(words[i]) for i in range(words.lanes or 0)]).bitcast(vector.element)


def loop(
    start: Value,
    stop: Value,
    initial: Sequence[Value],
    body: Callable[[Value, Sequence[Value]], Sequence[Value]],
) -> list[Value]:
    """Calls `body(i, values)` for `start <= i < stop`, each time with what it returned the time before."""
    with entered(nested_scope()) as block:
        counter, *carried = (
            replace(value, ssa=block.insert_arg(value.ssa.type, place))
            for place, value in enumerate([start, *initial])
        )
        emit(scf.YieldOp(*(value.ssa for value in body(counter, carried))))
    op = emit(
        scf.ForOp(start.ssa, stop.ssa, start.like(1).ssa, [value.ssa for value in initial], Region(block))
    )
    return [replace(value, ssa=result) for value, result in zip(initial, op.results, strict=True)]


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
