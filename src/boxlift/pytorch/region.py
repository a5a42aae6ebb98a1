"""Runs a fused region: plans once for each layout of its arguments, then allocates and launches."""

import warnings
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

import torch

from boxlift.errors import InputError
from boxlift.hopper.limits import MAX_ACCESS_BYTES
from boxlift.kernels.launchers import launcher_for
from boxlift.plan.buffers import Buffer, Derived, Temporary
from boxlift.plan.fusion import fuse
from boxlift.plan.launches import LaunchPlan, fits, plan_stage
from boxlift.plan.matmul import MatmulLaunch, plan_matmul
from boxlift.plan.matmul_operands import ProductNest
from boxlift.plan.nest import Nest
from boxlift.plan.products import Refused
from boxlift.pytorch.devices import multiprocessors
from boxlift.pytorch.dtypes import torch_dtype
from boxlift.pytorch.execution import Execution
from boxlift.pytorch.tracing import RegionGraph
from boxlift.runtime import Launcher

MAX_SCHEDULES = 512


@dataclass(frozen=True)
class _Allocation:
    slot: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: torch.dtype


@dataclass(frozen=True)
class _Step:
    allocations: tuple[_Allocation, ...]
    launcher: Launcher | None
    releases: tuple[int, ...]


@dataclass(frozen=True)
class _Schedule:
    """Slots hold the arguments, then the outputs, then the temporaries."""

    steps: tuple[_Step, ...]
    output_count: int
    new_slot_count: int


