"""Loads tokens' indices or rows of values, or computes them from the operands of a fused expression."""

import operator
from collections.abc import Mapping, Sequence
from functools import reduce

from boxlift import language as bl
from boxlift.core.elements import Element
from boxlift.core.integers import ceil_div
from boxlift.fusion.expression import ExprVisitor, Node, ScalarExpr
from boxlift.fusion.ops import Op
from boxlift.templates.emitter import language_function
from boxlift.templates.segment_sum.match import ROW
from boxlift.templates.segment_sum.matrices import Matrix
from boxlift.templates.signature import Strided

Source = Matrix | Strided | bl.Value
"""An operand in memory, an iota, or a scalar."""
_Value = Matrix | bl.Value
"""A vector of the thread's columns, or a scalar if they are all alike. An indexed operand is in memory."""


class Values:
    """The value of an expression at any token, in a thread's `vector` columns from `column` on."""

    def __init__(
        self, expression: ScalarExpr, sources: Sequence[Source], column: bl.Value, vector: int
    ) -> None:
        self.expression, self.sources, self.column, self.vector = expression, sources, column, vector
        nodes = expression.nodes
        self._loads = {
            position: source
            for position, node in enumerate(nodes)
            if node.op in (Op.OPERAND, Op.LOAD)
            and isinstance(source := sources[nodes[(*node.inputs, position)[0]].literal], Matrix)
            and (node.op is Op.LOAD or (not source.indexed and ROW in source.strides))
        }
        """The nodes that load something for each token."""
        invariant = _Token(self, bl.constant(0, bl.i32), {})
        invariant.evaluate(
            [
                position
                for position, node in enumerate(nodes)
                if node.op is Op.OPERAND
                and isinstance(sources[node.literal], Matrix)
                and position not in self._loads
            ]
        )
        self._known = invariant.values

    @property
    def registers(self) -> int:
        """How many the loads of one token take."""
        return sum(ceil_div(matrix.bytes, Element.I32.bytes) for matrix in self._loads.values())

    def at(self, tokens: Sequence[bl.Value]) -> list[bl.Value]:
        """All the tokens' loads come first and their assertions last, so the loads are in flight together."""
        batch = [_Token(self, token, self._known) for token in tokens]
        for position in self._loads:
            for each in batch:
                each.evaluate([position])
        results = [each.widened(*each.evaluate(self.expression.results)) for each in batch]
        for assertions in zip(*(each.assertions for each in batch), strict=True):
            bl.device_assert(reduce(operator.and_, (holds for holds, _ in assertions)), assertions[0][1])
        return results


class _Token(ExprVisitor[_Value]):
    def __init__(self, of: Values, token: bl.Value, known: Mapping[int, _Value]) -> None:
        super().__init__(of.expression, known)
        self._of, self._token = of, token
        self.assertions: list[tuple[bl.Value, str]] = []

    def widened(self, value: _Value) -> bl.Value:
        assert isinstance(value, bl.Value)
        return value if value.length else value.broadcast(self._of.vector)

    def operand(self, position: int, node: Node) -> _Value:
        source = self._of.sources[node.literal]
        if isinstance(source, Matrix):
            return source if source.indexed else self._load(source, node, [])
        if isinstance(source, Strided):
            return (self._token.cast(bl.i64) * source.strides.get(ROW, 0) + source.start).cast(node.element)
        return source.cast(node.element)

    def constant(self, position: int, node: Node) -> _Value:
        return bl.constant(node.constant, node.element)

    def assertion(self, position: int, node: Node, inputs: Sequence[_Value]) -> _Value:
        holds, value = inputs
        assert isinstance(holds, bl.Value)
        self.assertions.append((holds, node.message))
        return value

    def indexed_load(self, position: int, node: Node, inputs: Sequence[_Value]) -> _Value:
        source, *indices = inputs
        assert isinstance(source, Matrix)
        return self._load(source, node, [each for each in indices if isinstance(each, bl.Value)])

    def reduction(self, position: int, node: Node, inputs: Sequence[_Value]) -> _Value:
        raise AssertionError("the values of a segment sum hold no reduction")

    def elementwise(self, position: int, node: Node, inputs: Sequence[_Value]) -> _Value:
        values = [each for each in inputs if isinstance(each, bl.Value)]
        if any(each.length for each in values):
            values = list(map(self.widened, values))
        if node.op is Op.CAST:
            return values[0].cast(node.element)
        if node.op is Op.BITCAST:
            return values[0].bitcast(node.element)
        return language_function(node.op)(*values)

    def _load(self, matrix: Matrix, node: Node, indices: Sequence[bl.Value]) -> bl.Value:
        loaded = matrix.load(self._token, self._of.column, indices).cast(node.element)
        return loaded if matrix.vector > 1 else loaded[0]
