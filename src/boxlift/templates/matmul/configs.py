"""The tile shapes and schedules that a matmul can run with, ranked by a rough model of their time."""

import math
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import product
from typing import NamedTuple

from boxlift.core.elements import Element
from boxlift.core.integers import ceil_div, minimum
from boxlift.fusion.fast_math import with_fast_math
from boxlift.fusion.sizes import DynamicSize, hint
from boxlift.target import H100, Target
from boxlift.target.fragments import WARPGROUP_THREADS, WGMMA_ROWS
from boxlift.target.limits import MAX_BOX_DIM
from boxlift.target.occupancy import RESERVED_SHARED_BYTES
from boxlift.target.swizzle import SWIZZLE_SPANS
from boxlift.templates.matmul.form import SUBTILE_COLUMNS, Ragged
from boxlift.templates.matmul.problem import MatmulProblem
from boxlift.templates.matmul.transfers import TILE_K_BYTES, Slot, epilogue_tensor
from boxlift.templates.operands import transfers_of
from boxlift.templates.template import MIN_FILL

MAX_STAGES = 8
FEW_ROWS = 32
"""With at most this many rows, A and B change places, since wgmma's N can be 8 but its M is always 64."""

_COLUMNS = (256, 128, 64, 32, 16, 8)
_MAX_ACCUMULATOR_REGISTERS = 128
_ENOUGH_STAGES = 4
_MIN_ROW_BYTES = min(filter(None, SWIZZLE_SPANS))
"""A box of A or B is one span of its swizzle wide."""
_MIN_BOX_BYTES = 1024
"""The least of B that a block loads: 8 columns of 128 bytes, or with N contiguous, 16 columns of 64 bytes."""
_MIN_LARGE_BYTES = math.ceil(MIN_FILL * H100.multiprocessors) * _MIN_BOX_BYTES
"""A matmul with no larger operand has too few such boxes to fill the chip, and is not spread."""
_MIN_STEPS_TO_FILL, _MIN_STEPS_TO_FILL_BY_TWO_KERNELS = 8, 16
"""The K from which on a matmul that is not skinny is spread, whatever the estimate of its time says."""
_MAX_SPLIT_WAVES = 4
_CLUSTER_SPLITS = range(2, 9)
_MAX_EXCHANGED_BYTES = 56 * 1024
_DYNAMIC_RANGES = ((FEW_ROWS, FEW_ROWS), (WGMMA_ROWS, WGMMA_ROWS), (256, 128))
"""A dynamic size up to the first number of a pair is tuned as the second, and any larger as at least 512."""
_MIN_LARGE_DYNAMIC_SIZE = 512
_LONG_K_BYTES = _MIN_STEPS_TO_FILL_BY_TWO_KERNELS * TILE_K_BYTES
_TYPICAL_LONG_K = 8192
"""What a dynamic K is tuned as once it is long, if it was short when it was traced."""

# These estimates are in cycles of one SM. None of them is measured, and they only rank the configs.
_FMAS_PER_CYCLE = 2048
_SHARED_BYTES_PER_CYCLE = 128
_L2_BYTES_PER_CYCLE = 48
_MEMORY_BYTES_PER_CYCLE = 14
_CLUSTER_BYTES_PER_CYCLE = 21
_EPILOGUE_CYCLES_PER_COLUMN = 6
_CLUSTER_START_CYCLES = 500
_LAUNCH_CYCLES = 3000
_LOAD_LATENCY_CYCLES = 1500
_UNHIDDEN_SHARE = 1 / 16
_PING_PONG_SLOWDOWN = 1.08
"""A guess at the price of ping-pong's extra traffic through shared memory, so that it needs a clear gain."""


