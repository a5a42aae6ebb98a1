"""The backward of attention, against the gradients of its definition."""

import re

import pytest
import torch
import torch.nn.functional as F
from emulator.mutation import fields
from support.attention import assert_assembles_cleanly, on_a_grid, operands, shrink_chip
from support.attention_gradients import (
    FLASH,
    FLASH_BACKWARD,
    assert_near,
    backward_arguments,
    causal,
    check_training,
    compiled,
    definition,
    deterministic,
    kernels,
)
from torch.nn.attention.flex_attention import flex_attention
from torch.utils.checkpoint import checkpoint

import boxlift
from boxlift.pytorch._compat.flex import flex_on_any_device

aten, wide = torch.ops.aten, pytest.mark.wide


def check_op(q, k, v, *, is_causal=False, mask=None, scale=None):
    """Runs the backward op alone."""
    score_mod = None if mask is None else lambda score, *_: score + mask
    arguments, exact = backward_arguments(
        q, k, v, score_mod=score_mod, mask_mod=causal if is_causal else None, scale=scale
    )
    function = compiled(lambda *a: FLASH_BACKWARD(*a, 0.0, is_causal, attn_mask=mask, scale=scale))
    with boxlift.record() as log:
        assert_near(function(*arguments), exact)
    return kernels(log)


def test_causal_training_with_grouped_queries_from_a_packed_projection(device):
    def split(packed):
        return (each.transpose(1, 2) for each in packed.split([4, 2, 2], 2))

    def function(packed):
        return F.scaled_dot_product_attention(*split(packed), is_causal=True, enable_gqa=True)

    packed = torch.randn(1, 150, 8, 128, dtype=torch.bfloat16, device=device, requires_grad=True)
    log = check_training(compiled(function), lambda x: definition(*split(x), mask_mod=causal)[0], [packed])
    (launch,) = kernels(log)
    assert "cp.reduce.async.bulk.tensor" in launch.ptx
    # One kernel computes delta and the zeros, and no operand is copied.
    assert log.launches.index(launch) == 1
    assert not any("copy" in access.name for access in launch.accesses)


@pytest.mark.parametrize(
    ("width", "value_width", "queries", "keys", "is_causal"),
    [
        pytest.param(8, 8, 1, 3, False, marks=wide),
        (80, 40, 70, 200, True),
        (256, 256, 130, 70, True),
        *(pytest.param(n, n, 131, 193, n % 16 == 0, marks=wide) for n in range(8, 257, 8)),
        *(
            pytest.param(*each, 193, 131, True, marks=wide)
            for each in ((192, 128), (64, 256), (256, 32), (32, 128))
        ),
    ],
)
def test_head_sizes_and_lengths(width, value_width, queries, keys, is_causal):
    check_op(
        *operands(queries, keys, 1, width=width, value_width=value_width, dtype=torch.float16),
        is_causal=is_causal,
    )


def test_a_block_sums_over_its_group_if_the_chip_stays_full(monkeypatch):
    shrink_chip(monkeypatch, 1)
    (launch,) = check_op(*operands(70, 60, 4, 1, 32, batch=2), scale=-0.3)
    assert launch.grid[0] == 2


@pytest.mark.parametrize(
    ("width", "is_on"),
    [
        (32, False),
        *(pytest.param(n, True, marks=wide) for n in (8, 128, 256)),
        *(pytest.param(n, False, marks=wide) for n in (72, 128, 160, 256)),
    ],
)
def test_the_parts_of_a_divided_group_are_rounded_once(width, is_on):
    """Two heads have the same queries. The gradients of all but the last one are large, and cancel."""
    q, k, v = operands(40, 70, 2, 1, width)
    q[:, 1] = q[:, 0]
    grad_out = torch.randn_like(q)
    grad_out[:, 0, :-1] *= 64
    grad_out[:, 1, :-1] = -grad_out[:, 0, :-1]
    arguments, exact = backward_arguments(q, k, v, grad_out)
    with deterministic(is_on), boxlift.record() as log:
        assert_near(compiled(lambda *a: FLASH_BACKWARD(*a, 0.0, False))(*arguments), exact)
    assert len(kernels(log)) == 1 + is_on
    assert is_on != any("cp.reduce" in launch.ptx for launch in log.launches)


def test_masks_that_hide_whole_rows_and_keys_whose_scores_are_all_low():
    """Past the last key, the probability of such a row would be infinite."""
    q, k, v = operands(70, 100, 1, width=32, batch=2)
    mask = torch.randn(2, 1, 70, 100, dtype=q.dtype)
    mask[0, :, 5], mask[1, :, :, 40:] = -torch.inf, -torch.inf
    mask[0, :, 7] = -200
    check_op(q, k, v, mask=mask)


