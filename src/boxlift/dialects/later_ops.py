"""Ops that MLIR gained after LLVM 19. Each is replaced as it is read, mostly by `llvm.inline_asm`."""

from collections.abc import Sequence
from typing import ClassVar

from xdsl.dialects import llvm
from xdsl.dialects.builtin import IntegerType, i1, i16, i32, i64
from xdsl.dialects.llvm import LLVMPointerType
from xdsl.ir import Attribute, Operation, SSAValue
from xdsl.irdl import (
    IRDLOperation,
    irdl_attr_definition,
    irdl_op_definition,
    operand_def,
    opt_operand_def,
    opt_prop_def,
    opt_result_def,
    prop_def,
    result_def,
)

from boxlift.dialects.definitions import (
    IN_DICTIONARY,
    PREDICATE,
    SEGMENTS,
    BareChoice,
    BracketedChoice,
    named,
)
from boxlift.dialects.nvvm.copies import PrefetchTensorMapOp
from boxlift.dialects.nvvm.mbarrier import SHARED_POINTER, mbarrier_op
from boxlift.dialects.spaces import Space


@irdl_attr_definition
class ScopeAttr(BracketedChoice):
    name = "nvvm.mem_scope"
    CHOICES: ClassVar = ("cta", "cluster", "gpu", "sys")


@irdl_attr_definition
class VoteKindAttr(BareChoice):
    name = "nvvm.vote_sync_kind"
    CHOICES: ClassVar = ("any", "all", "ballot", "uni")


class LaterOp(IRDLOperation):
    def replacement(self) -> Sequence[Operation]:
        """The last op gives the results."""
        raise NotImplementedError


def _space(pointer: SSAValue) -> int:
    return int(getattr(getattr(pointer.type, "addr_space", None), "data", Space.GENERIC))


def _constraint(value_type: Attribute) -> str:
    if isinstance(value_type, IntegerType):
        return {1: "b", 16: "h", 32: "r"}.get(value_type.bitwidth, "l")
    space = getattr(getattr(value_type, "addr_space", None), "data", Space.GENERIC)
    return "r" if space in (Space.SHARED, Space.CLUSTER) else "l"


def _assembly(op: Operation, text: str, operands: Sequence[SSAValue] | None = None) -> list[Operation]:
    """`$0` is the op's result if it has one, and the operands follow."""
    operands = op.operands if operands is None else operands
    constraints = [f"={_constraint(each)}" for each in op.result_types] + [
        _constraint(each.type) for each in operands
    ]
    joined = ",".join([*constraints, "~{memory}"])
    return [llvm.InlineAsmOp(text, joined, operands, op.result_types, has_side_effects=True)]


class _OnBarrier(LaterOp):
    scope = opt_prop_def(ScopeAttr)
    relaxed = opt_prop_def()
    irdl_options = (IN_DICTIONARY,)

    def modifiers(self, order: str) -> str:
        order = "relaxed" if self.is_relaxed else order
        spaces: dict[int, str] = {Space.SHARED: ".shared::cta", Space.CLUSTER: ".shared::cluster"}
        scope = self.scope.data if self.scope else "cta"
        return f".{order}.{scope}{spaces.get(_space(self.operands[0]), '')}.b64"

    @property
    def is_relaxed(self) -> bool:
        return bool(getattr(getattr(self.relaxed, "value", None), "data", False))

    def as_in_llvm_19(self) -> list[Operation]:
        """The plain op, or nothing if this one uses what LLVM 19 lacked."""
        if (
            self.is_relaxed
            or (self.scope and self.scope.data != "cta")
            or _space(self.operands[0]) == Space.CLUSTER
        ):
            return []
        plain = mbarrier_op(self.name.removeprefix("nvvm.mbarrier."), self.operands[0].type)
        return [
            plain.create(operands=self.operands, result_types=self.result_types, attributes=self.attributes)
        ]


@irdl_op_definition
class _ArriveOp(_OnBarrier):
    name = "nvvm.mbarrier.arrive"

    address = operand_def(LLVMPointerType)
    count = opt_operand_def(i32)
    token = opt_result_def(i64)

    assembly_format = "$address (`,` $count^)? attr-dict `:` type($address) (`->` type($token)^)?"

    def replacement(self) -> Sequence[Operation]:
        token, first = ("$0", 1) if self.token else ("_", 0)
        count = f", ${first + 1}" if self.count else ""
        plain = self.as_in_llvm_19() if self.token and not self.count else []
        return plain or _assembly(
            self, f"mbarrier.arrive{self.modifiers('release')} {token}, [${first}]{count};"
        )


@irdl_op_definition
class _ArriveExpectTxOp(_OnBarrier):
    name = "nvvm.mbarrier.arrive.expect_tx"

    address = operand_def(LLVMPointerType)
    count = operand_def(i32)
    predicate = opt_operand_def(i1)
    token = opt_result_def(i64)

    assembly_format = f"$address `,` $count {PREDICATE} attr-dict `:` type(operands) (`->` type($token)^)?"

    def replacement(self) -> Sequence[Operation]:
        token, first = ("$0", 1) if self.token else ("_", 0)
        guard = f"@${first + 2} " if self.predicate else ""
        text = (
            f"{guard}mbarrier.arrive.expect_tx{self.modifiers('release')} {token}, [${first}], ${first + 1};"
        )
        return ([] if self.token else self.as_in_llvm_19()) or _assembly(self, text)


@irdl_op_definition
class _ExpectTxOp(_OnBarrier):
    name = "nvvm.mbarrier.expect_tx"

    address = operand_def(LLVMPointerType)
    count = operand_def(i32)

    assembly_format = "$address `,` $count attr-dict `:` type(operands)"

    def replacement(self) -> Sequence[Operation]:
        return _assembly(self, f"mbarrier.expect_tx{self.modifiers('relaxed')} [$0], $1;")


