"""Runs a compiled graph as CUDA graphs, in PyTorch's trees.

The trees warm a function up, capture it and replay it. They copy the inputs that move, share one memory pool
between graphs, and capture again when a static input has moved. They are given only what lies on the card:
the host's numbers end up in the kernels' parameters, so each set of them has a function of its own.
"""

import logging
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from boxlift.pytorch._compat import active_fake_mode, in_forward_ad, is_non_overlapping_and_dense_or_false
from boxlift.pytorch._compat import cuda_graphs as trees
from boxlift.pytorch._compat.cuda_graphs import Boxed
from boxlift.runtime import Log, record
from boxlift.runtime.recording import listening

MAX_SIZES = 256
"""How many sets of sizes of one graph are captured."""
MAX_SCALARS = 8
"""How many sets of other numbers are, for each of those. A learning rate may never repeat."""


@dataclass(frozen=True)
class Capture:
    """How to capture one graph. Positions count its inputs, or its results."""

    device: torch.device
    is_inference: bool
    is_backward: bool
    sizes: Sequence[int]
    scalars: Sequence[int]
    """The inputs that are floats, or tensors of one number on the host."""
    on_card: Sequence[int]
    """The other inputs: tensors and generators."""
    static: frozenset[int]
    """The inputs that keep their address from call to call, and so are not copied."""
    updated: Sequence[int]
    offset_shown: Sequence[int]
    """The inputs whose storage offset shows in a result. A copy would lose it."""
    storage_read: Sequence[int]
    """The inputs that an op addresses through their storage. A copy holds only their elements."""
    results_on_card: Sequence[int]
    stack_traces: Sequence[str | None]
    """For each of `results_on_card`. The error for reading it after the next replay quotes this."""
    placeholders: tuple[Any, ...]
    constants: tuple[torch.Tensor, ...]


def log_uncaptured(reason: str) -> None:
    """Says why a graph that was to be captured is not."""
    logging.getLogger("boxlift").warning("boxlift runs a graph without a CUDA graph, because %s.", reason)


def uncaptured_backward(run: Boxed, device: torch.device) -> Boxed:
    """`run`, for a backward graph that is not captured although its forward graph is."""

    def run_outside_the_tree(arguments: list[Any]) -> Any:
        trees.note_uncaptured_backward(device)
        return run(arguments)

    return run_outside_the_tree


class CudaGraphs:
    """Stands in for `run`, which empties its list of arguments and gives a sequence of results."""

    def __init__(self, run: Boxed, capture: Capture) -> None:
        self._run, self._capture = run, capture
        self._uncaptured = uncaptured_backward(run, capture.device) if capture.is_backward else run
        self._functions: dict[Hashable, dict[Hashable, _TreeFunction]] = {}
        self._logged: set[str] = set()

    def __call__(self, arguments: list[Any]) -> Any:
        return (self._function_for(arguments) or self._uncaptured)(arguments)

    def _function_for(self, arguments: list[Any]) -> Boxed | None:
        capture = self._capture
        if in_forward_ad() or active_fake_mode() is not None:
            return self._refuse("its tensors carry tangents, or are fake")
        if (tree := trees.current_tree(capture.device)) is None:
            return self._refuse("its stream is already being captured, or torch has no tree for its thread")
        if any(arguments[position].storage_offset() for position in capture.offset_shown):
            return self._refuse("a result shows the storage offset of an input that would be copied")
        if not all(_fills_storage(arguments[position]) for position in capture.storage_read):
            return self._refuse("an op may read the storage around an input that would be copied")
        sizes = tree, *(arguments[position] for position in capture.sizes)
        if (by_scalars := self._functions.get(sizes)) is None:
            if len(self._functions) >= MAX_SIZES:
                return self._refuse(f"{MAX_SIZES} other sets of its sizes have been captured")
            by_scalars = self._functions[sizes] = {}
        scalars = tuple(_exact(arguments[position]) for position in capture.scalars)
        if (function := by_scalars.get(scalars)) is None:
            if len(by_scalars) >= MAX_SCALARS:
                return self._refuse("a number on the host keeps changing: pass it as a tensor on the GPU")
            function = by_scalars[scalars] = _TreeFunction(self._run, capture, arguments)
        return function

    def _refuse(self, reason: str) -> Boxed | None:
        if reason not in self._logged:
            self._logged.add(reason)
            log_uncaptured(reason)
        return None


