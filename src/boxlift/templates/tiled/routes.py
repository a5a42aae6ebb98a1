"""Chooses each operand's route between global memory and the registers, and a layout that suits them all."""

import math
from collections.abc import Sequence
from dataclasses import replace
from itertools import product

from boxlift.core.integers import log2
from boxlift.fusion.sizes import divisibility
from boxlift.layout import LANE_BITS, BlockShape, LinearLayout, SharedLayout
from boxlift.layout.shared import BANK_ROW_BYTES
from boxlift.target import Target, limits
from boxlift.target.swizzle import SWIZZLE_PERIOD_BYTES
from boxlift.templates.accesses import Access, IndexedAccess
from boxlift.templates.operands import IndexedPointer, Pointer, Route, TensorMapPlan, Transfer
from boxlift.templates.tiled.layouts import SharedAccess, staged_layout, thread_layout, tma_boxes
from boxlift.templates.tiled.packing import packed_rows_collide, packed_transfer
from boxlift.templates.tiled.realignment import (
    can_realign,
    padded_rows,
    realigned_transfer,
    shifted_rows_collide,
)
from boxlift.templates.tiled.tile_search import Tiling

MAX_TILE_ELEMENTS = 32_768
MAX_TILE_BYTES = 256 * 1024
"""The limit for all operands together, since they pass through the registers."""
MAX_SHARED_TILE_BYTES = 160 * 1024
MAX_REREAD_SHARE = 1 / 8
"""The share of the streamed bytes that warps may load a second time before a broadcast operand is staged."""

MIN_ROW_LANE_BITS = 2

Routes = dict[Access, Route]
_IN_REGISTERS = Route.DIRECT, Route.INDEXED
_COLLIDES = {Route.PACKED: packed_rows_collide, Route.REALIGNED: shifted_rows_collide}


