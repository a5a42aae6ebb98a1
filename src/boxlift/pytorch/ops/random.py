"""Dropout and random tensors, as elementwise functions of a seed and each element's position.

Only the seeds come from torch's generator, by an ordinary op on the device. So `torch.manual_seed`, a saved
state of the generator and the replay of a CUDA graph all act on these numbers as on eager's.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, fx
from torch.utils.checkpoint import CheckpointPolicy

from boxlift.pytorch._compat import (
    OpOverload,
    disable_proxy_modes_tracing,
    statically_known_true,
    traced_node,
)
from boxlift.pytorch.nodes import aten, axis_order, fake
from boxlift.pytorch.ops.philox import WORD_BITS, WORD_MASK, philox, probability

_INT64 = torch.iinfo(torch.int64)
_SEED_WORDS = 2
"""A seed is a first counter and a key."""
_SEED_ARGUMENTS = (_INT64.min, _INT64.max, [_SEED_WORDS])
"""The arguments of the `randint` that draws one seed."""
_PRECISION = {torch.float32: 24, torch.float64: 53}


@dataclass(frozen=True)
class _Draw:
    """Makes random tensors with the shape, the axis order and the device of an op's result."""

    shape: Sequence[int]
    order: Sequence[int]
    dtype: torch.dtype
    device: torch.device

    @property
    def wide(self) -> torch.dtype:
        return torch.promote_types(self.dtype, torch.float32)

    def bits(self) -> Tensor:
        seed = aten.randint.low(*_SEED_ARGUMENTS, device=self.device)
        if (node := traced_node(seed)) is not None:
            # Short of memory, the partitioner could draw it again for the backward graph. A checkpoint
            # overrides this mark, but it restores the generator's state.
            node.meta["recompute"] = CheckpointPolicy.MUST_SAVE
        start, key = seed[0], seed[1]
        positions = torch.arange(math.prod(self.shape), device=self.device)
        words: Tensor = philox(positions.view([self.shape[axis] for axis in self.order]) + start, key)
        return words.permute([self.order.index(axis) for axis in range(len(self.order))])

    def uniform(self) -> Tensor:
        """In [0, 1), and of the type `wide`."""
        steps = 1 << _PRECISION[self.wide]
        words = self.bits() if self.wide is torch.float64 else self.bits().int()
        return (words & steps - 1).to(self.wide) * (1 / steps)

    def open_uniform(self) -> Tensor:
        """In (0, 1), and of the type `wide`."""
        values = 1 - self.uniform() if self.wide is torch.float64 else _above_zero(self.bits())
        return values.clamp_max(1 - 2.0 ** -_PRECISION[self.wide])

    def normal(self) -> Tensor:
        """By the Box-Muller transform, and of the type `wide`."""
        if self.wide is torch.float64:
            radial, angular = 1 - self.uniform(), self.uniform()
        else:
            words = self.bits()
            radial = _above_zero(words)
            angular = (words >> WORD_BITS).int().float() * 2.0**-WORD_BITS
        return (-2 * radial.log()).sqrt() * (2 * math.pi * angular).cos()


def _above_zero(words: Tensor) -> Tensor:
    """An f32 in (0, 1] from the low word. Its steps are finest near 0, where a logarithm needs them."""
    return ((words & WORD_MASK).float() + 0.5) * 2.0**-WORD_BITS


def _uniform(draw: _Draw, low: float = 0, high: float = 1) -> Any:
    if not draw.dtype.is_floating_point or not 0 <= high - low <= torch.finfo(draw.dtype).max:
        return NotImplemented
    if max(abs(low), abs(high)) > torch.finfo(draw.dtype).max:
        return NotImplemented
    values = (draw.uniform() * (high - low) + low).to(draw.dtype)
    # Rounding may reach the upper end, which is excluded.
    return torch.where(values == high, low, values)


def _normal(draw: _Draw, mean: float | Tensor = 0, std: float = 1) -> Any:
    if not draw.dtype.is_floating_point or not std >= 0:
        return NotImplemented
    return (draw.normal() * std + mean).to(draw.dtype)


def _bernoulli(draw: _Draw, p: float = 0.5) -> Any:
    return (draw.uniform() < p).to(draw.dtype) if 0 <= p <= 1 else NotImplemented


def _bernoulli_of_tensor(draw: _Draw, p: Tensor) -> Any:
    if not p.is_floating_point() or p.device != draw.device:
        return NotImplemented
    return (draw.uniform() < probability(p).to(draw.wide)).to(draw.dtype)


def _exponential(draw: _Draw, rate: float = 1) -> Any:
    if not draw.dtype.is_floating_point or not rate > 0:
        return NotImplemented
    return (draw.open_uniform().log() * (-1 / rate)).to(draw.dtype)


def _log_normal(draw: _Draw, mean: float = 1, std: float = 2) -> Any:
    if not draw.dtype.is_floating_point or not std > 0:
        return NotImplemented
    return (draw.normal() * std + mean).exp().to(draw.dtype)


