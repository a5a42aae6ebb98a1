"""Work on the rows of a reduction shares its kernel, even where another reader needs the result in memory."""

import random

import pytest
import torch
from support.against_eager import check, compile_with_boxlift, run_against_eager
from support.sweeps import seeds, wide
from torch.nn import functional

import boxlift


def whole(*shape):
    return torch.randint(-4, 5, shape).float()


def smoothed(logits, other, labels):
    return functional.cross_entropy(logits.float(), labels, label_smoothing=0.1)


def with_z_loss(logits, other, labels):
    return functional.cross_entropy(logits.float(), labels) + logits.float().logsumexp(-1).square().mean()


def divergence(logits, other, labels):
    return functional.kl_div(logits.float().log_softmax(-1), other.float().softmax(-1), reduction="sum")


@pytest.mark.parametrize("loss", [divergence, wide(smoothed), wide(with_z_loss)])
def test_a_loss_reads_its_logits_once_in_each_direction(loss):
    logits, other = (torch.empty(4096, 32000, dtype=torch.bfloat16, device="meta") for _ in range(2))
    labels = torch.empty(4096, dtype=torch.int64, device="meta")
    log = boxlift.explain(lambda *args: loss(*args).backward(), logits.requires_grad_(), other, labels)
    reads = 4 if loss is divergence else 2
    assert len(log.launches) == 3
    assert log.bytes < 1.01 * (reads + 1) * logits.nbytes


def test_a_result_for_each_row_joins_and_what_only_it_read_is_not_stored():
    def function(x):
        peak = x.amax(1, keepdim=True)
        return (x - peak).amin(), peak * 2

    log = check(function, whole(40, 96))
    stored = [access.name for access in log.launches[0].accesses if access.role == "store"]
    assert sorted(stored) == ["mul", "partials"]


def test_a_sum_of_losses_takes_its_row_sums_in_the_first_pass():
    def function(x, y):
        peak = x.amax(1, keepdim=True)
        return (x - peak).sum() + (y - peak).sum()

    x, y = whole(64, 256), whole(64, 1)
    assert check(function, x, y).bytes < 1.1 * x.nbytes


def test_nothing_moves_ahead_of_a_scatter_into_what_it_reads():
    def function(x, rows):
        peak = x.amax(1, keepdim=True)
        x.index_put_((rows,), peak[rows])
        return x - peak

    check(function, whole(24, 32), torch.tensor([3, 20]))


def test_a_fixed_slice_that_happens_to_have_all_of_a_changing_number_of_rows():
    def function(x):
        peak = x.amax(1, keepdim=True)
        return peak[:24] + 1, peak.flatten().flip(0)

    compiled = compile_with_boxlift(function, dynamic=True)
    for rows in 40, 24:
        log = run_against_eager(compiled, function, [whole(rows, 32)], "cpu")
    assert [access.role for access in log.launches[0].accesses] == ["load", "store", "store"]


def test_the_pieces_that_no_reader_needs_keep_their_assertions():
    def function(x, extra, target):
        weights = (x - x.amax(1, keepdim=True)).exp()
        return functional.binary_cross_entropy(torch.cat([weights, extra]), target, reduction="none")[:24] * x

    x, extra, target = whole(24, 32), torch.rand(8, 32), torch.rand(32, 32)
    compiled = compile_with_boxlift(function)
    assert not run_against_eager(compiled, function, [x, extra, target], "cpu", exact=False).fallbacks
    with pytest.raises(boxlift.KernelFault, match="between 0 and 1"):
        compiled(x, extra + 1, target)


READERS = [
    "s * 2",
    "s.flatten().flip(0)",
    "s.flatten()[1:] + 1",
    "s.flatten()[::2] - t.flatten()[::2]",
    "s.transpose(0, 1) + 1",
    "s.view(torch.int32) >> 3",
    "s - t",
    "x - s",
    "x * s.flip(0)",
    "x.transpose(1, 2) - s",
    "(x - s).transpose(0, 2).contiguous()",
    "(x - s) * (y - t)",
    "((x - s) * (y - t)).sum()",
    "(x - s).amin()",
    "(x - s).sum((1, 2))",
    "(x - s).amax((0, 2)) + 1",
    "(x + s).sum(0)",
    "(x - s).sum(axes, keepdim=True) + s",
    "(x - s).argmin()",
    "(x - s).sum() + (y - t).amax(0).sum()",
    "(x.transpose(1, 2) + y - s - t).sum()",
    "torch.cat([x - s, y], 2)",
    "y.add_(s) * 2",
]


@pytest.mark.parametrize("seed", [seed if seed < 3 else wide(seed) for seed in seeds(80)])
def test_random_readers_of_stored_reductions(seed):
    """The last two axes have one size, so only the values show a reader lined up with the wrong one."""
    rng = random.Random(seed)
    side, axes = rng.choice([16, 20, 33]), rng.choice([(2,), (2,), (2,), (1,), (1, 2), (0, 2)])
    readers = ", ".join(rng.sample(READERS, 3))
    source = f"""def function(x, y):
    s, t = x.amax(axes, keepdim=True), y.sum(axes, keepdim=True)
    return {readers}, (x - s).amax(0), (y - t).amin(0)"""
    print(source, side, axes)
    exec(source, names := {"torch": torch, "axes": axes})
    torch.manual_seed(seed)
    x, y = (whole(6, side, side).transpose(*rng.choice([(1, 1), (1, 1), (1, 2)])) for _ in range(2))
    check(names["function"], x, y, dynamic=rng.random() < 0.25)
