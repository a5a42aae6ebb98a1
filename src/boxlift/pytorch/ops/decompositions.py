"""Ops that are rewritten before fusion. Each breaks only into ops that boxlift generates.

Anything else, such as convolution, attention or sorting, stays whole.
"""

from collections.abc import Callable
from contextvars import ContextVar
from functools import partial
from typing import Any

import torch

from boxlift.pytorch import devices
from boxlift.pytorch._compat import (
    OpOverload,
    formal_arguments,
    get_decompositions,
    statically_known_true,
    tree_leaves,
)
from boxlift.pytorch.dtypes import DTYPES, FP8_DTYPES
from boxlift.pytorch.nodes import aten, is_plain
from boxlift.pytorch.ops import (
    border_padding,
    eager_checks,
    indexing_decompositions,
    movement_decompositions,
    one_hot,
    pooling,
    random,
    reduction_decompositions,
)
from boxlift.pytorch.ops.foreach import foreach_decompositions
from boxlift.pytorch.ops.lowerings import LOWERED_OPS
from boxlift.pytorch.ops.output_strides import laid_out_as_in_eager
from boxlift.pytorch.options import Options

_FROM_PYTORCH = """
    _batch_norm_no_update _batch_norm_with_update_functional _fused_rms_norm _fused_rms_norm_backward
    _native_batch_norm_legit _native_batch_norm_legit_functional
    _native_batch_norm_legit_no_training _prelu_kernel_backward _softmax_backward_data batch_norm_backward
    binary_cross_entropy_backward binary_cross_entropy_with_logits cudnn_batch_norm
    cudnn_batch_norm_backward elu_backward gelu_backward glu glu_backward hardsigmoid_backward
    hardswish_backward hardtanh_backward huber_loss huber_loss_backward leaky_relu_backward
    log_sigmoid_backward logit_backward mish_backward mse_loss mse_loss_backward
    native_batch_norm native_batch_norm_backward native_dropout_backward native_group_norm_backward
    native_layer_norm native_layer_norm_backward select_backward sigmoid_backward silu_backward
    slice_backward smooth_l1_loss smooth_l1_loss_backward soft_margin_loss soft_margin_loss_backward
    softplus_backward tanh_backward threshold_backward
"""

# These need no rewriting, but tracing would give their results other strides than eager does.
_LAYOUT_ONLY = [
    aten.copysign.Tensor,
    aten.div.Tensor_mode,
    aten.floor_divide.default,
    aten.pow.Scalar,
    aten.xlogy.Tensor,
]

_OURS: dict[OpOverload, Callable[..., Any]] = {
    aten._log_softmax.default: reduction_decompositions.log_softmax,
    aten._safe_softmax.default: reduction_decompositions.safe_softmax,
    aten._softmax.default: reduction_decompositions.softmax,
    aten.as_strided_scatter.default: movement_decompositions.as_strided_scatter,
    aten.binary_cross_entropy.default: reduction_decompositions.binary_cross_entropy,
    aten.channel_shuffle.default: movement_decompositions.channel_shuffle,
    aten._log_softmax_backward_data.default: indexing_decompositions.log_softmax_backward_data,
    aten.flip.default: indexing_decompositions.flip,
    aten.index_add.default: indexing_decompositions.index_add,
    aten.nll_loss2d_backward.default: indexing_decompositions.nll_loss_backward,
    aten.nll_loss2d_forward.default: indexing_decompositions.nll_loss_forward,
    aten.nll_loss_backward.default: indexing_decompositions.nll_loss_backward,
    aten.nll_loss_forward.default: indexing_decompositions.nll_loss_forward,
    aten.index_put.default: movement_decompositions.index_put,
    aten.log_sigmoid_forward.default: reduction_decompositions.log_sigmoid_forward,
    aten.pixel_shuffle.default: movement_decompositions.pixel_shuffle,
    aten.pixel_unshuffle.default: movement_decompositions.pixel_unshuffle,
    aten.repeat.default: movement_decompositions.repeat,
    aten.roll.default: movement_decompositions.roll,
    aten.scatter.src: one_hot.scatter,
    aten.scatter.value: one_hot.scatter,
    aten.scatter_add.default: one_hot.scatter_add,
    aten.tril.default: movement_decompositions.tril,
    aten.triu.default: movement_decompositions.triu,
    aten.aminmax.default: reduction_decompositions.aminmax,
    aten.argmax.default: reduction_decompositions.argmax,
    aten.argmin.default: reduction_decompositions.argmin,
    aten.count_nonzero.default: reduction_decompositions.count_nonzero,
    aten.count_nonzero.dim_IntList: reduction_decompositions.count_nonzero,
    aten.dist.default: reduction_decompositions.dist,
    aten.linalg_vector_norm.default: reduction_decompositions.linalg_vector_norm,
    aten.logsumexp.default: reduction_decompositions.logsumexp,
    aten.max.default: torch.amax,
    aten.max.dim: reduction_decompositions.max_along,
    aten.mean.default: reduction_decompositions.mean,
    aten.mean.dim: reduction_decompositions.mean,
    aten.min.default: torch.amin,
    aten.min.dim: reduction_decompositions.min_along,
    aten.nansum.default: reduction_decompositions.nansum,
    aten.native_group_norm.default: reduction_decompositions.native_group_norm,
    aten.norm.Scalar: reduction_decompositions.norm,
    aten.norm.ScalarOpt_dim: reduction_decompositions.norm,
    aten.norm.ScalarOpt_dim_dtype: reduction_decompositions.norm,
    aten.norm.ScalarOpt_dtype: reduction_decompositions.norm,
    aten.std.correction: reduction_decompositions.std,
    aten.std_mean.correction: reduction_decompositions.std_mean,
    aten.var.correction: reduction_decompositions.var,
    aten.var_mean.correction: reduction_decompositions.var_mean,
}

