"""Ops that only move or mask elements, in terms of views, `cat` and `where`.

Each function takes the arguments of the ATen op that it is named after, and may return `NotImplemented`
to leave the op whole.
"""

from collections.abc import Sequence
from itertools import zip_longest
from typing import Any

import torch
from torch import Tensor

from boxlift.pytorch._compat import statically_known_true, traced_node
from boxlift.pytorch.nodes import aten, example_size, op_name
from boxlift.pytorch.ops import one_hot

_MAX_NEAREST_FACTOR = 32
"""Eager finds a source by an f32 product with the factor's reciprocal, which from 41 on may fall short."""


def _dense(x: Tensor) -> Tensor:
    return x.clone(memory_format=torch.contiguous_format)


def pixel_shuffle(x: Tensor, factor: int) -> Tensor:
    *batch, channels, height, width = x.shape
    blocks = x.unflatten(-3, (-1, factor, factor)).movedim((-4, -3), (-3, -1))
    return _dense(blocks).view(*batch, channels // factor**2, height * factor, width * factor)


def pixel_unshuffle(x: Tensor, factor: int) -> Tensor:
    *batch, channels, height, width = x.shape
    blocks = x.unflatten(-1, (-1, factor)).unflatten(-3, (-1, factor)).movedim((-3, -1), (-4, -3))
    return _dense(blocks).view(*batch, channels * factor**2, height // factor, width // factor)


def channel_shuffle(x: Tensor, groups: int) -> Tensor:
    return _dense(x.unflatten(1, (groups, -1)).transpose(1, 2)).flatten(1, 2)


def repeat(x: Tensor, repeats: Sequence[int]) -> Tensor:
    pairs = list(zip(repeats, [1] * (len(repeats) - x.dim()) + list(x.shape), strict=True))
    spaced = x.view([extent for _, size in pairs for extent in (1, size)])
    copies = spaced.expand([extent for pair in pairs for extent in pair])
    return _dense(copies).view([count * size for count, size in pairs])


def roll(x: Tensor, shifts: Sequence[int], dims: Sequence[int] = ()) -> Tensor:
    if not dims:
        return roll(x.flatten(), shifts, [0]).view(x.shape)
    for shift, dim in zip(shifts, dims, strict=True):
        moved, size = shift % x.shape[dim], x.shape[dim]
        x = torch.cat([x.narrow(dim, size - moved, moved), x.narrow(dim, 0, size - moved)], dim)
    return x


def _whole_factors(small: Sequence[int], large: Sequence[int], scales: Sequence[Any]) -> list[int] | None:
    """How many times each axis grows, if that is by a whole number and the scales, where given, agree."""
    factors = [example_size(big) // example_size(size) for size, big in zip(small, large, strict=True)]
    for size, big, factor, scale in zip_longest(small, large, factors, scales):
        agrees = scale is None or statically_known_true(scale == factor)
        if not (agrees and 0 < factor <= _MAX_NEAREST_FACTOR and statically_known_true(size * factor == big)):
            return None
    return factors


def upsample_nearest(x: Tensor, output_size: Sequence[int], *scales: float | None) -> Any:
    """Takes whole factors, for which each element is broadcast to a block."""
    factors = _whole_factors(x.shape[2:], output_size, scales)
    if factors is None or not (x.is_floating_point() or x.dtype is torch.uint8):
        return NotImplemented
    blocks = x.view(*x.shape[:2], *(extent for size in x.shape[2:] for extent in (size, 1)))
    copies = blocks.expand(-1, -1, *(extent for factor in factors for extent in (-1, factor)))
    return _dense(copies).view(*x.shape[:2], *output_size)


def upsample_nearest_backward(
    gradient: Tensor, output_size: Sequence[int], input_size: Sequence[int], *scales: float | None
) -> Any:
    factors = _whole_factors(input_size[2:], output_size, scales)
    if factors is None or not gradient.is_floating_point():
        return NotImplemented
    blocks = [extent for pair in zip(input_size[2:], factors, strict=True) for extent in pair]
    return gradient.view(*input_size[:2], *blocks).sum([3 + 2 * axis for axis in range(len(factors))])


def _diagonal_numbers(x: Tensor) -> Tensor:
    rows, columns = (torch.arange(size, device=x.device) for size in x.shape[-2:])
    return columns - rows.unsqueeze(1)


def tril(x: Tensor, diagonal: int = 0) -> Tensor:
    return x.masked_fill(_diagonal_numbers(x) > diagonal, 0)


def triu(x: Tensor, diagonal: int = 0) -> Tensor:
    return x.masked_fill(_diagonal_numbers(x) < diagonal, 0)


def index_put(x: Tensor, indices: Sequence[Tensor | None], value: Tensor, accumulate: bool = False) -> Any:
    """Decomposes `x[mask] = scalar` into `where`, and brings any other scalar to the device of `x`."""
    *skipped, mask = indices
    if value.device != x.device and not value.dim() and mask is not None and mask.dtype != torch.bool:
        return aten.index_put(x, indices, aten.copy(x.new_zeros(()), value), accumulate)
    if mask is None or mask.dtype != torch.bool:
        return one_hot.index_put(x, indices, value, accumulate)
    if accumulate or value.dim() or mask.device != x.device:
        return NotImplemented
    if any(index is not None for index in skipped):
        return NotImplemented
    trailing = x.dim() - len(skipped) - mask.dim()
    return aten.copy(torch.empty_like(x), torch.where(mask.view([*mask.shape, *[1] * trailing]), value, x))


def _is_newly_allocated(x: Tensor) -> bool:
    """Whether the graph allocates `x`. Any other tensor may have another offset or storage at the call."""
    node = traced_node(x)
    return node is not None and (op_name(node) or "").startswith(("new_", "empty", "zeros"))


def as_strided_scatter(
    base: Tensor,
    source: Tensor,
    size: Sequence[int],
    stride: Sequence[int],
    storage_offset: int | None = None,
) -> Any:
    """Decomposes the case where `source` fills a new flat base, as in a memory format's gradient."""
    if not _is_newly_allocated(base):
        return NotImplemented
    order = sorted(range(len(size)), key=lambda axis: -example_size(stride[axis]))
    conditions, covered = [base.storage_offset() == 0, (storage_offset or 0) == 0], 1
    for axis in reversed(order):
        conditions.append((size[axis] == 1) | (stride[axis] == covered))
        covered *= size[axis]
    conditions.append(covered == base.numel())
    if base.dim() != 1 or not all(map(statically_known_true, [*conditions, base.stride(0) == 1])):
        return NotImplemented
    return _dense(source.permute(order)).view(-1)
