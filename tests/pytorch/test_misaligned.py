"""Rows that start off a multiple of 16 bytes move at full width, and touch nothing outside their view."""

import random

import pytest
import torch
from support.against_eager import check, compile_with_boxlift, only_launch, random_tensor, run_against_eager
from support.random_layouts import SEEDS
from support.sweeps import wide
from torch.nn import functional

from boxlift.templates.operands import Route

pytestmark = pytest.mark.filterwarnings("error::boxlift.KernelWarning")


def routes(log):
    nests = (planned for launch in log.launches for planned in launch._plan.plan.nests)
    return {transfer.route for planned in nests for transfer in planned.sub_kernel.transfers}


def window(rng, shape, dtype):
    """A view with a random start and pitch, whose last element is its storage's last."""
    *outer, rows, row = shape
    pitch, start = row + rng.choice([0, 1, 3, 8]), rng.choice([1, 2, 3, 4, 7, 8, 9, 15])
    strides = [*(rows * pitch + 1 for _ in outer), pitch, 1]
    size = start + 1 + sum((n - 1) * stride for n, stride in zip(shape, strides, strict=True))
    return random_tensor(size, dtype=dtype).as_strided(shape, strides, start)


FUNCTIONS = [
    lambda out, x, y, bias: out.copy_(x + y),
    lambda out, x, y, bias: out.add_(x * bias),
    lambda out, x, y, bias: out.copy_(x - x.amax(-1, keepdim=True)),
    lambda out, x, y, bias: ((x * y).sum(-1), x.amin(-1)),
    lambda out, x, y, bias: (x.mT + 1).contiguous(),
    lambda out, x, y, bias: (x.sum(-2), x > y),
]


