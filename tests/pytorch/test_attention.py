"""`scaled_dot_product_attention` in boxlift's kernel, and the calls that stay with PyTorch."""

import math
import random
from functools import partial

import pytest
import torch
from support.attention import (
    assert_assembles_cleanly,
    assert_near,
    masking,
    on_a_grid,
    operands,
    reference,
    run,
    shrink_chip,
)
from support.sweeps import seeds
from support.timer import ScriptedTimer
from torch.nn.functional import scaled_dot_product_attention as sdpa

import boxlift
from boxlift.pytorch.ops import unfused_attention
from boxlift.pytorch.runtime import region

aten = torch.ops.aten
CAUSAL = masking(lambda b, h, i, j: j <= i)
SEEDS = seeds(40)


def on_meta(*shapes, dtype=torch.bfloat16):
    return [torch.empty(shape, dtype=dtype, device="meta") for shape in shapes]


def test_a_packed_projection_is_read_in_place_by_a_persistent_grid(monkeypatch, device):
    """Three sections of heads, of which the last is short, in five waves."""
    head_bytes = 150 * 2 * 96 * 2
    shrink_chip(monkeypatch, 2, l2_bytes=5 * head_bytes)

    def heads(packed):
        return packed.view(1, 150, 3, 5, 72).permute(2, 0, 3, 1, 4)

    packed = torch.randn(1, 150, 3 * 5 * 72, dtype=torch.float16)
    out, log = run(lambda x: sdpa(*heads(x), is_causal=True, scale=0.2), packed, device=device)
    assert_near(out, reference(*heads(packed), CAUSAL, 0.2)[0])
    (launch,) = log.launches
    assert (launch.grid, launch.bytes) == ((2, 1, 1), packed.nbytes + out.nbytes)
    assert_assembles_cleanly(launch.ptx)


def test_decoding_packs_a_group_and_splits_the_keys(device):
    """A group of three fills three of a tile's four heads. One sequence is all masked, and one mostly."""
    q, k, v = operands(1, 600, heads=6, shared=2, batch=3)
    valid = (torch.arange(600) < torch.tensor([[595], [0], [40]]))[:, None, None]
    out, log = run(partial(sdpa, enable_gqa=True), q, k, v, valid, device=device)
    assert_near(out, reference(q, k, v, masking(lambda *_: valid))[0])
    assert log.launches[0].grid[0] == 3 * 2 * 2
    assert len(log.launches) == 2 and not out[1].any()


def test_a_mask_of_the_lowest_float_keeps_its_row_uniform(device):
    q, k, v = operands(70, 45, heads=1, width=8)
    mask = torch.randn(70, 45, dtype=torch.bfloat16)
    mask[3], mask[5], mask[:, 7] = torch.finfo(mask.dtype).min, -math.inf, -math.inf
    mask[9, :20] = -1e9
    out, _ = run(partial(sdpa, scale=-0.5), q, k, v, mask, device=device)
    assert_near(out, reference(q, k, v, lambda scores, *_: scores + mask, -0.5)[0])


