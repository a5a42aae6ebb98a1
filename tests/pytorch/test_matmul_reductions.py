"""Epilogues whose values a reduction reads too, and epilogues that store its partial results."""

import random
import re
from functools import partial

import pytest
import torch
from support.against_eager import check, compile_with_boxlift, run_against_eager
from support.matmuls import names, prefer, whole
from support.sweeps import wide
from torch.nn.functional import cross_entropy, gelu, layer_norm, linear

import boxlift
from boxlift.lowering.ptx.ptxas import assemble
from boxlift.templates.matmul import partials


@pytest.fixture
def run(device, monkeypatch):
    monkeypatch.setattr(partials, "MIN_REDUCED_EXTENT", 65)
    prefer(monkeypatch, 2)
    return partial(check, device=device, use_templates=True)


def accessed(launch, role):
    return [each.name for each in launch.accesses if each.role == role]


def stores_partials(log):
    return any("partials" in accessed(each, "store") for each in log.launches if each.name == "matmul")


def explained(function, *shapes):
    inputs = (torch.empty(shape, dtype=torch.bfloat16, device="meta") for shape in shapes)
    return boxlift.explain(function, *inputs)


def residual_and_norm(x, weight, residual):
    y = x @ weight + residual
    return y, y - y.amax(-1, keepdim=True)


def test_a_residual_joins_the_matmul_although_a_norm_reads_the_sum(run):
    log = run(residual_and_norm, whole(24, 16), whole(16, 40), whole(24, 40))
    assert names(log) == ["matmul", "reduction"]
    assert "residual" in accessed(log.launches[0], "load")
    assert len(accessed(log.launches[1], "load")) == 1


@pytest.mark.wide
def test_a_residual_stays_with_the_norm_if_the_matmuls_result_is_stored_anyway():
    def function(x, weight, residual):
        y = x @ weight
        return y, y + residual, layer_norm(y + residual, [1024])

    assert explained(function, *[(1024, 1024)] * 3).bytes == 2 * 7 * 1024**2


@pytest.mark.wide
def test_random_numbers_stay_with_the_norm():
    def function(x, weight, residual):
        y, mask = torch.native_dropout(x @ weight, 0.1, True)
        return mask, y + residual, layer_norm(y + residual, [1024])

    matmul, *_ = explained(function, *[(1024, 1024)] * 3).launches
    assert accessed(matmul, "load") == ["x", "weight"]


REDUCTIONS = {
    "column sums": lambda y, other: y.float().sum(-2),
    "row maxima": lambda y, other: (y - 100).amax(-1),
    "row sums": lambda y, other: (y + 1).float().sum(-1),
    "column minima": lambda y, other: (y + 100).amin(-2),
    "leading sums": lambda y, other: (y + 1).float().flatten(0, -2).sum(0),
    "total": lambda y, other: (y - other).float().abs().sum(),
    "dot": lambda y, other: (y * other).float().sum(-1) * 2 + other[..., 0],
    "two": lambda y, other: torch.stack([y.float().sum(-1), y.float().amax(-1)]),
    "both axes": lambda y, other: (y.float().sum(-1), y.float().sum(-2)),
    "argmax": lambda y, other: y.argmax(-1),
    "column argmin": lambda y, other: (y + 100).argmin(-2),
    "any": lambda y, other: (y == 0).any(-1),
    "column all": lambda y, other: (y + 1 != 1).all(-2),
    "count": lambda y, other: (y > other).sum(-1),
    "of another tensor too": lambda y, other: ((y * other).float().sum(-1), other.float().sum(-1)),
    "shifted": lambda y, other: (y[..., 1:] * y[..., :-1]).float().sum(-1),
}


def reducing(name):
    def function(a, b, other):
        y = (a @ b).relu()
        return y, REDUCTIONS[name](y, other)

    return function


