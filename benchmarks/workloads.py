"""The programs that boxlift is measured on, with the layouts that models give them.

`make(scale)` draws the inputs from torch's generator, on the default device, so `with torch.device(...)`
places them and keeps their strides and offsets. The data grows with the square of the scale.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal

import torch
from torch import Tensor, bfloat16, float16
from torch.nn import functional

INDUCTOR_WITH_DESCRIPTORS = {
    "triton.use_tensor_descriptor": True,
    "assume_aligned_inputs": True,
    "triton.prefer_nd_tiling": True,
    "triton.max_tiles": 3,
}
"""The options under which Inductor uses TMA."""

SMALL = 1
"""Tens of thousands of elements: too few to fill the chip."""
MEDIUM = 6
"""A few megabytes, which the emulator still runs in a second."""
LARGE = 40
"""Every memory-bound workload moves more than an H100's 50 MB of L2."""
FULL = 32
"""The published sizes of a model, an attention or a matmul."""

Kind = Literal["pointwise", "reduction", "matmul", "attention", "flex", "model"]
Inputs = tuple[Any, ...]


@dataclass(frozen=True)
class Workload:
    name: str
    kind: Kind
    fn: Callable[..., Any]
    make: Callable[[int], Inputs]
    trains: bool = False
    """Whether its gradients are measured too."""


@dataclass(frozen=True)
class Case:
    """A workload at one size, with boxlift's goals for it."""

    workload: Workload
    scale: int
    goals: dict[str, float]
    """The least speed, by its unit: a multiple of a baseline's, or TFLOP/s."""
    flops: float = 0
    reference: Callable[..., Any] | None = None
    """Computes the same in any floating type, where the workload's own function cannot."""


WORKLOADS: list[Workload] = []


@torch.compiler.disable
def backward(result: Tensor) -> None:
    """For counting and compiling only, since the gradient that it starts from holds anything."""
    result.backward(torch.empty_like(result))


def workload(kind: Kind, make: Callable[[int], Inputs], name: str = "") -> Callable[[Any], Any]:
    def register(fn: Any) -> Any:
        WORKLOADS.append(Workload(name or fn.__name__, kind, fn, make))
        return fn

    return register


def normal(dtype: torch.dtype, *shape: int) -> Tensor:
    return torch.randn(shape, dtype=dtype)


def f32(*shape: int) -> Tensor:
    return normal(torch.float32, *shape)


def f16(*shape: int) -> Tensor:
    return normal(float16, *shape)


def bf16(*shape: int) -> Tensor:
    return normal(bfloat16, *shape)


def window(*shape: int) -> Tensor:
    """The corner of a padded buffer, so that no two axes merge."""
    return f32(*(size + 16 for size in shape))[tuple(map(slice, shape))]


# Pointwise


@workload(
    "pointwise",
    lambda s: (window(16 * s, 8 * s, 256), window(8 * s, 256, 16 * s).permute(2, 0, 1)),
    "multiply_permuted_wide",
)
@workload(
    "pointwise",
    lambda s: (window(64 * s, 32 * s, 16), window(32 * s, 16, 64 * s).permute(2, 0, 1)),
    "multiply_permuted_tall",
)
@workload("pointwise", lambda s: (window(128 * s, 64 * s), window(64 * s, 128 * s).T), "multiply_transposed")
@workload("pointwise", lambda s: (window(128 * s, 128 * s), window(128 * s, 128 * s)), "multiply_windows")
@workload("pointwise", lambda s: (window(16384 * s * s), window(16384 * s * s)), "multiply_flat")
def multiply(a: Tensor, b: Tensor) -> Tensor:
    return a * b


@workload("pointwise", lambda s: (bf16(192 * s, 256 * s),), "transpose_bf16")
@workload("pointwise", lambda s: (f32(160 * s, 224 * s),), "transpose_f32")
def transpose(x: Tensor) -> Tensor:
    return x.T.contiguous()


@workload("pointwise", lambda s: (f16(s * s, 96, 24, 24), f16(96, 1, 1), f16(96, 1, 1)))
def to_channels_last(x: Tensor, gain: Tensor, shift: Tensor) -> Tensor:
    return functional.hardswish(x * gain + shift).contiguous(memory_format=torch.channels_last)


@workload("pointwise", lambda s: (bf16(s, 48 * s, 8, 128),))
def heads_first(x: Tensor) -> Tensor:
    return x.permute(0, 2, 1, 3).contiguous()