def _fills_storage(tensor: torch.Tensor) -> bool:
    return tensor.untyped_storage().nbytes() == tensor.nbytes and is_non_overlapping_and_dense_or_false(
        tensor
    )


def _exact(scalar: Any) -> str:
    """Unlike the number itself, its `repr` tells -0.0 from 0.0, and is equal for two NaNs."""
    return repr(scalar.item() if isinstance(scalar, torch.Tensor) else scalar)


def _owned(value: Any) -> Any:
    return value.detach().clone() if isinstance(value, torch.Tensor) else value


class _TreeFunction:
    """The graph for one set of the host's numbers, as one function of a tree."""

    def __init__(self, run: Boxed, capture: Capture, arguments: Sequence[Any]) -> None:
        self._body, self._capture = _Body(run, capture, arguments), capture
        self._in_tree: Boxed | None = None

    def __call__(self, arguments: list[Any]) -> list[Any]:
        capture, body = self._capture, self._body
        inputs, runs = [arguments[position] for position in capture.on_card], body.runs
        # A replay runs none of the Python that would count these updates for autograd.
        torch.autograd.graph.increment_version([arguments[position] for position in capture.updated])
        # The tree checks that a dying input really dies during the call, so nothing else may hold one.
        arguments.clear()
        on_card = self._add_to_tree(inputs) if self._in_tree is None else self._in_tree(inputs)
        for log in listening() if body.runs == runs else ():
            log.launches += body.log.launches
            log.fallbacks += body.log.fallbacks
            log.peak_bytes, log.bandwidth = max(log.peak_bytes, body.log.peak_bytes), body.log.bandwidth
        return _merged(list(map(_owned, body.host_results)), capture.results_on_card, on_card)

    def _add_to_tree(self, inputs: list[Any]) -> Any:
        capture = self._capture
        self._in_tree, results = trees.add_to_tree(
            self._body.run,
            inputs,
            [number for number, position in enumerate(capture.on_card) if position in capture.static],
            device_index=capture.device.index,
            is_backward=capture.is_backward,
            is_inference=capture.is_inference,
            stack_traces=list(capture.stack_traces),
            constants=capture.constants,
            placeholders=capture.placeholders,
            mutated_input_idxs=tuple(map(capture.on_card.index, capture.updated)),
        )
        return results


class _Body:
    """What the tree calls and keeps. It must not hold the `_TreeFunction`, whose death frees the tree."""

    def __init__(self, run: Boxed, capture: Capture, arguments: Sequence[Any]) -> None:
        self._run, self._capture = run, capture
        on_host = {*capture.sizes, *capture.scalars}
        self._host_arguments = [_owned(each) if i in on_host else None for i, each in enumerate(arguments)]
        self.runs = 0
        self.log = Log()
        """What the first run did. Recordings are told the same of each replay."""
        self.host_results: list[Any] = []
        """With None for each result on the card. The others follow from the host's numbers alone."""

    def run(self, inputs: list[Any]) -> list[Any]:
        capture = self._capture
        arguments = _merged([*self._host_arguments], capture.on_card, inputs)
        inputs.clear()
        if self.runs:
            results = self._run(arguments)
        else:
            with record() as self.log:
                results = self._run(arguments)
            blanks = [None] * len(capture.results_on_card)
            self.host_results = _merged([*results], capture.results_on_card, blanks)
        self.runs += 1
        return [results[position] for position in capture.results_on_card]


def _merged(values: list[Any], positions: Sequence[int], others: Sequence[Any]) -> list[Any]:
    for position, other in zip(positions, others, strict=True):
        values[position] = other
    return values
