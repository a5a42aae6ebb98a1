"""`_scaled_mm` and `_grouped_mm` against float64. Whole numbers and powers of two keep every sum exact."""

import re
from functools import partial
from itertools import pairwise

import pytest
import torch
from support.against_eager import check, compile_with_boxlift, only_launch
from support.matmuls import names, prefer, whole
from support.sweeps import wide
from torch import bfloat16, float8_e4m3fn, float8_e5m2
from torch.nn.functional import ScalingType, scaled_mm

import boxlift
from boxlift.lowering.ptx.ptxas import assemble
from boxlift.pytorch.runtime.autotune import _random_like


def compiled_result(function, *inputs, device="cpu"):
    with boxlift.record() as log:
        found = compile_with_boxlift(function, use_templates=True)(*(each.to(device) for each in inputs))
    assert not log.fallbacks
    return found.cpu(), log


def scales(*shape):
    return 2.0 ** torch.randint(-2, 2, shape)


def fp8(*shape, dtype=float8_e4m3fn):
    return whole(*shape).to(dtype)


def dequantized(matrix, scale, block):
    """`scale` has an element for each `block` of the matrix."""
    spread = scale.double().repeat_interleave(block[0], 0).repeat_interleave(block[1], 1)
    return matrix.double() * spread[: matrix.shape[0], : matrix.shape[1]]


@pytest.mark.parametrize(("by_row", "fast"), [(True, False), wide(True, True), wide(False, False)])
def test_tensor_and_row_scales_with_a_bias(by_row, fast, device, monkeypatch):
    prefer(monkeypatch, 2, rows=128, columns=128, cluster=1)
    m, n, k = 136, 144, 272
    a, b, bias = fp8(m, k), fp8(n, k, dtype=float8_e5m2), whole(n, dtype=bfloat16)
    a_scale, b_scale = (scales(m, 1), scales(1, n)) if by_row else (scales(), scales())

    def function(a, b, a_scale, b_scale, bias):
        return torch._scaled_mm(
            a, b.T, a_scale, b_scale, bias, out_dtype=bfloat16, use_fast_accum=fast
        ).relu()

    found, log = compiled_result(function, a, b, a_scale, b_scale, bias, device=device)
    assert torch.equal(found, (a.double() @ b.double().T * a_scale * b_scale + bias).relu().bfloat16())
    # A promotion waits for each step's wgmmas. Without one, a step stays in flight.
    assert ("wait_group.sync.aligned 1" in only_launch(log).ptx) == fast


