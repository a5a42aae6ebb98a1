"""Max and average pooling, as one gather for each element of the window.

The backward pass gathers too, from each window that holds an input's element, so it needs no atomics. Each
public function takes the arguments of the ATen ops that it is named after, with two or three pooled axes,
and may return `NotImplemented` to leave the op whole.
"""

import itertools
import math
import operator
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import reduce
from typing import Any

import torch
from torch import Tensor

from boxlift.core.integers import ceil_div
from boxlift.pytorch._compat import suggest_memory_format
from boxlift.pytorch.nodes import aten
from boxlift.pytorch.ops.annotations import Annotations
from boxlift.pytorch.ops.indexing_decompositions import widened
from boxlift.pytorch.ops.one_hot import iota

MAX_GATHERS = 27
"""More would make a kernel's code too long, since each is written out."""

_offsets = Annotations[Tensor]()
"""For the indices of a max pooling, where each lies in its window. Saving that takes a byte and not eight."""


@dataclass(frozen=True)
class _Tap:
    """One gather along one pooled axis."""

    index: Tensor
    is_valid: Tensor | None
    """None if it always is."""
    place: Tensor | int
    """The position in the window."""


@dataclass(frozen=True)
class _Axis:
    """A pooled axis. Its tensors of positions broadcast against `trailing` later axes."""

    size: int
    kernel: int
    stride: int
    padding: int
    dilation: int
    ceil_mode: bool
    trailing: int
    device: torch.device

    @property
    def span(self) -> int:
        return (self.kernel - 1) * self.dilation + 1

    @property
    def windows(self) -> int:
        room = self.size + 2 * self.padding - self.span
        if not self.ceil_mode:
            return room // self.stride + 1
        count = (room + self.stride - 1) // self.stride + 1
        # The last window has to start before the padding at the end does.
        return count - 1 if (count - 1) * self.stride >= self.size + self.padding else count

    @property
    def overhangs(self) -> bool:
        return bool(self.padding) or self.ceil_mode

    @property
    def overlap(self) -> int:
        """The most windows that span one element."""
        return ceil_div(self.span, self.stride)

    def starts(self) -> Tensor:
        return self.positions(self.windows) * self.stride - self.padding

    def forward_taps(self) -> Iterator[_Tap]:
        """For each window, its elements in turn."""
        starts = self.starts()
        for place in range(self.kernel):
            index = starts + place * self.dilation
            inside = index.clamp(0, self.size - 1) if self.overhangs else index
            yield _Tap(inside, inside == index if self.overhangs else None, place)

    def backward_taps(self) -> Iterator[_Tap]:
        """For each element, the windows that may hold it in turn."""
        padded = self.positions(self.size) + self.padding
        last, rest = padded.div(self.stride, rounding_mode="trunc"), padded.fmod(self.stride)
        for back in reversed(range(self.overlap)):
            window, distance = last - back, rest + back * self.stride
            inside, place = (
                window.clamp(0, self.windows - 1),
                distance.div(self.dilation, rounding_mode="trunc"),
            )
            yield _Tap(
                inside,
                (inside == window) & (place < self.kernel) & (place * self.dilation == distance),
                place,
            )

    def counts(self, *, with_padding: bool) -> Tensor | int:
        """The elements in each window."""
        if not self.ceil_mode and (with_padding or not self.padding):
            return self.kernel
        starts, margin = self.starts(), self.padding * with_padding
        return (starts + self.kernel).clamp(max=self.size + margin) - starts.clamp(min=-margin)

    def positions(self, count: int) -> Tensor:
        return torch.arange(count, dtype=torch.int32, device=self.device).view(-1, *[1] * self.trailing)


