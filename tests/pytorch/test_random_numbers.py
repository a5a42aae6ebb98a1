"""Random numbers in kernels: the generator, the distributions, and what makes them repeat."""

import math

import pytest
import torch
import torch.nn.functional as F
from support.against_eager import compile_with_boxlift, layout, only_launch
from support.sweeps import wide
from torch.utils.checkpoint import checkpoint

import boxlift
from boxlift.pytorch.ops import random
from boxlift.pytorch.ops.philox import philox


def words(first, second):
    return torch.tensor([first, second], dtype=torch.uint32).view(torch.int64)


def test_philox_gives_the_published_answers():
    """These are the known answers of Random123 for philox2x32 with 10 rounds."""
    compiled = compile_with_boxlift(lambda counter, key: philox(counter, key))
    for counter, key, expected in [
        (words(0, 0), 0, words(0xFF1DAE59, 0x6CD10DF2)),
        (words(0xFFFFFFFF, 0xFFFFFFFF), -1, words(0x2C3F628B, 0xAB4FD7AD)),
        (words(0x243F6A88, 0x85A308D3), 0x13198A2E, words(0xDD7CE038, 0xF62A4C12)),
    ]:
        with boxlift.record() as log:
            assert compiled(counter, torch.tensor(key)) == philox(counter, torch.tensor(key)) == expected
        only_launch(log)


def test_distributions_and_seeds(device):
    def function(x):
        return (
            torch.rand_like(x),
            torch.randn(x.shape, device=x.device),
            torch.empty_like(x).uniform_(-1, 3),
            torch.empty_like(x).normal_(2, 3),
            torch.empty_like(x).bernoulli_(0.2),
            torch.randint(-3, 4, x.shape, device=x.device),
            F.dropout(x, 0.75),
        )

    # Each has its mean and its variance.
    moments = [(0.5, 1 / 12), (0, 1), (1, 4 / 3), (2, 9), (0.2, 0.16), (0, 4), (1, 3)]
    compiled, x = compile_with_boxlift(function), torch.ones(64, 64, device=device)
    torch.manual_seed(5)
    with boxlift.record() as log:
        first = compiled(x)
    assert [fallback.op for fallback in log.fallbacks] == ["aten.randint.low"]
    second = compiled(x)
    torch.manual_seed(5)
    assert all(map(torch.equal, compiled(x), first))
    samples = torch.stack([each.flatten().float().cpu() for each in (*first, *second)])
    means, variances = torch.tensor(moments * 2).t()
    # With 4,096 samples, 0.08 is five standard errors of a mean or a correlation.
    assert ((samples.mean(1) - means).abs() < 0.08 * variances.sqrt()).all()
    assert ((samples.var(1) / variances - 1).abs() < 0.15).all()
    neighbours = torch.cat([samples, samples.roll(1, 1)]).corrcoef()
    assert (neighbours - torch.eye(len(neighbours))).abs().max() < 0.08


@pytest.mark.parametrize("dtype", [torch.float32, wide(torch.float64, id="f64"), wide(torch.half, id="f16")])
def test_distributions_follow_their_cdfs(dtype, device):
    def function(x):
        return (
            torch.empty_like(x).exponential_(2),
            torch.empty_like(x).log_normal_(1, 0.5),
            torch.empty_like(x).cauchy_(3, 2),
            torch.empty_like(x).geometric_(0.3),
        )

    cdfs = [
        lambda x: 1 - (-2 * x).exp(),
        lambda x: torch.special.ndtr((x.log() - 1) / 0.5),
        lambda x: 0.5 + ((x - 3) / 2).atan() / math.pi,
        lambda x: 1 - 0.7**x,
    ]
    torch.manual_seed(5)
    with boxlift.record() as log:
        results = compile_with_boxlift(function)(torch.empty(8192, dtype=dtype, device=device))
    assert [fallback.op for fallback in log.fallbacks] == ["aten.randint.low"]
    for result, cdf in zip(results, cdfs, strict=True):
        values, counts = result.cpu().double().unique(return_counts=True)
        # The Kolmogorov-Smirnov distance of a true sample passes this limit once in 1,000 seeds.
        assert (counts.cumsum(0) / len(result) - cdf(values)).abs().max() < 1.95 / math.sqrt(len(result))


