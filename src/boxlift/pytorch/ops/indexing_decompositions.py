"""Ops that are a gather, a scatter or a comparison with the index, with elementwise work around it.

Each function takes the arguments of the ATen op that it is named after, and may return `NotImplemented`
to leave the op whole.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from boxlift.pytorch._compat import Reduction
from boxlift.pytorch.nodes import aten
from boxlift.pytorch.ops.one_hot import iota, row_sums


def widened(x: Tensor) -> Tensor:
    """`x` in the type in which its sums accumulate."""
    return x.to(torch.promote_types(x.dtype, torch.float32))


def flip(x: Tensor, dims: Sequence[int]) -> Tensor:
    for dim in dims if x.dim() else ():
        backwards = torch.arange(x.shape[dim] - 1, -1, -1, device=x.device)
        x = aten._unsafe_index(x, [*[None] * (dim % x.dim()), backwards])
    return x.clone()


def index_add(x: Tensor, dim: int, index: Tensor, source: Tensor, *, alpha: Any = 1) -> Any:
    # Eager converts `alpha` to the type of `x` before it multiplies.
    is_exact = x.is_floating_point() or (isinstance(alpha, int | torch.SymInt) and x.dtype != torch.bool)
    if not is_exact or (isinstance(alpha, int | float) and alpha == 1):
        return NotImplemented
    return aten.index_add(x, dim, index, source * alpha)


def _class_weights(
    x: Tensor, target: Tensor, weight: Tensor | None, ignore_index: int
) -> tuple[int, Tensor, Tensor, Tensor]:
    """The axis of classes, and for each sample whether it counts, its class and its weight.

    The last three keep that axis, with extent 1. A sample that is ignored has class 0 and weight 0.
    """
    axis = int(x.dim() > 1)
    target = (target.unsqueeze(axis) if axis else target.reshape(1)).long()
    counts = target != ignore_index
    classes = torch.where(counts, target, 0)
    if weight is None:
        return axis, counts, classes, counts.to(torch.promote_types(x.dtype, torch.float32))
    weights = aten.embedding(weight.view(-1, 1), classes).squeeze(-1)
    return axis, counts, classes, torch.where(counts, widened(weights), 0)


def nll_loss_forward(
    x: Tensor, target: Tensor, weight: Tensor | None, reduction: int, ignore_index: int
) -> tuple[Tensor, Tensor]:
    axis, counts, classes, weights = _class_weights(x, target, weight, ignore_index)
    picked = -widened(x.gather(axis, classes))
    losses = torch.where(counts, picked if weight is None else picked * weights, 0).squeeze(axis)
    if reduction == Reduction.NONE.value and axis:
        return losses.to(x.dtype), x.new_zeros(())
    total, total_weight = losses.sum(), weights.sum()
    loss = total / total_weight if reduction == Reduction.MEAN.value else total
    return loss.to(x.dtype), total_weight.to(x.dtype)


def nll_loss_backward(
    gradient: Tensor,
    x: Tensor,
    target: Tensor,
    weight: Tensor | None,
    reduction: int,
    ignore_index: int,
    total_weight: Tensor,
) -> Tensor:
    """A comparison of each class with the target, which fuses into whatever reads the one-hot result."""
    axis, counts, classes, weights = _class_weights(x, target, weight, ignore_index)
    scale = widened(gradient.unsqueeze(axis) if reduction == Reduction.NONE.value and axis else gradient)
    if reduction == Reduction.MEAN.value:
        scale = scale / widened(total_weight)
    values = torch.where(counts, -scale if weight is None else -scale * weights, 0).to(x.dtype)
    result = torch.where(iota(x, axis) == classes, values, 0)
    row_sums.set(result, (axis, values))
    return result


def log_softmax_backward_data(gradient: Tensor, output: Tensor, dim: int, dtype: torch.dtype) -> Tensor:
    """The sum of a one-hot row is known, so the gradient of a cross-entropy needs no reduction."""
    axis, sums = row_sums.get(gradient) or (None, None)
    if sums is None or axis != dim % gradient.dim():
        sums = widened(gradient).sum(dim, keepdim=True)
    return (widened(gradient) - widened(output).exp() * widened(sums)).to(dtype).contiguous()
