"""Lowers a region's nodes to buffers and views, for the sizes, strides and addresses of one call."""

import math
from collections.abc import Mapping, Sequence, Set
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import fx

from boxlift.core.elements import Element
from boxlift.fusion.buffers import (
    Buffer,
    Computed,
    Derived,
    Input,
    Scalar,
    View,
    coalesce,
    dense_strides,
    whole,
)
from boxlift.fusion.expression import ExprBuilder
from boxlift.fusion.fuser import Update
from boxlift.fusion.template_nest import Refused
from boxlift.pytorch._compat import higher_order_name
from boxlift.pytorch.nodes import (
    fake,
    fake_tensors,
    op_name,
    original_op_name,
    root,
    viewed,
    with_dynamic_sizes,
)
from boxlift.pytorch.ops.building import Bindings, converted
from boxlift.pytorch.ops.eager_checks import accepted_values
from boxlift.pytorch.ops.indexing import IndexingRule, index_checks
from boxlift.pytorch.ops.lowerings import ElementwiseRule, LoweringRule, element_of
from boxlift.pytorch.ops.tuple_ops import TupleRule, getitems_of, maker_of, result_number, results_of
from boxlift.pytorch.ops.views import NeedsCopy, take_view
from boxlift.pytorch.options import Options
from boxlift.pytorch.runtime.call_sizes import CallSizes
from boxlift.pytorch.runtime.host_code import leave_to_pytorch
from boxlift.target import Target


@dataclass(frozen=True)
class LoweredRegion:
    """A region in the fusion IR, before it is fused into loop nests."""

    inputs: dict[Buffer, int]
    """Each input buffer's position among the arguments."""
    outputs: list[Derived]
    updates: list[Update]
    asserting: list[Derived]
    """The buffers whose expressions hold an assertion."""
    donated: dict[Buffer, tuple[Element, int]]
    """The inputs whose memory a result may take, each with its type and its number of elements."""
    origins: dict[Buffer, str]
    """For the buffer of each node, in order, the op that the user called, before it was decomposed."""


@dataclass(frozen=True)
class NodeFacts:
    """What a region needs to know of the whole graph."""

    names: Mapping[fx.Node, str]
    """What the user calls some of the placeholders."""
    guarded: Set[fx.Node]
    """The placeholders whose type and dispatch keys Dynamo guards."""
    storage_shown: Set[fx.Node]
    """The ops that clone their first argument's whole storage, where later code could see that."""


