"""wmma, against NumPy's products."""

import ml_dtypes
import numpy as np
import pytest

from boxlift import KernelFault
from emulator.harness import aligned, registers, run

DTYPES = {
    "f16": np.float16,
    "bf16": ml_dtypes.bfloat16,
    "tf32": np.float32,
    "f32": np.float32,
    "f64": np.float64,
    "s8": np.int8,
    "s32": np.int32,
}
STRIDE = 48


@pytest.mark.parametrize(
    ("shape", "factor", "result", "layouts"),
    [
        ((16, 16, 16), "f16", "f32", "row col row"),
        ((32, 8, 16), "f16", "f16", "col row col"),
        ((8, 32, 16), "bf16", "f32", "row row col"),
        ((16, 16, 8), "tf32", "f32", "col col row"),
        ((8, 32, 16), "s8", "s32", "col row row"),
        ((8, 8, 4), "f64", "f64", "row col row"),
    ],
)
def test_products(shape, factor, result, layouts):
    (m, n, k), name, layouts = shape, "m{}n{}k{}".format(*shape), layouts.split()
    random, kinds = np.random.default_rng(0), (factor, factor, result)
    arrays = [aligned(random.integers(-3, 4, (32, STRIDE)).astype(DTYPES[kind])) for kind in kinds]
    a, b, c = (
        (array if layout == "row" else array.T)[:rows, :columns]
        for array, layout, (rows, columns) in zip(arrays, layouts, [(m, k), (k, n), (m, n)], strict=True)
    )
    expected = a.astype(float) @ b.astype(float) + c
    held = [
        registers(8 * index, max(each.nbytes // 128, 8 * (index < 2 and factor == "f16")))
        for index, each in enumerate((a, b, c))
    ]
    if factor == "f64":
        held = ["{%d0}", "{%d1}", "{%d2, %d3}"]
    types = [result, result] if factor == "f16" else [result, factor, factor, result]
    body = [
        f"wmma.load.{matrix}.sync.aligned.{layouts[index]}.{name}.{kinds[index]} "
        f"{held[index]}, [%a{index}], {STRIDE};"
        for index, matrix in enumerate("abc")
    ]
    body += [
        f"wmma.mma.sync.aligned.{layouts[0]}.{layouts[1]}.{name}.{'.'.join(types)} "
        f"{held[2]}, {', '.join(held)};",
        f"wmma.store.d.sync.aligned.{layouts[2]}.{name}.global.{result} [%a2], {held[2]}, {STRIDE};",
    ]
    run("\n".join(body), *arrays)
    np.testing.assert_array_equal(c, expected)


def test_nibbles():
    a, b = np.random.default_rng(0).integers(-8, 8, (2, 8, 32))
    pairs = [aligned((each[:, ::2] & 15 | each[:, 1::2] << 4).astype(np.uint8)) for each in (a, b)]
    out = aligned(np.zeros((8, 8), np.int32))
    body = """wmma.load.a.sync.aligned.row.m8n8k32.s4 {%r0}, [%a0];
        wmma.load.b.sync.aligned.col.m8n8k32.s4 {%r1}, [%a1]; mov.b32 %r2, 0;
        wmma.mma.sync.aligned.row.col.m8n8k32.s32.s4.s4.s32 {%r2, %r3}, {%r0}, {%r1}, {%r2, %r2};
        wmma.store.d.sync.aligned.row.m8n8k32.s32 [%a2], {%r2, %r3};"""
    run(body, *pairs, out)
    np.testing.assert_array_equal(out, a @ b.T)


def test_a_warp_may_read_what_it_has_stored_but_not_what_another_has():
    body = f"""{" ".join(f"mov.b32 %r{index}, 1;" for index in range(8))}
        shr.u32 %r8, %t, 5; mad.lo.u32 %r8, %r8, 1024, %s;
        wmma.store.d.sync.aligned.row.m16n16k16.shared.s32 [%r8], {registers(0, 8)}, 16;
        xor.b32 %r8, %r8, OTHER; ld.shared.u32 %r0, [%r8];"""
    run(body.replace("OTHER", "0"), block=64)
    with pytest.raises(KernelFault, match="race"):
        run(body.replace("OTHER", "3072"), block=64)
    with pytest.raises(KernelFault, match=r"misaligned: .* stride"):
        run(body.replace("OTHER", "0").replace(", 16;", ", 17;"))
