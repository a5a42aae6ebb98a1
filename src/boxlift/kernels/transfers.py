"""Brings the operands of a tile into registers, and sends its results out, each by its planned route."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from boxlift import language as bl
from boxlift.kernels.fragments import Fragment, Position
from boxlift.kernels.signature import StridedArray
from boxlift.language import mbarrier, tma
from boxlift.language.tiles import flat
from boxlift.plan import bits
from boxlift.plan.layouts import SharedLayout, ThreadLayout
from boxlift.plan.sections import Pointer, Route, Transfer


@dataclass(frozen=True)
class Operand:
    transfer: Transfer
    tensor: tma.Descriptor | StridedArray
    memory: bl.Tile | None
    """Its boxes, along the first axis."""
    at: Position
    layout: ThreadLayout

    @property
    def computing(self) -> Fragment:
        """What this thread computes on."""
        return Fragment(self.at, self.layout, self.transfer.axes, self.transfer.width)

    @property
    def moving(self) -> Fragment:
        """What this thread moves by pointer."""
        _, pointer = self.in_global
        layout = self.layout if self.transfer.route is Route.DIRECT else pointer.layout
        return Fragment(self.at, layout, self.transfer.axes, pointer.width)

    @property
    def in_global(self) -> tuple[StridedArray, Pointer]:
        assert isinstance(self.tensor, StridedArray) and self.transfer.pointer is not None
        return self.tensor, self.transfer.pointer

    @property
    def in_shared(self) -> tuple[bl.Array, SharedLayout]:
        assert self.memory is not None and self.transfer.shared is not None
        return flat(self.memory), self.transfer.shared

    def boxes(self) -> Iterator[tuple[tma.Descriptor, tuple[bl.Value | int, ...], bl.Tile]]:
        """The map, the coordinates (outermost first) and the shared memory of each copy."""
        shared = self.transfer.shared
        assert isinstance(self.tensor, tma.Descriptor) and self.memory is not None and shared is not None
        for number, start in enumerate(bits.span(shared.box_steps)):
            corner = [self.at.origin[a] + self.at.tile.coordinate(start, a) for a in self.transfer.axes]
            yield self.tensor, tuple(corner) or (0,), self.memory[number]


@dataclass(frozen=True)
class Inbox:
    """Receives one tile, or if made by `for_reuse`, one after another in the same shared memory."""

    prefetching: Sequence[Operand] = ()
    """Later stores, whose maps can be fetched while the loads are under way."""
    reused: bool = False
    barrier: mbarrier.Barrier | None = None
    parity: bl.Value | int = 0

    @classmethod
    def for_reuse(cls, operands: Sequence[object]) -> "Inbox":
        if not any(isinstance(operand, Transfer) and operand.route is Route.TMA for operand in operands):
            return cls(reused=True)
        barrier = mbarrier.create()
        with bl.one_thread():
            _initialize(barrier)
        bl.sync_threads()
        return cls(reused=True, barrier=barrier)

    def receive(self, loads: Sequence[Operand]) -> list[bl.Value]:
        """Starts every load before it waits for any."""
        copied, staged = _on(Route.TMA, loads), _on(Route.STAGED, loads)
        barrier = self._start_copies(copied) if copied else None
        fetched = [
            [] if operand.transfer.route is Route.TMA else operand.moving.read_global(*operand.in_global)
            for operand in loads
        ]
        for operand, chunks in zip(loads, fetched, strict=True):
            if operand.transfer.route is Route.STAGED:
                operand.moving.write_shared(*operand.in_shared, chunks)
        if staged or (copied and not self.reused):
            # This also keeps every thread off a new mbarrier until it is initialized.
            bl.sync_threads()
        if barrier is not None:
            barrier.wait(parity=self.parity)
        values = [
            operand.moving.gather(chunks)
            if operand.transfer.route is Route.DIRECT
            else operand.computing.gather(operand.computing.read_shared(*operand.in_shared))
            for operand, chunks in zip(loads, fetched, strict=True)
        ]
        if self.reused:
            _release(copied, staged)
        return values

    def _start_copies(self, copied: Sequence[Operand]) -> mbarrier.Barrier:
        barrier = self.barrier or mbarrier.create()
        with bl.one_thread():
            if not self.reused:
                _initialize(barrier)
            barrier.arrive_expecting(sum(operand.in_shared[1].bytes for operand in copied))
            for operand in copied:
                for descriptor, corner, box in operand.boxes():
                    tma.load(descriptor, corner, box, barrier)
            for operand in self.prefetching:
                if isinstance(operand.tensor, tma.Descriptor):
                    tma.prefetch(operand.tensor)
        return barrier


def send_out(stores: Sequence[Operand], results: Sequence[bl.Value]) -> None:
    for operand, result in zip(stores, results, strict=True):
        if operand.transfer.route is Route.DIRECT:
            operand.moving.write_global(*operand.in_global, operand.moving.scatter(result))
        else:
            operand.computing.write_shared(*operand.in_shared, operand.computing.scatter(result))
    copied, staged = _on(Route.TMA, stores), _on(Route.STAGED, stores)
    _release(copied, staged)
    if copied:
        with bl.one_thread():
            for operand in copied:
                for descriptor, corner, box in operand.boxes():
                    tma.store(descriptor, corner, box)
            tma.commit_stores()
    for operand in staged:
        operand.moving.write_global(*operand.in_global, operand.moving.read_shared(*operand.in_shared))
    if copied:
        with bl.one_thread():
            # The block's shared memory must outlive the copies' reads of it.
            tma.wait_stores()


def _on(route: Route, operands: Sequence[Operand]) -> list[Operand]:
    return [operand for operand in operands if operand.transfer.route is route]


def _initialize(barrier: mbarrier.Barrier) -> None:
    barrier.init(arrivals=1)
    mbarrier.fence_init()


def _release(copied: Sequence[Operand], staged: Sequence[Operand]) -> None:
    """Hands these operands' shared memory over to the copies and threads that use it next."""
    if copied:
        tma.fence()
    if copied or staged:
        bl.sync_threads()
