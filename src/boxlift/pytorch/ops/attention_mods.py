"""Turns the graph of a `score_mod` or `mask_mod`, or an attention mask, into one scalar expression."""

import copy
import math
import operator
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cache
from typing import Any

import torch
from torch import fx

from boxlift.core.elements import Element
from boxlift.core.errors import UnsupportedError
from boxlift.fusion.buffers import IOTA, IndexedView, Input, Scalar, View, packed
from boxlift.fusion.expression import Expr, ExprBuilder, ScalarExpr
from boxlift.fusion.inlining import NeedsStoring, inline
from boxlift.fusion.nest import Nest
from boxlift.fusion.ops import Op
from boxlift.fusion.sizes import DynamicSize
from boxlift.pytorch._compat import outside_tracing, tree_leaves
from boxlift.pytorch.nodes import fake, named_arguments, op_name
from boxlift.pytorch.ops import numerics
from boxlift.pytorch.ops.lowerings import ElementwiseRule, element_of, rule_for
from boxlift.templates.attention.problem import AXES, FIRST_CAPTURED, SCORE, Mod

_MAX_INLINED_MASK_COST = 8
"""A mask that takes more arithmetic than this is stored, and not computed again for each head."""
_ALIASES = frozenset(["alias", "detach", "lift_fresh", "lift_fresh_copy"])
_ITEM = "_local_scalar_dense"
"""A Python float that may change between calls reaches a mod as a 0-d tensor, which this op reads."""
_VIEWS = frozenset(["expand", "index", "permute", "select", "t", "transpose", "unsqueeze"])
_ON_SIZES: dict[Any, Callable[..., Expr]] = {
    **{each: each for each in (operator.add, operator.sub, operator.mul, operator.truediv, operator.neg)},
    operator.floordiv: numerics.floor_divide,
    operator.mod: numerics.remainder,
    torch.sym_float: lambda size: size,
    torch.sym_max: lambda a, b: a.apply(Op.MAXIMUM, b),
    torch.sym_min: lambda a, b: a.apply(Op.MINIMUM, b),
}
"""Python's arithmetic on changing sizes. Its operands are first cast to the type of the result."""

Index = Expr | int


class ModGraph:
    """A mod's graph, checked when it is compiled. Raises `UnsupportedError` if no kernel can hold it.

    Args:
        module: Its arguments are 0-d tensors, followed by whatever it captures.
        leading: For each of those 0-d tensors, its position among the operands of a `Mod`.
    """

    def __init__(self, module: fx.GraphModule, leading: Sequence[int]) -> None:
        self.module, self.graph = module, copy.deepcopy(module.graph)
        self.placeholders = list(self.graph.find_nodes(op="placeholder"))
        self.leading = dict(zip(self.placeholders, leading, strict=False))
        # Tracing gives the score the type of the queries, but it is f32, as is all else in Inductor's kernel.
        for node in self.graph.nodes:
            if getattr(fake(node), "dtype", None) in (torch.float16, torch.bfloat16):
                node.meta["val"] = fake(node).float()
        self.rules: dict[fx.Node, ElementwiseRule] = {}
        self.results: list[fx.Node | None] = tree_leaves(self.graph.output_node().args[0])
        """What the graph returns, in order."""
        self._checked: set[fx.Node] = set()

    def check(self, results: Sequence[fx.Node] | None = None) -> "ModGraph":
        """Finds the rules of the nodes that `results` need, by default all that the graph returns."""
        pending = [node for node in (self.results if results is None else results) if node is not None]
        while pending:
            if (node := pending.pop()) not in self._checked:
                self._checked.add(node)
                self._check(node)
                pending += node.all_input_nodes
        return self

    def bind(
        self,
        captured: Sequence[View | Scalar],
        shape: tuple[int, ...],
        results: Sequence[fx.Node] | None = None,
    ) -> Mod:
        """The mod for one call's captured operands and shape of the scores. `results` are as in `check`."""
        binding = self._binding(captured, shape)
        wanted = (node for node in (self.results if results is None else results) if node is not None)
        return binding.finish([binding.value(node, (0,) * _rank(node)) for node in wanted])

    def bind_element(
        self,
        table: View,
        indices: Sequence[fx.Node | int],
        captured: Sequence[View | Scalar],
        shape: tuple[int, ...],
    ) -> Mod:
        """As `bind`, for the mod that loads `table[indices]`."""
        binding = self._binding(captured, shape)
        at = tuple(each if isinstance(each, int) else binding.value(each, ()) for each in indices)
        return binding.finish([binding.load(table, at)])

    def _binding(self, captured: Sequence[View | Scalar], shape: tuple[int, ...]) -> "_Binding":
        operands = dict(zip(self.placeholders[len(self.leading) :], captured, strict=True))
        return _Binding(self, operands, shape)

    def _check(self, node: fx.Node) -> None:
        name = op_name(node)
        if node.op == "get_attr":
            if getattr(self.module, str(node.target)).dim():
                raise UnsupportedError("a mod makes a tensor with several elements: capture it instead")
        elif name == "index":
            indices = named_arguments(node)["indices"]
            if any(each and (_rank(each) or element_of(each) is Element.BOOL) for each in indices):
                raise UnsupportedError("a mod indexes by something other than single integers")
        elif name == "sym_size" and node.all_input_nodes[0].op == "placeholder":
            return
        elif (
            node.op != "placeholder"
            and name not in {*_ALIASES, *_VIEWS, _ITEM}
            and node.target not in _ON_SIZES
        ):
            try:
                rule = rule_for(node)
            except UnsupportedError as error:
                raise UnsupportedError(f"a mod uses {node.target}: {error}") from None
            if not isinstance(rule, ElementwiseRule):
                raise UnsupportedError(f"a mod uses {node.target}, which is not elementwise")
            self.rules[node] = rule