def _cauchy(draw: _Draw, median: float = 0, sigma: float = 1) -> Any:
    if not draw.dtype.is_floating_point or not sigma > 0:
        return NotImplemented
    # Nearer to 0 or 1, the rounded angle could lie past the tangent's pole.
    margin = torch.finfo(draw.wide).eps
    angle = (draw.uniform().clamp(margin, 1 - margin) - 0.5) * math.pi
    return (angle.tan() * sigma + median).to(draw.dtype)


def _geometric(draw: _Draw, p: float) -> Any:
    if draw.dtype is torch.bool or not isinstance(p, float) or not 0 < p < 1:
        return NotImplemented
    return (draw.open_uniform().log() / math.log1p(-p)).ceil().to(draw.dtype)


def _integers(draw: _Draw, low: int, high: int) -> Any:
    """The remainder of 63 bits, whose bias is negligible for a range of up to 32."""
    if draw.dtype.is_floating_point or draw.dtype is torch.bool or not 0 < high - low <= WORD_MASK:
        return NotImplemented
    if low < torch.iinfo(draw.dtype).min or high - 1 > torch.iinfo(draw.dtype).max:
        return NotImplemented
    return ((draw.bits() & _INT64.max).fmod(high - low) + low).to(draw.dtype)


def _dropout(draw: _Draw, x: Tensor, p: float, train: bool | None) -> Any:
    if train is False or not x.is_floating_point() or not 0 <= p < 1:
        return NotImplemented
    mask = draw.uniform() >= p
    return x * mask * (1 / (1 - p)), mask


def _filling(distribution: Callable[..., Any]) -> Callable[..., Any]:
    """The function for an op whose first argument gives only the shape."""
    return lambda draw, _, *parameters: distribution(draw, *parameters)


_RULES: dict[OpOverload, tuple[int, Callable[..., Any]]] = {
    aten.bernoulli.p: (0, _filling(_bernoulli)),
    aten.bernoulli.default: (0, _bernoulli_of_tensor),
    aten.bernoulli.Tensor: (0, _filling(_bernoulli_of_tensor)),
    aten.cauchy.default: (0, _filling(_cauchy)),
    aten.exponential.default: (0, _filling(_exponential)),
    aten.geometric.default: (0, _filling(_geometric)),
    aten.log_normal.default: (0, _filling(_log_normal)),
    aten.native_dropout.default: (0, _dropout),
    aten.normal.Tensor_float: (0, _normal),
    aten.normal_functional.default: (0, _filling(_normal)),
    aten.rand.default: (0, _filling(_uniform)),
    aten.rand_like.default: (0, _filling(_uniform)),
    aten.randint.default: (1, lambda draw, high, _: _integers(draw, 0, high)),
    aten.randint.low: (2, lambda draw, low, high, _: _integers(draw, low, high)),
    aten.randint_like.default: (0, lambda draw, _, high: _integers(draw, 0, high)),
    aten.randint_like.low_dtype: (0, _filling(_integers)),
    aten.randn.default: (0, _filling(_normal)),
    aten.randn_like.default: (0, _filling(_normal)),
    aten.uniform.default: (0, _filling(_uniform)),
}
"""For each op, the position of the argument that gives its shape, and a function of its positional ones."""


def decompositions(generates: Callable[[Tensor], bool]) -> dict[OpOverload, Callable[..., Any]]:
    """`generates` says whether kernels can make a tensor. An op that eager would refuse is left whole."""

    def guarded(op: OpOverload, sized: int, function: Callable[..., Any]) -> Callable[..., Any]:
        def decompose(*args: Any, **kwargs: Any) -> Any:
            if kwargs.get("generator") is not None or kwargs.get("pin_memory"):
                return NotImplemented
            with disable_proxy_modes_tracing():
                results = op(*args, **kwargs)
            example = results if isinstance(results, Tensor) else results[0]
            # Drawing the seed for one number would cost as much as drawing the number.
            if not generates(example) or statically_known_true(example.numel() == 1):
                return NotImplemented
            shape = args[sized].shape if isinstance(args[sized], Tensor) else args[sized]
            return function(_Draw(shape, axis_order(example), example.dtype, example.device), *args)

        return decompose

    return {op: guarded(op, *rule) for op, rule in _RULES.items()}


def _seeds(graph: fx.Graph) -> list[fx.Node]:
    draws = graph.find_nodes(op="call_function", target=aten.randint.low)
    return [node for node in draws if node.args == _SEED_ARGUMENTS and fake(node).dtype is torch.int64]


def merge_seeds(graph: fx.Graph) -> None:
    """Draws all the seeds for one device with one op."""
    by_device: dict[torch.device, list[fx.Node]] = {}
    for node in _seeds(graph):
        by_device.setdefault(fake(node).device, []).append(node)
    for nodes in by_device.values():
        if len(nodes) == 1:
            continue
        shape, first = [len(nodes), _SEED_WORDS], nodes[0]
        with graph.inserting_before(first):
            merged = graph.call_function(aten.randint.low, (*_SEED_ARGUMENTS[:2], shape), dict(first.kwargs))
        with fake(first).fake_mode:
            merged.meta["val"] = fake(first).new_empty(shape)
            for number, node in enumerate(nodes):
                with graph.inserting_before(node):
                    seed = graph.call_function(aten.select.int, (merged, 0, number))
                seed.meta["val"] = fake(merged)[number]
                node.replace_all_uses_with(seed)
                graph.erase_node(node)
