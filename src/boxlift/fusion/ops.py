"""The table of scalar ops. Everything that any part of the compiler knows about an op stands in its row.

This package imports neither the language nor torch, so a row gives their spellings as text.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from enum import Enum, auto

import numpy as np

from boxlift.core.elements import Element
from boxlift.core.errors import InternalError


class TypeRule(Enum):
    """The types that an op takes, and the type that it gives."""

    SAME = auto()
    """The inputs and the result have one type."""
    FLOAT = auto()
    """The inputs and the result have one floating-point type."""
    INTEGER = auto()
    """The inputs and the result have one integer or boolean type."""
    COMPARISON = auto()
    """The inputs have one type, and the result is boolean."""
    PREDICATED = auto()
    """The first input is boolean. The other inputs and the result have one type."""
    EXPLICIT = auto()
    """The node states the type of its result."""


class Promotion(Enum):
    """How an ATen op converts its arguments before it computes. Its result is then cast to its own dtype."""

    ARITHMETIC = auto()
    """To the result's `opmath` type. A Python scalar goes straight there, with no rounding on the way."""
    ROUNDED = auto()
    """To the result's type, and from there to its `opmath` type, Python scalars included."""
    COMPARISON = auto()
    """To the common type of the arguments, and from there to its `opmath` type."""
    LOGICAL = auto()
    """To booleans, so that any number but zero is true."""
    MOVE = auto()
    """To the result's type, with no widening, so that every bit survives."""


class Spills(Enum):
    """When an op's code needs more registers than a matmul's accumulator leaves to its epilogue."""

    NEVER = auto()
    IN_F64 = auto()
    ALWAYS = auto()


@dataclass(frozen=True, eq=False)
class OpInfo:
    """One row of the table."""

    arity: int
    types: TypeRule
    language: str = ""
    """The function that emits it, as `operator.NAME`, `bl.NAME`, `values.NAME` for one of
    `boxlift.language.values`, `math.NAME` for an op of MLIR's math dialect, or `approx.NAME` for a function
    of `bl.math` with `approx=True`."""
    triton: str = ""
    """Its Triton source, with `{}` for each input."""
    triton_float: str = ""
    """Replaces `triton` for floats, where Triton's operator rounds or treats NaN otherwise than eager."""
    aten: str = ""
    """The names, separated by spaces, of the ATen ops that are exactly this op after `promotion`."""
    promotion: Promotion = Promotion.ARITHMETIC
    cost: int = 1
    """A rough count of instructions, which limits unrolling and the length of a matmul's epilogue."""
    spills: Spills = Spills.IN_F64
    keeps_zero: bool = False
    """Whether inputs that are all zero give zero, so that a sum need not mask a tile's zero fill."""
    inexact: bool = False
    """Whether its last bits differ from eager's anyway, so that fast math may change what follows it."""
    discontinuous: bool = False
    """Whether the last bit of an input can change the result by a lot, so that fast math must keep it."""
    combiner: OpInfo | None = None
    """For a reduction, the row of the binary op that it repeats."""
    identity: float = 0
    """For a reduction, the value that it ignores. For an integer type an infinity means the type's limit."""
    components: tuple[OpInfo, ...] = ()
    """For a reduction of tuples, the plain reduction whose identity each component starts with."""


def _binary(name: str, symbol: str, types: TypeRule = TypeRule.SAME) -> OpInfo:
    """An op that both the language and Triton write as one of Python's binary operators."""
    return OpInfo(2, types, f"operator.{name}", f"{{}} {symbol} {{}}")


def _arithmetic(name: str, symbol: str, aten: str = "") -> OpInfo:
    return replace(_binary(name, symbol), aten=aten, spills=Spills.NEVER, keeps_zero=True)


def _bitwise(name: str, symbol: str, aten: str = "") -> OpInfo:
    return replace(_binary(name, symbol, TypeRule.INTEGER), aten=aten, promotion=Promotion.MOVE)


def _comparison(name: str, symbol: str) -> OpInfo:
    row = _binary(name, symbol, TypeRule.COMPARISON)
    return replace(row, aten=name, promotion=Promotion.COMPARISON, discontinuous=True)


def _extremum(name: str, aten: str) -> OpInfo:
    """A minimum or maximum in which NaN wins."""
    plain, with_nan = f"tl.{name}({{}}, {{}})", f"tl.{name}({{}}, {{}}, tl.PropagateNan.ALL)"
    return OpInfo(2, TypeRule.SAME, f"bl.{name}", plain, with_nan, aten, Promotion.ROUNDED)


def _math(name: str, *, arity: int = 1, cost: int = 1, inexact: bool = False) -> OpInfo:
    """A function of floats that has one name in MLIR's math dialect, in libdevice and in ATen."""
    call = f"libdevice.{name}({', '.join(['{}'] * arity)})"
    return OpInfo(arity, TypeRule.FLOAT, f"math.{name}", call, aten=name, cost=cost, inexact=inexact)


