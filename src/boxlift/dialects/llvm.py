"""`llvm`: xDSL's ops, and the few that it lacks."""

from typing import ClassVar, Self, cast

from xdsl.dialects import llvm
from xdsl.dialects.builtin import IntegerType, UnitAttr, VectorType
from xdsl.ir import Dialect, Operation
from xdsl.irdl import (
    AnyAttr,
    IRDLOperation,
    VarConstraint,
    irdl_op_definition,
    operand_def,
    result_def,
    traits_def,
)
from xdsl.parser import Parser
from xdsl.traits import Pure

from boxlift.dialects.definitions import named


class LoadOp(llvm.LoadOp):
    @classmethod
    def parse(cls, parser: Parser) -> Self:
        volatile = parser.parse_optional_keyword("volatile")
        op = super().parse(parser)
        if volatile:
            op.attributes["volatile_"] = UnitAttr()
        return cast(Self, op)


class _Cast(IRDLOperation):
    value = operand_def()
    result = result_def()
    traits = traits_def(Pure())

    assembly_format = "$value attr-dict `:` type($value) `to` type($result)"


AddrSpaceCastOp = named(_Cast, "llvm.addrspacecast")


@irdl_op_definition
class PoisonOp(IRDLOperation):
    name = "llvm.mlir.poison"

    result = result_def()
    traits = traits_def(Pure())

    assembly_format = "attr-dict `:` type($result)"


@irdl_op_definition
class ExtractElementOp(IRDLOperation):
    name = "llvm.extractelement"
    T: ClassVar = VarConstraint("T", AnyAttr())

    vector = operand_def(VectorType.constr(T))
    position = operand_def(IntegerType)
    result = result_def(T)
    traits = traits_def(Pure())

    assembly_format = "$vector `[` $position `:` type($position) `]` attr-dict `:` type($vector)"


_OURS: list[type[Operation]] = [
    LoadOp,
    AddrSpaceCastOp,
    PoisonOp,
    ExtractElementOp,
    *(named(_Cast, f"llvm.{name}") for name in ("fptosi", "fptoui", "uitofp")),
]
LLVM = Dialect("llvm", [*llvm.LLVM.operations, *_OURS], list(llvm.LLVM.attributes))
