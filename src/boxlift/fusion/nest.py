"""A loop nest: one expression, applied at every index of one shape."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import accumulate, groupby, pairwise
from operator import mul

from boxlift.core.elements import Element
from boxlift.core.integers import minimum
from boxlift.fusion.buffers import (
    IOTA,
    IndexedView,
    Input,
    Scalar,
    View,
    coalesce,
    loop_order,
    memory_order,
    packed,
)
from boxlift.fusion.expression import Expr, ExprBuilder, ScalarExpr
from boxlift.fusion.ops import Op

MAX_OPERANDS = 16
"""The most operands and stores of a nest. More would leave each too little shared memory and registers."""
RANDOM_NUMBER_COST = 64


@dataclass(frozen=True)
class Nest:
    """A loop nest. Every view has the nest's shape, and result `i` goes to `stores[i]`.

    A *row* is the set of elements that differ only on the reduced axes. A value that has one element for
    each row is stored through a view that is broadcast along them.

    A nest that scatters has one store, an `IndexedView`. Its results are the value and then the indices.
    """

    operands: tuple[View | Scalar, ...]
    expression: ScalarExpr
    stores: tuple[View, ...]
    reduced: tuple[int, ...] = ()

    @property
    def shape(self) -> tuple[int, ...]:
        return self.stores[0].shape

    @property
    def loads(self) -> tuple[View, ...]:
        """The operands that are read from memory."""
        return tuple(op for op in self.operands if isinstance(op, View) and op.buffer is not IOTA)

    @property
    def views(self) -> tuple[View, ...]:
        """The operands that are views, iotas included, and then the stores."""
        return (*(operand for operand in self.operands if isinstance(operand, View)), *self.stores)

    @property
    def read(self) -> tuple[View, ...]:
        """All that running the nest reads. A nest that carries others along reads more than `loads`."""
        return self.loads

    @property
    def written(self) -> tuple[View, ...]:
        """All that running the nest writes. A nest that carries others along writes more than `stores`."""
        return self.stores

    @property
    def kept(self) -> tuple[int, ...]:
        """The axes that are not reduced."""
        return tuple(axis for axis in range(len(self.shape)) if axis not in self.reduced)

    def per_row(self, view: View) -> bool:
        """Whether the nest reduces, and the view has one element for each row."""
        return bool(self.reduced) and not any(self.outline(view).strides[axis] for axis in self.reduced)

    @property
    def scatters(self) -> bool:
        return isinstance(self.stores[0], IndexedView)

    @property
    def is_plain(self) -> bool:
        """Whether it may merge with others, as a scatter and the nests of a subclass may not."""
        return type(self) is Nest and not self.scatters

    @property
    def is_copy(self) -> bool:
        """Whether it stores what it loads, and does nothing else."""
        return (
            [node.op for node in self.expression.nodes] == [Op.OPERAND]
            and len(self.views) == 2
            and bool(self.loads)
            and not self.scatters
        )

    def indices_of(self, view: IndexedView) -> list[tuple[int, ...]]:
        """For each access through the view, the positions of the nodes that are its indices."""
        nodes = self.expression.nodes
        if view in self.stores:
            return [self.expression.results[1:]]
        loads = (node.inputs for node in nodes if node.op is Op.LOAD)
        return [inputs[1:] for inputs in loads if self.operands[nodes[inputs[0]].literal] == view]

    def index_axes(self, view: IndexedView) -> set[int]:
        """The axes along which an index of the view may change."""
        axes: list[set[int]] = []
        for node in self.expression.nodes:
            operand = self.operands[node.literal] if node.op is Op.OPERAND else None
            own = set(memory_order(operand) if isinstance(operand, View) else ())
            own.update(*(axes[source] for source in node.inputs))
            axes.append(own.difference(self.reduced) if node.op.is_reduction else own)
        return {axis for indices in self.indices_of(view) for index in indices for axis in axes[index]}

    def outline(self, view: View) -> View:
        """A strided view that moves along the same axes as `view`, and in about the same memory order.

        An indexed store counts as moving along every axis, since each of its values has to arrive.
        """
        if not isinstance(view, IndexedView):
            return view
        moving = range(len(view.shape)) if view in self.stores else self.index_axes(view)
        step = max(min(view.indexed_strides), 1)
        strides = tuple(stride or step * (axis in moving) for axis, stride in enumerate(view.strides))
        return View(view.buffer, view.element, view.shape, strides, view.offset)

    @property
    def is_persistent(self) -> bool:
        """Whether it is a persistent reduction: a row is used again after it is reduced.

        A tile then has to hold whole rows.
        """
        if not self.reduced:
            return False
        reductions = self.expression.reductions
        reduced_inputs = self.expression.needed_for(
            source for position in reductions for source in self.expression.nodes[position].inputs
        )
        return not all(map(self.per_row, self.stores)) or not set(reductions).isdisjoint(reduced_inputs)

    def touched_bytes(self, view: View) -> int:
        """The size of the elements that the nest reads or writes through a view, if no index repeats."""
        count = len(self.indices_of(view)) if isinstance(view, IndexedView) else 1
        return minimum(self.outline(view).bytes * count, view.footprint.bytes)

    def map_views(self, change: Callable[[View], View]) -> Nest:
        """The nest with `change` applied to each of its views."""
        operands = tuple(change(op) if isinstance(op, View) else op for op in self.operands)
        return replace(self, operands=operands, stores=tuple(map(change, self.stores)))

    def before_reducing(self) -> Nest:
        """For inlining: the nest whose results are the inputs of its reductions."""
        nodes, groups = self.expression.nodes, self.expression.reduction_groups
        inputs = tuple(source for group in groups for source in nodes[group[0]].inputs)
        return replace(self, expression=replace(self.expression, results=inputs))

    def narrow(self, axis: int, start: int, size: int) -> Nest:
        """The nest over the `size` indices of one axis from `start` on."""
        return self.map_views(lambda view: view.narrow(axis, start, size))

    def split(self, axis: int, inner_size: int) -> Nest:
        """The nest with one axis turned into an outer one and an inner one of `inner_size`."""
        reduced = (*(a for a in self.reduced if a <= axis), *(a + 1 for a in self.reduced if a >= axis))
        return replace(self.map_views(lambda view: view.split(axis, inner_size)), reduced=reduced)

    def coalesced(self, leader: View) -> Nest:
        """The same work with the fewest axes, in the memory order of one of its views."""
        # A view that moves only within a row keeps reduced axes from merging with the others.
        in_row = packed(IOTA, Element.I64, self.shape, [a for a in loop_order(leader) if a in self.reduced])
        in_row, *views = coalesce(leader, [in_row, *self.views])
        changed = dict(zip(self.views, views, strict=True))
        return replace(self.map_views(changed.__getitem__), reduced=memory_order(in_row))


class NestBuilder:
    """Gathers an expression and its operands. Equal views are loaded once."""

    def __init__(self) -> None:
        self.expression = ExprBuilder()
        self._operands: dict[View | Scalar, int] = {}

    def operand(self, operand: View | Scalar) -> Expr:
        """The value of a view or a scalar, which becomes an operand if it is not one yet."""
        position = self._operands.setdefault(operand, len(self._operands))
        return self.expression.operand(position, operand.element)

    def inline(self, nest: Nest, known: Mapping[int, Expr] | None = None) -> list[Expr]:
        """Copies a nest's expression and gives its results. `known` replaces nodes, by position."""
        return self.expression.inline(
            nest.expression, lambda position: self.operand(nest.operands[position]), known
        )

    def forwarding(self, nest: Nest, stored: Mapping[View, Expr]) -> list[Expr]:
        """Copies a nest's expression, with the values `stored` in place of its loads of those views."""

        def operand(position: int) -> Expr:
            given = nest.operands[position]
            # A lookup would miss a view with a dynamic size where the store has an equal static one.
            found = [value for view, value in stored.items() if view == given]
            return found[0] if found else self.operand(given)

        return self.expression.inline(nest.expression, operand)

    def finish(self, results: Sequence[Expr], stores: Sequence[View], reduced: Sequence[int] = ()) -> Nest:
        """The nest that writes `results` to `stores`, and reduces along the axes `reduced`."""
        return Nest(tuple(self._operands), self.expression.finish(results), tuple(stores), tuple(reduced))