@pytest.mark.parametrize("name", ["column sums", "row maxima", *map(wide, list(REDUCTIONS)[2:13])])
def test_the_epilogue_stores_partial_results(name, run):
    """Neither axis is a multiple of its block, and the zeros past their ends would change the results."""
    m, n = (95, 72) if name.startswith(("column", "leading")) else (72, 120)
    log = run(reducing(name), whole(m, 16), whole(16, n), whole(m, n))
    assert stores_partials(log)
    assert "partials" in accessed(log.launches[1], "load")


@pytest.mark.wide
@pytest.mark.parametrize("seed", range(64))
def test_random_reductions_layouts_and_tiles(seed, run, monkeypatch):
    pick = random.Random(seed).choice
    tile = pick(
        [{}, {"rows": 128, "ping_pong": False}, {"ping_pong": True}, {"cluster": 2}, {"columns": 256}]
    )
    prefer(monkeypatch, pick([2, 4]), **tile)
    batch, m, n = pick([(), (), (2,)]), pick([8, 72, 128, 201]), pick([8, 77, 128, 264])
    a, b = pick([whole(*batch, m, 16), whole(*batch, 16, m).mT]), whole(*pick([batch, ()]), 16, n)
    function, transposes = reducing(list(REDUCTIONS)[seed % len(REDUCTIONS)]), pick([False, False, True])

    def transposed(a, b, other):
        y, reduced = function(a, b, other)
        return y.mT.contiguous(), reduced

    run(transposed if transposes else function, a, b, pick([whole(*batch, m, n), whole(n)]))


@pytest.mark.wide
@pytest.mark.parametrize("name", ["column sums", "row maxima"])
def test_changing_sizes(name, run, device):
    function = reducing(name)
    compiled = compile_with_boxlift(function, dynamic=True, use_templates=True)
    for m, n in (128, 192), (88, 120), (200, 264), (8, 16):
        log = run_against_eager(compiled, function, (whole(m, 16), whole(16, n), whole(m, n)), device)
        assert stores_partials(log) or m == 8


def update_operand(a, b, other):
    y = a @ b + other
    total = (y * other).float().sum(0)
    a.add_(1), other.mul_(2)
    return y, total


def update_with_result(a, b, other):
    before = (other * (a @ b)).float().sum(0)
    other.add_(a @ b)
    return before, other.float().sum(-1)


def scatter_between(a, b, other):
    y = a @ b
    other.index_put_((torch.arange(3, device=y.device) * 5,), y[:3])
    return y, (y * other).float().sum(0)


def reads_later_result(a, b, other):
    y = a @ b
    z = other.flip(0) + y.amax(-1, keepdim=True)
    return y, z, (y * z).float().sum(0)


def reads_second_matmul(a, b, other):
    y, z = a @ b, (a + 1) @ b
    return y, z, (y * z).float().sum(0), (y + other, z.float().sum(-1))


@pytest.mark.parametrize(
    "function",
    [
        update_operand,
        *map(wide, [update_with_result, scatter_between, reads_later_result, reads_second_matmul]),
    ],
)
def test_other_readers_and_updates_keep_their_order(function, run):
    run(function, whole(72, 8), whole(8, 72), whole(72, 72))


def training_step(x, up, up_bias, down, down_bias, head, labels):
    hidden = x + linear(gelu(linear(x, up, up_bias)), down, down_bias)
    return cross_entropy(linear(layer_norm(hidden, hidden.shape[-1:]), head).float(), labels)


