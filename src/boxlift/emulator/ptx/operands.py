"""Parses the operand list of one instruction, or the initializer of a variable."""

import re
from functools import lru_cache

from boxlift.emulator.ptx.syntax import Address, Group, Name, Number, Operand

IDENTIFIER = r"[A-Za-z_$%][\w$]*"
MAX_BRACKET_DEPTH = 8

_PUNCTUATION = re.compile(r"([,{}\[\]()|])")
_NAME = re.compile(rf"(!?)\s*({IDENTIFIER}(?:\.\w+)?)\s*(?:\+\s*(\S.*)|(-.*))?", re.DOTALL)
_INTEGER = re.compile(r"([+-]?)\s*(0[xX][\da-fA-F]{1,32}|0[bB][01]{1,64}|\d{1,24})U?")
_FLOAT_BITS = re.compile(r"(-?)0(?:[fF]([\da-fA-F]{8})|[dD]([\da-fA-F]{16}))")
_DECIMAL = re.compile(r"[+-]?(\d+\.\d*|\.\d+|\d+)([eE][+-]?\d+)?")
_GENERIC = re.compile(rf"generic\s*\(\s*({IDENTIFIER})\s*\)")
_CLOSERS = {"{": "}", "[": "]", "(": ")"}


def parse_operands(text: str) -> tuple[Operand, ...]:
    """Raises ValueError, to which the caller adds the place."""
    if not ("[" in text or "{" in text or "(" in text or "|" in text):
        return tuple(map(_atom, text.split(","))) if text else ()
    tokens = [token for token in map(str.strip, _PUNCTUATION.split(_GENERIC.sub(r"&\1", text))) if token]
    return _sequence(["", *reversed(tokens)], "", 0)


def _sequence(tokens: list[str], closer: str, depth: int) -> tuple[Operand, ...]:
    items: list[Operand] = []
    while tokens[-1] != closer:
        if items and (found := tokens.pop()) != ",":
            raise ValueError(f"expected ',' or '{closer or ';'}', found '{found or ';'}'")
        item = _operand(tokens, depth)
        if tokens[-1] == "|":
            tokens.pop()
            item = Group("|", (item, _operand(tokens, depth)))
        items.append(item)
    tokens.pop()
    return tuple(items)


def _operand(tokens: list[str], depth: int) -> Operand:
    token = tokens.pop()
    if token not in _CLOSERS:
        return _atom(token)
    if depth == MAX_BRACKET_DEPTH:
        raise ValueError(f"brackets nest deeper than the limit of {MAX_BRACKET_DEPTH}")
    items = _sequence(tokens, _CLOSERS[token], depth + 1)
    if token != "[":
        return Group(token, items)
    match items:
        case (Name(text, False, offset),):
            return Address(Name(text), offset)
        case (Name(text, False, offset), Group("{", coordinates)):
            return Address(Name(text), offset, coordinates)
        case (Number(int(offset), 0),):
            return Address(None, offset)
    raise ValueError("an address must be [name], [name+offset], [number] or [map, {coordinates}]")


@lru_cache(maxsize=1 << 16)
def _atom(text: str) -> Name | Number:
    text = text.strip()
    if text == "WARP_SZ":
        return Number(32)
    if found := _NAME.fullmatch(text.removeprefix("&")):
        offset = found[3] or found[4]
        return Name(found[2], bool(found[1]), parse_integer(offset) if offset else 0, text[0] == "&")
    if found := _FLOAT_BITS.fullmatch(text):
        digits = found[2] or found[3]
        return Number(int(digits, 16) ^ (bool(found[1]) << (4 * len(digits) - 1)), len(digits) // 2)
    if _INTEGER.fullmatch(text):
        return Number(parse_integer(text))
    if _DECIMAL.fullmatch(text):
        return Number(float(text))
    raise ValueError(f"cannot read the operand '{text[:40]}'" if text else "an operand is missing")


def parse_integer(text: str) -> int:
    found = _INTEGER.fullmatch(text.strip())
    if not found:
        raise ValueError(f"expected an integer, found '{text[:40]}'")
    digits = found[2]
    value = int(digits, 8 if digits[0] == "0" and digits.isdigit() else 0)
    return -value if found[1] == "-" else value
