"""Starts a reduction of a matmul's result in the epilogue, as for a bias gradient or a softmax's sums.

The epilogue reduces what each warp holds of a subtile, and stores these partial results. What is left of the
reduction reads those, and not the whole result. CUTLASS's row and column reduction visitors do the same.
"""

import math
from collections.abc import Mapping
from dataclasses import replace

from boxlift.core.integers import ceil_div
from boxlift.fusion.buffers import IndexedView, Temporary, View, coalesce, memory_order, packed
from boxlift.fusion.expression import Expr
from boxlift.fusion.nest import Nest, NestBuilder, common_shape
from boxlift.fusion.ops import Op
from boxlift.fusion.sizes import hint
from boxlift.fusion.tuple_reductions import definition, in_one_pass, reduce_tuple
from boxlift.target import Target
from boxlift.templates.matmul.form import Partials
from boxlift.templates.matmul.match import MatmulNest
from boxlift.templates.matmul.problem import matmul_sums
from boxlift.templates.matmul.row_blocks import is_worthwhile

MIN_REDUCED_EXTENT = 256
"""With a shorter axis, too few partial results would be left for a kernel to reduce."""
_MIN_BYTES_SAVED_PER_PARTIAL_BYTE = 3
"""The partial results are written and read, so this saves a third of the reduction's traffic at least."""


def with_partials(nest: MatmulNest, reader: Nest, target: Target) -> tuple[MatmulNest, Nest] | None:
    """`nest` with stores for partial results of `reader`, and the nest that reduces those, if that pays."""
    problem, form = nest.problem, nest.form
    if form.groups or form.reduces or len(problem.a) > 1 or not reader.reduced:
        return None
    results = {store.buffer: store for store in problem.nest.stores}
    load = next((each for each in reader.loads if each.buffer in results), None)
    if load is None or any(isinstance(view, IndexedView) for view in reader.views):
        return None
    lined_up = _on_the_axes_of(results[load.buffer], in_one_pass(reader), load)
    if lined_up is None or lined_up.is_persistent:
        return None
    along, axis = (Partials.N, problem.n) if problem.n in lined_up.reduced else (Partials.M, problem.m)
    if axis not in lined_up.reduced or hint(lined_up.shape[axis]) < MIN_REDUCED_EXTENT:
        return None

    builder = NestBuilder()
    stored = dict(zip(problem.nest.stores, builder.inline(problem.nest), strict=True))
    if (inputs := _inputs_of_reductions(builder, lined_up, stored)) is None:
        return None
    total = lined_up.narrow(axis, 0, ceil_div(lined_up.shape[axis], along.block))
    finishing, known, size = NestBuilder(), dict[int, Expr](), math.prod(total.shape[: problem.k])
    total, nodes = total.map_views(lambda view: view.take(range(problem.k))), total.expression.nodes
    partial_bytes = 0
    for group in total.expression.reduction_groups:
        op, given = nodes[group[0]].op, [inputs.pop(0) for _ in nodes[group[0]].inputs]
        loaded = []
        for value in builder.expression.inline(
            definition(op, tuple(x.element for x in given)), given.__getitem__
        ):
            memory = Temporary("partials", value.element, (size,), holds_partials=True)
            view = packed(memory, value.element, total.shape, range(problem.k))
            stored[_by_blocks_along_k(view, axis, problem.nest.shape)] = value
            loaded.append(finishing.operand(view))
            partial_bytes += hint(view.bytes)
        components = reduce_tuple(op, loaded)
        known |= {position: components[nodes[position].literal] for position in group}

    if partial_bytes * _MIN_BYTES_SAVED_PER_PARTIAL_BYTE > hint(load.bytes):
        return None
    joined = builder.finish(list(stored.values()), list(stored), problem.nest.reduced)
    # A reduction that needs no sum of the matmul, as Welford's count, would itself pass for one.
    if len(matmul_sums(joined.expression)) != len(problem.b):
        return None
    fused = replace(nest, **vars(joined), form=replace(form, partials=along))
    if not nest.allows_epilogue(fused) or fused.problem.b[0].view != problem.b[0].view:
        return None
    if not is_worthwhile(nest, fused, target):
        return None
    return fused, finishing.finish(finishing.inline(total, known), total.stores, total.reduced)


def _on_the_axes_of(result: View, reader: Nest, load: View) -> Nest | None:
    """The reader with the shape of the `result` that it loads, if it reads each element of that once."""
    moving = memory_order(result)
    dense = result.take(moving)
    if len({replace(coalesce(view, [view])[0], element=result.element) for view in (load, dense)}) > 1:
        return None
    parts = common_shape(reader.coalesced(load), replace(reader, operands=(), stores=(dense,), reduced=()))
    if parts is None or len(parts[0].shape) != len(moving):
        return None

    def moved(view: View) -> View:
        strides = dict(zip(moving, view.strides, strict=True))
        return replace(
            view, shape=result.shape, strides=tuple(strides.get(axis, 0) for axis in range(len(result.shape)))
        )

    return replace(parts[0].map_views(moved), reduced=tuple(sorted(moving[i] for i in parts[0].reduced)))


def _inputs_of_reductions(
    builder: NestBuilder, reader: Nest, stored: Mapping[View, Expr]
) -> list[Expr] | None:
    """What the reader reduces, from the values `stored`. None if it reads their memory in any other way."""
    values = {view.broadcast(view.shape): value for view, value in stored.items()}
    first, known = reader.before_reducing(), {}
    for position in first.expression.needed_for(first.expression.results):
        node = first.expression.nodes[position]
        if node.op is Op.OPERAND and isinstance(view := first.operands[node.literal], View):
            if view in values:
                known[position] = values[view]
            elif any(map(view.may_overlap, stored)):
                return None
    return builder.inline(first, known)


def _by_blocks_along_k(partials: View, axis: int, shape: tuple[int, ...]) -> View:
    """The epilogue's view of partial results, in which the axis of K counts the blocks of `axis`."""
    strides = (0 if each == axis else stride for each, stride in enumerate(partials.strides))
    return replace(partials, shape=shape, strides=(*strides, partials.strides[axis]))
