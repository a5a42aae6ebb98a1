"""Loads what a mod has captured, for a tile of scores.

A mod runs beside the accumulators, where registers are scarce. So no load is predicated: a coordinate or an
index past the end is clamped instead, and whatever it reads is masked later.
"""

from collections.abc import Sequence
from dataclasses import dataclass

from boxlift import language as bl
from boxlift.language.tensors.groups import coordinate
from boxlift.language.values import index
from boxlift.templates.indexed import IndexedTensor
from boxlift.templates.operands import Pointer
from boxlift.templates.position import TilePosition
from boxlift.templates.signature import Strided


@dataclass(frozen=True)
class CapturedTensor(IndexedTensor):
    """A tensor with strides along the tile's axes, and any number of indexed axes."""

    def load(self, indices: Sequence[bl.Tensor], at: TilePosition) -> bl.Tensor:
        tensor, pointer = self.parameter, self.transfer.method
        assert isinstance(tensor, Strided) and tensor.array is not None and isinstance(pointer, Pointer)
        varying = (axis for each in indices for axis, extent in enumerate(each.shape) if extent > 1)
        layout, inner = at.layout_along({*tensor.strides, *varying}), next(reversed(tensor.strides), None)
        # One load takes two neighbours if they are a thread's consecutive registers.
        is_paired = inner is not None and layout.registers[:1] == tuple(layout.shape.bits(inner)[:1]) != ()
        width = min(pointer.vector, 2) if is_paired else 1
        steps = []
        for axis, stride in tensor.strides.items():
            position = coordinates_at(at, axis)
            if at.may_overhang(axis):
                position = _clamped(position, at.axes[axis].extent - (width if axis == inner else 1))
            steps.append((position, stride))
        for each, (extent, stride) in zip(indices, tensor.indexed, strict=True):
            steps.append((_clamped(each, extent - 1), stride))
        # What the most elements share is summed first.
        offsets = bl.full(at.layout_along(()), 0, bl.i64)
        for position, step in sorted(steps, key=lambda each: len(each[0].layout.indices)):
            term = position.cast(bl.i64) * (step if isinstance(step, int) else step.cast(bl.i64))
            both = at.layout_along(
                a for t in (offsets, term) for a, extent in enumerate(t.shape) if extent > 1
            )
            offsets = offsets.to_layout(both) + term.to_layout(both)
        starts = list(offsets.to_layout(layout).values)[::width]
        loaded = bl.concatenate([tensor.array.load(index(start), width) for start in starts])
        return bl.Tensor(loaded.cast(self.transfer.element), layout)


def coordinates_at(at: TilePosition, axis: int) -> bl.Tensor:
    """Each element's i32 coordinate along an axis, as one register plus constants."""
    layout = at.layout_along([axis])
    own, _ = coordinate(layout, 0, axis)
    # Without the move LLVM adds the constants to `own` ahead of the loop, in a register for each.
    start = (own + at.origin[axis]).cast(bl.i32)
    first: bl.Value = bl.inline_ptx("mov.b32 $0, $1;", start, returns=bl.i32, pure=True)
    return thread_offsets(layout, axis) + first


def thread_offsets(layout: bl.LinearLayout, axis: int) -> bl.Tensor:
    """How far along an axis each element lies from its thread's first. These are constants."""
    own = layout.restricted(layout.shape.keeping([axis]))
    offsets = (bl.constant(own.shape.coordinate(each, axis), bl.i32).broadcast(1) for each in own.indices)
    return bl.Tensor(bl.concatenate(list(offsets)), own)


def _clamped(position: bl.Tensor, last: bl.Value) -> bl.Tensor:
    """A negative position also becomes `last`."""
    if position.dtype.bytes == bl.i64.bytes:
        return bl.minimum(position.cast(bl.u64), last.cast(bl.u64))
    return bl.minimum(position.cast(bl.u32), bl.minimum(last.cast(bl.u64), 2**31 - 1).cast(bl.u32))
