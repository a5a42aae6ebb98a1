"""Turns a node into a rule that builds its buffer, once the sizes of a call are known."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from itertools import zip_longest
from typing import Any

import numpy as np
import torch
from torch import fx
from torch._prims_common import ELEMENTWISE_TYPE_PROMOTION_KIND, elementwise_dtypes

from boxlift.errors import UnsupportedError
from boxlift.hopper.elements import ELEMENTS_BY_DTYPE_NAME, Element
from boxlift.plan.buffers import Computed, Derived, Patch, Patched, Scalar, View, dense_strides, whole
from boxlift.plan.formula import Formula, FormulaBuilder, Number, Term, opmath
from boxlift.pytorch.elementwise import DEFINITIONS, ELEMENTS, Definition, Promotion
from boxlift.pytorch.nodes import fake, is_plain, named_arguments, op_name
from boxlift.pytorch.patches import PIECEWISE, Pieces

_ALLOCATION_ARGUMENTS = frozenset(
    ["size", "dtype", "layout", "device", "pin_memory", "memory_format", "non_blocking"]
)
_MASK_ARGUMENTS = frozenset(["condition", "mask"])
_SETTING_ARGUMENTS = frozenset(["decimals"])
_UNKNOWN_SIZE = 1 << 16


@dataclass(frozen=True)
class Bindings:
    """What the nodes that a rule refers to stand for, in one call."""

    operands: Mapping[fx.Node, View | Scalar]
    numbers: Mapping[fx.Node, Number]

    def resolve(self, argument: Any) -> Any:
        """`argument` with views for its tensors and values for its sizes."""
        return fx.node.map_arg(argument, lambda node: self.numbers.get(node, self.operands.get(node)))  # type: ignore[arg-type]


@dataclass(frozen=True)
class ElementwiseRule:
    name: str
    element: Element
    order: tuple[int, ...]
    formula: Formula
    operands: tuple[fx.Node, ...]
    tensors: tuple[fx.Node, ...]
    """The arguments whose shapes broadcast to the result's, unless `size` gives it."""
    size: Any

    def build(self, bindings: Bindings) -> Derived:
        if self.size is None:
            shapes = (
                bindings.resolve(tensor).shape for tensor in self.tensors if tensor not in bindings.numbers
            )
            shape = _broadcast_shapes(list(shapes))
        else:
            shape = tuple(bindings.resolve(self.size))
        # `copy` takes a source with extra leading axes of extent 1.
        shape = shape[len(shape) - len(self.order) :]
        operands = (bindings.operands[node] for node in self.operands)
        broadcast = tuple(op.broadcast(shape) if isinstance(op, View) else op for op in operands)
        return Computed(
            self.name, self.element, shape, dense_strides(shape, self.order), self.formula, broadcast
        )


@dataclass(frozen=True)
class PiecewiseRule:
    name: str
    element: Element
    order: tuple[int, ...]
    function: Callable[..., Pieces]
    arguments: Mapping[str, Any]

    def build(self, bindings: Bindings) -> Derived:
        arguments = {name: bindings.resolve(value) for name, value in self.arguments.items()}
        if "value" in arguments:
            arguments["value"] = self._filler(arguments["value"])
        shape, patches = self.function(*arguments.values())
        typed = tuple(Patch(converted(p.source, self.element), p.start, p.step) for p in patches)
        return Patched(self.name, self.element, shape, dense_strides(shape, self.order), typed)

    def _filler(self, value: Number) -> View:
        builder = FormulaBuilder()
        formula = builder.finish([builder.constant(value, self.element)])
        return whole(Computed(f"{self.name}_value", self.element, (), (), formula, ()))


Rule = ElementwiseRule | PiecewiseRule


def rule_for(node: fx.Node) -> Rule:
    """Raises `UnsupportedError`, with the reason, for a node that has to stay in PyTorch."""
    name = op_name(node)
    if name not in DEFINITIONS and name not in PIECEWISE:
        raise UnsupportedError("boxlift has no kernel for this op")
    element, order, arguments = element_of(node), _axis_order(fake(node)), named_arguments(node)
    for source in node.all_input_nodes:
        element_of(source)
    if arguments.get("pin_memory"):
        raise UnsupportedError("it allocates pinned memory")
    if name in PIECEWISE:
        return PiecewiseRule(node.name, element, order, PIECEWISE[name], arguments)
    values = {name: value for name, value in arguments.items() if name not in _ALLOCATION_ARGUMENTS}
    formula, operands = _trace(DEFINITIONS[name], values, element)
    tensors = tuple(source for source in node.all_input_nodes if isinstance(fake(source), torch.Tensor))
    return ElementwiseRule(node.name, element, order, formula, operands, tensors, arguments.get("size"))


