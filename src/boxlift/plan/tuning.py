"""What an autotuner may vary in a plan. None of it is a user's option."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Tuning:
    """Each factor is a power of two, and applies as far as the shape and the chip's limits allow."""

    tma: bool | None = None
    """Takes the place of `use_tensor_descriptor` where that is None."""
    thread_factor: float = 1
    """Scales a block's threads, and with them its tile."""
    unroll_factor: float = 1
    """Scales the elements that each thread holds, and with them the tile."""


UNTUNED = Tuning()
CANDIDATES = (
    UNTUNED,
    Tuning(tma=False),
    Tuning(tma=True),
    Tuning(thread_factor=2),
    Tuning(unroll_factor=2),
    Tuning(unroll_factor=0.5),
    Tuning(tma=False, thread_factor=2, unroll_factor=0.5),
)
"""Each gives a legal plan for any stage. Several may give the same `KernelPlan`."""
