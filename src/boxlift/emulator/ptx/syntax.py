"""The syntax tree of a PTX module."""

from __future__ import annotations

import re
from dataclasses import dataclass, field
from typing import NamedTuple

from boxlift.emulator.ptx.types import Type


class Name(NamedTuple):
    """A register, variable, label or function; `!name` and `name+offset` included."""

    text: str
    negated: bool = False
    offset: int = 0
    generic: bool = False
    mask: int = 0
    """In an initializer: the byte of the address that is meant, as in `0xFF00(name)`."""


class Number(NamedTuple):
    """`float_bytes` is set when `value` is the bit pattern of a float, as in `0f3F800000`."""

    value: int | float
    float_bytes: int = 0


class Group(NamedTuple):
    """Operands in braces or parentheses, or on both sides of `|`."""

    bracket: str
    items: tuple[Operand, ...]


class Address(NamedTuple):
    base: Name | None
    offset: int
    coordinates: tuple[Operand, ...] = ()


Operand = Name | Number | Group | Address


class SourceLine(NamedTuple):
    """A `.loc` directive."""

    file: int
    line: int
    column: int
    inlined_at: SourceLine | None


@dataclass(eq=False)
class Variable:
    name: str
    space: str
    type: Type
    bytes: int
    alignment: int
    line: int
    extern: bool = False
    initializer: tuple[Operand, ...] = ()


_NUMBERED = re.compile(r"(.*?)(0|[1-9]\d{0,9})")


@dataclass(eq=False)
class Scope:
    """The names that one pair of braces declares."""

    parent: Scope | None
    registers: dict[str, Type] = field(default_factory=dict)
    register_ranges: dict[str, tuple[int, Type]] = field(default_factory=dict)
    variables: dict[str, Variable] = field(default_factory=dict)
    labels: dict[str, int] = field(default_factory=dict)
    branch_tables: dict[str, tuple[str, ...]] = field(default_factory=dict)

    def chain(self) -> list[Scope]:
        return [self, *self.parent.chain()] if self.parent else [self]

    def register_type(self, name: str) -> Type | None:
        if name in self.registers:
            return self.registers[name]
        if self.register_ranges and (numbered := _NUMBERED.fullmatch(name)):
            count, declared = self.register_ranges.get(numbered[1], (0, None))
            if int(numbered[2]) < count:
                return declared
        return None


class Instruction(NamedTuple):
    opcode: str
    operands: tuple[Operand, ...]
    guard: Name | None
    scope: Scope
    line: int
    source: SourceLine | None
    text: str


@dataclass(eq=False)
class Function:
    name: str
    is_entry: bool
    line: int
    parameters: list[Variable]
    results: list[Variable]
    directives: dict[str, tuple[int, ...]]
    variables: list[Variable] = field(default_factory=list)
    """Of all its scopes."""
    body: list[Instruction] | None = None
    """None for a function that is only declared."""


@dataclass(eq=False)
class Unit:
    """A whole PTX file."""

    version: tuple[int, int] = (0, 0)
    target: str = ""
    scope: Scope = field(default_factory=lambda: Scope(None))
    functions: dict[str, Function] = field(default_factory=dict)
    files: dict[int, str] = field(default_factory=dict)
