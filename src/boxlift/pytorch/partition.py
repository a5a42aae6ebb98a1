"""Splits an ATen graph into fused regions and the ops that stay in PyTorch."""

import operator
from collections.abc import Mapping

import torch
from torch import fx
from torch._prims_common import is_non_overlapping_and_dense_or_false
from torch.fx.experimental.symbolic_shapes import statically_known_true

from boxlift.errors import UnsupportedError
from boxlift.pytorch import devices
from boxlift.pytorch.nodes import aten, fake, fake_tensors, moves_data, op_name, viewed
from boxlift.pytorch.options import Options
from boxlift.pytorch.region import Region
from boxlift.pytorch.rules import ElementwiseRule, Rule, element_of, rule_for
from boxlift.pytorch.tracing import RegionGraph
from boxlift.runtime import note_fallback

_KEEP_THEIR_INPUTS_GAPS = frozenset(["copy", "select_scatter", "slice_scatter"])


def partition(module: fx.GraphModule, options: Options, names: Mapping[fx.Node, str]) -> fx.GraphModule:
    """`names` holds what the user calls some of the placeholders."""
    partitioner = _Partitioner(module.graph, options, names)
    for node in module.graph.nodes:
        partitioner.visit(node)
    return fx.GraphModule(module, partitioner.graph)


class _Partitioner:
    """Collects fusable nodes until something needs one of their results.

    An op that needs none runs ahead of them, so it does not break up a region. Views cost nothing, and are
    taken wherever they are used: inside a region as strides, and outside by PyTorch.
    """

    def __init__(self, graph: fx.Graph, options: Options, names: Mapping[fx.Node, str]) -> None:
        self.graph = fx.Graph()
        self._options = options
        self._names = names
        self._leaves_cpu = any(not t.is_cpu for node in graph.nodes for t in fake_tensors(node))
        self._emitted: dict[fx.Node, fx.Node] = {}
        self._pending: dict[fx.Node, Rule | None] = {}
        """An in-place `copy_` has no rule."""
        self._pending_device: torch.device | None = None

    def visit(self, node: fx.Node) -> None:
        if viewed(node):
            return
        if not moves_data(node):
            self._leave_to_pytorch(node, reason=None)
            return
        try:
            rule = self._rule(node)
        except UnsupportedError as error:
            self._leave_to_pytorch(node, reason=str(error))
            return
        roots = [_root(source) for source in node.all_input_nodes]
        if fake(node).device != self._pending_device or any(self._is_pending_update(root) for root in roots):
            self._flush()
        self._pending[node], self._pending_device = rule, fake(node).device

    def _is_pending_update(self, node: fx.Node) -> bool:
        return node in self._pending and self._pending[node] is None

    def _rule(self, node: fx.Node) -> Rule | None:
        for device in dict.fromkeys(tensor.device for tensor in fake_tensors(node)):
            if reason := devices.refusal(device, self._options, graph_leaves_cpu=self._leaves_cpu):
                raise UnsupportedError(reason)
        rule = None if node.target is aten.copy_.default else rule_for(node)
        if rule is None:
            _require_fusable_update(node)
        for source in node.all_input_nodes:
            for tensor in fake_tensors(source):
                is_host_scalar = tensor.is_cpu and not tensor.dim() and isinstance(rule, ElementwiseRule)
                if tensor.device != fake(node).device and not is_host_scalar:
                    raise UnsupportedError("it crosses devices")
        if op_name(node) in _KEEP_THEIR_INPUTS_GAPS and _has_gaps(fake(node)) and _layout_shows(node):
            raise UnsupportedError("its result keeps the gaps of a sliced tensor")
        return rule

    def _leave_to_pytorch(self, node: fx.Node, reason: str | None) -> None:
        mutates = getattr(getattr(node.target, "_schema", None), "is_mutable", False)
        ordered = node.op == "output" or mutates or (reason is not None and None in self._pending.values())
        if ordered or any(_root(source) in self._pending for source in node.all_input_nodes):
            self._flush()
        if reason is not None:
            self.graph.call_function(note_fallback, (str(node.target), reason))
        self._copy(node)

    def _copy(self, node: fx.Node) -> fx.Node:
        if node not in self._emitted:
            self._emitted[node] = self.graph.node_copy(node, self._copy)
        return self._emitted[node]

    def _flush(self) -> None:
        pending, self._pending = self._pending, {}
        if not pending:
            return
        assert self._pending_device is not None
        results = [node for node, rule in pending.items() if rule is not None and _escapes(node, pending)]
        traced = RegionGraph(pending, results, self._pending_device, self._names)
        region = Region(traced, self._options)
        call = self.graph.call_function(region.run, tuple(map(self._copy, traced.inputs)), name="fused")
        for position, node in enumerate(results):
            self._emitted[node] = self.graph.call_function(operator.getitem, (call, position), name=node.name)
        for node, rule in pending.items():
            if rule is None:
                self._emitted[node] = self._copy(node.all_input_nodes[0])


def _root(node: fx.Node) -> fx.Node:
    while base := viewed(node):
        node = base
    return node


def _final_users(node: fx.Node) -> list[fx.Node]:
    """The nodes that use this one, directly or through views."""
    return [
        final for user in node.users for final in (_final_users(user) if viewed(user) is node else [user])
    ]


def _escapes(node: fx.Node, region: Mapping[fx.Node, object]) -> bool:
    return any(user not in region for user in _final_users(node))


def _has_gaps(tensor: torch.Tensor) -> bool:
    at_start = statically_known_true(tensor.storage_offset() == 0)
    return not (at_start and is_non_overlapping_and_dense_or_false(tensor))


def _layout_shows(node: fx.Node) -> bool:
    """Whether anything could tell a dense copy of the node's result from the real one."""
    return any(
        user.op == "output"
        or (op_name(user) or "").startswith("as_strided")
        or (op_name(user) in _KEEP_THEIR_INPUTS_GAPS and user.args[0] is node and _layout_shows(user))
        for user in _final_users(node)
    )


def _require_fusable_update(node: fx.Node) -> None:
    destination = node.all_input_nodes[0]
    for source in node.all_input_nodes:
        element_of(source)
    if _root(destination).op != "placeholder":
        raise UnsupportedError("it writes to an intermediate")
    tensor = fake(destination)
    for size, stride in zip(tensor.shape, tensor.stride(), strict=True):
        if statically_known_true(stride == 0) and not statically_known_true(size <= 1):
            raise UnsupportedError("its destination is broadcast")
