"""The shape of a tile, and how much of it each thread holds."""

import math
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass

from boxlift.core.elements import Element
from boxlift.core.integers import (
    ceil_div,
    nearest_power_of_2,
    next_power_of_2,
    previous_power_of_2,
    round_up,
)
from boxlift.fusion.buffers import IOTA, View
from boxlift.fusion.mix_order import MixOrderNest
from boxlift.fusion.nest import Nest
from boxlift.fusion.sizes import DynamicSize, any_dynamic, ceiling, covering, hint
from boxlift.layout import BlockShape
from boxlift.layout.shared import BANK_ROW_BYTES
from boxlift.target import Target, limits
from boxlift.templates.accesses import Access, IndexedAccess
from boxlift.templates.tiled.configs import TileConfig
from boxlift.templates.tiled.packing import has_odd_dense_rows
from boxlift.templates.tiled.realignment import MAX_RUN_BYTES, MIN_RUN_BYTES, RUN_BYTES, is_misaligned

THREADS = 128
MAX_THREADS = 512
FEW_ROWS = 8
BOXED_TILE_ROWS = 32
"""About the most rows that a loop's tile takes if it is one box wide."""
THREAD_OPERAND_BYTES = 64
"""What one thread holds of the widest operand: four 16-byte accesses in flight."""
THREAD_TOTAL_BYTES = 256
"""What one thread holds of all operands, which keeps a tile within 32 KiB and a thread near 64 registers."""
THREAD_INSTRUCTIONS = 2048
"""Unrolling stops where a thread's arithmetic would pass this."""
THREAD_ELEMENTS = 64
"""What a thread may hold of misaligned rows. Narrow types take a register for each element too."""
MIN_COSTLY_INSTRUCTIONS = 24
"""An element's arithmetic from which misaligned rows have no instructions to spare."""
MICROTILE_ELEMENTS = 32
"""What a thread may hold so that both sides of a transpose get wide accesses."""
BUSY_BLOCKS_PER_SM = 2
"""A reduction with fewer blocks than this is split, and so is one with too few loads in flight."""
MIN_RESIDENT_BLOCKS = 3
"""A tile grows to avoid bank conflicts only while this many blocks still share an SM."""
REUSING_TILE_BYTES = 64 * 1024
"""How far a tile of whole rows may grow for the sake of reusing what the rows share."""
BYTES_IN_FLIGHT = 32 * 1024
"""What an SM has to be loading at all times to keep an H100's memory busy, as CUB's transform does."""
MAX_OVERHANG = 1 / 8
"""How far the last tile may reach past the end of an axis, as a share of its length."""
MIN_FULLNESS = 4 / 5
"""A tile that is trimmed to less than this part of a power of two takes twice the elements."""


@dataclass(frozen=True)
class Tiling:
    tile: BlockShape
    vectors: dict[int, int]
    """For an axis, how many neighbours along it one thread holds."""
    threads: int
    shared_evenly: tuple[int, ...] = ()
    """The axes on which tiles shrink to an even share of the length, so that the last hardly hangs over."""