@dataclass(frozen=True)
class _Overlaps:
    """An adaptive pooling's windows: the elements that each of `parts` equal parts of an axis touches.

    With the two numbers swapped, it gives the windows that hold each element.
    """

    size: int
    parts: int
    axis: _Axis

    @property
    def most(self) -> int:
        """The elements of the longest window."""
        return ceil_div(self.size + self.parts - math.gcd(self.size, self.parts), self.parts)

    def bounds(self) -> tuple[Tensor, Tensor]:
        scaled = self.axis.positions(self.parts) * self.size
        ends = scaled, scaled + (self.size + self.parts - 1)
        start, stop = (each.div(self.parts, rounding_mode="trunc") for each in ends)
        return start, stop

    def taps(self) -> Iterator[_Tap]:
        start, stop = self.bounds()
        for place in range(self.most):
            yield _Tap((start + place).clamp(max=self.size - 1), start + place < stop, place)


class _Pooling:
    """The geometry of one call. It works with the channels innermost if the input has them there."""

    def __init__(self, rank: int, x: Tensor, *settings: Sequence[int] | int, ceil_mode: bool) -> None:
        kernel, stride, padding, dilation = ([each] if isinstance(each, int) else each for each in settings)
        self._channels_last = x.dim() == rank + 2 and suggest_memory_format(x) != torch.contiguous_format
        self._leading = x.dim() - rank - self._channels_last
        columns = (list(each) * (rank // len(each)) for each in (kernel, stride or kernel, padding, dilation))
        self.axes = [
            _Axis(size, k, s, p, d, ceil_mode, rank - 1 - number + self._channels_last, x.device)
            for number, (size, k, s, p, d) in enumerate(zip(x.shape[-rank:], *columns, strict=True))
        ]
        self._is_supported = x.is_floating_point() and all(
            isinstance(number, int)
            for axis in self.axes
            for number in (axis.kernel, axis.stride, axis.padding)
        )

    def unrolls(self, counts: Iterable[int]) -> bool:
        return self._is_supported and math.prod(counts) <= MAX_GATHERS

    def enter(self, x: Tensor) -> Tensor:
        return x.movedim(1, -1) if self._channels_last else x

    def leave(self, x: Tensor) -> Tensor:
        return x.movedim(-1, 1) if self._channels_last else x

    def gather(self, x: Tensor, taps: Sequence[_Tap]) -> Tensor:
        indices = (tap.index.squeeze(-1) if self._channels_last else tap.index for tap in taps)
        gathered: Tensor = aten._unsafe_index(x, [*[None] * self._leading, *indices])
        return gathered

    def forward_taps(self) -> Iterator[tuple[_Tap, ...]]:
        return itertools.product(*(axis.forward_taps() for axis in self.axes))

    def backward_taps(self) -> Iterator[tuple[_Tap, ...]]:
        return itertools.product(*(axis.backward_taps() for axis in self.axes))

    def offset(self, taps: Sequence[_Tap]) -> Any:
        """The position in a flattened window."""
        return _flat([tap.place for tap in taps], [axis.kernel for axis in self.axes])

    def divisor(self, count_include_pad: bool, divisor_override: int | None) -> Any:
        counts = (axis.counts(with_padding=count_include_pad) for axis in self.axes)
        return divisor_override or reduce(operator.mul, counts)

    def windows(self, x: Tensor) -> Tensor:
        """A view with the window's axes after the others, if no window overhangs."""
        for number, axis in enumerate(self.axes):
            x = x.unfold(self._leading + number, axis.kernel, axis.stride)
        return x


def _flat(coordinates: Sequence[Any], sizes: Sequence[int]) -> Any:
    position = coordinates[0]
    for coordinate, size in zip(coordinates[1:], sizes[1:], strict=True):
        position = position * size + coordinate
    return position


def _validity(taps: Sequence[_Tap]) -> Tensor | None:
    masks = [tap.is_valid for tap in taps if tap.is_valid is not None]
    return reduce(operator.and_, masks) if masks else None


def _masked_sum(terms: Iterable[tuple[Tensor, Tensor | None]]) -> Tensor:
    return reduce(
        operator.add, (value if mask is None else torch.where(mask, value, 0) for value, mask in terms)
    )


def max_pool_with_indices(
    rank: int,
    x: Tensor,
    kernel_size: Sequence[int],
    stride: Sequence[int] = (),
    padding: Sequence[int] | int = 0,
    dilation: Sequence[int] | int = 1,
    ceil_mode: bool = False,
) -> Any:
    """As in eager, the first of equal maxima wins, and the last NaN."""
    pooling = _Pooling(rank, x, kernel_size, stride, padding, dilation, ceil_mode=ceil_mode)
    if not pooling.unrolls(axis.kernel for axis in pooling.axes):
        return NotImplemented
    x, (first, *others) = pooling.enter(x), pooling.forward_taps()
    best, has_started = pooling.gather(x, first), _validity(first)
    offsets = torch.zeros_like(best, dtype=torch.int8)
    if has_started is not None:
        best = torch.where(has_started, best, -math.inf)
    for taps in others:
        value, is_valid = pooling.gather(x, taps), _validity(taps)
        if is_valid is None or has_started is None:
            wins = (value > best) | value.isnan()
        else:
            wins = ((value > best) | (value.isnan() | ~has_started)) & is_valid
            has_started = has_started | is_valid
        best, offsets = torch.where(wins, value, best), torch.where(wins, pooling.offset(taps), offsets)

    coordinates, rest = [], offsets.int()
    for axis in reversed(pooling.axes):
        coordinates.append((axis.starts() + rest.fmod(axis.kernel) * axis.dilation).long())
        rest = rest.div(axis.kernel, rounding_mode="trunc")
    indices = pooling.leave(_flat(coordinates[::-1], [axis.size for axis in pooling.axes]))
    _offsets.set(indices, pooling.leave(offsets))
    return pooling.leave(best), indices


def max_pool_with_indices_backward(
    rank: int,
    gradient: Tensor,
    x: Tensor,
    kernel_size: Sequence[int],
    stride: Sequence[int],
    padding: Sequence[int],
    dilation: Sequence[int],
    ceil_mode: bool,
    indices: Tensor,
) -> Any:
    pooling = _Pooling(rank, x, kernel_size, stride, padding, dilation, ceil_mode=ceil_mode)
    if not pooling.unrolls(axis.overlap for axis in pooling.axes):
        return NotImplemented
    offsets = _offsets.get(indices)
    gradient, winners = pooling.enter(gradient), pooling.enter(indices if offsets is None else offsets)

    def term(taps: Sequence[_Tap]) -> tuple[Tensor, Tensor]:
        if offsets is None:
            pairs = zip(taps, pooling.axes, strict=True)
            own = [tap.index.long() * a.stride - a.padding + tap.place * a.dilation for tap, a in pairs]
            place = _flat(own, [axis.size for axis in pooling.axes])
        else:
            place = pooling.offset(taps)
        has_won = (pooling.gather(winners, taps) == place) & _validity(taps)
        return widened(pooling.gather(gradient, taps)), has_won

    return pooling.leave(_masked_sum(map(term, pooling.backward_taps())).to(x.dtype))


def avg_pool(
    rank: int,
    x: Tensor,
    kernel_size: Sequence[int],
    stride: Sequence[int] = (),
    padding: Sequence[int] | int = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    divisor_override: int | None = None,
) -> Any:
    """A large window is a reduction, unless it overhangs."""
    pooling = _Pooling(rank, x, kernel_size, stride, padding, 1, ceil_mode=ceil_mode)
    if pooling.unrolls(axis.kernel for axis in pooling.axes):
        source = pooling.enter(x)
        total = _masked_sum(
            (widened(pooling.gather(source, t)), _validity(t)) for t in pooling.forward_taps()
        )
    elif pooling.unrolls(()) and not any(axis.overhangs for axis in pooling.axes):
        total = widened(pooling.windows(pooling.enter(x))).sum(list(range(-rank, 0)))
    else:
        return NotImplemented
    return pooling.leave((total / pooling.divisor(count_include_pad, divisor_override)).to(x.dtype))


def avg_pool_backward(
    rank: int,
    gradient: Tensor,
    x: Tensor,
    kernel_size: Sequence[int],
    stride: Sequence[int] = (),
    padding: Sequence[int] | int = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    divisor_override: int | None = None,
) -> Any:
    pooling = _Pooling(rank, x, kernel_size, stride, padding, 1, ceil_mode=ceil_mode)
    if not pooling.unrolls(axis.overlap for axis in pooling.axes):
        return NotImplemented
    shares = widened(pooling.enter(gradient)) / pooling.divisor(count_include_pad, divisor_override)
    total = _masked_sum((pooling.gather(shares, taps), _validity(taps)) for taps in pooling.backward_taps())
    return pooling.leave(total.to(x.dtype))


def adaptive_avg_pool(rank: int, x: Tensor, output_size: Sequence[int]) -> Any:
    kernel = _even_windows(x.shape[-rank:], output_size)
    return (
        avg_pool(rank, x, kernel) if kernel else _uneven_average(rank, x, x, output_size, is_backward=False)
    )


def adaptive_avg_pool_backward(rank: int, gradient: Tensor, x: Tensor) -> Any:
    kernel = _even_windows(x.shape[-rank:], gradient.shape[-rank:])
    if kernel:
        return avg_pool_backward(rank, gradient, x, kernel)
    return _uneven_average(rank, gradient, x, gradient.shape[-rank:], is_backward=True)


def adaptive_max_pool(rank: int, x: Tensor, output_size: Sequence[int]) -> Any:
    """A single window of any size is a reduction, in which the last NaN has to win too."""
    if x.is_floating_point() and all(isinstance(count, int) and count == 1 for count in output_size):
        window, shape = x.flatten(-rank), (*x.shape[:-rank], *output_size)
        best, first = window.max(-1)
        last_nan = torch.where(window.isnan(), iota(window, window.dim() - 1), 0).amax(-1)
        return best.view(shape), torch.where(best.isnan(), last_nan, first).view(shape)
    kernel = _even_windows(x.shape[-rank:], output_size)
    return max_pool_with_indices(rank, x, kernel) if kernel else NotImplemented


def adaptive_max_pool_backward(rank: int, gradient: Tensor, x: Tensor, indices: Tensor) -> Any:
    if not (kernel := _even_windows(x.shape[-rank:], gradient.shape[-rank:])):
        return NotImplemented
    return max_pool_with_indices_backward(rank, gradient, x, kernel, kernel, [0], [1], False, indices)


def _uneven_average(rank: int, source: Tensor, x: Tensor, counts: Sequence[int], *, is_backward: bool) -> Any:
    """The adaptive average of `x` over `counts` windows along each axis, or its gradient."""
    pooling, sizes = _Pooling(rank, x, 1, 1, 0, 1, ceil_mode=False), x.shape[-rank:]
    pairs = list(zip(sizes, counts, strict=True))
    if not all(isinstance(size, int) and isinstance(n, int) and 0 < size * n < 1 << 30 for size, n in pairs):
        return NotImplemented
    windows = [_Overlaps(size, n, axis) for (size, n), axis in zip(pairs, pooling.axes, strict=True)]
    summed = [_Overlaps(each.parts, each.size, each.axis) for each in windows] if is_backward else windows
    if not pooling.unrolls(each.most for each in summed):
        return NotImplemented
    divisor = reduce(operator.mul, (stop - start for start, stop in map(_Overlaps.bounds, windows)))
    source = widened(pooling.enter(source))
    source = source / divisor if is_backward else source
    taps = itertools.product(*(each.taps() for each in summed))
    total = _masked_sum((pooling.gather(source, each), _validity(each)) for each in taps)
    return pooling.leave((total if is_backward else total / divisor).to(x.dtype))


def _even_windows(sizes: Sequence[int], counts: Sequence[int]) -> list[int] | None:
    """The window's shape, if the sizes are static and windows of one shape tile them."""
    pairs = list(zip(sizes, counts, strict=True))
    if all(isinstance(size, int) and isinstance(n, int) and n and not size % n for size, n in pairs):
        return [size // count for size, count in pairs]
    return None
