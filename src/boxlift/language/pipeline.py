"""A ring of stages between the thread that loads tiles and the warps that use them."""

from boxlift.core.elements import Element
from boxlift.language import mbarrier, tma
from boxlift.language.builder import current, static_int, trace_error
from boxlift.language.cluster import cluster_arrive, cluster_wait
from boxlift.language.control import Variable, when
from boxlift.language.ranges import assume
from boxlift.language.threads import (
    lane_index,
    one_thread,
    require_warps,
    sync_threads,
    sync_warp,
)
from boxlift.language.values import Value, select
from boxlift.target.limits import WARP_THREADS


class Pipeline:
    """Keeps a full and an empty barrier for each stage, and each thread's place in the ring.

    Every thread of the block makes it together, before any role.

    Args:
        stages: The number of stages in the ring.
        consumer_warps: How many warps release each stage.
        multicast: Whether the blocks of the cluster load into each other. A stage is then empty only when
            the consumers of all have released it, and the kernel must end with `sync_cluster`.
    """

    def __init__(self, stages: int, *, consumer_warps: int, multicast: bool = False) -> None:
        builder, stages = current(), static_int(stages, "a count of stages", least=1)
        if len(builder.scope.threads) != builder.threads:
            raise trace_error("a pipeline is made by the whole block: make it before the roles")
        if not static_int(consumer_warps, "consumer_warps", least=1) <= builder.threads // WARP_THREADS:
            raise trace_error(f"the block has {builder.threads // WARP_THREADS} warps, got {consumer_warps=}")
        self._blocks = builder.cluster if multicast else 1
        self._full, self._empty = mbarrier.create(stages), mbarrier.create(stages)
        with one_thread():
            self._full.init(arrivals=1)
            self._empty.init(arrivals=consumer_warps * self._blocks)
            mbarrier.fence_init()
        sync_threads()
        if self._blocks > 1:
            cluster_arrive(relaxed=True)
            cluster_wait()
        # On a new barrier, a wait for parity 1 passes at once: every stage starts empty.
        self._to_fill, self._to_use, self._to_release = (
            _PipelineState(stages, parity) for parity in (1, 0, 0)
        )

    def acquire(self, byte_count: Value | int) -> tuple[Value, mbarrier.Barrier]:
        """Waits until the next stage is empty. Gives it, and the barrier that its loads report to.

        One thread calls this, always the same.
        """
        stage, parity = self._to_fill.advance()
        self._empty[stage].wait(parity=parity)
        full = self._full[stage]
        full.arrive_expect_tx(byte_count)
        return stage, full

    def wait(self) -> Value:
        """Waits until the next stage is full, and gives it. Every thread of the consumers calls this."""
        stage, parity = self._to_use.advance()
        self._full[stage].wait(parity=parity)
        return stage

    def release(self, *, fence: bool = True) -> None:
        """Hands back the oldest stage that this warp still holds. Every thread of the consumers calls this.

        The fence is needed after ordinary reads of the stage, and not if only wgmmas read it.
        """
        require_warps("release")
        stage, _ = self._to_release.advance()
        if fence:
            tma.fence()
        sync_warp()
        lane = lane_index()
        with when(lane < self._blocks):
            self._empty[stage].arrive(block=lane if self._blocks > 1 else None)


def skip(ring: Pipeline, count: Value) -> None:
    """Passes over stages that other warps use. Parities repeat, so the next wait must follow theirs."""
    ring._to_use.skip(count)
    ring._to_release.skip(count)


class _PipelineState:
    """A place in the ring: a stage, and the parity of the phase to wait for, as in CUTLASS."""

    def __init__(self, stages: int, parity: int) -> None:
        self._stages, self._stage, self._parity = stages, Variable(0), Variable(parity)

    def advance(self) -> tuple[Value, Value]:
        """Gives the stage and the parity from before the step."""
        stage, parity = self._stage.value, self._parity.value
        assume(stage, range(self._stages))
        wraps = stage == self._stages - 1
        self._stage.value, self._parity.value = select(wraps, 0, stage + 1), parity ^ wraps
        return stage, parity

    def skip(self, count: Value) -> None:
        laps, stage = divmod((self._stage.value + count).cast(Element.U32), self._stages)
        self._stage.value, self._parity.value = stage, self._parity.value ^ laps & 1
