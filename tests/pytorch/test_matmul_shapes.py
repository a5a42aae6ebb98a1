"""Matmuls with few rows, a long K, unaligned rows or a shared operand. Whole numbers keep every sum exact."""

import random
import re
from functools import partial

import pytest
import torch
from support.against_eager import check, compile_with_boxlift, only_launch, run_against_eager
from support.matmuls import names, prefer, whole
from support.sweeps import wide
from torch import bfloat16
from torch.nn.functional import linear, silu

import boxlift
from boxlift.lowering.ptx.ptxas import assemble


@pytest.fixture
def run(device):
    return partial(check, device=device, use_templates=True)


def explained(function, *shapes):
    return boxlift.explain(function, *(torch.empty(shape, dtype=bfloat16, device="meta") for shape in shapes))


def with_epilogue(x, weight, bias, residual):
    return linear(x, weight, bias).relu() + residual


def layer(m, n, k):
    return whole(m, k), whole(n, k), whole(n), whole(m, n)


@pytest.mark.parametrize(
    "shape",
    [
        (1, 1024, 4096),
        (768, 768, 65536),
        (1, 768, 768),
        *map(wide, [(16, 768, 1024), (32, 1024, 768), (1, 768, 3072), (8, 768, 2048), (1, 64, 4096)]),
        *map(
            wide, [(1, 4096, 4096), (8, 6144, 4096), (24, 4096, 16384), (64, 4096, 16384), (128, 128, 8200)]
        ),
        *map(
            wide, [(3072, 768, 65536), (1, 256, 8192), (4096, 1, 4096), (200, 1024, 4096), (16, 11008, 1024)]
        ),
    ],
    ids=str,
)
def test_the_chip_is_filled(shape):
    m, n, k = shape
    matmul, *others = explained(with_epilogue, (m, k), (n, k), (n,), (m, n)).launches
    assert matmul.grid[0] >= 0.85 * 132
    assert [each.name for each in others] in ([], ["reduction"])
    report = assemble(matmul.ptx).report
    assert not re.search(r"[1-9]\d* bytes spill|C75\d\d|Performance Loss", report)


@pytest.mark.parametrize("m", [3, wide(1)])
def test_few_rows_stay_rows_if_only_narrow_tiles_fill_the_chip_in_one_launch(m, run, monkeypatch):
    prefer(monkeypatch, 12, large=True)
    launch = only_launch(run(with_epilogue, *layer(m, 40, 7 * 64 + 8)))
    assert launch.accesses[0].name == "x"
    assert launch.grid[0] >= 0.85 * 12


@pytest.mark.parametrize("m", [3, wide(1), wide(16), wide(29)])
def test_few_rows_take_small_boxes_and_a_cluster_splits_k(m, run, monkeypatch):
    prefer(monkeypatch, 6, large=True, cluster_splits=3)
    launch = only_launch(run(with_epilogue, *layer(m, 104, 7 * 64 + 8)))
    assert launch.cluster == (3, 1, 1)
    weight, x = launch.accesses[:2]
    assert (weight.name, weight.box, x.name, x.box[0] <= 32) == ("weight", (64, 64), "x", True)
    assert "evict_first" in launch.ptx


@pytest.mark.parametrize(("m", "n", "splits"), [(72, 40, 5), wide(3, 77, 4), wide(1, 1, 11)])
def test_a_second_kernel_adds_the_parts_of_k_and_does_the_epilogue(m, n, splits, run, monkeypatch):
    prefer(monkeypatch, 20, large=True, splits=splits)
    assert names(run(with_epilogue, *layer(m, n, 10 * 64 + 8))) == ["matmul", "reduction"]


@pytest.mark.wide
@pytest.mark.parametrize("fields", [{"splits": 3}, {"cluster_splits": 3}], ids=str)
def test_a_changing_k_may_leave_parts_empty(fields, device, monkeypatch):
    prefer(monkeypatch, 3, large=True, **fields)
    compiled = compile_with_boxlift(torch.mm, dynamic=True, use_templates=True)
    logs = [run_against_eager(compiled, torch.mm, (whole(24, k), whole(k, 16)), device) for k in (640, 72, 8)]
    assert len({log.launches[0].ptx for log in logs}) == 1
    assert logs[0].launches[0].grid == (3, 1, 1)


