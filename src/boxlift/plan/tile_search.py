"""The shape of a tile, and how much of it each thread holds."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from boxlift.hopper import limits
from boxlift.plan import bits
from boxlift.plan.layouts import BANK_ROW_BYTES, Tile
from boxlift.plan.methods import Access
from boxlift.plan.nest import Nest
from boxlift.plan.sizes import Varying, ceiling, covering, typical

THREADS = 128
MAX_THREADS = 512
FEW_ROWS = 8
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


def search_tile(nest: Nest, accesses: Sequence[Access], through_tma: Sequence[bool]) -> Tiling:
    streams = [access for access in accesses if access.crosswise or not access.broadcast]
    streams = streams or [access for access in accesses if not access.per_row] or list(accesses)
    sizes = [access.view.element.bytes for access in streams]
    unroll = bits.round_down(THREAD_INSTRUCTIONS // max(nest.formula.cost, 1))
    per_thread = bits.round_down(min(THREAD_OPERAND_BYTES // max(sizes), THREAD_TOTAL_BYTES // sum(sizes)))
    per_thread = min(per_thread, unroll)
    exchanging = any(access.crosswise for access in accesses)

    ceilings = [ceiling(size) for size in nest.shape]
    vectors = _widest_vectors(streams, ceilings)
    if exchanging:
        roomy = min(MICROTILE_ELEMENTS, unroll, 2 * per_thread)
        _shrink(vectors, max(per_thread, roomy))
    else:
        # When every stream is misaligned, narrow accesses coalesce better than a vector read in pieces.
        widths = (
            limits.MAX_ACCESS_BYTES if tma else access.pointer_width
            for access, tma in zip(accesses, through_tma, strict=True)
            if access in streams
        )
        _shrink(vectors, max(widths))
    per_thread = max(per_thread, math.prod(vectors.values()))

    tile = _least_tile(nest, accesses, through_tma, vectors)
    elements = THREADS * per_thread
    for bounds in _growth_bounds(nest, streams, ceilings):
        _grow(tile, streams, bounds, elements)
    if exchanging and _has_short_runs(tile, streams):
        # Rows shorter than the banks collide. Twice the threads may mend that.
        larger = list(tile)
        _grow(larger, streams, ceilings, 2 * elements)
        if not _has_short_runs(larger, streams) and math.prod(larger) * sum(sizes) <= ROOMY_TILE_BYTES:
            tile = larger
    threads = min(max(THREADS, math.prod(tile) // per_thread), MAX_THREADS)
    return Tiling(Tile(tuple(tile)), vectors, threads)


def _least_tile(
    nest: Nest, accesses: Sequence[Access], through_tma: Sequence[bool], vectors: dict[int, int]
) -> list[int]:
    tile = [vectors.get(axis, 1) for axis in range(len(nest.shape))]
    resident = nest.resident
    for access, tma in zip(accesses, through_tma, strict=True):
        for axis in access.axes[-1:]:
            element_bytes = access.view.element.bytes
            if tma:
                tile[axis] = max(tile[axis], limits.TMA_UNIT_BYTES // element_bytes)
            if resident and not access.broadcast:
                sector = min(limits.SECTOR_BYTES // element_bytes, ceiling(nest.shape[axis]))
                tile[axis] = max(tile[axis], sector)
    for axis in nest.reduced if resident else ():
        tile[axis] = max(tile[axis], covering(nest.shape[axis]))
    return tile


def _growth_bounds(nest: Nest, streams: Sequence[Access], ceilings: Sequence[int]) -> Iterator[list[int]]:
    """Ever wider limits for the tile's extents."""
    # Going past one box on an axis comes late: a squarer tile takes fewer copies and reuses broadcasts.
    boxed = [min(extent, limits.MAX_BOX_DIM) for extent in ceilings]
    if nest.reduced:
        # Few rows to a tile leave more tiles to spread over the chip.
        rows = [FEW_ROWS] * len(boxed)
        for access in streams:
            for axis in access.axes[-1:]:
                rows[axis] = max(rows[axis], BANK_ROW_BYTES // access.view.element.bytes)
        yield [
            extent if axis in nest.reduced else min(extent, rows[axis]) for axis, extent in enumerate(boxed)
        ]
    yield boxed
    yield list(ceilings)
    # A size that was small when the graph was traced may be large later.
    yield [
        MAX_THREADS * THREAD_OPERAND_BYTES if isinstance(size, Varying) else extent
        for size, extent in zip(nest.shape, ceilings, strict=True)
    ]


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
    return any(_run_bytes(access, tile) < BANK_ROW_BYTES for access in streams)


def _run_bytes(access: Access, tile: Sequence[int]) -> int:
    run = access.view.element.bytes
    for axis in reversed(access.axes):
        run *= tile[axis]
        if tile[axis] < typical(access.view.shape[axis]):
            break
    return run
