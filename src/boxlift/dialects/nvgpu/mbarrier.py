"""`nvgpu.mbarrier.*`. No op declares its memory effects, so that no pass may drop, merge or move one."""

from xdsl.dialects.builtin import IndexType, i1, i32, i64
from xdsl.ir import Operation
from xdsl.irdl import AnyOf, IRDLOperation, irdl_op_definition, operand_def, opt_operand_def, result_def

from boxlift.dialects.definitions import PREDICATE, Value
from boxlift.dialects.nvgpu.directives import BarrierId, Phase
from boxlift.dialects.nvgpu.types import MBarrierGroupType, MBarrierTokenType

_BARRIER = "$barriers custom<BarrierId>($barrier_id)"


@irdl_op_definition
class MBarrierCreateOp(IRDLOperation):
    name = "nvgpu.mbarrier.create"

    barriers = result_def(MBarrierGroupType)

    assembly_format = "attr-dict `->` type($barriers)"

    def __init__(self, count: int = 1) -> None:
        super().__init__(result_types=[MBarrierGroupType(count)])


class _Counting(IRDLOperation):
    barriers = operand_def(MBarrierGroupType)
    count = operand_def(IndexType)
    barrier_id = operand_def(IndexType)
    predicate = opt_operand_def(i1)

    custom_directives = (BarrierId,)
    assembly_format = f"{_BARRIER} `,` $count {PREDICATE} attr-dict `:` type($barriers)"

    def __init__(
        self, barriers: Value, barrier_id: Value, count: Value, *, predicate: Value | None = None
    ) -> None:
        super().__init__(operands=[barriers, count, barrier_id, predicate])


@irdl_op_definition
class MBarrierInitOp(_Counting):
    """`count` is the number of arrivals that ends a phase."""

    name = "nvgpu.mbarrier.init"


@irdl_op_definition
class MBarrierArriveExpectTxOp(_Counting):
    """Arrives once, and adds `count` bytes to what the phase waits for."""

    name = "nvgpu.mbarrier.arrive.expect_tx"


@irdl_op_definition
class MBarrierInvalOp(IRDLOperation):
    """Makes the barrier plain memory again, so that it may be initialized anew. MLIR has no such op."""

    name = "nvgpu.mbarrier.inval"

    barriers = operand_def(MBarrierGroupType)
    barrier_id = operand_def(IndexType)

    custom_directives = (BarrierId,)
    assembly_format = f"{_BARRIER} attr-dict `:` type($barriers)"

    def __init__(self, barriers: Value, barrier_id: Value) -> None:
        super().__init__(operands=[barriers, barrier_id])


@irdl_op_definition
class MBarrierGetOp(IRDLOperation):
    """The barrier's address as an integer."""

    name = "nvgpu.mbarrier.get"

    barriers = operand_def(MBarrierGroupType)
    barrier_id = operand_def(IndexType)
    address = result_def(AnyOf.get(i32, i64))

    custom_directives = (BarrierId,)
    assembly_format = f"{_BARRIER} attr-dict `:` type($barriers) `->` type($address)"


@irdl_op_definition
class MBarrierArriveOp(IRDLOperation):
    name = "nvgpu.mbarrier.arrive"

    barriers = operand_def(MBarrierGroupType)
    barrier_id = operand_def(IndexType)
    token = result_def(MBarrierTokenType)

    custom_directives = (BarrierId,)
    assembly_format = f"{_BARRIER} attr-dict `:` type($barriers) `->` type($token)"

    def __init__(self, barriers: Value, barrier_id: Value) -> None:
        super().__init__(operands=[barriers, barrier_id], result_types=[MBarrierTokenType()])


@irdl_op_definition
class MBarrierArriveNoCompleteOp(IRDLOperation):
    """Arrives `count` times, which must not end the phase."""

    name = "nvgpu.mbarrier.arrive.nocomplete"

    barriers = operand_def(MBarrierGroupType)
    barrier_id = operand_def(IndexType)
    count = operand_def(IndexType)
    token = result_def(MBarrierTokenType)

    custom_directives = (BarrierId,)
    assembly_format = f"{_BARRIER} `,` $count attr-dict `:` type($barriers) `->` type($token)"

    def __init__(self, barriers: Value, barrier_id: Value, count: Value) -> None:
        super().__init__(operands=[barriers, barrier_id, count], result_types=[MBarrierTokenType()])


@irdl_op_definition
class MBarrierTestWaitOp(IRDLOperation):
    """Whether the token's phase is over. It never blocks."""

    name = "nvgpu.mbarrier.test.wait"

    barriers = operand_def(MBarrierGroupType)
    token = operand_def(MBarrierTokenType)
    barrier_id = operand_def(IndexType)
    done = result_def(i1)

    custom_directives = (BarrierId,)
    assembly_format = f"{_BARRIER} `,` $token attr-dict `:` type($barriers) `,` type($token)"

    def __init__(self, barriers: Value, barrier_id: Value, token: Value) -> None:
        super().__init__(operands=[barriers, token, barrier_id], result_types=[i1])


@irdl_op_definition
class MBarrierTryWaitParityOp(IRDLOperation):
    """Blocks until the phase of this parity is over, sleeping at most `ticks` nanoseconds at a time."""

    name = "nvgpu.mbarrier.try_wait.parity"

    barriers = operand_def(MBarrierGroupType)
    phase = operand_def(i1)
    ticks = operand_def(IndexType)
    barrier_id = operand_def(IndexType)

    custom_directives = (BarrierId, Phase)
    assembly_format = f"{_BARRIER} `,` custom<Phase>($phase) `,` $ticks attr-dict `:` type($barriers)"

    def __init__(self, barriers: Value, barrier_id: Value, phase: Value, ticks: Value) -> None:
        super().__init__(operands=[barriers, phase, ticks, barrier_id])


OPS: list[type[Operation]] = [
    MBarrierCreateOp,
    MBarrierInitOp,
    MBarrierInvalOp,
    MBarrierGetOp,
    MBarrierArriveOp,
    MBarrierArriveNoCompleteOp,
    MBarrierArriveExpectTxOp,
    MBarrierTestWaitOp,
    MBarrierTryWaitParityOp,
]
