"""Plans the launches of attention's backward for one config: one for dK and dV, and maybe one for dQ."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Generic, NamedTuple, TypeVar

from boxlift.core.elements import Element
from boxlift.fusion.buffers import IndexedView, View, memory_order
from boxlift.fusion.ops import Op
from boxlift.fusion.template_nest import Refused
from boxlift.layout import BlockShape
from boxlift.target import Target
from boxlift.target.fragments import WGMMA_ROWS
from boxlift.templates.attention.backward.configs import BackwardConfig, Workload, ranked_configs
from boxlift.templates.attention.backward.match import (
    DK,
    DQ,
    DQ_SUM,
    DV,
    AttentionBackwardNest,
    CapturedGradient,
)
from boxlift.templates.attention.block_masks import BlockMaskPlan, plan_block_mask
from boxlift.templates.attention.mods import ModPlan, is_heavy, plan_mod
from boxlift.templates.attention.problem import AXES, FIRST_CAPTURED, KEY, QUERY, Causal, Mod
from boxlift.templates.attention.spills import least_spilling_first
from boxlift.templates.attention.transfers import by_pointer, by_tma, padded_width, transfers_in
from boxlift.templates.operands import Argument, IndexedPointer, Operand, Transfer
from boxlift.templates.template import LaunchPlan, PlannedNest, PlanOptions

T = TypeVar("T")


class Operands(NamedTuple, Generic[T]):
    """The kernel's operands, in the order in which a launch passes them. See `BackwardPlan`."""

    owned: tuple[T, ...]
    streamed: tuple[T, ...]
    statistics: tuple[T, ...]
    lists: tuple[T, ...]
    stores: tuple[T, ...]
    summed: tuple[T, ...]
    score_mod: tuple[T, ...]
    mask_mod: tuple[T, ...]
    captured: tuple[T, ...]


@dataclass(frozen=True)
class CapturedPlan:
    target: Transfer
    """Its axes are all those along which the address changes, by a stride or by an index."""
    indices: ModPlan | None

    @property
    def operands(self) -> tuple[Operand, ...]:
        return self.target, *(self.indices.captured if self.indices else ())


@dataclass(frozen=True)
class BackwardPlan:
    """The kernel's axes are those of the scores."""

    config: BackwardConfig
    owner: int
    """The axis of which a block owns a part: `KEY`, or `QUERY` in the launch that computes only dQ."""
    owned: tuple[Transfer, ...]
    """k and v, or q and dO."""
    streamed: tuple[Transfer, ...]
    statistics: tuple[Transfer, ...]
    """The log-sum-exp and delta."""
    stores: tuple[tuple[int, Transfer], ...]
    """The gradients of the owned operands, each with its operand's position. Partial ones are f32."""
    adds_slices: bool
    """Whether the blocks of a group add those to one head."""
    summed: Transfer | None
    """The f32 dQ that each step adds to."""
    scale: float
    is_base_2: bool
    causal: Causal | None
    score_mod: ModPlan | None
    mask_mod: ModPlan | None
    blocks: BlockMaskPlan | None
    captured: tuple[CapturedPlan, ...]
    target: Target

    @property
    def name(self) -> str:
        return "attention_backward" if self.owner == KEY else "attention_backward_dq"

    @property
    def element(self) -> Element:
        return self.owned[0].element

    @property
    def streamed_axis(self) -> int:
        return QUERY if self.owner == KEY else KEY

    @property
    def has_unit_derivatives(self) -> bool:
        return self.score_mod is None or len(self.score_mod.expression.results) == 1

    @property
    def exchanged(self) -> int:
        return self.config.exchanged(tuple(position for position, _ in self.stores), self.summed is not None)

    @property
    def operands(self) -> Operands[Operand]:
        return Operands(
            self.owned,
            self.streamed,
            self.statistics,
            self.blocks.lists if self.blocks else (),
            tuple(transfer for _, transfer in self.stores),
            (self.summed,) if self.summed else (),
            self.score_mod.captured if self.score_mod else (),
            self.mask_mod.captured if self.mask_mod else (),
            tuple(operand for each in self.captured for operand in each.operands),
        )


class TunableAttentionBackward:
    def __init__(self, nest: AttentionBackwardNest, options: PlanOptions) -> None:
        self.library_op = None if nest.op.is_flex else nest.name
        wanted = {KEY: nest.results.keys() - {DQ}, QUERY: DQ in nest.results}
        self._passes = [_Pass(nest, owner, options.target) for owner in wanted if wanted[owner]]

    def config_count(self) -> int:
        return max(len(each.configs) for each in self._passes)

    def launches(self, config: int) -> list[LaunchPlan]:
        return [each.plan(each.configs[min(config, len(each.configs) - 1)]) for each in self._passes]


