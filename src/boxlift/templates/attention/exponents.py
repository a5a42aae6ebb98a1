"""When one FMA may scale a score and subtract its row's shift, and when that would lose the result.

The FMA's product is exact, but the shift, a scaled maximum or a log-sum-exp, is rounded. So the highest score
gets an exponent of the size of the shift's last bit instead of 0. For a large shift the weights would then
overflow or vanish. A step that meets one takes a branch, in which the roundings cancel.
"""

import functools
import operator

from boxlift import language as bl

_MAX_FUSED_SHIFT = 2.0**10
"""Up to here, the shift's rounding changes a weight by less than the weight's own rounding to 16 bits."""


def has_large_shift(shifts: bl.Tensor) -> bl.Value:
    """Whether any of this thread's shifts is too large for the FMA. They count in base 2."""
    return functools.reduce(operator.or_, (abs(shifts) > _MAX_FUSED_SHIFT).values)
