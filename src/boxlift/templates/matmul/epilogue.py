"""What a warpgroup does with finished sums: elementwise work on them, and the stores.

It goes subtile by subtile. The first loads start before the main loop does, and the last stores are still in
flight when the next one begins.
"""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from functools import cache, cached_property, partial

from boxlift import language as bl
from boxlift.fusion.expression import ScalarExpr
from boxlift.fusion.ops import Op
from boxlift.language.tensors.block_pointer import Axis, BlockPointer
from boxlift.language.types import stored_as
from boxlift.layout import LinearLayout
from boxlift.target.fragments import WARPGROUP_THREADS, WGMMA_ROWS
from boxlift.templates.emitter import TileValue, evaluate, language_function
from boxlift.templates.matmul.form import Partials, Ragged
from boxlift.templates.matmul.plan import MatmulPlan, ProblemPlan
from boxlift.templates.matmul.problem import matmul_sums
from boxlift.templates.matmul.scheduler import Problem, Work, row_alignment
from boxlift.templates.matmul.transfers import Slot
from boxlift.templates.operands import Operand, Pointer, Route, Transfer
from boxlift.templates.position import Origin, TilePosition, allocate_tiles, tma_copy
from boxlift.templates.signature import Parameter

_Place = tuple[Slot, int]
"""A kind of slot, and which of those of its kind."""


class EpilogueStorage:
    """The epilogue's shared memory and barriers. The whole block creates it, ahead of a barrier."""

    def __init__(self, plan: MatmulPlan) -> None:
        config = plan.config
        needed: dict[_Place, Transfer] = {}
        for problem in plan.problems:
            for copied in _copied(problem):
                needed |= {place: transfer for transfer, place in copied.values()}
        # The widest swizzles come first, where their alignment leaves no gaps.
        self._tiles = {
            (slot, number): allocate_tiles(
                needed[slot, number],
                config.consumers * (config.store_stages if slot.is_store else config.load_stages),
            )
            for slot, number in sorted(needed, reverse=True)
        }
        self.has_tma_stores = any(store.route is Route.TMA for each in plan.problems for store in each.stores)
        has_loads = any(not slot.is_store for slot, _ in needed)
        self.loaded = bl.mbarrier.create(config.consumers * config.load_stages) if has_loads else None
        if self.loaded:
            with bl.one_thread():
                self.loaded.init(arrivals=1)

    def tile(self, transfer: Transfer, place: _Place, stage: bl.Value | int) -> bl.Tile:
        assert transfer.shared is not None
        tile: bl.Tile = self._tiles[place][stage]
        return replace(tile, dtype=stored_as(transfer.element), layout=transfer.shared)

    def finish(self) -> None:
        """The block's shared memory must outlive the copies' reads of it."""
        if self.has_tma_stores:
            with bl.when(_is_leader()):
                bl.tma.wait_stores()


def _copied(
    plan: ProblemPlan,
) -> tuple[dict[int, tuple[Transfer, _Place]], dict[int, tuple[Transfer, _Place]]]:
    """The loads and the stores that pass through shared memory, by position, each with its place there."""
    taken: Counter[Slot] = Counter()

    def placed(
        operands: Iterable[tuple[int, Operand]], *, is_store: bool
    ) -> dict[int, tuple[Transfer, _Place]]:
        found = {}
        for position, operand in operands:
            if isinstance(operand, Transfer) and operand.shared:
                slot = Slot.of(operand, is_store=is_store)
                found[position] = operand, (slot, taken[slot])
                taken[slot] += 1
        return found

    return placed(plan.operands, is_store=False), placed(enumerate(plan.stores), is_store=True)