@pytest.mark.wide
@pytest.mark.parametrize("seed", range(24))
def test_random_splits_and_narrow_tiles(seed, run, monkeypatch):
    pick = random.Random(seed).choice
    prefer(monkeypatch, pick([3, 8, 132]), large=True, **pick([{}, {"splits": 2}, {"cluster_splits": 2}]))
    batch, (m, n), k = (
        pick([(), (), (2,)]),
        (pick([1, 5, 16, 40, 77, 136]) for _ in "mn"),
        pick([264, 511, 1032]),
    )
    a, b = (pick([whole(*batch, i, j), whole(*batch, j, i).mT]) for i, j in ((m, k), (k, n)))
    extra, dtype = (
        whole(pick([1, m]), pick([1, n]), dtype=pick([torch.float16, torch.int8])),
        pick([a.dtype, torch.bool]),
    )
    transposes = pick([False, True])

    def function(a, b, extra):
        result = (a @ b + extra).relu().to(dtype)
        return result.mT.contiguous() if transposes else result

    assert names(run(function, a, b, extra)).count("matmul") == 1


@pytest.mark.parametrize(
    "a",
    [
        whole(24, 67),
        wide(whole(24, 72)[:, 1:68]),
        wide(whole(24, 134)[:, ::2]),
        wide(whole(24, 1).expand(24, 67)),
        wide(whole(67, 21).T),
        wide(whole(3, 21, 67)),
    ],
    ids=["odd K", "odd address", "strided", "broadcast along K", "odd M", "batch"],
)
def test_an_operand_that_tma_cannot_load_is_copied_to_padded_rows(a, run):
    log = run(torch.matmul, a, whole(67, 16))
    assert names(log) == ["pointwise", "matmul"]
    assert [each.name.endswith("_padded") for each in log.launches[1].accesses[:2]] == [True, False]


def copied(log):
    """The names of the padded copies, once for each time that one is made."""
    stores = (each.name for launch in log.launches for each in launch.accesses if each.role == "store")
    return sorted(name for name in stores if name.endswith("_padded"))


def test_one_padded_copy_serves_every_matmul_that_reads_it(run):
    def function(x, wider, narrower, left):
        return x @ wider, x @ narrower, left @ x

    x = torch.full((26, 70), torch.nan, dtype=torch.float16)[1:25, 1:68].copy_(whole(24, 67))
    assert copied(run(function, x, whole(67, 16), whole(67, 8), whole(8, 24))) == ["x_padded"]


@pytest.mark.wide
@pytest.mark.parametrize("update", ["add_", "index_put_"])
def test_a_padded_copy_is_not_used_once_its_source_has_changed(update, run):
    def function(x, weight, rows):
        before = x @ weight
        x.add_(1) if update == "add_" else x.index_put_((rows,), before[:2, :1])
        return before, x @ weight

    run(function, whole(24, 67), whole(67, 16), torch.tensor([3, 20]))


@pytest.mark.parametrize("use", ["multiplied", wide("returned"), wide("flattened")])
def test_a_result_that_only_kernels_read_is_stored_with_padded_rows(use, run):
    def function(x, weight, other):
        y = x.relu() + 1
        extra = {"multiplied": y.sum(-1), "returned": y, "flattened": y.view(-1, 3).sum(0)}[use]
        return y @ weight, y.flatten(0, 1).T @ other, extra

    log = run(function, whole(2, 12, 67), whole(67, 16), whole(24, 8))
    copies = [each for launch in log.launches for each in launch.accesses if each.name.endswith("_padded")]
    assert bool(copies) == (use != "multiplied")


