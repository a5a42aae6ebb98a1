"""Rewrites "store this view of a derived buffer" as loop nests that read only stored memory.

A view's offset and strides are each decomposed into coordinates of its buffer's dense layout. That gives
the buffer's index as an affine function of the loop indices, and so the strides of everything that the
buffer is made from. Where a coordinate would run past its extent, as in a reshape of a permuted view, a
loop is split in two nested ones. Where the index crosses from one inserted slice into another, the nest is
cut into two nests. No index is ever divided at run time.

A gather reads its source through a view with more axes than the nest has loops, one for each computed
index. These pass through elementwise work like any other, so only the elements that are picked are computed.
"""

import math
from collections.abc import Callable, Container, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from boxlift.fusion.buffers import (
    IOTA,
    Buffer,
    Computed,
    Derived,
    Gathered,
    IndexedView,
    InsertedSlice,
    Reduced,
    Scalar,
    SliceInsertion,
    View,
    coalesce,
    dense_strides,
    memory_order,
    packed,
    whole,
)
from boxlift.fusion.expression import Expr, ScalarExpr
from boxlift.fusion.nest import MAX_OPERANDS, Nest, NestBuilder
from boxlift.fusion.sizes import DynamicSize

MAX_PIECES = 64
"""A consumer is cut into at most this many nests before the slice insertion is stored instead."""
MAX_REPEATED_NODES = 256
"""How much code the second and later gathers of one buffer may take to compute it again. Past that it is
stored, or a chain of poolings, or of steps such as `p = p[p]`, would grow exponentially."""


@dataclass
class NeedsStoring(Exception):
    """A buffer has to exist in memory: no strides express how it is read, or the nest would not fit."""

    buffer: Derived


@dataclass
class _SplitLoop(Exception):
    """Asks to try again with one loop split into an outer and an inner one."""

    axis: int
    inner_size: int


@dataclass
class _AddLoops(Exception):
    """Asks to try again with more loops, of these sizes, for a reduction to run in."""

    sizes: Sequence[int]
    buffer: Derived


@dataclass
class _CutLoop(Exception):
    """Asks to try again with two nests, one for each side of `position` in a loop."""

    axis: int
    position: int
    buffer: SliceInsertion


@dataclass(frozen=True)
class _AffineIndex:
    """One coordinate of a buffer: `start` plus each loop index times its step."""

    start: int
    steps: tuple[int, ...]
    last: int

    @property
    def outermost_axis(self) -> int:
        return max(range(len(self.steps)), key=self.steps.__getitem__)


class _Span(NamedTuple):
    """The coordinates that a slice covers on one axis. A `range` would pin dynamic sizes."""

    start: int
    stop: int
    step: int


def inline(
    value: View,
    destination: View,
    stored: Container[Buffer],
    fits: Callable[[Nest], bool],
    indices: Sequence[View] = (),
) -> Iterator[Nest]:
    """Yields nests that together write `value` to `destination`. They load only inputs and `stored` buffers.

    An indexed destination comes with its `indices`.
    Raises `NeedsStoring` if one more buffer has to be stored first, or if `fits` refuses a nest.
    """
    pending, pieces = [[value, destination, *indices]], 1
    while pending:
        views = pending.pop()
        inliner = _Inliner(stored, destination.buffer)
        try:
            nest = inliner.nest(*views)
        except _SplitLoop as split:
            pending.append([view.split(split.axis, split.inner_size) for view in views])
        except _AddLoops as extension:
            if indices:
                # An indexed store is made at every point of the loops, and not once for each row.
                raise NeedsStoring(extension.buffer) from None
            for size in extension.sizes:
                views = [view.unsqueeze(len(view.shape), size) for view in views]
            pending.append(views)
        except _CutLoop as cut:
            pieces += cut.buffer is not destination.buffer
            if pieces > MAX_PIECES:
                raise NeedsStoring(cut.buffer) from None
            for start, size in (cut.position, views[0].shape[cut.axis] - cut.position), (0, cut.position):
                pending.append([view.narrow(cut.axis, start, size) for view in views])
        else:
            if not fits(nest):
                raise NeedsStoring(inliner.reductions[0])
            yield nest


