"""Integer literals, and the constant expressions that inline assembly leaves in operands."""

import ast
import operator
import re
from collections.abc import Callable
from typing import Any

LITERAL = r"(?:0[xX][\da-fA-F]{1,32}+|0[bB][01]{1,64}+|\d{1,24}+)U?"
_MAX_CHARACTERS = 200
_LITERAL = re.compile(LITERAL)


def _divide(a: int, b: int) -> int:
    return abs(a) // abs(b) * (1 if (a < 0) == (b < 0) else -1)


# These have the same precedence in Python as in PTX.
_OPERATORS: dict[type, Callable[..., Any]] = {
    ast.UAdd: operator.pos,
    ast.USub: operator.neg,
    ast.Invert: operator.invert,
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: _divide,
    ast.Mod: lambda a, b: a % 2**64 % (b % 2**64),
    ast.LShift: lambda a, b: a << b % 64,
    ast.RShift: lambda a, b: a >> b % 64,
    ast.BitAnd: operator.and_,
    ast.BitXor: operator.xor,
    ast.BitOr: operator.or_,
}


def evaluate(text: str) -> int:
    """Raises ValueError, to which the caller adds the place."""
    text = text.strip()
    try:
        if _LITERAL.fullmatch(text):
            return _literal(text)
        if len(text) <= _MAX_CHARACTERS:
            source = _LITERAL.sub(lambda found: str(_literal(found[0])), " ".join(text.split()))
            return _value(ast.parse(source, mode="eval").body)
    except (SyntaxError, KeyError, ValueError, ZeroDivisionError):
        pass
    raise ValueError(f"cannot read the integer '{text[:40]}'")


def _literal(text: str) -> int:
    digits = text.removesuffix("U")
    return int(digits, 8 if digits[0] == "0" and digits.isdigit() else 0)


def _value(node: ast.expr) -> int:
    match node:
        case ast.Constant(int(value)):
            return value
        case ast.UnaryOp(sign, operand):
            return int(_OPERATORS[type(sign)](_value(operand)))
        case ast.BinOp(left, sign, right):
            return int(_OPERATORS[type(sign)](_value(left), _value(right)))
    raise ValueError