class Epilogue:
    """The epilogue of one problem, in one consumer warpgroup.

    `load_phase` counts the phases of the warpgroup's load barriers, over all problems.
    """

    def __init__(
        self,
        plan: MatmulPlan,
        problem: Problem,
        storage: EpilogueStorage,
        group: bl.Value | int,
        load_phase: "bl.Variable[bl.Value]",
    ) -> None:
        self._plan, self._config, self._storage = problem.plan, plan.config, storage
        self._group, self._load_phase, self._has_row_groups = group, load_phase, plan.ragged is Ragged.M
        self._m, self._operands = problem.axes[0], dict(problem.plan.operands)
        self._loads, self._stores = _copied(problem.plan)
        parameters = iter(problem.epilogue_parameters)
        self._sources = {position: next(parameters) for position in self._operands}
        self._targets = [next(parameters) for _ in problem.plan.stores]
        edges = list(zip(problem.plan.edge_stores, parameters, strict=True))
        self._edges = dict(zip(self._stores, edges, strict=True)) if edges else {}
        matrix_axes = (*[None] * problem.plan.batch_axes, 0, 1, None)
        layout = LinearLayout.wgmma_accumulator(WGMMA_ROWS, plan.config.subtile_columns).permuted(matrix_axes)
        # A subtile can lie wholly past the end of M or N, but not past that of another axis.
        axes = (
            Axis(0, extent, inside=int(axis is None), may_fit=False)
            for extent, axis in zip(problem.signature.extents, matrix_axes, strict=True)
        )
        self._subtile = TilePosition(layout, tuple(axes))

    def start_loads(self, work: Work) -> None:
        self._load(work, range(self._config.load_stages))

    def run(self, sums: bl.Value, work: Work) -> None:
        """`sums` are this thread's registers of the accumulator."""
        expression, ahead, count = self._plan.expression, self._config.load_stages, self._config.subtiles
        for subtile in range(count):
            at = self._subtile.moved_to(self._origin(work, subtile))
            if self._loads:
                self._barrier(subtile).wait(parity=self._load_phase.value + subtile // ahead)
            readers = {i: cache(partial(self._read, i, subtile, at, work)) for i in self._operands}
            known = {
                position: bl.Tensor(sums.take(self._registers(number, subtile)), at.layout)
                for number, position in enumerate(matmul_sums(expression))
            }
            for position in sorted({*_inner_roundings(expression), *expression.reductions} - known.keys()):
                (value,) = evaluate(expression, [position], readers, at, known, partial(self._reduce, at))
                known[position] = _in_pairs(value) if value.layout == at.layout else value
            results = evaluate(expression, expression.results, readers, at, known)
            is_released = self._store(list(map(at.to_store, results, self._plan.stores)), subtile, at, work)
            refills = subtile + ahead < count
            if self._loads and not is_released and (refills or subtile == count - 1):
                _release_to_tma()
            self._load(work, [subtile + ahead] if refills else [])
        if self._loads:
            self._load_phase.value += count // ahead

    def _reduce(self, at: TilePosition, position: int, tensor: bl.Tensor) -> bl.Tensor:
        """Reduces by shuffles alone: a row lies in four lanes, and a warp's part of a column in eight."""
        op, axis = self._plan.expression.nodes[position].op, self._m + (self._plan.partials is not Partials.M)
        if self._plan.masks_reductions:
            tensor = bl.select(at.inside(axis), tensor, op.identity(tensor.dtype))
        if axis != self._m:
            return bl.reduce(tensor, axis, language_function(op.combiner), keepdims=True)
        own = bl.Tensor(tensor.values, self._warp_layout)
        reduced = bl.reduce(own, axis, language_function(op.combiner), keepdims=True)
        # This layout says that the warps hold copies. They do not, and each one stores its own.
        return bl.Tensor(reduced.values, at.layout_along([self._m + 1]))

    @cached_property
    def _warp_layout(self) -> LinearLayout:
        """How one warp holds its rows of a subtile."""
        shape = self._subtile.layout.shape
        rows = self._subtile.layout.restricted([*shape[: self._m], Partials.M.block, *shape[self._m + 1 :]])
        return replace(rows, threads=rows.lanes)

    def _place(self, subtile: int) -> tuple[int, int]:
        """Which 64 of the warpgroup's rows a subtile has, and its first column."""
        return divmod(subtile * self._config.subtile_columns, self._config.columns)

    def _origin(self, work: Work, subtile: int) -> Origin:
        (*batches, row, column), (down, right) = work.origin, self._place(subtile)
        part = down if self._config.ping_pong else self._group
        # Only a store with an element for each reduced block moves along the last axis.
        block = (column + right) // self._config.subtile_columns
        return [*batches, row + part * WGMMA_ROWS, column + right, block]

    def _registers(self, sum_number: int, subtile: int) -> range:
        """A thread has a register for every two columns, for each 64 rows of the accumulator in turn."""
        (down, right), columns = self._place(subtile), self._config.columns
        first = (down * len(self._plan.b) + sum_number) * columns + right
        return range(first // 2, (first + self._config.subtile_columns) // 2)

    def _load_stage(self, subtile: int) -> bl.Value | int:
        return self._group * self._config.load_stages + subtile % self._config.load_stages

    def _barrier(self, subtile: int) -> bl.mbarrier.Barrier:
        assert self._storage.loaded is not None
        return self._storage.loaded[self._load_stage(subtile)]

    def _load(self, work: Work, subtiles: Sequence[int]) -> None:
        if not self._loads or not subtiles:
            return
        with bl.when(_is_leader()):
            for subtile in subtiles:
                stage, barrier, origin = (
                    self._load_stage(subtile),
                    self._barrier(subtile),
                    self._origin(work, subtile),
                )
                tiles = {i: self._storage.tile(*each, stage) for i, each in self._loads.items()}
                barrier.arrive_expect_tx(sum(tile.bytes for tile in tiles.values()))
                for position, (load, _) in self._loads.items():
                    bl.tma.load(*tma_copy(load, self._sources[position], origin, tiles[position]), barrier)

    def _read(self, position: int, subtile: int, at: TilePosition, work: Work) -> TileValue:
        operand, source = self._operands[position], self._sources[position]
        if not isinstance(operand, Transfer):
            return at.number(operand, source)
        if operand.route is Route.DIRECT:
            layout = at.layout_along(operand.axes)
            return bl.load(self._pointer(operand, source, at, work), layout).cast(operand.element)
        tile = self._storage.tile(*self._loads[position], self._load_stage(subtile))
        layout = at.layout_along(axis for axis in operand.axes if tile.shape[axis] > 1)
        return bl.load(tile, layout).cast(operand.element)

    def _pointer(self, transfer: Transfer, tensor: Parameter, at: TilePosition, work: Work) -> BlockPointer:
        """With groups along M, it reaches only the rows of the tile's own group."""
        pointer, m = at.block_pointer(transfer, tensor), self._m
        if not self._has_row_groups or m not in transfer.axes:
            return pointer
        assert work.span is not None
        start, end = work.span
        starts_early = row_alignment(self._plan) > 1
        rows = Axis(at.origin[m] - start, end - start, may_fit=False, may_be_negative=starts_early)
        first = start.cast(bl.i64) * pointer.strides[m] + pointer.start
        return replace(pointer, axes=(*pointer.axes[:m], rows, *pointer.axes[m + 1 :]), start=first)

    @cached_property
    def _may_overwrite_a_line(self) -> bool:
        """Whether a result of one row or column may replace an operand of which many threads load copies."""
        lines = {each.axes for each in self._plan.stores if not {self._m, self._m + 1} <= set(each.axes)}
        loads = (each for each in self._operands.values() if isinstance(each, Transfer))
        return any(each.route is Route.DIRECT and each.axes in lines for each in loads)

    def _store(self, results: Sequence[bl.Tensor], subtile: int, at: TilePosition, work: Work) -> bool:
        """Returns whether the warpgroup has then released its shared memory to TMA."""
        if self._may_overwrite_a_line:
            bl.sync_warpgroup()
        for store, target, result in zip(self._plan.stores, self._targets, results, strict=True):
            if store.route is Route.DIRECT:
                self._store_directly(store, target, result, at, work)
        if not self._stores:
            return False
        stage = self._group * self._config.store_stages + subtile % self._config.store_stages
        tiles = {i: self._storage.tile(*each, stage) for i, each in self._stores.items()}
        if not self._has_row_groups:
            # A cluster that splits K has only one tile.
            is_fresh = self._config.cluster_splits > 1 and subtile < self._config.store_stages
            self._store_through(tiles, results, at, is_fresh=is_fresh)
            return self._storage.has_tma_stores
        assert work.span is not None
        (start, end), row = work.span, at.origin[self._m]
        is_inside = (start <= row) & (end >= row + WGMMA_ROWS)
        with bl.when(is_inside):
            self._store_through(tiles, results, at, is_fresh=False)
        with bl.when(~is_inside):
            for position, edge in self._edges.items():
                bl.store(self._pointer(*edge, at, work), results[position])
        return False

    def _store_directly(
        self, store: Transfer, target: Parameter, result: bl.Tensor, at: TilePosition, work: Work
    ) -> None:
        if self._plan.partials is Partials.M and self._m + 2 in store.axes:
            (*batches, row, column, _), block = at.origin, Partials.M.block
            top = row + bl.warp_index() % (WGMMA_ROWS // block) * block
            at = TilePosition(self._warp_layout, at.axes).moved_to([*batches, top, column, top // block])
            result = bl.Tensor(result.values, at.layout_along(store.axes))
        bl.store(self._pointer(store, target, at, work), result)

    def _store_through(
        self, tiles: Mapping[int, bl.Tile], results: Sequence[bl.Tensor], at: TilePosition, *, is_fresh: bool
    ) -> None:
        """Stores by way of shared memory. `is_fresh` says that nothing has used these tiles yet."""
        uses_tma, stores = self._storage.has_tma_stores, self._plan.stores
        if not is_fresh:
            if uses_tma:
                with bl.when(_is_leader()):
                    bl.tma.wait_stores(self._config.store_stages - 1)
            bl.sync_warpgroup()
        for position, tile in tiles.items():
            bl.store(tile, results[position])
        if uses_tma:
            _release_to_tma()
            with bl.when(_is_leader()):
                for i in (i for i in tiles if stores[i].route is Route.TMA):
                    bl.tma.store(*tma_copy(stores[i], self._targets[i], at.origin, tiles[i]))
                bl.tma.commit_stores()
        else:
            bl.sync_warpgroup()
        for i, tile in tiles.items():
            if isinstance(pointer := stores[i].method, Pointer):
                bl.store(at.block_pointer(stores[i], self._targets[i]), bl.load(tile, pointer.layout))


def _inner_roundings(expression: ScalarExpr) -> list[int]:
    """The casts from f32 to a 16-bit float that are widened again, as a result is before its activation."""
    nodes = expression.nodes
    widened = {node.inputs[0] for node in nodes if node.op is Op.CAST and node.element is bl.f32}
    narrow = (i for i in sorted(widened) if nodes[i].op is Op.CAST and nodes[i].element in (bl.f16, bl.bf16))
    return [i for i in narrow if nodes[nodes[i].inputs[0]].element is bl.f32]


def _in_pairs(rounded: bl.Tensor) -> bl.Tensor:
    """Keeps LLVM from rounding each element by itself. That `F2F` is slower than one `F2FP` for a pair."""
    same: bl.Tensor = bl.inline_ptx("mov.b32 $0, $1;", rounded, returns=rounded.dtype, pure=True, pack=2)
    return same


def _is_leader() -> bl.Value:
    """Whether this is the thread that starts its warpgroup's copies."""
    return bl.thread_index() % WARPGROUP_THREADS == 0


def _release_to_tma() -> None:
    """Orders the warpgroup's reads and writes of shared memory before the leader's next copies."""
    bl.tma.fence()
    bl.sync_warpgroup()