def search_tile(
    nest: Nest,
    accesses: Sequence[Access],
    by_tma: Collection[Access],
    config: TileConfig,
    target: Target,
    run: int = 1,
) -> Tiling:
    """Starts from the least legal tile, and doubles it until each thread has its share of work.

    `run` is the least extent along the last axis.
    """
    streams = [access for access in accesses if access.is_streamed]
    streams = streams or [*(access for access in accesses if not access.per_row), computed_stream(nest)]
    sizes = [access.element_bytes for access in streams]
    unroll = previous_power_of_2(THREAD_INSTRUCTIONS // max(nest.expression.cost, 1))
    most_per_thread = previous_power_of_2(THREAD_TOTAL_BYTES // sum(sizes))
    per_thread = min(previous_power_of_2(THREAD_OPERAND_BYTES // max(sizes)), most_per_thread, unroll)
    has_transpose = any(access.is_transposed for access in accesses)
    shifts_rows = not by_tma and not has_transpose and all(map(is_misaligned, streams))
    has_room = run == 1 and per_thread < min(most_per_thread, THREAD_ELEMENTS)
    if has_double_share := shifts_rows and has_room and _repays_double_share(nest):
        per_thread *= 2

    ceilings = [ceiling(size) for size in nest.shape]
    vectors = _widest_vectors(streams, ceilings)
    last = len(nest.shape) - 1
    if run > 1:
        # Lanes lie along the run, so that they need no shuffles. They fill the banks if its rows are aligned.
        aligned = [access.element_bytes for access in by_tma if access.axes[-1:] == (last,)]
        vectors[last] = max(limits.BANK_BYTES // min(aligned, default=limits.BANK_BYTES), 1)
    elif has_transpose:
        # Misaligned rows are free of bank conflicts only in whole vectors, which takes a larger microtile.
        most = MICROTILE_ELEMENTS * (2 if any(map(is_misaligned, streams)) else 1)
        microtile = min(most, unroll, 2 * per_thread)
        _shrink(vectors, max(per_thread, microtile))
    else:
        _shrink(vectors, _aligned_width(streams, by_tma))
    least = math.prod(vectors.values())
    per_thread = max(int(per_thread * config.unroll_factor), least)
    threads = int(THREADS * config.thread_factor)

    tile = _least_tile(nest, accesses, by_tma, vectors)
    tile[last] = max(tile[last], run)
    fullness = _fullness(nest, tile, least)
    usual = nearest_power_of_2(threads * per_thread / fullness)
    if nest.is_persistent and not isinstance(nest, MixOrderNest):
        usual = max(usual, _elements_to_reuse(accesses, tile))
    spread = _elements_to_fill_the_chip(nest, streams, fullness, target)
    elements = min(usual, max(spread, limits.WARP_THREADS * least))
    shared_evenly = _axes_to_share_evenly(nest, streams) if shifts_rows else ()
    all_bounds = list(_growth_bounds(nest, accesses, streams, ceilings, shared_evenly, target))
    for bounds in all_bounds:
        _grow(tile, streams, bounds, elements)
    for axis in () if has_double_share else shared_evenly:
        # Trimming the tile should not leave a thread with less than its share.
        if even_share(nest.shape[axis], tile[axis]) < MIN_FULLNESS * tile[axis] and elements < spread:
            per_thread *= 2
            for bounds in all_bounds:
                _grow(tile, streams, bounds, 2 * elements)
    while has_transpose and elements < usual and _has_short_runs(tile, streams):
        elements *= 2
        _grow(tile, streams, ceilings, elements)
    if has_transpose and _has_short_runs(tile, streams):
        # Rows that are shorter than the banks have conflicts, which a tile for twice the threads may avoid.
        larger = list(tile)
        _grow(larger, streams, ceilings, 2 * elements)
        resident = target.resident_ctas(THREADS, math.prod(larger) * sum(sizes)) // target.multiprocessors
        if not _has_short_runs(larger, streams) and resident >= MIN_RESIDENT_BLOCKS:
            tile = larger
    needed = nearest_power_of_2(math.prod(tile) * fullness / per_thread)
    if isinstance(nest, MixOrderNest):
        # The running results leave a thread no registers for more than its share.
        needed = next_power_of_2(ceil_div(int(math.prod(tile) * fullness), per_thread))
    # A small tile is spread over many threads, unless they would have to meet to reduce its rows.
    threads = max(needed, limits.WARP_THREADS if nest.is_persistent else threads)
    return Tiling(BlockShape(tile), vectors, min(threads, MAX_THREADS), shared_evenly)


def computed_stream(nest: Nest) -> Access:
    """Stands for the values of a nest that streams no tensor, such as a sum of a mask or of random numbers.

    It shapes the tiles and the splits as a tensor of words would.
    """
    axes = tuple(range(len(nest.shape)))
    return Access(View(IOTA, Element.I32, nest.shape, (0,) * len(axes), 0), False, axes, False)


def even_share(size: int, extent: int) -> int:
    """The least extent with which an axis takes no more tiles than with this one."""
    return ceil_div(size, ceil_div(size, extent))


def _repays_double_share(nest: Nest) -> bool:
    """Misaligned rows cost each thread more to set up, which matters where instructions are scarce.

    A loop sets up only once, and its running results leave it no registers for a larger share.
    """
    if nest.reduced:
        return nest.is_persistent and not isinstance(nest, MixOrderNest)
    return nest.expression.cost >= MIN_COSTLY_INSTRUCTIONS


def _axes_to_share_evenly(nest: Nest, streams: Sequence[Access]) -> tuple[int, ...]:
    """The last axis of misaligned rows. Threads take narrow vectors, so a tile can end almost anywhere."""
    last = len(nest.shape) - 1
    if nest.is_persistent or isinstance(nest, MixOrderNest) or isinstance(nest.shape[last], DynamicSize):
        return ()
    return (last,) if all(each.axes[-1] == last for each in streams) else ()


def _aligned_width(streams: Sequence[Access], by_tma: Collection[Access]) -> int:
    """The neighbours that a thread should hold, given that some streams may be misaligned.

    Narrow accesses coalesce better than a vector read in pieces. So all streams go narrow if none can do
    better, or if the others are in shared memory and still fill its banks. Else the misaligned are staged.
    """
    if any(isinstance(access, IndexedAccess) and access.view.accumulates for access in streams):
        # An atomic adds one element, so it coalesces only if neighbouring lanes hold neighbours.
        return 1
    widths = [access.max_vector for access in streams if access not in by_tma]
    if not by_tma and all(map(is_misaligned, streams)):
        # All pass through shared memory, where narrow accesses cost less than shifting a vector into place.
        return min(widths)
    if len(widths) in (0, len(streams)):
        return max(widths, default=limits.MAX_ACCESS_BYTES)
    fills_banks = all(widths[0] * access.element_bytes >= limits.BANK_BYTES for access in streams)
    return widths[0] if fills_banks and len(set(widths)) == 1 else limits.MAX_ACCESS_BYTES


def _fullness(nest: Nest, tile: Sequence[int], vector: int) -> float:
    """The part of a tile that takes registers, when it holds rows whose length is no power of two."""
    if not nest.is_persistent or isinstance(size := nest.shape[axis := nest.reduced[-1]], DynamicSize):
        return 1
    return min(round_up(size, limits.WARP_THREADS * vector) / tile[axis], 1)


def _elements_to_reuse(accesses: Sequence[Access], row: Sequence[int]) -> int:
    """Enough rows that what they all need, such as a norm's weights, is the lesser part of the traffic."""

    def total(group: Iterable[Access]) -> int:
        return sum(math.prod(row[axis] for axis in a.axes) * a.element_bytes for a in group)

    shared = total(access for access in accesses if not access.is_streamed and not access.per_row)
    own = total(access for access in accesses if access.is_streamed) or shared or 1
    rows = min(next_power_of_2(ceil_div(2 * shared, own)), max(REUSING_TILE_BYTES // own, 1))
    return math.prod(row) * previous_power_of_2(rows)


def _elements_to_fill_the_chip(
    nest: Nest, streams: Sequence[Access], fullness: float, target: Target
) -> float:
    """The size of the largest tile with which every SM still gets one."""
    if any_dynamic(nest.shape) or isinstance(nest, MixOrderNest):
        return math.inf
    elements = previous_power_of_2(int(math.prod(nest.shape) / fullness) // target.multiprocessors)
    if loads_rows_at_once(nest, streams):
        rows = _few_rows(nest, streams, target)
        extents = (next_power_of_2(size) for size in nest.shape)
        return max(
            elements, math.prod(n if a in nest.reduced else min(n, rows[a]) for a, n in enumerate(extents))
        )
    # The kernel that finishes a split reduction is not split again, so smaller tiles would only add steps.
    return math.inf if any(access.is_scratch for access in streams) else elements


def loads_rows_at_once(nest: Nest, streams: Sequence[Access]) -> bool:
    """Whether a looping reduction's rows are so short that a block can ask for all of its own at once."""
    if not nest.reduced or nest.is_persistent or any_dynamic(nest.shape):
        return False
    runs = _runs(nest, streams)
    elements = math.prod(
        n if axis in nest.reduced else min(n, runs[axis]) for axis, n in enumerate(nest.shape)
    )
    return elements * sum(access.element_bytes for access in streams) <= BYTES_IN_FLIGHT


def _runs(nest: Nest, streams: Sequence[Access]) -> list[int]:
    """For each axis, the extent at which the streams that are contiguous along it have long enough runs."""
    extents = [1] * len(nest.shape)
    for access in streams:
        for axis in access.axes[-1:]:
            run = RUN_BYTES // 2 if is_misaligned(access) else BANK_ROW_BYTES
            extents[axis] = max(extents[axis], run // access.element_bytes)
    return extents


def _few_rows(nest: Nest, streams: Sequence[Access], target: Target) -> list[int]:
    """Bounds on the axes that a reduction keeps. Few rows to a tile leave more tiles to fill the chip."""
    rows, count = FEW_ROWS, math.prod(nest.shape[axis] for axis in nest.kept)
    if loads_rows_at_once(nest, streams):
        rows = min(rows, previous_power_of_2(count // target.multiprocessors))
    elif _long_tiles_avoid_a_split(nest, target):
        rows = min(rows, previous_power_of_2(count // (BUSY_BLOCKS_PER_SM * target.multiprocessors)))
    last_kept = max((axis for axis in range(len(nest.shape)) if axis not in nest.reduced), default=None)
    return [max(rows if axis == last_kept else 1, run) for axis, run in enumerate(_runs(nest, streams))]


def _long_tiles_avoid_a_split(nest: Nest, target: Target) -> bool:
    """Whether a loop's contiguous rows are enough to keep the chip busy, but only if a tile takes few."""
    if nest.is_persistent or nest.reduced != (len(nest.shape) - 1,) or any_dynamic(nest.shape):
        return False
    busy = BUSY_BLOCKS_PER_SM * target.multiprocessors
    return busy <= math.prod(nest.shape[:-1]) < busy * BOXED_TILE_ROWS


def _least_tile(
    nest: Nest, accesses: Sequence[Access], by_tma: Collection[Access], vectors: dict[int, int]
) -> list[int]:
    tile = [vectors.get(axis, 1) for axis in range(len(nest.shape))]
    is_persistent = nest.is_persistent
    for access in accesses:
        for axis in access.axes[-1:]:
            element_bytes = access.element_bytes
            if access in by_tma:
                tile[axis] = max(tile[axis], limits.TMA_UNIT_BYTES // element_bytes)
            if is_persistent and not access.is_broadcast:
                sector = min(limits.SECTOR_BYTES // element_bytes, ceiling(nest.shape[axis]))
                tile[axis] = max(tile[axis], sector)
    for axis in nest.reduced if is_persistent else ():
        tile[axis] = max(tile[axis], covering(nest.shape[axis], is_whole_row=len(nest.reduced) == 1))
    return tile


def _growth_bounds(
    nest: Nest,
    accesses: Sequence[Access],
    streams: Sequence[Access],
    ceilings: Sequence[int],
    shared_evenly: Collection[int],
    target: Target,
) -> Iterator[list[int]]:
    """Ever wider limits for the tile's extents."""
    # Going past one box on an axis comes late: a squarer tile takes fewer copies and reuses broadcasts.
    boxed = [min(extent, limits.MAX_BOX_DIM) for extent in ceilings]
    snug = list(map(_snug_extent, nest.shape, boxed, _runs(nest, streams)))
    for access in filter(has_odd_dense_rows, streams):
        snug[access.axes[-1]] = boxed[access.axes[-1]]
    # Of the streams along one axis, that with the narrowest elements decides.
    for access in sorted(filter(is_misaligned, streams), key=lambda access: -access.element_bytes):
        axis, run = access.axes[-1], RUN_BYTES // access.element_bytes
        is_reused = any(axis in each.axes and not each.is_streamed for each in accesses)
        boxed[axis] = min(ceilings[axis], MAX_RUN_BYTES // access.element_bytes)
        snug[axis] = min(boxed[axis], run) if is_reused else boxed[axis]
        if ceilings[axis] > run and axis not in shared_evenly:
            snug[axis] = _snug_extent(nest.shape[axis], snug[axis], run // 2)
    if nest.reduced:
        rows = _few_rows(nest, streams, target)
        is_long = loads_rows_at_once(nest, streams) or _long_tiles_avoid_a_split(nest, target)
        for extents in snug, ceilings if is_long else boxed:
            yield [n if axis in nest.reduced else min(n, rows[axis]) for axis, n in enumerate(extents)]
    yield snug
    yield boxed
    yield list(ceilings)
    # A size that was small when the graph was traced may be large later.
    yield [
        MAX_THREADS * THREAD_OPERAND_BYTES if isinstance(size, DynamicSize) else extent
        for size, extent in zip(nest.shape, ceilings, strict=True)
    ]


def _snug_extent(size: int, extent: int, least: int) -> int:
    """Halves the extent until the last tile along the axis hangs over by little."""
    while (
        extent > max(least, FEW_ROWS)
        and not isinstance(size, DynamicSize)
        and -size % extent > size * MAX_OVERHANG
    ):
        extent //= 2
    return extent


def _widest_vectors(streams: Sequence[Access], ceilings: Sequence[int]) -> dict[int, int]:
    """On each stream's innermost axis, what one access of the widest type there can move."""
    vectors: dict[int, int] = {}
    for access in streams:
        for axis in access.axes[-1:]:
            width = limits.MAX_ACCESS_BYTES // access.element_bytes
            vectors[axis] = min(vectors.get(axis, ceilings[axis]), width)
    return vectors


def _shrink(vectors: dict[int, int], elements: int) -> None:
    """Halves the longest vector until they fit. The transposed side is the last to give way."""
    while math.prod(vectors.values()) > elements:
        vectors[max(vectors, key=lambda axis: (vectors[axis], axis))] //= 2


def _grow(tile: list[int], streams: Sequence[Access], ceilings: Sequence[int], elements: float) -> None:
    """Doubles the tile until it has `elements`, or no axis may grow."""
    while math.prod(tile) < elements and (axis := _shortest_run_axis(tile, streams, ceilings)) is not None:
        tile[axis] *= 2


def _shortest_run_axis(tile: Sequence[int], streams: Sequence[Access], ceilings: Sequence[int]) -> int | None:
    """The innermost axis that may grow of the stream with the shortest runs. Later axes win ties."""
    runs = [
        (_run_bytes(access, tile) / _least_run_bytes(access), open_axes[-1])
        for access in streams
        if (open_axes := [axis for axis in access.axes if tile[axis] < ceilings[axis]])
    ]
    return min(runs, key=lambda run: (run[0], -run[1]))[1] if runs else None


def _has_short_runs(tile: Sequence[int], streams: Sequence[Access]) -> bool:
    return any(_run_bytes(access, tile) < _least_run_bytes(access) for access in streams)


def _least_run_bytes(access: Access) -> int:
    """A shorter run than a row of the banks has conflicts, and a misaligned one wastes sectors."""
    return MIN_RUN_BYTES if is_misaligned(access) else BANK_ROW_BYTES


def _run_bytes(access: Access, tile: Sequence[int]) -> int:
    run = access.element_bytes
    for axis in reversed(access.axes):
        run *= tile[axis]
        if tile[axis] < hint(access.view.shape[axis]):
            break
    return run