class Region:
    def __init__(self, graph: RegionGraph, execution: Execution, *, warns: bool = True) -> None:
        self._graph = graph
        self._execution = execution
        self._options = execution.options
        self._launch = execution.launch_on(graph.device)
        self._schedules: dict[Hashable, _Schedule | Refused | str] = {}
        """A string is the reason why there is none."""
        self._warns = warns
        self._parts_around: dict[str, list[Region]] = {}

    def run(self, *arguments: Any) -> list[torch.Tensor]:
        signature = self._signature(arguments)
        schedule = self._schedules.get(signature)
        if schedule is None:
            if len(self._schedules) >= MAX_SCHEDULES:
                self._schedules.clear()
            schedule = self._schedules[signature] = self._refusal(arguments) or self._try_to_plan(arguments)
        if isinstance(schedule, str):
            return self._run_around_failure(arguments, schedule)
        if isinstance(schedule, Refused):
            return self._run_around_product(arguments, schedule)
        slots: list[Any] = [*arguments, *[None] * schedule.new_slot_count]
        for position in self._graph.host_scalars:
            slots[position] = self._execution.number(slots[position])
        device = self._graph.device
        for step in schedule.steps:
            for new in step.allocations:
                slots[new.slot] = torch.empty_strided(new.shape, new.strides, dtype=new.dtype, device=device)
            if step.launcher is not None:
                self._launch(step.launcher, slots)
            for slot in step.releases:
                slots[slot] = None
        return slots[len(arguments) : len(arguments) + schedule.output_count]

    def _signature(self, arguments: Sequence[Any]) -> Hashable:
        """All that a plan depends on. Dynamo guards neither addresses nor overlap, nor what an op returns."""
        tensors = [arguments[position] for position in self._graph.tensors]
        address = self._execution.address
        return (
            *[(tensor.shape, tensor.stride(), address(tensor) % MAX_ACCESS_BYTES) for tensor in tensors],
            *[arguments[position] for position in self._graph.sizes],
            _overlaps(tensors, address) if self._graph.mutates else None,
        )

    def _run_around_failure(self, arguments: Sequence[Any], reason: str) -> list[torch.Tensor]:
        """Halves the region until PyTorch is left with just the ops that get no kernel on their own."""
        if len(self._graph.ops) == 1:
            return self._run_in_pytorch(arguments, reason)
        return self._run_parts(self._halves, arguments)

    def _run_around_product(self, arguments: Sequence[Any], refused: Refused) -> list[torch.Tensor]:
        """PyTorch does the product, and kernels what comes before and after it."""
        if len(self._graph.ops) == 1:
            return self._run_in_pytorch(arguments, refused.reason)
        if refused.name not in self._parts_around:
            position = self._graph.position_of(refused.name)
            parts = self._graph.cut_before(position, position + 1)
            self._parts_around[refused.name] = [Region(part, self._execution) for part in parts]
        return self._run_parts(self._parts_around[refused.name], arguments, refused)

    def _run_parts(
        self, parts: Sequence["Region"], arguments: Sequence[Any], refused: Refused | None = None
    ) -> list[torch.Tensor]:
        values = dict(zip(self._graph.inputs, arguments, strict=True))
        for part in parts:
            given = [values[node] for node in part._graph.inputs]
            if refused and [node.name for node in part._graph.outputs] == [refused.name]:
                results = part._run_in_pytorch(given, refused.reason)
            else:
                results = part.run(*given)
            values.update(zip(part._graph.outputs, results, strict=True))
        return [values[node] for node in self._graph.outputs]

    def _run_in_pytorch(self, arguments: Sequence[Any], reason: str) -> list[torch.Tensor]:
        self._execution.note_fallback(self._graph.ops[0], reason)
        return list(self._in_pytorch(*arguments))

    @cached_property
    def _halves(self) -> list["Region"]:
        halves = self._graph.cut_before(len(self._graph.ops) // 2)
        return [Region(half, self._execution, warns=False) for half in halves]

    @cached_property
    def _in_pytorch(self) -> torch.fx.GraphModule:
        return self._graph.in_pytorch()

    def _refusal(self, arguments: Sequence[Any]) -> str | None:
        tensors = [arguments[position] for position in self._graph.tensors]
        if self._execution.lacks_memory(tensors):
            return "fake tensors hold no data"
        if any(self._execution.address(tensor) % tensor.element_size() for tensor in tensors):
            return "an operand's address is not a multiple of its element's size"
        return None

    def _try_to_plan(self, arguments: Sequence[Any]) -> _Schedule | Refused | str:
        """A bug in boxlift costs a kernel, and does not cost the user the run."""
        try:
            return self._plan(arguments)
        except Refused as refused:
            # Without its traceback, which would keep this call's tensors alive.
            return Refused(refused.name, refused.reason)
        except Exception as error:
            if type(error) is InputError:
                raise
            warn, self._warns = self._warns, False
            return report_failure(error, self._graph.ops, warn=warn)

    def _plan(self, arguments: Sequence[Any]) -> _Schedule:
        traced = self._graph.trace(arguments, self._execution.address)
        stages = fuse(traced.outputs, traced.updates, partial(fits, options=self._options))
        launches = [launch for stage in stages for launch in self._launches(stage)]
        slots = dict(traced.inputs)

        def allocate(buffers: Sequence[Buffer]) -> tuple[_Allocation, ...]:
            allocations = []
            for buffer in buffers:
                if isinstance(buffer, Derived | Temporary) and buffer not in slots:
                    slot = slots[buffer] = len(arguments) + len(slots) - len(traced.inputs)
                    shape, strides = tuple(map(int, buffer.shape)), tuple(map(int, buffer.strides))
                    allocations.append(_Allocation(slot, shape, strides, torch_dtype(buffer.element)))
            return tuple(allocations)

        steps = [_Step(allocate(traced.outputs), None, ())]
        kept = set(slots)
        used = [
            [view.buffer for nest in _nests(launch) for view in nest.loads + nest.stores]
            for launch in launches
        ]
        last_use = {buffer: time for time, buffers in enumerate(used) for buffer in buffers}
        for time, (launch, buffers) in enumerate(zip(launches, used, strict=True)):
            allocations = allocate(buffers)
            releases = tuple(
                slots[buffer] for buffer in buffers if last_use[buffer] == time and buffer not in kept
            )
            steps.append(_Step(allocations, launcher_for(launch, slots), releases))
        return _Schedule(tuple(steps), len(traced.outputs), len(slots) - len(traced.inputs))

    def _launches(self, stage: Sequence[Nest]) -> Iterator[LaunchPlan | MatmulLaunch]:
        device = self._graph.device
        for nest in stage:
            if isinstance(nest, ProductNest):
                if device.type == "cuda" and not self._options.use_tensor_descriptor:
                    raise Refused(nest.name, "no timing on this card shows the matmul kernel to be faster")
                yield plan_matmul(nest, multiprocessors(device))
        yield from plan_stage([nest for nest in stage if not isinstance(nest, ProductNest)], self._options)


def _nests(launch: LaunchPlan | MatmulLaunch) -> list[Nest]:
    return [launch.nest] if isinstance(launch, MatmulLaunch) else [planned.nest for planned in launch.nests]


def report_failure(error: Exception, ops: Sequence[str], *, warn: bool) -> str:
    """The reason to give for the fallbacks that a bug causes."""
    reason = f"boxlift could not compile a kernel ({type(error).__name__}: {error})"
    if warn:
        listed = ", ".join(dict.fromkeys(ops))
        warnings.warn(
            f"{reason}. PyTorch runs those of these ops that cause it: {listed}", RuntimeWarning, stacklevel=1
        )
    return reason


def _overlaps(
    tensors: Sequence[torch.Tensor], address: Callable[[torch.Tensor], int]
) -> tuple[tuple[int, int, int], ...]:
    """For each tensor whose storage meets an earlier one's: both positions, and the bytes between them."""
    addresses = list(map(address, tensors))
    spans = sorted(
        (addresses[i] - int(t.storage_offset()) * t.element_size(), t.untyped_storage().nbytes(), i)
        for i, t in enumerate(tensors)
    )
    found = []
    first, end = 0, 0
    for start, size, i in spans:
        if start < end:
            found.append((first, i, addresses[i] - addresses[first]))
        else:
            first = i
        end = max(end, start + size)
    return tuple(sorted(found))
