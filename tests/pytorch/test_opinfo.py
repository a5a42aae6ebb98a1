"""PyTorch's own operator samples, for every op that boxlift claims.

By default this is a seeded slice. `make test-ops` runs every sample of every op in every type. Pooling has
thousands, so all of those run through its decompositions in eager, and a slice of them in kernels.
"""

import os
import random
import re
from pathlib import Path

import pytest
import torch
from support.against_eager import compile_with_boxlift, error_type
from torch.testing._internal.common_methods_invocations import op_db
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

import boxlift
from boxlift.pytorch.ops.decompositions import SUPPORTED_OPS, decompositions
from boxlift.pytorch.ops.matmul import MATMULS
from boxlift.pytorch.options import Options

EVERYTHING = "BOXLIFT_ALL_OPS" in os.environ
TYPES = [torch.float32, torch.bfloat16, torch.int64, torch.bool, torch.float16, torch.float64, torch.int8]
# Ops whose OpInfo goes by another name than the ATen op that it reaches.
REACHED_THROUGH = """
    softmax log_softmax layer_norm batch_norm group_norm instance_norm rms_norm logsigmoid prelu relu6 selu
    pad vector_norm norm true_divide square isfinite contiguous to float half bool long
    nll_loss cross_entropy __getitem__ max_pool1d max_pool2d max_pool3d avg_pool1d adaptive_avg_pool2d
    adaptive_avg_pool1d adaptive_avg_pool3d adaptive_max_pool1d
"""
NAMES = {*SUPPORTED_OPS, *REACHED_THROUGH.split()} - {"empty_like", "new_empty"}
BORDERS = "circular", "reflect", "replicate"


def is_claimed(info):
    name = re.sub(r"^(nn\.functional|linalg)\.", "", info.name)
    is_nearest = name == "interpolate" and info.variant_test_name.startswith("nearest")
    return (name in NAMES or is_nearest) and info.variant_test_name != "replicate_negative"


CASES = [
    pytest.param(info, dtype, id=f"{info.full_name}-{str(dtype)[6:]}")
    for dtype in TYPES
    for info in op_db
    if is_claimed(info) and dtype in info.supported_dtypes("cpu")
    if info.name not in MATMULS or dtype in (torch.float16, torch.bfloat16)
]


def is_tensor(value):
    return isinstance(value, torch.Tensor)


def widened(tensor):
    return tensor.double() if tensor.is_floating_point() else tensor.clone()


def with_rows_for_tma(value):
    if not is_tensor(value) or not value.dim():
        return value
    return torch.nn.functional.pad(value, (0, -value.shape[-1] % 8))[..., : value.shape[-1]]


def run(function, calls, seeds=None):
    """Each call's results. With seeds for those, also the gradients of the inputs."""
    results = [leaf for leaf in tree_leaves(function(calls)) if is_tensor(leaf)]
    if seeds is not None and (outputs := [i for i, result in enumerate(results) if result.requires_grad]):
        inputs = [leaf for leaf in tree_leaves(calls) if is_tensor(leaf) and leaf.requires_grad]
        total = sum((results[i] * seeds(results[i])).sum() for i in outputs)
        results += torch.autograd.grad(total, inputs, materialize_grads=True)
    return results


def assert_as_close_as_eager(found, eager, exact):
    assert (found.dtype, found.shape) == (eager.dtype, eager.shape)
    if not eager.is_floating_point():
        assert torch.equal(found, eager)
        return
    finite = eager.isfinite() & exact.isfinite()
    special = found.double()[~finite], eager.double()[~finite], exact.to(eager.dtype).double()[~finite]
    assert (
        special[0].isclose(special[1], equal_nan=True) | special[0].isclose(special[2], equal_nan=True)
    ).all()
    if finite.any():
        found, rounded, exact = (tensor.double()[finite] for tensor in (found, eager, exact))
        units = 64 if eager.element_size() > 2 else 1
        allowed = 2 * (rounded - exact).abs().max() + units * torch.finfo(eager.dtype).eps * exact.abs().max()
        assert (found - exact).abs().max() <= max(allowed, 1e-5 if eager.element_size() < 8 else 1e-12)


