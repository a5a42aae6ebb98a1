"""The checker must notice a change to any fence, wait, barrier or count of each kind of matmul kernel."""

import pytest
import torch
from support.against_eager import compile_with_boxlift
from support.matmuls import prefer, whole

import boxlift
from boxlift.templates.matmul import partials
from emulator.mutation import fields, judge
from emulator.test_mutants import HARMLESS

HARMLESS_IN_A_MATMUL = {
    **HARMLESS,
    r"remove bar.warp.sync between wgmma.wait_group": "the wait itself brings the warp together",
    r"remove wgmma.fence\S* between mbarrier.try_wait": "a chain needs only its first fence",
    r".* wgmma.wait_group\S* between wgmma.commit_group\S* and (wgmma.wait|mbarrier.arrive)": (
        "it is a tile's first step, which releases no stage"
    ),
    r"raise the count of bar.sync": "every other warp has ended by then",
}
HARMLESS_IN_A_SPLIT = {
    r"remove bar.sync between fence\S* and barrier.cluster": "a cluster barrier follows",
    r"remove mbarrier.arrive\S* between bar.warp.sync and \S*acquire.cluster": "no load follows",
}
ONE_WARPGROUP = {"rows": 64, "cluster": 1, "ping_pong": False, "stages": 2}


def outcomes_of(function, *inputs, harmless=(), launches=1):
    """Mutates the first kernel, which must store the first result."""
    with boxlift.record() as log:
        result = compile_with_boxlift(function, use_templates=True)(*inputs)
    assert len(log.launches) == launches
    launch, result = log.launches[0], result[0] if isinstance(result, tuple) else result
    reasons = HARMLESS_IN_A_MATMUL | dict(harmless)
    return judge(launch.ptx, result.view(torch.uint8).numpy(), reasons, **fields(launch))


def test_a_cluster_that_splits_k(monkeypatch):
    prefer(monkeypatch, 2, large=True, cluster_splits=2, columns=8, stages=2)
    outcomes = outcomes_of(torch.mm, whole(4, 512), whole(512, 64), harmless=HARMLESS_IN_A_SPLIT)
    assert outcomes["caught"] >= 45
    assert outcomes.total() - outcomes["caught"] <= 9


@pytest.mark.wide
def test_siblings_in_ping_pong_with_a_residual_that_comes_in_pieces(monkeypatch):
    def function(x, first, second, residual):
        return x @ first + residual, x @ second

    prefer(monkeypatch, 1, rows=64, columns=128, cluster=1, ping_pong=True, stages=2, load_stages=1)
    outcomes = outcomes_of(function, whole(192, 192), whole(192, 128), whole(192, 128), whole(192, 128))
    assert outcomes["caught"] >= 118
    assert outcomes.total() - outcomes["caught"] <= 13


@pytest.mark.wide
def test_promotion_with_block_scales_and_a_staged_store(monkeypatch):
    def function(a, b, a_scale, b_scale):
        return torch._scaled_mm(a, b.T, a_scale, b_scale, out_dtype=torch.bfloat16)

    prefer(monkeypatch, 1, columns=128, store_stages=1, **ONE_WARPGROUP)
    a, b = (whole(rows, 384).to(torch.float8_e4m3fn) for rows in (128, 125))
    harmless = {
        r"remove bar.sync between mbarrier.arrive": "a K longer than the ring keeps the warps together"
    }
    outcomes = outcomes_of(function, a, b, torch.rand(128, 3), torch.rand(3, 1), harmless=harmless)
    assert outcomes["caught"] >= 30
    assert outcomes.total() - outcomes["caught"] <= 4


@pytest.mark.wide
@pytest.mark.parametrize("shapes", [[(200, 192), (3, 192, 64)], [(64, 200), (200, 64)]], ids=["M", "K"])
def test_groups(shapes, monkeypatch):
    prefer(monkeypatch, 1, columns=64, **ONE_WARPGROUP)
    a, b = (whole(*shape, dtype=torch.bfloat16) for shape in shapes)
    a = a if b.dim() == 3 else a.T.contiguous().T
    outcomes = outcomes_of(torch._grouped_mm, a, b, torch.tensor([135, 135, 200], dtype=torch.int32))
    assert outcomes["caught"] >= 41
    assert outcomes.total() - outcomes["caught"] <= 9


@pytest.mark.wide
def test_an_epilogue_that_reduces_blocks_of_each_row(monkeypatch):
    def function(x, weight, residual):
        blocks = (x @ weight + residual).unflatten(-1, (-1, 128))
        largest = blocks.amax(-1, keepdim=True)
        return blocks - largest, largest

    prefer(monkeypatch, 1, **ONE_WARPGROUP)
    outcomes = outcomes_of(function, whole(64, 192), whole(192, 256), whole(64, 256))
    assert outcomes["caught"] >= 51
    assert outcomes.total() - outcomes["caught"] <= 7


@pytest.mark.wide
@pytest.mark.parametrize("axis", [0, 1])
def test_an_epilogue_that_stores_partial_results(axis, monkeypatch):
    def function(x, weight, residual):
        y = x @ weight + residual
        return y, y.float().sum(axis)

    monkeypatch.setattr(partials, "MIN_REDUCED_EXTENT", 64)
    prefer(monkeypatch, 1, columns=128, **ONE_WARPGROUP)
    outcomes = outcomes_of(function, whole(64, 192), whole(192, 192), whole(64, 192), launches=2)
    assert outcomes["caught"] >= 69
    assert outcomes.total() - outcomes["caught"] <= 7


@pytest.mark.wide
def test_the_halves_of_a_packed_weight_in_narrow_tiles_and_half_steps(monkeypatch):
    def function(x, weight):
        gate, up = (x @ weight).chunk(2, -1)
        return gate.relu() * up

    prefer(monkeypatch, 8, large=True, columns=16, step_bytes=64, cluster_splits=2, stages=2)
    outcomes = outcomes_of(function, whole(40, 256), whole(256, 96), harmless=HARMLESS_IN_A_SPLIT)
    assert outcomes["caught"] >= 46
    assert outcomes.total() - outcomes["caught"] <= 9


@pytest.mark.wide
def test_grouped_matmuls_that_share_a_launch(monkeypatch):
    def function(x, first, second, ends):
        return torch._grouped_mm(x, first, ends), torch._grouped_mm(x, second, ends)

    prefer(monkeypatch, 1, columns=64, **ONE_WARPGROUP)
    inputs = (whole(*shape, dtype=torch.bfloat16) for shape in [(200, 192), (2, 192, 64), (2, 192, 64)])
    outcomes = outcomes_of(function, *inputs, torch.tensor([135, 200], dtype=torch.int32))
    assert outcomes["caught"] >= 71
    assert outcomes.total() - outcomes["caught"] <= 12