@pytest.mark.parametrize(
    ("queries", "keys"), [(70, 300), pytest.param(3, 600, marks=pytest.mark.wide)], ids=["whole", "split"]
)
def test_scores_of_any_size(queries, keys, device):
    """Neighbouring rows have scores from about 1 to 10**9, and two of each row's keys tie."""
    q, k, v = map(on_a_grid, operands(queries, keys, heads=1, width=32, dtype=torch.float16))
    q *= 2.0 ** (13 - torch.arange(queries)[:, None] * 5 % 32)
    k = k[:, :, : keys // 2].repeat(1, 1, 2, 1) * 2**13
    out, _ = run(partial(sdpa, scale=3.0), q, k, v, device=device)
    assert_near(out, reference(q, k, v, scale=3.0)[0])


def test_changing_lengths_share_a_kernel(device):
    torch.compiler.reset()
    function = partial(sdpa, is_causal=True)
    compiled = torch.compile(function, backend="boxlift", dynamic=True, options={"use_templates": True})
    with boxlift.record() as log:
        for queries, keys in (70, 90), (200, 65), (129, 131):
            given = operands(queries, keys, width=32)
            assert_near(compiled(*(each.to(device) for each in given)), reference(*given, CAUSAL)[0])
    assert len(log.launches) == 3 and len({launch.ptx for launch in log.launches}) == 1


@pytest.mark.wide
def test_nothing_past_the_last_key_or_in_a_masked_key_matters(device):
    q, k, v = operands(70, 64, heads=1, width=32)
    k[:, :, 40:], v[:, :, 50:], valid = math.nan, math.nan, torch.arange(50)[None] < 40
    out, _ = run(
        lambda q, k, v, valid: sdpa(q, k[:, :, :50], v[:, :, :50], valid), q, k, v, valid, device=device
    )
    assert_near(out, reference(q, k[:, :, :40], v[:, :, :40])[0])


def test_what_pytorch_would_take_apart_stays_whole():
    """Three axes, head sizes that differ, and rows of k that are not contiguous."""
    q, k, v = (each[0] for each in operands(20, 40, width=24, value_width=136))
    k = k.mT.contiguous().mT
    out, log = run(partial(sdpa, is_causal=True), q, k, v)
    assert_near(out, reference(q[None], k[None], v[None], CAUSAL)[0][0])
    assert [launch.name for launch in log.launches] == ["pointwise", "attention"]


def test_the_op_for_that_runs_in_pytorch_too():
    given = [each.float().requires_grad_() for each in operands(5, 7, heads=4, shared=2, width=8)]
    mask = torch.randn(1, 4, 5, 7, requires_grad=True)
    found = unfused_attention.attention(*given, 0.0, True, mask, None)[0]
    expected = reference(*given, masking(lambda b, h, i, j: j <= i, lambda scores, *_: scores + mask))[0]
    results = ([out, *torch.autograd.grad(out.square().sum(), [*given, mask])] for out in (found, expected))
    torch.testing.assert_close(*results, rtol=1e-4, atol=1e-4, check_dtype=False)


def test_repeated_heads_are_not_copied():
    def repeated(x):
        return x[:, :, None].expand(-1, -1, 2, -1, -1).flatten(1, 2)

    given = operands(3, 40, heads=4, shared=2, width=32)
    out, log = run(lambda q, k, v: sdpa(q, repeated(k), repeated(v)), *given)
    assert_near(out, reference(*given)[0])
    assert log.bytes == out.nbytes + sum(each.nbytes for each in given)


@pytest.mark.wide
def test_keys_that_all_batches_share_are_not_copied(device):
    """Their tensor maps have a stride of 0."""
    q, k, v = operands(3, 40, width=32, batch=3)
    out, log = run(lambda q, k, v: sdpa(q, k[:1].expand_as(k), v[:1].expand_as(v)), q, k, v, device=device)
    assert_near(out, reference(q, k[:1], v[:1])[0])
    assert [launch.name for launch in log.launches] == ["attention"]


def test_the_ops_for_gpus_give_their_own_forms_of_the_log_sum_exp():
    """They have no kernel for CPUs, but the emulator needs none. FlashAttention's mask is shifted."""
    q, k, v = operands(40, 33, heads=1, width=32)

    def three(q, k, v):
        flash = aten._scaled_dot_product_flash_attention(q, k, v, 0.0, True)
        efficient = aten._scaled_dot_product_efficient_attention(q, k, v, None, True, 0.0, True)
        return (
            flash[:2],
            efficient[:2],
            aten._scaled_dot_product_cudnn_attention(q, k, v, None, True, 0.0, True)[:2],
        )

    (flash, efficient, cudnn), _ = run(three, q, k, v)
    out, log_sum_exp, _ = reference(q, k, v, masking(lambda b, h, i, j: j <= i - 7))
    assert_near(flash[0], out)
    assert_near(flash[1], log_sum_exp.nan_to_num(neginf=0))
    out, log_sum_exp, _ = reference(q, k, v, CAUSAL)
    assert_near(efficient[0], out)
    assert_near(efficient[1], torch.nn.functional.pad(log_sum_exp, (0, 24), value=math.inf))
    assert_near(cudnn[1].flatten(2), log_sum_exp)


@pytest.mark.parametrize(
    ("width", "dtype", "keywords", "reason"),
    [
        (64, torch.float32, {}, "either f16 or bf16, not torch.float32"),
        (264, torch.float16, {}, "head sizes up to 256 in steps of 8, not 264"),
        (64, torch.float16, {"dropout_p": 0.1}, "has no dropout"),
        (64, torch.float16, {"options": {"use_templates": False}}, "use_templates is False"),
        (64, torch.float16, {"target": "sm_100"}, "the attention kernel needs wgmma"),
    ],
)
def test_a_declined_call_keeps_pytorchs_fused_op(width, dtype, keywords, reason):
    log = boxlift.explain(
        lambda x, **others: sdpa(x, x, x, **others), *on_meta((1, 2, 9, width), dtype=dtype), **keywords
    )
    ((op, why),) = [(each.op, each.reason) for each in log.fallbacks]
    assert "flash_attention_for_cpu" in op and reason in why and not log.launches


def test_where_there_is_a_timer_an_untimed_call_stays_with_pytorch(monkeypatch, tmp_path):
    monkeypatch.setenv("BOXLIFT_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(region, "timer_for", lambda _: ScriptedTimer(lambda log: 1.0))
    arguments, options = (*operands(9, 12), torch.rand(9, 12) < 0.8), {"use_tensor_descriptor": True}
    torch.compiler.reset()
    with boxlift.record() as log:
        out = torch.compile(lambda *given: sdpa(*given) * 2, backend="boxlift", options=options)(*arguments)
    assert torch.equal(out, sdpa(*arguments) * 2)
    (fallback,) = log.fallbacks
    assert "flash_attention_for_cpu" in fallback.op and "no timing" in fallback.reason


@pytest.mark.wide
@pytest.mark.parametrize(("batch", "queries", "blocks"), [(1, 1, 128), (9, 1, 132), (1, 4096, 132)])
def test_the_chip_is_filled(batch, queries, blocks):
    given = on_meta((batch, 32, queries, 128), *[(batch, 8, 8192, 128)] * 2)
    launch = boxlift.explain(partial(sdpa, enable_gqa=True), *given).launches[0]
    assert launch.grid[0] == blocks
    assert_assembles_cleanly(launch.ptx)


@pytest.mark.wide
@pytest.mark.parametrize("seed", SEEDS)
def test_random_attention(seed, monkeypatch, device):
    pick = random.Random(seed).choice
    shrink_chip(monkeypatch, pick([3, 132]))
    queries, keys = pick([1, 3, 17, 64, 65, 200]), pick([1, 50, 128, 257, 700])
    shared, width, batch = pick([1, 2]), pick(range(8, 257, 8)), pick([1, 2])
    heads, value_width = shared * pick([1, 2, 3, 7]), pick([width, width, pick(range(8, 257, 8))])
    given = operands(
        queries, keys, heads, shared, width, value_width, batch, pick([torch.float16, torch.bfloat16])
    )
    mask = torch.randn([pick([1, size]) for size in (batch, heads, queries, keys)], dtype=given[0].dtype)
    masks, change = pick(
        [
            ([], lambda scores, *_: scores),
            ([], CAUSAL),
            ([mask > -1], masking(lambda *_: mask > -1)),
            ([mask], lambda scores, *_: scores + mask),
        ]
    )
    function = partial(sdpa, is_causal=change is CAUSAL, enable_gqa=True)
    out, log = run(function, *given, *masks, device=device, dynamic=pick([False, False, True]))
    assert_near(out, reference(*given, change)[0])
    for launch in log.launches:
        assert_assembles_cleanly(launch.ptx)


@pytest.mark.wide
def test_a_mask_of_the_keys_spills_nothing_beside_a_wide_head():
    with torch.device("meta"):
        given = *operands(203, 301, 4, 2, 160, batch=2), torch.empty(2, 1, 1, 301, dtype=torch.bool)
    log = boxlift.explain(lambda *given: sdpa(*given, enable_gqa=True), *given)
    assert_assembles_cleanly(log.launches[0].ptx)


@pytest.mark.wide
def test_a_mask_with_rows_of_an_odd_length_spills_nothing():
    given = on_meta((1, 1, 64, 80), (1, 1, 4097, 80), (1, 1, 4097, 64), (64, 4097))
    log = boxlift.explain(sdpa, *given, options={"use_templates": True})
    assert log.launches[0].name == "attention"
    assert_assembles_cleanly(log.launches[0].ptx)
