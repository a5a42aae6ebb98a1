"""Seeded random programs of many ops against eager, each called with other offsets, shapes and strides.

PyTorch's tracing has faults of its own, which no backend can undo. A seed is reported as an expected failure
if each thing that differs from eager is exactly what aot_eager gives there.
"""

import os
from itertools import combinations

import pytest
import torch
from support.against_eager import all_bytes, layout
from support.random_layouts import SEEDS
from support.random_programs import FIRST_INDEXING_SEED, gradients, random_program


@pytest.fixture(autouse=True, scope="module")
def tf32():
    """f32 products get a kernel only as tf32."""
    precision = torch.get_float32_matmul_precision()
    torch.set_float32_matmul_precision("high")
    yield
    torch.set_float32_matmul_precision(precision)


def other_elements(tensor):
    """The storage as numbers, with zeros for the tensor's own, which are compared by themselves.

    The sign of a zero is lost, which the order of a sum decides.
    """
    storage = all_bytes(tensor).view(tensor.dtype).clone()
    storage.as_strided(tensor.shape, tensor.stride(), tensor.storage_offset()).fill_(0)
    return storage.tolist()


def observe(function, arguments):
    """All that the caller can see of one call, by name."""
    results = function(*arguments)
    tensors = {f"argument {i}": tensor for i, tensor in enumerate(arguments)}
    tensors |= {f"result {i}": tensor for i, tensor in enumerate(results)}
    seen = {}
    for name, tensor in tensors.items():
        seen[f"values of {name}"] = tensor.tolist()
        seen[f"layout of {name}"] = layout(tensor)
        seen[f"offset of {name}"] = tensor.storage_offset()
        seen[f"storage of {name}"] = other_elements(tensor)
        seen[f"{name} requires a gradient"] = tensor.requires_grad
    for (first, a), (second, b) in combinations(tensors.items(), 2):
        seen[f"{first} aliases {second}"] = a.untyped_storage().data_ptr() == b.untyped_storage().data_ptr()
    for i, argument in enumerate(arguments):
        seen[f"argument {i} has a new version"] = argument._version > 0
    for i, gradient in enumerate(gradients(results, arguments)):
        seen[f"gradient {i}"] = gradient.dtype, gradient.tolist()
    return seen


def observe_calls(program, backend):
    function = program.function()
    if backend:
        torch.compiler.reset()
        function = torch.compile(function, backend=backend, dynamic=program.dynamic, fullgraph=True)
    calls = []
    for make in program.argument_makers():
        try:
            calls.append(observe(function, make()))
        except Exception as error:
            if not backend:
                raise
            cause = getattr(error, "inner_exception", error)
            calls.append({"error": (type(cause), str(cause).partition("\n")[0])})
    return calls


def differences(found, *references):
    """What was observed, and is in none of the references."""
    return [
        (call, name)
        for call, seen in enumerate(found)
        for name, value in seen.items()
        if not any(name in reference[call] and reference[call][name] == value for reference in references)
    ]


PLAIN, INDEXING = (SEEDS, SEEDS) if "BOXLIFT_TEST_SEEDS" in os.environ else (SEEDS[:15], SEEDS[:2])


@pytest.mark.parametrize("seed", [*PLAIN, *(FIRST_INDEXING_SEED + seed for seed in INDEXING)])
def test_random_programs(seed):
    program = random_program(seed)
    found, expected = observe_calls(program, "boxlift"), observe_calls(program, None)
    if found == expected:
        return
    traced = observe_calls(program, "aot_eager")
    if faults := differences(found, expected, traced):
        call, name = faults[0]
        sides = {"boxlift": found, "eager": expected, "aot_eager": traced}
        values = [f"{side}: {seen[call].get(name, seen[call].get('error'))}" for side, seen in sides.items()]
        pytest.fail("\n".join([str(program), f"differences: {faults}", *values]), pytrace=False)
    call, name = differences(found, expected)[0]
    pytest.xfail(f"as under aot_eager: call {call}, {name} {found[call].get('error', '')}")


def test_only_aot_eagers_own_value_is_excused():
    eager, traced = [{"a": 1, "b": 1}], [{"a": 2, "b": 1}]
    assert differences([{"a": 2, "b": 1}], eager, traced) == []
    assert differences([{"a": 3, "b": 1}], eager, traced) == [(0, "a")]
    assert differences([{"a": 2, "b": 2}], eager, traced) == [(0, "b")]
    assert differences([{"a": 2, "b": 1}], eager, [{"error": "any"}]) == [(0, "a")]
    assert differences([{"error": "ours"}], eager, [{"error": "theirs"}]) == [(0, "error")]
