"""Decides which buffers are stored, which nests share their loads, and what must wait for what."""

import math
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import chain, compress

from boxlift.fusion.buffers import (
    Buffer,
    Derived,
    Input,
    OpResult,
    Reduced,
    Scattered,
    Temporary,
    View,
    memory_order,
    packed,
    sources,
    whole,
)
from boxlift.fusion.coverage import partly_read
from boxlift.fusion.inlining import NeedsStoring, inline
from boxlift.fusion.mix_order import fuse_mix_order
from boxlift.fusion.nest import Nest, NestBuilder, share_loads, without
from boxlift.fusion.scatters import scatter_in_place, scatter_nests
from boxlift.fusion.sizes import hint
from boxlift.fusion.template_nest import TemplateNest, absorb_epilogues, is_epilogue, possible_epilogues
from boxlift.fusion.tuple_reductions import in_one_pass
from boxlift.fusion.vertical import fuse_vertically

MAX_DEPTH = 128
"""The longest chain of buffers that is inlined, which bounds a kernel's code and the recursion."""

Stage = list[Nest]
"""Nests that may run in any order, or at once."""


@dataclass(frozen=True)
class Update:
    """An in-place write to an input. Everything else reads what the input held before."""

    destination: View
    value: View


def fuse(
    outputs: Sequence[Derived],
    updates: Sequence[Update],
    fits: Callable[[Nest], bool],
    asserting: Sequence[Derived] = (),
    templates: Sequence[type[TemplateNest]] = (),
) -> list[Stage]:
    """The stages that store `outputs` and make `updates`. They may store other buffers on the way.

    `fits` says whether one thread block can hold what a nest needs. Every element of the `asserting` buffers
    is computed, even if nothing reads it. A buffer that one of the `templates` matches gets a nest of that
    kind, or else `Refused` is raised.
    """
    written = [*map(whole, outputs), *(update.value for update in updates)]
    buffers = _topological([*(view.buffer for view in written), *asserting])
    matched = {buffer: template for buffer in buffers for template in templates if template.matches(buffer)}
    stored = _too_deep(buffers) | set(matched) | partly_read(asserting, buffers, written)
    stored.update(buffer for buffer in buffers if isinstance(buffer, Scattered))

    def staged(stored: set[Derived]) -> list[Stage]:
        """Adds to `stored` whatever else has to be in memory."""
        inlined: dict[Derived, list[Nest]] = {}
        while True:
            try:
                in_order = dict.fromkeys(buffer for buffer in buffers if buffer in stored)
                producers = {buffer: template.of(buffer, stored) for buffer, template in matched.items()}
                stages = list(_schedule(in_order, producers, outputs, updates, fits, inlined))
                absorb_epilogues(stages, producers, outputs, _is_safe)
                fuse_mix_order(stages, fits)
                fuse_vertically(stages, outputs, fits)
                return [stage for stage in stages if stage]
            except NeedsStoring as request:
                assert request.buffer not in stored, f"{request.buffer.name} cannot be written out"
                stored.add(request.buffer)
                # No earlier buffer is made from this one, so the next attempt can keep their nests.
                for buffer in buffers[buffers.index(request.buffer) :]:
                    inlined.pop(buffer, None)

    stages = staged(stored)
    # An output that a reduction reads too is computed in that reduction's kernel, unless it is stored first.
    for output in possible_epilogues(buffers, matched):
        if output in outputs and output not in stored and not is_epilogue(output, stages):
            other = staged(more := {*stored, output})
            if is_epilogue(output, other) and _moved_bytes(other) < _moved_bytes(stages):
                stages, stored = other, more
    return stages


def _moved_bytes(stages: Sequence[Stage]) -> int:
    return sum(
        hint(nest.touched_bytes(view)) for nest in chain(*stages) for view in nest.loads + nest.written
    )