class RegionGraph:
    """Fusable nodes, with the views that they use. A node without a rule is an in-place `copy_`."""

    def __init__(
        self,
        rules: Mapping[fx.Node, LoweringRule | None],
        outputs: Sequence[fx.Node],
        device: torch.device,
        facts: NodeFacts,
        dying: Set[fx.Node],
    ) -> None:
        """`dying` has the inputs whose memory nothing else reads after the region."""
        self._dying = dying
        self.device = device
        self._rules = rules
        self.outputs = outputs
        self._facts = facts
        self._nodes: dict[fx.Node, None] = {}
        self._inputs: dict[fx.Node, int] = {}
        for node in rules:
            self._include(node)
        self.inputs = list(self._inputs)
        self.tensors = [i for i, node in enumerate(self.inputs) if self._is_local(node)]
        """The positions of the inputs that kernels address."""
        self.host_scalars = [
            i for i, n in enumerate(self.inputs) if fake_tensors(n) and i not in self.tensors
        ]
        """The positions of the 0-d CPU tensors of a GPU region, whose values become kernel arguments."""
        self.sizes = [
            i for i, n in enumerate(self.inputs) if not fake_tensors(n) and self._shapes_something(n)
        ]
        """The positions of the numbers that a plan depends on."""
        self.accepted = [(self._inputs[n], values) for node in rules for n, values in accepted_values(node)]
        """The positions of dynamic scalars, each with the values that eager accepts."""
        self.unguarded = [i for i in self.tensors if self.inputs[i] not in facts.guarded]
        """The positions of the tensors that may be of another kind at each call, such as a zero tensor."""
        self.updated = self._first_arguments([node for node, rule in rules.items() if rule is None])
        """The positions of the tensors that it writes to."""
        self.cloned = self._first_arguments([node for node in rules if node in facts.storage_shown])
        """The positions of the tensors whose storage's size a plan depends on."""
        self.donated = [i for i in self.tensors if self.inputs[i] in dying]
        """The positions of the tensors whose memory a result may take."""

    def _first_arguments(self, nodes: Sequence[fx.Node]) -> list[int]:
        """The positions of the inputs that the first arguments of these nodes are views of."""
        roots = {root(node.all_input_nodes[0]) for node in nodes}
        return [i for i in self.tensors if self.inputs[i] in roots]

    def _is_local(self, node: fx.Node) -> bool:
        return any(tensor.device == self.device for tensor in fake_tensors(node))

    def _include(self, node: fx.Node) -> None:
        if node in self._nodes or node in self._inputs:
            return
        if node in self._rules or (viewed(node) and self._is_local(node)):
            for source in node.all_input_nodes:
                self._include(source)
            self._nodes[node] = None
            if isinstance(self._rules.get(node), TupleRule):
                self._nodes |= dict.fromkeys(getitems_of(node))
        else:
            self._inputs[node] = len(self._inputs)

    def _shapes_something(self, number: fx.Node) -> bool:
        rules = (self._rules.get(user) for user in number.users if user in self._nodes)
        return not all(isinstance(rule, ElementwiseRule) and rule.size is None for rule in rules)

    @property
    def ops(self) -> list[str]:
        """The names of its ATen ops, in order, without the views."""
        return [str(node.target) for node in self._rules]

    def holds(self, name: str) -> bool:
        """Whether one of its ops has a buffer of this name."""
        return any(node.name == name for node in self._rules)

    def is_forced(self, name: str, options: Options) -> bool:
        """Whether this op keeps its kernel without a timing. `use_tensor_descriptor` forces only matmuls."""
        rule = self._rules[self.node_named(name)]
        return bool(options.use_templates) if isinstance(rule, TupleRule) else options.forces_templates

    def node_named(self, name: str) -> fx.Node:
        """The op whose buffer has this name."""
        return list(self._rules)[self.position_of(name)]

    def position_of(self, name: str) -> int:
        """The position in `ops` of the op whose buffer has this name."""
        return [node.name for node in self._rules].index(name)

    def split_before(self, position: int) -> list["RegionGraph"]:
        """Splits the region in two, of which the second starts at this position in `ops`."""
        rules = list(self._rules.items())
        return self._split([dict(part) for part in (rules[:position], rules[position:]) if part])

    def split_around(self, name: str) -> list["RegionGraph"]:
        """Splits the region into what the op with this name needs, that op, and all the rest."""
        nodes = list(self._rules)
        op = nodes[position := self.position_of(name)]
        needed = {op}
        for node in reversed(nodes[: position + 1]):
            if node in needed:
                needed.update(maker_of(root(source)) for source in node.all_input_nodes)
        # An earlier update may change what the op reads, and an update may change what earlier ops read.
        if None in (self._rules[node] for node in nodes[: position + 1]):
            needed.update(nodes[:position])
        before = [node for node in nodes[:position] if node in needed]
        parts = before, [op], [node for node in nodes if node not in needed]
        return self._split([{node: self._rules[node] for node in part} for part in parts if part])

    def _split(self, parts: Sequence[Mapping[fx.Node, LoweringRule | None]]) -> list["RegionGraph"]:
        last_reader = {
            source: part
            for part in parts
            for node in part
            for source in map(root, node.all_input_nodes)
            if maker_of(source) not in part
        }
        private = {*self._dying, *(each for n, rule in self._rules.items() if rule for each in results_of(n))}
        private -= {*self.outputs, *self._facts.storage_shown}
        return [
            RegionGraph(
                part,
                [n for node in part for n in results_of(node) if n in last_reader or n in self.outputs],
                self.device,
                self._facts,
                {node for node in private if last_reader.get(node) is part},
            )
            for part in parts
        ]

    def copy_to(self, graph: fx.Graph, copies: dict[fx.Node, fx.Node], reason: str) -> None:
        """Appends its nodes to `graph` for PyTorch to run. `copies` has its inputs, and gets the rest."""
        for node in self._nodes:
            copies[node] = graph.node_copy(node, copies.__getitem__)
            if node in self._rules:
                leave_to_pytorch(copies[node], str(node.target), reason)

    def sizes_of(self, arguments: Sequence[Any]) -> CallSizes:
        """The shapes, strides and numbers of these arguments on which a plan depends."""
        return CallSizes(arguments, [fake(node) for node in self.inputs], self.tensors, self.sizes)

    def lower(self, call: CallSizes, addresses: Mapping[int, int], target: Target) -> LoweredRegion:
        """The region's buffers for this call. `addresses` has that of each tensor, by its position."""
        lowered = LoweredRegion({}, [], [], [], {}, {})
        operands: dict[fx.Node, Any] = {}
        numbers: dict[fx.Node, Any] = {}

        def define(node: fx.Node, view: View | list[View]) -> None:
            if isinstance(view, View):
                view = replace(view, shape=with_dynamic_sizes(view.shape, fake(node)))
            operands[node] = view

        def fills_storage(node: fx.Node) -> bool:
            """Whether the node's view has each element of its storage exactly once."""
            view = operands[node]
            if isinstance(view.buffer, Input):
                has_all = call.fills_storage(lowered.inputs[view.buffer], view.bytes)
            else:
                has_all = view.bytes == whole(view.buffer).bytes
            return has_all and _is_dense(view)

        for position, node in enumerate(self.inputs):
            if position in call.layouts:
                source = Input(self._facts.names.get(node, node.name), addresses[position])
                lowered.inputs[source] = position
                element, (shape, strides) = element_of(node), call.layouts[position]
                define(node, View(source, element, shape, strides))
                if position in self.donated and fills_storage(node):
                    lowered.donated[source] = element, math.prod(shape)
            elif not isinstance(call.arguments[position], fx.GraphModule):
                operands[node] = Scalar(position, element_of(node))
                numbers[node] = call.numbers.get(position)
        bindings = Bindings(operands, numbers, target)

        def add_result(node: fx.Node, buffer: Derived) -> None:
            define(node, whole(buffer))
            op = maker_of(node)
            lowered.origins[buffer] = (
                original_op_name(op) or op_name(op) or higher_order_name(op.target) or ""
            )
            if node in self.outputs:
                lowered.outputs.append(buffer)

        for node in self._nodes:
            if isinstance(rule := self._rules.get(node), TupleRule):
                built = rule.build(bindings)
                for result in results_of(node):
                    add_result(result, built[result_number(result)])
            elif isinstance(self._rules.get(maker_of(node)), TupleRule):
                continue
            elif node not in self._rules:
                try:
                    define(node, take_view(node, bindings))
                except NeedsCopy:
                    # Tracing undoes the reshape before an in-place op with a `view` of the op's result,
                    # even where the strides of that result allow none.
                    base = node.all_input_nodes[0]
                    copy = whole(_contiguous_copy(node.name, operands[base]))
                    define(node, take_view(node, replace(bindings, operands={base: copy})))
            elif rule:
                if node in self._facts.storage_shown and not fills_storage(node.all_input_nodes[0]):
                    raise Refused(node.name, "its result keeps the offset and the gaps of a sliced tensor")
                buffer = rule.build(bindings)
                buffer = replace(buffer, shape=with_dynamic_sizes(buffer.shape, fake(node)))
                add_result(node, buffer)
                if isinstance(rule, ElementwiseRule) and rule.expression.asserts:
                    lowered.asserting.append(buffer)
                if isinstance(rule, IndexingRule):
                    lowered.asserting.extend(index_checks(buffer))
            else:
                destination, value = bindings.resolve(node.args[:2])
                value = converted(value, destination.element).broadcast(destination.shape)
                lowered.updates.append(Update(destination, value))
        return lowered


def _contiguous_copy(name: str, view: View) -> Computed:
    builder = ExprBuilder()
    expression = builder.finish([builder.operand(0, view.element)])
    strides = dense_strides(view.shape, range(len(view.shape)))
    return Computed(name, view.element, view.shape, strides, expression, (view,))


def _is_dense(view: View) -> bool:
    """Whether the view has no gap and no overlap, in some order of its axes."""
    return 0 in view.shape or coalesce(view, [view])[0].strides in ((), (1,))
