"""Finds the calls that eager would refuse, by making them on tiny real tensors while the graph is compiled.

Fake tensors skip most of the checks in ATen's kernels, such as that a scalar fits the tensor's type. An op
that fails here is left to PyTorch, which raises its own error at the call. A false alarm only costs fusion.
"""

import math
import warnings
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import groupby
from typing import Any

import torch
from torch import Tensor, fx

from boxlift.core.errors import UnsupportedError
from boxlift.fusion.expression import Number
from boxlift.pytorch._compat import (
    OpOverload,
    formal_arguments,
    outside_tracing,
    symbolic_hint,
    tree_leaves,
    tree_map,
)
from boxlift.pytorch.nodes import example_size, fake, named_arguments

_MAX_ELEMENTS = 4096
_SHAPE_ARGUMENTS = ("size", "normalized_shape", "repeats")
_INDEX_ARGUMENTS = ("index", "indices", "target")
"""These are filled with 0, since an index out of range would end the CUDA context."""
_NOT_TRIED = (
    *("_backward", "_scatter", "shuffle", "pool2d", "pool3d", "_with_indices"),
    *(f"{mode}{rank}d" for mode in ("nearest", "nearest_exact", "pad") for rank in (1, 2, 3)),
)
"""Suffixes of untried ops. A backward op's forward was tried, and the others' positions do not shrink."""
_ACCEPTED = "boxlift_accepted"
_SYMBOLIC = torch.SymInt | torch.SymFloat | torch.SymBool
_ONES: Mapping[type, Number] = {torch.SymInt: 1, torch.SymFloat: 1.0, torch.SymBool: True}

# Where eager's answer to a number may change: around 0, and at each type's limits. An unsigned type also
# takes the negatives of its values. The last integer is the largest that a kernel's parameter holds.
_INTEGER_LIMITS = [0, 1, 2**7 - 1, 2**8 - 1, 2**15 - 1, 65504, 2**31 - 1, 2**63 - 1]
_FLOAT_LIMITS = [
    *map(float, _INTEGER_LIMITS[:-1]),
    *(torch.finfo(dtype).max for dtype in (torch.bfloat16, torch.float32, torch.float64)),
    *(torch.finfo(dtype).tiny for dtype in (torch.float32, torch.float64)),
    math.inf,
]
_BOUNDARY_VALUES: Mapping[type, list[Any]] = {
    torch.SymBool: [False, True],
    torch.SymInt: sorted({sign * limit for limit in _INTEGER_LIMITS for sign in (-1, 1)}),
    torch.SymFloat: sorted({sign * limit for limit in _FLOAT_LIMITS for sign in (-1, 1)}),
}


@dataclass(frozen=True)
class AcceptedRange:
    """The values of a dynamic scalar for which an op may run in a kernel, as closed intervals."""

    intervals: tuple[tuple[Number, Number], ...]

    def __contains__(self, value: Number) -> bool:
        return any(low <= value <= high for low, high in self.intervals)

    def source(self, variable: str) -> str:
        """The same test as a Python expression."""
        tests = (f"{low!r} <= {variable} <= {high!r}" for low, high in self.intervals)
        return " or ".join(tests).replace("inf", "1e999") or "False"


def require_accepted(node: fx.Node) -> None:
    """Raises `UnsupportedError` if eager refuses the op. Dynamic scalars are left to `accepted_values`."""
    assert isinstance(node.target, OpOverload)
    op, given = node.target, named_arguments(node)
    arguments = {name: fx.node.map_arg(value, fake) for name, value in given.items()}
    accepted = node.meta[_ACCEPTED] = [
        (given[formal.name], _accepted(op, arguments, formal.name))
        for formal in formal_arguments(op)
        if isinstance(arguments[formal.name], _SYMBOLIC) and "int" not in str(formal.type)
    ]
    if not accepted and (reason := refusal(op, arguments)):
        raise UnsupportedError(reason)


def accepted_values(node: fx.Node) -> list[tuple[fx.Node, AcceptedRange]]:
    """Each dynamic scalar of an op that has passed `require_accepted`, with the values that it may have."""
    return list(node.meta.get(_ACCEPTED, ()))


def _accepted(op: OpOverload, arguments: Mapping[str, Any], name: str) -> AcceptedRange:
    """The accepted values of the scalar `name`, taken to include all between two accepted neighbours."""
    boundaries = _BOUNDARY_VALUES[type(arguments[name])]
    runs = groupby(boundaries, lambda value: refusal(op, {**arguments, name: value}) is None)
    passing = (list(run) for passes, run in runs if passes)
    return AcceptedRange(tuple((run[0], run[-1]) for run in passing))


