"""Turns the joint graph of a `score_mod` into its derivatives, and finds where captured gradients go.

The graph is linear in the gradient that it is given, so a gradient of 1 gives the derivatives themselves.
Only the backward of an `autograd.Function` can be otherwise, and such a call stays in PyTorch.
"""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

from torch import fx

from boxlift.core.elements import Element
from boxlift.core.errors import UnsupportedError
from boxlift.fusion.buffers import IndexedView, Scalar, Temporary, View, dense_strides, memory_order
from boxlift.fusion.expression import Expr, Node, ScalarExpr
from boxlift.fusion.ops import Op
from boxlift.fusion.template_nest import Refused
from boxlift.pytorch.nodes import fake, named_arguments, op_name
from boxlift.pytorch.ops.attention_mods import ModBuilder, ModGraph
from boxlift.templates.attention.backward.match import CapturedGradient
from boxlift.templates.attention.mods import nodes_depending_on
from boxlift.templates.attention.problem import AXES, FIRST_CAPTURED, GRADIENT, Mod

_COPIES = frozenset(["_to_copy", "alias", "clone", "convert_element_type", "detach"])
_OPEN = Temporary("gradient", Element.F32, (0,))
"""Stands for a result in the views of it that its own op holds."""


class _Share(NamedTuple):
    """What one score adds to one element of a captured tensor's gradient."""

    indices: tuple[fx.Node | int, ...]
    value: fx.Node


class JointGraph:
    """Raises `UnsupportedError` if no kernel can hold the graphs.

    Args:
        forward: The `score_mod`.
        joint: It gives the gradients of the score, of the four coordinates and of what the mod captures.
        wanted: The positions among the captured tensors of those whose gradients are needed.
    """

    def __init__(self, forward: ModGraph, joint: ModGraph, wanted: Sequence[int]) -> None:
        self._forward, self._joint = forward.check(), joint
        of_score, of_captured = joint.results[0], joint.results[1 + len(AXES) :]
        if of_score is None:
            raise UnsupportedError("its score_mod does not depend on the score")
        self.wanted = wanted
        self._shares = [(i, share) for i in wanted if (node := of_captured[i]) for share in _shares(node)]
        self._derivatives = [of_score, *(share.value for _, share in self._shares)]
        indices = (each for _, share in self._shares for each in share.indices if isinstance(each, fx.Node))
        joint.check([*self._derivatives, *indices])

    @staticmethod
    def role(position: int) -> str:
        return f"gradient of captured tensor {position}"

    def bind(
        self, captured: Sequence[View | Scalar], shape: tuple[int, ...], name: str
    ) -> tuple[Mod, list[CapturedGradient]]:
        """The `score_mod` with its derivatives, as an `AttentionBackward` holds it, and where those go."""
        building, gradients = ModBuilder(), []
        mods = self._forward.bind(captured, shape), self._joint.bind(captured, shape, self._derivatives)
        if not _is_linear(mods[1].expression):
            raise Refused(name, "the backward of its score_mod is not linear in the gradient")
        results = [value.cast(Element.F32) for mod in mods for value in _inlined(building, mod)]
        for position, share in self._shares:
            table = captured[position]
            if not isinstance(table, View):
                raise Refused(name, "a captured tensor on the CPU needs a gradient")
            element = self._joint.bind_element(
                open_target(table.shape, Element.F32), share.indices, captured, shape
            )
            gradients.append(CapturedGradient(self.role(position), *_as_scatter(element)))
        return building.finish(results), gradients

    @staticmethod
    def adds_once(gradients: Sequence[CapturedGradient]) -> bool:
        """Whether no element gets two shares, so that the order of the atomics cannot matter."""
        if len({each.role for each in gradients}) < len(gradients):
            return False
        return all(
            each.indices is None and len(memory_order(each.target)) == sum(n > 1 for n in each.target.shape)
            for each in gradients
        )


def open_target(shape: tuple[int, ...], element: Element) -> View:
    """All of a contiguous gradient, as a `CapturedGradient` names it."""
    return View(_OPEN, element, shape, dense_strides(shape, range(len(shape))))


