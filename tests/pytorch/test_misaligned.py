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
