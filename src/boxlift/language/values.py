"""Scalars and one-dimensional vectors in registers, and arithmetic on them."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cache
from typing import Any

from xdsl.dialects import builtin
from xdsl.dialects.builtin import FloatAttr, IndexType, IntegerAttr, IntegerType, VectorType
from xdsl.ir import Attribute, SSAValue

from boxlift.dialects import arith, op_class, vector
from boxlift.errors import InputError, UnsupportedError
from boxlift.hopper.elements import Element
from boxlift.language.builder import pure

Number = bool | int | float

_FLOAT_TYPES: dict[Element, Attribute] = {
    Element.F16: builtin.f16,
    Element.BF16: builtin.bf16,
    Element.F32: builtin.f32,
    Element.F64: builtin.f64,
}


@cache
def scalar_type(element: Element) -> Any:
    """MLIR's integers have no sign: a value's element picks the signed or the unsigned op."""
    if not element.is_float:
        return IntegerType(1 if element is Element.BOOL else 8 * element.bytes)
    if element not in _FLOAT_TYPES:
        raise UnsupportedError(f"kernels cannot compute on {element}")
    return _FLOAT_TYPES[element]


@cache
def _shaped(scalar: Attribute, lanes: int | None) -> Any:
    return scalar if lanes is None else VectorType(scalar, [lanes])


@dataclass(frozen=True)
class Value:
    """Operators take two values of one type, or give a Python number the other side's type.

    On integers `/` and `%` round toward zero, as in C.
    """

    ssa: SSAValue
    element: Element
    lanes: int | None = None
    """None for a scalar."""

    @property
    def is_index(self) -> bool:
        """Whether it has MLIR's `index` type, which addresses memory and is 64 bits wide."""
        return isinstance(self.ssa.type, IndexType)

    def like(self, value: Value | Number) -> Value:
        if isinstance(value, Value):
            return value
        if self.is_index:
            return index(int(value))
        scalar = constant(value, self.element)
        return scalar if self.lanes is None else scalar.broadcast(self.lanes)

    def broadcast(self, lanes: int) -> Value:
        result = _shaped(self.ssa.type, lanes)
        return Value(
            pure((self.ssa, result), lambda: vector.BroadcastOp(self.ssa, result)), self.element, lanes
        )

    def __getitem__(self, lane: int) -> Value:
        return Value(pure((self.ssa, lane), lambda: vector.ExtractOp(self.ssa, [lane])), self.element)

    def take(self, lanes: Sequence[int]) -> Value:
        """A vector of these lanes, in this order."""
        return self if list(lanes) == list(range(self.lanes or 0)) else _shuffle(self, self, lanes)

    def cast(self, element: Element) -> Value:
        """Converts as C does."""
        source = self.element
        if self.is_index:
            return self._converted("index_cast", element)
        if element is source:
            return self
        if element is Element.BOOL:
            return self.differs(0)
        wider = source is Element.BOOL or element.bytes > source.bytes
        if source.is_float and element.is_float:
            if element.bytes == source.bytes:
                return self.cast(Element.F32).cast(element)
            return self._converted("extf" if wider else "truncf", element)
        if source.is_float:
            if element.bytes < Element.I32.bytes:
                # Wrapping, as PyTorch's conversions do, where a direct conversion would be undefined.
                return self.cast(Element.I64 if element is Element.U8 else Element.I32).cast(element)
            return self._converted("fptosi" if element.is_signed_integer else "fptoui", element)
        sign = "s" if source.is_signed_integer else "u"
        if element.is_float:
            return self._converted(f"{sign}itofp", element)
        if not wider and element.bytes == source.bytes:
            return replace(self, element=element)
        return self._converted(f"ext{sign}i" if wider else "trunci", element)

    def bitcast(self, element: Element) -> Value:
        """The same bits as another type. In a vector that may change the number of lanes."""
        if self.lanes is not None and element.bytes != self.element.bytes:
            lanes = self.lanes * self.element.bytes // element.bytes
            result = _shaped(scalar_type(element), lanes)
            return Value(
                pure(("lanes", self.ssa, result), lambda: vector.BitcastOp(self.ssa, result)), element, lanes
            )
        if scalar_type(element) == scalar_type(self.element):
            return replace(self, element=element)
        return self._converted("bitcast", element)

    def to_index(self) -> Value:
        if self.is_index:
            return self
        name = "index_cast" if self.element.is_signed_integer else "index_castui"
        return self._converted(name, Element.I64, IndexType())

    def _converted(self, name: str, element: Element, scalar: Attribute | None = None) -> Value:
        result = _shaped(scalar or scalar_type(element), self.lanes)
        op: Any = op_class(f"arith.{name}")
        return Value(pure((name, self.ssa, result), lambda: op(self.ssa, result)), element, self.lanes)

    def _pick(self, for_float: str, for_signed: str, for_unsigned: str | None) -> str:
        if self.element.is_float:
            return for_float
        return for_signed if self.element.is_signed_integer else for_unsigned or for_signed

    def _binary(
        self, other: Value | Number, for_float: str, for_signed: str, for_unsigned: str | None = None
    ) -> Value:
        return _apply(f"arith.{self._pick(for_float, for_signed, for_unsigned)}", self, self.like(other))

    def _compare(
        self, other: Value | Number, for_float: str, for_signed: str, for_unsigned: str | None = None
    ) -> Value:
        right = self.like(other)
        _require_same_type("a comparison", self, right)
        predicate = self._pick(for_float, for_signed, for_unsigned)
        op = arith.CmpfOp if self.element.is_float else arith.CmpiOp
        result = pure((predicate, self.ssa, right.ssa), lambda: op(self.ssa, right.ssa, predicate))
        return Value(result, Element.BOOL, self.lanes)

    def _is_identity(self, other: Value | Number, identity: int) -> bool:
        return isinstance(other, int) and other == identity and not self.element.is_float

    def equals(self, other: Value | Number) -> Value:
        return self._compare(other, "oeq", "eq")

    def differs(self, other: Value | Number) -> Value:
        return self._compare(other, "une", "ne")

    def __lt__(self, other: Value | Number) -> Value:
        return self._compare(other, "olt", "slt", "ult")

    def __le__(self, other: Value | Number) -> Value:
        return self._compare(other, "ole", "sle", "ule")

    def __gt__(self, other: Value | Number) -> Value:
        return self.like(other) < self

    def __ge__(self, other: Value | Number) -> Value:
        return self.like(other) <= self

    def __add__(self, other: Value | Number) -> Value:
        return self if self._is_identity(other, 0) else self._binary(other, "addf", "addi")

    def __sub__(self, other: Value | Number) -> Value:
        return self if self._is_identity(other, 0) else self._binary(other, "subf", "subi")

    def __mul__(self, other: Value | Number) -> Value:
        return self if self._is_identity(other, 1) else self._binary(other, "mulf", "muli")

    def __truediv__(self, other: Value | Number) -> Value:
        return self._binary(other, "divf", "divsi", "divui")

    def __mod__(self, other: Value | Number) -> Value:
        return self._binary(other, "remf", "remsi", "remui")

    def __and__(self, other: Value | Number) -> Value:
        return self._binary(other, "andi", "andi")

    def __or__(self, other: Value | Number) -> Value:
        return self._binary(other, "ori", "ori")

    def __xor__(self, other: Value | Number) -> Value:
        return self if self._is_identity(other, 0) else self._binary(other, "xori", "xori")

    def __lshift__(self, other: Value | Number) -> Value:
        return self if self._is_identity(other, 0) else self._binary(other, "shli", "shli")

    def __rshift__(self, other: Value | Number) -> Value:
        return self._binary(other, "shrsi", "shrsi", "shrui")

    def __neg__(self) -> Value:
        return _apply("arith.negf", self) if self.element.is_float else self.like(0) - self

    def __invert__(self) -> Value:
        return self ^ -1

    def __bool__(self) -> bool:
        raise InputError("a kernel's value has no truth while it is being built: use `when` or `select`")


