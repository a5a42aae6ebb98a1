"""Turns back into in-place ones the updates that tracing has made functional.

Tracing replaces `x.op_(y)` by `new = op(x, y)`, and ends the graph with `x.copy_(new)` if `x` is an input.
"""

import operator
from collections.abc import Callable, Container, Sequence
from dataclasses import dataclass
from typing import Any

from torch import fx

from boxlift.pytorch._compat import (
    OpOverload,
    cloned_bases,
    formal_arguments,
    is_non_overlapping_and_dense_or_false,
    statically_known_true,
    sym_eq,
    without_cloning,
)
from boxlift.pytorch.graph.storage import input_updates, may_change_gaps
from boxlift.pytorch.nodes import (
    aten,
    fake,
    final_users,
    is_plain,
    moves_data,
    named_arguments,
    op_name,
    root,
    viewed,
)

_VIEW_OF_SCATTER = {"select_scatter": "select", "slice_scatter": "slice", "diagonal_scatter": "diagonal"}
_PARTIAL_WRITES = ("index_", "scatter", "masked_scatter", "put")
"""The prefixes of the ops that copy their first argument whole, only to change some of it."""


def copy_values_that_are_views(graph: fx.Graph) -> None:
    """Where an input was updated through a view, its new value is a view too, which cannot be updated early.

    A scatter on that value has to clone the input's own storage, so here the value becomes a copy, which can.
    """
    for destination, value in list(input_updates(graph)):
        if (
            viewed(value)
            and _same_layout(destination, value)
            and is_non_overlapping_and_dense_or_false(fake(value))
            and any(op_name(user) in _VIEW_OF_SCATTER for user in final_users(value))
        ):
            with graph.inserting_after(value):
                copy = graph.call_function(aten.clone.default, (value,))
            copy.meta = dict(value.meta)
            for user in value.users.keys() - {copy}:
                user.replace_input_with(value, copy)


def update_early(graph: fx.Graph) -> dict[fx.Node, fx.Node]:
    """Moves in-place updates from the graph's end up to their values. Gives the update of each such value.

    Later ops can then read the updated input, where they would need a copy of all of it. This is not for a
    graph that has a backward, since what it saves must outlive later updates.
    """
    written = {}
    for update in graph.find_nodes(op="call_function", target=aten.copy_.default):
        destination, value = update.args[:2]
        if destination.op != "placeholder" or value.op != "call_function" or viewed(value):
            continue
        if may_change_gaps(value):
            continue
        readers = [user for user in final_users(destination) if user is not update]
        # Fusion cannot follow the old value through any other alias, so that may be read at any time.
        if _same_layout(destination, value) and all(
            _reads_only_sizes(reader) or (reader <= value and moves_data(reader)) for reader in readers
        ):
            value.append(update)
            written[value] = update
    return written


@dataclass(frozen=True)
class _Write:
    """A functional op that stands for a write to `old`, or to a view of it."""

    op: fx.Node
    old: fx.Node
    new: fx.Node
    copies: tuple[tuple[fx.Node, fx.Node], ...]
    """The op's result and the scatters that put it back, each with the view that would hold it."""


def update_inputs_in_pytorch(graph: fx.Graph, is_fusable: Callable[[fx.Node], bool]) -> None:
    """Lets the ops left to PyTorch write straight to an input, where they alone make its new value."""
    for update in graph.find_nodes(op="call_function", target=aten.copy_.default):
        destination, value = update.args[:2]
        if destination.op != "placeholder" or any(user.op != "output" for user in update.users):
            continue
        if not all(_reads_data_only(user) for user in final_users(value)):
            continue
        writes = []
        while (write := _write_behind(value)) and _ends_life(write, update) and not is_fusable(write.op):
            writes.append(write)
            value = write.old
        if value is not destination:
            continue
        update.replace_all_uses_with(destination)
        graph.erase_node(update)
        # The last write goes first, so that each one's views are still those of its own old value.
        for write in writes:
            _make_in_place(write)


def reuses_operand(node: fx.Node, dying: Container[fx.Node]) -> tuple[Any, dict[str, Any]] | None:
    """A target and keyword arguments with which an op overwrites the `dying` operand that it would copy."""
    if bases := cloned_bases(node):
        reused = [number for number, base in bases.items() if base in dying]
        return without_cloning(node, reused) if reused else None
    if not (op_name(node) or "").startswith(_PARTIAL_WRITES) or not (variant := _in_place_variant(node)):
        return None
    first = node.all_input_nodes[0]
    return (variant, dict(node.kwargs)) if first in dying and _same_layout(first, node) else None