@pytest.mark.wide
def test_an_odd_vocabulary_and_an_odd_k_train_in_our_kernels():
    x, weight, gradient = whole(24, 31).requires_grad_(), whole(77, 31).requires_grad_(), whole(24, 77)

    def results(function):
        y = function(x, weight)
        return y, *torch.autograd.grad(y, [x, weight], gradient)

    with boxlift.record() as log:
        found = results(compile_with_boxlift(linear))
    assert all(map(torch.equal, found, results(linear)))
    assert (names(log).count("matmul"), log.fallbacks) == (3, [])
    # The backward graph copies x and the weight again, but their common gradient only once.
    assert len(copied(log)) == 5


def projections(x, q, k, v, bias):
    heads = linear(x, v).view(x.shape[0], -1, 64).transpose(0, 1).contiguous()
    return linear(x, q, bias), linear(x, k).relu(), heads


@pytest.mark.parametrize(
    ("m", "fields"),
    [
        (136, {"rows": 64, "columns": 64, "ping_pong": True}),
        wide(264, {"rows": 128, "columns": 128, "cluster": 2, "ping_pong": False}),
        wide(2, {"large": True, "cluster_splits": 2}),
    ],
    ids=["ping-pong", "multicast", "few rows"],
)
def test_q_k_and_v_share_a_launch(m, fields, run, monkeypatch):
    prefer(monkeypatch, 4 if m > 2 else 8, **fields)
    k = 72 if m > 2 else 264
    log = run(projections, whole(m, k), whole(136, k), whole(40, k), whole(128, k), whole(136))
    assert names(log) == ["matmul"]


def gated(x, gate, up):
    return linear(x, gate).relu() * linear(x, up)


@pytest.mark.parametrize(
    ("m", "fields", "launches"),
    [
        (136, {"rows": 128, "columns": 128, "cluster": 2}, ["matmul"]),
        wide(136, {"rows": 128, "ping_pong": True}, ["matmul"]),
        wide(4, {"large": True, "cluster_splits": 2}, ["matmul"]),
        wide(4, {"large": True, "splits": 2}, ["matmul", "reduction"]),
    ],
    ids=["multicast", "ping-pong", "few rows", "split"],
)
def test_a_gated_unit_stores_only_its_result(m, fields, launches, run, monkeypatch):
    prefer(monkeypatch, 2 if m > 4 else 6, **fields)
    k = 72 if m > 4 else 264
    log = run(gated, whole(m, k), whole(136, k), whole(136, k))
    assert names(log) == launches
    assert [each.role for each in log.launches[-1].accesses].count("store") == 1


@pytest.mark.wide
def test_a_gated_unit_with_other_layouts_and_results_that_are_needed_too(run):
    def function(x, gate, up, left, right):
        g, u = x @ gate, x @ up
        return g, u, g.relu() * u, (left @ up) * (right @ up)

    assert names(
        run(function, *(whole(*shape) for shape in [(70, 40), (40, 72), (40, 72), (24, 40), (24, 40)]))
    ) in (
        ["matmul"],
        ["matmul"] * 2,
    )


def packed(x, weight, bias):
    gate, up = linear(x, weight, bias).chunk(2, -1)
    return gate.relu() * up


def packed_and_saved(x, weight, bias):
    both = linear(x, weight, bias)
    return both, both[:, 72:].relu() * both[:, :72] + bias[72:]


def interleaved(x, weight, bias):
    both = linear(x, weight, bias)
    return both[:, ::2].relu() * both[:, 1::2]


def halves_of_rows(x, weight, bias):
    top, bottom = linear(x, weight, bias).chunk(2)
    return top.relu() - bottom


def packed_experts(x, weight, bias):
    ends = torch.arange(1, 3, dtype=torch.int32, device=x.device) * 26 - 12
    experts = torch.stack([weight, -weight]).bfloat16()
    gate, up = torch._grouped_mm((x + 1).bfloat16(), experts.mT, ends).chunk(2, -1)
    return gate.relu() * up


@pytest.mark.parametrize(
    "function", [packed, *map(wide, [packed_and_saved, interleaved, halves_of_rows, packed_experts])]
)
@pytest.mark.parametrize("fields", [{}, wide({"large": True, "splits": 2})], ids=str)
def test_the_halves_of_a_packed_weight_share_a_tile(function, fields, run, monkeypatch):
    prefer(monkeypatch, 6, **fields)
    log = run(function, whole(40, 72), whole(144, 72), whole(144))
    last = names(log)[names(log).index("matmul") :]
    assert last == ["matmul"] or (fields and last == ["matmul", "reduction"])


