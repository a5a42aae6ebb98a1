"""Counts what the generated kernels do, beside Inductor's default kernels and plain Triton ones.

These are stand-ins for time, not timings. Registers come from ptxas, and the rest from the emulator. Every
kernel's result is compared with eager's. A baseline gets, for each count, the best of its configurations.
"""

import math
from collections import defaultdict
from collections.abc import Iterable, Sequence
from statistics import geometric_mean
from typing import Any, NamedTuple

import inductor
import torch
from figures import Measured
from internals import H100, assemble, limits, occupancy
from torch.utils._pytree import tree_leaves
from triton_kernels import VARIANTS
from workloads import AWKWARD, LARGE, MEDIUM, MEMORY_BOUND, SMALL, Workload

import boxlift
from boxlift.pytorch import backend


class Counts(NamedTuple):
    instructions: float
    global_bytes: float
    shared_bytes: float


def total(launches: Sequence[Any]) -> Counts:
    counters = [launch.counters for launch in launches]
    return Counts(
        sum(each.warp_instructions for each in counters),
        sum(each.global_bytes for each in counters),
        sum(each.shared_passes for each in counters) * limits.SHARED_BANKS * limits.BANK_BYTES,
    )


def lowest(alternatives: Iterable[Counts]) -> Counts:
    return Counts(*map(min, zip(*alternatives, strict=True)))


def require_close(found: Any, expected: Any) -> None:
    """Inductor keeps intermediates in f32 where eager rounds them, which shows where a bf16 sum cancels."""
    for mine, eager in zip(tree_leaves(found), tree_leaves(expected), strict=True):
        largest = float(eager.abs().max()) if eager.is_floating_point() else 0
        torch.testing.assert_close(mine, eager, rtol=2e-2, atol=1e-2 * largest)


def boxlift_launches(workload: Workload, inputs: Sequence[torch.Tensor]) -> list[Any]:
    torch.compiler.reset()
    compiled = torch.compile(workload.fn, backend=backend, dynamic=False, options={"check": False})
    with boxlift.record() as log:
        require_close(compiled(*inputs), workload.fn(*inputs))
    if log.fallbacks:
        raise RuntimeError(f"part of {workload.name} would go uncounted:\n{log}")
    return log.launches


def inductor_counts(workload: Workload, inputs: Sequence[torch.Tensor]) -> Counts:
    best = []

    def launch_every_config(kernel: inductor.Kernel, arguments: Sequence[Any]) -> None:
        # A kernel may work in place, so each configuration starts from the same values.
        written = [arguments[position] for position in kernel.written]
        before = [tensor.clone() for tensor in written]
        with boxlift.triton.on_emulator(check=False) as launches:
            for config in kernel.configs:
                for tensor, values in zip(written, before, strict=True):
                    tensor.copy_(values)
                kernel.launch(config, arguments)
        best.append(lowest(total([launch]) for launch in launches))

    torch.compiler.reset()
    with inductor.fake_h100():
        outputs = inductor.run(*inductor.generate(workload.fn, inputs), launch_every_config)
    require_close(outputs, workload.fn(*inputs))
    return Counts(*map(sum, zip(*best, strict=True)))


def triton_counts(workload: Workload, inputs: Sequence[torch.Tensor]) -> Counts:
    with boxlift.triton.on_emulator(check=False) as launches:
        for variant in VARIANTS[workload.name](*inputs):
            variant.out.fill_(math.nan)
            variant.launch()
            require_close(variant.out, workload.fn(*inputs))
    return lowest(total([launch]) for launch in launches)


def count(workload: Workload) -> dict[str, float]:
    """By the name of the figure. Each count is divided by the bytes of the inputs and the outputs."""
    inputs = workload.make(MEDIUM)
    needed = sum(tensor.nbytes for tensor in tree_leaves([inputs, workload.fn(*inputs)]))
    launches = boxlift_launches(workload, inputs)
    ours, baselines = total(launches), {"inductor": inductor_counts(workload, inputs)}
    if workload.name in VARIANTS:
        baselines["triton"] = triton_counts(workload, inputs)
    row = {}
    for name in Counts._fields:
        row[name] = getattr(ours, name) / needed
        row |= {f"{who}_{name}": getattr(counts, name) / needed for who, counts in baselines.items()}
    ideal = sum(launch.counters.shared_ideal_passes for launch in launches)
    row["bank_conflicts"] = sum(launch.counters.shared_passes for launch in launches) / ideal if ideal else 1
    return row


def planned(workload: Workload, scale: int) -> tuple[Sequence[torch.Tensor], list[Any]]:
    with torch.device("meta"):
        inputs = workload.make(scale)
    return inputs, boxlift.explain(workload.fn, *inputs).launches


def residency(workload: Workload) -> dict[str, float]:
    """On large tensors. The first launch reads the inputs, and a second only reduces partial results."""
    inputs, launches = planned(workload, LARGE)
    kernels = [kernel for launch in launches for kernel in assemble(launch.ptx).kernels.values()]
    launch, kernel = launches[0], kernels[0]
    threads, blocks = math.prod(launch.block), math.prod(launch.grid)
    registers = threads * (kernel.registers + -kernel.registers % occupancy.REGISTER_STEP)
    resident = min(
        H100.multiprocessors * (occupancy.MULTIPROCESSOR_REGISTERS // registers),
        H100.resident_ctas(threads, launch.shared + kernel.shared_bytes),
        blocks,
    )
    # A block cannot have asked for more than its share of the inputs, nor for more than it has room for.
    by_tma = {access.method == "tma" for access in launch.accesses if access.role == "load"}
    room = launch.shared * (True in by_tma) + 4 * registers * (False in by_tma)
    block_bytes = min(sum(tensor.nbytes for tensor in inputs) / blocks, room)
    return {
        "registers": kernel.registers,
        "spilled_bytes": sum(each.spill_store_bytes for each in kernels),
        "kib_in_flight": resident * block_bytes / H100.multiprocessors / 1024,
    }


def spread(workload: Workload) -> dict[str, float]:
    """On small tensors, the SMs to which the widest launch gives a block."""
    _, launches = planned(workload, SMALL)
    grids = []

    def note_grids(kernel: inductor.Kernel, arguments: Sequence[Any]) -> None:
        grids.extend(kernel.grid(config, arguments) for config in kernel.configs)

    torch.compiler.reset()
    with inductor.fake_h100():
        inductor.run(*inductor.generate(workload.fn, workload.make(SMALL)), note_grids)
    ours = min(H100.multiprocessors, max(math.prod(launch.grid) for launch in launches))
    theirs = min(H100.multiprocessors, max(map(math.prod, grids)))
    return {"sms": ours, "inductor_sms": theirs, "sms_over_inductor": ours / theirs}


def measure() -> Measured:
    torch.manual_seed(0)
    measured: Measured = defaultdict(dict)
    for workload in MEMORY_BOUND + AWKWARD:
        for name, value in (count(workload) | residency(workload) | spread(workload)).items():
            measured[name][workload.name] = value
    for who in "inductor", "triton":
        for name in "instructions", "global_bytes":
            ratios = {
                case: measured[name][case] / theirs for case, theirs in measured[f"{who}_{name}"].items()
            }
            measured[f"{name}_over_{who}"] = ratios
    for name in [name for name in measured if "_over_" in name]:
        measured[name]["mean"] = geometric_mean(measured[name].values())
    return dict(measured)
