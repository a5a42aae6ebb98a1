"""The attention kernel: a persistent grid, in which one thread loads and one to three warpgroups compute.

The schedule is that of FlashAttention-3 (Shah et al., arXiv 2407.08608). A warpgroup starts one step's
`q @ k.T` together with the last step's `weights @ v`, and takes the softmax of the first while the second
runs. The warpgroups start their wgmmas in turn, so that one's softmax also runs beside the others' wgmmas.
"""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from itertools import islice

from boxlift import language as bl
from boxlift.language.assembly import inline_asm
from boxlift.language.module import Module
from boxlift.language.tensors.block_pointer import Axis
from boxlift.language.threads import reread_thread_index
from boxlift.language.tma import Eviction
from boxlift.target.fragments import WARPGROUP_THREADS, WGMMA_ROWS
from boxlift.target.limits import WARP_THREADS
from boxlift.templates.attention.configs import REGISTERS
from boxlift.templates.attention.division import Divisor
from boxlift.templates.attention.grid import Counts, Divisors
from boxlift.templates.attention.mods import score_position
from boxlift.templates.attention.plan import AttentionPlan
from boxlift.templates.attention.problem import AXES, BATCH, KEY
from boxlift.templates.attention.registers import depending_on, pinned, uniform
from boxlift.templates.attention.ring import Ring, publish_barriers
from boxlift.templates.attention.schedule import Schedule, Tile
from boxlift.templates.attention.softmax import OnlineSoftmax, rows_layout
from boxlift.templates.attention.transfers import is_leader, matrix, wait_for_stores
from boxlift.templates.emitter import evaluate
from boxlift.templates.operands import Route, Transfer
from boxlift.templates.position import TilePosition, allocate_tiles, tma_copy
from boxlift.templates.signature import Parameter, Signature, declare

_WARPS = WARPGROUP_THREADS // WARP_THREADS


def build(plan: AttentionPlan) -> Module:
    module = Module(plan.name, threads=plan.threads, target=plan.target)
    with module.host():
        operands = [operand for group in plan.operands for operand in group]
        signature = declare(module, len(AXES), len(Counts._fields) + len(Divisors._fields), operands)
        numbers = iter(signature.counts)
        counts = Counts(*(module.parameter(next(numbers).cast(bl.u32)) for _ in Counts._fields))
        divisors = Divisors(*(Divisor.passed(module, number) for number in numbers))
    with module.kernel():
        _Block(plan, signature, counts, divisors).run()
    module.launch(signature.counts[0])
    return module


