"""From a launch plan to something that can be called."""

from collections.abc import Iterator, Mapping

from boxlift.kernels.programs import program_for
from boxlift.kernels.signature import supply
from boxlift.plan.buffers import Buffer
from boxlift.plan.launches import BoundPlan, LaunchPlan
from boxlift.plan.sections import PlannedNest, Route
from boxlift.runtime import Access, Launcher


def launcher_for(plan: LaunchPlan, slots: Mapping[Buffer, int]) -> Launcher:
    """`slots` gives each buffer's position among the values that the launcher will be called with."""
    arguments = [argument for planned in plan.nests for argument in supply(planned, slots)]
    accesses = [access for planned in plan.nests for access in _accesses(planned)]
    return Launcher(program_for(plan.kernel), arguments, accesses, BoundPlan(plan, slots))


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
            scratch=access.is_scratch,
        )
