"""Moves the elements that a thread holds between its registers and shared or global memory."""

import functools
import operator
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from boxlift import language as bl
from boxlift.hopper.elements import Element
from boxlift.kernels.signature import StridedArray, Strides
from boxlift.language.control import either
from boxlift.language.values import index
from boxlift.plan import bits
from boxlift.plan.layouts import SharedLayout, ThreadLayout, Tile
from boxlift.plan.sections import Pointer


@dataclass(frozen=True)
class Position:
    """Where the running thread is."""

    tile: Tile
    origin: Sequence[bl.Value]
    """The coordinates of the tile's first element."""
    extents: Sequence[bl.Value]
    thread: bl.Value
    block_threads: int


class Fragment:
    """One thread's share of one operand, as chunks of `width` neighbours in the operand's memory."""

    def __init__(self, at: Position, layout: ThreadLayout, axes: Sequence[int], width: int) -> None:
        self._at, self._layout, self._axes, self._width = at, layout, axes, width
        self._mask = at.tile.mask(axes)
        within = at.tile.bits(axes[-1])[: bits.log2(width)] if axes else []
        between = [bit for bit in layout.registers if bit & self._mask and bit not in within]
        self._starts = bits.span(between)
        self._indices = bits.span(within + between)

    def gather(self, chunks: Sequence[bl.Value]) -> bl.Value:
        """One vector in register order: this is where a tile is transposed back, and broadcast."""
        place = {index: place for place, index in enumerate(self._indices)}
        wanted = bits.span(self._layout.registers)
        return bl.concatenate(chunks).take([place[index & self._mask] for index in wanted])

    def scatter(self, vector: bl.Value) -> list[bl.Value]:
        """The inverse of `gather`."""
        register = {index: register for register, index in enumerate(bits.span(self._layout.registers))}
        order = [register[index] for index in self._indices]
        return [vector.take(order[i : i + self._width]) for i in range(0, len(order), self._width)]

    def read_shared(self, buffer: bl.Array, shared: SharedLayout) -> list[bl.Value]:
        return [buffer.load(offset, self._width) for offset in self._shared_offsets(buffer, shared)]

    def write_shared(self, buffer: bl.Array, shared: SharedLayout, chunks: Sequence[bl.Value]) -> None:
        with bl.when(self._takes_part(writing=True)):
            for offset, chunk in zip(self._shared_offsets(buffer, shared), chunks, strict=True):
                buffer.store(offset, chunk)

    def read_global(self, source: StridedArray, pointer: Pointer) -> list[bl.Value]:
        """Gives zeros outside the tensor, as TMA does."""
        array = source.array

        def masked(offset: bl.Value, width: int, inside: bl.Value | bool) -> bl.Value:
            zeros = bl.constant(0, array.element).broadcast(width)
            return either(inside, lambda: array.load(offset, width), lambda: zeros)

        def read(start: int) -> bl.Value:
            offset = self._global_offset(source, start)
            if not pointer.ragged:
                return masked(offset, self._width, self._inside(start))
            return either(
                self._inside(start, self._width - 1),
                lambda: array.load(offset, self._width),
                lambda: bl.concatenate(
                    [masked(offset + i, 1, self._inside(start, i)) for i in range(self._width)]
                ),
            )

        return [read(start) for start in self._starts]

    def write_global(self, target: StridedArray, pointer: Pointer, chunks: Sequence[bl.Value]) -> None:
        for start, chunk in zip(self._starts, chunks, strict=True):
            offset = self._global_offset(target, start)
            whole = self._inside(start, self._width - 1 if pointer.ragged else 0, writing=True)
            with bl.when(whole):
                target.array.store(offset, chunk)
            if pointer.ragged:
                assert isinstance(whole, bl.Value)
                with bl.when(~whole & self._inside(start, writing=True)):
                    for i in range(self._width - 1):
                        with bl.when(self._inside(start, i)):
                            target.array.store(offset + i, chunk.take([i]))

    def _takes_part(self, *, writing: bool) -> bl.Value | bool:
        """A small tile leaves some threads idle. Of threads that hold the same elements, one writes."""
        idle = (self._at.block_threads - 1) & -self._layout.thread_count
        if writing:
            idle |= sum(1 << bit for bit, step in enumerate(self._layout.threads) if not step & self._mask)
        return not idle or (self._at.thread & idle) == 0

    def _inside(self, start: int, further: int = 0, *, writing: bool = False) -> bl.Value | bool:
        """Whether this thread moves the element that is `further` along the row from a chunk's start."""
        conditions = [self._takes_part(writing=writing)]
        for axis in self._axes:
            if self._at.tile.shape[axis] > 1:
                varying, fixed = coordinate(self._at, self._layout, start, axis)
                fixed += further * (axis == self._axes[-1])
                conditions.append(varying < self._at.extents[axis] - fixed)
        return _all(conditions)

    def _global_offset(self, operand: StridedArray, start: int) -> bl.Value:
        return _offset(self._at, self._layout, self._axes, operand.strides, start)

    def _shared_offsets(self, buffer: bl.Array, shared: SharedLayout) -> list[bl.Value]:
        def offset(place: int) -> int:
            return bits.image(shared.columns, place) // buffer.element.bytes

        columns = [offset(step) for step in self._layout.threads]
        parts = (linear(self._at.thread, columns, offset(start)) for start in self._starts)
        return [index(varying.cast(Element.U32)) + fixed for varying, fixed in parts]


def counter_values(at: Position, layout: ThreadLayout, axes: Sequence[int], strides: Strides) -> bl.Value:
    """For each of a thread's registers, the offset of its element."""
    offsets = (_offset(at, layout, axes, strides, start) for start in bits.span(layout.registers))
    return bl.concatenate([offset.cast(Element.I64).broadcast(1) for offset in offsets])


def coordinate(at: Position, layout: ThreadLayout, start: int, axis: int) -> tuple[bl.Value, int]:
    """Where in the tensor a thread's element at the register offset `start` lies, as in `linear`."""
    columns = [at.tile.coordinate(step, axis) for step in layout.threads]
    varying, fixed = linear(at.thread, columns, at.tile.coordinate(start, axis))
    return varying + at.origin[axis], fixed


def _offset(
    at: Position, layout: ThreadLayout, axes: Sequence[int], strides: Strides, start: int
) -> bl.Value:
    """In 64 bits. What a thread's elements have in common is summed first, so that it is computed once."""
    common, own = [strides.start], []
    for axis, stride in zip(axes, strides.along_axes, strict=True):
        varying, fixed = coordinate(at, layout, start, axis)
        common.append(index(varying.cast(Element.U32)) * stride)
        own.append(stride * fixed)
    return functools.reduce(operator.add, [*common, *own], index(0))


def _all(conditions: Iterable[bl.Value | bool]) -> bl.Value | bool:
    values = [condition for condition in conditions if condition is not True]
    return functools.reduce(operator.and_, values) if values else True


def linear(thread: bl.Value, columns: Sequence[int], constant: int) -> tuple[bl.Value, int]:
    """`image(columns, thread) ^ constant`, as a value plus a number that an instruction can carry."""
    masks_by_shift: dict[int, int] = defaultdict(int)
    for source, column in enumerate(columns):
        for target in range(column.bit_length()):
            if column >> target & 1:
                masks_by_shift[target - source] |= 1 << source
    varying = bl.constant(0, thread.element)
    for shift, mask in masks_by_shift.items():
        varying ^= (thread & mask) << shift if shift >= 0 else (thread & mask) >> -shift
    touched = functools.reduce(operator.or_, columns, 0)
    return varying ^ (constant & touched), constant & ~touched
