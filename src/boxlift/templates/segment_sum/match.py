"""The ops that mark a segment sum and its sort among the buffers, and the nests that stand for them."""

from collections.abc import Collection
from dataclasses import dataclass, field, replace
from typing import ClassVar, Self

from boxlift.fusion.buffers import (
    Buffer,
    Derived,
    IndexedView,
    OpResult,
    Reduced,
    TemplateOp,
    View,
    packed,
    whole,
)
from boxlift.fusion.expression import ScalarExpr
from boxlift.fusion.inlining import NeedsStoring, inline
from boxlift.fusion.nest import Nest
from boxlift.fusion.sizes import hint
from boxlift.fusion.template_nest import OpNest
from boxlift.target.limits import SECTOR_BYTES

TABLE, ORDER, SEGMENTS = "table", "order", "segments"
"""The roles of the results. The memory of each is a row-major matrix."""
ROW, COLUMN = range(2)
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
    """One contiguous i32 for each token. The buffer that computes them has asserted their bounds."""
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
class TokenSortNest(OpNest[TokenSort]):
    op_type: ClassVar = TokenSort
    row_bytes: int = 0
    """The size of one row of each table that is summed in this order, together."""

    @classmethod
    def of(cls, result: Derived, stored: Collection[Buffer]) -> Self:
        nest = super().of(result, stored)
        ops = (buffer.op for buffer in stored if isinstance(buffer, OpResult))
        values = [op.values for op in ops if isinstance(op, SegmentSum) and op.sort is nest.op]
        return replace(
            nest, name=nest.op.name, row_bytes=sum(view.shape[COLUMN] * view.element.bytes for view in values)
        )

    @property
    def shape(self) -> tuple[int, ...]:
        """The numbers of tokens, and of the table's rows."""
        return *self.op.indices.shape, self.op.rows


@dataclass(frozen=True)
class SegmentSumNest(OpNest[SegmentSum]):
    op_type: ClassVar = SegmentSum
    values: Nest = field(kw_only=True)
    """Computes the matrix of values from memory. Its store is never made."""

    @classmethod
    def of(cls, result: Derived, stored: Collection[Buffer]) -> Self:
        assert isinstance(result, OpResult) and isinstance(result.op, SegmentSum)
        op = result.op
        values, table = _values_nest(result, op, stored), whole(result)
        operands = tuple(dict.fromkeys([*values.operands, *op.sources[1:]]))
        nest = cls(
            operands,
            ScalarExpr((), ()),
            (table,),
            name=result.name,
            results={TABLE: table},
            op=op,
            values=values,
        )
        for view in nest.loads:
            if isinstance(view.buffer, Derived) and view.buffer not in stored:
                raise NeedsStoring(view.buffer)
        return nest

    @property
    def shape(self) -> tuple[int, ...]:
        """The numbers of tokens, of the table's rows, and of its columns."""
        tokens, columns = self.op.values.shape
        return tokens, self.op.sort.rows, columns

    def touched_bytes(self, view: View) -> int:
        """As for any nest, this counts as if no index repeats. The partial sums then move nothing."""
        return self.values.touched_bytes(view) if view.shape else 0


@dataclass(frozen=True)
class _WithReductions:
    """The stored buffers and all reductions, since the kernel computes none."""

    stored: Collection[Buffer]

    def __contains__(self, buffer: object) -> bool:
        return isinstance(buffer, Reduced) or buffer in self.stored


def _values_nest(result: OpResult, op: SegmentSum, stored: Collection[Buffer]) -> Nest:
    """Raises `NeedsStoring` unless computing the values moves less than storing and loading them would."""
    values = op.values
    matrix = packed(result, values.element, values.shape, range(2))
    nest, *other_slices = inline(values, matrix, _WithReductions(stored), lambda _: True)
    if not isinstance(values.buffer, Derived) or values.buffer in stored:
        return nest
    # A row that is left out would escape its assertions.
    skips_assertions = nest.expression.asserts and op.sort.padding_row >= 0
    if other_slices or skips_assertions or nest.expression.cost > _MAX_FUSED_COST or not _reads_rows(nest):
        raise NeedsStoring(values.buffer)
    if sum(_token_bytes(nest, view) for view in nest.loads) >= 2 * _token_bytes(nest, matrix):
        raise NeedsStoring(values.buffer)
    return nest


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
