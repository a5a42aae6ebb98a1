"""Puts matmuls that share an operand into one launch.

If one is an operand of the other's epilogue, as in `silu(x @ gate) * (x @ up)`, they become one nest with two
sums, and so do the halves of one whose weight packs gate and up. Otherwise, as with q, k and v, they become
siblings, whose tiles one persistent grid takes in turn.
A reduction joins its matmul here too, whole or in part, and launches share their padded copies.
"""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace
from itertools import chain

from boxlift.fusion.buffers import Derived, View, coalesce
from boxlift.fusion.mix_order import MixOrderNest
from boxlift.fusion.nest import Nest
from boxlift.fusion.template_nest import TemplateNest
from boxlift.target import Target
from boxlift.templates.matmul.configs import fits
from boxlift.templates.matmul.match import MatmulNest
from boxlift.templates.matmul.partials import with_partials
from boxlift.templates.matmul.passes import copy_nest, with_padded_operands
from boxlift.templates.matmul.plan import prepared
from boxlift.templates.matmul.problem import MatmulProblem
from boxlift.templates.matmul.row_blocks import with_row_blocks
from boxlift.templates.matmul.two_sums import in_halves, joined_matmuls

MAX_SIBLINGS = 4
"""Each has its own copy of the kernel's code."""

_Stages = list[list[Nest]]


def share_launches(stages: _Stages, outputs: Collection[Derived], target: Target) -> _Stages:
    """The same work, with fewer matmul nests. A result that is not in `outputs` may no longer be stored."""
    stages = [list(stage) for stage in stages]
    # A reduction that reads two results makes one of its matmuls a reader of the other.
    for join in _join_reader, _join_epilogue, _join_reader:
        for _, nest in list(_matmuls(stages)):
            join(stages, nest, outputs, target)
    for _, nest in list(_matmuls(stages)):
        _start_reduction(stages, nest, target)
    families: list[list[MatmulNest]] = []
    for _, nest in list(_matmuls(stages)):
        if not any(_join_family(stages, family, nest, target) for family in families):
            families.append([nest])
    for family in (each for each in families if len(each) > 1):
        first, *others = _reducing_alike(family)
        _exchange(stages, family[0], replace(first, siblings=tuple(others)))
        for other in family[1:]:
            _exchange(stages, other, None)
    return [stage for stage in _with_padded_copies(stages) if stage]


def _with_padded_copies(stages: _Stages) -> Iterator[list[Nest]]:
    """Adds stages that copy the operands that TMA cannot load. A copy serves until its source is written."""
    copies: dict[View, View] = {}
    for stage in stages:
        stores = [store for nest in stage for store in nest.written]
        for nest in stage:
            if isinstance(nest, MatmulNest):
                known = len(copies)
                for each in nest, *nest.siblings:
                    with_padded_operands(each.problem, copies)
                yield [copy_nest(source, copy) for source, copy in list(copies.items())[known:]]
                yield [replace(nest, padded_copies=dict(copies)) if copies else nest]
            elif isinstance(nest, TemplateNest):
                yield [nest]
        yield [nest for nest in stage if not isinstance(nest, TemplateNest)]
        copies = {source: copy for source, copy in copies.items() if not any(map(source.may_overlap, stores))}


def _join_reader(stages: _Stages, nest: MatmulNest, outputs: Collection[Derived], target: Target) -> None:
    """Makes `nest` one more sum of the first later matmul whose epilogue reads its result, if it can."""
    if (start := _stage_of(stages, nest)) is None:
        return
    for stop, reader in _matmuls(stages):
        if stop <= start or not any(
            load.buffer is store.buffer for load in reader.loads for store in nest.stores
        ):
            continue
        others = [each for each in chain(*stages[start + 1 :]) if each is not reader]
        needed = {*outputs, *(load.buffer for each in others for load in each.read)}
        passed = (each for each in chain(*stages[start + 1 : stop + 1]) if each is not reader)
        joined = (
            joined_matmuls(nest, reader, needed) if all(_commute(nest, each) for each in passed) else None
        )
        if joined and fits(prepared([joined], target), target):
            _exchange(stages, nest, None)
            _exchange(stages, reader, joined)
        return