@dataclass(frozen=True)
class MatmulConfig:
    rows: int
    """The tile's M."""
    columns: int
    """The tile's N."""
    cluster: int = 1
    """The blocks that take neighbouring rows, and multicast their loads of B."""
    ping_pong: bool = False
    """Two warpgroups take whole tiles in turn, so that one's epilogue runs beside the other's main loop."""
    cluster_splits: int = 1
    """The blocks of a cluster that each take a part of K, and send their sums to the first of them."""
    splits: int = 1
    """The parts of K whose sums go through global memory to a second kernel, which does the epilogue."""
    step_bytes: int = TILE_K_BYTES
    """The extent of K in one stage."""
    max_subtile_columns: int = SUBTILE_COLUMNS
    """An epilogue that reduces along N needs all of the tile's columns at once."""
    stages: int = 0
    store_stages: int = 1
    """How many subtiles of each output a warpgroup may have on their way to global memory."""
    load_stages: int = 1
    """How many subtiles of each of the epilogue's operands a warpgroup loads ahead."""

    @property
    def consumers(self) -> int:
        return 2 if self.ping_pong else self.rows // WGMMA_ROWS

    @property
    def warpgroup_rows(self) -> int:
        return self.rows if self.ping_pong else WGMMA_ROWS

    @property
    def subtile_columns(self) -> int:
        return min(self.columns, self.max_subtile_columns)

    @property
    def subtiles(self) -> int:
        """How many subtiles a warpgroup has in one tile."""
        return self.warpgroup_rows // WGMMA_ROWS * self.columns // self.subtile_columns

    @property
    def cluster_blocks(self) -> int:
        return self.cluster * self.cluster_splits

    def tile_count(self, sizes: Sequence[int], ragged: Ragged | None) -> int:
        """The tiles of a problem with this shape, or with groups along M, about the most that it can have.

        Here a tile is what a whole cluster works on.
        """
        *batches, m, n, _ = sizes
        batch, down = math.prod(batches), ceil_div(m, self.rows * self.cluster)
        # Each group may start a tile of its own, but every tile has a row.
        down = minimum(down + batch, m) if ragged is Ragged.M else down * batch
        return down * ceil_div(n, self.columns)

    def resident_clusters(self, target: Target) -> int:
        return max(target.multiprocessors // self.cluster, 1)


def is_large(problems: Sequence[MatmulProblem]) -> bool:
    """Whether the operands of a launch are large enough for the choice of a kernel to matter."""
    shapes = ([*map(hint, each.nest.shape[:-1]), _tuned_k(each)] for each in problems)
    elements = sum(math.prod(batches) * max(m, n) * k for *batches, m, n, k in shapes)
    return elements * problems[0].a[0].element_bytes >= _MIN_LARGE_BYTES


def is_skinny(sizes: Iterable[Sequence[int]]) -> bool:
    """Whether one wgmma's rows cover the M or the N of each of these pairs."""
    return all(min(pair) <= WGMMA_ROWS for pair in sizes)


def tuned_shape(problem: MatmulProblem, *, large: bool) -> list[int]:
    """The shape that configs are ranked for. A dynamic M or N changes it at a few thresholds."""

    def tuned(size: int) -> int:
        if not isinstance(size, DynamicSize):
            return size
        if not large:
            return max(hint(size), WGMMA_ROWS)
        ranges = (typical for most, typical in _DYNAMIC_RANGES if size <= most)
        return next(ranges, max(hint(size), _MIN_LARGE_DYNAMIC_SIZE))

    *batches, m, n, _ = problem.nest.shape
    return [*map(hint, batches), tuned(m), tuned(n), _tuned_k(problem)]


def _tuned_k(problem: MatmulProblem) -> int:
    k, long = problem.nest.shape[problem.k], _LONG_K_BYTES // problem.a[0].element_bytes
    return _TYPICAL_LONG_K if hint(k) < long <= k else hint(k)


def ranked_configs(problems: Sequence[MatmulProblem], target: Target) -> list[MatmulConfig]:
    """Every config that fits the matmuls of one launch, the likeliest to be fast first."""
    return _Search(problems, target).ranked()


class Estimate(NamedTuple):
    """What the first of the ranked configs achieves."""

    fills: bool
    launches: int
    cycles: float


def estimate(problems: Sequence[MatmulProblem], target: Target) -> Estimate:
    search = _Search(problems, target)
    if (first := next(iter(search.ranked()), None)) is None:
        return Estimate(False, 0, math.inf)
    return Estimate(search.fills(first), 1 + (first.splits > 1), search.cycles(first))


def fits(problems: Sequence[MatmulProblem], target: Target) -> bool:
    """Whether any config fits the matmuls of one launch."""
    return any(_Search(problems, target).configs())


class _Search:
    """The matmuls of a launch agree in K, in their form, and in the count, type and layout of A and B."""

    def __init__(self, problems: Sequence[MatmulProblem], target: Target) -> None:
        self._problems, self._target, self._first = problems, target, problems[0]
        self._form, self._is_large = self._first.form, is_large(problems)
        self._shapes = [tuned_shape(each, large=self._is_large) for each in problems]
        *batches, _, _, k = self._shapes[0]
        k = ceil_div(k, batches[0]) if self._form.ragged is Ragged.K else k
        self._k_bytes = k * self._first.a[0].element_bytes
        self._is_skinny = self._is_large and is_skinny(shape[-3:-1] for shape in self._shapes)
        self._b_is_k_major = self._first.b[0].axes[-1] == self._first.k
        costs = (with_fast_math(each.nest.expression).cost for each in problems)
        self._arithmetic = max(costs) * WGMMA_ROWS / WARPGROUP_THREADS
        self._sums = len(self._first.a) * len(self._first.b)
        self._slots: dict[int, Counter[Slot]] = {}

    def configs(self) -> Iterator[MatmulConfig]:
        for shape in filter(self._is_legal, self._tile_shapes()):
            for config in (shape, *self._split(shape)):
                if staged := self._with_stages(config):
                    yield staged

    def ranked(self) -> list[MatmulConfig]:
        ranked = sorted(self.configs(), key=self.cycles)
        first = next(filter(self.fills, ranked), None)
        return sorted(ranked, key=lambda each: each is not first)

    def steps(self, config: MatmulConfig) -> int:
        return ceil_div(self._k_bytes, config.step_bytes)

    def blocks(self, config: MatmulConfig) -> int:
        """The blocks that would have work, on a chip with SMs for all."""
        return self._tiles(config) * config.splits * config.cluster_blocks

    def fills(self, config: MatmulConfig) -> bool:
        """Whether it gives work to most of the SMs, in a matmul that is skinny or has a long K."""
        least_steps = _MIN_STEPS_TO_FILL if config.splits == 1 else _MIN_STEPS_TO_FILL_BY_TWO_KERNELS
        is_spread = self._is_skinny or self.steps(config) >= least_steps
        # The second block of a cluster may have no rows.
        return (
            is_spread and self.blocks(replace(config, cluster=1)) >= MIN_FILL * self._target.multiprocessors
        )

    def cycles(self, config: MatmulConfig) -> float:
        (height, width), step_bytes = self._extents(config), config.step_bytes
        fmas = height * width * (step_bytes // Element.F16.bytes)
        # A stage is written once and read about once.
        multiplying = max(fmas / _FMAS_PER_CYCLE, 2 * (height + width) * step_bytes / _SHARED_BYTES_PER_CYCLE)
        if self._form.promotes and config.consumers == 1:
            multiplying += height * width / WARPGROUP_THREADS
        loading = (height + width / config.cluster) * step_bytes / _L2_BYTES_PER_CYCLE
        step = max(_overlapped(multiplying, loading), _LOAD_LATENCY_CYCLES / (config.stages - 1))
        main_loop = step * ceil_div(self.steps(config), config.splits * config.cluster_splits)
        waves = ceil_div(self.blocks(config) // config.cluster, config.resident_clusters(self._target))
        # The warps of a warpgroup have a scheduler each, which two warpgroups must share.
        per_column = _EPILOGUE_CYCLES_PER_COLUMN * config.warpgroup_rows + self._arithmetic * config.rows
        epilogue = config.columns * per_column / WGMMA_ROWS
        total = waves * (main_loop + epilogue)
        if config.ping_pong:
            main_loop *= _PING_PONG_SLOWDOWN
            total = main_loop + epilogue + (waves - 1) * max(main_loop, (main_loop + epilogue) / 2)
        chip_bytes_per_cycle = _MEMORY_BYTES_PER_CYCLE * self._target.multiprocessors
        lines = sum(math.prod(batches) * (m + n) for *batches, m, n, _ in self._shapes)
        total = _overlapped(total, lines * self._k_bytes / chip_bytes_per_cycle)
        if config.splits > 1:
            sums = sum(math.prod(shape[:-1]) for shape in self._shapes) * self._sums * config.splits
            # The partial sums are written, and then read.
            total += _LAUNCH_CYCLES + 2 * sums * Element.F32.bytes / chip_bytes_per_cycle
        total += self._exchanged_bytes(config) / _CLUSTER_BYTES_PER_CYCLE
        return total + (config.cluster_blocks > 1) * _CLUSTER_START_CYCLES

    def _tile_shapes(self) -> Iterator[MatmulConfig]:
        block = self._form.row_block
        widths = [block] if block else _COLUMNS
        for ping_pong, rows, columns in product((False, True), (2 * WGMMA_ROWS, WGMMA_ROWS), widths):
            for cluster in (2, 1) if columns > SUBTILE_COLUMNS else (1,):
                yield MatmulConfig(
                    rows, columns, cluster, ping_pong, max_subtile_columns=block or SUBTILE_COLUMNS
                )

    def _is_legal(self, config: MatmulConfig) -> bool:
        first, form, (_, width) = self._first, self._form, self._extents(config)
        accumulators = len(first.a) * (2 if form.promotes else 1)
        if accumulators * config.warpgroup_rows * width > _MAX_ACCUMULATOR_REGISTERS * WARPGROUP_THREADS:
            return False
        # A lone warpgroup would leave the tensor cores idle during each promotion.
        if width > MAX_BOX_DIM or (config.ping_pong and form.promotes):
            return False
        if len(first.a) > 1 and config.rows > WGMMA_ROWS:
            return False
        return config.columns >= SUBTILE_COLUMNS or self._may_be_narrow(config)

    def _may_be_narrow(self, config: MatmulConfig) -> bool:
        """Whether a tile that is narrower than a subtile can be copied, and could be of use."""
        if not self._b_is_k_major and config.columns * self._first.b[0].element_bytes < _MIN_ROW_BYTES:
            return False
        for *_, m, n, _ in self._shapes:
            # With few columns one tile takes them all, so that a longer A is read only once.
            if n > config.columns and (not self._is_large or (n <= FEW_ROWS and n < m)):
                return False
        return not (config.ping_pong or self._form.partials)

    def _split(self, config: MatmulConfig) -> Iterator[MatmulConfig]:
        """The ways to split K, if the tiles alone are too few to keep the chip busy."""
        tiles, resident = self._tiles(config), config.resident_clusters(self._target)
        can_split = not (self._form.groups or self._form.reduces or config.ping_pong)
        if not self._is_large or not can_split or tiles >= 2 * resident:
            return
        if (
            self._is_skinny
            and config.columns * config.step_bytes == 2 * _MIN_BOX_BYTES
            and not self._b_is_k_major
        ):
            # The rows of B's box cannot get shorter, so the smallest box has fewer of them.
            yield from self._split(replace(config, step_bytes=config.step_bytes // 2))
        most = self.steps(config)
        counts = {min(waves * resident // tiles, most) for waves in range(1, _MAX_SPLIT_WAVES + 1)}
        yield from (replace(config, splits=count) for count in sorted(counts) if count > 1)
        for count in _CLUSTER_SPLITS if config.consumers == config.cluster == 1 else ():
            split = replace(config, cluster_splits=count)
            is_resident = tiles * count <= 2 * resident
            if count <= most and is_resident and self._exchanged_bytes(split) <= _MAX_EXCHANGED_BYTES:
                yield split

    def _with_stages(self, config: MatmulConfig) -> MatmulConfig | None:
        """Divides shared memory. The epilogue gets more than the least only once the ring is deep enough."""
        room, stage_bytes = self._target.tile_space_bytes, sum(self._extents(config)) * config.step_bytes
        if config.cluster_splits > 1:
            # A cluster must lie within one GPC. All are resident at once only if two blocks can share an SM.
            overhead = self._target.max_shared_bytes - room + RESERVED_SHARED_BYTES
            room = self._target.multiprocessor_shared_bytes // 2 - overhead - self._exchanged_bytes(config)
        if config.splits > 1:
            loaded, stored = 0, self._sums * WGMMA_ROWS * config.subtile_columns * Element.F32.bytes
        else:
            slots = list(self._epilogue_slots(config.subtile_columns).elements())
            loaded, stored = (sum(s.bytes for s in slots if s.is_store == role) for role in (False, True))
        options = []
        for stores, loads in product((1, 2), (1, 2, 4)):
            if stores * config.subtile_columns <= config.columns and loads <= config.subtiles:
                left = room - config.consumers * (stores * stored + loads * loaded)
                options.append((min(left // stage_bytes, MAX_STAGES), stores, loads))
        stages, stores, loads = max(options, key=lambda each: (min(each[0], _ENOUGH_STAGES), *each[1:]))
        return replace(config, stages=stages, store_stages=stores, load_stages=loads) if stages >= 2 else None

    def _epilogue_slots(self, columns: int) -> Counter[Slot]:
        if columns not in self._slots:
            self._slots[columns] = Counter()
            for problem in self._problems:
                tensors = transfers_of(epilogue_tensor(problem, each, columns) for each in problem.epilogue)
                self._slots[columns] |= Counter(
                    Slot.of(transfer, is_store=access.is_store)
                    for transfer, access, _ in tensors
                    if transfer.shared
                )
        return self._slots[columns]

    def _extents(self, config: MatmulConfig) -> tuple[int, int]:
        """The rows and the columns of a stage, in which the operands of several sums lie side by side."""
        return config.rows * len(self._first.a), config.columns * len(self._first.b)

    def _exchanged_bytes(self, config: MatmulConfig) -> int:
        return (config.cluster_splits - 1) * math.prod(self._extents(config)) * Element.F32.bytes

    def _tiles(self, config: MatmulConfig) -> int:
        return sum(config.tile_count(shape, self._form.ragged) for shape in self._shapes)


def _overlapped(first: float, second: float) -> float:
    """The time of two things that run side by side: most of the shorter is hidden."""
    return max(first, second) + min(first, second) * _UNHIDDEN_SHARE
