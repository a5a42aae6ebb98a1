"""The chips that boxlift compiles for, and what differs between them.

Sources: the CUDA Programming Guide's "Technical Specifications per Compute Capability", which libcu++
repeats in `cuda::arch_traits`, and the PTX ISA's notes on `.target`.
"""

from dataclasses import dataclass, replace

from boxlift.core.errors import InputError
from boxlift.target.limits import MAX_CLUSTER_CTAS, MAX_PORTABLE_CLUSTER_CTAS
from boxlift.target.occupancy import RESERVED_SHARED_BYTES
from boxlift.target.swizzle import SWIZZLE_PERIOD_BYTES


@dataclass(frozen=True)
class Target:
    """A chip to plan and compile for. Its `repr` holds every figure, so it can be part of a cache key."""

    compute_capability: tuple[int, int]
    multiprocessors: int
    """The number of SMs. Cards of one compute capability differ in this alone."""
    multiprocessor_shared_bytes: int
    """The shared memory of one SM, which its resident CTAs divide between them."""
    multiprocessor_ctas: int
    """The most CTAs that can be resident on one SM."""
    multiprocessor_threads: int
    """The most threads that can be resident on one SM."""
    l2_bytes: int
    """The size of the L2 cache, which all SMs share."""
    memory_bandwidth: float
    """The peak rate of global memory in bytes a second, by the card's data sheet."""
    min_ptx_version: int
    """The first PTX ISA that knows the chip and has TMA, written as LLVM does: 86 is ISA 8.6."""
    min_cuda_version: tuple[int, int]
    """The first CUDA release whose driver compiles that PTX ISA."""
    max_cluster_ctas: int
    """The largest cluster that a planner may ask for."""
    has_wgmma: bool
    has_fast_multicast: bool
    """Every chip accepts a multicast copy, but the PTX ISA warns that it may be slow where this is False."""
    has_small_tensor_bug: bool
    """Whether the driver may encode the map of a small tensor wrongly. `runtime.cuda_driver` mends it."""

    @property
    def sm(self) -> int:
        """The compute capability as one number, such as 90 or 121."""
        major, minor = self.compute_capability
        return 10 * major + minor

    @property
    def name(self) -> str:
        """The name that PTX, LLVM and ptxas use, such as "sm_90a". `wgmma` and `setmaxnreg` need the "a"."""
        return f"sm_{self.sm}a"

    @property
    def max_shared_bytes(self) -> int:
        """The most shared memory that one CTA can have, static and dynamic together."""
        return self.multiprocessor_shared_bytes - RESERVED_SHARED_BYTES

    @property
    def tile_space_bytes(self) -> int:
        """The room for a CTA's tiles, which start on the swizzle period that follows its mbarriers."""
        return self.max_shared_bytes - SWIZZLE_PERIOD_BYTES

    def resident_ctas(self, threads: int, shared_bytes: int) -> int:
        """The most CTAs of this size that can be on the whole chip at once. Registers may lower it."""
        by_threads = self.multiprocessor_threads // threads
        by_shared = self.multiprocessor_shared_bytes // (shared_bytes + RESERVED_SHARED_BYTES)
        return self.multiprocessors * min(self.multiprocessor_ctas, by_threads, by_shared)


H100 = Target(
    compute_capability=(9, 0),
    multiprocessors=132,
    multiprocessor_shared_bytes=228 * 1024,
    multiprocessor_ctas=32,
    multiprocessor_threads=2048,
    l2_bytes=50 << 20,
    memory_bandwidth=3.35e12,
    min_ptx_version=80,
    min_cuda_version=(12, 0),
    max_cluster_ctas=MAX_CLUSTER_CTAS,
    has_wgmma=True,
    has_fast_multicast=True,
    has_small_tensor_bug=False,
)
"""The H100 SXM: the default target, and the chip that the emulator stands for."""
B200 = replace(
    H100,
    compute_capability=(10, 0),
    multiprocessors=148,
    l2_bytes=126 << 20,
    memory_bandwidth=8e12,
    min_ptx_version=86,
    min_cuda_version=(12, 8),
    has_wgmma=False,
    has_small_tensor_bug=True,
)
B300 = replace(B200, compute_capability=(10, 3), min_ptx_version=88, min_cuda_version=(12, 9))
RTX_5090 = Target(
    compute_capability=(12, 0),
    multiprocessors=170,
    multiprocessor_shared_bytes=100 * 1024,
    multiprocessor_ctas=24,
    multiprocessor_threads=1536,
    l2_bytes=96 << 20,
    memory_bandwidth=1.792e12,
    min_ptx_version=87,
    min_cuda_version=(12, 8),
    max_cluster_ctas=MAX_PORTABLE_CLUSTER_CTAS,
    has_wgmma=False,
    has_fast_multicast=False,
    has_small_tensor_bug=True,
)
GB10 = replace(
    RTX_5090,
    compute_capability=(12, 1),
    multiprocessors=48,
    l2_bytes=24 << 20,
    memory_bandwidth=0.273e12,
    min_ptx_version=88,
    min_cuda_version=(12, 9),
)

TARGETS = (H100, B200, B300, RTX_5090, GB10)
"""One card for each compute capability. On a real card, its own count of SMs replaces the one here."""
TARGET_NAMES = ", ".join(f"sm_{target.sm}" for target in TARGETS)
"""The supported chips, for messages."""
LARGEST_SHARED_BYTES = max(target.max_shared_bytes for target in TARGETS)
"""No CTA on any chip has more shared memory. It bounds what is checked before a target is known."""


def as_target(target: Target | str) -> Target:
    """Returns the target of a name such as "sm_120" or "sm_120a". A `Target` is returned as it is.

    Raises:
        InputError: The name is not that of a supported chip.
    """
    if isinstance(target, Target):
        return target
    for known in TARGETS:
        if target in (known.name, f"sm_{known.sm}"):
            return known
    raise InputError(f"the target must be one of {TARGET_NAMES}, got {target!r}")


def card_target(compute_capability: tuple[int, int], multiprocessors: int) -> Target | None:
    """Returns the target for a card that reports these figures, or None if its chip is not supported."""
    for known in TARGETS:
        if known.compute_capability == compute_capability:
            return replace(known, multiprocessors=multiprocessors)
    return None