class _Block:
    def __init__(
        self, plan: AttentionPlan, signature: Signature, counts: Counts[bl.Value], divisors: Divisors[Divisor]
    ) -> None:
        self._plan, self._config = plan, (config := plan.config)
        parameters = iter(signature.parameters)
        self._maps, self._stores, lists, *self._captured = (
            tuple(islice(parameters, len(group))) for group in plan.operands
        )
        self._schedule = Schedule(plan, signature.extents, counts, divisors, lists)
        self._q = allocate_tiles(plan.q, config.consumers)
        self._k, self._v = (allocate_tiles(operand, config.stages) for operand in (plan.k, plan.v))
        self._out = allocate_tiles(plan.out, config.consumers) if plan.out.route is Route.TMA else None
        self._q_ring, self._k_ring, self._v_ring = (
            Ring([tiles], stages, config.consumers * _WARPS)
            for tiles, stages in ((self._q, 1), (self._k, config.stages), (self._v, config.stages))
        )
        publish_barriers()
        is_shared = config.consumers > 1
        self._turns = bl.NamedBarrier(2 * WARPGROUP_THREADS, config.consumers) if is_shared else None

    def run(self) -> None:
        producer, consumer = REGISTERS[self._config.consumers]
        with bl.warps(0, _WARPS, registers=producer), bl.one_thread():
            for descriptor in self._maps:
                assert isinstance(descriptor, bl.Descriptor)
                bl.tma.prefetch(descriptor)
            self._for_each_tile(self._produce)
        with bl.warps(_WARPS, self._config.consumers * _WARPS, registers=consumer):
            self._consume()

    def _for_each_tile(self, work: Callable[[Tile], None]) -> None:
        """Each role counts its own waves, and the steps of all its tiles so far."""
        self._wave, self._steps_done = (bl.Variable(bl.constant(0, bl.u32)) for _ in range(2))
        for _ in bl.while_loop(lambda: self._schedule.has_tile(self._wave.value)):
            work(self._schedule.tile(self._wave.value))
            self._wave.value += 1

    def _produce(self, tile: Tile) -> None:
        plan, config, (q_map, k_map, v_map) = self._plan, self._config, self._maps
        # Other tiles read the same k and v, unless one tile has all the queries.
        eviction: Eviction | None = None if config.is_decode else "evict_last"
        done = self._steps_done
        for number in bl.loop(tile.steps):
            origin = tile.batch, tile.kv_head, self._schedule.step(tile, number).key, 0
            stage, full = self._k_ring.stage(done.value), self._k_ring.acquire(done.value)
            bl.tma.load(*tma_copy(plan.k, k_map, origin, self._k[stage]), full, eviction=eviction)
            # The first keys are on their way before the last tile gives up its queries.
            with bl.when(number == 0):
                full = self._q_ring.acquire(self._wave.value)
                # Unrolled by LLVM or ptxas, the many copies of a wide head would spill uniform registers.
                for group in bl.loop(depending_on(done.value, config.consumers)):
                    inline_asm('.pragma "nounroll";', [])
                    corner = tile.batch, tile.head, tile.query + group * config.consumer_queries, 0
                    bl.tma.load(
                        *tma_copy(plan.q, q_map, corner, self._q[group]), full, eviction="evict_first"
                    )
            full = self._v_ring.acquire(done.value)
            bl.tma.load(*tma_copy(plan.v, v_map, origin, self._v[stage]), full, eviction=eviction)
            done.value += 1

    def _consume(self) -> None:
        consumers, turns = self._config.consumers, self._turns
        group = bl.warpgroup_index() - 1 if turns else 0
        if turns:
            with bl.when(group == consumers - 1):
                turns[0].arrive()
        self._for_each_tile(partial(self._attend, group=group))
        if turns:
            with bl.when(group == 0):
                turns[0].sync()
        if self._out:
            # The block's shared memory must outlive the copy's reads of it.
            wait_for_stores()

    def _attend(self, tile: Tile, group: bl.Value | int) -> None:
        config, schedule, turns, element = self._config, self._schedule, self._turns, self._plan.v.element
        k_ring, v_ring, done = self._k_ring, self._v_ring, self._steps_done
        reread_thread_index()
        softmax = OnlineSoftmax(schedule, self._position(tile, group), self._captured)
        step, total = schedule.step(tile, 0), bl.wgmma.Accumulator(WGMMA_ROWS, self._v.shape[-1])
        self._q_ring.wait(self._wave.value)
        k_ring.wait(done.value)
        first = bl.wgmma.dot(self._queries(group), self._keys(uniform(done.value)))
        k_ring.release(done.value)
        weights = bl.Variable(softmax.update(first.values, step)[0].values.cast(element))
        layout = rows_layout(config.heads, total.shape[1])
        v_ring.wait(done.value)
        for number in bl.loop(1, tile.steps):
            step, last, queries = schedule.step(tile, number), uniform(done.value), self._queries(group)
            this = last + 1
            scores = bl.wgmma.Accumulator._unwritten(WGMMA_ROWS, config.keys, bl.f32)
            k_ring.wait(this)
            if turns:
                turns[group].sync()
            bl.wgmma.mma(scores, queries, self._keys(this), accumulate=False, pending=None)
            bl.wgmma.mma(total, weights.value, self._values(last), pending=None)
            if turns:
                turns[bl.select(group == config.consumers - 1, 0, group + 1)].arrive()
            bl.wgmma.wait(1)
            k_ring.release(this)
            following, fading = softmax.update(scores.read(), step)
            # Within one basic block, ptxas hoists the wait for the wgmma above the softmax. The loop in the
            # ring's wait keeps them apart, and the empty asm keeps LLVM from sinking the softmax past it.
            inline_asm("", [each.ssa for each in following.values])
            v_ring.wait(this)
            bl.wgmma.wait()
            v_ring.release(last)
            weights.value, done.value = following.values.cast(element), this
            total.write((bl.Tensor(total.read(), layout) * fading).values)
        self._q_ring.release(self._wave.value)
        bl.wgmma.mma(total, weights.value, self._values(uniform(done.value)), pending=None)
        peak, norm = softmax.finish()
        # Working out the tile's place again saves the registers that would hold it through the loop.
        reread_thread_index()
        at = self._output_position(schedule.tile(self._wave.value), group)
        bl.wgmma.wait()
        v_ring.release(done.value)
        done.value += 1
        self._store(bl.Tensor(total.read(), layout), peak, norm, at, group)

    def _queries(self, group: bl.Value | int) -> bl.Tile:
        """The shuffle also keeps its matrix descriptors from being made ahead of the loops, and held."""
        tile = matrix(self._q[group])
        return replace(tile, start=uniform(bl.constant(0, bl.i32) + tile.start))

    def _keys(self, number: bl.Value) -> bl.Tile:
        return matrix(self._k[self._k_ring.stage(number)]).T

    def _values(self, number: bl.Value) -> bl.Tile:
        return matrix(self._v[self._v_ring.stage(number)])

    def _position(self, tile: Tile, group: bl.Value | int) -> TilePosition:
        """Where a warpgroup's part of the tile starts among the scores."""
        config, extents = self._config, self._schedule.extents
        origin = tile.batch, tile.head, tile.query + group * config.consumer_queries, 0
        limits = extents[BATCH], tile.head_limit, pinned(tile.query_limit), extents[KEY]
        return score_position(rows_layout(config.heads, config.keys), origin, limits)

    def _output_position(self, tile: Tile, group: bl.Value | int) -> TilePosition:
        """The parts of split keys follow each other along the batch."""
        (batch, heads, queries, _), width = self._position(tile, group).axes, self._plan.out_width
        batch = replace(batch, origin=tile.split * batch.extent + tile.batch)
        columns = Axis(0, bl.constant(width, bl.i32), inside=width, may_fit=False)
        return TilePosition(
            rows_layout(self._config.heads, self._v.shape[-1]), (batch, heads, queries, columns)
        )

    def _store(
        self, sums: bl.Tensor, peak: bl.Tensor, norm: bl.Tensor, at: TilePosition, group: bl.Value | int
    ) -> None:
        plan, (target, *row_targets) = self._plan, self._stores
        readers = {0: lambda: peak, 1: lambda: norm}
        statistics = evaluate(plan.statistics, plan.statistics.results, readers, at)
        for store, row_target, value in zip(plan.row_stores, row_targets, statistics, strict=True):
            _store_by_pointer(value, at, store, row_target)
        if not plan.is_split:
            sums *= bl.select(norm == 0, 0.0, bl.math.reciprocal(norm, approx=True))
        if self._out is None:
            _store_by_pointer(sums, at, plan.out, target)
            return
        wait_for_stores()
        bl.sync_warpgroup()
        bl.store(self._out[group], sums)
        bl.tma.fence()
        bl.sync_warpgroup()
        with bl.when(is_leader()):
            bl.tma.store(*tma_copy(plan.out, target, at.origin, self._out[group]))
            bl.tma.commit_stores()


def _store_by_pointer(value: bl.Tensor, at: TilePosition, store: Transfer, target: Parameter) -> None:
    """Stores the whole tile's shape, since the rows past an axis of extent 1 hold other values."""
    bl.store(replace(at.block_pointer(store, target), shape=value.shape), value)
