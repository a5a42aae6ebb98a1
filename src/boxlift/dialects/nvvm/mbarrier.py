"""`nvvm.mbarrier.*`. Each op has a twin ending in `.shared`, which takes a pointer to shared memory."""

from xdsl.dialects.builtin import IntAttr, i1, i32, i64
from xdsl.dialects.llvm import LLVMPointerType
from xdsl.ir import Attribute
from xdsl.irdl import IRDLOperation, operand_def, opt_operand_def, result_def

from boxlift.dialects.definitions import PREDICATE, named, require
from boxlift.dialects.spaces import Space

SHARED_POINTER = LLVMPointerType(IntAttr(int(Space.SHARED)))


class _OnBarrier(IRDLOperation):
    def verify_(self) -> None:
        if self.name.endswith(".shared"):
            require(self.operands[0].type == SHARED_POINTER, "needs a pointer to shared memory, !llvm.ptr<3>")


class _Counting(_OnBarrier):
    address = operand_def(LLVMPointerType)
    count = operand_def(i32)
    predicate = opt_operand_def(i1)

    assembly_format = f"$address `,` $count {PREDICATE} attr-dict `:` type(operands)"


class _Inval(_OnBarrier):
    address = operand_def(LLVMPointerType)

    assembly_format = "$address attr-dict `:` type($address)"


class _Arrive(_OnBarrier):
    address = operand_def(LLVMPointerType)
    token = result_def(i64)

    assembly_format = "$address attr-dict `:` type($address) `->` type($token)"


class _ArriveNoComplete(_OnBarrier):
    address = operand_def(LLVMPointerType)
    count = operand_def(i32)
    token = result_def(i64)

    assembly_format = "$address `,` $count attr-dict `:` type(operands) `->` type($token)"


class _TestWait(_OnBarrier):
    address = operand_def(LLVMPointerType)
    token = operand_def(i64)
    done = result_def(i1)

    assembly_format = "$address `,` $token attr-dict `:` type(operands) `->` type($done)"


class _TryWaitParity(_OnBarrier):
    address = operand_def(LLVMPointerType)
    phase = operand_def(i32)
    ticks = operand_def(i32)

    assembly_format = "$address `,` $phase `,` $ticks attr-dict `:` type(operands)"


_FAMILIES: dict[str, type[IRDLOperation]] = {
    "init": _Counting,
    "inval": _Inval,
    "arrive": _Arrive,
    "arrive.nocomplete": _ArriveNoComplete,
    "arrive.expect_tx": _Counting,
    "test.wait": _TestWait,
    "try_wait.parity": _TryWaitParity,
}
_BY_NAME = {
    name: named(family, name)
    for action, family in _FAMILIES.items()
    for name in (f"nvvm.mbarrier.{action}", f"nvvm.mbarrier.{action}.shared")
}
OPS = list(_BY_NAME.values())


def mbarrier_op(action: str, pointer_type: Attribute) -> type[IRDLOperation]:
    """The twin that suits the pointer."""
    return _BY_NAME[f"nvvm.mbarrier.{action}{'.shared' if pointer_type == SHARED_POINTER else ''}"]