def _write_behind(new: fx.Node) -> _Write | None:
    """The write that gives `new`, if one op makes it."""
    scatters, result = [], new
    while op_name(result) in _VIEW_OF_SCATTER:
        scatters.append(result)
        result = result.args[1]  # type: ignore[assignment]
    if result.target is operator.getitem:
        op = result.all_input_nodes[0]
        bases = cloned_bases(op)
        target = bases.get(result.args[1] - len(fake(op))) if bases else None  # type: ignore[operator, arg-type]
    else:
        op, target = result, result.all_input_nodes[0] if _in_place_variant(result) else None
    if target is None:
        return None
    copies = [(result, target)]
    for scatter in reversed(scatters):
        base = viewed(target)
        if base is None or op_name(target) != _VIEW_OF_SCATTER[op_name(scatter) or ""]:
            return None
        where = [list(named_arguments(node).values())[skip:] for node, skip in ((target, 1), (scatter, 2))]
        if where[0] != where[1] or not _same_view(base, scatter.args[0]):
            return None
        copies.append((scatter, target := base))
    return _Write(op, target, new, tuple(copies))


def _ends_life(write: _Write, update: fx.Node) -> bool:
    """Whether nothing reads the old value after the op, and nothing can tell where the new one lies."""
    own = {update, write.op, *(copy for copy, _ in write.copies)}
    readers = (reader for reader in final_users(write.old) if reader not in own)
    is_input = write.old.op == "placeholder"
    return (
        not viewed(write.old)
        and _same_layout(write.old, write.new)
        and all(len(copy.users) == 1 for copy, _ in write.copies[:-1])
        and all(
            (is_input and _reads_only_sizes(reader)) or (reader < write.op and _reads_data_only(reader))
            for reader in readers
        )
    )


def _make_in_place(write: _Write) -> None:
    op, graph = write.op, write.op.graph
    if bases := cloned_bases(op):
        reused = [number for number, base in bases.items() if base is write.copies[0][1]]
        op.target, op.kwargs = without_cloning(op, reused)
    else:
        op.target = _in_place_variant(op)  # type: ignore[assignment]
    for copy, view in reversed(write.copies):
        copy.replace_all_uses_with(view)
        if copy is not op:
            graph.erase_node(copy)


def _in_place_variant(node: fx.Node) -> OpOverload | None:
    """The ATen op that takes the node's arguments, and leaves the node's result in the first of them."""
    name = op_name(node)
    if (
        name is None
        or not moves_data(node)
        or not node.args
        or not isinstance(first := node.args[0], fx.Node)
    ):
        return None
    others: list[fx.Node] = []
    fx.node.map_arg((node.args[1:], node.kwargs), lambda other: others.append(root(other)))
    if not _same_layout(first, node, strides=False) or root(first) in others:
        return None
    assert isinstance(node.target, OpOverload)
    packet = getattr(aten, f"{name}_", None)
    variants = [getattr(packet, overload) for overload in packet.overloads()] if packet else []
    return next((each for each in variants if _signature(each) == _signature(node.target)), None)


def _signature(op: OpOverload) -> Sequence[tuple[str, str]]:
    return [(formal.name, str(formal.type)) for formal in formal_arguments(op)]


def _same_view(first: Any, second: Any) -> bool:
    if first is second or not (viewed(first) and viewed(second)):
        return first is second
    calls = [(node.target, node.args[1:], node.kwargs) for node in (first, second)]
    return calls[0] == calls[1] and _same_view(first.args[0], second.args[0])


def _same_layout(first: fx.Node, second: fx.Node, *, strides: bool = True) -> bool:
    tensors = fake(first), fake(second)
    if (
        not all(map(is_plain, tensors))
        or len({(each.dtype, each.device, each.dim()) for each in tensors}) > 1
    ):
        return False
    layouts = [(*each.shape, *(each.stride() if strides else ())) for each in tensors]
    return statically_known_true(sym_eq(*layouts))


def _reads_data_only(reader: fx.Node) -> bool:
    """Whether `reader` neither returns its operand nor makes an alias of it that fusion cannot follow."""
    return moves_data(reader) or (op_name(reader) or "").startswith("sym_s")


def _reads_only_sizes(reader: fx.Node) -> bool:
    """Whether `reader` ignores an updated input's data, as AOTAutograd does for a returned view of it."""
    if op_name(reader) == "as_strided":
        return all(map(_reads_only_sizes, final_users(reader)))
    return reader.op == "output" or (op_name(reader) or "").startswith("sym_")
