"""Chooses what the forward graph saves and what the backward recomputes, by AOTAutograd's min-cut."""

from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import fx
from torch.utils.checkpoint import CheckpointPolicy

from boxlift.pytorch._compat.min_cut import min_cut_partition
from boxlift.pytorch.graph.attention_ops import (
    drop_unused_block_lists,
    hide_unseeded_attention,
    reveal_unseeded_attention,
)
from boxlift.pytorch.graph.storage import input_updates
from boxlift.pytorch.nodes import aten, final_users, moves_data, op_name, root, viewed
from boxlift.pytorch.ops.elementwise import DEFINITIONS

_RECOMPUTABLE = DEFINITIONS.keys() - {"binary_cross_entropy", "philox"}
"""The elementwise ops, but for one that asserts and one that costs more than reading its result."""


def split_joint_graph(
    joint: fx.GraphModule, inputs: Sequence[Any], **settings: Any
) -> tuple[fx.GraphModule, fx.GraphModule]:
    """The forward and the backward graph. This is AOTAutograd's `partition_fn`."""
    drop_unused_block_lists(joint.graph)
    hide_unseeded_attention(joint.graph)
    for node in _snapshots(joint.graph):
        node.meta.setdefault("recompute", CheckpointPolicy.MUST_SAVE)
    ops = [node for node in joint.graph.nodes if op_name(node)]
    views = {node.target.overloadpacket for node in ops if viewed(node)}
    recomputable = {node.target.overloadpacket for node in ops if op_name(node) in _RECOMPUTABLE}
    graphs = min_cut_partition(joint, inputs, views, recomputable, **settings)
    for module in graphs:
        reveal_unseeded_attention(module)
    return graphs


def _snapshots(graph: fx.Graph) -> Iterator[fx.Node]:
    """The ops whose input may have changed by the time of the backward, which so cannot repeat them.

    They read an input that the graph updates, or they copy one, as code does before it writes to a tensor.
    """
    for destination, _ in input_updates(graph):
        readers = filter(moves_data, final_users(destination))
        yield from (reader for reader in readers if reader.target is not aten.copy_.default)
    for clone in graph.find_nodes(op="call_function", target=aten.clone.default):
        keeps_layout = clone.kwargs.get("memory_format") in (None, torch.preserve_format)
        if keeps_layout and root(clone.all_input_nodes[0]).op == "placeholder":
            yield clone
    for copy in graph.find_nodes(op="call_function", target=aten.copy.default):
        if root(copy.all_input_nodes[-1]).op == "placeholder":
            yield copy
