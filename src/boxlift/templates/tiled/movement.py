"""Loads the operands of a tile into registers, and stores its results, each by its planned route."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache, partial

from boxlift import language as bl
from boxlift.language.tensors import shared_access
from boxlift.language.tensors.block_pointer import BlockPointer
from boxlift.language.tensors.groups import is_writer
from boxlift.layout import LinearLayout
from boxlift.templates.emitter import Reader
from boxlift.templates.operands import Pointer, RealignedPointer, Route, Transfer
from boxlift.templates.position import TilePosition, tma_copy
from boxlift.templates.signature import Parameter
from boxlift.templates.tiled.async_copies import wait_for_copies
from boxlift.templates.tiled.packed_rows import PackedRows
from boxlift.templates.tiled.realigned_rows import RealignedRows


@dataclass(frozen=True, eq=False)
class TileOperand:
    """One tensor's part of the tile at one position."""

    transfer: Transfer
    tensor: Parameter
    at: TilePosition
    tile: bl.Tile | None

    @property
    def layout(self) -> LinearLayout:
        """The layout in which the threads compute on it."""
        return self.at.layout_along(self.transfer.axes)

    @property
    def staging_layout(self) -> LinearLayout:
        """The coalesced layout in which the threads move it between global and shared memory."""
        method = self.transfer.method
        assert isinstance(method, Pointer) and method.layout is not None
        return method.layout.replicated(self.at.layout.thread_count)

    @property
    def in_global(self) -> BlockPointer:
        return self.at.block_pointer(self.transfer, self.tensor)

    @property
    def in_shared(self) -> bl.Tile:
        assert self.tile is not None
        return self.tile

    @property
    def packed(self) -> PackedRows:
        return PackedRows(self.in_global, self.in_shared, self.at.layout.thread_count)

    @property
    def realigned(self) -> RealignedRows:
        pointer = self.transfer.method
        assert isinstance(pointer, RealignedPointer)
        return RealignedRows(self.in_global, self.in_shared, pointer, self.at.layout.thread_count)

    @property
    def copy(self) -> tuple[bl.Descriptor, tuple[bl.Value | int, ...], bl.Tile]:
        return tma_copy(self.transfer, self.tensor, self.at.origin, self.in_shared)


def receive(loads: Sequence[TileOperand], later_stores: Sequence[TileOperand]) -> list[Reader]:
    """Loads one tile, starting every load before it waits for any.

    The tensor maps of `later_stores` are prefetched while the loads are in flight.
    """
    if not _on(Route.TMA, loads):
        return _load_by_pointer(loads, sync=False)
    barrier = bl.mbarrier.create()
    with bl.one_thread():
        _initialize(barrier)
        _start_copies(loads, barrier)
        for store in later_stores:
            if isinstance(store.tensor, bl.Descriptor):
                bl.tma.prefetch(store.tensor)
    # The sync keeps every thread off the new mbarrier until it is initialized.
    readers = _load_by_pointer(loads, sync=True)
    barrier.wait(parity=0)
    return readers


