"""What a memory instruction does, and where."""

from dataclasses import dataclass
from typing import Any, NamedTuple

from boxlift.emulator.program import Op
from boxlift.emulator.ptx.types import Array


class Access(NamedTuple):
    """The semantics of an instruction's accesses."""

    reads: bool = False
    writes: bool = False
    strong: bool = False
    """Atomic or volatile. Two such accesses do not race, if each lies in the other's scope."""
    acquires: bool = False
    releases: bool = False
    scope: str = "gpu"
    asynchronous: bool = False
    tensor_map: bool = False
    """A copy's read of its tensor map, which has fences of its own."""
    is_counted: bool = True
    """False for a piece of a request whose sectors have been counted already."""


@dataclass(slots=True)
class Plan:
    """The places of an access to shared memory."""

    units: Array
    """Indices into `shared` viewed in units of the width: into every row, or if `flat`, into all of it."""
    flat: bool
    passes: int = 0
    ideal_passes: int = 0
    """Both for one cluster, or if `flat`, for all."""
    in_rows: Array | None = None
    """`units` in every row of the last small cohort that stored there, as indices into all of `shared`."""
    span: Any = None
    """What a subscriber has worked out about these units."""


class Strip(NamedTuple):
    """Consecutive weak loads from shared memory by every thread, or stores to places that all differ."""

    whole: Plan
    """Its units go by lane, and then by instruction."""
    plans: dict[Op, Plan]
    width: int
    writes: bool
    collective: bool
