"""What every template gives to the backend: tunable kernels, and the plans of their launches."""

from collections import Counter
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import Protocol

from boxlift.core.guards import Sizes
from boxlift.core.integers import next_power_of_2
from boxlift.core.specialization import at_sizes
from boxlift.fusion.buffers import Buffer, IndexedView, View, coalesce, memory_order
from boxlift.fusion.nest import Nest
from boxlift.fusion.sizes import DynamicSize, any_dynamic
from boxlift.target import H100, Target
from boxlift.target.limits import MAX_ACCESS_BYTES
from boxlift.templates.accesses import holds_partials
from boxlift.templates.operands import Argument

MAX_EXTENT = 2**30
"""The longest axis of one launch. Coordinates then fit TMA's signed 32 bits with a tile to spare."""
MIN_FILL = 0.85
"""The share of the SMs that a launch gives work to, if its reduction is long enough to be split."""


@dataclass(frozen=True)
class PlanOptions:
    use_tensor_descriptor: bool | None = None
    transpose_discontiguous_tensor_descriptor: bool = True
    target: Target = H100


class KernelPlan(Hashable, Protocol):
    """All that a kernel's code depends on. Its `repr` is the key under which the kernel is cached.

    It holds no address or stride, and of the sizes only what saves code, so that many calls share a kernel.
    The function `build` in the module `build` of its template's folder compiles it.
    """

    @property
    def name(self) -> str: ...


@dataclass(frozen=True)
class PlannedNest:
    """A nest in the kernel's axis order, with what a launch passes for it."""

    nest: Nest
    arguments: tuple[Argument, ...]
    counts: tuple[int, ...]
    """Numbers that the launch passes after the nest's shape, such as the size of a persistent grid."""

    @property
    def copies(self) -> int:
        """How many copies of each partial result the launch stores, one after the other."""
        return 1


@dataclass(frozen=True)
class LaunchPlan:
    kernel: KernelPlan
    nests: tuple[PlannedNest, ...]

    @property
    def bytes(self) -> int:
        """The global memory that it reads and writes. A view that several nests load counts once."""
        loads: Counter[View] = Counter()
        total = 0
        for planned in self.nests:
            nest = planned.nest
            indexed = [load for load in nest.loads if isinstance(load, IndexedView)]
            loads |= Counter(_without_axis_order(load) for load in nest.loads if load not in indexed)
            total += sum(map(nest.touched_bytes, indexed))
            for store in nest.stores:
                total += nest.touched_bytes(store) * (planned.copies if holds_partials(store) else 1)
        return total + sum(load.bytes for load in loads.elements())


def _without_axis_order(view: View) -> View:
    moving = view.take(memory_order(view))
    return coalesce(moving, [moving])[0]


@dataclass(frozen=True)
class BoundPlan:
    plan: LaunchPlan
    slots: Mapping[Buffer, int]
    """Each buffer's position among the values that the launch is called with."""

    def at(self, sizes: Sizes) -> "BoundPlan":
        """The same with the plain numbers of the call that had these sizes."""
        return BoundPlan(at_sizes(self.plan, sizes, opaque=Buffer), self.slots)


class TunableKernel(Protocol):
    """Work whose config can be chosen apart from the rest. Config 0 is the planner's own choice."""

    @property
    def library_op(self) -> str | None:
        """The name of the op that it computes, if PyTorch's library kernel for that may well be faster."""

    def config_count(self) -> int: ...

    def launches(self, config: int) -> list[LaunchPlan]: ...


def fingerprint(launches: Sequence[LaunchPlan]) -> str:
    """The key under which a timing of these launches holds. A dynamic size counts by its power of two."""

    def rounded(numbers: Sequence[int], is_dynamic: bool) -> list[int]:
        return [
            next_power_of_2(number)
            if (is_dynamic or isinstance(number, DynamicSize)) and number > 0
            else int(number)
            for number in numbers
        ]

    layouts = []
    for nest in (planned.nest for launch in launches for planned in launch.nests):
        is_dynamic = any_dynamic(nest.shape)
        layouts.append([rounded([size], isinstance(size, DynamicSize)) for size in nest.shape])
        layouts.append([[*rounded(v.strides, is_dynamic), v.address % MAX_ACCESS_BYTES] for v in nest.views])
    return repr(([launch.kernel for launch in launches], layouts))