def shared_room(target: Target) -> int:
    """The bytes for a block's tiles. The rest is left for the warps of a reduction to exchange results."""
    return min(MAX_SHARED_TILE_BYTES, target.tile_space_bytes * 3 // 4)


def fits_in_block(routes: Routes, tile: BlockShape, target: Target) -> bool:
    in_shared = (
        padded_rows(access, tile).footprint_bytes if route is Route.REALIGNED else _part_bytes(access, tile)
        for access, route in routes.items()
        if route not in _IN_REGISTERS
    )
    return (
        math.prod(tile) <= MAX_TILE_ELEMENTS
        and sum(_part_bytes(access, tile) for access in routes if not access.per_row) <= MAX_TILE_BYTES
        and sum(max(part, SWIZZLE_PERIOD_BYTES) for part in in_shared) <= shared_room(target)
    )


def pointer_route(access: Access, tiling: Tiling, *, has_transpose: bool) -> Route:
    """An operand goes straight to registers only where the computing threads would coalesce on it."""
    if isinstance(access, IndexedAccess):
        return Route.INDEXED
    if access.per_row:
        # If the threads that reduced many short rows stored the results, each result would take a sector.
        tile, inner = tiling.tile, access.axes[-1:]
        spans_warps = any(axis != len(tile) - 1 and tile[axis] >= limits.WARP_THREADS for axis in inner)
        is_uncoalesced = spans_warps or _takes_several_vectors(access, tiling)
        return Route.STAGED if access.is_store and is_uncoalesced else Route.DIRECT
    if access.is_scratch and access.is_store and _takes_several_vectors(access, tiling):
        return Route.STAGED
    if has_transpose:
        return Route.STAGED if access.is_streamed else Route.DIRECT
    return Route.STAGED if access.max_vector < _held_vector(access, tiling) else Route.DIRECT


def with_packed_rows(routes: Routes, tiling: Tiling, target: Target) -> Routes:
    tile = tiling.tile
    packed = {
        a: Route.PACKED
        for a, route in routes.items()
        if (route is Route.DIRECT or (route is Route.STAGED and _held_vector(a, tiling) == 1))
        and packed_transfer(a, tile)
    }
    return routes | packed if fits_in_block(routes | packed, tile, target) else routes


def with_realigned_rows(routes: Routes, tile: BlockShape, target: Target) -> Routes:
    """Realigns as many as fit. Stores come first, since a sector that is written in parts is slow."""
    for access in sorted(routes, key=lambda access: not access.is_store):
        if routes[access] in (Route.DIRECT, Route.STAGED) and can_realign(access, tile):
            realigned = routes | {access: Route.REALIGNED}
            routes = realigned if fits_in_block(realigned, tile, target) else routes
    return routes


def computing_layout(routes: Routes, tiling: Tiling, reduced: Sequence[int]) -> LinearLayout:
    """The layout in which the threads hold the whole tile."""
    tile, traffic = tiling.tile, _transposing_accesses(routes, tiling)
    row_lane_bits, row_step = LANE_BITS, 1
    streams = {access: route for access, route in routes.items() if access.is_streamed}
    reduces_along_lanes = reduced and not any(access.is_transposed for access in routes)
    is_narrow = tiling.vectors.get(len(tile) - 1, 1) == 1
    if reduces_along_lanes and (
        Route.PACKED in routes.values() or (is_narrow and Route.REALIGNED in routes.values())
    ):
        row_lane_bits, row_step = _fewest_row_lanes(streams, tiling, reduced)
    elif reduces_along_lanes and all(
        route is not Route.DIRECT or _rows_fill_sectors(a) for a, route in streams.items()
    ):
        widths = (_held_vector(a, tiling) * a.element_bytes for a in routes if not a.per_row)
        row_lane_bits = min(log2(BANK_ROW_BYTES // min(widths, default=1)), LANE_BITS)
    axes = range(len(tile))
    broadcasts = [access for access in routes if not access.is_streamed and not access.per_row]
    largest = max(broadcasts, key=lambda access: _part_bytes(access, tile), default=None)
    reused = [axis for axis in axes if largest and axis not in largest.axes]
    if (not reused or (is_narrow and Route.REALIGNED in streams.values())) and not traffic:
        # A row's shift is the same all along it.
        reused = [access.axes[-1] for access, route in routes.items() if route is Route.REALIGNED]
    return thread_layout(
        tile,
        axes,
        tiling.vectors,
        tiling.threads,
        traffic,
        reduced,
        row_lane_bits=row_lane_bits,
        row_step=row_step,
        reused=reused,
    )


def _fewest_row_lanes(streams: Routes, tiling: Tiling, reduced: Sequence[int]) -> tuple[int, int]:
    """How few of a warp's lane bits can share a row with no bank conflict, and how far apart its rows lie."""
    tile = tiling.tile
    if len(tile) < 2 or len(tile) - 2 in reduced or not set(streams.values()) <= set(_COLLIDES):
        return LANE_BITS, 1
    rows = math.prod(extent for axis, extent in enumerate(tile) if axis not in reduced)
    rows_of_warp = max(rows * limits.WARP_THREADS // tiling.threads, 1)
    for bits in range(max(LANE_BITS - log2(rows_of_warp), MIN_ROW_LANE_BITS), LANE_BITS):
        for step in (1 << shift for shift in range(log2(tile[-2]) - (LANE_BITS - bits) + 1)):
            if not any(
                _COLLIDES[route](access, _held_vector(access, tiling), 1 << bits, step)
                for access, route in streams.items()
            ):
                return bits, step
    return LANE_BITS, 1


def with_fewest_bank_passes(routes: Routes, tiling: Tiling, reduced: Sequence[int]) -> Tiling:
    """Shrinks the microtile of a transpose, if lanes cannot avoid bank conflicts with the full one.

    That happens where runs are short, or where a reduction's shuffles rule out a diagonal.
    """

    def passes(tiling: Tiling) -> tuple[float, bool]:
        """In proportion to the passes through the banks, and whether any is lost to a conflict."""
        lanes, total, collides = computing_layout(routes, tiling, reduced).lanes, 0.0, False
        for layout, size in _transposing_accesses(routes, tiling):
            conflicts = layout.bank_conflicts(lanes, size)
            total += math.prod(layout.shape) * layout.element_bytes * conflicts / min(size, limits.BANK_BYTES)
            collides |= conflicts > 1
        return total, collides

    if len(tiling.vectors) < 2 or not passes(tiling)[1]:
        return tiling
    widths = ([n >> shift for shift in range(log2(n) + 1)] for n in tiling.vectors.values())
    choices = sorted(product(*widths), key=lambda each: sum(1 / n for n in each))
    tilings = (replace(tiling, vectors=dict(zip(tiling.vectors, each, strict=True))) for each in choices)
    return min(tilings, key=passes)


def with_staged_broadcasts(routes: Routes, tiling: Tiling, layout: LinearLayout, target: Target) -> Routes:
    """Stages a broadcast operand that several warps would load, or that they would load uncoalesced.

    If the block has no other reason to meet at a barrier, the saving has to be worth one.
    """
    tile = tiling.tile
    has_barrier = any(route not in _IN_REGISTERS and not access.is_store for access, route in routes.items())
    streamed = sum(_part_bytes(access, tile) for access in routes if access.is_streamed)
    allowed = 0 if has_barrier else streamed * MAX_REREAD_SHARE
    for access, route in routes.items():
        if route is Route.DIRECT and not (access.is_streamed or access.per_row) and access.axes:
            once, staged = (
                max(_part_bytes(access, tile), limits.SECTOR_BYTES),
                routes | {access: Route.STAGED},
            )
            if _direct_bytes(access, tiling, layout) - once > allowed and fits_in_block(staged, tile, target):
                routes = staged
    return routes


def plan_transfer(access: Access, route: Route, tiling: Tiling, thread_count: int) -> Transfer:
    element, axes = access.view.element, access.axes
    if route is Route.PACKED:
        transfer = packed_transfer(access, tiling.tile)
        assert transfer is not None
        return transfer
    if route is Route.REALIGNED:
        return realigned_transfer(access, tiling.tile, _held_vector(access, tiling), thread_count)
    if route is Route.TMA:
        return Transfer(element, axes, route, *_boxes(access, tiling.tile))
    vector, layout, shared = _moved_vector(access, route, tiling), None, None
    if route is Route.STAGED:
        layout = thread_layout(tiling.tile, axes, {axes[-1]: vector}, thread_count)
        shared = _shared_layout(access, route, tiling)
    pointer = Pointer(access.strides[-1] == 1, vector, divisibility(access.shape[-1]) % vector != 0, layout)
    if isinstance(access, IndexedAccess):
        view = access.view
        strided = tuple(axis for axis in axes if view.strides[axis])
        is_unit = bool(strided) and view.strides[strided[-1]] == 1
        pointer = IndexedPointer(
            is_unit, vector, pointer.ragged, None, strided, len(view.indexed_shape), view.accumulates
        )
    return Transfer(element, axes, route, pointer, shared)


def _transposing_accesses(routes: Routes, tiling: Tiling) -> list[SharedAccess]:
    """How the computing threads use shared memory, if the tile has a transpose. Others cannot collide."""
    if not any(access.is_transposed for access in routes):
        return []
    return [
        SharedAccess(
            _shared_layout(access, route, tiling), _held_vector(access, tiling) * access.element_bytes
        )
        for access, route in routes.items()
        if route in (Route.TMA, Route.STAGED, Route.REALIGNED)
    ]


def _part_bytes(access: Access, tile: BlockShape) -> int:
    return math.prod(tile.keeping(access.axes)) * access.element_bytes


def _held_vector(access: Access, tiling: Tiling) -> int:
    """The neighbours in the operand's memory that a computing thread holds, up to one access's worth."""
    held = tiling.vectors.get(access.axes[-1], 1) if access.axes else 1
    return min(held, limits.MAX_ACCESS_BYTES // access.element_bytes)


def _moved_vector(access: Access, route: Route, tiling: Tiling) -> int:
    """The elements in one access to global memory."""
    most = tiling.tile.padded[access.axes[-1]] if route is Route.STAGED else _held_vector(access, tiling)
    return min(access.max_vector, most)


def _takes_several_vectors(access: Access, tiling: Tiling) -> bool:
    """Whether a thread's neighbours take more than one access, as f32 weights beside bf16 rows do."""
    return bool(access.axes) and tiling.vectors.get(access.axes[-1], 1) > _held_vector(access, tiling)


def _rows_fill_sectors(access: Access) -> bool:
    """Whether a warp can take pieces of several rows, and touch no more sectors than along one."""
    return not divisibility(access.shape[-1]) * access.element_bytes % limits.SECTOR_BYTES


def _direct_bytes(access: Access, tiling: Tiling, layout: LinearLayout) -> int:
    """The bytes of the sectors that the computing warps would ask for, each warp for itself."""
    own, vector = tiling.tile.mask(access.axes), _moved_vector(access, Route.DIRECT, tiling)
    lanes, registers = (1 << sum(bool(b & own) for b in bases) for bases in (layout.lanes, layout.registers))
    requests = registers // vector << len(layout.warps)
    return requests * max(lanes * vector * access.element_bytes, limits.SECTOR_BYTES)


def _boxes(access: Access, tile: BlockShape) -> tuple[TensorMapPlan, SharedLayout]:
    divisor = divisibility(access.shape[-1])
    return tma_boxes(
        tile, access.axes, access.element_bytes, swizzle=access.is_transposed, row_divisor=divisor
    )


def _shared_layout(access: Access, route: Route, tiling: Tiling) -> SharedLayout:
    if route is Route.TMA:
        return _boxes(access, tiling.tile)[1]
    if route is Route.REALIGNED:
        return padded_rows(access, tiling.tile)
    # Without a swizzle, lanes that lie more than one vector apart would use only half of the banks.
    is_narrow = tiling.tile.padded[access.axes[-1]] * access.element_bytes < BANK_ROW_BYTES
    are_apart = _takes_several_vectors(access, tiling) or (is_narrow and len(tiling.vectors) > 1)
    return staged_layout(
        tiling.tile, access.axes, access.element_bytes, swizzle=access.is_transposed or are_apart
    )
