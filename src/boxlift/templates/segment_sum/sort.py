"""A stable counting sort of the tokens by their rows, in one launch whose blocks never communicate.

A block owns every row that is congruent to its number, since the frequent tokens of a vocabulary are
neighbours. It reads all the indices twice, from L2: to count its rows' tokens, and then to place them behind
those of the blocks before it. Each warp takes one stretch of the tokens and has counters of its own.
"""

from collections.abc import Callable, Sequence

from boxlift import language as bl
from boxlift.core.integers import log2
from boxlift.target.limits import MAX_ACCESS_BYTES, WARP_THREADS
from boxlift.templates.segment_sum.matrices import Matrix
from boxlift.templates.segment_sum.plan import SORT_THREADS, SORT_WARPS, SortCounts, SortPlan
from boxlift.templates.segment_sum.values import Source, Values

_LOADS_IN_FLIGHT = 8
_DISTANCES = [1 << step for step in range(log2(WARP_THREADS))]


class CountingSort:
    def __init__(
        self,
        plan: SortPlan,
        extents: Sequence[bl.Value],
        counts: SortCounts[bl.Value],
        operands: Sequence[Matrix],
        sources: Sequence[Source],
    ) -> None:
        self._tokens, self._rows = extents
        self._blocks, self._log2_blocks, self._padding_row = counts
        self._order, self._segments = operands
        self._indices = Values(plan.expression, sources, bl.constant(0, bl.i32), 1)
        self._block_rows = plan.block_rows
        self._counters = bl.shared((SORT_WARPS, plan.block_rows), bl.i32)
        self._block, self._warp, self._lane = bl.block_index(), bl.warp_index(), bl.lane_index()

    def run(self) -> None:
        zeros = bl.constant(0, bl.i32).broadcast(length := MAX_ACCESS_BYTES // bl.i32.bytes)
        for slot in bl.loop(self._lane * length, self._block_rows, WARP_THREADS * length):
            self._counters.store((self._warp, slot), zeros)
        bl.sync_warp()
        earlier = bl.Variable(0)

        def count(token: bl.Value, row: bl.Value, owner: bl.Value) -> None:
            earlier.value += (owner < self._block).cast(bl.i32)
            self._take_places(row, owner == self._block)

        def place(token: bl.Value, row: bl.Value, owner: bl.Value) -> None:
            position = self._take_places(row, owner == self._block)
            # No two padding tokens seem to share a row, so that no chunk of them is summed.
            pair = bl.concatenate([token, bl.select(row == self._padding_row, -1 - token, row)])
            with bl.when(owner == self._block):
                self._order.store(position, 0, pair)

        self._scan(count)
        bl.sync_threads()
        self._counts_to_places(earlier.value)
        bl.sync_threads()
        self._scan(place)

    def _scan(self, visit: Callable[[bl.Value, bl.Value, bl.Value], None]) -> None:
        """Visits this warp's tokens in order, one in each lane, with their rows and those rows' blocks."""
        stretch = bl.ceil_div(self._tokens, SORT_THREADS) * WARP_THREADS
        start, blocks = self._warp * stretch, self._blocks
        stop = bl.minimum(start + stretch, self._tokens)
        for first in bl.loop(start, stop, _LOADS_IN_FLIGHT * WARP_THREADS):
            tokens = [first + step * WARP_THREADS + self._lane for step in range(_LOADS_IN_FLIGHT)]
            loaded = [each[0] for each in self._indices.at([bl.minimum(token, stop - 1) for token in tokens])]
            for token, given in zip(tokens, loaded, strict=True):
                # A bad index has failed its assertion by now. Even so, it must lead nowhere else.
                row = bl.minimum(given.cast(bl.u32), (self._rows - 1).cast(bl.u32)).cast(bl.i32)
                visit(token, row, bl.select(token < stop, row & (blocks - 1), blocks))

    def _take_places(self, row: bl.Value, is_own: bl.Value) -> bl.Value:
        """What an atomic increment of each own row's counter would give, if the lanes went in order."""
        slot = row >> self._log2_blocks
        key = bl.select(is_own, slot, -1)
        peers = bl.inline_ptx("match.any.sync.b32 $0, $1, 0xffffffff;", key, returns=bl.u32)
        rank = _count_bits(peers & ((bl.constant(1, bl.u32) << self._lane.cast(bl.u32)) - 1))
        # The other lanes all read one counter, which costs no bank conflict.
        taken = self._counters[self._warp, bl.maximum(key, 0)]
        bl.sync_warp()
        with bl.when(is_own & (rank == 0)):
            self._counters[self._warp, slot] = taken + _count_bits(peers)
        bl.sync_warp()
        return taken + rank

    def _counts_to_places(self, earlier: bl.Value) -> None:
        """Turns each counter into the place of its first token, and stores the segments.

        `earlier` is how many of this thread's tokens belong to the blocks before this one.
        """
        slots = [bl.thread_index() + first for first in range(0, self._block_rows, SORT_THREADS)]
        own = sum(self._counters[warp, slot] for slot in slots for warp in range(SORT_WARPS))
        assert isinstance(own, bl.Value)
        place = bl.Variable(self._tokens_before(own, earlier))
        for slot in slots:
            start, row = place.value, (slot << self._log2_blocks) + self._block
            for warp in range(SORT_WARPS):
                count = self._counters[warp, slot]
                self._counters[warp, slot] = place.value
                place.value += count
            stop = bl.select(row == self._padding_row, start, place.value)
            with bl.when(row < self._rows):
                self._segments.store(row, 0, bl.concatenate([start, stop]))

    def _tokens_before(self, own: bl.Value, earlier: bl.Value) -> bl.Value:
        """The sum of `own` over the threads before this one, plus that of `earlier` over all threads."""
        lane, through = self._lane, own
        for distance in _DISTANCES:
            through += bl.select(lane >= distance, bl.shuffle(through, distance, "up"), 0)
        totals, by_warp = bl.concatenate([through, _warp_sum(earlier)]), bl.shared((SORT_WARPS, 2), bl.i32)
        with bl.when(lane == WARP_THREADS - 1):
            by_warp.store((self._warp, 0), totals)
        bl.sync_threads()
        its_own, its_earlier = by_warp.load((lane % SORT_WARPS, 0), 2)
        share = bl.select(lane < self._warp, its_own, 0) + bl.select(lane < SORT_WARPS, its_earlier, 0)
        return _warp_sum(share) + through - own


def _warp_sum(value: bl.Value) -> bl.Value:
    for distance in _DISTANCES:
        value += bl.shuffle_xor(value, distance)
    return value


def _count_bits(mask: bl.Value) -> bl.Value:
    count: bl.Value = bl.inline_ptx("popc.b32 $0, $1;", mask, returns=bl.i32, pure=True)
    return count
