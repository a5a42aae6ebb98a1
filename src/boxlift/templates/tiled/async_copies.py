"""`cp.async`: a thread copies a vector from global to shared memory, with no registers in between."""

from boxlift import language as bl
from boxlift.language.assembly import inline_asm
from boxlift.target import limits


def start_copy(target: bl.Value, source: bl.Value, further: int, size: int, available: bl.Value) -> None:
    """Copies `size` bytes that lie `further` bytes past both addresses.

    Only `available` bytes from there on may be read. The rest of the vector is filled with zeros.
    """
    # PTX ISA, "cp.async": only a copy of 16 bytes can bypass the L1 cache.
    cache = "cg" if size == limits.MAX_ACCESS_BYTES else "ca"
    read_bytes = bl.minimum(bl.maximum(available, 0), size)
    inline_asm(
        f"cp.async.{cache}.shared.global [$0+{further}], [$1+{further}], {size}, $2;",
        [target.ssa, source.ssa, read_bytes.ssa],
    )


def wait_for_copies() -> None:
    """Waits for this thread's copies. Other threads see them after a barrier."""
    inline_asm("cp.async.wait_all;")
