"""The checker must notice when any fence, wait, barrier or count of the attention kernel is changed."""

import pytest
import torch
from support.attention import operands, run, shrink_chip
from support.sweeps import wide
from torch.nn.functional import scaled_dot_product_attention

from boxlift.templates.attention import plan
from boxlift.templates.attention.configs import AttentionConfig
from emulator.mutation import fields, judge
from emulator.test_mutants import HARMLESS

_HARMLESS = {
    **HARMLESS,
    r"remove wgmma.fence\S* between \S+ and \S+m64n16k16": "the scores overwrite their registers",
    r"remove wgmma.fence\S* between wgmma.commit_group": "the fence of the scores covers the weights too",
    r"remove bar.sync between cp.async.bulk.commit_group": "it only completes the last warpgroup's turn",
}


@pytest.mark.parametrize("consumers", [2, *(wide(count) for count in (1, 3))])
def test_two_tiles_of_three_steps(consumers, monkeypatch):
    """One consumer stores by pointer, as in decoding. Several take turns, and store by TMA."""
    monkeypatch.setattr(plan, "ranked_configs", lambda *_: [AttentionConfig(consumers, 1, 16, 2)])
    shrink_chip(monkeypatch, 1)
    out, log = run(scaled_dot_product_attention, *operands(64 * consumers, 48, width=32, dtype=torch.float16))
    (launch,) = log.launches
    outcomes = judge(launch.ptx, out.numpy(), _HARMLESS, **fields(launch))
    assert outcomes["caught"] >= (75 if consumers == 1 else 80)
    assert outcomes.total() - outcomes["caught"] <= 5
