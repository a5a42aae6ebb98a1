"""The rules for `scaled_dot_product_attention` and `flex_attention`.

By the time a backend sees the first, PyTorch has picked one of its fused kernels for it. That op stays in
the graph, so a call that boxlift declines runs exactly what eager would.
"""

import math
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import fx

from boxlift.core.elements import Element
from boxlift.core.errors import UnsupportedError
from boxlift.core.integers import ceil_div
from boxlift.fusion.buffers import (
    Computed,
    Derived,
    InsertedSlice,
    OpResult,
    SliceInsertion,
    View,
    dense_strides,
    whole,
)
from boxlift.fusion.ops import Op
from boxlift.fusion.template_nest import Refused
from boxlift.pytorch.nodes import axis_order, fake, fake_tensors, final_users, named_arguments, op_name, root
from boxlift.pytorch.ops.attention_mods import ModGraph, mods_of_mask
from boxlift.pytorch.ops.building import Bindings, cast, constant
from boxlift.pytorch.ops.lowerings import element_of
from boxlift.pytorch.ops.tuple_ops import TupleRule
from boxlift.templates.attention.match import LOG_SUM_EXP, MAX_SCORE, OUT, Attention
from boxlift.templates.attention.problem import (
    AXES,
    BATCH,
    HEAD,
    HEAD_SIZE_STEP,
    KEY,
    MAX_HEAD_SIZE,
    POSITION,
    QUERY,
    SCORE,
    WIDTH,
    AttentionProblem,
    BlockList,
    BlockMask,
    Causal,
    Mod,
    scores_shape,
)
from boxlift.templates.attention.transfers import loadable
from boxlift.templates.template import MAX_EXTENT

FUSED_ATTENTIONS = frozenset(
    [
        "_scaled_dot_product_cudnn_attention",
        "_scaled_dot_product_efficient_attention",
        "_scaled_dot_product_flash_attention",
        "_scaled_dot_product_flash_attention_for_cpu",
        "attention",
    ]
)
"""The last is boxlift's own, for the calls for which PyTorch has no fused kernel."""
WHOLE_BLOCK = 1 << 30
"""The block size of the mask that `flex_attention` makes up when it is given none."""
_ROLES = OUT, LOG_SUM_EXP, MAX_SCORE
_SHARED_ARGUMENTS = "key", "value"
_MASK_ARGUMENTS = "attn_mask", "attn_bias"
_EFFICIENT_PADDING = 32
_BY_QUERIES, _BY_KEYS = slice(2, 6), slice(6, 10)
"""Where a block mask's tuple has the counts and the indices of the partial and of the full blocks."""


@dataclass(frozen=True)
class _ForwardRule(TupleRule):
    results: Sequence[torch.Tensor]
    """The fake results that it computes."""

    @property
    def computed(self) -> Collection[int]:
        return range(len(self.results))

    def _buffers(self, op: Attention) -> dict[int, Derived]:
        q, v = op.problem.q, op.problem.v
        buffers: dict[int, Derived] = {}
        for number, (role, traced) in enumerate(zip(_ROLES, self.results, strict=False)):
            shape = (*q.shape[:WIDTH], v.shape[WIDTH]) if role == OUT else q.shape[:WIDTH]
            order = [axis for axis in axis_order(traced) if axis < len(shape)]
            element = q.element if role == OUT else Element.F32
            buffers[number] = OpResult(self.name, element, shape, dense_strides(shape, order), op, role)
        return buffers


@dataclass(frozen=True)
class AttentionRule(_ForwardRule):
    op: str
    arguments: Mapping[str, Any]

    def inlines(self, operand: fx.Node) -> bool:
        shared = (root(self.arguments[name]) for name in _SHARED_ARGUMENTS)
        is_copy = op_name(operand) == "clone" and operand in shared and len(final_users(operand)) == 1
        return is_copy or is_mask_conversion(operand, self.arguments)

    def build(self, bindings: Bindings) -> Mapping[int, Derived]:
        arguments = {name: bindings.resolve(value) for name, value in self.arguments.items()}
        k, v = (_before_repeating(arguments[name]) for name in _SHARED_ARGUMENTS)
        if k and v and k.shape[HEAD] == v.shape[HEAD]:
            arguments |= zip(_SHARED_ARGUMENTS, (k, v), strict=True)
        buffers = self._buffers(Attention(sdpa_problem(self.op, arguments, self.name), is_flex=False))
        if len(buffers) > 1:
            buffers[1] = self._as_pytorch_stores(buffers[1])
        return buffers

    def _as_pytorch_stores(self, log_sum_exp: Derived) -> Derived:
        """cuDNN's log-sum-exp may have a fourth axis, and that of efficient attention is padded."""
        shape, name = log_sum_exp.shape, self.name
        if self.results[1].dim() > len(shape):
            return cast(name, whole(log_sum_exp).unsqueeze(len(shape)), Element.F32, AXES)
        if "efficient" not in self.op or not shape[QUERY] % _EFFICIENT_PADDING:
            return log_sum_exp
        padded = (*shape[:QUERY], ceil_div(shape[QUERY], _EFFICIENT_PADDING) * _EFFICIENT_PADDING)
        parts = constant(name, math.inf, Element.F32).broadcast(padded), whole(log_sum_exp)
        slices = tuple(InsertedSlice(part, (0, 0, 0), (1, 1, 1)) for part in parts)
        return SliceInsertion(name, Element.F32, padded, dense_strides(padded, range(len(padded))), slices)


