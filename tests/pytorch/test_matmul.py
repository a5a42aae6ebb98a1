"""Matmuls against eager. Small whole numbers make every sum exact, so results match bit for bit."""

import random
import re
from functools import partial

import pytest
import torch
from support.against_eager import check, compile_with_boxlift, methods, only_launch, run_against_eager
from support.matmuls import names, prefer, whole
from support.sweeps import seeds, wide
from torch import bfloat16, float16
from torch.nn import functional

import boxlift
from boxlift.lowering.ptx.ptxas import assemble

SEEDS = seeds(12)


@pytest.fixture
def run(device):
    return partial(check, device=device, use_tensor_descriptor=True)


@pytest.fixture
def force(monkeypatch):
    """Picks a block shape that small sizes would not get, and shrinks the chip."""

    def force(rows=128, columns=256, cluster=2, multiprocessors=4, ping_pong=False):
        prefer(monkeypatch, multiprocessors, rows=rows, columns=columns, cluster=cluster, ping_pong=ping_pong)

    return force


@pytest.mark.parametrize("layout", ["nn", "nt", "tn", "tt"])
def test_more_tiles_than_blocks_and_an_odd_one_out_in_a_cluster(layout, run, force):
    force()
    m, n, k = 3 * 128 - 24, 2 * 256 + 40, 5 * 64 + 8
    a = whole(m, k) if layout[0] == "n" else whole(k, m).T
    b = whole(k, n) if layout[1] == "n" else whole(n, k).T
    launch = only_launch(run(torch.mm, a, b, transpose_discontiguous_tensor_descriptor=False))
    assert (launch.grid, launch.block, launch.cluster) == ((4, 1, 1), (384, 1, 1), (2, 1, 1))
    majors = [access.reason[0] for access in launch.accesses[:2]]
    assert majors == ["K" if layout[0] == "n" else "M", "N" if layout[1] == "n" else "K"]
    assert {access.method for access in launch.accesses} == {"tma"}


def test_k_shorter_than_the_ring_and_more_rows_than_a_band(run, force):
    force(rows=64, columns=64, cluster=1, multiprocessors=3)
    assert only_launch(run(torch.mm, whole(2048 + 136, 16), whole(16, 72))).grid == (3, 1, 1)


@pytest.mark.parametrize(
    ("rows", "columns", "cluster", "k"), [(128, 128, 2, 7 * 64 + 8), (64, 256, 1, 72), (64, 64, 1, 16)]
)
def test_warpgroups_that_take_tiles_in_turn(rows, columns, cluster, k, run, force):
    """Blocks get odd and even counts of tiles, and K is longer and shorter than the ring."""
    force(rows, columns, cluster, multiprocessors=2 * cluster, ping_pong=True)
    m, n = 7 * rows * cluster - 24, columns - 8
    log = run(lambda a, b, c: (a @ b + c).relu(), whole(m, k), whole(k, n), whole(m, n))
    assert (only_launch(log).block, only_launch(log).accesses[0].box) == ((384, 1, 1), (rows, 64))


def test_a_matrix_and_a_vector(run):
    def function(a, x, y):
        return (a @ x).relu(), torch.addmv(x, a.T, y, beta=2)

    assert names(run(function, whole(136, 72), whole(72), whole(136))) == ["matmul"] * 2


def test_a_shared_matrix_and_a_batch_of_single_columns(run):
    assert names(run(torch.bmm, whole(72, 32).expand(3, 72, 32), whole(3, 32, 8)[..., :1])) == ["matmul"]


def laid_out(generator, shape, dtype):
    """Padded, in any order that has an axis of the matrix innermost, and with some batches broadcast."""
    batches = list(range(len(shape) - 2))
    outer, inner = generator.sample([len(shape) - 2, len(shape) - 1], 2)
    order = [*generator.sample([*batches, outer], len(shape) - 1), inner]
    sizes = [1 if axis in batches and generator.random() < 0.25 else size for axis, size in enumerate(shape)]
    padded = [sizes[axis] + generator.choice([0, 1]) for axis in order]
    padded[-1] += -padded[-1] % 8 + 8
    memory = whole(*padded, dtype=dtype)[..., 8:].permute([order.index(axis) for axis in range(len(shape))])
    return memory[tuple(map(slice, sizes))].expand(shape)


