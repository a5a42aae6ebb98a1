"""Fast math: cheaper approximations, for the nodes whose last bits cannot show in a result.

A GPU has about 25 instructions to spend on each 16-bit element before arithmetic, and not memory, sets the
pace. libdevice's `exp` and an exact division take 8 each, and its `erf` over 30. Where an f32 value only ever
reaches the outside rounded to 16 bits, an error of a few units in its 24 bits is as good as none.

The chip's `ex2` and reciprocal flush subnormal numbers to zero, and a form that keeps them takes three more
machine instructions. So the `.ftz` forms serve the sigmoid, and wherever such a number is lost anyway.

Arithmetic on exact values is never touched, so it still matches eager bit for bit.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Collection, Sequence
from dataclasses import replace
from functools import partial

from boxlift.core.elements import Element
from boxlift.fusion.expression import Expr, ExprBuilder, Node, ScalarExpr, opmath
from boxlift.fusion.ops import Op

_LOG2_E = math.log2(math.e)
_LOGISTIC_EXPONENTS: dict[Op, Sequence[float]] = {
    Op.ERF: (
        -3.25580985,
        -0.296545421,
        5.62408779e-4,
        1.7925089e-3,
        -2.56667252e-4,
        1.71657694e-5,
        -4.61563095e-7,
    ),
    Op.TANH: (-2 * _LOG2_E,),
}
"""For `f`, the polynomial `p` with which `1 + f(x)` is `2 / (1 + exp2(x * p(x²)))`. For `erf` it is a
minimax fit on [0, 4.2] that keeps falling beyond. It is off by under 3.2e-7, and by less in the tails."""
_LOG1P_RATIO = (0.99999875, -0.49986938, 0.33109218, -0.23503055, 0.14921021, -0.06639068, 0.014137541)
"""log1p(u) / u as a polynomial in u: a minimax fit on [0, 1]."""
_EXP_OVERFLOWS_PAST = 128 * math.log(2)
_MISH_GATE_IS_ONE_PAST = 20
_SMALLEST_NORMAL = 2.0**-126
_SUBNORMAL_BITS = 23
_SERIES_BOUND = 1 / 16
"""Below this, `erf`, `tanh` and `expm1` take the start of their series, since a difference would cancel."""


def with_fast_math(expression: ScalarExpr) -> ScalarExpr:
    """`expression` with approximations wherever rounding hides them. Operands keep their positions."""
    if not any(node.op.info.inexact for node in expression.nodes):
        return expression
    return _Rewriter(expression).run()


def _rounded_away(expression: ScalarExpr) -> set[int]:
    """The f32 nodes that matter only through a rounding to 16 bits, with no discontinuous op on the way."""
    exposed = set(expression.results)
    for position, node in reversed(list(enumerate(expression.nodes))):
        rounds = node.op is Op.CAST and node.element.is_float and opmath(node.element) is not node.element
        if not rounds and (position in exposed or node.op.info.discontinuous):
            exposed.update(node.inputs)
    return {i for i, node in enumerate(expression.nodes) if node.element is Element.F32 and i not in exposed}


class _Rewriter:
    def __init__(self, expression: ScalarExpr) -> None:
        self._expression, self._nodes = expression, expression.nodes
        self._rounded = _rounded_away(expression)
        self._users: dict[int, list[int]] = defaultdict(list)
        for position, node in enumerate(expression.nodes):
            for source in node.inputs:
                self._users[source].append(position)
        self._inexact: set[int] = set()
        self._builder = ExprBuilder()
        self._values: list[Expr] = []

    def run(self) -> ScalarExpr:
        for position, node in enumerate(self._nodes):
            if node.op.info.inexact or (node.op is not Op.CAST and self._inexact.intersection(node.inputs)):
                self._inexact.add(position)
            value = self._approximation(position, node)
            if value is None:
                inputs = tuple(self._values[source].position for source in node.inputs)
                value = self._builder.add(replace(node, inputs=inputs))
            self._values.append(value)
        return self._builder.finish([self._values[position] for position in self._expression.results])

    def _approximation(self, position: int, node: Node) -> Expr | None:
        inputs = [self._values[source] for source in node.inputs]
        if node.op is Op.DIVIDE and self._normalizes(*node.inputs):
            # The sum is at least 1, so its reciprocal cannot overflow. It is taken once for each row.
            return inputs[0] * (1 / inputs[1])
        if node.element is Element.F32 and self._is_only_summed(position):
            return fast_exp(inputs[0])
        if position not in self._rounded:
            return None
        if node.op is Op.EXP:
            return fast_exp(inputs[0]) if self._may_flush(position) else (inputs[0] * _LOG2_E).apply(Op.EXP2)
        if node.op is Op.TANH and (x := self._softplus_input(node.inputs[0])) is not None:
            return _tanh_of_softplus(x)
        if node.op in _FUNCTIONS:
            return _FUNCTIONS[node.op](inputs[0])
        if (x := self._softplus_input(position)) is not None:
            return _softplus(x)
        if node.op is Op.DIVIDE and self._one_plus(node.inputs[1], [Op.EXP]):
            # The divisor is at least 1, so only one past 2¹²⁶ is affected. Its reciprocal becomes 0.
            if self._is_one(node.inputs[0]):
                return inputs[1].apply(Op.FAST_RECIPROCAL)
            if self._may_flush(position):
                return inputs[0].apply(Op.FAST_DIVIDE, inputs[1])
            return inputs[0] * inputs[1].apply(Op.FAST_RECIPROCAL)
        if (divisor := self._gate_divisor(position)) is not None:
            return divisor.like(2).apply(Op.FAST_DIVIDE, divisor)
        for own, other in self._both_orders(position, Op.MULTIPLY):
            x, scale = self._scaled(other)
            if scale == 1 / 2 and (divisor := self._gate_divisor(own)) is not None:
                return x * divisor.apply(Op.FAST_RECIPROCAL)
        for own, other in self._both_orders(position, Op.ADD):
            inner = self._nodes[own]
            if inner.op is Op.MULTIPLY and len(self._users[own]) == 1 and own in self._inexact:
                left, right = (self._values[source] for source in inner.inputs)
                return left.apply(Op.FMA, right, self._values[other])
        return None

    def _may_flush(self, position: int) -> bool:
        """Whether every user gives the same for 0 as for a subnormal value of this node."""

        def loses_it(user: int) -> bool:
            node = self._nodes[user]
            if node.op is Op.DIVIDE:
                return self._normalizes(*node.inputs) and self._may_flush(user)
            if node.op is Op.SUM_OF:
                return self._is_weight(position)
            if node.op is Op.ADD:
                return any(map(self._is_one, node.inputs))
            return node.op is Op.CAST and node.element is Element.F16

        return position not in self._expression.results and all(map(loses_it, self._users[position]))

    def _softplus_input(self, position: int) -> Expr | None:
        """`x`, if the node is `log1p(exp(x))`."""
        node = self._nodes[position]
        if node.op is Op.LOG1P and (inner := self._nodes[node.inputs[0]]).op is Op.EXP:
            return self._values[inner.inputs[0]]
        return None

    def _is_one(self, position: int) -> bool:
        return self._nodes[position].op is Op.CONSTANT and self._nodes[position].constant == 1

    def _both_orders(self, position: int, op: Op) -> list[tuple[int, ...]]:
        """The node's two inputs either way round, or nothing if it has another op."""
        node = self._nodes[position]
        return [node.inputs, node.inputs[::-1]] if node.op is op else []

    def _one_plus(self, position: int, ops: Collection[Op]) -> Node | None:
        """The node that this one adds to 1, if it has one of these ops."""
        for own, other in self._both_orders(position, Op.ADD):
            if self._is_one(other) and self._nodes[own].op in ops:
                return self._nodes[own]
        return None

    def _scaled(self, position: int) -> tuple[Expr, float]:
        """The node as a value times a constant, whose powers are too near 1 to change what overflows."""
        for own, other in self._both_orders(position, Op.MULTIPLY):
            if (factor := self._nodes[other]).op is Op.CONSTANT and 1 / 2 <= factor.constant <= 2:
                return self._values[own], factor.constant
        return self._values[position], 1

    def _gate_divisor(self, position: int) -> Expr | None:
        """If the node is `1 + erf` or `1 + tanh`, as GELU's gate is, the `d` for which it is `2 / d`."""
        term = self._one_plus(position, _LOGISTIC_EXPONENTS)
        return None if term is None else _logistic_divisor(term.op, *self._scaled(term.inputs[0]))

    def _is_only_summed(self, position: int) -> bool:
        """Whether the node is a softmax's weight that only enters the sum, whose own error is larger."""
        is_summed = all(self._nodes[user].op is Op.SUM_OF for user in self._users[position])
        return is_summed and position not in self._expression.results and self._is_weight(position)

    def _normalizes(self, dividend: int, divisor: int) -> bool:
        """Whether these are a softmax's: `exp(x - max(x))`, and its sum."""
        total = self._nodes[divisor]
        return (total.op, total.inputs) == (Op.SUM_OF, (dividend,)) and self._is_weight(dividend)

    def _is_weight(self, position: int) -> bool:
        """Whether the node is `exp(x - max(x))`, whose sum is at least 1."""
        if (weight := self._nodes[position]).op is not Op.EXP:
            return False
        shifted = self._nodes[weight.inputs[0]]
        peak = self._nodes[shifted.inputs[1]] if shifted.op is Op.SUBTRACT else shifted
        return peak is not shifted and (peak.op, peak.inputs) == (Op.MAXIMUM_OF, shifted.inputs[:1])


