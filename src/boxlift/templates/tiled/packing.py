"""Short rows of an odd length that lie back to back, as in a softmax over 197 tokens or a 7 x 7 feature map.

No row is aligned, but a tile of whole rows is one stretch of memory that is. It is moved as such, with wide
accesses, and the threads pick their elements out of shared memory.
"""

import math

from boxlift.core.integers import alignment_of, round_up
from boxlift.fusion.sizes import DynamicSize, divisibility
from boxlift.layout import BlockShape, SharedLayout
from boxlift.layout.shared import BANK_ROW_BYTES, Stride
from boxlift.target import limits
from boxlift.templates.accesses import Access, IndexedAccess
from boxlift.templates.operands import Pointer, Route, Transfer
from boxlift.templates.tiled.realignment import can_realign

MIN_ACCESS_BYTES = 8
MAX_PLANES = 4


def has_odd_dense_rows(access: Access) -> bool:
    row = access.shape[-1]
    if isinstance(row, DynamicSize) or not access.is_streamed or access.is_scratch:
        return False
    if isinstance(access, IndexedAccess):
        return False
    return access.strides[-2:] == (row, 1) and row * access.element_bytes % limits.MAX_ACCESS_BYTES != 0


def packed_transfer(access: Access, tile: BlockShape) -> Transfer | None:
    """None if the rows do not lie back to back, or can be moved as well one by one.

    A plane is the tile's part along the operand's last two axes. In shared memory its rows keep their true
    pitch, and so overlap where the tile is wider. Its room takes in what threads read past the last row.
    """
    if not has_odd_dense_rows(access):
        return None
    shape = tile.padded.keeping(access.axes)
    *outer, rows, extent = (shape[axis] for axis in access.axes)
    row, size = access.shape[-1], access.element_bytes
    offsets = limits.MAX_ACCESS_BYTES | access.view.address | rows * row * size
    for stride in access.strides[:-2]:
        offsets |= stride * size
    vector = alignment_of(offsets) // size
    if row > extent or math.prod(outer) > MAX_PLANES:
        return None
    least_bytes = limits.MAX_ACCESS_BYTES if can_realign(access, tile) else MIN_ACCESS_BYTES
    if vector <= access.max_vector or vector * size < least_bytes:
        return None
    pitches = {access.axes[-1]: size, access.axes[-2]: row * size}
    room = round_up((rows - 1) * row + extent, vector) * size
    for axis in reversed(access.axes[:-2]):
        pitches[axis], room = room, room * shape[axis]
    strides = tuple(Stride(pitches.get(axis, 0)) for axis in range(len(shape)))
    pointer = Pointer(True, vector, ragged=divisibility(access.shape[-2]) * row % vector != 0)
    shared = SharedLayout(shape, size, strides, min_bytes=room)
    return Transfer(access.view.element, access.axes, Route.PACKED, pointer, shared)


def packed_rows_collide(access: Access, width: int, row_lanes: int, row_step: int) -> bool:
    """Whether a warp has bank conflicts if `row_lanes` lanes share a row, each with `width` neighbours, and
    its rows lie `row_step` apart."""
    element_bytes = access.element_bytes
    together = min(limits.WARP_THREADS, BANK_ROW_BYTES // (width * element_bytes))
    pitch = row_step * access.shape[-1]
    places = [lane // row_lanes * pitch + lane % row_lanes * width for lane in range(together)]
    unit = max(width * element_bytes, limits.BANK_BYTES)
    # A warp's first element can lie anywhere in a bank's word.
    starts = range(0, unit, width * element_bytes)
    wanted = ({(start + place * element_bytes) // unit for place in places} for start in starts)
    return any(len({each % (BANK_ROW_BYTES // unit) for each in units}) < len(units) for units in wanted)
