"""Every elementwise op against eager, on ordinary values and on those where the rules differ."""

import itertools
import math

import pytest
import torch
import torch.nn.functional as F
from support.against_eager import assert_same, check, compile_with_boxlift, copies, random_tensor

import boxlift

FLOATS = [torch.float16, torch.bfloat16, torch.float32, torch.float64]
INTEGERS = [torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64]
EVERY_TYPE = [torch.bool, *INTEGERS, *FLOATS]


def name(dtype):
    return str(dtype).removeprefix("torch.")


def edge_values(dtype):
    if dtype == torch.bool:
        return torch.tensor([False, True])
    if dtype.is_floating_point:
        ordinary = [0.0, -0.0, 1, -1, 0.5, -0.5, 1.5, 2.5, -2.5, 3, -7, 0.1, -0.3, 21.5]
        subnormal = torch.finfo(dtype).tiny / 4
        return torch.tensor([*ordinary, subnormal, math.inf, -math.inf, math.nan], dtype=dtype)
    info = torch.iinfo(dtype)
    return torch.tensor([0, 1, -1, 2, -2, 3, 7, -7, 8, 31, 32, 64, 100, info.min, info.max]).to(dtype)


def pairs(dtype):
    edges = edge_values(dtype)
    grids = torch.meshgrid(edges, edges, indexing="ij")
    return [torch.cat([grid.flatten(), random_tensor(512 - grid.numel(), dtype=dtype)]) for grid in grids]


def applying(names, namespace=torch):
    functions = {each: getattr(namespace, each) for each in names.split()}
    return lambda *xs: {each: function(*xs) for each, function in functions.items()}


@pytest.mark.parametrize("dtype", EVERY_TYPE, ids=name)
def test_ops_of_every_type(dtype, device):
    binary = applying(
        "add mul maximum minimum fmax fmin eq ne lt le gt ge logical_and logical_or logical_xor"
    )
    unary = applying("sign logical_not isnan isinf isposinf isneginf isfinite signbit zeros_like ones_like")

    def function(a, b):
        chosen = {"where": torch.where(a > b, a, b), "masked_fill": a.masked_fill(b != 0, 1)}
        return binary(a, b) | unary(a) | chosen

    check(function, *pairs(dtype), device=device)


@pytest.mark.parametrize("dtype", INTEGERS + FLOATS, ids=name)
def test_exact_arithmetic(dtype, device):
    unary = applying("neg abs floor ceil trunc round relu square nan_to_num")

    def function(a, b):
        return unary(a) | {
            "sub": a - b,
            "rsub": 3 - a,
            "div": a / b,
            "clamp": a.clamp(1, 5),
            "clamp_tensor": a.clamp(min=b),
            "clamp_max": a.clamp_max(2),
            "crossed_clamp": a.clamp(5, 1),
            "relu6": F.relu6(a),
            "heaviside": torch.heaviside(a, b),
            "scaled": a * 0.3,
            "compared": a > 0.1,
            "full_like": torch.full_like(a, 7),
        }

    check(function, *pairs(dtype), device=device)


@pytest.mark.parametrize("dtype", INTEGERS, ids=name)
def test_integer_division_and_bits(dtype, device):
    division = applying("floor_divide remainder fmod")
    bitwise = applying("bitwise_and bitwise_or bitwise_xor bitwise_left_shift bitwise_right_shift pow")

    def function(a, b, divisor):
        return (division(a, divisor) | bitwise(a, b)) | {
            "trunc": torch.div(a, divisor, rounding_mode="trunc"),
            "not": ~a,
            "by_constants": (a // 3) + (a % 5) + (a << 2) + (a >> 1) + a**5,
            "alpha": torch.sub(a, b, alpha=3),
        }

    a, b = pairs(dtype)
    # Eager raises for the first of these, and the processor traps on the second.
    undefined = (b == 0) | ((a == torch.iinfo(dtype).min) & (b == -1))
    check(function, a, b, b.masked_fill(undefined, 5), device=device)


def test_least_integer_over_minus_one_wraps(device):
    a = torch.tensor([-(2**31), 6], dtype=torch.int32, device=device)
    quotient, rest = compile_with_boxlift(lambda a, b: (a // b, a % b))(a, torch.full_like(a, -1))
    assert (quotient.tolist(), rest.tolist()) == ([-(2**31), -6], [0, 0])


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=name)
def test_float_division_rules(dtype, device):
    division = applying("floor_divide remainder fmod copysign")
    a, b = pairs(dtype)
    # Eager's vectorized fmod overflows where the quotient does.
    b = torch.where((b != 0) & (b.abs() < 1e-30), 0.1, b)
    check(lambda a, b: division(a, b) | {"trunc": a.div(b, rounding_mode="trunc")}, a, b, device=device)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32, torch.float64], ids=name)
@pytest.mark.parametrize(
    "names",
    [
        "exp exp2 expm1 log log2 log10 log1p sqrt rsqrt reciprocal sigmoid tanh erf erfc frac",
        "sin cos tan asin acos atan sinh cosh asinh acosh atanh logit deg2rad rad2deg",
    ],
    ids=["common", "trigonometric"],
)
def test_math_functions(names, dtype, device):
    x = torch.cat([edge_values(dtype), random_tensor(110, dtype=dtype) * 3])
    check(applying(names), x, device=device, exact=False)


