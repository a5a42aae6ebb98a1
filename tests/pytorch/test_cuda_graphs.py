"""`mode="reduce-overhead"`: on a card in PyTorch's CUDA-graph trees, and without one in a model of them."""

import copy

import pytest
import torch
from support.graph_trees import GraphTrees
from torch.utils.checkpoint import checkpoint

import boxlift
from boxlift.pytorch.runtime import cuda_graphs

STEPS = 4


@pytest.fixture
def replays(device, monkeypatch):
    """A function that tells how many CUDA graphs have been replayed."""
    if device == "cpu":
        trees = GraphTrees(monkeypatch)
        return lambda: sum(each.replays + each.captures for each in trees.functions)
    seen, replay = [], torch.cuda.CUDAGraph.replay
    monkeypatch.setattr(torch.cuda.CUDAGraph, "replay", lambda graph: (seen.append(None), replay(graph)))
    return lambda: len(seen)


@pytest.fixture
def trees(monkeypatch):
    return GraphTrees(monkeypatch)


@pytest.fixture
def trees_beside_a_host(monkeypatch):
    """Meta tensors stand for the card's, so that CPU tensors can be the host's."""
    return GraphTrees(monkeypatch, card="meta")


def captured(function, **settings):
    torch.compiler.reset()
    return torch.compile(function, backend="boxlift", mode="reduce-overhead", fullgraph=True, **settings)


def network(device):
    return torch.nn.Sequential(torch.nn.Linear(8, 12), torch.nn.SiLU(), torch.nn.Linear(12, 4)).to(device)


@torch.no_grad()
def test_replays_see_new_inputs_and_changed_weights(device, replays):
    compiled, logs = captured(model := network(device)), []
    for _ in range(STEPS):
        x = torch.randn(5, 8, device=device)
        with boxlift.record() as log:
            torch.testing.assert_close(compiled(x), model(x))
        logs.append(([(each.entry, each.dependent) for each in log.launches], log.fallbacks, log.peak_bytes))
        model[0].weight.mul_(1.5)
    assert replays() == STEPS - 1
    assert logs == logs[:1] * STEPS, "a recording lists what a replay launches"
    assert {dependent for _, dependent in logs[0][0]} == {True}
    model[2].weight.data = torch.randn(4, 12, device=device)
    torch.testing.assert_close(compiled(x), model(x))


def test_training(device, replays):
    models = [model := network(device), copy.deepcopy(model)]
    calls = captured(model), models[1]
    for _ in range(STEPS):
        x = torch.randn(5, 8, device=device)
        for each, call in zip(models, calls, strict=True):
            call(x).square().sum().backward()
            torch.optim.SGD(each.parameters(), lr=0.01).step()
            each.zero_grad()
    torch.testing.assert_close(*(list(each.parameters()) for each in models))
    assert replays() == 2 * (STEPS - 1)


def test_weights_are_static_in_both_graphs_and_nothing_else_is(trees):
    captured(network("cpu"))(torch.randn(5, 8, requires_grad=True)).sum().backward()
    forward, backward = trees.functions
    assert (len(forward.static), len(forward.settings["placeholders"])) == (4, 5)
    assert len(backward.static) == 2, "each weight is saved, and must not be copied at each step"
    assert [forward.settings["is_inference"], forward.settings["is_backward"]] == [False, False]
    assert backward.settings["is_backward"]


@pytest.mark.parametrize("is_static", [True, False])
def test_a_cache_is_updated_in_place(is_static, device, replays):
    def decode(cache, position, token):
        return cache.index_copy_(0, position, token * 2).sum(0)

    caches, compiled = [torch.zeros(STEPS, 8, device=device) for _ in range(2)], captured(decode)
    if is_static:
        torch._dynamo.mark_static_address(caches[0])
    for step in range(STEPS):
        others, version = (
            (torch.tensor([step], device=device), torch.randn(1, 8, device=device)),
            caches[0]._version,
        )
        torch.testing.assert_close(compiled(caches[0], *others), decode(caches[1], *others))
        assert torch.equal(*caches)
        assert caches[0]._version > version
    assert replays() == (STEPS - 1 if is_static else 0)


def test_each_size_is_captured_up_to_a_limit(device, replays, monkeypatch, caplog):
    def function(x):
        return x.sum(0) * x.shape[0], x.shape[0] + 1

    monkeypatch.setattr(cuda_graphs, "MAX_SIZES", 2)
    compiled = captured(function, dynamic=True)
    for rows in (3, 5, 7) * 3:
        x = torch.randn(rows, 8, device=device)
        torch.testing.assert_close(compiled(x), function(x))
    assert replays() == 4
    assert caplog.text.count("2 other sets of its sizes have been captured") == 1


def test_each_replay_draws_new_numbers_and_a_seed_repeats_them(device, replays):
    compiled, ones = captured(lambda x: torch.dropout(x, 0.5, True)), torch.ones(256, device=device)

    def masks():
        torch.manual_seed(3)
        return [tuple(compiled(ones).tolist()) for _ in range(STEPS)]

    first = masks()
    assert len(set(first)) == STEPS
    assert masks() == first
    assert replays() == 2 * STEPS - 1


@pytest.mark.gpu
def test_a_checkpoint_recomputes_the_same_mask_in_a_replay():
    compiled = captured(lambda x: checkpoint(torch.dropout, x, 0.5, True, use_reentrant=False))
    x, masks = torch.ones(256, device="cuda", requires_grad=True), set()
    for _ in range(STEPS):
        result = compiled(x)
        masks.add(mask := tuple(result.tolist()))
        assert tuple(torch.autograd.grad(result.sum(), x)[0].tolist()) == mask
    assert len(masks) == STEPS


