"""Splits an ATen graph into fused regions and the ops that stay in PyTorch."""

import copy
import operator
from collections.abc import Mapping, Sequence, Set
from functools import cache, partial
from typing import Any

import torch
from torch import fx

from boxlift.core.errors import UnsupportedError
from boxlift.pytorch import devices
from boxlift.pytorch._compat import emit_expression, statically_known_true, symbolic_expression, wrapped_op
from boxlift.pytorch.graph import inplacing
from boxlift.pytorch.graph.attention_ops import drop_unused_block_lists, replace_unused_results
from boxlift.pytorch.graph.grouping import group
from boxlift.pytorch.graph.ordering import order
from boxlift.pytorch.graph.padding import padded_rules
from boxlift.pytorch.graph.storage import is_private, shows_cloned_storage
from boxlift.pytorch.graph.subgraphs import Body, with_compiled_bodies
from boxlift.pytorch.graph.tasks import Task, find_tasks
from boxlift.pytorch.nodes import aten, fake, fake_tensors, final_users, moves_data, op_name, root, viewed
from boxlift.pytorch.ops.lowerings import LOWERED_OPS, ElementwiseRule, LoweringRule, element_of, rule_for
from boxlift.pytorch.ops.matmul import MatmulRule
from boxlift.pytorch.ops.tuple_ops import TupleRule, results_of
from boxlift.pytorch.ops.tuple_rules import tuple_rule
from boxlift.pytorch.runtime.execution import Execution
from boxlift.pytorch.runtime.host_code import host_function, leave_to_pytorch, offer_reshapes
from boxlift.pytorch.runtime.region import FusedRegion, losing_verdicts, report_failure
from boxlift.pytorch.runtime.region_graph import NodeFacts, RegionGraph


def partition(
    module: fx.GraphModule,
    execution: Execution,
    names: Mapping[fx.Node, str],
    guarded: Set[fx.Node],
    *,
    inference: bool,
    backward: bool = False,
    donated: Set[fx.Node] = frozenset(),
) -> Body:
    """The function that runs an ATen graph, with each group of fusable nodes as one call of a `FusedRegion`.

    `names` holds what the user calls some of the placeholders, and `guarded` those that Dynamo guards. The
    memory of the `donated` ones may be reused.
    It takes one list of arguments and empties it, so that each is freed after its last use.
    """
    drop_unused_block_lists(module.graph)
    graph, partitioner = module.graph, _Partitioner(module, execution, backward=backward)
    if inference:
        inplacing.copy_values_that_are_views(graph)
        inplacing.update_inputs_in_pytorch(graph, partitioner.is_fusable)
    partitioner.classify()
    written = inplacing.update_early(graph) if inference else {}
    partitioner.rules.update(padded_rules(partitioner.rules, execution.options))
    shown = {node for node in graph.nodes if shows_cloned_storage(node, written)}
    tasks = group(find_tasks(graph, partitioner.rules, partitioner.given, written, shown))
    partitioner.emit(order(tasks, donated), NodeFacts(names, guarded, shown), written, donated)
    return host_function(partitioner.graph, module, execution)