@pytest.mark.wide
@pytest.mark.parametrize(
    "combine",
    [
        lambda y, x: y[:, :16] * y[:, 24:40],
        lambda y, x: y[:, :12] * y[:, 24:36],
        lambda y, x: y[:, :24] * y[:, 24:] + x[:2, None],
        lambda y, x: y[:, :24] * (x @ x),
        lambda y, x: y[:, 8:32] * y[:, 24:],
        lambda y, x: y[:, :24].T * y[:, 24:],
        lambda y, x: y[:, :24] * y[:1, 24:],
        lambda y, x: (y[:, :24] * y[:, 24:], y.float().sum(0)),
        lambda y, x: (y[:, :24] * y[:, 24:], x.add_(1)),
        lambda y, x: x.copy_(y[:, :24] - y[:, 24:]),
        lambda y, x: (y[:, :24] * y[:, 24:], y[:, 24:] + 1, y.flip(0)),
        lambda y, x: y.view(24, 2, 2, 12)[:, :, 0] * y.view(24, 2, 2, 12)[:, :, 1],
    ],
)
def test_other_slices_readers_and_updates_of_a_packed_result(combine, run):
    run(lambda x, weight: combine(x @ weight, x), whole(24, 24), whole(24, 48))


@pytest.mark.wide
def test_packed_halves_with_changing_sizes_and_in_training(device):
    compiled = compile_with_boxlift(packed, dynamic=True, use_templates=True)
    for m, n in (40, 144), (24, 48), (17, 50):
        log = run_against_eager(compiled, packed, (whole(m, 16), whole(n, 16), whole(n)), device)
        assert names(log) == ["matmul"]
    inputs = [whole(*shape).to(device).requires_grad_() for shape in [(24, 8), (48, 8), (48,)]]
    found, wanted = (
        torch.autograd.grad(function(*inputs).float().sum(), inputs)
        for function in (compile_with_boxlift(packed, use_templates=True), packed)
    )
    assert all(map(torch.equal, found, wanted))


@pytest.mark.wide
@pytest.mark.parametrize("m", [1, 4096])
def test_a_packed_swiglu_neither_spills_nor_stores_gate_and_up(m):
    def function(x, weight):
        gate, up = linear(x, weight).chunk(2, -1)
        return silu(gate) * up

    log = explained(function, (m, 4096), (2 * 14336, 4096))
    assert log.bytes == 2 * (m * 4096 + 2 * 14336 * 4096 + m * 14336)
    assert not re.search(r"[1-9]\d* bytes spill|C75\d\d", assemble(only_launch(log).ptx).report)


@pytest.mark.wide
def test_matmuls_that_differ_in_layout_or_depend_on_each_other_keep_their_launches(run):
    def function(x, first, second):
        y = x @ first
        return y, x @ second.T, (x @ first.flip(0)) * y.T

    assert names(run(function, whole(40, 40), whole(40, 40), whole(40, 40))).count("matmul") >= 2


@pytest.mark.wide
def test_swiglu_neither_spills_nor_stores_gate_and_up():
    log = explained(
        lambda x, g, u: silu(linear(x, g)) * linear(x, u), (4096, 4096), (14336, 4096), (14336, 4096)
    )
    assert log.bytes == 2 * (4096 * 4096 + 3 * 14336 * 4096)
    assert not re.search(r"[1-9]\d* bytes spill|C75\d\d", assemble(only_launch(log).ptx).report)


def test_a_residual_costs_no_stage():
    launch = only_launch(explained(with_epilogue, (4096, 8192), (4096, 8192), (4096,), (4096, 4096)))
    assert "m64n256k16" in launch.ptx
    assert launch.shared > 4 * (128 + 256) * 128 + 2 * 2 * 64 * 64 * 2
    assert launch.accesses[3].box == (64, 64)
