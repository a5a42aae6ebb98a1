"""What the planner does for speed's sake must change no result, and must show in the counters."""

import random

import pytest
import torch
from support.against_eager import check, compile_with_boxlift, only_launch, random_tensor
from support.random_layouts import SEEDS
from torch.nn import functional

import boxlift
from boxlift.lowering.ptx.ptxas import assemble
from boxlift.target import H100
from boxlift.templates.operands import Route

SHORTCUT_FUNCTIONS = {
    "exp": torch.exp,
    "expm1": torch.expm1,
    "erf": torch.erf,
    "tanh": torch.tanh,
    "sigmoid": torch.sigmoid,
    "silu": functional.silu,
    "softplus": functional.softplus,
    "mish": functional.mish,
    "log": torch.log,
    "gelu": functional.gelu,
    "tanh gelu": lambda x: functional.gelu(x, approximate="tanh"),
}


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_quick_functions_round_as_float64_does_for_every_input(dtype, device):
    x = torch.arange(2**16, dtype=torch.int32).to(torch.int16).view(dtype)
    with boxlift.record() as log:
        found = compile_with_boxlift(lambda x: [f(x) for f in SHORTCUT_FUNCTIONS.values()])(x.to(device))
    assert "div.rn" not in only_launch(log).ptx
    for (name, function), ours in zip(SHORTCUT_FUNCTIONS.items(), found, strict=True):
        exact, ours, info = function(x.double()), ours.cpu(), torch.finfo(dtype)
        # The formulas themselves lose the far negative tail: to a cancelling sum, or an exp that overflows.
        floor = {"gelu": 2e-7, "tanh gelu": 1e-14, "silu": 1e-35, "sigmoid": 2e-38}.get(name, 0)
        half_a_unit = info.eps / 2 * exact.abs().clamp(min=info.smallest_normal)
        near = (ours.double() - exact).abs() <= 1.02 * half_a_unit + floor
        same = (ours == exact.to(dtype)) | (ours.isnan() & exact.isnan())
        assert x[~(near | same)].tolist() == [], name


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_flushing_subnormal_numbers_shows_in_no_result(dtype, device):
    def functions(x):
        pairs = torch.stack([x.clamp(-200, 0), torch.zeros_like(x)], 1)
        scaled = (x.float().exp() * 2.0**120).to(dtype)
        return functional.silu(x), x.exp(), x.tanh(), x.erf(), x.expm1(), scaled, pairs.softmax(1)

    x = torch.arange(2**16, dtype=torch.int32).to(torch.int16).view(dtype)
    x = x[x.isfinite()]
    with boxlift.record() as log:
        found = compile_with_boxlift(functions)(x.to(device))
    for number, (ours, exact) in enumerate(zip(found, functions(x.float()), strict=True)):
        lost = (ours.cpu() == 0) & (
            exact.abs() >= torch.finfo(dtype).smallest_normal * torch.finfo(dtype).eps
        )
        # Below -87, SiLU's divisor is past what the approximate division takes.
        assert x[lost.view(len(x), -1).any(1) & ((x > -87) | (number > 0))].tolist() == [], number
    assert any("ex2.approx.ftz" in launch.ptx for launch in log.launches)


@pytest.mark.parametrize(
    ("function", "dtype"),
    [
        (lambda x: functional.silu(x) * x, torch.bfloat16),
        (functional.gelu, torch.bfloat16),
        (lambda x: x.log_softmax(1), torch.bfloat16),
        (lambda x: x.softmax(1), torch.float16),
    ],
    ids=["swiglu", "gelu", "log_softmax", "softmax"],
)
def test_no_instruction_is_spent_on_subnormal_numbers_that_are_lost_anyway(function, dtype):
    ptx = only_launch(boxlift.explain(function, torch.empty(8, 256, dtype=dtype, device="meta"))).ptx
    assert "ex2.approx.ftz.f32" in ptx
    assert "ex2.approx.f32" not in ptx and "div.approx.f32" not in ptx


def test_f32_results_and_steps_before_a_jump_keep_libdevice(device):
    def function(x):
        return x.exp(), (x + 1).exp().floor().half()

    log = check(function, torch.randn(300), device=device, exact=False)
    (quick,) = check(lambda x: x.exp().half(), torch.randn(300), device=device, exact=False).launches
    assert "fma.rm" not in quick.ptx
    assert only_launch(log).ptx.count("fma.rm") == only_launch(log).ptx.count("ex2.approx") > 0


@pytest.mark.parametrize("width", [40, 776, 1280, 5120])
def test_rows_whose_length_is_no_power_of_two(width, options):
    def function(x, weight):
        return (x - x.amax(1, keepdim=True)) * weight + x.sum(1, keepdim=True)

    x, weight = (random_tensor(*shape, dtype=torch.int32) - 200 for shape in ([531, width], [width]))
    check(function, x[:, :width], weight, **options)


def test_misaligned_rows_beside_aligned_ones_stop_at_the_same_cut(device):
    def function(out, x, y):
        out.copy_(x + y - y.amin(1, keepdim=True))

    out, x = (random_tensor(300, 769, dtype=torch.int16)[:, 1:] for _ in range(2))
    check(function, out, x, random_tensor(300, 768, dtype=torch.int16), device=device)