def test_sine_of_large_arguments(device):
    check(applying("sin cos"), torch.logspace(3, 30, 64), device=device, exact=False)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=name)
def test_binary_math_functions(dtype, device):
    binary = applying("pow atan2 logaddexp xlogy")

    def function(a, b):
        powers = {f"pow {e}": a**e for e in (0, 1, 2, 3, -1, -2, 0.5, -0.5, 1.7)}
        return binary(a, b) | powers | {"two": 2**b, "decimals": a.round(decimals=1)}

    check(function, *pairs(dtype), device=device, exact=False)


@pytest.mark.parametrize("dtype", FLOATS, ids=name)
def test_activations(dtype, device):
    plain = applying(
        "silu gelu mish elu selu celu softplus leaky_relu hardtanh hardsigmoid hardswish hardshrink "
        "softshrink logsigmoid",
        F,
    )

    def function(x, y):
        return plain(x) | {
            "gelu_tanh": F.gelu(x, approximate="tanh"),
            "softplus_beta": F.softplus(x, beta=2, threshold=3),
            "celu_alpha": F.celu(x, alpha=0.5),
            "threshold": F.threshold(x, 0.5, -2),
            "prelu": F.prelu(x, y[:1]),
            "glu": F.glu(x),
            "lerp": torch.lerp(x, y, 0.25) + torch.lerp(x, y, y.abs()),
            "addcmul": torch.addcmul(x, x, y, value=2),
            "addcdiv": torch.addcdiv(x, x, y, value=2),
            "alpha": torch.add(x, y, alpha=2),
            "logit": torch.logit(y, eps=0.125),
        }

    x = torch.cat([torch.tensor([0, -30, 30, math.nan], dtype=dtype), random_tensor(124, dtype=dtype) * 2])
    check(function, x, random_tensor(128, dtype=dtype), device=device, exact=False)


@pytest.mark.parametrize("source", EVERY_TYPE, ids=name)
def test_casts(source, device):
    # A float that no integer type holds converts differently on every processor.
    x = pairs(source)[0]
    whole = x.nan_to_num(0, 100, -100) if source.is_floating_point else x

    def function(x, whole):
        return {name(t): (x if t.is_floating_point or t == torch.bool else whole).to(t) for t in EVERY_TYPE}

    check(function, x, whole, device=device)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=name)
def test_narrowing_rounds_to_nearest_even(dtype, device):
    epsilon = torch.finfo(dtype).eps
    ties = 1 + epsilon * torch.arange(0, 8, 0.25)
    x = torch.cat([ties, -ties, torch.tensor([65519.0, 65520.0, 3.4e38, 1e-40])])
    check(lambda x: x.to(dtype).view(torch.int16), x, device=device)


def test_each_op_of_a_chain_rounds_as_in_eager(device):
    a, b, c = (random_tensor(1024, dtype=torch.bfloat16) for _ in range(3))
    check(lambda a, b, c: ((a * b + c) / b, a * b > c), a, b, c, device=device)
    check(lambda a, b, c: a * b + c, a.float() / 3, b.float() / 3, c.float(), device=device)


def test_signs_of_zero(device):
    def function(x):
        return torch.stack([-x, x.abs(), x * -1, x.round(), x.ceil(), x // 3, x + -0.0, x.sqrt()])

    x = torch.tensor([0.0, -0.0, 0.25] * 8)
    found = compile_with_boxlift(function)(*copies([x], device))
    assert_same(found.view(torch.int32), function(x).view(torch.int32), exact=True)


def test_type_promotion(device):
    types = [torch.bool, torch.uint8, torch.int8, torch.int64, torch.float16, torch.bfloat16, torch.float64]

    def function(*xs):
        results = {f"{a.dtype} + {b.dtype}": a + b for a, b in itertools.combinations(xs, 2)}
        return results | {f"{a.dtype} < {b.dtype}": a < b for a, b in itertools.pairwise(xs)}

    check(function, *(random_tensor(64, dtype=dtype) for dtype in types), device=device)


def test_scalars_promote_by_category_only(device):
    def function(i, h, scalar):
        return (
            i + 300,
            i * 0.5,
            i / 2,
            i == 300,
            h * scalar,
            i * scalar,
            torch.where(i > 9, 1, h),
            i.sqrt() > 3,
        )

    i, h = random_tensor(64, dtype=torch.uint8), random_tensor(64, dtype=torch.float16)
    check(function, i, h, torch.tensor(1.5, dtype=torch.float64), device=device)


def test_a_scalar_addend_is_not_rounded_first(device):
    """Eager does the same on a GPU, though not on a CPU."""
    x = random_tensor(512, dtype=torch.bfloat16)
    with boxlift.record() as log:
        found = compile_with_boxlift(lambda x: x + 0.1234567)(x.to(device))
    assert log.launches
    assert_same(found, (x.float() + 0.1234567).bfloat16(), exact=True)


def test_zero_dimensional_operands_round_as_in_eager():
    def function(x, scalar):
        return scalar * x, x * scalar, x + scalar, x / scalar

    check(function, random_tensor(512, dtype=torch.bfloat16), torch.tensor(1.003))
