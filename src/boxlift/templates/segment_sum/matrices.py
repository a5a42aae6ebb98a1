"""A thread's loads and stores of a few neighbouring columns in one row of an operand."""

from collections.abc import Sequence
from dataclasses import dataclass

from boxlift import language as bl
from boxlift.language.values import index
from boxlift.target.limits import MAX_ACCESS_BYTES
from boxlift.templates.operands import Pointer, Transfer
from boxlift.templates.signature import Parameter, Strided


@dataclass(frozen=True)
class Matrix:
    """Each access moves `vector` columns, in as many instructions as that takes. Nothing is masked."""

    array: bl.Array
    strides: dict[int, bl.Value | int]
    vector: int
    indexed: tuple[tuple[bl.Value, bl.Value], ...] = ()
    """The extent and the stride of each axis that an index picks from."""

    @classmethod
    def of(cls, transfer: Transfer, tensor: Parameter) -> "Matrix":
        assert (
            isinstance(transfer.method, Pointer) and isinstance(tensor, Strided) and tensor.array is not None
        )
        return cls(tensor.array, tensor.strides, transfer.method.vector, tensor.indexed)

    @property
    def bytes(self) -> int:
        """The size of one access."""
        return self.vector * self.array.dtype.bytes

    @property
    def pieces(self) -> list[range]:
        """The elements of the vector that each instruction moves."""
        length = min(self.vector, MAX_ACCESS_BYTES // self.array.dtype.bytes)
        return [range(start, start + length) for start in range(0, self.vector, length)]

    def load(self, row: bl.Value, column: bl.Value | int = 0, indices: Sequence[bl.Value] = ()) -> bl.Value:
        """An index outside its axis counts as the last, so that no load strays before its assertion fails."""
        offset = self._offset(row, column)
        for each, (extent, stride) in zip(indices, self.indexed, strict=True):
            offset += index(bl.minimum(each.cast(bl.i64).cast(bl.u64), extent.cast(bl.u64) - 1)) * stride
        return bl.concatenate([self.array.load(offset + each.start, len(each)) for each in self.pieces])

    def store(self, row: bl.Value, column: bl.Value | int, vector: bl.Value) -> None:
        offset = self._offset(row, column)
        for each in self.pieces:
            self.array.store(offset + each.start, vector.take(each))

    def _offset(self, *at: bl.Value | int) -> bl.Value:
        return sum((index(at[axis]) * stride for axis, stride in self.strides.items()), index(0))
