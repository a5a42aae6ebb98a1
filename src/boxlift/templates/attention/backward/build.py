"""The backward kernel. A block owns some keys and their dK and dV, and streams the queries past them.

One warp loads, and two warpgroups compute. A step takes five matmuls. S and dP come out transposed, so that
P and dS feed dV and dK from registers. dS also goes to shared memory for dQ, which bulk reductions add to an
f32 buffer.

The order of those additions varies. So the deterministic form leaves dQ to a second launch, in which the
roles are swapped: a block owns some queries and their dQ, and streams the keys past them.
"""

from itertools import islice

from boxlift import language as bl
from boxlift.language.module import Module
from boxlift.layout import LinearLayout
from boxlift.target.fragments import WARPGROUP_THREADS
from boxlift.target.limits import WARP_THREADS
from boxlift.templates.attention.backward.configs import CONSUMERS
from boxlift.templates.attention.backward.consumer import Consumer, Storage
from boxlift.templates.attention.backward.plan import BackwardPlan, Operands
from boxlift.templates.attention.backward.scores import LOG_SUM_EXP, finite_sizes, load_statistics
from boxlift.templates.attention.backward.walk import Grid, Walk
from boxlift.templates.attention.exponents import has_large_shift
from boxlift.templates.attention.mods import score_position
from boxlift.templates.attention.problem import AXES, BATCH, HEAD, KEY, QUERY
from boxlift.templates.attention.transfers import is_leader
from boxlift.templates.position import tma_copy
from boxlift.templates.signature import Parameter, declare

_WARPS = WARPGROUP_THREADS // WARP_THREADS
_RASTER_GROUP_L2_SHARE = 0.64
"""How much of L2 the slices that run side by side may stream together."""


def build(plan: BackwardPlan) -> Module:
    module = Module(plan.name, threads=(1 + CONSUMERS) * WARPGROUP_THREADS, target=plan.target)
    with module.host():
        signature = declare(module, len(AXES), 2, [each for group in plan.operands for each in group])
        sizes, (group, slice_heads) = signature.sizes, signature.counts
        batch_slices, tiles = sizes[HEAD] // slice_heads, bl.ceil_div(sizes[plan.owner], plan.config.rows)
        slices = sizes[BATCH] * batch_slices
        room = int(_RASTER_GROUP_L2_SHARE * plan.target.l2_bytes)
        fitting = room // (sizes[plan.streamed_axis] * _streamed_bytes(plan))
        numbers = group, slice_heads, batch_slices, tiles, bl.maximum(bl.minimum(fitting, slices), 1)
        grid = Grid(signature.extents, *(module.parameter(each.cast(bl.u32)) for each in numbers))
        blocks = slices * tiles
    with module.kernel():
        flat = iter(signature.parameters)
        _run_block(plan, grid, Operands(*(tuple(islice(flat, len(each))) for each in plan.operands)))
    module.launch(blocks)
    return module


def _streamed_bytes(plan: BackwardPlan) -> int:
    """What a block reads or adds to for each position that it streams."""
    first, second = (each.shared.shape[-1] for each in plan.streamed if each.shared)
    return (first + second) * plan.element.bytes + (first * plan.summed.element.bytes if plan.summed else 0)


def _run_block(plan: BackwardPlan, grid: Grid, parameters: Operands[Parameter]) -> None:
    with bl.one_thread():
        for descriptor in (*parameters.owned, *parameters.streamed):
            assert isinstance(descriptor, bl.Descriptor)
            bl.tma.prefetch(descriptor)
    storage = Storage(plan)
    producer, consumer = plan.config.registers
    with bl.warps(0, _WARPS, registers=producer), bl.warps(0):
        _produce(plan, parameters, storage, Walk(plan, grid, parameters.lists))
    with bl.warps(_WARPS, CONSUMERS * _WARPS, registers=consumer):
        Consumer(plan, parameters, storage, Walk(plan, grid, parameters.lists)).run()


def _produce(plan: BackwardPlan, parameters: Operands[Parameter], storage: Storage, walk: Walk) -> None:
    origin = walk.batch, walk.shared_head if plan.owner == KEY else walk.first_head, walk.start, 0
    with bl.when(is_leader()):
        storage.loaded.arrive_expect_tx(sum(tile.bytes for tile in storage.owned))
    for transfer, descriptor, tile in zip(plan.owned, parameters.owned, storage.owned, strict=True):
        # In one branch, the many copies of two wide heads would spill uniform registers.
        with bl.when(is_leader()):
            bl.tma.load(*tma_copy(transfer, descriptor, origin, tile), storage.loaded, eviction="evict_first")
    ring, done = storage.ring, bl.Variable(bl.constant(0, bl.u32))
    for step in walk.steps():
        origin = walk.batch, step.head if plan.owner == KEY else walk.shared_head, step.first, 0
        statistics: list[bl.Tensor] = []
        if storage.statistics:
            # These rows may start anywhere, so TMA cannot load them. They are on their way during the wait.
            layout = LinearLayout.blocked((1, 1, plan.config.step, 1), WARP_THREADS)
            at = score_position(layout, [*map(step.anew, origin[:-1]), 0], walk.extents)
            statistics = load_statistics(plan, parameters.statistics, at)
        if storage.is_large is not None:
            is_large = has_large_shift(finite_sizes(statistics[LOG_SUM_EXP]).max(QUERY, keepdims=True))
        ring.wait_empty(done.value)
        stage = ring.stage(done.value)
        for tiles, values in zip(storage.statistics, statistics, strict=True):
            bl.store(tiles[stage], values)
        if storage.is_large is not None:
            with bl.when(is_leader()):
                storage.is_large[stage] = is_large.cast(bl.i32)
        bl.sync_warp()
        with bl.when(is_leader()):
            full = ring.expect_loads(done.value)
            for each in zip(plan.streamed, parameters.streamed, storage.streamed, strict=True):
                transfer, descriptor, tiles = each
                bl.tma.load(*tma_copy(transfer, descriptor, origin, tiles[stage]), full)
        done.value += 1
