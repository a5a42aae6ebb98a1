"""Barriers in shared memory, which count both arrivals and the bytes of copies."""

from dataclasses import dataclass

from xdsl.ir import SSAValue

from boxlift.dialects import nvgpu, nvvm
from boxlift.hopper.elements import Element
from boxlift.language.builder import emit
from boxlift.language.values import Value, constant, index

_SUSPEND_NANOSECONDS = 10_000_000
"""How long one try may sleep. A wait tries again until the phase is over."""


@dataclass(frozen=True)
class Barrier:
    group: SSAValue
    number: SSAValue

    def init(self, *, arrivals: int) -> None:
        emit(nvgpu.MBarrierInitOp(self.group, self.number, index(arrivals).ssa))

    def arrive_expecting(self, byte_count: int) -> None:
        """Arrives once, and keeps the phase open until copies have brought this many bytes."""
        emit(nvgpu.MBarrierArriveExpectTxOp(self.group, self.number, index(byte_count).ssa))

    def wait(self, *, parity: Value | int) -> None:
        """Waits for the phase of this parity to end. The first has parity 0."""
        phase = parity.cast(Element.BOOL) if isinstance(parity, Value) else constant(parity, Element.BOOL)
        ticks = index(_SUSPEND_NANOSECONDS)
        emit(nvgpu.MBarrierTryWaitParityOp(self.group, self.number, phase.ssa, ticks.ssa))


def create() -> Barrier:
    return Barrier(emit(nvgpu.MBarrierCreateOp()).results[0], index(0).ssa)


def fence_init() -> None:
    """Lets copies see this thread's `init`s. CUTLASS uses one fence, older CUDA guides the other."""
    emit(nvvm.FenceMbarrierInitOp())
    emit(nvvm.FenceProxyOp())
