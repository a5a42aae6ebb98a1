"""The rules for the backward of `scaled_dot_product_attention` and of `flex_attention`.

They read the log-sum-exp as PyTorch's forward ops store it, so either side of an op may stay in PyTorch.
What lies around the kernel is ordinary work for the tiled template: delta, zeros, sums over heads and casts.
"""

import math
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import fx

from boxlift.core.elements import Element
from boxlift.fusion.buffers import Derived, OpResult, Reduced, View, dense_strides, whole
from boxlift.fusion.ops import Op
from boxlift.fusion.template_nest import Refused
from boxlift.pytorch.nodes import axis_order, fake, named_arguments, op_name
from boxlift.pytorch.ops.attention import (
    block_mask,
    checked_operands,
    is_mask_conversion,
    mask_of,
    mod_graph,
    require_supported_flex,
    require_supported_sdpa,
    sdpa_problem,
    unless_trivial,
)
from boxlift.pytorch.ops.attention_joint import JointGraph, open_target
from boxlift.pytorch.ops.attention_mods import ModGraph
from boxlift.pytorch.ops.building import Bindings, cast, computed, converted
from boxlift.pytorch.ops.lowerings import element_of
from boxlift.pytorch.ops.tuple_ops import TupleRule, result_number, results_of
from boxlift.target import Target
from boxlift.templates.attention.backward.configs import heads_per_slice
from boxlift.templates.attention.backward.match import DK, DQ, DQ_SUM, DV, AttentionBackward, CapturedGradient
from boxlift.templates.attention.problem import (
    AXES,
    BATCH,
    GRADIENT,
    HEAD,
    QUERY,
    SCORE,
    WIDTH,
    AttentionProblem,
    scores_shape,
)
from boxlift.templates.attention.transfers import loadable, suits_tma

FUSED_BACKWARDS = frozenset(
    [
        "_scaled_dot_product_cudnn_attention_backward",
        "_scaled_dot_product_efficient_attention_backward",
        "_scaled_dot_product_flash_attention_backward",
        "_scaled_dot_product_flash_attention_for_cpu_backward",
        "attention_backward",
    ]
)
_FIRST_CAPTURED_RESULT = 3
"""The results are the gradients of q, k and v, and then those of the mask or of the captured tensors."""
_MASK = "gradient of the mask"


@dataclass(frozen=True)
class _BackwardRule(TupleRule):
    orders: Sequence[Sequence[int]]
    """The axis order of the gradient of each of q, k and v."""
    is_deterministic: bool

    def _op(
        self,
        problem: AttentionProblem,
        out: View,
        grad_out: View,
        log_sum_exp: View,
        target: Target,
        *,
        is_flex: bool,
    ) -> AttentionBackward:
        if not out.shape == grad_out.shape == (*problem.shape[:WIDTH], problem.v.shape[WIDTH]):
            raise Refused(self.name, "the output or its gradient does not have the shape that q and v give")
        grad_out = loadable(converted(grad_out, problem.q.element))
        terms = computed(
            f"{self.name}_terms", lambda a, b: a.cast(Element.F32) * b.cast(Element.F32), [out, grad_out]
        )
        delta = _summed(f"{self.name}_delta", whole(terms), [WIDTH])
        rows = self._per_query(log_sum_exp, problem)
        slice_heads = heads_per_slice(problem, target)
        adds_slices = not self.is_deterministic and slice_heads != problem.group
        return AttentionBackward(problem, grad_out, rows, delta, slice_heads, adds_slices, is_flex)

    def _per_query(self, view: View, problem: AttentionProblem) -> View:
        """A log-sum-exp or its gradient, without the padding that efficient attention gives it."""
        *outer, queries, _ = problem.shape
        if len(view.shape) < WIDTH or list(view.shape[:QUERY]) != outer or view.shape[QUERY] < queries:
            raise Refused(self.name, "its log-sum-exp does not have an element for each query")
        rows = replace(view.take(range(WIDTH)), shape=problem.shape[:WIDTH])
        return converted(rows, Element.F32).unsqueeze(WIDTH)

    def _gradients(self, op: AttentionBackward, k: View, v: View) -> dict[int, Derived]:
        """dq, dk and dv. `k` and `v` are the caller's, which may have a batch of one."""
        q, (q_order, k_order, v_order) = op.problem.q, self.orders
        if self.is_deterministic:
            dq = self._in_order(self._result(op, DQ, q.element, q.shape, q_order), q_order)
        else:
            total = replace(self._result(op, DQ_SUM, Element.F32, q.shape, q_order), is_zeroed=True)
            dq = computed(
                self.name, lambda x: (x * op.problem.scale).cast(q.element), [whole(total)], q_order
            )
        return {0: dq, 1: self._of_keys(op, DK, k, k_order), 2: self._of_keys(op, DV, v, v_order)}

    def _of_keys(self, op: AttentionBackward, role: str, operand: View, order: Sequence[int]) -> Derived:
        """Where several blocks have a part of an element, those are f32, and their sum is rounded once."""
        batches = op.problem.shape[BATCH]
        slices = 1 if op.adds_slices else op.problem.group // op.slice_heads
        shape = (batches, operand.shape[HEAD] * slices, *operand.shape[QUERY:])
        if shape == operand.shape and not op.adds_slices:
            return self._in_order(self._result(op, role, operand.element, shape, order), order)
        result = replace(self._result(op, role, Element.F32, shape, order), is_zeroed=op.adds_slices)
        parts = whole(result).split(HEAD, slices)
        total = _summed(
            self.name, parts, [HEAD + 1, BATCH] if operand.shape[BATCH] != batches else [HEAD + 1]
        )
        kept = [axis for axis in range(len(total.shape)) if axis != HEAD + 1]
        return cast(self.name, total.take(kept), operand.element, order)

    def _result(
        self, op: AttentionBackward, role: str, element: Element, shape: tuple[int, ...], order: Sequence[int]
    ) -> OpResult:
        """A result in this axis order if TMA can store that, and otherwise a contiguous one."""
        result = OpResult(self.name, element, shape, dense_strides(shape, order), op, role)
        is_stored = suits_tma(whole(result), is_store=True)
        return result if is_stored else replace(result, strides=dense_strides(shape, AXES))

    def _in_order(self, result: OpResult, order: Sequence[int]) -> Derived:
        is_ordered = result.strides == dense_strides(result.shape, order)
        return result if is_ordered else cast(self.name, whole(result), result.element, order)