class _Wait(_OnBarrier):
    """An `i32` is a parity, and an `i64` a token."""

    address = operand_def(LLVMPointerType)
    state = operand_def(IntegerType)
    ticks = opt_operand_def(i32)
    done = result_def(i1)

    assembly_format = "$address `,` $state (`,` $ticks^)? attr-dict `:` type(operands) `->` type($done)"

    def replacement(self) -> Sequence[Operation]:
        is_test = self.name.endswith("test.wait")
        action = ("test_wait" if is_test else "try_wait") + (".parity" if self.state.type == i32 else "")
        text = f"mbarrier.{action}{self.modifiers('acquire')} $0, [$1], $2{', $3' if self.ticks else ''};"
        return (self.as_in_llvm_19() if action == "test_wait" else []) or _assembly(self, text)


@irdl_op_definition
class _AcquireFenceOp(LaterOp):
    name = "nvvm.fence.proxy.acquire"

    scope = prop_def(ScopeAttr)
    address = operand_def(LLVMPointerType())
    size = operand_def(i32)

    assembly_format = "$scope $address `,` $size attr-dict"

    def replacement(self) -> Sequence[Operation]:
        # PTX allows only 128 as the size.
        return _assembly(
            self, f"fence.proxy.tensormap::generic.acquire.{self.scope.data} [$0], 128;", [self.address]
        )


@irdl_op_definition
class _ReleaseFenceOp(LaterOp):
    name = "nvvm.fence.proxy.release"

    scope = prop_def(ScopeAttr)

    assembly_format = "$scope attr-dict"

    def replacement(self) -> Sequence[Operation]:
        return _assembly(self, f"fence.proxy.tensormap::generic.release.{self.scope.data};")


@irdl_op_definition
class _VoteOp(LaterOp):
    name = "nvvm.vote.sync"

    mask = operand_def(i32)
    vote = operand_def(i1)
    kind = prop_def(VoteKindAttr)
    result = result_def(IntegerType)

    assembly_format = "$kind $mask `,` $vote attr-dict `->` type($result)"

    def replacement(self) -> Sequence[Operation]:
        return _assembly(
            self, f"vote.sync.{self.kind.data}.{'b32' if self.kind.data == 'ballot' else 'pred'} $0, $2, $1;"
        )


@irdl_op_definition
class _MapaOp(LaterOp):
    name = "nvvm.mapa"

    address = operand_def(LLVMPointerType)
    rank = operand_def(i32)
    result = result_def(LLVMPointerType)

    assembly_format = "$address `,` $rank attr-dict `:` type($address) `->` type($result)"

    def replacement(self) -> Sequence[Operation]:
        if _space(self.address) == Space.GENERIC:
            return _assembly(self, "mapa.u64 $0, $1, $2;")
        text, constraints = "mapa.shared::cluster.u32 $0, $1, $2;", "=r,r,r"
        mapped = llvm.InlineAsmOp(text, constraints, self.operands, [i32], has_side_effects=True)
        return [mapped, llvm.IntToPtrOp.create(operands=mapped.results, result_types=self.result_types)]


@irdl_op_definition
class _FlatLoadOp(LaterOp):
    name = "nvvm.cp.async.bulk.shared.cluster.global"

    target = operand_def(LLVMPointerType)
    source = operand_def(LLVMPointerType)
    barrier = operand_def(SHARED_POINTER)
    size = operand_def(i32)
    mask = opt_operand_def(i16)
    hint = opt_operand_def(i64)
    irdl_options = (SEGMENTS,)

    assembly_format = (
        "$target `,` $source `,` $barrier `,` $size (`multicast_mask` `=` $mask^)? "
        "(`l2_cache_hint` `=` $hint^)? attr-dict `:` type($target) `,` type($source)"
    )

    def replacement(self) -> Sequence[Operation]:
        options = (".multicast::cluster" if self.mask else "") + (".L2::cache_hint" if self.hint else "")
        rest = "".join(f", ${position}" for position in range(4, len(self.operands)))
        opcode = "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes"
        return _assembly(self, f"{opcode}{options} [$0], [$1], $3, [$2]{rest};")


@irdl_op_definition
class _FlatStoreOp(LaterOp):
    name = "nvvm.cp.async.bulk.global.shared.cta"

    target = operand_def(LLVMPointerType)
    source = operand_def(SHARED_POINTER)
    size = operand_def(i32)

    assembly_format = "$target `,` $source `,` $size attr-dict `:` type($target) `,` type($source)"

    def replacement(self) -> Sequence[Operation]:
        return _assembly(self, "cp.async.bulk.global.shared::cta.bulk_group [$0], [$1], $2;")


@irdl_op_definition
class _PrefetchOp(LaterOp):
    name = "nvvm.prefetch"

    descriptor = operand_def(LLVMPointerType)
    predicate = opt_operand_def(i1)

    assembly_format = f"`tensormap` `,` $descriptor {PREDICATE} attr-dict `:` type(operands)"

    def replacement(self) -> Sequence[Operation]:
        return [PrefetchTensorMapOp.create(operands=self.operands)]


OPS: list[type[Operation]] = [
    *(named(_Wait, f"nvvm.mbarrier.{name}") for name in ("test.wait", "try_wait")),
    _ArriveOp,
    _ArriveExpectTxOp,
    _ExpectTxOp,
    _AcquireFenceOp,
    _ReleaseFenceOp,
    _VoteOp,
    _MapaOp,
    _FlatLoadOp,
    _FlatStoreOp,
    _PrefetchOp,
]
ATTRIBUTES: list[type[Attribute]] = [ScopeAttr, VoteKindAttr]
