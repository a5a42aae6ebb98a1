"""A compiler for Hopper's tile copies (TMA) and mbarriers, and an emulator for the PTX it emits."""

from collections.abc import Callable, Mapping
from typing import Any

from boxlift import triton
from boxlift.emulator import emulate
from boxlift.errors import BoxliftError, InternalError, KernelFault, TensorMapError, UnsupportedError
from boxlift.hopper.tensor_map import TensorMap
from boxlift.runtime import Log as _Log
from boxlift.runtime import record

__all__ = [
    "BoxliftError",
    "InternalError",
    "KernelFault",
    "TensorMap",
    "TensorMapError",
    "UnsupportedError",
    "emulate",
    "explain",
    "record",
    "triton",
]


def explain(
    fn: Callable[..., Any], /, *args: Any, options: Mapping[str, Any] | None = None, **kwargs: Any
) -> _Log:
    """What `record()` would collect from `fn(*args, **kwargs)`, compiled with the backend's `options`.

    Nothing is computed, and no argument or module changes. Meta tensors stand for tensors on an H100.
    """
    from boxlift.pytorch import explanation  # It needs torch.

    return explanation.explain(fn, args, kwargs, options or {})
