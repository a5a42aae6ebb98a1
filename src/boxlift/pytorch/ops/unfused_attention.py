"""One op for the attention that PyTorch would take apart, although boxlift's kernel can run it whole.

`scaled_dot_product_attention` turns to matmuls and a softmax when none of its fused kernels takes the call,
as for 3 or 5 axes, or on a CPU for a mask that needs a gradient or a head size that differs between k and v.
The op here has the arguments and the results of the fused op for CPUs, and its backward may add the mask's.
"""

import math
from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from boxlift.pytorch import devices
from boxlift.pytorch._compat import DispatchKey, KernelOverrides, overriding_kernels
from boxlift.pytorch.nodes import OWN_NAMESPACE, aten
from boxlift.pytorch.options import Options
from boxlift.templates.attention.problem import HEAD, HEAD_SIZE_STEP, MAX_HEAD_SIZE

_MATH = aten._scaled_dot_product_attention_math.default
TAKEN_APART: KernelOverrides = {_MATH: {DispatchKey.CompositeImplicitAutograd: None}}
"""Undoes `kept_whole`."""
_INNER_AXES = 3
"""The heads, the positions and the width. Any axes ahead of them are batches."""


def kept_whole(options: Options) -> KernelOverrides:
    """Makes tracing use `attention` where boxlift's kernel is sure to run it."""
    return {_MATH: {DispatchKey.CompositeImplicitAutograd: partial(_math_or_attention, options)}}


def _math_or_attention(
    options: Options,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    dropout_mask: Tensor | None = None,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Any:
    """PyTorch's own form is traced either way. It checks the arguments, and gives the weights."""
    with overriding_kernels(TAKEN_APART):
        out, weights = _MATH(
            q, k, v, attn_mask, dropout_p, is_causal, dropout_mask, scale=scale, enable_gqa=enable_gqa
        )
    is_additive = attn_mask is None or attn_mask.is_floating_point()
    if dropout_p or not is_additive or not _is_wanted(q.device, options) or not _fits(q, k, v):
        return out, weights
    # No size may be read from `out`. One that changes between calls would keep PyTorch's form in the graph.
    batches = torch.broadcast_shapes((1,), *(each.shape[:-_INNER_AXES] for each in (q, k, v)))
    q, k, v = (_with_one_batch_axis(each, batches) for each in (q, k, v))
    if q.shape[HEAD] == 1:
        q = q.expand(-1, k.shape[HEAD], -1, -1)
    shape = (*batches, *q.shape[HEAD:-1], v.shape[-1])[-out.dim() :]
    if shape != out.shape:
        # The mask is larger than the scores.
        return out, weights
    if attn_mask is not None and len(batches) > 1 and attn_mask.dim() > _INNER_AXES:
        attn_mask = _with_one_batch_axis(attn_mask, batches)
    if attn_mask is not None and attn_mask.requires_grad:
        # The backward gives a gradient for each score, and that of `expand` sums those.
        attn_mask = attn_mask.expand(*q.shape[:-1], k.shape[-2])
    return attention(q, k, v, 0.0, is_causal, attn_mask, scale)[0].view(shape), weights


def _with_one_batch_axis(tensor: Tensor, batches: Sequence[int]) -> Tensor:
    """Broadcasts the axes ahead of the heads to `batches`, and merges them."""
    tensor = tensor[(None,) * (len(batches) + _INNER_AXES - tensor.dim())]
    return tensor.expand(*batches, *[-1] * _INNER_AXES).flatten(0, len(batches) - 1)


def _is_wanted(device: torch.device, options: Options) -> bool:
    """On a GPU the kernel would need a timing first. `sdpa_kernel(SDPBackend.MATH)` asks for no fusion."""
    return (
        (device.type == "cpu" or bool(options.use_templates))
        and torch.backends.cuda.flash_sdp_enabled()
        and not devices.refusal(device, options, graph_leaves_cpu=False)
        and not devices.attention_refusal(device, options, is_optional=True)
    )


def _fits(q: Tensor, k: Tensor, v: Tensor) -> bool:
    return (
        {q.dtype, k.dtype, v.dtype} in ({torch.float16}, {torch.bfloat16})
        and not any(each.is_nested or each.numel() == 0 for each in (q, k, v))
        and min(q.dim(), k.dim(), v.dim()) > 1
        and k.shape[-_INNER_AXES:-1] == v.shape[-_INNER_AXES:-1]
        and all(each.shape[-1] <= MAX_HEAD_SIZE and each.shape[-1] % HEAD_SIZE_STEP == 0 for each in (q, v))
    )


@torch.library.custom_op(f"{OWN_NAMESPACE}::attention", mutates_args=())
def attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    dropout_p: float,
    is_causal: bool,
    attn_mask: Tensor | None,
    scale: float | None,
) -> tuple[Tensor, Tensor]:
    """The output and the log-sum-exp, for the calls that PyTorch has to run after all."""
    scores = _scores(query, key, is_causal, attn_mask, scale)
    log_sum_exp = scores.logsumexp(-1)
    log_sum_exp = log_sum_exp.masked_fill(log_sum_exp == -math.inf, 0)
    out = (scores - log_sum_exp[..., None]).exp() @ _for_each_head(value, query)
    return out.to(query.dtype).contiguous(), log_sum_exp.contiguous()


