"""Plans a segment sum's launches: a counting sort of the tokens, partial sums, and the table's rows.

The sorted tokens are cut into chunks of one length. A chunk that lies within one segment is summed ahead, so
the whole chip shares a frequent row, and no thread adds more than two chunks' tokens and the partial sums.
"""

import math
from dataclasses import dataclass, replace
from typing import Generic, NamedTuple, TypeVar

from boxlift.core.elements import Element
from boxlift.core.integers import ceil_div, log2, next_power_of_2, previous_power_of_2
from boxlift.fusion.buffers import IndexedView, Temporary, View, memory_order, packed
from boxlift.fusion.expression import ScalarExpr, opmath
from boxlift.fusion.nest import Nest
from boxlift.fusion.sizes import ceiling, divisibility, hint
from boxlift.fusion.template_nest import Refused
from boxlift.target import Target
from boxlift.target.limits import WARP_THREADS
from boxlift.templates.accesses import Access
from boxlift.templates.operands import (
    Argument,
    IndexedPointer,
    Operand,
    Pointer,
    Route,
    Transfer,
    with_numbers,
)
from boxlift.templates.segment_sum.match import (
    COLUMN,
    MANY_TOKENS,
    ORDER,
    ROW,
    SEGMENTS,
    TABLE,
    SegmentSumNest,
    TokenSortNest,
)
from boxlift.templates.template import MAX_EXTENT, LaunchPlan, PlannedNest, PlanOptions

SORT_WARPS = 16
SORT_THREADS = SORT_WARPS * WARP_THREADS
SUM_THREADS = 256
_SORT_BLOCKS = 64
"""With so many blocks, a warp's 32 indices seldom hold two different rows of one block."""
_FEW_TOKENS = 256
"""Fewer tokens than this are not worth a launch for partial sums, or several blocks to sort them."""
_SHORT_CHUNK, _LONG_CHUNK = 64, 256
"""Each is near the root of its numbers of tokens, which balances a row's tokens against its partial sums."""
_LONG_SEGMENT = 32
_SPLIT_LANES = 4
"""The lanes that share a long segment. Each row of values is still read in whole lines of 128 bytes."""
_ROWS_PER_THREAD = 4
_MAX_VECTOR = 8

# These two are estimates for an H100, in the bytes that its memory could move in the same time.
_SCAN_COST = 800
"""What a wave of the sort's blocks spends on one token: two steps of 100 cycles for each 512."""
_LIBRARY_SORT_COST = 512 << 20
"""What the dozen launches around PyTorch's radix sort take."""

T = TypeVar("T")


class SortCounts(NamedTuple, Generic[T]):
    blocks: T
    log2_blocks: T
    padding_row: T


class SumCounts(NamedTuple, Generic[T]):
    blocks: T
    log2_chunk: T
    rows: T
    """The rows that the launch stores, which for the partial sums are chunks."""
    rows_per_thread: T


class SumOperands(NamedTuple, Generic[T]):
    order: T
    """For each place in the sorted order, its token and that token's row."""
    out: T
    segments: T | None = None
    """For each row, where its segment starts and ends. Without it the launch stores the partial sums."""
    partials: T | None = None
    base: T | None = None


@dataclass(frozen=True)
class SortPlan:
    block_rows: int
    """The most rows of the table that a block can count."""
    operands: tuple[Transfer, ...]
    """The `order` and the `segments` of `SumOperands`."""
    expression: ScalarExpr
    """Computes a token's row from the `sources`."""
    sources: tuple[Operand, ...]
    target: Target

    name = "counting_sort"


@dataclass(frozen=True)
class SumPlan:
    operands: SumOperands[Transfer]
    expression: ScalarExpr
    """Computes a token's values from the `sources`."""
    sources: tuple[Operand, ...]
    accumulator: Element
    vector: int
    """The columns of a thread."""
    split: int
    """How many lanes of a warp take turns at the tokens of the same row and columns."""
    is_mean: bool
    target: Target

    @property
    def name(self) -> str:
        return "segment_sum" if self.operands.segments else "partial_sums"


