"""Plans the code for one nest: its tile and layout, its operands' routes, and what it may assume of sizes."""

import math
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from enum import Enum

from boxlift.core.elements import Element
from boxlift.core.integers import ceil_div, next_power_of_2, previous_power_of_2, round_up
from boxlift.fusion.expression import ScalarExpr
from boxlift.fusion.fast_math import with_fast_math
from boxlift.fusion.mix_order import MixOrderNest
from boxlift.fusion.nest import Nest
from boxlift.fusion.ops import Op
from boxlift.fusion.sizes import DynamicSize, divisibility, hint
from boxlift.fusion.tuple_reductions import in_one_pass
from boxlift.layout import BlockShape, LinearLayout
from boxlift.target import Target, limits
from boxlift.target.limits import MAX_PORTABLE_CLUSTER_CTAS
from boxlift.target.swizzle import SWIZZLE_PERIOD_BYTES
from boxlift.templates.accesses import Access
from boxlift.templates.operands import Argument, Iota, Operand, Route, Transfer, transfers_of, with_numbers
from boxlift.templates.template import PlannedNest, PlanOptions
from boxlift.templates.tiled import routes as routing
from boxlift.templates.tiled.columns import wide_tile
from boxlift.templates.tiled.configs import UNTUNED, TileConfig
from boxlift.templates.tiled.tile_search import BYTES_IN_FLIGHT, Tiling, even_share, search_tile
from boxlift.templates.tiled.tma_eligibility import Choice, choose_method

MAX_STAGES = 4
CLUSTER_SHARE_ELEMENTS = 16_384
"""A cluster grows until each block has no more of a row than this, so that several fit on an SM."""
MIX_ORDER_SHARE_ELEMENTS = 8192
"""The most of a row that a block can hold beside a running result for each column, and not spill."""


class Mode(Enum):
    ONE_TILE = "one tile"
    """A block runs one tile. If the nest reduces, the tile holds whole rows."""
    LOOP = "loop"
    """A block steps through all the tiles of its rows."""
    SPLIT = "split"
    """Several blocks share those steps, and each stores its partial results."""
    MIX_ORDER = "mix order"
    """A block steps through a share of the tiles, which hold whole rows, and stores the results of each.
    At the end it stores a partial result for each column."""


@dataclass(frozen=True)
class Edge:
    """What the code may assume about where one axis ends."""

    is_one_tile: bool
    """Whether a single tile covers the axis."""
    inside: int
    """Every tile has at least this many of its coordinates inside the nest, and those need no mask."""
    divisor: int
    """The length is a multiple of this, so that so many neighbours share one mask."""


