"""Plans attention's launches for one config: the maps, the mods, the persistent grid, and any split."""

from dataclasses import dataclass, replace

from boxlift.core.elements import Element
from boxlift.fusion.buffers import OpResult, View, dense_strides, whole
from boxlift.fusion.expression import ExprBuilder, ScalarExpr
from boxlift.target import Target
from boxlift.target.fragments import WARPGROUP_THREADS, WGMMA_ROWS
from boxlift.templates.attention.block_masks import BlockMaskPlan, plan_block_mask
from boxlift.templates.attention.configs import AttentionConfig, ranked_configs
from boxlift.templates.attention.grid import plan_grid
from boxlift.templates.attention.match import OUT, AttentionNest
from boxlift.templates.attention.merge import Partials
from boxlift.templates.attention.mods import ModPlan, is_heavy, plan_mod
from boxlift.templates.attention.problem import AXES, WIDTH, AttentionProblem, Causal
from boxlift.templates.attention.spills import least_spilling_first
from boxlift.templates.attention.transfers import by_pointer, by_tma, padded_width, suits_tma, transfers_in
from boxlift.templates.operands import Argument, Operand, Transfer
from boxlift.templates.template import LaunchPlan, PlannedNest, PlanOptions
from boxlift.templates.tiled.plan import plan_stage

MAX_TUNED_CONFIGS = 4


@dataclass(frozen=True)
class AttentionPlan:
    """The kernel's axes are those of the scores."""

    config: AttentionConfig
    q: Transfer
    k: Transfer
    v: Transfer
    out: Transfer
    out_width: int
    statistics: ScalarExpr
    """What `row_stores` get, from a row's highest score and its sum of weights."""
    row_stores: tuple[Transfer, ...]
    scale: float
    causal: Causal | None
    score_mod: ModPlan | None
    mask_mod: ModPlan | None
    blocks: BlockMaskPlan | None
    is_split: bool
    target: Target

    name = "attention"

    @property
    def threads(self) -> int:
        return (1 + self.config.consumers) * WARPGROUP_THREADS

    @property
    def operands(self) -> list[tuple[Operand, ...]]:
        """q, k and v; the stores; the block mask; and what each mod captures."""
        captured = (mod.captured if mod else () for mod in (self.score_mod, self.mask_mod))
        lists = self.blocks.lists if self.blocks else ()
        return [(self.q, self.k, self.v), (self.out, *self.row_stores), lists, *captured]


class TunableAttention:
    def __init__(self, nest: AttentionNest, options: PlanOptions) -> None:
        self.library_op = None if nest.op.is_flex else nest.name
        self._nest, self._options = nest, options
        self._problem = nest.op.problem.with_shared_heads()
        configs = ranked_configs(self._problem, options.target)
        if nest.op.is_flex and any(map(is_heavy, self._problem.mods)):
            configs = least_spilling_first(configs, lambda config: self._plan(config)[0].kernel)
        self._configs = configs[:MAX_TUNED_CONFIGS]

    def config_count(self) -> int:
        return len(self._configs)

    def launches(self, config: int) -> list[LaunchPlan]:
        return self._plan(self._configs[config])

    def _plan(self, config: AttentionConfig) -> list[LaunchPlan]:
        return plan_attention(self._nest, self._problem, config, self._options)


def plan_attention(
    nest: AttentionNest, problem: AttentionProblem, config: AttentionConfig, options: PlanOptions
) -> list[LaunchPlan]:
    """One launch, or with split keys a second one that merges the parts."""
    target, blocks, results = options.target, problem.blocks, nest.results
    grid = plan_grid(problem, config, target)
    shape, builder = (*problem.q.shape[:WIDTH], problem.v.shape[WIDTH]), ExprBuilder()
    peak, norm = (builder.operand(position, Element.F32) for position in (0, 1))
    if grid.is_split:
        partials = Partials.of(nest.name, shape, grid.divisors.splits)
        out, rows = partials.sums, {partials.peaks: peak, partials.norms: norm}
        merging = list(plan_stage(list(partials.merging(nest.op, results)), options))
    else:
        out, merging = results.get(OUT) or _unread_output(nest, shape), []
        rows = {view: nest.op.statistic(role, peak, norm) for role, view in results.items() if role != OUT}
    q = by_tma(problem.q, config.consumer_queries, heads=config.heads)
    loads = [q, by_tma(problem.k, config.keys), by_tma(problem.v, config.keys)]
    stores = [_output(out, problem, config, target)]
    stores += [by_pointer(view, is_store=True, reason="one number for each query") for view in rows]
    block_mask, lists = plan_block_mask(blocks)
    (score_mod, for_score), (mask_mod, for_mask) = (
        plan_mod(mod, problem.load_vector) for mod in (problem.score_mod, problem.mask_mod)
    )
    q_transfer, k_transfer, v_transfer, out_transfer, *row_stores = transfers_in([*loads, *stores])
    kernel = AttentionPlan(
        config,
        q_transfer,
        k_transfer,
        v_transfer,
        out_transfer,
        int(shape[WIDTH]),
        builder.finish(list(rows.values())),
        tuple(row_stores),
        problem.scale,
        problem.causal,
        score_mod,
        mask_mod,
        block_mask,
        grid.is_split,
        target,
    )
    arguments = (*loads, *stores, *lists, *for_score, *for_mask)
    return [
        LaunchPlan(
            kernel,
            (PlannedNest(replace(nest, stores=(out, *rows)), arguments, (*grid.counts, *grid.divisors)),),
        ),
        *merging,
    ]


def _output(out: View, problem: AttentionProblem, config: AttentionConfig, target: Target) -> Argument:
    tile_bytes = config.consumers * WGMMA_ROWS * padded_width(out) * out.element.bytes
    if config.is_decode or out.element is Element.F32:
        reason = "it is little beside the keys and values"
    elif problem.blocks and problem.blocks.queries % config.consumer_queries:
        reason = "a tile may end with its block of the mask"
    elif config.shared_bytes(problem) + tile_bytes > target.tile_space_bytes:
        reason = "q, k and v take all the shared memory"
    elif not suits_tma(out, is_store=True):
        reason = "its rows are not contiguous"
    else:
        return by_tma(out, WGMMA_ROWS, is_store=True)
    return by_pointer(out, is_store=True, vector=2, reason=reason)


def _unread_output(nest: AttentionNest, shape: tuple[int, ...]) -> View:
    """The kernel always stores an output, even for a program that reads only the log-sum-exp."""
    element = nest.op.problem.q.element
    return whole(OpResult(nest.name, element, shape, dense_strides(shape, AXES), nest.op, OUT))
