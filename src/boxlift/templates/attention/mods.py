"""Applies a mod to a tile of scores, which may hold the queries or the keys in its rows."""

from collections.abc import Container, Mapping, Sequence
from dataclasses import dataclass
from functools import partial

from boxlift import language as bl
from boxlift.core.elements import Element
from boxlift.fusion.buffers import IOTA, Scalar, View, memory_order
from boxlift.fusion.expression import ScalarExpr
from boxlift.fusion.ops import Op
from boxlift.language.tensors.block_pointer import Axis
from boxlift.layout import LinearLayout
from boxlift.templates.accesses import Access
from boxlift.templates.attention.captured import CapturedTensor, coordinates_at
from boxlift.templates.attention.problem import AXES, FIRST_CAPTURED, GRADIENT, HEAD, KEY, QUERY, SCORE, Mod
from boxlift.templates.attention.transfers import by_pointer
from boxlift.templates.emitter import APPROXIMATIONS, Reader, TileValue, evaluate
from boxlift.templates.operands import Argument, Iota, Operand, Pointer, Route, Transfer
from boxlift.templates.position import Origin, TilePosition
from boxlift.templates.signature import Parameter

_LIGHT_COST = 40
"""A mod with more arithmetic than this for each score needs registers for its intermediate values."""
_UNPAIRED_ADDRESSES = 0.5
"""The registers for each score that addresses take if neighbours cannot share a load."""


@dataclass(frozen=True)
class ModPlan:
    expression: ScalarExpr
    captured: tuple[Operand, ...]


def plan_mod(mod: Mod | None, vector: int = 1) -> tuple[ModPlan | None, list[Argument]]:
    """The mod as a kernel's plan holds it, and the arguments for its captured operands.

    Loads take up to `vector` neighbours, so the origin of every tile must be a multiple of that.
    """
    if mod is None:
        return None, []
    arguments = [_argument(each, vector) for each in mod.captured]
    return ModPlan(mod.expression, tuple(each.operand for each in arguments)), arguments


def registers_per_score(mod: Mod, vector: int) -> float:
    """An estimate of the registers that a mod needs for each of a thread's scores.

    ptxas starts all the loads of a step before it uses any.
    """
    plan, _ = plan_mod(mod, vector)
    assert plan is not None
    nodes, total = plan.expression.nodes, 0.0
    by_key, by_query, by_head = (_varying_along(plan, axis) for axis in (KEY, QUERY, HEAD))
    for position, node in enumerate(nodes):
        is_captured = node.op is Op.OPERAND and node.literal >= FIRST_CAPTURED
        operand = plan.captured[node.literal - FIRST_CAPTURED] if is_captured else None
        # A thread's two rows share what depends only on the key, and ptxas has time to spread that out.
        share = 0 if position not in by_key else 1 if position in by_query | by_head else 1 / 4
        if (
            isinstance(operand, Transfer)
            and isinstance(operand.method, Pointer)
            and operand.route is Route.DIRECT
        ):
            values = max(operand.element.bytes / Element.F32.bytes, 1 / operand.method.vector)
            total += share * (values + _UNPAIRED_ADDRESSES * (operand.method.vector == 1))
        elif node.op is Op.LOAD or isinstance(operand, Iota):
            total += share * 2
    approximate = _approximate(plan.expression)
    cost = sum(nodes[position].op.info.cost for position in by_key - approximate)
    return total + (cost > _LIGHT_COST)


def is_heavy(mod: Mod) -> bool:
    """Whether a mod loads or computes so much that only ptxas can tell how many registers it takes."""
    return mod.expression.cost > _LIGHT_COST or any(isinstance(each, View) for each in mod.captured)


def score_position(layout: LinearLayout, origin: Origin, limits: Sequence[bl.Value]) -> TilePosition:
    """A tile on the four axes, of which only what lies below `limits` is loaded or stored.

    The batch and the head at `origin` must exist, and each limit is at least 1.
    """
    axes = (
        Axis(start, limit, inside=int(axis < QUERY), may_fit=False)
        for axis, start, limit in zip(AXES, origin, limits, strict=True)
    )
    return TilePosition(layout, tuple(axes))


