"""Reductions that several blocks share: the nests that store partial results, and those that finish them."""

import math
from collections.abc import Sequence
from dataclasses import replace
from itertools import chain

from boxlift.core.integers import ceil_div, maximum
from boxlift.fusion.buffers import Temporary, View, packed
from boxlift.fusion.expression import Expr
from boxlift.fusion.mix_order import MixOrderNest
from boxlift.fusion.nest import Nest, NestBuilder
from boxlift.fusion.sizes import DynamicSize, any_dynamic, hint
from boxlift.fusion.tuple_reductions import reduce_tuple
from boxlift.target import Target
from boxlift.templates.tiled.sub_kernels import least_cluster
from boxlift.templates.tiled.tile_search import BUSY_BLOCKS_PER_SM

MAX_SPLIT_BLOCKS_PER_SM = 8
MIN_SPLIT_ROWS = 8
"""A block of a mix-order reduction takes at least this many rows, which outweigh its partial results."""
MIN_SPLIT_ELEMENTS = 4096
"""Of short rows it takes more, enough for a tile."""

_Scratch = list[list[Temporary]]
"""For each reduction, the memory for the partial results of each of its components."""


def split_reduction(
    nest: Nest, row_parts: Sequence[Nest], splits: int, target: Target
) -> tuple[list[Nest], Nest]:
    """Nests that store `splits` partial results for each part of each row, and a nest that reduces those."""
    scratch, total = _finishing(nest, splits * len(row_parts), target)
    reductions = [nest.expression.nodes[group[0]] for group in nest.expression.reduction_groups]
    rows = math.prod(nest.shape[axis] for axis in nest.kept)
    partial_nests = []
    for number, part in enumerate(row_parts):
        builder = NestBuilder()
        inputs = iter(builder.inline(part.before_reducing()))
        results = [
            each for node in reductions for each in reduce_tuple(node.op, [next(inputs) for _ in node.inputs])
        ]
        stores = [replace(view, offset=number * splits * rows) for view in _partial_stores(part, scratch)]
        partial_nests.append(builder.finish(results, stores, part.reduced))
    return partial_nests, total


def split_columns(nest: MixOrderNest, target: Target) -> tuple[MixOrderNest, int, list[Nest]]:
    """The nest with stores for its partial results, how many it has for a column, and what reduces those."""
    rows, row = (math.prod(nest.shape[axis] for axis in axes) for axes in (nest.kept, nest.reduced))
    most = max(BUSY_BLOCKS_PER_SM * target.multiprocessors // least_cluster(nest, target), 1)
    fewest_rows = max(MIN_SPLIT_ROWS, MIN_SPLIT_ELEMENTS // hint(row))
    splits = ceil_div(rows, maximum(ceil_div(rows, most), fewest_rows))
    stores, totals = list(nest.stores), []
    for columns in nest.columns:
        scratch, total = _finishing(columns, splits, target)
        stores += _partial_stores(columns, scratch)
        totals.append(total)
    return replace(nest, stores=tuple(stores)), splits, totals


def _partial_stores(nest: Nest, scratch: _Scratch) -> list[View]:
    return [packed(memory, memory.element, nest.shape, nest.kept) for memory in chain(*scratch)]


def _finishing(nest: Nest, count: int, target: Target) -> tuple[_Scratch, Nest]:
    """Memory for `count` partial results of each row, and the nest that makes the final results from it."""
    kept, nodes, groups = nest.kept, nest.expression.nodes, nest.expression.reduction_groups
    reductions = [nodes[group[0]] for group in groups]
    rows = math.prod(nest.shape[axis] for axis in kept)
    if any_dynamic(nest.shape):
        count = DynamicSize(count, MAX_SPLIT_BLOCKS_PER_SM * target.multiprocessors)
    scratch = [
        [Temporary("partials", nodes[i].element, (count * rows,), holds_partials=True) for i in node.inputs]
        for node in reductions
    ]
    total, builder = nest.map_views(lambda view: view.take(kept).unsqueeze(0, count)), NestBuilder()
    known: dict[int, Expr] = {}
    for group, node, memories in zip(groups, reductions, scratch, strict=True):
        views = (packed(memory, memory.element, total.shape, range(len(total.shape))) for memory in memories)
        results = reduce_tuple(node.op, [builder.operand(view) for view in views])
        known |= {position: results[nodes[position].literal] for position in group}
    return scratch, builder.finish(builder.inline(total, known), total.stores, [0])
