"""Plans one nest: its tile, and each operand's way into or out of it."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from enum import Enum

from boxlift.hopper import limits
from boxlift.hopper.elements import Element
from boxlift.hopper.swizzle import SWIZZLE_PERIOD_BYTES
from boxlift.plan.buffers import POSITIONS, Scalar, View, memory_order
from boxlift.plan.formula import Formula
from boxlift.plan.layouts import SharedAccess, SharedLayout, ThreadLayout, Tile, shared_layout, thread_layout
from boxlift.plan.methods import Access, Choice, PlanOptions, choose_method
from boxlift.plan.nest import Nest
from boxlift.plan.sizes import factor
from boxlift.plan.tile_search import Tiling, search_tile

MAX_TILE_ELEMENTS = 32_768
MAX_TILE_BYTES = 256 * 1024
"""Of all operands together, since they pass through the registers."""
MAX_SHARED_TILE_BYTES = 160 * 1024
"""This leaves room for the warps of a reduction to trade their results."""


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
class Counter:
    """An operand that is its own offset: a number that grows by some stride along each of these axes."""

    axes: tuple[int, ...]


class Mode(Enum):
    ONE_TILE = "one tile"
    """A block runs one tile. If the section reduces, the tile holds whole rows."""
    LOOP = "loop"
    """A block steps through all the tiles of its rows."""
    SPLIT = "split"
    """Several blocks share those steps, and each stores its partial results."""


@dataclass(frozen=True)
class Section:
    """The code for one nest. It holds no size, stride or address."""

    tile: Tile
    layout: ThreadLayout
    operands: tuple[Transfer | Counter | Element, ...]
    """An element stands for a scalar argument."""
    formula: Formula
    stores: tuple[Transfer, ...]
    reduced: tuple[int, ...]
    mode: Mode

    @property
    def block_axes(self) -> tuple[int, ...]:
        """Those along which the tiles go to different blocks."""
        return tuple(axis for axis in range(len(self.tile.shape)) if axis not in self.reduced)

    def per_row(self, operand: Transfer | Counter | Element) -> bool:
        return isinstance(operand, Element) or set(operand.axes).isdisjoint(self.reduced)

    @property
    def transfers(self) -> tuple[Transfer, ...]:
        return (*(op for op in self.operands if isinstance(op, Transfer)), *self.stores)


@dataclass(frozen=True)
class PlannedNest:
    nest: Nest
    section: Section
    accesses: tuple[Access, ...]
    """These and `reasons` line up with the section's transfers."""
    reasons: tuple[str, ...]
    splits: int = 1
    """The blocks that share each row."""


def plan_section(nest: Nest, options: PlanOptions) -> PlannedNest | None:
    """`nest` is in the kernel's axis order. None if it needs whole rows, and they do not fit in a block."""
    accesses = [Access.of(nest, load, is_store=False) for load in nest.loads]
    accesses += [Access.of(nest, store, is_store=True) for store in nest.stores]
    exchanging = any(access.crosswise for access in accesses)
    choices = [choose_method(access, options, exchanging=exchanging) for access in accesses]
    while True:
        tiling = search_tile(nest, accesses, [choice.tma for choice in choices])
        routes = [
            Route.TMA if choice.tma else _pointer_route(access, tiling, exchanging)
            for access, choice in zip(accesses, choices, strict=True)
        ]
        if _fits(tiling.tile, accesses, routes):
            break
        if Route.TMA not in routes:
            return None
        *_, last = max((a.per_row, a.crosswise, i) for i, a in enumerate(accesses) if choices[i].tma)
        choices[last] = Choice(False, "BOX-BYTES: with its boxes, the tile would not fit in one block")

    layout, transfers = _lay_out(accesses, routes, tiling, nest.reduced)
    remaining = iter(transfers)

    def planned(operand: View | Scalar) -> Transfer | Counter | Element:
        if isinstance(operand, Scalar):
            return operand.element
        return Counter(memory_order(operand)) if operand.buffer is POSITIONS else next(remaining)

    operands = tuple(map(planned, nest.operands))
    mode = Mode.LOOP if nest.reduced and not nest.resident else Mode.ONE_TILE
    section = Section(tiling.tile, layout, operands, nest.formula, tuple(remaining), nest.reduced, mode)
    return PlannedNest(nest, section, tuple(accesses), tuple(choice.reason for choice in choices))


def _fits(tile: Tile, accesses: Sequence[Access], routes: Sequence[Route]) -> bool:
    parts = [math.prod(tile.shape[axis] for axis in a.axes) * a.view.element.bytes for a in accesses]
    in_shared = (part for part, route in zip(parts, routes, strict=True) if route is not Route.DIRECT)
    return (
        math.prod(tile.shape) <= MAX_TILE_ELEMENTS
        and sum(part for part, a in zip(parts, accesses, strict=True) if not a.per_row) <= MAX_TILE_BYTES
        and sum(max(part, SWIZZLE_PERIOD_BYTES) for part in in_shared) <= MAX_SHARED_TILE_BYTES
    )


def _held_width(access: Access, tiling: Tiling) -> int:
    held = tiling.vectors.get(access.axes[-1], 1) if access.axes else 1
    return min(held, limits.MAX_ACCESS_BYTES // access.view.element.bytes)


def _pointer_route(access: Access, tiling: Tiling, exchanging: bool) -> Route:
    """An operand goes straight to registers only where the computing threads would coalesce on it."""
    if access.per_row:
        return Route.DIRECT
    if exchanging:
        return Route.STAGED if access.crosswise or not access.broadcast else Route.DIRECT
    return Route.STAGED if access.pointer_width < _held_width(access, tiling) else Route.DIRECT


def _lay_out(
    accesses: Sequence[Access], routes: Sequence[Route], tiling: Tiling, reduced: Sequence[int]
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
    layout = thread_layout(tile, range(len(tile.shape)), tiling.vectors, tiling.threads, traffic, reduced)

    def transfer(access: Access, route: Route) -> Transfer:
        held, pointer = _held_width(access, tiling), None
        if route is not Route.TMA:
            width, movers = min(access.pointer_width, held), layout
            if route is Route.STAGED:
                inner = access.axes[-1]
                width = min(access.pointer_width, tile.shape[inner])
                movers = thread_layout(tile, access.axes, {inner: width}, layout.thread_count)
            pointer = Pointer(movers, width, access.strides[-1] == 1, factor(access.shape[-1]) % width != 0)
        return Transfer(access.view.element, access.axes, route, held, in_shared.get(access), pointer)

    return layout, [transfer(access, route) for access, route in zip(accesses, routes, strict=True)]
