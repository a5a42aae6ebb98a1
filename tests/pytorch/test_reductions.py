"""Reductions against eager. Integers make a sum exact in any order, so most cases compare exactly."""

import math
import random

import pytest
import torch
import torch.nn.functional as F
from support.against_eager import check, compile_with_boxlift, only_launch
from support.against_eager import random_tensor as rand
from support.random_layouts import SEEDS, random_options, random_shape, random_view
from support.sweeps import wide

import boxlift


def whole_numbers(*shape, dtype=torch.float32):
    return torch.randint(-4, 5, shape).to(dtype)


@pytest.mark.parametrize("seed", SEEDS)
def test_random_axes_of_random_views(seed, device):
    rng = random.Random(seed)
    shape = random_shape(rng) or [5]
    axes = rng.sample(range(len(shape)), rng.randint(1, len(shape)))
    dtype = rng.choice([torch.int8, torch.int16, torch.int32, torch.int64])
    a, b = (random_view(rng, shape, dtype, broadcast=broadcast) for broadcast in (False, True))
    keepdim = rng.random() < 0.5
    function = rng.choice(
        [
            lambda a, b: (a + b).sum(axes, keepdim) - 1,
            lambda a, b: ((a * b).amax(axes, keepdim), a.amin(axes, keepdim)),
            lambda a, b: a - (a + b).amin(axes, True),
            lambda a, b: (a + b, (a - b.amax(axes, True)).sum(axes)),
            lambda a, b: ((a + b).argmax(axes[0], keepdim), (a > b).all(axes)),
            lambda a, b: a.sub_((a + b).amax(axes, True)),
        ]
    )
    check(function, a, b, device=device, dynamic=rng.random() < 0.2, **random_options(rng))


@pytest.mark.parametrize(
    "function",
    [
        lambda x, w: x.softmax(-1),
        lambda x, w: x.log_softmax(-1),
        lambda x, w: F.layer_norm(x, [200], w, w),
        lambda x, w: F.rms_norm(x, [200], w),
        lambda x, w: (x + w, F.layer_norm(x + w, [200]).relu()),
        lambda x, w: (x * w).logsumexp(1),
        lambda x, w: torch.var_mean(x, 1),
        lambda x, w: x.max(1),
    ],
)
def test_row_that_fits_is_read_once_by_one_kernel(function, options):
    launch = only_launch(check(function, rand(12, 200), rand(200), exact=False, **options))
    assert [access.name for access in launch.accesses].count("x") == 1


def test_rows_that_do_not_fit(options):
    check(lambda x: (x.softmax(1), x.argmin(1), x.std(1)), rand(2, 70_000), exact=False, **options)


def test_many_long_rows_loop_in_one_kernel(options):
    launch = only_launch(check(lambda x: x.sum(1), whole_numbers(2200, 1104), **options))
    assert launch.counters is None or launch.counters.global_bytes < 1.02 * 2200 * 1104 * 4


def test_few_outputs_are_split_and_deterministic(options):
    device = options.pop("device")
    x = rand(300, 1000).to(device)
    compiled = compile_with_boxlift(lambda x: (x * x).sum().sqrt(), **options)
    with boxlift.record() as log:
        first = compiled(x)
    partial, total = log.launches
    assert partial.grid[0] > 16
    assert [access.scratch for access in partial.accesses + total.accesses] == [False, True, True, False]
    assert "atom" not in partial.ptx
    assert torch.equal(first, compiled(x))
    torch.testing.assert_close(first, x.double().norm().float())


def test_row_longer_than_a_coordinate_is_cut(options, monkeypatch):
    monkeypatch.setattr("boxlift.templates.tiled.plan.MAX_EXTENT", 2048)
    check(lambda x: x.sum(1) + 1, whole_numbers(2, 4097), **options)


def test_fill_past_the_edge_takes_no_part(options):
    def function(x):
        return (-x).amax(1), x.amin(0), x.prod(1), (x > 0).all(1), (x + 1).sum(0), (-x).argmax(1)

    check(function, 2.0 ** torch.randint(0, 2, (21, 44)), **options)


def test_nan_infinity_and_ties(device):
    x = torch.tensor([[1, math.nan, 3, math.nan], [2, 2, 0, 0], [-math.inf] * 4, [math.inf, 1, math.inf, 0]])

    def function(x):
        return x.amax(1), x.min(1), x.argmax(1), x.argmin(), x.softmax(1), x.logsumexp(1), x.nansum(1)

    check(function, x, device=device, exact=False)