@dataclass(frozen=True)
class FlexAttentionRule(_ForwardRule):
    operands: Sequence[fx.Node]
    """q, k and v."""
    scale: float
    block_mask: Sequence[Any]
    score_mod: ModGraph
    mask_mod: ModGraph
    captured: Sequence[Sequence[Any]]
    """What each of the two mods captures."""

    @property
    def is_optional(self) -> bool:
        return False

    @property
    def takes_host_scalars(self) -> bool:
        return True

    def build(self, bindings: Bindings) -> Mapping[int, Derived]:
        q, k, v = checked_operands(self.name, *bindings.resolve(self.operands))
        shape, (for_score, for_mask) = scores_shape(q, k), self.captured
        score_mod = self.score_mod.bind([bindings.operands[node] for node in for_score], shape)
        mask_mod = self.mask_mod.bind([bindings.operands[node] for node in for_mask], shape)
        blocks = block_mask(bindings.resolve(self.block_mask), shape, name=self.name)
        mods = unless_trivial(score_mod), unless_trivial(mask_mod)
        return self._buffers(
            Attention(AttentionProblem(q, k, v, self.scale, None, *mods, blocks), is_flex=True)
        )


def attention_rule(node: fx.Node) -> AttentionRule:
    """The rule for one of `FUSED_ATTENTIONS`. Raises `UnsupportedError` if the op has to stay in PyTorch."""
    arguments = named_arguments(node)
    require_supported_sdpa(arguments)
    if arguments.get("return_debug_mask"):
        raise UnsupportedError("it returns the attention weights")
    for source in node.all_input_nodes:
        element_of(source)
    results = fake(node)[: 2 if arguments.get("compute_log_sumexp", True) else 1]
    return AttentionRule(node.name, results, op_name(node) or "", arguments)


def flex_attention_rule(node: fx.Node) -> FlexAttentionRule:
    """The rule for the higher-order op. Raises `UnsupportedError` if it has to stay in PyTorch."""
    args: Sequence[Any] = node.args
    q, k, v, score_mod, blocks, scale, _, *captured = args
    require_supported_flex(node, scale)
    mods = mod_graph(score_mod, (SCORE, *AXES)).check(), mod_graph(blocks[-1], AXES).check()
    return FlexAttentionRule(node.name, fake(node), (q, k, v), scale, blocks, *mods, captured)


def mod_graph(attribute: fx.Node, leading: Sequence[int]) -> ModGraph:
    """The graph that a `get_attr` node names."""
    assert attribute.graph.owning_module is not None
    module = attribute.graph.owning_module.get_submodule(str(attribute.target))
    assert isinstance(module, fx.GraphModule)
    return ModGraph(module, leading)


def require_supported_sdpa(arguments: Mapping[str, Any]) -> None:
    """Raises `UnsupportedError` unless the kernels take these arguments of a fused op or of its backward."""
    _require_supported([arguments[name] for name in ("query", "key", "value")], arguments["scale"])
    if arguments["dropout_p"]:
        raise UnsupportedError("the attention kernel has no dropout")


def require_supported_flex(node: fx.Node, scale: Any) -> None:
    """The same for flex_attention's higher-order ops, whose first arguments are q, k and v."""
    _require_supported(node.args[:3], scale)
    for source in node.all_input_nodes:
        if source.op != "get_attr" or fake_tensors(source):
            element_of(source)


def _require_supported(operands: Sequence[Any], scale: Any) -> None:
    elements = {element_of(node) for node in operands}
    if elements not in ({Element.F16}, {Element.BF16}):
        found = " and ".join(sorted({str(fake(node).dtype) for node in operands}))
        raise UnsupportedError(f"the attention kernel takes either f16 or bf16, not {found}")
    if any(fake(node).dim() != len(AXES) for node in operands):
        raise UnsupportedError("its operands do not have four axes")
    if isinstance(scale, fx.Node):
        raise UnsupportedError("its scale changes between calls")


def checked_operands(name: str, q: View, k: View, v: View) -> tuple[View, View, View]:
    """q, k and v as an `AttentionProblem` holds them. Raises `Refused` for sizes that no kernel takes."""
    if any(size == 0 for view in (q, k, v) for size in view.shape):
        raise Refused(name, "it is empty")
    for width in q.shape[WIDTH], v.shape[WIDTH]:
        if width > MAX_HEAD_SIZE or width % HEAD_SIZE_STEP:
            sizes = f"up to {MAX_HEAD_SIZE} in steps of {HEAD_SIZE_STEP}"
            raise Refused(name, f"the attention kernel takes head sizes {sizes}, not {int(width)}")
    if k.shape[HEAD:WIDTH] != v.shape[HEAD:WIDTH] or q.shape[HEAD] % k.shape[HEAD]:
        raise Refused(
            name, "k and v differ in their heads or length, or their heads do not divide those of q"
        )
    if k.shape[WIDTH] != q.shape[WIDTH] or any(
        each.shape[BATCH] not in (1, q.shape[BATCH]) for each in (k, v)
    ):
        raise Refused(name, "q, k and v differ in their batch or head size")
    if math.prod(q.shape[:WIDTH]) > MAX_EXTENT or k.shape[POSITION] > MAX_EXTENT // 2:
        raise Refused(name, "it has too many queries or keys for 32-bit coordinates")
    k, v = (loadable(each).broadcast((q.shape[BATCH], *each.shape[HEAD:])) for each in (k, v))
    return loadable(q), k, v