@dataclass(frozen=True)
class AttentionBackwardRule(_BackwardRule):
    op: str
    arguments: Mapping[str, Any]
    has_mask_gradient: bool

    @property
    def computed(self) -> Collection[int]:
        return range(_FIRST_CAPTURED_RESULT + self.has_mask_gradient)

    def inlines(self, operand: fx.Node) -> bool:
        return is_mask_conversion(operand, self.arguments)

    def build(self, bindings: Bindings) -> Mapping[int, Derived]:
        # Efficient attention spells the first with an underscore.
        arguments = {name.rstrip("_"): bindings.resolve(value) for name, value in self.arguments.items()}
        problem = sdpa_problem(self.op, arguments, self.name)
        out, grad_out, log_sum_exp = (arguments[name] for name in ("out", "grad_out", "logsumexp"))
        op = self._op(problem, out, grad_out, log_sum_exp, bindings.target, is_flex=False)
        if not self.has_mask_gradient:
            return self._gradients(op, arguments["key"], arguments["value"])
        mask, shape = mask_of(arguments), problem.shape
        if mask.shape != shape or problem.score_mod is None:
            raise Refused(
                self.name, "a mask with a gradient must be additive and have the shape of the scores"
            )
        op = replace(op, captured=(CapturedGradient(_MASK, open_target(shape, mask.element)),))
        # The kernel never visits the tiles that a causal mask hides.
        strides, is_zeroed = dense_strides(shape, AXES), problem.causal is not None
        gradient = OpResult(self.name, mask.element, shape, strides, op, _MASK, is_zeroed)
        return self._gradients(op, arguments["key"], arguments["value"]) | {_FIRST_CAPTURED_RESULT: gradient}


