"""`flex_attention` in boxlift's kernel: mods, what they capture, and block masks."""

import random

import pytest
import torch
from support.attention import assert_assembles_cleanly, assert_near, masking, operands, reference, run
from support.sweeps import seeds
from torch.nn.attention.flex_attention import AuxRequest, BlockMask, create_block_mask, flex_attention

import boxlift

SEEDS = seeds(30)


def unchanged(score, b, h, i, j):
    return score


def check(given, score_mod, mask_mod, block_size, sizes=(None, None), dynamic=False):
    """Compares the output and the log-sum-exp. `sizes` are the block mask's batch and heads."""
    lengths = given[0].shape[2], given[1].shape[2]
    blocks = create_block_mask(mask_mod, *sizes, *lengths, device="cpu", BLOCK_SIZE=block_size)

    def attend(q, k, v):
        return flex_attention(q, k, v, score_mod, blocks, enable_gqa=True, return_aux=AuxRequest(lse=True))

    (out, aux), log = run(attend, *given, dynamic=dynamic, use_templates=None)
    for found, expected in zip((out, aux.lse), reference(*given, masking(mask_mod, score_mod)), strict=False):
        assert_near(found, expected)
    assert_assembles_cleanly(log.launches[0].ptx)
    return log


def test_mods_read_what_they_capture():
    """By a coordinate, by a computed index that may be negative, through a view, and as a 0-d tensor."""
    table, slopes, cap = torch.randn(2, 200).bfloat16(), torch.rand(3, 2), torch.tensor(5.0).bfloat16()
    documents = torch.tensor([0] * 30 + [1] * 110)

    def score_mod(score, b, h, i, j):
        return cap * torch.tanh(score / cap) + table[h, i - j] + slopes.T[h, 1] * (j - i) / 64

    check(operands(140, 140, width=32), score_mod, lambda b, h, i, j: documents[i] == documents[j], 128)


def test_blocks_of_odd_sizes_that_differ_by_batch_and_head():
    """The first 20 rows see nothing, and the second head has rows of blocks that are wholly empty."""
    given = operands(170, 90, heads=2, shared=1, width=32, batch=2)
    check(given, unchanged, lambda b, h, i, j: (j + 20 + 100 * h <= i) & (j >= 40 * b), (75, 25), (2, 2))


def test_only_listed_blocks_are_read_and_only_partial_ones_are_masked():
    q, k, v = operands(64, 192, heads=1)
    lists = (
        torch.tensor(each, dtype=torch.int32) for each in ([[[1]]], [[[[2, 0, 0]]]], [[[1]]], [[[[0, 0, 0]]]])
    )
    blocks = BlockMask.from_kv_blocks(*lists, BLOCK_SIZE=64, mask_mod=lambda b, h, i, j: j % 2 == 0)
    poisoned = v.index_fill(2, torch.arange(64, 128), torch.nan)
    out, _ = run(lambda *given: flex_attention(*given, block_mask=blocks), q, k, poisoned)
    assert_near(
        out, reference(q, k, v, masking(lambda b, h, i, j: (j < 64) | ((j >= 128) & (j % 2 == 0))))[0]
    )


@pytest.mark.wide
def test_decoding_splits_a_masks_blocks():
    position = torch.tensor(450)
    given = operands(1, 640, heads=4, shared=1, width=32)
    log = check(given, lambda s, b, h, i, j: s + h * j / 500, lambda b, h, i, j: j <= i + position, 128)
    assert log.launches[0].grid[0] == 2


