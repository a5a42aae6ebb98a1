"""Which matrix elements each thread holds for the tensor cores (PTX ISA, "Matrix Fragments").

Every function returns the row and the column of each element, as arrays indexed by [thread, element].
Elements are numbered through the registers, from the low bits up. The layout of `wgmma` is that of `mma`,
with each warp taking the next 16 rows.
"""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from boxlift.target.limits import WARP_THREADS

WARPGROUP_THREADS = 4 * WARP_THREADS
WGMMA_ROWS = 64
WGMMA_DEPTH_BYTES = 32
"""The extent of K in one wgmma, whatever the type."""
DESCRIPTOR_UNIT_BITS = 4
DESCRIPTOR_FIELD_BITS = 14
DESCRIPTOR_STRIDE_BIT, DESCRIPTOR_LEADING_BIT = 32, 16
"""Where the stride byte offset and the leading byte offset start."""
DESCRIPTOR_SWIZZLE_SPANS = (0, 128, 64, 32)
"""By the top two bits of a matrix descriptor. The order is the reverse of a tensor map's."""

Table = NDArray[Any]
Positions = tuple[Table, Table]


def _threads(rows: int) -> tuple[NDArray[Any], NDArray[Any]]:
    """Each thread's first row, and its place among the four that share it."""
    row, column = accumulator_origin(np.arange(max(rows, 16) * 2)[:, None])
    return row, column // 2


def accumulator_origin(thread: Any) -> tuple[Any, Any]:
    """The row and the column of a thread's first element. It works on whatever has arithmetic."""
    return 16 * (thread // WARP_THREADS) + thread % WARP_THREADS // 4, 2 * (thread % 4)


def accumulator_offset(element: Any, halves: int = 2) -> tuple[Any, Any]:
    """How far each of its elements is from there. A matrix of 8 rows has one half."""
    return 8 * (element // 2 % halves), 8 * (element // (2 * halves)) + element % 2


def accumulator_positions(rows: int, columns: int) -> Positions:
    first, quad = _threads(rows)
    halves = min(rows, 16) // 8
    down, right = accumulator_offset(np.arange(halves * columns // 4), halves)
    return first + down, 2 * quad + right


def a_positions(rows: int, depth: int, per_register: int) -> Positions:
    first, quad = _threads(rows)
    halves = min(rows, 16) // 8
    register, slot = np.divmod(np.arange(halves * depth // 4), per_register)
    return first + 8 * (register % halves), per_register * (4 * (register // halves) + quad) + slot


def b_positions(depth: int, per_register: int) -> Positions:
    """The fragments of `mma`'s B, which is `depth` by 8. wgmma reads its B from shared memory."""
    columns, rows = a_positions(8, depth, per_register)
    return rows, columns


def descriptor_field(byte_count: Any) -> Any:
    """An address or an offset as a matrix descriptor holds it: in 14 bits, and in units of 16 bytes."""
    return byte_count >> DESCRIPTOR_UNIT_BITS & (1 << DESCRIPTOR_FIELD_BITS) - 1


def descriptor_layout_fields(span_bytes: int, panel_rows: int) -> dict[int, int]:
    """The fields of a matrix descriptor but its start, by their first bit.

    They describe swizzled panels of `panel_rows` that lie end to end: the swizzle, a base offset of 0 since
    the tile is aligned, the stride byte offset, and the leading byte offset.
    """
    stride, leading = descriptor_field(8 * span_bytes), descriptor_field(panel_rows * span_bytes)
    swizzle = DESCRIPTOR_SWIZZLE_SPANS.index(span_bytes)
    return {62: swizzle, 49: 0, DESCRIPTOR_STRIDE_BIT: stride, DESCRIPTOR_LEADING_BIT: leading}
