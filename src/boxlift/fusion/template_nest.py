"""A nest that a template of its own computes, such as a matmul, and the fusion of epilogues into it."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import dropwhile, takewhile
from typing import ClassVar, Generic, Self, TypeVar, cast

from boxlift.fusion.buffers import (
    Buffer,
    Computed,
    Derived,
    IndexedView,
    OpResult,
    TemplateOp,
    View,
    coalesce,
    sources,
    whole,
)
from boxlift.fusion.expression import Expr, ScalarExpr
from boxlift.fusion.inlining import NeedsStoring
from boxlift.fusion.nest import RANDOM_NUMBER_COST, Nest, NestBuilder, common_shape, without

OpT = TypeVar("OpT", bound=TemplateOp)


@dataclass
class Refused(Exception):
    """No kernel can take the op whose result has this name, with the operands of this call."""

    name: str
    reason: str


@dataclass(frozen=True)
class TemplateNest(Nest, ABC):
    """The fuser stores the buffer that such a nest computes, unless all its readers become its epilogue."""

    name: str = ""
    """The name of that buffer."""

    @classmethod
    @abstractmethod
    def matches(cls, buffer: Derived) -> bool:
        """Whether the buffer is the result of an op that this template computes."""

    @classmethod
    @abstractmethod
    def of(cls, result: Derived, stored: Collection[Buffer]) -> Self:
        """The nest that computes a matching buffer from inputs and `stored` buffers.

        Raises `NeedsStoring` for another buffer that it needs in memory, or `Refused`.
        """

    @abstractmethod
    def allows_epilogue(self, fused: Self) -> bool:
        """Whether the template runs `fused` well, which is this nest with more elementwise work."""


@dataclass(frozen=True)
class OpNest(TemplateNest, Generic[OpT]):
    """The nest of a `TemplateOp`. It has no expression, and only tells the fuser what is read and written."""

    op_type: ClassVar[type[TemplateOp]]
    results: Mapping[str, View] = field(kw_only=True, compare=False)
    """By role, those of the op's results that something needs."""
    op: OpT = field(kw_only=True)

    @classmethod
    def matches(cls, buffer: Derived) -> bool:
        return isinstance(buffer, OpResult) and type(buffer.op) is cls.op_type

    @classmethod
    def of(cls, result: Derived, stored: Collection[Buffer]) -> Self:
        assert isinstance(result, OpResult)
        op = result.op
        for view in op.sources:
            if isinstance(view.buffer, Derived) and view.buffer not in stored:
                raise NeedsStoring(view.buffer)
        results = results_of(op, stored)
        operands, stores = tuple(dict.fromkeys(op.sources)), tuple(results.values())
        return cls(operands, ScalarExpr((), ()), stores, name=result.name, results=results, op=cast(OpT, op))

    def allows_epilogue(self, fused: Self) -> bool:
        return False

    def outline(self, view: View) -> View:
        return view.footprint

    def touched_bytes(self, view: View) -> int:
        """Nothing is known about an indexed view's indices, so all of its table counts."""
        return view.footprint.bytes


def results_of(op: TemplateOp, stored: Collection[Buffer]) -> dict[str, View]:
    """By role, those of the op's results that are stored."""
    own = (buffer for buffer in stored if isinstance(buffer, OpResult) and buffer.op is op)
    return {buffer.role: whole(buffer) for buffer in sorted(own, key=lambda buffer: buffer.role)}


def absorb_epilogues(
    stages: list[list[Nest]],
    producers: Mapping[Derived, TemplateNest],
    outputs: Collection[Derived],
    allowed: Callable[[list[Nest]], bool],
) -> None:
    """Moves each producer into the first stage that reads it, in place of its readers there, if all can fuse.

    `allowed` is asked about the stage that would result. A result that nothing else needs is never stored.
    """
    for result, producer in producers.items():
        reading = [
            (stage, readers)
            for stage in stages
            if (readers := [nest for nest in stage if any(load.buffer is result for load in nest.loads)])
        ]
        if not reading or isinstance(producer, OpNest):
            continue
        stage, readers = reading[0]
        if _is_overwritten_before(producer, stage, stages):
            continue
        fused = _with_epilogues(producer, readers, keep=result in outputs or len(reading) > 1)
        others = without(stage, readers)
        if fused is not None and producer.allows_epilogue(fused) and allowed([fused, *others]):
            stage[:] = [fused, *others]
            for earlier in stages:
                earlier[:] = without(earlier, [producer])