@pytest.mark.wide
def test_a_training_step_is_as_close_to_f64_as_eager_is(run, device):
    torch.manual_seed(0)
    shapes = [(88, 32), (72, 32), (72,), (32, 72), (32,), (125, 32)]
    tensors, labels = [torch.randn(shape).bfloat16() / 4 for shape in shapes], torch.randint(125, (88,))

    def results(function, dtype, device):
        inputs = [each.to(device, dtype, copy=True).requires_grad_() for each in tensors]
        loss = function(*inputs, labels.to(device))
        return [each.cpu().double() for each in (loss, *torch.autograd.grad(loss, inputs))]

    with boxlift.record() as log:
        found = results(compile_with_boxlift(training_step, use_templates=True), torch.bfloat16, device)
    exact, eager = (results(training_step, dtype, "cpu") for dtype in (torch.float64, torch.bfloat16))
    for ours, theirs, wanted in zip(found, eager, exact, strict=True):
        assert (ours - wanted).norm() <= 1.5 * (theirs - wanted).norm() + 1e-4 * wanted.norm()
    fused = [
        each.entry for each in log.launches if each.name == "matmul" and "partials" in accessed(each, "store")
    ]
    assert any("softmax" in entry for entry in fused)
    assert any("gelu_backward" in entry for entry in fused)


@pytest.mark.wide
def test_infinities_and_nan_pass_through_partial_softmax_sums(run):
    def function(a, b, bias):
        y = a @ b + bias
        return y, y.float().logsumexp(-1)

    bias = torch.zeros(8, 136, dtype=torch.float16)
    bias[0, :64], bias[1], bias[2, 70], bias[3, 130], bias[4, 128:] = (
        -torch.inf,
        -torch.inf,
        torch.inf,
        torch.nan,
        -torch.inf,
    )
    assert stores_partials(run(function, whole(8, 16), whole(16, 136), bias))


def logits_and_sums(x, weight):
    logits = linear(x, weight)
    return logits, logits.float().logsumexp(-1)


def activation_and_bias_gradients(gradient, weight, saved):
    result = torch.ops.aten.gelu_backward(gradient @ weight, saved)
    return result, result.sum(0)


@pytest.mark.parametrize(
    ("function", "shapes"),
    [
        (activation_and_bias_gradients, [(8192, 4096), (4096, 4096), (8192, 4096)]),
        wide(activation_and_bias_gradients, [(25216, 768), (768, 3072), (25216, 3072)]),
        wide(activation_and_bias_gradients, [(8191, 4096), (4096, 4096), (8191, 4096)]),
        wide(logits_and_sums, [(8192, 4096), (128256, 4096)]),
        wide(logits_and_sums, [(16384, 768), (50257, 768)]),
    ],
)
def test_full_size_kernels_read_no_result_again_and_assemble_cleanly(function, shapes):
    matmul, *others = explained(function, *shapes).launches
    assert {name for each in others for name in accessed(each, "load")} == {"partials"}
    assert not re.search(r"[1-9]\d* bytes spill|C75\d\d|Performance Loss", assemble(matmul.ptx).report)


def test_the_scales_of_row_blocks_do_not_take_the_memory_of_an_operand(run):
    """A has as many elements as the scales, in the same layout, and nothing reads it afterwards."""

    def function(x, weight):
        blocks = ((x + 1) @ weight).unflatten(-1, (-1, 64))
        largest = blocks.amax(-1, keepdim=True)
        return blocks - largest, largest

    assert names(run(function, whole(8, 8), whole(8, 512))) == ["pointwise", "matmul"]


def test_a_reduction_of_two_results_that_lie_side_by_side(run):
    def function(a, b):
        both = torch.cat([y := a @ b, y.relu()])
        return both, both.amax(0)

    run(function, whole(8, 8), whole(8, 64))


@pytest.mark.wide
@pytest.mark.parametrize(("value_width", "launches"), [(72, 1), (75, 2)], ids=["by TMA", "by pointer"])
def test_q_and_k_that_reduce_their_heads_share_a_launch_with_v(value_width, launches, run):
    def function(x, *weights):
        q, k, v = (linear(x, weight) for weight in weights)
        heads = [each.unflatten(-1, (-1, 128)) for each in (q, k)]
        return v, [each - each.amax(-1, keepdim=True) for each in heads]

    log = run(function, whole(72, 16), whole(256, 16), whole(128, 16), whole(value_width, 16))
    assert names(log) == ["matmul"] * launches
