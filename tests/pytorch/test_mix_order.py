"""Work on rows and reductions down the columns of the same data take one pass, as in a norm's backward."""

import pytest
import torch
from support.against_eager import check, compile_with_boxlift, random_tensor
from support.sweeps import wide
from torch.nn import functional

import boxlift
from boxlift.lowering.ptx.ptxas import assemble


def reads(log, name):
    return sum(a.name == name and a.role == "load" for launch in log.launches for a in launch.accesses)


def rms_norm_by_hand(x, weight, bias):
    wide = x.to(torch.promote_types(x.dtype, torch.float32))
    return weight * (wide * torch.rsqrt(wide.pow(2).mean(-1, keepdim=True) + 1e-5)).to(x.dtype) + bias


def layer_norm(x, weight, bias):
    return functional.layer_norm(x, weight.shape, weight, bias)


@pytest.mark.parametrize(
    ("norm", "dynamic"), [(layer_norm, False), (rms_norm_by_hand, True)], ids=["layer norm", "rms norm"]
)
def test_a_norms_backward_reads_its_gradient_once(norm, dynamic, device):
    compiled = compile_with_boxlift(norm, dynamic=dynamic)
    for rows in (301, 5) if dynamic else (301,):
        inputs = [torch.randn(shape, device=device, requires_grad=True) for shape in ([2, rows, 96], 96, 96)]
        gradient, result = torch.randn_like(inputs[0]), compiled(*inputs)
        with boxlift.record() as log:
            found = torch.autograd.grad(result, inputs, gradient)
        wide = [each.detach().double().requires_grad_() for each in inputs]
        expected = torch.autograd.grad(norm(*wide), wide, gradient.double())
        torch.testing.assert_close(found, [each.float() for each in expected], rtol=1e-5, atol=1e-4)
        assert (len(log.launches), reads(log, "tangents_1"), log.fallbacks) == (2, 1, [])


def both_ways(x, y):
    return (x - y.amax(-1, keepdim=True)) * y, x.amin(-1), (x * y).sum(0) + 1, x.amax(0)


def test_ragged_tiles_by_every_route(options):
    x, y = (random_tensor(531, 200, dtype=torch.int32) - 200 for _ in range(2))
    log = check(both_ways, x, y, **options)
    assert (reads(log, "x"), reads(log, "y")) == (1, 1)


@pytest.mark.parametrize("shape", [(259, 8200), *(wide(s) for s in [(2000, 49), (300, 2049)])])
def test_long_and_odd_rows(shape, device):
    x = random_tensor(*shape, dtype=torch.int16)
    log = check(lambda x: (x - x.amax(1, keepdim=True), x.amin(0)), x, device=device)
    assert reads(log, "x") == 1


def test_a_column_reduction_takes_the_rows_results_from_registers(device):
    def function(x):
        centered = x - x.amax(1, keepdim=True)
        return centered, centered.sum(0), x.sum(0)

    log = check(function, random_tensor(300, 64, dtype=torch.int32), device=device)
    assert (len(log.launches), reads(log, "x")) == (2, 1)


def test_rows_that_need_the_columns_results_wait_for_them(device):
    def function(x):
        return x - x.amax(1, keepdim=True) - x.amin(0), x.sum(0) + x.sum(1)

    check(function, random_tensor(300, 300, dtype=torch.int32), device=device)


def test_columns_read_what_an_updated_input_held(device):
    def function(x, total):
        total.add_(x.sum(0, dtype=x.dtype))
        x.sub_(x.amax(1, keepdim=True))

    check(function, *(random_tensor(*s, dtype=torch.int32) for s in ([300, 64], [64])), device=device)


@pytest.mark.parametrize("width", [4096, *(wide(n) for n in (768, 5120, 8192, 16_384, 65_536))])
def test_full_size_backward_moves_six_bytes_an_element_and_spills_nothing(width):
    def backward(gradient, x, weight, mean, scale):
        wanted = [True] * 3
        return torch.ops.aten.native_layer_norm_backward(
            gradient, x, [width], mean, scale, weight, weight, wanted
        )

    with torch.device("meta"):
        gradient, x = (torch.empty(16_384, width, dtype=torch.bfloat16) for _ in range(2))
        inputs = gradient, x, x.new_empty(width), torch.empty(16_384, 1), torch.empty(16_384, 1)
    log = boxlift.explain(backward, *inputs)
    assert log.bytes < 1.05 * 3 * x.nbytes
    launch = log.launches[0]
    assert assemble(launch.ptx).kernels[launch.entry].spill_store_bytes == 0


def test_a_matmul_waits_for_the_column_sums_that_its_epilogue_reads(device):
    def function(x, a, b, y):
        return x @ a, x @ b + y.sum(0), y - y.amax(1, True)

    inputs = (torch.randint(-1, 2, shape).half() for shape in [(128, 16), (16, 64), (16, 64), (300, 64)])
    check(function, *inputs, device=device, use_templates=True)


def test_a_matmul_is_stored_for_the_column_sums_that_it_is_added_to(device):
    def function(x, a, b, y):
        first = x @ a
        return y - y.amax(1, True), y.sum(0) + first[0], first * (x @ b)

    inputs = (torch.randint(-1, 2, shape).half() for shape in [(64, 32), (32, 64), (32, 64), (256, 64)])
    check(function, *inputs, device=device, use_templates=True)


def test_work_on_a_matmuls_rows_and_columns_is_not_its_epilogue(device):
    def function(x, a):
        y = x @ a
        return y.sum(0), y - y.amax(1, True)

    inputs = (torch.randint(-1, 2, shape).half() for shape in [(300, 16), (16, 64)])
    check(function, *inputs, device=device, use_templates=True)
