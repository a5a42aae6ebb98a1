"""Seeded random shapes, permutations, slices, broadcasts and types, against eager."""

import math
import random

import pytest
import torch
from support.against_eager import check
from support.random_layouts import SEEDS, random_options, random_shape, random_view, shuffled
from torch._subclasses import FakeTensorMode

TYPES = [torch.bool, torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64]
TYPES += [torch.float16, torch.bfloat16, torch.float32, torch.float64] * 2
BINARY = [torch.add, torch.mul, torch.maximum, lambda a, b: torch.where(a > b, a, b)]


@pytest.mark.parametrize("seed", SEEDS)
def test_random_operands(seed, device):
    rng = random.Random(seed)
    shape, common = random_shape(rng), rng.choice(TYPES)
    types = [common if rng.random() < 0.7 else rng.choice(TYPES) for _ in range(rng.randint(2, 4))]
    inputs = [random_view(rng, shape, dtype, broadcast=i > 0) for i, dtype in enumerate(types)]
    operations = [rng.choice(BINARY) for _ in inputs[2:]]
    in_place = rng.random() < 0.4 and (types[0].is_floating_point or len(set(types)) == 1)

    def function(first, result, *others):
        for operation, other in zip(operations, others, strict=True):
            result = operation(result, other)
        return first.copy_(result) if in_place else first + result

    check(function, *inputs, device=device, **random_options(rng))


def random_step(rng, shape):
    axis = rng.randrange(len(shape))
    size = shape[axis]
    start, step = rng.randrange(size), rng.choice([1, 1, 2, 3])
    stop = rng.randint(start + 1, size)
    window = (slice(None),) * axis + (slice(start, stop, step),)
    order = shuffled(rng, len(shape))
    count = math.prod(shape)
    factor = rng.choice([d for d in range(1, 17) if count % d == 0])

    def assign(x):
        x = x.clone()
        x[window] = x[window] * 3
        return x

    return rng.choice(
        [
            lambda x: x.permute(order),
            lambda x: x.permute(order).contiguous(),
            lambda x: x[window],
            lambda x: x.reshape(-1, factor),
            lambda x: x.reshape(factor, -1),
            lambda x: x.reshape([shape[i] for i in order]),
            lambda x: x.select(axis, start).unsqueeze(0),
            lambda x: x + x.narrow(axis, start, 1),
            lambda x: x.unsqueeze(axis).expand(*shape[:axis], 2, *shape[axis:]),
            lambda x: torch.cat([x[window] + 1, x], axis),
            lambda x: torch.stack([x, -x], axis + 1),
            lambda x: x * 2 + 1,
            assign,
        ]
    )


@pytest.mark.parametrize("seed", SEEDS)
def test_random_chains_of_views(seed, device):
    rng = random.Random(seed)
    shape = [rng.choice([2, 3, 4, 6, 8, 16]) for _ in range(rng.randint(1, 3))]
    x = value = random_view(rng, shape, torch.int32, broadcast=False)
    steps = []
    for _ in range(rng.randint(2, 6)):
        steps.append(random_step(rng, list(value.shape)))
        value = steps[-1](value)
    kept = rng.randrange(len(steps))

    def chain(x):
        values = []
        for step in steps:
            values.append(x := step(x))
        return x + 1, values[kept] - 1

    # Tracing and eager can give an axis of extent 1 different strides, which then order a broadcast axis
    # differently. A backend has to follow the trace, so there only the values are compared.
    with FakeTensorMode() as mode:
        traced = [result.stride() for result in chain(mode.from_tensor(x))]
    agree = traced == [result.stride() for result in chain(x)]

    def function(x):
        return chain(x) if agree else [result.contiguous() for result in chain(x)]

    check(function, x, device=device, dynamic=False, **random_options(rng))