@pytest.mark.parametrize(("info", "dtype"), CASES if EVERYTHING else random.Random(0).sample(CASES, 16))
def test_samples(info, dtype):
    # Gradients reach the backward ops, which only layers have of their own.
    backward = dtype == torch.float32 and info.supports_autograd
    backward &= bool(re.match(r"nn\.|native_|gather|index_select|.*softmax|sigmoid|tanh|logit", info.name))
    samples = list(info.sample_inputs("cpu", dtype, requires_grad=backward))
    if not EVERYTHING:
        # Composite ops on empty tensors stay in PyTorch, so those samples alone would test no kernel.
        samples = [sample for sample in samples if not is_tensor(sample.input) or sample.input.numel()]
        samples = random.Random(0).sample(samples, min(len(samples), 2))
    elif "pool" in info.name or info.variant_test_name in BORDERS:
        samples = random.Random(str(dtype)).sample(samples, min(len(samples), 8))
    if info.name != "native_group_norm":  # eager demands a contiguous input
        samples += [sample.noncontiguous() for sample in samples]
    if info.name in MATMULS:
        samples += [sample.transform(with_rows_for_tma) for sample in samples]
    calls = [(sample.input, sample.args, sample.kwargs) for sample in samples]
    seeds = (lambda t: torch.arange(t.numel()).view(t.shape) % 5 - 1) if backward else None
    op = info.op

    def function(calls):
        return [op(first, *args, **kwargs) for first, args, kwargs in calls]

    def fresh(change):
        def leaf(tensor):
            copy = change(tensor.detach())
            strided = torch.empty_strided(tensor.shape, tensor.stride(), dtype=copy.dtype)
            return (copy if 0 in tensor.stride() else strided.copy_(copy)).requires_grad_(
                tensor.requires_grad
            )

        return tree_map_only(torch.Tensor, leaf, calls)

    eager = run(function, fresh(torch.clone), seeds)
    exact = run(function, fresh(widened), seeds) if dtype.is_floating_point else eager
    with boxlift.record() as log:
        found = run(compile_with_boxlift(function, dynamic=False), fresh(torch.clone), seeds)
    for triple in zip(found, eager, exact, strict=True):
        assert_as_close_as_eager(*triple)
    # A slice may draw only windows that are too large or uneven for a kernel.
    assert (
        log.launches
        or re.search("pool|nearest", info.full_name)
        or (info.variant_test_name in BORDERS and not (EVERYTHING and dtype.is_floating_point))
        or (info.name in ("scatter_add", "index_add") and dtype.itemsize == 1)
        or info.name
        in (
            "index_put",
            "as_strided_scatter",
            "contiguous",
            "to",
            "float",
            "half",
            "bool",
            "long",
        )
    )


class Decomposing(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.table, self.count = decompositions(Options()), 0

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        is_decomposed = re.search("pool|tion_pad", str(op))
        result = self.table[op](*args, **kwargs or {}) if is_decomposed else NotImplemented
        self.count += result is not NotImplemented
        return op(*args, **kwargs or {}) if result is NotImplemented else result


@pytest.mark.parametrize(
    "info",
    [info for info in op_db if is_claimed(info) and re.search("pool|pad.re", info.full_name)],
    ids=lambda i: i.full_name,
)
def test_the_decompositions_of_pooling_and_padding(info):
    if not EVERYTHING:
        pytest.skip("`make test-ops` runs it")

    def function(calls):
        return [info.op(first, *args, **kwargs) for first, args, kwargs in calls]

    mode = Decomposing()
    for sample in info.sample_inputs("cpu", torch.float64, requires_grad=True):
        calls = [(sample.input, sample.args, sample.kwargs)]
        with mode:
            found = run(function, calls, torch.Tensor.detach)
        torch.testing.assert_close(found, run(function, calls, torch.Tensor.detach))
    assert mode.count


WITH_ERRORS = [info for info in op_db if is_claimed(info) and info.error_inputs_func]


@pytest.mark.parametrize(
    "info", WITH_ERRORS if EVERYTHING else random.Random(0).sample(WITH_ERRORS, 8), ids=lambda i: i.full_name
)
def test_error_inputs(info):
    """An error is eager's own, unless PyTorch's tracing meets it first, or an index fails its assertion."""
    errors, op, wrong = list(info.error_inputs("cpu")), info.op, []

    def function(first, args, kwargs):
        return op(first, *args, **kwargs)

    for error in errors if EVERYTHING else random.Random(0).sample(errors, min(len(errors), 3)):
        call = error.sample_input.input, error.sample_input.args, error.sample_input.kwargs
        found = error_type(compile_with_boxlift(function, dynamic=False), *call)
        is_bad_index = found is boxlift.KernelFault and re.search("out of|invalid", error.error_regex, re.I)
        if found is not error.error_type and not is_bad_index:
            torch.compiler.reset()
            traced = torch.compile(function, backend="aot_eager", fullgraph=True, dynamic=False)
            # Eager comes last, since it may resize an `out` argument before it raises.
            if all(found is not error_type(each, *call) for each in (traced, function)):
                wrong.append((error.error_regex, found))
    assert not wrong


def test_docs_list_the_ops_of_the_table():
    page = (Path(__file__).parents[2] / "docs/torch.md").read_text(encoding="utf-8")
    listed = page.split("<!-- ops -->")[1].split("<!-- end ops -->")[0]
    assert re.findall(r"`(\w+)`", listed) == SUPPORTED_OPS
