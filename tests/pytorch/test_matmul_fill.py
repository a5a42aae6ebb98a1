"""A matmul that is skinny or has a long K gives work to most SMs, unless it has too few bytes for that."""

import random
import re
from functools import partial

import pytest
import torch
from support.against_eager import compile_with_boxlift, only_launch
from support.matmuls import prefer
from support.replanning import noting
from support.sweeps import wide

import boxlift
from boxlift.core.elements import Element
from boxlift.fusion.buffers import Input, View, dense_strides
from boxlift.fusion.nest import NestBuilder
from boxlift.fusion.ops import Op
from boxlift.lowering.ptx.ptxas import assemble
from boxlift.templates.matmul.form import BlockScale, MatmulForm
from boxlift.templates.matmul.match import MatmulNest
from boxlift.templates.matmul.plan import TunableMatmul
from boxlift.templates.template import PlanOptions

BLOCKS = 113
"""85% of an H100's 132 SMs. The manual promises that many blocks from as many KiB in the larger operand."""
WIDTHS = [256, 320, 384, 512, 768, 896, 1024, 1152, 2048, 2880, 3584, 4096, 11008, 14336, 50257, 151936]
FP8 = torch.float8_e4m3fn


def tensor(name, element, shape, order):
    """A view with the axes (batch, M, N, K) that moves along those in `order`, with aligned rows."""
    padded = [-(-size // 16) * 16 if axis == order[-1] else size for axis, size in enumerate(shape)]
    return View(Input(name, 0), element, shape, dense_strides(padded, order)).broadcast(shape)


def matmul_nest(shape, kind, a_order, b_order):
    element = {"bf16": Element.BF16, "f16": Element.F16}.get(kind, Element.F8E4M3)
    builder, (_, m, n, k) = NestBuilder(), shape
    a, b = (builder.operand(tensor("x", element, shape, order)) for order in (a_order, b_order))
    total = (a.cast(Element.F32) * b.cast(Element.F32)).apply(Op.SUM_OF)
    if kind == "fp8 rows":
        for axis in 1, 2:
            total *= builder.operand(tensor("scale", Element.F32, shape, [axis]))
    form = MatmulForm(promotes=kind in ("fp8", "fp8 rows", "fp8 to fp8"))
    if kind == "fp8 blocks":
        tables = (View(Input("scale", 0), Element.F32, (size, -(-k // 128)), (1, size)) for size in (m, n))
        form = MatmulForm(True, tuple(map(BlockScale, tables, (1, 128))), shape=(m, n, k))
    result = tensor("result", Element.F8E4M3 if kind == "fp8 to fp8" else Element.BF16, shape, [0, 1, 2])
    return MatmulNest(**vars(builder.finish([total.cast(result.element)], [result], [3])), form=form)


def random_matmul(seed):
    """A shape as (batch, M, N, K), the kind of its operands, and the order of the axes of A and of B."""
    pick = (generator := random.Random(seed)).choice
    kind = pick(["bf16", "bf16", "f16", "f16", "fp8", "fp8 fast", "fp8 rows", "fp8 blocks", "fp8 to fp8"])
    few, batch = generator.randint(1, 64), 1 if "fp8" in kind else pick([1, 1, 1, 2, 3, 12])
    narrow = WIDTHS[: pick([4, 8, len(WIDTHS)])]
    lines = generator.randint(1, 600)
    # The last choice has just enough bytes.
    least_k = -(-BLOCKS * 1024 // (batch * max(few, lines) * (1 if "fp8" in kind else 2)))
    m, n, k = pick(
        [
            (few, pick(narrow), pick(narrow)),
            (pick(narrow), few, pick(narrow)),
            (few, pick([8, 16, 32, 64, 4096]), pick([4096, 16384, 65536])),
            (pick([72, 128, 200, 768]), pick([72, 128, 768, 3072]), pick([2048, 8200, 65536])),
            (few, lines, max(least_k, 64)),
        ]
    )
    orders = ([0, axis, 3] if "fp8" in kind else pick([[0, axis, 3], [0, 3, axis]]) for axis in (1, 2))
    return (batch, m, n, k), kind, *orders


@pytest.mark.parametrize("seeds", [range(60), wide(range(60, 3000))], ids=str)
def test_a_kibibyte_for_each_block_is_enough_to_fill_the_chip(seeds):
    held, short = 0, []
    for case in map(random_matmul, seeds):
        (batch, m, n, k), kind, *_ = case
        if batch * max(m, n) * k * (1 if "fp8" in kind else 2) >= BLOCKS * 1024:
            launch = TunableMatmul(matmul_nest(*case), PlanOptions()).launches(0)[0]
            blocks = launch.nests[0].counts[0] * launch.kernel.config.cluster_blocks
            assert {each.swizzle for each in launch.kernel.problems[0].b} <= {32, 64, 128}
            held += 1
            short += [(case, blocks)] if blocks < BLOCKS else []
    assert held > 0.8 * len(seeds)
    assert not short


def scaled(x, weight, scale, out_dtype=torch.bfloat16):
    return torch._scaled_mm(x, weight.T, scale, scale, out_dtype=out_dtype)


def centered_in_blocks(x, weight):
    blocks = (x @ weight).unflatten(-1, (-1, 128))
    return blocks - blocks.amax(-1, keepdim=True)


def meta(*shape, dtype=torch.bfloat16):
    return torch.empty(shape, dtype=dtype, device="meta")


FP8_LAYER = meta(1, 768, dtype=FP8), meta(768, 768, dtype=FP8), meta(dtype=torch.float32)
SPREAD = {
    "N contiguous": (torch.mm, [meta(1, 768), meta(768, 768)], 1),
    "half steps": (torch.mm, [meta(16, 256), meta(256, 256)], 1),
    "fp8": (scaled, FP8_LAYER, 1),
    "fp8 result": (
        partial(scaled, out_dtype=FP8),
        [meta(16, 256, dtype=FP8), meta(512, 256, dtype=FP8), FP8_LAYER[2]],
        1,
    ),
    "router": (torch.mm, [meta(1, 4096), meta(32, 4096).T], 2),
    "few columns": (torch.mm, [meta(512, 256), meta(8, 256).T], 1),
    "batched": (torch.bmm, [meta(4, 1, 128), meta(4, 128, 128)], 1),
    "gated": (lambda x, g, u: (x @ g).relu() * (x @ u), [meta(4, 768), meta(768, 768), meta(768, 768)], 1),
    "q, k and v": (
        lambda x, *ws: [x @ w for w in ws],
        [meta(2, 256), *(meta(256, n) for n in (128, 64, 64))],
        1,
    ),
    "row blocks": (centered_in_blocks, [meta(64, 1024), meta(1024, 8192)], 2),
    "LoRA gradient": (torch.mm, [meta(65536, 16).T, meta(65536, 4096)], 1),
    "square gradient": (torch.mm, [meta(65536, 64).T, meta(65536, 64)], 2),
}


@pytest.mark.parametrize("name", ["half steps", *(wide(name) for name in SPREAD if name != "half steps")])
def test_small_boxes_fill_the_chip_and_assemble_cleanly(name):
    function, inputs, launches = SPREAD[name]
    matmul, *others = boxlift.explain(function, *inputs).launches
    assert matmul.grid[0] >= BLOCKS
    assert 1 + len(others) == launches
    assert not re.search(r"[1-9]\d* bytes spill|C75\d\d|Performance Loss", assemble(matmul.ptx).report)


@pytest.mark.parametrize(
    ("changing", "traced", "later"),
    [
        ("M", (100, 1024, 4096), [(2, 1024, 4096), (33, 1024, 4096), (64, 1024, 4096)]),
        ("K", (768, 768, 200), [(768, 768, 1024), (768, 768, 65536)]),
        ("K", (64, 64, 200), [(64, 64, 65536)]),
    ],
    ids=["few rows", "long K", "small until K grows"],
)
@pytest.mark.wide
def test_a_size_that_changes_fills_the_chip_whatever_it_was_traced_with(changing, traced, later):
    compiled = compile_with_boxlift(torch.mm, use_templates=True)
    with noting() as driver:
        for m, n, k in traced, *later:
            a, b = (torch.empty(shape, dtype=torch.bfloat16) for shape in [(m, k), (k, n)])
            for tensor, axis in [(a, 0)] if changing == "M" else [(a, 1), (b, 0)]:
                torch._dynamo.mark_dynamic(tensor, axis)
            driver.launches.clear()
            compiled(a, b)
            (_, geometry, _), *_ = driver.launches
            assert geometry.grid[0] >= BLOCKS or (m, n, k) == traced


@pytest.mark.wide
def test_two_rows_for_eight_experts_get_tiles_that_are_narrow_enough_to_fill_the_chip():
    inputs = meta(2, 4096), meta(8, 1024, 4096).mT, meta(8, dtype=torch.int32)
    columns = only_launch(boxlift.explain(torch._grouped_mm, *inputs)).accesses[1].box[-2]
    assert 2 * 1024 // columns >= BLOCKS


@pytest.mark.parametrize(
    ("m", "a_is_transposed", "fields", "box"),
    [
        (40, False, {"columns": 16, "step_bytes": 64, "cluster_splits": 3}, (32, 16)),
        wide(40, True, {"columns": 16, "step_bytes": 64, "splits": 3}, (32, 16)),
        wide(40, True, {"columns": 16, "cluster_splits": 1, "splits": 1}, (64, 16)),
        wide(64, False, {"columns": 32, "cluster_splits": 2}, (64, 32)),
    ],
    ids=["half steps", "half steps over the grid", "32-byte swizzle", "64-byte swizzle"],
)
def test_narrow_tiles_of_a_b_with_n_contiguous(m, a_is_transposed, fields, box, device, monkeypatch):
    prefer(monkeypatch, 9, large=True, **fields)
    torch.manual_seed(0)
    a, b = torch.randn(m, 88).half(), torch.randn(88, 40).half()
    a = a.T.contiguous().T if a_is_transposed else a
    compiled = compile_with_boxlift(torch.mm, use_templates=True)
    with boxlift.record() as log:
        first, second = (compiled(a.to(device), b.to(device)).cpu() for _ in "12")
    assert log.launches[0].accesses[1].box == box
    assert torch.equal(first, second)
    torch.testing.assert_close(first, (a.double() @ b.double()).half())


@pytest.mark.wide
def test_rows_of_a_result_that_are_too_short_for_tma_go_by_pointer(device, monkeypatch):
    prefer(monkeypatch, 12, large=True, columns=8, cluster_splits=2)
    x, weight = (torch.randint(-2, 3, (rows, 256)).to(FP8) for rows in (40, 48))
    with boxlift.record() as log:
        function = compile_with_boxlift(lambda *inputs: scaled(*inputs).to(FP8), use_templates=True)
        found = function(*(each.to(device) for each in (x, weight, torch.tensor(1.0))))
    assert "fewer than 16 bytes" in only_launch(log).accesses[-1].reason
    assert torch.equal(found.cpu().float(), (x.double() @ weight.double().T).to(FP8).float())
