"""Plans the pointwise kernels of a stage: axis order, tile, and each operand's way in or out.

A `KernelPlan` holds no size, stride or address, so one compiled kernel serves every call with the same
plan. The rest of a `LaunchPlan` becomes that kernel's arguments.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from enum import Enum

from boxlift.hopper import limits
from boxlift.hopper.elements import Element
from boxlift.hopper.swizzle import SWIZZLE_PERIOD_BYTES
from boxlift.plan.buffers import Scalar
from boxlift.plan.formula import Formula
from boxlift.plan.layouts import SharedAccess, SharedLayout, ThreadLayout, Tile, shared_layout, thread_layout
from boxlift.plan.methods import Access, Choice, PlanOptions, choose_method
from boxlift.plan.nest import Nest
from boxlift.plan.tile_search import Tiling, search_tile

MAX_EXTENT = 2**30
"""A longer axis is cut, so that coordinates fit TMA's signed 32 bits with a tile to spare."""
MAX_TILE_ELEMENTS = 16_384
MAX_TILE_BYTES = limits.MAX_SHARED_BYTES // 2
MAX_SECTIONS = 8
_SCALAR_PARAMETER_BYTES = 8


class Route(Enum):
    TMA = "tma"
    STAGED = "staged"
    """By pointer in the operand's own order, and through shared memory."""
    DIRECT = "direct"
    """By pointer, between global memory and the registers that compute."""


@dataclass(frozen=True)
class Pointer:
    layout: ThreadLayout
    width: int
    """Elements in one load or store."""
    unit_stride: bool
    ragged: bool
    """Whether the end of a row can fall inside one access."""


@dataclass(frozen=True)
class Transfer:
    element: Element
    axes: tuple[int, ...]
    """Those that the operand moves along, in its memory order."""
    route: Route
    width: int
    """Neighbours in the operand's memory that one computing thread holds."""
    shared: SharedLayout | None
    pointer: Pointer | None


@dataclass(frozen=True)
class Section:
    """The code for one nest. Each thread block of a kernel runs one tile of one section."""

    tile: Tile
    layout: ThreadLayout
    operands: tuple[Transfer | Element, ...]
    """An element stands for a scalar argument."""
    formula: Formula
    stores: tuple[Transfer, ...]

    @property
    def transfers(self) -> tuple[Transfer, ...]:
        return (*(op for op in self.operands if isinstance(op, Transfer)), *self.stores)


@dataclass(frozen=True)
class KernelPlan:
    sections: tuple[Section, ...]

    @property
    def threads(self) -> int:
        return max(limits.WARP_THREADS, *(section.layout.thread_count for section in self.sections))


@dataclass(frozen=True)
class PlannedNest:
    nest: Nest
    section: Section
    accesses: tuple[Access, ...]
    """These and `reasons` line up with the section's transfers."""
    reasons: tuple[str, ...]


@dataclass(frozen=True)
class LaunchPlan:
    nests: tuple[PlannedNest, ...]

    @property
    def kernel(self) -> KernelPlan:
        return KernelPlan(tuple(planned.section for planned in self.nests))


def plan_stage(nests: Sequence[Nest], options: PlanOptions) -> Iterator[LaunchPlan]:
    """As few launches as the room for kernel parameters allows."""
    batch: list[PlannedNest] = []
    for nest in nests:
        for piece in _in_kernel_order(nest):
            planned = _plan_nest(piece, options)
            needed = sum(map(_parameter_bytes, [*batch, planned]))
            if batch and (len(batch) == MAX_SECTIONS or needed > limits.MAX_PARAMETER_BYTES_PTX80):
                yield LaunchPlan(tuple(batch))
                batch = []
            batch.append(planned)
    if batch:
        yield LaunchPlan(tuple(batch))


def _parameter_bytes(planned: PlannedNest) -> int:
    """An upper bound, padding included."""
    section = planned.section
    maps = sum(transfer.route is Route.TMA for transfer in section.transfers)
    scalars = 2 * len(section.tile.shape) + 2 + len(section.operands)
    scalars += sum(len(transfer.axes) + 2 for transfer in section.transfers if transfer.pointer)
    padded_map_bytes = limits.TENSOR_MAP_BYTES + limits.TENSOR_MAP_ALIGNMENT_BYTES
    return maps * padded_map_bytes + scalars * _SCALAR_PARAMETER_BYTES


