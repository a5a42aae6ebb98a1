"""Takes a graph through Inductor and Triton to cubins for an H100, on a machine that need not have one.

Inductor gets fake CUDA tensors, and is stopped once its Triton source exists. Each kernel is then compiled
with its first configuration only, so the time is a lower bound. This patches private names of torch 2.13.
"""

import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from types import SimpleNamespace
from unittest import mock

import torch
import triton
from torch._dynamo.device_interface import CudaInterface
from torch._inductor import codecache, compile_fx, config, graph
from torch._inductor.fx_passes import joint_graph
from torch._subclasses import FakeTensorMode
from torch.fx.experimental.symbolic_shapes import ShapeEnv
from triton.backends.compiler import GPUTarget
from workloads import INDUCTOR_WITH_DESCRIPTORS

from boxlift.hopper import limits, occupancy

MAJOR, MINOR = limits.COMPUTE_CAPABILITY
TARGET = GPUTarget("cuda", 10 * MAJOR + MINOR, limits.WARP_THREADS)
CARD = SimpleNamespace(
    name="H100",
    gcnArchName="H100",
    major=MAJOR,
    minor=MINOR,
    warp_size=limits.WARP_THREADS,
    max_threads_per_block=limits.MAX_BLOCK_THREADS,
    max_threads_per_multi_processor=occupancy.MAX_RESIDENT_THREADS,
    multi_processor_count=limits.H100_SMS,
    regs_per_multiprocessor=occupancy.MULTIPROCESSOR_REGISTERS,
    total_memory=80 * 2**30,
    L2_cache_size=50 * 2**20,
)
_KERNEL = re.compile(r"async_compile\.triton\('(\w+)', '''(.*?)'''", re.DOTALL)


class _SourceIsReady(BaseException):
    """Inductor would wrap an `Exception`."""


@contextmanager
def imagined_card(*, descriptors: bool) -> Iterator[None]:
    def answering(value: object) -> Callable[..., object]:
        return lambda *_, **__: value

    def hand_over(lowering: graph.GraphLowering) -> None:
        wrapper, _ = lowering.codegen()
        raise _SourceIsReady(wrapper.value)

    cuda = {
        "current_device": answering(0),
        "get_device_capability": answering(limits.COMPUTE_CAPABILITY),
        "get_device_properties": answering(CARD),
        "is_bf16_supported": answering(True),
    }
    interface = {name: staticmethod(cuda[name]) for name in ("get_device_properties", "is_bf16_supported")}
    patches = [
        mock.patch.multiple(torch.cuda, **cuda),
        mock.patch.multiple(CudaInterface, **interface),
        mock.patch.object(CudaInterface.Worker, "get_device_properties", interface["get_device_properties"]),
        mock.patch("torch._inductor.scheduler.has_triton", answering(True)),
        mock.patch("torch._inductor.codegen.triton.has_triton_stable_tma_api", answering(True)),
        mock.patch("torch._inductor.runtime.triton_helpers.set_driver_to_gpu", answering(None)),
        mock.patch("torch.utils._triton.triton_backend", answering(triton.compiler.make_backend(TARGET))),
        mock.patch.object(graph.GraphLowering, "compile_to_module", hand_over),
        # Inductor traces its patterns once for each device, and a CPU build cannot index a fake CUDA tensor.
        mock.patch.object(joint_graph, "lazy_init", lambda _, trace=joint_graph.lazy_init: trace(None)),
        # Folding constants would allocate on the card.
        config.patch(force_disable_caches=True, compile_threads=1, joint_graph_constant_folding=False),
        config.patch(INDUCTOR_WITH_DESCRIPTORS if descriptors else {}),
    ]
    with ExitStack() as stack:
        for patch in patches:
            stack.enter_context(patch)
        yield


def to_cubins(module: torch.fx.GraphModule, inputs: Sequence[torch.Tensor]) -> list[bytes]:
    """`module` comes from Dynamo. Call this within `imagined_card`."""
    for node in module.graph.nodes:
        node.meta.clear()
    with FakeTensorMode(shape_env=ShapeEnv()) as mode:
        on_card = [_fake_on_card(tensor.dtype, tensor.shape, tensor.stride()) for tensor in inputs]
    try:
        with torch.no_grad(), torch._guards.tracing(torch._guards.TracingContext(mode)):
            compile_fx.compile_fx(module, on_card)
    except _SourceIsReady as ready:
        return [_cubin(name, source) for name, source in _KERNEL.findall(ready.args[0])]
    raise RuntimeError("Inductor did not reach its code generator")


def _fake_on_card(dtype: torch.dtype, shape: Sequence[int], strides: Sequence[int]) -> torch.Tensor:
    return torch.empty_strided(shape, strides, dtype=dtype, device="cuda:0")


def _cubin(name: str, source: str) -> bytes:
    kernel = getattr(codecache.PyCodeCache.load(source), name)
    meta, first = kernel.triton_meta, kernel.configs[0]
    known = meta["constants"] | first.kwargs
    constants = {name: known[name] for name in kernel.fn.arg_names if name in known}
    program = triton.compiler.ASTSource(kernel.fn, meta["signature"], constants, meta["configs"][0])
    options = {"num_warps": first.num_warps, "num_stages": first.num_stages}
    return triton.compile(program, TARGET, options).asm["cubin"]