class _Partitioner:
    """Sorts the nodes into fusable ones and others, and then writes the graph that runs their tasks.

    Views cost nothing, and are taken wherever they are used: inside a region as strides, and outside by
    PyTorch.
    """

    def __init__(self, module: fx.GraphModule, execution: Execution, *, backward: bool) -> None:
        self.graph = fx.Graph()
        self._module, self._execution, self._backward = module, execution, backward
        tensors = (tensor for node in module.graph.nodes for tensor in fake_tensors(node))
        self._leaves_cpu = any(not (tensor.is_cpu or _is_traced_seed(tensor)) for tensor in tensors)
        self._losing_verdicts = cache(partial(losing_verdicts, module.graph, execution.options))
        self._emitted: dict[fx.Node, fx.Node] = {}
        self._bodies: dict[fx.GraphModule, Body] = {}
        arguments = self.graph.placeholder("arguments")
        for node in reversed(module.graph.find_nodes(op="placeholder")):
            self._emitted[node] = self.graph.create_node("call_method", "pop", (arguments,), name=node.name)
        tracer = fx.proxy.GraphAppendingTracer(self.graph)
        self._symbols: dict[Any, Any] = {
            symbolic_expression(fake(node)): fx.Proxy(emitted, tracer)
            for node, emitted in self._emitted.items()
            if isinstance(fake(node), torch.SymInt)
        }
        self.rules: dict[fx.Node, LoweringRule | None] = {}
        """The fusable nodes, with their rules. An in-place `copy_` has none."""
        self._reasons: dict[fx.Node, str] = {}
        self._reasons_out_of_place: dict[fx.Node, str] = {}
        """Why an op had no kernel before it was turned into its in-place form, which never has one."""
        self.given: set[fx.Node] = set()
        """The nodes that take no work."""

    def is_fusable(self, node: fx.Node) -> bool:
        try:
            self._rule(node)
        except UnsupportedError as error:
            self._reasons_out_of_place[node] = str(error)
            return False
        except Exception:
            # `classify` reports the failure.
            return False
        return True

    def classify(self) -> None:
        """Fills `rules` and `given`. A rule names its operands, so those must not be replaced afterwards."""
        for node in self._module.graph.nodes:
            if size := self._size_from_arguments(node):
                self._emitted[node] = size
            elif not viewed(node) and (moves_data(node) or self._is_better_as_zeros(node)):
                self._classify(node)
        self.given = {*self._emitted, *self._module.graph.find_nodes(op="get_attr")}

    def _is_better_as_zeros(self, node: fx.Node) -> bool:
        """Whether the node is an `empty_like` of a value that need never be stored."""
        return op_name(node) in LOWERED_OPS and any(
            source in self.rules and not any(user in self._reasons for user in final_users(source))
            for source in map(root, node.all_input_nodes)
        )

    def _classify(self, node: fx.Node) -> None:
        try:
            self.rules[node] = rule = self._rule(node)
            if isinstance(rule, TupleRule):
                replace_unused_results(node, rule.computed)
        except UnsupportedError as error:
            self._reasons[node] = self._reasons_out_of_place.get(node, str(error))
        except Exception as error:
            self._reasons[node] = report_failure(error, [str(node.target)], warn=True)

    def _size_from_arguments(self, node: fx.Node) -> fx.Node | None:
        """Computes what a `sym_size` or the like asks, without the tensor that it asks."""
        size = fake(node)
        if not (op_name(node) or "").startswith("sym_") or not isinstance(size, torch.SymInt):
            return None
        expression = symbolic_expression(size)
        if not expression.free_symbols <= self._symbols.keys():
            return None
        computed = emit_expression(expression, self._symbols)
        return computed.node if isinstance(computed, fx.Proxy) else None

    def _rule(self, node: fx.Node) -> LoweringRule | None:
        # Tracing puts the seeds among an attention op's results on the meta device.
        devices_used = [tensor.device for tensor in fake_tensors(node)]
        for device in devices_used[:1] + [each for each in devices_used[1:] if each.type != "meta"]:
            if reason := devices.refusal(device, self._execution.options, graph_leaves_cpu=self._leaves_cpu):
                raise UnsupportedError(reason)
        rule = None if node.target is aten.copy_.default else tuple_rule(node) or rule_for(node)
        if rule is None:
            _require_fusable_update(node)
        options = self._execution.options
        if isinstance(rule, MatmulRule) and (reason := devices.matmul_refusal(fake(node).device, options)):
            raise UnsupportedError(reason)
        if isinstance(rule, TupleRule) and (
            reason := devices.attention_refusal(devices_used[0], options, is_optional=rule.is_optional)
        ):
            raise UnsupportedError(reason)
        has_library_kernel = rule.is_optional if isinstance(rule, TupleRule) else isinstance(rule, MatmulRule)
        if has_library_kernel and (verdicts := self._losing_verdicts(devices_used[0])):
            raise UnsupportedError(verdicts.loss(node))
        takes_scalars = (
            rule.takes_host_scalars if isinstance(rule, TupleRule) else isinstance(rule, ElementwiseRule)
        )
        for source in node.all_input_nodes:
            for tensor in fake_tensors(source):
                is_host_scalar = tensor.is_cpu and not tensor.dim() and takes_scalars
                if tensor.device != devices_used[0] and not is_host_scalar:
                    raise UnsupportedError("it crosses devices")
        return rule

    def emit(
        self,
        tasks: Sequence[Task],
        facts: NodeFacts,
        written: Mapping[fx.Node, fx.Node],
        donated: Set[fx.Node],
    ) -> None:
        """Appends the tasks to `graph`, in this order."""
        last_reader = {node: task for task in tasks for node in task.reads}
        private = {node for node in last_reader if node not in written and is_private(node, donated)}
        positions = {node: position for position, node in enumerate(self._module.graph.nodes)}
        for task in tasks:
            dying = {node for node in task.reads if last_reader[node] is task and node in private}
            if task.device is None:
                self._leave_to_pytorch(task.results, dying)
                continue
            nodes = sorted(self.rules.keys() & {*task.results, *task.inlined}, key=positions.__getitem__)
            rules = {node: self.rules[node] for node in nodes}
            # An input that has been updated stands in for its new value.
            in_place = {node: written[node] for node in nodes if written.get(node) in rules}
            results = (result for node in nodes if rules[node] is not None for result in results_of(node))
            stored = [node for node in results if node in last_reader and node not in in_place]
            self._call_region(RegionGraph(rules, stored, task.device, facts, dying))
            for node in nodes:
                if rules[node] is None:
                    self._emitted[node] = self._copy(node.all_input_nodes[0])
            for node, update in in_place.items():
                self._emitted[node] = self._emitted[update]

    def _call_region(self, traced: RegionGraph) -> None:
        region = FusedRegion(traced, self._execution)
        call = self.graph.call_function(region.run, tuple(map(self._copy, traced.inputs)), name="fused")
        offer_reshapes(call, region.output_shapes)
        for position, node in enumerate(traced.outputs):
            self._emitted[node] = self.graph.call_function(operator.getitem, (call, position), name=node.name)

    def _leave_to_pytorch(self, nodes: Sequence[fx.Node], dying: Set[fx.Node]) -> None:
        """Emits an op, and the `getitem`s of its results."""
        node = nodes[0]
        # Under `vmap` a gradient may have a batch axis that the operand to be overwritten lacks.
        if not self._backward and (reusing := inplacing.reuses_operand(node, dying)):
            node.target, node.kwargs = reusing
        if call := with_compiled_bodies(node, self._compile_body, self._execution.holds):
            self._emitted[node] = self.graph.call_function(call[0], fx.node.map_arg(call[1], self._copy))
        elif callable(node.target) and (node in self._reasons or "empty" in (op_name(node) or "")):
            leave_to_pytorch(self._copy(node), str(wrapped_op(node)), self._reasons.get(node))
        for each in nodes:
            self._copy(each)

    def _compile_body(self, attribute: fx.Node) -> Body:
        body = self._module.get_submodule(str(attribute.target))
        assert isinstance(body, fx.GraphModule)
        if body not in self._bodies:
            # Partitioning changes a graph, and the forward and the backward graph may share a body.
            own = fx.GraphModule(body, copy.deepcopy(body.graph))
            compiled = partition(own, self._execution, {}, set(), inference=False, backward=self._backward)
            self._bodies[body] = compiled
        return self._bodies[body]

    def _copy(self, node: fx.Node) -> fx.Node:
        if node not in self._emitted:
            self._emitted[node] = self.graph.node_copy(node, self._copy)
        return self._emitted[node]


def _is_traced_seed(tensor: torch.Tensor) -> bool:
    """Tracing puts the seeds among an attention op's results on the meta device, whatever the op's own."""
    return tensor.is_meta and tensor.dim() <= 1 and tensor.dtype in (torch.int64, torch.uint64)


def _require_fusable_update(node: fx.Node) -> None:
    destination = node.all_input_nodes[0]
    for source in node.all_input_nodes:
        element_of(source)
    if root(destination).op != "placeholder":
        raise UnsupportedError("it writes to an intermediate")
    tensor = fake(destination)
    for size, stride in zip(tensor.shape, tensor.stride(), strict=True):
        if statically_known_true(stride == 0) and not statically_known_true(size <= 1):
            raise UnsupportedError("its destination is broadcast")