@pytest.mark.wide
def test_integers_of_any_width_and_a_normal_around_a_tensor(device):
    def function(x):
        narrow = torch.randint(-128, 128, x.shape, dtype=torch.int8, device=x.device)
        alike = torch.randint_like(x.int(), 256), torch.randint_like(x.short(), 1, 257)
        return narrow, *alike, torch.normal(x, 2.0)

    x = torch.arange(8192.0, device=device).view(64, 128).T
    torch.manual_seed(5)
    with boxlift.record() as log:
        *integers, normal = results = compile_with_boxlift(function)(x)
    assert [fallback.op for fallback in log.fallbacks] == ["aten.randint.low"]
    assert list(map(layout, results)) == list(map(layout, function(x)))
    for found, low in zip(integers, (-128, 0, 1), strict=True):
        assert found.unique().tolist() == list(range(low, low + 256))
    assert abs((normal - x).mean()) < 0.1 and abs((normal - x).std() - 2) < 0.1


@pytest.mark.parametrize("bits", [0, -1])
def test_an_exponential_is_positive_and_finite_at_the_ends_of_the_generator(bits, monkeypatch):
    monkeypatch.setattr(random._Draw, "bits", lambda draw: torch.full(draw.shape, bits))
    for dtype in torch.float16, torch.float32, torch.float64:
        rule = random.decompositions(lambda _: True)[torch.ops.aten.exponential.default]
        found = rule(torch.empty(2, dtype=dtype))
        assert ((found > 0) & found.isfinite()).all()


def test_bernoulli_takes_a_tensor_of_probabilities_and_asserts_their_range():
    def function(p):
        return torch.bernoulli(p.expand(1024, 4)), torch.empty(1024, 4, dtype=torch.bool).bernoulli_(p)

    compiled, p = compile_with_boxlift(function), torch.tensor([0, 0.1, 0.7, 1])
    torch.manual_seed(5)
    with boxlift.record() as log:
        results = compiled(p)
    assert [fallback.op for fallback in log.fallbacks] == ["aten.randint.low"]
    for found, expected in zip(results, function(p), strict=True):
        assert layout(found) == layout(expected)
        assert ((found.float().mean(0) - p).abs() <= 4 * (p * (1 - p) / len(found)).sqrt()).all()
    with pytest.raises(boxlift.KernelFault, match="between 0 and 1"):
        compiled(p + 0.1)


def dropped(x):
    return F.dropout(x * x, 0.5) * x


@pytest.mark.parametrize("where", ["nowhere", "inside", "outside"])
def test_the_gradient_has_the_forward_mask_under_checkpointing(where, device):
    def checkpointed(function):
        return lambda x: checkpoint(function, x, use_reentrant=False)

    function = compile_with_boxlift(checkpointed(dropped) if where == "inside" else dropped)
    x = torch.ones(200, device=device, requires_grad=True)
    with boxlift.record() as log:
        result = (checkpointed(function) if where == "outside" else function)(x)
    # The mask and the result come from one pass of the generator, which loads `x` and the seed's two words.
    assert sum(access.role == "load" for access in only_launch(log).accesses) == 3
    torch.rand(3, device=device)
    result.sum().backward()
    assert set(result.tolist()) == {0, 2}
    assert torch.equal(x.grad, 3 * result)


@pytest.mark.gpu
def test_each_replay_of_a_cuda_graph_draws_anew():
    compiled, x = compile_with_boxlift(dropped), torch.ones(200, device="cuda")
    torch.manual_seed(5)
    expected = compiled(x), compiled(x)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        result = compiled(x)
    torch.manual_seed(5)
    for each in expected:
        graph.replay()
        assert torch.equal(result, each)
