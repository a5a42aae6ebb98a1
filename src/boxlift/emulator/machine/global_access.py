"""Threads' loads and stores in global memory: their addresses are checked here."""

import numpy as np

from boxlift.core.errors import FaultKind
from boxlift.emulator.machine.access import Access
from boxlift.emulator.machine.bad_address import BadAddress
from boxlift.emulator.machine.cohort import ThreadGroup
from boxlift.emulator.machine.global_memory import AddressPattern, Footprint
from boxlift.emulator.machine.taint import reaches_output
from boxlift.emulator.ptx.types import Array, all_true

_ZERO = np.zeros(1, np.int64)


def footprint_of(group: ThreadGroup, addresses: Array, width: int, *, writes: bool) -> Footprint:
    """Checks and counts an access. Takes addresses as `Lanes.pick` gives them."""
    footprint = _checked_footprint(group, addresses, width, writes=writes)
    group.cohort.events.used_sectors(group, footprint)
    return footprint


def _checked_footprint(group: ThreadGroup, addresses: Array, width: int, *, writes: bool) -> Footprint:
    lanes = group.lanes
    footprint = None
    if lanes.uniform:
        bases = addresses[:, 0].copy()
        offsets = addresses[0] - addresses[0, 0, ...]
        if len(bases) == 1 or all_true(addresses - offsets == bases[:, None]):
            patterns, key = group.cohort.grid.patterns, (AddressPattern, offsets.tobytes(), lanes, width)
            if (pattern := patterns.get(key)) is None:
                pattern = patterns[key] = AddressPattern(offsets, lanes.threads, width)
            footprint = pattern.at(bases)
        else:
            rows = np.arange(len(bases)).repeat(lanes.count)
            footprint = Footprint(_ZERO, addresses.ravel(), np.tile(lanes.threads, len(bases)), width, rows)
    else:
        footprint = Footprint(_ZERO, addresses[0], lanes.threads, width, lanes.clusters)
    bases = footprint.bases
    if (
        not footprint.pattern.is_aligned
        or (bases.item() if len(bases) == 1 else np.bitwise_or.reduce(bases)) % width
    ):
        by, first = group.name_offenders(addresses % width != 0)
        where = group.cohort.grid.memory.describe(int(addresses[first]))
        problem = (
            f"a {width}-byte access must be {width}-byte aligned, but lies {addresses[first] % width} "
            f"past, at {where}"
        )
        fault = group.fault(FaultKind.MISALIGNED, problem, "align the data, or use narrower accesses", by=by)
        raise BadAddress(fault, addresses % width != 0)
    require_inside(group, footprint, writes=writes)
    return footprint


def require_inside(
    group: ThreadGroup, footprint: Footprint, *, writes: bool, widths: Array | None = None
) -> None:
    """`widths` is for accesses of which only the first bytes count."""
    memory = group.cohort.grid.memory
    region = memory.holding(*footprint.bounds)
    if region and (region.writable or not writes):
        return
    addresses = footprint.addresses()
    index = memory.locate(addresses, footprint.width if widths is None else widths)
    allowed = np.array([each.writable or not writes for each in memory.regions] + [False])
    if not (wrong := ~allowed[index]).any():
        return
    address = int(addresses[wrong][0])
    problem, fix = "is out of bounds", "mask the access, or check its index and the size of the array"
    if index[wrong][0] >= 0:
        problem, fix = "would change a read-only array", "pass a writable array"
    elif group.cohort.grid.device.freed_at(address):
        problem, fix = "is a use after free", "free the memory only after the last launch that uses it"
    problem = (
        f"a {footprint.width}-byte {'write' if writes else 'read'} at {memory.describe(address)} {problem}"
    )
    by = group.cohort.name(*footprint.offenders(wrong))
    raise BadAddress(group.fault(FaultKind.OUT_OF_BOUNDS, problem, fix, by=by), wrong)


def load(group: ThreadGroup, addresses: Array, width: int, access: Access) -> Array:
    footprint = _checked_footprint(group, addresses, width, writes=False)
    grid, events = group.cohort.grid, group.cohort.events
    values = grid.memory.read(footprint).reshape(addresses.shape)
    if grid.device.has_poison:
        values = events.as_read_global(group, footprint, values)
    events.accessed_global(group, footprint, access)
    if access.strong:
        events.signalled(group, addresses, access)
    if access.is_counted:
        events.used_sectors(group, footprint)
    return values


def store(group: ThreadGroup, addresses: Array, values: Array, access: Access) -> None:
    footprint = footprint_of(group, addresses, values.itemsize, writes=True)
    grid = group.cohort.grid
    if group.cohort.in_shadow_run:
        return reaches_output(
            group, grid.memory.read(footprint).reshape(addresses.shape), values, strong=access.strong
        )
    if footprint.rows is not None:
        values = np.broadcast_to(values, addresses.shape).reshape(1, -1)
    if not group.polled or grid.memory.read(footprint).tobytes() != values.tobytes():
        grid.version += 1
    write(group, footprint, values, access)
    if access.strong:
        group.cohort.events.signalled(group, addresses, access)
    return None


def write(group: ThreadGroup, footprint: Footprint, values: Array, access: Access) -> None:
    """Puts the values of a store or a copy into memory."""
    cohort, memory = group.cohort, group.cohort.grid.memory
    if cohort.checked:
        cohort.events.stored_global(group, footprint, access, values, memory.exchange(footprint, values))
    else:
        memory.write(footprint, values)