class ModBuilder:
    def __init__(self) -> None:
        self.builder = ExprBuilder()
        self._captured: dict[View | Scalar, int] = {}

    def operand(self, operand: View | Scalar) -> Expr:
        position = self._captured.setdefault(operand, FIRST_CAPTURED + len(self._captured))
        return self.builder.operand(position, operand.element)

    def finish(self, results: Sequence[Expr]) -> Mod:
        return Mod(self.builder.finish(results), tuple(self._captured))


class _Binding(ModBuilder):
    """Evaluates a mod's graph backwards, one element of each node, so that `table[h][i]` is one load."""

    def __init__(self, graph: ModGraph, operands: dict[fx.Node, View | Scalar], shape: tuple[int, ...]):
        super().__init__()
        self._graph, self._operands, self._shape = graph, operands, shape
        self.value = cache(self._value)

    def _value(self, node: fx.Node, at: tuple[Index, ...]) -> Expr:
        """The element of `node` at these indices."""
        if node in self._graph.leading:
            position = self._graph.leading[node]
            element = Element.I32 if position in AXES else Element.F32
            return self.builder.operand(position, element).cast(element_of(node))
        if node in self._operands:
            operand = self._operands[node]
            given = self.operand(operand) if isinstance(operand, Scalar) else self.load(operand, at)
            return given.cast(element_of(node))
        if node.op == "get_attr":
            with outside_tracing():
                number = getattr(self._graph.module, str(node.target)).item()
            return self.builder.constant(number, element_of(node))
        if rule := self._graph.rules.get(node):
            values = [self.value(source, _broadcast(source, at)) for source in rule.operands]
            return self.builder.inline(_without_assertions(rule.expression), values.__getitem__)[0]
        if op_name(node) == _ITEM:
            (source,) = node.all_input_nodes
            return self.value(source, (0,) * _rank(source)).cast(element_of(node))
        if op_name(node) == "sym_size":
            table, axis = named_arguments(node).values()
            view = self._operands[table]
            assert isinstance(view, View)
            return self._size(view.shape[axis])
        if node.target in _ON_SIZES:
            return _ON_SIZES[node.target](*(self._number(each, element_of(node)) for each in node.args))
        return self.value(node.all_input_nodes[0], self._in_source(node, at))

    def _number(self, argument: Any, element: Element) -> Expr:
        if isinstance(argument, fx.Node):
            return self.value(argument, ()).cast(element)
        return self.builder.constant(argument, element)

    def _in_source(self, node: fx.Node, at: tuple[Index, ...]) -> tuple[Index, ...]:
        """Where the element of a view lies in the tensor that it is a view of."""
        source, *others = named_arguments(node).values()
        moved, rank = list(at), _rank(source)
        match op_name(node):
            case "index":
                given, rest = [*others[0], *[None] * (rank - len(others[0]))], iter(at)
                moved = [next(rest) if each is None else self.value(each, ()) for each in given]
            case "select":
                moved.insert(others[0] % rank, self._number(others[1], Element.I64))
            case "unsqueeze":
                del moved[others[0]]
            case "expand":
                return _broadcast(source, at)
            case "permute":
                moved = [at[[each % rank for each in others[0]].index(axis)] for axis in range(rank)]
            case "transpose" if rank:
                moved[others[0]], moved[others[1]] = at[others[1]], at[others[0]]
            case "t":
                moved.reverse()
        return tuple(moved)

    def load(self, table: View, at: tuple[Index, ...]) -> Expr:
        """An index that is a coordinate becomes a stride along its axis, which needs no bounds check."""
        strides, offset, indexed, indices = [0] * len(AXES), table.offset, [], []
        for axis, (index, extent, stride) in enumerate(zip(at, table.shape, table.strides, strict=True)):
            number = index if isinstance(index, int) else index.constant
            if number is not None and -extent <= number < extent:
                offset += stride * (int(number) + (extent if number < 0 else 0))
            elif (along := _coordinate(index)) is not None and self._shape[along] <= extent:
                strides[along] += stride
            else:
                indexed.append(axis)
                indices.append(self._wrapped(index, extent))
        view = View(table.buffer, table.element, self._shape, tuple(strides), offset).broadcast(self._shape)
        if not indexed:
            return self.operand(view)
        rest = table.take(indexed)
        footprint = replace(view, shape=view.shape + rest.shape, strides=view.strides + rest.strides)
        return self.operand(IndexedView.of(footprint, len(AXES))).load(indices)

    def _wrapped(self, index: Index, extent: int) -> Expr:
        """A negative index counts from the end."""
        value = self.builder.constant(index, Element.I64) if isinstance(index, int) else index
        return (value < 0).select(value + self._size(extent).cast(value.element), value)

    def _size(self, extent: int) -> Expr:
        """A size that changes is an operand, so that it does not change the kernel."""
        if isinstance(extent, DynamicSize):
            return self.operand(View(IOTA, Element.I64, self._shape, (0,) * len(AXES), extent))
        return self.builder.constant(extent, Element.I64)


