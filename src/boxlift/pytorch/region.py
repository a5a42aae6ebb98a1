"""Runs a fused region: plans once for each layout of its arguments, then allocates and launches."""

import warnings
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

import torch

from boxlift.errors import InputError
from boxlift.hopper.limits import MAX_ACCESS_BYTES
from boxlift.kernels.launchers import launcher_for
from boxlift.plan.buffers import Buffer, Derived, Temporary
from boxlift.plan.fusion import fuse
from boxlift.plan.launches import fits, plan_stage
from boxlift.pytorch.devices import driver_for
from boxlift.pytorch.dtypes import torch_dtype
from boxlift.pytorch.options import Options
from boxlift.pytorch.tracing import RegionGraph
from boxlift.runtime import Launcher, note_fallback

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
    def __init__(self, graph: RegionGraph, options: Options) -> None:
        self._graph = graph
        self._options = options
        self._driver = driver_for(graph.device, options)
        self._schedules: dict[Hashable, _Schedule | str] = {}
        """A string is the reason why there is none."""
        self._has_warned = False

    def run(self, *arguments: Any) -> list[torch.Tensor]:
        signature = self._signature(arguments)
        schedule = self._schedules.get(signature)
        if schedule is None:
            if len(self._schedules) >= MAX_SCHEDULES:
                self._schedules.clear()
            schedule = self._schedules[signature] = self._try_to_plan(arguments)
        if isinstance(schedule, str):
            for op in self._graph.ops:
                note_fallback(op, schedule)
            return list(self._in_pytorch(*arguments))
        slots: list[Any] = [*arguments, *[None] * schedule.new_slot_count]
        for position in self._graph.host_scalars:
            slots[position] = slots[position].item()
        device = self._graph.device
        for step in schedule.steps:
            for new in step.allocations:
                slots[new.slot] = torch.empty_strided(new.shape, new.strides, dtype=new.dtype, device=device)
            if step.launcher is not None:
                step.launcher(self._driver, slots)
            for slot in step.releases:
                slots[slot] = None
        return slots[len(arguments) : len(arguments) + schedule.output_count]

    def _signature(self, arguments: Sequence[Any]) -> Hashable:
        """All that a plan depends on. Dynamo guards neither addresses nor overlap, nor what an op returns."""
        tensors = [arguments[position] for position in self._graph.tensors]
        return (
            *[(tensor.shape, tensor.stride(), tensor.data_ptr() % MAX_ACCESS_BYTES) for tensor in tensors],
            *[arguments[position] for position in self._graph.sizes],
            _overlaps(tensors) if self._graph.mutates else None,
        )

    @cached_property
    def _in_pytorch(self) -> torch.fx.GraphModule:
        return self._graph.in_pytorch()

    def _try_to_plan(self, arguments: Sequence[Any]) -> _Schedule | str:
        """A bug in boxlift costs these ops their kernel, and does not cost the user the run."""
        try:
            return self._plan(arguments)
        except Exception as error:
            if type(error) is InputError:
                raise
            reason = f"boxlift could not compile a kernel ({type(error).__name__}: {error})"
            if not self._has_warned:
                self._has_warned = True
                ops = ", ".join(dict.fromkeys(self._graph.ops))
                warnings.warn(
                    f"{reason}. PyTorch runs these ops instead: {ops}", RuntimeWarning, stacklevel=1
                )
            return reason

    def _plan(self, arguments: Sequence[Any]) -> _Schedule:
        traced = self._graph.trace(arguments)
        stages = fuse(traced.outputs, traced.updates, partial(fits, options=self._options))
        launches = [launch for stage in stages for launch in plan_stage(stage, self._options)]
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
            [view.buffer for planned in launch.nests for view in planned.nest.loads + planned.nest.stores]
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


def _overlaps(tensors: Sequence[torch.Tensor]) -> tuple[tuple[int, int, int], ...]:
    """For each tensor whose storage meets an earlier one's: both positions, and the bytes between them."""
    storages = [tensor.untyped_storage() for tensor in tensors]
    spans = sorted((storage.data_ptr(), storage.nbytes(), i) for i, storage in enumerate(storages))
    found = []
    first, end = 0, 0
    for start, size, i in spans:
        if start < end:
            found.append((first, i, tensors[i].data_ptr() - tensors[first].data_ptr()))
        else:
            first = i
        end = max(end, start + size)
    return tuple(sorted(found))
