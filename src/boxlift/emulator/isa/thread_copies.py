"""Asynchronous copies of a few bytes for each thread: cp.async, st.async and red.async."""

import numpy as np

from boxlift.core.errors import FaultKind
from boxlift.emulator.decoder import Decoder
from boxlift.emulator.isa import reductions
from boxlift.emulator.isa.barrier import grouped
from boxlift.emulator.isa.bulk import ON_MBARRIER
from boxlift.emulator.isa.mbarrier import locator
from boxlift.emulator.isa.memory import note_width, without_policy
from boxlift.emulator.isa.move import take_space
from boxlift.emulator.isa.registry import mnemonic, rule
from boxlift.emulator.layout import WINDOWS
from boxlift.emulator.machine import mbarriers, shared_access, spaces
from boxlift.emulator.machine.access import Access
from boxlift.emulator.machine.cohort import ThreadGroup
from boxlift.emulator.machine.events import Queue
from boxlift.emulator.ptx.types import PRED, U32, UNITS, WORD_TYPES, Array, packed, stacked, unpacked

_READ = Access(reads=True)
_UNCOUNTED = _READ._replace(is_counted=False)


def _first_bytes(group: ThreadGroup, address: Array, sizes: Array, width: int) -> Array:
    """Loads `sizes` bytes of each unit, and leaves the rest zero."""
    if sizes.size == 1 and sizes.item() >= width:
        return spaces.load(group, "global", address, width, _READ)
    everyone, value = group.lanes, np.zeros((1, 1), UNITS[width])
    cut_sizes = np.where(sizes < width, sizes, 0).astype(np.int64)
    has_cuts = bool(everyone.where(cut_sizes > 0))
    if whole := everyone.where(sizes >= width):
        with spaces.only(group, whole):
            value = spaces.load(group, "global", address, width, _UNCOUNTED if has_cuts else _READ)
    if not has_cuts:
        return value
    # A unit lies in one sector, so the first bytes stand for the whole request in the counters.
    with spaces.only(group, everyone.where(sizes > 0) or everyone):
        spaces.load(group, "global", address, 1, _READ)
    # A unit that is cut short is read in aligned pieces, one for each bit of its size.
    for piece in (8, 4, 2, 1):
        if cut := everyone.where(cut_sizes & piece != 0):
            start = cut_sizes & -2 * piece
            with spaces.only(group, cut):
                part = spaces.load(group, "global", address + start, piece, _UNCOUNTED)
            is_place = np.arange(0, width, piece) == start[..., None]
            value = packed(unpacked(value, UNITS[piece]) | part[..., None] * is_place)
    return value


@rule("cp.async")
def _copy(d: Decoder) -> None:
    if (take_space(d), take_space(d)) != ("shared", "global"):
        raise d.unsupported(" between these state spaces")
    to_operand, from_operand, size, *rest = without_policy(d, 3, 4)
    if (width := d.immediate(size)) not in (4, 8, 16):
        raise d.invalid("the size must be 4, 8 or 16 bytes")
    note_width(d, "shared", width)
    target, source = d.address(to_operand, "shared"), d.address(from_operand, "global")
    register = d.register(rest[0]) if rest else None
    ignores = register is not None and register.type is PRED
    limit = d.read(rest[0] if rest else size, PRED if ignores else U32)

    def run(group: ThreadGroup) -> None:
        lanes = group.lanes
        access = shared_access.plan(group, target(group), width)
        sizes = np.where(limit(group), 0, width) if ignores else limit(group)
        values = lanes.pick(_first_bytes(group, source(group), sizes, width))
        group.cohort.events.copying_by_threads(group, access, values)
        shared_access.put(group, access, values)

    d.emit(run)


@rule("cp.async.commit_group", "cp.async.wait_group", "cp.async.wait_all")
def _group(d: Decoder) -> None:
    action = d.instruction.opcode.rpartition(".")[2]
    pending = d.immediate(d.operands(1)[0]) if action == "wait_group" else 0

    def run(group: ThreadGroup) -> None:
        if action != "wait_group":
            group.cohort.events.committed(group, Queue.COPY)
        if action != "commit_group":
            group.cohort.events.awaited_copies(group, pending)

    d.emit(run)


@rule("st.async", "red.async")
def _send(d: Decoder) -> None:
    d.ignore(("weak", "relaxed", "cluster"))
    d.need((ON_MBARRIER,))
    operation = d.need(reductions.OPERATIONS[:-2]) if mnemonic(d) == "red" else "exch"
    space, count, kind = take_space(d), int(d.take(("v2", "v4"), "v1")[1]), d.type(WORD_TYPES)
    place, source, barrier_operand = d.operands(3)
    address, window, width = d.address(place, space), 0 if space else WINDOWS["shared"], kind.bytes * count
    readers = [d.read(item, kind) for item in d.items(source, count)]
    locate = locator(d, barrier_operand, space, local=False)
    reduction = reductions.reduction_of(operation, kind.dtype if operation != "exch" else UNITS[kind.bytes])
    if not reduction:
        raise d.unsupported(f" for .{kind.name}")
    note_width(d, space, width)

    def run(group: ThreadGroup) -> None:
        cohort, lanes = group.cohort, group.lanes
        barriers, stride = locate(group), cohort.grid.shared_stride
        index = shared_access.resolve(group, lanes.common(address(group))[None] - window, width, width)[0]
        if (apart := index // stride != barriers // stride).any():
            problem = "the mbarrier must lie in the CTA that receives the data"
            fix = "map both addresses to the same rank"
            raise group.fault(FaultKind.BARRIER_MISUSE, problem, fix, by=group.name_offenders(apart)[0])
        values = lanes.pick(packed(stacked([read(group) for read in readers])))
        values, memory = np.broadcast_to(values, (cohort.size, lanes.count)), cohort.shared.view(UNITS[width])
        for columns, (barrier_index,) in grouped(np.arange(lanes.count), barriers):
            subset, units = lanes.threads[columns], index[columns] // width
            barrier = mbarriers.find(group, barrier_index, subset)
            cohort.events.sending(group, barrier, subset, units, width, operation != "exch")
            places = (np.arange(cohort.size)[:, None] * memory.shape[1] + units).ravel()
            operands = [unpacked(values[:, columns].ravel(), reduction.dtype)]
            serial = reductions.serialize(places, memory.take, reduction, operands)
            memory.put(serial.places, serial.after)
            mbarriers.deliver(group, barrier, subset, width * len(subset))

    d.emit(run)
