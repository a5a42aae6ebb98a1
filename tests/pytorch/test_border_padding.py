"""Reflection, replication and circular padding, and their gradients."""

import pytest
import torch
import torch.nn.functional as F
from support.against_eager import assert_same, check, compile_with_boxlift
from support.sweeps import wide

import boxlift


def result_and_gradient(function, x):
    """The numbers are small and whole, so their sums are exact in any order."""
    result = function(x := x.detach().requires_grad_())
    seed = torch.empty_like(result).copy_(torch.arange(result.numel()).view(result.shape) % 7)
    return result, *torch.autograd.grad(result, x, seed)


@pytest.mark.parametrize("mode", ["reflect", "replicate", wide("circular", id="circular")])
@pytest.mark.parametrize(
    ("shapes", "padding", "memory_format"),
    [
        ([(2, 3, 9)], (2, 1), torch.contiguous_format),
        wide([(2, 3, 6, 40)], (1, 1, 1, 1), torch.contiguous_format, id="2d"),
        wide([(2, 8, 9, 10)], (3, 0, 2, 4), torch.channels_last, id="channels last"),
        wide([(3, 5, 6, 7)], (1, 1, 0, 0, 2, 0), torch.contiguous_format, id="3d without a batch"),
        wide([(2, 3, 7, 9), (4, 3, 11, 20)], (1, 2, 1, 1), torch.contiguous_format, id="dynamic"),
    ],
)
def test_against_eager(mode, shapes, padding, memory_format):
    def function(x):
        return F.pad(x, padding, mode)

    compiled = compile_with_boxlift(function)
    for shape in shapes:
        x = torch.randint(-8, 8, shape).float().contiguous(memory_format=memory_format)
        with boxlift.record() as log:
            found = result_and_gradient(compiled, x)
        for ours, eager in zip(found, result_and_gradient(function, x), strict=True):
            assert_same(ours, eager, exact=True)
        assert not log.fallbacks and not any("atom." in launch.ptx for launch in log.launches)


@pytest.mark.wide
def test_a_pad_joins_the_kernel_before_it_and_its_rows_move_in_whole_sectors():
    x = torch.randn(1, 4, 128, 256).bfloat16()
    (launch,) = check(lambda x: F.pad(x.relu(), (1, 1, 1, 1), "reflect"), x).launches
    assert launch.counters.global_bytes < 1.25 * 2 * x.nbytes


@pytest.mark.wide
def test_borders_that_overlap_or_crop_stay_in_pytorch():
    x = torch.randint(-8, 8, (2, 3, 4)).float()
    for function in lambda x: F.pad(x, (3, 3), "reflect"), lambda x: F.pad(x, (-1, 2), "replicate"):
        with boxlift.record() as log:
            found = result_and_gradient(compile_with_boxlift(function), x)
        assert all(map(torch.equal, found, result_and_gradient(function, x)))
        assert "pad1d_backward" in log.fallbacks[-1].op
