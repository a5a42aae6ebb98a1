"""Drops the operands, the results and the random state of attention ops that no kernel has a use for."""

from collections.abc import Callable, Container
from typing import Any

import torch
from torch import fx
from torch.utils.checkpoint import CheckpointPolicy

from boxlift.pytorch._compat import higher_order_name, is_erased, is_mutating, statically_known_true
from boxlift.pytorch.nodes import aten, fake, fake_tensors, named_arguments, op_name
from boxlift.pytorch.ops.attention import FUSED_ATTENTIONS, WHOLE_BLOCK
from boxlift.pytorch.ops.tuple_ops import result_number, results_of

_BLOCK_MASK_POSITIONS = {"flex_attention": 4, "flex_attention_backward": 9}
_FIRST_LIST, _FIRST_LIST_BY_KEYS, _BLOCK_SIZES = 2, 6, -3
_RECOMPUTED = CheckpointPolicy.MUST_RECOMPUTE, CheckpointPolicy.PREFER_RECOMPUTE


def drop_unused_block_lists(graph: fx.Graph) -> None:
    """Takes from each block mask the lists that its op does not read, and erases what only computed those.

    A call without a block mask would otherwise build one, with a sort and several kernels. The forward op
    needs no lists by keys. PyTorch's unfused form reads no list at all, so it still runs.
    """
    for node in graph.nodes:
        if (name := higher_order_name(node.target)) not in _BLOCK_MASK_POSITIONS:
            continue
        position, before = _BLOCK_MASK_POSITIONS[name], node.all_input_nodes
        mask: list[Any] = list(node.args[position])
        if mask[_BLOCK_SIZES:-1] == [WHOLE_BLOCK] * 2:
            first = _FIRST_LIST
        elif name == "flex_attention":
            first = _FIRST_LIST_BY_KEYS
        else:
            continue
        mask[first:_BLOCK_SIZES] = [None] * len(mask[first:_BLOCK_SIZES])
        node.update_arg(position, tuple(mask))
        _erase_unused(graph, before)


def replace_unused_results(node: fx.Node, computed: Container[int]) -> None:
    """Makes the op's results that are not `computed` independent of it.

    The backward op takes them all, but without dropout and nested tensors it reads no seed and no offset.
    """
    device = fake_tensors(node)[0].device
    for result in results_of(node):
        if result_number(result) in computed:
            continue
        value = fake(node)[result.args[1]]
        if isinstance(value, torch.Tensor):
            result.target, result.args = aten.empty.memory_format, ([*map(_size_or_zero, value.shape)],)
            result.kwargs = {"dtype": value.dtype, "device": device if value.is_meta else value.device}
        elif isinstance(value, torch.SymInt):
            sizes = ((t, axis, n) for t in node.all_input_nodes[:2] for axis, n in enumerate(fake(t).shape))
            result.args = next((t, axis) for t, axis, n in sizes if statically_known_true(n == value))
            result.target = aten.sym_size.int
        else:
            result.target, result.args = _constant, (value,)


def hide_unseeded_attention(joint: fx.Graph) -> None:
    """Hides from the partitioner each checkpointed attention op that has no dropout.

    The fused ops are all tagged as random. So the partitioner would wrap the op and its recomputation in ops
    that save and restore the generator's state, and those run in PyTorch.
    """
    for node in list(joint.nodes):
        is_recomputed = op_name(node) in FUSED_ATTENTIONS and node.meta.get("recompute") in _RECOMPUTED
        if is_recomputed and not named_arguments(node)["dropout_p"]:
            _replace_call(node, _unseeded, node.target, *node.args)


def reveal_unseeded_attention(module: fx.GraphModule) -> None:
    """Undoes `hide_unseeded_attention` in the forward or the backward graph."""
    hidden = module.graph.find_nodes(op="call_function", target=_unseeded)
    for node in hidden:
        _replace_call(node, *node.args)
    if hidden:
        module.recompile()


def _unseeded(op: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    return op(*args, **kwargs)


def _replace_call(node: fx.Node, target: Any, *args: Any) -> None:
    """A graph indexes its nodes by their targets, so another target takes a new node."""
    with node.graph.inserting_before(node):
        call = node.graph.call_function(target, args, node.kwargs)
    node.replace_all_uses_with(call, propagate_meta=True)
    node.graph.erase_node(node)


def _size_or_zero(size: int | torch.SymInt) -> int:
    return size if isinstance(size, int) else 0


def _constant(value: int | None) -> int | None:
    return value


def _erase_unused(graph: fx.Graph, nodes: list[fx.Node]) -> None:
    while nodes:
        node = nodes.pop()
        if node.op == "call_function" and not (node.users or is_erased(node) or is_mutating(node.target)):
            nodes += node.all_input_nodes
            graph.erase_node(node)