def fast_exp(x: Expr) -> Expr:
    """`exp` of an f32 in two instructions. It gives 0 for a result that would be subnormal."""
    return (x * _LOG2_E).apply(Op.FAST_EXP2)


def _polynomial(x: Expr, coefficients: Sequence[float]) -> Expr:
    value = x.like(coefficients[-1])
    for coefficient in reversed(coefficients[:-1]):
        value = value.apply(Op.FMA, x, coefficient)
    return value


def _softplus(x: Expr) -> Expr:
    """`log1p(exp(x))`, which is infinite wherever `exp(x)` overflows, as the exact one is."""
    small = (x.apply(Op.ABSF) * -_LOG2_E).apply(Op.EXP2)
    value = _polynomial(small, _LOG1P_RATIO).apply(Op.FMA, small, x.apply(Op.MAXIMUM, 0))
    return (x > _EXP_OVERFLOWS_PAST).select(math.inf, value)


def _tanh_of_softplus(x: Expr) -> Expr:
    """Mish's gate, which is `n / (n + 2)` for `n = exp(x) * (exp(x) + 2)`."""
    power = (x.apply(Op.MINIMUM, _MISH_GATE_IS_ONE_PAST) * _LOG2_E).apply(Op.EXP2)
    numerator = power * (power + 2)
    return numerator * (numerator + 2).apply(Op.FAST_RECIPROCAL)


