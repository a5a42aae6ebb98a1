"""Writes one sub-kernel of a plan as the body of a Triton function."""

import math
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace

from boxlift.core.elements import Element
from boxlift.core.integers import ceil_div, next_power_of_2
from boxlift.fusion.buffers import Buffer, Input, Scalar
from boxlift.fusion.expression import ExprVisitor, Node, ScalarExpr
from boxlift.fusion.ops import Op
from boxlift.fusion.tuple_reductions import definition, pairwise
from boxlift.templates.operands import Iota, Route, Transfer, transfers_of
from boxlift.templates.tiled.sub_kernels import Mode, TiledNest
from boxlift.triton import expressions
from boxlift.triton.body import FunctionBody, TritonValue
from boxlift.triton.expressions import type_name
from boxlift.triton.tensors import AccessSource, IndexedSource, access_source

_VARIABLES = (
    "block",
    "split",
    "step",
    "tile",
    "tiles",
    "share",
    *(str(op.combiner) for op in Op if op.info.combiner),
)
_UNWRITTEN = TritonValue("")
"""Stands for a constant until it is used, since most uses spell it as a bare number."""


class SubKernelSource(ExprVisitor[TritonValue]):
    """The function's body. It takes its tile's number from a variable `block`.

    `reductions` lists those for which it calls a combining function, which the module has to define.
    """

    def __init__(self, planned: TiledNest, buffer_names: Mapping[Buffer, str]) -> None:
        super().__init__(planned.sub_kernel.expression)
        self._planned, self._plan = planned, planned.sub_kernel
        # Triton has no reductions across a cluster, so one program takes the tiles of all its blocks.
        self._tile = list(self._plan.tile.padded)
        self._tile[self._plan.cluster_axis] *= next_power_of_2(self._plan.cluster)
        self._masks_rows = True
        self.body = FunctionBody(planned.nest.shape, self._tile, _VARIABLES)
        self.reductions: dict[Op, None] = {}
        tensors = (
            access_source(self.body, self._exported(transfer), access, buffer_names[access.view.buffer])
            for transfer, access, _ in transfers_of(planned.arguments)
        )
        self._sources = {
            position: next(tensors)
            for position, operand in enumerate(self._plan.operands)
            if isinstance(operand, Transfer)
        }
        self._write(list(tensors))

    @property
    def blocks(self) -> int:
        """The number of programs that it takes in the grid."""
        counts = (ceil_div(int(self._planned.nest.shape[a]), self._tile[a]) for a in self._plan.block_axes)
        return math.prod(counts) * self._planned.splits

    def _exported(self, transfer: Transfer) -> Transfer:
        """A cluster's tiles together would not fit in the shared memory that a descriptor load needs."""
        return replace(transfer, route=Route.DIRECT) if self._plan.cluster > 1 else transfer

    def _write(self, targets: Sequence[AccessSource]) -> None:
        plan, expression = self._plan, self._plan.expression
        if plan.is_split:
            self._splits = self.body.parameter("splits", self._planned.splits)
            self.body.emit(f"tiles = {self._tile_count(plan.block_axes)}")
            self.body.emit("split, block = block // tiles, block % tiles")
        self._define_origin("block", plan.block_axes)

        if plan.mode in (Mode.LOOP, Mode.SPLIT):
            self._reduce_in_loop()
        else:
            for axis in plan.reduced:
                self.body.emit(f"start{axis} = 0")
        if plan.mode is Mode.MIX_ORDER:
            self._write_mix_order(targets)
            return
        results = self._blocks(expression.results)
        if isinstance(targets[0], IndexedSource):
            targets[0].scatter(results[0], results[1:])
            return
        self._store(targets, results)

    def _store(self, targets: Sequence[AccessSource], results: Sequence[TritonValue]) -> None:
        plan = self._plan
        if any(isinstance(store.buffer, Input) for store in self._planned.nest.stores):
            self.body.emit("tl.debug_barrier()  # an update in place waits until every thread has read")
        for target, result in zip(targets, results, strict=True):
            if plan.mode is Mode.SPLIT:
                self._move_to_own_copy(target, plan.kept)
            target.store(result)

    def _move_to_own_copy(self, target: AccessSource, axes: Sequence[int]) -> None:
        sizes = "".join(f" * size{axis}" for axis in axes)
        self.body.emit(f"{target.pointer} += split{sizes}  # each split has its own copy")

    def _write_mix_order(self, targets: Sequence[AccessSource]) -> None:
        plan, expression = self._plan, self._plan.expression
        first, every = len(targets) - len(plan.column_ops), range(len(self._tile))
        sources = zip(plan.column_ops, expression.results[first:], strict=True)
        nodes = [Node(op, expression.nodes[source].element) for op, source in sources]
        self._load_invariants(expression.results)
        totals = [self._total(node.op, node.element) for node in nodes]
        with self.body.loop(self._loop_header()):
            self._define_origin("step", plan.loop_axes)
            results = self._blocks(expression.results)
            self._store(targets[:first], results[:first])
            for node, total, result in zip(nodes, totals, results[first:], strict=True):
                term = self.body.assign("term", self._masked(node.op, node.element, result, plan.kept), every)
                (combined,) = self._inlined(pairwise(node.op, (node.element,)), [total, term])
                self.body.emit(f"{total.text} = {combined.text}")
        for node, total, target in zip(nodes, totals, targets[first:], strict=True):
            self._move_to_own_copy(target, plan.reduced)
            text = self._reduce(node, total.text, plan.kept, plan.reduced)
            target.store(self.body.assign("partial", text, plan.reduced))

    def _load_invariants(self, wanted: Sequence[int]) -> None:
        """Loads those operands of the nodes `wanted` that are the same in every step of the loop."""
        plan, nodes = self._plan, self.expression.nodes
        operands = (i for i in self.expression.needed_for(wanted) if nodes[i].op is Op.OPERAND)
        self._blocks([i for i in operands if not plan.changes_in_loop(plan.operands[nodes[i].literal])])

    def _loop_header(self) -> str:
        self.body.emit(f"tiles = {self._tile_count(self._plan.loop_axes)}")
        if not self._plan.is_split:
            return "for step in range(tiles):"
        self.body.emit(f"share = tl.cdiv(tiles, {self._splits})")
        return "for step in range(split * share, tl.minimum(split * share + share, tiles)):"

    def _reduce_in_loop(self) -> None:
        plan, expression = self._plan, self._plan.expression
        groups = expression.reduction_groups
        nodes = [expression.nodes[group[0]] for group in groups]
        types = [tuple(expression.nodes[source].element for source in node.inputs) for node in nodes]
        sources = [source for node in nodes for source in node.inputs]
        self._load_invariants(sources)
        totals = [
            list(map(self._total, node.op.components, each)) for node, each in zip(nodes, types, strict=True)
        ]
        outside = dict(self.values)
        with self.body.loop(self._loop_header()):
            self._define_origin("step", plan.reduced)
            terms, every = iter(self._blocks(sources)), range(len(self._tile))
            for node, elements, own in zip(nodes, types, totals, strict=True):
                masked = [
                    self.body.assign("term", self._masked(op, element, next(terms), plan.reduced), every)
                    for op, element in zip(node.op.components, elements, strict=True)
                ]
                combined = self._inlined(pairwise(node.op, elements), [*own, *masked])
                self.body.emit(" = ".join(", ".join(each.text for each in side) for side in (own, combined)))
        self.values, self._masks_rows = outside, False
        for group, node, elements, own in zip(groups, nodes, types, totals, strict=True):
            results = self._inlined(definition(node.op, elements), own)
            self.values |= {position: results[expression.nodes[position].literal] for position in group}

    def _total(self, op: Op, element: Element) -> TritonValue:
        """A variable with an element for each of the tile's, which starts as the reduction's identity."""
        start = f"tl.full({self._tile}, {expressions.number(op.identity(element))}, {type_name(element)})"
        return self.body.assign("total", start, range(len(self._tile)))

    def _inlined(self, expression: ScalarExpr, inputs: Sequence[TritonValue]) -> list[TritonValue]:
        """Writes another expression, with these values for its operands."""
        outer, operands = (self.expression, self.values), enumerate(expression.nodes)
        self.expression = expression
        self.values = {position: inputs[node.literal] for position, node in operands if node.op is Op.OPERAND}
        results = self._blocks(expression.results)
        self.expression, self.values = outer
        return results

    def _blocks(self, wanted: Sequence[int]) -> list[TritonValue]:
        """Writes the nodes that those `wanted` need, with all loads ahead of the arithmetic."""
        needed = self.expression.needed_for(wanted, self.values)
        self.evaluate([position for position in needed if self.expression.nodes[position].op is Op.OPERAND])
        self.evaluate(wanted)
        return [self._variable(position) for position in wanted]

    def _variable(self, position: int) -> TritonValue:
        if self.values[position] is _UNWRITTEN:
            constant = expressions.constant(self.expression.nodes[position])
            self.values[position] = self.body.assign(f"v{position}", constant)
        return self.values[position]

    def _spelled(self, node: Node) -> list[TritonValue]:
        """A node's inputs. A constant is a bare number where another input gives Triton the type."""
        nodes = self.expression.nodes
        is_typed = any(nodes[source].op is not Op.CONSTANT for source in node.inputs)

        def spelled(source: int) -> TritonValue:
            if is_typed and nodes[source].op is Op.CONSTANT and (text := expressions.literal(nodes[source])):
                return TritonValue(text)
            return self._variable(source)

        return [spelled(source) for source in node.inputs]

    def constant(self, position: int, node: Node) -> TritonValue:
        return _UNWRITTEN

    def assertion(self, position: int, node: Node, inputs: Sequence[TritonValue]) -> TritonValue:
        condition, _ = self._spelled(node)
        inside = self.body.mask(range(len(self._tile)))
        holds = f"{condition.text} | ~({inside})" if inside else condition.text
        self.body.emit(f"tl.device_assert({holds}, {node.message!r})")
        return self._variable(node.inputs[1])

    def indexed_load(self, position: int, node: Node, inputs: Sequence[TritonValue]) -> TritonValue:
        source = self._sources[self.expression.nodes[node.inputs[0]].literal]
        assert isinstance(source, IndexedSource)
        return source.gather([self._variable(index) for index in node.inputs[1:]])

    def reduction(self, position: int, node: Node, inputs: Sequence[TritonValue]) -> TritonValue:
        (source,) = self._spelled(node)
        reduced = self._plan.reduced
        axes = source.axes - set(reduced)
        text = self._masked(node.op, node.element, source, reduced) if self._masks_rows else source.text
        return self.body.assign(f"v{position}", self._reduce(node, text, reduced, axes), axes)

    def elementwise(self, position: int, node: Node, inputs: Sequence[TritonValue]) -> TritonValue:
        element, inputs = self.expression.nodes[node.inputs[-1]].element, self._spelled(node)
        if node.op is Op.CAST:
            text = expressions.cast(inputs[0].text, element, node.element)
        elif node.op is Op.BITCAST:
            text = expressions.bitcast(inputs[0].text, node.element)
        else:
            text = expressions.operation(node.op, element, [each.text for each in inputs])
        return self.body.assign(f"v{position}", text, (axis for each in inputs for axis in each.axes))

    def operand(self, position: int, node: Node) -> TritonValue:
        operand, given = self._plan.operands[node.literal], self._planned.nest.operands[node.literal]
        if isinstance(given, Scalar):
            name = self.body.parameter(f"scalar{given.source}", given)
            text = f"tl.cast({name}, {type_name(node.element)})"
            return self.body.assign(f"v{position}", text)
        if isinstance(operand, Iota):
            strides = {axis: self.body.parameter("iota_step", given.strides[axis]) for axis in operand.axes}
            terms = [f"{self.body.index(axis)}.to(tl.int64) * {name}" for axis, name in strides.items()]
            start = f"tl.cast({self.body.parameter('iota_start', given.offset)}, tl.int64)"
            return self.body.assign(f"v{position}", " + ".join([start, *terms]), operand.axes)
        return self._sources[node.literal].load()

    def _masked(self, op: Op, element: Element, value: TritonValue, axes: Sequence[int]) -> str:
        """`value` with the reduction's identity past the end of the `axes`, where TMA has filled in zeros."""
        ignored = expressions.number(op.identity(element))
        if element is not Element.F32:
            ignored = f"tl.full((), {ignored}, {type_name(element)})"
        return f"tl.where({self.body.mask(axes)}, {value.text}, {ignored})"

    def _reduce(self, node: Node, text: str, axes: Sequence[int], kept: Collection[int]) -> str:
        for axis in reversed(axes):
            if node.op is Op.SUM_OF:
                text = f"tl.sum({text}, {axis}, keep_dims=True)"
            else:
                self.reductions[node.op] = None
                text = f"tl.reduce({text}, {axis}, {node.op.combiner}, keep_dims=True)"
        return text if kept else f"{text}.item()"

    def _define_origin(self, number: str, axes: Sequence[int]) -> None:
        """Defines a tile's origin, given its number among those along `axes`. The last counts fastest."""
        for axis in reversed(axes[1:]):
            count = self._tile_count([axis])
            self.body.emit(f"start{axis} = {number} % {count} * {self._tile[axis]}")
            self.body.emit(f"tile = {number} // {count}")
            number = "tile"
        for axis in axes[:1]:
            self.body.emit(f"start{axis} = {number} * {self._tile[axis]}")

    def _tile_count(self, axes: Sequence[int]) -> str:
        return " * ".join(f"tl.cdiv(size{axis}, {self._tile[axis]})" for axis in axes) or "1"
