"""CUDA C++, compiled by nvcc. Any fault but the assertion would be a false alarm."""

import numpy as np
import pytest

import boxlift
from emulator.harness import aligned
from emulator.nvcc import compiled_kernels


def test_calls_structs_tables_printf_and_assert(capsys):
    numbers, out = np.arange(64, dtype=np.uint64) ** 9, np.zeros(64, np.int32)
    launch = {"entry": "scalar_code", "grid": 2, "block": 32, "args": [numbers, out]}
    boxlift.emulate(compiled_kernels(), **launch)
    texts = [str(number).lstrip("0") for number in numbers.tolist()]
    sums = [sum(map(int, text)) for text in texts]
    assert out.tolist() == [sums[i] * 10 ** (len(texts[i]) % 4) + (i**9 - i) % 7 for i in range(64)]
    assert capsys.readouterr().out == f"{sums[33]:5.1f}|{len(texts[33]):<3}|{33**9:x}|text|z\n"
    numbers[40] = 13
    with pytest.raises(boxlift.KernelFault, match=r"(?s)trap: .*in\[i\] != 13.*thread 8 of CTA \(1, 0, 0\)"):
        boxlift.emulate(compiled_kernels(), **launch)


def test_the_last_cta_sums_the_partial_sums():
    values, partial = np.arange(20 * 128, dtype=np.int32), np.zeros(21, np.int32)
    boxlift.emulate(
        compiled_kernels(), entry="total", grid=20, block=128, args=[values, partial, np.zeros(1, np.uint32)]
    )
    assert partial[0] == values.sum()


@pytest.mark.parametrize("check", [True, False])
def test_a_multicast_pipeline(check):
    values, out = (
        aligned(np.arange(7 * 64, dtype=np.int32).reshape(7, 64)),
        aligned(np.zeros((2, 7, 64), np.int32)),
    )
    boxlift.emulate(
        compiled_kernels(), entry="pipeline", grid=2, block=96, args=[values, out, np.int32(7)], check=check
    )
    assert out.tolist() == [(values[:, ::-1] + rank).tolist() for rank in (0, 1)]