class TunableTokenSort:
    library_op = None

    def __init__(self, nest: TokenSortNest, options: PlanOptions) -> None:
        self._nest, self._target = nest, options.target
        if any(size > MAX_EXTENT for size in nest.shape):
            raise Refused(nest.name, f"it has more than {MAX_EXTENT} indices or rows")

    def config_count(self) -> int:
        return 1

    def launches(self, config: int) -> list[LaunchPlan]:
        nest, target, (tokens, rows) = self._nest, self._target, self._nest.shape
        fitting = previous_power_of_2(target.tile_space_bytes // ((SORT_WARPS + 1) * Element.I32.bytes))
        block_rows = min(max(ceiling(rows) // _SORT_BLOCKS, SORT_THREADS), fitting)
        wanted = 1 if tokens < _FEW_TOKENS else min(ceiling(rows), _SORT_BLOCKS)
        blocks = max(next_power_of_2(ceil_div(rows, block_rows)), wanted)
        stores = nest.results[ORDER], nest.results[SEGMENTS]
        cost = (
            ceil_div(blocks, target.multiprocessors) * tokens * _SCAN_COST + 2 * nest.results[SEGMENTS].bytes
        )
        if cost > _LIBRARY_SORT_COST + (tokens + rows) * nest.row_bytes:
            raise Refused(
                nest.name, "it has so many indices or rows for its width that PyTorch's radix sort is faster"
            )
        arguments, sources = (
            [_by_pointer(view, 2, is_store=True) for view in stores],
            _sources(nest.tokens, 1),
        )
        operands = tuple(each.operand for each in sources)
        plan = SortPlan(
            block_rows, tuple(map(_transfer, arguments)), nest.tokens.expression, operands, target
        )
        counts = SortCounts(blocks, log2(blocks), nest.op.padding_row)
        return [LaunchPlan(plan, (PlannedNest(nest, (*arguments, *sources), counts),))]


class TunableSegmentSum:
    library_op = None

    def __init__(self, nest: SegmentSumNest, options: PlanOptions) -> None:
        self._nest, self._target = nest, options.target
        tokens, _, columns = nest.shape
        if columns > MAX_EXTENT:
            raise Refused(nest.name, f"it has more than {MAX_EXTENT} columns")
        self._chunk = _SHORT_CHUNK if tokens <= MANY_TOKENS else _LONG_CHUNK

    def config_count(self) -> int:
        return 1

    def launches(self, config: int) -> list[LaunchPlan]:
        nest, op, (tokens, rows, columns) = self._nest, self._nest.op, self._nest.shape
        table = packed(nest.results[TABLE].buffer, op.values.element, (rows, columns), range(2))
        operands = SumOperands(op.order, table, op.segments, base=op.base)
        loaded = (view for view in nest.tokens.loads if view.strides[COLUMN])
        accesses = (Access.of(nest.tokens, view, is_store=False) for view in loaded)
        widths = [
            *map(_widest_vector, filter(None, (table, op.base))),
            *(each.max_vector for each in accesses),
        ]
        vector, split = math.gcd(_MAX_VECTOR, *widths), _SPLIT_LANES if tokens >= _LONG_SEGMENT * rows else 1
        if tokens < _FEW_TOKENS:
            return [self._sum(operands, vector, split)]
        shape, element = (tokens // self._chunk, columns), _accumulator(table.element)
        partials = packed(
            Temporary(f"{nest.name}_partials", element, (math.prod(shape),)), element, shape, range(2)
        )
        return [
            self._sum(SumOperands(op.order, partials), vector, _SPLIT_LANES),
            self._sum(operands._replace(partials=partials), vector, split),
        ]

    def _sum(self, operands: SumOperands[View], vector: int, split: int) -> LaunchPlan:
        """One launch of the summing kernel."""
        op, values, out = self._nest.op, self._nest.tokens, operands.out
        lengths = {"order": 1, "segments": 2}
        views: dict[str, View] = {role: view for role, view in operands._asdict().items() if view}
        arguments = {
            role: _by_pointer(view, lengths.get(role, vector), is_store=view is out)
            for role, view in views.items()
        }
        sources = _sources(values, vector)
        plan = SumPlan(
            SumOperands(**{role: _transfer(each) for role, each in arguments.items()}),
            values.expression,
            tuple(each.operand for each in sources),
            _accumulator(op.values.element),
            vector,
            split,
            op.is_mean and operands.segments is not None,
            self._target,
        )
        # These are touched only where indices repeat, which a view with no loops tells the count of bytes.
        for_repeats = [operands.partials] if operands.segments else [out, *values.loads]
        touched = {
            view: IndexedView.of(view.footprint, 0) if view in for_repeats else view
            for view in (*views.values(), *values.loads)
        }
        store = touched.pop(out)
        nest = replace(self._nest, operands=tuple(touched.values()), stores=(store,))
        planned = PlannedNest(nest, (*arguments.values(), *sources), self._sum_counts(plan, out))
        return LaunchPlan(plan, (planned,))

    def _sum_counts(self, plan: SumPlan, out: View) -> SumCounts[int]:
        rows, vectors = out.shape[ROW], out.shape[COLUMN] // plan.vector
        # Most rows of a large table are empty, and a block that stored only one each would be over too soon.
        resident = self._target.multiprocessors * self._target.multiprocessor_threads
        is_large = plan.split == 1 and hint(rows) * hint(vectors) >= _ROWS_PER_THREAD * resident
        rows_per_thread = _ROWS_PER_THREAD if is_large else 1
        blocks = ceil_div(ceil_div(rows, rows_per_thread) * vectors * plan.split, SUM_THREADS)
        return SumCounts(blocks, log2(self._chunk), rows, rows_per_thread)


def _accumulator(element: Element) -> Element:
    return opmath(element) if element.is_float or element.bytes >= Element.I32.bytes else Element.I32


def _widest_vector(matrix: View) -> int:
    access = Access(matrix, False, memory_order(matrix), False)
    return (
        math.gcd(access.max_vector, divisibility(matrix.shape[COLUMN])) if COLUMN in access.axes[-1:] else 1
    )


def _sources(tokens: Nest, vector: int) -> list[Argument]:
    """An argument for each operand of the nest that computes the tokens' rows."""
    loads = (_by_pointer(view, vector if view.strides[COLUMN] else 1, nest=tokens) for view in tokens.loads)
    return list(with_numbers(tokens, tokens.operands, loads))


def _by_pointer(view: View, vector: int, *, is_store: bool = False, nest: Nest | None = None) -> Argument:
    """An indexed view comes with the `nest` that computes its indices."""
    axes = memory_order(view)
    access = Access.of(nest, view, is_store=is_store) if nest else Access(view, is_store, axes, False)
    unit_stride = bool(axes) and view.strides[axes[-1]] == 1
    if isinstance(view, IndexedView):
        indexed = IndexedPointer(unit_stride, vector, strided_axes=axes, index_count=len(view.indexed_shape))
        transfer = Transfer(view.element, access.axes, Route.INDEXED, indexed)
    else:
        transfer = Transfer(view.element, axes, Route.DIRECT, Pointer(unit_stride, vector))
    return Argument(transfer, access, "each thread picks its own rows")


def _transfer(argument: Argument) -> Transfer:
    assert isinstance(argument.operand, Transfer)
    return argument.operand
