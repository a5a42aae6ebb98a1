"""`emulate`: a launch with arrays, scalars and tensor maps as arguments."""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from boxlift.emulator.counters import Counters
from boxlift.emulator.launching import DEFAULT_BUDGET, Extent, launch
from boxlift.emulator.map_format import encode_map
from boxlift.emulator.module import load_module
from boxlift.errors import InputError
from boxlift.hopper.arrays import ArrayView, describe, is_array
from boxlift.hopper.tensor_map import TensorMap, contents
from boxlift.hopper.tiled_map import TiledMap

_POINTER_BYTES = 8


class MapArgument(NamedTuple):
    """A tensor map given by the driver's own arguments, with the array that it lies in."""

    tiled: TiledMap
    array: Any


@dataclass(frozen=True)
class Result:
    counters: Counters


def emulate(
    ptx: str,
    *,
    grid: Extent,
    block: Extent,
    args: Sequence[Any],
    shared: int = 0,
    cluster: Extent | None = None,
    entry: str | None = None,
    check: bool = True,
    budget: int = DEFAULT_BUDGET,
    reachable: Sequence[Any] = (),
    trace: str | os.PathLike[str] | None = None,
) -> Result:
    """Runs a kernel for sm_90a on the CPU, in place on the memory of its arguments.

    `grid` counts CTAs, and `shared` the bytes of dynamic shared memory. `args` has one item for each
    `.param`: a `TensorMap` (by value), a NumPy array or torch CPU tensor (a pointer, which may reach anywhere
    in the allocation that it is a view of), a NumPy scalar, or None (a null pointer).

    Raises `KernelFault` for a fault in the kernel; with `check=False`, only for one that would stop a GPU.
    A CTA that is still running after `budget` steps is reported as an endless loop. `reachable` lists
    further arrays that the kernel may touch, through addresses that it finds in memory. `trace` names
    a JSON file for Perfetto, which gets the timeline of the first CTA, or of the one at fault.
    """
    if not isinstance(args, Sequence) or isinstance(args, str):
        raise InputError(f"args must be a list with one item for each .param, got {type(args).__name__}")
    encoded = [_encode(index, argument) for index, argument in enumerate([*args, *reachable])]
    views = [view for _, view in encoded if view]
    writable = {view.allocation for view in views if view.writable}
    counters = launch(
        load_module(ptx),
        entry,
        grid=grid,
        block=block,
        cluster=cluster,
        shared=shared,
        parameters=[value for value, _ in encoded[: len(args)]],
        allocations=[view.allocation for view in views],
        read_only=[view.allocation for view in views if view.allocation not in writable],
        check=check,
        budget=budget,
        trace=trace,
    )
    return Result(counters)


def _encode(index: int, argument: Any) -> tuple[bytes, ArrayView | None]:
    if argument is None:
        return bytes(_POINTER_BYTES), None
    if isinstance(argument, np.generic):
        return argument.tobytes(), None
    if isinstance(argument, TensorMap):
        argument = MapArgument(*contents(argument))
    tiled, array = argument if isinstance(argument, MapArgument) else (None, argument)
    if not is_array(array):
        raise InputError(
            f"argument {index} is of type {type(argument).__name__}; pass an array, a TensorMap, None, "
            "or a NumPy scalar such as np.int32(1), whose type gives its size"
        )
    view = describe(array)
    if not view.on_host:
        raise InputError(f"argument {index} is not in CPU memory, which is all that the emulator can reach")
    if view.dtype_name == "object":
        raise InputError(f"argument {index} is an array of Python objects; give it a numeric type")
    return encode_map(tiled) if tiled else view.address.to_bytes(_POINTER_BYTES, "little"), view
