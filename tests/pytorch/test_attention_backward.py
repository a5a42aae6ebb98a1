"""The backward of attention and flex_attention, against the gradients of their definition."""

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
    check_training,
    compiled,
    definition,
    deterministic,
)
from torch.nn.attention.flex_attention import AuxRequest, create_block_mask, flex_attention
from torch.utils.checkpoint import checkpoint

import boxlift
from boxlift.pytorch._compat.flex import flex_on_any_device

aten, wide = torch.ops.aten, pytest.mark.wide
BY_DISTANCE = torch.zeros(2, 600)
DOCUMENTS = torch.repeat_interleave(torch.tensor([50, 150, 100]))


def causal(b, h, i, j):
    return i >= j


def window(b, h, i, j):
    return (i >= j) & (i - j < 100)


def documents(b, h, i, j):
    return (DOCUMENTS[i] == DOCUMENTS[j]) & (i >= j)


def softcap(score, b, h, i, j):
    return 2 * torch.tanh(score / 2)


def kernels(log):
    assert not log.fallbacks
    return [launch for launch in log.launches if launch.name.startswith("attention_backward")]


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


def check_flex(sizes, score_mod=None, mask_mod=None, captured=(), block_size=128, *, returns_rows=False):
    """`score_mod` takes the `captured` tensors after its usual arguments."""
    batch, count, shared, queries, keys, width = sizes
    blocks = mask_mod and create_block_mask(mask_mod, batch, count, queries, keys, "cpu", block_size)

    def bound(tensors):
        return score_mod and (lambda score, b, h, i, j: score_mod(score, b, h, i, j, *tensors))

    def function(q, k, v, *tensors):
        out, aux = flex_attention(
            q, k, v, bound(tensors), blocks, enable_gqa=True, return_aux=AuxRequest(lse=True)
        )
        return (out, aux.lse) if returns_rows else out

    def reference(q, k, v, *tensors):
        return definition(q, k, v, bound(tensors), mask_mod)[: 1 + returns_rows]

    inputs = [
        each.requires_grad_()
        for each in (
            *operands(queries, keys, count, shared, width, batch=batch, dtype=torch.float16),
            *captured,
        )
    ]
    with flex_on_any_device():
        return check_training(compiled(function), reference, inputs)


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


@wide
def test_flex_with_a_softcap_a_window_and_a_gradient_of_the_log_sum_exp():
    assert len(kernels(check_flex((1, 2, 1, 260, 260, 64), softcap, window, returns_rows=True))) == 1


@pytest.mark.parametrize(
    ("block_size", "is_on"),
    [
        ((40, 24), True),
        *(pytest.param(n, on, marks=wide) for n in (1, 64, (100, 200), 256) for on in (False, True)),
    ],
)
def test_flex_with_any_block_size_and_rows_that_see_nothing(block_size, is_on):
    with deterministic(is_on):
        sizes = (2, 2, 1, 30, 40, 32) if block_size == 1 else (2, 2, 1, 100, 140, 32)
        log = check_flex(sizes, mask_mod=lambda b, h, i, j: i >= j + 20 * h - 50 * b, block_size=block_size)
    assert len(kernels(log)) == 1 + is_on


@wide
@pytest.mark.parametrize("width", [64, 128, 256])
def test_flex_with_documents(width):
    assert kernels(check_flex((1, 2, 2, 300, 300, width), mask_mod=documents))


def test_flex_gives_captured_tensors_their_gradients():
    def score_mod(score, b, h, i, j, slopes, by_distance, by_position):
        return score * slopes[h] + by_distance[h, i - j] + by_position[i] * by_position[j]

    captured = [torch.rand(2) + 0.5, torch.randn(2, 150, dtype=torch.bfloat16), torch.randn(80)]
    assert len(kernels(check_flex((1, 2, 2, 70, 80, 32), score_mod, captured=captured))) == 1


@wide
def test_a_mod_reads_a_head_whose_number_lies_past_a_block_of_the_mask():
    slopes = torch.rand(6) + 0.5
    log = check_flex((1, 6, 6, 12, 12, 8), lambda s, b, h, i, j, w: s * w[h], causal, [slopes], block_size=4)
    assert kernels(log)


@wide
def test_a_mod_may_compute_in_f64():
    table = torch.randn(40, dtype=torch.float64)
    with boxlift.record() as log:
        check_flex((1, 1, 1, 30, 40, 32), lambda s, b, h, i, j, w: s + w[j], captured=[table])
    assert kernels(log)


@wide
def test_a_quotient_is_exact_only_where_something_is_decided_by_it():
    log = check_flex((1, 1, 1, 30, 40, 32), lambda s, b, h, i, j: s + (i - j) / 7)
    assert_assembles_cleanly(kernels(log)[0].ptx)
    log = check_flex((1, 1, 1, 30, 200, 32), lambda s, b, h, i, j: s + ((j + 1) / (i + 30)).floor())
    assert "div.rn" in kernels(log)[0].ptx


def with_backward(backward):
    """A score_mod that changes only the gradient."""

    class Function(torch.autograd.Function):
        generate_vmap_rule = True
        forward = staticmethod(lambda score: score.clone())
        setup_context = staticmethod(lambda ctx, inputs, output: None)

    Function.backward = staticmethod(lambda ctx, gradient: backward(gradient))
    return lambda score, b, h, i, j: Function.apply(score)


