"""The read-modify-write operations that atomics and reducing copies share."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from boxlift.emulator.decoder import Decoder
from boxlift.emulator.isa.floating import extreme
from boxlift.emulator.isa.rounding import flushed
from boxlift.emulator.machine.global_memory import GlobalMemory
from boxlift.emulator.ptx.types import Array, DType, packed, unpacked

Combine = Callable[..., Array]
_INTEGER: dict[str, Combine] = {
    "add": np.add,
    "min": np.minimum,
    "max": np.maximum,
    "and": np.bitwise_and,
    "or": np.bitwise_or,
    "xor": np.bitwise_xor,
    "inc": lambda old, limit: np.where(old >= limit, 0, old + 1),
    "dec": lambda old, limit: np.where((old == 0) | (old > limit), limit, old - 1),
    "exch": lambda old, new: new,
    "cas": lambda old, wanted, new: np.asarray(np.where(old == wanted, new, old)),
}
_FLOAT: dict[str, Combine] = {
    "add": np.add,
    "min": lambda old, new: extreme(old, new, greatest=False),
    "max": lambda old, new: extreme(old, new, greatest=True),
}
# A .b128 value is a pair of words here.
_WIDE: dict[str, Combine] = {
    "exch": _INTEGER["exch"],
    "cas": lambda old, wanted, new: np.asarray(
        np.where((old == wanted).all(axis=-1, keepdims=True), new, old)
    ),
}
OPERATIONS = tuple(_INTEGER)


class Reduction(NamedTuple):
    combine: Combine
    dtype: DType


def _add_flushing(old: Array, new: Array) -> Array:
    return flushed(flushed(old) + flushed(new))


def _is_tiny(values: Array) -> bool:
    """Sums of numbers that are not tiny are multiples of a normal number, so flushing leaves them alone."""
    return bool(((np.abs(values) < 2.0**-100) & (values != 0)).any())


def reduction_of(operation: str, dtype: DType, *, flushes: bool = False) -> Reduction | None:
    """None if the type has no such operation."""
    if dtype.kind == "c":
        return Reduction(_WIDE[operation], np.dtype(np.uint64)) if operation in _WIDE else None
    combine = (_INTEGER if dtype.kind in "iu" else _FLOAT).get(operation)
    if flushes and dtype == np.float32 and operation == "add":
        return Reduction(_add_flushing, dtype)
    return Reduction(combine, dtype) if combine else None


def take_bulk(d: Decoder) -> Reduction:
    d.flag("noftz")
    operation = d.need(OPERATIONS[:-2])
    kind = d.type(("b32", "u32", "s32", "b64", "u64", "s64", "f16", "bf16", "f32", "f64"))
    if reduction := reduction_of(operation, kind.dtype, flushes=True):
        return reduction
    raise d.unsupported(f" for .{kind.name}")


class Serial(NamedTuple):
    """The outcome of updates that took place one after another."""

    places: Array
    """The distinct ones."""
    before: Array
    after: Array
    """What those places held, and hold now."""
    seen: Array
    """What each update found."""


def serialize(
    places: Array, fetch: Callable[[Array], Array], reduction: Reduction, operands: list[Array]
) -> Serial:
    """Applies updates in order. Operands are indexed by update and by element; `fetch` gives whole units."""
    order = np.argsort(places, kind="stable")
    firsts = np.flatnonzero(np.diff(places[order], prepend=-1))
    counts = np.diff(firsts, append=len(places))
    distinct = places[order[firsts]]
    before = fetch(distinct)
    current, seen = unpacked(before, reduction.dtype).copy(), np.empty_like(operands[0])
    if reduction.combine is _add_flushing and not _is_tiny(current) and not _is_tiny(operands[0]):
        reduction = Reduction(np.add, reduction.dtype)
    if isinstance(reduction.combine, np.ufunc) and len(firsts) < counts.max():
        for index, (first, count) in enumerate(zip(firsts.tolist(), counts.tolist(), strict=True)):
            turns = order[first : first + count]
            terms = np.concatenate([current[index : index + 1], operands[0][turns]])
            running = reduction.combine.accumulate(terms, dtype=reduction.dtype)
            seen[turns], current[index] = running[:-1], running[-1]
    else:
        # Each round serves the next update of every place that has one left.
        busy = np.arange(len(firsts))
        for turn in range(counts.max()):
            busy = busy[counts[busy] > turn]
            turns = order[firsts[busy] + turn]
            seen[turns] = old = current[busy]
            current[busy] = reduction.combine(old, *(operand[turns] for operand in operands))
    return Serial(distinct, before, packed(current), packed(seen))


def update_global(
    memory: GlobalMemory, addresses: Array, reduction: Reduction, operands: list[Array]
) -> Serial:
    width = operands[0].itemsize * operands[0].shape[-1]
    serial = serialize(addresses, lambda places: memory.gather(places, width), reduction, operands)
    memory.scatter(serial.places, serial.after)
    return serial
