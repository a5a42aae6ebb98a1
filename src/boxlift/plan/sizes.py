"""Sizes that change from call to call, and what a plan may assume about them."""

from __future__ import annotations

import math
from collections.abc import Iterable

from boxlift.plan import bits

MIN_VARYING_CEILING = 16
MIN_VARYING_ROW = 512
"""With the growth below, two tiles then serve every row of up to 4,096 elements."""
MIN_VARYING_PART_OF_ROW = 128
"""Of one axis, where a row has several."""
VARYING_ROW_GROWTH = 8
"""A row that outgrows its tile gets one this much larger, so that few kernels serve all lengths."""


class Varying(int):
    """This call's value of a symbolic size. Arithmetic keeps the mark.

    Legality is judged by the value. Tiles are tuned for `typical`, the size that the graph was traced
    with, so that they do not change with it. `factor` divides every value that it can take.
    """

    typical: int
    factor: int

    def __new__(cls, value: int, typical: int, factor: int = 1) -> Varying:
        self = super().__new__(cls, value)
        self.typical, self.factor = typical, factor
        return self

    def __add__(self, other: int) -> int:
        common = math.gcd(self.factor, factor(other))
        return Varying(int(self) + int(other), self.typical + typical(other), common)

    def __neg__(self) -> int:
        return Varying(-int(self), -self.typical, self.factor)

    def __sub__(self, other: int) -> int:
        return self + -other

    def __rsub__(self, other: int) -> int:
        return -self + other

    def __mul__(self, other: int) -> int:
        product = int(self) * int(other)
        return product and Varying(product, self.typical * typical(other), self.factor * factor(other))

    def __floordiv__(self, other: int) -> int:
        quotient, (known, rest) = int(self) // int(other), divmod(self.factor, factor(other))
        if isinstance(other, Varying) and not rest and quotient == known:
            return quotient
        return Varying(quotient, self.typical // max(typical(other), 1), 1 if rest else known)

    __radd__ = __add__
    __rmul__ = __mul__


def any_varying(shape: Iterable[int]) -> bool:
    return any(isinstance(size, Varying) for size in shape)


def typical(size: int) -> int:
    return size.typical if isinstance(size, Varying) else size


def factor(size: int) -> int:
    """A number that is known to divide the size in every call."""
    return size.factor if isinstance(size, Varying) else abs(size)


def part_of(whole: int, size: int) -> int:
    """The size of a piece of an axis, which varies if the axis does."""
    varies = isinstance(whole, Varying) and not isinstance(size, Varying)
    return Varying(size, typical(whole)) if varies else size


def ceiling(size: int) -> int:
    """The tile extent past which nothing is gained."""
    return bits.round_up(max(size.typical, MIN_VARYING_CEILING) if isinstance(size, Varying) else size)


def covering(size: int, *, is_whole_row: bool) -> int:
    """A tile extent that holds the whole axis."""
    least = MIN_VARYING_ROW if is_whole_row else MIN_VARYING_PART_OF_ROW
    extent = max(ceiling(size), least) if isinstance(size, Varying) else ceiling(size)
    while extent < size:
        extent *= VARYING_ROW_GROWTH
    return extent
