"""Integer and bit instructions against Python's unbounded integers."""

import itertools
import random

import numpy as np
import pytest

from emulator.harness import apply


def samples(kind, arity):
    """Edge values in every pairing, and random ones."""
    bits, generator = int(kind[1:]), random.Random(kind)
    edges = [
        0,
        1,
        2,
        7,
        bits - 1,
        bits,
        bits + 1,
        2 ** (bits - 1) - 1,
        2 ** (bits - 1),
        2**bits - 2,
        2**bits - 1,
    ]
    rows = [(*pair, generator.choice(edges))[:arity] for pair in itertools.product(edges, edges)]
    rows += [
        [generator.getrandbits(generator.choice([5, bits, bits])) for _ in range(arity)] for _ in range(135)
    ]
    columns = np.array(rows, f"u{bits // 8}").T
    return list(columns.view(f"i{bits // 8}") if kind[0] == "s" else columns)


def check(instruction, bits, operands, reference):
    found = apply(instruction, f"u{bits // 8}", *operands).tolist()
    rows = zip(*(operand.tolist() for operand in operands), strict=True)
    assert found == [reference(*row) % 2**bits for row in rows]


def quotient(a, b):
    return abs(a) // abs(b) * (1 if (a < 0) == (b < 0) else -1)


@pytest.mark.parametrize("kind", ["s16", "u32", "s32", "u64", "s64"])
def test_arithmetic(kind):
    bits = int(kind[1:])
    a, b, c = samples(kind, 3)
    divisor = np.where(b == 0, 3, b)
    check(f"mul.hi.{kind}", bits, [a, b], lambda a, b: a * b >> bits)
    check(f"mad.lo.{kind}", bits, [a, b, c], lambda a, b, c: a * b + c)
    check(f"div.{kind}", bits, [a, divisor], quotient)
    check(f"rem.{kind}", bits, [a, divisor], lambda a, b: a - b * quotient(a, b))
    check(f"max.{kind}", bits, [a, b], max)
    check(f"sad.{kind}", bits, [a, b, c], lambda a, b, c: c + abs(a - b))
    amounts = b.astype(np.uint32)
    check(f"shr.{kind}", bits, [a, amounts], lambda a, n: a >> min(n, bits))
    check(f"shl.b{bits}", bits, [a, amounts], lambda a, n: a << min(n, bits))
    if bits < 64:
        check(f"mul.wide.{kind}", 2 * bits, [a, b], lambda a, b: a * b)


def field(value, start, length, bits, signed):
    """The ISA's own description of bfe, bit by bit."""
    start, length = start & 255, length & 255
    sign = signed and length and value >> min(start + length - 1, bits - 1) & 1
    return sum(
        (value >> start + i & 1 if i < length and start + i < bits else sign) << i for i in range(bits)
    )


@pytest.mark.parametrize("kind", ["u32", "s32", "u64", "s64"])
def test_bit_fields(kind):
    bits = int(kind[1:])
    a, b, _ = samples(kind, 3)
    start, length = np.random.default_rng(0).integers(0, bits + 9, (2, len(a)), np.uint32)
    check(f"bfe.{kind}", bits, [a, start, length], lambda *row: field(*row, bits, kind[0] == "s"))
    check(f"bfind.{kind}", 32, [a], lambda a: max(a, ~a).bit_length() - 1)
    if kind[0] == "u":
        check(
            f"bfi.b{bits} $d, $a, $b, $c, 9;",
            bits,
            [a, b, start],
            lambda a, b, at: b & ~(511 << at) | (a & 511) << at,
        )
        check(f"clz.b{bits}", 32, [a], lambda a: bits - a.bit_length())
        check(f"popc.b{bits}", 32, [a], int.bit_count)
        check(f"brev.b{bits}", bits, [a], lambda a: int(f"{a:0{bits}b}"[::-1], 2))


def signed(value, bits):
    return (value + 2 ** (bits - 1)) % 2**bits - 2 ** (bits - 1)


def clamp(value, bits=32):
    return min(max(value, -(2 ** (bits - 1))), 2 ** (bits - 1) - 1)


def permuted(a, b, selector):
    data = (b << 32 | a).to_bytes(8, "little")
    nibbles = [selector >> 4 * index & 15 for index in range(4)]
    return int.from_bytes(
        [255 * (data[each & 7] > 127) if each & 8 else data[each] for each in nibbles], "little"
    )


