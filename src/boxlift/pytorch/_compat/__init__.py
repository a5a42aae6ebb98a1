"""Every private or experimental part of torch that the backend uses. A new torch release is checked here.

This module has what tracing and planning need. The others in the package each have one subject.
Two more parts are named below this layer, in modules that must not import torch: `core/registration.py`
adds to Dynamo's table of backends, and `runtime/torch_streams.py` reads the current stream.
"""

import sys
import threading
import weakref
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from types import CodeType
from typing import Any

import torch
from torch import fx
from torch._C import DispatchKey
from torch._decomp import get_decompositions
from torch._decomp.decompositions import Reduction, apply_loss_reduction, upsample_compute_output_size
from torch._dispatch.python import no_python_dispatcher
from torch._dynamo.backends.common import aot_autograd
from torch._dynamo.convert_frame import compile_lock
from torch._dynamo.eval_frame import OptimizedModule, innermost_fn
from torch._guards import TracingContext, active_fake_mode
from torch._higher_order_ops.auto_functionalize import auto_functionalized_v2, auto_functionalized_v2_dense
from torch._ops import HigherOrderOperator, OpOverload, OpOverloadPacket
from torch._prims_common import (
    ELEMENTWISE_TYPE_PROMOTION_KIND,
    elementwise_dtypes,
    is_non_overlapping_and_dense_or_false,
    suggest_memory_format,
)
from torch._subclasses.fake_tensor import (
    DataDependentOutputException,
    DynamicOutputShapeException,
    FakeTensor,
    FakeTensorMode,
    UnsupportedOperatorException,
)
from torch._subclasses.meta_utils import MetaConverter
from torch.autograd import forward_ad
from torch.fx.experimental.proxy_tensor import disable_proxy_modes_tracing, get_proxy_mode, get_proxy_slot
from torch.fx.experimental.symbolic_shapes import statically_known_true, sym_eq
from torch.utils._mode_utils import no_dispatch
from torch.utils._python_dispatch import _disable_current_modes
from torch.utils._pytree import tree_leaves, tree_map
from torch.utils._sympy.interp import sympy_interp
from torch.utils._sympy.reference import PythonReferenceAnalysis

from boxlift.core.versions import feature_release

# These are used as torch defines them. The functions below wrap the rest.
__all__ = [
    "DataDependentOutputException",
    "DispatchKey",
    "DynamicOutputShapeException",
    "FakeTensor",
    "FakeTensorMode",
    "OpOverload",
    "OpOverloadPacket",
    "OptimizedModule",
    "Reduction",
    "UnsupportedOperatorException",
    "active_fake_mode",
    "aot_autograd",
    "apply_loss_reduction",
    "disable_proxy_modes_tracing",
    "get_decompositions",
    "is_non_overlapping_and_dense_or_false",
    "statically_known_true",
    "suggest_memory_format",
    "sym_eq",
    "tree_leaves",
    "tree_map",
    "upsample_compute_output_size",
]

# Ops and the dispatcher

KernelOverrides = Mapping[OpOverload, Mapping[DispatchKey, Callable[..., Any] | None]]
"""The Python kernel that tracing is to run for each op and dispatch key. None leaves it to eager's own."""


def formal_arguments(op: OpOverload) -> Sequence[torch.Argument]:
    """The arguments of the op's schema, in order."""
    return op._schema.arguments


def is_mutating(target: object) -> bool:
    """Whether a node's target writes to an argument."""
    has_mutable_schema = getattr(getattr(target, "_schema", None), "is_mutable", False)
    return bool(has_mutable_schema) or target is auto_functionalized_v2_dense


def higher_order_name(target: object) -> str | None:
    """The name of a node's target, if that is a higher-order op."""
    return target.name() if isinstance(target, HigherOrderOperator) else None


def wrapped_op(node: fx.Node) -> object:
    """The op that a node runs. Tracing wraps one that mutates, has effects, or is random and recomputed."""
    is_wrapper = higher_order_name(node.target) or node.target is auto_functionalized_v2_dense
    return next((each for each in node.args if is_wrapper and isinstance(each, OpOverload)), node.target)


