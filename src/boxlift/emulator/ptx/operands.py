"""Parses the operand list of one instruction, or the initializer of a variable."""

import re
from functools import lru_cache

from boxlift.emulator.ptx.constants import LITERAL, evaluate
from boxlift.emulator.ptx.syntax import Address, Group, Name, Number, Operand

IDENTIFIER = r"[A-Za-z_$%][\w$]*"
MAX_BRACKET_DEPTH = 8

_PUNCTUATION = re.compile(r"([,{}\[\]()|])")
_NAME = re.compile(rf"(!?)\s*({IDENTIFIER}(?:\.\w+)?)\s*(?:\+\s*(\S.*)|(-.*))?", re.DOTALL)
_EXPRESSION = re.compile(rf"(?:{LITERAL}|[-+*/%&^~<>\s])++")
_IN_PARENTHESES = re.compile(rf"\(((?:{LITERAL}|[-+*/%&|^~<>\s])++)\)")
_FLOAT_BITS = re.compile(r"(-?)0(?:[fF]([\da-fA-F]{8})|[dD]([\da-fA-F]{16}))")
_DECIMAL = re.compile(r"[+-]?(\d+\.\d*|\.\d+|\d+)([eE][+-]?\d+)?")
_GENERIC = re.compile(rf"generic\s*\(\s*({IDENTIFIER})\s*\)")
_CLOSERS = {"{": "}", "[": "]", "(": ")"}


def parse_operands(text: str) -> tuple[Operand, ...]:
    """Raises ValueError, to which the caller adds the place."""
    if not ("[" in text or "{" in text or "(" in text or "|" in text):
        return tuple(map(_atom, text.split(","))) if text else ()
    for _ in range(MAX_BRACKET_DEPTH if "(" in text else 0):
        text = _IN_PARENTHESES.sub(lambda found: str(evaluate(found[1])) if found[1].strip() else "()", text)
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
            match item, (other := _operand(tokens, depth)):
                case Number(int(left), 0), Number(int(right), 0):
                    item = Number(left | right)
                case _:
                    item = Group("|", (item, other))
        items.append(item)
    tokens.pop()
    return tuple(items)


def _operand(tokens: list[str], depth: int) -> Operand:
    token = tokens.pop()
    if token not in _CLOSERS and tokens[-1:] == ["("]:
        match _atom(token), _operand(tokens, depth):
            case Number(int(mask), 0), Group("(", (Name() as name,)) if mask:
                return name._replace(mask=mask)
        raise ValueError(f"cannot read the operand '{token[:40]}(...)'")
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
        return Name(found[2], bool(found[1]), evaluate(offset) if offset else 0, text[0] == "&")
    if found := _FLOAT_BITS.fullmatch(text):
        digits = found[2] or found[3]
        return Number(int(digits, 16) ^ (bool(found[1]) << (4 * len(digits) - 1)), len(digits) // 2)
    if _EXPRESSION.fullmatch(text):
        return Number(evaluate(text))
    if _DECIMAL.fullmatch(text):
        return Number(float(text))
    raise ValueError(f"cannot read the operand '{text[:40]}'" if text else "an operand is missing")
