"""Retells the checker's report for someone who wrote Python, not PTX."""

import linecache
import re
from collections.abc import Sequence

from boxlift.errors import KernelFault

_PLACE = re.compile(r"^  --> (?P<file>.+):(?P<line>\d+):\d+ \(PTX line \d+\)$", re.MULTILINE)
_ARGUMENT = re.compile(r"(?<=of )argument (\d+)")
_FUNCTIONS = {
    "bar.sync": "sync_threads",
    "CTA barrier": "sync_threads",
    "cluster barrier": "sync_cluster",
    "cp.async.bulk.commit_group": "tma.commit_stores",
    "cp.async.bulk.wait_group": "tma.wait_stores",
    "expect_tx": "arrive_expecting",
    "fence.mbarrier_init": "mbarrier.fence_init",
    "fence.proxy.async": "tma.fence",
    "wgmma.wait_group": "wgmma.wait",
}


def with_python(fault: KernelFault, owners: Sequence[str]) -> KernelFault:
    """Quotes each line that the report names, and says which function gives each instruction in its fix.

    `owners` has the name of the Python parameter behind each of the PTX kernel's.
    """

    def quoted(place: re.Match[str]) -> str:
        source = linecache.getline(place["file"], int(place["line"])).strip()
        return f"{place[0]}\n      {source}" if source else place[0]

    fix = fault.report.rpartition("  fix: ")[2]
    glossary = [
        f"{instruction} is `{name}`" for instruction, name in _FUNCTIONS.items() if instruction in fix
    ]
    note = [f"  in Python: {', '.join(glossary)}"] if glossary else []
    report = _ARGUMENT.sub(lambda found: f"`{owners[int(found[1])]}`", fault.report)
    return KernelFault(fault.kind, "\n".join([_PLACE.sub(quoted, report), *note]))
