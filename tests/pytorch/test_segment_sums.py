"""Sums by index without atomics: an embedding's gradient, and `index_put` and `index_add` where they sort."""

import contextlib

import pytest
import torch
import torch.nn.functional as F
from support.against_eager import check, compile_with_boxlift, run_against_eager
from support.replanning import launches_at, noting
from support.sweeps import wide

import boxlift


def rand(*shape, dtype=torch.float32):
    """Small whole numbers, whose sums are exact in any order."""
    return torch.randint(-8, 8, shape).to(dtype)


def skewed(rows, *shape):
    """Half of the indices are the last row, a quarter are row 1, and the others are spread evenly."""
    draws = torch.rand(shape)
    return torch.where(draws < 0.5, rows - 1, torch.where(draws < 0.75, 1, torch.randint(rows, shape)))


def gradient(rows, padding_idx=-1, by_frequency=False):
    return lambda values, indices: torch.ops.aten.embedding_dense_backward(
        values, indices, rows, padding_idx, by_frequency
    )


def put(x, indices, values):
    return x.index_put((indices,), values, accumulate=True)


def put_in_the_middle(x, indices, values):
    return torch.ops.aten.index_put(x, [None, indices], values, True)


def put_at_pairs(x, first, second, values):
    return x.index_put((first, second), values, accumulate=True)


def put_apart(x, first, second, values):
    return torch.ops.aten.index_put(x, [None, first, None, second], values, True)


def put_in_place(x, indices, values):
    x.index_put_((indices,), values, accumulate=True)


@contextlib.contextmanager
def deterministic():
    torch.use_deterministic_algorithms(True)
    try:
        yield
    finally:
        torch.use_deterministic_algorithms(False)


def assert_no_atomics(log):
    words = {word.partition(".")[0] for launch in log.launches for word in launch.ptx.split()}
    assert "segment_sum" in [launch.name for launch in log.launches] and not words & {"atom", "red"}


@pytest.mark.parametrize(
    ("function", "inputs"),
    [
        pytest.param(
            gradient(3, 1, True), lambda: (rand(2, 200, 12), skewed(3, 2, 201)[:, 1:]), id="few rows"
        ),
        pytest.param(
            put_in_the_middle, lambda: (rand(2, 600, 3), skewed(600, 4, 5).int() - 600, rand(5, 3)), id="base"
        ),
        wide(
            gradient(40000), lambda: (rand(700, 4, dtype=torch.float64), skewed(40000, 700)), id="many rows"
        ),
        wide(gradient(5, 0), lambda: (rand(66000, 2), skewed(5, 66000)), id="long chunks"),
        wide(gradient(1), lambda: (rand(1), torch.tensor(0)), id="one element"),
        wide(gradient(9), lambda: (rand(1).expand(300, 8), skewed(9, 300)), id="broadcast"),
        wide(gradient(9), lambda: (rand(8, 30).t(), skewed(9, 30)), id="transposed"),
        wide(gradient(9), lambda: (rand(30, 9)[:, 1:].half()[:, 1:], skewed(9, 30)), id="misaligned"),
        wide(put, lambda: (rand(8, 9).t(), skewed(9, 300), rand(300, 8)), id="by columns"),
        wide(put, lambda: (rand(9, dtype=torch.int64), skewed(9, 300), torch.tensor(2**40)), id="histogram"),
        wide(
            put,
            lambda: (rand(9, 32).to(torch.int8), skewed(9, 300), rand(300, 32).to(torch.int8)),
            id="wrapping bytes",
        ),
        pytest.param(
            put_apart,
            lambda: (rand(2, 5, 3, 4), skewed(5, 6, 1) - 5, skewed(4, 7).int(), rand(7, 2, 3)),
            id="two indices apart",
        ),
        wide(
            put_at_pairs,
            lambda: (rand(5, 9, 8), skewed(5, 300), skewed(9, 300) - 9, rand(300, 8)),
            id="two indices",
        ),
        wide(put_at_pairs, lambda: (rand(9, 5).t(), skewed(5, 30), torch.tensor(3), rand(30)), id="elements"),
        wide(put_in_place, lambda: (rand(9, 8), skewed(9, 30), rand(30, 8)), id="in place"),
    ],
)
def test_against_eager(function, inputs):
    assert_no_atomics(check(function, *inputs(), exact=False))


def summed(values):
    """The sum by `indices` of what `values` makes of a table, a second tensor of indices, and weights."""
    return lambda x, indices, others, weights: put(torch.zeros_like(x), indices, values(x, others, weights))


