"""The op that marks attention's backward among the buffers, and the nest that stands for it in a stage."""

from dataclasses import dataclass
from typing import ClassVar

from boxlift.fusion.buffers import TemplateOp, View
from boxlift.fusion.template_nest import OpNest
from boxlift.templates.attention.problem import AttentionProblem, BlockMask, Mod

DQ, DQ_SUM, DK, DV = "dq", "sum of dq", "dk", "dv"
"""The roles of the results. An op has either `DQ`, or `DQ_SUM`, which is f32, zeroed first and unscaled."""


@dataclass(frozen=True)
class CapturedGradient:
    """Where the scores' shares of the gradient of a captured tensor go."""

    role: str
    """That of the result. A mod that reads a tensor twice has two of these for it."""
    target: View
    """Each score's element of the result, whose buffer this leaves open. An indexed view accumulates."""
    indices: Mod | None = None


@dataclass(frozen=True, eq=False)
class AttentionBackward(TemplateOp):
    problem: AttentionProblem
    """The rows of its block mask are the blocks of keys. Its `score_mod` may have further results, which are
    its derivatives by the score and by each of `captured`. Without those they are all 1."""
    grad_out: View
    log_sum_exp: View
    delta: View
    """The sum of `grad_out * out`, less the gradient of the log-sum-exp. Both are (batch, head, query, 1)."""
    slice_heads: int
    """One block sums `DK` and `DV` over so many query heads, which divides the group."""
    adds_slices: bool
    """Whether the slices of a group add to one zeroed head of those. Otherwise each has its own head.
    A result that is not yet the whole sum is f32."""
    is_flex: bool
    """flex_attention counts its log-sum-exp in base 2, and PyTorch has no fused kernel for it."""
    blocks_by_queries: BlockMask | None = None
    """The block mask for the launch that computes `DQ`."""
    captured: tuple[CapturedGradient, ...] = ()

    @property
    def sources(self) -> list[View]:
        indices = (each.indices.captured for each in self.captured if each.indices)
        return [
            *self.problem.views,
            self.grad_out,
            self.log_sum_exp,
            self.delta,
            *(self.blocks_by_queries.views if self.blocks_by_queries else ()),
            *(each for operands in indices for each in operands if isinstance(each, View)),
        ]


@dataclass(frozen=True)
class AttentionBackwardNest(OpNest[AttentionBackward]):
    op_type: ClassVar = AttentionBackward

    @property
    def shape(self) -> tuple[int, ...]:
        """That of the scores, whose axes are the kernel's."""
        return self.op.problem.shape
