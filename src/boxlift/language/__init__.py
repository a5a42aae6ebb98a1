"""Typed Python functions that build a kernel's IR, and the host code that launches it. Private for now."""

from boxlift.language.control import block_index, butterfly, either, loop, sync_threads, thread_index, when
from boxlift.language.memory import Array, SharedBuffer
from boxlift.language.module import Module
from boxlift.language.values import (
    Value,
    ceil_div,
    concatenate,
    constant,
    index,
    math,
    maximum,
    minimum,
    select,
)

__all__ = [
    "Array",
    "Module",
    "SharedBuffer",
    "Value",
    "block_index",
    "butterfly",
    "ceil_div",
    "concatenate",
    "constant",
    "either",
    "index",
    "loop",
    "math",
    "maximum",
    "minimum",
    "select",
    "sync_threads",
    "thread_index",
    "when",
]