class Ring:
    """Loads the tiles of a loop's steps, with the copies of the next `stages` steps always in flight.

    `loads(step, stage)` gives the operands of one step, in the shared memory of one stage.
    """

    def __init__(
        self,
        loads: Callable[[bl.Value, bl.Value], Sequence[TileOperand]],
        count: bl.Value,
        stages: int,
        *,
        has_copies: bool,
    ) -> None:
        self._loads, self._count, self._stages = loads, count, stages
        self._barriers = bl.mbarrier.create(stages) if has_copies else None
        if self._barriers:
            with bl.one_thread():
                _initialize(self._barriers)
                for step in bl.loop(bl.constant(0, count.element), bl.minimum(count, stages)):
                    _start_copies(loads(step, step), self._barriers[step])
            bl.sync_threads()

    def receive(self, step: bl.Value) -> list[Reader]:
        """Reads a step's operands into registers, and at once refills their stage."""
        stage, ahead = step % self._stages, step + self._stages
        loads = self._loads(step, stage)
        readers: list[Reader] = list(map(cache, _load_by_pointer(loads, sync=False)))
        if self._barriers:
            self._barriers[stage].wait(parity=step // self._stages)
        for read in readers:
            read()
        _release(loads)
        if self._barriers:
            with bl.when((bl.thread_index() == 0) & (ahead < self._count)):
                _start_copies(self._loads(ahead, stage), self._barriers[stage])
        return readers


def send(stores: Sequence[TileOperand], results: Sequence[bl.Tensor]) -> None:
    for store, result in zip(stores, results, strict=True):
        if store.transfer.route is Route.DIRECT:
            store.in_global.write(result.layout, result.values)
        elif store.transfer.route is Route.REALIGNED:
            store.realigned.write(result.layout, result.values)
        else:
            tile = store.packed.without_overlap if store.transfer.route is Route.PACKED else store.in_shared
            shared_access.store(tile, result.layout, result.values)
    _release(stores)
    if copied := _on(Route.TMA, stores):
        with bl.one_thread():
            for store in copied:
                bl.tma.store(*store.copy)
            bl.tma.commit_stores()
    for store in _on(Route.PACKED, stores):
        store.packed.store()
    for store in _on(Route.REALIGNED, stores):
        store.realigned.store()
    for store in _on(Route.STAGED, stores):
        layout = store.staging_layout
        store.in_global.write(layout, shared_access.load(store.in_shared, layout))
    if copied:
        with bl.one_thread():
            # The block's shared memory must outlive the copies' reads of it.
            bl.tma.wait_stores()


def _start_copies(loads: Sequence[TileOperand], barrier: bl.mbarrier.Barrier) -> None:
    copies = [load.copy for load in _on(Route.TMA, loads)]
    barrier.arrive_expecting(sum(tile.bytes for _, _, tile in copies))
    for copy in copies:
        bl.tma.load(*copy, barrier)


def _load_by_pointer(loads: Sequence[TileOperand], *, sync: bool) -> list[Reader]:
    """Gives a reader for every operand. Call those of TMA's operands once their barrier completes."""
    for load in (packed := _on(Route.PACKED, loads)):
        load.packed.load()
    realigned = {load: load.realigned.load() for load in _on(Route.REALIGNED, loads)}
    layouts = {load: load.staging_layout for load in _on(Route.STAGED, loads)}
    staged = {load: load.in_global.read(layout, is_writer(layout)) for load, layout in layouts.items()}
    direct = {load: load.in_global.read(load.layout, load.at.is_active) for load in _on(Route.DIRECT, loads)}
    for load, heads in realigned.items():
        load.realigned.deposit(heads)
    for load, values in staged.items():
        shared_access.store(load.in_shared, layouts[load], values)
    if packed or realigned:
        wait_for_copies()
    if sync or staged or packed or realigned:
        bl.sync_threads()

    def read(load: TileOperand) -> bl.Tensor:
        if load in realigned:
            values = load.realigned.read(load.layout)
        else:
            values = direct[load] if load in direct else shared_access.load(load.in_shared, load.layout)
        return bl.Tensor(values.cast(load.transfer.element), load.layout)

    return [partial(read, load) for load in loads]


def _on(route: Route, operands: Sequence[TileOperand]) -> list[TileOperand]:
    return [operand for operand in operands if operand.transfer.route is route]


def _initialize(barrier: bl.mbarrier.Barrier) -> None:
    barrier.init(arrivals=1)
    bl.mbarrier.fence_init()


def _release(operands: Sequence[TileOperand]) -> None:
    """Orders the threads' accesses to these operands' shared memory before its next use."""
    if _on(Route.TMA, operands):
        bl.tma.fence()
    if any(operand.tile for operand in operands):
        bl.sync_threads()