def cloned_bases(node: fx.Node) -> dict[int, fx.Node]:
    """The tensors that a functionalized custom op clones and then writes to. Empty for any other node.

    Each is keyed by the place of its clone among the node's results, counted from the end as Python does.
    """
    is_functionalized = node.target in (auto_functionalized_v2, auto_functionalized_v2_dense)
    if not is_functionalized or not isinstance(node.args[0], OpOverload):
        return {}
    bases: Any = node.kwargs.get("_all_bases", ())
    cloned: Any = node.kwargs.get("_only_clone_these_bases", range(len(bases)))
    return {number - len(bases): bases[number] for number in cloned if bases[number] is not None}


def without_cloning(node: fx.Node, keys: Sequence[int]) -> tuple[Callable[..., Any], dict[str, Any]]:
    """A target and keyword arguments with which the node writes straight to these of its `cloned_bases`."""
    bases: Any = node.kwargs["_all_bases"]
    cloned = tuple(key + len(bases) for key in cloned_bases(node) if key not in keys)
    return auto_functionalized_v2_dense, {**node.kwargs, "_only_clone_these_bases": cloned}


def promoted_dtype(*operands: Any) -> torch.dtype:
    """The dtype to which an elementwise op promotes these tensors and numbers."""
    return elementwise_dtypes(*operands, type_promotion_kind=ELEMENTWISE_TYPE_PROMOTION_KIND.DEFAULT)[1]


@contextmanager
def overriding_kernels(overrides: KernelOverrides) -> Iterator[None]:
    """Within the block, tracing runs these kernels in place of the Python kernels that torch registers.

    torch has no public way to replace or remove such a kernel, and its tables are global. Eager calls never
    read them. Holding Dynamo's lock keeps every other thread's `torch.compile` from seeing the change, and
    from restoring the tables out of order. Only the given entries are touched, and each is put back.
    """
    with compile_lock, ExitStack() as undo:
        for op, kernels in overrides.items():
            for key, kernel in kernels.items():
                undo.callback(_set_kernel, op, key, op.py_kernels.get(key))
                _set_kernel(op, key, kernel)
        yield


def _set_kernel(op: OpOverload, key: DispatchKey, kernel: Callable[..., Any] | None) -> None:
    if kernel is None:
        op.py_kernels.pop(key, None)
    else:
        op.py_kernels[key] = kernel
    op._dispatch_cache.clear()


@contextmanager
def outside_tracing() -> Iterator[None]:
    """Within the block ops run eagerly on real tensors, and no mode or autocast sees or changes them."""
    with (
        _disable_current_modes(),
        no_python_dispatcher(),
        torch._C.DisableTorchFunction(),
        torch._C._DisableAutocast(),
    ):
        yield


def is_any_autocast_enabled() -> bool:
    """Whether autocast is on for any type of device."""
    return torch._C._is_any_autocast_enabled()


# Tensors


def has_dispatch_key(tensor: torch.Tensor, key: DispatchKey) -> bool:
    """Whether the dispatcher takes the tensor's ops through `key`."""
    return torch._C._dispatch_keys(tensor).has(key)


def liveness_test(storage: torch.UntypedStorage) -> Callable[[], bool]:
    """A function that tells whether any tensor still lies in `storage`. It keeps nothing alive.

    A recording holds the storages of its emulated launches, so their own lifetime would not tell.
    """
    reference = weakref.ref(storage)
    # The storage's Python object is one of its users.
    return lambda: (found := reference()) is not None and torch._C._storage_Use_Count(found._cdata) > 1


def in_forward_ad() -> bool:
    """Whether a level of forward-mode autograd is open, so that tensors may carry tangents."""
    return forward_ad._current_level >= 0


# A region's cache key is generated code that runs at every call, where a wrapper would cost time.
FORWARD_AD_LEVEL_SOURCE = "forward_ad._current_level"
"""Source that reads the level of `torch.autograd.forward_ad`, which must be in scope by that last name."""
IS_ZERO_TENSOR_SOURCE = "{0}._is_zerotensor()"
"""Source that tests whether the tensor `{0}` is a zero tensor, which has no memory."""


def stall_gpu(cycles: int) -> None:
    """Queues a kernel that spins for this many clock cycles on the current stream."""
    torch.cuda._sleep(cycles)


