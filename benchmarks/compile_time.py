"""Times the compiler, from a graph to cubins, in a warm process with cold caches. Needs no GPU.

Usage: compile_time.py [regular expression for workload names]. Exits with 1 if a target is missed.
"""

import gc
import os
import re
import resource
import statistics
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any
from unittest import mock

import exported
import inductor
import torch
import triton
from workloads import MEDIUM, MEMORY_BOUND, Workload

import boxlift
from boxlift.emulator import Counters
from boxlift.kernels import programs
from boxlift.lowering.ptxas import assemble
from boxlift.plan import layouts
from boxlift.pytorch import backend, compiler
from boxlift.runtime import EmulatorDriver

REPEATS = 5
MOST_OF_TRITON = 0.75
MOST_OF_INDUCTOR = 0.5
HELD_TO_INDUCTOR = ("multiply_transposed", "rotary_embedding", "layer_norm")
MOST_HIT_SECONDS = 0.010
MOST_GROWTH = 13
"""For ten times the ops. The slack is for caches and noise."""


def cpu_seconds() -> float:
    """ptxas is a child process, both ours and Triton's."""
    children = resource.getrusage(resource.RUSAGE_CHILDREN)
    return time.process_time() + children.ru_utime + children.ru_stime


@contextmanager
def timed(times: Counter[str], stage: str) -> Iterator[None]:
    start = cpu_seconds()
    yield
    times[stage] += cpu_seconds() - start


def forget_kernels() -> None:
    programs.program_for.cache_clear()
    layouts._lanes.cache_clear()


def ours(fn: Callable[..., Any], inputs: Sequence[torch.Tensor]) -> tuple[Counter[str], list[Any]]:
    """Seconds by stage. "aot" is PyTorch's own lowering of Dynamo's graph to ATen, which any backend pays."""
    times: Counter[str] = Counter()
    partition = compiler.partition

    def timed_partition(*args: Any, **kwargs: Any) -> Any:
        with timed(times, "plan"):
            return partition(*args, **kwargs)

    def timed_backend(*args: Any) -> Any:
        with timed(times, "aot"), mock.patch.object(compiler, "partition", timed_partition):
            compiled = backend(*args)
        times["aot"] -= times["plan"]

        @torch.compiler.disable
        def first_call(*values: Any) -> Any:
            with timed(times, "plan"):
                return compiled(*values)

        return first_call

    torch.compiler.reset()
    forget_kernels()
    with tempfile.TemporaryDirectory() as empty, mock.patch.dict(os.environ, BOXLIFT_CACHE_DIR=empty):
        with boxlift.record() as log, mock.patch.object(EmulatorDriver, "load", lambda *_: lambda _: None):
            torch.compile(fn, backend=timed_backend, fullgraph=True, dynamic=False)(*inputs)
        for launch in log.launches:
            forget_kernels()
            with timed(times, "hit"):
                programs.program_for(launch._plan.plan.kernel)
    times["hit"] /= len(log.launches)
    with timed(times, "ptxas"):
        for ptx in {launch.ptx for launch in log.launches}:
            assemble(ptx)
    return times, log.launches


def triton_alone(workload: Workload, inputs: Sequence[torch.Tensor], launches: Sequence[Any]) -> float:
    """From the exported kernels, already imported, to their cubins."""
    times: Counter[str] = Counter()
    compile_kernel = triton.runtime.JITFunction._do_compile

    def timed_compile(*args: Any) -> Any:
        with timed(times, "triton"):
            return compile_kernel(*args)

    with (
        tempfile.TemporaryDirectory() as empty,
        mock.patch.dict(os.environ, TRITON_CACHE_DIR=empty),
        mock.patch.object(triton.runtime.JITFunction, "_do_compile", timed_compile),
        mock.patch("boxlift.triton.driver.emulate", return_value=mock.Mock(counters=Counters())),
        boxlift.triton.on_emulator(),
    ):
        exported.replay(launches, exported.by_name(workload.fn, inputs), Path(empty))
    return times["triton"]


