"""The tile shapes of the backward kernel, and which of them fit in the registers and in shared memory."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import islice, product

from boxlift.core.elements import Element
from boxlift.core.integers import alignment_of, ceil_div
from boxlift.fusion.sizes import hint
from boxlift.target import Target
from boxlift.target.fragments import WARPGROUP_THREADS, WGMMA_ROWS
from boxlift.target.swizzle import SWIZZLE_SPANS
from boxlift.templates.attention.problem import BATCH, HEAD, KEY, AttentionProblem

CONSUMERS = 2
_SHAPES = (128, 128), (128, 64), (64, 128), (64, 64)
"""The owned rows and the step, from the fastest. The first two are FlashAttention-3's for 64 and 128."""
_OTHER_REGISTERS = 16
"""What a consumer needs for addresses and loop counters."""
_OPERAND_BYTES = 2
_SCRATCH_BYTES = 4096
"""What a sum over a tile's rows may take, for the gradient of a captured tensor."""
_MIN_WAVES = 2


@dataclass(frozen=True)
class Workload:
    """What decides how much a block needs."""

    widths: tuple[int, int]
    """The padded head sizes of q and k, and of v and dO."""
    kept: tuple[int, ...]
    """The positions in `widths` of the owned operands whose gradients stay in registers."""
    sums_dq: bool
    extra_tiles: float
    """The registers that the mods and the log-sum-exp take, as a multiple of those of a tile of scores."""
    captured_sums: int


@dataclass(frozen=True)
class BackwardConfig:
    rows: int
    """The positions that a block owns."""
    step: int
    """The positions that it streams at a time."""
    stages: int = 2
    score_buffers: int = 2
    """The copies of P and dS in shared memory. With only one, a step takes a second barrier."""
    staged_columns: int = 0
    """How many columns of its part of dQ a warpgroup puts in shared memory at a time."""

    @property
    def shares_rows(self) -> bool:
        """Whether both warpgroups work on the same rows, and so exchange P and dS through shared memory."""
        return self.rows == WGMMA_ROWS

    @property
    def column_parts(self) -> int:
        return CONSUMERS if self.shares_rows else 1

    @property
    def score_columns(self) -> int:
        """The columns of a warpgroup's tile of scores."""
        return self.step // self.column_parts

    @property
    def dq_parts(self) -> int:
        """The warpgroups divide a step's dQ by its rows if it has 128, and otherwise by its columns."""
        return CONSUMERS if self.step == WGMMA_ROWS else 1

    def exchanged(self, kept: tuple[int, ...], sums_dq: bool) -> int:
        """How many of dS and P, in that order, go to shared memory."""
        return 1 + max(kept, default=0) if self.shares_rows else int(sums_dq)

    @property
    def registers(self) -> tuple[int, int]:
        """The `setmaxnreg` counts of the producer and of a consumer. Wide rows cost the producer more."""
        return (40, 232) if self.shares_rows else (24, 240)

    def fits_registers(self, work: Workload) -> bool:
        """Whether a consumer thread can hold its accumulators and its tiles of scores at once."""
        columns = sum(work.widths[position] for position in work.kept) // self.column_parts
        dq_columns = work.sums_dq * work.widths[0] // self.dq_parts
        # While dQ is computed, P and dS together take the registers of one tile.
        passing = max(
            (2 + work.extra_tiles) * self.score_columns,
            dq_columns + self.score_columns * (not self.shares_rows),
        )
        return (columns + passing) * WGMMA_ROWS / WARPGROUP_THREADS + _OTHER_REGISTERS <= self.registers[1]

    def shared_bytes(self, work: Workload) -> int:
        operands = (self.rows + self.stages * self.step) * sum(work.widths)
        scores = self.score_buffers * self.exchanged(work.kept, work.sums_dq) * self.rows * self.step
        floats = CONSUMERS * WGMMA_ROWS * self.staged_columns + self.stages * (2 * self.step + 1)
        scratch = work.captured_sums * _SCRATCH_BYTES
        return (operands + scores) * _OPERAND_BYTES + floats * Element.F32.bytes + scratch


def ranked_configs(
    work: Workload, block_size: tuple[int, int] | None, target: Target
) -> list[BackwardConfig]:
    """The configs that fit, best first. `block_size` is a mask's, as owned and streamed positions."""

    def demerits(config: BackwardConfig) -> tuple[bool, int]:
        owned, streamed = block_size or (config.rows, config.step)
        # So many scores are computed for each one of a block.
        waste = max(config.rows / owned, 1) * ceil_div(streamed, config.step) * config.step / streamed
        return config.stages == 1, round(waste)

    shapes = [BackwardConfig(*shape) for shape in _SHAPES]
    configs: list[BackwardConfig] = []
    for shape in [each for each in shapes if each.fits_registers(work)] or shapes[-1:]:
        fitting = (
            each for each in _variants(shape, work) if each.shared_bytes(work) <= target.tile_space_bytes
        )
        configs += islice(fitting, 1)
    return sorted(configs, key=demerits)


def heads_per_slice(problem: AttentionProblem, target: Target) -> int:
    """How many query heads one block sums dK and dV over: the whole group, if the chip is then still full."""
    batches, heads, keys = (hint(problem.shape[axis]) for axis in (BATCH, HEAD, KEY))
    blocks, group = batches * heads * ceil_div(keys, _SHAPES[0][0]), problem.group
    most = min(hint(group), blocks // (_MIN_WAVES * target.multiprocessors))
    return next((count for count in range(most, 1, -1) if group % count == 0), 1)


def _variants(shape: BackwardConfig, work: Workload) -> Iterator[BackwardConfig]:
    """The ways to lay out shared memory for a tile shape, from the most generous."""
    columns = work.widths[0] // shape.dq_parts
    panel = min(alignment_of(columns), max(SWIZZLE_SPANS) // Element.F32.bytes)
    pieces = [each for each in range(columns, 0, -panel) if columns % each == 0] if work.sums_dq else [0]
    for stages, piece, buffers in product((2, 1), pieces, (2, 1)):
        yield replace(shape, stages=stages, score_buffers=buffers, staged_columns=piece)