def sdpa_problem(op: str, arguments: Mapping[str, Any], name: str) -> AttentionProblem:
    """The problem of a fused op or of its backward, whose resolved `arguments` are given by name."""
    q, k, v = checked_operands(name, arguments["query"], arguments["key"], arguments["value"])
    scale = int(q.shape[WIDTH]) ** -0.5 if arguments["scale"] is None else arguments["scale"]
    problem = AttentionProblem(q, k, v, scale)
    if arguments["is_causal"]:
        # FlashAttention-2 alone aligns the last query with the last key.
        is_flash = "flash" in op and "cpu" not in op
        problem = replace(problem, causal=Causal.BOTTOM_RIGHT if is_flash else Causal.TOP_LEFT)
    if mask := mask_of(arguments):
        pairs = zip(mask.shape[::-1], problem.shape[::-1], strict=False)
        if len(mask.shape) > len(AXES) or any(size not in (1, extent) for size, extent in pairs):
            raise Refused(name, "its mask does not broadcast to the scores")
        score_mod, mask_mod = mods_of_mask(mask.broadcast(problem.shape))
        problem = replace(problem, score_mod=score_mod, mask_mod=mask_mod)
    return problem


def is_mask_conversion(node: fx.Node, arguments: Mapping[str, Any]) -> bool:
    """Whether the node is how PyTorch makes a fused op's mask from the caller's: additive, and aligned."""
    mask = mask_of(arguments)
    return mask is not None and node is root(mask) and op_name(node) in ("where", "constant_pad_nd")


def block_mask(
    given: Sequence[Any], shape: tuple[int, ...], *, by_keys: bool = False, name: str
) -> BlockMask | None:
    """A resolved block mask, for scores of this shape. With `by_keys` its rows are the blocks of keys."""
    queries, keys = map(int, given[-3:-1])
    if queries == keys == WHOLE_BLOCK:
        return None
    rows = ceil_div(shape[KEY], keys) if by_keys else ceil_div(shape[QUERY], queries)

    def listed(counts: View | None, indices: View | None) -> BlockList | None:
        if counts is None or indices is None:
            return None
        views = []
        for view, rank in (counts, len(AXES) - 1), (indices, len(AXES)):
            view = view.broadcast((*[1] * (rank - len(view.shape)), *view.shape))
            if view.shape[QUERY] < rows or any(view.shape[a] not in (1, shape[a]) for a in (BATCH, HEAD)):
                raise Refused(name, "its block mask was made for another batch size, head count or length")
            views.append(view.broadcast((*shape[:QUERY], *view.shape[QUERY:])))
        return BlockList(*views)

    lists = given[_BY_KEYS if by_keys else _BY_QUERIES]
    if (partial := listed(*lists[:2])) is None:
        raise Refused(name, "its block mask lacks the lists of blocks")
    return BlockMask(queries, keys, partial, listed(*lists[2:]))


def unless_trivial(mod: Mod) -> Mod | None:
    """None for a mod that leaves the score and its gradient as they are, or that masks nothing."""
    node, *derivatives = (mod.expression.nodes[each] for each in mod.expression.results)
    if len(derivatives) > 1 or any(each.op is not Op.CONSTANT or each.constant != 1 for each in derivatives):
        return mod
    if node.op is Op.CONSTANT:
        return None if node.constant is True else mod
    return None if node.op is Op.OPERAND and node.literal == SCORE else mod


def _before_repeating(view: View) -> View | None:
    """The heads of k or v of which `view` is a copy with each repeated, as many models make for a group."""
    copy = view.buffer
    if not isinstance(copy, Computed) or [node.op for node in copy.expression.nodes] != [Op.OPERAND]:
        return None
    (source,) = copy.operands
    if not isinstance(source, View) or len(copy.shape) != len(AXES) + 1 or source.strides[HEAD + 1]:
        return None
    if view.shape != (copy.shape[BATCH], copy.shape[HEAD] * copy.shape[HEAD + 1], *copy.shape[HEAD + 2 :]):
        return None
    if source.element is not view.element or not view.split(HEAD, copy.shape[HEAD + 1]).coincides(
        whole(copy)
    ):
        return None
    return source.take([axis for axis in range(len(copy.shape)) if axis != HEAD + 1])


def mask_of(arguments: Mapping[str, Any]) -> Any:
    return next((arguments[name] for name in _MASK_ARGUMENTS if name in arguments), None)
