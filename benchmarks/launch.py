"""Times the host's share of one call of `a * b.T`, through the real CUDA path and a driver that does nothing.

What is timed is the function that the backend hands to PyTorch, with its output allocated beforehand.
Needs cc, and no GPU. Exits with 1 if a target is missed.
"""

import ctypes
import itertools
import statistics
import subprocess
import sys
import tempfile
import timeit
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any
from unittest import mock

import torch

from boxlift.pytorch import compiler, devices
from boxlift.runtime import CudaDriver

CALLS, ROUNDS = 200, 400
TARGETS = {"the same tensors": 3, "fresh addresses": 6}


def load_null_driver(folder: str) -> None:
    """The loader then finds it by its soname, ahead of any real one."""
    source, library = Path(__file__).with_name("null_driver.c"), Path(folder, "libcuda.so.1")
    subprocess.run(
        ["cc", "-O2", "-shared", "-fPIC", "-Wl,-soname,libcuda.so.1", "-o", library, source], check=True
    )
    ctypes.CDLL(str(library))


def compile_call(a: torch.Tensor, b: torch.Tensor) -> Callable[[list[Any]], Any]:
    # `int` stands in for torch's getter of the current stream: a C function too, which only a CUDA build has.
    driver, made = CudaDriver(0, partial(int, 0)), []

    def remembering(*arguments: Any, original: Any = compiler.boxed) -> Any:
        made.append(original(*arguments))
        return made[-1]

    with (
        mock.patch.object(devices, "driver_for", lambda *_: driver),
        mock.patch.object(compiler, "boxed", remembering),
    ):
        torch.compile(lambda a, b: a * b.T, backend="boxlift", options={"use_tensor_descriptor": True})(a, b)
    return made[0]


def main() -> int:
    sets = [[torch.empty(256, 256) for _ in "abc"] for _ in range(2)]
    call, one = compile_call(*sets[0][:2]), torch.ones(1)

    def calling(tensors: list[list[torch.Tensor]]) -> tuple[timeit.Timer, timeit.Timer]:
        """The call, and what the harness adds to it: the next inputs and the stand-in for the allocation."""
        inputs = itertools.cycle([each[:2] for each in tensors])
        outputs = itertools.cycle([each[2] for each in tensors])
        names = {"call": call, "inputs": inputs, "torch": torch, "allocate": lambda *_, **__: next(outputs)}
        setup = "torch.empty_strided = allocate"
        return (
            timeit.Timer("call([*next(inputs)])", setup, globals=names),
            timeit.Timer(
                "[*next(inputs)], torch.empty_strided((), (), dtype=0, device=0)", setup, globals=names
            ),
        )

    eager = timeit.Timer("add(one, one)", globals={"add": torch.add, "one": one})
    timers = [eager, *calling(sets[:1]), *calling(sets)]
    with mock.patch.object(torch, "empty_strided"):
        # Short rounds in turn, so that a busy machine slows all alike.
        rounds = [[timer.timeit(CALLS) / CALLS * 1e6 for timer in timers] for _ in range(ROUNDS)]
    add, *rest = map(statistics.median, zip(*rounds, strict=True))
    print(f"{'one call, three tensor maps':32}    µs  x torch.add  target")
    print(f"{'torch.add of one element':32} {add:5.2f}")
    missed = False
    for (name, target), whole, harness in zip(TARGETS.items(), rest[::2], rest[1::2], strict=True):
        ratio = (whole - harness) / add
        missed |= ratio > target
        print(f"{name:32} {whole - harness:5.2f} {ratio:12.1f} {target:7}{'  MISSED' * (ratio > target)}")
    return missed


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary:
        load_null_driver(temporary)
        sys.exit(main())
