"""Brings the operands of a tile into registers, and sends its results out, each by its planned route."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property, partial

from boxlift import language as bl
from boxlift.kernels.fragments import Fragment, Position
from boxlift.kernels.packed import PackedTile
from boxlift.kernels.signature import StridedArray
from boxlift.language import mbarrier, tma
from boxlift.language.tiles import flat
from boxlift.plan.layouts import SharedLayout, ThreadLayout
from boxlift.plan.sections import Pointer, Route, Transfer


@dataclass(frozen=True, eq=False)
class Operand:
    transfer: Transfer
    tensor: tma.Descriptor | StridedArray
    memory: bl.Tile | None
    """Its boxes, along the first axis."""
    at: Position
    layout: ThreadLayout

    @cached_property
    def computing(self) -> Fragment:
        """What this thread computes on."""
        return Fragment(self.at, self.layout, self.transfer.axes, self.transfer.width)

    @cached_property
    def moving(self) -> Fragment:
        """What this thread moves by pointer."""
        _, pointer = self.in_global
        layout = self.layout if self.transfer.route is Route.DIRECT else pointer.layout
        return Fragment(self.at, layout, self.transfer.axes, pointer.width)

    @property
    def packed(self) -> PackedTile:
        assert self.memory is not None and self.transfer.packing is not None
        return PackedTile(self.at, self.transfer.axes, self.transfer.packing, flat(self.memory))

    @property
    def in_global(self) -> tuple[StridedArray, Pointer]:
        assert isinstance(self.tensor, StridedArray) and self.transfer.pointer is not None
        return self.tensor, self.transfer.pointer

    @property
    def in_shared(self) -> tuple[bl.Array, SharedLayout]:
        assert self.memory is not None and self.transfer.shared is not None
        return flat(self.memory), self.transfer.shared

    def copies(self) -> Iterator[tuple[tma.Descriptor, tuple[bl.Value | int, ...], bl.Tile]]:
        """The map, the coordinates (outermost first) and the shared memory of each copy."""
        shared, axes = self.transfer.shared, self.transfer.axes
        assert isinstance(self.tensor, tma.Descriptor) and self.memory is not None and shared is not None
        if shared.stacked:
            *outer, inner = (self.at.origin[axis] for axis in axes)
            yield self.tensor, (inner // shared.box[-1], *outer, 0), self.memory
            return
        for place, start in shared.boxes:
            corner = [self.at.origin[axis] + self.at.tile.coordinate(start, axis) for axis in axes]
            yield self.tensor, tuple(corner) or (0,), self.memory[place]


Reader = Callable[[], bl.Value]


def receive(loads: Sequence[Operand], later_stores: Sequence[Operand]) -> list[Reader]:
    """Brings in one tile, starting every load before it waits for any.

    The maps of `later_stores` are fetched while the loads are under way.
    """
    copied = _on(Route.TMA, loads)
    if not copied:
        return _arrive(loads, sync=False)
    barrier = mbarrier.create()
    with bl.one_thread():
        _initialize(barrier)
        _start_copies(copied, barrier)
        for operand in later_stores:
            if isinstance(operand.tensor, tma.Descriptor):
                tma.prefetch(operand.tensor)
    # The sync keeps every thread off the new mbarrier until it is initialized.
    readers = _arrive(loads, sync=True)
    barrier.wait(parity=0)
    return readers


class Ring:
    """Brings in the tiles of a loop's steps, with the copies of the next `stages` always under way.

    `loads(step, stage)` gives the operands of one step, in the shared memory of one stage.
    """

    def __init__(
        self,
        loads: Callable[[bl.Value, bl.Value], Sequence[Operand]],
        count: bl.Value,
        stages: int,
        *,
        copies: bool,
    ) -> None:
        self._loads, self._count, self._stages = loads, count, stages
        self._barriers = mbarrier.create(stages) if copies else None
        if self._barriers:
            with bl.one_thread():
                _initialize(self._barriers)
                for step in bl.loop(bl.constant(0, count.element), bl.minimum(count, stages)):
                    _start_copies(_on(Route.TMA, loads(step, step)), self._barriers[step])
            bl.sync_threads()

    def receive(self, step: bl.Value) -> list[bl.Value]:
        """Reads a step's operands into registers, and at once refills their stage."""
        stage, ahead = step % self._stages, step + self._stages
        loads = self._loads(step, stage)
        readers = _arrive(loads, sync=False)
        if self._barriers:
            self._barriers[stage].wait(parity=step // self._stages)
        values = [read() for read in readers]
        _release(loads)
        if self._barriers:
            with bl.when((bl.thread_index() == 0) & (ahead < self._count)):
                _start_copies(_on(Route.TMA, self._loads(ahead, stage)), self._barriers[stage])
        return values


def _start_copies(copied: Sequence[Operand], barrier: mbarrier.Barrier) -> None:
    copies = [copy for operand in copied for copy in operand.copies()]
    barrier.arrive_expecting(sum(tile.bytes for _, _, tile in copies))
    for descriptor, corner, tile in copies:
        tma.load(descriptor, corner, tile, barrier)


def _arrive(loads: Sequence[Operand], *, sync: bool) -> list[Reader]:
    """Loads what comes by pointer. The readers of TMA's operands may be called once their barrier opens."""
    staged = _on(Route.STAGED, loads)
    pieces = {operand: operand.packed.fetch(operand.in_global[0]) for operand in _on(Route.PACKED, loads)}
    chunks = {each: each.moving.read_global(*each.in_global) for each in staged + _on(Route.DIRECT, loads)}
    for operand, fetched in pieces.items():
        operand.packed.deposit(fetched)
    for operand in staged:
        operand.moving.write_shared(*operand.in_shared, chunks[operand])
    if sync or staged or pieces:
        bl.sync_threads()
    return [partial(_read, operand, chunks.get(operand, ())) for operand in loads]


def _read(operand: Operand, chunks: Sequence[bl.Value]) -> bl.Value:
    if operand.transfer.route is Route.DIRECT:
        vector = operand.moving.gather(chunks)
    elif operand.transfer.route is Route.PACKED:
        vector = operand.computing.gather(operand.packed.read(operand.computing))
    else:
        vector = operand.computing.gather(operand.computing.read_shared(*operand.in_shared))
    return vector.cast(operand.transfer.element)


def send_out(stores: Sequence[Operand], results: Sequence[bl.Value]) -> None:
    for operand, result in zip(stores, results, strict=True):
        if operand.transfer.route is Route.DIRECT:
            operand.moving.write_global(*operand.in_global, operand.moving.scatter(result))
        elif operand.transfer.route is Route.PACKED:
            operand.packed.write(operand.computing, operand.computing.scatter(result))
        else:
            operand.computing.write_shared(*operand.in_shared, operand.computing.scatter(result))
    _release(stores)
    copied = _on(Route.TMA, stores)
    if copied:
        with bl.one_thread():
            for operand in copied:
                for descriptor, corner, box in operand.copies():
                    tma.store(descriptor, corner, box)
            tma.commit_stores()
    for operand in _on(Route.PACKED, stores):
        operand.packed.flush(operand.in_global[0])
    for operand in _on(Route.STAGED, stores):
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


def _release(operands: Sequence[Operand]) -> None:
    """Hands these operands' shared memory over to the copies and threads that use it next."""
    if _on(Route.TMA, operands):
        tma.fence()
    if any(operand.memory for operand in operands):
        bl.sync_threads()
