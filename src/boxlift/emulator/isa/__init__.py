"""The instruction set. Each module registers the rules that decode one family of instructions."""

from boxlift.emulator.isa import (  # noqa: F401
    atomic,
    barrier,
    bits,
    bulk,
    compare,
    control,
    convert,
    floating,
    integer,
    matrix,
    mbarrier,
    memory,
    move,
    thread_copies,
    tiles,
    warp,
    wgmma,
    wmma,
)
from boxlift.emulator.isa.registry import find_rule

__all__ = ["find_rule"]
