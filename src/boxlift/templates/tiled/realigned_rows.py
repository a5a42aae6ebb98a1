"""Moves a tile of misaligned rows between global memory, shared memory and registers. See `realignment.py`.

A *position* in a row counts elements from the start of the sector in which the tile's part of the row begins.
"""

from collections.abc import Iterator
from dataclasses import dataclass

from xdsl.dialects.builtin import i32

from boxlift import language as bl
from boxlift.core.integers import log2
from boxlift.language.assembly import inline_asm
from boxlift.language.control import either
from boxlift.language.tensors.block_pointer import BlockPointer, masked_load
from boxlift.language.tensors.groups import Predicate, all_of, coordinate, in_shape, is_writer
from boxlift.language.tensors.registers import Accesses, joined
from boxlift.language.tiles import flat
from boxlift.language.values import concatenate, index
from boxlift.layout import LinearLayout
from boxlift.target import limits
from boxlift.templates.operands import RealignedPointer
from boxlift.templates.tiled.async_copies import start_copy

_WORD_BYTES = bl.u32.bytes


@dataclass(frozen=True)
class _Row:
    """The row that a thread works on in one of its accesses, and the thread's column there."""

    start: bl.Value
    """The offset in the array at which the tile's part of the row begins."""
    room: bl.Value | int
    """With `room_further`, the offset of the row's room in the tile."""
    room_further: int
    first: bl.Value
    end: bl.Value
    """With `first`, the positions of the elements that the tile and the tensor both have. It is 0 for a row
    that the tensor does not have."""
    column: bl.Value
    further: int
    """A constant to add to `column`, which an instruction can carry."""
    reach: int
    """The largest sum of those two in any thread."""
    is_in_tile: Predicate

    def in_global(self, position: bl.Value) -> bl.Value:
        return self.start + index(position - self.first)

    def in_shared(self, place: bl.Value, further: int = 0) -> bl.Value:
        return _offset(place + self.room, self.room_further + further)