@pytest.mark.parametrize(
    ("form", "is_on"),
    [
        ("plain", False),
        *(pytest.param(*each, marks=wide) for each in (("plain", True), ("flex", False), ("mod", False))),
    ],
)
def test_huge_scores(form, is_on):
    """The last queries have scores of about 10**8, so each sees one key. The first step has ordinary ones."""
    q, k, v = map(on_a_grid, operands(150, 70, 1, width=32, dtype=torch.float16))
    q[:, :, :128] /= 2**13
    q[:, :, 128:] *= 2**13
    score_mod = (lambda s, b, h, i, j: s + (i - j) / 64) if form == "mod" else None

    def function(q, k, v):
        return (
            F.scaled_dot_product_attention(q, k, v) if form == "plain" else flex_attention(q, k, v, score_mod)
        )

    inputs = [each.requires_grad_() for each in (q, k * 2**13, v)]
    exact = [each.detach().double().requires_grad_() for each in inputs]
    grad_out = torch.randn_like(q)
    with deterministic(is_on), flex_on_any_device(), boxlift.record() as log:
        dq, dk, dv = torch.autograd.grad(compiled(function)(*inputs), inputs, grad_out)
    exact_dq, _, exact_dv = torch.autograd.grad(definition(*exact, score_mod)[0], exact, grad_out.double())
    assert len(kernels(log)) == 1 + is_on
    assert_near([dq, dv], [exact_dq, exact_dv])
    # dK is the f32 rounding of `dP - delta` times the huge queries.
    assert dk.abs().max() < 0.1


@wide
def test_a_boolean_mask_and_a_broadcast_gradient():
    valid = (torch.arange(90) < torch.tensor([[85], [0]]))[:, None, None]
    inputs = [each.requires_grad_() for each in operands(40, 90, 1, width=64, batch=2)]
    log = check_training(
        compiled(lambda q, k, v: F.scaled_dot_product_attention(q, k, v, valid).sum(2)),
        lambda q, k, v: definition(q, k, v, mask_mod=lambda *_: valid)[0].sum(2),
        inputs,
    )
    assert len(kernels(log)) == 1


def test_a_learned_bias_gets_its_gradient():
    """On a CPU, PyTorch has no fused kernel for it."""
    inputs = [*operands(20, 37, width=32, batch=2), torch.randn(2, 1, 37, dtype=torch.bfloat16)]
    log = check_training(
        compiled(lambda *given: F.scaled_dot_product_attention(*given)),
        lambda q, k, v, bias: definition(q, k, v, lambda scores, *_: scores + bias)[0],
        [each.requires_grad_() for each in inputs],
    )
    assert len(kernels(log)) == 1


def test_a_mask_for_more_batches_and_heads_than_there_are_keys():
    check_op(*operands(5, 2, 3, width=8, batch=4), mask=torch.randn(4, 3, 5, 2, dtype=torch.bfloat16))


@wide
@pytest.mark.parametrize(
    ("shapes", "dynamic"),
    [
        ([(2, 3, 2, 20, 16), (3, 2, 21, 16), (2, 1, 2, 21, 8), (3, 1, 20, 21)], False),
        ([(20, 16), (2, 3, 21, 16), (2, 3, 21, 16)], False),
        ([(2, 2, 20, 16), (2, 2, 21, 16), (2, 2, 21, 8)], True),
    ],
    ids=["five axes", "shared queries", "as many heads as batches"],
)
def test_no_part_of_pytorchs_unfused_form_runs(shapes, dynamic):
    inputs = [torch.randn(shape, dtype=torch.bfloat16, requires_grad=True) for shape in shapes]
    function = F.scaled_dot_product_attention
    with boxlift.record() as log:
        check_training(compiled(function, dynamic=dynamic), function, inputs)
    assert len(kernels(log)) == 1


@wide
def test_a_checkpoint_recomputes_in_the_kernel_unless_there_is_dropout():
    def step(x, dropout):
        out = checkpoint(
            lambda x: F.scaled_dot_product_attention(x, x, x, None, dropout), x, use_reentrant=False
        )
        out.backward(out.detach())

    x = torch.empty(1, 1, 9, 8, dtype=torch.float16, device="meta", requires_grad=True)
    plain, dropped = (boxlift.explain(step, x, dropout) for dropout in (0.0, 0.1))
    assert len(kernels(plain)) == 1 and [launch.name for launch in plain.launches].count("attention") == 2
    assert not any(launch.name.startswith("attention") for launch in dropped.launches)


def test_the_forward_and_the_backward_may_each_stay_in_pytorch():
    q, k, v = operands(70, 70, 2, width=32)
    mask = torch.zeros(70, 70, dtype=q.dtype).index_fill(0, torch.tensor(3), -torch.inf)
    (grad_out, *_), exact = backward_arguments(q, k, v, score_mod=lambda score, *_: score + mask)

    def forward():
        return FLASH(q, k, v, attn_mask=mask)

    def backward(*saved):
        return FLASH_BACKWARD(grad_out, q, k, v, *saved, 0.0, False, attn_mask=mask)

    with boxlift.record() as log:
        assert_near(compiled(backward)(*forward()), exact)
        assert_near(backward(*compiled(forward)()), exact)
    assert len(kernels(log)) == 1 and "attention" in [launch.name for launch in log.launches]


