"""A loop nest: one formula, applied at every index of one shape."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from itertools import accumulate, pairwise
from operator import mul

from boxlift.plan.buffers import Scalar, View, coalesce, memory_order
from boxlift.plan.formula import Formula, FormulaBuilder, Term

MAX_OPERANDS = 16
"""Of one nest, stores included. More would leave each too little shared memory and too few registers."""


@dataclass(frozen=True)
class Nest:
    """Every view has the nest's shape. Result `i` of the formula goes to `stores[i]`."""

    operands: tuple[View | Scalar, ...]
    formula: Formula
    stores: tuple[View, ...]

    @property
    def shape(self) -> tuple[int, ...]:
        return self.stores[0].shape

    @property
    def loads(self) -> tuple[View, ...]:
        return tuple(operand for operand in self.operands if isinstance(operand, View))

    @property
    def views(self) -> tuple[View, ...]:
        return self.loads + self.stores

    def map_views(self, change: Callable[[View], View]) -> Nest:
        operands = tuple(change(op) if isinstance(op, View) else op for op in self.operands)
        return replace(self, operands=operands, stores=tuple(map(change, self.stores)))

    def narrow(self, axis: int, start: int, size: int) -> Nest:
        return self.map_views(lambda view: view.narrow(axis, start, size))

    def split(self, axis: int, inner_size: int) -> Nest:
        return self.map_views(lambda view: view.split(axis, inner_size))

    def coalesced(self, leader: View) -> Nest:
        """The same work with the fewest axes, in the memory order of one of its views."""
        changed = dict(zip(self.views, coalesce(leader, self.views), strict=True))
        return self.map_views(changed.__getitem__)


class NestBuilder:
    """Gathers a formula and its operands. Equal views are loaded once."""

    def __init__(self) -> None:
        self.formula = FormulaBuilder()
        self._operands: dict[View | Scalar, int] = {}

    def operand(self, operand: View | Scalar) -> Term:
        position = self._operands.setdefault(operand, len(self._operands))
        return self.formula.operand(position, operand.element)

    def finish(self, results: Sequence[Term], stores: Sequence[View]) -> Nest:
        return Nest(tuple(self._operands), self.formula.finish(results), tuple(stores))


def share_loads(nests: Sequence[Nest]) -> list[Nest]:
    """Merges the nests that can be lined up on data that they both load."""
    groups: list[Nest] = []
    last_reader: dict[View, int] = {}
    for nest in nests:
        loads = _loads_by_data(nest)
        for data, load in loads.items():
            position = last_reader.get(data)
            if position is not None and (merged := _merge(groups[position], nest.coalesced(load), data)):
                groups[position] = merged
                break
        else:
            position = len(groups)
            groups.append(nest)
        last_reader.update(dict.fromkeys(loads, position))
    return groups


def _loads_by_data(nest: Nest) -> dict[View, View]:
    """The loads that are not broadcast, each under a form that no permutation or reshape changes."""
    rank = sum(size > 1 for size in nest.shape)
    return {coalesce(load, [load])[0]: load for load in nest.loads if len(memory_order(load)) == rank}


def _merge(group: Nest, nest: Nest, data: View) -> Nest | None:
    aligned = _common_shape(group.coalesced(_loads_by_data(group)[data]), nest)
    if aligned is None:
        return None
    merged = _concatenate(aligned)
    return merged if len(merged.operands) + len(merged.stores) <= MAX_OPERANDS else None


def _common_shape(*nests: Nest) -> list[Nest] | None:
    """Splits axes until the shapes agree, as (24, 40) and (960,) can, but (4, 6) and (6, 4) cannot."""
    blocks = sorted({1, *(block for nest in nests for block in accumulate(reversed(nest.shape), mul))})
    if any(outer % inner for inner, outer in pairwise(blocks)):
        return None

    def refine(nest: Nest) -> Nest:
        for depth, (inner, outer) in enumerate(pairwise(blocks), start=1):
            if nest.shape[-depth] != outer // inner:
                nest = nest.split(len(nest.shape) - depth, outer // inner)
        return nest

    return [refine(nest) for nest in nests]


def _concatenate(nests: Sequence[Nest]) -> Nest:
    builder = NestBuilder()
    results = []
    for nest in nests:
        results += builder.formula.inline(nest.formula, [builder.operand(op) for op in nest.operands])
    return builder.finish(results, [store for nest in nests for store in nest.stores])
