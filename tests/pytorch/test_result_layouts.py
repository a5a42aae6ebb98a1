"""Every decomposition gives its results the strides that eager gives them on the same device."""

import itertools
import re
from functools import cache

import pytest
import torch
from support.against_eager import check, copies
from support.against_eager import random_tensor as rand
from support.sweeps import wide
from torch._dispatch.python import enable_python_dispatcher
from torch._subclasses import FakeTensor, FakeTensorMode
from torch.fx.experimental.proxy_tensor import make_fx
from torch.fx.experimental.symbolic_shapes import ShapeEnv
from torch.utils._pytree import tree_leaves, tree_map_only

from boxlift.pytorch import devices
from boxlift.pytorch.nodes import aten, example_size
from boxlift.pytorch.ops.decompositions import DECOMPOSITIONS, decompositions
from boxlift.pytorch.options import Options

SHAPE = 2, 4, 6, 8
CONTIGUOUS, CHANNELS_LAST, REVERSED = (0, 1, 2, 3), (0, 2, 3, 1), (3, 2, 1, 0)
# An op's first tensor is laid out by the first order, and its others by the second.
ORDERS = [
    (CHANNELS_LAST, CHANNELS_LAST),
    (REVERSED, REVERSED),
    (CHANNELS_LAST, CONTIGUOUS),
    (CONTIGUOUS, CHANNELS_LAST),
]
OPS = [op for op in DECOMPOSITIONS if not any(each.is_out for each in op._schema.arguments)]
OPS = [op for op in OPS if not op._schema.name.endswith("_")]

# The values of arguments by their names in the ops' schemas. A tuple is the shape of a tensor.
BY_NAME = {
    **dict.fromkeys(["weight", "bias", "running_mean", "running_var"], (4,)),
    **dict.fromkeys(["save_mean", "save_invstd", "save_var"], (4,)),
    **dict.fromkeys(["training", "train", "update"], True),
    **dict.fromkeys(["is_result", "self_is_result", "half_to_float"], False),
    **dict.fromkeys(["eps", "epsilon", "momentum", "exponential_average_factor", "min_val"], 0.1),
    **dict.fromkeys(["alpha", "scale", "input_scale", "negative_slope", "beta", "delta"], 0.5),
    **dict.fromkeys(["max_val", "threshold"], 0.7),
    **dict.fromkeys(["upscale_factor", "downscale_factor", "groups", "group", "N", "p"], 2),
    **dict.fromkeys(["input_dtype", "dtype"], torch.float32),
    **dict.fromkeys(["reserve", "reserveSpace"], torch.empty(0, dtype=torch.uint8)),
    "C": 4,
    "HxW": 48,
    "dim": 2,
    "dims": [2],
    "shifts": [1],
    "repeats": [1, 2, 1, 1],
    "keepdim": False,
    "reduction": 0,
    "rounding_mode": "floor",
    "normalized_shape": [8],
    "output_mask": [True] * 3,
    "mask": torch.ones(SHAPE, dtype=torch.bool),
}
ROWS = {"weight": (8,), "bias": (8,), "mean": (2, 4, 6, 1), "rstd": (2, 4, 6, 1)}
LOSS = {"weight": None, "ignore_index": -100, "total_weight": ()}
CLASSES = {**LOSS, "self": (6, 4), "target": torch.zeros(6, dtype=torch.int64), "grad_output": (6,)}
MAPS = {**LOSS, "target": torch.zeros(2, 6, 8, dtype=torch.int64), "grad_output": (2, 6, 8)}
ONE_HOT = {"index": torch.zeros(2, 4, 1, 8, dtype=torch.int64), "src": (2, 4, 1, 8), "value": 1.0}
BY_OP = {
    "_fused_rms_norm": ROWS,
    "_fused_rms_norm_backward": {**ROWS, "output_mask": [True] * 2},
    "_prelu_kernel_backward": {"weight": (1, 4, 1, 1)},
    "as_strided_scatter": {"self": (384,), "size": list(SHAPE), "stride": [192, 1, 32, 4]},
    "binary_cross_entropy": {"weight": None},
    "binary_cross_entropy_backward": {"weight": None},
    "binary_cross_entropy_with_logits": {"weight": None},
    "index_add": {"index": torch.arange(6)},
    "nll_loss2d_backward": MAPS,
    "nll_loss2d_forward": MAPS,
    "nll_loss_backward": CLASSES,
    "nll_loss_forward": CLASSES,
    "glu_backward": {"grad_output": (2, 4, 3, 8)},
    "index_put": {"indices": [BY_NAME["mask"]], "values": ()},
    "native_group_norm_backward": {"mean": (2, 2), "rstd": (2, 2)},
    "native_layer_norm": ROWS,
    "native_layer_norm_backward": ROWS,
    "scatter": ONE_HOT,
    "scatter_add": ONE_HOT,
    "select_backward": {"input_sizes": [2, 4, 3, 6, 8], "index": 1},
    "slice_backward": {"input_sizes": [2, 4, 9, 8], "start": 1, "end": 7, "step": 1},
}
# The source of ATen's CUDA kernels says so, and the fake kernels of some releases do not.
ALWAYS_CONTIGUOUS_ON_CUDA = """
    _log_softmax_backward_data channel_shuffle glu_backward huber_loss_backward native_group_norm
    native_group_norm_backward native_layer_norm_backward pixel_shuffle pixel_unshuffle
    reflection_pad2d_backward replication_pad2d_backward roll
"""


