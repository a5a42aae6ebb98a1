"""Reading a source and writing a result, where `-` is the standard stream."""

import io
import sys
from pathlib import Path

from boxlift.errors import InputError


def read_source(path: str) -> tuple[str, str]:
    """The text, and the name under which errors place it."""
    from boxlift.dialects.text import MAX_SOURCE_CHARACTERS

    name = "<stdin>" if path == "-" else path
    try:
        with io.TextIOWrapper(
            sys.stdin.buffer if path == "-" else Path(path).open("rb"), "utf-8-sig"
        ) as stream:
            return stream.read(MAX_SOURCE_CHARACTERS + 1), name
    except UnicodeDecodeError:
        raise InputError(f"{name} is not UTF-8 text; MLIR bytecode is not supported") from None


def write_result(path: str, content: str | bytes) -> None:
    data = content.encode(errors="replace") if isinstance(content, str) else content
    if path == "-":
        sys.stdout.flush()
        sys.stdout.buffer.write(data)
        sys.stdout.buffer.flush()
    else:
        Path(path).write_bytes(data)
