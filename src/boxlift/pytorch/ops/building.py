"""What lowering rules build their buffers from: a call's operands, casts, constants and small expressions."""

from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache
from itertools import zip_longest
from typing import Any

import torch
from torch import fx

from boxlift.core.elements import Element
from boxlift.fusion.buffers import Computed, Scalar, View, dense_strides, whole
from boxlift.fusion.expression import Expr, ExprBuilder, Number
from boxlift.fusion.ops import Op
from boxlift.pytorch._compat import outside_tracing
from boxlift.pytorch.dtypes import torch_dtype
from boxlift.target import Target

_FP8_LAST_FINITE = {Element.F8E4M3: 464.0, Element.F8E5M2: 61440 - 2.0**-8}
"""The largest f32 that rounds to a finite value."""


@dataclass(frozen=True)
class Bindings:
    """The view, scalar or size that each node stands for in one call."""

    operands: Mapping[fx.Node, View | Scalar]
    numbers: Mapping[fx.Node, Number]
    target: Target
    """The chip that the call is planned for."""
    shared: dict[Hashable, Any] = field(default_factory=dict)
    """What one rule has built and later ones may use again, such as a sort, under a key of the rules' own."""

    def resolve(self, argument: Any) -> Any:
        """`argument` with views for its tensors and values for its sizes."""
        return fx.node.map_arg(argument, lambda node: self.numbers.get(node, self.operands.get(node)))  # type: ignore[arg-type]


def converted(view: View, element: Element) -> View:
    """`view` cast to `element`: a view of a new buffer with the same axis order, if the types differ."""
    if view.element is element:
        return view
    return whole(cast(f"{view.buffer.name}_{element}", view, element, stride_order(view)))


def computed(
    name: str, function: Callable[..., Expr], views: Sequence[View], order: Sequence[int] | None = None
) -> Computed:
    """The buffer that applies `function` to the broadcast `views`. The first sets the default order."""
    builder, shape = ExprBuilder(), broadcast_shapes([view.shape for view in views])
    value = function(*(builder.operand(position, view.element) for position, view in enumerate(views)))
    operands = tuple(view if view.shape == shape else view.broadcast(shape) for view in views)
    strides = dense_strides(shape, stride_order(operands[0]) if order is None else order)
    return Computed(name, value.element, shape, strides, builder.finish([value]), operands)


def cast(name: str, view: View, element: Element, order: Sequence[int]) -> Computed:
    return computed(name, lambda value: cast_as_eager(value, element), [view], order)


def cast_as_eager(value: Expr, element: Element) -> Expr:
    """The chip's casts to fp8 saturate. Where eager's do not, an overflow gives the next code, inf or NaN."""
    result = value.cast(element)
    if element is value.element or element not in _FP8_LAST_FINITE or _eager_saturates(element):
        return result
    overflows = value.cast(Element.F32).apply(Op.ABSF) > _FP8_LAST_FINITE[element]
    return (result.bitcast(Element.U8) + overflows.cast(Element.U8)).bitcast(element)


@cache
def _eager_saturates(element: Element) -> bool:
    """For e4m3 this depends on torch's release."""
    with outside_tracing():
        return bool(
            torch.tensor(1e6, dtype=torch.float32, device="cpu").to(torch_dtype(element)).float().isfinite()
        )


def constant(name: str, value: Number, element: Element) -> View:
    builder = ExprBuilder()
    return whole(Computed(name, element, (), (), builder.finish([builder.constant(value, element)]), ()))


def stride_order(view: View) -> list[int]:
    return sorted(range(len(view.shape)), key=lambda axis: -view.strides[axis])


def broadcast_shapes(shapes: list[tuple[int, ...]]) -> tuple[int, ...]:
    columns = zip_longest(*(shape[::-1] for shape in shapes), fillvalue=1)
    return tuple(next((size for size in sizes if size != 1), 1) for sizes in columns)[::-1]