@pytest.mark.parametrize("seed", SEEDS)
def test_random_shapes_layouts_and_epilogues(seed, run, force):
    generator = random.Random(seed)
    pick = generator.choice
    rows = pick([64, 128])
    force(rows, pick([64, 128, 256]), pick([1, 2]), pick([2, 6, 132]), rows == 64 and seed % 2 == 1)
    batch = [pick([2, 3]) for _ in range(pick([0, 1, 1, 2]))]
    m, n = (pick([1, 8, 37, 64, 136, 200, 264]) for _ in "mn")
    k, dtype = pick([8, 21, 64, 100, 120]), pick([float16, bfloat16])
    a, b = laid_out(generator, (*batch, m, k), dtype), laid_out(generator, (*batch, k, n), dtype)
    extra = laid_out(
        generator, (*batch, pick([1, m]), pick([1, n])), pick([dtype, torch.float32, torch.int8])
    )
    order, result = (
        generator.sample(range(len(batch) + 2), len(batch) + 2),
        pick([dtype, torch.float32, torch.bool]),
    )

    def function(a, b, extra):
        return (a @ b + extra).relu().to(result).permute(order).contiguous()

    assert names(run(function, a, b, extra)).count("matmul") == 1


EPILOGUES = {
    "bias and a second output": lambda y, row, full: (y, functional.relu(y + row)),
    "residual": lambda y, row, full: y * 0.5 + full,
    "transposed residual and output": lambda y, row, full: (y.T + full.view(y.T.shape)).contiguous(),
    "row scale and cast": lambda y, row, full: (y * full[:, 8:9]).float(),
    "causal mask": lambda y, row, full: y.tril(),
    "bits": lambda y, row, full: y.view(torch.int16) & 0x7FFF,
    "split heads": lambda y, row, full: y.view(2, 72, 3, 64).transpose(1, 2).contiguous(),
    "in place": lambda y, row, full: full.add_(y),
}


@pytest.mark.parametrize("name", EPILOGUES)
def test_an_epilogue_joins_the_kernel(name, run, force):
    force(multiprocessors=2)

    def function(x, weight, row, full):
        return EPILOGUES[name](functional.linear(x, weight), row, full)

    launch = only_launch(run(function, whole(144, 72), whole(192, 72), whole(192), whole(144, 192)))
    if launch.counters:
        assert launch.counters.shared_passes <= 1.1 * launch.counters.shared_ideal_passes


def test_what_cannot_be_an_epilogue_follows_in_its_own_kernel(run):
    def function(a, b):
        y = a @ b
        return y.amax(1), (y := b.T @ b) + y.T, (a @ a.T)[:, :32] * 2

    assert sorted(names(run(function, whole(64, 32), whole(32, 64)))) == [*["matmul"] * 3, "reduction"]


def test_alpha_and_beta(run):
    def function(bias, a, b, nan):
        return torch.baddbmm(bias, a, b, alpha=0.5, beta=-2), torch.addmm(nan, a[0], b[1], beta=0)

    nan = torch.full((40,), torch.nan, dtype=float16)
    assert names(run(function, whole(2, 1, 40), whole(2, 24, 16), whole(2, 16, 40), nan)) == ["matmul"] * 2