class FakeConverter:
    """Makes fake tensors of real and meta ones, and keeps their views of each other and shared storage.

    `device_of` gives the device of a fake tensor from that of its original.
    """

    def __init__(self, mode: FakeTensorMode, device_of: Callable[[torch.device], torch.device]) -> None:
        self._mode, self._device_of = mode, device_of
        self._converter: MetaConverter[FakeTensor] = MetaConverter()

    def convert(self, tensor: torch.Tensor) -> FakeTensor | None:
        """The fake tensor for `tensor`, or None if torch cannot make one."""

        def make_fake(make_meta: Any, device: torch.device | str) -> FakeTensor:
            with no_dispatch():
                return FakeTensor(self._mode, make_meta(), self._device_of(torch.device(device)))

        fake = self._converter(tensor, callback=make_fake)
        if fake is NotImplemented:
            return None
        if tensor._is_view():
            # The converter gives a view the device of its original.
            fake.fake_device = self._device_of(tensor.device)
        return fake


# Symbolic numbers


def symbolic_expression(number: torch.SymInt) -> Any:
    """The number's SymPy expression."""
    return number.node.expr


def symbolic_hint(number: torch.SymInt | torch.SymFloat | torch.SymBool) -> Any:
    """The value that the number had when the graph was traced, or None if it depends on data."""
    return number.node.hint


def emit_expression(expression: Any, symbols: dict[Any, Any]) -> Any:
    """Computes a SymPy expression with Python's operators, from a value or `fx.Proxy` for each symbol."""
    return sympy_interp(PythonReferenceAnalysis, symbols, expression)


# Graphs and AOTAutograd


def traced_node(tensor: torch.Tensor) -> fx.Node | None:
    """The node that gave this tensor in the graph that is being traced, if there is one."""
    mode = get_proxy_mode()
    slot = get_proxy_slot(tensor, mode.tracer, None) if mode else None
    return None if slot is None else slot.proxy.node


def is_erased(node: fx.Node) -> bool:
    """Whether the node has been erased from its graph."""
    return node._erased


def input_position(placeholder: fx.Node) -> int | None:
    """Which of Dynamo's inputs a placeholder is. None if AOTAutograd has unpacked, merged or added it."""
    return _plain_position(placeholder.meta.get("desc"), "PlainAOTInput")


def output_positions(graph: fx.Graph) -> list[int | None]:
    """Which of Dynamo's outputs each result of the graph is. None for one that AOTAutograd has added."""
    output = graph.output_node()
    descriptions = output.meta.get("desc") or [None] * len(_results(graph))
    return [_plain_position(description, "PlainAOTOutput") for description in descriptions]


def returned_updates(graph: fx.Graph) -> Iterator[tuple[fx.Node, fx.Node]]:
    """Each input whose new value the graph returns for AOTAutograd to copy back, and that value."""
    placeholders = {node.meta.get("desc"): node for node in graph.find_nodes(op="placeholder")}
    for description, value in zip(graph.output_node().meta.get("desc", ()), _results(graph), strict=False):
        destination = placeholders.get(getattr(description, "mutated_input", False))
        if destination is not None and isinstance(value, fx.Node):
            yield destination, value


def _results(graph: fx.Graph) -> Sequence[Any]:
    return graph.output_node().args[0]  # type: ignore[return-value]


def _plain_position(description: Any, kind: str) -> int | None:
    return description.idx if type(description).__name__ == kind else None


@dataclass(frozen=True)
class ForwardMetadata:
    """What AOTAutograd has found out about a forward graph."""

    output_count: int
    outputs_are_fresh: bool
    """Whether no output aliases an input or another output."""
    dynamic_axes: Mapping[int, set[int]]
    """By position, the outputs' axes that are to be marked, so that the next graph is traced as dynamic."""
    mutates_data: bool
    mutates_metadata: bool
    """Whether it changes an input's sizes, strides or storage, as `t_` and `set_` do."""
    changes_grad_mode: bool
    static_inputs: Sequence[int]
    """The positions of the graph's inputs that keep their addresses, such as parameters and buffers."""