@pytest.mark.gpu
def test_dependent_launches_wait_for_long_kernels():
    def function(x):
        for axis in (0, 1) * 4:
            x = x + x.amax(axis, keepdim=True) % 3
        return x

    compiled = captured(function)
    for _ in range(20):
        x = torch.randint(1000, (4096, 4096), device="cuda", dtype=torch.int32)
        assert torch.equal(compiled(x), function(x))


@pytest.mark.gpu
def test_a_capture_of_the_users_own_takes_the_kernels():
    compiled, x = captured(lambda x: x * 2 + 1), torch.zeros(64, device="cuda")
    compiled(x)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        result = compiled(x)
    x.fill_(3)
    graph.replay()
    assert result.tolist() == [7] * 64


def test_a_returned_view_keeps_its_offset(device, replays, caplog):
    compiled, data = captured(lambda x: (x[1:], x + 1), dynamic=True), torch.arange(16.0, device=device)
    for _ in range(STEPS):
        assert torch.equal(compiled(data[4:])[0], data[5:])
    assert not replays()
    assert caplog.text.count("storage offset") == 1


@pytest.mark.parametrize("part", [slice(0, 8), slice(0, 16, 2), slice(4, 12), slice(0, 16)], ids=str)
def test_as_strided_reads_the_storage_around_an_input(part, device, replays):
    compiled = captured(lambda x: x.as_strided((4, 4), (4, 1), 0) + 1)
    for step in range(STEPS):
        data = torch.arange(16.0, device=device) + step
        assert torch.equal(compiled(data[part]), data.view(4, 4) + 1)
    assert bool(replays()) == (part == slice(0, 16))


@torch.compiler.nested_compile_region
def plus_one_over_the_storage(x):
    return x.as_strided((8,), (1,), 0) + 1


def scattered(x):
    return x.slice_scatter(x[:2] * 2, 0, 0, 2)


@pytest.mark.parametrize(
    "function",
    [
        lambda x: plus_one_over_the_storage(plus_one_over_the_storage(x)),
        lambda x: scattered(x).as_strided((8,), (1,), 0) + 1,
        scattered,
    ],
    ids=["body", "cloned", "returned"],
)
def test_the_storage_around_an_input_shows_in_a_body_and_in_a_scatters_clone(function, device, replays):
    compiled = captured(function)
    for step in range(STEPS):
        x = (torch.arange(16.0, device=device) + step)[4:12]
        found, expected = compiled(x), function(x)
        assert torch.equal(found, expected) and found.storage_offset() == expected.storage_offset()
    assert not replays()


def test_a_number_on_the_host_is_never_replayed_with_an_old_value(trees_beside_a_host, monkeypatch, caplog):
    monkeypatch.setattr(cuda_graphs, "MAX_SCALARS", 3)
    compiled, x = captured(lambda x, rate: (x * rate, rate * 2)), torch.empty(8, device="meta")
    rate = torch.zeros(())
    for value in (0.0, -0.0, 0.5, 0.25) * 3:
        doubled = compiled(x, rate.fill_(value))[1]
        assert repr(doubled.item()) == repr(value * 2)
        doubled.fill_(9)
    assert [each.replays for each in trees_beside_a_host.functions] == [1, 1, 1]
    assert caplog.text.count("a number on the host keeps changing") == 1


def branch(x):
    return torch.cond(x.sum() > 0, torch.sin, torch.cos, [x])


@pytest.mark.parametrize(
    ("function", "reason"),
    [
        (branch, "cond makes the host wait"),
        (lambda x: x[x > 0].sum(), "aten.index.Tensor needs the host"),
        (lambda x: torch.linalg.eigvalsh(x.diag()), "_linalg_eigh"),
    ],
    ids=["cond", "mask", "solver"],
)
def test_what_waits_for_the_card_runs_without_a_graph(function, reason, device, replays, caplog):
    compiled = captured(function)
    for sign in (1, -1):
        x = torch.arange(1.0, 5, device=device) * sign
        torch.testing.assert_close(compiled(x), function(x))
    assert not replays()
    assert caplog.text.count("without a CUDA graph") == 1
    assert reason in caplog.text


@pytest.mark.parametrize(
    ("function", "shape", "reason"),
    [
        (lambda x, y: (x + 1, y + 1), (8,), "an input of shape [8] lies on the host"),
        (lambda x, y: x + y.expand(8).to(x.device), (), "copies a tensor from the host"),
        (lambda x, y: x * y.add_(1), (), "a tensor on the host"),
        (lambda x, y: x * (y + torch.rand(())), (), "aten.rand.default runs on the host"),
    ],
    ids=["input", "copy", "update", "random"],
)
def test_work_on_the_host_runs_without_a_graph(function, shape, reason, trees_beside_a_host, caplog):
    with torch.no_grad():
        captured(function)(torch.empty(8, device="meta"), torch.ones(shape))
    assert not trees_beside_a_host.functions
    assert reason in caplog.text


class SolvesInItsBackward(torch.autograd.Function):
    @staticmethod
    def forward(context, x):
        return x * 2

    @staticmethod
    def backward(context, gradient):
        return torch.linalg.eigvalsh(gradient.diag())


def test_the_trees_hear_of_a_backward_that_is_not_captured(trees):
    x = torch.ones(4, requires_grad=True)
    captured(SolvesInItsBackward.apply)(x).backward(torch.full((4,), 9.0))
    assert x.grad.tolist() == [9] * 4
    assert (len(trees.functions), trees.uncaptured_backwards) == (1, 1)
