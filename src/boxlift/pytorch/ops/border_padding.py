"""Reflection and replication padding, as a `cat` along each axis, so that the interior moves in whole rows.

The gradient folds the borders back onto the edges, and so needs no atomics. Each public function takes the
arguments of the ATen ops that it is named after, and may return `NotImplemented` to leave the op whole.
"""

import operator
from collections.abc import Callable, Iterator, Sequence
from functools import reduce
from typing import Any

import torch
from torch import Tensor

from boxlift.pytorch._compat import suggest_memory_format
from boxlift.pytorch.ops.indexing_decompositions import flip, widened
from boxlift.pytorch.ops.one_hot import iota

_MAX_UNROLLED = 3
"""A wider edge is summed by a reduction, since each of its slices would be an operand."""


def reflection_pad(x: Tensor, padding: Sequence[int]) -> Any:
    def border(x: Tensor, axis: int, width: int, at_end: bool) -> Tensor:
        mirrored = x.narrow(axis, x.shape[axis] - 1 - width if at_end else 1, width)
        return flip(mirrored, [axis]) if width > 1 else mirrored

    return _pad(x, padding, border)


def replication_pad(x: Tensor, padding: Sequence[int]) -> Any:
    def border(x: Tensor, axis: int, width: int, at_end: bool) -> Tensor:
        edge = x.narrow(axis, x.shape[axis] - 1 if at_end else 0, 1)
        return edge.expand([width if each == axis else -1 for each in range(x.dim())])

    return _pad(x, padding, border)


def reflection_pad_backward(gradient: Tensor, x: Tensor, padding: Sequence[int]) -> Any:
    def fold(end: Tensor, axis: int, width: int, at_end: bool) -> Tensor:
        """The middle element of `end` lies on the mirror, and so has no image."""
        first, second = end.narrow(axis, 0, width + 1), end.narrow(axis, width, width + 1)
        own, border = (first, second) if at_end else (second, first)
        return torch.where(iota(own, axis) == width * at_end, own, own + flip(border, [axis]))

    return _pad_backward(gradient, x, padding, fold, lambda width: width + 1)


def replication_pad_backward(gradient: Tensor, x: Tensor, padding: Sequence[int]) -> Any:
    def fold(end: Tensor, axis: int, width: int, at_end: bool) -> Tensor:
        if width >= _MAX_UNROLLED:
            return end.sum(axis, True)
        total: Tensor = reduce(operator.add, widened(end).split(1, axis))
        return total.to(end.dtype)

    return _pad_backward(gradient, x, padding, fold, lambda _: 1)


_AtOneEnd = Callable[[Tensor, int, int, bool], Tensor]
"""Takes a tensor, an axis, the border's width, and whether that border follows the interior."""


def _pad(x: Tensor, padding: Sequence[int], border: _AtOneEnd) -> Any:
    if not _is_supported(x, padding):
        return NotImplemented
    for axis, before, after in _axes(x, padding):
        first = [border(x, axis, before, False)] if before else []
        last = [border(x, axis, after, True)] if after else []
        x = torch.cat([*first, x, *last], axis)
    return x


def _pad_backward(
    gradient: Tensor, x: Tensor, padding: Sequence[int], fold: _AtOneEnd, reach: Callable[[int], int]
) -> Any:
    """`reach` gives the elements of `x` that a border of some width copies, counted from the edge.

    `fold` gives their gradients from those of the border and of these elements.
    """
    if not _is_supported(x, padding) or not _is_supported(gradient, padding):
        return NotImplemented
    if any(reach(before) + reach(after) >= x.shape[axis] for axis, before, after in _axes(x, padding)):
        return NotImplemented
    for axis, before, after in _axes(x, padding):
        head, tail = (width and width + reach(width) for width in (before, after))
        first, interior, last = gradient.split([head, gradient.shape[axis] - head - tail, tail], axis)
        firsts = [fold(first, axis, before, False)] if before else []
        lasts = [fold(last, axis, after, True)] if after else []
        gradient = torch.cat([*firsts, interior, *lasts], axis)
    return gradient


def _axes(x: Tensor, padding: Sequence[int]) -> Iterator[tuple[int, int, int]]:
    """The axes from the last on, each with the widths of its two borders."""
    for number, (before, after) in enumerate(zip(padding[::2], padding[1::2], strict=True)):
        yield x.dim() - 1 - number, before, after


def _is_supported(x: Tensor, padding: Sequence[int]) -> bool:
    """With three axes and the channels last, tracing would give the result other strides than eager does."""
    has_known_strides = len(padding) < 6 or suggest_memory_format(x) == torch.contiguous_format
    is_static = all(isinstance(width, int) and width >= 0 for width in padding)
    return is_static and has_known_strides and x.is_floating_point()
