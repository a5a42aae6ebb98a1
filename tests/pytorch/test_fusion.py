"""What fuses into one kernel, and that what cannot still comes out right."""

import pytest
import torch
import torch.nn.functional as F
from support.against_eager import check, compile_with_boxlift, methods, only_launch, run_against_eager
from support.against_eager import random_tensor as rand

import boxlift


def rotate_halves(q, cos, sin):
    low, high = q.chunk(2, -1)
    return q * cos + torch.cat([-high, low], -1) * sin


def fill_by_slices(x):
    out = torch.zeros_like(x)
    out[2:9, ::3] = x[:7, ::3] * 2
    out[11] = x[0]
    return out + 1


ONE_KERNEL = {
    "views_between_ops": (lambda a, b: ((a + 1).t()[3:20] * b).unsqueeze(0) - 2, [(24, 40), (17, 24)]),
    "reshape_of_permuted": (lambda a, b: a.permute(2, 0, 1).reshape(16, 96) + b, [(8, 12, 16), (16, 96)]),
    "slice_of_flattened": (lambda a: (a * 2).flatten()[5:333] + 1, [(24, 40)]),
    "strided_slice_of_result": (lambda a, b: (a * b)[1::2, ::4] + 1, [(24, 40), (40,)]),
    "diagonal_and_windows": (lambda a: (a + 1).diagonal().unfold(0, 8, 2) * 2, [(40, 40)]),
    "broadcasts": (lambda a, row, column: a * row + column, [(3, 20, 24), (24,), (20, 1)]),
    "outer_product": (lambda a, b: a[:, None] * b, [(70,), (36,)]),
    "outputs_of_two_shapes": (lambda a, b: (a + 1, b.t().contiguous()), [(100,), (12, 20)]),
    "cat_of_unequal_parts": (lambda a, b: torch.cat([a * 2, b.t()], 1).relu(), [(12, 20), (44, 12)]),
    "cat_then_reshape": (lambda a, b: torch.cat([a, b]).view(-1, 6) + 1, [(4, 12), (5, 12)]),
    "cat_with_empty_parts": (lambda a, b, c: torch.cat([a, b, c, a], -1), [(4, 8), (0,), (4, 0)]),
    "slice_of_cat": (lambda a, b: torch.cat([a, b], 1)[:, 3::2] * 2, [(6, 10), (6, 15)]),
    "stack_interleaves": (lambda a, b: torch.stack([a, -b], -1).flatten(-2) * 2, [(6, 16), (6, 16)]),
    "pad_and_crop": (lambda a: F.pad(a, (2, 3, -1, 4), value=1.5) * 2, [(9, 11)]),
    "rotary_embedding": (rotate_halves, [(2, 10, 64), (10, 64), (10, 64)]),
}


@pytest.mark.parametrize("case", ONE_KERNEL)
def test_is_one_kernel(case, options):
    function, shapes = ONE_KERNEL[case]
    only_launch(check(function, *(rand(*shape) for shape in shapes), **options))


def test_outputs_share_a_load_across_a_transpose_and_a_reshape(device):
    log = check(lambda x: (x + 1, x.t().contiguous(), x.view(4, 8, 64) * 2), rand(32, 64), device=device)
    assert [access.role for access in only_launch(log).accesses] == ["load", "store", "store", "store"]


def test_halves_of_a_rotation_are_read_once(device):
    log = check(rotate_halves, rand(2, 10, 64), rand(10, 64), rand(10, 64), device=device)
    assert [access.name for access in only_launch(log).accesses].count("q") == 2


def test_cat_promotes(device):
    check(lambda a, b: torch.cat([a, b]), rand(5, 8, dtype=torch.int16), rand(3, 8), device=device)


def test_assignment_to_slices(options):
    check(fill_by_slices, rand(12, 20), **options)


def test_reshape_that_strides_cannot_express_stores_its_input(options):
    log = check(lambda a, b: a.t().reshape(4, 6) + b, rand(4, 6), rand(4, 6), **options)
    assert len(log.launches) == 2


