"""Counts what the generated kernels do, beside the same plans compiled by Triton. Needs no GPU.

These are stand-ins for time, not timings. Registers come from ptxas, and the rest from the emulator.
Usage: kernels.py [regular expression for workload names]. Exits with 1 if a target is missed.
"""

import math
import re
import sys
import tempfile
from collections.abc import Iterator, Sequence
from dataclasses import astuple, dataclass
from pathlib import Path
from typing import Any

import exported
import torch
from torch.utils._pytree import tree_leaves
from workloads import HARD, LARGE, MEDIUM, MEMORY_BOUND, SMALL, Workload

import boxlift
from boxlift.emulator import Counters
from boxlift.hopper import limits, occupancy
from boxlift.lowering.ptxas import assemble
from boxlift.plan.launches import loading_bytes
from boxlift.plan.sections import Mode
from boxlift.plan.tile_search import BYTES_IN_FLIGHT

MOST_INSTRUCTIONS_A_BYTE = 0.2
MOST_BANK_PASSES = 1.1
MOST_TRAFFIC = 1.15
MOST_TRAFFIC_WITH_BROADCASTS = 2.1
"""Every block reads a broadcast operand again, though mostly from a cache."""
LEAST_BLOCK_BYTES = 2048


@dataclass(frozen=True)
class Counted:
    needed_bytes: int
    ours: Counters
    tritons: Counters
    broadcasts: bool


def total(launches: Sequence[Any]) -> Counters:
    return Counters(*map(sum, zip(*(astuple(launch.counters) for launch in launches), strict=True)))


def count(workload: Workload) -> Counted:
    inputs = workload.make(MEDIUM)
    torch.compiler.reset()
    with boxlift.record() as log:
        outputs = torch.compile(workload.fn, backend="boxlift", fullgraph=True, dynamic=False)(*inputs)
    torch.testing.assert_close(outputs, workload.fn(*inputs), rtol=2e-2, atol=2e-2)
    with tempfile.TemporaryDirectory() as folder, boxlift.triton.on_emulator() as replayed:
        exported.replay(log.launches, exported.by_name(workload.fn, inputs), Path(folder))
    needed = sum(tensor.nbytes for tensor in tree_leaves([inputs, outputs]))
    broadcasts = len({tensor.numel() for tensor in inputs}) > 1
    return Counted(needed, total(log.launches), total(replayed), broadcasts)


def planned(workload: Workload, scale: int) -> list[Any]:
    with torch.device("meta"):
        inputs = workload.make(scale)
    return boxlift.explain(workload.fn, *inputs).launches


def resident_blocks(launch: Any) -> tuple[int, int, int]:
    """Blocks on the chip at once, a thread's registers, and its spilled bytes."""
    (kernel,) = assemble(launch.ptx).kernels.values()
    threads = math.prod(launch.block)
    registers = kernel.registers + -kernel.registers % occupancy.REGISTER_STEP
    by_registers = limits.H100_SMS * (occupancy.MULTIPROCESSOR_REGISTERS // (registers * threads))
    by_the_rest = occupancy.resident_ctas(threads, launch.shared + kernel.shared_bytes)
    return min(by_registers, by_the_rest, math.prod(launch.grid)), kernel.registers, kernel.spill_store_bytes


def misses(counted: Counted) -> Iterator[str]:
    ours, theirs, needed = counted.ours, counted.tritons, counted.needed_bytes
    most_traffic = MOST_TRAFFIC_WITH_BROADCASTS if counted.broadcasts else MOST_TRAFFIC
    failed = {
        "instructions": ours.warp_instructions > MOST_INSTRUCTIONS_A_BYTE * needed,
        "traffic": ours.global_bytes > most_traffic * needed,
        "bank conflicts": ours.shared_passes > MOST_BANK_PASSES * ours.shared_ideal_passes,
        "Triton's instructions": ours.warp_instructions > theirs.warp_instructions,
        "Triton's traffic": ours.global_bytes > theirs.global_bytes,
        "Triton's bank passes": ours.shared_passes > theirs.shared_passes,
    }
    return (what for what, missed in failed.items() if missed)


def report(line: str, missed: Sequence[str]) -> bool:
    print(line + (f"  MISSED: {', '.join(missed)}" if missed else ""), flush=True)
    return not missed


def counters_row(workload: Workload) -> bool:
    counted = count(workload)
    ours, theirs, needed = counted.ours, counted.tritons, counted.needed_bytes
    row_bytes = limits.SHARED_BANKS * limits.BANK_BYTES
    return report(
        f"{workload.name:24} {ours.warp_instructions / needed:7.3f} {theirs.warp_instructions / needed:7.3f} "
        f"{ours.global_bytes / needed:7.3f} {theirs.global_bytes / needed:7.3f} "
        f"{ours.shared_passes * row_bytes / needed:7.2f} {theirs.shared_passes * row_bytes / needed:7.2f} "
        f"{ours.shared_passes / max(ours.shared_ideal_passes, 1) or 1:9.2f}",
        list(misses(counted)),
    )


def most_blocks(planned: Any, loaded: int) -> int:
    """How far a small tensor can usefully spread.

    A row that is held whole stays in one block. A transposing tile cannot shrink without bank conflicts, and
    a reduction that is not split saves a launch: for those it is enough that one round of loads does it all.
    """
    if planned.nest.resident:
        return min(
            math.prod(planned.nest.shape[a] for a in planned.section.block_axes), loaded // LEAST_BLOCK_BYTES
        )
    is_coarse = planned.section.mode is Mode.LOOP or any(access.crosswise for access in planned.accesses)
    return loaded // (BYTES_IN_FLIGHT if is_coarse else LEAST_BLOCK_BYTES)


def occupancy_row(workload: Workload) -> bool:
    """The first launch is the one that reads the inputs. A second only folds a few partial results."""
    (large, *later), small = planned(workload, LARGE), planned(workload, SMALL)[0]
    blocks, registers, spilled = resident_blocks(large)
    in_flight = blocks * min(map(loading_bytes, large._plan.plan.nests)) / limits.H100_SMS
    (nest,) = small._plan.plan.nests
    loaded = sum(access.view.bytes for access in nest.accesses if access.streamed and not access.is_store)
    enough = min(limits.H100_SMS, most_blocks(nest, loaded))
    failed = {
        "spills": spilled or any(resident_blocks(launch)[2] for launch in later),
        "bytes in flight": in_flight < BYTES_IN_FLIGHT,
        "spread": small.grid[0] < enough,
    }
    return report(
        f"{workload.name:24} {large.block[0]:7} {registers:9} {large.shared / 1024:10.1f} "
        f"{blocks / limits.H100_SMS:11.1f} {in_flight / 1024:13.0f} "
        f"{loaded / 1024:10.0f} {small.grid[0]:7}",
        [what for what, missed in failed.items() if missed],
    )


def main(pattern: str = "") -> int:
    torch.manual_seed(0)
    workloads = [each for each in MEMORY_BOUND if re.search(pattern, each.name)]
    print(f"{'For each byte needed':24}    instructions    global bytes    shared bytes conflicts")
    print(f"{'':24}" + "    ours  Triton" * 3)
    met = [counters_row(workload) for workload in workloads]
    print("Known misses, which do not fail the run:")
    for workload in HARD:
        if re.search(pattern, workload.name):
            counters_row(workload)
    print(f"\n{'':24} {'large tensors':<54} small tensors")
    print(f"{'':24} threads registers shared KiB blocks an SM KiB in flight KiB loaded  blocks")
    met += [occupancy_row(workload) for workload in workloads]
    return int(not all(met))


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
