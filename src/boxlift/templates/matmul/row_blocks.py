"""Fuses a reduction over blocks of columns into a matmul, as when its result is quantized to fp8."""

from collections.abc import Collection
from dataclasses import replace

from boxlift.fusion.buffers import Derived, IndexedView, View, coalesce, memory_order
from boxlift.fusion.expression import Expr
from boxlift.fusion.nest import Nest, NestBuilder, common_shape
from boxlift.target import Target
from boxlift.templates.matmul.configs import estimate, fits, ranked_configs
from boxlift.templates.matmul.match import MatmulNest
from boxlift.templates.matmul.plan import prepared
from boxlift.templates.matmul.problem import matmul_sums

ROW_BLOCKS = (64, 128)
"""A warpgroup has to hold a whole block of each of its rows, and what it computes from them."""


def with_row_blocks(
    nest: MatmulNest, reader: Nest, needed: Collection[object], target: Target
) -> MatmulNest | None:
    """`nest` with the reduction `reader` as the end of its epilogue, if the kernel runs that well.

    Of the stores of `nest`, only those to `needed` buffers and to inputs remain.
    """
    problem, results = nest.problem, {store.buffer for store in nest.stores}
    loads = [load for load in reader.loads if load.buffer in results]
    if nest.form.groups or len(problem.a) > 1 or len(loads) != 1 or not reader.reduced:
        return None
    if any(isinstance(view, IndexedView) for view in reader.views):
        return None
    if not all(isinstance(store.buffer, Derived) for store in reader.stores):
        return None
    result, *other_parts = (store for store in problem.nest.stores if store.buffer is loads[0].buffer)
    if other_parts or (lined_up := _on_the_matmuls_axes(reader, loads[0], result, problem.n)) is None:
        return None
    reader, block = lined_up

    builder = NestBuilder()
    values = dict(zip(problem.nest.stores, builder.inline(problem.nest), strict=True))

    def operand(position: int) -> Expr:
        given = reader.operands[position]
        is_result = isinstance(given, View) and given.buffer is result.buffer
        return values[result].bitcast(given.element) if is_result else builder.operand(given)

    stored = dict(zip(reader.stores, builder.expression.inline(reader.expression, operand), strict=True))
    stored |= {
        s: value for s, value in values.items() if s.buffer in needed or not isinstance(s.buffer, Derived)
    }
    # The first store decides the order of the axes, so one for each element must come first.
    stores = sorted(stored, key=lambda store: not store.strides[problem.n])
    joined = builder.finish([stored[store] for store in stores], stores, problem.nest.reduced)
    fused = replace(nest, **vars(joined), form=replace(nest.form, row_block=block))
    if not stores[0].strides[problem.n] or len(matmul_sums(joined.expression)) != len(problem.b):
        return None
    if not nest.allows_epilogue(fused) or fused.problem.b[0].view != problem.b[0].view:
        return None
    return fused if is_worthwhile(nest, fused, target) else None


def _on_the_matmuls_axes(reader: Nest, load: View, result: View, n: int) -> tuple[Nest, int] | None:
    """The reader with the shape of the `result` that it loads, and the length of its rows.

    A store with one element for each block moves from block to block along the axis of K.
    """
    reader, moving = reader.coalesced(load), memory_order(result)
    load = next(each for each in reader.loads if each.buffer is load.buffer)
    if reader.reduced != (len(reader.shape) - 1,) or moving[-1:] != (n,) or list(moving) != sorted(moving):
        return None
    block = next((length for length in ROW_BLOCKS if length == reader.shape[-1]), None)
    covered = [coalesce(view, [view])[0] for view in (load, result.take(moving))]
    if block is None or result.shape[n] % block or covered[0] != covered[1]:
        return None
    blocks = result.take(range(n + 1)).split(n, block)
    kept = memory_order(blocks)
    parts = common_shape(reader, replace(reader, operands=(), stores=(blocks.take(kept),), reduced=()))
    if parts is None or len(parts[0].shape) != len(kept):
        return None

    def moved(view: View) -> View | None:
        by_axis = dict(zip(kept, view.strides, strict=True))
        *outer, between, within = (by_axis.get(axis, 0) for axis in range(n + 2))
        if n not in kept or between == within * block:
            return replace(view, shape=result.shape, strides=(*outer, within, 0))
        is_for_each_block = not within and view in parts[0].stores
        return replace(view, shape=result.shape, strides=(*outer, 0, between)) if is_for_each_block else None

    views = {view: new for view in parts[0].views if (new := moved(view)) is not None}
    return (parts[0].map_views(views.__getitem__), block) if set(views) == set(parts[0].views) else None


def is_worthwhile(nest: MatmulNest, fused: MatmulNest, target: Target) -> bool:
    """A matmul that needs narrower tiles or a split K to fill the chip keeps those instead."""
    before, after = (prepared([each], target) for each in (nest, fused))
    alone = ranked_configs(before, target)[0]
    is_wide = alone.columns >= min(ROW_BLOCKS) and alone.splits == alone.cluster_splits == 1
    if not is_wide or not fits(after, target):
        return False
    return estimate(after, target).fills or not estimate(before, target).fills
