"""Whether an ATen graph can be captured in a CUDA graph, and how its inputs and results are then treated."""

import operator
from collections.abc import Iterator, Sequence, Set
from functools import reduce
from typing import Any

import torch
from torch import fx

from boxlift.core.errors import UnsupportedError
from boxlift.pytorch import devices
from boxlift.pytorch._compat import OpOverload, higher_order_name, is_mutating, output_positions, wrapped_op
from boxlift.pytorch._compat.cuda_graphs import describe_inputs, is_unsafe_to_capture
from boxlift.pytorch.graph.storage import storage_origin, storage_owner
from boxlift.pytorch.nodes import aten, fake, fake_tensors, is_plain, moves_data, op_name
from boxlift.pytorch.ops.lowerings import ElementwiseRule, rule_for
from boxlift.pytorch.options import Options
from boxlift.pytorch.runtime.cuda_graphs import Capture

_READ_A_PREDICATE = ("cond", "while_loop")
_CHECK_ON_THE_HOST = frozenset(["_linalg_check_errors", "_linalg_eigh", "_linalg_svd", "linalg_eig"])
"""These copy their solver's status to the host, which torch's own list knows of only some."""
_TAKE_HOST_SCALARS = frozenset(["add", "div", "fill", "masked_fill", "mul", "sub"])
"""PyTorch's kernels for these get a number on the host as a parameter. Others may copy it to the card."""


def plan_capture(
    module: fx.GraphModule, options: Options, static: Set[int], *, inference: bool, backward: bool
) -> Capture | None:
    """None if there is nothing to capture. Raises `UnsupportedError` with the reason if it cannot be done.

    `static` has the positions of the inputs that keep their addresses.
    """
    nodes = [
        node for each in module.modules() if isinstance(each, fx.GraphModule) for node in each.graph.nodes
    ]
    used = dict.fromkeys(tensor.device for node in nodes for tensor in fake_tensors(node))
    card = next((device for device in used if devices.uses_cuda_graphs(device, options)), None)
    if card is None or not any(moves_data(node) and _lies_on(card, node) for node in nodes):
        return None
    if others := [device for device in used if device != card and device.type not in ("cpu", "meta")]:
        raise UnsupportedError(f"it uses both {card} and {others[0]}")
    for node in nodes:
        if node.op == "call_function" and (reason := _refusal(node, card)):
            raise UnsupportedError(f"{wrapped_op(node)} {reason}")
    inputs, results = module.graph.find_nodes(op="placeholder"), _results(module.graph)
    sizes, scalars, on_card = _kinds_of_inputs(inputs, card)
    updates = module.graph.find_nodes(op="call_function", target=aten.copy_.default)
    updated = {storage_owner(update) for update in updates}
    shown = set(map(storage_origin, _showing_offsets(module.graph)))
    addressed = set(map(storage_origin, _addressed_by_storage(module.graph, nodes)))
    results_on_card = [
        i for i, each in enumerate(results) if each is not None and not _is_on_host(each, card)
    ]
    constants = (_constant(module, node) for node in module.graph.find_nodes(op="get_attr"))
    return Capture(
        card,
        inference,
        backward,
        sizes,
        scalars,
        on_card,
        frozenset(static),
        updated=[i for i in on_card if inputs[i] in updated],
        offset_shown=[i for i in on_card if inputs[i] in shown and i not in static],
        storage_read=[i for i in on_card if inputs[i] in addressed and i not in static],
        results_on_card=results_on_card,
        stack_traces=[results[i].stack_trace for i in results_on_card],
        placeholders=describe_inputs([inputs[i] for i in on_card]),
        constants=tuple(each for each in constants if isinstance(each, torch.Tensor)),
    )


def static_results(forward: fx.Graph, static: Set[int]) -> set[str]:
    """The names of the results that are static inputs, constants or views of them, such as a saved weight.

    The backward graph's inputs have the same names. What else is saved lies in the trees' own pool.
    """
    inputs = forward.find_nodes(op="placeholder")
    owners = {*(inputs[position] for position in static), *forward.find_nodes(op="get_attr")}
    return {node.name for node in _results(forward) if node is not None and storage_owner(node) in owners}


def _results(graph: fx.Graph) -> list[Any]:
    """With None for each that is no node."""
    results: Any = graph.output_node().args[0]
    return [each if isinstance(each, fx.Node) else None for each in results]