def without(nests: Iterable[Nest], removed: Sequence[Nest]) -> list[Nest]:
    """Compares by identity, since comparing nests with dynamic sizes would leave guards."""
    return [nest for nest in nests if not any(nest is each for each in removed)]


def share_loads(nests: Sequence[Nest], fits: Callable[[Nest], bool]) -> list[Nest]:
    """Fuses the nests that load the same data, where their loops can be lined up and `fits` agrees."""
    groups: list[Nest] = []
    last_reader: dict[View, int] = {}
    for nest in nests:
        loads = loads_by_data(nest)
        for data, load in loads.items():
            if (position := last_reader.get(data)) is None:
                continue
            group = groups[position]
            aligned = common_shape(group.coalesced(loads_by_data(group)[data]), nest.coalesced(load))
            if aligned and (merged := merge(aligned, fits)):
                groups[position] = merged
                break
        else:
            position = len(groups)
            groups.append(nest)
        last_reader.update(dict.fromkeys(loads, position))
    return groups


def loads_by_data(nest: Nest) -> dict[View, View]:
    """The loads that are not broadcast, each under a form that no permutation or reshape changes.

    Random numbers are a long computation on a seed and a counter, so their counter is worth sharing too.
    So is an input that the nest overwrites, which only the nest that reads the old value can do at once.
    """
    rank, views = sum(size > 1 for size in nest.shape), list(nest.loads)
    if nest.expression.cost >= RANDOM_NUMBER_COST and not all(map(memory_order, views)):
        views += [view for view in nest.views if view.buffer is IOTA]
    views += [store for store in nest.stores if isinstance(store.buffer, Input)]
    whole = (view for view in views if len(memory_order(nest.outline(view))) == rank)
    return {} if nest.scatters else {coalesce(view, [view])[0]: view for view in whole}


