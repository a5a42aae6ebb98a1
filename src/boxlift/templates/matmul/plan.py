"""Plans the launches of matmuls for one config: the kernel, and the sum of a split K."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial

from boxlift.core.integers import minimum
from boxlift.fusion.expression import ScalarExpr
from boxlift.fusion.fast_math import with_fast_math
from boxlift.fusion.sizes import divisibility
from boxlift.language.tma import Eviction
from boxlift.target import Target
from boxlift.target.fragments import WARPGROUP_THREADS
from boxlift.templates.matmul.configs import (
    FEW_ROWS,
    MatmulConfig,
    estimate,
    is_large,
    is_skinny,
    ranked_configs,
    tuned_shape,
)
from boxlift.templates.matmul.form import Partials, Ragged
from boxlift.templates.matmul.match import MatmulNest
from boxlift.templates.matmul.passes import split_along_k, with_padded_operands
from boxlift.templates.matmul.problem import MatmulProblem
from boxlift.templates.matmul.transfers import by_pointer, epilogue_tensor, main_operand, table
from boxlift.templates.operands import Argument, Operand, Route, Transfer, transfers_of, with_numbers
from boxlift.templates.template import LaunchPlan, PlannedNest, PlanOptions
from boxlift.templates.tiled.plan import TunableStage

MAX_TUNED_CONFIGS = 6


@dataclass(frozen=True)
class ProblemPlan:
    """One matmul of a launch. Its axes are the batches, then M, N and K."""

    batch_axes: int
    a: tuple[Transfer, ...]
    b: tuple[Transfer, ...]
    """With several sums, one of `a` and `b` has an operand for each."""
    tables: tuple[Transfer, ...]
    """The block scales of each A and each B, or the ends of the groups."""
    operands: tuple[tuple[int, Operand], ...]
    """The epilogue's operands, each with its position in the expression."""
    expression: ScalarExpr
    stores: tuple[Transfer, ...]
    edge_stores: tuple[Transfer, ...]
    """With groups along M, each store that goes by TMA again, by pointer, for the edges of a group."""
    evictions: tuple[Eviction | None, Eviction | None]
    """The hints to L2 for A and for B."""
    partials: Partials | None
    masks_reductions: bool
    """Whether the last block that the epilogue reduces may be short."""

    @property
    def arguments(self) -> tuple[Operand, ...]:
        epilogue = (operand for _, operand in self.operands)
        return (*self.a, *self.b, *self.tables, *epilogue, *self.stores, *self.edge_stores)


@dataclass(frozen=True)
class MatmulPlan:
    config: MatmulConfig
    problems: tuple[ProblemPlan, ...]
    """They share the ring of stages, and their tiles are numbered one after the other."""
    promotes: bool
    scale_extents: tuple[int, ...]
    """How many rows of each A, and how many columns of each B, share a block scale, if they have any."""
    ragged: Ragged | None
    is_split: bool
    """Whether the first batch axis counts parts of K."""
    target: Target

    name = "matmul"

    @property
    def threads(self) -> int:
        return (1 + self.config.consumers) * WARPGROUP_THREADS


class TunableMatmul:
    def __init__(self, nest: MatmulNest, options: PlanOptions) -> None:
        self.library_op, self._options = nest.name, options
        self._problems = prepared([nest, *nest.siblings], options.target)
        self._configs = ranked_configs(self._problems, options.target)[:MAX_TUNED_CONFIGS]

    def config_count(self) -> int:
        return len(self._configs)

    def launches(self, config: int) -> list[LaunchPlan]:
        chosen, problems, totals = self._configs[config], self._problems, []
        if chosen.splits > 1:
            split = [split_along_k(each, chosen.splits) for each in problems]
            problems, totals = [parts for parts, _ in split], [total for _, total in split]
        # The kernel takes the number of splits at run time.
        matmul = plan_matmul(problems, replace(chosen, splits=1), self._options.target)
        return [matmul, *(TunableStage(totals, self._options).launches(0) if totals else [])]


