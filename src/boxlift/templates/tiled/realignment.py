"""Long rows that do not start on a multiple of 16 bytes, as in `x[:, 1:]` or a vocabulary of 50,257.

A tile's part of such a row is a head, whole sectors and a tail. The sectors move by wide accesses, and the
ends element by element or by a copy that is cut short, so nothing outside the view is touched. Shared memory
shifts the row into place.
"""

from boxlift.core.integers import log2, round_up
from boxlift.fusion.sizes import hint
from boxlift.layout import BlockShape, SharedLayout
from boxlift.layout.shared import BANK_ROW_BYTES, Stride
from boxlift.target import limits
from boxlift.templates.accesses import Access, IndexedAccess
from boxlift.templates.operands import RealignedPointer, Route, Transfer
from boxlift.templates.tiled.layouts import thread_layout

MIN_RUN_BYTES = 256
"""Each run of a row in a tile touches one sector too many, which at this length adds an eighth."""
ROW_LANE_BITS = log2(BANK_ROW_BYTES // limits.MAX_ACCESS_BYTES)
"""So many of a warp's lanes stay in one row, so that their copies to shared memory cannot collide."""
RUN_BYTES = 1024
"""The run that a tile aims for, if it also needs several rows so as to reuse a broadcast operand."""
MAX_RUN_BYTES = 8192
MIN_VIEW_BYTES = 64 * 1024
"""A smaller tensor is not worth a barrier and the longer code."""
PADDING_BYTES = limits.SECTOR_BYTES + limits.MAX_ACCESS_BYTES
"""Room for a row's shift. It also makes the pitch an odd number of vectors, which staggers the banks."""


def streams_rows(access: Access) -> bool:
    """Whether the access streams contiguous rows of a tensor that is large enough to repay longer code."""
    if isinstance(access, IndexedAccess) or access.is_scratch or access.per_row or not access.is_streamed:
        return False
    return hint(access.view.bytes) >= MIN_VIEW_BYTES and access.strides[-1] == 1


def is_misaligned(access: Access) -> bool:
    """Whether the access streams contiguous rows that are worth realigning."""
    size = access.element_bytes
    # A warp that takes one element for each lane moves a whole cache line only if they are words.
    shortest = MIN_RUN_BYTES if size >= limits.BANK_BYTES else BANK_ROW_BYTES
    return (
        streams_rows(access)
        and hint(access.shape[-1]) * size >= shortest
        and access.max_vector * size < limits.MAX_ACCESS_BYTES
    )


def can_realign(access: Access, tile: BlockShape) -> bool:
    return is_misaligned(access) and tile[access.axes[-1]] * access.element_bytes >= BANK_ROW_BYTES


def padded_rows(access: Access, tile: BlockShape) -> SharedLayout:
    """The operand's part of the tile in shared memory, before each row is shifted within its padding."""
    shape, size = tile.keeping(access.axes), access.element_bytes
    *outer, inner = access.axes
    pitches, room = {inner: size}, round_up(shape[inner] * size, limits.SECTOR_BYTES) + PADDING_BYTES
    for axis in reversed(outer):
        pitches[axis], room = room, room * shape[axis]
    strides = tuple(Stride(pitches.get(axis, 0)) for axis in range(len(shape)))
    return SharedLayout(shape, size, strides, min_bytes=room)


def shifted_rows_collide(access: Access, width: int, row_lanes: int, row_step: int) -> bool:
    """Whether some shift gives bank conflicts to a warp whose lanes take rows that lie `row_step` apart.

    The pitch is an odd number of vectors, so at the right step such rows start evenly spread over the banks.
    """
    share, size = BANK_ROW_BYTES * row_lanes // limits.WARP_THREADS, width * access.element_bytes
    reach = row_lanes * size + limits.MAX_ACCESS_BYTES - size
    return width > access.max_vector or row_step * limits.MAX_ACCESS_BYTES != share or reach > share


def realigned_transfer(access: Access, tile: BlockShape, held: int, thread_count: int) -> Transfer:
    """`held` is the number of neighbours that a computing thread moves in one access."""
    axes, size = access.axes, access.element_bytes
    vector = limits.MAX_ACCESS_BYTES // size
    sector = BlockShape(limits.SECTOR_BYTES // size if a == axes[-1] else n for a, n in enumerate(tile))
    pointer = RealignedPointer(
        unit_stride=True,
        vector=vector,
        # Each row costs a thread its own addresses and bounds, so a thread gets as few rows as it can.
        layout=thread_layout(
            tile, axes, {axes[-1]: vector}, thread_count, reduced=axes[-1:], row_lane_bits=ROW_LANE_BITS
        ),
        edge_layout=thread_layout(sector, axes, {}, thread_count),
        straddles=held > access.max_vector,
    )
    return Transfer(access.view.element, axes, Route.REALIGNED, pointer, padded_rows(access, tile))