def apply_mod(
    plan: ModPlan,
    parameters: Sequence[Parameter],
    at: TilePosition,
    score: bl.Tensor | None = None,
    gradient: bl.Tensor | None = None,
    known: Mapping[int, TileValue] | None = None,
) -> list[bl.Tensor]:
    """The mod's results for the tile `at` a position, in its layout. `known` is what `invariants` gave."""
    readers = _readers(plan, parameters, at)
    for position, value in (SCORE, score), (GRADIENT, gradient):
        if value is not None:
            readers[position] = partial(value.to_layout, at.layout)
    approximate = _approximate(plan.expression)
    results = evaluate(plan.expression, plan.expression.results, readers, at, known, approximate=approximate)
    return [result.to_layout(at.layout) for result in results]


def invariants(
    plan: ModPlan, parameters: Sequence[Parameter], at: TilePosition, axis: int
) -> dict[int, TileValue]:
    """The values that stay the same while the tile moves along `axis`, computed once ahead of that loop."""
    nodes, varying = plan.expression.nodes, _varying_along(plan, axis)
    # The first input of an indexed load is its table, which is no value.
    used = {i for each in varying for i in nodes[each].inputs[nodes[each].op is Op.LOAD :]}
    # The emitter broadcasts a cast's input, and not its result.
    used.update([nodes[i].inputs[0] for i in used if nodes[i].op is Op.CAST])
    wanted = sorted(
        i for i in used.union(plan.expression.results) - varying if nodes[i].op is not Op.CONSTANT
    )
    return dict(
        zip(wanted, evaluate(plan.expression, wanted, _readers(plan, parameters, at), at), strict=True)
    )


def _argument(operand: View | Scalar, vector: int) -> Argument:
    if isinstance(operand, Scalar):
        return Argument(operand.element, operand)
    if operand.buffer is IOTA:
        return Argument(Iota(memory_order(operand)), Access(operand, False, memory_order(operand), False))
    return by_pointer(operand, vector=vector)


def _approximate(expression: ScalarExpr) -> set[int]:
    """The nodes that take the chip's own approximation, as FlashAttention's softcap does.

    They are the functions of a score, and any quotient that no comparison, index or rounding depends on. An
    exact quotient would call a subroutine, around which ptxas spills.
    """
    nodes, decisive = expression.nodes, set[int]()
    for position, node in reversed(list(enumerate(nodes))):
        if position in decisive or node.op.info.discontinuous:
            decisive.update(node.inputs)
    quotients = {i for i, node in enumerate(nodes) if node.op is Op.DIVIDE} - decisive
    candidates = quotients | nodes_depending_on(expression, {SCORE, GRADIENT})
    return {i for i in candidates if nodes[i].op in APPROXIMATIONS and nodes[i].element is Element.F32}


def _varying_along(plan: ModPlan, axis: int) -> set[int]:
    captured = enumerate(plan.captured, FIRST_CAPTURED)
    moving = (i for i, operand in captured if not isinstance(operand, Element) and axis in operand.axes)
    return nodes_depending_on(plan.expression, {axis, SCORE, GRADIENT, *moving})


def nodes_depending_on(expression: ScalarExpr, operands: Container[int]) -> set[int]:
    """The positions of the nodes that are computed from any of these operands."""
    found: set[int] = set()
    for position, node in enumerate(expression.nodes):
        if found.intersection(node.inputs) or (node.op is Op.OPERAND and node.literal in operands):
            found.add(position)
    return found


def _readers(plan: ModPlan, parameters: Sequence[Parameter], at: TilePosition) -> dict[int, Reader]:
    def captured(operand: Operand, parameter: Parameter) -> TileValue:
        if not isinstance(operand, Transfer):
            return at.number(operand, parameter)
        tensor = CapturedTensor(operand, parameter)
        return tensor if operand.route is Route.INDEXED else tensor.load((), at)

    readers: dict[int, Reader] = {axis: partial(coordinates_at, at, axis) for axis in AXES}
    for position, pair in enumerate(zip(plan.captured, parameters, strict=True), FIRST_CAPTURED):
        readers[position] = partial(captured, *pair)
    return readers
