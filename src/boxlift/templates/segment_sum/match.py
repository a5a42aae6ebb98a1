"""The ops that mark a segment sum and its sort among the buffers, and the nests that stand for them."""

from abc import abstractmethod
from collections.abc import Collection
from dataclasses import dataclass, field, replace
from typing import ClassVar, Self, cast

from boxlift.fusion.buffers import (
    Buffer,
    Derived,
    IndexedView,
    OpResult,
    Reduced,
    TemplateOp,
    View,
    packed,
)
from boxlift.fusion.expression import ScalarExpr
from boxlift.fusion.inlining import NeedsStoring, inline
from boxlift.fusion.nest import Nest
from boxlift.fusion.sizes import hint
from boxlift.fusion.template_nest import OpNest, OpT, results_of
from boxlift.target.limits import SECTOR_BYTES

TABLE, ORDER, SEGMENTS = "table", "order", "segments"
"""The roles of the results. The memory of each is a row-major matrix."""
ROW, COLUMN = range(2)
MANY_TOKENS = 1 << 16
_MAX_INDEX_COST = 16
"""Enough to wrap an index and assert its bounds."""
_MAX_FUSED_COST = 128
"""The kernel has a copy of the values' expression for each token of a batch, and only 64 registers."""


@dataclass(frozen=True, eq=False)
class TokenSort(TemplateOp):
    """A stable sort of tokens by their rows, which all the sums by the same indices share.

    A *token* is the position of one index and of its row of values. A row's tokens are its *segment*.
    `ORDER` has the token at each place, and its row. `SEGMENTS` has where each row's segment starts and ends.
    """

    name: str
    """The name of the first sum in this order, which goes to PyTorch if the sort is refused."""
    indices: View
    """A column with an i32 for each token. The buffer that computes them asserts their bounds."""
    rows: int
    padding_row: int = -1
    """The row whose tokens are left out, if it is not negative."""

    @property
    def sources(self) -> list[View]:
        return [self.indices]


@dataclass(frozen=True, eq=False)
class SegmentSum(TemplateOp):
    """Row `r` of the table is that of `base`, plus the rows of `values` whose index is `r`."""

    sort: TokenSort
    order: View
    segments: View
    values: View
    base: View | None = None
    is_mean: bool = False
    """Whether each sum is divided by the length of its segment."""

    @property
    def sources(self) -> list[View]:
        return [self.values, self.order, self.segments, *([self.base] if self.base else [])]


@dataclass(frozen=True)
class _TokenNest(OpNest[OpT]):
    """The nest of an op whose first source is a matrix with a row for each token, which it may compute."""

    tokens: Nest = field(kw_only=True)
    """Computes that matrix from memory. Its store is never made."""

    @classmethod
    def of(cls, result: Derived, stored: Collection[Buffer]) -> Self:
        assert isinstance(result, OpResult)
        op, (source, *others) = cast(OpT, result.op), result.op.sources
        matrix = packed(result, source.element, source.shape, range(2))
        tokens, *other_slices = inline(source, matrix, _WithReductions(stored), lambda _: True)
        is_possible = not other_slices and tokens.expression.cost <= _MAX_FUSED_COST and _reads_rows(tokens)
        is_computed = isinstance(source.buffer, Derived) and source.buffer not in stored
        needed = [source] if is_computed and not (is_possible and cls._computes(op, tokens)) else tokens.loads
        for view in *needed, *others:
            if isinstance(view.buffer, Derived) and view.buffer not in stored:
                raise NeedsStoring(view.buffer)
        results, operands = results_of(op, stored), tuple(dict.fromkeys([*tokens.operands, *others]))
        stores, nothing = tuple(results.values()), ScalarExpr((), ())
        return cls(operands, nothing, stores, name=result.name, results=results, op=op, tokens=tokens)

    @staticmethod
    @abstractmethod
    def _computes(op: OpT, tokens: Nest) -> bool:
        """Whether the kernel should compute the matrix by this nest, and not load it."""

    def touched_bytes(self, view: View) -> int:
        """As for any nest, this counts as if no index repeats. The partial sums then move nothing."""
        return self.tokens.touched_bytes(view) if view.shape else 0


@dataclass(frozen=True)
class TokenSortNest(_TokenNest[TokenSort]):
    op_type: ClassVar = TokenSort
    row_bytes: int = 0
    """The size of one row of each table that is summed in this order, together."""

    @classmethod
    def of(cls, result: Derived, stored: Collection[Buffer]) -> Self:
        nest = super().of(result, stored)
        ops = (buffer.op for buffer in stored if isinstance(buffer, OpResult))
        values = [op.values for op in ops if isinstance(op, SegmentSum) and op.sort is nest.op]
        row_bytes = sum(view.shape[COLUMN] * view.element.bytes for view in values)
        return replace(nest, name=nest.op.name, row_bytes=row_bytes)

    @staticmethod
    def _computes(op: TokenSort, tokens: Nest) -> bool:
        """Every block reads all the indices twice, so many of them are worth a launch that narrows them."""
        is_light = len(tokens.loads) <= 1 and tokens.expression.cost <= _MAX_INDEX_COST
        return is_light and tokens.shape[ROW] <= MANY_TOKENS

    @property
    def shape(self) -> tuple[int, ...]:
        """The numbers of tokens, and of the table's rows."""
        return self.op.indices.shape[ROW], self.op.rows


@dataclass(frozen=True)
class SegmentSumNest(_TokenNest[SegmentSum]):
    op_type: ClassVar = SegmentSum

    @staticmethod
    def _computes(op: SegmentSum, tokens: Nest) -> bool:
        """Storing the values costs one write and one read. A row that is left out would escape assertions."""
        if tokens.expression.asserts and op.sort.padding_row >= 0:
            return False
        read = sum(_token_bytes(tokens, view) for view in tokens.loads)
        return read < 2 * _token_bytes(tokens, tokens.stores[0])

    @property
    def shape(self) -> tuple[int, ...]:
        """The numbers of tokens, of the table's rows, and of its columns."""
        tokens, columns = self.op.values.shape
        return tokens, self.op.sort.rows, columns


@dataclass(frozen=True)
class _WithReductions:
    """The stored buffers and all reductions, since the kernels compute none."""

    stored: Collection[Buffer]

    def __contains__(self, buffer: object) -> bool:
        return isinstance(buffer, Reduced) or buffer in self.stored


def _reads_rows(nest: Nest) -> bool:
    """Whether each operand is one number for each token, or contiguous columns."""
    if len(nest.shape) != 2:
        return False
    views = [operand for operand in nest.operands if isinstance(operand, View)]
    return all(
        view.strides[COLUMN] in ((0, 1) if view in nest.loads else (0,))
        and not (isinstance(view, IndexedView) and COLUMN in nest.index_axes(view))
        for view in views
    )


def _token_bytes(nest: Nest, view: View) -> int:
    """What one token reads through a view. Tokens come in no order, so each access takes a sector or more."""
    outline = nest.outline(view)
    if not outline.strides[ROW]:
        return 0
    size = max(hint(outline.take([COLUMN]).bytes), SECTOR_BYTES)
    if not isinstance(view, IndexedView):
        return size
    # A gather from a smaller table repeats its rows, of which half are taken to be in L2.
    repeats = hint(view.footprint.bytes) < hint(outline.bytes)
    return len(nest.indices_of(view)) * size // (1 + repeats)
