"""The numbers that divide attention among the blocks of a persistent grid.

A tile has some queries of some heads. The *head tiles* are those at one place along the queries, in all
batches. They are taken section by section, so that the k and v of a section stay in L2.
"""

from dataclasses import dataclass
from typing import Generic, NamedTuple, TypeVar

from boxlift.core.integers import ceil_div, maximum, minimum
from boxlift.target import Target
from boxlift.templates.attention.configs import AttentionConfig, split_count
from boxlift.templates.attention.problem import HEAD, AttentionProblem
from boxlift.templates.attention.transfers import padded_width

_SECTION_L2_SHARE = 0.48
"""How much of L2 the k and v of a section may take."""

T = TypeVar("T")


class Counts(NamedTuple, Generic[T]):
    blocks: T
    tiles: T
    """Each part of split keys counts as a tile."""
    query_tiles: T
    group: T
    last_section: T
    """The number of the last section."""


class Divisors(NamedTuple, Generic[T]):
    """What a kernel divides a tile's number by, to find its place."""

    splits: T
    section_tiles: T
    section_heads: T
    """The head tiles of every section but the last."""
    last_section_heads: T
    group_heads: T
    """The head tiles that share a head of k and v."""
    kv_heads: T


@dataclass(frozen=True)
class Grid:
    counts: Counts[int]
    divisors: Divisors[int]
    is_split: bool


def plan_grid(problem: AttentionProblem, config: AttentionConfig, target: Target) -> Grid:
    batches, _, queries, keys = problem.shape
    query_tiles = ceil_div(queries, config.queries)
    if (blocks := problem.blocks) and blocks.queries % config.queries:
        whole, rest = divmod(queries, blocks.queries)
        query_tiles = whole * ceil_div(blocks.queries, config.queries) + ceil_div(rest, config.queries)
    kv_heads, group_heads = problem.k.shape[HEAD], ceil_div(problem.group, config.heads)
    head_tiles = batches * kv_heads * group_heads
    splits = split_count(head_tiles * query_tiles, ceil_div(keys, config.keys), config, target)
    parts = 1 if splits is None else splits
    tiles = head_tiles * query_tiles * parts
    head_bytes = keys * (padded_width(problem.k) + padded_width(problem.v)) * problem.k.element.bytes
    fitting = int(_SECTION_L2_SHARE * target.l2_bytes) // head_bytes
    section = minimum(maximum(fitting, 1) * group_heads, head_tiles)
    last, before_end = divmod(head_tiles - 1, section)
    return Grid(
        Counts(minimum(tiles, target.multiprocessors), tiles, query_tiles, problem.group, last),
        Divisors(parts, section * query_tiles, section, before_end + 1, group_heads, kv_heads),
        splits is not None,
    )