def mods_of_mask(mask: View) -> tuple[Mod | None, Mod | None]:
    """The `score_mod` and the `mask_mod`, of which one is None, for a mask with the shape of the scores.

    PyTorch turns a boolean mask into zeros and minus infinity. If the region does that, this undoes it.
    """
    building = ModBuilder()
    if nest := _in_one_nest(mask):
        expression = nest.expression
        result = expression.nodes[expression.results[0]]
        sides = [expression.nodes[position] for position in result.inputs[1:]]
        if result.op is Op.SELECT and [n.constant for n in sides if n.op is Op.CONSTANT] == [0, -math.inf]:
            expression = replace(expression, results=result.inputs[:1])
        (value,) = building.builder.inline(expression, lambda i: building.operand(nest.operands[i]))
    else:
        value = building.operand(mask)
    if value.element is Element.BOOL:
        return None, building.finish([value])
    return building.finish([building.builder.operand(SCORE, Element.F32) + value.cast(Element.F32)]), None


def _in_one_nest(mask: View) -> Nest | None:
    """The mask as a cheap expression of what is in memory already, on the same axes, if it is one."""
    destination = packed(Input("mask", 0), mask.element, mask.shape, AXES)
    try:
        nest, *others = inline(mask, destination, (), lambda _: True)
    except NeedsStoring:
        return None
    is_cheap = nest.expression.cost <= _MAX_INLINED_MASK_COST and len(nest.loads) <= 1
    is_plain = not (others or nest.reduced or nest.expression.asserts) and nest.shape == mask.shape
    return nest if is_cheap and is_plain else None


def _rank(node: fx.Node) -> int:
    return int(fake(node).dim()) if isinstance(fake(node), torch.Tensor) else 0


def _broadcast(source: fx.Node, at: tuple[Index, ...]) -> tuple[Index, ...]:
    """The indices in `source` of the element that is broadcast to `at`."""
    sizes = fake(source).shape if _rank(source) else ()
    pairs = zip(sizes, at[len(at) - len(sizes) :], strict=True)
    return tuple(0 if isinstance(size, int) and size == 1 else index for size, index in pairs)


def _coordinate(index: Index) -> int | None:
    """The axis whose coordinate this index is, if it is one."""
    if isinstance(index, int):
        return None
    node = index.node
    if node.op is Op.CAST and node.element is Element.I64:
        node = index.builder.nodes[node.inputs[0]]
    return node.literal if node.op is Op.OPERAND and node.literal in AXES else None


def _without_assertions(expression: ScalarExpr) -> ScalarExpr:
    """A mod also runs on the elements past the edges of the scores, where a check could fail for nothing."""
    nodes = expression.nodes

    def unchecked(position: int) -> int:
        return unchecked(nodes[position].inputs[1]) if nodes[position].op is Op.ASSERT else position

    changed = tuple(replace(node, inputs=tuple(map(unchecked, node.inputs))) for node in nodes)
    return ScalarExpr(changed, tuple(map(unchecked, expression.results)))