@dataclass(frozen=True)
class SubKernel:
    """The code for one nest. It holds no stride or address, and of the sizes only `edges` and the tile."""

    layout: LinearLayout
    """How the threads hold the tile while they compute."""
    operands: tuple[Operand, ...]
    expression: ScalarExpr
    stores: tuple[Transfer, ...]
    reduced: tuple[int, ...]
    mode: Mode
    edges: tuple[Edge, ...]
    stages: int
    """How many steps of a loop have their TMA loads in flight at once."""
    cluster: int = 1
    """The blocks that share a persistent reduction's rows, each with one tile along `cluster_axis`."""
    cluster_axis: int = 0
    column_ops: tuple[Op, ...] = ()
    """In a mix-order reduction, these reduce the last results down the columns, for the last stores."""

    @property
    def tile(self) -> BlockShape:
        """Powers of two, except on an axis whose tiles would have registers to spare."""
        return self.layout.shape

    @property
    def kept(self) -> tuple[int, ...]:
        """The axes that the expression does not reduce."""
        return tuple(axis for axis in range(len(self.tile)) if axis not in self.reduced)

    @property
    def loop_axes(self) -> tuple[int, ...]:
        """The axes along which a block steps from tile to tile."""
        return {Mode.ONE_TILE: (), Mode.MIX_ORDER: self.kept}.get(self.mode, self.reduced)

    @property
    def block_axes(self) -> tuple[int, ...]:
        """The axes along which tiles go to different blocks."""
        return () if self.mode is Mode.MIX_ORDER else self.kept

    @property
    def is_split(self) -> bool:
        """Whether several blocks share the steps of a loop."""
        return self.mode in (Mode.SPLIT, Mode.MIX_ORDER)

    @property
    def transfers(self) -> tuple[Transfer, ...]:
        return (*(op for op in self.operands if isinstance(op, Transfer)), *self.stores)

    def tiled(self, axes: Sequence[int]) -> list[int]:
        """Those of the axes that may take more than one tile."""
        return [axis for axis in axes if not self.edges[axis].is_one_tile]

    def per_row(self, operand: Operand) -> bool:
        """Whether the operand is the same along each row of a reduction."""
        return isinstance(operand, Element) or set(operand.axes).isdisjoint(self.reduced)

    def changes_in_loop(self, operand: Operand) -> bool:
        """Whether each step of the block's loop has its own part of the operand."""
        return not isinstance(operand, Element) and not set(operand.axes).isdisjoint(self.loop_axes)

    def is_iota(self, position: int) -> bool:
        """Whether the node is an iota of 32 or 64 bits, and so grows by a fixed step along each axis."""
        node = self.expression.nodes[position]
        if node.op is Op.CAST and node.element is Element.I32:
            node = self.expression.nodes[node.inputs[0]]
        return node.op is Op.OPERAND and isinstance(self.operands[node.literal], Iota)

    def needs_mask(self, reduction: int) -> bool:
        """A sum needs no mask if it gets only zeros from past the end of a row, where loads give zeros."""
        nodes, is_zero = self.expression.nodes, set()
        for position in self.expression.needed_for(nodes[reduction].inputs):
            node = nodes[position]
            if node.op is Op.OPERAND:
                operand = self.operands[node.literal]
                if (
                    isinstance(operand, Transfer)
                    and operand.route is not Route.PACKED
                    and set(operand.axes) >= set(self.reduced)
                ):
                    is_zero.add(position)
            elif node.op.info.keeps_zero and is_zero.issuperset(node.inputs):
                is_zero.add(position)
        return nodes[reduction].op is not Op.SUM_OF or not is_zero.issuperset(nodes[reduction].inputs)


@dataclass(frozen=True)
class TiledNest(PlannedNest):
    sub_kernel: SubKernel

    @property
    def splits(self) -> int:
        """The blocks that share each row."""
        return self.counts[0] if self.counts else 1

    @property
    def copies(self) -> int:
        return self.splits


def plan_sub_kernel(nest: Nest, options: PlanOptions, config: TileConfig = UNTUNED) -> TiledNest | None:
    """Plans a nest that is in the kernel's axis order. Gives None if it has to read its rows twice.

    Rows that are too long for one block are reduced in one pass if that will do, or else held by a cluster.
    """
    rewritten = nest if isinstance(nest, MixOrderNest) or not nest.is_persistent else in_one_pass(nest)
    takes_one_pass = nest.is_persistent and not rewritten.is_persistent
    ops = {rewritten.expression.nodes[position].op for position in rewritten.expression.reductions}
    if takes_one_pass and ops.isdisjoint((Op.ONLINE_SOFTMAX, Op.WELFORD)):
        # Unlike those two, an argmax is cheaper in one pass even where a block could hold its rows.
        return _plan_for_cluster(rewritten, options, config, 1)
    wide = wide_tile(nest)
    if wide and (planned := _plan_for_cluster(nest, options, config, wide.cluster, wide.run)):
        return planned
    planned, spread = (
        _plan_for_cluster(nest, options, config, 1),
        _cluster_to_fill_the_chip(nest, options.target),
    )
    if planned and spread == 1:
        return planned
    if takes_one_pass:
        return _plan_for_cluster(rewritten, options, config, 1)
    cluster = max(least_cluster(nest, options.target), spread, 2)
    # A cluster that held whole columns would have narrow tiles, which cost more than a second read.
    while len(nest.shape) - 1 in nest.reduced and cluster <= _largest_cluster(nest, options.target):
        if shared := _plan_for_cluster(nest, options, config, cluster):
            return shared
        cluster *= 2
    return planned


