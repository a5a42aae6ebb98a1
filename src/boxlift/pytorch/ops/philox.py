"""The counter-based generator Philox2x32-10, and the check of a probability, as ops that kernels fuse.

See Salmon et al., "Parallel random numbers: as easy as 1, 2, 3" (SC11). One call gives the 64 bits that one
element needs, with half the multiplications of Philox4x32.
"""

from typing import Any

import torch
from torch import Tensor

from boxlift.core.elements import Element
from boxlift.fusion.expression import Expr
from boxlift.fusion.ops import Op
from boxlift.pytorch.nodes import OWN_NAMESPACE, aten

_ROUNDS = 10
_MULTIPLIER = 0xD256D193
_KEY_INCREMENT = 0x9E3779B9
WORD_BITS = 32
WORD_MASK = (1 << WORD_BITS) - 1
_BAD_PROBABILITY = "bernoulli: all elements of p should be between 0 and 1"


def expression(counter: Expr, key: Expr) -> Expr:
    """64 random bits as an i64. The first word is the low one, and only the low word of `key` counts."""

    def words(value: Expr) -> tuple[Expr, Expr]:
        return value.cast(Element.U32), value.apply(Op.SHIFT_RIGHT, WORD_BITS).cast(Element.U32)

    (first, second), key = words(counter), key.cast(Element.U32)
    for _ in range(_ROUNDS):
        low, high = words(first.cast(Element.U64) * _MULTIPLIER)
        first, second, key = high ^ key ^ second, low, key + _KEY_INCREMENT
    return second.cast(Element.I64).apply(Op.SHIFT_LEFT, WORD_BITS) | first.cast(Element.I64)


@torch.library.custom_op(f"{OWN_NAMESPACE}::philox", mutates_args=())
def philox(counter: Tensor, key: Tensor) -> Tensor:
    """`expression` of an int64 tensor and an int64 scalar, for the calls that PyTorch has to run."""
    first, second = counter & WORD_MASK, counter >> WORD_BITS & WORD_MASK
    for number in range(_ROUNDS):
        product = first * _MULTIPLIER
        first, second = (
            (product >> WORD_BITS ^ key + number * _KEY_INCREMENT ^ second) & WORD_MASK,
            product & WORD_MASK,
        )
    return second << WORD_BITS | first


@philox.register_fake
def _(counter: Tensor, key: Tensor) -> Any:
    return torch.empty_like(counter)


def asserted_probability(p: Expr) -> Expr:
    return p.asserting((p >= 0) & (p <= 1), _BAD_PROBABILITY)


@torch.library.custom_op(f"{OWN_NAMESPACE}::probability", mutates_args=())
def probability(p: Tensor) -> Tensor:
    """A copy of `p`, with the assertion that each element lies in [0, 1]."""
    aten._assert_async.msg(((p >= 0) & (p <= 1)).all(), _BAD_PROBABILITY)
    return p.clone()


@probability.register_fake
def _(p: Tensor) -> Any:
    return torch.empty_like(p)
