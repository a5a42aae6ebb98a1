"""Pooling and its gradient, against eager."""

import math

import pytest
import torch
import torch.nn.functional as F
from support.against_eager import check, compile_with_boxlift, only_launch

import boxlift

POOLS = {
    "max": (lambda x: F.max_pool2d(x.relu(), 3, 2, 1), torch.channels_last),
    "dilated": (lambda x: F.max_pool2d(x, (2, 1), 2, (1, 0), 2, ceil_mode=True), torch.contiguous_format),
    "average": (lambda x: F.avg_pool2d(x, (3, 2), 2, 1, True, False), torch.contiguous_format),
    "large": (lambda x: F.adaptive_avg_pool2d(x, (1, 2)), torch.channels_last),
    "uneven": (lambda x: F.adaptive_avg_pool2d(x, (3, 12)), torch.channels_last),
    "adaptive maximum": (lambda x: F.adaptive_max_pool2d(x, (7, 2)), torch.channels_last),
    "global maximum": (lambda x: F.adaptive_max_pool2d(x, 1), torch.contiguous_format),
}


@pytest.mark.parametrize("name", POOLS)
def test_one_kernel_each_way_and_no_atomics(name):
    function, memory_format = POOLS[name]
    # Few distinct values make ties, whose gradient has to go to the first.
    x = torch.randint(-2, 3, (2, 4, 7, 10)).float().contiguous(memory_format=memory_format).requires_grad_()
    seed = torch.randn_like(function(x))
    with boxlift.record() as log:
        results = [each(x) for each in (compile_with_boxlift(function), function)]
        pairs = [(result, *torch.autograd.grad(result, x, seed)) for result in results]
    torch.testing.assert_close(*pairs, check_stride=True)
    assert (len(log.launches), log.fallbacks) == (2, [])
    assert not any("atom." in launch.ptx for launch in log.launches)


def test_indices_among_nans_and_infinities():
    x = torch.tensor([-math.inf, math.nan, 1])[torch.multinomial(torch.tensor([6.0, 1, 1]), 50, True)]
    only_launch(check(lambda x: F.max_pool2d(x, 2, 1, 1, return_indices=True), x.view(2, 5, 5)))
    check(lambda x: F.adaptive_max_pool2d(x, 1, return_indices=True), x.view(5, 2, 5))


def test_backward_op_takes_indices_from_elsewhere():
    x, settings = torch.randn(2, 6, 5), ([2, 2], [2, 1], [1, 0], [1, 1], False)
    values, indices = torch.ops.aten.max_pool2d_with_indices(x, *settings)

    def function(gradient, x, indices):
        return torch.ops.aten.max_pool2d_with_indices_backward(gradient, x, *settings, indices)

    only_launch(check(function, values, x, indices))


def test_a_chain_of_poolings_is_a_kernel_for_each():
    def pyramid(x):
        for _ in range(3):
            x = F.max_pool2d(x, 5, 1, 2)
        return x

    assert len(check(pyramid, torch.randn(1, 2, 14, 14)).launches) == 3