def _largest_cluster(nest: Nest, target: Target) -> int:
    """Few clusters past the portable size fit on a chip, so those take only the rows that they split well."""
    row = math.prod(nest.shape[axis] for axis in nest.reduced)
    needed = ceil_div(row, CLUSTER_SHARE_ELEMENTS)
    is_large = MAX_PORTABLE_CLUSTER_CTAS < needed <= target.max_cluster_ctas
    return target.max_cluster_ctas if is_large else MAX_PORTABLE_CLUSTER_CTAS


def _cluster_to_fill_the_chip(nest: Nest, target: Target) -> int:
    """The largest cluster with which each block still has an SM to itself, if the rows are long and few."""
    rows, row = (math.prod(nest.shape[axis] for axis in axes) for axes in (nest.kept, nest.reduced))
    if not nest.is_persistent or hint(row) <= CLUSTER_SHARE_ELEMENTS or isinstance(rows, DynamicSize):
        return 1
    return min(previous_power_of_2(target.multiprocessors // rows), MAX_PORTABLE_CLUSTER_CTAS)


def least_cluster(nest: Nest, target: Target) -> int:
    """The blocks that should share each row of a persistent reduction, if one cannot hold it."""
    share = MIX_ORDER_SHARE_ELEMENTS if isinstance(nest, MixOrderNest) else CLUSTER_SHARE_ELEMENTS
    row = math.prod(nest.shape[axis] for axis in nest.reduced)
    return min(next_power_of_2(ceil_div(row, share)), _largest_cluster(nest, target))


def _plan_for_cluster(
    nest: Nest, options: PlanOptions, config: TileConfig, cluster: int, run: int = 1
) -> TiledNest | None:
    target = options.target
    cluster_axis = max(nest.reduced, key=nest.shape.__getitem__) if cluster > 1 else 0
    share = _share_of_cluster(nest, cluster_axis, cluster) if cluster > 1 else nest
    accesses = [Access.of(nest, load, is_store=False) for load in nest.loads]
    accesses += [Access.of(nest, store, is_store=True) for store in nest.stores]
    has_transpose = any(access.is_transposed for access in accesses)
    choices = {each: choose_method(each, options, config, has_transpose=has_transpose) for each in accesses}
    column_ops = nest.column_ops if isinstance(nest, MixOrderNest) else ()
    if column_ops and not options.use_tensor_descriptor:
        waits = Choice(False, "each step of the loop would wait for its copy")
        choices |= {a: waits for a in accesses if a.is_store and choices[a].tma}
    if cluster > 1:
        choices |= {
            a: Choice(False, "one block of the cluster stores it")
            for a in accesses
            if a.per_row and a.is_store
        }
    while True:
        by_tma = [access for access in accesses if choices[access].tma]
        tiling = search_tile(share, accesses, by_tma, config, target, run)
        if column_ops and math.prod(tiling.tile.keeping(nest.reduced)) > MIX_ORDER_SHARE_ELEMENTS:
            return None
        routes = {each: routing.pointer_route(each, tiling, has_transpose=has_transpose) for each in accesses}
        routes |= dict.fromkeys(by_tma, Route.TMA)
        if routing.fits_in_block(routes, tiling.tile, target):
            break
        if not by_tma:
            return None
        dropped = max(reversed(by_tma), key=lambda access: (access.per_row, access.is_transposed))
        choices[dropped] = Choice(False, "BOX-BYTES: with its boxes, the tile would not fit in one block")

    if cluster == 1 or len(nest.shape) - 1 not in nest.reduced:
        routes = routing.with_packed_rows(routes, tiling, target)
    routes = routing.with_realigned_rows(routes, tiling.tile, target)
    tiling = routing.with_fewest_bank_passes(routes, tiling, nest.reduced)
    layout = routing.computing_layout(routes, tiling, nest.reduced)
    routes = routing.with_staged_broadcasts(routes, tiling, layout, target)
    layout = replace(layout, shape=_trimmed_tile(share, layout, tiling))
    tiling = replace(tiling, tile=layout.shape)
    tensors = (
        Argument(
            routing.plan_transfer(each, routes[each], tiling, layout.thread_count), each, choices[each].reason
        )
        for each in accesses
    )
    loaded, stored = tuple(with_numbers(nest, nest.operands, tensors)), tuple(tensors)
    mode = Mode.LOOP if nest.reduced and not nest.is_persistent else Mode.ONE_TILE
    mode = Mode.MIX_ORDER if column_ops else mode
    edges = [_edge(nest, axis, tiling, layout, routes.values()) for axis in range(len(nest.shape))]
    size = nest.shape[cluster_axis]
    if cluster > 1 and (isinstance(size, DynamicSize) or size != cluster * layout.shape[cluster_axis]):
        edges[cluster_axis] = replace(edges[cluster_axis], is_one_tile=False, inside=0)
    sub_kernel = SubKernel(
        layout,
        tuple(argument.operand for argument in loaded),
        with_fast_math(nest.expression),
        tuple(transfer for transfer, _, _ in transfers_of(stored)),
        nest.reduced,
        mode,
        tuple(edges),
        1,
        cluster,
        cluster_axis,
        column_ops,
    )
    return TiledNest(nest, loaded + stored, (), replace(sub_kernel, stages=_stages(sub_kernel, target)))


def _share_of_cluster(nest: Nest, axis: int, cluster: int) -> Nest:
    """One block's part of the nest. It is a whole number of boxes, so that no store reaches into the next."""
    size = ceil_div(nest.shape[axis], cluster)
    is_round = size <= limits.MAX_BOX_DIM or isinstance(nest.shape[axis], DynamicSize)
    size = next_power_of_2(size) if is_round else round_up(size, limits.MAX_BOX_DIM)
    return nest.map_views(
        lambda view: replace(view, shape=(*view.shape[:axis], size, *view.shape[axis + 1 :]))
    )


def _thread_span(layout: LinearLayout, axis: int) -> int:
    """The stretch of an axis that all threads cover with one access each, and at least the widest access."""
    return max(limits.MAX_ACCESS_BYTES, 2 * previous_power_of_2(layout.reach(0, axis)))


def _trimmed_tile(nest: Nest, layout: LinearLayout, tiling: Tiling) -> BlockShape:
    """Drops the registers that in every thread lie past the end of a row, or of a tile's share of it."""
    tile = list(layout.shape)
    for axis in nest.reduced if nest.is_persistent else tiling.shared_evenly:
        if not isinstance(size := nest.shape[axis], DynamicSize):
            tile[axis] = min(tile[axis], round_up(even_share(size, tile[axis]), _thread_span(layout, axis)))
    return BlockShape(tile)


def _edge(nest: Nest, axis: int, tiling: Tiling, layout: LinearLayout, routes: Collection[Route]) -> Edge:
    """It assumes nothing that would leave the code as it is, so that more shapes share a kernel."""
    size, extent, vector = nest.shape[axis], tiling.tile[axis], tiling.vectors.get(axis, 1)
    has_masks = axis in nest.reduced or any(route is not Route.TMA for route in routes)
    is_one_tile = not isinstance(size, DynamicSize) and size <= extent
    inside = 0 if divisibility(size) % extent else extent
    if is_one_tile:
        inside = max(inside, size - size % _thread_span(layout, axis))
    divisor = vector if axis in nest.reduced and not divisibility(size) % vector else 1
    return Edge(is_one_tile, max(inside * has_masks, 1), divisor)


def _stages(plan: SubKernel, target: Target) -> int:
    """A power of two, so that a step's stage and parity are bits of its number."""
    ring_bytes = other_bytes = 0
    for transfer in plan.transfers:
        size = max(transfer.shared.footprint_bytes, SWIZZLE_PERIOD_BYTES) if transfer.shared else 0
        is_load = any(transfer is operand for operand in plan.operands)
        if is_load and transfer.route is Route.TMA and plan.changes_in_loop(transfer):
            ring_bytes += size
        else:
            other_bytes += size
    if not ring_bytes or not plan.tiled(plan.loop_axes):
        return 1
    fitting = previous_power_of_2((routing.shared_room(target) - other_bytes) // ring_bytes)
    return min(next_power_of_2(ceil_div(BYTES_IN_FLIGHT, ring_bytes)), MAX_STAGES, fitting)
