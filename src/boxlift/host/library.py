"""Python functions that compiled host code can call.

An exception cannot cross native frames. So it is kept here and a flag is raised, which the compiled code
tests after every call, and on which it returns.
"""

import ctypes
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

_C_TYPES: dict[str, Any] = {
    "void": None,
    "ptr": ctypes.c_uint64,
    "i1": ctypes.c_bool,
    "i8": ctypes.c_int8,
    "i16": ctypes.c_int16,
    "i32": ctypes.c_int32,
    "i64": ctypes.c_int64,
    "float": ctypes.c_float,
    "double": ctypes.c_double,
}


@dataclass(frozen=True)
class Callback:
    """Types are spelled as in LLVM. A pointer reaches Python as an integer."""

    name: str
    result: str
    parameters: Sequence[str]
    body: Callable[..., float | None]


def callback(signature: str, body: Callable[..., float | None]) -> Callback:
    """`signature` is the result's type, the name, then each parameter's type."""
    result, name, *parameters = signature.split()
    return Callback(name, result, parameters, body)


class Library:
    def __init__(self, callbacks: Iterable[Callback]) -> None:
        self.callbacks = {each.name: each for each in callbacks}
        self.error: BaseException | None = None
        self._failed, self._site = ctypes.c_int32(), ctypes.c_int32()
        self._native: dict[str, Any] = {}

    @property
    def site(self) -> int:
        """The number that the compiled code stored before its latest call."""
        return self._site.value

    @property
    def site_address(self) -> int:
        return ctypes.addressof(self._site)

    @property
    def flag_address(self) -> int:
        return ctypes.addressof(self._failed)

    def address_of(self, name: str) -> int:
        if name not in self._native:
            target = self.callbacks[name]

            def guarded(*arguments: object) -> float | None:
                try:
                    return target.body(*arguments)
                except BaseException as error:
                    self.error, self._failed.value = error, 1
                    return 0

            types = [_C_TYPES[each] for each in (target.result, *target.parameters)]
            self._native[name] = ctypes.CFUNCTYPE(*types)(guarded)
        return ctypes.cast(self._native[name], ctypes.c_void_p).value or 0
