"""Triton's features, compiled by Triton and compared with PyTorch. Any fault would be a false alarm."""

import pytest
import torch
import triton
import triton.language as tl
from triton.language.extra import libdevice

import boxlift

pytestmark = pytest.mark.usefixtures("launches")


@triton.jit
def normalize_rows(source, target, peaks, width, BLOCK: tl.constexpr):
    row, column = tl.program_id(0), tl.arange(0, BLOCK)
    inside = column < width
    x = tl.load(source + row * width + column, inside, 0).to(tl.float32)
    centred = tl.where(inside, x - tl.sum(x) / width, 0)
    tl.store(target + row * width + column, centred * tl.rsqrt(tl.sum(centred * centred) / width), inside)
    tl.store(peaks + row, tl.argmax(tl.where(inside, x, -float("inf")), 0))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_reductions(dtype):
    x = torch.randn(7, 700).to(dtype)
    y, peaks = torch.empty_like(x), torch.empty(7, dtype=torch.int32)
    normalize_rows[(7,)](x, y, peaks, 700, BLOCK=1024)
    torch.testing.assert_close(y, torch.layer_norm(x.double(), [700], eps=0).to(dtype))
    assert peaks.tolist() == x.argmax(1).tolist()


@triton.jit
def rearrange(source, sums, ordered, counts, picked, columns, ROWS: tl.constexpr, WIDTH: tl.constexpr):
    at = tl.arange(0, ROWS)[:, None] * WIDTH + tl.arange(0, WIDTH)[None, :]
    at += tl.program_id(0) * ROWS * WIDTH
    x = tl.load(source + at)
    tl.store(sums + at, tl.cumsum(x, 0) + tl.cumsum(x, 1, reverse=True))
    tl.store(ordered + at, tl.sort(x, 1))
    tl.store(counts + tl.program_id(0) * WIDTH + tl.arange(0, WIDTH), tl.histogram(tl.ravel(x), WIDTH))
    tl.store(picked + at, tl.gather(x, x % ROWS, 0))
    tl.store(columns + tl.program_id(0) * WIDTH + tl.arange(0, WIDTH), tl.max(x, 0) ^ tl.xor_sum(x, 0))


def test_scans_sort_histogram_and_gather():
    x = torch.randint(64, (3, 8, 64), dtype=torch.int32)
    sums, ordered, picked = (torch.empty_like(x) for _ in range(3))
    counts, columns = (torch.empty(3, 64, dtype=torch.int32) for _ in range(2))
    rearrange[(3,)](x, sums, ordered, counts, picked, columns, ROWS=8, WIDTH=64)
    assert torch.equal(sums.long(), x.cumsum(1) + x.flip(2).cumsum(2).flip(2))
    assert torch.equal(ordered, x.sort(2).values)
    assert counts.tolist() == [each.flatten().bincount(minlength=64).tolist() for each in x]
    assert torch.equal(picked, x.gather(1, x.long() % 8))
    parity = torch.zeros_like(columns)
    for row in x.unbind(1):
        parity ^= row
    assert torch.equal(columns, x.amax(1) ^ parity)


