"""The tile shapes that attention can run with, best first, and how many parts to split the keys into."""

from collections.abc import Iterator
from dataclasses import dataclass
from math import ceil

from boxlift.core.integers import ceil_div, minimum, next_power_of_2, round_up
from boxlift.fusion.sizes import hint
from boxlift.target import Target
from boxlift.target.fragments import WARPGROUP_THREADS, WGMMA_ROWS
from boxlift.templates.attention.mods import registers_per_score
from boxlift.templates.attention.problem import HEAD, KEY, QUERY, AttentionProblem
from boxlift.templates.attention.transfers import padded_width
from boxlift.templates.template import MIN_FILL

REGISTERS = {1: (None, None), 2: (40, 232), 3: (32, 160)}
"""By the number of consumers, the `setmaxnreg` counts of the producer and of a consumer."""
_TILE_REGISTERS = {1: 216, 2: 196, 3: 128}
"""How many of a consumer's registers the scores, the weights, the output and a mod may take."""
_WIDE_HEAD, _WIDE_HEAD_REGISTERS = 192, 8
"""Wider heads need this many more registers for their matrix descriptors."""
_KEYS = 176, 128, 96, 80, 64, 32
"""The first is FlashAttention-3's step for a head size of 128 and no mask. Mods take only powers of two."""
_MIN_KEYS = 16
_LONG_STEP = 128
"""With a mod, so many keys spill beside an output that is wider than that."""
_LONG_SEQUENCE = 4096
_MAX_STAGES = 4
_MAX_SPLIT_WAVES = 4


@dataclass(frozen=True)
class AttentionConfig:
    consumers: int
    """The warpgroups that compute. Each has 64 rows of the scores."""
    heads: int
    """The query heads that share those rows, a power of two. They all read one head of k and v."""
    keys: int
    """The keys of one step."""
    stages: int
    """The depth of the ring for k, and of that for v."""

    @property
    def consumer_queries(self) -> int:
        return WGMMA_ROWS // self.heads

    @property
    def queries(self) -> int:
        return self.consumers * self.consumer_queries

    @property
    def is_decode(self) -> bool:
        """Whether a tile has so few queries that loading k and v sets the pace."""
        return self.consumers == 1 or self.heads > 1

    def shared_bytes(self, problem: AttentionProblem) -> int:
        """What q and the rings take."""
        q, k, v = (padded_width(view) * view.element.bytes for view in (problem.q, problem.k, problem.v))
        return self.consumers * WGMMA_ROWS * q + self.stages * self.keys * (k + v)


def ranked_configs(problem: AttentionProblem, target: Target) -> list[AttentionConfig]:
    """The configs that fit the registers and the shared memory. Long steps come first."""
    configs, steps = list[AttentionConfig](), _steps(problem)
    # The weights are 16 bits wide, and live while the next scores are computed.
    per_score = 1.5 + max((registers_per_score(mod, problem.load_vector) for mod in problem.mods), default=0)
    spare = _WIDE_HEAD_REGISTERS * (padded_width(problem.q) > _WIDE_HEAD)
    for consumers, heads in _rows(problem):
        for keys in steps:
            registers = (padded_width(problem.v) + keys * per_score) * WGMMA_ROWS / WARPGROUP_THREADS + spare
            if registers > _TILE_REGISTERS[consumers] and keys > min(steps):
                continue
            deepest = _MAX_STAGES if consumers == 1 else 2
            depths = (AttentionConfig(consumers, heads, keys, stages) for stages in range(deepest, 1, -1))
            configs += [each for each in depths if each.shared_bytes(problem) <= target.tile_space_bytes][:1]
    return configs


def split_count(tiles: int, steps: int, config: AttentionConfig, target: Target) -> int | None:
    """The fewest parts of the keys with which the tiles fill the chip. None leaves the keys whole."""
    multiprocessors = target.multiprocessors
    # A part has to repay its partial results, and the launch that merges them.
    most = steps // (2 if config.is_decode else 8)
    if tiles >= ceil(MIN_FILL * multiprocessors) or most < 2:
        return None
    for waves in range(1, _MAX_SPLIT_WAVES + 1):
        splits = waves * multiprocessors // tiles
        if splits * tiles >= ceil(MIN_FILL * waves * multiprocessors):
            break
    return minimum(splits, most)


def _rows(problem: AttentionProblem) -> Iterator[tuple[int, int]]:
    """The choices of consumers and heads."""
    blocks, queries = problem.blocks, problem.shape[QUERY]
    is_short = queries <= WGMMA_ROWS or (blocks is not None and blocks.queries <= WGMMA_ROWS)
    if is_short:
        heads_differ = blocks is not None and any(view.strides[HEAD] for view in blocks.views)
        heads = 1 if heads_differ else min(next_power_of_2(problem.group), WGMMA_ROWS)
        yield (1 if heads == 1 or queries * heads <= WGMMA_ROWS else 2), heads
        return
    # With narrow heads the softmax takes longer than the wgmmas, so a third warpgroup has time for them.
    is_narrow = max(padded_width(problem.q), padded_width(problem.v)) <= WGMMA_ROWS
    three, two = (round_up(hint(queries), count * WGMMA_ROWS) for count in (3, 2))
    if is_narrow and not (problem.mods or blocks) and (three <= two or two >= _LONG_SEQUENCE // 2):
        yield 3, 1
    yield 2, 1


def _steps(problem: AttentionProblem) -> list[int]:
    """The choices of keys for one step."""
    length = hint(problem.shape[KEY])
    is_crowded = bool(problem.mods) and padded_width(problem.v) > _LONG_STEP
    powers = [_LONG_STEP] * (not is_crowded) + [64, 32]
    if problem.blocks:
        block = problem.blocks.keys
        choices = [keys for keys in (*powers, _MIN_KEYS) if keys < 2 * block or keys == _MIN_KEYS]
        # A short step costs more for each key, so it needs to save a third of them.
        return sorted(choices, key=lambda keys: ceil_div(block, keys) * (keys + WGMMA_ROWS))
    if problem.mods:
        return powers
    is_long = length >= _LONG_SEQUENCE and not problem.causal and hint(problem.shape[QUERY]) > WGMMA_ROWS
    return list(_KEYS if is_long else _KEYS[1:])