def test_many_operands_are_spread_over_kernels(device):
    log = check(lambda *xs: sum(xs), *(rand(8, 16) for _ in range(40)), device=device)
    assert 1 < len(log.launches) <= 4


def test_cat_of_many_parts(device):
    check(lambda *xs: torch.cat(xs) + 1, *(rand(4 + i % 2 * 4) for i in range(70)), device=device)


def test_long_chain(device):
    def function(x):
        for i in range(400):
            x = x + i
        return x

    assert len(check(function, rand(64, dtype=torch.int32), device=device).launches) <= 4


def test_repeated_shifts_do_not_explode(device):
    def function(x):
        for _ in range(24):
            x = x[1:] + x[:-1]
        return x

    check(function, rand(100), device=device)


def test_views_of_inputs_and_of_results_stay_views(device):
    def function(x):
        y = x + 1
        return x.t(), y, y[1:]

    x = rand(8, 8).to(device)
    of_input, result, of_result = compile_with_boxlift(function)(x)
    assert of_input.data_ptr() == x.data_ptr()
    assert of_result.data_ptr() == result[1:].data_ptr()


def test_clone_is_a_copy(device):
    x = rand(8).to(device)
    first, second = compile_with_boxlift(lambda x: (x.clone(), x.clone()))(x)
    assert len({x.data_ptr(), first.data_ptr(), second.data_ptr()}) == 3


def test_views_that_depend_on_the_storage(device):
    def function(x):
        return (x + 1).as_strided((3, 4), (2, 3), 5) * 2, x[1:].view(torch.int32) + 1

    check(function, rand(80, dtype=torch.int16)[1:], device=device)


def test_layouts_of_results_are_eagers(device):
    def function(image, bias, a):
        return image + bias, image.half(), image.contiguous(), torch.cat([image, image], 1), a.t() * 2

    image = rand(2, 8, 5, 6).contiguous(memory_format=torch.channels_last)
    check(function, image, rand(8, 1, 1), rand(12, 20)[:, :8], device=device)


def add_own_transpose(x):
    return x.add_(x.t().clone())


def swap(a, b):
    kept = a.clone()
    a.copy_(b)
    b.copy_(kept)


def shift_down(x):
    x[1:] = x[:-1].clone()


def update_and_return_old(x):
    old = x.t().contiguous()
    x.mul_(2)
    return old, x[0] + 1


def several_updates(x, y):
    x[:, ::2] += 1
    x[1].mul_(y[0])
    y.t().sub_(1)
    x[5:7].zero_()


@pytest.mark.parametrize(
    ("function", "count"),
    [(add_own_transpose, 1), (swap, 2), (shift_down, 1), (update_and_return_old, 1), (several_updates, 2)],
)
def test_updates_read_the_old_values(function, count, options):
    check(function, *(rand(136, 136) for _ in range(count)), **options)


def test_update_is_one_kernel_without_a_temporary(options):
    log = check(
        lambda x, y: x.add_(y), rand(40, 72).t()[8:, 4:28], rand(64, 24, dtype=torch.float64), **options
    )
    assert [(access.name, access.role) for access in only_launch(log).accesses] == [
        ("x", "load"),
        ("y", "load"),
        ("x", "store"),
    ]


def test_update_of_a_slice_touches_only_the_slice(options):
    def function(x):
        x[:, 32:] += x[:, :32]

    assert [role for role, _ in methods(check(function, rand(16, 64), **options))] == [
        "load",
        "load",
        "store",
    ]


def test_inputs_that_start_to_overlap(options):
    """Dynamo does not guard on this."""
    device = options.pop("device")
    compiled = compile_with_boxlift(lambda a, b: a.add_(b), **options)
    x = rand(136, 136)

    def reference(a, b):
        return a.add_(b.clone())

    run_against_eager(compiled, reference, [x, rand(136, 136).t()], device)
    run_against_eager(compiled, reference, [x, x.t()], device)