@pytest.mark.parametrize(
    ("m", "a_block", "b_block", "fields"),
    [
        (136, 1, 128, {"rows": 128, "columns": 128}),
        wide(136, 1, 1, {"rows": 128}),
        wide(136, 128, 1, {}),
        wide(3, 1, 128, {"large": True, "cluster_splits": 2}),
        wide(1, 1, 128, {"large": True, "splits": 2}),
    ],
)
def test_block_scales(m, a_block, b_block, fields, device, monkeypatch):
    prefer(monkeypatch, 2 if m > 3 else 6, **fields)
    n, k = 144, 4 * 128 + 16
    a, b = fp8(m, k), fp8(n, k)
    a_scale, b_scale = scales(5, -(-m // a_block)).T, scales(-(-n // b_block), 5)

    def function(a, b, a_scale, b_scale):
        return torch._scaled_mm(a, b.T, a_scale, b_scale.T, out_dtype=torch.float32) * 2

    found, _ = compiled_result(function, a, b, a_scale, b_scale, device=device)
    expected = dequantized(a, a_scale, (a_block, 128)) @ dequantized(b, b_scale, (b_block, 128)).T
    assert torch.equal(found.double(), expected * 2)


@pytest.mark.wide
@pytest.mark.parametrize("recipes", [(1, 128), (128, 1), (1, 1), "RowWise", "TensorWise"], ids=str)
def test_the_recipes_of_scaled_mm(recipes, device):
    size = 256
    a, b = fp8(size, size), fp8(size, size)
    if isinstance(recipes, str):
        block = (1, size) if recipes == "RowWise" else (size, size)
        tables, blocks = [scales(size // block[0], 1) for _ in "ab"], [block] * 2
        given, kinds = [tables[0], tables[1].view(1, -1)], [getattr(ScalingType, recipes)] * 2
    else:
        tables = [scales(2, size).T if each == 1 else scales(2, 4) for each in recipes]
        given = [table if each == 1 else table.T for table, each in zip(tables, recipes, strict=True)]
        kinds = [getattr(ScalingType, f"BlockWise{each}x128") for each in recipes]
        blocks = [(each, 128) for each in recipes]

    def function(a, b, a_scale, b_scale):
        return scaled_mm(a, b.T, a_scale, kinds[0], b_scale, kinds[1])

    found, _ = compiled_result(function, a, b, *given, device=device)
    left, right = map(dequantized, (a, b), tables, blocks)
    assert torch.equal(found, (left @ right.T).bfloat16())


@pytest.mark.parametrize(
    ("m", "b_block", "fields"),
    [
        (72, 128, {}),
        wide(136, 1, {"rows": 128}),
        wide(3, 128, {"large": True, "cluster_splits": 2}),
        wide(3, 1, {"large": True, "splits": 2}),
    ],
)
@pytest.mark.parametrize("is_gated", [True, wide(False)])
def test_matmuls_with_block_scales_share_a_launch(is_gated, m, b_block, fields, device, monkeypatch):
    prefer(monkeypatch, 2 if m > 3 else 12, **fields)
    x, x_scale, widths = fp8(m, 256), scales(m, 2), (144, 144 if is_gated else 272)
    weights, tables = [fp8(n, 256) for n in widths], [scales(-(-n // b_block), 2) for n in widths]

    def combined(first, second):
        return first.relu() - second if is_gated else torch.cat([first, second], 1)

    def function(x, x_scale, first, second, first_scale, second_scale):
        pairs = (first, first_scale), (second, second_scale)
        return combined(*(torch._scaled_mm(x, w.T, x_scale, s.T, out_dtype=torch.float32) for w, s in pairs))

    found, log = compiled_result(function, x, x_scale, *weights, *tables, device=device)
    left = dequantized(x, x_scale, (1, 128))
    expected = (left @ dequantized(*each, (b_block, 128)).T for each in zip(weights, tables, strict=True))
    assert torch.equal(found.double(), combined(*expected))
    assert names(log).count("matmul") == 1


@pytest.mark.wide
@pytest.mark.parametrize("shared", ["both operands", "A", "the scales of B"])
def test_two_sums_keep_their_own_block_scales(shared, device):
    x, weights = fp8(24, 256), [fp8(128, 256) for _ in "12"]
    a_scales, b_scales = [scales(24, 2) for _ in "12"], [scales(1, 2) for _ in "12"]
    # Each triple picks the weight, the scales of A and the scales of B.
    picks = (0, 0, 0), {"both operands": (0, 0, 1), "A": (1, 1, 1), "the scales of B": (1, 0, 0)}[shared]

    def function(x, *rest):
        first, second = (
            torch._scaled_mm(x, rest[w].T, rest[2 + a], rest[4 + b].T, out_dtype=torch.float32)
            for w, a, b in picks
        )
        return first.relu() - second

    found, _ = compiled_result(function, x, *weights, *a_scales, *b_scales, device=device)
    first, second = (
        dequantized(x, a_scales[a], (1, 128)) @ dequantized(weights[w], b_scales[b], (128, 128)).T
        for w, a, b in picks
    )
    assert torch.equal(found.double(), first.relu() - second)


@pytest.mark.parametrize("by_argument", [False, wide(True)])
def test_the_epilogue_quantizes(by_argument):
    def function(a, b, one, scale):
        if by_argument:
            return torch._scaled_mm(a, b.T, one, one, scale_result=scale, out_dtype=float8_e4m3fn).view(
                torch.uint8
            )
        result = torch._scaled_mm(a, b.T, one, one, out_dtype=bfloat16).relu()
        return (result.float() / scale).clamp(-448, 448).to(float8_e4m3fn).view(torch.uint8)

    assert names(check(function, fp8(24, 32), fp8(48, 32), torch.tensor(1.0), torch.tensor(0.25))) == [
        "matmul"
    ]


def quantized(y, block=128):
    """Powers of two as scales keep the division exact."""
    blocks = y.float().unflatten(-1, (-1, block))
    scale = (blocks.abs().amax(-1, keepdim=True).view(torch.int32) & 0x7F800000).view(torch.float32).clamp(
        min=1
    ) / 128
    return (blocks / scale).to(float8_e4m3fn).flatten(-2).view(torch.uint8), scale.squeeze(-1)


@pytest.mark.parametrize(("m", "n"), [(72, 256), wide(1, 128), wide(200, 384)])
def test_the_epilogue_finds_a_scale_for_each_block_of_its_rows(m, n, device):
    a, b, a_scale, b_scale = fp8(m, 256), fp8(n, 256), scales(m, 2), scales(2, n // 128)

    def function(a, b, a_scale, b_scale):
        values, scale = quantized(torch._scaled_mm(a, b.T, a_scale, b_scale, out_dtype=bfloat16).relu())
        return values, scale.T.contiguous()

    with boxlift.record() as log:
        found = compile_with_boxlift(function, use_templates=True)(
            *(x.to(device) for x in (a, b, a_scale, b_scale))
        )
    exact = dequantized(a, a_scale, (1, 128)) @ dequantized(b, b_scale.T, (128, 128)).T
    values, scale = quantized(exact.bfloat16().relu())
    assert torch.equal(found[0].cpu(), values)
    assert torch.equal(found[1].cpu(), scale.T)
    assert names(log) == ["matmul"]


ROW_BLOCK_EPILOGUES = {
    "gated": (lambda y, z: quantized(y.relu() * z), 1),
    "64 columns, and the result too": (lambda y, z: (y, *quantized(y, 64)), 1),
    "two reductions": (
        lambda y, z: (y := y.unflatten(-1, (-1, 128))) - y.amax(-1, True) * y.amin(-1, True),
        1,
    ),
    "32 columns": (lambda y, z: quantized(y, 32), 2),
    "blocks of rows": (lambda y, z: quantized(y.mT, 64), 2),
}


@pytest.mark.wide
@pytest.mark.parametrize("name", ROW_BLOCK_EPILOGUES)
def test_other_reductions_of_the_result(name, device):
    epilogue, most_launches = ROW_BLOCK_EPILOGUES[name]
    inputs = whole(128, 40), whole(40, 256), whole(40, 256)
    log = check(lambda x, a, b: epilogue(x @ a, x @ b), *inputs, device=device, use_templates=True)
    assert len(log.launches) <= most_launches


def grouped_reference(a, b, ends):
    """Whatever lies past the last group is zero."""
    a, b, spans = a.double(), b.double(), [slice(*each) for each in pairwise([0, *ends])]
    if a.dim() == b.dim():
        return torch.stack([a[:, span] @ b[span] for span in spans])
    if a.dim() == 3:
        return grouped_reference(b.mT, a.mT, ends).T
    result = a.new_zeros(a.shape[0], b.shape[-1])
    for span, matrix in zip(spans, b, strict=True):
        result[span] = a[span] @ matrix
    return result


def grouped_operands(along, groups, transposed):
    shapes = {
        "M": [(216, 72), (groups, 72, 136)],
        "N": [(groups, 136, 72), (72, 216)],
        "K": [(72, 216), (216, 136)],
    }[along]
    return [
        whole(*shape[:-2], *shape[:-3:-1], dtype=bfloat16).mT if flag else whole(*shape, dtype=bfloat16)
        for shape, flag in zip(shapes, transposed, strict=True)
    ]


ENDS = [0, 3, 3, 150, 201]


@pytest.mark.parametrize(
    ("along", "transposed", "fields"),
    [
        ("M", (False, True), {"rows": 128, "columns": 128, "cluster": 1, "ping_pong": False}),
        ("K", (True, False), {"rows": 64, "columns": 128, "cluster": 2, "ping_pong": True}),
        wide("M", (True, False), {"rows": 128, "columns": 128, "cluster": 2, "ping_pong": True}),
        wide("M", (False, False), {"rows": 64, "columns": 256}),
        wide("N", (False, True), {}),
        wide("N", (True, False), {"rows": 128}),
        wide("K", (False, True), {}),
    ],
)
def test_groups_may_be_empty_and_start_anywhere(along, transposed, fields, device, monkeypatch):
    prefer(monkeypatch, 4, **fields)
    a, b = grouped_operands(along, len(ENDS), transposed)
    expected = grouped_reference(a, b, ENDS)
    residual = whole(*expected.shape, dtype=bfloat16)

    def function(a, b, ends, residual):
        return residual.add_(torch._grouped_mm(a, b, ends).relu())

    ends = torch.tensor(ENDS, dtype=torch.int32)
    found, log = compiled_result(function, a, b, ends, residual.clone(), device=device)
    assert torch.equal(found, expected.bfloat16().relu() + residual)
    assert names(log)[-1:] == ["matmul"]


@pytest.mark.wide
@pytest.mark.parametrize("along", "MNK")
@pytest.mark.parametrize("is_gated", [True, False])
@pytest.mark.parametrize("differing", [None, "offsets", "strides"])
def test_grouped_matmuls_share_a_launch(along, is_gated, differing, device, monkeypatch):
    prefer(monkeypatch, 4)
    first, other = (grouped_operands(along, len(ENDS), (along == "K", False)) for _ in "12")
    own = 0 if along == "N" else 1
    weight = other[own].repeat_interleave(2, 0)[::2] if differing == "strides" else other[own]
    ends = ENDS, [7, 7, 90, 91, 216] if differing == "offsets" else ENDS

    def results(grouped, a, b, weight, first_ends, second_ends):
        second = grouped(*((weight, b) if along == "N" else (a, weight)), second_ends).bfloat16()
        first = grouped(a, b, first_ends).bfloat16()
        return first.relu() - second if is_gated else torch.cat([first, second])

    def function(a, b, weight, *offsets):
        return results(torch._grouped_mm, a, b, weight, offsets[0], offsets[differing == "offsets"])

    offsets = (torch.tensor(each, dtype=torch.int32) for each in ends)
    found, log = compiled_result(function, *first, weight, *offsets, device=device)
    assert torch.equal(found, results(grouped_reference, *first, weight, *ends))
    assert names(log).count("matmul") == 1 or (is_gated and differing)


@pytest.mark.wide
@pytest.mark.parametrize("along", "MNK")
def test_bad_offsets_are_clamped_and_one_group_is_enough(along, device):
    for ends, clamped in ([-5, 100, 2**31 - 1], [0, 100, 216]), ([100, 100, 7], [100] * 3), ([90], [90]):
        a, b = grouped_operands(along, len(ends), (along == "K", False))
        found, _ = compiled_result(
            torch._grouped_mm, a, b, torch.tensor(ends, dtype=torch.int32), device=device
        )
        assert torch.equal(found, grouped_reference(a, b, clamped).bfloat16())


@pytest.mark.wide
def test_an_infinity_stays_in_its_own_group(device):
    a, b = grouped_operands("K", 2, (True, False))
    a[:, 100:], b[100:] = torch.inf, torch.nan
    found, _ = compiled_result(
        torch._grouped_mm, a, b, torch.tensor([100, 216], dtype=torch.int32), device=device
    )
    assert torch.equal(found[0], (a[:, :100].double() @ b[:100].double()).bfloat16())


@pytest.mark.wide
def test_experts_train_in_our_kernels():
    rows, experts = (
        whole(80, 24, dtype=bfloat16).requires_grad_(),
        whole(3, 16, 24, dtype=bfloat16).requires_grad_(),
    )
    ends, gradient = [13, 13, 80], whole(80, 16, dtype=bfloat16)

    def results(y):
        return y.bfloat16(), *torch.autograd.grad(y, [rows, experts], gradient.to(y.dtype))

    compiled = compile_with_boxlift(lambda rows, experts, ends: torch._grouped_mm(rows, experts.mT, ends))
    with boxlift.record() as log:
        found = results(compiled(rows, experts, torch.tensor(ends, dtype=torch.int32)))
    assert all(map(torch.equal, found, results(grouped_reference(rows, experts.mT, ends))))
    assert (names(log), log.fallbacks) == (["matmul"] * 3, [])


@pytest.mark.wide
def test_without_offsets_it_is_a_batched_matmul():
    assert names(
        check(torch._grouped_mm, whole(2, 24, 16, dtype=bfloat16), whole(2, 16, 8, dtype=bfloat16))
    ) == ["matmul"]


def test_a_timing_keeps_the_offsets_and_draws_fp8_at_random():
    trial = partial(_random_like, device=torch.device("cpu"), generator=torch.Generator())
    ends = torch.tensor([9, 0, 3, 0, 70], dtype=torch.int32)[2::2]
    assert trial(ends).tolist() == [3, 70]
    assert trial(ends).data_ptr() != ends.data_ptr()
    assert 0.8 < trial(torch.zeros(1000).to(float8_e4m3fn)).float().std() < 1.2


@pytest.mark.wide
@pytest.mark.parametrize(
    "scale_shapes", [((4096, 1), (1, 4096)), ((4096, 32), (32, 32)), ((4096, 32), (32, 4096))]
)
def test_the_large_fp8_kernels_neither_spill_nor_serialize(scale_shapes):
    with torch.device("meta"):
        a, given = torch.empty(4096, 4096, dtype=float8_e4m3fn), map(torch.empty, scale_shapes)
        log = boxlift.explain(
            lambda a, b, *s: torch._scaled_mm(a, b.T, *s, out_dtype=bfloat16), a, a.clone(), *given
        )
    assert not re.search(
        r"[1-9]\d* bytes spill|C75\d\d|Performance Loss", assemble(only_launch(log).ptx).report
    )
