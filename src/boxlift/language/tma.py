"""Tile copies between global and shared memory. Boxes and coordinates run outermost first."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from xdsl.dialects.builtin import UnrankedMemRefType
from xdsl.ir import SSAValue

from boxlift.dialects import memref, nvgpu, nvvm
from boxlift.hopper.elements import Element
from boxlift.language.builder import emit
from boxlift.language.mbarrier import Barrier
from boxlift.language.memory import SharedBuffer, StridedArgument, shared_type
from boxlift.language.values import Value, index, scalar_type


@dataclass(frozen=True)
class Box:
    """The shared memory of one copy."""

    ssa: SSAValue


@dataclass(frozen=True)
class Descriptor:
    ssa: SSAValue
    element: Element
    box: tuple[int, ...]

    def box_in(self, buffer: SharedBuffer, number: int = 0) -> Box:
        """One of the boxes that lie end to end in `buffer`."""
        offset_bytes = number * math.prod(self.box) * self.element.bytes
        return Box(buffer.view(shared_type(self.element, self.box), offset_bytes))


def describe(source: StridedArgument, box: Sequence[int], *, swizzle: int = 0) -> Descriptor:
    """Encodes a tensor map. This is host code."""
    unranked = emit(memref.CastOp(source.ssa, UnrankedMemRefType.from_type(scalar_type(source.element))))
    map_type = nvgpu.TensorMapDescriptorType(shared_type(source.element, box), swizzle=swizzle)
    op = emit(nvgpu.TmaCreateDescriptorOp(unranked, [index(size).ssa for size in box], map_type))
    return Descriptor(op.results[0], source.element, tuple(box))


def prefetch(descriptor: Descriptor) -> None:
    emit(nvgpu.TmaPrefetchDescriptorOp(descriptor.ssa))


def load(descriptor: Descriptor, corner: Sequence[Value], box: Box, barrier: Barrier) -> None:
    """Starts a copy that reports the box's bytes to `barrier`. Elements outside the tensor are zero."""
    emit(nvgpu.TmaAsyncLoadOp(descriptor.ssa, _coordinates(corner), barrier.group, barrier.number, box.ssa))


def store(descriptor: Descriptor, corner: Sequence[Value], box: Box) -> None:
    """Starts a copy. Elements outside the tensor are dropped."""
    emit(nvgpu.TmaAsyncStoreOp(box.ssa, descriptor.ssa, _coordinates(corner)))


def fence_shared() -> None:
    """Orders this thread's ordinary accesses to shared memory before copies that start after a barrier."""
    emit(nvvm.FenceProxyOp())


def commit_stores() -> None:
    emit(nvvm.CpAsyncBulkCommitGroupOp())


def wait_until_stores_are_read() -> None:
    """Waits until this thread's committed stores no longer need their shared memory."""
    emit(nvvm.CpAsyncBulkWaitGroupOp(0, read=True))


def _coordinates(corner: Sequence[Value]) -> list[SSAValue]:
    return [coordinate.to_index().ssa for coordinate in reversed(corner)]
