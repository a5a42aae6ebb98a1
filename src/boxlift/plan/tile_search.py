"""The shape of a tile, and how much of it each thread holds."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from boxlift.hopper import limits
from boxlift.plan import bits
from boxlift.plan.layouts import Tile
from boxlift.plan.methods import Access

THREADS = 128
THREAD_OPERAND_BYTES = 64
"""Of the widest operand in one thread: four 16-byte accesses in flight."""
THREAD_TOTAL_BYTES = 256
"""Of all operands in one thread, which keeps a tile within 32 KiB and a thread near 64 registers."""
THREAD_INSTRUCTIONS = 2048
"""Unrolling stops where a thread's arithmetic would pass this."""
MICROTILE_ELEMENTS = 32
"""What a thread may hold so that both sides of a transpose get wide accesses."""
ROOMY_TILE_BYTES = 72 * 1024
"""The most with which three blocks still share an SM."""


@dataclass(frozen=True)
class Tiling:
    tile: Tile
    vectors: dict[int, int]
    """For an axis, how many neighbours along it one thread holds."""
    threads: int


def search_tile(accesses: Sequence[Access], through_tma: Sequence[bool], cost: int) -> Tiling:
    """`cost` is roughly the instructions spent on one element."""
    shape = accesses[0].view.shape
    ceilings = [bits.round_up(size) for size in shape]
    streams = [access for access in accesses if access.crosswise or not access.broadcast]
    sizes = [access.view.element.bytes for access in streams]
    unroll = bits.round_down(THREAD_INSTRUCTIONS // max(cost, 1))
    per_thread = bits.round_down(min(THREAD_OPERAND_BYTES // max(sizes), THREAD_TOTAL_BYTES // sum(sizes)))
    per_thread = min(per_thread, unroll)

    vectors = _widest_vectors(streams, ceilings)
    if any(access.crosswise for access in accesses):
        roomy = min(MICROTILE_ELEMENTS, unroll, 2 * per_thread)
        _shrink(vectors, max(per_thread, roomy))
    else:
        # When every stream is misaligned, narrow accesses coalesce better than a vector read in pieces.
        widths = (
            limits.MAX_ACCESS_BYTES if tma else access.pointer_width
            for access, tma in zip(accesses, through_tma, strict=True)
            if not access.broadcast
        )
        _shrink(vectors, max(widths))

    tile = [vectors.get(axis, 1) for axis in range(len(shape))]
    for access, tma in zip(accesses, through_tma, strict=True):
        if tma and access.axes:
            row = limits.TMA_UNIT_BYTES // access.view.element.bytes
            tile[access.axes[-1]] = max(tile[access.axes[-1]], row)
    elements = THREADS * max(per_thread, math.prod(vectors.values()))
    # Going past one box on an axis comes last: a squarer tile takes fewer copies and reuses broadcasts.
    _grow(tile, streams, [min(ceiling, limits.MAX_BOX_DIM) for ceiling in ceilings], elements)
    _grow(tile, streams, ceilings, elements)
    if any(access.crosswise for access in accesses) and _has_short_runs(tile, streams):
        # Rows shorter than the banks collide. Twice the threads may mend that.
        larger = list(tile)
        _grow(larger, streams, ceilings, 2 * elements)
        if not _has_short_runs(larger, streams) and math.prod(larger) * sum(sizes) <= ROOMY_TILE_BYTES:
            tile = larger
    threads = max(THREADS, math.prod(tile) // max(elements // THREADS, MICROTILE_ELEMENTS))
    return Tiling(Tile(tuple(tile)), vectors, threads)


def _widest_vectors(streams: Sequence[Access], ceilings: Sequence[int]) -> dict[int, int]:
    """On each stream's innermost axis, what one access of the widest type there can move."""
    vectors: dict[int, int] = {}
    for access in streams:
        for axis in access.axes[-1:]:
            width = limits.MAX_ACCESS_BYTES // access.view.element.bytes
            vectors[axis] = min(vectors.get(axis, ceilings[axis]), width)
    return vectors


def _shrink(vectors: dict[int, int], elements: int) -> None:
    """Halves the longest vector until they fit. The transposed side is the last to give way."""
    while math.prod(vectors.values()) > elements:
        vectors[max(vectors, key=lambda axis: (vectors[axis], axis))] //= 2


def _grow(tile: list[int], streams: Sequence[Access], ceilings: Sequence[int], elements: int) -> None:
    """Doubles the tile, each time for the stream whose contiguous runs in it are the shortest."""
    while math.prod(tile) < elements:
        wishes = [
            (_run_bytes(access, tile), -open_axes[-1])
            for access in streams
            if (open_axes := [axis for axis in access.axes if tile[axis] < ceilings[axis]])
        ]
        if not wishes:
            return
        tile[-min(wishes)[1]] *= 2


def _has_short_runs(tile: Sequence[int], streams: Sequence[Access]) -> bool:
    return any(_run_bytes(access, tile) < limits.SHARED_BANKS * limits.BANK_BYTES for access in streams)


def _run_bytes(access: Access, tile: Sequence[int]) -> int:
    run = access.view.element.bytes
    for axis in reversed(access.axes):
        run *= tile[axis]
        if tile[axis] < access.view.shape[axis]:
            break
    return run
