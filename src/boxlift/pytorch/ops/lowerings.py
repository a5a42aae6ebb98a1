"""Lowers ATen nodes to the fusion IR.

A node gets its rule when the graph is compiled. The rule's `build` gives the node's buffer at a call, when
the sizes are known. In every rule, `name` and `element` are the buffer's, and `order` lists its axes from
outermost to innermost in memory.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import fx

from boxlift.core.elements import Element
from boxlift.core.errors import UnsupportedError
from boxlift.core.integers import ceil_div, round_up
from boxlift.fusion.buffers import (
    IOTA,
    Computed,
    Derived,
    InsertedSlice,
    Reduced,
    SliceInsertion,
    View,
    dense_strides,
    whole,
)
from boxlift.fusion.expression import Expr, ExprBuilder, Number, ScalarExpr, opmath
from boxlift.fusion.ops import Op, Promotion
from boxlift.pytorch._compat import promoted_dtype
from boxlift.pytorch.dtypes import FP8_DTYPES, dtype_element
from boxlift.pytorch.nodes import axis_order, fake, fake_tensors, is_plain, named_arguments, op_name
from boxlift.pytorch.ops.building import (
    Bindings,
    broadcast_shapes,
    cast,
    cast_as_eager,
    constant,
    converted,
    stride_order,
)
from boxlift.pytorch.ops.eager_checks import require_accepted
from boxlift.pytorch.ops.elementwise import DEFINITIONS, REDUCTIONS, ElementwiseDefinition
from boxlift.pytorch.ops.indexing import INDEXING_OPS, IndexingRule, indexing_rule
from boxlift.pytorch.ops.matmul import MATMULS, SCALED_AND_GROUPED, MatmulRule, matmul_rule
from boxlift.pytorch.ops.slice_insertion import SLICE_INSERTIONS, ShapeAndSlices
from boxlift.pytorch.ops.tuple_ops import TupleRule

_ALLOCATION_ARGUMENTS = frozenset(
    ["size", "dtype", "layout", "device", "pin_memory", "memory_format", "non_blocking"]
)
_FP8_OPS = """
    _to_copy cat clone convert_element_type copy embedding empty_like gather index index_copy index_put
    index_select new_zeros select_scatter slice_scatter stack zeros zeros_like
"""
_MASK_ARGUMENTS = frozenset(["condition", "mask"])
_SETTING_ARGUMENTS = frozenset(["decimals"])


@dataclass(frozen=True)
class ElementwiseRule:
    """An elementwise op: `expression`, applied to the broadcast `operands`."""

    name: str
    element: Element
    order: tuple[int, ...]
    expression: ScalarExpr
    operands: tuple[fx.Node, ...]
    tensors: tuple[fx.Node, ...]
    """The arguments whose shapes broadcast to the result's, unless `size` gives it."""
    size: Any
    row_multiple: int = 1
    """The innermost axis is padded to a multiple of this."""

    def build(self, bindings: Bindings) -> Derived:
        if self.size is None:
            shapes = (
                bindings.resolve(tensor).shape for tensor in self.tensors if tensor not in bindings.numbers
            )
            shape = broadcast_shapes(list(shapes))
        else:
            shape = tuple(bindings.resolve(self.size))
        # `copy` takes a source with extra leading axes of extent 1.
        shape = shape[len(shape) - len(self.order) :]
        operands = (bindings.operands[node] for node in self.operands)
        broadcast = tuple(op.broadcast(shape) if isinstance(op, View) else op for op in operands)
        padded = list(shape)
        if self.row_multiple > 1:
            padded[self.order[-1]] = round_up(shape[self.order[-1]], self.row_multiple)
        return Computed(
            self.name, self.element, shape, dense_strides(padded, self.order), self.expression, broadcast
        )


@dataclass(frozen=True)
class SliceInsertionRule:
    """`cat`, a pad or a scatter: `function` gives its slices from the resolved `arguments`."""

    name: str
    element: Element
    order: tuple[int, ...]
    function: Callable[..., ShapeAndSlices]
    arguments: Mapping[str, Any]

    def build(self, bindings: Bindings) -> Derived:
        arguments = {name: bindings.resolve(value) for name, value in self.arguments.items()}
        if "value" in arguments:
            arguments["value"] = constant(self.name, arguments["value"], self.element)
        shape, slices = self.function(*arguments.values())
        typed = tuple(InsertedSlice(converted(p.source, self.element), p.start, p.step) for p in slices)
        return SliceInsertion(self.name, self.element, shape, dense_strides(shape, self.order), typed)