@dataclass(frozen=True)
class FlexAttentionBackwardRule(_BackwardRule):
    tensors: Sequence[fx.Node | None]
    """q, k, v, the output, the log-sum-exp, and the gradients of the last two, if they have any."""
    scale: float
    block_mask: Sequence[Any]
    joint: JointGraph
    mask_mod: ModGraph
    captured: Sequence[Sequence[Any]]
    """What each of the two mods captures."""

    @property
    def is_optional(self) -> bool:
        return False

    @property
    def takes_host_scalars(self) -> bool:
        return True

    @property
    def computed(self) -> Collection[int]:
        return [*range(_FIRST_CAPTURED_RESULT), *(_FIRST_CAPTURED_RESULT + i for i in self.joint.wanted)]

    def build(self, bindings: Bindings) -> Mapping[int, Derived]:
        given_q, given_k, given_v, out, log_sum_exp, grad_out, grad_rows = bindings.resolve(self.tensors)
        q, k, v = checked_operands(self.name, given_q, given_k, given_v)
        for_score, for_mask = ([bindings.operands[node] for node in nodes] for nodes in self.captured)
        shape, lists = scores_shape(q, k), bindings.resolve(self.block_mask)
        score_mod, captured = self.joint.bind(for_score, shape, self.name)
        if self.is_deterministic and not self.joint.adds_once(captured):
            reason = "deterministic algorithms are on, and several scores add to a captured tensor's gradient"
            raise Refused(self.name, reason)
        mods = (
            unless_trivial(score_mod),
            unless_trivial(self.mask_mod.bind(for_mask, shape)),
        )
        blocks = block_mask(lists, shape, by_keys=True, name=self.name)
        problem = AttentionProblem(q, k, v, self.scale, None, *mods, blocks)
        if grad_out is None:
            grad_out = whole(computed(f"{self.name}_zeros", lambda x: x.like(0), [out]))
        op = self._op(problem, out, grad_out, log_sum_exp, bindings.target, is_flex=True)
        op = replace(op, captured=tuple(captured))
        if grad_rows is not None:
            operands = op.delta, self._per_query(grad_rows, problem)
            delta = computed(f"{self.name}_delta", lambda total, grad: total - grad / math.log(2), operands)
            op = replace(op, delta=whole(delta))
        if self.is_deterministic:
            op = replace(op, blocks_by_queries=block_mask(lists, shape, name=self.name))
        results = self._gradients(op, given_k, given_v)
        for position in self.joint.wanted:
            table = for_score[position]
            assert isinstance(table, View)
            order = range(len(table.shape))
            strides, role = dense_strides(table.shape, order), self.joint.role(position)
            total = OpResult(self.name, Element.F32, table.shape, strides, op, role, is_zeroed=True)
            results[_FIRST_CAPTURED_RESULT + position] = (
                total if table.element is Element.F32 else cast(self.name, whole(total), table.element, order)
            )
        return results


def attention_backward_rule(node: fx.Node) -> AttentionBackwardRule:
    """The rule for one of `FUSED_BACKWARDS`. Raises `UnsupportedError` if the op has to stay in PyTorch."""
    arguments = named_arguments(node)
    require_supported_sdpa(arguments)
    names = "grad_out", "grad_out_", "query", "key", "value", "out", "logsumexp", "attn_mask", "attn_bias"
    for name in filter(arguments.get, names):
        element_of(arguments[name])
    kept = {name: value for name, value in arguments.items() if name in (*names, "is_causal", "scale")}
    has_mask_gradient = any(each is not None for each in fake(node)[_FIRST_CAPTURED_RESULT:])
    return AttentionBackwardRule(*_common(node), op_name(node) or "", kept, has_mask_gradient)


def flex_attention_backward_rule(node: fx.Node) -> FlexAttentionBackwardRule:
    """The rule for the higher-order op. Raises `UnsupportedError` if it has to stay in PyTorch."""
    args: Sequence[Any] = node.args
    *tensors, score_mod, joint, blocks, scale, _, for_score, for_mask = args
    require_supported_flex(node, scale)
    numbers = (result_number(result) - _FIRST_CAPTURED_RESULT for result in results_of(node))
    graphs = mod_graph(score_mod, (SCORE, *AXES)), mod_graph(joint, (SCORE, *AXES, GRADIENT))
    derivatives = JointGraph(*graphs, sorted({number for number in numbers if number >= 0}))
    mask_mod = mod_graph(blocks[-1], AXES).check()
    return FlexAttentionBackwardRule(
        *_common(node), tensors, scale, blocks, derivatives, mask_mod, (for_score, for_mask)
    )


def _common(node: fx.Node) -> tuple[str, list[tuple[int, ...]], bool]:
    orders = [axis_order(each) for each in fake(node)[:_FIRST_CAPTURED_RESULT]]
    return node.name, orders, torch.are_deterministic_algorithms_enabled()


def _summed(name: str, view: View, axes: Collection[int]) -> View:
    """The sums along these axes, which stay with extent 1."""
    shape = tuple(1 if axis in axes else size for axis, size in enumerate(view.shape))
    if shape == view.shape:
        return view
    return whole(Reduced(name, view.element, shape, dense_strides(shape, range(len(shape))), Op.SUM_OF, view))
