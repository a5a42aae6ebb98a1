"""Makes one nest with two sums, as of the gate and the up projection that an activation combines."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace

from boxlift.fusion.buffers import Derived, IndexedView, View
from boxlift.fusion.expression import Expr
from boxlift.fusion.nest import Nest, NestBuilder, common_shape
from boxlift.target import Target
from boxlift.templates.matmul.configs import fits
from boxlift.templates.matmul.form import MatmulForm, Ragged
from boxlift.templates.matmul.match import MatmulNest
from boxlift.templates.matmul.plan import prepared
from boxlift.templates.matmul.problem import MatmulProblem, matmul_sums, operand_pairs

MAX_SUMS = 2
"""More would leave each a tile too narrow to be worth it."""


def joined_matmuls(first: MatmulNest, second: MatmulNest, needed: Collection[object]) -> MatmulNest | None:
    """One nest with the sums of both, in which `second` gets the results of `first` from registers."""
    sums = len(matmul_sums(first.expression)) + len(matmul_sums(second.expression))
    if sums > MAX_SUMS or (form := _joined_form(first.form, second.form)) is None:
        return None
    if any(store.may_overlap(view) for store in second.stores for view in (*first.loads, *first.stores)):
        return None
    store, load = next((s, each) for s in first.stores for each in second.loads if each.buffer is s.buffer)
    parts = common_shape(first.coalesced(store), second.coalesced(load))
    if parts is None or parts[0].reduced != parts[1].reduced:
        return None
    builder = NestBuilder()
    results = dict(zip(parts[0].stores, builder.inline(parts[0]), strict=True))
    if any(each not in results and any(map(each.may_overlap, results)) for each in parts[1].loads):
        return None
    if any(view in results for pair in operand_pairs(parts[1]) for view in pair):
        return None
    nest = _with_reader(builder, results, parts[1], needed, parts[0].reduced)
    joined = replace(second, **vars(nest), form=form)
    if not _has_like_sums(joined) or not second.allows_epilogue(joined):
        return None
    before, after = second.problem, joined.problem
    if form.views and (len(after.a), len(after.b)) != (1, MAX_SUMS):
        return None
    keeps_row_blocks = len(after.a) == 1 and before.b[0].view in (each.view for each in after.b)
    return joined if keeps_row_blocks or not form.row_block else None


def _joined_form(first: MatmulForm, second: MatmulForm) -> MatmulForm | None:
    """The form of one nest with both sums. With scales or groups it holds only if they share their A."""
    if first.reduces or (first.main_loop, first.shape) != (second.main_loop, second.shape):
        return None
    if first.scales:
        shares_scale = first.scales[0] == second.scales[0]
        return replace(second, scales=first.scales + second.scales[1:]) if shares_scale else None
    if first.groups and second.groups:
        matrices = first.groups.matrices + second.groups.matrices
        if first.groups.ends != second.groups.ends or any(
            each.strides[0] != matrices[0].strides[0] for each in matrices
        ):
            return None
        return replace(second, groups=replace(second.groups, matrices=matrices))
    return second


def in_halves(
    nest: MatmulNest, reader: Nest, needed: Collection[object], target: Target
) -> MatmulNest | None:
    """A nest with a sum for each half of the result, if `reader` combines the two elementwise."""
    result, form = nest.stores[0], nest.form
    loads = sorted(
        (each for each in reader.loads if each.buffer is result.buffer), key=lambda each: each.offset
    )
    if len(nest.stores) > 1 or len(nest.expression.reductions) > 1 or len(loads) != MAX_SUMS:
        return None
    if form.scales or form.ragged not in (None, Ragged.M) or reader.reduced:
        return None
    if any(isinstance(view, IndexedView) for view in reader.views):
        return None
    if not all(isinstance(store.buffer, Derived) for store in reader.stores):
        return None
    if (halves := _halves(nest.coalesced(result), loads)) is None:
        return None
    depth = nest.shape[nest.reduced[0]]
    parts = common_shape(*halves, reader.coalesced(loads[0]).map_views(lambda view: view.unsqueeze(0, depth)))
    if parts is None:
        return None
    *halves, reader = parts
    builder = NestBuilder()
    results = {half.stores[0]: builder.inline(half)[0] for half in halves}
    if any(load.buffer is result.buffer and load not in results for load in reader.loads):
        return None
    joined = _with_reader(builder, results, reader, needed, halves[0].reduced)
    if form.shape:
        m, n, k = form.shape
        form = replace(form, shape=(m, n // MAX_SUMS, k))
    fused = replace(nest, **vars(joined), form=form)
    # A half that starts off a multiple of 16 bytes would need a copy, which the whole does not.
    if not _has_like_sums(fused) or (fused.problem.copies and not nest.problem.copies):
        return None
    return fused if nest.allows_epilogue(fused) and fits(prepared([fused], target), target) else None


def _halves(nest: Nest, loads: Sequence[View]) -> list[Nest] | None:
    """The nests that store what two loads read: the halves of one axis, or its even and its odd indices."""
    distance = loads[1].offset - loads[0].offset
    for axis in (axis for axis in nest.kept if not nest.shape[axis] % MAX_SUMS):
        for inner_size, picked in (nest.shape[axis] // MAX_SUMS, axis), (MAX_SUMS, axis + 1):
            split = nest.split(axis, inner_size)
            if split.stores[0].strides[picked] == distance:
                halves = (split.narrow(picked, index, 1) for index in range(MAX_SUMS))
                return [half.coalesced(half.stores[0]) for half in halves]
    return None


def _with_reader(
    builder: NestBuilder,
    results: Mapping[View, Expr],
    reader: Nest,
    needed: Collection[object],
    reduced: Sequence[int],
) -> Nest:
    """The nest in which `reader` gets the `results` from registers, and which stores those still needed."""
    kept = {
        s: value for s, value in results.items() if s.buffer in needed or not isinstance(s.buffer, Derived)
    }
    values = [*builder.forwarding(reader, results), *kept.values()]
    return builder.finish(values, [*reader.stores, *kept], reduced)


def _has_like_sums(nest: MatmulNest) -> bool:
    """Whether the sums share one operand, and the others can lie side by side as one matrix."""
    if MatmulProblem.refusal(nest, nest.form):
        return False
    problem = nest.problem
    if min(len(problem.a), len(problem.b)) > 1:
        return False
    for operands, outer, other in (problem.a, problem.m, problem.n), (problem.b, problem.n, problem.m):
        if any(other in each.axes for each in operands):
            return False
        if len({(each.view.element, problem.inner_axis(each, outer)) for each in operands}) > 1:
            return False
    return True
