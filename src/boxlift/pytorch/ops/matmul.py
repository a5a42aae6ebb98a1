"""The rules for matmuls: `mm`, `bmm`, `mv` and their `add` forms, `_scaled_mm` and `_grouped_mm`.

`linear`, `matmul` and `einsum` become the first of these.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import fx
from torch.nn.functional import ScalingType, SwizzleType

from boxlift.core.elements import Element
from boxlift.core.errors import UnsupportedError
from boxlift.core.integers import ceil_div
from boxlift.fusion.buffers import Computed, Derived, View, dense_strides, whole
from boxlift.fusion.expression import Expr, ExprBuilder
from boxlift.fusion.ops import Op
from boxlift.fusion.template_nest import Refused
from boxlift.pytorch.dtypes import FP8_DTYPES
from boxlift.pytorch.nodes import example_size, fake, named_arguments, op_name
from boxlift.pytorch.ops.building import Bindings, cast_as_eager
from boxlift.templates.matmul.form import SCALE_BLOCK, BlockScale, Groups, MatmulForm, Ragged
from boxlift.templates.matmul.match import MatmulSums

MATMULS = frozenset(["addmm", "addmv", "baddbmm", "bmm", "mm", "mv"])
SCALED_AND_GROUPED = frozenset(["_grouped_mm", "_scaled_mm", "_scaled_mm_v2"])
"""Their sizes depend on each other, so they are not tried in eager on tiny tensors. Tracing checks them."""

_RECIPES = {
    getattr(ScalingType, name).value: name
    for name in ("TensorWise", "RowWise", "BlockWise1x128", "BlockWise128x128")
}


@dataclass(frozen=True)
class MatmulRule(ABC):
    """`a @ b`, summed in f32, and whatever the op does to that before it is rounded."""

    name: str
    element: Element
    order: tuple[int, ...]
    a: fx.Node
    b: fx.Node
    bias: fx.Node | None

    @property
    def others(self) -> tuple[fx.Node, ...]:
        """The tensors that it reads besides the two that it multiplies."""
        return () if self.bias is None else (self.bias,)

    @abstractmethod
    def build(self, bindings: Bindings) -> Derived: ...

    def _result(self, function: Callable[..., Expr], sums: View, operands: Sequence[View] = ()) -> Computed:
        """The op's buffer: `function` of the sums and of the broadcast `operands`, all in f32."""
        builder, shape = ExprBuilder(), sums.shape
        views = sums, *(view.broadcast(shape) for view in operands)
        value = function(
            *(builder.operand(i, view.element).cast(Element.F32) for i, view in enumerate(views))
        )
        expression = builder.finish([cast_as_eager(value, self.element)])
        return Computed(self.name, self.element, shape, dense_strides(shape, self.order), expression, views)

    def _sums(self, a: View, b: View, form: MatmulForm) -> View:
        """`a @ b` in f32. With a K of 1 it is an outer product, which needs no reduction."""
        shape = (*a.shape[:-1], b.shape[-1])
        *batch, m, n = range(len(shape))
        every = (*shape, a.shape[-1])
        if not all(every):
            raise Refused(self.name, "it is empty")
        spread = a.unsqueeze(n, shape[n]), b.take([*batch, n, m]).unsqueeze(m, shape[m])
        builder = ExprBuilder()
        first, second = (builder.operand(i, view.element).cast(Element.F32) for i, view in enumerate(spread))
        strides = dense_strides(every, range(len(every)))
        terms = whole(
            Computed(self.name, Element.F32, every, strides, builder.finish([first * second]), spread)
        )
        if form.views:
            form = replace(form, shape=every[-3:])
        if every[-1] > 1:
            sizes = (*shape, 1)
            strides = dense_strides(sizes, range(len(sizes)))
            terms = whole(MatmulSums(self.name, Element.F32, sizes, strides, Op.SUM_OF, terms, form))
        elif form.views:
            raise Refused(self.name, "it has scales or groups, and a K of 1")
        return terms.take(range(len(shape)))


@dataclass(frozen=True)
class _PlainRule(MatmulRule):
    """`alpha * (a @ b) + beta * bias`."""

    alpha: float = 1
    beta: float = 1

    def build(self, bindings: Bindings) -> Derived:
        a, b = bindings.resolve((self.a, self.b))
        is_vector = len(b.shape) == 1
        sums = self._sums(a, b.unsqueeze(1) if is_vector else b, MatmulForm())

        def finish(total: Expr, bias: Expr | None = None) -> Expr:
            total = total if self.alpha == 1 else total * self.alpha
            return total if bias is None else total + (bias if self.beta == 1 else bias * self.beta)

        return self._result(finish, sums.take([0]) if is_vector else sums, bindings.resolve(self.others))


