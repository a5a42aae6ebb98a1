"""A thread's share of an argmax or argmin whose places are an iota, at two instructions for each element.

The general definition computes every element's place, tests the element for NaN, and takes the least place
among the matches. But an iota grows along a thread's registers, so the first match has the least place, and
only that one has to be computed.
"""

from boxlift import language as bl
from boxlift.language.control import either
from boxlift.language.tensors.registers import renamed
from boxlift.layout import LinearLayout, gf2

MIN_SCANNED_REGISTERS = 4


def can_scan(layout: LinearLayout, axis: int, reduced_bits: int) -> bool:
    """Whether a thread's elements of one row lie along this axis alone, in the same order in all threads."""
    own = gf2.union(layout.registers) & reduced_bits
    return (
        1 << own.bit_count() >= MIN_SCANNED_REGISTERS
        and not own & ~layout.shape.mask([axis])
        and not own & gf2.union(layout.threads)
    )


def first_place(values: bl.Tensor, places: bl.Tensor, best: bl.Tensor, axis: int) -> bl.Tensor:
    """For each of a thread's rows, the place of the first of `values` that is NaN or equals `best`.

    Elements past the end of a row need no mask, since they follow the match. `values` and `places` have one
    layout, and `best` has that layout without its registers along `axis`.
    """
    layout, in_row = values.layout, values.shape.mask([axis])
    steps = sorted({index & in_row for index in layout.indices})

    def at(tensor: bl.Tensor, step: int) -> bl.Value:
        return renamed(tensor.values, layout.indices, [index | step for index in best.layout.indices])

    def scan(*, with_nan: bool) -> bl.Value:
        """How many times the shortest step the first match lies past the thread's first element."""
        found = bl.constant(steps[-1] // steps[1], bl.i32).broadcast(len(best.layout.indices))
        for step in reversed(steps[:-1]):
            value = at(values, step)
            is_match = (value == best.values) | (value != value) if with_nan else value == best.values
            found = bl.select(is_match, step // steps[1], found)
        return found

    has_nan: bl.Value | bool = False
    for each in best.values if best.dtype.is_float else ():
        has_nan = (each != each) | has_nan
    found = either(has_nan, lambda: scan(with_nan=True), lambda: scan(with_nan=False))
    first = at(places, 0)
    return bl.Tensor(first + found.cast(places.dtype) * (at(places, steps[1]) - first), best.layout)
