"""Scatters onto a constant with one index for each row, or a few, as comparisons of an iota with the indices.

These fuse like elementwise ops, so nothing is filled, sorted or added atomically. Each function takes the
arguments of the ATen op that it is named after, and returns `NotImplemented` for any other scatter.
"""

import operator
from collections.abc import Sequence
from functools import reduce
from typing import Any

import torch
from torch import Tensor

from boxlift.pytorch._compat import statically_known_true, traced_node
from boxlift.pytorch.nodes import aten, named_arguments, op_name, root
from boxlift.pytorch.ops.annotations import Annotations

_ZEROS = "new_zeros", "zero", "zeros", "zeros_like"
_CONSTANTS = *_ZEROS, "full", "full_like", "new_full", "new_ones", "ones", "ones_like"
_MAX_INDICES = 8
"""Each index of a row costs every element of the row a comparison and a selection."""

row_sums = Annotations[tuple[int, Tensor]]()
"""For a one-hot tensor, its axis of classes and its sums along that."""


def iota(x: Tensor, axis: int) -> Tensor:
    """Each element's position on one axis of `x`, in a shape that broadcasts to that of `x`."""
    return torch.arange(x.shape[axis], device=x.device).view(-1, *[1] * (x.dim() - axis - 1))


def scatter(x: Tensor, dim: int, index: Tensor, source: Any, *, accumulate: bool = False) -> Any:
    """A row's values land in their order, so the last holds where indices repeat."""
    if _maker(x) not in _CONSTANTS or not x.dim() or index.dim() != x.dim() or not _is_index_of(x, index):
        return NotImplemented
    dim, has_values = dim % x.dim(), isinstance(source, Tensor)
    count = index.shape[dim]
    if not isinstance(count, int) or not 0 < count <= _MAX_INDICES:
        return NotImplemented
    tensors = [index, source] if has_values else [index]
    if not all(_same(_rows(each, dim), _rows(x, dim)) and each.device == x.device for each in tensors):
        return NotImplemented
    result, positions = x, iota(x, dim)
    for number in range(count):
        # A gather from the iota touches no memory, and asserts that the index is in range.
        hit = positions == positions.expand(x.shape).gather(dim, _slice(index, dim, number))
        if has_values:
            value = _slice(source, dim, number)
            result = torch.where(hit, result + value if accumulate else value, result)
        else:
            result = result.masked_fill(hit, source)
    if has_values and count == 1 and _maker(x) in _ZEROS:
        row_sums.set(result, (dim, value))
    return result


def scatter_add(x: Tensor, dim: int, index: Tensor, source: Tensor) -> Any:
    return scatter(x, dim, index, source, accumulate=True)


def index_put(x: Tensor, indices: Sequence[Tensor | None], values: Tensor, accumulate: bool = False) -> Any:
    """Takes the case of `x[arange(n), index]`, where an `arange` runs along each axis of the indices."""
    given = {axis: index for axis, index in enumerate(indices) if index is not None}
    if _maker(x) not in _CONSTANTS or values.device != x.device or not given:
        return NotImplemented
    if any(index.dtype not in (torch.int32, torch.int64) for index in given.values()):
        return NotImplemented
    block = torch.broadcast_shapes(*(index.shape for index in given.values()))
    along = {_arange_axis(index, x.shape[axis], block): axis for axis, index in given.items()}
    counted = [along[each] for each in range(len(block)) if each in along]
    picked = [axis for axis in given if axis not in counted]
    if len(counted) < len(block) or not picked or not all(_is_index_of(x, given[axis]) for axis in picked):
        return NotImplemented

    def on_axes_of_x(tensor: Tensor, axes: Sequence[int]) -> Tensor:
        missing = [axis for axis in range(x.dim()) if axis not in axes]
        shape = [*(x.shape[axis] for axis in axes), *[1] * len(missing)]
        return (
            tensor[(..., *[None] * len(missing))]
            .expand(shape)
            .movedim(list(range(x.dim())), [*axes, *missing])
        )

    kept = [axis for axis in range(x.dim()) if axis not in given]
    # As in NumPy, the indices' axes replace adjacent indexed axes, and else go first.
    start = min(given) if max(given) - min(given) < len(given) else 0
    value_axes = [*kept[:start], *counted, *kept[start:]]
    if values.dim() > len(value_axes):
        return NotImplemented
    values = on_axes_of_x(values, value_axes)
    hits = (
        iota(x, axis) == on_axes_of_x(aten.index(iota(x, axis).flatten(), [given[axis]]), counted)
        for axis in picked
    )
    result = torch.where(reduce(operator.and_, hits), x + values if accumulate else values, x)
    if len(picked) == 1 and _maker(x) in _ZEROS:
        row_sums.set(result, (picked[0], values))
    return result


def _slice(tensor: Tensor, dim: int, position: int) -> Tensor:
    """As gathers, the slices of a tensor are one operand of a kernel. As views, each would be another."""
    if statically_known_true(tensor.shape[dim] == 1):
        return tensor
    picked: Tensor = aten._unsafe_index(
        tensor, [*[None] * dim, torch.full((1,), position, device=tensor.device)]
    )
    return picked


def _maker(x: Tensor) -> str | None:
    """The name of the op whose result `x` is, or is a view of."""
    node = traced_node(x)
    return None if node is None else op_name(root(node))


def _is_index_of(x: Tensor, index: Tensor) -> bool:
    return index.dtype in (torch.int32, torch.int64) and index.device == x.device


def _rows(tensor: Tensor, dim: int) -> list[int]:
    return [tensor.dim(), *tensor.shape[:dim], *tensor.shape[dim + 1 :]]


def _same(first: Sequence[int | torch.SymInt], second: Sequence[int]) -> bool:
    return all(statically_known_true(a == b) for a, b in zip(first, second, strict=False))


def _arange_axis(index: Tensor, size: int, block: Sequence[int]) -> int | None:
    """The axis of `block` along which the index counts from 0 up to `size`, if that is all that it does."""
    node = traced_node(index)
    if node is None or op_name(source := root(node)) != "arange":
        return None
    arguments = named_arguments(source)
    if (arguments.get("start", 0), arguments.get("step", 1)) != (0, 1):
        return None
    for axis in range(-index.dim(), 0):
        found = index.numel(), index.shape[axis], block[axis], index.stride(axis), index.storage_offset()
        if _same(found, (size, size, size, 1, 0)):
            return len(block) + axis
    return None