def _shares(node: fx.Node) -> Iterator[_Share]:
    """Reads a gradient as a sum of tensors that each have one element other than zero."""
    name, rank = op_name(node), fake(node).dim()
    if not rank:
        yield _Share((), node)
    elif str(node.target).startswith("flex_lib.zeros_and_scatter"):
        _, indices, values = named_arguments(node).values()
        if any(fake(each).dim() for each in indices) or len(indices) + fake(values).dim() != rank:
            raise UnsupportedError("a mod indexes by something other than single integers")
        yield from (_Share((*indices, *share.indices), share.value) for share in _shares(values))
    elif name == "select_backward" or (name == "select_scatter" and _is_zeros(node.all_input_nodes[0])):
        arguments = named_arguments(node)
        axis = arguments["dim"] % rank
        for indices, value in _shares(arguments.get("src") or arguments["grad_output"]):
            yield _Share((*indices[:axis], arguments["index"], *indices[axis:]), value)
    elif name in _COPIES or (name == "add" and named_arguments(node)["alpha"] == 1):
        for source in node.args[: 2 if name == "add" else 1]:
            if not isinstance(source, fx.Node) or fake(source).dim() != rank:
                raise UnsupportedError("the gradient of a captured tensor is broadcast")
            yield from _shares(source)
    else:
        raise UnsupportedError(f"the gradient of a captured tensor passes through {node.target}")


def _is_zeros(node: fx.Node) -> bool:
    name = op_name(node) or ""
    return "zeros" in name or ("full" in name and named_arguments(node)["fill_value"] == 0)


def _is_linear(expression: ScalarExpr) -> bool:
    """Whether each result is the operand `GRADIENT` times something that does not depend on it."""
    nodes, dependent = expression.nodes, nodes_depending_on(expression, {GRADIENT})

    def is_multiple(position: int) -> bool:
        return position in dependent or (nodes[position].op is Op.CONSTANT and nodes[position].constant == 0)

    def keeps_linear(node: Node) -> bool:
        inputs, varies = node.inputs, [each in dependent for each in node.inputs]
        match node.op:
            case Op.OPERAND | Op.NEGATE | Op.CAST:
                return node.element.is_float
            case Op.ADD | Op.SUBTRACT:
                return all(map(is_multiple, inputs))
            case Op.MULTIPLY | Op.FMA:
                return not all(varies[:2]) and any(varies[:2]) and all(map(is_multiple, inputs[2:]))
            case Op.DIVIDE | Op.FAST_DIVIDE:
                return not varies[1]
            case Op.SELECT:
                return not varies[0] and all(map(is_multiple, inputs[1:]))
        return False

    return all(keeps_linear(nodes[each]) for each in dependent) and all(map(is_multiple, expression.results))


def _inlined(building: ModBuilder, mod: Mod) -> list[Expr]:
    """The mod's results, for a gradient of 1."""
    elements = {node.literal: node.element for node in mod.expression.nodes if node.op is Op.OPERAND}

    def operand(position: int) -> Expr:
        if position >= FIRST_CAPTURED:
            return building.operand(mod.captured[position - FIRST_CAPTURED])
        if position == GRADIENT:
            return building.builder.constant(1, Element.F32)
        return building.builder.operand(position, elements[position])

    return building.builder.inline(mod.expression, operand)


def _as_scatter(load: Mod) -> tuple[IndexedView, Mod | None]:
    """The view that a mod loads its result through, made to accumulate, and the indices of that load."""
    nodes, building = load.expression.nodes, ModBuilder()
    (result,) = load.expression.results
    table, *indices = nodes[result].inputs if nodes[result].op is Op.LOAD else [result]
    view = load.captured[nodes[table].literal - FIRST_CAPTURED]
    assert isinstance(view, View)
    values = _inlined(building, replace(load, expression=replace(load.expression, results=tuple(indices))))
    target = IndexedView.of(view.footprint, len(AXES), accumulates=True)
    return target, building.finish(values) if indices else None