def merge(aligned: Sequence[Nest], fits: Callable[[Nest], bool]) -> Nest | None:
    """One nest for several of one shape. Each gets the values that earlier ones store in new buffers."""
    if len({part.reduced for part in aligned} - {()}) > 1:
        return None
    builder, results, stores = NestBuilder(), list[Expr](), list[View]()
    for part in aligned:
        pairs = zip(stores, results, strict=True)
        new = {store: value for store, value in pairs if not isinstance(store.buffer, Input)}
        results += builder.forwarding(part, new)
        stores += part.stores
    merged = builder.finish(results, stores, max(part.reduced for part in aligned))
    if (
        merged.is_persistent
        and not any(part.is_persistent for part in aligned)
        and len(merged.shape) - 1 not in merged.reduced
    ):
        # Holding whole columns would make the tiles narrow, which costs more than a second read.
        return None
    return merged if len(merged.operands) + len(merged.stores) <= MAX_OPERANDS and fits(merged) else None


def common_shape(*nests: Nest) -> list[Nest] | None:
    """Splits axes until the shapes agree, as (24, 40) and (960,) can, but (4, 6) and (6, 4) cannot."""
    if any(math.prod(nest.shape) != math.prod(nests[0].shape) for nest in nests[1:]):
        return None
    ascending = sorted([1, *(block for nest in nests for block in accumulate(reversed(nest.shape), mul))])
    blocks = [block for block, _ in groupby(ascending)]
    if any(outer % inner for inner, outer in pairwise(blocks)):
        return None

    def refine(nest: Nest) -> Nest:
        for depth, (inner, outer) in enumerate(pairwise(blocks), start=1):
            if nest.shape[-depth] != outer // inner:
                nest = nest.split(len(nest.shape) - depth, outer // inner)
        return nest

    return [refine(nest) for nest in nests]
