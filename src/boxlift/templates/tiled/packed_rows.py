"""Moves a tile of rows that lie back to back between global and shared memory. `packing.py` says why."""

import itertools
import math
from collections.abc import Iterator
from dataclasses import replace

from boxlift import language as bl
from boxlift.language.tensors.block_pointer import BlockPointer
from boxlift.language.tensors.groups import Predicate
from boxlift.language.tiles import flat
from boxlift.language.values import index
from boxlift.layout import BlockShape
from boxlift.templates.tiled.async_copies import start_copy


class PackedRows:
    """One operand's part of a tile. Each plane of it lies in shared memory as it does in global memory."""

    def __init__(self, block: BlockPointer, tile: bl.Tile, threads: int) -> None:
        self._block, self._tile, self._threads, self._vector = block, tile, threads, block.vector
        *self._outer, self._row_axis, self._column_axis = block.strides
        shape, size = tile.layout.shape, tile.element.bytes
        self._rows, self._row = shape[self._row_axis], tile.layout.offset(self._row_axis, 1) // size
        self._plane = tile.layout.footprint_bytes // size // math.prod(shape[a] for a in self._outer)

    @property
    def without_overlap(self) -> bl.Tile:
        """The tile with rows of their true length. Past that, a row of the whole tile runs into the next."""
        shape = (self._row if a == self._column_axis else n for a, n in enumerate(self._tile.shape))
        return replace(self._tile, layout=replace(self._tile.layout, shape=BlockShape(shape)))

    def load(self) -> None:
        """Starts copies that fill each plane's room, with zeros for what is past the plane's last row."""
        memory, size, own = flat(self._tile), self._tile.dtype.bytes, bl.thread_index() * self._vector
        for room, start, count in self._planes():
            target, source = (
                memory.address(_offset(own) + room),
                self._block.array.address(start + _offset(own)),
            )
            for further, fits in self._steps(self._plane):
                available = (count - own) * size - further * size
                with bl.when(fits):
                    start_copy(target, source, further * size, self._vector * size, available)

    def store(self) -> None:
        memory, own = flat(self._tile), bl.thread_index() * self._vector
        for room, start, count in self._planes():
            whole = count & -self._vector
            moves = [
                (own, further, self._vector, whole) for further, _ in self._steps(self._rows * self._row)
            ]
            if self._block.ragged:
                moves.append((whole + bl.thread_index(), 0, 1, count))
            for place, further, width, end in moves:
                with bl.when(end - place > further):
                    vector = memory.load(_offset(place) + (room + further), width)
                    self._block.array.store(start + _offset(place) + further, vector)

    def _planes(self) -> Iterator[tuple[int, bl.Value, bl.Value]]:
        """For each plane, its offset in shared memory and in the tensor, and how many elements it has."""
        block, rows = self._block, self._block.axes[self._row_axis]
        for number, steps in enumerate(itertools.product(*(range(self._tile.shape[a]) for a in self._outer))):
            count = bl.minimum(rows.extent - rows.origin, self._rows) * self._row
            start = _offset(rows.origin) * self._row
            for axis, step in zip(self._outer, steps, strict=True):
                coordinate = block.axes[axis].origin + step
                start += _offset(coordinate) * block.strides[axis]
                count = bl.select(block.axes[axis].extent > coordinate, count, 0)
            yield number * self._plane, start, count

    def _steps(self, length: int) -> Iterator[tuple[int, Predicate]]:
        """How far each of a thread's vectors lies from its first, and whether it lies within `length`."""
        stride = self._threads * self._vector
        for further in range(0, length, stride):
            yield further, further + stride <= length or bl.thread_index() * self._vector < length - further


def _offset(place: bl.Value | int) -> bl.Value:
    return index(place.cast(bl.u32) if isinstance(place, bl.Value) else place)