def name_of(op):
    return op.overloadpacket.__name__


def calls_of(op):
    # PyTorch's fake kernel for this op takes only the two memory formats.
    skipped = REVERSED if name_of(op) == "native_group_norm_backward" else None
    return [call_of(op, orders) for orders in ORDERS if skipped not in orders]


def pooling_arguments(name):
    """Windows of 2 tile each pooled axis. With three of those, `SHAPE` has no batch axis."""
    rank = 3 if "3d" in name else 2
    pooled = (*SHAPE[:-rank], *(size // 2 for size in SHAPE[-rank:]))
    sizes = {"kernel_size": [2] * rank, "stride": [2] * rank, "padding": [0] * rank, "dilation": [1] * rank}
    tensors = {"grad_output": pooled, "indices": torch.zeros(pooled, dtype=torch.int64)}
    return {
        **sizes,
        **tensors,
        "output_size": list(pooled[-rank:]),
        "ceil_mode": False,
        "count_include_pad": True,
    }


def resizing_arguments(name):
    """Each padded or resized axis grows by 1 at both ends, or to twice its size."""
    rank = int(re.search(r"(\d)d", name)[1])
    shape = {1: SHAPE[1:], 2: SHAPE, 3: (2, 2, 8, 8, 8)}[rank]
    larger = [size + 2 if "pad" in name else 2 * size for size in shape[-rank:]]
    sizes = {"padding": [1] * 2 * rank, "output_size": larger, "input_size": list(shape)}
    return {**sizes, "self": shape, "grad_output": (*shape[:-rank], *larger)}


def own_arguments(name):
    if re.search(r"(pad|nearest|exact)\dd", name):
        return resizing_arguments(name)
    return pooling_arguments(name) if "pool" in name else BY_OP.get(name, {})


def call_of(op, orders):
    own = own_arguments(name_of(op))
    given, order = BY_NAME | own, itertools.chain(orders, itertools.repeat(orders[1]))
    args, kwargs = [], {}
    for formal in op._schema.arguments:
        kind = str(formal.type)
        default = SHAPE if kind == "Tensor" else 2 if formal.name == "self" else formal.default_value
        value = given.get(formal.name, default)
        if isinstance(value, tuple):
            value = torch.rand(value)
        if isinstance(value, torch.Tensor) and value.dim() == len(SHAPE):
            value = torch.empty_permuted(value.shape, next(order), dtype=value.dtype).copy_(value)
        if "List[int]" in kind and isinstance(value, int):
            value = [value]
        if formal.kwarg_only:
            kwargs[formal.name] = value
        else:
            args.append(value)
    return args, kwargs


def strides_of(results):
    """Those of the first result. The others are statistics, or buffers that only the op's backward reads."""
    first = tree_leaves(results)[0]
    pairs = zip(first.shape, first.stride(), strict=True)
    return [example_size(stride) for size, stride in pairs if example_size(size) > 1]


def on_fakes(function, call, device, *, dynamic=False):
    with FakeTensorMode(shape_env=ShapeEnv(), static_shapes=not dynamic) as mode, enable_python_dispatcher():

        def fake(tensor):
            stand_in = mode.from_tensor(tensor)
            return torch.empty_strided(stand_in.shape, stand_in.stride(), dtype=tensor.dtype, device=device)

        args, kwargs = tree_map_only(torch.Tensor, fake, call)
        return strides_of(function(*args, **kwargs))


def in_eager(op, call, device):
    """None if eager has no kernel for the call."""
    args, kwargs = tree_map_only(torch.Tensor, lambda tensor: copies([tensor], device)[0], call)
    try:
        return strides_of(op(*args, **kwargs))
    except RuntimeError:
        return None


@cache
def ours():
    return decompositions(Options())


def decomposition(op):
    if name_of(op) not in ("as_strided_scatter", "scatter", "scatter_add"):
        return ours()[op]

    # These ops are only rewritten where the traced graph allocates their base.
    def traced(base, *rest):
        zeros = torch.zeros_like if base.dim() > 1 else lambda x: x.new_zeros(x.shape)
        graph = make_fx(lambda x: op(zeros(x), *rest), {op: ours()[op]})(base).graph
        assert not graph.find_nodes(op="call_function", target=op)
        return graph.output_node().args[0].meta["val"]

    return traced


@pytest.fixture
def fake_h100(monkeypatch):
    monkeypatch.setattr(devices, "_accelerator_refusal", lambda _: None)
    # The Python bindings of these two select the device first, which a CPU build of torch cannot do.
    monkeypatch.setattr(FakeTensor, "contiguous", lambda *a, **k: aten.contiguous(*a, **k), raising=False)
    monkeypatch.setattr(FakeTensor, "copy_", lambda *a, **k: aten.copy_(*a, **k), raising=False)


@pytest.mark.parametrize("op", [wide(op) if number % 2 else op for number, op in enumerate(OPS)], ids=str)
def test_strides_are_eagers(op, device):
    expected = [
        (call, strides) for call in calls_of(op) if (strides := in_eager(op, call, device)) is not None
    ]
    if not expected:
        assert name_of(op) in ("_fused_rms_norm_backward", "cudnn_batch_norm", "cudnn_batch_norm_backward")
        pytest.skip("eager has no kernel for this op here")
    for number, (call, strides) in enumerate(expected):
        # These ops are only rewritten where their sizes are known.
        dynamic = number == 0 and not re.search("as_strided_scatter|adaptive|nearest", name_of(op))
        assert on_fakes(decomposition(op), call, device, dynamic=dynamic) == strides, number


@pytest.mark.parametrize("op", OPS, ids=str)
def test_strides_on_fake_cuda_tensors(op, fake_h100):
    """The reference is the fake kernel, unless eager on a CPU shows that it is wrong on every device."""
    for number, call in enumerate(calls_of(op)):
        expected = on_fakes(op, call, "cuda")
        if name_of(op) in ALWAYS_CONTIGUOUS_ON_CUDA.split():
            expected = on_fakes(lambda *a, op=op: tree_leaves(op(*a))[0].contiguous(), call, "cuda")
        elif "batch_norm" not in name_of(op) and name_of(op) != "log_sigmoid_forward":
            real = in_eager(op, call, "cpu")
            if real is not None and on_fakes(op, call, "cpu") == expected:
                expected = real
        assert on_fakes(decomposition(op), call, "cuda") == expected, number


def test_a_scatter_is_rewritten_only_into_a_base_whose_storage_is_known():
    op = aten.as_strided_scatter.default
    (base, source, *rest), _ = call_of(op, ORDERS[0])
    for function, count in [
        (lambda base, x: op(base, x, *rest), 1),
        (lambda base, x: op(torch.zeros(base.shape), x, *rest), 0),
    ]:
        traced = make_fx(function, {op: ours()[op]}, tracing_mode="fake")(base, source)
        assert len(traced.graph.find_nodes(op="call_function", target=op)) == count
        assert torch.equal(traced(base, source), function(base, source))


VIEWS_OF_CUDA_RESULTS = {
    "pixel_shuffle": lambda x: torch.pixel_shuffle(x, 2).view(2, -1),
    "roll": lambda x: x.roll(1, 2).view(2, -1),
    "logsigmoid": lambda x: torch.nn.functional.logsigmoid(x).permute(0, 2, 3, 1).view(2, -1),
}


@pytest.mark.parametrize("name", VIEWS_OF_CUDA_RESULTS)
def test_a_view_that_only_cudas_layout_allows_compiles(name, fake_h100):
    with FakeTensorMode():
        x = torch.empty(SHAPE, device="cuda", memory_format=torch.channels_last)
        traced = make_fx(VIEWS_OF_CUDA_RESULTS[name], ours())(x)
    assert not any(
        name_of(node.target) in (name, "log_sigmoid_forward")
        for node in traced.graph.nodes
        if node.op == "call_function"
    )
    assert traced.graph.output_node().args[0].meta["val"].shape == (2, 192)


def test_a_change_of_layout_costs_no_launch(device):
    x = rand(*SHAPE).contiguous(memory_format=torch.channels_last)
    log = check(lambda x: (x.roll(1, 2), x.tril(), torch.copysign(x, -x)), x, device=device)
    assert len(log.launches) == 1
