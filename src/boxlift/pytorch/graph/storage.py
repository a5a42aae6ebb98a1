"""Keeps what later code can see of a tensor's storage: its offset, its gaps and the bytes around it.

A kernel's result is dense and fills a storage of its own. So does that of every ATen op that boxlift
generates, except `copy` and the scatters, which clone the whole storage of their first argument. Dynamo
guards neither an offset nor a storage's extent, so only the call can tell whether that makes a difference.
"""

import operator
from collections.abc import Container, Iterator

from torch import fx

from boxlift.pytorch._compat import (
    OpOverload,
    cloned_bases,
    forward_metadata,
    is_erased,
    is_mutating,
    output_positions,
    returned_updates,
)
from boxlift.pytorch.nodes import aten, fake, final_users, is_plain, moves_data, op_name
from boxlift.pytorch.ops.lowerings import LOWERED_OPS

_CLONE_STORAGE = frozenset(
    ["as_strided_scatter", "copy", "diagonal_scatter", "select_scatter", "slice_scatter"]
)
_READ_STORAGE_PREFIXES = ("as_strided", "_reshape_alias", "resize", "set", "sym_st", "is_set_to")

# These ops give aliases that their schemas do not declare. Autograd's generator keeps a list of them too.
_UNDECLARED_VIEWS = "_unsafe_view", "unsafe_split", "unsafe_split_with_sizes"
_MAY_RETURN_SELF = "dequantize", "lift"
_MAY_SHARE_RESULTS = (
    "_cudnn_rnn",
    "_cudnn_rnn_backward",
    "_embedding_bag",
    "_embedding_bag_forward_only",
    "lu_unpack",
)
"""A result of these may share memory with an operand or with another result."""


def shows_cloned_storage(node: fx.Node, written: Container[fx.Node]) -> bool:
    """Whether the node clones its first argument's storage, and later code could tell a dense copy apart.

    `written` are the values for which an updated input stands in, with its own storage.
    """
    if op_name(node) not in _CLONE_STORAGE:
        return False
    pending, seen = [node], {node}
    while pending:
        value = pending.pop()
        # Only a kernel leaves its result in the input, and no kernel does the other scatters.
        if value in written and op_name(value) in LOWERED_OPS:
            continue
        for user in value.users.keys() - seen:
            name = op_name(user)
            if name is None and user.target is not operator.getitem:
                # The caller, a custom op or a higher-order op may look at anything.
                return True
            if (name or "").startswith(_READ_STORAGE_PREFIXES):
                return True
            if user.args[0] is value and (name in _CLONE_STORAGE or _is_view(user)):
                pending.append(user)
                seen.add(user)
    return False


def may_change_gaps(node: fx.Node) -> bool:
    """Whether the node's storage comes from an `as_strided_scatter`, which can write outside its elements.

    A copy of the elements into an input would lose those writes, so the input cannot stand in for the node.
    """
    while op_name(node) != "as_strided_scatter" and (op_name(node) in _CLONE_STORAGE or _is_view(node)):
        node = node.all_input_nodes[0]
    return op_name(node) == "as_strided_scatter"


def storage_owner(node: fx.Node) -> fx.Node:
    """The node that allocated this one's storage, or the input that has it."""
    while node.all_input_nodes and (_is_view(node) or _may_return_self(node)):
        node = node.all_input_nodes[0]
    return node


def storage_origin(node: fx.Node) -> fx.Node:
    """As `storage_owner`, but a clone of a whole storage leads on to the owner of the original."""
    while op_name(node := storage_owner(node)) in _CLONE_STORAGE:
        node = node.all_input_nodes[0]
    return node


def _may_return_self(node: fx.Node) -> bool:
    name = op_name(node)
    return name is not None and (name in _MAY_RETURN_SELF or is_mutating(node.target))


def is_private(node: fx.Node, donated: Container[fx.Node]) -> bool:
    """Whether the node's tensor has new memory that nothing can reach once its last reader has run.

    A custom op or a collective may keep its operands and its results, and an `as_strided` hides an alias.
    The `donated` placeholders count as new memory.
    """
    maker = node.all_input_nodes[0] if node.target is operator.getitem else node
    bases = cloned_bases(maker) if maker is not node else {}
    is_clone = bool(bases) and node.args[1] - len(fake(maker)) in bases  # type: ignore[operator]
    return (
        is_plain(fake(node))
        and (_only_computes(maker) or is_clone or node in donated)
        and op_name(maker) not in (*_CLONE_STORAGE, "_efficientzerotensor")
        and all(
            _only_computes(user) or cloned_bases(user) or (op_name(user) or "").startswith("sym_")
            for user in final_users(node)
        )
    )


def _only_computes(node: fx.Node) -> bool:
    """Whether the node is an op of PyTorch's own that keeps no tensor, and returns none of its operands."""
    return (
        op_name(node) not in (None, *_MAY_SHARE_RESULTS) and moves_data(node) and storage_owner(node) is node
    )


def _is_view(node: fx.Node) -> bool:
    """Unlike `viewed`, this counts the views that fusion cannot see through."""
    base = node.args[0] if node.args else None
    if node.target is operator.getitem:
        return isinstance(base, fx.Node) and _is_view(base)
    if not isinstance(node.target, OpOverload) or moves_data(node):
        return False
    return bool(node.target.is_view) or op_name(node) in _UNDECLARED_VIEWS


def return_views_of_inputs(graph: fx.Graph) -> None:
    """Takes each returned view of an updated input from the input, and not from its new value.

    AOTAutograd reads only the sizes, strides and offset of such a result, and applies them to the input.
    The new value may have other strides and another offset, and this way it need not be stored.
    """
    found = forward_metadata()
    # After `t_` or `set_`, the views count from a layout that the graph's input does not have.
    if not found or found.mutates_metadata:
        return
    output = graph.output_node()
    inputs = {value: destination for destination, value in input_updates(graph)}

    def on_input(node: fx.Node) -> fx.Node:
        if node in inputs:
            return inputs[node]
        base = node.all_input_nodes[0] if _is_view(node) else None
        if base is None or (moved := on_input(base)) is base:
            return node
        with graph.inserting_before(output):
            inputs[node] = graph.node_copy(node, lambda source: moved if source is base else source)
        return inputs[node]

    results = list(output.args[0])  # type: ignore[arg-type]
    replaced = []
    for position, users_position in enumerate(output_positions(graph)):
        if users_position is not None and isinstance(old := results[position], fx.Node):
            results[position] = on_input(old)
            replaced.append(old)
    output.args = (tuple(results),)
    for node in dict.fromkeys(replaced):
        while not node.users and not is_erased(node) and _is_view(node):
            unused, node = node, node.all_input_nodes[0]
            graph.erase_node(unused)


def input_updates(graph: fx.Graph) -> Iterator[tuple[fx.Node, fx.Node]]:
    """Each updated input and its new value, whether the graph copies it or AOTAutograd does."""
    for update in graph.find_nodes(op="call_function", target=aten.copy_.default):
        if len(sources := update.all_input_nodes) == 2 and sources[0].op == "placeholder":
            yield sources[0], sources[1]
    yield from returned_updates(graph)