def prepared(nests: Sequence[MatmulNest], target: Target) -> list[MatmulProblem]:
    """The matmuls of one launch as the kernel takes them: with padded operands, and the better way round."""
    copies = dict(nests[0].padded_copies)
    problems = [with_padded_operands(each.problem, copies) for each in nests]
    first, large = problems[0], is_large(problems)
    if first.form.groups or first.form.reduces:
        return problems

    if len(first.a) > 1:
        # Several operands fit side by side more freely as B, so that is where they start.
        problems = [each.swapped() for each in problems]
    if not large:
        return problems
    sizes = [tuned_shape(each, large=True)[-3:-1] for each in problems]
    if not is_skinny(sizes):
        return problems
    ways = [problems, [each.swapped() for each in problems]]
    if all(m <= FEW_ROWS and m < n for m, n in sizes):
        ways.reverse()
    # The long axis is usually M, of which each tile takes 64. As N it can be cut into narrower tiles.
    if (usual := estimate(ways[0], target)).fills and usual.launches == 1:
        return ways[0]
    other = estimate(ways[1], target)
    return ways[other.fills and (not usual.fills or other.cycles < usual.cycles)]


def plan_matmul(problems: Sequence[MatmulProblem], config: MatmulConfig, target: Target) -> LaunchPlan:
    """The grid is persistent, unless a cluster splits K: each such cluster has one tile."""
    tiles = sum(config.tile_count(each.nest.shape, each.form.ragged) for each in problems)
    clusters = tiles if config.cluster_splits > 1 else minimum(tiles, config.resident_clusters(target))
    plans, nests = [], []
    for problem in problems:
        plan, arguments = _plan_problem(problem, config, _evictions(problem, problems, config))
        operands = *problem.nest.operands, *problem.form.tables
        nest = replace(problem.nest, operands=operands, stores=problem.stores)
        plans.append(plan)
        nests.append(PlannedNest(nest, arguments, (clusters,)))
    kernel = MatmulPlan(config, tuple(plans), *problems[0].form.main_loop, problems[0].is_split, target)
    return LaunchPlan(kernel, tuple(nests))


def _plan_problem(
    problem: MatmulProblem, config: MatmulConfig, evictions: tuple[Eviction | None, Eviction | None]
) -> tuple[ProblemPlan, tuple[Argument, ...]]:
    operand = partial(main_operand, problem, step_bytes=config.step_bytes)
    a = [operand(each, problem.m, config.rows) for each in problem.a]
    b = [operand(each, problem.n, config.columns, shares=config.cluster) for each in problem.b]
    tables = [table(view, is_along_n=i >= len(a)) for i, view in enumerate(problem.form.tables)]
    used = problem.epilogue_operands
    tensors = (epilogue_tensor(problem, access, config.subtile_columns) for access in problem.epilogue)
    loaded, stored = tuple(with_numbers(problem.nest, used.values(), tensors)), tuple(tensors)
    edges = [
        by_pointer(problem, access, "where a group ends within a subtile, its rows are masked")
        for transfer, access, _ in transfers_of(stored)
        if transfer.route is Route.TMA and problem.form.ragged is Ragged.M
    ]

    def transfers(arguments: Sequence[Argument]) -> tuple[Transfer, ...]:
        return tuple(transfer for transfer, _, _ in transfers_of(arguments))

    axis, block = problem.reduced_blocks
    plan = ProblemPlan(
        batch_axes=problem.m,
        a=transfers(a),
        b=transfers(b),
        tables=transfers(tables),
        operands=tuple(zip(used, (argument.operand for argument in loaded), strict=True)),
        expression=with_fast_math(problem.nest.expression),
        stores=transfers(stored),
        edge_stores=transfers(edges),
        evictions=evictions,
        partials=problem.form.partials,
        masks_reductions=bool(problem.form.partials and divisibility(problem.nest.shape[axis]) % block),
    )
    return plan, (*a, *b, *tables, *loaded, *stored, *edges)


def _evictions(
    problem: MatmulProblem, launch: Sequence[MatmulProblem], config: MatmulConfig
) -> tuple[Eviction | None, Eviction | None]:
    """An operand that is read only once leaves L2 first, so that it does not push out one that is reread."""
    if not is_large(launch) or problem.form.ragged is Ragged.M:
        return None, None
    *batches, m, n, _ = tuned_shape(problem, large=True)
    first_batch = int(problem.is_split or problem.form.ragged is Ragged.K)
    elsewhere = {op.view.buffer for other in launch if other is not problem for op in (*other.a, *other.b)}
    once = [
        in_one_tile
        and operand.view.buffer not in elsewhere
        and all(axis in operand.axes for axis in range(first_batch, len(batches)))
        for operand, in_one_tile in (
            (problem.a[0], n <= config.columns),
            (problem.b[0], m <= config.rows * config.cluster),
        )
    ]
    if not any(once):
        return None, None
    return "evict_first" if once[0] else "evict_last", "evict_first" if once[1] else "evict_last"