@wide
def test_a_mod_that_only_scales_its_gradient():
    assert len(kernels(check_flex((1, 1, 1, 30, 40, 32), with_backward(lambda gradient: 3 * gradient)))) == 1


@wide
def test_a_mod_that_clips_its_gradient_is_left_to_pytorch():
    with pytest.warns(UserWarning, match="flex_attention_backward runs unfused.*not linear"):
        check_flex((1, 1, 1, 30, 40, 32), with_backward(lambda gradient: gradient.clamp(-0.01, 0.01)))


@wide
@pytest.mark.parametrize(
    ("score_mod", "shape"),
    [
        (lambda s, b, h, i, j, w: s * w, ()),
        (lambda s, b, h, i, j, w: s * w[h, -1] + w[0, 1] * j / 9, (2, 3)),
        (lambda s, b, h, i, j, w: s + w[j, i] + s * w[i, i], (50, 50)),
        (lambda s, b, h, i, j, w: s + w.T[DOCUMENTS[5 * j], h].exp(), (2, 3)),
        (lambda s, b, h, i, j, w: torch.maximum(s, w[j]).sigmoid() * s.abs(), (40,)),
        (lambda s, b, h, i, j, w: torch.where(i > j, s.relu() ** 2 / 9, s / w[(i + j) % 7].exp()), (7,)),
    ],
    ids=["scalar", "constants", "transposed", "buckets", "maximum", "where"],
)
def test_the_ways_to_use_a_captured_tensor(score_mod, shape):
    assert len(kernels(check_flex((2, 2, 1, 30, 40, 32), score_mod, captured=[torch.randn(shape)]))) == 1


@wide
def test_a_sum_into_a_captured_gradient_is_left_to_pytorch_if_it_must_be_deterministic():
    sizes = 1, 2, 2, 70, 80, 32
    with deterministic():
        own = check_flex(sizes, lambda s, b, h, i, j, w: s + w[h, i, j], captured=[torch.randn(2, 70, 80)])
        with pytest.warns(UserWarning, match="flex_attention_backward runs unfused.*several scores add"):
            shared = check_flex(sizes, lambda s, b, h, i, j, w: s + w[i, j], captured=[torch.randn(70, 80)])
    assert len(kernels(own)) == 2
    assert [fallback.op for fallback in shared.fallbacks] == ["flex_attention_backward"]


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


@wide
@pytest.mark.parametrize("width", [64, 128, 256])
@pytest.mark.parametrize("is_on", [False, True])
@pytest.mark.parametrize(
    ("score_mod", "mask_mod"),
    [(softcap, window), (None, documents), (lambda s, b, h, i, j: s + BY_DISTANCE[h, i - j], causal)],
    ids=["softcap", "documents", "relative"],
)
def test_flex_kernels_neither_spill_nor_serialize(width, is_on, score_mod, mask_mod):
    blocks = create_block_mask(mask_mod, None, None, 300, 300, "cpu")

    def step(q, k, v):
        out = flex_attention(q, k, v, score_mod, blocks)
        out.backward(torch.ones_like(out))

    inputs = [each.requires_grad_() for each in operands(300, 300, width=width)]
    with deterministic(is_on):
        log = boxlift.explain(step, *inputs, target="sm_90")
    assert len(kernels(log)) == 1 + is_on
    for launch in kernels(log):
        assert_assembles_cleanly(launch.ptx)


@wide
@pytest.mark.parametrize("width", [128, 224, 256])
@pytest.mark.parametrize(
    ("score_mod", "shape"),
    [
        (lambda s, h, i, j, w: s + w[h, i - j], (2, 600)),
        (lambda s, h, i, j, w: s + w[h, i, j], (2, 300, 300)),
        (lambda s, h, i, j, w: s - w[h] * (i - j).abs(), (2,)),
    ],
    ids=["relative", "bias", "slopes"],
)
def test_the_gradient_of_a_captured_tensor_spills_nothing(width, score_mod, shape):
    blocks = create_block_mask(documents, None, None, 300, 300, "cpu")

    def step(q, k, v, table):
        out = flex_attention(q, k, v, lambda s, b, h, i, j: score_mod(s, h, i, j, table), blocks)
        out.backward(torch.ones_like(out))

    inputs = [each.requires_grad_() for each in (*operands(300, 300, width=width), torch.zeros(shape))]
    (launch,) = kernels(boxlift.explain(step, *inputs, target="sm_90"))
    assert_assembles_cleanly(launch.ptx)


def test_explain_shows_the_backward_of_flex_for_a_gpu():
    q = torch.empty(1, 2, 64, 32, dtype=torch.float16, device="meta", requires_grad=True)
    log = boxlift.explain(lambda q: flex_attention(q, q, q).backward(q.detach()), q)
    assert [launch.name for launch in kernels(log)] == ["attention_backward"]
    real = torch.zeros(q.shape, dtype=q.dtype, requires_grad=True)
    with pytest.raises(NotImplementedError, match="backward on CPU"):
        flex_attention(real, real, real)