@pytest.mark.parametrize(
    ("function", "shapes"),
    [
        (lambda q, k: torch.einsum("bshd,bthd->bhst", q, k), [(2, 72, 3, 16), (2, 40, 3, 16)]),
        (torch.matmul, [(2, 1, 64, 16), (1, 3, 16, 64)]),
        (lambda x, weight: functional.linear(x[:, :64], weight), [(3, 70, 16), (24, 16)]),
    ],
    ids=["heads", "crossed broadcasts", "sliced rows"],
)
def test_the_copies_that_matmul_makes_are_skipped(function, shapes, run):
    assert names(run(function, *(whole(*shape) for shape in shapes))) == ["matmul"]


def test_heads_are_read_from_a_packed_projection(run):
    def scores(x, weight):
        q, k, _ = functional.linear(x, weight).view(2, -1, 3, 2, 16).permute(2, 0, 3, 1, 4)
        return q @ k.mT

    assert names(run(scores, whole(2, 64, 8), whole(96, 8))) == ["matmul"] * 2


def test_a_copy_is_made_where_k_is_scattered(run):
    def merge_heads(x, weight):
        return functional.linear(x.transpose(1, 2).flatten(2), weight)

    assert names(run(merge_heads, whole(2, 3, 40, 16), whole(24, 48))) == ["pointwise", "matmul"]


def test_a_factor_that_is_then_overwritten(run):
    def function(x, weight):
        return x.copy_(x @ weight)

    assert names(run(function, whole(200, 200), whole(200, 200))) == ["matmul", "pointwise"]


@pytest.mark.parametrize(
    ("m", "n", "start", "fields"),
    [
        (1, 64, 1, {}),
        (1, 64, 0, {"rows": 128, "ping_pong": False}),
        wide(1, 128, 0, {"cluster": 2}),
        wide(64, 1, 0, {"columns": 128}),
        wide(1, 1, 0, {}),
    ],
    ids=["by pointer", "two warpgroups", "two blocks", "two subtiles", "one element"],
)
def test_a_single_row_or_column_is_updated_in_place_without_a_race(m, n, start, fields, run, monkeypatch):
    prefer(monkeypatch, 2, **fields)
    total = whole(start + m * n)[start:].view(m, n)
    log = run(lambda x, weight, total: total.add_(x @ weight.T), whole(m, 16), whole(n, 16), total)
    assert names(log) == ["matmul"]


def test_rows_that_tma_cannot_store_go_by_pointer(run):
    log = run(functional.linear, whole(70, 32), whole(77, 32), whole(78)[1:])
    assert methods(log) == [("load", "tma")] * 2 + [("load", "pointer"), ("store", "pointer")]


def test_an_outer_product_is_elementwise(run):
    assert names(run(torch.mm, whole(40, 1), whole(1, 24))) == ["pointwise"]


@pytest.mark.parametrize(
    ("a", "b", "options", "reason"),
    [
        (whole(16, 0), whole(0, 16), {}, "empty"),
        (whole(16, 16).float(), whole(16, 16).float().T, {}, "set_float32_matmul_precision"),
        (whole(16, 16).double(), whole(16, 16).double(), {}, "not torch.float64"),
        (whole(16, 16), whole(16, 16), {"use_tensor_descriptor": False}, "use_tensor_descriptor"),
    ],
)
def test_the_rest_stays_with_pytorch_whole(a, b, options, reason, device):
    def function(a, b, bias):
        return torch.addmm(bias * 2, a, b).relu()

    options = {"use_tensor_descriptor": True, **options}
    log = check(
        function, a, b, whole(16, dtype=a.dtype), device=device, fallbacks=["aten.addmm.default"], **options
    )
    assert re.search(reason, log.fallbacks[0].reason)
    assert names(log) == ["pointwise"] * 2