@pytest.mark.parametrize("seed", [*range(4), *map(wide, range(4, 64))])
def test_the_first_extreme_among_many_ties(seed, device):
    """Few distinct values, so that most threads meet a tie, zeros of both signs, or infinity before NaN."""
    rng = random.Random(seed)
    dtype = [torch.bfloat16, torch.float32, torch.int8, torch.float16, torch.float64, torch.int64][seed % 6]
    rows, row = rng.choice([(400, 197), (72, 1031), (64, 1024), (9, 9001), (700, 100), (37, 64)])
    if dtype.is_floating_point:
        ladder = torch.tensor([-math.inf, -1, -0.0, 0, 1, math.inf, math.nan], dtype=dtype)
    else:
        ladder = torch.tensor([torch.iinfo(dtype).min, -2, -1, 0, 1, 2, torch.iinfo(dtype).max], dtype=dtype)
    highest, rarity = torch.arange(rows)[:, None] % 7, rng.choice([2, 30, 300])
    rungs = torch.where(torch.rand(rows, row + 1) < 1 / rarity, highest, torch.randint(7, (rows, row + 1)))
    x = ladder[torch.minimum(rungs, (highest - (torch.rand(rungs.shape) > 2 / rarity).long()).clamp(min=0))]
    x = x[:, 1:] if rng.random() < 0.3 else x[:, 1:].contiguous()

    def function(x):
        return x.argmax(1), (-x).min(1).indices, x.argmin(0), x.mT.argmax()

    check(function, x, device=device, use_tensor_descriptor=rng.choice([None, True]))


@pytest.mark.parametrize("length", [1000, 100_000])
def test_variance_far_from_zero(length, device):
    x = rand(2, length) + 10_000
    found = compile_with_boxlift(lambda x: x.var(1))(x.to(device))
    torch.testing.assert_close(found.cpu().double(), x.double().var(1), rtol=1e-4, atol=0)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_narrow_floats_accumulate_in_f32(dtype, device):
    found = compile_with_boxlift(lambda x: (x.sum(), x.mean()))(torch.ones(49152, dtype=dtype, device=device))
    assert [value.item() for value in found] == [49152, 1]


def test_empty_and_single_element_rows(device):
    def function(empty, single):
        return empty.sum(1), empty.prod(1), empty.any(1), empty.all(1), empty.amax(0), single.sum(1)

    check(function, rand(3, 0), rand(3, 1), device=device)


def test_reductions_beside_cat(device):
    def function(a, b):
        centered = a - a.amax(1, True)
        return (
            torch.cat([a, b], 1).sum(1),
            torch.cat([a.sum(1), b[0]]),
            torch.cat(centered.chunk(2, 1)[::-1], 1),
        )

    check(function, whole_numbers(6, 16), whole_numbers(6, 24), device=device)


def test_normalizations_over_other_axes(device):
    def function(x, w):
        return F.group_norm(x, 2, w, w), F.instance_norm(x), x.softmax(1), F.normalize(x, dim=1)

    check(function, rand(2, 8, 5, 6), rand(8), device=device, exact=False)


def padding_mask(lengths):
    return torch.arange(3001, device=lengths.device) < lengths[:, None]


@pytest.mark.parametrize(
    "function",
    [
        pytest.param(lambda lengths: padding_mask(lengths).sum(), id="all"),
        wide(lambda lengths: padding_mask(lengths).sum(1), id="rows"),
        wide(lambda lengths: padding_mask(lengths).int().argmin(1), id="argmin"),
        wide(lambda lengths: (torch.arange(200_000, device=lengths.device) % 7).sum(), id="iota"),
    ],
)
def test_a_reduction_that_streams_no_tensor_is_shared_by_many_blocks(function, device):
    log = check(function, torch.randint(3001, [70]), device=device)
    assert log.launches[0].grid[0] >= 64


def test_arange(device):
    def function(x):
        places = torch.arange(x.shape[1], device=x.device)
        return x.masked_fill(places > places[:20, None], 0), torch.arange(
            90, 3, -7, device=x.device
        ).t() * 0.5

    only_launch(check(function, rand(20, 40), device=device))
