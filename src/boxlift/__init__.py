"""A compiler for Hopper's tile copies (TMA) and mbarriers, and an emulator for the PTX it emits."""

from boxlift import triton
from boxlift.emulator import emulate
from boxlift.errors import BoxliftError, InternalError, KernelFault, TensorMapError, UnsupportedError
from boxlift.hopper.tensor_map import TensorMap
from boxlift.runtime import record

__all__ = [
    "BoxliftError",
    "InternalError",
    "KernelFault",
    "TensorMap",
    "TensorMapError",
    "UnsupportedError",
    "emulate",
    "record",
    "triton",
]
