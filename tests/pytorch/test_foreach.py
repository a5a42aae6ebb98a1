"""The `_foreach` ops, and launches in which one copy of the code serves many tensors."""

import pytest
import torch
from support.against_eager import check, only_launch

import boxlift
from boxlift.lowering.ptx.ptxas import assemble


def adam(*tensors):
    p, g, m, v = (list(tensors[start::4]) for start in range(4))
    torch._foreach_lerp_(m, g, 0.25)
    torch._foreach_addcmul_(v, g, g, 0.5)
    torch._foreach_addcdiv_(p, m, torch._foreach_add(torch._foreach_sqrt(v), 1.0), [-0.5] * len(p))


def test_an_optimizers_step_is_one_launch():
    sizes = [5000, 7, 3004, 9000, 4100, 7, 2052, 6000, 3000, 7, 2500]
    tensors = [torch.rand(size) for size in sizes for _ in range(4)]
    ours = [each.clone() for each in tensors]
    with boxlift.record() as log:
        torch.compile(adam, backend="boxlift", fullgraph=True)(*ours)
    adam(*tensors)
    torch.testing.assert_close(ours, tensors)
    assert not log.fallbacks and not log.peak_bytes
    assert only_launch(log).bytes == 7 * 4 * sum(sizes)


def test_values_that_outlast_other_updates_are_not_stored():
    def decayed(*tensors):
        torch._foreach_mul_(list(tensors[::4]), 0.99)
        adam(*tensors)

    tensors = [torch.empty(1024, 1024, device="meta") for _ in range(12)]
    assert only_launch(boxlift.explain(decayed, *tensors)).bytes == 3 * 7 * tensors[0].nbytes


def test_a_counter_and_zeroed_gradients_send_no_tensor_through_a_temporary():
    def step(parameters, gradients, count):
        count += 1
        torch._foreach_sub_(parameters, torch._foreach_div(gradients, count))
        torch._foreach_zero_(gradients)

    parameters, gradients = ([torch.randn(64, 32), torch.randn(1000)] for _ in range(2))
    log = check(
        lambda p, q, g, h, count: step([p, q], [g, h], count), *parameters, *gradients, torch.ones(())
    )
    assert log.bytes < 4.1 * sum(each.nbytes for each in parameters)


def test_more_tensors_take_no_more_code():
    def launch(count):
        tensors = [torch.empty(1024 * (512 + size), device="meta") for size in range(count)]
        return only_launch(boxlift.explain(lambda each: torch._foreach_sqrt_(each), tensors))

    few, many = launch(9), launch(40)
    assert few.ptx.count("sqrt.rn") == many.ptx.count("sqrt.rn") > 0
    assert not assemble(many.ptx).kernels[many.entry].spill_store_bytes


def test_each_form_of_argument():
    def function(x, y, scale):
        both, others = [x, y], [y[:1], x[:1]]
        copies = torch._foreach_neg(both)
        torch._foreach_copy_(copies, others)
        return (
            copies,
            torch._foreach_sub(both, others, alpha=2),
            torch._foreach_mul(both, scale),
            torch._foreach_div(both, [2, 4.0]),
            torch._foreach_maximum(both, 0.5),
            torch._foreach_pow(2, both),
            torch._foreach_norm(both, 1),
            torch._foreach_norm([x.bfloat16(), y], dtype=torch.float32),
        )

    check(function, torch.arange(-3.0, 3), torch.arange(6.0), torch.tensor(3.0), exact=False)


@pytest.mark.wide
def test_a_launch_holds_hundreds_of_tensors(device):
    tensors = [torch.full((3 + number % 2,), float(number)) for number in range(230)]
    assert len(check(lambda *each: torch._foreach_neg(each), *tensors, device=device).launches) == 1
