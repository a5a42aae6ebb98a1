"""How attention's tensors reach a kernel: rows of heads by TMA, and everything else by pointer."""

import math
from collections.abc import Sequence

from boxlift import language as bl
from boxlift.core.elements import Element
from boxlift.core.integers import round_up
from boxlift.fusion.buffers import Computed, IndexedView, View, dense_strides, memory_order, whole
from boxlift.fusion.expression import ExprBuilder
from boxlift.fusion.sizes import divisibility
from boxlift.language.values import index
from boxlift.target.fragments import WARPGROUP_THREADS
from boxlift.target.limits import WARP_THREADS
from boxlift.target.swizzle import SWIZZLE_SPANS
from boxlift.templates.accesses import Access, IndexedAccess
from boxlift.templates.attention.problem import AXES, WIDTH
from boxlift.templates.operands import (
    Argument,
    IndexedPointer,
    Pointer,
    Route,
    TensorMapPlan,
    Transfer,
    boxed_layout,
    transfers_of,
)
from boxlift.templates.signature import Parameter, Strided

_WIDTH_STEP = 32
"""A row of a tile is a whole number of panels with a swizzle of 64 bytes, or if possible of 128."""
_L2_PROMOTION_BYTES = 128


def padded_width(view: View) -> int:
    """The head size in shared memory. TMA fills the rest of each row with zeros."""
    return round_up(int(view.shape[WIDTH]), _WIDTH_STEP)


def suits_tma(view: View, *, is_store: bool = False) -> bool:
    """Whether TMA can move rows of a view of (batch, head, position, width) where they lie."""
    return not any(_map_access(view, is_store).tma_findings())


def loadable(view: View) -> View:
    """The view itself if TMA can load it, or else a contiguous copy."""
    if suits_tma(view):
        return view
    builder = ExprBuilder()
    expression = builder.finish([builder.operand(0, view.element)])
    strides = dense_strides(view.shape, AXES)
    return whole(Computed(f"{view.buffer.name}_copy", view.element, view.shape, strides, expression, (view,)))


def by_tma(view: View, rows: int, *, is_store: bool = False, heads: int = 1, parts: int = 1) -> Argument:
    """Moves tiles of `rows` positions of each of `heads` heads. No order of the strides changes the plan.

    The tile's rows can be cut into so many equal `parts`, each of whole panels.
    """
    width, size = padded_width(view), view.element.bytes
    swizzle = math.gcd(width // parts * size, max(SWIZZLE_SPANS))
    box = 1, heads, rows, swizzle // size
    shared = boxed_layout((1, heads, rows, width), AXES, size, box, swizzle)
    tensor_map = TensorMapPlan(box, l2_promotion=0 if is_store else _L2_PROMOTION_BYTES)
    transfer = Transfer(view.element, tuple(AXES), Route.TMA, tensor_map, shared)
    reason = "it travels while the tensor cores work" if is_store else "straight to the tensor cores"
    return Argument(transfer, _map_access(view, is_store), reason)


def by_pointer(
    view: View, *, is_store: bool = False, vector: int = 1, reason: str = "each thread needs its own elements"
) -> Argument:
    """Moves up to `vector` neighbours at once. A tile's origin must be a multiple of that."""
    axes = memory_order(view)
    is_unit = bool(axes) and view.strides[axes[-1]] == 1
    if isinstance(view, IndexedView):
        indexed = IndexedPointer(is_unit, strided_axes=axes, index_count=len(view.indexed_shape))
        transfer = Transfer(view.element, axes, Route.INDEXED, indexed)
        return Argument(transfer, IndexedAccess(view, is_store, axes, False, set()), reason)
    access = Access(view, is_store, axes, False)
    vector = math.gcd(vector, access.max_vector, divisibility(access.shape[-1]))
    return Argument(Transfer(view.element, axes, Route.DIRECT, Pointer(is_unit, vector)), access, reason)


def transfers_in(arguments: Sequence[Argument]) -> tuple[Transfer, ...]:
    return tuple(transfer for transfer, _, _ in transfers_of(arguments))


def matrix(tile: bl.Tile) -> bl.Tile:
    """A tile of `by_tma` as wgmma reads it, with the rows of its heads one after the other."""
    return tile.view((math.prod(tile.shape[:-1]), tile.shape[-1]), tile.dtype, swizzle=tile.swizzle)


def element_at(tensor: Parameter, coordinates: Sequence[bl.Value | int]) -> bl.Value:
    """One element of a tensor that goes by pointer. Nothing is masked."""
    assert isinstance(tensor, Strided) and tensor.array is not None
    offsets = (index(coordinates[axis]) * stride for axis, stride in tensor.strides.items())
    return tensor.array.load(sum(offsets, index(0)), 1)[0]


def is_leader() -> bl.Value:
    """Whether this is the thread that issues its warpgroup's bulk stores. The whole warp asks.

    `elect.sync` always picks the same lane. After any other test, ptxas puts a loop around each copy.
    """
    is_elected: bl.Value = bl.inline_ptx("elect.sync _|$0, 0xffffffff;", returns=Element.BOOL)
    return is_elected & (bl.warp_index() % (WARPGROUP_THREADS // WARP_THREADS) == 0)


def wait_for_stores() -> None:
    """The leader waits until its bulk stores have read their shared memory."""
    with bl.when(is_leader()):
        bl.tma.wait_stores()


def _map_access(view: View, is_store: bool) -> Access:
    # An axis of extent 1 may have any stride, and gets one that TMA accepts.
    return Access(view.broadcast(view.shape), is_store, tuple(AXES), False)
