"""Runs a fused region. It is planned at the first call whose arguments meet no earlier plan's guards."""

import operator
import warnings
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import replace
from functools import cached_property, partial
from itertools import chain, count
from typing import Any, NamedTuple

import torch
from torch import fx

from boxlift.core.errors import InputError
from boxlift.core.guards import Sizes
from boxlift.fusion.template_nest import Refused
from boxlift.pytorch import devices
from boxlift.pytorch._compat import in_forward_ad
from boxlift.pytorch.options import Options
from boxlift.pytorch.runtime import special_tensors
from boxlift.pytorch.runtime.autotune import Autotuner, TuningResult
from boxlift.pytorch.runtime.cache_key import CacheKey, overlaps
from boxlift.pytorch.runtime.call_sizes import CallSizes
from boxlift.pytorch.runtime.execution import Execution
from boxlift.pytorch.runtime.host_code import host_function
from boxlift.pytorch.runtime.region_graph import RegionGraph
from boxlift.pytorch.runtime.schedule import RegionFunction, Schedule, SizedSchedule
from boxlift.pytorch.runtime.timer import timer_for
from boxlift.pytorch.runtime.verdicts import NOT_TIMED, Verdicts
from boxlift.runtime import Driver, recording
from boxlift.runtime.source import FunctionSource
from boxlift.target.limits import MAX_ACCESS_BYTES
from boxlift.templates.registry import tunable_kernels
from boxlift.templates.template import LaunchPlan

MAX_LAYOUTS = 512
MAX_PLANS = 128
"""Past this many plans with dynamic sizes, the one that was used least recently goes."""
REPEATS_TO_INLINE = 16
"""Inlining a layout's launches costs about as much as it saves in some dozens of calls."""
_STORAGE_SPACING_BYTES = 1 << 44

_FunctionAtSizes = Callable[[Sizes], RegionFunction]


class _GuardedPlan(NamedTuple):
    kind: tuple[Hashable, ...]
    """The terms of the cache key that are not sizes."""
    sizes_of: Callable[..., Sizes | None]
    """From the region's arguments to their dynamic sizes, or to None if they fail a guard."""
    function_at: _FunctionAtSizes