@workload("pointwise", lambda s: (bf16(s, 64 * s, 3, 6, 128)[:, :, 0], *bf16(2, 64 * s, 1, 128)))
def rotary_embedding(query: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    real, imaginary = query.split(64, -1)
    return query * cos + torch.cat([-imaginary, real], -1) * sin


@workload("pointwise", lambda s: (bf16(16 * s * s, 2, 2816),))
def gated_silu(x: Tensor) -> Tensor:
    return functional.silu(x[:, 0]) * x[:, 1]


@workload("pointwise", lambda s: (f16(16 * s * s, 3072), f16(3072)))
def bias_gelu(x: Tensor, bias: Tensor) -> Tensor:
    return functional.gelu(x + bias)


@workload("pointwise", lambda s: (f32(200 * s, 264 * s), f32(200 * s, 1), f32(264 * s)))
def outer_scaling(x: Tensor, by_row: Tensor, by_column: Tensor) -> Tensor:
    return x * by_row * by_column


@workload("pointwise", lambda s: (f16(2 * s * s, 32001), f16(32001)))
def odd_vocabulary(logits: Tensor, penalty: Tensor) -> Tensor:
    return (logits - penalty) * 1.25


@workload("pointwise", lambda s: (f32(128 * s, 256 * s + 4)[:, 3:-1], f32(128 * s, 256 * s)))
def unaligned_difference(x: Tensor, y: Tensor) -> Tensor:
    return x - y


@workload("pointwise", lambda s: (f32(256 * s, 128 * s).T, f32(128 * s, 256 * s) > 0))
def masked_downcast(x: Tensor, dropped: Tensor) -> Tensor:
    return x.masked_fill(dropped, 0).to(bfloat16, memory_format=torch.contiguous_format)


@workload("pointwise", lambda s: (bf16(192 * s, 256 * s),))
def quantize(x: Tensor) -> Tensor:
    return (x.float() * 40).round().clamp(-127, 127).to(torch.int8)


@workload("pointwise", lambda s: (f32(20000 * s * s), f32(20000 * s * s), f32(20000 * s * s)))
def momentum_step(weight: Tensor, velocity: Tensor, gradient: Tensor) -> tuple[Tensor, Tensor]:
    velocity = 0.9 * velocity + gradient
    return weight - 0.01 * velocity, velocity


# Reductions


@workload("reduction", lambda s: (bf16(2 * s * s, 32000),), "softmax_vocabulary")
@workload("reduction", lambda s: (f16(256 * s * s, 200),), "softmax_short")
@workload("reduction", lambda s: (bf16(24 * s * s, 2048),))
def softmax(x: Tensor) -> Tensor:
    return x.softmax(-1)


@workload("reduction", lambda s: (bf16(8 * s * s, 5120), bf16(5120)))
def rms_norm(x: Tensor, weight: Tensor) -> Tensor:
    return functional.rms_norm(x, weight.shape, weight, 1e-5)


@workload("reduction", lambda s: (f16(s, 64 * s, 768), f16(768), f16(768)))
def layer_norm(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    return functional.layer_norm(x, weight.shape, weight, bias)


@workload("reduction", lambda s: (*bf16(2, 24 * s * s, 1280), bf16(1280), bf16(1280)))
def add_layer_norm(x: Tensor, residual: Tensor, weight: Tensor, bias: Tensor) -> tuple[Tensor, Tensor]:
    total = x + residual
    return total, functional.layer_norm(total, weight.shape, weight, bias)


@workload("reduction", lambda s: (f32(32 * s, 2000 * s),))
def row_norms(x: Tensor) -> Tensor:
    return x.norm(dim=1)


@workload("reduction", lambda s: (bf16(256 * s, 256 * s),))
def bias_gradient(x: Tensor) -> Tensor:
    return x.sum(0)


@workload("reduction", lambda s: (f32(4 * s, 16 * s, 28, 28),))
def channel_means(x: Tensor) -> Tensor:
    return x.mean((0, 2, 3))


@workload("reduction", lambda s: (f32(192 * s, 192 * s), f32(192 * s, 192 * s).T))
def trace_of_product(a: Tensor, b: Tensor) -> Tensor:
    return (a * b).sum()


@workload("reduction", lambda s: (f32(65536 * s * s),))
def largest_magnitude(x: Tensor) -> Tensor:
    return x.abs().max()


# Matrix products


@workload("matmul", lambda s: (bf16(128 * s, 128 * s).T, bf16(128 * s, 128 * s)), "matmul_left_transposed")
@workload("matmul", lambda s: (bf16(128 * s, 128 * s), bf16(128 * s, 128 * s).T), "matmul_right_transposed")
@workload("matmul", lambda s: (f16(8 * s, 128, 64), f16(8 * s, 128, 64).mT), "matmul_batched")
@workload("matmul", lambda s: (bf16(128 * s, 128 * s), bf16(128 * s, 128 * s)))
def matmul(a: Tensor, b: Tensor) -> Tensor:
    return a @ b


@workload("matmul", lambda s: (bf16(128 * s, 64 * s), bf16(256 * s, 64 * s) / 16, bf16(256 * s)))
def linear_relu(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    return functional.linear(x, weight, bias).relu()


MEMORY_BOUND = [each for each in WORKLOADS if each.kind != "matmul"]


def layer_norm_over_channels(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    return functional.layer_norm(x.permute(0, 2, 3, 1), weight.shape, weight, bias)


def rms_norm_backward(gradient: Tensor, x: Tensor, weight: Tensor, scale: Tensor) -> tuple[Tensor, Tensor]:
    normalized, weighted = x * scale, gradient.float() * weight
    centered = weighted - normalized * (weighted * normalized).mean(-1, keepdim=True)
    return (centered * scale).to(x.dtype), (gradient * normalized).sum(0).to(weight.dtype)


AWKWARD = [
    Workload("softmax_197_tokens", "reduction", softmax, lambda s: (f16(256 * s * s, 197),)),
    Workload("softmax_50257_words", "reduction", softmax, lambda s: (f16(s * s, 50257),)),
    Workload("softmax_50257_f32", "reduction", softmax, lambda s: (f32(s * s, 50257),)),
    Workload(
        "cross_entropy_50257",
        "reduction",
        lambda x, labels: functional.cross_entropy(x, labels),
        lambda s: (f32(2 * s * s, 50257), torch.randint(50257, [2 * s * s])),
    ),
    Workload("odd_row_sums", "reduction", lambda x: x.sum(1), lambda s: (bf16(2 * s * s, 50257),)),
    Workload("transpose_odd_f16", "pointwise", transpose, lambda s: (f16(200 * s + 1, 240 * s + 1),)),
    Workload("transpose_odd_f32", "pointwise", transpose, lambda s: (f32(160 * s + 1, 224 * s + 1),)),
    Workload("unaligned_bf16", "pointwise", lambda x: -x, lambda s: (bf16(192 * s, 256 * s + 8)[:, 1:-7],)),
    Workload(
        "layer_norm_nchw",
        "reduction",
        layer_norm_over_channels,
        lambda s: (f16(s * s, 192, 16, 16), f16(192), f16(192)),
    ),
    Workload(
        "rms_norm_backward",
        "reduction",
        rms_norm_backward,
        lambda s: (*bf16(2, 64 * s * s, 1024), bf16(1024), f32(64 * s * s, 1)),
    ),
    Workload("argmax_50257", "reduction", lambda x: x.argmax(1), lambda s: (bf16(2 * s * s, 50257),)),
    Workload(
        "silu_1031", "pointwise", lambda x: functional.silu(x), lambda s: (bf16(48 * s * s, 1032)[:, 1:],)
    ),
    Workload(
        "gelu_sliced_197",
        "pointwise",
        lambda x: functional.gelu(x),
        lambda s: (bf16(256 * s * s, 198)[:, 1:],),
    ),
    Workload("softmax_sliced_197", "reduction", softmax, lambda s: (bf16(256 * s * s, 198)[:, 1:],)),
    Workload("odd_column_sums", "reduction", lambda x: x.sum(0), lambda s: (bf16(64 * s * s, 1031),)),
    Workload(
        "layer_norm_14x14",
        "reduction",
        lambda x: functional.layer_norm(x.permute(0, 2, 3, 1), [384]),
        lambda s: (f16(s * s, 384, 14, 14),),
    ),
    Workload("mish", "pointwise", lambda x: functional.mish(x), lambda s: (bf16(192 * s, 256 * s),)),
    Workload("log", "pointwise", lambda x: x.log(), lambda s: (bf16(192 * s, 256 * s).abs() + 1,)),
]
"""Misaligned rows, reductions across the order of memory, and costly functions. These are not timed."""
