"""The tile scheduler: which tiles a block works on, and which part of K each of them covers."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from boxlift import language as bl
from boxlift.language.module import Module
from boxlift.target.limits import TMA_UNIT_BYTES
from boxlift.templates.matmul.form import Ragged
from boxlift.templates.matmul.plan import MatmulPlan, ProblemPlan
from boxlift.templates.operands import Route
from boxlift.templates.signature import Parameter, Signature, Strided, declare

_RASTER_GROUP_ROWS = 2048
"""Tiles are taken column by column within a raster group of this many rows, so that those in flight form a
square whose operands stay in L2."""


@dataclass(frozen=True)
class Problem:
    """One matmul of the launch, with its parameters. Here a tile is what a whole cluster works on."""

    plan: ProblemPlan
    signature: Signature
    depth: int
    """The elements of K in one step."""
    tile_counts: tuple[bl.Value, ...]
    """The tiles along each batch axis, along M and along N."""
    tiles: bl.Value
    steps: bl.Value
    """The steps of the main loop along all of K."""

    @classmethod
    def declare(cls, module: Module, launch: MatmulPlan, plan: ProblemPlan) -> "Problem":
        """Adds its arguments to the host function, which counts its tiles."""
        signature, config = declare(module, plan.batch_axes + 3, 1, plan.arguments), launch.config
        *batches, m, n, k = signature.sizes
        counts = *batches, bl.ceil_div(m, config.rows * config.cluster), bl.ceil_div(n, config.columns)
        depth = config.step_bytes // plan.a[0].element.bytes
        return cls(
            plan,
            signature,
            depth,
            tile_counts=tuple(module.parameter(count.cast(bl.u32)) for count in counts),
            tiles=module.parameter(math.prod(counts[1:], start=counts[0]).cast(bl.i32)),
            steps=module.parameter(bl.ceil_div(k, depth).cast(bl.i32)),
        )

    @property
    def axes(self) -> range:
        """M, N and K."""
        return range(self.plan.batch_axes, self.plan.batch_axes + 3)

    @property
    def window(self) -> bl.Value:
        """With groups along K, the elements of K in one window of the operands' maps, and so in one step."""
        return bl.minimum(self.depth, self.signature.extents[-1] // 2 + 1)

    @property
    def maps(self) -> Sequence[Parameter]:
        """Those of each A, and then of each B."""
        return self.signature.parameters[: len(self.plan.a) + len(self.plan.b)]

    @property
    def tables(self) -> list[Strided]:
        parameters = self.signature.parameters[len(self.maps) :][: len(self.plan.tables)]
        return [each for each in parameters if isinstance(each, Strided)]

    @property
    def epilogue_parameters(self) -> Sequence[Parameter]:
        return self.signature.parameters[len(self.maps) + len(self.plan.tables) :]


class Work(NamedTuple):
    """A block's part of one tile."""

    origin: Sequence[bl.Value]
    """Its first coordinates along the batch axes, M and N."""
    steps: bl.Value
    first_step: bl.Value | int = 0
    span: tuple[bl.Value, bl.Value] | None = None
    """Where its group starts and ends, along M or K."""


class TileScheduler:
    """Deals tiles to the clusters in turn. Each role has its own, and all see the same tiles."""

    def __init__(self, plan: MatmulPlan) -> None:
        self._plan, self._config, blocks = plan, plan.config, plan.config.cluster_blocks
        self._next, self._clusters = bl.Variable(bl.block_index() // blocks), bl.grid_size() // blocks

    def for_each(self, problem: Problem, visit: Callable[[Work], None]) -> None:
        """Emits a loop over this block's tiles of a problem. The dealing goes on from the last problem's."""
        if self._plan.ragged is Ragged.M:
            self._for_each_group(problem, visit)
        else:
            self._deal(problem.tiles, lambda number: visit(self._work(problem, number)))

    def _deal(self, tiles: bl.Value, visit: Callable[[bl.Value], None]) -> None:
        for number in bl.loop(self._next.value, tiles, self._clusters):
            visit(number.cast(bl.u32))
            self._next.value = number + self._clusters
        self._next.value -= tiles

    def _work(self, problem: Problem, number: bl.Value) -> Work:
        *batches, down, across = problem.tile_counts
        origin: list[bl.Value] = []
        if batches:
            batch, number = number // (down * across), number % (down * across)
            for count in reversed(batches[1:]):
                origin, batch = [batch % count, *origin], batch // count
            origin = [batch, *origin]
        origin = [*(each.cast(bl.i32) for each in origin), *self._corner(number, down, across)]
        if self._plan.ragged is Ragged.K:
            length = problem.signature.extents[-1]
            start = bl.select(origin[0] > 0, _end(problem, bl.maximum(origin[0] - 1, 0), 0, length), 0)
            end = _end(problem, origin[0], start, length)
            return Work(origin, bl.ceil_div(end - start, problem.window), span=(start, end))
        if self._plan.is_split:
            return Work(origin, *_part(problem.steps, origin[0], batches[0]))
        if self._config.cluster_splits > 1:
            return Work(origin, *_part(problem.steps, bl.cluster_rank(), self._config.cluster_splits))
        return Work(origin, problem.steps)

    def _for_each_group(self, problem: Problem, visit: Callable[[Work], None]) -> None:
        """A group's tiles start at its first row. The rows past the last group get the sums of no steps."""
        groups, rows, *_ = problem.signature.extents
        across, previous = problem.tile_counts[-1], bl.Variable(0)
        for group in bl.loop(groups + 1):
            is_real, matrix, start = group < groups, bl.minimum(group, groups - 1), previous.value
            end = bl.select(is_real, _end(problem, matrix, start, rows), rows)
            top = start & -row_alignment(problem.plan)
            height = bl.select(end > start, end - top, 0).cast(bl.u32)
            down = bl.ceil_div(height, self._config.rows * self._config.cluster)
            group_work = Work([matrix, top], bl.select(is_real, problem.steps, 0), span=(start, end))
            self._deal_group(group_work, down, across, visit)
            previous.value = end

    def _deal_group(
        self, group: Work, down: bl.Value, across: bl.Value, visit: Callable[[Work], None]
    ) -> None:
        def visit_tile(number: bl.Value) -> None:
            (matrix, top), (row, column) = group.origin, self._corner(number, down, across)
            visit(group._replace(origin=[matrix, top + row, column]))

        self._deal((down * across).cast(bl.i32), visit_tile)

    def _corner(self, number: bl.Value, down: bl.Value, across: bl.Value) -> tuple[bl.Value, bl.Value]:
        """The row and the column at which this block's part of a tile starts."""
        config = self._config
        group_tiles = _RASTER_GROUP_ROWS // (config.rows * config.cluster)
        top, number = number // (group_tiles * across) * group_tiles, number % (group_tiles * across)
        height = bl.minimum(down - top, group_tiles)
        row = (top + number % height) * config.cluster + (bl.cluster_rank() if config.cluster > 1 else 0)
        return (row * config.rows).cast(bl.i32), (number // height * config.columns).cast(bl.i32)


def row_alignment(plan: ProblemPlan) -> int:
    """What a group's tiles start on a multiple of: along its innermost axis, a box starts on 16 bytes."""
    copied = (each for each in (*plan.a, *plan.stores) if each.route is Route.TMA)
    sizes = (each.element.bytes for each in copied if each.axes[-1] == plan.batch_axes)
    return TMA_UNIT_BYTES // min(sizes, default=TMA_UNIT_BYTES)


def _end(problem: Problem, group: bl.Value, least: bl.Value | int, most: bl.Value) -> bl.Value:
    """Where a group ends. It is clamped, so that no value in the table leads outside a tensor."""
    (ends,) = problem.tables
    assert ends.array is not None
    end: bl.Value = ends.array[group.cast(bl.i64) * ends.strides[0]]
    return bl.minimum(bl.maximum(end, least), most)


def _part(steps: bl.Value, part: bl.Value, parts: bl.Value | int) -> tuple[bl.Value, bl.Value]:
    """How many steps one of several nearly equal parts has, and the first of them."""
    each, longer = (value.cast(bl.i32) for value in divmod(steps.cast(bl.u32), parts))
    return each + (part < longer).cast(bl.i32), part * each + bl.minimum(part, longer)
