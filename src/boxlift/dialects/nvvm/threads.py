"""The `nvvm` ops with which threads find their place, exchange values, and order their accesses."""

from typing import ClassVar, Self

from xdsl.dialects.builtin import I32, IntegerAttr, IntegerType, UnitAttr, f32, i1, i32
from xdsl.dialects.llvm import LLVMStructType
from xdsl.ir import Attribute, Operation
from xdsl.irdl import (
    AnyOf,
    IRDLOperation,
    irdl_attr_definition,
    irdl_op_definition,
    operand_def,
    opt_operand_def,
    opt_prop_def,
    prop_def,
    result_def,
    traits_def,
)
from xdsl.parser import Parser
from xdsl.printer import Printer
from xdsl.traits import Pure

from boxlift.dialects.definitions import IN_DICTIONARY, SEGMENTS, BareChoice, BracketedChoice, named, require

_VECTOR_REGISTERS = (
    "tid",
    "ntid",
    "ctaid",
    "nctaid",
    "clusterid",
    "nclusterid",
    "cluster.ctaid",
    "cluster.nctaid",
)
SPECIAL_REGISTERS = (
    *(f"{register}.{axis}" for register in _VECTOR_REGISTERS for axis in "xyz"),
    *("laneid", "warpsize", "cluster.ctarank", "cluster.nctarank"),
)


class _SpecialRegister(IRDLOperation):
    result = result_def(i32)
    traits = traits_def(Pure())

    @classmethod
    def parse(cls, parser: Parser) -> Self:
        if parser.parse_optional_keyword("range"):  # A hint since LLVM 20.
            parser.parse_comma_separated_list(
                parser.Delimiter.ANGLE, lambda: parser.parse_optional_type() or parser.parse_integer()
            )
        attributes = parser.parse_optional_attr_dict()
        parser.parse_punctuation(":")
        return cls.create(result_types=[parser.parse_type()], attributes=attributes)

    def print(self, printer: Printer) -> None:
        printer.print_op_attributes(self.attributes, reserved_attr_names=["range"])
        printer.print_string(" : i32")


class Bare(IRDLOperation):
    """An op with no operands and no results."""

    assembly_format = "attr-dict"


class _ClusterBarrier(IRDLOperation):
    aligned = opt_prop_def(UnitAttr)
    irdl_options = (IN_DICTIONARY,)

    assembly_format = "attr-dict"


@irdl_op_definition
class BarrierOp(IRDLOperation):
    name = "nvvm.barrier"

    barrier_id = opt_operand_def(i32)
    threads = opt_operand_def(i32)
    irdl_options = (SEGMENTS,)

    assembly_format = "(`id` `=` $barrier_id^)? (`number_of_threads` `=` $threads^)? attr-dict"

    def verify_(self) -> None:
        require(
            self.barrier_id or not self.threads, "barrier id is missing, it should be set between 0 to 15"
        )


@irdl_op_definition
class BarrierArriveOp(IRDLOperation):
    name = "nvvm.barrier.arrive"

    barrier_id = opt_operand_def(i32)
    threads = operand_def(i32)

    assembly_format = "(`id` `=` $barrier_id^)? `number_of_threads` `=` $threads attr-dict"


@irdl_op_definition
class SyncWarpOp(IRDLOperation):
    name = "nvvm.bar.warp.sync"

    mask = operand_def(i32)

    assembly_format = "$mask attr-dict `:` type($mask)"


@irdl_attr_definition
class ProxyKindAttr(BracketedChoice):
    name = "nvvm.proxy_kind"
    CHOICES: ClassVar = ("alias", "async", "async.global", "async.shared", "tensormap", "generic")


@irdl_attr_definition
class SharedSpaceAttr(BracketedChoice):
    name = "nvvm.shared_space"
    CHOICES: ClassVar = ("cta", "cluster")


@irdl_op_definition
class FenceProxyOp(IRDLOperation):
    name = "nvvm.fence.proxy"

    kind = prop_def(ProxyKindAttr)
    space = opt_prop_def(SharedSpaceAttr)
    irdl_options = (IN_DICTIONARY,)

    assembly_format = "attr-dict"

    def __init__(self, kind: str = "async.shared", space: str = "cta") -> None:
        """`space` counts only for `async.shared`."""
        shared_space = SharedSpaceAttr(space) if kind == "async.shared" else None
        super().__init__(properties={"kind": ProxyKindAttr(kind), "space": shared_space})

    def verify_(self) -> None:
        require(self.kind.data not in ("tensormap", "generic"), f"has no two-way {self.kind.data} fence")
        if self.kind.data == "async.shared":
            require(self.space, "async_shared fence requires space attribute")
        else:
            require(not self.space, "only async_shared fence can have space attribute")