@pytest.mark.parametrize("is_on", [False, pytest.param(True, marks=wide)])
def test_the_ops_of_a_gpu(is_on):
    """FlashAttention-2's diagonal ends at the last key. Efficient attention differentiates by its mask."""
    with deterministic(is_on):
        check_ops_of_a_gpu()


def check_ops_of_a_gpu():
    q, k, v = operands(150, 70, 2, width=32)
    unused, bias = torch.zeros((), dtype=torch.long), torch.randn(1, 2, 150, 70, dtype=q.dtype)
    arguments, exact = backward_arguments(q, k, v, mask_mod=lambda b, h, i, j: j <= i - 80)
    flash = aten._scaled_dot_product_flash_attention_backward
    assert_near(
        compiled(lambda *a: flash(*a, unused, unused, 150, 70, 0.0, True, unused, unused))(*arguments), exact
    )

    def efficient(grad_out, q, k, v, out, rows, bias):
        op = aten._scaled_dot_product_efficient_attention_backward
        return op(grad_out, q, k, v, bias, out, rows, unused, unused, 0.0, [True] * 4, True)

    exact_bias = bias.double().requires_grad_()
    mods = {"score_mod": lambda score, *_: score + exact_bias, "mask_mod": causal}
    (*arguments, rows), exact = backward_arguments(q, k, v, **mods)
    out, _ = definition(q.double(), k.double(), v.double(), **mods)
    exact += torch.autograd.grad(out, exact_bias, arguments[0].double())
    assert_near(compiled(efficient)(*arguments, F.pad(rows, (0, 10), value=torch.nan), bias), exact)


def test_one_kernel_serves_changing_lengths():
    function, texts = compiled(lambda *a: FLASH_BACKWARD(*a, 0.0, True), dynamic=True), set()
    for queries, keys in (40, 50), (129, 128), (3, 131):
        arguments, exact = backward_arguments(*operands(queries, keys, 2, width=32), mask_mod=causal)
        for each in arguments[:-1]:
            torch._dynamo.mark_static(each, 3)
        with boxlift.record() as log:
            assert_near(function(*arguments), exact)
        texts |= {launch.ptx for launch in kernels(log)}
    assert len(texts) == 1


@pytest.mark.parametrize("position", [0, pytest.param(1, marks=wide), pytest.param(2, marks=wide)])
@pytest.mark.parametrize("width", [32, pytest.param(256, marks=wide)])
@pytest.mark.parametrize("is_on", [True, pytest.param(False, marks=wide)])
def test_only_what_is_read_is_computed(position, width, is_on):
    arguments, exact = backward_arguments(*operands(70, 140, 1, width=width))
    with deterministic(is_on), boxlift.record() as log:
        found = compiled(lambda *a: FLASH_BACKWARD(*a, 0.0, False)[position])(*arguments)
    assert_near([found], [exact[position]])
    (launch,) = kernels(log)
    assert [access.role for access in launch.accesses].count("store") == 1


@pytest.mark.parametrize("width", [64, *(pytest.param(n, marks=wide) for n in (8, 96, 128, 160, 192, 256))])
def test_the_deterministic_form_has_the_same_bits_in_any_order_of_the_blocks(width):
    arguments, exact = backward_arguments(*operands(140, 270, 1, width=width))
    with deterministic(), boxlift.record() as log:
        found = compiled(lambda *a: FLASH_BACKWARD(*a, 0.0, False))(*arguments)
    assert_near(found, exact)
    # With no atomics, and no race for the checker to find, no schedule can show in the result.
    assert not any(re.search(r"\b(red|atom|cp\.reduce)\.", launch.ptx) for launch in log.launches)
    before = [each.clone() for each in found]
    for each in found:
        each.zero_()
    for launch in kernels(log):
        reverse = rf"\g<0> sub.u32 \1, {launch.grid[0] - 1}, \1;"
        backwards, count = re.subn(r"mov\.u32\s+(%\w+), %ctaid\.x;", reverse, launch.ptx)
        assert count
        boxlift.emulate(backwards, **fields(launch))
    assert all(map(torch.equal, found, before))


@pytest.mark.parametrize(
    ("width", "is_causal", "mask", "is_on"),
    [
        (128, True, None, False),
        *(
            pytest.param(width, *form, is_on, marks=wide)
            for width in range(32, 257, 32)
            for form in ((False, None), (True, None), (False, (4096, 4096)), (False, (2, 1, 1, 4096)))
            for is_on in (False, True)
        ),
    ],
)
def test_large_kernels_neither_spill_nor_serialize(width, is_causal, mask, is_on):
    with torch.device("meta"):
        q, k, v = operands(4096, 4096, 32, 8, width, batch=2)
        arguments = q, q, k, v, q, torch.empty(2, 32, 4096), mask and torch.empty(mask, dtype=q.dtype)
    with deterministic(is_on):
        log = boxlift.explain(
            lambda *a: FLASH_BACKWARD(*a[:-1], 0.0, is_causal, attn_mask=a[-1]),
            *arguments,
            options={"use_templates": True},
        )
    assert len(kernels(log)) == 1 + is_on
    for launch in kernels(log):
        assert_assembles_cleanly(launch.ptx)