def test_f32_follows_the_precision_setting_and_is_rounded_to_tf32():
    # The first number lies three quarters of the way from 1 to the next tf32.
    a, b = torch.zeros(8, 40), torch.eye(40)[:24]
    a[0, 0], a[1, 1] = 1 + 3 * 2**-12, 3
    compiled = compile_with_boxlift(lambda a, b: (a @ b.T, a[:, :24] @ b))
    assert compiled(a, b)[0][0, 0] == a[0, 0]
    torch.set_float32_matmul_precision("high")
    try:
        with boxlift.record() as log:
            found, copied = compiled(a, b)
    finally:
        torch.set_float32_matmul_precision("highest")
    assert (found[0, 0], found[1, 1], found.count_nonzero()) == (1 + 2**-10, 3, 2)
    assert ".tf32.tf32" in log.launches[0].ptx
    # The second matmul's B is copied, since tf32 needs K to be contiguous.
    assert (names(log), log.fallbacks) == (["matmul", "pointwise", "matmul"], [])
    assert torch.equal(copied, functional.pad(found, (0, 16)))


def test_changing_sizes_share_a_kernel(device):
    def function(x, weight, bias, scale):
        return functional.linear(x, weight, bias) * scale

    compiled, kernels = compile_with_boxlift(function, dynamic=True, use_tensor_descriptor=True), set()
    for batch, rows, n, k in (2, 50, 40, 24), (3, 7, 136, 72), (5, 90, 16, 8):
        inputs = whole(batch, rows, k), whole(n, k), whole(n), batch
        kernels.add(only_launch(run_against_eager(compiled, function, inputs, device)).ptx)
    assert len(kernels) == 1


def test_a_layer_trains_with_nothing_left_to_pytorch():
    layer = torch.nn.Sequential(torch.nn.Linear(32, 64), torch.nn.GELU(), torch.nn.Linear(64, 16)).bfloat16()
    x = torch.randn(2, 24, 32, dtype=bfloat16, requires_grad=True)

    def gradients(model):
        return torch.autograd.grad(model(x).float().square().sum(), [x, *layer.parameters()])

    with boxlift.record() as log:
        found = gradients(compile_with_boxlift(layer))
    torch.testing.assert_close(found, gradients(layer), rtol=0.03, atol=0.03)
    assert not log.fallbacks
    assert names(log).count("matmul") == 6
    assert [access.role for access in log.launches[0].accesses] == ["load"] * 3 + ["store"] * 2


def test_the_large_kernel_assembles_as_written():
    a, b, bias = (torch.empty(shape, dtype=bfloat16, device="meta") for shape in [(4096, 4096)] * 2 + [4096])
    launch = only_launch(boxlift.explain(lambda *inputs: functional.linear(*inputs).relu(), a, b, bias))
    assert (launch.grid, launch.cluster) == ((132, 1, 1), (2, 1, 1))
    for instruction in (
        "m64n256k16",
        "multicast::cluster",
        "setmaxnreg.inc",
        "stmatrix",
        "wait_group.sync.aligned 1",
    ):
        assert instruction in launch.ptx
    report = assemble(launch.ptx).report
    assert "0 bytes stack frame, 0 bytes spill stores" in report
    assert not re.search(r"C75\d\d|Performance Loss", report)


@pytest.mark.parametrize(
    ("epilogue", "n"),
    [
        (lambda y, *_: y.double().exp(), 4096),
        (lambda y, r, s: (y * s.bfloat16() * r.sigmoid(), y * functional.silu(r)), 4099),
    ],
    ids=["f64", "pointers"],
)
def test_an_epilogue_never_spills_the_accumulator(epilogue, n):
    with torch.device("meta"):
        x, w, r = (torch.empty(shape, dtype=bfloat16) for shape in [(4096, 4096), (n, 4096), (4096, n)])
        log = boxlift.explain(lambda x, w, *rest: epilogue(x @ w.T, *rest), x, w, r, r.float())
    assert assemble(log.launches[0].ptx).kernels[log.launches[0].entry].spill_store_bytes == 0


@pytest.mark.gpu
def test_without_a_timing_a_gpu_uses_pytorchs_matmul():
    log = check(torch.mm, whole(64, 64), whole(64, 64), device="cuda", fallbacks=["aten.mm.default"])
    assert "no timing" in log.fallbacks[0].reason
