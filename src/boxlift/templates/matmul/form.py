"""What a matmul does that its nest cannot express: promotion, block scales, groups and reductions."""

from dataclasses import dataclass, replace
from enum import Enum

from boxlift.fusion.buffers import View
from boxlift.target.fragments import WARPGROUP_THREADS, WGMMA_ROWS
from boxlift.target.limits import WARP_THREADS

SUBTILE_COLUMNS = 64
"""The epilogue works on subtiles of at most this width, so one is stored while the next is computed."""
SCALE_BLOCK = 128
"""The elements of K that share a block scale. In fp8 these are one step of the main loop."""


class Ragged(Enum):
    """The axis along which the groups of a grouped matmul lie end to end."""

    M = "M"
    N = "N"
    K = "K"


class Partials(Enum):
    """The axis along which an epilogue reduces in part."""

    M = "M"
    N = "N"

    @property
    def block(self) -> int:
        """How many elements go into one partial result: a warp's rows of a subtile, or its columns."""
        return WGMMA_ROWS * WARP_THREADS // WARPGROUP_THREADS if self is Partials.M else SUBTILE_COLUMNS


@dataclass(frozen=True)
class Groups:
    along: Ragged
    ends: View
    """For each group, the i32 index at which it ends. Only the kernel reads these."""
    matrices: tuple[View, ...] = ()
    """For each sum, the operand that has a matrix for each group. The nest holds only the first matrix.

    The groups lie along the first axis of each, with the same stride.
    """


@dataclass(frozen=True)
class BlockScale:
    view: View
    """The f32 scales of one operand. The first axis runs along its M or N, and the second along K."""
    extent: int
    """How many rows of A, or columns of B, share a scale: 1 or `SCALE_BLOCK`."""


@dataclass(frozen=True)
class MatmulForm:
    """No strides express how scales and groups are indexed, so they stand here, beside the nest."""

    promotes: bool = False
    """Whether each step's sums are added to a second accumulator, since fp8 wgmma keeps only 13 bits."""
    scales: tuple[BlockScale, ...] = ()
    """One for each A and then for each B, or none. They are applied in the promotion."""
    groups: Groups | None = None
    shape: tuple[int, ...] = ()
    """M, N and K, if there are scales or groups. The nest must then keep each as one axis."""

    row_block: int = 0
    """If not 0, the epilogue reduces each row in blocks of this many columns. A tile is one block wide."""
    partials: Partials | None = None
    """If given, the epilogue's reductions give partial results along this axis, for another kernel."""

    @property
    def reduces(self) -> bool:
        """Whether the epilogue reduces. A and B then keep their places, and K is not split."""
        return bool(self.row_block or self.partials)

    @property
    def ragged(self) -> Ragged | None:
        return self.groups.along if self.groups else None

    @property
    def tables(self) -> tuple[View, ...]:
        """What the kernel reads by pointer: the scales, or the ends of the groups."""
        return (self.groups.ends,) if self.groups else tuple(scale.view for scale in self.scales)

    @property
    def views(self) -> tuple[View, ...]:
        """All the memory that it names."""
        return (*self.tables, *(self.groups.matrices if self.groups else ()))

    @property
    def scale_extents(self) -> tuple[int, ...]:
        return tuple(scale.extent for scale in self.scales)

    @property
    def main_loop(self) -> tuple[bool, tuple[int, ...], Ragged | None]:
        """What the code of the main loop depends on. Matmuls that share a launch agree in it."""
        return self.promotes, self.scale_extents, self.ragged

    def swapped(self, a_count: int) -> "MatmulForm":
        """The form of the transposed matmul, in which its `a_count` As have changed places with its Bs."""
        groups = self.groups
        if groups and groups.along is not Ragged.K:
            groups = replace(groups, along=Ragged.M if groups.along is Ragged.N else Ragged.N)
        return replace(self, scales=self.scales[a_count:] + self.scales[:a_count], groups=groups)
