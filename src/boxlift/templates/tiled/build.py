"""The pointwise and reduction kernels: a block loads tiles, computes on them, and stores the results."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache, partial
from typing import Any

from boxlift import language as bl
from boxlift.language.control import new_cell
from boxlift.language.module import Module
from boxlift.language.tensors.block_pointer import Axis
from boxlift.language.values import index
from boxlift.templates.emitter import Reader, TileValue, evaluate
from boxlift.templates.indexed import IndexedTensor
from boxlift.templates.operands import Route, Transfer
from boxlift.templates.position import TilePosition, allocate_tiles
from boxlift.templates.signature import Parameter, Signature, Strided, declare
from boxlift.templates.tiled import movement
from boxlift.templates.tiled.movement import TileOperand
from boxlift.templates.tiled.plan import TiledPlan
from boxlift.templates.tiled.reduction import Reduction, Tensors
from boxlift.templates.tiled.sub_kernels import SubKernel

Readers = dict[int, Reader]
"""By the position of the operand."""


def build(plan: TiledPlan) -> Module:
    module = Module(plan.name, threads=plan.threads, cluster=plan.cluster, target=plan.target)
    with module.host():
        grids = [_declare(module, sub_kernel) for sub_kernel in plan.sub_kernels]
        ends = _prefix_sums([grid.blocks for grid in grids])
        boundaries = [module.parameter(end.cast(bl.u32)) for end in ends[:-1]]
    with module.kernel():
        block = bl.block_index().cast(bl.u32)
        for run in plan.runs:
            started = run.start == 0 or block >= boundaries[run.start - 1]
            unfinished = run.stop == len(grids) or block < boundaries[run.stop - 1]
            with bl.when(started), bl.when(unfinished), module.shared_scope():
                grid, number = _picked(module, grids, boundaries, run, block)
                _Block(plan.sub_kernels[run.start], grid, number, plan.threads).run()
    module.launch(ends[-1])
    return module


def _prefix_sums(counts: list[bl.Value]) -> list[bl.Value]:
    """Adds by halves, since a launch spec's formulas cannot nest as deep as a launch has sub-kernels."""
    if len(counts) == 1:
        return counts
    first, second = _prefix_sums(counts[: len(counts) // 2]), _prefix_sums(counts[len(counts) // 2 :])
    return [*first, *(first[-1] + each for each in second)]


@dataclass(frozen=True)
class _Grid:
    """A sub-kernel's parameters, and how its tiles are numbered."""

    signature: Signature
    blocks: bl.Value
    """The sub-kernel's share of the grid, as a value of the host function."""
    tile_counts: Mapping[int, bl.Value]
    """By axis, for the axes that a tile's number has to be divided by."""
    steps: bl.Value
    """The tiles along `loop_axes`. This and the next two are passed only in the modes that use them."""
    steps_per_split: bl.Value
    blocks_per_split: bl.Value


def _picked(
    module: Module, grids: Sequence[_Grid], boundaries: Sequence[bl.Value], run: range, block: bl.Value
) -> tuple[_Grid, bl.Value]:
    """The parameters of the sub-kernel in `run` that has this block, and the block's number within it."""
    if len(run) == 1:
        return grids[run.start], block - boundaries[run.start - 1] if run.start else block
    first = bl.Variable(boundaries[run.start - 1] if run.start else bl.constant(0, bl.u32))
    cells = {each.ssa: new_cell(each) for each in _leaves(grids[run.start]) if module.is_parameter(each.ssa)}

    def search(part: range) -> None:
        if len(part) > 1:
            middle = len(part) // 2
            with bl.when(block < boundaries[part[middle] - 1]):
                search(part[:middle])
            with bl.when(block >= boundaries[part[middle] - 1]):
                search(part[middle:])
        elif part.start != run.start:
            first.value = boundaries[part.start - 1]
            for default, own in zip(_leaves(grids[run.start]), _leaves(grids[part.start]), strict=True):
                if default.ssa in cells:
                    cells[default.ssa].ssa = own.ssa

    search(run)
    grid = _mapped(grids[run.start], lambda v: replace(v, ssa=cells[v.ssa].ssa) if v.ssa in cells else v)
    return grid, block - first.value


def _mapped(tree: Any, change: Callable[[Any], Any]) -> Any:
    """A copy of nested dataclasses, tuples and dicts, with `change` applied to each value and array."""
    if isinstance(tree, bl.Value | bl.Array):
        return change(tree)
    if isinstance(tree, _Grid | Signature | Strided):
        return replace(tree, **_mapped(vars(tree), change))
    if isinstance(tree, dict):
        return {key: _mapped(value, change) for key, value in tree.items()}
    return tuple(_mapped(each, change) for each in tree) if isinstance(tree, tuple) else tree


def _leaves(grid: _Grid) -> list[Any]:
    leaves: list[Any] = []
    _mapped(grid, leaves.append)
    return leaves


def _declare(module: Module, plan: SubKernel) -> _Grid:
    is_split, looped = plan.is_split, plan.loop_axes

    def passed(count: bl.Value, is_used: bool = True) -> bl.Value:
        return module.parameter(count.cast(bl.u32)) if is_used else count

    signature = declare(module, len(plan.tile), int(is_split), (*plan.operands, *plan.stores))
    splits = signature.counts[0] if is_split else 1
    counts = list(map(bl.ceil_div, signature.sizes, plan.tile))
    blocks, steps = (index(math.prod(counts[axis] for axis in axes)) for axes in (plan.block_axes, looped))
    return _Grid(
        signature,
        blocks * splits * plan.cluster,
        {axis: passed(counts[axis]) for axes in (plan.block_axes, looped) for axis in plan.tiled(axes)[1:]},
        passed(steps, bool(looped)),
        passed(bl.ceil_div(steps, splits), is_split),
        passed(blocks, is_split),
    )


class _Block:
    """The work of one thread block in one sub-kernel."""

    def __init__(self, plan: SubKernel, grid: _Grid, number: bl.Value, threads: int) -> None:
        self._plan, self._grid, self._parameters = plan, grid, grid.signature.parameters
        axes = (
            Axis(0, extent, edge.inside, may_fit=not edge.is_one_tile)
            for extent, edge in zip(grid.signature.extents, plan.edges, strict=True)
        )
        idle = threads - plan.layout.thread_count
        is_active = not idle or bl.thread_index() & idle == 0
        self._at = TilePosition(plan.layout.replicated(threads), tuple(axes), is_active)
        if plan.cluster > 1:
            number //= plan.cluster
            origin = list(self._at.origin)
            origin[plan.cluster_axis] = bl.cluster_rank() * plan.tile[plan.cluster_axis]
            self._at = self._at.moved_to(origin)
        if plan.is_split:
            self._split = number
            if plan.tiled(plan.block_axes):
                self._split, number = number // grid.blocks_per_split, number % grid.blocks_per_split
        self._at = self._moved(number, plan.block_axes)

    def run(self) -> None:
        plan, at = self._plan, self._at
        if plan.cluster > 1:
            bl.cluster_arrive(relaxed=True)
        once = [i for i, operand in enumerate(plan.operands) if not plan.changes_in_loop(operand)]
        loads = {i: _allocated(each, self._parameters[i], at) for i, each in self._transfers(once).items()}
        stores = self._stores(list(loads.values()))
        readers = self._readers_without_tiles(once, at)
        readers.update(zip(loads, map(cache, movement.receive(list(loads.values()), stores)), strict=True))
        if plan.cluster > 1:
            # A block's shared memory can be written only once that block has started.
            bl.cluster_wait()
        if plan.column_ops:
            self._run_mix_order(readers, stores)
            return
        known = self._reduce_rows_in_loop(readers) if plan.loop_axes else {}
        results = self._evaluate(readers, at, known)
        if plan.stores[0].route is Route.INDEXED:
            IndexedTensor(plan.stores[0], self._parameters[-1]).store(results[0], results[1:], at)
            return
        if plan.reduced and any(plan.per_row(load.transfer) for load in loads.values()):
            # Many threads read a row's own operands, and the one that stores may be overwriting them.
            bl.sync_threads()
        self._send(stores, results, at)

    def _evaluate(self, readers: Readers, at: TilePosition, known: Mapping[int, bl.Tensor]) -> Tensors:
        """The expression's results for one tile. It holds whole rows for each reduction that is not known."""

        def reduce(position: int, value: bl.Tensor) -> bl.Tensor:
            reduction = Reduction.of_rows(self._plan, at, position)
            return reduction.across_threads(reduction.in_thread([value], at))[0]

        return evaluate(self._plan.expression, self._plan.expression.results, readers, at, known, reduce)

    def _reduce_rows_in_loop(self, invariant: Readers) -> dict[int, bl.Tensor]:
        """The value of each of the expression's reductions, by position."""
        expression = self._plan.expression
        groups = expression.reduction_groups
        reductions = [Reduction.of_rows(self._plan, self._at, group[0]) for group in groups]
        sources = [source for reduction in reductions for source in reduction.inputs]
        totals = self._reduce_in_loop(reductions, invariant, partial(evaluate, expression, sources))
        return {
            position: results[expression.nodes[position].literal]
            for group, results in zip(groups, totals, strict=True)
            for position in group
        }

    def _run_mix_order(self, invariant: Readers, stores: Sequence[TileOperand]) -> None:
        plan, first = self._plan, len(stores) - len(self._plan.column_ops)
        sources = zip(plan.column_ops, plan.expression.results[first:], strict=True)
        reductions = [Reduction.of_columns(plan, self._at, op, source) for op, source in sources]
        has_barrier = any(each.shared for each in self._transfers(self._looped_operands).values())
        must_wait = any(store.tile or plan.per_row(store.transfer) for store in stores[:first])

        def finish_rows(readers: Readers, at: TilePosition) -> Tensors:
            results = self._evaluate(readers, at, {})
            if must_wait and not has_barrier:
                # The last step's results have to leave shared memory, and a row's own operands be read.
                bl.sync_threads()
            self._send(stores[:first], results[:first], at)
            return results[first:]

        totals = self._reduce_in_loop(reductions, invariant, finish_rows)
        self._send(stores[first:], [total for (total,) in totals], self._at)

    def _reduce_in_loop(
        self,
        reductions: Sequence[Reduction],
        invariant: Readers,
        inputs_of_step: Callable[[Readers, TilePosition], Tensors],
    ) -> list[Tensors]:
        """Each thread reduces its share of every tile, and the threads combine their totals once."""
        plan, grid, looped = self._plan, self._grid, self._looped_operands
        first: bl.Value | int = 0
        count = grid.steps if plan.tiled(plan.loop_axes) else bl.constant(1, bl.u32)
        if plan.is_split:
            first = bl.minimum(self._split * grid.steps_per_split, count)
            count = bl.minimum(count - first, grid.steps_per_split)
        loaded = self._transfers(looped)
        rings = {
            i: allocate_tiles(each, plan.stages if each.route is Route.TMA else 1) if each.shared else None
            for i, each in loaded.items()
        }

        def loads(step: bl.Value, stage: bl.Value) -> list[TileOperand]:
            at = self._moved(step + first, plan.loop_axes)
            tiles = (ring and ring[stage] for ring in rings.values())
            return [
                TileOperand(loaded[i], self._parameters[i], at, t) for i, t in zip(loaded, tiles, strict=True)
            ]

        has_copies = any(each.route is Route.TMA for each in loaded.values())
        ring = movement.Ring(loads, count, plan.stages, has_copies=has_copies)
        for read in invariant.values():
            read()  # A reader keeps its value, so the loop does not load it again.
        totals = [list(map(bl.Variable, reduction.identity())) for reduction in reductions]

        def accumulate_step(at: TilePosition, received: Readers) -> None:
            values = iter(inputs_of_step(invariant | self._readers_without_tiles(looped, at) | received, at))
            for reduction, variables in zip(reductions, totals, strict=True):
                own = reduction.in_thread([next(values) for _ in variables], at)
                combined = reduction.combine([variable.value for variable in variables], own)
                for variable, value in zip(variables, combined, strict=True):
                    variable.value = value

        # Rows of an odd length take a mask for each element, so their inner tiles get their own code.
        last = len(plan.tile) - 1
        forks = last in plan.tiled(plan.reduced) and any(each.masked.get(last) == 1 for each in reductions)
        for step in bl.loop(bl.constant(0, bl.u32), count):
            at = self._moved(step + first, plan.loop_axes)
            received = dict(zip(loaded, ring.receive(step), strict=True))
            if forks:
                _with_and_without_masks(partial(accumulate_step, received=received), at)
            else:
                accumulate_step(at, received)
        return [
            reduction.across_threads([variable.value for variable in variables])
            for reduction, variables in zip(reductions, totals, strict=True)
        ]

    @property
    def _looped_operands(self) -> list[int]:
        return [i for i, operand in enumerate(self._plan.operands) if self._plan.changes_in_loop(operand)]

    def _moved(self, number: bl.Value, axes: Sequence[int]) -> TilePosition:
        """The position of a tile, given its number among those along `axes`. The last axis counts fastest."""
        origin, axes = list(self._at.origin), self._plan.tiled(axes)
        for axis in reversed(axes):
            place = number
            if axis != axes[0]:
                count = self._grid.tile_counts[axis]
                place, number = number % count, number // count
            origin[axis] = place.cast(bl.i32) * self._plan.tile[axis]
        return self._at.moved_to(origin)

    def _transfers(self, positions: Sequence[int]) -> dict[int, Transfer]:
        """Those of the operands that are loaded a tile at a time, before the expression is evaluated."""
        operands = ((i, self._plan.operands[i]) for i in positions)
        return {i: op for i, op in operands if isinstance(op, Transfer) and op.route is not Route.INDEXED}

    def _readers_without_tiles(self, positions: Sequence[int], at: TilePosition) -> Readers:
        """Readers for the other operands: those that are in no memory, and those of indexed loads."""

        def read(position: int) -> TileValue:
            operand, parameter = self._plan.operands[position], self._parameters[position]
            if isinstance(operand, Transfer):
                return IndexedTensor(operand, parameter)
            return at.number(operand, parameter)

        with_tiles = self._transfers(positions)
        return {i: cache(partial(read, i)) for i in positions if i not in with_tiles}

    def _stores(self, loads: Sequence[TileOperand]) -> list[TileOperand]:
        """A result takes the shared memory of a load that lies alike, if each thread overwrites its own."""
        at, stores = self._at, []
        spare = [
            load
            for load in loads
            if load.transfer.route in (Route.TMA, Route.STAGED)
            and all(at.layout_along(load.transfer.axes).threads)
        ]
        for transfer, target in zip(self._plan.stores, self._store_targets(), strict=True):
            alike = (load for load in spare if _placement(load.transfer) == _placement(transfer))
            if reused := next(alike, None):
                spare.remove(reused)
                stores.append(TileOperand(transfer, target, at, reused.tile))
            else:
                stores.append(_allocated(transfer, target, at))
        return stores

    def _send(self, stores: Sequence[TileOperand], results: Tensors, at: TilePosition) -> None:
        moved = [replace(store, at=self._store_position(store.transfer, at)) for store in stores]
        movement.send(moved, list(map(at.to_store, results, (store.transfer for store in stores))))

    def _store_position(self, transfer: Transfer, at: TilePosition) -> TilePosition:
        """A result for each row lies at the row's start, so of a cluster only the first block stores it."""
        plan, axes = self._plan, list(at.axes)
        if plan.cluster > 1 and plan.per_row(transfer):
            axes[plan.cluster_axis] = replace(
                axes[plan.cluster_axis], extent=bl.constant(1, bl.i32), inside=0
            )
        return replace(at, axes=tuple(axes))

    def _store_targets(self) -> Sequence[Parameter]:
        plan, targets = self._plan, self._parameters[len(self._plan.operands) :]
        if not plan.is_split:
            return targets
        # Each split has its own copy of a partial result, and the copies lie one after the other.
        extents = enumerate(self._grid.signature.extents)
        start = math.prod((index(n) for a, n in extents if a not in plan.loop_axes), start=index(self._split))
        return [
            replace(target, start=start)
            if isinstance(target, Strided) and not plan.changes_in_loop(transfer)
            else target
            for transfer, target in zip(plan.stores, targets, strict=True)
        ]


def _with_and_without_masks(emit: Callable[[TilePosition], None], at: TilePosition) -> None:
    """Emits code twice: for tiles that lie inside the nest along the last axis, and for the others."""
    *outer, row = at.axes
    extent = at.layout.shape[-1]
    is_inside = row.extent - extent >= row.origin
    with bl.when(is_inside):
        emit(replace(at, axes=(*outer, replace(row, inside=extent))))
    with bl.when(~is_inside):
        emit(at)


def _allocated(transfer: Transfer, tensor: Parameter, at: TilePosition) -> TileOperand:
    return TileOperand(transfer, tensor, at, allocate_tiles(transfer) if transfer.shared else None)


def _placement(transfer: Transfer) -> tuple[object, ...]:
    return transfer.element, transfer.axes, transfer.shared