def _rounding(name: str) -> OpInfo:
    """A rounding to a whole number. ATen's op of that name also takes integers, so it is not listed."""
    return replace(_math(name), aten="", discontinuous=True)


def _reduction(combiner: OpInfo, identity: float, aten: str) -> OpInfo:
    """Reduces its input over the reduced axes of the loop nest."""
    return OpInfo(1, TypeRule.SAME, aten=aten, combiner=combiner, identity=identity)


def _tuple_reduction(*components: OpInfo) -> OpInfo:
    """Reduces its inputs together, as `tuple_reductions.py` defines. A node gives the component `literal`."""
    return OpInfo(len(components), TypeRule.EXPLICIT, cost=4, components=components)


class Op(Enum):
    """A scalar op of the fusion IR. `op.info` is its row."""

    # Each emitter writes these six itself, since they depend on more of the node than its inputs.
    OPERAND = OpInfo(0, TypeRule.EXPLICIT, cost=0, spills=Spills.NEVER)
    CONSTANT = replace(OPERAND)
    CAST = OpInfo(1, TypeRule.EXPLICIT, spills=Spills.NEVER, keeps_zero=True, discontinuous=True)
    BITCAST = OpInfo(1, TypeRule.EXPLICIT, cost=0, discontinuous=True)
    # An assertion stops the kernel if its first input is false, and otherwise gives its second.
    ASSERT = OpInfo(2, TypeRule.PREDICATED)
    # An indexed load. Its first input is the operand of an `IndexedView`, and the others are its indices.
    LOAD = OpInfo(2, TypeRule.EXPLICIT, cost=8, spills=Spills.ALWAYS)

    SELECT = OpInfo(
        3,
        TypeRule.PREDICATED,
        "bl.select",
        "tl.where({}, {}, {})",
        aten="where",
        promotion=Promotion.MOVE,
        spills=Spills.NEVER,
    )
    EQUAL = _comparison("eq", "==")
    NOT_EQUAL = _comparison("ne", "!=")
    LESS = _comparison("lt", "<")
    LESS_EQUAL = _comparison("le", "<=")

    ADD = _arithmetic("add", "+")
    SUBTRACT = _arithmetic("sub", "-")
    MULTIPLY = _arithmetic("mul", "*", aten="mul")
    # Triton's `-x` is `0 - x`, which never gives -0.0.
    NEGATE = OpInfo(1, TypeRule.SAME, "operator.neg", "-{}", "{} * -1.0", aten="neg", keeps_zero=True)
    # These two round an integer quotient toward zero, and their integer divisor is neither 0 nor -1.
    # Triton's own `/` and `%` on floats are approximate.
    DIVIDE = OpInfo(2, TypeRule.SAME, "values.quotient", "{} // {}", "libdevice.div_rn({}, {})", cost=8)
    REMAINDER = OpInfo(
        2,
        TypeRule.SAME,
        "values.remainder",
        "{} % {}",
        "libdevice.fmod({}, {})",
        cost=120,
        discontinuous=True,
    )
    # These are the special function unit's `.approx.ftz` instructions. Each is within 2 units in the last
    # place, and takes a subnormal input or result for 0. A quotient is also 0 if the divisor is past 2¹²⁶.
    FAST_DIVIDE = OpInfo(2, TypeRule.FLOAT, "approx.divide", "libdevice.fast_dividef({}, {})")
    FAST_RECIPROCAL = OpInfo(1, TypeRule.FLOAT, "approx.reciprocal", "libdevice.fast_dividef(1.0, {})")
    FAST_EXP2 = OpInfo(1, TypeRule.FLOAT, "approx.exp2", "tl.exp2({})", cost=8)
    # Between 1/2 and 2, this one is only within 2⁻²² of the logarithm.
    FAST_LOG2 = OpInfo(1, TypeRule.FLOAT, "approx.log2", "libdevice.fast_log2f({})", cost=8)
    MINIMUM = _extremum("minimum", aten="minimum clamp_max")
    MAXIMUM = _extremum("maximum", aten="maximum clamp_min")

    AND = _bitwise("and_", "&", aten="bitwise_and")
    OR = _bitwise("or_", "|", aten="bitwise_or")
    XOR = _bitwise("xor", "^", aten="bitwise_xor")
    # A shift's count is less than the width of its type.
    SHIFT_LEFT = _bitwise("lshift", "<<")
    SHIFT_RIGHT = _bitwise("rshift", ">>")

    SUM_OF = replace(_reduction(ADD, 0, aten="sum"), inexact=True)
    PRODUCT_OF = _reduction(MULTIPLY, 1, aten="prod")
    MINIMUM_OF = _reduction(MINIMUM, math.inf, aten="amin all")
    MAXIMUM_OF = _reduction(MAXIMUM, -math.inf, aten="amax any")
    ONLINE_SOFTMAX = _tuple_reduction(MAXIMUM_OF, SUM_OF)
    WELFORD = _tuple_reduction(SUM_OF, SUM_OF, SUM_OF)
    ARGMAX_OF = _tuple_reduction(MAXIMUM_OF, MINIMUM_OF)
    ARGMIN_OF = _tuple_reduction(MINIMUM_OF, MINIMUM_OF)

    ABSF = OpInfo(1, TypeRule.FLOAT, "math.absf", "tl.abs({})", keeps_zero=True)
    ACOS = _math("acos", cost=50)
    ACOSH = _math("acosh", cost=50)
    ASIN = _math("asin", cost=50)
    ASINH = _math("asinh", cost=50)
    ATAN = _math("atan", cost=50)
    ATAN2 = _math("atan2", arity=2, cost=50)
    ATANH = _math("atanh", cost=50)
    CEIL = _rounding("ceil")
    COPYSIGN = replace(_math("copysign", arity=2), promotion=Promotion.ROUNDED, discontinuous=True)
    COS = replace(_math("cos", cost=120), spills=Spills.ALWAYS)
    COSH = _math("cosh", cost=30)
    ERF = _math("erf", cost=25, inexact=True)
    ERFC = _math("erfc", cost=25)
    EXP = _math("exp", cost=8, inexact=True)
    EXP2 = _math("exp2", cost=8, inexact=True)
    EXPM1 = _math("expm1", cost=25, inexact=True)
    FLOOR = _rounding("floor")
    FMA = OpInfo(3, TypeRule.FLOAT, "math.fma", "tl.fma({}, {}, {})", aten="fma", keeps_zero=True)
    LOG = _math("log", cost=25, inexact=True)
    LOG10 = _math("log10", cost=25)
    LOG1P = _math("log1p", cost=25)
    LOG2 = _math("log2", cost=25)
    POWF = OpInfo(2, TypeRule.FLOAT, "math.powf", "libdevice.pow({}, {})", cost=120)
    ROUNDEVEN = replace(_rounding("roundeven"), triton="libdevice.rint({})")
    RSQRT = _math("rsqrt", inexact=True)
    SIN = replace(_math("sin", cost=120), spills=Spills.ALWAYS)
    SINH = _math("sinh", cost=30)
    SQRT = replace(_math("sqrt", cost=8), triton="libdevice.sqrt_rn({})")
    TAN = replace(_math("tan", cost=120), spills=Spills.ALWAYS)
    TANH = _math("tanh", cost=25, inexact=True)
    TRUNC = _rounding("trunc")

    def __init__(self, info: OpInfo) -> None:
        self.info = info

    def __repr__(self) -> str:
        # The text of a plan is its key in the disk cache, and the row would only make that longer.
        return f"Op.{self.name}"

    def __str__(self) -> str:
        return self.name.lower()

    @property
    def is_reduction(self) -> bool:
        return self.info.combiner is not None or bool(self.info.components)

    @property
    def components(self) -> list[Op]:
        """For each component of this reduction, the plain reduction that has its identity."""
        return [Op(row) for row in self.info.components] or [self]

    @property
    def combiner(self) -> Op:
        """The binary op that this reduction repeats."""
        assert self.info.combiner is not None, f"{self} is no plain reduction"
        return Op(self.info.combiner)

    def identity(self, element: Element) -> int | float:
        """The value of type `element` that this reduction ignores."""
        value = self.info.identity
        if element.is_float or math.isfinite(value):
            return value
        limits = np.iinfo(element.dtype)
        return limits.max if value > 0 else limits.min

    def spills(self, element: Element) -> bool:
        """Whether this op, giving `element`, needs too many registers to be in a matmul's epilogue."""
        when = self.info.spills
        return when is Spills.ALWAYS or (when is Spills.IN_F64 and element is Element.F64)

    def result_type(self, inputs: Sequence[Element]) -> Element:
        """The type of the result for inputs of these types. Raises `InternalError` if it takes no such."""
        rule = self.info.types
        values = inputs[1:] if rule is TypeRule.PREDICATED else inputs
        if (
            len(inputs) != self.info.arity
            or len(set(values)) != 1
            or rule is TypeRule.EXPLICIT
            or rule is (TypeRule.INTEGER if values[0].is_float else TypeRule.FLOAT)
            or (rule is TypeRule.PREDICATED and inputs[0] is not Element.BOOL)
        ):
            raise InternalError(f"the op {self} cannot be applied to ({', '.join(map(str, inputs))})")
        return Element.BOOL if rule is TypeRule.COMPARISON else values[0]