def _in_kernel_order(nest: Nest) -> Iterator[Nest]:
    """The kernel's axes follow the strides of its largest output."""
    nest = nest.coalesced(max(nest.stores, key=lambda store: store.bytes))
    if not nest.shape:
        nest = nest.map_views(lambda view: view.unsqueeze(0))
    if len(nest.shape) == 1 and nest.shape[0] > limits.MAX_BOX_DIM and not nest.shape[0] % limits.MAX_BOX_DIM:
        # As rows of one box each, a whole tile travels in a single copy.
        nest = nest.split(0, limits.MAX_BOX_DIM)
    yield from _cut_long_axes(nest)


def _cut_long_axes(nest: Nest) -> Iterator[Nest]:
    for axis, size in enumerate(nest.shape):
        if size > MAX_EXTENT:
            for start in range(0, size, MAX_EXTENT):
                yield from _cut_long_axes(nest.narrow(axis, start, min(MAX_EXTENT, size - start)))
            return
    yield nest


def _plan_nest(nest: Nest, options: PlanOptions) -> PlannedNest:
    accesses = [Access.of(load, is_store=False) for load in nest.loads]
    accesses += [Access.of(store, is_store=True) for store in nest.stores]
    exchanging = any(access.crosswise for access in accesses)
    choices = [choose_method(access, options, exchanging=exchanging) for access in accesses]
    while True:
        tiling = search_tile(accesses, [choice.tma for choice in choices], nest.formula.cost)
        if _fits(tiling.tile, accesses) or not any(choice.tma for choice in choices):
            break
        last = max((access.crosswise, i) for i, access in enumerate(accesses) if choices[i].tma)[1]
        reason = "BOX-BYTES: 16-byte rows along so many axes make the tile too large for shared memory"
        choices[last] = Choice(False, reason)

    routes = [
        Route.TMA if choice.tma else _pointer_route(access, tiling, exchanging)
        for access, choice in zip(accesses, choices, strict=True)
    ]
    layout, transfers = _lay_out(accesses, routes, tiling)
    loads = iter(transfers)
    operands = tuple(op.element if isinstance(op, Scalar) else next(loads) for op in nest.operands)
    section = Section(tiling.tile, layout, operands, nest.formula, tuple(loads))
    return PlannedNest(nest, section, tuple(accesses), tuple(choice.reason for choice in choices))


def _fits(tile: Tile, accesses: Sequence[Access]) -> bool:
    parts = (math.prod(tile.shape[axis] for axis in a.axes) * a.view.element.bytes for a in accesses)
    total_bytes = sum(max(part, SWIZZLE_PERIOD_BYTES) for part in parts)
    return math.prod(tile.shape) <= MAX_TILE_ELEMENTS and total_bytes <= MAX_TILE_BYTES


def _held_width(access: Access, tiling: Tiling) -> int:
    held = tiling.vectors.get(access.axes[-1], 1) if access.axes else 1
    return min(held, limits.MAX_ACCESS_BYTES // access.view.element.bytes)


def _pointer_route(access: Access, tiling: Tiling, exchanging: bool) -> Route:
    """An operand goes straight to registers only where the computing threads would coalesce on it."""
    if exchanging:
        return Route.STAGED if access.crosswise or not access.broadcast else Route.DIRECT
    return Route.STAGED if access.pointer_width < _held_width(access, tiling) else Route.DIRECT


def _lay_out(
    accesses: Sequence[Access], routes: Sequence[Route], tiling: Tiling
) -> tuple[ThreadLayout, list[Transfer]]:
    tile = tiling.tile
    in_shared = {
        access: shared_layout(tile, access.axes, access.view.element.bytes, swizzle=access.crosswise)
        for access, route in zip(accesses, routes, strict=True)
        if route is not Route.DIRECT
    }
    traffic = []
    if any(access.crosswise for access in accesses):
        for access, shared in in_shared.items():
            width_bytes = _held_width(access, tiling) * access.view.element.bytes
            traffic.append(SharedAccess(shared.columns, width_bytes, shared.bytes))
    layout = thread_layout(tile, range(len(tile.shape)), tiling.vectors, tiling.threads, traffic)

    def transfer(access: Access, route: Route) -> Transfer:
        held, pointer = _held_width(access, tiling), None
        if route is not Route.TMA:
            width, movers = min(access.pointer_width, held), layout
            if route is Route.STAGED:
                inner = access.axes[-1]
                width = min(access.pointer_width, tile.shape[inner])
                movers = thread_layout(tile, access.axes, {inner: width}, layout.thread_count)
            pointer = Pointer(movers, width, access.strides[-1] == 1, access.shape[-1] % width != 0)
        return Transfer(access.view.element, access.axes, route, held, in_shared.get(access), pointer)

    return layout, [transfer(access, route) for access, route in zip(accesses, routes, strict=True)]
