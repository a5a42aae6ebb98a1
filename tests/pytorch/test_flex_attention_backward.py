"""The backward of flex_attention, against the gradients of its definition."""

import pytest
import torch
from support.attention import assert_assembles_cleanly, operands
from support.attention_gradients import (
    causal,
    check_training,
    compiled,
    definition,
    deterministic,
    kernels,
)
from torch.nn.attention.flex_attention import AuxRequest, create_block_mask, flex_attention

import boxlift
from boxlift.pytorch._compat.flex import flex_on_any_device

wide = pytest.mark.wide
BY_DISTANCE = torch.zeros(2, 600)
DOCUMENTS = torch.repeat_interleave(torch.tensor([50, 150, 100]))


def window(b, h, i, j):
    return (i >= j) & (i - j < 100)


def documents(b, h, i, j):
    return (DOCUMENTS[i] == DOCUMENTS[j]) & (i >= j)


def softcap(score, b, h, i, j):
    return 2 * torch.tanh(score / 2)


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


@wide
@pytest.mark.parametrize("is_on", [False, True])
def test_a_costly_mod_takes_the_tiles_that_do_not_spill(is_on):
    slopes = torch.ones(2)

    def step(q, k, v):
        out = flex_attention(q, k, v, lambda s, b, h, i, j: s - slopes[h] * (i - j).abs().log1p(), blocks)
        out.backward(torch.ones_like(out))

    blocks = create_block_mask(window, None, None, 512, 1000, "cpu")
    with deterministic(is_on):
        log = boxlift.explain(step, *(each.requires_grad_() for each in operands(512, 1000)), target="sm_90")
    assert len(kernels(log)) == 1 + is_on
    for launch in log.launches:
        assert_assembles_cleanly(launch.ptx)
