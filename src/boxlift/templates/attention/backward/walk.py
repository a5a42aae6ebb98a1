"""Which tiles of the scores a block visits. Its producer and its consumers each take the same walk."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from boxlift import language as bl
from boxlift.language.control import either
from boxlift.language.tensors.groups import Predicate
from boxlift.templates.attention.backward.plan import BackwardPlan
from boxlift.templates.attention.problem import BATCH, KEY, QUERY, Causal
from boxlift.templates.attention.registers import depending_on, pinned, uniform
from boxlift.templates.attention.transfers import element_at
from boxlift.templates.signature import Parameter


@dataclass(frozen=True)
class Grid:
    """The work that the grid shares. A *slice* is a batch together with the query heads of one block."""

    extents: tuple[bl.Value, ...]
    """The shape of the scores."""
    group: bl.Value
    """How many query heads share a head of k and v."""
    slice_heads: bl.Value
    """How many of those one block sums over."""
    batch_slices: bl.Value
    tiles: bl.Value
    """The blocks of each slice."""
    raster_group: bl.Value
    """So many slices run side by side, longest tiles first. Their streamed operands fit in L2 together."""


@dataclass(frozen=True)
class Step:
    """One tile of the scores."""

    head: bl.Value
    first: bl.Value
    """Where it starts along the streamed axis."""
    stop: bl.Value
    """Where that axis or the mask's block ends, which may be within the tile."""
    owned: tuple[bl.Value | None, bl.Value]
    """The start and the stop of the owned positions that count. None stands for the tile's own start."""
    is_partial: Predicate
    """Whether `mask_mod` applies."""

    def anew(self, value: bl.Value | int) -> bl.Value:
        """The same number, from which nothing can be computed ahead of the step."""
        return depending_on(self.first, value)


class Walk:
    def __init__(self, plan: BackwardPlan, grid: Grid, lists: Sequence[Parameter]) -> None:
        """`lists` has the counts and the indices of the partial blocks, and then those of the full ones."""
        self._plan, self._grid, self._lists = plan, grid, lists
        self.extents = grid.extents
        number = pinned(bl.block_index().cast(bl.u32))
        slices = grid.extents[BATCH].cast(bl.u32) * grid.batch_slices
        raster, number = divmod(number, grid.raster_group * grid.tiles)
        first = raster * grid.raster_group
        tile, within = divmod(number, bl.minimum(slices - first, grid.raster_group))
        if plan.owner == QUERY:
            # Under a causal mask the last queries and the first keys have the most work.
            tile = grid.tiles - 1 - tile
        batch, own = divmod(first + within, grid.batch_slices)
        self.batch, self.slice = batch.cast(bl.i32), own.cast(bl.i32)
        self.first_head = (own * grid.slice_heads).cast(bl.i32)
        self.shared_head = (own * grid.slice_heads // grid.group).cast(bl.i32)
        """The head of k and v."""
        self.start = tile.cast(bl.i32) * plan.config.rows
        """The block's first position along the owned axis."""
        is_shifted = plan.causal is Causal.BOTTOM_RIGHT
        self.diagonal: bl.Value | int = grid.extents[KEY] - grid.extents[QUERY] if is_shifted else 0
        """Under a causal mask, query `i` sees the keys up to `i + diagonal`."""

    def recomputed(self) -> "Walk":
        """The same walk. Working it out again after the loops frees the registers that would hold it."""
        return Walk(self._plan, self._grid, self._lists)

    def steps(self) -> Iterator[Step]:
        """Opens the loops over the tiles that are not wholly masked, and yields once, from within them."""
        plan, extents = self._plan, self.extents
        for head in self._heads():
            if plan.blocks:
                yield from self._listed_steps(head)
                continue
            start: bl.Value | int = 0
            stop = extents[plan.streamed_axis]
            if plan.causal and plan.owner == KEY:
                start = bl.maximum(self.start - self.diagonal, 0)
            elif plan.causal:
                stop = bl.minimum(self.start + plan.config.rows + self.diagonal, stop)
            for first in bl.loop(start, stop, plan.config.step):
                yield Step(head, first, stop, (None, extents[plan.owner]), True)

    def _heads(self) -> Iterator[bl.Value]:
        """A slice ends on a multiple of its size, so the loop needs no register for its end."""
        head, remainder = bl.Variable(self.first_head), bl.Variable(bl.constant(1, bl.u32))
        for _ in bl.while_loop(lambda: remainder.value != 0):
            yield head.value
            head.value += 1
            size = depending_on(head.value, self._grid.slice_heads.cast(bl.i32))
            remainder.value = head.value.cast(bl.u32) % size.cast(bl.u32)

    def _listed_steps(self, head: bl.Value) -> Iterator[Step]:
        plan, blocks = self._plan, self._plan.blocks
        assert blocks is not None
        size, length = blocks.size(plan.streamed_axis), self.extents[plan.streamed_axis]
        owned_size = blocks.size(plan.owner)
        for row, owned in self._block_rows(owned_size):

            def place(counter: bl.Value, row: bl.Value | None = row) -> list[bl.Value]:
                """The coordinates of the row's lists, which take no registers between their uses."""
                batch, own, start = (depending_on(counter, each) for each in (self.batch, head, self.start))
                return [
                    batch,
                    own,
                    start.cast(bl.u32) // owned_size if row is None else depending_on(counter, row),
                ]

            at = place(head)
            partials, *fulls = (uniform(element_at(counts, at).cast(bl.i32)) for counts in self._lists[::2])
            for entry in bl.loop(sum(fulls, partials)):
                is_partial = entry < partials if fulls else True
                index = self._block(place(entry), entry, partials, is_partial)
                # A block that lies outside the scores takes no step.
                count = bl.ceil_div(depending_on(entry, length).cast(bl.u32), size)
                start = bl.minimum(index.cast(bl.u32), count).cast(bl.i32) * size
                stop = bl.minimum(start + size, length)
                for first in bl.loop(start, stop, plan.config.step):
                    yield Step(head, first, stop, owned, is_partial)

    def _block(
        self, at: Sequence[bl.Value], entry: bl.Value, partials: bl.Value, is_partial: Predicate
    ) -> bl.Value:
        """The partial blocks of a row come first, and then the full ones."""
        index = either(
            is_partial,
            lambda: element_at(self._lists[1], (*at, entry)).cast(bl.i32),
            lambda: element_at(self._lists[3], (*at, entry - partials)).cast(bl.i32),
        )
        return uniform(index)

    def _block_rows(self, size: int) -> Iterator[tuple[bl.Value | None, tuple[bl.Value | None, bl.Value]]]:
        """Each row of the mask's blocks that the owned positions meet, with the part of them that it has.

        None stands for the one row that has them all.
        """
        rows, length = self._plan.config.rows, self.extents[self._plan.owner]
        if size % rows == 0:
            yield None, (None, length)
            return
        for row in bl.loop(self.start // size, bl.ceil_div(bl.minimum(self.start + rows, length), size)):
            yield row, (row * size, bl.minimum((row + 1) * size, length))
