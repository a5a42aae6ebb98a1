"""Gathers and scatters: what they fuse with, what they touch, and what a bad index does."""

import pytest
import torch
import torch.nn.functional as F
from support.against_eager import check, compile_with_boxlift, only_launch, run_against_eager
from support.sweeps import wide

import boxlift


def rand(*shape, dtype=torch.float32):
    """Small whole numbers, whose sums are exact in any order."""
    return torch.randint(-8, 8, shape).to(dtype)


def below(size, *shape):
    return torch.randint(size, shape)


def distinct(size, count):
    return torch.randperm(size)[:count]


def loss(x, y):
    return F.nll_loss(x, y, x[0].abs() + 1, ignore_index=3, reduction="sum")


# Each case has a function, a maker of its inputs, and its number of launches.
CASES = {
    "ragged rows": (F.embedding, lambda: (below(9, 3, 7), rand(9, 24)[:, :21]), 1),
    "gather": (lambda x, i: (x * 2).gather(1, i) + 1, lambda: (rand(9, 33), below(33, 7, 40)), 1),
    "apart": (lambda x, i, j: x[i, :, j], lambda: (rand(5, 6, 7), below(5, 3, 1) - 5, below(7, 4).int()), 1),
    "twice": (lambda x, i, j: x[i][:, j].t() + 1, lambda: (rand(9, 8), below(9, 5), below(8, 6)), 2),
    "bag": (lambda x, i: x[i].sum(1), lambda: (rand(50, 16), below(50, 3, 70)), 1),
    "at the maximum": (lambda x, y: y.gather(1, x.argmax(1, True)), lambda: (rand(6, 40), rand(6, 40)), 1),
    "of a sum": (lambda x, i: x.sum(1)[i], lambda: (rand(6, 40), below(6, 9)), 2),
    "of a cat": (lambda x, i: torch.cat([x, -x])[i], lambda: (rand(6, 4), below(12, 9)), 2),
    "of booleans": (lambda x, i: x.index_select(1, i), lambda: (rand(6, 4) > 0, below(4, 9)), 1),
    "flip": (lambda x: x.flip(0, -1) - x, lambda: (rand(5, 3, 9),), 1),
    "nll_loss": (loss, lambda: (rand(70, 5), below(5, 70)), 1),
    "put": (lambda x, i, v: x.index_put((i,), v * 2), lambda: (rand(9, 16), distinct(9, 4), rand(16)), 2),
    "repeated": (lambda x, i: x.scatter(1, i, 3.0), lambda: (rand(4, 3), below(3, 4, 3)), 2),
    "add": (
        lambda x, i, v: x.index_add(1, i, v, alpha=2),
        lambda: (rand(5, 3), below(3, 40), rand(5, 40)),
        2,
    ),
    "count": (lambda x, i: x.scatter_add(0, i * 0, i * 0 + 1), lambda: (below(9, 3), below(3, 50)), 2),
}


@pytest.mark.parametrize("name", CASES)
def test_against_eager(name):
    function, inputs, launches = CASES[name]
    assert len(check(function, *inputs()).launches) == launches


def put_by_rows(x, i, v, accumulate=True):
    return torch.zeros_like(x).index_put((torch.arange(len(x)), i), v, accumulate)


def put_apart(x, i, v):
    first, last = torch.arange(x.shape[0]), torch.arange(x.shape[3]).unsqueeze(1)
    return torch.ops.aten.index_put(torch.ones_like(x), [first, None, i, last], v, True)


@pytest.mark.parametrize(
    ("function", "inputs"),
    [
        pytest.param(
            lambda x, i, v: torch.ones_like(x).scatter_add(1, i, v) * x,
            lambda: (rand(9, 5, 2), below(5, 9, 4, 2), rand(9, 6, 2)),
            id="top-k",
        ),
        pytest.param(put_by_rows, lambda: (rand(6, 7, 8), below(14, 6) - 7, rand(6, 8)), id="pooled token"),
        wide(put_apart, lambda: (rand(3, 4, 5, 6), below(5, 6, 3).int(), rand(3, 4)), id="apart"),
        wide(lambda *a: put_by_rows(*a, False), lambda: (rand(7, 6).t(), below(7, 1), rand()), id="assigned"),
        wide(
            lambda x, i: torch.full_like(x, 3).scatter_(-1, i, 1.5),
            lambda: (below(9, 5, 9), below(9, 5, 8)),
            id="one-hot",
        ),
        wide(
            lambda x, i, v: torch.zeros_like(x).scatter(0, i, v),
            lambda: (rand(3, 9).t().half(), below(9, 3, 3), rand(3, 3).half()),
            id="the last holds",
        ),
        wide(
            lambda x, i: torch.zeros_like(x).scatter_add(0, i, x),
            lambda: (rand(7) > 0, below(7, 2)),
            id="booleans",
        ),
    ],
)
def test_a_few_indices_for_each_row_of_a_constant_are_comparisons(function, inputs):
    assert "atom." not in only_launch(check(function, *inputs())).ptx


@pytest.mark.parametrize(
    "rows",
    [
        wide(lambda: torch.arange(-1, 4), id="shifted"),
        wide(lambda: torch.arange(4, -1, -1), id="backwards"),
        wide(lambda: torch.arange(5).unsqueeze(1), id="across"),
        wide(lambda: torch.arange(1).expand(5), id="expanded"),
    ],
)
def test_other_ranges_are_not_taken_for_the_rows(rows):
    def function(x, i):
        return torch.zeros_like(x).index_put((rows(), i), x[0, 0])

    check(function, rand(5, 7) + 9, below(7, 5))


