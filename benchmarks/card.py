"""Times every workload on an sm_90 card, beside eager PyTorch (cuBLAS for products), Inductor and a copy.

Usage: card.py RESULTS.json [regular expression for workload names]. Every result is checked before it is
timed. Exits with 1 if a target is missed, a result is wrong, or the time limit cuts the list short.
"""

import faulthandler
import json
import os
import re
import sys
import tempfile
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict, dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch.nn import functional
from torch.utils._pytree import tree_leaves
from workloads import INDUCTOR_WITH_DESCRIPTORS, LARGE, WORKLOADS, Workload, bf16

import boxlift
from boxlift.hopper.limits import COMPUTE_CAPABILITY
from boxlift.pytorch import backend
from boxlift.pytorch.stopwatch import CudaStopwatch, Stopwatch

LIMIT_SECONDS = 7 * 60
"""No workload starts after this."""
HANG_SECONDS = 7 * 60 + 45
"""The process ends then with a traceback, even from inside a kernel that never returns."""
TUNED = "boxlift tuned"
SHARE_OF_COPY = {"pointwise": 0.95, "reduction": 0.9}

Compiler = Callable[[Workload], Callable[..., Any]]


def with_boxlift(workload: Workload, **options: bool) -> Callable[..., Any]:
    """Products are forced onto boxlift's kernel, which would otherwise give way to a faster cuBLAS."""
    forced = {"use_tensor_descriptor": True} if workload.kind == "matmul" else {}
    return torch.compile(workload.fn, backend=backend, dynamic=False, options=options | forced)


def with_inductor(workload: Workload, options: Mapping[str, Any] | None = None) -> Callable[..., Any]:
    return torch.compile(workload.fn, dynamic=False, options=dict(options or {}))


CONTENDERS: dict[str, Compiler] = {
    "boxlift": with_boxlift,
    TUNED: partial(with_boxlift, autotune=True),
    "eager": lambda workload: workload.fn,
    "Inductor": with_inductor,
    # Without aligned inputs it describes none of them, and without the tilings few that are strided.
    "Inductor TMA": partial(with_inductor, options=INDUCTOR_WITH_DESCRIPTORS),
}


@dataclass(frozen=True)
class Case:
    workload: Workload
    scale: int
    times_cublas: float = 1.0


def headline_products() -> list[Case]:
    def square(size: int) -> tuple[torch.Tensor, ...]:
        return bf16(size, size), bf16(size, size).T

    def layer(size: int) -> tuple[torch.Tensor, ...]:
        return bf16(size, size), bf16(size, size) * size**-0.5, bf16(size)

    gelu = Workload(
        "linear_gelu_4096", "matmul", lambda *inputs: functional.gelu(functional.linear(*inputs)), layer
    )
    squares = (
        Case(Workload(f"matmul_{size}", "matmul", lambda a, b: a @ b, square), size) for size in (4096, 8192)
    )
    return [*squares, Case(gelu, 4096, times_cublas=1.1)]


@dataclass
class Row:
    name: str
    kind: str
    bytes: int
    """Of the inputs and the outputs, each counted once."""
    seconds: dict[str, float] = field(default_factory=dict)
    failures: dict[str, str] = field(default_factory=dict)
    missed: list[str] = field(default_factory=list)


def require_close(found: Any, eager: Any, exact: Any) -> None:
    """About as close to the float64 result as eager is."""
    for mine, rounded, wide in zip(*map(tree_leaves, (found, eager, exact)), strict=True):
        if (mine.dtype, mine.shape) != (rounded.dtype, rounded.shape):
            raise ValueError(f"a result is {mine.dtype} {tuple(mine.shape)}")
        error, allowed = (mine != rounded).sum(), 0
        if mine.is_floating_point():
            slack = torch.finfo(mine.dtype).eps * (64 if mine.element_size() > 2 else 1) * wide.abs().max()
            error, allowed = (
                (mine - wide.double()).abs().max(),
                2 * (rounded - wide.double()).abs().max() + slack,
            )
        if not error <= allowed:
            raise ValueError(f"a result is off by {float(error):.3g}")


