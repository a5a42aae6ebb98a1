"""`index`, which xDSL lacks. Each op means what an `arith` op means on a 64-bit integer."""

from typing import ClassVar

from xdsl.dialects.arith import CMPI_COMPARISON_OPERATIONS
from xdsl.dialects.builtin import BoolAttr, IndexType, IntegerAttr, i1
from xdsl.ir import Dialect
from xdsl.irdl import (
    IRDLOperation,
    irdl_attr_definition,
    irdl_op_definition,
    operand_def,
    prop_def,
    result_def,
    traits_def,
)
from xdsl.traits import Pure

from boxlift.dialects.arith import CastOp
from boxlift.dialects.definitions import BareChoice, named

ARITH_EQUIVALENTS = {
    **{f"index.{name}": f"arith.{name}i" for name in ("add", "sub", "mul", "and", "or", "xor", "shl")},
    **{
        f"index.{name}{sign}": f"arith.{name}{sign}i"
        for name in ("div", "ceildiv", "rem", "max", "min", "shr")
        for sign in "su"
    },
    "index.floordivs": "arith.floordivsi",
}


class _Binary(IRDLOperation):
    lhs = operand_def(IndexType)
    rhs = operand_def(IndexType)
    result = result_def(IndexType)
    traits = traits_def(Pure())

    assembly_format = "$lhs `,` $rhs attr-dict"


@irdl_attr_definition
class PredicateAttr(BareChoice):
    name = "index.cmp_predicate"
    CHOICES: ClassVar = tuple(CMPI_COMPARISON_OPERATIONS)


@irdl_op_definition
class CmpOp(IRDLOperation):
    name = "index.cmp"

    lhs = operand_def(IndexType)
    rhs = operand_def(IndexType)
    pred = prop_def(PredicateAttr)
    result = result_def(i1)
    traits = traits_def(Pure())

    assembly_format = "$pred `(` $lhs `,` $rhs `)` attr-dict"


@irdl_op_definition
class ConstantOp(IRDLOperation):
    name = "index.constant"

    value = prop_def(IntegerAttr[IndexType])
    result = result_def(IndexType)
    traits = traits_def(Pure())

    assembly_format = "attr-dict $value"


@irdl_op_definition
class BoolConstantOp(IRDLOperation):
    name = "index.bool.constant"

    value = prop_def(BoolAttr)
    result = result_def(i1)
    traits = traits_def(Pure())

    assembly_format = "attr-dict $value"


INDEX = Dialect(
    "index",
    [
        *(named(_Binary, name) for name in ARITH_EQUIVALENTS),
        *(named(CastOp, name) for name in ("index.casts", "index.castu")),
        *(CmpOp, ConstantOp, BoolConstantOp),
    ],
    [PredicateAttr],
)
