"""The loop along K: the producer's loads into the ring of stages, and the consumers' wgmmas on them."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import product

from boxlift import language as bl
from boxlift.language.pipeline import skip
from boxlift.language.tensors.block_pointer import Axis, BlockPointer
from boxlift.layout import LinearLayout, SharedLayout
from boxlift.target.fragments import WARPGROUP_THREADS, WGMMA_ROWS
from boxlift.target.limits import WARP_THREADS
from boxlift.templates.matmul.form import Ragged
from boxlift.templates.matmul.plan import MatmulPlan
from boxlift.templates.matmul.scheduler import Problem, Work
from boxlift.templates.operands import Pointer, TensorMapPlan, Transfer
from boxlift.templates.position import allocate_tiles, tma_copy

WARPGROUP_WARPS = WARPGROUP_THREADS // WARP_THREADS
_MAX_PREFETCHED_SCALES = 4
"""If a thread holds no more scales than this, it loads them a step ahead."""


class Stages:
    """The shared memory of the ring. In a stage, the operands of several sums lie one after the other."""

    def __init__(self, plan: MatmulPlan) -> None:
        first, stages = plan.problems[0], plan.config.stages
        self._counts = len(first.a), len(first.b)
        self._tiles = [allocate_tiles(side[0], stages * len(side)) for side in (first.a, first.b)]
        self.bytes = sum(tiles[0].bytes * n for tiles, n in zip(self._tiles, self._counts, strict=True))

    def operand(self, side: int, stage: bl.Value, number: int, transfer: Transfer) -> bl.Tile:
        """The tile of one A (side 0) or one B (side 1), with the axes of its problem."""
        assert transfer.shared is not None
        tile: bl.Tile = self._tiles[side][stage * self._counts[side] + number]
        return replace(tile, layout=transfer.shared)

    def matrix(self, side: int, stage: bl.Value, problem: Problem) -> bl.Tile:
        """Every A of a stage as one matrix of M x K, or every B as one of N x K."""
        transfer, outer, k = (problem.plan.a, problem.plan.b)[side][0], problem.axes[side], problem.axes[-1]
        assert isinstance(transfer.method, TensorMapPlan)
        tile = self.operand(side, stage, 0, transfer)
        box = dict(zip(transfer.axes, transfer.method.box, strict=True))
        shape = tile.shape[outer] * self._counts[side], tile.shape[k]
        order = (0, 1) if transfer.axes[-1] == k else (1, 0)
        layout = SharedLayout.of_boxes(shape, tile.dtype.bytes, (box[outer], box[k]), order, tile.swizzle)
        return replace(tile, layout=layout)


class MainLoop:
    """The whole block creates it, which makes the ring's barriers and ends in a barrier of the block."""

    def __init__(self, plan: MatmulPlan, stages: Stages) -> None:
        self._plan, self._config, self._stages = plan, plan.config, stages
        readers = self._config.rows // self._config.warpgroup_rows * WARPGROUP_WARPS
        self._ring = bl.Pipeline(
            plan.config.stages, consumer_warps=readers, multicast=plan.config.cluster > 1
        )

    def produce(self, problem: Problem, work: Work) -> None:
        plan, cluster, (*batches, row, column) = problem.plan, self._config.cluster, work.origin
        share, rank = self._config.columns // cluster, bl.cluster_rank() if cluster > 1 else 0
        everyone = (1 << cluster) - 1 if cluster > 1 else None
        for step in bl.loop(work.steps):
            origin = *batches, row, column + rank * share, *self._along_k(problem, work, step)
            stage, full = self._ring.acquire(self._stages.bytes)
            for number, a in enumerate(plan.a):
                copy = tma_copy(a, problem.maps[number], origin, self._stages.operand(0, stage, number, a))
                bl.tma.load(*copy, full, eviction=plan.evictions[0])
            for number, b in enumerate(plan.b):
                own_share = self._stages.operand(1, stage, number, b).part(rank, share, problem.axes[1])
                copy = tma_copy(b, problem.maps[len(plan.a) + number], origin, own_share)
                bl.tma.load(*copy, full, multicast=everyone, eviction=plan.evictions[1])

    def consume(
        self, problem: Problem, work: Work, part: bl.Value | int, issued: Callable[[], None]
    ) -> bl.Value:
        """This thread's sums, in the order of an accumulator's registers.

        Args:
            part: Which of the warpgroups that share the tile this is.
            issued: Called once the last wgmma is on its way.
        """
        plan, ring = problem.plan, self._ring
        shape = self._config.warpgroup_rows * len(plan.a), self._config.columns * len(plan.b)

        def operands(stage: bl.Value) -> tuple[bl.Tile, bl.Tile]:
            a, b = (self._stages.matrix(side, stage, problem) for side in (0, 1))
            return a.part(part, shape[0]), b.T

        if self._plan.promotes:
            layout = LinearLayout.wgmma_accumulator(*shape)
            promoted = bl.Variable(bl.full(layout, 0.0))
            scales = _BlockScales(self._plan, problem, work, part) if self._plan.scale_extents else None
            for step in bl.loop(work.steps):
                factors = scales.of_step(step) if scales else []
                sums = bl.wgmma.dot(*operands(ring.wait()))
                ring.release(fence=False)
                if scales:
                    promoted.value = bl.math.fma(sums, scales.combined(factors, layout), promoted.value)
                else:
                    promoted.value += sums
            issued()
            return promoted.value.values
        total = bl.wgmma.Accumulator(*shape)
        for step in bl.loop(work.steps):
            bl.wgmma.mma(total, *operands(ring.wait()), pending=1)
            with bl.when(step > 0):
                ring.release(fence=False)
        issued()
        bl.wgmma.wait()
        # A group or a part of K may have no steps, and so no last stage. All of K always has one.
        with bl.when(work.steps is problem.steps or work.steps > 0):
            ring.release(fence=False)
        return total.read()

    def skip(self, work: Work) -> None:
        """Passes over the stages of a tile that the other warpgroup takes."""
        skip(self._ring, work.steps)

    def _along_k(self, problem: Problem, work: Work, step: bl.Value) -> tuple[bl.Value, ...]:
        """The coordinate along K. With groups along K, that within a window, and then the window's."""
        if self._plan.ragged is not Ragged.K:
            return ((step + work.first_step) * problem.depth,)
        assert work.span is not None
        (start, end), window = work.span, problem.window
        first = start + step * window
        rows = bl.minimum(end - first, window)
        # The rows are the last of a window, unless that would start before the tensor does.
        ends_window = first + rows >= window
        within = bl.select(ends_window, window - rows, rows - problem.depth)
        return within, bl.select(ends_window, first + rows - window, first)