@dataclass(frozen=True)
class _ScaledRule(MatmulRule):
    """`((a * scales[0]) @ (b * scales[1]) + bias) / result_scale`, for fp8 operands."""

    scales: tuple[fx.Node, fx.Node]
    recipes: tuple[str, ...]
    """The name of each scale's `ScalingType`. `_scaled_mm` has none, and goes by their shapes."""
    result_scale: fx.Node | None
    promotes: bool

    @property
    def others(self) -> tuple[fx.Node, ...]:
        return *self.scales, *super().others, *([self.result_scale] if self.result_scale else [])

    def build(self, bindings: Bindings) -> Derived:
        a, b = bindings.resolve((self.a, self.b))
        sizes, views = (a.shape[0], b.shape[1]), bindings.resolve(self.scales)
        scales = [self._oriented(side, views[side], sizes[side]) for side in (0, 1)]
        if all(scale.extent == 1 and scale.view.shape[1] == 1 for scale in scales):
            # What is the same all along K can be applied to the finished sums.
            form, factors = MatmulForm(self.promotes), [scales[0].view, scales[1].view.take([1, 0])]
        else:
            form, factors = MatmulForm(promotes=True, scales=tuple(scales)), []
        blocks = ceil_div(a.shape[1], SCALE_BLOCK) if form.scales else 1
        for scale, size in zip(scales, sizes, strict=True):
            lines, depth = scale.view.shape
            if lines < ceil_div(size, scale.extent) or depth < blocks:
                raise Refused(self.name, "a scale has too few elements")
        bias = [_flat(bindings.resolve(self.bias))] if self.bias else []
        divisor = [_flat(bindings.resolve(self.result_scale))] if self.result_scale else []

        def finish(total: Expr, *operands: Expr) -> Expr:
            for factor in operands[: len(factors)]:
                total *= factor
            total = total + operands[len(factors)] if bias else total
            return total * (1 / operands[-1]) if divisor else total

        return self._result(finish, self._sums(a, b, form), [*factors, *bias, *divisor])

    def _oriented(self, side: int, view: View, size: int) -> BlockScale:
        """The scales of A (side 0) or B, whose M or N is `size`, with that axis first and K second."""
        if all(extent == 1 for extent in view.shape) and "Block" not in "".join(self.recipes):
            return BlockScale(_flat(view).broadcast((size,)).unsqueeze(1), 1)
        if not self.recipes:
            view = view.take([side, 1 - side])
            return BlockScale(view, 1 if view.shape[0] == size else SCALE_BLOCK)
        if self.recipes[side] == "RowWise":
            return BlockScale(_flat(view).unsqueeze(1), 1)
        is_square = self.recipes[side] == "BlockWise128x128"
        return BlockScale(view.take([1, 0]), SCALE_BLOCK) if is_square else BlockScale(view, 1)


def _flat(vector: View) -> View:
    """A view that is longer than 1 on at most one axis, with only that axis."""
    padded = vector.unsqueeze(0)
    return padded.take([axis for axis, size in enumerate(padded.shape) if size != 1] or [0])


@dataclass(frozen=True)
class _GroupedRule(MatmulRule):
    """`offsets` cuts a 2-D operand into groups: along M or N beside a 3-D operand, and otherwise along K."""

    offsets: fx.Node

    @property
    def others(self) -> tuple[fx.Node, ...]:
        return (self.offsets,)

    def build(self, bindings: Bindings) -> Derived:
        a, b, ends = bindings.resolve((self.a, self.b, self.offsets))
        if not ends.shape[0]:
            raise Refused(self.name, "it is empty")
        if a.shape[-1] != b.shape[-2]:
            raise Refused(self.name, "its operands differ in K")
        if len(a.shape) == len(b.shape):
            groups = Groups(Ragged.K, ends)
            a, b = (view.unsqueeze(0, ends.shape[0]) for view in (a, b))
        elif len(b.shape) == 3:
            groups, b = Groups(Ragged.M, ends, (b,)), b.take([1, 2])
        else:
            groups, a = Groups(Ragged.N, ends, (a,)), a.take([1, 2])
        return self._result(lambda total: total, self._sums(a, b, MatmulForm(groups=groups)))


def multiplied(node: fx.Node) -> list[fx.Node]:
    """A matmul's A and B. For any other op the list is empty."""
    tensors, name = [value for value in node.args if isinstance(value, fx.Node)], op_name(node)
    return tensors[:2] if name in SCALED_AND_GROUPED else tensors[-2:] if name in MATMULS else []