def relocated(view: View, home: View) -> View | None:
    """A view of a derived buffer whose elements lie in `home` instead. None if no strides express that."""
    assert isinstance(view.buffer, Derived)
    own, footprint = whole(view.buffer), view.footprint.broadcast(view.footprint.shape)
    layout, home = coalesce(own, [own, home])
    try:
        moved = _compose(home, _indices(view.buffer, layout, footprint), footprint.shape)
    except (NeedsStoring, _SplitLoop):
        return None
    moved = replace(moved, element=view.element)
    if isinstance(view, IndexedView):
        return IndexedView.of(moved, len(view.shape), accumulates=view.accumulates)
    return moved


_Indices = tuple[Expr, ...]
"""The position along each of a view's last axes, which follow no loop."""


class _Inliner:
    def __init__(self, stored: Container[Buffer], being_written: Buffer) -> None:
        self._stored = stored
        self._being_written = being_written
        self._builder = NestBuilder()
        self._values: dict[tuple[View, _Indices], Expr] = {}
        self._operands: dict[Expr, frozenset[int]] = {}
        self._repeated_nodes: dict[Buffer, int] = {}
        self._is_repeating = False
        self._reduced: list[int] = []
        self.reductions: list[Reduced] = []
        """The reductions that have been inlined, innermost first."""

    def nest(self, source: View, target: View, *indices: View) -> Nest:
        nest = self._builder.finish(
            [self._read(view) for view in (source, *indices)], [target], self._reduced
        )
        for loop in () if indices else _broadcast_loops(target):
            if loop not in self._reduced:
                # This loop was added for a reduction that a cut has left in another nest.
                nest = nest.narrow(loop, 0, 1)
        return nest

    def _read(self, view: View, picked: _Indices = ()) -> Expr:
        view, rank = view.broadcast(view.shape), len(view.shape) - len(picked)
        if picked:
            moving = [axis for axis in range(rank, len(view.shape)) if view.strides[axis]]
            view, picked = view.take([*range(rank), *moving]), tuple(picked[axis - rank] for axis in moving)
        if (view, picked) not in self._values:
            try:
                value = self._evaluate(view, picked)
            except (_SplitLoop, _CutLoop) as change:
                if change.axis < rank or not isinstance(view.buffer, Derived):
                    raise
                raise NeedsStoring(view.buffer) from None
            self._values[view, picked] = value.bitcast(view.element)
            self._operands[self._values[view, picked]] = self._operands[value]
        return self._values[view, picked]

    def _evaluate(self, view: View, picked: _Indices) -> Expr:
        buffer = view.buffer
        if not isinstance(buffer, Derived) or (buffer in self._stored and buffer is not self._being_written):
            return self._indexed_load(view, picked) if picked else self._operand(view)
        if isinstance(buffer, Computed):
            return self._compute(buffer, view, picked)
        if isinstance(buffer, Gathered):
            return self._gather(buffer, view, picked)
        if isinstance(buffer, SliceInsertion):
            return self._read(_inserted_source(buffer, view), picked)
        if picked or not isinstance(buffer, Reduced):
            raise NeedsStoring(buffer)
        return self._reduce(buffer, view)

    def _indexed_load(self, view: View, picked: _Indices) -> Expr:
        rank = len(view.shape) - len(picked)
        if view.buffer is IOTA:
            value = operand = self._operand(view.take(range(rank)))
            for index, stride in zip(picked, view.strides[rank:], strict=True):
                step: Expr | int = stride
                if isinstance(stride, DynamicSize):
                    # A stride that changes is an operand, so that it does not change the kernel.
                    step = self._operand(
                        View(IOTA, view.element, (), (), stride).broadcast(view.shape[:rank])
                    )
                value += index.cast(view.element) * step
        else:
            operand = self._operand(IndexedView.of(view, rank))
            value = operand.load(picked)
        self._operands[value] = self._operands[operand].union(*(self._operands[index] for index in picked))
        return value

    def _gather(self, buffer: Gathered, view: View, picked: _Indices) -> Expr:
        own, rank, source = whole(buffer), len(buffer.shape), buffer.source
        layout, *views = coalesce(own, [own, source.take(range(rank)), *buffer.indices])
        coordinates = _indices(buffer, layout, view)
        table, *views = (_compose(each, coordinates, view.shape) for each in views)
        indices = [self._read(each, picked) for each in views]
        shape, strides = table.shape + source.shape[rank:], table.strides + source.strides[rank:]
        value = self._read_table(replace(table, shape=shape, strides=strides), (*picked, *indices))
        operands = self._operands[value].union(*(self._operands[index] for index in indices))
        if len(operands) >= MAX_OPERANDS:
            derived = (each.buffer for each in (source, *buffer.indices) if each.buffer not in self._stored)
            if widest := next((each for each in derived if isinstance(each, Derived)), None):
                raise NeedsStoring(widest)
        so_far = ScalarExpr(tuple(self._builder.expression.nodes), ())
        used = so_far.needed_for([value.position])
        for index in indices:
            if index.position not in used:
                # The source is the same all along this axis, but the index's own assertions have to stay.
                value = value.asserting(index.equals(index), "")
        self._operands[value] = operands
        return value

    def _read_table(self, table: View, picked: _Indices) -> Expr:
        """Reads a gather's source. Of nested gathers that repeat work, only the outermost is counted."""
        buffer, nodes = table.buffer, self._builder.expression.nodes
        if self._is_repeating or not isinstance(buffer, Derived) or buffer in self._stored:
            return self._read(table, picked)
        if buffer not in self._repeated_nodes:
            self._repeated_nodes[buffer] = 0
            return self._read(table, picked)
        known, self._is_repeating = len(nodes), True
        value = self._read(table, picked)
        self._is_repeating = False
        self._repeated_nodes[buffer] += len(nodes) - known
        if self._repeated_nodes[buffer] > MAX_REPEATED_NODES:
            raise NeedsStoring(buffer)
        return value

    def _reduce(self, buffer: Reduced, view: View) -> Expr:
        """Inlines a reduction. The loops along which `view` is broadcast become its reduced loops.

        Loops that walk half of a row, as those of a rotary embedding do, combine both halves at each index.
        """
        source = buffer.source
        reduced = [axis for axis, size in enumerate(source.shape) if size != buffer.shape[axis]]
        length = math.prod(source.shape[axis] for axis in reduced)
        loops = _broadcast_loops(view)
        if not loops and not self._reduced:
            raise _AddLoops([source.shape[axis] for axis in reduced], buffer)
        walked = math.prod(view.shape[loop] for loop in loops)
        if self._reduced not in ([], loops) or length not in (walked, 2 * walked):
            raise NeedsStoring(buffer)
        self._reduced = loops

        # Think of the source as laid out row after row, in the order of the result.
        rows = packed(buffer, buffer.element, source.shape, [*memory_order(whole(buffer)), *reduced])
        in_row = dense_strides(view.shape, loops)
        strides = tuple(stride * length + step for stride, step in zip(view.strides, in_row, strict=True))
        layout, source = coalesce(rows, [rows, source])

        def read_from(start: int) -> Expr:
            part = replace(view, strides=strides, offset=view.offset * length + start)
            return self._read(_compose(source, _indices(buffer, layout, part), view.shape))

        try:
            first, *second = map(read_from, [0] if walked == length else [0, walked])
        except _CutLoop as cut:
            raise NeedsStoring(cut.buffer) if cut.axis in loops else cut from None
        self.reductions.append(buffer)
        result = (first.apply(buffer.op.combiner, *second) if second else first).apply(buffer.op)
        self._operands[result] = self._operands[first].union(*map(self._operands.__getitem__, second))
        return result

    def _operand(self, operand: View | Scalar) -> Expr:
        value = self._builder.operand(operand)
        self._operands[value] = frozenset([value.position])
        return value

    def _compute(self, buffer: Computed, view: View, picked: _Indices) -> Expr:
        own = whole(buffer)
        layout, *views = coalesce(own, [own, *(op for op in buffer.operands if isinstance(op, View))])
        indices = _indices(buffer, layout, view)
        loaded = (self._read(_compose(operand, indices, view.shape), picked) for operand in views)
        values = [next(loaded) if isinstance(op, View) else self._operand(op) for op in buffer.operands]
        operands = frozenset[int]().union(*(self._operands[value] for value in values))
        if len(operands) >= MAX_OPERANDS:
            needs = {
                op: len(self._operands[value]) for op, value in zip(buffer.operands, values, strict=True)
            }
            widest = max(needs, key=needs.__getitem__)
            assert isinstance(widest, View) and isinstance(widest.buffer, Derived)
            raise NeedsStoring(widest.buffer)
        (result,) = self._builder.expression.inline(buffer.expression, values.__getitem__)
        self._operands[result] = operands
        return result