def inductor_and_triton(workload: Workload, inputs: Sequence[torch.Tensor], *, descriptors: bool) -> float:
    graphs = []

    def keep(module: torch.fx.GraphModule, examples: Sequence[torch.Tensor]) -> Any:
        graphs.append((module, list(examples)))
        return module.forward

    torch.compiler.reset()
    torch.compile(workload.fn, backend=keep, fullgraph=True, dynamic=False)(*inputs)
    times: Counter[str] = Counter()
    with (
        tempfile.TemporaryDirectory() as empty,
        mock.patch.dict(os.environ, TRITON_CACHE_DIR=empty, TORCHINDUCTOR_CACHE_DIR=empty),
        inductor.imagined_card(descriptors=descriptors),
        timed(times, "inductor"),
    ):
        if not inductor.to_cubins(*graphs[0]):
            sys.exit(f"Inductor made no kernel of {workload.name}")
    return times["inductor"]


def measure(workload: Workload) -> dict[str, float]:
    """The best of a few rounds, in each of which the compilers take turns."""
    inputs, rounds = workload.make(MEDIUM), []
    for _ in range(REPEATS):
        gc.collect()
        times, launches = ours(workload.fn, inputs)
        times["triton"] = triton_alone(workload, inputs, launches)
        if workload.name in HELD_TO_INDUCTOR:
            times["inductor"] = inductor_and_triton(workload, inputs, descriptors=True)
            times["plain inductor"] = inductor_and_triton(workload, inputs, descriptors=False)
        rounds.append(times)
    return {stage: min(times[stage] for times in rounds) for stage in rounds[0]}


def chain(ops: int) -> Callable[..., torch.Tensor]:
    """No two stretches have the same constants, so no kernel is used twice."""

    def function(x: torch.Tensor, y: torch.Tensor) -> torch.Tensor:
        for step in range(ops // 4):
            x = (x * (1 + step / 1024) + y).abs() - step
        return x

    return function


def verdict(what: str, figure: float, most: float, unit: str = "x") -> bool:
    print(f"{what}: {figure:.2f}{unit}, target at most {most:g}{unit}{'' if figure <= most else '  MISSED'}")
    return figure <= most


def main(pattern: str = "") -> int:
    workloads = [each for each in MEMORY_BOUND if re.search(pattern, each.name)]
    measure(next(each for each in MEMORY_BOUND if each.name == "layer_norm"))
    gc.freeze()
    print(f"{'CPU milliseconds':24} to ATen  to PTX  ptxas  Triton  ratio  cache hit")
    from_aten, from_dynamo, against_inductor, hits = [], [], {}, []
    for workload in workloads:
        ms = {stage: 1000 * seconds for stage, seconds in measure(workload).items()}
        own = ms["plan"] + ms["ptxas"]
        from_aten.append(own / ms["triton"])
        from_dynamo.append((ms["aot"] + own) / ms["triton"])
        hits.append(ms["hit"])
        if "inductor" in ms:
            against_inductor[workload.name] = ms["aot"] + own, ms["inductor"], ms["plain inductor"]
        print(
            f"{workload.name:24} {ms['aot']:7.0f} {ms['plan']:7.0f} {ms['ptxas']:6.0f} {ms['triton']:7.0f} "
            f"{from_aten[-1]:6.2f} {ms['hit']:10.2f}",
            flush=True,
        )
    met = [verdict("From ATen, over Triton alone", statistics.geometric_mean(from_aten), MOST_OF_TRITON)]
    print(f"From Dynamo's graph, over Triton alone: {statistics.geometric_mean(from_dynamo):.2f}x")
    for name, (own, described, plain) in against_inductor.items():
        print(f"{name}, from Dynamo's graph: {own:.0f} ms")
        print(f"  over Inductor's default and Triton ({plain:.0f} ms): {own / plain:.2f}x")
        what = f"  over Inductor with descriptors and Triton ({described:.0f} ms)"
        met.append(verdict(what, own / described, MOST_OF_INDUCTOR))
    met.append(verdict("Slowest disk cache hit", max(hits), 1000 * MOST_HIT_SECONDS, " ms"))
    if not pattern:
        inputs = torch.randn(2, 1024, 1024).unbind()
        short, long = (ours(chain(ops), inputs)[0] for ops in (100, 1000))
        for stage, label in ("aot", "to ATen"), ("plan", "to PTX"), ("ptxas", "ptxas"):
            print(f"100 and 1,000 ops, {label}: {1000 * short[stage]:.0f} and {1000 * long[stage]:.0f} ms")
        growth = (long["plan"] + long["ptxas"]) / (short["plan"] + short["ptxas"])
        met.append(verdict("Ten times the ops, from ATen", growth, MOST_GROWTH))
    return int(not all(met))


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
