"""The elementwise ATen ops and plain reductions that boxlift generates, by name.

An op that is a single scalar op is named in that op's row in `fusion/ops.py`. Those here are composed.
"""

import math
import operator
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

from boxlift.fusion.expression import Expr
from boxlift.fusion.ops import Op, Promotion
from boxlift.pytorch.ops import numerics, philox

_Function = Callable[..., Expr | int]


@dataclass(frozen=True)
class ElementwiseDefinition:
    """How to build the scalar expression of an elementwise ATen op."""

    promotion: Promotion
    function: _Function
    """Takes the op's arguments in the order of its schema, without those about allocation."""


def _primitive(op: Op) -> Callable[..., Expr]:
    return lambda first, *others: first.apply(op, *others)


_ARITHMETIC: dict[str, _Function] = {
    "abs": numerics.absolute,
    "add": numerics.add,
    "addcdiv": lambda x, a, b, value: x + value * a / b,
    "addcmul": lambda x, a, b, value: numerics.add(x, b, value * a),
    "binary_cross_entropy": numerics.binary_cross_entropy,
    "ceil": partial(numerics.whole_number, rounding=Op.CEIL),
    "celu": lambda x, alpha: numerics.elu(x, alpha, x.like(1), 1 / alpha),
    "deg2rad": lambda x: x * (math.pi / 180),
    "div": numerics.divide,
    "elu": numerics.elu,
    "floor": partial(numerics.whole_number, rounding=Op.FLOOR),
    "floor_divide": numerics.floor_divide,
    "frac": lambda x: x - numerics.whole_number(x, Op.TRUNC),
    "gelu": numerics.gelu,
    "hardsigmoid": lambda x: numerics.clamp(x + 3, 0, 6) / 6,
    "hardswish": lambda x: x * numerics.clamp(x + 3, 0, 6) / 6,
    "leaky_relu": lambda x, slope: (x > 0).select(x, x * slope),
    "lerp": numerics.lerp,
    "logaddexp": numerics.log_add_exp,
    "logit": numerics.logit,
    "mish": numerics.mish,
    "_prelu_kernel": lambda x, slope: (x > 0).select(x, x * slope),
    "rad2deg": lambda x: x * (180 / math.pi),
    "reciprocal": lambda x: 1 / x,
    "relu": lambda x: (x < 0).select(0, x),
    "round": numerics.round_to_decimals,
    "rsub": lambda a, b, alpha: numerics.subtract(b, a, alpha),
    "sgn": numerics.sign,
    "sigmoid": numerics.sigmoid,
    "sign": numerics.sign,
    "silu": numerics.silu,
    "softplus": numerics.softplus,
    "sub": numerics.subtract,
    "threshold": lambda x, threshold, value: (x <= threshold).select(value, x),
    "true_divide": numerics.divide,
    "trunc": partial(numerics.whole_number, rounding=Op.TRUNC),
}

_ROUNDED: dict[str, _Function] = {
    "__lshift__": partial(numerics.shift, Op.SHIFT_LEFT),
    "__rshift__": partial(numerics.shift, Op.SHIFT_RIGHT),
    "bitwise_left_shift": partial(numerics.shift, Op.SHIFT_LEFT),
    "bitwise_right_shift": partial(numerics.shift, Op.SHIFT_RIGHT),
    "clamp": numerics.clamp,
    "fmax": partial(numerics.ignoring_nan, Op.MAXIMUM),
    "fmin": partial(numerics.ignoring_nan, Op.MINIMUM),
    "fmod": numerics.fmod,
    "hardshrink": lambda x, bound: (numerics.absolute(x) <= bound).select(0, x),
    "hardtanh": numerics.clamp,
    "heaviside": lambda x, at_zero: x.equals(0).select(at_zero, (x > 0).cast(x.element)),
    "pow": numerics.power,
    "remainder": numerics.remainder,
    "softshrink": numerics.soft_shrink,
    "xlogy": numerics.xlogy,
}

_COMPARISON: dict[str, _Function] = {
    "ge": operator.ge,
    "gt": operator.gt,
    "isinf": numerics.is_infinite,
    "isnan": numerics.is_nan,
    "isneginf": partial(numerics.is_infinite, sign=-1),
    "isposinf": partial(numerics.is_infinite, sign=+1),
    "signbit": numerics.sign_bit,
}

_LOGICAL: dict[str, _Function] = {
    "logical_and": operator.and_,
    "logical_not": operator.invert,
    "logical_or": operator.or_,
    "logical_xor": operator.xor,
}

_MOVE: dict[str, _Function] = {
    **dict.fromkeys(["_to_copy", "clone", "convert_element_type", "lift_fresh_copy"], lambda x: x),
    **dict.fromkeys(["copy", "fill", "full", "full_like", "new_full", "scalar_tensor"], lambda *xs: xs[-1]),
    **dict.fromkeys(["new_ones", "ones", "ones_like"], lambda *_: 1),
    **dict.fromkeys(["empty_like", "new_empty", "new_zeros", "zero", "zeros", "zeros_like"], lambda *_: 0),
    "bitwise_not": operator.invert,
    "masked_fill": lambda x, mask, value: mask.select(value, x),
    "nan_to_num": numerics.nan_to_num,
    "philox": philox.expression,
    "probability": philox.asserted_probability,
}

DEFINITIONS = {
    name: ElementwiseDefinition(promotion, function)
    for promotion, functions in [
        (Promotion.ARITHMETIC, _ARITHMETIC),
        (Promotion.ROUNDED, _ROUNDED),
        (Promotion.COMPARISON, _COMPARISON),
        (Promotion.LOGICAL, _LOGICAL),
        (Promotion.MOVE, _MOVE),
    ]
    for name, function in functions.items()
} | {
    name: ElementwiseDefinition(op.info.promotion, _primitive(op))
    for op in Op
    if not op.is_reduction
    for name in op.info.aten.split()
}

REDUCTIONS = {name: op for op in Op if op.is_reduction for name in op.info.aten.split()}