def possible_epilogues(buffers: Sequence[Derived], results: Collection[Derived]) -> Iterator[Derived]:
    """The buffers that cheap elementwise work makes of the `results` of templates.

    `buffers` lists each after those that it is made from.
    """
    elementwise: set[Buffer] = {each for each in results if not isinstance(each, OpResult)}
    later, costs = set(elementwise), dict[Buffer, int]()
    for buffer in (each for each in buffers if elementwise and each not in results):
        operands = {view.buffer for view in sources(buffer)}
        if isinstance(buffer, Computed):
            costs[buffer] = buffer.expression.cost + max((costs.get(each, 0) for each in operands), default=0)
        if operands & later:
            # Random numbers would keep the tensor cores waiting, and be drawn again for a stored mask.
            if costs.get(buffer, RANDOM_NUMBER_COST) < RANDOM_NUMBER_COST and operands & later <= elementwise:
                elementwise.add(buffer)
                yield buffer
            later.add(buffer)


def is_epilogue(buffer: Derived, stages: Sequence[Sequence[Nest]]) -> bool:
    """Whether a template's nest stores the buffer."""
    templates = (nest for stage in stages for nest in stage if isinstance(nest, TemplateNest))
    return any(store.buffer is buffer for nest in templates for store in nest.stores)


def _is_overwritten_before(producer: Nest, stage: list[Nest], stages: Sequence[list[Nest]]) -> bool:
    """Whether a scatter between the producer's own stage and `stage` changes what the producer reads."""
    earlier = takewhile(lambda each: each is not stage, stages)
    between = dropwhile(lambda each: not any(nest is producer for nest in each), earlier)
    stores = (nest.stores[0] for each in between for nest in each if nest.scatters)
    return any(store.may_overlap(load) for store in stores for load in producer.loads)


def _with_epilogues(producer: TemplateNest, readers: Sequence[Nest], *, keep: bool) -> TemplateNest | None:
    (result,) = producer.stores
    lined_up = list(_lined_up(producer, readers))
    if len(lined_up) < len(readers) or (parts := common_shape(producer.coalesced(result), *lined_up)) is None:
        return None
    builder = NestBuilder()
    (value,) = builder.inline(parts[0])
    results, stores = ([value], [*parts[0].stores]) if keep else ([], [])
    for part in parts[1:]:

        def operand(position: int, part: Nest = part) -> Expr:
            given = part.operands[position]
            is_result = isinstance(given, View) and given.buffer is result.buffer
            return value.bitcast(given.element) if is_result else builder.operand(given)

        results += builder.expression.inline(part.expression, operand)
        stores += part.stores
    return replace(producer, **vars(builder.finish(results, stores, parts[0].reduced)))


def _lined_up(producer: Nest, readers: Sequence[Nest]) -> Iterator[Nest]:
    """The readers that take each element of the result once, in its order and behind the reduced axis."""
    (result,) = producer.stores
    data = _extent(result.take([axis for axis in range(len(result.shape)) if axis not in producer.reduced]))
    depth = producer.shape[producer.reduced[0]]
    for reader in readers:
        loads = [load for load in reader.loads if load.buffer is result.buffer]
        if isinstance(reader, TemplateNest) or any(isinstance(view, IndexedView) for view in reader.views):
            continue
        if not reader.reduced and len(loads) == 1 and _extent(loads[0]) == data:
            yield reader.coalesced(loads[0]).map_views(lambda view: view.unsqueeze(0, depth))


def _extent(view: View) -> tuple[tuple[int, ...], tuple[int, ...], int]:
    """What a view covers, in a form that no permutation or reshape changes."""
    (merged,) = coalesce(view, [view])
    return merged.shape, merged.strides, merged.offset