@torch.library.custom_op(f"{OWN_NAMESPACE}::attention_backward", mutates_args=())
def attention_backward(
    grad_out: Tensor,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    out: Tensor,
    logsumexp: Tensor,
    dropout_p: float,
    is_causal: bool,
    attn_mask: Tensor | None,
    scale: float | None,
    has_mask_gradient: bool,
) -> list[Tensor]:
    """The gradients of q, k, v and maybe the mask, for the calls that PyTorch has to run after all."""
    weights, gradient = (
        (_scores(query, key, is_causal, attn_mask, scale) - logsumexp[..., None]).exp(),
        grad_out.float(),
    )
    centered = gradient @ _for_each_head(value, query).mT - (gradient * out).sum(-1, keepdim=True)
    of_products = weights * centered * _scale(query, scale)
    of_key, of_value = (
        each.unflatten(HEAD, (key.shape[HEAD], -1)).sum(HEAD + 1).to(query.dtype).contiguous()
        for each in (of_products.mT @ query.float(), weights.mT @ gradient)
    )
    gradients = [(of_products @ _for_each_head(key, query)).to(query.dtype).contiguous(), of_key, of_value]
    if attn_mask is not None and has_mask_gradient:
        gradients.append((weights * centered).to(attn_mask.dtype).contiguous())
    return gradients


@attention.register_fake
def _(query: Tensor, key: Tensor, value: Tensor, *_: Any) -> Any:
    rows = query.shape[:-1]
    return query.new_empty((*rows, value.shape[-1])), query.new_empty(rows, dtype=torch.float32)


@attention_backward.register_fake
def _(grad_out: Tensor, query: Tensor, key: Tensor, value: Tensor, *others: Any) -> Any:
    *_, mask, _, has_mask_gradient = others
    return [each.new_empty(each.shape) for each in (query, key, value, *[mask] * has_mask_gradient)]


def _save(ctx: Any, inputs: Any, output: Any) -> None:
    query, key, value, _, ctx.is_causal, mask, ctx.scale = inputs
    ctx.save_for_backward(query, key, value, *output, mask)


def _differentiate(ctx: Any, gradient: Tensor, _: Tensor) -> Any:
    *saved, mask = ctx.saved_tensors
    has_mask_gradient = mask is not None and mask.requires_grad
    gradients = attention_backward(gradient, *saved, 0.0, ctx.is_causal, mask, ctx.scale, has_mask_gradient)
    return *gradients[:3], None, None, gradients[3] if has_mask_gradient else None, None


attention.register_autograd(_differentiate, setup_context=_save)


def _scores(query: Tensor, key: Tensor, is_causal: bool, mask: Tensor | None, scale: float | None) -> Tensor:
    scores = query.float() @ _for_each_head(key, query).mT * _scale(query, scale)
    if is_causal:
        scores = scores.masked_fill(torch.ones_like(scores, dtype=torch.bool).triu(1), -math.inf)
    return scores if mask is None else scores + mask


def _scale(query: Tensor, scale: float | None) -> float:
    return 1 / math.sqrt(query.shape[-1]) if scale is None else scale


def _for_each_head(shared: Tensor, query: Tensor) -> Tensor:
    return shared.float().repeat_interleave(query.shape[HEAD] // shared.shape[HEAD], HEAD)