def _broadcast_loops(view: View) -> list[int]:
    return [loop for loop, size in enumerate(view.shape) if size > 1 and not view.strides[loop]]


def _indices(buffer: Derived, layout: View, view: View) -> list[_AffineIndex]:
    """Each coordinate of the dense `layout`, as `view` walks through it."""
    order = memory_order(layout)

    def coordinates(position: int) -> list[int]:
        found = [0] * len(layout.shape)
        for axis in order:
            found[axis], position = divmod(position, layout.strides[axis])
        return found

    steps_by_loop = [coordinates(stride) for stride in view.strides]
    indices = []
    for axis, start in enumerate(coordinates(view.offset)):
        steps = tuple(loop_steps[axis] for loop_steps in steps_by_loop)
        reach = sum(step * (size - 1) for step, size in zip(steps, view.shape, strict=True))
        indices.append(_AffineIndex(start, steps, start + reach))
    for axis in reversed(order):
        index = indices[axis]
        if index.last >= layout.shape[axis]:
            loop = index.outermost_axis
            period, uneven = divmod(layout.shape[axis], index.steps[loop])
            if uneven or not 1 < period < view.shape[loop] or view.shape[loop] % period:
                raise NeedsStoring(buffer)
            raise _SplitLoop(loop, period)
    return indices