def test_update_bumps_the_version(device):
    x = rand(8).to(device)
    compile_with_boxlift(lambda x: x.add_(1))(x)
    assert x._version > 0


def test_missing_op_runs_in_pytorch_between_kernels(device):
    def function(a, b):
        early = a + 1
        independent = b.cumsum(0)
        return (early * independent).cumsum(1) + early

    log = check(function, rand(8, 8), rand(8, 8), device=device, fallbacks=["aten.cumsum.default"] * 2)
    assert len(log.launches) == 2
    assert "aten.cumsum.default" in str(log)


def test_missing_type_runs_in_pytorch(device):
    z = torch.randn(8, dtype=torch.complex64)
    log = check(lambda z: (z + z).real * 2, z, device=device, fallbacks=["aten.add.Tensor"])
    assert "complex64" in log.fallbacks[0].reason
    only_launch(log)


def test_negated_view_is_not_read_as_its_bytes():
    z = torch.randn(8, dtype=torch.complex64)
    assert torch.equal(compile_with_boxlift(lambda z: z.conj().imag + 1)(z), 1 - z.imag)


def test_gradients(device):
    def function(a, b):
        return torch.sigmoid(a * b.t()) + a

    a, b = (rand(*shape).to(device).requires_grad_() for shape in [(8, 12), (12, 8)])
    seed = rand(8, 12).to(device)
    with boxlift.record() as log:
        found = torch.autograd.grad(compile_with_boxlift(function)(a, b), (a, b), seed)
    torch.testing.assert_close(found, torch.autograd.grad(function(a, b), (a, b), seed))
    assert len(log.launches) >= 2


def test_overlapping_destinations_are_written_in_order(device):
    def function(a, b):
        a.fill_(1)
        b.fill_(2)

    compiled, shared = compile_with_boxlift(function), rand(64)
    run_against_eager(compiled, function, [rand(16), rand(16)], device)
    run_against_eager(compiled, function, [shared[:16], shared[8:24]], device)


def test_load_that_ends_beside_a_store(options):
    def function(x):
        x[:, -1] = 0
        return x + 1

    check(function, rand(64, 8), **options)


@pytest.mark.parametrize("columns", [64, 80])
def test_cache_is_updated_where_it_lies(columns):
    def function(cache, new):
        cache[:, 5:6] = new
        return cache[:, :6], cache[:, :6].cumsum(1)

    log = check(function, rand(4, 512, columns)[..., :64], rand(4, 1, 64), fallbacks=["aten.cumsum.default"])
    assert only_launch(log).counters.global_bytes == 2 * 4 * 64 * 4


def test_optimizer_step_is_one_kernel(device):
    def adam(p, g, m, v):
        m.lerp_(g, 0.125)
        v.mul_(0.75).addcmul_(g, g, value=0.25)
        p.addcdiv_(m, v.sqrt() + 1e-8, value=-0.01)

    ours = [rand(40, 8).abs().to(device) for _ in range(4)]
    theirs = [x.clone() for x in ours]
    with boxlift.record() as log:
        compile_with_boxlift(adam)(*ours)
    adam(*theirs)
    torch.testing.assert_close(ours, theirs)
    assert (len(log.launches), log.fallbacks) == (1, [])


@pytest.mark.parametrize("dtype", [torch.float8_e4m3fnuz, torch.complex64], ids=str)
def test_bits_of_a_type_that_kernels_lack(dtype, device):
    bits = torch.uint8 if dtype.itemsize == 1 else torch.int64
    only_launch(check(lambda x: x[1:].view(bits) + 1, rand(17).to(dtype), device=device))


def test_asking_about_an_intermediate_does_not_store_it(device):
    def function(a, b):
        y = torch.cat([a, b.t()], 1) * 2
        out = torch.empty_like(y)
        out[:, :8], out[:, 8:] = y[:, -8:], y[:, :-8]
        return out[1] * y.shape[1]

    only_launch(check(function, rand(6, 10), rand(14, 6), device=device, dynamic=True))