def test_long_row_travels_in_one_copy_each_way(device):
    x = torch.randn(3, 5120)
    log = check(lambda x: x - x.amax(1, keepdim=True), x, device=device, use_tensor_descriptor=True)
    assert only_launch(log).ptx.count("cp.async.bulk.tensor") == 2


@pytest.mark.parametrize("steps", [1, 4, 5, 11])
def test_ring_of_copies_wraps_around(steps, device):
    x = random_tensor(2 * H100.multiprocessors * 8, 256 * steps - 4, dtype=torch.int32)
    check(lambda x: x.amax(1), x - 200, device=device, use_tensor_descriptor=True)


def test_sum_skips_its_mask_only_where_the_fill_adds_nothing(options):
    def function(x, by_row):
        return (x * x).sum(1), (x * by_row).sum(1), (x + 1).sum(1)

    by_row = torch.tensor([[1.0], [torch.inf], [2.0]])
    check(function, torch.randint(1, 9, (3, 100)).float(), by_row, **options)


def test_layer_norm_stays_within_its_counts():
    def function(x, weight, bias):
        return functional.layer_norm(x, [768], weight, bias)

    inputs = [random_tensor(*shape, dtype=torch.float16) for shape in ([1024, 768], [768], [768])]
    launch = only_launch(check(function, *inputs, exact=False))
    needed = 2 * inputs[0].nbytes
    assert launch.counters.warp_instructions < 0.15 * needed
    assert launch.counters.global_bytes < 1.3 * needed
    assert assemble(launch.ptx).kernels[launch.entry].registers <= 64


@pytest.mark.parametrize(
    "function", [torch.neg, lambda x: x.amax(1), torch.amax], ids=["pointwise", "rows", "everything"]
)
def test_small_tensor_spreads_over_the_chip(function):
    assert check(function, torch.randn(160, 512)).launches[0].grid[0] >= H100.multiprocessors


def test_four_kernels_serve_every_softmax_row_up_to_4096():
    compiled = compile_with_boxlift(lambda x: x.softmax(-1), dynamic=True)
    with boxlift.record() as log:
        for length in 128, 8, 77, 500, 513, 1024, 1025, 4095, 4096:
            x = torch.randn(3, length)
            torch.testing.assert_close(compiled(x), x.softmax(-1))
    assert len({launch.ptx for launch in log.launches}) <= 4


def test_tiny_transpose_goes_by_pointer():
    def methods(size):
        launch = only_launch(check(lambda x: x.T.contiguous(), torch.randn(size, size)))
        return {access.method for access in launch.accesses}

    assert (methods(16), methods(32)) == ({"pointer"}, {"tma"})


def test_f32_weights_beside_16_bit_rows_do_not_collide_on_the_banks():
    x, weight = random_tensor(512, 1024, dtype=torch.int16), random_tensor(1024, dtype=torch.int32)
    counters = only_launch(check(lambda x, w: (x * w).short(), x, weight)).counters
    assert counters.shared_passes == counters.shared_ideal_passes


@pytest.mark.parametrize("seed", SEEDS[::3])
def test_packed_rows(seed, device):
    rng = random.Random(seed)
    dtype, row = rng.choice([torch.int8, torch.int16, torch.int32]), rng.choice([3, 9, 21, 49, 77])
    planes, rows = rng.choice([1, 1, 3, 6]), 300_000 // row // rng.choice([1, 2]) + rng.randrange(16)
    rows //= planes

    def dense_planes():
        return random_tensor(planes, 16 * (rows // 16 + 1), row, dtype=dtype)[:, :rows]

    functions = [
        lambda out, x, by_row: out.copy_(x * by_row),
        lambda out, x, by_row: out.copy_(x - x.amin(2, keepdim=True)),
        lambda out, x, by_row: x.sum(2),
    ]
    inputs = dense_planes(), dense_planes(), random_tensor(planes, rows, 1, dtype=dtype)
    (nest,) = only_launch(check(rng.choice(functions), *inputs, device=device))._plan.plan.nests
    assert Route.PACKED in [transfer.route for transfer in nest.sub_kernel.transfers]


def test_softmax_over_an_odd_length_wastes_no_traffic():
    x = torch.randn(2400, 197).half()
    counters = only_launch(check(lambda x: x.softmax(1), x, exact=False)).counters
    assert counters.global_bytes < 1.05 * 2 * x.nbytes
    assert counters.shared_passes == counters.shared_ideal_passes


@pytest.mark.parametrize(("channels", "dtype"), [(192, torch.float16), (64, torch.float32)], ids=str)
def test_layer_norm_over_the_channels_of_an_image_has_no_bank_conflicts(channels, dtype):
    def function(x):
        return functional.layer_norm(x.permute(0, 2, 3, 1), [channels])

    counters = only_launch(
        check(function, random_tensor(2, channels, 28, 28, dtype=dtype), exact=False)
    ).counters
    assert counters.shared_passes == counters.shared_ideal_passes


def test_a_few_long_rows_take_a_whole_cluster_each():
    log = boxlift.explain(lambda x: x.softmax(1), torch.empty(4, 32_000, dtype=torch.bfloat16, device="meta"))
    assert only_launch(log).grid[0] == 4 * 8


def test_image_with_three_channels_is_transposed_without_bank_conflicts():
    launch = only_launch(check(lambda x: x.permute(2, 0, 1).contiguous(), torch.randn(256, 256, 3)))
    assert launch.counters.shared_passes == launch.counters.shared_ideal_passes
