"""Times the emulator, with the checker on, against Triton's interpreter on the same kernels.

Each measurement runs in a process of its own, since Triton picks the interpreter when it is imported.
Exits with 1 if a target is missed.
"""

import json
import os
import resource
import subprocess
import sys
import time
from contextlib import nullcontext

import torch
import triton
import triton.language as tl
from triton.tools.tensor_descriptor import TensorDescriptor

import boxlift

REPEATS = 3
MEMORY_LIMIT_MB = 1024
"""With the log of global accesses, which is small for these kernels."""
MOST_GROWTH = 13
"""For ten times the grid. The slack is for caches and noise."""


@triton.jit
def multiply_by_descriptors(a, b, out):
    row, column = tl.program_id(0) * 64, tl.program_id(1) * 64
    out.store([row, column], a.load([row, column]) * b.load([column, row]).T)


@triton.jit
def multiply_by_pointers(a, b, out, rows, columns):
    row = tl.program_id(0) * 64 + tl.arange(0, 64)[:, None]
    column = tl.program_id(1) * 64 + tl.arange(0, 64)[None, :]
    at = row * columns + column
    tl.store(out + at, tl.load(a + at) * tl.load(b + column * rows + row))


@triton.jit
def matmul_by_descriptors(a, b, out, depth):
    row, column = tl.program_id(0) * 128, tl.program_id(1) * 128
    total = tl.zeros((128, 128), tl.float32)
    for k in range(0, depth, 64):
        total = tl.dot(a.load([row, k]), b.load([k, column]), total)
    out.store([row, column], total.to(tl.float16))


@triton.jit
def matmul_by_pointers(a, b, out, size):
    row = tl.program_id(0) * 128 + tl.arange(0, 128)[:, None]
    column = tl.program_id(1) * 128 + tl.arange(0, 128)[None, :]
    total = tl.zeros((128, 128), tl.float32)
    for start in range(0, size, 64):
        k = start + tl.arange(0, 64)
        total = tl.dot(tl.load(a + row * size + k[None, :]), tl.load(b + k[:, None] * size + column), total)
    tl.store(out + row * size + column, total.to(tl.float16))


def multiply(scale, by_descriptors):
    """Returns the launch, and a test of its result."""
    rows, columns = 4096 * scale, 4096
    a, b, out = torch.randn(rows, columns), torch.randn(columns, rows), torch.zeros(rows, columns)
    kernel, args = multiply_by_pointers, [a, b, out, rows, columns]
    if by_descriptors:
        kernel, args = (
            multiply_by_descriptors,
            [TensorDescriptor.from_tensor(each, [64, 64]) for each in args[:3]],
        )
    return lambda: kernel[rows // 64, columns // 64](*args), lambda: torch.equal(out, a * b.T)


def matmul(scale, by_descriptors):
    a, b, out = (torch.randn(rows, 1024).half() for rows in (1024 * scale, 1024, 1024 * scale))
    kernel, args = matmul_by_pointers, [a, b, out]
    if by_descriptors:
        boxes = [128, 64], [64, 128], [128, 128]
        kernel, args = matmul_by_descriptors, list(map(TensorDescriptor.from_tensor, args, boxes))
    return (
        lambda: kernel[8 * scale, 8](*args, 1024, num_warps=8),
        lambda: torch.allclose(out.float(), a.float() @ b.float(), rtol=2e-3, atol=2e-2),
    )


# By name: the workload, whether it uses descriptors, and the least speed-up.
CASES = {
    "4096x4096 f32 a * b.T, descriptors": (multiply, True, 5),
    "4096x4096 f32 a * b.T, pointers": (multiply, False, 5),
    "1024^3 f16 matmul, descriptors": (matmul, True, 1.5),
    "1024^3 f16 matmul, pointers": (matmul, False, 1.5),
}


def seconds(launch, times=1):
    start = time.process_time()
    for _ in range(times):
        launch()
    return (time.process_time() - start) / times


def measure_here(name, scale):
    """Prints the seconds of a launch, or with a scale, how many times as long the large one takes.

    The first launch compiles, so the best of several is taken. A short launch finds a quiet moment more
    easily than a long one, so a large launch takes turns with as many small ones as do the same work.
    """
    workload, by_descriptors, _ = CASES[name]
    (launch, is_right), (small, _) = workload(scale, by_descriptors), workload(1, by_descriptors)
    before = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    with nullcontext() if triton.knobs.runtime.interpret else boxlift.triton.on_emulator():
        if scale == 1:
            result = min(seconds(launch) for _ in range(2 if triton.knobs.runtime.interpret else REPEATS))
        else:
            small()
            rounds = [(seconds(launch), seconds(small, scale)) for _ in range(2)]
            result = min(large for large, _ in rounds) / min(each for _, each in rounds)
    megabytes = (resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before) / 1024
    if not is_right():
        sys.exit(f"{name}: wrong result")
    print(json.dumps([result, megabytes]))


def measure(name, scale=1, *, interpret=False):
    threads = dict.fromkeys(("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS"), "1")
    environment = os.environ | threads | {"TRITON_INTERPRET": str(int(interpret))}
    command = [sys.executable, __file__, name, str(scale)]
    return json.loads(subprocess.run(command, env=environment, stdout=subprocess.PIPE, check=True).stdout)


def main():
    print(f"{'CPU seconds, one thread':36} interpreter  emulator  speed-up  target  10x grid  its memory")
    missed = False
    for name, (_, _, target) in CASES.items():
        (theirs, _), (ours, _), (growth, megabytes) = (
            measure(name, interpret=True),
            measure(name),
            measure(name, 10),
        )
        met = theirs / ours >= target and growth <= MOST_GROWTH and megabytes <= MEMORY_LIMIT_MB
        missed |= not met
        print(
            f"{name:36} {theirs:11.2f} {ours:9.2f} {theirs / ours:8.1f}x {target:6}x {growth:8.1f}x "
            f"{megabytes:8.0f} MB{'' if met else '  MISSED'}",
            flush=True,
        )
    return int(missed)


if __name__ == "__main__":
    sys.exit(measure_here(sys.argv[1], int(sys.argv[2])) if len(sys.argv) > 1 else main())
