"""Exported kernels, compiled by Triton and run on the emulator, against eager PyTorch."""

import ast
import logging
import math

import pytest
import torch
from support.against_eager import all_bytes, compile_with_boxlift, copies, random_tensor
from support.exported import by_name, load, replay
from torch.utils._pytree import tree_leaves
from workloads import MEMORY_BOUND, SMALL

import boxlift
from boxlift.core.errors import InputError
from boxlift.fusion.ops import Op
from boxlift.pytorch.ops.philox import philox
from boxlift.triton import export

WORKLOADS = {workload.name: workload for workload in MEMORY_BOUND}


def record(function, inputs, **options):
    with boxlift.record() as log:
        compile_with_boxlift(function, check=False, **options)(*copies(inputs))
    assert not log.fallbacks
    return log.launches


@pytest.fixture
def run_exported(launches, tmp_path, monkeypatch):
    # With pytest's handler attached, torch would write out every graph that it traces.
    monkeypatch.setattr(logging.getLogger("torch.__trace"), "disabled", True)

    def run(function, *inputs, tolerance=None, **options):
        recorded, ours, theirs = record(function, inputs, **options), copies(inputs), copies(inputs)
        made = replay(recorded, by_name(function, ours), tmp_path)
        assert len(launches) == len(recorded)
        launches.clear()
        expected = function(*theirs)
        for number, result in enumerate([] if expected is None else tree_leaves(expected)):
            assert any(holds(buffer, result, tolerance) for buffer in made.values()), f"result {number}"
        for mine, other in zip(ours, theirs, strict=True):
            assert not isinstance(mine, torch.Tensor) or torch.equal(all_bytes(mine), all_bytes(other))
        return recorded

    return run


def holds(buffer, expected, tolerance):
    """A function's result may be a view of the buffer. With no tolerance, even zeros keep their signs."""
    if (buffer.dtype, buffer.numel()) != (expected.dtype, expected.numel()):
        return False
    found = buffer.as_strided(expected.shape, expected.stride())
    if tolerance:
        return torch.allclose(found, expected, rtol=tolerance, atol=tolerance, equal_nan=True)
    same = (found == expected) & (found.signbit() == expected.signbit())
    return bool((same | found.isnan() & expected.isnan()).all())


def calls(source, name):
    nodes = ast.walk(ast.parse(source))
    return sum(isinstance(node, ast.Call) and ast.unparse(node.func) == name for node in nodes)


TRANSPOSES = {
    "multiply_flat": 0,
    "multiply_windows": 0,
    "multiply_transposed": 1,
    "multiply_permuted_tall": 1,
    "multiply_permuted_wide": 1,
}


@pytest.mark.parametrize("name", WORKLOADS)
def test_workload(run_exported, name):
    inputs = WORKLOADS[name].make(SMALL)
    tolerance = {torch.float32: 1e-4, torch.float16: 2e-3, torch.bfloat16: 2e-2}[inputs[0].dtype]
    recorded = run_exported(WORKLOADS[name].fn, *inputs, tolerance=tolerance, use_tensor_descriptor=True)
    for launch in recorded:
        # A row that a cluster holds goes to one Triton program, by pointers.
        by_tma = [access for access in launch.accesses if access.method == "tma" and not launch.cluster]
        found = calls(export(launch), "tl.make_tensor_descriptor"), calls(export(launch), "tl.trans")
        assert found == (len(by_tma), sum(access.transposed for access in by_tma))
    if name in TRANSPOSES:
        assert found == (3, TRANSPOSES[name])


@pytest.mark.parametrize("use_tensor_descriptor", [True, False])
def test_store_is_transposed_by_the_order_and_load_by_its_inverse(run_exported, use_tensor_descriptor):
    def update(first, second, source):
        first.copy_(source + 1)
        second.mul_(source)

    source = torch.randn(12, 20, 36)
    inputs = torch.zeros_like(source), torch.randn(20, 36, 12).permute(2, 0, 1), source
    (launch,) = run_exported(update, *inputs, use_tensor_descriptor=use_tensor_descriptor)
    assert calls(export(launch), "tl.trans") == 2 * use_tensor_descriptor


