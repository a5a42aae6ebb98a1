"""One reduction of a sub-kernel, in two halves, so that a loop over tiles needs to repeat only the first."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial, reduce
from typing import Self

from boxlift import language as bl
from boxlift.core.integers import log2
from boxlift.fusion import tuple_reductions
from boxlift.fusion.expression import Node, ScalarExpr
from boxlift.fusion.ops import Op
from boxlift.language.tensors import shared_access
from boxlift.language.tensors.reduction import Combiner, reduce_registers, reduce_threads
from boxlift.templates.emitter import Reducer, evaluate, language_function
from boxlift.templates.position import TilePosition
from boxlift.templates.tiled.arg_reduction import can_scan, first_place
from boxlift.templates.tiled.sub_kernels import Mode, SubKernel

Tensors = Sequence[bl.Tensor]


class Reduction:
    """Its inputs and results are tuples, of one tensor for a plain reduction.

    A partial result has the layout of the result, but each thread holds its own share of each row in it.
    """

    def __init__(
        self, plan: SubKernel, at: TilePosition, node: Node, axes: Sequence[int], *, needs_mask: bool
    ) -> None:
        self.inputs, self._op = node.inputs, node.op
        self._elements = tuple(plan.expression.nodes[source].element for source in self.inputs)
        self._at, self._bits = at, plan.tile.mask(axes)
        self._cluster = plan.cluster if plan.cluster_axis in axes else 1
        self._finds_place = node.op in (Op.ARGMAX_OF, Op.ARGMIN_OF) and plan.is_iota(node.inputs[1])
        self._axes = axes
        self._is_repeated = plan.mode is Mode.MIX_ORDER
        self._result_layout = at.layout_along(axis for axis in range(len(plan.tile)) if axis not in axes)
        ragged = (axis for axis in axes if at.may_overhang(axis) and needs_mask)
        self.masked = {axis: plan.edges[axis].divisor for axis in ragged}
        """The axes along which a tile may need a mask, each with the number of neighbours that share one."""

    @classmethod
    def of_rows(cls, plan: SubKernel, at: TilePosition, position: int) -> Self:
        """The reduction at this position in the expression."""
        node = plan.expression.nodes[position]
        return cls(plan, at, node, plan.reduced, needs_mask=plan.needs_mask(position))

    @classmethod
    def of_columns(cls, plan: SubKernel, at: TilePosition, op: Op, source: int) -> Self:
        """The reduction of the node at `source` along the axes that the expression keeps."""
        node = Node(op, plan.expression.nodes[source].element, (source,))
        return cls(plan, at, node, plan.kept, needs_mask=True)

    def identity(self) -> Tensors:
        pairs = zip(self._op.components, self._elements, strict=True)
        return [bl.full(self._result_layout, op.identity(element), element) for op, element in pairs]

    def in_thread(self, inputs: Tensors, at: TilePosition) -> Tensors:
        """Reduces this thread's registers. What lies past a row's end, such as TMA's fill, is left out."""
        for axis in self._axes if self._finds_place else ():
            if can_scan(at.layout, axis, self._bits):
                return self._first_extreme_in_thread(inputs, axis, at)
        return self._by_definition(inputs, partial(self._in_thread, at=at))

    def combine(self, left: Tensors, right: Tensors) -> Tensors:
        return self._evaluate(tuple_reductions.pairwise(self._op, self._elements), [*left, *right])

    def across_threads(self, partials: Tensors) -> Tensors:
        return self._by_definition(partials, self._across_threads)

    def _by_definition(self, inputs: Tensors, plain: Callable[[Op, bl.Tensor], bl.Tensor]) -> Tensors:
        expression = tuple_reductions.definition(self._op, self._elements)
        return self._evaluate(expression, inputs, lambda i, tensor: plain(expression.nodes[i].op, tensor))

    def _evaluate(self, expression: ScalarExpr, inputs: Tensors, reducer: Reducer | None = None) -> Tensors:
        readers = {i: partial(inputs.__getitem__, i) for i in range(len(inputs))}
        return evaluate(expression, expression.results, readers, self._at, reduce=reducer)

    def _in_thread(self, op: Op, tensor: bl.Tensor, at: TilePosition) -> bl.Tensor:
        def reduced(tensor: bl.Tensor, bits: int) -> bl.Tensor:
            (values,), layout = reduce_registers([tensor.values], tensor.layout, bits, _combiner(op))
            return bl.Tensor(values, layout)

        tensor = tensor.to_layout(at.layout)
        masked = {axis: n for axis, n in self.masked.items() if at.may_overhang(axis)}
        if masked:
            # Neighbours that are inside or outside together are reduced first, and then share one mask.
            apart = sum(sum(tensor.shape.bits(axis)[log2(n) :]) for axis, n in masked.items())
            tensor = reduced(tensor, self._bits & ~apart)
        for axis in masked:
            tensor = bl.select(at.inside(axis, tensor.layout), tensor, op.identity(tensor.dtype))
        return bl.Tensor(reduced(tensor, self._bits).values, self._result_layout)

    def _first_extreme_in_thread(self, inputs: Tensors, axis: int, at: TilePosition) -> Tensors:
        extreme, least = self._op.components
        values, places = (each.to_layout(at.layout) for each in inputs)
        best = self._in_thread(extreme, values, at)
        layout = replace(at.layout, registers=tuple(b for b in at.layout.registers if not b & self._bits))
        place = first_place(values, places, bl.Tensor(best.values, layout), axis)
        for each in filter(at.may_overhang, self.masked):
            place = bl.select(at.inside(each, layout), place, least.identity(place.dtype))
        return [best, bl.Tensor(place.values, self._result_layout)]

    def _across_threads(self, op: Op, tensor: bl.Tensor) -> bl.Tensor:
        layout = self._at.layout
        (values,) = reduce_threads([tensor.values], layout, layout, self._bits, _combiner(op))
        total = bl.Tensor(values, self._result_layout)
        return self._across_blocks(op, total) if self._cluster > 1 else total

    def _across_blocks(self, op: Op, own: bl.Tensor) -> bl.Tensor:
        """Each block writes its result to the shared memory of every block, and all reduce those by rank."""
        slots = bl.shared((self._cluster, *own.shape), own.dtype)
        place = [own.coordinates(axis) if extent > 1 else 0 for axis, extent in enumerate(own.shape)]
        for rank in range(self._cluster):
            bl.scatter(slots.remote(rank), [bl.cluster_rank(), *place], own)
        bl.sync_cluster()
        shares = (shared_access.load(slots[rank], own.layout) for rank in range(self._cluster))
        total = bl.Tensor(reduce(language_function(op.combiner), shares), own.layout)
        if self._is_repeated:
            # The next step overwrites the slots.
            bl.sync_cluster()
        return total


def _combiner(op: Op) -> Combiner:
    return Combiner.of(language_function(op.combiner))
