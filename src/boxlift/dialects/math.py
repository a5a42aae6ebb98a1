"""`math`: xDSL's ops, and those that MLIR has gained since."""

from typing import ClassVar, Self

from xdsl.dialects import math
from xdsl.dialects.arith import FastMathFlagsAttr
from xdsl.dialects.builtin import i1
from xdsl.ir import Dialect, SSAValue
from xdsl.irdl import (
    IRDLOperation,
    VarConstraint,
    irdl_op_definition,
    operand_def,
    prop_def,
    result_def,
    traits_def,
)
from xdsl.parser import Parser
from xdsl.printer import Printer
from xdsl.traits import Pure

from boxlift.dialects.definitions import Value, named, require, shaped_like


@irdl_op_definition
class ErfcOp(math.FloatingPointLikeUnaryMathOperation):
    name = "math.erfc"
    traits = traits_def(Pure())


@irdl_op_definition
class SincosOp(IRDLOperation):
    name = "math.sincos"
    T: ClassVar = VarConstraint("T", math.floatingPointLike)

    operand = operand_def(T)
    fastmath = prop_def(FastMathFlagsAttr, default_value=FastMathFlagsAttr("none"))
    sin = result_def(T)
    cos = result_def(T)
    traits = traits_def(Pure())

    assembly_format = "$operand (`fastmath` `` $fastmath^)? attr-dict `:` type($operand)"


@irdl_op_definition
class ClampFOp(IRDLOperation):
    name = "math.clampf"
    T: ClassVar = VarConstraint("T", math.floatingPointLike)

    value = operand_def(T)
    least = operand_def(T)
    most = operand_def(T)
    fastmath = prop_def(FastMathFlagsAttr, default_value=FastMathFlagsAttr("none"))
    result = result_def(T)
    traits = traits_def(Pure())

    assembly_format = (
        "$value `to` ` ` `[` $least `,` $most `]` (`fastmath` `` $fastmath^)? attr-dict `:` type($result)"
    )


class _Classification(IRDLOperation):
    T: ClassVar = VarConstraint("T", math.floatingPointLike)

    operand = operand_def(T)
    result = result_def()
    fastmath = prop_def(FastMathFlagsAttr, default_value=FastMathFlagsAttr("none"))
    traits = traits_def(Pure())

    def __init__(self, operand: Value) -> None:
        super().__init__(operands=[operand], result_types=[shaped_like(SSAValue.get(operand).type, i1)])

    def verify_(self) -> None:
        require(self.result.type == shaped_like(self.operand.type, i1), "must give one i1 for each element")

    @classmethod
    def parse(cls, parser: Parser) -> Self:
        operand = parser.parse_unresolved_operand()
        parser.parse_punctuation(":")
        return cls(parser.resolve_operand(operand, parser.parse_type()))

    def print(self, printer: Printer) -> None:
        printer.print_string(" ")
        printer.print_operand(self.operand)
        printer.print_string(" : ")
        printer.print_attribute(self.operand.type)


_CLASSIFICATIONS = [named(_Classification, f"math.is{kind}") for kind in ("nan", "inf", "finite", "normal")]
MATH = Dialect("math", [*math.Math.operations, ErfcOp, SincosOp, ClampFOp, *_CLASSIFICATIONS], [])
