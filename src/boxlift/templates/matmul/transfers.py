"""How each of a matmul's tensors gets into the kernel or out of it: its map or pointer, and its tile."""

from dataclasses import replace
from typing import NamedTuple

from boxlift.core.elements import Element
from boxlift.core.integers import minimum, round_up
from boxlift.fusion.buffers import View
from boxlift.fusion.sizes import divisibility
from boxlift.layout import LinearLayout
from boxlift.target.fragments import WARPGROUP_THREADS, WGMMA_ROWS
from boxlift.target.limits import TMA_SHARED_ALIGNMENT_BYTES, TMA_UNIT_BYTES
from boxlift.target.swizzle import SWIZZLE_SPANS
from boxlift.templates.accesses import Access
from boxlift.templates.matmul.form import SUBTILE_COLUMNS, Ragged
from boxlift.templates.matmul.problem import MatmulProblem
from boxlift.templates.operands import Argument, Pointer, Route, TensorMapPlan, Transfer, boxed_layout

TILE_K_BYTES = max(SWIZZLE_SPANS)
"""The usual extent of K in one stage: a row of the widest swizzle."""
_L2_PROMOTION_BYTES = 128
"""A miss in L2 then fetches a whole row of the box of A or B."""


class Slot(NamedTuple):
    """The shared memory for one subtile of an epilogue's tensor. The matmuls of a launch share like slots."""

    swizzle: int
    bytes: int
    is_store: bool

    @classmethod
    def of(cls, transfer: Transfer, *, is_store: bool) -> "Slot":
        assert transfer.shared is not None
        size = round_up(transfer.shared.footprint_bytes, TMA_SHARED_ALIGNMENT_BYTES)
        return cls(transfer.swizzle, size, is_store)


def main_operand(
    problem: MatmulProblem, access: Access, outer: int, extent: int, *, step_bytes: int, shares: int = 1
) -> Argument:
    """A or B. Each of the `shares` blocks of a cluster loads an equal part of the `outer` axis."""
    major = {problem.m: "M", problem.n: "N", problem.k: "K"}[access.axes[-1]]
    tile = {outer: extent, problem.k: step_bytes // access.element_bytes}
    if problem.form.ragged is Ragged.K:
        access = _as_windows(access, problem.k, tile[problem.k])
    swizzle = min(TILE_K_BYTES, tile[access.axes[-1]] * access.element_bytes)
    transfer = _by_tma(access, tile, tile | {outer: extent // shares}, swizzle)
    assert isinstance(transfer.method, TensorMapPlan)
    # The map rounds f32 to tf32, where the tensor cores would truncate it.
    is_f32 = access.view.element is Element.F32
    tensor_map = replace(transfer.method, l2_promotion=_L2_PROMOTION_BYTES, rounds_to_tf32=is_f32)
    reason = f"{major}-major, straight to the tensor cores"
    return Argument(replace(transfer, method=tensor_map), access, reason)


def _as_windows(access: Access, k: int, depth: int) -> Access:
    """The operand as overlapping windows along K, with a new last axis that picks the window.

    Where a box hangs over an end of its window, it gets zeros. So TMA itself masks the step in which a group
    ends, and never reads the next group. A window is one step deep, or about half of a shorter K, so that
    any step's rows are the first or the last of some window.
    """
    view = access.view
    window = minimum(depth, view.shape[k] // 2 + 1)
    shape, strides = (*view.shape[:k], window, view.shape[k] - window + 1), (*view.strides, view.strides[k])
    return replace(access, view=replace(view, shape=shape, strides=strides), axes=(k + 1, *access.axes))


def epilogue_tensor(problem: MatmulProblem, access: Access, columns: int) -> Argument:
    """One of the epilogue's loads or stores, for subtiles of this many columns."""
    if reason := problem.why_not_tma(access):
        is_rows = problem.m in access.axes and (access.axes[-1], access.strides[-1]) == (problem.n, 1)
        is_staged = (
            access.is_store and is_rows and columns >= SUBTILE_COLUMNS and problem.form.ragged is not Ragged.M
        )
        return _staged(problem, access, reason, columns) if is_staged else by_pointer(problem, access, reason)
    if access.axes[-1] == problem.n and columns * access.element_bytes < TMA_UNIT_BYTES:
        return by_pointer(problem, access, f"a row of the tile has fewer than {TMA_UNIT_BYTES} bytes")
    tile = {problem.m: WGMMA_ROWS, problem.n: columns}
    is_matrix = problem.m in access.axes and problem.n in access.axes
    span = min(TILE_K_BYTES, tile[access.axes[-1]] * access.element_bytes)
    swizzle = span if is_matrix and span in SWIZZLE_SPANS else 0
    for axis in (axis for axis in (problem.m, problem.n) if access.view.shape[axis] == 1):
        # The map keeps the axis, so that no subtile past its end reads the line that the first may overwrite.
        access, tile[axis] = replace(access, axes=(axis, *access.axes)), 1
    return Argument(_by_tma(access, tile, tile, swizzle), access, "it travels while the tensor cores work")


def by_pointer(problem: MatmulProblem, access: Access, reason: str) -> Argument:
    """Between global memory and the registers of the accumulator's layout."""
    pointer = _pointer(access, is_along_n=access.axes[-1:] == (problem.n,))
    return Argument(Transfer(access.view.element, access.axes, Route.DIRECT, pointer), access, reason)


def _staged(problem: MatmulProblem, access: Access, reason: str, columns: int) -> Argument:
    """A store through shared memory, so that a warp writes one run of a row, and not bits of eight rows."""
    tile = {problem.m: WGMMA_ROWS, problem.n: columns}
    transfer = _by_tma(access, tile, tile, min(TILE_K_BYTES, columns * access.element_bytes))
    assert transfer.shared is not None
    pointer = _pointer(access, is_along_n=True)
    layout = LinearLayout.blocked(transfer.shared.shape, WARPGROUP_THREADS, vector=pointer.vector)
    return Argument(
        replace(transfer, route=Route.STAGED, method=replace(pointer, layout=layout)), access, reason
    )


def table(view: View, *, is_along_n: bool) -> Argument:
    """Block scales, or the ends of the groups. `is_along_n` says that the first axis runs along N."""
    access = Access(view, False, tuple(reversed(range(len(view.shape)))), False)
    transfer = Transfer(view.element, access.axes, Route.DIRECT, _pointer(access, is_along_n=is_along_n))
    return Argument(transfer, access, "the main loop looks it up")


def _pointer(access: Access, *, is_along_n: bool) -> Pointer:
    """A thread holds pairs of neighbours along N, which move together if they are aligned."""
    in_pairs = is_along_n and not divisibility(access.shape[-1]) % 2
    return Pointer(unit_stride=access.strides[-1] == 1, vector=min(access.max_vector, 2) if in_pairs else 1)


def _by_tma(access: Access, tile: dict[int, int], copied: dict[int, int], swizzle: int) -> Transfer:
    """`tile` and `copied` give extents by axis: those of the shared memory, and those of one block's copy."""
    box = [copied.get(axis, 1) for axis in access.axes]
    if swizzle:
        box[-1] = swizzle // access.element_bytes
    shape = [tile.get(axis, 1) for axis in range(len(access.view.shape))]
    shared = boxed_layout(shape, access.axes, access.element_bytes, box, swizzle)
    return Transfer(access.view.element, access.axes, Route.TMA, TensorMapPlan(tuple(box)), shared)