def test_cluster_of_three_becomes_one_program(run_exported):
    x = random_tensor(1, 192, 169, dtype=torch.int16)
    (launch,) = run_exported(lambda x: x - x.amax(1, keepdim=True), torch.cat([x, -x]))
    assert launch.grid[0] == 2 * 3


def exact_floats(x, y):
    picked = torch.where((x < y) ^ (x <= 0.5) | (x == y) & (x != 2), x - y, -x)
    rounded = x.floor() + y.ceil() * x.trunc() + y.round()
    signs = x.abs().copysign(y) / y + x.fmod(0.75) * 1e-40
    return picked, rounded, signs, x.maximum(y) + 2 * x.minimum(y) + 1, x.masked_fill(y > 0, -0.0)


def library_floats(x, y):
    unary = "acos asin asinh atan atanh cos cosh erf erfc exp exp2 expm1 log log10 log1p log2 rsqrt sin sinh"
    total = sum(getattr(x, name)() for name in [*unary.split(), "sqrt", "tan", "tanh"])
    return torch.add(total + (x + 1).acosh() + x.atan2(y), x.pow(y), alpha=3)


def integers(x, y):
    bitwise = (x & y | x ^ 5) + (x << (y & 3)) - (x >> (y & 3))
    divisor = y | 1
    rest = x.div(divisor, rounding_mode="trunc") * x.fmod(divisor) + (-x).maximum(y).minimum(x)
    return bitwise, rest, torch.where(x < y, x, 100), x.float(), (x.float().abs() / 2).to(x.dtype), x.bool()


def folds(x):
    return x.sum(1), x.prod(1), x.amin(1), x.amax(1)


def ops_of(recorded):
    plans = (plan for launch in recorded for plan in launch._plan.plan.kernel.sub_kernels)
    return {node.op for plan in plans for node in plan.expression.nodes}


def test_every_op(run_exported):
    special = torch.tensor([0.0, -0.0, 1.0, -2.5, 2.0, 0.5, 1e-40, math.inf, -math.inf, math.nan])
    pairs = torch.cartesian_prod(special, special).T.contiguous()
    recorded = run_exported(exact_floats, *pairs)
    recorded += run_exported(library_floats, *torch.rand(2, 50) * 0.9 + 0.05, tolerance=1e-5)
    recorded += run_exported(integers, *random_tensor(2, 100, dtype=torch.int32))
    recorded += run_exported(lambda x: x.view(torch.int32) + (x * 2).view(torch.int32), special[:6])
    recorded += run_exported(
        folds, torch.stack([pairs[0], pairs[1], torch.full([100], -2.0)], 1), tolerance=1e-6
    )
    recorded += run_exported(lambda x: (x.sigmoid(), x.tanh(), x.log()), special.half(), tolerance=1e-3)
    recorded += run_exported(cross_entropy, *torch.rand(2, 50), tolerance=1e-5)
    recorded += run_exported(long_rows, torch.randn(1, 40_000), tolerance=1e-5)
    recorded += run_exported(lambda x, i: x[i], special, torch.tensor([3, -1, 0]))
    assert ops_of(recorded) == set(Op)


def long_rows(x):
    return x.logsumexp(1), x.var(1), x.argmax(1), x.argmin(1)


def test_gathers_and_scatters(run_exported):
    def function(table, cache, rows, columns):
        cache[rows] = table[rows - 9].flip(0)
        return table.gather(1, columns) > 0, table.scatter_add(1, columns, table)

    table, cache = (torch.randint(-8, 8, (9, 12)).float() for _ in range(2))
    run_exported(function, table, cache, torch.tensor([7, 0, 3]), torch.randint(12, (9, 5)))


def test_pooling_random_bits_and_fp8(run_exported):
    def function(x, counter, key):
        codes = (x * 2e4).to(torch.float8_e5m2)
        return torch.max_pool2d(x, 2, 1, 1), philox(counter, key), codes.float()

    run_exported(function, torch.randn(2, 3, 4), torch.randint(-(2**62), 2**62, (9,)), torch.tensor(-7))


def cross_entropy(x, y):
    """Past the edge of a tile, where loads give 0, the probability would be 2."""
    return torch.nn.functional.binary_cross_entropy(2 - (x + 1).clamp(max=2) * (x > 0), y, reduction="none")