def _topological(roots: Sequence[Buffer]) -> list[Derived]:
    done: dict[Derived, None] = {}
    stack = [(root, False) for root in reversed(roots)]
    while stack:
        buffer, expanded = stack.pop()
        if not isinstance(buffer, Derived) or buffer in done:
            continue
        if expanded:
            done[buffer] = None
        else:
            stack += [(buffer, True), *((view.buffer, False) for view in reversed(sources(buffer)))]
    return list(done)


def _too_deep(buffers: Sequence[Derived]) -> set[Derived]:
    """Where to cut chains that are too long: at the buffer with the most readers, and else at the end.

    A deep buffer that is read all along the rest of a chain would start each later part deep again.
    """
    readers = Counter(view.buffer for buffer in buffers for view in sources(buffer))
    stored: set[Derived] = set()
    chains: dict[Buffer, tuple[Derived, ...]] = {}
    position = 0
    while position < len(buffers):
        buffer = buffers[position]
        longest = max((chains.get(view.buffer, ()) for view in sources(buffer)), key=len, default=())
        chains[buffer] = () if buffer in stored else (*longest, buffer)
        if len(chains[buffer]) < MAX_DEPTH:
            position += 1
            continue
        stored.add(cut := max(reversed(chains[buffer][MAX_DEPTH // 4 :]), key=readers.__getitem__))
        position = buffers.index(cut)
    return stored


def _schedule(
    stored: Mapping[Derived, None],
    producers: Mapping[Derived, TemplateNest],
    outputs: Sequence[Derived],
    updates: Sequence[Update],
    fits: Callable[[Nest], bool],
    inlined: dict[Derived, list[Nest]],
) -> Iterator[Stage]:
    """`stored` lists each buffer after those that it is made from. `inlined` keeps the nests of each."""

    def writing(value: View, destination: View) -> list[Nest]:
        return [] if 0 in destination.shape else list(inline(value, destination, stored, fits))

    def computing(buffer: Derived) -> list[Nest]:
        """A reduction repeats the stored ones that it needs, if a tuple lets it do so in its own pass."""
        nests = writing(whole(buffer), whole(buffer))
        earlier = {
            load.buffer for nest in nests for load in nest.loads if _reduces_alike(load.buffer, buffer)
        }
        if earlier:
            with suppress(NeedsStoring):
                others = {each for each in stored if each not in earlier}
                return list(inline(whole(buffer), whole(buffer), others, _takes_one_pass))
        return nests

    stages: list[Stage] = []
    ready_at: dict[Buffer, int] = {}

    def append(buffer: Derived, nests: Sequence[Nest], after: Sequence[Derived] = ()) -> None:
        needed = [buffer, *after, *(load.buffer for nest in nests for load in nest.loads)]
        level = max(ready_at.get(each, 0) for each in needed)
        if level == len(stages):
            stages.append([])
        stages[level] += nests
        ready_at[buffer] = level + 1

    for buffer in stored:
        if isinstance(buffer, Scattered):
            append(buffer, writing(buffer.base, whole(buffer)))
            append(buffer, scatter_nests(buffer, stored, fits))
        elif buffer not in producers:
            if buffer not in inlined:
                inlined[buffer] = computing(buffer)
            append(buffer, inlined[buffer])
        elif buffer not in ready_at:
            # One nest stores all the results of its op.
            op_results = [store.buffer for store in producers[buffer].stores]
            zeroed = [each for each in op_results if isinstance(each, OpResult) and each.is_zeroed]
            for each in zeroed:
                append(each, _zeroing(each))
            append(buffer, [producers[buffer]], after=zeroed)
            ready_at |= dict.fromkeys(op_results, ready_at[buffer])
    results = [nest for out in outputs if out not in stored for nest in writing(whole(out), whole(out))]
    writes = [nest for update in updates for nest in writing(update.value, update.destination)]
    for buffer in stored:
        if isinstance(buffer, Scattered) and buffer not in outputs:
            scatter_in_place(
                buffer, [*stages, results, writes], [each.destination for each in updates], stored
            )
    writes = [nest for nest in writes if not _changes_nothing(nest)]
    # Scatters into inputs share the last launch if nothing in it depends on them.
    late = [nest for stage in stages[-1:] for nest in stage if isinstance(nest.stores[0].buffer, Input)]
    if late and _is_safe([*late, *results, *writes]):
        stages[-1] = without(stages[-1], late)
        writes += late
    for stage in stages:
        others = [nest for nest in stage if not isinstance(nest, TemplateNest)]
        yield [*share_loads(others, fits), *(nest for nest in stage if isinstance(nest, TemplateNest))]

    if _is_safe(together := share_loads(results + writes, fits)):
        yield together
    elif _is_safe(alone := share_loads(writes, fits)):
        yield share_loads(results, fits)
        yield alone
    else:
        yield from _with_temporaries(results, writes, fits)


def _with_temporaries(results: Stage, writes: Stage, fits: Callable[[Nest], bool]) -> Iterator[Stage]:
    """The last stages, in which each write that would race with another access goes through a temporary."""
    first = list(writes)
    copies: dict[int, Nest] = {}
    while racing := set(_racing_stores(stage := share_loads(results + first, fits))):
        for number, nest in enumerate(first):
            if any(map(nest.stores[0].may_overlap, racing)):
                first[number], copies[number] = _through_temporary(nest)
    yield stage
    last = [copies[number] for number in sorted(copies)]
    # Where destinations overlap, the last write holds.
    yield from [last] if _is_safe(last) else ([copy] for copy in last)


def _zeroing(buffer: Derived) -> list[Nest]:
    builder = NestBuilder()
    zero = builder.expression.constant(0, buffer.element)
    return [] if 0 in buffer.shape else [builder.finish([zero], [whole(buffer)])]


def _reduces_alike(first: Buffer, second: Buffer) -> bool:
    if not isinstance(first, Reduced) or not isinstance(second, Reduced):
        return False
    return (first.shape, first.source.shape) == (second.shape, second.source.shape)


def _takes_one_pass(nest: Nest) -> bool:
    return not in_one_pass(nest).is_persistent


def _changes_nothing(nest: Nest) -> bool:
    return nest.is_copy and nest.loads[0].coincides(nest.stores[0])


def _is_safe(stage: Stage) -> bool:
    """Whether each element of an input is written at most once, and then read only by its writer's block."""
    return next(_racing_stores(stage), None) is None


def _racing_stores(stage: Stage) -> Iterator[View]:
    """The stores to inputs that keep the stage from being safe."""
    accesses = [
        (nest, store, True) for nest in stage for store in nest.stores if isinstance(store.buffer, Input)
    ]
    if not accesses:
        return
    accesses += [
        (nest, load, False) for nest in stage for load in nest.loads if isinstance(load.buffer, Input)
    ]
    # An optimizer's stage has thousands of views, so only those whose address ranges meet are compared.
    reaching: list[tuple[Nest, View, bool]] = []
    for nest, view, is_store in sorted(accesses, key=lambda each: each[1].span[0]):
        reaching = [each for each in reaching if each[1].span[1] > view.span[0]]
        for other_nest, other, other_is_store in reaching:
            is_own_load = is_store != other_is_store and nest is other_nest and view.coincides(other)
            if (is_store or other_is_store) and not is_own_load and view.may_overlap(other):
                yield from compress((view, other), (is_store, other_is_store))
        reaching.append((nest, view, is_store))


def _through_temporary(nest: Nest) -> tuple[Nest, Nest]:
    """A nest that computes into new memory, and one that copies from there to the destination."""
    (store,) = nest.stores
    axes = memory_order(store)
    memory = Temporary(f"{store.buffer.name}_update", store.element, (math.prod(store.take(axes).shape),))
    temporary = packed(memory, store.element, store.shape, axes)
    builder = NestBuilder()
    copy = builder.finish([builder.operand(temporary.take(axes))], [store.take(axes)])
    return replace(nest, stores=(temporary,)), copy
