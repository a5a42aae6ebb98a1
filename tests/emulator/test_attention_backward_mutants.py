"""The checker must notice when any fence, wait, barrier or count of attention's backward is changed."""

import pytest
import torch
from support.attention import operands
from support.attention_gradients import FLASH_BACKWARD, backward_arguments, compiled, deterministic

import boxlift
from emulator.mutation import fields, judge
from emulator.test_mutants import HARMLESS

_AFTER_THE_LOOP = "mbarrier.arrive|cp.async.bulk.commit_group"
"""Either may come last in the text of the loop. The barrier that follows is the first of the epilogue."""
_HARMLESS = {
    **HARMLESS,
    r"remove wgmma.fence\S* between (wgmma.commit_group|bar.sync)": "an earlier fence covers its registers",
    r"remove bar.warp.sync between wgmma.wait_group": "the wait itself brings the warp together",
    rf"raise the count of bar.sync between ({_AFTER_THE_LOOP}|fence\S* and cp)": "all others have exited",
}


@pytest.mark.wide
@pytest.mark.parametrize(
    ("width", "queries", "keys", "is_deterministic", "result", "least"),
    [
        pytest.param(96, 200, 8, False, 1, 60, id="a warpgroup for each 64 keys"),
        pytest.param(256, 200, 8, False, 1, 90, id="both warpgroups on 64 keys"),
        pytest.param(32, 8, 400, True, 0, 45, id="dq alone"),
    ],
)
def test_one_block_of_four_steps(width, queries, keys, is_deterministic, result, least):
    arguments, _ = backward_arguments(*operands(queries, keys, 1, width=width, dtype=torch.float16))
    with deterministic(is_deterministic), boxlift.record() as log:
        gradients = compiled(lambda *a: FLASH_BACKWARD(*a, 0.0, False))(*arguments)
    launch = [each for each in log.launches if each.name.startswith("attention_backward")][-1]
    harmless = dict(_HARMLESS)
    if is_deterministic or width > 128:
        harmless[rf"remove bar.sync between ({_AFTER_THE_LOOP})"] = "no other warp's wgmma reads these rows"
    if is_deterministic:
        harmless[r"remove bar.warp.sync between mbarrier.try_wait"] = "the warp has stored no statistics"
    assert judge(launch.ptx, gradients[result].numpy(), harmless, **fields(launch))["caught"] >= least
