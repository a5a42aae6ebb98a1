"""Attention as its kernels see it: the operands, and what changes or masks the scores."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from enum import Enum

from boxlift.fusion.buffers import Scalar, View
from boxlift.fusion.expression import ScalarExpr

BATCH, HEAD, QUERY, KEY = AXES = range(4)
"""The axes of the scores. Those of q, k and v are the batch, the head, `POSITION` and `WIDTH`."""
POSITION, WIDTH = QUERY, KEY
SCORE, GRADIENT, FIRST_CAPTURED = range(len(AXES), len(AXES) + 3)
"""The positions of a mod's operands, after the four coordinates."""

MAX_HEAD_SIZE = 256
HEAD_SIZE_STEP = 8


class Causal(Enum):
    """The corner of the scores from which the diagonal starts. It matters only if the lengths differ."""

    TOP_LEFT = "top left"
    BOTTOM_RIGHT = "bottom right"


@dataclass(frozen=True)
class Mod:
    """A function of one score and its place, as flex_attention's `score_mod` and `mask_mod` are.

    The operands of its expression are the i32 coordinates along the four axes, the scaled f32 `SCORE`, its
    `GRADIENT`, and then `captured`. It holds no assertion, since ptxas would serialize the kernel's wgmmas.
    """

    expression: ScalarExpr
    captured: tuple[View | Scalar, ...] = ()
    """Each view has the shape of the scores. An index outside an indexed one reads its last element."""


@dataclass(frozen=True)
class BlockList:
    """For each batch, head and row of blocks, the first `counts` of the `indices` name its blocks."""

    counts: View
    indices: View


@dataclass(frozen=True)
class BlockMask:
    """The blocks of `queries` x `keys` scores that are not empty. `mask_mod` applies to the partial ones."""

    queries: int
    keys: int
    partial: BlockList
    full: BlockList | None

    @property
    def views(self) -> list[View]:
        lists = filter(None, (self.partial, self.full))
        return [view for each in lists for view in (each.counts, each.indices)]


@dataclass(frozen=True)
class AttentionProblem:
    """`softmax(mask(score_mod(q @ k.T * scale))) @ v`. TMA can load q, k and v, which have one batch size."""

    q: View
    k: View
    v: View
    scale: float
    causal: Causal | None = None
    score_mod: Mod | None = None
    mask_mod: Mod | None = None
    blocks: BlockMask | None = None

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape of the scores."""
        return scores_shape(self.q, self.k)

    @property
    def group(self) -> int:
        """How many query heads share a head of k and v."""
        return self.q.shape[HEAD] // self.k.shape[HEAD]

    @property
    def mods(self) -> list[Mod]:
        return [mod for mod in (self.score_mod, self.mask_mod) if mod]

    @property
    def load_vector(self) -> int:
        """The most neighbours that a mod may load at once. A thread of the forward holds pairs of keys."""
        return 1 if self.blocks and (self.blocks.keys | self.blocks.queries) % 2 else 2

    @property
    def views(self) -> Iterator[View]:
        """All the memory that it reads."""
        yield from (self.q, self.k, self.v, *(self.blocks.views if self.blocks else ()))
        yield from (each for mod in self.mods for each in mod.captured if isinstance(each, View))

    def with_shared_heads(self) -> "AttentionProblem":
        """The same problem with one head of k and v, if those are broadcast along the heads."""
        if self.k.strides[HEAD] or self.v.strides[HEAD]:
            return self
        return replace(self, k=self.k.narrow(HEAD, 0, 1), v=self.v.narrow(HEAD, 0, 1))


def scores_shape(q: View, k: View) -> tuple[int, ...]:
    return (*q.shape[:WIDTH], k.shape[POSITION])
