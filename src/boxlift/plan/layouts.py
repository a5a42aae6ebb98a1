"""Where a tile's elements lie in shared memory, and which thread holds which in its registers.

An element is named by its tile index: the bits of its coordinates side by side, innermost axis lowest.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache
from itertools import combinations

from boxlift.hopper import limits
from boxlift.hopper.swizzle import SWIZZLE_SPANS, swizzled
from boxlift.plan import bits

LANE_BITS = bits.log2(limits.WARP_THREADS)
BANK_ROW_BYTES = limits.SHARED_BANKS * limits.BANK_BYTES


@dataclass(frozen=True)
class Tile:
    shape: tuple[int, ...]
    """Powers of two, outermost first."""

    def bits(self, axis: int) -> list[int]:
        """The bits of a tile index that hold one coordinate, lowest first."""
        lowest = math.prod(self.shape[axis + 1 :])
        return [lowest << bit for bit in range(bits.log2(self.shape[axis]))]

    def coordinate(self, index: int, axis: int) -> int:
        return index // math.prod(self.shape[axis + 1 :]) % self.shape[axis]

    def mask(self, axes: Sequence[int]) -> int:
        return sum(bit for axis in axes for bit in self.bits(axis))


@dataclass(frozen=True)
class SharedLayout:
    """One operand's part of a tile, as TMA boxes laid end to end."""

    box: tuple[int, ...]
    """In the operand's memory order, outermost first."""
    swizzle: int
    bytes: int
    columns: tuple[int, ...]
    """Maps a tile index to a byte offset."""
    box_steps: tuple[int, ...]
    """Maps a box's number to the tile index of its first element."""


def shared_layout(tile: Tile, axes: Sequence[int], element_bytes: int, *, swizzle: bool) -> SharedLayout:
    """The layout of an operand that moves along `axes`, which are in its memory order."""
    unit = limits.TMA_UNIT_BYTES // element_bytes
    box = [min(tile.shape[axis], limits.MAX_BOX_DIM) for axis in axes] or [unit]
    span = 0
    if swizzle:
        box[-1] = min(box[-1], max(SWIZZLE_SPANS) // element_bytes)
        span = box[-1] * element_bytes if box[-1] * element_bytes in SWIZZLE_SPANS else 0
    inside: list[int] = []
    between: list[int] = []
    for axis, size in zip(reversed(axes), reversed(box), strict=False):
        inside += tile.bits(axis)[: bits.log2(size)]
        between += tile.bits(axis)[bits.log2(size) :]
    offsets = {bit: swizzled(element_bytes << place, span) for place, bit in enumerate(inside + between)}
    columns = tuple(offsets.get(1 << bit, 0) for bit in range(bits.log2(math.prod(tile.shape))))
    total_bytes = math.prod(box) * element_bytes << len(between)
    return SharedLayout(tuple(box), span, total_bytes, columns, tuple(between))


@dataclass(frozen=True)
class ThreadLayout:
    """Register `r` of thread `t` holds the element at `image(registers, r) ^ image(threads, t)`."""

    registers: tuple[int, ...]
    threads: tuple[int, ...]

    @property
    def thread_count(self) -> int:
        return 1 << len(self.threads)


@dataclass(frozen=True)
class SharedAccess:
    """How every thread reads or writes one operand in shared memory."""

    columns: tuple[int, ...]
    width_bytes: int
    weight: int


def thread_layout(
    tile: Tile,
    axes: Sequence[int],
    vectors: Mapping[int, int],
    thread_count: int,
    accesses: Sequence[SharedAccess] = (),
    reduced: Sequence[int] = (),
) -> ThreadLayout:
    """Deals out the elements along `axes`, with `vectors[axis]` neighbours kept in one thread.

    Successive lanes step along the last axis, unless that would make `accesses` collide on banks. Warps take
    different rows where they can, since a row that spans warps has to be reduced through shared memory.
    """
    held: list[int] = []
    free: list[int] = []
    for axis in reversed(axes):
        count = bits.log2(vectors.get(axis, 1))
        held += tile.bits(axis)[:count]
        free += tile.bits(axis)[count:]
    in_row = tile.mask(reduced)
    dealt = list(_lanes(tuple(free), tuple(accesses), in_row))
    for bit in sorted(free, key=lambda bit: bool(bit & in_row)):
        if bits.rank([*dealt, bit]) > len(dealt):
            dealt.append(bit)
    thread_bits = bits.log2(thread_count)
    return ThreadLayout((*held, *dealt[thread_bits:]), tuple(dealt[:thread_bits]))


@lru_cache(maxsize=1024)
def _lanes(free: tuple[int, ...], accesses: tuple[SharedAccess, ...], in_row: int) -> tuple[int, ...]:
    """Picks each lane bit's step greedily.

    When one operand runs along rows and another along columns, no straight line of lanes suits both, but a
    diagonal does: so a step may move several bits at once. It stays within a reduction's row or wholly
    outside it, so that a shuffle can fold it.
    """
    steps = (sum(group) for count in (1, 2, 3) for group in combinations(free, count))
    candidates = [step for step in steps if step & in_row in (0, step)]
    floor = sum(access.weight for access in accesses)
    lanes: list[int] = []
    for _ in range(min(LANE_BITS, len(free))):
        best, fewest = 0, math.inf
        for step in candidates:
            if bits.rank([*lanes, step]) > len(lanes):
                passes = sum(access.weight * _conflict_ways(access, [*lanes, step]) for access in accesses)
                if passes < fewest:
                    best, fewest = step, passes
                if passes == floor:
                    break
        lanes.append(best)
    return tuple(lanes)


def _conflict_ways(access: SharedAccess, lanes: Sequence[int]) -> int:
    """Distinct words wanted from one bank, among the lanes that the hardware serves together."""
    together = min(bits.log2(BANK_ROW_BYTES // access.width_bytes), LANE_BITS)
    words = [bits.image(access.columns, lane) // limits.BANK_BYTES for lane in lanes[:together]]
    return 1 << (bits.rank(words) - bits.rank(word % limits.SHARED_BANKS for word in words))