class _Pass:
    """The launch whose blocks own parts of one axis. It computes only the results that something needs."""

    def __init__(self, nest: AttentionBackwardNest, owner: int, target: Target) -> None:
        op, problem, results = nest.op, nest.op.problem, nest.results
        self._nest, self._owner, self._target = nest, owner, target
        self._owned, self._streamed = (problem.k, problem.v), (problem.q, op.grad_out)
        self._blocks, roles = problem.blocks, [DK, DV]
        if owner == QUERY:
            self._owned, self._streamed = self._streamed, self._owned
            self._blocks, roles = op.blocks_by_queries, [DQ]
        self._stores = {position: results[role] for position, role in enumerate(roles) if role in results}
        self._summed = results.get(DQ_SUM)
        captured = {i: each for i, each in enumerate(op.captured) if each.role in results and owner == KEY}
        self._captured = list(captured.values())
        self._score_mod = problem.score_mod and _with_derivatives(problem.score_mod, list(captured))
        block_size = None
        if self._blocks:
            sizes = self._blocks.keys, self._blocks.queries
            block_size = sizes if owner == KEY else sizes[::-1]
        work = Workload(
            (padded_width(problem.k), padded_width(problem.v)),
            tuple(self._stores),
            self._summed is not None,
            _mod_tiles(self._score_mod, self._captured) + (owner == KEY) / 2,
            sum(not {QUERY, KEY} <= set(_moving_axes(each)) for each in self._captured),
        )
        self.configs = ranked_configs(work, block_size, target)
        if not self.configs:
            raise Refused(nest.name, "too many captured tensors need gradients")
        if op.is_flex and any(map(is_heavy, problem.mods)):
            self.configs = least_spilling_first(self.configs, lambda config: self.plan(config).kernel)

    def plan(self, config: BackwardConfig) -> LaunchPlan:
        nest, op, problem = self._nest, self._nest.op, self._nest.op.problem
        # An operand is cut into the same parts as the results of the matmuls that have it as B.
        owned_parts = max(config.column_parts, config.dq_parts if self._summed else 1), config.column_parts
        owned = [by_tma(view, config.rows, parts=n) for view, n in zip(self._owned, owned_parts, strict=True)]
        streamed = [by_tma(view, config.step, parts=config.column_parts) for view in self._streamed]
        statistics = [
            by_pointer(view, reason="one number for each query") for view in (op.log_sum_exp, op.delta)
        ]
        block_mask, lists = plan_block_mask(self._blocks)
        stores = [
            # The operand's tile has room for half of what each warpgroup holds in f32.
            _in_pieces(view, 2 * config.column_parts)
            if view.element is Element.F32
            else by_tma(view, config.rows, is_store=True, parts=owned_parts[i])
            for i, view in self._stores.items()
        ]
        summed = []
        if self._summed:
            summed.append(_in_pieces(self._summed, padded_width(self._summed) // config.staged_columns))
        (score_mod, for_score), (mask_mod, for_mask) = map(plan_mod, (self._score_mod, problem.mask_mod))
        captured = [self._plan_captured(each) for each in self._captured]
        kernel = BackwardPlan(
            config,
            self._owner,
            transfers_in(owned),
            transfers_in(streamed),
            transfers_in(statistics),
            tuple(zip(self._stores, transfers_in(stores), strict=True)),
            op.adds_slices,
            next(iter(transfers_in(summed)), None),
            problem.scale,
            op.is_flex,
            problem.causal,
            score_mod,
            mask_mod,
            block_mask,
            tuple(each for each, _ in captured),
            self._target,
        )
        arguments = (*owned, *streamed, *statistics, *lists, *stores, *summed, *for_score, *for_mask)
        arguments += tuple(argument for _, each in captured for argument in each)
        written = [*self._stores.values(), *filter(None, [self._summed])]
        written += dict.fromkeys(nest.results[each.role] for each in self._captured)
        counts = problem.group, op.slice_heads if self._owner == KEY else 1
        return LaunchPlan(kernel, (PlannedNest(replace(nest, stores=tuple(written)), arguments, counts),))

    def _plan_captured(self, gradient: CapturedGradient) -> tuple[CapturedPlan, list[Argument]]:
        view = replace(gradient.target, buffer=self._nest.results[gradient.role].buffer)
        target, (indices, arguments) = by_pointer(view, is_store=True), plan_mod(gradient.indices)
        (transfer,) = transfers_in([target])
        if isinstance(transfer.method, IndexedPointer):
            method = replace(transfer.method, accumulates=True)
            transfer = replace(transfer, axes=_moving_axes(gradient), method=method)
        return CapturedPlan(transfer, indices), [target._replace(operand=transfer), *arguments]


def _with_derivatives(mod: Mod, captured: Sequence[int]) -> Mod:
    """The mod with its derivatives by the score and by these captured tensors, or with none if all are 1."""
    expression = mod.expression
    score, *derivatives = expression.results
    wanted = [derivatives[position] for position in (0, *(1 + each for each in captured)) if derivatives]
    if all(expression.nodes[i].op is Op.CONSTANT and expression.nodes[i].constant == 1 for i in wanted):
        wanted = []
    return replace(mod, expression=replace(expression, results=(score, *wanted)))


def _mod_tiles(score_mod: Mod | None, captured: Sequence[CapturedGradient]) -> float:
    """An estimate of the registers that `score_mod` adds, in tiles of scores."""
    derivatives = len(score_mod.expression.results) - 1 if score_mod else 0
    tiles = max(derivatives - 0.5, 0) + len(captured)
    for view in (each for each in (score_mod.captured if score_mod else ()) if isinstance(each, View)):
        # A matrix has an element for each score, and a vector may have one for every other.
        tiles += 1.5 if isinstance(view, IndexedView) else sum(map(bool, view.strides[QUERY:])) ** 2 / 4
    return tiles


def _moving_axes(gradient: CapturedGradient) -> tuple[int, ...]:
    axes = set(memory_order(gradient.target))
    if indices := gradient.indices:
        for position in indices.expression.operands:
            if position in AXES:
                axes.add(position)
            elif isinstance(operand := indices.captured[position - FIRST_CAPTURED], View):
                axes.update(memory_order(operand))
    return tuple(sorted(axes))


def _in_pieces(view: View, parts: int) -> Argument:
    """A store of one warpgroup's rows, with shared memory for only one of the parts of those."""
    argument = by_tma(view, WGMMA_ROWS, is_store=True, parts=parts)
    (transfer,) = transfers_in([argument])
    assert transfer.shared is not None
    *outer, width = transfer.shared.shape
    shared = replace(transfer.shared, shape=BlockShape((*outer, width // parts)))
    return argument._replace(operand=replace(transfer, shared=shared))
