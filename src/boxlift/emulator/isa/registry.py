"""The table from an opcode to the rule that decodes it."""

from collections.abc import Callable
from functools import lru_cache

from boxlift.emulator.decoder import Decoder
from boxlift.emulator.ptx.types import FLOAT_TYPES

Rule = Callable[[Decoder], None]
_RULES: dict[tuple[str, bool], Rule] = {}


def rule(*names: str, floating: bool | None = None) -> Callable[[Rule], Rule]:
    """Registers a rule for opcodes that start with these names: for float types, the others, or both."""

    def register(function: Rule) -> Rule:
        for name in names:
            for is_float in (False, True) if floating is None else (floating,):
                _RULES[name, is_float] = function
        return function

    return register


@lru_cache(maxsize=4096)
def find_rule(opcode: str) -> tuple[Rule | None, tuple[str, ...]]:
    """The rule with the longest name, and the modifiers that follow that name."""
    parts = opcode.split(".")
    is_float = any(part in FLOAT_TYPES for part in parts)
    for length in range(min(len(parts), 6), 0, -1):
        if found := _RULES.get((".".join(parts[:length]), is_float)):
            return found, tuple(parts[length:])
    return None, ()


def mnemonic(decoder: Decoder) -> str:
    return decoder.instruction.opcode.partition(".")[0]
