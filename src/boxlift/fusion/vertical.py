"""Moves a nest into the reductions whose results it loads, which Inductor calls vertical fusion.

Once some reader needs a reduction in memory, inlining has all its readers load it. Those that work on the
same rows can still share its kernel, which saves them a launch or a second read of the rows.
"""

import math
from collections import Counter
from collections.abc import Callable, Collection, Sequence, Set
from dataclasses import replace
from itertools import chain

from boxlift.fusion.buffers import Buffer, Input, Temporary, View, packed
from boxlift.fusion.nest import Nest, NestBuilder, common_shape, loads_by_data, merge, without
from boxlift.fusion.sizes import hint

MIN_ROW_ELEMENTS = 16
"""Shorter rows are cheaper to read again than to store a partial result for."""


def fuse_vertically(
    stages: list[list[Nest]], outputs: Collection[Buffer], fits: Callable[[Nest], bool]
) -> None:
    """Replaces each such nest and its producers by one nest, in the stage of the producers."""
    reduced = {store.buffer for nest in chain(*stages) if nest.reduced for store in nest.stores}
    forwarded: set[Buffer] = set()
    for number, stage in enumerate(stages):
        for consumer in list(stage):
            loaded = {load.buffer for load in consumer.loads}
            if not _is_movable(consumer) or reduced.isdisjoint(loaded):
                continue
            first, producers = _last_producers(consumer, stages[:number])
            passed = without(chain(*stages[first:number]), producers)
            if fused := _fused(producers, consumer, passed, fits):
                merged, *finishing = fused
                stages[first] = [*without(stages[first], producers), merged]
                stage[:] = [*without(stage, [consumer]), *finishing]
                forwarded |= loaded & {store.buffer for store in merged.stores}
                reduced.update(store.buffer for store in consumer.stores)
    _drop_unread_stores(stages, forwarded.difference(outputs))


def _is_movable(nest: Nest) -> bool:
    """A write to an input has to stay behind everything that reads the old value."""
    return nest.is_plain and not any(isinstance(store.buffer, Input) for store in nest.stores)


def _last_producers(consumer: Nest, stages: Sequence[Sequence[Nest]]) -> tuple[int, list[Nest]]:
    """The last stage that writes something which the consumer's loops load, and the nests there that do."""
    loads = consumer.loads
    if consumer.reduced and not consumer.is_persistent:
        builder = NestBuilder()
        loads = builder.finish(builder.inline(consumer.before_reducing()), consumer.stores).loads
    for number in reversed(range(len(stages))):
        if found := [nest for nest in stages[number] if _writes_any(nest, loads)]:
            return number, found
    return 0, []


def _writes_any(nest: Nest, views: Sequence[View]) -> bool:
    return any(store.may_overlap(view) for store in nest.written for view in views)


def _fused(
    producers: Sequence[Nest], consumer: Nest, passed: Sequence[Nest], fits: Callable[[Nest], bool]
) -> list[Nest] | None:
    """The merged nest, and then the nest that finishes the consumer if that also reduces across rows.

    The consumer's work would no longer wait for the nests `passed`.
    """
    if not producers or not all(nest.reduced and _is_movable(nest) for nest in producers):
        return None
    aligned = _on_shared_data(producers, consumer) or _on_rows(producers, consumer)
    if not aligned or not (row := aligned[0].reduced):
        return None
    *parts, last = aligned
    finishing: list[Nest] = []
    is_long = math.prod(hint(last.shape[axis]) for axis in row) >= MIN_ROW_ELEMENTS
    if set(row) < set(last.reduced) and is_long and not last.is_persistent:
        last, *finishing = _row_by_row(last, aligned[0].kept)
    from_memory = [load for load in last.loads if not any(load in part.stores for part in parts)]
    if any(_writes_any(nest, from_memory) for nest in parts):
        return None
    if any(_writes_any(nest, last.loads) for nest in passed):
        return None
    merged = merge([*parts, last], fits)
    return [merged, *finishing] if merged else None


def _on_shared_data(producers: Sequence[Nest], consumer: Nest) -> list[Nest] | None:
    """The producers and then the consumer on the same loops, if it loads the rows of each again."""
    loads = loads_by_data(consumer)
    parts, leaders = [], []
    for producer in producers:
        own = loads_by_data(producer)
        if (data := next((each for each in own if each in loads), None)) is None:
            return None
        parts.append(producer.coalesced(own[data]))
        leaders.append(loads[data])
    return common_shape(*parts, consumer.coalesced(leaders[0]))


def _on_rows(producers: Sequence[Nest], consumer: Nest) -> list[Nest] | None:
    """The same, if the consumer has one element for each row of its only producer."""
    producer, *others = producers
    per_row = {store.buffer: store for store in producer.stores if producer.per_row(store)}
    load = next((each for each in consumer.loads if each.buffer in per_row), None)
    if others or consumer.reduced or load is None:
        return None
    length = math.prod(producer.shape[axis] for axis in producer.reduced)
    widened = consumer.coalesced(load).map_views(lambda view: view.unsqueeze(0, length))
    return common_shape(producer.coalesced(per_row[load.buffer]), widened)


def _row_by_row(nest: Nest, kept: Sequence[int]) -> tuple[Nest, Nest]:
    """A nest that stores a partial result for each index of the axes `kept`, and one that reduces those."""
    first, second = NestBuilder(), NestBuilder()
    rows = math.prod(nest.shape[axis] for axis in kept)
    partials, stores, known = [], [], {}
    for position, value in zip(nest.expression.reductions, first.inline(nest.before_reducing()), strict=True):
        op, memory = nest.expression.nodes[position].op, Temporary("partials", value.element, (rows,))
        partials.append(value.apply(op))
        stores.append(packed(memory, value.element, nest.shape, kept))
        known[position] = second.operand(stores[-1].take(kept)).apply(op)
    total = nest.map_views(lambda view: view.take(kept))
    across = [number for number, axis in enumerate(kept) if axis in nest.reduced]
    return (
        first.finish(partials, stores, [axis for axis in nest.reduced if axis not in kept]),
        second.finish(second.inline(total, known), total.stores, across),
    )


def _drop_unread_stores(stages: Sequence[list[Nest]], forwarded: Set[Buffer]) -> None:
    """Leaves out the stores of the `forwarded` buffers that nothing loads any more.

    A buffer that is stored in pieces stays, since a piece that was not forwarded may hold an assertion.
    """
    read = {load.buffer for nest in chain(*stages) for load in nest.read}
    pieces = Counter(store.buffer for nest in chain(*stages) for store in nest.written)
    unread = {buffer for buffer in forwarded - read if pieces[buffer] == 1}
    for stage in stages:
        stage[:] = [_without_stores(nest, unread) for nest in stage]


def _without_stores(nest: Nest, buffers: Collection[Buffer]) -> Nest:
    wanted = [number for number, store in enumerate(nest.stores) if store.buffer not in buffers]
    if len(wanted) == len(nest.stores):
        return nest
    expression = replace(nest.expression, results=tuple(nest.expression.results[i] for i in wanted))
    return replace(nest, expression=expression, stores=tuple(nest.stores[i] for i in wanted))
