"""Fuses the work on rows with reductions down the columns of the same data, as in a norm's backward.

Inductor calls this a mix-order reduction. A block steps through some of the rows and finishes each, while it
keeps a running result for every column. A second kernel reduces those results of all blocks.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import chain
from typing import NamedTuple

from boxlift.fusion.buffers import IndexedView, Input, View, memory_order
from boxlift.fusion.expression import Expr
from boxlift.fusion.nest import MAX_OPERANDS, Nest, NestBuilder, common_shape, without
from boxlift.fusion.ops import Op

MAX_DISTANCE = 12
"""How many readers of the same data are tried on each side of a reduction. An iteration may have hundreds."""


@dataclass(frozen=True)
class MixOrderNest(Nest):
    """Its first results go to its stores. The others are the inputs of the reductions of `columns`, in order.

    Its axes are already in the memory order of the data that its parts share.
    """

    columns: tuple[Nest, ...] = ()
    """Nests of the same shape that reduce all the axes which this one keeps."""

    @property
    def read(self) -> tuple[View, ...]:
        return tuple(dict.fromkeys(chain(self.loads, *(nest.loads for nest in self.columns))))

    @property
    def written(self) -> tuple[View, ...]:
        return (*self.stores, *(store for nest in self.columns for store in nest.stores))

    @property
    def column_ops(self) -> tuple[Op, ...]:
        return tuple(nest.expression.nodes[i].op for nest in self.columns for i in nest.expression.reductions)

    @property
    def is_persistent(self) -> bool:
        return True


class _Placed(NamedTuple):
    stage: int
    nest: Nest


def fuse_mix_order(stages: list[list[Nest]], fits: Callable[[Nest], bool]) -> None:
    """Replaces each group of such nests by one, in the first of their stages, if `fits` agrees."""
    for seed in [nest for nest in chain(*stages) if nest.is_plain and _reduces_once(nest)]:
        size = math.prod(seed.shape)
        placed = [
            _Placed(number, nest)
            for number, stage in enumerate(stages)
            for nest in stage
            if nest.is_plain and math.prod(nest.shape) == size
        ]
        if not any(each.nest is seed for each in placed):
            continue
        for members, fused in _groups(seed, placed, stages):
            if fits(fused):
                for number, member in members:
                    stages[number] = without(stages[number], [member])
                stages[members[0].stage].append(fused)
                break


def _reduces_once(nest: Nest) -> bool:
    return bool(nest.reduced) and not nest.is_persistent


def _whole_views(nest: Nest) -> list[View]:
    """The loads and stores that have an element for each point of the loops."""
    rank = sum(size > 1 for size in nest.shape)
    views = (view for view in nest.loads + nest.stores if not isinstance(view, IndexedView))
    return [view for view in views if len(memory_order(view)) == rank]


def _groups(
    seed: Nest, placed: Sequence[_Placed], stages: Sequence[Sequence[Nest]]
) -> Iterator[tuple[list[_Placed], MixOrderNest]]:
    """Groups in which `seed` reduces the columns, with their fused nests, from the earliest to start."""
    if not (shared := _whole_views(seed)):
        return
    guide = seed.coalesced(max(shared, key=lambda view: view.element.bytes))
    buffers = {view.buffer for view in shared}
    related = [each for each in placed if any(view.buffer in buffers for view in _whole_views(each.nest))]
    at = next(i for i, each in enumerate(related) if each.nest is seed)
    for start in range(max(at - MAX_DISTANCE, 0), at + 1):
        members: list[_Placed] = []
        parts, fused = [guide], None
        for number, nest in related[start : at + MAX_DISTANCE + 1]:
            if (aligned := _aligned(parts, nest)) is None:
                continue
            if members and not _can_move(nest, aligned, stages[members[0].stage : number], members):
                continue
            merged = _merged(aligned[1:], aligned[0])
            if len(merged.operands) + len(merged.expression.results) <= MAX_OPERANDS:
                members.append(_Placed(number, nest))
                parts, fused = aligned, merged
        if not fused or not fused.stores or not any(each.nest is seed for each in members):
            continue
        # Whole rows that are not contiguous make tiles narrow, which pays only if they are held anyway.
        if len(fused.shape) - 1 in fused.reduced or any(part.is_persistent for part in parts):
            yield members, fused


def _aligned(parts: Sequence[Nest], nest: Nest) -> list[Nest] | None:
    """The `parts` and then `nest`, on the same loops. The first part reduces the columns."""
    for leader in _whole_views(nest):
        if (aligned := common_shape(*parts, nest.coalesced(leader))) is None:
            continue
        guide, own = aligned[0], aligned[-1]
        is_column = own.reduced == guide.reduced and _reduces_once(own)
        shares = not set(_whole_views(guide)).isdisjoint(_whole_views(own))
        if guide.kept and shares and (is_column or own.reduced in ((), guide.kept)):
            return aligned
    return None


def _can_move(
    nest: Nest, aligned: Sequence[Nest], passed: Sequence[Sequence[Nest]], members: Sequence[_Placed]
) -> bool:
    """Whether `nest`, the last of `aligned`, can run before the stages `passed`, inside the group.

    It may read what the group stores for the same element or row, since it then gets the value itself.
    """
    guide, *parts, own = aligned
    if passed and any(isinstance(store.buffer, Input) for store in nest.stores):
        return False
    others = without(chain(*passed), [each.nest for each in members])
    stores = [store for other in others for store in other.written]
    for part in parts:
        is_forwarded = part.reduced != guide.reduced
        stores += [store for store in part.stores if not (is_forwarded and _reads_only(own, store))]
    return not any(store.may_overlap(load) for store in stores for load in own.loads)


def _reads_only(nest: Nest, store: View) -> bool:
    """Whether the nest reads a new buffer through no view but that by which it is stored."""
    is_new = not isinstance(store.buffer, Input)
    return is_new and all(load == store for load in nest.loads if load.buffer is store.buffer)


def _merged(parts: Sequence[Nest], guide: Nest) -> MixOrderNest:
    builder = NestBuilder()
    stored: dict[View, Expr] = {}
    inputs: list[Expr] = []
    for part in parts:
        if part.reduced == guide.reduced:
            inputs += builder.forwarding(part.before_reducing(), stored)
        else:
            stored.update(zip(part.stores, builder.forwarding(part, stored), strict=True))
    nest = builder.finish([*stored.values(), *inputs], list(stored), guide.kept)
    columns = tuple(part for part in parts if part.reduced == guide.reduced)
    return MixOrderNest(nest.operands, nest.expression, nest.stores, nest.reduced, columns)
