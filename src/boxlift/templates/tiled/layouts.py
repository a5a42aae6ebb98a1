"""Chooses a tile's layouts: each operand's boxes in shared memory, and the threads' linear layout."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import lru_cache
from itertools import combinations
from typing import NamedTuple

from boxlift.core.integers import alignment_of, ceil_div, log2
from boxlift.layout import LANE_BITS, BlockShape, LinearLayout, SharedLayout, gf2
from boxlift.layout.shared import BANK_ROW_BYTES
from boxlift.target import limits
from boxlift.target.swizzle import SWIZZLE_SPANS
from boxlift.templates.operands import TensorMapPlan, boxed_layout

MAX_UNSTACKED_BOXES = 2


def tma_boxes(
    tile: BlockShape, axes: Sequence[int], element_bytes: int, *, swizzle: bool, row_divisor: int = 1
) -> tuple[TensorMapPlan, SharedLayout]:
    """The boxes that cover an operand's part of the tile, and the layout in which they land.

    `axes` are in the operand's memory order. `row_divisor` divides the length of the tensor's rows, which
    lets one copy move all the boxes of a long row.
    """
    extents, unit = [tile.padded[axis] for axis in axes], limits.TMA_UNIT_BYTES // element_bytes
    box, span = [min(extent, limits.MAX_BOX_DIM) for extent in extents] or [unit], 0
    if swizzle:
        box[-1] = min(box[-1], max(SWIZZLE_SPANS) // element_bytes)
        span = box[-1] * element_bytes if box[-1] * element_bytes in SWIZZLE_SPANS else 0
    width, stacked = min(box[-1], alignment_of(row_divisor)), 0
    if (
        0 < len(axes) < limits.MAX_TMA_RANK
        and width * element_bytes >= BANK_ROW_BYTES
        and MAX_UNSTACKED_BOXES * box[-1] < extents[-1] <= width * limits.MAX_BOX_DIM
        and all(extent <= limits.MAX_BOX_DIM for extent in extents[:-1])
    ):
        box[-1], stacked = width, ceil_div(tile[axes[-1]], width)
    return TensorMapPlan(tuple(box), stacked), boxed_layout(tile, axes, element_bytes, box, span)


def staged_layout(
    tile: BlockShape, axes: Sequence[int], element_bytes: int, *, swizzle: bool
) -> SharedLayout:
    """TMA's layout, except that threads can give rows of any width the widest swizzle."""
    _, layout = tma_boxes(tile, axes, element_bytes, swizzle=swizzle)
    return replace(layout, swizzle=max(SWIZZLE_SPANS) * swizzle)


class SharedAccess(NamedTuple):
    """How every computing thread reads or writes one operand in shared memory."""

    layout: SharedLayout
    vector_bytes: int


def thread_layout(
    tile: BlockShape,
    axes: Sequence[int],
    vectors: Mapping[int, int],
    thread_count: int,
    accesses: Sequence[SharedAccess] = (),
    reduced: Sequence[int] = (),
    *,
    row_lane_bits: int = LANE_BITS,
    row_step: int = 1,
    reused: Sequence[int] = (),
) -> LinearLayout:
    """A layout of the tile's part along `axes`, in which a thread holds `vectors[axis]` neighbours.

    Successive lanes step along the last axis, unless `accesses` would then have bank conflicts. Warps take
    different rows where they can, since a row that spans warps has to be reduced through shared memory.
    Rows that are left over go to the lanes past `row_lane_bits`, each of which saves a round of shuffles.
    Those rows lie `row_step` apart.
    Registers take the `reused` axes where they can, since a broadcast operand is the same along those.
    A tile that is too small for `thread_count` threads gets a layout with fewer.
    """
    held: list[int] = []
    free: list[int] = []
    for axis in reversed(axes):
        count = log2(vectors.get(axis, 1))
        held += tile.bits(axis)[:count]
        free += tile.bits(axis)[count:]
    in_row, thread_bits = tile.mask(reduced), log2(thread_count)
    if free and all(bit & in_row for bit in free[:row_lane_bits]):
        rows = [bit for bit in free if not bit & in_row]
        count = min(max(len(rows) + LANE_BITS - thread_bits, 0), LANE_BITS - row_lane_bits)
        spare = rows[log2(row_step) :][:count]
        others = [bit for bit in free if bit not in spare]
        free = [*others[: LANE_BITS - len(spare)], *spare, *others[LANE_BITS - len(spare) :]]
    bases, in_reused = list(_lane_bases(tuple(free), tuple(accesses), in_row)), tile.mask(reused)
    for bit in sorted(free, key=lambda bit: (bool(bit & in_row), bool(bit & in_reused))):
        if gf2.rank([*bases, bit]) > len(bases):
            bases.append(bit)
    return LinearLayout(tile.keeping(axes), (*held, *bases[thread_bits:]), tuple(bases[:thread_bits]))


@lru_cache(maxsize=1024)
def _lane_bases(free: tuple[int, ...], accesses: tuple[SharedAccess, ...], in_row: int) -> tuple[int, ...]:
    """Picks the basis of each lane bit greedily, for the fewest bank conflicts.

    When one operand runs along rows and another along columns, no straight line of lanes suits both, but a
    diagonal does: so a basis may have several bits. It stays within a reduction's row or wholly outside it,
    so that a shuffle can reduce along it.
    """
    if not accesses:
        return free[:LANE_BITS]
    sums = (sum(group) for count in (1, 2, 3) for group in combinations(free, count))
    candidates = [basis for basis in sums if basis & in_row in (0, basis)]
    weighted = [(layout, size, layout.footprint_bytes) for layout, size in accesses]
    ideal = sum(weight for _, _, weight in weighted)
    lanes: list[int] = []
    for _ in range(min(LANE_BITS, len(free))):
        best, fewest = 0, math.inf
        for basis in candidates:
            if gf2.rank(tried := [*lanes, basis]) > len(lanes):
                passes = sum(weight * layout.bank_conflicts(tried, size) for layout, size, weight in weighted)
                if passes < fewest:
                    best, fewest = basis, passes
                if passes == ideal:
                    break
        lanes.append(best)
    return tuple(lanes)
