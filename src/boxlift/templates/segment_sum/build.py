"""Builds the module of each of a segment sum's kernels."""

from collections.abc import Sequence

from boxlift import language as bl
from boxlift.language.module import Module
from boxlift.templates.operands import Operand, Transfer
from boxlift.templates.segment_sum.matrices import Matrix
from boxlift.templates.segment_sum.plan import (
    SORT_THREADS,
    SUM_THREADS,
    SortCounts,
    SortPlan,
    SumCounts,
    SumOperands,
    SumPlan,
)
from boxlift.templates.segment_sum.sort import CountingSort
from boxlift.templates.segment_sum.sums import Sums
from boxlift.templates.segment_sum.values import Source
from boxlift.templates.signature import Parameter, Signature, declare

_SUM_BLOCKS_PER_SM = 4
"""This allows 64 registers. Without it ptxas aims for 32, and puts additions between the loads of a batch."""


def build(plan: SortPlan | SumPlan) -> Module:
    return _build_sort(plan) if isinstance(plan, SortPlan) else _build_sums(plan)


def _build_sort(plan: SortPlan) -> Module:
    module = Module(plan.name, threads=SORT_THREADS, target=plan.target)
    with module.host():
        signature, counts = _declare(module, 2, len(SortCounts._fields), [*plan.operands, *plan.sources])
    parameters = iter(signature.parameters)
    matrices = [Matrix.of(each, next(parameters)) for each in plan.operands]
    sources = list(map(_source, plan.sources, parameters))
    with module.kernel():
        CountingSort(plan, signature.extents, SortCounts(*counts), matrices, sources).run()
    module.launch(SortCounts(*signature.counts).blocks)
    return module


def _build_sums(plan: SumPlan) -> Module:
    module = Module(plan.name, threads=SUM_THREADS, target=plan.target)
    transfers = {role: transfer for role, transfer in plan.operands._asdict().items() if transfer}
    with module.host():
        signature, counts = _declare(module, 3, len(SumCounts._fields), [*transfers.values(), *plan.sources])
    parameters = iter(signature.parameters)
    operands = SumOperands(**{role: Matrix.of(each, next(parameters)) for role, each in transfers.items()})
    sources = list(map(_source, plan.sources, parameters))
    with module.kernel():
        Sums(plan, signature.extents[-1], SumCounts(*counts), operands, sources).run()
    module.launch(SumCounts(*signature.counts).blocks, min_blocks=_SUM_BLOCKS_PER_SM)
    return module


def _declare(
    module: Module, rank: int, counts: int, operands: Sequence[Operand]
) -> tuple[Signature, list[bl.Value]]:
    """The signature, and its counts as the kernel sees them."""
    signature = declare(module, rank, counts, operands)
    return signature, [module.parameter(count.cast(bl.i32)) for count in signature.counts]


def _source(operand: Operand, parameter: Parameter) -> Source:
    assert not isinstance(parameter, bl.Descriptor)
    return Matrix.of(operand, parameter) if isinstance(operand, Transfer) else parameter
