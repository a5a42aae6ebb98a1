"""Finds the bytes of global memory that one party writes and another touches."""

from itertools import compress
from typing import NamedTuple

import numpy as np

from boxlift.emulator.check.global_log import Entry, GlobalLog
from boxlift.emulator.machine.geometry import Geometry
from boxlift.emulator.ptx.types import Array

_ATOMIC_PARTY = -1
_COPY_PARTY = -2


class Contested(NamedTuple):
    """Sorted and disjoint intervals, and the entries that may touch them."""

    starts: Array
    stops: Array
    entries: list[Entry]


def find_contested(log: GlobalLog) -> Contested | None:
    written = sorted(entry.footprint.bounds for entry in log.entries if entry.access.writes)
    if not written:
        return None
    lows, highs = np.array(written).T
    highs = np.maximum.accumulate(highs)
    bounds = np.array([entry.footprint.bounds for entry in log.entries])
    before = np.searchsorted(lows, bounds[:, 1]) - 1
    entries = list(compress(log.entries, (before >= 0) & (highs[before] > bounds[:, 0])))
    runs = [_runs(entry, log.geometry) for entry in entries]
    writes = np.repeat([entry.access.writes for entry in entries], [len(starts) for starts, _, _ in runs])
    starts, stops, parties = map(np.concatenate, zip(*runs, strict=True))
    del runs
    order = np.argsort(starts, kind="stable")
    starts, stops = starts[order], np.maximum.accumulate(stops[order])
    parties, writes = parties[order], writes[order]
    # Runs that overlap, directly or through others, form one interval.
    firsts = np.flatnonzero(np.concatenate([[True], starts[1:] >= stops[:-1]]))
    lasts = np.append(firsts[1:], len(starts)) - 1
    least, most = np.minimum.reduceat(parties, firsts), np.maximum.reduceat(parties, firsts)
    rivals = (least != most) | ((least == _COPY_PARTY) & (lasts > firsts))
    contested = rivals & np.logical_or.reduceat(writes, firsts)
    return Contested(starts[firsts[contested]], stops[lasts[contested]], entries) if contested.any() else None


def _runs(entry: Entry, geometry: Geometry) -> tuple[Array, Array, Array]:
    """The entry's accesses as runs of bytes, each with the party that touches it."""
    footprint = entry.footprint
    offsets, parties = footprint.offsets, geometry.rank[footprint.lanes]
    if footprint.rows is not None:
        parties = parties + entry.clusters[footprint.rows] * geometry.ctas
    else:
        order = np.lexsort((offsets, parties))
        offsets, parties = offsets[order], parties[order]
    steps = np.diff(offsets)
    breaks = np.flatnonzero(((steps != footprint.width) & (steps != 0)) | (np.diff(parties) != 0))
    firsts, lasts = np.concatenate([[0], breaks + 1]), np.append(breaks, len(offsets) - 1)
    starts, stops, parties = offsets[firsts], offsets[lasts] + footprint.width, parties[firsts]
    if footprint.rows is None:
        bases = np.broadcast_to(footprint.bases, entry.clusters.shape)[:, None]
        starts, stops = (bases + starts).ravel(), (bases + stops).ravel()
        parties = (entry.clusters[:, None] * geometry.ctas + parties).ravel()
    if entry.strong or entry.access.asynchronous:
        parties = np.full_like(parties, _ATOMIC_PARTY if entry.strong else _COPY_PARTY)
    return starts, stops, parties