def matmul_rule(node: fx.Node, element: Element, order: tuple[int, ...]) -> MatmulRule:
    """The rule for a node in `MATMULS` or `SCALED_AND_GROUPED`.

    Raises `UnsupportedError` for types that the kernel lacks.
    """
    arguments, name = named_arguments(node), op_name(node)
    if name == "_grouped_mm":
        return _grouped_rule(node, element, order, arguments)
    if name in SCALED_AND_GROUPED:
        return _scaled_rule(node, element, order, arguments)
    *bias, a, b = (value for value in node.args if isinstance(value, fx.Node))
    alpha, beta = arguments.get("alpha", 1), arguments.get("beta", 1)
    dtype = fake(a).dtype
    if dtype == torch.float32:
        if fake(b).dim() == 1:
            raise UnsupportedError("f32 runs as tf32, which boxlift keeps for matmuls of two matrices")
        if torch.backends.cuda.matmul.fp32_precision != "tf32":
            raise UnsupportedError('f32 runs as tf32, which needs torch.set_float32_matmul_precision("high")')
    elif dtype not in (torch.float16, torch.bfloat16):
        raise UnsupportedError(f"the matmul kernel takes f16, bf16 and f32, not {dtype}")
    if fake(b).dtype != dtype or not all(isinstance(number, int | float) for number in (alpha, beta)):
        raise UnsupportedError("its operands differ in type, or its alpha or beta is no constant real number")
    # With a beta of 0 the bias is not read, so a NaN in it does not spread.
    return _PlainRule(node.name, element, order, a, b, bias[0] if bias and beta else None, alpha, beta)


def _grouped_rule(
    node: fx.Node, element: Element, order: tuple[int, ...], arguments: Mapping[str, Any]
) -> MatmulRule:
    a, b, offsets, result = arguments["self"], arguments["mat2"], arguments["offs"], fake(node)
    if {fake(a).dtype, fake(b).dtype, result.dtype} not in ({torch.bfloat16}, {torch.float16}):
        raise UnsupportedError("the grouped matmul kernel takes f16 or bf16 throughout")
    if arguments["bias"] is not None:
        raise UnsupportedError("eager has no bias for a grouped matmul")
    if example_size(result.stride(-2)) > max(example_size(result.shape[-1]), 1):
        raise UnsupportedError("the rows of its result are padded to 16 bytes")
    if offsets is None:
        return _PlainRule(node.name, element, order, a, b, None)
    return _GroupedRule(node.name, element, order, a, b, None, offsets)


def _scaled_rule(
    node: fx.Node, element: Element, order: tuple[int, ...], arguments: Mapping[str, Any]
) -> MatmulRule:
    a, b, bias, result = arguments["self"], arguments["mat2"], arguments["bias"], fake(node)
    scales = arguments["scale_a"], arguments["scale_b"]
    recipes: tuple[str, ...] = ()
    if "recipe_a" in arguments:
        given = [*arguments["recipe_a"], *arguments["recipe_b"]]
        swizzles = {*arguments["swizzle_a"], *arguments["swizzle_b"]} - {SwizzleType.NO_SWIZZLE.value}
        if len(given) != 2 or not set(given) <= _RECIPES.keys() or swizzles or arguments["contraction_dim"]:
            raise UnsupportedError(f"the fp8 kernel takes one plain scale of {', '.join(_RECIPES.values())}")
        scales, recipes = (scales[0][0], scales[1][0]), tuple(_RECIPES[each] for each in given)
    if not {fake(a).dtype, fake(b).dtype} <= FP8_DTYPES or any(
        fake(s).dtype != torch.float32 for s in scales
    ):
        raise UnsupportedError("the fp8 kernel takes e4m3 or e5m2, with scales in f32")
    if not result.is_cpu and fake(a).dtype == fake(b).dtype == torch.float8_e5m2:
        raise UnsupportedError("eager on a GPU does not multiply two e5m2 matrices")
    if not result.dtype.is_floating_point or result.dtype == torch.float64:
        raise UnsupportedError(f"the fp8 kernel does not give {result.dtype}")
    if bias is not None and not _is_vector(fake(bias), result.shape[1]):
        raise UnsupportedError("its bias is no vector with an element for each column")
    result_scale = arguments.get("scale_result")
    if result_scale is not None and not (_is_vector(fake(result_scale), 1) and result.is_cpu):
        raise UnsupportedError("boxlift knows `scale_result` only as the CPU has it: one number, a divisor")
    result_scale = result_scale if result.dtype in FP8_DTYPES else None
    promotes = not arguments["use_fast_accum"]
    return _ScaledRule(node.name, element, order, a, b, bias, scales, recipes, result_scale, promotes)


def _is_vector(tensor: torch.Tensor, length: int | torch.SymInt) -> bool:
    """Whether one axis of a fake tensor has this length, and every other has 1."""
    sizes = sorted([1, *map(example_size, tensor.shape)])
    return sizes[-1] == example_size(length) == math.prod(sizes)
