"""Global and shared memory."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from xdsl.dialects.builtin import MemRefType, VectorType
from xdsl.ir import SSAValue

from boxlift.dialects import gpu, memref, vector
from boxlift.hopper.elements import Element
from boxlift.language.builder import emit, pure
from boxlift.language.values import Value, index, scalar_type


@dataclass(frozen=True)
class Array:
    """Flat memory. A load or store is one instruction, so its address must be aligned to its whole size."""

    ssa: SSAValue
    element: Element

    def load(self, offset: Value, lanes: int) -> Value:
        result = VectorType(scalar_type(self.element), [lanes])
        op = vector.LoadOp(self.ssa, [offset.to_index().ssa], result, alignment=lanes * self.element.bytes)
        return Value(emit(op).results[0], self.element, lanes)

    def store(self, offset: Value, value: Value) -> None:
        alignment = (value.lanes or 1) * self.element.bytes
        emit(vector.StoreOp(value.ssa, self.ssa, [offset.to_index().ssa], alignment=alignment))


@dataclass(frozen=True)
class StridedArgument:
    """A host function's view of global memory, whose innermost axis is contiguous."""

    ssa: SSAValue
    element: Element


@dataclass(frozen=True)
class SharedBuffer:
    """Bytes of a block's dynamic shared memory."""

    start: int
    bytes: int

    def array(self, element: Element) -> Array:
        return Array(self.view(shared_type(element, [self.bytes // element.bytes])), element)

    def view(self, view_type: MemRefType[Any], offset_bytes: int = 0) -> SSAValue:
        everything = pure("shared", gpu.DynamicSharedMemoryOp)
        shift = index(self.start + offset_bytes).ssa
        return pure((shift, view_type), lambda: memref.ViewOp(everything, shift, [], view_type))


def shared_type(element: Element, shape: Sequence[int]) -> MemRefType[Any]:
    return MemRefType(scalar_type(element), shape, memory_space=gpu.WORKGROUP)
