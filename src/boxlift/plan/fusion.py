"""Decides which buffers are stored, which nests share their loads, and what must wait for what."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from boxlift.plan.buffers import Buffer, Computed, Derived, Input, View, dense_strides, sources, whole
from boxlift.plan.formula import FormulaBuilder, Op
from boxlift.plan.inlining import NeedsStoring, inline
from boxlift.plan.nest import Nest, share_loads

MAX_DEPTH = 128
"""The longest chain of buffers that is inlined, which bounds a kernel's code and the recursion."""

Stage = list[Nest]
"""Nests that may run in any order, or at once."""


@dataclass(frozen=True)
class Update:
    """An in-place write to an input. Everything else reads what the input held before."""

    destination: View
    value: View


def fuse(outputs: Sequence[Derived], updates: Sequence[Update] = ()) -> list[Stage]:
    """The stages that store `outputs` and make `updates`. They may store other buffers on the way."""
    buffers = _topological([*outputs, *(update.value.buffer for update in updates)])
    stored = _too_deep(buffers)
    while True:
        try:
            return [stage for stage in _schedule(buffers, stored, outputs, updates) if stage]
        except NeedsStoring as request:
            assert request.buffer not in stored, f"{request.buffer.name} cannot be written out"
            stored.add(request.buffer)


def _topological(roots: Sequence[Buffer]) -> list[Derived]:
    done: dict[Derived, None] = {}
    stack = [(root, False) for root in reversed(roots)]
    while stack:
        buffer, expanded = stack.pop()
        if isinstance(buffer, Input) or buffer in done:
            continue
        if expanded:
            done[buffer] = None
        else:
            stack += [(buffer, True), *((view.buffer, False) for view in reversed(sources(buffer)))]
    return list(done)


def _too_deep(buffers: Sequence[Derived]) -> set[Derived]:
    depths: dict[Buffer, int] = {}
    for buffer in buffers:
        depth = 1 + max((depths.get(view.buffer, 0) for view in sources(buffer)), default=0)
        depths[buffer] = depth % MAX_DEPTH
    return {buffer for buffer in buffers if not depths[buffer]}


def _schedule(
    buffers: Sequence[Derived], stored: set[Derived], outputs: Sequence[Derived], updates: Sequence[Update]
) -> Iterator[Stage]:
    stages: list[Stage] = []
    ready_at: dict[Buffer, int] = {}
    for buffer in buffers:
        if buffer in stored:
            nests = _nests(whole(buffer), whole(buffer), stored)
            level = max((ready_at.get(load.buffer, 0) for nest in nests for load in nest.loads), default=0)
            if level == len(stages):
                stages.append([])
            stages[level] += nests
            ready_at[buffer] = level + 1
    yield from map(share_loads, stages)

    results = [
        nest for out in outputs if out not in stored for nest in _nests(whole(out), whole(out), stored)
    ]
    writes = [nest for update in updates for nest in _nests(update.value, update.destination, stored)]
    writes = [nest for nest in writes if not _changes_nothing(nest)]
    if _is_safe(together := share_loads(results + writes)):
        yield together
    elif _is_safe(alone := share_loads(writes)):
        yield share_loads(results)
        yield alone
    else:
        detours = [_through_temporary(nest) for nest in writes]
        yield share_loads(results + [first for first, _ in detours])
        yield [second for _, second in detours]


def _nests(value: View, destination: View, stored: set[Derived]) -> list[Nest]:
    if 0 in destination.shape:
        return []
    return list(inline(value, destination, stored))


def _changes_nothing(nest: Nest) -> bool:
    copies = [step.op for step in nest.formula.steps] == [Op.OPERAND]
    return copies and any(load.coincides(nest.stores[0]) for load in nest.loads)


def _is_safe(stage: Stage) -> bool:
    """Whether each element of an input that is overwritten is read only by the thread block writing it."""
    return not any(
        store.may_overlap(load) and not (reader is writer and store.coincides(load))
        for writer in stage
        for store in writer.stores
        if isinstance(store.buffer, Input)
        for reader in stage
        for load in reader.loads
    )


def _through_temporary(nest: Nest) -> tuple[Nest, Nest]:
    """A nest that computes into new memory, and one that copies from there to the destination."""
    (store,) = nest.stores
    builder = FormulaBuilder()
    copy = builder.finish([builder.operand(0, store.element)])
    order = sorted(range(len(store.shape)), key=lambda axis: -store.strides[axis])
    strides = dense_strides(store.shape, order)
    name = f"{store.buffer.name}_update"
    temporary = whole(Computed(name, store.element, store.shape, strides, nest.formula, nest.operands))
    return Nest(nest.operands, nest.formula, (temporary,)), Nest((temporary,), copy, (store,))