def edges(count, columns=8, dtype=torch.float32):
    return rand(9, columns, dtype=dtype), skewed(9, count), skewed(9, count) - 9, rand(count, 1, dtype=dtype)


@pytest.mark.parametrize(
    ("values", "inputs", "is_fused"),
    [
        pytest.param(
            lambda x, j, w: (x[j] * w + x[0]) * (w > 0), lambda: edges(300, 32), True, id="messages"
        ),
        wide(
            lambda x, j, w: x[j].relu() * x[j[j], :1], lambda: edges(30, 64, torch.bfloat16), True, id="twice"
        ),
        wide(lambda x, j, w: x[:, 1:2][j] * x[0], lambda: edges(300, 21, torch.int32), True, id="odd rows"),
        wide(lambda x, j, w: torch.arange(len(w))[:, None] * x[0], lambda: edges(30), True, id="iota"),
        wide(lambda x, j, w: x[j] * (x > 0)[j].sum(1, True), lambda: edges(30, 32), True, id="reduction"),
        wide(lambda x, j, w: w.sum(1, True) * x[0].flip(0), lambda: edges(30), False, id="gathered columns"),
        wide(lambda x, j, w: torch.cat([x[j], -x[j]], 1)[:, 4:12], lambda: edges(30), False, id="slices"),
    ],
)
def test_values_are_computed_where_they_are_summed(values, inputs, is_fused):
    tensors = inputs()
    log = check(summed(values), *tensors)
    assert_no_atomics(log)
    stored = {each.name for launch in log.launches for each in launch.accesses if each.role == "store"}
    assert is_fused == all(name.startswith(("index_put", "sum")) for name in stored)


@pytest.mark.parametrize("position", [2, wide(1, id="summed")])
def test_a_bad_index_of_a_fused_gather_is_an_assertion(position):
    inputs = edges(30, 32)
    inputs[position][7] = 2**40
    with pytest.raises(boxlift.KernelFault, match="index out of range") as caught:
        compile_with_boxlift(summed(lambda x, j, w: x[j] * w))(*inputs)
    assert {finding.kind for finding in caught.value.findings} == {"trap"}


def test_the_sort_narrows_and_checks_its_own_indices_unless_they_are_many():
    for tokens, launches in (1 << 16, 3), (1 << 17, 4):
        log = boxlift.explain(gradient(1000), meta(tokens, 64), meta(tokens, dtype=torch.int64))
        assert len(log.launches) == launches


@pytest.mark.wide
def test_a_padding_row_does_not_hide_a_bad_index():
    compiled = compile_with_boxlift(lambda x, i, j: gradient(9, 0)(x[j], i))
    with pytest.raises(boxlift.KernelFault, match="index out of range"):
        compiled(rand(9, 32), torch.tensor([1, 0, 2]), torch.tensor([1, 9, 2]))


@pytest.mark.wide
def test_each_index_is_checked_against_its_own_axis():
    compiled = compile_with_boxlift(put_at_pairs, dynamic=True)
    for rows, columns in (5, 9), (7, 4):
        inputs = rand(rows, columns, 8), skewed(rows, 20), skewed(columns, 20), rand(20, 8)
        assert_no_atomics(run_against_eager(compiled, put_at_pairs, inputs, "cpu"))
    with pytest.raises(boxlift.KernelFault, match="index out of range"):
        compiled(inputs[0], inputs[1] * 0, inputs[2] + 1, inputs[3])


@pytest.mark.parametrize("dynamic", [False, wide(True, id="dynamic")])
def test_sums_by_the_same_indices_share_a_sort(dynamic):
    def function(x, scale, sources, targets):
        return (x[sources] + x[targets]) * scale[targets, None]

    compiled = compile_with_boxlift(function, dynamic=dynamic)
    for rows, count in [(9, 40), (12, 50)][: 1 + dynamic]:
        leaves = rand(rows, 32).requires_grad_(), rand(rows).requires_grad_()
        indices, seed = (skewed(rows, count), skewed(rows, count)), rand(count, 32)
        found = compiled(*leaves, *indices)
        with boxlift.record() as log:
            ours = torch.autograd.grad(found, leaves, seed)
        assert all(map(torch.equal, ours, torch.autograd.grad(function(*leaves, *indices), leaves, seed)))
        names = [launch.name for launch in log.launches]
        assert (names.count("counting_sort"), names.count("segment_sum")) == (2, 3)