def measure(
    case: Case, device: torch.device, stopwatch: Stopwatch, contenders: Mapping[str, Compiler]
) -> Row:
    workload = case.workload
    torch.manual_seed(0)
    with device:
        inputs = workload.make(case.scale)
    eager = workload.fn(*inputs)
    exact = workload.fn(*(tensor.double() if tensor.is_floating_point() else tensor for tensor in inputs))
    row = Row(workload.name, workload.kind, sum(tensor.nbytes for tensor in tree_leaves((inputs, eager))))
    if workload.kind != "matmul":
        source, target = torch.empty(
            2, row.bytes // 2 // 256 * 256, dtype=torch.uint8, device=device
        ).random_()
        row.seconds["copy"] = stopwatch.seconds(lambda: target.copy_(source))
    for name, compiler in contenders.items():
        torch.compiler.reset()
        try:
            function = compiler(workload)
            with boxlift.record() as log:
                require_close(function(*inputs), eager, exact)
            if log.fallbacks:
                raise ValueError(f"left to PyTorch: {log.fallbacks[0].reason}")
            row.seconds[name] = stopwatch.seconds(partial(function, *inputs))
        except Exception as error:  # One contender's failure is a result, and the others still count.
            row.failures[name] = f"{type(error).__name__}: {error}".splitlines()[0]
    row.missed = missed_targets(row, case)
    return row


def missed_targets(row: Row, case: Case) -> list[str]:
    """The targets are for boxlift without tuning."""
    if failed := [f"{name} failed" for name in row.failures if name.startswith("boxlift")]:
        return failed
    ours, missed = row.seconds["boxlift"], []
    rival, least = ("eager", case.times_cublas) if row.kind == "matmul" else ("copy", SHARE_OF_COPY[row.kind])
    if rival not in row.seconds or row.seconds[rival] / ours < least:
        missed.append(f"under {least} of {'cuBLAS' if row.kind == 'matmul' else 'a copy'}")
    inductors = [seconds for name, seconds in row.seconds.items() if name.startswith("Inductor")]
    if not inductors:
        missed.append("no Inductor to compare with")
    elif min(inductors) < ours:
        missed.append("slower than Inductor")
    return missed


def line(row: Row, columns: Sequence[str]) -> str:
    times = "".join(
        f"{row.seconds[name] * 1e6:15.1f}" if name in row.seconds else f"{'-':>15}" for name in columns
    )
    rival = row.seconds.get("eager" if row.kind == "matmul" else "copy")
    ratio = f"{rival / row.seconds['boxlift']:.2f}" if rival and "boxlift" in row.seconds else "-"
    failures = "".join(f"\n    {name}: {reason}" for name, reason in row.failures.items())
    return f"{row.name:26}{times}{ratio:>16}  {', '.join(row.missed)}".rstrip() + failures


def run(
    cases: Sequence[Case],
    device: torch.device,
    stopwatch: Stopwatch,
    results: Path,
    contenders: Mapping[str, Compiler] = CONTENDERS,
    now: Callable[[], float] = time.monotonic,
) -> bool:
    """Prints each row and saves all so far, so that an interrupted run loses nothing. True if all is well."""
    columns, start = [*contenders, "copy"], now()
    report: dict[str, Any] = {
        "device": stopwatch.model,
        "torch": torch.__version__,
        "rows": [],
        "skipped": [],
    }
    print(f"{'µs on ' + stopwatch.model:26.26}{''.join(f'{name:>15}' for name in columns)}  x copy, cuBLAS")
    untuned = {name: compiler for name, compiler in contenders.items() if name != TUNED}
    for done, case in enumerate(cases):
        if (spent := now() - start) > LIMIT_SECONDS:
            report["skipped"].append(case.workload.name)
            print(f"{case.workload.name:26}  skipped: out of time")
        else:
            # No target needs the tuned column, so it gives way first. Products, which gain most, keep it.
            is_late = spent * len(cases) > LIMIT_SECONDS * done and case.workload.kind != "matmul"
            row = measure(case, device, stopwatch, untuned if done and is_late else contenders)
            report["rows"].append(asdict(row))
            print(line(row, columns), flush=True)
        results.write_text(json.dumps(report, indent=1), encoding="utf-8")
    return not report["skipped"] and not any(row["missed"] for row in report["rows"])


def main(results: str = "", pattern: str = "") -> int | str:
    cases = [*headline_products(), *(Case(workload, LARGE) for workload in WORKLOADS)]
    cases = [case for case in cases if re.search(pattern, case.workload.name)]
    if not results or not cases:
        return __doc__
    if not torch.cuda.is_available() or torch.cuda.get_device_capability(0) != COMPUTE_CAPABILITY:
        return "This needs an sm_90 card, such as the H100, as CUDA device 0."
    device = torch.device("cuda", 0)
    return not run(cases, device, CudaStopwatch(device), Path(results))


if __name__ == "__main__":
    faulthandler.dump_traceback_later(HANG_SECONDS, exit=True)
    # Timings that are stored from an earlier run would tune the column that is meant to be untuned.
    with tempfile.TemporaryDirectory() as cache:
        os.environ["BOXLIFT_CACHE_DIR"] = cache
        sys.exit(main(*sys.argv[1:3]))