def element_of(node: fx.Node) -> Element:
    value = fake(node)
    if isinstance(value, float | torch.SymFloat):
        return Element.F64
    if isinstance(value, int | torch.SymInt | torch.SymBool):
        return Element.I64
    if not is_plain(value):
        raise UnsupportedError(f"{node.name} is not a plain strided tensor")
    return dtype_element(value.dtype)


def dtype_element(dtype: torch.dtype) -> Element:
    element = ELEMENTS_BY_DTYPE_NAME.get(str(dtype).removeprefix("torch."))
    if element is None or element not in ELEMENTS:
        raise UnsupportedError(f"boxlift does not compute on {dtype}")
    return element


def converted(view: View, element: Element) -> View:
    if view.element is element:
        return view
    builder = FormulaBuilder()
    formula = builder.finish([builder.operand(0, view.element).cast(element)])
    strides = dense_strides(view.shape, sorted(range(len(view.shape)), key=lambda axis: -view.strides[axis]))
    return whole(Computed(f"{view.buffer.name}_{element}", element, view.shape, strides, formula, (view,)))


def _broadcast_shapes(shapes: list[tuple[int, ...]]) -> tuple[int, ...]:
    columns = zip_longest(*(shape[::-1] for shape in shapes), fillvalue=1)
    return tuple(next((size for size in sizes if size != 1), 1) for sizes in columns)[::-1]


def _axis_order(tensor: torch.Tensor) -> tuple[int, ...]:
    """Eager's layout for the result, outermost axis first. Reading it adds no guard."""

    def example(size: int | torch.SymInt) -> int:
        if isinstance(size, int):
            return size
        expression = size.node.expr.xreplace(size.node.shape_env.backed_var_to_val)
        return int(expression.subs(dict.fromkeys(expression.free_symbols, _UNKNOWN_SIZE)))

    keys = [
        (-example(stride), example(size) == 1)
        for size, stride in zip(tensor.shape, tensor.stride(), strict=True)
    ]
    return tuple(sorted(range(tensor.dim()), key=keys.__getitem__))


def _trace(
    definition: Definition, arguments: Mapping[str, Any], result: Element
) -> tuple[Formula, tuple[fx.Node, ...]]:
    """The formula of one op, and the nodes that are its operands."""
    promotion = definition.promotion
    common = {Promotion.TRUTH: Element.BOOL}.get(promotion, result)
    if promotion is Promotion.COMPARISON:
        examples = (fake(value) if isinstance(value, fx.Node) else value for value in arguments.values())
        _, dtype = elementwise_dtypes(*examples, type_promotion_kind=ELEMENTWISE_TYPE_PROMOTION_KIND.DEFAULT)
        common = dtype_element(dtype)
    wide = common if promotion in (Promotion.MOVE, Promotion.TRUTH) else opmath(common)
    builder = FormulaBuilder()
    nodes: list[fx.Node] = []

    def term(name: str, value: Any) -> Any:
        if isinstance(value, complex):
            raise UnsupportedError("boxlift does not compute on complex numbers")
        if name in _SETTING_ARGUMENTS or not isinstance(value, fx.Node | Number):
            return value
        if isinstance(value, fx.Node):
            nodes.append(value)
            given = builder.operand(len(nodes) - 1, element_of(value))
            is_scalar = not getattr(fake(value), "ndim", 0)
        else:
            given, is_scalar = builder.constant(value, _number_element(value)), True
        if name in _MASK_ARGUMENTS:
            return given.cast(Element.BOOL)
        unrounded = is_scalar and promotion is Promotion.ARITHMETIC and common.is_float
        return (given if unrounded else given.cast(common)).cast(wide)

    value = definition.function(*(term(name, value) for name, value in arguments.items()))
    final = value.cast(result) if isinstance(value, Term) else builder.constant(value, result)
    return _without_unused_operands(builder.finish([final]), nodes)


def _number_element(value: Number) -> Element:
    if isinstance(value, float):
        return Element.F64
    return Element.I64 if value <= np.iinfo(np.int64).max else Element.U64


def _without_unused_operands(formula: Formula, nodes: list[fx.Node]) -> tuple[Formula, tuple[fx.Node, ...]]:
    builder = FormulaBuilder()
    used = sorted(formula.operands)
    operands = {old: builder.operand(new, element_of(nodes[old])) for new, old in enumerate(used)}
    return builder.finish(builder.inline(formula, operands)), tuple(nodes[old] for old in used)