@irdl_op_definition
class FenceMbarrierInitOp(Bare):
    name = "nvvm.fence.mbarrier.init"


@irdl_op_definition
class ElectSyncOp(IRDLOperation):
    name = "nvvm.elect.sync"

    mask = opt_operand_def(i32)
    elected = result_def(i1)

    assembly_format = "($mask^)? attr-dict `->` type($elected)"

    def __init__(self) -> None:
        super().__init__(operands=[None], result_types=[i1])


@irdl_attr_definition
class ShflKindAttr(BareChoice):
    name = "nvvm.shfl_kind"
    CHOICES: ClassVar = ("bfly", "up", "down", "idx")


@irdl_op_definition
class ShflOp(IRDLOperation):
    name = "nvvm.shfl.sync"

    mask = operand_def(i32)
    value = operand_def(AnyOf.get(i32, f32))
    offset = operand_def(i32)
    clamp = operand_def(i32)
    kind = prop_def(ShflKindAttr)
    return_value_and_is_valid = opt_prop_def(UnitAttr)
    result = result_def()
    irdl_options = (IN_DICTIONARY,)

    assembly_format = (
        "$kind $mask `,` $value `,` $offset `,` $clamp attr-dict `:` type($value) `->` type($result)"
    )

    def verify_(self) -> None:
        pair = LLVMStructType.from_type_list([self.value.type, i1])
        wanted = pair if self.return_value_and_is_valid else self.value.type
        require(
            self.result.type == wanted, "must give its value's type, paired with an i1 if it is asked for"
        )


@irdl_attr_definition
class ReduxKindAttr(BareChoice):
    name = "nvvm.redux_kind"
    CHOICES: ClassVar = ("add", "and", "max", "min", "or", "umax", "umin", "xor")


@irdl_op_definition
class ReduxOp(IRDLOperation):
    name = "nvvm.redux.sync"

    value = operand_def(i32)
    mask = operand_def(i32)
    kind = prop_def(ReduxKindAttr)
    result = result_def(i32)

    assembly_format = "$kind $value `,` $mask attr-dict `:` type($value) `->` type($result)"


@irdl_op_definition
class VoteBallotOp(IRDLOperation):
    name = "nvvm.vote.ballot.sync"

    mask = operand_def(i32)
    vote = operand_def(i1)
    result = result_def(IntegerType(32))

    assembly_format = "$mask `,` $vote attr-dict `:` type($result)"


@irdl_attr_definition
class RegisterActionAttr(BareChoice):
    name = "nvvm.action"
    CHOICES: ClassVar = ("increase", "decrease")


@irdl_op_definition
class SetMaxRegisterOp(IRDLOperation):
    name = "nvvm.setmaxregister"

    count = prop_def(IntegerAttr[I32], prop_name="regCount")
    action = prop_def(RegisterActionAttr)

    assembly_format = "$action $regCount attr-dict"

    def verify_(self) -> None:
        count = self.count.value.data
        require(count % 8 == 0, f"new register size must be multiple of 8, but is {count}")
        require(24 <= count <= 256, f"new register size must be in between 24 to 256, but is {count}")


ATTRIBUTES: list[type[Attribute]] = [
    ProxyKindAttr,
    SharedSpaceAttr,
    ShflKindAttr,
    ReduxKindAttr,
    RegisterActionAttr,
]
OPS: list[type[Operation]] = [
    *(named(_SpecialRegister, f"nvvm.read.ptx.sreg.{register}") for register in SPECIAL_REGISTERS),
    *(named(_ClusterBarrier, f"nvvm.cluster.{name}") for name in ("arrive", "arrive.relaxed", "wait")),
    *(named(Bare, name) for name in ("nvvm.barrier0", "nvvm.fence.sc.cluster")),
    BarrierOp,
    BarrierArriveOp,
    SyncWarpOp,
    FenceProxyOp,
    FenceMbarrierInitOp,
    ElectSyncOp,
    ShflOp,
    ReduxOp,
    VoteBallotOp,
    SetMaxRegisterOp,
]