@pytest.mark.wide
def test_a_mod_reads_changing_sizes():
    def score_mod(table, offset):
        return lambda s, b, h, i, j: torch.where(j > i + offset // 2, -3.0, s + table[j % len(table)])

    def attend(q, k, v, table):
        return flex_attention(q, k, v, score_mod(table, k.shape[2] - q.shape[2]))

    torch.compiler.reset()
    compiled = torch.compile(attend, backend="boxlift", dynamic=True)
    with boxlift.record() as log:
        for queries, keys, period in (20, 30, 7), (23, 50, 9):
            given, table = operands(queries, keys, width=16), torch.randn(period)
            assert_near(compiled(*given, table), reference(*given, score_mod(table, keys - queries))[0])
    assert not log.fallbacks and len({launch.ptx for launch in log.launches}) == 1


@pytest.mark.wide
def test_a_mod_reads_a_float_that_changes(device):
    """Dynamo passes it as a tensor on the CPU, whatever the device."""

    def softcap(cap):
        return lambda s, b, h, i, j: cap * torch.tanh(s / cap)

    torch.compiler.reset()
    compiled = torch.compile(
        lambda cap, *given: flex_attention(*given, softcap(cap)), backend="boxlift", dynamic=True
    )
    given = operands(20, 30, width=16)
    with boxlift.record() as log:
        for cap in 3.0, 0.5:
            out = compiled(cap, *(each.to(device) for each in given))
            assert_near(out, reference(*given, softcap(cap))[0])
    assert not log.fallbacks and len({launch.ptx for launch in log.launches}) == 1


@pytest.mark.wide
def test_a_mod_for_a_gpu_reads_a_number_on_the_cpu():
    q, factor = torch.empty(1, 2, 20, 16, dtype=torch.float16, device="meta"), torch.tensor(2.0)
    log = boxlift.explain(
        lambda q, factor: flex_attention(q, q, q, lambda s, b, h, i, j: s * factor), q, factor
    )
    assert not log.fallbacks and [launch.name for launch in log.launches] == ["attention"]


@pytest.mark.wide
@pytest.mark.parametrize("width", [128, 160, 224])
def test_two_mods_that_load_spill_nothing(width):
    """The wider heads also take many copies for each tile, which the producer has few registers for."""
    bias, documents = torch.zeros(2, 2048), torch.arange(2048) // 70
    blocks = create_block_mask(lambda b, h, i, j: documents[i] == documents[j], 2, None, 513, 2048, "cpu")
    log = boxlift.explain(
        lambda *given: flex_attention(*given, lambda s, b, h, i, j: s + bias[b, j], blocks, enable_gqa=True),
        *operands(513, 2048, 4, 1, width, batch=2),
        target="sm_90",
    )
    assert log.launches[0].name == "attention"
    assert_assembles_cleanly(log.launches[0].ptx)


def test_no_block_mask_is_built_for_a_call_without_one():
    given = operands(20, 30, width=16)
    out, log = run(flex_attention, *given)
    assert_near(out, reference(*given)[0])
    assert [launch.name for launch in log.launches] == ["attention"]


def test_the_highest_score_alone():
    """torch's wrapper refuses to return it for CPU tensors, so this calls the op, which counts in base 2."""
    given = operands(20, 30, width=16)
    blocks = create_block_mask(lambda b, h, i, j: i > j, None, None, 20, 30, device="cpu")
    op = torch.ops.higher_order.flex_attention
    peak, _ = run(lambda q, k, v: op(q, k, v, unchanged, blocks.as_tuple(), 0.25, {})[2], *given)
    assert_near(peak, reference(*given, masking(blocks.mask_mod))[2] / torch.tensor(2.0).log())


@pytest.mark.parametrize(
    ("dtype", "width", "reason"), [(torch.float32, 16, "f16 or bf16"), (torch.bfloat16, 12, "head sizes")]
)
def test_a_call_that_the_kernel_cannot_take_warns(dtype, width, reason):
    given = operands(5, 6, width=width, dtype=dtype)
    torch.compiler.reset()
    with pytest.warns(UserWarning, match=f"stores every score: .*{reason}"), boxlift.record() as log:
        out = torch.compile(flex_attention, backend="boxlift")(*given)
    assert_near(out, reference(*given)[0])
    assert [fallback.op for fallback in log.fallbacks] == ["flex_attention"]


@pytest.mark.wide
@pytest.mark.parametrize("seed", SEEDS)
def test_random_flex_attention(seed):
    pick = random.Random(seed).choice
    queries, keys = pick([1, 20, 130, 260]), pick([33, 256, 600])
    shared, width, batch = pick([1, 2]), pick([16, 64, 80, 128, 128, 192, 256]), pick([1, 2])
    heads = shared * pick([1, 3])
    given = operands(queries, keys, heads, shared, width, pick([width, width, 64]), batch)
    slopes, relative, bias = (
        torch.rand(heads) / 50,
        torch.randn(heads, 900),
        torch.randn(batch, heads, queries, keys),
    )
    documents, prefixes = torch.arange(600) // 70, torch.tensor([10, 150])
    score_mod = pick(
        [
            unchanged,
            lambda s, b, h, i, j: 10 * torch.tanh(s / 10),
            lambda s, b, h, i, j: s - slopes[h] * (i - j).abs(),
            lambda s, b, h, i, j: s + torch.exp2(-(h + 6.0)) * (j - i),
            lambda s, b, h, i, j: s + relative[h, i - j + 600],
            lambda s, b, h, i, j: s + bias[b, h, i, j],
            lambda s, b, h, i, j: torch.where((i + j) % 3 == 0, -torch.inf, s),
        ]
    )
    mask_mod, sizes = pick(
        [
            (lambda b, h, i, j: i >= j, (None, None)),
            (lambda b, h, i, j: documents[i] == documents[j], (None, None)),
            (lambda b, h, i, j: (j < prefixes[b]) | (i >= j), (batch, None)),
            (lambda b, h, i, j: (i - j).abs() < 30 * h, (None, heads)),
        ]
    )
    block_size = pick([128, 128, 128, 64, 256, 32, (64, 128), (100, 48)])
    check(given, score_mod, mask_mod, block_size, sizes, dynamic=pick([False, False, True]))