@triton.jit
def scatter(values, keys, sums, halves, peaks, tickets, counter, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    value, key = tl.load(values + at), tl.load(keys + at)
    tl.atomic_add(sums + key, value)
    tl.atomic_add(halves + tl.arange(0, BLOCK), value.to(tl.float16), sem="relaxed")
    tl.atomic_max(peaks + key, value)
    tl.store(tickets + tl.program_id(0), tl.atomic_add(counter, 1))


def test_atomics():
    values, keys = torch.randint(-20, 20, (6 * 512,)).float(), torch.randint(10, (6 * 512,))
    sums, halves, peaks = torch.zeros(10), torch.zeros(512, dtype=torch.float16), torch.full((10,), -99.0)
    tickets, counter = torch.zeros(6, dtype=torch.int32), torch.zeros(1, dtype=torch.int32)
    scatter[(6,)](values, keys, sums, halves, peaks, tickets, counter, BLOCK=512)
    assert torch.equal(sums, torch.zeros(10).index_add(0, keys, values))
    assert torch.equal(halves.float(), values.view(6, 512).sum(0))
    assert peaks.tolist() == [values[keys == key].max() for key in range(10)]
    assert sorted(tickets.tolist()) == list(range(6))


@triton.jit
def add_under_lock(rows, total, lock, BLOCK: tl.constexpr, RELEASE: tl.constexpr):
    at = tl.arange(0, BLOCK)
    row = tl.load(rows + tl.program_id(0) * BLOCK + at)
    while tl.atomic_cas(lock, 0, 1) == 1:
        pass
    tl.store(total + at, tl.load(total + at) + row)
    tl.debug_barrier()
    tl.atomic_xchg(lock, 0, sem=RELEASE)


def test_a_lock_orders_ctas_only_if_it_is_released():
    rows, total, lock = torch.randint(1, 9, (12, 256)), torch.zeros(256).long(), torch.zeros(1).int()
    add_under_lock[(12,)](rows, total, lock, BLOCK=256, RELEASE="release")
    assert torch.equal(total, rows.sum(0))
    with pytest.raises(boxlift.KernelFault, match=r"(?s)race: .*global memory.*test_language\.py:\d+"):
        add_under_lock[(12,)](rows, total, lock, BLOCK=256, RELEASE="relaxed")


@triton.jit
def draw(words, normals, seed, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(words + at, tl.randint(seed, at))
    tl.store(normals + at, tl.randn(seed, at))


def philox(key, counter):
    """The first word of Philox-4x32-10 (Salmon et al., 2011)."""
    words, keys = [counter, 0, 0, 0], [key, 0]
    for _ in range(10):
        (high0, low0), (high1, low1) = (
            divmod(0xD2511F53 * words[0], 2**32),
            divmod(0xCD9E8D57 * words[2], 2**32),
        )
        words = [high1 ^ words[1] ^ keys[0], low1, high0 ^ words[3] ^ keys[1], low0]
        keys = [(keys[0] + 0x9E3779B9) % 2**32, (keys[1] + 0xBB67AE85) % 2**32]
    return words[0]


def test_random_numbers():
    words, normals = torch.empty(4096, dtype=torch.uint32), torch.empty(4096)
    draw[(16,)](words, normals, 77, BLOCK=256)
    assert words[::64].tolist() == [philox(77, at) for at in range(0, 4096, 64)]
    assert abs(normals.mean()) < 0.06
    assert abs(normals.std() - 1) < 0.06


@triton.jit(noinline=True)
def collatz_steps(start):
    steps = 0
    while start != 1:
        start = tl.where(start % 2 == 0, start // 2, 3 * start + 1)
        steps += 1
    return steps


@triton.jit
def special(source, target, steps, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    x = tl.load(source + at)
    tl.store(target + at, tl.sin(x * 1e6) + tl.erf(x) + libdevice.tanh(x) + libdevice.pow(tl.abs(x), x))
    tl.store(steps + tl.program_id(0), collatz_steps(tl.program_id(0) + 1))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_math_library_and_calls(dtype):
    x = torch.randn(9 * 128, dtype=dtype)
    y, steps = torch.empty_like(x), torch.empty(9, dtype=torch.int32)
    special[(9,)](x, y, steps, BLOCK=128)
    torch.testing.assert_close(y, (x * 1e6).sin() + x.erf() + x.tanh() + x.abs().pow(x))
    assert steps.tolist() == [0, 1, 7, 2, 5, 8, 16, 3, 19]


@triton.jit
def cast(source, target, BLOCK: tl.constexpr):
    at = tl.arange(0, BLOCK)
    tl.store(target + at, tl.load(source + at).to(target.dtype.element_ty))


@pytest.mark.parametrize(
    ("source", "target"),
    [
        (torch.float32, torch.float8_e4m3fn),
        (torch.float16, torch.float8_e5m2),
        (torch.float8_e4m3fn, torch.bfloat16),
        (torch.bfloat16, torch.int8),
        (torch.int64, torch.float16),
    ],
)
def test_casts(source, target):
    x = (20 * torch.randn(512)).to(source)
    y = torch.empty(512, dtype=target)
    cast[(1,)](x, y, BLOCK=512)
    assert torch.equal(y.double(), x.to(target).double())


@triton.jit(debug=True)
def talk(source):
    x = tl.load(source + tl.arange(0, 32))
    tl.device_assert(x < 100, "too large")
    tl.device_print("x", x)


def test_print_and_assert(capsys):
    talk[(1,)](torch.arange(32, dtype=torch.int32) * 3, num_warps=1)
    assert capsys.readouterr().out.splitlines()[5] == "pid (0, 0, 0) idx ( 5) x: 15"
    with pytest.raises(boxlift.KernelFault, match=r"(?s)too large.*threads 25-31 of CTA"):
        talk[(1,)](torch.arange(32, dtype=torch.int32) * 4, num_warps=1)


@triton.jit
def fill(target, step, BLOCK: tl.constexpr):
    tl.store(target + tl.program_id(0) * step + tl.arange(0, BLOCK), tl.program_id(0))


def test_a_missing_mask_and_overlapping_programs_are_reported_by_source_line():
    line = f"test_language.py:{fill.fn.__code__.co_firstlineno + 2}"
    with pytest.raises(boxlift.KernelFault, match=rf"(?s)out-of-bounds.*{line}.*CTA \(1, 0, 0\)"):
        fill[(2,)](torch.empty(250), 128, BLOCK=128)
    with pytest.raises(boxlift.KernelFault, match=rf"(?s)race.*{line}"):
        fill[(2,)](torch.empty(250), 112, BLOCK=128)


@triton.autotune([triton.Config({"BLOCK": size}) for size in (32, 512)], key=[])
@triton.jit
def through_table(table, pair, count, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    source = tl.load(table).to(tl.pointer_type(tl.float32))
    tl.store(pair[0] + at, tl.load(source + at, at < count) * pair[1], at < count)


def test_autotuning_tuples_and_pointer_tables():
    x, y = torch.randn(1000), torch.empty(1000)
    with boxlift.triton.on_emulator(reachable=[x]) as launches:
        through_table[lambda meta: (triton.cdiv(1000, meta["BLOCK"]),)](
            torch.tensor([x.data_ptr()]), (y, 0.5), 1000
        )
    assert torch.equal(y, x / 2)
    assert [launch.grid[0] for launch in launches] == [32, 2, 2]