class _BlockScales:
    """The scales of one warpgroup's rows of each A and columns of each B, step by step."""

    def __init__(self, plan: MatmulPlan, problem: Problem, work: Work, part: bl.Value | int) -> None:
        self._extents, self._problem, self._first_step = plan.scale_extents, problem, work.first_step
        *_, row, column = work.origin
        self._corner = row + part * WGMMA_ROWS, column
        self._sides = [0] * len(problem.plan.a) + [1] * len(problem.plan.b)
        self._one_sum = LinearLayout.wgmma_accumulator(WGMMA_ROWS, plan.config.columns)
        self._layouts = [
            self._one_sum.restricted(self._one_sum.shape.keeping([side] if extent == 1 else []))
            for side, extent in zip(self._sides, self._extents, strict=True)
        ]
        self._ahead = {
            number: bl.Variable(self._load(number, 0))
            for number, each in enumerate(self._layouts)
            if len(each.indices) <= _MAX_PREFETCHED_SCALES
        }

    def of_step(self, step: bl.Value) -> list[bl.Tensor]:
        """The scales of each A, and then of each B."""
        scales = [
            self._ahead[number].value if number in self._ahead else self._load(number, step)
            for number in range(len(self._sides))
        ]
        for number, ahead in self._ahead.items():
            ahead.value = self._load(number, step + 1)
        return scales

    def combined(self, scales: Sequence[bl.Tensor], layout: LinearLayout) -> bl.Tensor:
        """The factor of each element of an accumulator, whose registers hold one sum after the other."""
        count = len(self._problem.plan.a)
        factors = ((a * b).to_layout(self._one_sum) for a, b in product(scales[:count], scales[count:]))
        return bl.Tensor(bl.concatenate([each.values for each in factors]), layout)

    def _load(self, number: int, step: bl.Value | int) -> bl.Tensor:
        """Rows and steps past the end get some scale that exists, or zero, and never reach a result."""
        problem, side, layout = self._problem, self._sides[number], self._layouts[number]
        table = problem.tables[number]
        assert table.array is not None
        length, extent = problem.signature.extents[problem.axes[side]], self._extents[number]
        start = bl.minimum(step + self._first_step, problem.steps - 1).cast(bl.i64) * table.strides[1]
        if extent > 1:
            block = bl.minimum(self._corner[side], length - 1).cast(bl.u32) // extent
            return bl.Tensor(table.array.load(start + block.cast(bl.i64) * table.strides[0], 1), layout)
        axes = [Axis(0, length, inside=1)] * 2
        axes[side] = Axis(self._corner[side], length)
        pointer, strides = problem.plan.tables[number].method, {side: table.strides[0]}
        assert isinstance(pointer, Pointer)
        return bl.load(
            BlockPointer(table.array, layout.shape, tuple(axes), strides, start, pointer.vector), layout
        )
