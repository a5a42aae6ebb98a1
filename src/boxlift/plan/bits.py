"""Linear maps on the bits of an index, over GF(2). A map is the tuple of each bit's image.

Tile extents are powers of two, so tile layouts, swizzles and the dealing of elements to threads are all
such maps, and whether lanes collide on a bank is a question of rank.
"""

import math
from collections.abc import Iterable, Sequence


def image(columns: Sequence[int], index: int) -> int:
    result = 0
    for bit, column in enumerate(columns):
        if index >> bit & 1:
            result ^= column
    return result


def span(columns: Sequence[int]) -> list[int]:
    """The images of 0, 1, 2 and so on."""
    images = [0]
    for column in columns:
        images += [known ^ column for known in images]
    return images


def rank(vectors: Iterable[int]) -> int:
    basis: list[int] = []
    for vector in vectors:
        for known in basis:
            vector = min(vector, vector ^ known)
        if vector:
            basis.append(vector)
    return len(basis)


def log2(power_of_two: int) -> int:
    return power_of_two.bit_length() - 1


def round_up(value: int) -> int:
    """The least power of two that is no smaller."""
    return 1 << (value - 1).bit_length()


def round_near(value: float) -> int:
    """The power of two whose ratio to the value is closest to 1, and at least 1."""
    return round_down(int(value * math.sqrt(2)))


def lowest(value: int) -> int:
    """The greatest power of two that divides the value."""
    return value & -value


def round_down(value: int) -> int:
    """The greatest power of two that is no larger, and at least 1."""
    return 1 << log2(max(value, 1))
