"""Arithmetic, variables and control flow, against the same Python on NumPy."""

import numpy as np
import pytest

import boxlift.language as bl


def elementwise(function, *inputs, dtype):
    @bl.kernel(threads=32)
    def apply(out, a, b):
        thread = bl.thread_index()
        out[thread] = function(a[thread], b[thread])

    out = np.zeros(32, dtype)
    apply(out, *inputs, grid=1)
    return out


def integer_mix(a, b):
    divided = a // b + 3 * (a % b) + 5 * (a // 4) + 7 * (a % 8) + a // 3 + a % 5 + 100 // b - 100 % b
    return divided + (abs(a) << 2 ^ a >> 1 | ~b & 9) + (7 - a) * (a == b) + (a > 3) * 11 - (a >= b) * -a


def float_mix(a, b):
    return a / b + 2 / b - a * 0.5 + (1 - a) * (a != b) + abs(-a)


@pytest.mark.parametrize(
    ("function", "types", "result"),
    [
        (integer_mix, (np.int32, np.int32), np.int32),
        (integer_mix, (np.int16, np.int64), np.int64),
        (float_mix, (np.int32, np.int32), np.float32),
        (float_mix, (np.float32, np.int32), np.float32),
        (float_mix, (np.float16, np.float64), np.float64),
    ],
)
def test_operators_mean_what_they_mean_in_python(function, types, result, rng):
    a = rng.integers(-50, 50, 32).astype(types[0])
    b = (rng.integers(1, 9, 32) * rng.choice([-1, 1], 32)).astype(types[1])
    np.testing.assert_allclose(elementwise(function, a, b, dtype=result), function(a, b), rtol=1e-5)


def test_functions(rng):
    def function(a, b):
        clipped = bl.maximum(bl.minimum(a, 0.5), b)
        return bl.select((a > 0) & ~(b > 0), bl.math.exp(a), bl.math.fma(clipped, b, 1)) + bl.butterfly(a, 1)

    a, b = rng.standard_normal((2, 32), np.float32)
    chosen = np.where((a > 0) & ~(b > 0), np.exp(a), np.maximum(np.minimum(a, 0.5), b) * b + 1)
    expected = chosen + a[np.arange(32) ^ 1]
    np.testing.assert_allclose(elementwise(function, a, b, dtype=np.float32), expected, atol=1e-6)


def test_variables_pass_through_nested_loops_and_branches(device):
    @bl.kernel(threads=32)
    def nested(out, count):
        thread = bl.thread_index()
        total, untouched, hits = bl.Variable(0), bl.Variable(thread), bl.Variable(0.0)
        for i in bl.loop(count):
            for j in bl.loop(i, thread, 3):
                with bl.when((i + j) % 2 == 0):
                    total.value += j * untouched.value
                    with bl.when(False):
                        total.value = -1
            hits.value += 0.5
        out[thread] = total.value + hits.value

    out = device.put(np.zeros(32, np.float32))
    nested(out, 5, grid=1)
    expected = [
        sum(j * t for i in range(5) for j in range(i, t, 3) if (i + j) % 2 == 0) + 2.5 for t in range(32)
    ]
    assert device.get(out).tolist() == expected


def test_vectors(rng):
    @bl.kernel(threads=32)
    def reverse(out, x):
        row = bl.thread_index()
        vector = x.load((row, 0), 4)
        first, *_, last = vector
        joined = bl.concatenate([last, vector.take([2, 1]), first])
        out.store((row, 0), bl.select(joined > 0, joined * row, 0))

    x, out = rng.standard_normal((32, 4), np.float32), np.zeros((32, 4), np.float16)
    reverse(out, x, grid=1)
    rows = np.arange(32, dtype=np.float32)[:, None]
    np.testing.assert_array_equal(out, (np.maximum(x[:, ::-1], 0) * rows).astype(np.float16))


def test_roles_meet_at_their_own_barriers(device):
    @bl.kernel(threads=192)
    def mirror(out):
        board = bl.shared(192, bl.i32)
        for first, count in (0, 2), (2, 3):
            with bl.warps(first, count) as thread:
                board[bl.thread_index()] = thread
                bl.sync_threads()
                out[bl.thread_index()] = board[32 * (first + count) - 1 - thread]

    out = device.put(np.full(192, -1, np.int32))
    mirror(out, grid=1)
    assert device.get(out).tolist() == [*range(63, -1, -1), *range(95, -1, -1), *[-1] * 32]


def test_printf(capfd):
    @bl.kernel(threads=32)
    def greet(scale):
        with bl.one_thread():
            bl.printf('block %d of %d: "%.1f"\n', bl.block_index(1), bl.grid_size(1), scale * 2)

    greet(1.25, grid=(1, 2))
    assert sorted(capfd.readouterr().out.splitlines()) == ['block 0 of 2: "2.5"', 'block 1 of 2: "2.5"']
