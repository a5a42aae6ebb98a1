"""The matmuls of the backward kernel, and the way of its gradients to global memory.

Position 0 of the owned and of the streamed operands gives S, and position 1 gives dP. The gradient of the
owned operand at a position is dS, or P, times the streamed one there.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import Literal, NamedTuple

from boxlift import language as bl
from boxlift.language.tensors.groups import Predicate
from boxlift.language.threads import reread_thread_index
from boxlift.layout import LinearLayout
from boxlift.target.fragments import WARPGROUP_THREADS, WGMMA_ROWS
from boxlift.target.limits import WARP_THREADS
from boxlift.target.swizzle import SWIZZLE_SPANS
from boxlift.templates.attention.backward.configs import CONSUMERS
from boxlift.templates.attention.backward.plan import BackwardPlan, Operands
from boxlift.templates.attention.backward.scores import (
    DELTA,
    LOG_SUM_EXP,
    ScoreTile,
    finite_sizes,
    load_statistics,
)
from boxlift.templates.attention.backward.walk import Step, Walk
from boxlift.templates.attention.exponents import has_large_shift
from boxlift.templates.attention.mods import score_position
from boxlift.templates.attention.problem import KEY, QUERY
from boxlift.templates.attention.ring import Ring, publish_barriers
from boxlift.templates.attention.transfers import is_leader, matrix, wait_for_stores
from boxlift.templates.operands import Transfer
from boxlift.templates.position import Origin, TilePosition, allocate_tiles, tma_copy
from boxlift.templates.signature import Parameter

_VALUES = 1


class Storage:
    """A block's shared memory and barriers. The whole block creates it, before the roles."""

    def __init__(self, plan: BackwardPlan) -> None:
        config = plan.config
        self.owned = [allocate_tiles(each) for each in plan.owned]
        self.streamed = [allocate_tiles(each, config.stages) for each in plan.streamed]
        scores, swizzle = (config.score_buffers, config.rows, config.step), max(SWIZZLE_SPANS)
        self.exchanged = [bl.shared(scores, plan.element, swizzle=swizzle) for _ in range(plan.exchanged)]
        """dS, and then P if the warpgroups share their rows."""
        self.staging = allocate_tiles(plan.summed, CONSUMERS) if plan.summed else None
        """What each warpgroup adds to dQ."""
        rows = config.stages, 1, 1, config.step, 1
        self.statistics = [bl.shared(rows, bl.f32) for _ in plan.statistics if plan.owner == KEY]
        """Those of the streamed queries."""
        is_flagged = plan.owner == KEY and plan.score_mod is None
        self.is_large = bl.shared(config.stages, bl.i32) if is_flagged else None
        """For each stage, whether a log-sum-exp is too large for an FMA."""
        self.loaded = bl.mbarrier.create()
        with bl.one_thread():
            self.loaded.init(arrivals=1)
        self.ring = Ring(self.streamed, config.stages, CONSUMERS * WARPGROUP_THREADS // WARP_THREADS)
        publish_barriers()


class Consumer:
    """One of the two warpgroups. They divide either the owned rows, or the columns of every result."""

    def __init__(
        self, plan: BackwardPlan, parameters: Operands[Parameter], storage: Storage, walk: Walk
    ) -> None:
        self._plan, self._config, self._parameters, self._storage = plan, plan.config, parameters, storage
        self._locate(walk, bl.warpgroup_index() - 1)
        self._totals = {
            i: bl.wgmma.Accumulator(WGMMA_ROWS, storage.owned[i].shape[-1] // plan.config.column_parts)
            for i, _ in plan.stores
        }
        self._starts_dv_early = _VALUES in self._totals and not plan.config.shares_rows
        self._own_statistics: list[bl.Tensor] = []
        if plan.owner == QUERY:
            layout = LinearLayout.wgmma_accumulator(WGMMA_ROWS, plan.config.score_columns)
            origin = walk.batch, walk.first_head, self._first_row, 0
            at = score_position(layout.permuted((None, None, 0, 1)), origin, walk.extents)
            self._own_statistics = load_statistics(plan, parameters.statistics, at)

    def _locate(self, walk: Walk, group: bl.Value) -> None:
        self._walk, self._group = walk, group
        self._row_part: bl.Value | int = 0 if self._config.shares_rows else group
        self._column_part: bl.Value | int = group if self._config.shares_rows else 0
        self._first_row = walk.start + self._row_part * WGMMA_ROWS

    def run(self) -> None:
        storage, config, done = self._storage, self._config, bl.Variable(bl.constant(0, bl.u32))
        storage.loaded.wait(parity=0)
        for step in self._walk.steps():
            if self._plan.score_mod or config.shares_rows:
                # No registers are left to hold a thread's addresses in shared memory through the loop.
                reread_thread_index()
            corner = self._first_row, step.first + self._column_part * config.score_columns
            scores = ScoreTile(self._plan, self._parameters, self._walk, step, corner)
            storage.ring.wait(done.value)
            stage = storage.ring.stage(done.value)
            owned = [_anew(matrix(tile), step) for tile in storage.owned]
            streamed = [matrix(tiles[stage]) for tiles in storage.streamed]
            if config.stages == 1:
                streamed = [_anew(tile, step) for tile in streamed]
            factors = self._score_gradients(scores, stage, owned, streamed)
            buffer = (done.value % config.score_buffers).cast(bl.i32)
            exchanged = [_anew(tiles[buffer], step) for tiles in storage.exchanged]
            if exchanged and config.score_buffers == 1:
                # The other warpgroup may still be multiplying the last step's.
                bl.sync_threads()
            for tile, factor in zip(exchanged, factors, strict=False):
                bl.store(self._own_part(tile), factor)
            self._multiply(step, factors, exchanged, owned[0], streamed)
            storage.ring.release(done.value)
            done.value += 1
        self._store_totals()
        # The block's shared memory must outlive the copies' reads of it.
        wait_for_stores()

    def _score_gradients(
        self, tile: ScoreTile, stage: bl.Value | int, owned: Sequence[bl.Tile], streamed: Sequence[bl.Tile]
    ) -> tuple[bl.Tensor, bl.Tensor]:
        """dS and P. The exponentials run beside the matmul for dP, and the rest beside that for dV."""
        columns = self._config.score_columns
        left = [each.part(self._row_part, WGMMA_ROWS) for each in owned]
        right = [each.part(self._column_part, columns).T for each in streamed]
        # dP starts from minus delta, which then takes no registers of its own. ptxas would wait for a running
        # wgmma before it set an accumulator, so this comes first.
        products = bl.wgmma.Accumulator(WGMMA_ROWS, columns)
        products.write(self._statistic(DELTA, stage, tile.at).to_layout(tile.at.layout).values)
        is_large = self._has_large_log_sum(stage)
        scores = _started(left[0], right[0])
        bl.wgmma.mma(products, left[1], right[1], pending=None)
        bl.wgmma.wait(1)
        probabilities, weights = tile.probabilities(
            scores.value, lambda: self._statistic(LOG_SUM_EXP, stage, tile.at), is_large
        )
        if self._starts_dv_early:
            bl.wgmma.mma(self._totals[_VALUES], probabilities, streamed[_VALUES], pending=None)
        bl.wgmma.wait(int(self._starts_dv_early))
        return tile.gradient(weights, products.value), probabilities

    def _has_large_log_sum(self, stage: bl.Value | int) -> Predicate:
        if self._own_statistics:
            return has_large_shift(finite_sizes(self._own_statistics[LOG_SUM_EXP]))
        flags = self._storage.is_large
        return flags is not None and flags[stage] != 0

    def _statistic(self, position: int, stage: bl.Value | int, at: TilePosition) -> bl.Tensor:
        if self._own_statistics:
            return self._own_statistics[position]
        tile = self._storage.statistics[position][stage]
        return bl.load(
            tile.part(self._column_part, self._config.score_columns, QUERY), at.layout_along([QUERY])
        )

    def _multiply(
        self,
        step: Step,
        factors: Sequence[bl.Tensor],
        exchanged: Sequence[bl.Tile],
        keys: bl.Tile,
        streamed: Sequence[bl.Tile],
    ) -> None:
        """The other matmuls that take dS and P. All are over when it returns."""
        staging = self._storage.staging
        remaining = [i for i in self._totals if i != _VALUES or not self._starts_dv_early]
        if staging:
            wait_for_stores()
        if exchanged:
            bl.tma.fence()
            bl.sync_threads()
        part_of_dq = self._start_dq(exchanged[0].T, keys) if staging else None
        for position in remaining:
            total = self._totals[position]
            left = (exchanged if self._config.shares_rows else factors)[position]
            right = streamed[position].part(self._column_part, total.shape[1], 1)
            bl.wgmma.mma(total, left, right, pending=None)
        if staging and part_of_dq:
            bl.wgmma.wait(len(remaining))
            self._add_to_dq(step, part_of_dq, staging[self._group])
        bl.wgmma.wait()

    def _start_dq(self, gradient: bl.Tile, keys: bl.Tile) -> bl.wgmma.Accumulator:
        if self._config.dq_parts == 1:
            return _started(gradient.part(self._group, WGMMA_ROWS), keys)
        return _started(gradient, keys.part(self._group, keys.shape[1] // CONSUMERS, 1))

    def _add_to_dq(self, step: Step, part: bl.wgmma.Accumulator, staging: bl.Tile) -> None:
        transfer, (descriptor,) = self._plan.summed, self._parameters.summed
        assert transfer is not None
        row, column = (
            (self._group * WGMMA_ROWS, 0) if self._config.dq_parts == 1 else (0, self._group * part.shape[1])
        )
        origin = self._walk.batch, step.head, step.first + row, column
        _store_pieces(part.value, staging, _Destination(transfer, descriptor, origin, "add"))

    def _store_totals(self) -> None:
        """Each gradient leaves through the tile of its operand, once both warpgroups are done with that."""
        if not self._plan.stores:
            return
        reread_thread_index()
        plan, walk = self._plan, self._walk.recomputed()
        self._locate(walk, bl.thread_index() // WARPGROUP_THREADS - 1)
        bl.sync_threads()
        copies = []
        for (position, transfer), descriptor in zip(plan.stores, self._parameters.stores, strict=True):
            total = self._totals[position].value * (1 if position == _VALUES else plan.scale)
            tile = self._storage.owned[position]
            if transfer.element is plan.element:
                bl.store(self._own_part(matrix(tile)), total)
                copies.append(tma_copy(transfer, descriptor, (walk.batch, walk.slice, walk.start, 0), tile))
            else:
                self._store_partial(total, tile, transfer, descriptor)
        if copies:
            bl.tma.fence()
            bl.sync_threads()
            # Only the thread that issues a store can wait for it.
            with bl.when(is_leader() & (self._group == 0)):
                for copy in copies:
                    bl.tma.store(*copy)
                bl.tma.commit_stores()

    def _store_partial(
        self, total: bl.Tensor, space: bl.Tile, transfer: Transfer, descriptor: Parameter
    ) -> None:
        """An f32 gradient is twice as large as the `space` that it goes through."""
        walk, layout, adds = self._walk, transfer.shared, self._plan.adds_slices
        assert layout is not None
        halves = space.view((CONSUMERS, *layout.shape), transfer.element, swizzle=layout.swizzle)
        head = walk.shared_head if adds else walk.slice
        origin = walk.batch, head, self._first_row, self._column_part * total.shape[1]
        destination = _Destination(transfer, descriptor, origin, "add" if adds else None)
        _store_pieces(total, halves[self._group], destination)

    def _own_part(self, tile: bl.Tile) -> bl.Tile:
        rows = tile.part(self._row_part, WGMMA_ROWS)
        return rows.part(self._column_part, tile.shape[1] // self._config.column_parts, 1)


class _Destination(NamedTuple):
    transfer: Transfer
    descriptor: Parameter
    origin: Origin
    reduce: Literal["add"] | None


def _store_pieces(total: bl.Tensor, staging: bl.Tile, to: _Destination) -> None:
    """Stores a warpgroup's accumulator through `staging`, which is free and may have fewer columns."""
    (*outer, column), piece, values = to.origin, staging.shape[-1], list(total.values)
    count = piece * WGMMA_ROWS // WARPGROUP_THREADS
    for number in range(total.shape[1] // piece):
        if number:
            wait_for_stores()
            bl.sync_warpgroup()
        bl.wgmma.store(matrix(staging), bl.concatenate(values[number * count :][:count]))
        bl.tma.fence()
        bl.sync_warpgroup()
        with bl.when(is_leader()):
            origin = *outer, column + number * piece
            bl.tma.store(*tma_copy(to.transfer, to.descriptor, origin, staging), reduce=to.reduce)
            bl.tma.commit_stores()


def _anew(tile: bl.Tile, step: Step) -> bl.Tile:
    return replace(tile, start=step.anew(tile.start))


def _started(a: bl.Tile, b: bl.Tile) -> bl.wgmma.Accumulator:
    """The accumulator of `a @ b`, which is still running."""
    result = bl.wgmma.Accumulator(a.shape[0], b.shape[1])
    bl.wgmma.mma(result, a, b, accumulate=False, pending=None)
    return result
