"""Gives the results of a decomposition the strides that the whole op has in eager, on the same device.

The strides come from the op's fake kernel, which knows the device. `_CORRECTIONS` covers the ops whose fake
kernel disagrees with ATen's real one. A change of layout is a copy, which fuses away.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from boxlift.pytorch._compat import OpOverload, disable_proxy_modes_tracing, suggest_memory_format
from boxlift.pytorch.nodes import aten, axis_order, example_size

_Correction = Callable[[Sequence[Any], Tensor], Tensor]
"""From an op's arguments and its fake kernel's first result, a tensor that is laid out as the real one."""


def _contiguous(_: Sequence[Any], result: Tensor) -> Tensor:
    return torch.empty_like(result, memory_format=torch.contiguous_format)


def _like(*positions: int) -> _Correction:
    """TensorIterator's layout for the operands at `positions`, of which the first has the most say."""

    def correction(arguments: Sequence[Any], _: Tensor) -> Tensor:
        first, *others = (arguments[position] for position in positions)
        return torch.mul(first, *others) if others else torch.empty_like(first)

    return correction


def _format_of(position: int) -> _Correction:
    """Channels-last if that argument is, and contiguous otherwise."""
    return lambda arguments, result: torch.empty_like(
        result, memory_format=suggest_memory_format(arguments[position])
    )


def _by_device(*, cpu: _Correction, cuda: _Correction) -> _Correction:
    return lambda arguments, result: (cpu if result.is_cpu else cuda)(arguments, result)


def _as_faked(_: Sequence[Any], result: Tensor) -> Tensor:
    return result


_CORRECTIONS: Mapping[str, _Correction] = {
    name: correction
    for names, correction in {
        """
        _log_softmax_backward_data glu_backward huber_loss_backward mse_loss_backward
        native_layer_norm_backward pow smooth_l1_loss_backward
        """: _contiguous,
        """
        copysign div elu_backward floor_divide hardsigmoid_backward hardswish_backward
        hardtanh_backward logit_backward native_dropout_backward softplus_backward xlogy
        """: _like(0, 1),
        "binary_cross_entropy": _like(0),
        "binary_cross_entropy_backward": _like(1),
        "log_sigmoid_forward": _by_device(cpu=_contiguous, cuda=_like(0)),
        "channel_shuffle native_group_norm pixel_shuffle pixel_unshuffle roll": _by_device(
            cpu=_format_of(0), cuda=_contiguous
        ),
        "native_group_norm_backward reflection_pad2d_backward replication_pad2d_backward": _by_device(
            cpu=_format_of(1), cuda=_contiguous
        ),
        """
        _batch_norm_no_update _batch_norm_with_update_functional _native_batch_norm_legit
        _native_batch_norm_legit_functional _native_batch_norm_legit_no_training native_batch_norm
        """: _by_device(cpu=_format_of(0), cuda=_like(0)),
        "batch_norm_backward native_batch_norm_backward": _by_device(cpu=_format_of(1), cuda=_as_faked),
    }.items()
    for name in names.split()
}


def laid_out_as_in_eager(
    results: Any, op: OpOverload, args: Sequence[Any], kwargs: Mapping[str, Any]
) -> Tensor | tuple[Tensor | None, ...]:
    """`results`, a decomposition's tensor or tensors for `op(*args, **kwargs)`, with eager's strides."""
    with disable_proxy_modes_tracing():
        faked = op(*args, **kwargs)
        examples = [faked] if isinstance(faked, Tensor) else list(faked)
        correction = _CORRECTIONS.get(op.overloadpacket.__name__)
        if correction and examples[0] is not None and examples[0].dim() > 1:
            examples[0] = correction(args, examples[0])
    if isinstance(results, Tensor):
        return _laid_out_like(results, examples[0])
    return tuple(
        result if result is None or example is None else _laid_out_like(result, example)
        for result, example in zip(results, examples, strict=True)
    )


def _laid_out_like(result: Tensor, example: Tensor) -> Tensor:
    if result.dim() < 2 or _strides(result) == _strides(example):
        return result
    order = axis_order(example)
    dense = torch.empty_like(result.permute(order), memory_format=torch.contiguous_format)
    copy: Tensor = aten.copy(dense.permute([order.index(axis) for axis in range(len(order))]), result)
    return copy


def _strides(tensor: Tensor) -> list[int]:
    """The strides of the axes longer than 1, as they were when traced. Reading them adds no guard."""
    pairs = zip(tensor.shape, tensor.stride(), strict=True)
    return [example_size(stride) for size, stride in pairs if example_size(size) > 1]