def constant(value: Number, element: Element) -> Value:
    scalar = scalar_type(element)

    def make() -> arith.ConstantOp:
        if element.is_float:
            return arith.ConstantOp(FloatAttr(float(value), scalar))
        return arith.ConstantOp(IntegerAttr(int(value), scalar, truncate_bits=True))

    return Value(pure((repr(value), scalar), make), element)


def index(value: int) -> Value:
    return Value(
        pure(("index", value), lambda: arith.ConstantOp(IntegerAttr(value, IndexType()))), Element.I64
    )


def select(condition: Value, if_true: Value, if_false: Value) -> Value:
    _require_same_type("select", if_true, if_false)
    operands = condition.ssa, if_true.ssa, if_false.ssa
    return replace(if_true, ssa=pure(("select", *operands), lambda: arith.SelectOp(*operands)))


def minimum(left: Value, right: Value | Number) -> Value:
    """NaN wins, here and in `maximum`."""
    return left._binary(right, "minimumf", "minsi", "minui")


def maximum(left: Value, right: Value | Number) -> Value:
    return left._binary(right, "maximumf", "maxsi", "maxui")


def ceil_div(dividend: Value, divisor: Value | int) -> Value:
    """For integers that are not negative."""
    if dividend._is_identity(divisor, 1):
        return dividend
    return _apply("arith.ceildivui", dividend, dividend.like(divisor))


def math(name: str, *operands: Value) -> Value:
    """Any op of MLIR's math dialect whose operands and result have one type, such as "erf"."""
    return _apply(f"math.{name}", *operands)


def concatenate(vectors: Sequence[Value]) -> Value:
    """Joins vectors of one length. Their count is a power of two."""
    while len(vectors) > 1:
        pairs = zip(vectors[::2], vectors[1::2], strict=True)
        vectors = [_shuffle(low, high, range(2 * (low.lanes or 0))) for low, high in pairs]
    return vectors[0]


def _shuffle(first: Value, second: Value, lanes: Sequence[int]) -> Value:
    mask = tuple(lanes)
    result = pure((mask, first.ssa, second.ssa), lambda: vector.ShuffleOp(first.ssa, second.ssa, mask))
    return Value(result, first.element, len(mask))


def _apply(name: str, *operands: Value) -> Value:
    _require_same_type(name, *operands)
    op: Any = op_class(name)
    values = [operand.ssa for operand in operands]
    return replace(operands[0], ssa=pure((name, *values), lambda: op(*values)))


def _require_same_type(what: str, first: Value, *others: Value) -> None:
    for other in others:
        if (other.element, other.ssa.type) != (first.element, first.ssa.type):
            found = " and ".join(f"{value.element} ({value.ssa.type})" for value in (first, other))
            raise InputError(f"{what} needs operands of one type, got {found}")