@dataclass(frozen=True)
class ReductionRule:
    """A reduction of `source` along `axes`. With `of_booleans`, the source is cast to booleans first."""

    name: str
    element: Element
    order: tuple[int, ...]
    op: Op
    source: fx.Node
    axes: tuple[int, ...]
    keepdim: bool
    of_booleans: bool

    def build(self, bindings: Bindings) -> Derived:
        given = converted(bindings.resolve(self.source), Element.BOOL if self.of_booleans else self.element)
        source = converted(given, self._accumulator(given.element))
        shape = tuple(1 if axis in self.axes else size for axis, size in enumerate(source.shape))
        if 0 in (source.shape[axis] for axis in self.axes):
            result = constant(self.name, self._of_empty_row(), source.element).broadcast(shape)
        elif shape == source.shape:
            result = source
        elif self.keepdim and source.element is self.element:
            # With no copy in between, a result that both the caller and a kernel read is stored once.
            return Reduced(self.name, self.element, shape, dense_strides(shape, self.order), self.op, source)
        else:
            strides = dense_strides(shape, stride_order(source))
            result = whole(Reduced(self.name, source.element, shape, strides, self.op, source))
        if not self.keepdim:
            result = result.take([axis for axis in range(len(shape)) if axis not in self.axes])
        return cast(self.name, result, self.element, self.order)

    def _of_empty_row(self) -> Number:
        """The result for an empty row. Only `all` and `any` get here with an infinite identity."""
        return self.op.info.identity > 0

    def _accumulator(self, element: Element) -> Element:
        """The type in which to reduce `element`: one of at least 32 bits, the width of a shuffle."""
        return opmath(element) if element.is_float or element.bytes >= Element.I32.bytes else Element.I32


@dataclass(frozen=True)
class ArangeRule:
    """`arange` of whole numbers."""

    name: str
    element: Element
    bounds: tuple[Any, Any, Any]

    def build(self, bindings: Bindings) -> Derived:
        start, end, step = bindings.resolve(self.bounds)
        positions = View(IOTA, Element.I64, (max(ceil_div(end - start, step), 0),), (step,), start)
        return cast(self.name, positions, self.element, (0,))


LoweringRule = (
    ElementwiseRule | SliceInsertionRule | ReductionRule | ArangeRule | MatmulRule | IndexingRule | TupleRule
)
LOWERED_OPS = frozenset(
    [*DEFINITIONS, *SLICE_INSERTIONS, *REDUCTIONS, *MATMULS, *SCALED_AND_GROUPED, *INDEXING_OPS, "arange"]
)


def rule_for(node: fx.Node) -> LoweringRule:
    """The node's lowering rule. Raises `UnsupportedError`, with the reason, if it has to stay in PyTorch."""
    name = op_name(node)
    if name is None or name not in LOWERED_OPS:
        raise UnsupportedError("boxlift has no kernel for this op")
    element, order, arguments = element_of(node), axis_order(fake(node)), named_arguments(node)
    for source in node.all_input_nodes:
        element_of(source)
    if name in SCALED_AND_GROUPED:
        return matmul_rule(node, element, order)
    dtypes = {tensor.dtype for each in (node, *node.all_input_nodes) for tensor in fake_tensors(each)}
    if dtypes & FP8_DTYPES and name not in _FP8_OPS.split():
        raise UnsupportedError("boxlift only converts and moves fp8")
    if arguments.get("pin_memory"):
        raise UnsupportedError("it allocates pinned memory")
    if name == "binary_cross_entropy" and (arguments["weight"] is not None or arguments["reduction"]):
        raise UnsupportedError("it was not decomposed into the loss of each element and a reduction")
    indexing = indexing_rule(node, element, order) if name in INDEXING_OPS else None
    require_accepted(node)
    if indexing:
        return indexing
    if name in MATMULS:
        return matmul_rule(node, element, order)
    if name in SLICE_INSERTIONS:
        return SliceInsertionRule(node.name, element, order, SLICE_INSERTIONS[name], arguments)
    if name in REDUCTIONS:
        source, dim, keepdim = node.all_input_nodes[0], arguments.get("dim"), arguments.get("keepdim", False)
        of_booleans, rank = name in ("all", "any"), fake(source).dim()
        dims = [dim] if isinstance(dim, int) else dim or []
        # An empty list means every axis, except to `all` and `any`.
        every = dim is None or not (dims or of_booleans)
        axes = tuple(axis for axis in range(rank) if every or axis in dims or axis - rank in dims)
        return ReductionRule(node.name, element, order, REDUCTIONS[name], source, axes, keepdim, of_booleans)
    if name == "arange":
        bounds = arguments.get("start", 0), arguments["end"], arguments.get("step", 1)
        if not all(isinstance(fake(n) if isinstance(n, fx.Node) else n, int | torch.SymInt) for n in bounds):
            raise UnsupportedError("its bounds are not whole numbers")
        if any(isinstance(bound, int) and abs(bound) > np.iinfo(np.int64).max for bound in bounds):
            raise UnsupportedError("its bounds are past the range of int64")
        return ArangeRule(node.name, element, bounds)
    values = {name: value for name, value in arguments.items() if name not in _ALLOCATION_ARGUMENTS}
    expression, operands = _trace(node, DEFINITIONS[name], values)
    tensors = tuple(source for source in node.all_input_nodes if isinstance(fake(source), torch.Tensor))
    return ElementwiseRule(node.name, element, order, expression, operands, tensors, arguments.get("size"))


