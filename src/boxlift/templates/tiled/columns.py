"""A persistent reduction down the columns of misaligned rows, as over the channels of 14 x 14 feature maps.

A tile that holds whole columns is narrow, and each of its short runs touches a sector too many. So a tile
takes long runs instead, if it can whole rows that lie back to back, and a cluster shares the columns.
"""

from typing import NamedTuple

from boxlift.core.integers import ceil_div, next_power_of_2
from boxlift.fusion.mix_order import MixOrderNest
from boxlift.fusion.nest import Nest
from boxlift.fusion.sizes import any_dynamic, hint
from boxlift.layout.shared import BANK_ROW_BYTES
from boxlift.target import limits
from boxlift.templates.accesses import Access
from boxlift.templates.tiled.realignment import MIN_RUN_BYTES, streams_rows

MAX_TILE_ELEMENTS = 16_384
MAX_OPERAND_BYTES = 32 * 1024
"""With the limit on elements, this leaves an SM the registers and the shared memory for two blocks."""


class WideTile(NamedTuple):
    run: int
    """The tile's least extent along the rows."""
    cluster: int


def wide_tile(nest: Nest) -> WideTile | None:
    """None if the nest is no such reduction, or its columns are too long for a wider tile."""
    last = len(nest.shape) - 1
    if (
        not nest.is_persistent
        or isinstance(nest, MixOrderNest)
        or len(nest.reduced) > 1
        or last in nest.reduced
    ):
        return None
    column, row = nest.shape[nest.reduced[0]], nest.shape[last]
    accesses = [Access.of(nest, view, is_store=False) for view in nest.loads + nest.stores]
    sizes = [each.element_bytes for each in accesses if each.axes[-1:] == (last,) and _splits_sectors(each)]
    if not sizes or any_dynamic([column, row]) or row * min(sizes) <= limits.SECTOR_BYTES:
        return None
    widest = max(each.element_bytes for each in accesses if each.is_streamed)
    room, whole = min(MAX_TILE_ELEMENTS, MAX_OPERAND_BYTES // widest), next_power_of_2(row)
    runs = [min(run_bytes // min(sizes), whole) for run_bytes in (MIN_RUN_BYTES, BANK_ROW_BYTES)]
    for run in [whole, *runs] if whole <= limits.MAX_BOX_DIM else runs:
        if cluster := _cluster(column, room // run):
            return WideTile(run, cluster)
    return None


def _splits_sectors(access: Access) -> bool:
    """Whether some row starts inside a sector."""
    if not streams_rows(access):
        return False
    pitches = (hint(stride) * access.element_bytes for stride in access.strides[:-1])
    return access.max_vector * access.element_bytes < limits.MAX_ACCESS_BYTES or any(
        pitch % limits.SECTOR_BYTES for pitch in pitches
    )


def _cluster(column: int, most: int) -> int | None:
    """The smallest of the clusters that pad a column the least, if a block holds up to `most` of it."""

    def padded(cluster: int) -> int:
        return column if cluster == 1 else cluster * next_power_of_2(ceil_div(column, cluster))

    clusters = (ceil_div(column, share) for share in (most, most // 2, most // 4))
    return min((n for n in clusters if n <= limits.MAX_PORTABLE_CLUSTER_CTAS), key=padded, default=None)