def _log(x: Expr) -> Expr:
    """The chip's logarithm takes no subnormal number, and its error is too large near 1."""
    is_subnormal, excess = x < _SMALLEST_NORMAL, x - 1
    bits = is_subnormal.select(x * 2.0**_SUBNORMAL_BITS, x).apply(Op.FAST_LOG2)
    far = bits.apply(Op.FMA, math.log(2), is_subnormal.select(x.like(-_SUBNORMAL_BITS * math.log(2)), 0))
    near = excess * _polynomial(excess, (1, -1 / 2, 1 / 3, -1 / 4, 1 / 5))
    return (excess.apply(Op.ABSF) < _SERIES_BOUND).select(near, far)


def _logistic_divisor(op: Op, x: Expr, scale: float = 1) -> Expr:
    """The `d` for which `1 + op(scale * x)` is `2 / d`."""
    coefficients = [each * scale ** (2 * i + 1) for i, each in enumerate(_LOGISTIC_EXPONENTS[op])]
    return (_polynomial(x * x, coefficients) * x).apply(Op.FAST_EXP2) + 1


def _odd(op: Op, slope: float, x: Expr) -> Expr:
    """`erf` or `tanh`, which near 0 is the series `slope * (x - x³/3)`."""
    near = x * (x * x).apply(Op.FMA, -slope / 3, slope)
    far = x.like(2).apply(Op.FAST_DIVIDE, _logistic_divisor(op, x)) - 1
    return (x.apply(Op.ABSF) < _SERIES_BOUND).select(near, far)


def _expm1(x: Expr) -> Expr:
    near = x * x.apply(Op.FMA, x.apply(Op.FMA, 1 / 6, 1 / 2), 1)
    return (x.apply(Op.ABSF) < _SERIES_BOUND).select(near, fast_exp(x) - 1)


_FUNCTIONS: dict[Op, Callable[[Expr], Expr]] = {
    Op.ERF: partial(_odd, Op.ERF, 2 / math.sqrt(math.pi)),
    Op.EXPM1: _expm1,
    Op.LOG: _log,
    Op.TANH: partial(_odd, Op.TANH, 1),
}