def _compose(operand: View, indices: Sequence[_AffineIndex], shape: tuple[int, ...]) -> View:
    """`operand` at `indices`, as a view with the shape of the loops."""
    pairs = list(zip(indices, operand.strides, strict=True))
    strides = tuple(sum(index.steps[loop] * stride for index, stride in pairs) for loop in range(len(shape)))
    offset = operand.offset + sum(index.start * stride for index, stride in pairs)
    return replace(operand, shape=shape, strides=strides, offset=offset)


def _inserted_source(buffer: SliceInsertion, view: View) -> View:
    indices = _indices(buffer, whole(buffer), view)
    for inserted in reversed(buffer.slices):
        if (inside := _within(buffer, inserted, indices, view.shape)) is not None:
            return _compose(inserted.source, inside, view.shape)
    raise AssertionError(f"the slices of {buffer.name} leave a gap")


def _within(
    buffer: SliceInsertion, inserted: InsertedSlice, indices: Sequence[_AffineIndex], shape: tuple[int, ...]
) -> list[_AffineIndex] | None:
    """`indices` in the slice's own coordinates if they all lie in it, and None if none does."""
    spans = [
        _Span(start, start + (size - 1) * step + 1, step if size > 1 else 1)
        for start, size, step in zip(inserted.start, inserted.source.shape, inserted.step, strict=True)
    ]
    pairs = list(zip(indices, spans, strict=True))
    if 0 in inserted.source.shape or any(i.last < span.start or i.start >= span.stop for i, span in pairs):
        return None
    inside = []
    for index, span in pairs:
        # Within a step of its ends a strided slice has only gaps, so a loop may run on through those.
        for edge, reach in (span.start, 1 - span.step), (span.stop, span.step - 1):
            if index.start < edge + reach <= index.last:
                raise _cut_at(buffer, index, edge + reach, shape)
        if not _on_lattice(buffer, index, span, shape):
            return None
        steps = tuple(step // span.step for step in index.steps)
        first, last = ((end - span.start) // span.step for end in (index.start, index.last))
        inside.append(_AffineIndex(first, steps, last))
    return inside


def _cut_at(buffer: SliceInsertion, index: _AffineIndex, edge: int, shape: tuple[int, ...]) -> Exception:
    """The cut of the outermost loop of `index`, at the point where `index` reaches `edge`."""
    loop = index.outermost_axis
    step = index.steps[loop]
    inner_last = index.last - step * (shape[loop] - 1)
    position = -((inner_last - edge) // step)
    # At 0 the edge runs through the first slice: set that slice apart, and an inner loop is cut next.
    return _CutLoop(loop, max(position, 1), buffer)


def _on_lattice(buffer: SliceInsertion, index: _AffineIndex, span: _Span, shape: tuple[int, ...]) -> bool:
    """Whether an index that stays between a slice's edges always hits it, or never does."""
    drifting = [loop for loop, step in enumerate(index.steps) if step % span.step]
    if not drifting:
        return not (index.start - span.start) % span.step
    loop = drifting[0]
    size = shape[loop]
    if len(drifting) > 1 or index.steps[loop] != 1:
        raise _CutLoop(loop, size // 2, buffer) if size <= span.step else NeedsStoring(buffer)
    if size > span.step:
        raise (
            _CutLoop(loop, size - size % span.step, buffer)
            if size % span.step
            else _SplitLoop(loop, span.step)
        )
    first_hit = (span.start - index.start) % span.step
    if first_hit >= size:
        return False
    raise _CutLoop(loop, max(first_hit, 1), buffer)
