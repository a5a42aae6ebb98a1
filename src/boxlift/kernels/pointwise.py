"""The pointwise kernel: each thread block brings one tile in, computes on it, and sends it out."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import accumulate

from boxlift import language as bl
from boxlift.hopper.elements import Element
from boxlift.kernels.arithmetic import evaluate
from boxlift.kernels.fragments import Fragment, Position
from boxlift.kernels.signature import SectionParameters, StridedArray, declare, stored_as
from boxlift.language import mbarrier, tma
from boxlift.plan import bits
from boxlift.plan.layouts import SharedLayout, ThreadLayout
from boxlift.plan.pointwise import KernelPlan, Pointer, Route, Section, Transfer

NAME = "pointwise"


def build(plan: KernelPlan) -> bl.Module:
    module = bl.Module(NAME, threads=plan.threads)
    with module.host():
        declared = [declare(module, section) for section in plan.sections]
        ends = list(accumulate(blocks for _, blocks in declared))
        boundaries = [module.parameter(end.cast(Element.U32)) for end in ends[:-1]]
    with module.kernel():
        needs_barrier = any(
            isinstance(operand, Transfer) and operand.route is Route.TMA
            for section in plan.sections
            for operand in section.operands
        )
        barrier = mbarrier.create() if needs_barrier else None
        block = bl.block_index()
        for i, (section, (parameters, _)) in enumerate(zip(plan.sections, declared, strict=True)):
            started = i == 0 or block >= boundaries[i - 1]
            with (
                bl.when(started),
                bl.when(i == len(boundaries) or block < boundaries[i]),
                module.shared_scope(),
            ):
                at = _locate(section, parameters, block - boundaries[i - 1] if i else block, plan.threads)
                _run_tile(module, section, parameters, at, barrier)
    module.launch(blocks=ends[-1])
    return module


def _locate(section: Section, parameters: SectionParameters, tile_number: bl.Value, threads: int) -> Position:
    """Tiles are numbered in the order of the largest output's memory."""
    numbers = []
    for count in reversed(parameters.inner_tile_counts):
        numbers.append(tile_number % count)
        tile_number /= count
    numbers.append(tile_number)
    origin = [
        n.cast(Element.I32) * size for n, size in zip(reversed(numbers), section.tile.shape, strict=True)
    ]
    return Position(section.tile, origin, parameters.extents, bl.thread_index().cast(Element.I32), threads)


@dataclass(frozen=True)
class _Operand:
    transfer: Transfer
    tensor: tma.Descriptor | StridedArray
    memory: bl.SharedBuffer | None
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
        return Fragment(self.at, pointer.layout, self.transfer.axes, pointer.width)

    @property
    def in_global(self) -> tuple[StridedArray, Pointer]:
        assert isinstance(self.tensor, StridedArray) and self.transfer.pointer is not None
        return self.tensor, self.transfer.pointer

    @property
    def in_shared(self) -> tuple[bl.Array, SharedLayout]:
        assert self.memory is not None and self.transfer.shared is not None
        return self.memory.array(stored_as(self.transfer.element)), self.transfer.shared

    def boxes(self) -> Iterator[tuple[tma.Descriptor, list[bl.Value], tma.Box]]:
        """The map, the coordinates (outermost first) and the shared memory of each copy."""
        shared = self.transfer.shared
        assert isinstance(self.tensor, tma.Descriptor) and self.memory is not None and shared is not None
        for number, start in enumerate(bits.span(shared.box_steps)):
            corner = [self.at.origin[a] + self.at.tile.coordinate(start, a) for a in self.transfer.axes]
            yield self.tensor, corner or [bl.index(0)], self.tensor.box_in(self.memory, number)


def _run_tile(
    module: bl.Module,
    section: Section,
    parameters: SectionParameters,
    at: Position,
    barrier: mbarrier.Barrier | None,
) -> None:
    operands = [
        _Operand(transfer, tensor, _allocate(module, transfer), at, section.layout)
        for transfer, tensor in zip(section.transfers, parameters.tensors, strict=True)
    ]
    loads, stores = operands[: -len(section.stores)], operands[-len(section.stores) :]
    lanes = 1 << len(section.layout.registers)
    loaded, scalars = iter(_bring_in(loads, stores, at, barrier)), iter(parameters.scalars)
    inputs = [
        next(loaded).cast(operand.element)
        if isinstance(operand, Transfer)
        else next(scalars).cast(operand).broadcast(lanes)
        for operand in section.operands
    ]
    results = evaluate(section.formula, inputs, lanes)
    _send_out(stores, [result.cast(stored_as(result.element)) for result in results], at)


def _allocate(module: bl.Module, transfer: Transfer) -> bl.SharedBuffer | None:
    shared = transfer.shared
    return None if shared is None else module.allocate_shared(shared.bytes, swizzled=bool(shared.swizzle))


def _on(route: Route, operands: Sequence[_Operand]) -> list[_Operand]:
    return [operand for operand in operands if operand.transfer.route is route]


def _bring_in(
    loads: Sequence[_Operand], stores: Sequence[_Operand], at: Position, barrier: mbarrier.Barrier | None
) -> list[bl.Value]:
    """Starts every load before it waits for any."""
    copied, staged = _on(Route.TMA, loads), _on(Route.STAGED, loads)
    if copied:
        assert barrier is not None
        with bl.when(at.thread.equals(0)):
            barrier.init(arrivals=1)
            mbarrier.fence_init()
            barrier.arrive_expecting(sum(operand.in_shared[1].bytes for operand in copied))
            for operand in copied:
                for descriptor, corner, box in operand.boxes():
                    tma.load(descriptor, corner, box, barrier)
            for operand in _on(Route.TMA, stores):
                assert isinstance(operand.tensor, tma.Descriptor)
                tma.prefetch(operand.tensor)
    fetched = [
        [] if operand.transfer.route is Route.TMA else operand.moving.read_global(*operand.in_global)
        for operand in loads
    ]
    for operand, chunks in zip(loads, fetched, strict=True):
        if operand.transfer.route is Route.STAGED:
            operand.moving.write_shared(*operand.in_shared, chunks)
    if copied or staged:
        # This also keeps every thread off the mbarrier until it is initialized.
        bl.sync_threads()
    if copied:
        assert barrier is not None
        barrier.wait(parity=0)
    return [
        operand.moving.gather(chunks)
        if operand.transfer.route is Route.DIRECT
        else operand.computing.gather(operand.computing.read_shared(*operand.in_shared))
        for operand, chunks in zip(loads, fetched, strict=True)
    ]


def _send_out(stores: Sequence[_Operand], results: Sequence[bl.Value], at: Position) -> None:
    for operand, result in zip(stores, results, strict=True):
        if operand.transfer.route is Route.DIRECT:
            operand.moving.write_global(*operand.in_global, operand.moving.scatter(result))
        else:
            operand.computing.write_shared(*operand.in_shared, operand.computing.scatter(result))
    copied, staged = _on(Route.TMA, stores), _on(Route.STAGED, stores)
    if copied:
        tma.fence_shared()
    if copied or staged:
        bl.sync_threads()
    if copied:
        with bl.when(at.thread.equals(0)):
            for operand in copied:
                for descriptor, corner, box in operand.boxes():
                    tma.store(descriptor, corner, box)
            tma.commit_stores()
    for operand in staged:
        operand.moving.write_global(*operand.in_global, operand.moving.read_shared(*operand.in_shared))
    if copied:
        with bl.when(at.thread.equals(0)):
            # The block's shared memory must outlive the copies' reads of it.
            tma.wait_until_stores_are_read()
