"""Compares the gradients of compiled attention with those of its definition in float64."""

import contextlib

import torch

import boxlift

FLASH = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu.default
FLASH_BACKWARD = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu_backward.default


def definition(q, k, v, score_mod=None, mask_mod=None, scale=None):
    """The output and the log-sum-exp, in a form that gives a wholly masked row gradients of 0, not NaN."""
    k, v = (each.repeat_interleave(q.shape[1] // each.shape[1], 1) for each in (k, v))
    scores = q @ k.mT * (q.shape[-1] ** -0.5 if scale is None else scale)
    places = torch.meshgrid(*(torch.arange(size, device=q.device) for size in scores.shape), indexing="ij")
    if score_mod:
        scores = score_mod(scores, *places)
    if mask_mod:
        scores = scores.masked_fill(~mask_mod(*places), -torch.inf)
    is_empty = scores.isneginf().all(-1, keepdim=True)
    scores = scores.masked_fill(is_empty, 0)
    return scores.softmax(-1) * ~is_empty @ v, scores.logsumexp(-1).masked_fill(is_empty[..., 0], -torch.inf)


def causal(b, h, i, j):
    return i >= j


def kernels(log):
    assert not log.fallbacks
    return [launch for launch in log.launches if launch.name.startswith("attention_backward")]


def assert_near(found, exact):
    """Rounding P, dS and the result to bf16 gives an error of about 0.3%."""
    for number, (ours, theirs) in enumerate(zip(found, exact, strict=True)):
        assert ours.shape == theirs.shape
        error = (ours.double() - theirs).abs()
        assert error.norm() <= 0.008 * theirs.norm() + 1e-4, f"gradient {number}"
        assert error.max() <= 0.03 * theirs.abs().max() + 1e-4, f"gradient {number}"


def compiled(function, **settings):
    torch.compiler.reset()
    return torch.compile(function, backend="boxlift", options={"use_templates": True}, **settings)


def backward_arguments(q, k, v, grad_out=None, **mods):
    """What the backward op takes, from the definition's own forward pass, and what it should give."""
    wide = [each.detach().double().requires_grad_() for each in (q, k, v)]
    out, log_sum_exp = definition(*wide, **mods)
    grad_out = torch.randn_like(out, dtype=q.dtype) if grad_out is None else grad_out
    exact = torch.autograd.grad(out, wide, grad_out.double())
    rows = log_sum_exp.detach().float().nan_to_num(neginf=0)
    return (grad_out, q, k, v, out.detach().to(q.dtype), rows), exact


def check_training(function, reference, inputs):
    """Differentiates what `function` returns by the inputs that need it. Gives the log of the backward."""
    wide = [each.detach().double().requires_grad_(each.requires_grad) for each in inputs]
    found, exact = (
        each if isinstance(each, tuple) else (each,) for each in (function(*inputs), reference(*wide))
    )
    weights = [torch.randn_like(each) for each in found]
    with boxlift.record() as log:
        ours = torch.autograd.grad(found, [each for each in inputs if each.requires_grad], weights)
    wanted = [each for each in wide if each.requires_grad]
    assert_near(ours, torch.autograd.grad(exact, wanted, [each.double() for each in weights]))
    return log


@contextlib.contextmanager
def deterministic(is_on=True):
    before = torch.are_deterministic_algorithms_enabled()
    torch.use_deterministic_algorithms(is_on)
    try:
        yield
    finally:
        torch.use_deterministic_algorithms(before)