@pytest.mark.parametrize("seed", [*SEEDS[:6], *(wide(s) for s in range(-60, 0))])
def test_random_windows(seed, device):
    rng, types = random.Random(seed), [torch.int8, torch.int16, torch.int16, torch.int32, torch.int64]
    dtype, row = rng.choice(types), rng.choice([131, 257, 300, 512, 1031, 2048, 4099])
    planes = rng.choice([[], [], [3]])
    shape = [*planes, 70_000 // row // (len(planes) + 1) + rng.randrange(9), row]
    other = rng.choice([dtype, dtype, rng.choice(types)])
    y = window(rng, shape, other) if rng.random() < 0.5 else random_tensor(*shape, dtype=other)
    inputs = window(rng, shape, dtype), window(rng, shape, dtype), y, random_tensor(row, dtype=dtype)
    options = {"use_tensor_descriptor": rng.choice([None, True])}
    assert Route.REALIGNED in routes(
        check(FUNCTIONS[seed % len(FUNCTIONS)], *inputs, device=device, **options)
    )


DOWN_THE_COLUMNS = [
    lambda out, x, gain: out.copy_((x - x.amax(1, keepdim=True)) * gain),
    lambda out, x, gain: (x - x.amin(1, keepdim=True)).mT.contiguous(),
    lambda out, x, gain: (out.sub_((out + x).sum(1, keepdim=True, dtype=x.dtype)), x.amax(1)),
]


@pytest.mark.parametrize("seed", [*range(3), *map(wide, range(3, 72))])
def test_reductions_over_the_channels_of_odd_feature_maps(seed, device):
    rng = random.Random(seed)
    dtype = rng.choice([torch.int8, torch.int16, torch.int16, torch.int32, torch.int64])
    channels, side = (
        rng.choice([3, 21, 96, 100, 192, 200, 384, 520, 1100]),
        rng.choice([3, 5, 7, 10, 13, 14, 19]),
    )
    shape = [70_000 // (channels * side * side * dtype.itemsize) + 2, channels, side * side]
    out, x = (
        window(rng, shape, dtype) if rng.random() < 0.25 else random_tensor(*shape, dtype=dtype)
        for _ in range(2)
    )
    options = {"use_tensor_descriptor": rng.choice([None, True]), "dynamic": rng.random() < 0.1}
    check(
        DOWN_THE_COLUMNS[seed % 3], out, x, random_tensor(channels, 1, dtype=dtype), device=device, **options
    )


def test_one_kernel_serves_every_start_and_pitch(device):
    def function(x):
        return x * 2

    compiled, kernels = compile_with_boxlift(function, dynamic=True), set()
    for start, row in (1, 1001), (3, 777), (6, 3):
        x = random_tensor(40, row + 10, dtype=torch.int16)[:, start : start + row]
        kernels.add(only_launch(run_against_eager(compiled, function, [x], device)).ptx)
    assert len(kernels) == 1


def sliced(function):
    return lambda x: function(x[:, 1:])


def biased_silu(x):
    return functional.silu(x + x[0])


def biased_gelu(x):
    return functional.gelu(x + x[0])


def affine_norm(x):
    return functional.layer_norm(x, x.shape[1:], x[0] + 2, x[1])


def channel_norm(x):
    return functional.layer_norm(x.permute(0, 2, 3, 1), x.shape[1:2])


F16, BF16, F32 = torch.float16, torch.bfloat16, torch.float32


@pytest.mark.parametrize(
    ("function", "shape", "dtype"),
    [
        pytest.param(lambda x: x.softmax(1), (4, 50_257), F16, id="softmax"),
        pytest.param(sliced(torch.neg), (256, 1024), BF16, id="slice"),
        pytest.param(lambda x: x.T.contiguous(), (383, 511), F16, id="transpose f16"),
        pytest.param(lambda x: x.T.contiguous(), (255, 319), F32, id="transpose f32"),
        pytest.param(lambda x: x.argmax(1), (600, 1031), BF16, id="argmax"),
        pytest.param(sliced(functional.silu), (600, 1032), BF16, id="silu"),
        wide(lambda x: x.argmax(1), (48, 50_257), BF16, id="argmax of a vocabulary"),
        wide(lambda x: x.argmax(1), (48, 50_304), BF16, id="aligned argmax"),
        wide(lambda x: x.min(1).indices, (6000, 197), F16, id="min of short rows"),
        wide(biased_silu, (1200, 1031), BF16, id="silu with a bias"),
        wide(sliced(functional.silu), (4000, 301), BF16, id="silu of even rows"),
        wide(sliced(lambda x: x.softmax(1)), (6000, 198), BF16, id="softmax of 197"),
        wide(sliced(lambda x: x.softmax(1)), (16_000, 78), BF16, id="softmax of 77"),
        wide(sliced(lambda x: x.sum(1)), (6000, 198), BF16, id="sums of 197"),
        wide(lambda x: x.sum(0), (2400, 1031), BF16, id="column sums"),
        wide(sliced(lambda x: x.sum(0)), (6000, 198), BF16, id="column sums of 197"),
        pytest.param(sliced(functional.gelu), (3000, 198), BF16, id="gelu of 197"),
        wide(sliced(functional.gelu), (1200, 1024), F16, id="gelu of 1023"),
        wide(biased_gelu, (6000, 197), BF16, id="gelu with a bias"),
        wide(sliced(affine_norm), (6000, 198), BF16, id="layer norm of 197"),
        pytest.param(channel_norm, (2, 384, 14, 14), F16, id="norm of 14 x 14"),
        wide(channel_norm, (8, 384, 14, 14), F32, id="norm of 14 x 14 in f32"),
        wide(channel_norm, (16, 768, 7, 7), F16, id="norm of 7 x 7"),
        wide(channel_norm, (16, 192, 13, 13), F16, id="norm of 13 x 13"),
        wide(channel_norm, (8, 96, 27, 27), F16, id="norm of 27 x 27"),
        wide(lambda x: x.softmax(1), (16, 384, 7, 7), F16, id="softmax over channels"),
    ],
)
def test_the_counts_meet_the_goals_of_aligned_rows(function, shape, dtype):
    x = random_tensor(*shape, dtype=dtype)
    launches, needed = check(function, x, exact=False).launches, x.nbytes + function(x).nbytes

    def total(name):
        return sum(getattr(launch.counters, name) for launch in launches)

    assert total("global_bytes") <= 1.15 * needed
    assert total("warp_instructions") <= 0.2 * needed
    assert total("shared_passes") <= 1.1 * total("shared_ideal_passes")


@pytest.mark.parametrize("classes", [1000, wide(1001)])
def test_cross_entropy_over_rows_that_fit_meets_the_goal(classes):
    x, target = random_tensor(300, classes, dtype=BF16), torch.randint(classes, [300])
    launches = check(functional.cross_entropy, x, target, exact=False).launches
    assert sum(launch.counters.warp_instructions for launch in launches) <= 0.2 * x.nbytes