def _constant(module: fx.GraphModule, node: fx.Node) -> Any:
    return reduce(getattr, str(node.target).split("."), module)


def _lies_on(card: torch.device, node: fx.Node) -> bool:
    return any(tensor.device == card for tensor in fake_tensors(node))


def _is_on_host(node: fx.Node, card: torch.device) -> bool:
    """Whether the node's results are numbers or CPU tensors."""
    return all(tensor.is_cpu and tensor.device != card for tensor in fake_tensors(node))


def _refusal(node: fx.Node, card: torch.device) -> str | None:
    """What the op does that a replay could not."""
    name, kind = op_name(node), higher_order_name(node.target) or ""
    tags = node.target.tags if isinstance(node.target, OpOverload) else ()
    sources = [source for source in node.all_input_nodes if fake_tensors(source)]
    from_host = [source for source in sources if _is_on_host(source, card)]
    if kind.startswith(_READ_A_PREDICATE) or name in _CHECK_ON_THE_HOST:
        return "makes the host wait for a value"
    if kind == "with_effects":
        return "has side effects"
    if is_unsafe_to_capture(node):
        return "needs the host at each call, or has a result of no fixed size"
    if is_mutating(node.target) and (node.target is not aten.copy_.default or not _lies_on(card, node)):
        return "changes an input's storage, or a tensor on the host"
    if node.target is operator.getitem or not (moves_data(node) or torch.Tag.data_dependent_output in tags):
        return None
    if not _is_on_host(node, card):
        if any(tensor.is_cpu and tensor.device != card for tensor in fake_tensors(node)):
            return "copies a value to the host"
        return (
            "copies a tensor from the host"
            if from_host and not _takes_as_parameters(node, from_host)
            else None
        )
    if not fake_tensors(node) and torch.Tag.data_dependent_output not in tags:
        return None
    if len(from_host) < len(sources):
        return "copies a value to the host"
    return "runs on the host" if name is None or torch.Tag.nondeterministic_seeded in tags else None


def _takes_as_parameters(node: fx.Node, from_host: list[fx.Node]) -> bool:
    if any(tensor.dim() for source in from_host for tensor in fake_tensors(source)):
        return False
    try:
        return op_name(node) in _TAKE_HOST_SCALARS or isinstance(rule_for(node), ElementwiseRule)
    except UnsupportedError:
        return False


def _kinds_of_inputs(inputs: list[fx.Node], card: torch.device) -> tuple[list[int], list[int], list[int]]:
    """The positions of a `Capture`'s `sizes`, `scalars` and `on_card`."""
    sizes, scalars, on_card = [], [], []
    for position, node in enumerate(inputs):
        match fake(node):
            case torch.SymInt() | torch.SymBool() | int():
                sizes.append(position)
            case torch.SymFloat() | float():
                scalars.append(position)
            case torch.Tensor() as tensor if _is_on_host(node, card):
                if tensor.dim():
                    raise UnsupportedError(f"an input of shape {list(tensor.shape)} lies on the host")
                scalars.append(position)
            case torch.Generator():
                on_card.append(position)
            case value if is_plain(value):
                on_card.append(position)
            case value:
                raise UnsupportedError(f"an input is no dense tensor, but a {type(value).__name__}")
    return sizes, scalars, on_card


def _showing_offsets(graph: fx.Graph) -> Iterator[fx.Node]:
    """The user's results, from which AOTAutograd may read an offset, and what ops ask for one."""
    for node, position in zip(_results(graph), output_positions(graph), strict=True):
        if node is not None and position is not None:
            yield node
    for node in graph.nodes:
        if op_name(node) == "sym_storage_offset":
            yield node.all_input_nodes[0]


def _addressed_by_storage(graph: fx.Graph, nodes: Sequence[fx.Node]) -> Iterator[fx.Node]:
    """The operands of `as_strided` and its kin. If a body has one, so are all that bodies are given.

    `nodes` are those of the graph and of its bodies.
    """
    addressing = [node for node in nodes if (op_name(node) or "").startswith("as_strided")]
    yield from (node.all_input_nodes[0] for node in addressing)
    if any(node.graph is not graph for node in addressing):
        for call in (node for node in graph.nodes if higher_order_name(node.target)):
            yield from call.all_input_nodes