@pytest.mark.parametrize("dynamic", [False, wide(True, id="dynamic")])
@pytest.mark.parametrize("by_rows", [False, wide(True, id="by rows")])
def test_the_gradient_of_picked_log_probabilities_is_one_elementwise_kernel(by_rows, dynamic):
    def function(x, i):
        x = x.log_softmax(-1)
        return x[torch.arange(x.shape[0]), i] if by_rows else x.gather(-1, i.unsqueeze(-1)).squeeze(-1)

    compiled = compile_with_boxlift(function, dynamic=dynamic)
    for rows, classes in [(6, 40), (9, 33)][: 1 + dynamic]:
        x, i, seed = torch.randn(rows, classes, requires_grad=True), below(classes, rows), rand(rows)
        found = compiled(x, i)
        with boxlift.record() as log:
            ours = torch.autograd.grad(found, x, seed)
        torch.testing.assert_close(ours, torch.autograd.grad(function(x, i), x, seed))
        assert only_launch(log).name == "pointwise" and not log.fallbacks


def test_a_chain_that_gathers_each_value_twice_is_cut():
    """Inlined whole, these steps of pointer jumping would take 1,023 gathers for each element."""

    def roots(parents):
        for _ in range(10):
            parents = parents[parents]
        return parents

    assert 1 < len(check(roots, torch.randint(100, (100,))).launches) < 10


def test_embedding_add_and_norm_are_one_kernel_that_loads_whole_vectors():
    def function(tokens, words, places):
        return F.layer_norm(F.embedding(tokens, words) + places, [64])

    inputs = below(99, 2, 5), torch.randn(99, 64).bfloat16(), torch.randn(5, 64).bfloat16()
    ptx = only_launch(check(function, *inputs, exact=False)).ptx
    widths = {word.rpartition("global")[2] for word in ptx.split() if word.startswith("ld.global")}
    assert widths <= {".v4.b32", ".v2.b64", ".b64"}


def write(cache, position, new):
    cache.index_copy_(1, position, new * 2)
    return new + 1


def write_layers(cache, position, new):
    for layer in range(2):
        cache[layer, position] = new[layer]


def write_and_read(cache, position, new):
    return cache.index_copy_(1, position, new)[:, :8].sum()


def increment(cache, position, new):
    cache[:, position] += new


@pytest.mark.parametrize(
    ("function", "launches"), [(write, 1), (write_layers, 2), (write_and_read, 2), (increment, 2)]
)
def test_a_store_into_an_input_touches_only_its_elements(function, launches):
    cache = rand(2, 256, 16)
    log = check(function, cache, distinct(8, 3), rand(2, 3, 16))
    assert len(log.launches) == launches
    assert log.bytes < cache.nbytes // 8
    stores = [access for launch in log.launches for access in launch.accesses if access.role == "store"]
    assert {each.reason for each in stores if each.name == "cache"} == {"its addresses depend on indices"}


def test_readers_of_the_old_value_do_not_see_a_store():
    def function(cache, position, new):
        old, other = cache[position], cache.index_put((position,), -new)
        cache[position] = new
        return old, other.sum()

    check(function, rand(9, 4), distinct(9, 3), rand(3, 4))


def test_a_matmul_does_not_follow_its_epilogue_past_a_store():
    def function(cache, position, new):
        scores = new @ cache
        cache[position] = new[:3]
        return scores + cache[0]

    check(function, rand(16, 16, dtype=torch.float16), torch.arange(3), rand(16, 16, dtype=torch.float16))


BAD = {
    "embedding": (lambda x, i: F.embedding(i, x), -1),
    "partly read": (lambda x, i: x[i][:2] + 1, -7),
    "of a constant": (lambda x, i: torch.ones_like(x)[i], 6),
    "in place": (lambda x, i: x.index_fill_(0, i, 1.0), 2**32),
    "one-hot": (lambda x, i: x.new_zeros(3, 6).scatter(1, i.unsqueeze(1), 1.0), -1),
    "by rows": (lambda x, i: put_by_rows(x.t()[:3], i, x[0, :3]), -7),
}


@pytest.mark.parametrize("name", BAD)
def test_a_bad_index_is_an_assertion(name):
    function, bad = BAD[name]
    compiled, x = compile_with_boxlift(function), rand(6, 5)
    run_against_eager(compiled, function, (x, torch.tensor([0, 5, 1])), "cpu")
    with pytest.raises(boxlift.KernelFault, match="index out of range") as caught:
        compiled(x, torch.tensor([0, 5, bad]))
    assert {finding.kind for finding in caught.value.findings} == {"trap"}


def test_sizes_change_without_a_new_kernel():
    def function(x, i):
        return x.index_add(0, i, x[i - x.shape[0]].flip(1))

    compiled, kernels = compile_with_boxlift(function, dynamic=True), []
    for rows, count in (7, 5), (30, 11):
        log = run_against_eager(compiled, function, (rand(rows, 8), below(rows, count)), "cpu")
        kernels.append([launch.ptx for launch in log.launches])
    assert kernels[0] == kernels[1] and not log.fallbacks


def test_a_language_model_trains_without_atomics():
    def function(words, tokens, labels):
        return F.cross_entropy(F.embedding(tokens, words, padding_idx=2), labels)

    words, tokens, labels = torch.randn(5, 24, requires_grad=True), below(5, 30), below(24, 30)
    labels[4] = -100
    with boxlift.record() as log:
        results = [f(words, tokens, labels) for f in (compile_with_boxlift(function), function)]
        torch.testing.assert_close(*((each, *torch.autograd.grad(each, words)) for each in results))
    assert not any("atom." in launch.ptx for launch in log.launches) and not log.fallbacks