def _join_epilogue(stages: _Stages, nest: MatmulNest, outputs: Collection[Derived], target: Target) -> None:
    """Gives `nest` its first reader as an epilogue, if that reduces row blocks or combines two halves."""
    start, results = _stage_of(stages, nest) or 0, {store.buffer for store in nest.stores}
    for stop in range(start + 1, len(stages)):
        if readers := [each for each in stages[stop] if any(load.buffer in results for load in each.read)]:
            reader = readers[0]
            passed = (each for each in chain(*stages[start + 1 : stop + 1]) if each is not reader)
            needed = {*outputs, *(load.buffer for each in chain(*stages[stop + 1 :]) for load in each.read)}
            if isinstance(reader, TemplateNest | MixOrderNest) or not all(
                _commute(nest, each) for each in passed
            ):
                return
            fused = with_row_blocks(nest, reader, needed, target) or in_halves(nest, reader, needed, target)
            if fused:
                _exchange(stages, nest, None)
                _exchange(stages, reader, fused)
            return


def _start_reduction(stages: _Stages, nest: MatmulNest, target: Target) -> None:
    """Lets `nest` store the partial results of the first reduction of its result that gains from that."""
    start = _stage_of(stages, nest) or 0
    for stop in range(start + 1, len(stages)):
        for reader in (each for each in stages[stop] if type(each) is Nest):
            if (split := with_partials(nest, reader, target)) is None:
                continue
            # What else the reduction reads is now read earlier.
            written = (
                view for each in chain(*stages[start:stop]) if each is not nest for view in each.written
            )
            if not any(store.may_overlap(load) for store in written for load in reader.loads):
                _exchange(stages, nest, split[0])
                _exchange(stages, reader, split[1])
                return


def _join_family(stages: _Stages, family: list[MatmulNest], nest: MatmulNest, target: Target) -> bool:
    """Adds `nest` to a family if they can share a launch, and moves them to a common stage."""
    if len(family) == MAX_SIBLINGS or not _are_alike(family[0].problem, nest.problem):
        return False
    start, stop = sorted(_stage_of(stages, each) or 0 for each in (family[0], nest))
    early, late = (family, [nest]) if _stage_of(stages, family[0]) == start else ([nest], family)
    if not all(_commute(nest, each) for each in family):
        return False
    if not (launch := _reducing_alike([*family, nest])) or not fits(prepared(launch, target), target):
        return False
    for moved, passed, home in (late, stages[start:stop], start), (early, stages[start + 1 : stop + 1], stop):
        if all(_commute(each, other) for each in moved for other in chain(*passed)):
            for each in moved:
                _exchange(stages, each, None)
                stages[home].append(each)
            family.append(nest)
            return True
    return False


def _reducing_alike(family: Sequence[MatmulNest]) -> Sequence[MatmulNest]:
    """The matmuls, all with the subtiles of those whose epilogue reduces. Empty if they cannot have them.

    So v shares a launch with a q and a k whose heads are normalized.
    """
    if (form := next((each.form for each in family if each.form.reduces), None)) is None:
        return family
    launch = []
    for nest in family:
        alike = replace(nest, form=replace(nest.form, row_block=form.row_block, partials=form.partials))
        if not (nest.form == alike.form if nest.form.reduces else nest.allows_epilogue(alike)):
            return []
        launch.append(alike)
    return launch


def _are_alike(first: MatmulProblem, second: MatmulProblem) -> bool:
    """Whether they share an operand, and their stages have the same layout."""

    def stage(problem: MatmulProblem) -> list[object]:
        sides = (problem.a, problem.m), (problem.b, problem.n)
        layouts = [(len(ops), ops[0].view.element, problem.inner_axis(ops[0], o) == o) for ops, o in sides]
        return [problem.form.main_loop, problem.nest.shape[problem.k], *layouts]

    def data(view: View) -> View:
        moving = view.take([axis for axis, stride in enumerate(view.strides) if stride])
        return coalesce(moving, [moving])[0]

    if stage(first) != stage(second):
        return False
    return any(data(x[0].view) == data(y[0].view) for x, y in ((first.a, second.a), (first.b, second.b)))


def _commute(first: Nest, second: Nest) -> bool:
    """Whether neither touches what the other stores."""
    return not any(
        store.may_overlap(view)
        for writer, other in ((first, second), (second, first))
        for store in writer.written
        for view in (*other.read, *other.written)
    )


def _matmuls(stages: _Stages) -> Iterator[tuple[int, MatmulNest]]:
    return ((i, nest) for i, stage in enumerate(stages) for nest in stage if isinstance(nest, MatmulNest))


def _stage_of(stages: Sequence[Sequence[Nest]], nest: Nest) -> int | None:
    return next((i for i, stage in enumerate(stages) if any(each is nest for each in stage)), None)


def _exchange(stages: _Stages, old: Nest, new: Nest | None) -> None:
    """Puts `new` in the place of `old`, or with None takes `old` out."""
    for stage in stages:
        stage[:] = [kept for each in stage if (kept := new if each is old else each) is not None]