_POOLING: dict[str, Callable[..., Any]] = {
    "_adaptive_avg_pool{}d": pooling.adaptive_avg_pool,
    "_adaptive_avg_pool{}d_backward": pooling.adaptive_avg_pool_backward,
    "adaptive_max_pool{}d": pooling.adaptive_max_pool,
    "adaptive_max_pool{}d_backward": pooling.adaptive_max_pool_backward,
    "avg_pool{}d": pooling.avg_pool,
    "avg_pool{}d_backward": pooling.avg_pool_backward,
    "max_pool{}d_with_indices": pooling.max_pool_with_indices,
    "max_pool{}d_with_indices_backward": pooling.max_pool_with_indices_backward,
}
"""Each function takes the number of pooled axes first."""

_RESIZING: dict[str, Callable[..., Any]] = {
    "_upsample_nearest_exact{}d": movement_decompositions.upsample_nearest,
    "_upsample_nearest_exact{}d_backward": movement_decompositions.upsample_nearest_backward,
    "reflection_pad{}d": border_padding.reflection_pad,
    "reflection_pad{}d_backward": border_padding.reflection_pad_backward,
    "replication_pad{}d": border_padding.replication_pad,
    "replication_pad{}d_backward": border_padding.replication_pad_backward,
    "upsample_nearest{}d": movement_decompositions.upsample_nearest,
    "upsample_nearest{}d_backward": movement_decompositions.upsample_nearest_backward,
}

# Eager's normalization layers take their statistics in f32, so their decompositions need not pay for f64.
_WHEN_NESTED: dict[OpOverload, Callable[..., Any]] = {
    aten.var_mean.correction: reduction_decompositions.plain_var_mean
}

DECOMPOSITIONS: dict[Any, Callable[..., Any]] = {
    **get_decompositions([getattr(aten, name) for name in _FROM_PYTORCH.split()]),
    **{op: op for op in _LAYOUT_ONLY},
    **_OURS,
    **{
        getattr(aten, name.format(rank)).default: partial(function, rank)
        for name, function in _POOLING.items()
        for rank in (2, 3)
    },
    **{
        getattr(aten, name.format(rank)).default: function
        for name, function in _RESIZING.items()
        for rank in (1, 2, 3)
    },
}

SUPPORTED_OPS = sorted(
    LOWERED_OPS - {"philox", "probability"} | {op.overloadpacket.__name__ for op in DECOMPOSITIONS}
)

_enclosing_op: ContextVar[object] = ContextVar("boxlift_decomposition", default=None)


def decompositions(options: Options) -> dict[Any, Callable[..., Any]]:
    """The table of decompositions for AOTAutograd.

    Each declines a call whose parts would run in PyTorch anyway, since the op is faster there whole.
    """

    def generates(tensor: torch.Tensor) -> bool:
        return (
            is_plain(tensor)
            and tensor.dtype in DTYPES.keys() - FP8_DTYPES
            and not statically_known_true(tensor.numel() == 0)
            and devices.refusal(tensor.device, options, graph_leaves_cpu=False) is None
        )

    def guarded(op: OpOverload, function: Callable[..., Any]) -> Callable[..., Any]:
        def decompose(*args: Any, **kwargs: Any) -> Any:
            first = next(leaf for leaf in tree_leaves(args) if isinstance(leaf, torch.Tensor))
            # A rewrite may use the very op that it rewrites.
            outer = _enclosing_op.get()
            if outer is op or not generates(first):
                return NotImplemented
            positional = zip((formal.name for formal in formal_arguments(op)), args, strict=False)
            if outer is None and eager_checks.refusal(op, {**dict(positional), **kwargs}):
                return NotImplemented
            token = _enclosing_op.set(op)
            try:
                results = (function if outer is None else _WHEN_NESTED.get(op, function))(*args, **kwargs)
            finally:
                _enclosing_op.reset(token)
            return results if results is NotImplemented else laid_out_as_in_eager(results, op, args, kwargs)

        return decompose

    table = {op: guarded(op, function) for op, function in DECOMPOSITIONS.items()}
    table |= foreach_decompositions(SUPPORTED_OPS, generates)
    return table if options.fallback_random else table | random.decompositions(generates)