@dataclass(frozen=True)
class RealignedRows:
    """One operand's part of a tile.

    In shared memory a row is shifted by less than a vector, so that the vectors of global memory stay whole.
    A thread's own vector may then straddle two of those, and is put together from both. A result whose
    vectors would straddle is written unshifted, and the vectors for global memory are put together instead.
    """

    _block: BlockPointer
    _tile: bl.Tile
    _pointer: RealignedPointer
    _threads: int

    def load(self) -> bl.Value:
        """Starts copying the vectors, with zeros past the tensor's end. Gives the heads, for `deposit`."""
        array, memory, size = self._block.array, flat(self._tile), self._tile.dtype.bytes

        def load_heads() -> bl.Value:
            heads = []
            for row in self._rows(self._edge_layout, 1):
                head = row.column + row.further
                mask = all_of([row.is_in_tile, head >= row.first, head < row.end])
                heads.append(masked_load(array, row.in_global(head), 1, mask, self._block.axes[0].extent))
            return joined(heads)

        none = bl.constant(0, array.dtype).broadcast(len(self._edge_layout.indices))
        heads = either(is_writer(self._edge_layout), load_heads, lambda: none)
        with bl.when(is_writer(self._layout)):
            for row in self._rows(self._layout, self._vector):
                position = row.column + self._sector
                target = memory.address(row.in_shared(self._shifted(row) + position))
                source, further = array.address(row.in_global(position)), row.further * size
                # Copies that no end can cut short share one size, which is 0 for a missing row.
                is_whole = row.reach + self._sector + self._vector <= self._block.axes[self._inner].inside
                available = row.end * size if is_whole else (row.end - position) * size - further
                with bl.when(row.is_in_tile):
                    start_copy(target, source, further, self._vector * size, available)
        return heads

    def deposit(self, heads: bl.Value) -> None:
        memory = flat(self._tile)
        with bl.when(is_writer(self._edge_layout)):
            for row, element in zip(self._rows(self._edge_layout, 1), heads, strict=True):
                with bl.when(row.is_in_tile):
                    memory.store(row.in_shared(self._shifted(row) + row.column, row.further), element)

    def read(self, layout: LinearLayout) -> bl.Value:
        """This thread's elements of a tile that was deposited."""
        accesses = self._accesses(layout)
        vectors = [
            self._read(row, row.first & self._vector - 1, self._vector, accesses.width)
            for row in self._rows(layout, accesses.width)
        ]
        return accesses.join(vectors)

    def write(self, layout: LinearLayout, values: bl.Value) -> None:
        """Writes this thread's elements to shared memory, for `store`."""
        memory, accesses = flat(self._tile), self._accesses(layout)
        with bl.when(is_writer(layout)):
            for row, vector in zip(self._rows(layout, accesses.width), accesses.split(values), strict=True):
                with bl.when(row.is_in_tile):
                    memory.store(
                        row.in_shared(self._written(row) + row.first + row.column, row.further), vector
                    )

    def store(self) -> None:
        """Moves what all threads have written to global memory."""
        array, memory, sector = self._block.array, flat(self._tile), self._sector
        with bl.when(is_writer(self._layout)):
            for row in self._rows(self._layout, self._vector):
                to_tail = (row.end & -sector) - row.column
                with bl.when(all_of([row.is_in_tile, to_tail > row.further + sector])):
                    vector = self._read(row, self._written(row), sector, self._vector)
                    array.store(row.in_global(row.column) + (row.further + sector), vector)
        with bl.when(is_writer(self._edge_layout)):
            for row in self._rows(self._edge_layout, 1):
                head = row.column + row.further
                # The head's sector never counts as whole, so the tail lies past it.
                tail = head + bl.maximum(row.end & -sector, sector)
                for position, has_begun in (head, head >= row.first), (tail, True):
                    with bl.when(all_of([row.is_in_tile, has_begun, position < row.end])):
                        element = memory.load(row.in_shared(self._written(row) + position), 1)
                        array.store(row.in_global(position), element)

    @property
    def _vector(self) -> int:
        return self._pointer.vector

    @property
    def _sector(self) -> int:
        return limits.SECTOR_BYTES // self._tile.dtype.bytes

    @property
    def _inner(self) -> int:
        return next(reversed(self._block.strides))

    @property
    def _layout(self) -> LinearLayout:
        assert self._pointer.layout is not None
        return self._pointer.layout.replicated(self._threads)

    @property
    def _edge_layout(self) -> LinearLayout:
        assert self._pointer.edge_layout is not None
        return self._pointer.edge_layout.replicated(self._threads)

    def _shifted(self, row: _Row) -> bl.Value:
        """Where position 0 lies in the room of a row that is shifted. It is a multiple of a vector."""
        return self._vector - (row.first & self._vector)

    def _written(self, row: _Row) -> bl.Value:
        """Where position 0 lies in the room of a result's row."""
        return 2 * self._vector - row.first if self._pointer.straddles else self._shifted(row)

    def _read(self, row: _Row, shift: bl.Value, further: int, width: int) -> bl.Value:
        """The `width` elements that lie `shift + further` past the thread's column in the row's room."""
        memory = flat(self._tile)

        def load(start: bl.Value) -> bl.Value:
            return memory.load(row.in_shared(start + row.column, row.further + further), width)

        if not self._pointer.straddles or width == 1:
            return load(shift)
        return _funnel_shift(load(shift & -width), load(shift + (width - 1) & -width), shift)

    def _accesses(self, layout: LinearLayout) -> Accesses:
        """A funnel shift works on words, so a vector of less than one goes element by element."""
        accesses = self._block.accesses(layout)
        return accesses if accesses.width * self._tile.dtype.bytes >= _WORD_BYTES else Accesses(layout, [])

    def _rows(self, layout: LinearLayout, width: int) -> Iterator[_Row]:
        """For each of this thread's accesses of `width` elements."""
        block, inner, size = self._block, self._inner, self._tile.dtype.bytes
        along, extent = block.axes[inner], block.shape[inner]
        length = extent if along.inside >= extent else bl.minimum(along.extent - along.origin, extent)
        for register in Accesses(layout, layout.shape.bits(inner)[: log2(width)]).starts:
            start = _offset(along.origin) + block.start
            low_bits = (block.array.address(0) >> log2(size)).cast(bl.i32) + start.cast(bl.i32)
            room: bl.Value | int = 0
            room_further, exists = 0, []
            for axis in list(block.strides)[:-1]:
                varying, fixed = coordinate(layout, register, axis)
                stride, row = index(block.strides[axis]), varying + block.axes[axis].origin
                start = start + _offset(row) * stride + stride * fixed
                # Rows that lie a sector's elements apart have the same position, which is then computed once.
                low_bits = low_bits + (row + fixed % self._sector) * stride.cast(bl.i32)
                pitch = self._tile.layout.offset(axis, 1) // size
                room, room_further = room + varying * pitch, room_further + fixed * pitch
                exists.append(block.axes[axis].contains(layout, register, axis))
            first, has_row = low_bits & self._sector - 1, all_of(exists)
            end = first + length if has_row is True else bl.select(has_row, first + length, 0)
            column, further = coordinate(layout, register, inner)
            reach, is_in_tile = layout.reach(register, inner), in_shape(layout, register, layout.shape)
            yield _Row(start, room, room_further, first, end, column, further, reach, is_in_tile)


def _offset(place: bl.Value | int, further: int = 0) -> bl.Value:
    return index(place.cast(bl.u32) if isinstance(place, bl.Value) else place) + further


def _funnel_shift(low: bl.Value, high: bl.Value, count: bl.Value) -> bl.Value:
    """One vector's worth of two that lie end to end, from the element `count` modulo their length on."""
    size, words = low.dtype.bytes, [word for vector in (low, high) for word in vector.bitcast(bl.u32)]
    wanted, count_bytes = len(words) // 2, count * size
    step = wanted // 2
    while step * _WORD_BYTES >= max(size, _WORD_BYTES):
        moves = count_bytes & step * _WORD_BYTES != 0
        words = [bl.select(moves, words[i + step], words[i]) for i in range(wanted + step)]
        step //= 2
    if size < _WORD_BYTES:
        pairs = ([words[i].ssa, words[i + 1].ssa, (count_bytes * 8).ssa] for i in range(wanted))
        shifted = (inline_asm("shf.r.wrap.b32 $0, $1, $2, $3;", each, [i32], is_pure=True) for each in pairs)
        words = [bl.Value(word, bl.u32) for (word,) in shifted]
    return concatenate(words[:wanted]).bitcast(low.dtype)