class FusedRegion:
    """A call node of the partitioned graph. It keeps a function for each static layout, and guarded plans."""

    def __init__(self, graph: RegionGraph, execution: Execution, *, warns: bool = True) -> None:
        self.graph = graph
        self.output_shapes: dict[int, Sequence[int]] = {}
        """The shapes in which to give some of the outputs. The caller sets them before the first call."""
        self._execution = execution
        self._options = execution.options
        self._cache_key = CacheKey(graph, execution.address)
        self._functions: dict[Hashable, RegionFunction] = {}
        self._plans: list[_GuardedPlan] = []
        self._latest: tuple[Hashable, RegionFunction] = None, list
        self._repeats = 0
        self._inlined: list[Callable[..., list[torch.Tensor] | None]] = []
        """At most one function, for a layout that has kept coming. A call takes it out while it runs it."""
        self._driver: Driver | None = None
        """The GPU's driver, once the region has been planned for one. Nothing is inlined without it."""
        self._warns = warns
        self._splits: dict[int | str, list[FusedRegion]] = {}
        self._bisections: dict[str, RegionFunction] = {}

    def run(self, *arguments: Any) -> list[torch.Tensor]:
        """The region's outputs, given a value for each of `graph.inputs`."""
        if (idle := self._inlined) and not recording.open_logs:
            try:
                inlined = idle.pop()
            except IndexError:
                pass
            else:
                outputs = inlined(*arguments)
                idle.append(inlined)
                if outputs is not None:
                    return outputs
        try:
            key = self._cache_key.of(*arguments)
        except RuntimeError:
            # The batched gradients of `vmap` have no address to read, and neither have sparse tensors.
            return self._reshaped(self._bisected("an operand has no strided memory")(arguments))
        latest, run = self._latest
        # Comparing is cheaper than hashing, and most calls repeat the last.
        if key != latest:
            run = self._reused(arguments, key) or self._functions.get(key) or self._specialize(arguments, key)
            self._latest, self._repeats = (key, run), 0
        elif not recording.open_logs:
            self._repeats += 1
            if self._repeats == REPEATS_TO_INLINE:
                self._inline(run, arguments)
        return self._reshaped(run(arguments)) if self.output_shapes else run(arguments)

    def _reshaped(self, outputs: list[torch.Tensor]) -> list[torch.Tensor]:
        for position, shape in self.output_shapes.items():
            outputs[position] = outputs[position].view(shape)
        return outputs

    def _inline(self, run: RegionFunction, arguments: Sequence[Any]) -> None:
        """Writes this layout's guard and its launches, or the call of its parts, as one function."""
        if (driver := self._driver) is None:
            return

        def write_body(source: FunctionSource) -> None:
            if isinstance(run, SizedSchedule):
                run.schedule.inline(source, driver, run.sizes, arguments, self.output_shapes)
            else:
                call = f"{source.name(run)}([{', '.join(self._cache_key.parameters)}])"
                source.add(f"return {source.name(self._reshaped)}({call})")

        self._inlined = [self._cache_key.guarded(arguments, write_body)]

    def _reused(self, arguments: Sequence[Any], key: tuple[Hashable, ...]) -> RegionFunction | None:
        """The function of an earlier plan with dynamic sizes, if the arguments meet the guards of one."""
        kind = key[self._cache_key.size_terms :]
        for plan in (plans := self._plans):
            if plan.kind == kind and (sizes := plan.sizes_of(*arguments)) is not None:
                if plan is not plans[0]:
                    self._plans = [plan, *(each for each in plans if each is not plan)]
                return plan.function_at(sizes)
        return None

    def _specialize(self, arguments: Sequence[Any], key: tuple[Hashable, ...]) -> RegionFunction:
        """Makes the function for these arguments' layout, and keeps it or its plan."""
        if reason := self._refusal(arguments):
            function = self._bisected(reason)
        else:
            call = self.graph.sizes_of(arguments)
            function_at = self._plan_or_fallback(call)
            function = function_at(call.env.sizes)
            if call.env.sizes:
                sizes_of = call.env.close(self._cache_key.parameters)
                plan = _GuardedPlan(key[self._cache_key.size_terms :], sizes_of, function_at)
                self._plans = [plan, *self._plans[: MAX_PLANS - 1]]
                return function
        if len(self._functions) >= MAX_LAYOUTS:
            self._functions.clear()
        self._functions[key] = function
        return function

    def _refusal(self, arguments: Sequence[Any]) -> str | None:
        """Why no kernel can take arguments of this kind, whatever their sizes."""
        tensors = [arguments[position] for position in self.graph.tensors]
        if in_forward_ad():
            return "kernels carry no forward-mode tangents"
        if self._execution.lacks_memory(tensors):
            return "fake tensors hold no data"
        if reason := special_tensors.refusal(tensors, [arguments[i] for i in self.graph.updated]):
            return reason
        if any(self._execution.address(tensor) % tensor.element_size() for tensor in tensors):
            return "an operand's address is not a multiple of its element's size"
        if any(arguments[position] not in values for position, values in self.graph.accepted):
            return "a scalar is too large for a kernel, or eager may refuse it"
        return None

    def _plan_or_fallback(self, call: CallSizes) -> _FunctionAtSizes:
        """An op that no kernel takes, or whose kernel fails to compile, runs in PyTorch."""
        try:
            return self._plan(call)
        except Refused as refused:
            return _at_any_sizes(self._with_fallback_for(refused.name, refused.reason))
        except Exception as error:
            if type(error) is InputError:
                raise
            warn, self._warns = self._warns, False
            return _at_any_sizes(self._bisected(report_failure(error, self.graph.ops, warn=warn)))

    def _plan(self, call: CallSizes) -> _FunctionAtSizes:
        device, arguments = self.graph.device, call.arguments
        self._driver = self._execution.inlining_driver(device)
        options = replace(self._options, target=devices.target_for(device, self._options))
        addresses = _planned_addresses([arguments[i] for i in self.graph.tensors], self._execution.address)
        lowered = self.graph.lower(
            call, dict(zip(self.graph.tensors, addresses, strict=True)), options.target
        )
        kernels = tunable_kernels(lowered.outputs, lowered.updates, lowered.asserting, options)
        chosen = [kernel.launches(0) for kernel in kernels]

        def schedule(launches: Sequence[LaunchPlan]) -> _FunctionAtSizes:
            at = Schedule(launches, lowered, self.graph, self._execution).at
            # AOTAutograd counts the updates of the caller's own tensors, but not those in a backward
            # graph or inside a subclass.
            uncounted = [position for position in self.graph.updated if position in self.graph.unguarded]
            return (lambda sizes: partial(_counting_updates, at(sizes), uncounted)) if uncounted else at

        if kernels and (timer := timer_for(device)):
            matmuls = {kernel.library_op for kernel in kernels if kernel.library_op}
            # Unless the options force it, a matmul or attention keeps its kernel only if that is faster.
            unforced = (name for name in matmuls if not self.graph.is_forced(name, options))
            to_time = sorted(unforced, key=self.graph.position_of)
            tuner = Autotuner(kernels, chosen, options, timer, self._execution.tuning_results)
            tuned = tuner.stored()
            # A trial's random data would fail an assertion, and that ends the CUDA context.
            if tuned is None and options.autotune and not lowered.asserting:
                baseline = self._baseline(to_time, "it is being timed") if to_time else None
                tuned = tuner.measure(
                    arguments, device, lambda each: schedule(each)(call.env.sizes), baseline
                )
            reason = _matmul_fallback_reason(tuned, autotune=options.autotune) if to_time else None
            # Several ops that lose together get their verdicts when they are timed apart.
            if tuned and options.autotune and (len(to_time) == 1 or not reason):
                for name in to_time:
                    Verdicts(timer).note(self.graph.node_named(name), reason)
            if reason:
                return _at_any_sizes(self._baseline(to_time, reason))
            if tuned is not None:
                chosen = [each.launches(config) for each, config in zip(kernels, tuned.configs, strict=True)]
        return schedule(list(chain.from_iterable(chosen)))

    def _baseline(self, matmuls: Sequence[str], reason: str) -> RegionFunction:
        """The region with PyTorch's matmul. One with several is halved, so that each is tuned by itself."""
        if len(matmuls) == 1:
            return self._with_fallback_for(matmuls[0], reason)
        parts = self._split_before(self.graph.position_of(matmuls[len(matmuls) // 2]))
        return self._chained([(part, None) for part in parts])

    def _split_before(self, position: int) -> list["FusedRegion"]:
        if position not in self._splits:
            parts = self.graph.split_before(position)
            self._splits[position] = [FusedRegion(part, self._execution) for part in parts]
        return self._splits[position]

    def _bisected(self, reason: str) -> RegionFunction:
        """Halves the region until PyTorch is left with just the ops that get no kernel on their own."""
        if reason not in self._bisections:
            is_whole = len(self.graph.ops) == 1
            self._bisections[reason] = self._chained(
                [(self, reason)] if is_whole else [(half, None) for half in self._halves]
            )
        return self._bisections[reason]

    def _with_fallback_for(self, name: str, reason: str) -> RegionFunction:
        """PyTorch does the op with this name, and kernels what comes before and after it."""
        if len(self.graph.ops) == 1:
            return self._bisected(reason)
        if name not in self._splits:
            self._splits[name] = [
                FusedRegion(part, self._execution) for part in self.graph.split_around(name)
            ]
        return self._chained(
            [(part, reason if part.graph.holds(name) else None) for part in self._splits[name]]
        )

    def _chained(self, parts: Sequence[tuple["FusedRegion", str | None]]) -> RegionFunction:
        """Runs the parts one after the other. PyTorch runs those that come with a reason."""
        graph = fx.Graph()
        values = dict(zip(self.graph.inputs, _items_of(graph.placeholder("arguments")), strict=False))
        for part, reason in parts:
            if reason:
                part.graph.copy_to(graph, values, reason)
            else:
                call = graph.call_function(part.run, tuple(values[node] for node in part.graph.inputs))
                values.update(zip(part.graph.outputs, _items_of(call), strict=False))
        graph.output([values[node] for node in self.graph.outputs])
        return host_function(graph, None, self._execution)

    @cached_property
    def _halves(self) -> list["FusedRegion"]:
        halves = self.graph.split_before(len(self.graph.ops) // 2)
        return [FusedRegion(half, self._execution, warns=False) for half in halves]


def _items_of(sequence: fx.Node) -> Iterator[fx.Node]:
    """Appends a node that takes the next item, for as many as are asked for."""
    return (sequence.graph.call_function(operator.getitem, (sequence, position)) for position in count())


def _at_any_sizes(function: RegionFunction) -> _FunctionAtSizes:
    return lambda _: function


def _counting_updates(
    run: RegionFunction, updated: Sequence[int], arguments: Sequence[Any]
) -> list[torch.Tensor]:
    torch.autograd.graph.increment_version([arguments[position] for position in updated])
    return run(arguments)


def losing_verdicts(graph: fx.Graph, options: Options, device: torch.device) -> Verdicts | None:
    """The stored verdicts, if they leave all of the graph's matmuls and attention on `device` to PyTorch.

    If one op has won, the others must stay in the regions too, since timings are keyed by whole regions.
    """
    if options.forces_templates or options.autotune or not (timer := timer_for(device)):
        return None
    verdicts = Verdicts(timer)
    return None if verdicts.any_won(graph.nodes) else verdicts


def _matmul_fallback_reason(tuned: TuningResult | None, *, autotune: bool) -> str | None:
    if tuned is None and autotune:
        return "no timing could be taken: a CUDA graph was being captured, memory was short, or an op asserts"
    if tuned is None or tuned.baseline_seconds is None:
        return NOT_TIMED
    if tuned.baseline_seconds < tuned.seconds:
        theirs, ours = (f"{seconds * 1e6:.1f} µs" for seconds in (tuned.baseline_seconds, tuned.seconds))
        return f"it took {theirs} with PyTorch's kernel, and {ours} with boxlift's"
    return None


def report_failure(error: Exception, ops: Sequence[str], *, warn: bool) -> str:
    """The reason to give for the fallbacks that a bug in boxlift causes. With `warn`, warns of it too."""
    reason = f"boxlift could not compile a kernel ({type(error).__name__}: {error})"
    if warn:
        listed = ", ".join(dict.fromkeys(ops))
        warnings.warn(
            f"{reason}. PyTorch runs those of these ops that cause it: {listed}", RuntimeWarning, stacklevel=1
        )
    return reason


def _planned_addresses(tensors: Sequence[torch.Tensor], address: Callable[[torch.Tensor], int]) -> list[int]:
    """Made-up addresses with the real alignments and overlaps, so far apart that no size adds one."""
    planned = [
        (i + 1) * _STORAGE_SPACING_BYTES + address(tensor) % MAX_ACCESS_BYTES
        for i, tensor in enumerate(tensors)
    ]
    for first, i, distance in overlaps(tensors, address):
        planned[i] = planned[first] + distance
    return planned