def forward_metadata() -> ForwardMetadata | None:
    """The metadata of the graph that this thread is compiling, or None outside `torch.compile`."""
    context = TracingContext.try_get()
    if context is None or (found := context.fw_metadata) is None:
        return None
    return ForwardMetadata(
        output_count=len(found.output_info),
        outputs_are_fresh=all(
            each.output_type.name in ("non_alias", "unsafe_view_alias") for each in found.output_info
        ),
        dynamic_axes={i: each.dynamic_dims for i, each in enumerate(found.output_info) if each.dynamic_dims},
        mutates_data=any(each.mutates_data for each in found.input_info),
        mutates_metadata=any(each.mutates_metadata for each in found.input_info),
        changes_grad_mode=found.grad_enabled_mutation is not None,
        static_inputs=found.static_input_indices,
    )


def take_donations() -> list[int]:
    """The positions of the backward graph's inputs that nothing else holds, asked while its forward compiles.

    AOTAutograd then forgets them, and so does not refuse `retain_graph`. See `backward_keeps_graph`.
    """
    context = TracingContext.try_get()
    found = (context and context.fw_metadata and context.fw_metadata.bw_donated_idxs) or []
    positions = list(found)
    found.clear()
    return positions


def unaliased_inputs(graph: fx.Graph, positions: Sequence[int]) -> list[int]:
    """Those of these inputs that share their storage with no other."""
    values = dict(enumerate(node.meta.get("val") for node in graph.find_nodes(op="placeholder")))
    tensors = {i: each for i, each in values.items() if type(each) is FakeTensor}
    storages = {i: t.untyped_storage()._cdata for i, t in tensors.items() if t.layout == torch.strided}
    counts = Counter(storages.values())
    return [i for i in positions if counts[storages.get(i, 0)] == 1]


def backward_keeps_graph() -> bool:
    """Whether this thread's backward pass may be repeated, and so must spare its saved tensors."""
    return torch._C._autograd._get_current_graph_task_keep_graph()


# Dynamo


def original_module(module: OptimizedModule) -> torch.nn.Module:
    """The module that `torch.compile` has wrapped."""
    return module._orig_mod


def original_function(function: Callable[..., Any]) -> Callable[..., Any]:
    """The function inside Dynamo's wrappers, or `function` itself if it has none."""
    return innermost_fn(function)


def is_compile_disabled(function: Callable[..., Any]) -> bool:
    """Whether `torch.compiler.disable` has wrapped the function."""
    return bool(getattr(function, "_torchdynamo_disable", False))


@contextmanager
def compiled_in_isolation(
    function: Callable[..., Any], backend: Callable[..., Any]
) -> Iterator[Callable[..., Any]]:
    """`function` compiled with static shapes, to be called within the block.

    Its graphs neither make the user's own dynamic nor count against Dynamo's limits on recompiling.
    """
    with torch._dynamo.config.patch(accumulated_recompile_limit=sys.maxsize):
        if feature_release(torch.__version__) >= (2, 13):
            yield torch.compile(function, backend=backend, dynamic=False, isolate_recompiles=True)  # type: ignore[call-overload]
        else:
            with _uncounted_cache_entries():
                yield torch.compile(function, backend=backend, dynamic=False)


@contextmanager
def _uncounted_cache_entries() -> Iterator[None]:
    """Stands in for `isolate_recompiles`, which releases before 2.13 lack.

    They count a cache entry against a frame's limit only if the frame holds the objects that the entry
    matches by identity. So the entries made within the block get an object that no frame holds.
    """
    # These are imported here, so that a later release is free to drop them.
    from torch._dynamo.convert_frame import register_bytecode_hook
    from torch._dynamo.eval_frame import _debug_get_cache_entry_list

    thread, rewritten = threading.get_ident(), list[tuple[CodeType, CodeType]]()

    def note(code: CodeType, new_code: CodeType) -> None:
        if threading.get_ident() == thread:
            rewritten.append((code, new_code))

    try:
        with register_bytecode_hook(note), torch._dynamo.config.patch(recompile_limit=sys.maxsize):
            yield
    finally:
        for code, new_code in rewritten:
            for entry in _debug_get_cache_entry_list(code):
                if entry.code is new_code:
                    entry.guard_manager.id_matched_objs["<explain>"] = weakref.ref(compiled_in_isolation)
