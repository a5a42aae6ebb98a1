"""Rows that are too long for one block: read once by a cluster or by a tuple reduction, and else twice."""

import math

import pytest
import torch
from support.against_eager import check
from torch.nn import functional

import boxlift


def reads_of_x(log):
    return sum(a.name == "x" and a.role == "load" for launch in log.launches for a in launch.accesses)


def meta(*shape, dtype=torch.bfloat16):
    return torch.empty(shape, dtype=dtype, device="meta")


def layer_norm(x):
    return functional.layer_norm(x, x.shape[-1:])


def batch_norm(x):
    return functional.batch_norm(x, None, None, training=True)


@pytest.mark.parametrize(
    ("function", "x", "reads"),
    [
        (lambda x: x.softmax(1), meta(512, 262_144), 1),
        (lambda x: x.log_softmax(1), meta(512, 50_257), 1),
        (layer_norm, meta(512, 131_072, dtype=torch.float32), 1),
        (lambda x: x.softmax(1), meta(64, 262_152), 2),
        (layer_norm, meta(64, 1 << 20), 2),
        (batch_norm, meta(128, 56, 56, 64).permute(0, 3, 1, 2), 2),
        (lambda x: x.logsumexp(1), meta(8, 1 << 22), 1),
        (lambda x: torch.var_mean(x, 0), meta(1 << 20, 64), 1),
        (lambda x: x.argmax(1), meta(1, 128_256), 1),
        (lambda x: x.min(1), meta(4, 1 << 20, dtype=torch.int8), 1),
    ],
)
def test_how_often_a_row_is_read(function, x, reads):
    log = boxlift.explain(function, x)
    assert (reads_of_x(log), log.fallbacks) == (reads, [])


@pytest.mark.wide
def test_sixteen_blocks_hold_a_row_of_three_operands(device):
    x, y, z = (torch.randint(-9, 9, (1, 262_141), dtype=torch.int32) for _ in range(3))
    log = check(lambda x, y, z: x * y + z - (x + y + z).amax(1, True), x, y, z, device=device)
    assert [launch.cluster for launch in log.launches] == [(16, 1, 1)]


def special_rows(length):
    """Ordinary, far from zero, masked but for the end, and then with each special value."""
    x = torch.randn(7, length) * 3
    x[1] += 1e4
    x[2, :-5] = x[3] = -math.inf
    x[4, length // 2], x[5, 17], x[5, -1], x[6] = math.inf, math.nan, math.nan, 2.5
    return x


def summaries(x):
    return x.logsumexp(1), x.log_softmax(1)[:, -1], x.var(1), x.argmax(1), *x.min(1)


@pytest.mark.parametrize("options", [{}, {"use_tensor_descriptor": True}], ids=["default", "tma"])
def test_tuple_reductions_of_special_values(options, device):
    log = check(summaries, special_rows(33_004), device=device, exact=False, **options)
    assert reads_of_x(log) <= 2, "the slice of the log-softmax reads its own elements again"


def test_a_shift_that_no_tuple_reduction_takes_keeps_its_infinities(device):
    def sums(x):
        return (x - x.amax(1, keepdim=True)).square().sum(1), (x - x.amin(1, keepdim=True)).exp().sum(1)

    check(sums, special_rows(33_004)[2:5], device=device, exact=False)


@pytest.mark.parametrize(
    ("shape", "dtype", "options"),
    [
        ((7, 33_001), torch.float32, {}),
        ((7, 70_000), torch.bfloat16, {"use_tensor_descriptor": True}),
        ((7, 65_536), torch.float16, {"use_tensor_descriptor": True}),
    ],
)
def test_a_cluster_holds_the_row(shape, dtype, options, device):
    def function(x):
        return x.softmax(1), x.amax(1)

    log = check(function, special_rows(shape[1]).to(dtype), device=device, exact=False, **options)
    assert [launch.cluster[0] > 1 for launch in log.launches] == [True]


def test_a_cluster_holds_a_row_of_two_axes(device):
    def function(x, weight):
        return functional.group_norm(x, 1, weight)

    x, weight = torch.randn(2, 300, 120, device=device) + 5, torch.randn(300, device=device)
    with boxlift.record() as log:
        found = torch.compile(function, backend="boxlift")(x, weight)
    torch.testing.assert_close(found, function(x.double(), weight.double()).float())
    assert [launch.cluster[0] > 1 for launch in log.launches] == [True]


def test_lengths_that_change(device):
    compiled = torch.compile(lambda x: (x.log_softmax(1), x.argmin(1)), backend="boxlift", dynamic=True)
    for length in 40_000, 900, 66_001, 270_000:
        x = torch.randn(2, length, device=device)
        torch.testing.assert_close(compiled(x), (x.log_softmax(1), x.argmin(1)), rtol=1e-5, atol=1e-5)


def test_batch_statistics_far_from_zero(device):
    x = (torch.randn(40_000, 8) + 1e4).to(device)
    found = torch.compile(batch_norm, backend="boxlift")(x)
    torch.testing.assert_close(found, batch_norm(x.double()).float(), rtol=0, atol=5e-3)


@pytest.mark.parametrize("rows", [264, 4096])
def test_two_long_rows_for_each_sm_are_not_split(rows):
    x = torch.empty(rows, 128256, dtype=torch.bfloat16, device="meta")
    (launch,) = boxlift.explain(lambda x: x.float().logsumexp(-1), x).launches
    assert launch.grid[0] >= 264
