"""Asks ptxas which config to start with, where a mod makes the planner's count of registers unsure."""

from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import TypeVar

from boxlift.core import toolkit
from boxlift.core.specialization import pinned
from boxlift.lowering.ptx.ptxas import assemble
from boxlift.runtime.disk_cache import DiskCache
from boxlift.templates.programs import program_for
from boxlift.templates.template import KernelPlan

Config = TypeVar("Config")


def least_spilling_first(configs: Sequence[Config], kernel: Callable[[Config], KernelPlan]) -> list[Config]:
    """The configs, led by the first that spills nothing, or else by the one that spills least.

    The others keep their order, since an autotuner may find that a longer step repays a few spills.
    """
    if len(configs) < 2 or toolkit.find_program("ptxas") is None:
        return list(configs)
    spilled: list[int] = []
    for config in configs:
        spilled.append(_spilled_bytes(pinned(kernel(config))))
        if not spilled[-1]:
            break
    best = spilled.index(min(spilled))
    return [configs[best], *configs[:best], *configs[best + 1 :]]


@lru_cache(maxsize=1024)
def _spilled_bytes(plan: KernelPlan) -> int:
    ptx, disk = program_for(plan).ptx, DiskCache.from_environment()
    key = f"spills\n{toolkit.find_program('ptxas')}\n{ptx}"
    if (entry := disk.read(key)) is None:
        entry = {"bytes": sum(each.spill_store_bytes for each in assemble(ptx).kernels.values())}
        disk.write(key, entry)
    return int(entry["bytes"])