def refusal(op: OpOverload, arguments: Mapping[str, Any]) -> str | None:
    """Why eager may refuse these arguments, which are named and may be fake. None if it accepts them."""
    if op.overloadpacket.__name__.removesuffix("_data").endswith(_NOT_TRIED) or not _can_run(arguments):
        return None
    small = _shrunk(op, arguments)
    with outside_tracing(), warnings.catch_warnings(action="ignore"):
        for fill in _fills(arguments):
            if error := _error_of(op, small, fill):
                summary = str(error).partition("\n")[0]
                return f"eager may refuse its arguments ({type(error).__name__}: {summary})"
    return None


def _can_run(arguments: Mapping[str, Any]) -> bool:
    """Whether their devices are usable here. A graph may be traced for a GPU that this machine lacks."""
    leaves = tree_leaves(dict(arguments))
    devices = [leaf.device if isinstance(leaf, Tensor) else leaf for leaf in leaves]
    return torch.cuda.is_initialized() or all(d.type == "cpu" for d in devices if isinstance(d, torch.device))


def _fills(arguments: Mapping[str, Any]) -> Iterator[Mapping[str, Number]]:
    """Yields, for each trial, the arguments to fill with another value than 1.

    Eager may read a tensor `value` on the host and check it as a scalar, so its limits are tried.
    """
    yield {}
    if isinstance(value := arguments.get("value"), Tensor) and value.dtype != torch.bool:
        limits = torch.finfo(value.dtype) if value.is_floating_point() else torch.iinfo(value.dtype)
        yield from ({"value": limit} for limit in (limits.min, limits.max))


@dataclass(frozen=True)
class _TensorSpec:
    """The shape, type and device of a small tensor that is yet to be made."""

    shape: tuple[int, ...]
    dtype: torch.dtype
    device: torch.device


def _shrunk(op: OpOverload, arguments: Mapping[str, Any]) -> dict[str, Any]:
    """The same call at small sizes, with a number for each symbol."""
    shapes = [leaf.shape for leaf in tree_leaves(dict(arguments)) if isinstance(leaf, Tensor)]
    shapes += [arguments[name] for name in _SHAPE_ARGUMENTS if name in arguments]
    sizes = _small_sizes([[example_size(size) for size in shape] for shape in shapes])

    def shrink(shape: Any) -> tuple[int, ...]:
        return tuple(sizes.get(size, size) for size in map(example_size, shape))

    def leaf(value: Any) -> Any:
        if isinstance(value, Tensor):
            return _TensorSpec(shrink(value.shape), value.dtype, value.device)
        if isinstance(value, _SYMBOLIC):
            return _ONES[type(value)] if (hint := symbolic_hint(value)) is None else hint
        return value

    small: dict[str, Any] = {
        name: shrink(value) if name in _SHAPE_ARGUMENTS else tree_map(leaf, value)
        for name, value in arguments.items()
    }
    if "pad" in small:
        small["pad"] = [int(width > 0) for width in small["pad"]]
    if "HxW" in small:
        batch, channels, *area = small["input"].shape
        small.update(N=batch, C=channels, HxW=math.prod(area), group=1)
    if op.overloadpacket is torch.ops.aten.arange:
        step = small.get("step", 1)
        small.update({name: bound for name, bound in [("start", 0), ("end", step)] if name in small})
    return small


def _small_sizes(shapes: Sequence[Sequence[int]]) -> Mapping[int, int]:
    """A small size for each size past 1. If there is room, sizes keep their parity and stay distinct."""
    distinct, last = {}, 1
    for size in sorted({size for shape in shapes for size in shape if size > 1}):
        distinct[size] = last = last + 2 - (size - last) % 2
    for sizes in distinct, {size: 2 - size % 2 for size in distinct}:
        if all(math.prod(sizes.get(size, 1) for size in shape) <= _MAX_ELEMENTS for shape in shapes):
            return sizes
    return dict.fromkeys(distinct, 1)


def _error_of(op: OpOverload, small: Mapping[str, Any], fill: Mapping[str, Number]) -> Exception | None:
    def real(name: str) -> Any:
        def leaf(value: Any) -> Any:
            if not isinstance(value, _TensorSpec):
                return value
            return torch.full(
                value.shape,
                fill.get(name, int(name not in _INDEX_ARGUMENTS)),
                dtype=value.dtype,
                device=value.device,
            )

        return tree_map(leaf, small[name])

    formals = [formal for formal in formal_arguments(op) if formal.name in small]
    args = [real(formal.name) for formal in formals if not formal.kwarg_only]
    kwargs = {formal.name: real(formal.name) for formal in formals if formal.kwarg_only}
    try:
        op(*args, **kwargs)
    except Exception as error:
        return error
    return None
