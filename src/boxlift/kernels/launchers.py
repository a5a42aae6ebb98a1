"""From a launch plan to something that can be called."""

from collections.abc import Iterator, Mapping
from functools import lru_cache

from boxlift.kernels import pointwise
from boxlift.kernels.signature import supply
from boxlift.plan.buffers import Buffer
from boxlift.plan.pointwise import KernelPlan, LaunchPlan, PlannedNest, Route
from boxlift.runtime import Access, Launcher, Program


def pointwise_launcher(plan: LaunchPlan, slots: Mapping[Buffer, int]) -> Launcher:
    """`slots` gives each buffer's position among the values that the launcher will be called with."""
    arguments = [argument for planned in plan.nests for argument in supply(planned, slots)]
    accesses = [access for planned in plan.nests for access in _accesses(planned)]
    return Launcher(_compile(plan.kernel), arguments, accesses)


@lru_cache(maxsize=1024)
def _compile(plan: KernelPlan) -> Program:
    # Compiling consumes a module, so the rare reader of its text has it built again.
    return pointwise.build(plan).compile(mlir=lambda: pointwise.build(plan).text())


def _accesses(planned: PlannedNest) -> Iterator[Access]:
    for transfer, access, reason in zip(
        planned.section.transfers, planned.accesses, planned.reasons, strict=True
    ):
        by_tma = transfer.route is Route.TMA
        yield Access(
            name=access.view.buffer.name,
            role="store" if access.is_store else "load",
            method="tma" if by_tma else "pointer",
            reason=reason,
            order=access.order,
            transposed=access.transposed,
            box=transfer.shared.box if by_tma and transfer.shared else None,
            swizzle=transfer.shared.swizzle if transfer.shared else 0,
        )
