"""Attention's operands, and a float64 reference that shares no code with PyTorch's ops or boxlift's."""

import math
import re
from dataclasses import replace

import torch

import boxlift
from boxlift.lowering.ptx.ptxas import assemble
from boxlift.pytorch import devices
from boxlift.target import H100


def projected(batch, heads, length, width, dtype=torch.bfloat16):
    """Laid out as a projection leaves it, with the positions outside the heads."""
    return torch.randn(batch, length, heads, width, dtype=dtype).transpose(1, 2)


def operands(queries, keys, heads=2, shared=None, width=64, value_width=None, batch=1, dtype=torch.bfloat16):
    sizes = (
        (heads, queries, width),
        (shared or heads, keys, width),
        (shared or heads, keys, value_width or width),
    )
    return [projected(batch, *each, dtype) for each in sizes]


def on_a_grid(tensor):
    """Multiples of 1/64. Times powers of two, their dot products are exact in f32, in any order."""
    return (tensor * 64).round() / 64


def reference(q, k, v, change=lambda scores, *_: scores, scale=None):
    """The output, the log-sum-exp and the maximum. `change` gets the scores and their four coordinates."""
    q, k, v = (each.double().cpu() for each in (q, k, v))
    k, v = (each.repeat_interleave(q.shape[1] // each.shape[1], 1) for each in (k, v))
    scores = q @ k.mT * (q.shape[-1] ** -0.5 if scale is None else scale)
    scores = change(scores, *torch.meshgrid(*map(torch.arange, scores.shape), indexing="ij"))
    return scores.softmax(-1).nan_to_num(0) @ v, scores.logsumexp(-1), scores.amax(-1)


def masking(keep, score_mod=lambda scores, *_: scores):
    return lambda scores, *place: score_mod(scores, *place).masked_fill(~keep(*place), -math.inf)


def assert_near(found, expected):
    """The weights and the output are each rounded once to the operands' type."""
    step = torch.finfo(found.dtype).eps if found.element_size() == 2 else 2e-3
    torch.testing.assert_close(found.double().cpu(), expected, rtol=2 * step, atol=2 * step)


def shrink_chip(monkeypatch, multiprocessors, **figures):
    """Plans for a smaller chip, which small operands fill."""
    target = replace(H100, multiprocessors=multiprocessors, **figures)
    monkeypatch.setattr(devices, "target_for", lambda *_: target)


def run(function, *arguments, device="cpu", dynamic=False, **options):
    """The function's result and its log. All of it must run in boxlift's kernels."""
    torch.compiler.reset()
    options = {"use_templates": True, **options}
    compiled = torch.compile(function, backend="boxlift", fullgraph=True, dynamic=dynamic, options=options)
    with boxlift.record() as log:
        result = compiled(*(each.to(device) for each in arguments))
    assert not log.fallbacks
    return result, log


def assert_assembles_cleanly(ptx):
    result = assemble(ptx)
    assert not re.search(r"C75\d\d|serialized", result.report), result.report
    assert not any(each.spill_store_bytes for each in result.kernels.values()), result.report