def test_assertion_is_exported(launches, tmp_path):
    x, y = torch.rand(2, 50).unbind()
    recorded = record(cross_entropy, [x, y])
    y[-1] = 255
    with pytest.raises(boxlift.KernelFault, match="target should be between 0 and 1"):
        replay(recorded, by_name(cross_entropy, [x, y]), tmp_path)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float64], ids=str)
def test_float_types(run_exported, dtype):
    def function(x, y):
        return torch.where(x < y, x * 0.1, -y) / y + x.maximum(y), x.to(torch.int16)

    run_exported(function, *random_tensor(2, 96, dtype=dtype), use_tensor_descriptor=True)


@pytest.mark.parametrize("dtype", [torch.uint8, torch.int8, torch.int16, torch.int64], ids=str)
def test_integer_types(run_exported, dtype):
    run_exported(integers, *random_tensor(2, 96, dtype=dtype), use_tensor_descriptor=True)


@pytest.mark.parametrize("use_tensor_descriptor", [True, False])
def test_pieces_counters_and_single_elements(run_exported, use_tensor_descriptor):
    def function(x, keep, bias):
        return torch.cat([(x.T + bias).tril(), x.T[:8] * keep, torch.full((3, 24), 7.0)])

    inputs = torch.randn(24, 40), torch.rand(8, 1) > 0.5, torch.tensor(-0.0)
    (launch,) = run_exported(function, *inputs, use_tensor_descriptor=use_tensor_descriptor)
    assert len(launch._plan.plan.nests) == 3


def test_late_scalar_defaults_to_the_recorded_one(launches, tmp_path):
    x = random_tensor(9, dtype=torch.int64)
    (recorded,) = record(lambda x, n: x * n, [x, 2**40 + 1], dynamic=True)
    launch = load(export(recorded), tmp_path).launch
    assert torch.equal(launch(x), x * (2**40 + 1))
    assert torch.equal(launch(x, scalar1=1), x)


def test_split_reduction_by_pointers(run_exported):
    def function(x, weight):
        return (x * weight).sum((0, 2)), x.amax((0, 2))

    inputs = -torch.rand(70, 3, 501), torch.rand(3, 1)
    assert len(run_exported(function, *inputs, tolerance=1e-5, use_tensor_descriptor=False)) == 2


def test_mix_order_reduction(run_exported):
    def function(x):
        return x - x.amax(1, keepdim=True), x.amax(0)

    rows, _ = run_exported(function, random_tensor(301, 40, dtype=torch.int32) - 200)
    assert [access.scratch for access in rows.accesses] == [False, False, True]


def test_names_stay_plain_text(launches, tmp_path):
    names = ['"""\nraise SystemExit #', "tl", "x y", "x-y", "\N{GREEK SMALL LETTER PI}", "{0}\\"]
    tensors = {name: torch.randn(8) for name in names}

    def function(named, launch, block, size0):
        return sum(named.values()) + launch * block - size0

    others = torch.randn(3, 8).unbind()
    with boxlift.record() as log:
        compile_with_boxlift(function)(tensors, *others)
    source = export(log.launches[0])
    assert source.isascii()
    assert torch.equal(load(source, tmp_path).launch(*tensors.values(), *others), function(tensors, *others))


def test_launcher_refuses_another_layout(launches, tmp_path):
    x = torch.randn(8, 32)
    (recorded,) = record(lambda x: x + 1, [x], use_tensor_descriptor=True)
    launch = load(export(recorded), tmp_path).launch
    for other in x.double(), x[:4], torch.randn(32, 8).T:
        with pytest.raises(ValueError, match=r"x must be torch.float32 with shape \(8, 32\)"):
            launch(other)
    with pytest.raises(ValueError, match="TMA needs x at an address that is a multiple of 16"):
        launch(torch.randn(257)[1:].view(8, 32))
    out = torch.zeros(8, 32)
    assert launch(x, add=out) is out
    assert torch.equal(out, x + 1)
    with pytest.raises(boxlift.UnsupportedError, match="cannot export the kernel 'pointwise_kernel'"):
        export(launches[0])


def test_only_a_launch_can_be_exported():
    with boxlift.record() as log, pytest.raises(InputError, match="got Log"):
        export(log)