def test_layouts_that_tracing_gets_wrong(device):
    def function(x, y):
        normalized = F.batch_norm(x[None], None, None, training=True)
        return (
            x // y,
            x.div(y, rounding_mode="floor"),
            x.copysign(y),
            x.xlogy(y),
            2**x,
            F.logsigmoid(x),
            normalized,
        )

    check(function, rand(16, 8).t(), rand(8, 16).abs(), device=device, exact=False)


@pytest.mark.parametrize("memory_format", [torch.contiguous_format, torch.channels_last], ids=str)
@pytest.mark.parametrize(
    "function",
    [
        lambda x: F.pixel_shuffle(x, 2),
        lambda x: F.pixel_unshuffle(x, 2),
        lambda x: F.channel_shuffle(x, 4),
        lambda x: x.repeat(2, 1, 1, 3, 1),
        lambda x: x.roll((1, -2), (2, 3)),
        lambda x: (x.tril(1), x.triu(-2)),
        lambda x: x.index_put_([x[..., 0] > 0], torch.tensor(2.0, device=x.device)),
    ],
)
def test_rearrangements(function, memory_format, device):
    assert check(function, rand(2, 8, 4, 6).contiguous(memory_format=memory_format), device=device).launches


@pytest.mark.parametrize("dtype", [torch.float8_e4m3fn, torch.float8_e5m2], ids=str)
def test_fp8_casts_are_eagers(dtype):
    def function(x, codes):
        return (x * 2).to(dtype).float(), codes.view(dtype).t().to(torch.bfloat16), x[:9].to(dtype)

    every_code = torch.arange(256, dtype=torch.uint8).view(16, 16)
    values = every_code.view(dtype).float().flatten()
    ties = torch.cat([(values[1:] + values[:-1]) / 2, torch.tensor([464, 61440, -61440, 1e30, torch.inf])])
    x = torch.cat([values, ties, ties.nextafter(ties * 2), ties.nextafter(ties * 0)]) / 2
    only_launch(check(function, x, every_code))


@pytest.mark.parametrize("dynamic", [False, True])
def test_a_reduction_fuses_with_work_on_the_halves_of_its_row(dynamic, device):
    def rotate_normalized(x, cos, sin):
        normed = (x - x.amax(-1, True)) * (x * x).sum(-1, True)
        low, high = normed.transpose(0, 1).chunk(2, -1)
        return torch.cat([low * cos - high * sin, high * cos + low * sin], -1)

    inputs = (rand(*shape, dtype=torch.int64) for shape in [(5, 3, 24), (5, 12), (5, 12)])
    launch = only_launch(check(rotate_normalized, *inputs, device=device, dynamic=dynamic))
    assert launch.bytes == 8 * (2 * 5 * 3 * 24 + 2 * 5 * 12)


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x[:, ::2] * x.sum(1, True),
        lambda x: x[:, 3:7] - x.argmax(1, True),
        lambda x: x[:2] + x.amin((0, 2), True),
        lambda x: (x[..., :3] * x.sum(2, True)).amax(2),
        lambda x: x[:, :4] * x.sum((1, 2), True),
    ],
)
def test_a_consumer_may_walk_any_half_of_a_reduced_row(function, device):
    check(function, rand(4, 8, 6, dtype=torch.int32), device=device)


@pytest.mark.parametrize("step", [2, 3])
def test_strided_slices_that_interleave_need_no_cut_at_their_ends(step):
    def function(x):
        parts = (x[:, start::step] * (start + 2) for start in range(step))
        return sum(torch.zeros(x.shape).slice_scatter(part, 1, i, None, step) for i, part in enumerate(parts))

    launch = only_launch(check(function, torch.randn(16, 24)))
    assert len(launch.accesses) == 2 * step