@pytest.mark.parametrize(
    ("instruction", "arity", "reference"),
    [
        ("add.sat.s32", 2, lambda a, b: clamp(signed(a, 32) + signed(b, 32))),
        ("mul24.hi.s32", 2, lambda a, b: signed(a, 24) * signed(b, 24) >> 16),
        ("mad24.lo.u32", 3, lambda a, b, c: a % 2**24 * (b % 2**24) + c),
        ("add.u16x2", 2, lambda a, b: (a + b) % 2**16 | (a >> 16) + (b >> 16) << 16),
        ("min.relu.s32", 2, lambda a, b: max(min(signed(a, 32), signed(b, 32)), 0)),
        (
            "dp4a.s32.u32",
            3,
            lambda a, b, c: c + sum(signed(a >> i, 8) * (b >> i & 255) for i in (0, 8, 16, 24)),
        ),
        (
            "dp2a.hi.u32.s32",
            3,
            lambda a, b, c: c + a % 2**16 * signed(b >> 16, 8) + (a >> 16) * signed(b >> 24, 8),
        ),
        ("shf.l.wrap.b32", 3, lambda a, b, n: (b << 32 | a) << n % 32 >> 32),
        ("shf.r.clamp.b32", 3, lambda a, b, n: (b << 32 | a) >> min(n, 32)),
        ("lop3.b32 $d, $a, $b, $c, 0x1A;", 3, lambda a, b, c: (a & b | c) ^ a),
        ("lop3.and.b32 _|%p0, $a, $b, 0, 0xC0, 1; selp.b32 $d, 1, 0, %p0;", 2, lambda a, b: a & b != 0),
        ("mad.lo.u32 $d, $a, (1 << 4) | 010, -7 / 2 + ~0x3U * (2 + (1));", 1, lambda a: a * 24 - 15),
        (
            "vabsdiff4.u32.u32.u32.add",
            3,
            lambda a, b, c: c + sum(abs((a >> n & 255) - (b >> n & 255)) for n in (0, 8, 16, 24)),
        ),
        (
            "vabsdiff4.s32.s32.s32",
            3,
            lambda a, b, c: sum(
                abs((a >> n & 255 ^ 128) - (b >> n & 255 ^ 128)) << n for n in (0, 8, 16, 24)
            ),
        ),
        ("prmt.b32", 3, permuted),
        ("prmt.b32 $d, $a, $b, 0x7140;", 2, lambda a, b: permuted(a, b, 0x7140)),
        ("prmt.b32.f4e", 3, lambda a, b, c: (b << 32 | a) >> 8 * (c % 4)),
        ("prmt.b32.rc8", 3, lambda a, b, c: (a >> 8 * (c % 4) & 255) * 0x01010101),
        ("szext.clamp.s32", 2, lambda a, n: signed(a, min(n, 32)) if n else 0),
        ("bmsk.wrap.b32", 2, lambda start, n: 2 ** (n % 32) - 1 << start % 32),
        ("fns.b32 $d, $a, 3, 2;", 1, lambda a: [*(i for i in range(3, 32) if a >> i & 1), -1, -1][1]),
        ("cnot.b32", 1, lambda a: a == 0),
        ("slct.u32.s32", 3, lambda a, b, c: a if c < 2**31 else b),
        ("set.lo.u32.u32", 2, lambda a, b: -(a < b)),
        ("cvt.sat.s8.s32", 1, lambda a: clamp(signed(a, 32), 8)),
        ("cvt.s32.s8", 1, lambda a: signed(a, 8)),
        (
            "cvt.pack.sat.s16.s32",
            2,
            lambda a, b: clamp(signed(a, 32), 16) << 16 | clamp(signed(b, 32), 16) % 2**16,
        ),
        ("{ .reg .b16 x; mov.b32 {_, x}, $a; mov.b32 $d, {x, 5}; }", 1, lambda a: a >> 16 | 5 << 16),
        (
            "setp.ne.u32 %p0, $c, 0; setp.lt.and.u32 %p1|%p2, $a, $b, !%p0; selp.u32 $d, 2, 0, %p1; "
            "@%p2 add.u32 $d, $d, 1;",
            3,
            lambda a, b, c: 0 if c else 1 + (a < b),
        ),
    ],
)
def test_word_instructions(instruction, arity, reference):
    check(instruction, 32, samples("u32", arity), reference)


@pytest.mark.parametrize(
    ("steps", "reference"),
    [
        ("add.cc.u32 %r8, %r4, %r6; addc.u32 %r9, %r5, %r7;", lambda a, b: a + b),
        ("sub.cc.u32 %r8, %r4, %r6; subc.u32 %r9, %r5, %r7;", lambda a, b: a - b),
        (
            "mad.lo.cc.u32 %r8, %r4, %r5, %r6; madc.hi.u32 %r9, %r4, %r5, %r7;",
            lambda a, b: a % 2**32 * (a >> 32) + b,
        ),
    ],
)
def test_carries(steps, reference):
    text = f"mov.b64 {{%r4, %r5}}, $a; mov.b64 {{%r6, %r7}}, $b; {steps} mov.b64 $d, {{%r8, %r9}};"
    check(text, 64, samples("u64", 2), reference)