def test_sums_are_in_f32_and_in_the_order_of_the_tokens():
    values, indices = (torch.randn(100, 8) * 4.0 ** torch.randint(12, (100, 8))).bfloat16(), skewed(7, 100)
    expected = torch.zeros(7, 8)
    for row, value in zip(indices, values, strict=True):
        expected[row] += value.float()
    assert torch.equal(compile_with_boxlift(gradient(7))(values, indices), expected.bfloat16())


@pytest.mark.parametrize("dim", [0, wide(1, id="1")])
def test_index_add_sorts_in_deterministic_mode(dim):
    with deterministic():
        inputs = rand(9, 9), skewed(9, 9), rand(9, 9)
        assert_no_atomics(check(lambda x, i, v: x.index_add(dim, i, v, alpha=2), *inputs))


@pytest.mark.wide
def test_rows_without_an_index_keep_their_negative_zeros():
    found = compile_with_boxlift(put)(torch.full((3, 4), -0.0), torch.tensor([1, 1]), torch.ones(2, 4))
    assert found.signbit().any(1).tolist() == [True, False, True]


def test_sizes_change_without_a_new_kernel_and_a_bad_index_is_an_assertion():
    compiled, kernels = compile_with_boxlift(put, dynamic=True), []
    for rows, tokens in (11, 300), (40, 333):
        log = run_against_eager(compiled, put, (rand(rows, 8), skewed(rows, tokens), rand(tokens, 8)), "cpu")
        kernels.append([launch.ptx for launch in log.launches])
    assert kernels[0] == kernels[1] and not log.fallbacks
    with pytest.raises(boxlift.KernelFault, match="index out of range") as caught:
        compiled(rand(11, 8), torch.full((300,), 2**32), rand(300, 8))
    assert {finding.kind for finding in caught.value.findings} == {"trap"}


@pytest.mark.wide
def test_few_plans_serve_all_lengths():
    def call(tokens):
        return [compiled(torch.empty(tokens, 16), torch.zeros(tokens, dtype=torch.int64))]

    compiled, lengths = compile_with_boxlift(gradient(30), dynamic=True), [400, *range(2, 3000, 37)]
    with noting() as driver:
        reused = launches_at(driver, call, lengths, reusing=True)
    assert len(driver.plans) <= 6
    compiled = compile_with_boxlift(gradient(30), dynamic=True)
    with noting() as driver:
        assert launches_at(driver, call, lengths, reusing=False) == reused


def meta(*shape, dtype=torch.bfloat16):
    return torch.empty(shape, dtype=dtype, device="meta")


@pytest.mark.wide
def test_a_large_gradient_is_written_once_and_nothing_of_its_size_is_kept_beside_it():
    table, values = meta(152064, 4096), meta(16384, 4096)
    log = boxlift.explain(gradient(len(table)), values, meta(len(values), dtype=torch.int64))
    assert not log.fallbacks
    assert log.bytes < 1.01 * (table.nbytes + values.nbytes) and log.peak_bytes < 1.01 * table.nbytes


@pytest.mark.wide
def test_the_gradient_of_indexing_reads_no_table_of_zeros():
    table, tokens = torch.randn(500, 8, requires_grad=True), skewed(500, 20)
    found = compile_with_boxlift(lambda x: x[tokens])(table)
    with boxlift.record() as log:
        (ours,) = torch.autograd.grad(found, table, seed := rand(20, 8))
    assert torch.equal(ours, *torch.autograd.grad(F.embedding(tokens, table), table, seed))
    assert log.bytes < 1.7 * table.nbytes


@pytest.mark.parametrize(
    ("function", "inputs", "reason"),
    [
        (gradient(1000), (meta(1 << 22, 16), meta(1 << 22, dtype=torch.int64)), "radix sort is faster"),
        (put_in_place, (meta(1 << 20, 64), meta(9, dtype=torch.int64), meta(9, 64)), "few rows of a large"),
    ],
)
def test_pytorch_keeps_the_sizes_at_which_it_is_faster(function, inputs, reason):
    log = boxlift.explain(function, *inputs)
    assert not log.launches and [reason in each.reason for each in log.fallbacks] == [True]


def test_the_sum_of_a_matmuls_rows_is_not_taken_for_its_epilogue(device):
    def function(a, b, indices):
        return gradient(5)(a @ b, indices)

    a, b = (rand(*shape, dtype=torch.float16).sign() for shape in [(24, 16), (16, 32)])
    log = check(function, a, b, skewed(5, 24), device=device, use_templates=True)
    assert "matmul" in {launch.name for launch in log.launches}
