"""Brings a sum by indices into the form that its template takes: rows of matrices."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from boxlift.core.elements import Element
from boxlift.fusion.buffers import Computed, Derived, OpResult, View, coalesce, dense_strides, packed, whole
from boxlift.fusion.ops import Op
from boxlift.pytorch.ops.building import computed
from boxlift.templates.segment_sum.match import COLUMN, ORDER, SEGMENTS, TABLE, SegmentSum, TokenSort


class SortedTokens(NamedTuple):
    """A sort and its two results."""

    sort: TokenSort
    order: View
    segments: View


def sort_tokens(name: str, indices: View, rows: int, padding_row: int) -> SortedTokens:
    """The `indices` are row-major i32s."""
    tokens = math.prod(indices.shape)
    sort = TokenSort(name, replace(indices, shape=(tokens, 1), strides=(1, 0)), rows, padding_row)
    order, segments = (
        whole(OpResult(f"{name}_{role}", Element.I32, (count, 2), (2, 1), sort, role))
        for role, count in [(ORDER, tokens), (SEGMENTS, rows)]
    )
    return SortedTokens(sort, order, segments)


def segment_sum(
    name: str,
    base: View,
    order: Sequence[int],
    axes: Sequence[int | None],
    tokens: SortedTokens,
    values: View,
    *,
    is_mean: bool = False,
) -> Derived:
    """`base` with `values` added to it, as a buffer whose axes lie in `order`.

    `axes` gives for each axis of `base` the one of `values` that runs along it, or None if an index does.
    The indexed axes together are the rows, and the other axes of `values` are the tokens.
    """
    rows = [axis for axis, loop in enumerate(axes) if loop is None]
    columns = {axis: loop for axis in order if (loop := axes[axis]) is not None}
    token_axes = [loop for loop in range(len(values.shape)) if loop not in axes]
    op = SegmentSum(
        *tokens,
        _as_matrix(f"{name}_values", values, token_axes, [*columns.values()]),
        None if _is_zero(base) else _as_matrix(f"{name}_base", base, rows, [*columns]),
        is_mean,
    )
    table = OpResult(name, base.element, base.shape, dense_strides(base.shape, [*rows, *columns]), op, TABLE)
    is_in_order = [*order] == [*rows, *columns]
    return table if is_in_order else computed(name, lambda value: value, [whole(table)], order)


def _as_matrix(name: str, view: View, rows: Sequence[int], columns: Sequence[int]) -> View:
    """Merges each group of axes into one. It copies the view if that takes a copy, or if rows have gaps."""
    sides = [_merged(view.take(axes)) for axes in (rows, columns)]
    if any(len(side.shape) > 1 for side in sides) or sides[COLUMN].strides not in ((0,), (1,)):
        view = whole(computed(name, lambda value: value, [view], [*rows, *columns]))
        sides = [_merged(view.take(axes)) for axes in (rows, columns)]
    first, second = sides
    return replace(view, shape=first.shape + second.shape, strides=first.strides + second.strides)


def _merged(view: View) -> View:
    """The view with as few axes as keep its elements in row-major order, but at least one."""
    (merged,) = coalesce(packed(view.buffer, view.element, view.shape, range(len(view.shape))), [view])
    return merged if merged.shape else merged.unsqueeze(0)


def _is_zero(view: View) -> bool:
    if not isinstance(view.buffer, Computed):
        return False
    expression = view.buffer.expression
    result = expression.nodes[expression.results[0]]
    return result.op is Op.CONSTANT and not result.literal
