"""Training steps of random stacks of layers, in which the passes over matmuls, reductions and indexing meet.

Each result has to be about as near to eager's in f64 as eager's own is. A failure prints the model.
"""

import random

import pytest
import torch
from support.against_eager import compile_with_boxlift
from support.matmuls import prefer
from support.sweeps import seeds, wide

from boxlift.templates.matmul import partials

WIDTH, WORDS = 64, 75
SHAPES = {
    "matrix": (WIDTH, WIDTH),
    "double": (2 * WIDTH, WIDTH),
    "narrow": (8, WIDTH),
    "vector": (WIDTH,),
    "number": (),
    "table": (WORDS, WIDTH),
}
# `x` is the latest value and `y` any earlier one. The other fields are parameters, which may be used again.
LAYERS = [
    "F.linear({x}, {matrix})",
    "F.linear({x}, {matrix}, {vector})",
    "{y} + F.linear({x}, {matrix}, {vector})",
    "F.gelu(F.linear({x}, {double})) @ {double}",
    "F.linear(F.gelu(F.linear({x}, {matrix}, {vector})), {matrix}, {vector})",
    "F.silu(F.linear({x}, {matrix})) * F.linear({x}, {matrix})",
    "F.glu(F.linear({x}, {double}))",
    "{y} + F.linear({x}, {narrow}) @ {narrow}",
    "F.layer_norm({x} + {y}, [WIDTH], {vector}, {vector})",
    "F.rms_norm({x}, [WIDTH], {vector})",
    "F.batch_norm({x}.flatten(0, 1), None, None, {vector}, {vector}, True).view_as({x})",
    "F.normalize({x}, dim=1) * 8",
    "{x} * {y}.mean(1, keepdim=True).sigmoid()",
    "{x} * {vector} + {y}",
    "{x} * ({y} @ {vector} / 8)[..., None].sigmoid()",
    "{x} * {number} - {y}.tanh()",
    "({x} + {vector}).softmax(-1) * 8",
    "attention(F.linear({x}, {matrix}), F.linear({x}, {matrix}), F.linear({x}, {matrix}, {vector}))",
    "attention({x}, {y}, {y})",
    "({x} @ {y}.mT / 16).softmax(-1) @ {x}",
    "torch.cat([-{x}[..., 32:], {y}[..., :32]], -1)",
    "F.pad({x}, (0, 0, 1, -1)) + {x}",
    "F.avg_pool1d({x}.mT, 3, 1, 1).mT",
    "{x} + F.embedding(words, {table})",
    "{x}.flatten(0, 1)[words] + {y}",
    "{x}.index_add(1, words[0] % 16, {y}) / 2",
    "{x} + {y}[torch.arange(len(words)), words[:, 0] % 16][:, None]",
    "F.linear({x}, {table}).tanh() @ {table}",
    "{x}.cumsum(-1) / 8",
    "{x}.clone().mul_({y}.sigmoid()).add_({vector})",
    "{x} + state.lerp_({y}.detach().mean((0, 1)), 0.5).clone()",
    "checkpoint(lambda t: F.linear(t.sin(), {matrix}).tanh(), {x}, use_reentrant=False)",
]
LOSSES = [
    "{x}",
    "F.cross_entropy(F.linear({x}, {table}).flatten(0, 1), words.flatten())",
    "F.linear({x}, {table}).log_softmax(-1).gather(-1, words[..., None])",
    "F.cross_entropy(F.linear({x}, {table}).mT, words, label_smoothing=0.1) + {y}.logsumexp(-1).mean()",
    "F.kl_div({x}.log_softmax(-1), {y}.softmax(-1), reduction='batchmean') / 8",
    "F.mse_loss({x}, {y}.sin())",
]
PRELUDE = """
import torch
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

def attention(*operands):
    heads = (each.unflatten(-1, (2, -1)).transpose(1, 2) for each in operands)
    return F.scaled_dot_product_attention(*heads, is_causal=True).transpose(1, 2).flatten(2)
"""


def random_model(rng):
    """The source of a function of `(v0, words, state, p)`, and the kind of each parameter in `p`."""
    kinds = []

    def parameter(kind):
        if kind in kinds and rng.random() < 0.25:
            return f"p[{rng.choice([i for i, each in enumerate(kinds) if each == kind])}]"
        kinds.append(kind)
        return f"p[{len(kinds) - 1}]"

    def filled(template, latest):
        for kind in SHAPES:
            while f"{{{kind}}}" in template:
                template = template.replace(f"{{{kind}}}", parameter(kind), 1)
        return template.format(x=f"v{latest}", y=f"v{rng.randint(0, latest)}")

    depth = rng.randint(2, 5)
    lines = [f"v{i + 1} = {filled(rng.choice(LAYERS), i)}" for i in range(depth)]
    also = f"v{rng.randint(1, depth)}" if rng.random() < 0.3 else ""
    lines.append(f"return {filled(rng.choice(LOSSES), depth)}, {also}")
    return "def model(v0, words, state, p):\n    " + "\n    ".join(lines), kinds


def step(model, tensors, words, dtype, *, trains):
    x, state, *parameters = (each.to(dtype, copy=True) for each in tensors)
    leaves = [each.requires_grad_(trains) for each in (x, *parameters)]
    results = model(x, words, state, parameters)
    if not trains:
        return [*results, state]
    tangents = [(torch.arange(each.numel()).view(each.shape) % 7 - 2).to(dtype) for each in results]
    return [*results, state, *torch.autograd.grad(results, leaves, tangents, materialize_grads=True)]


@pytest.mark.parametrize("seed", [wide(seed) if seed else seed for seed in seeds(40)])
def test_random_models(seed, monkeypatch):
    rng = random.Random(seed)
    if seed % 2:
        # On a chip this small, these matmuls take wide tiles and start reductions as large ones do.
        monkeypatch.setattr(partials, "MIN_REDUCED_EXTENT", 65)
        prefer(monkeypatch, 2)
    source, kinds = random_model(rng)
    dtype, use_templates = rng.choice([(torch.float16, True)] * 2 + [(torch.float32, False)])
    trains, is_dynamic, rows = (
        rng.random() < 0.8,
        rng.random() < 0.2,
        rng.choice([(2, 128), (3, 91), (2, 40)]),
    )
    print(source, dtype, f"{use_templates=} {trains=} {is_dynamic=} {rows=}", sep="\n")
    exec(PRELUDE + source, names := {"WIDTH": WIDTH})
    torch.manual_seed(seed)
    tensors = [torch.randn(*rows, WIDTH), torch.randn(WIDTH)]
    tensors += [torch.randn(SHAPES[kind]) / (8 if len(SHAPES[kind]) == 2 else 1) for kind in kinds]
    tensors, words, model = [each.to(dtype) for each in tensors], torch.randint(WORDS, rows), names["model"]
    compiled = compile_with_boxlift(model, use_templates=use_templates, dynamic=is_dynamic)
    runs = (compiled, dtype), (model, dtype), (model, torch.float64)
    results = [step(function, tensors, words, each, trains=trains) for function, each in runs]
    for number, (found, eager, exact) in enumerate(zip(*results, strict=True)):
        error, eagers = ((each.double() - exact).norm() for each in (found, eager))
        assert error <= 4 * eagers + 8 * torch.finfo(dtype).eps * (exact.norm() + 1), f"result {number}"