def element_of(node: fx.Node) -> Element:
    """The type of a node's tensor or number. Raises `UnsupportedError` if kernels cannot read it."""
    value = fake(node)
    if isinstance(value, float | torch.SymFloat):
        return Element.F64
    if isinstance(value, int | torch.SymInt | torch.SymBool):
        return Element.I64
    if not is_plain(value):
        raise UnsupportedError(f"{node.name} is not a plain strided tensor")
    return dtype_element(value.dtype)


def _trace(
    node: fx.Node, definition: ElementwiseDefinition, arguments: Mapping[str, Any]
) -> tuple[ScalarExpr, tuple[fx.Node, ...]]:
    """The expression of one op, and the nodes that are its operands."""
    promotion, result = definition.promotion, element_of(node)
    common = {Promotion.LOGICAL: Element.BOOL}.get(promotion, result)
    if promotion is Promotion.COMPARISON:
        examples = (fake(value) if isinstance(value, fx.Node) else value for value in arguments.values())
        common = dtype_element(promoted_dtype(*examples))
    wide = common if promotion in (Promotion.MOVE, Promotion.LOGICAL) else opmath(common)
    builder = ExprBuilder()
    nodes: list[fx.Node] = []

    def converted_argument(name: str, value: Any) -> Any:
        if isinstance(value, complex):
            raise UnsupportedError("boxlift does not compute on complex numbers")
        if name in _SETTING_ARGUMENTS or not isinstance(value, fx.Node | Number):
            return value
        if isinstance(value, fx.Node):
            nodes.append(value)
            given = builder.operand(len(nodes) - 1, element_of(value))
            is_scalar = _acts_as_a_number(node, name, fake(value))
        else:
            given, is_scalar = builder.constant(value, _number_element(value)), True
        if name in _MASK_ARGUMENTS:
            return given.cast(Element.BOOL)
        unrounded = is_scalar and promotion is Promotion.ARITHMETIC and common.is_float
        return (given if unrounded else cast_as_eager(given, common)).cast(wide)

    value = definition.function(*(converted_argument(name, value) for name, value in arguments.items()))
    final = value.cast(result) if isinstance(value, Expr) else builder.constant(value, result)
    return _without_unused_operands(builder.finish([final]), nodes)


def _acts_as_a_number(node: fx.Node, argument: str, value: Any) -> bool:
    """Whether eager reads the argument on the host, and so does not round it to the type of the op."""
    if not isinstance(value, torch.Tensor):
        return True
    scales = argument == "other" and op_name(node) in ("mul", "div", "floor_divide")
    return value.is_cpu and not value.dim() and (scales or not fake(node).is_cpu)


def _number_element(value: Number) -> Element:
    if isinstance(value, float):
        return Element.F64
    return Element.I64 if value <= np.iinfo(np.int64).max else Element.U64


def _without_unused_operands(
    expression: ScalarExpr, nodes: list[fx.Node]
) -> tuple[ScalarExpr, tuple[fx.Node, ...]]:
    builder = ExprBuilder()
    used = sorted(expression.operands)
    operands = {old: builder.operand(new, element_of(nodes[old])) for new, old in enumerate(used)}
    return builder.finish(builder.inline(expression, operands.__getitem__)), tuple(nodes[old] for old in used)
