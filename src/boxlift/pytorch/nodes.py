"""Questions about the nodes of an ATen graph."""

import operator
from collections.abc import Sequence
from typing import Any

import torch
from torch import fx

from boxlift.fusion.sizes import DynamicSize
from boxlift.pytorch._compat import (
    OpOverload,
    formal_arguments,
    higher_order_name,
    symbolic_expression,
    symbolic_hint,
    tree_leaves,
)
from boxlift.pytorch.dtypes import DTYPES

aten = torch.ops.aten
OWN_NAMESPACE = "boxlift_prims"
"""The namespace of the ops that decompositions need and ATen lacks."""

# Views that mean the same for every storage offset and keep the element size. Any other view, such as
# `as_strided`, is taken by PyTorch on a real tensor.
_RELATIVE_VIEWS = {
    *("_unsafe_view", "alias", "detach", "diagonal", "expand", "lift_fresh", "permute", "select", "slice"),
    *("split", "split_with_sizes", "squeeze", "t", "transpose", "unbind", "unfold", "unsafe_split"),
    *("unsafe_split_with_sizes", "unsqueeze", "view"),
}
_SIZE_THAT_DEPENDS_ON_DATA = 1 << 16
_BOOKKEEPING_PREFIXES = ("sym_", "_assert", "empty", "new_empty", "_local_scalar_dense", "is_same_size")


def op_name(node: fx.Node) -> str | None:
    """The name of an ATen or prims op, without its overload."""
    target = node.target
    if isinstance(target, OpOverload) and target.namespace in ("aten", "prims", OWN_NAMESPACE):
        return str(target.overloadpacket.__name__)
    return None


def original_op_name(node: fx.Node) -> str | None:
    """The name of the op that the user called, before it was decomposed, if tracing noted one."""
    packet = getattr(node.meta.get("original_aten"), "overloadpacket", None)
    return str(packet.__name__) if packet else None


def fake(node: fx.Node) -> Any:
    """The fake tensor, or the symbolic number, that tracing gave the node."""
    return node.meta.get("val")


def fake_tensors(node: fx.Node) -> list[torch.Tensor]:
    """The tensors among a node's traced results."""
    return [leaf for leaf in tree_leaves(fake(node)) if isinstance(leaf, torch.Tensor)]


def example_size(size: int | torch.SymInt) -> int:
    """A size as it was when the graph was traced. Unlike `int`, this adds no guard."""
    if isinstance(size, int):
        return size
    if (hint := symbolic_hint(size)) is not None:
        return int(hint)
    expression = symbolic_expression(size)
    return int(expression.subs(dict.fromkeys(expression.free_symbols, _SIZE_THAT_DEPENDS_ON_DATA)))


def axis_order(tensor: torch.Tensor) -> tuple[int, ...]:
    """A fake tensor's axes from outermost to innermost in memory. Reading them adds no guard."""
    keys = [
        (-example_size(stride), example_size(size) == 1)
        for size, stride in zip(tensor.shape, tensor.stride(), strict=True)
    ]
    return tuple(sorted(range(tensor.dim()), key=keys.__getitem__))


def with_dynamic_sizes(shape: Sequence[int], tensor: torch.Tensor) -> tuple[int, ...]:
    """A real shape, in which each size that is symbolic in the fake `tensor` is a `DynamicSize`."""

    def size_of(size: int, symbolic: int | torch.SymInt) -> int:
        if isinstance(symbolic, int) or symbolic_expression(symbolic).is_number:
            return int(size)
        content, _ = symbolic_expression(symbolic).as_content_primitive()
        return DynamicSize(size, example_size(symbolic), int(content) if content.is_Integer else 1)

    return tuple(map(size_of, shape, tensor.shape))


def named_arguments(node: fx.Node) -> dict[str, Any]:
    """Every argument of an op in the order of its schema, defaults included."""
    assert isinstance(node.target, OpOverload)
    return {
        formal.name: node.args[i]
        if i < len(node.args)
        else node.kwargs.get(formal.name, formal.default_value)
        for i, formal in enumerate(formal_arguments(node.target))
    }


def viewed(node: fx.Node) -> fx.Node | None:
    """The node of which this one is a view. None if it is no view, or one that fusion cannot follow."""
    base = node.args[0] if node.args else None
    if node.op != "call_function" or not isinstance(base, fx.Node):
        return None
    if node.target is operator.getitem:
        return base if viewed(base) else None
    if op_name(node) not in _RELATIVE_VIEWS or not is_plain(fake(base)):
        return None
    if not all(tensor.dtype in DTYPES for tensor in [fake(base), *fake_tensors(node)]):
        return None
    if node.target is aten.view.dtype and fake(node).element_size() != fake(base).element_size():
        return None
    return base


def root(node: fx.Node) -> fx.Node:
    """The node from which a chain of views starts, which is `node` itself if that is no view."""
    while base := viewed(node):
        node = base
    return node


def final_users(node: fx.Node) -> list[fx.Node]:
    """The nodes that use this one, directly or through views."""
    return [final for user in node.users for final in (final_users(user) if viewed(user) is node else [user])]


def is_plain(value: Any) -> bool:
    """Whether a tensor is its strided bytes and nothing more."""
    return (
        isinstance(value, torch.Tensor)
        and value.layout == torch.strided
        and not (value.is_nested or value.is_neg() or value.is_conj())
    )


def moves_data(node: fx.Node) -> bool:
    """Whether the node reads or writes tensor data, unlike a view, an allocation or a size."""
    if isinstance(node.target, OpOverload):
        name = op_name(node) or ""
        return not (node.target.is_view or name in _RELATIVE_VIEWS or name.startswith(_BOOKKEEPING_PREFIXES))
    is_call = node.op == "call_function" and node.target is not operator.getitem
    return is_call and bool(fake_tensors(node) or higher_order_name(node.target))
