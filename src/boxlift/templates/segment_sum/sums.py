"""The kernel that sums sorted tokens: those of whole chunks, or what makes up each row of the table.

A thread has one vector of columns, and a warp's threads have neighbouring ones. Where the plan splits the
tokens, some lanes have the same columns, and add their sums up at the end.
"""

from collections.abc import Callable, Sequence

from boxlift import language as bl
from boxlift.core.elements import Element
from boxlift.core.integers import log2
from boxlift.fusion.expression import ExprBuilder, ScalarExpr
from boxlift.target.limits import WARP_THREADS
from boxlift.templates.segment_sum.matrices import Matrix
from boxlift.templates.segment_sum.plan import SUM_THREADS, SumCounts, SumOperands, SumPlan
from boxlift.templates.segment_sum.values import Source, Values

_MAX_BATCH = 8
_BATCH_REGISTERS = 32
"""The loads that are in flight together may take half of a thread's registers."""
_TOKEN, _ROW = range(2)
"""The columns of `order`."""


class Sums:
    def __init__(
        self,
        plan: SumPlan,
        columns: bl.Value,
        counts: SumCounts[bl.Value],
        operands: SumOperands[Matrix],
        sources: Sequence[Source],
    ) -> None:
        self._plan, self._counts, self._operands = plan, counts, operands
        # A vocabulary's most frequent tokens lie at its two ends. Their rows take longest, so they go first.
        block = bl.block_index()
        block = bl.select(block % 2 == 0, block // 2, counts.blocks - 1 - block // 2)
        lanes, vectors = WARP_THREADS // plan.split, (columns // plan.vector).cast(bl.u64)
        warp = block.cast(bl.u64) * (SUM_THREADS // WARP_THREADS) + bl.warp_index().cast(bl.u64)
        row_group, vector = divmod(warp * lanes + (bl.lane_index() % lanes).cast(bl.u64), vectors)
        self._first_row = row_group.cast(bl.i32) * counts.rows_per_thread
        self._column, self._turn = vector.cast(bl.i32) * plan.vector, bl.lane_index() // lanes
        self._values = Values(plan.expression, sources, self._column, plan.vector)

    def run(self) -> None:
        rows, segments = self._counts.rows, self._operands.segments
        for step in bl.loop(self._counts.rows_per_thread):
            # A thread past the end stays for the shuffles, with nothing to add.
            row = self._first_row + step
            if segments:
                self._sum_row(bl.minimum(row, rows - 1), row < rows, segments)
            else:
                self._sum_chunk(bl.minimum(row, rows - 1), row < rows)

    def _sum_chunk(self, chunk: bl.Value, exists: bl.Value) -> None:
        order, shift = self._operands.order, self._counts.log2_chunk
        start, stop = chunk << shift, (chunk + 1) << shift
        is_whole = exists & (order.load(start, _ROW)[0] == order.load(stop - 1, _ROW)[0])
        total = self._zeros()
        self._add(total, self._values, start, bl.select(is_whole, stop, start), self._token_at)
        self._store(chunk, self._combined(total), is_whole)

    def _sum_row(self, row: bl.Value, exists: bl.Value, segments: Matrix) -> None:
        values, partials, base = self._values, self._operands.partials, self._operands.base
        start, stop = segments.load(row)
        stop, total = bl.select(exists, stop, start), self._zeros()
        if partials:
            shift = self._counts.log2_chunk
            first = ((start - 1) >> shift) + 1
            chunks = bl.maximum((stop >> shift) - first, 0)
            sums = Values(_loading(self._plan.accumulator), [partials], self._column, self._plan.vector)
            self._add(total, sums, first, first + chunks, lambda chunk: chunk)
            gap_start, gap = first << shift, chunks << shift

            def token_outside_chunks(place: bl.Value) -> bl.Value:
                return self._token_at(bl.select(place < gap_start, place, place + gap))

            self._add(total, values, start, stop - gap, token_outside_chunks)
        else:
            self._add(total, values, start, stop, self._token_at)
        result = self._combined(total)
        if self._plan.is_mean:
            result *= 1 / bl.maximum(stop - start, 1).cast(result.dtype)
        if base:
            result += base.load(row, self._column).cast(result.dtype)
        self._store(row, result, exists)

    def _zeros(self) -> bl.Variable[bl.Value]:
        """Only a negative zero leaves every element of a base as it is."""
        accumulator = self._plan.accumulator
        zero = -0.0 if self._operands.base and accumulator.is_float else 0
        return bl.Variable(bl.constant(zero, accumulator).broadcast(self._plan.vector))

    def _token_at(self, place: bl.Value) -> bl.Value:
        return self._operands.order.load(place, _TOKEN)[0]

    def _add(
        self,
        total: bl.Variable[bl.Value],
        values: Values,
        start: bl.Value,
        stop: bl.Value,
        row_at: Callable[[bl.Value], bl.Value],
    ) -> None:
        """Adds this lane's share of the rows that the places from `start` to `stop` name, in their order."""
        split, place = self._plan.split, bl.Variable(start + self._turn)
        largest = min(max(_BATCH_REGISTERS // max(values.registers, 1), 2), _MAX_BATCH)
        with bl.when(place.value < stop):
            for batch in dict.fromkeys([largest, 2, 1]):
                for first in bl.loop(place.value, stop - (batch - 1) * split, batch * split):
                    rows = [row_at(first + step * split) for step in range(batch)]
                    for each in values.at(rows):
                        total.value += each.cast(self._plan.accumulator)
                    place.value = first + batch * split

    def _combined(self, total: bl.Variable[bl.Value]) -> bl.Value:
        value = total.value
        for step in range(log2(self._plan.split)):
            value += bl.shuffle_xor(value, WARP_THREADS >> (step + 1))
        return value

    def _store(self, row: bl.Value, value: bl.Value, condition: bl.Value) -> None:
        with bl.when(condition & (self._turn == 0)):
            self._operands.out.store(row, self._column, value)


def _loading(element: Element) -> ScalarExpr:
    """The expression that is just its one operand."""
    builder = ExprBuilder()
    return builder.finish([builder.operand(0, element)])
