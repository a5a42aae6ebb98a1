"""Lowers the ATen ops that read or write a tensor at indices which another tensor holds."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import compress, count
from typing import Any

import torch
from torch import fx

from boxlift.core.elements import Element
from boxlift.core.errors import UnsupportedError
from boxlift.fusion.buffers import (
    IOTA,
    Buffer,
    Computed,
    Derived,
    Gathered,
    OpResult,
    Scattered,
    View,
    along_loops,
    dense_strides,
    sources,
    whole,
)
from boxlift.fusion.expression import Expr, Number
from boxlift.fusion.sizes import DynamicSize
from boxlift.fusion.template_nest import Refused
from boxlift.pytorch._compat import statically_known_true
from boxlift.pytorch.nodes import (
    aten,
    example_size,
    fake,
    fake_tensors,
    named_arguments,
    op_name,
    original_op_name,
    root,
)
from boxlift.pytorch.ops.building import Bindings, broadcast_shapes, cast, computed, constant, converted
from boxlift.pytorch.ops.segment_sums import SortedTokens, segment_sum, sort_tokens
from boxlift.templates.segment_sum.match import SegmentSum

_EMBEDDING_GRADIENT = "embedding_dense_backward"
_INDEX_TYPES = torch.int32, torch.int64
_ATOMIC_TYPES = Element.I32, Element.I64, Element.F16, Element.BF16, Element.F32, Element.F64
_LARGE_TABLE_BYTES = 64 << 20
"""Copying a table of this size takes about as long as the launches around PyTorch's sort."""
_SPARSE_ROWS_PER_INDEX = 4


@dataclass(frozen=True)
class _Selection:
    """Which elements of a tensor an op reads or writes: one for each point of `shape`."""

    shape: tuple[int, ...]
    axes: tuple[int | None, ...]
    """For each of the tensor's axes, the axis of `shape` that runs along it, or None if an index does."""
    indices: Sequence[View]
    """Each broadcasts to `shape`."""


def _advanced(tensor: View, indices: Sequence[View | None]) -> _Selection:
    """NumPy's advanced indexing: the indices' axes replace adjacent indexed axes, and else go first."""
    given = {axis: index for axis, index in enumerate(indices) if index is not None}
    block = broadcast_shapes([index.shape for index in given.values()])
    start = min(given) if max(given) - min(given) < len(given) else 0
    kept = [axis for axis in range(len(tensor.shape)) if axis not in given]
    sizes = tensor.take(kept).shape
    loops = {axis: place + len(block) * (place >= start) for place, axis in enumerate(kept)}
    ones = (1,) * len(kept[start:])
    return _Selection(
        (*sizes[:start], *block, *sizes[start:]),
        tuple(map(loops.get, range(len(tensor.shape)))),
        [replace(each, shape=each.shape + ones, strides=each.strides + ones) for each in given.values()],
    )


def _by_indices(tensor: View, arguments: Mapping[str, Any]) -> _Selection:
    return _advanced(tensor, arguments["indices"])


def _rows(tensor: View, arguments: Mapping[str, Any]) -> _Selection:
    return _advanced(tensor, [arguments["indices"]])


def _slices(tensor: View, arguments: Mapping[str, Any]) -> _Selection:
    """A list of indices picks whole slices along `dim`."""
    return _advanced(
        tensor, [*[None] * (arguments["dim"] % len(tensor.shape)), _with_axes(arguments["index"])]
    )


def _elements(tensor: View, arguments: Mapping[str, Any]) -> _Selection:
    """Each element has an index of its own along `dim`."""
    index, dim = _with_axes(arguments["index"]), arguments["dim"] % len(tensor.shape)
    return _Selection(index.shape, tuple(None if a == dim else a for a in range(len(tensor.shape))), [index])


def _with_axes(view: View) -> View:
    """These ops take a tensor without axes as one of a single element."""
    return view if view.shape else view.unsqueeze(0)


def _if_dynamic(size: int) -> list[View]:
    """A size that changes is an operand, so that it does not change the kernel."""
    return [View(IOTA, Element.I64, (), (), size)] if isinstance(size, DynamicSize) else []


@dataclass(frozen=True)
class _Definition:
    select: Callable[[View, Mapping[str, Any]], _Selection]
    wraps: bool = False
    """Whether a negative index counts from the end."""
    is_checked: bool = True
    writes: bool = False
    accumulates: bool = False


INDEXING_OPS = {
    "embedding": _Definition(_rows),
    _EMBEDDING_GRADIENT: _Definition(_rows, writes=True, accumulates=True),
    "gather": _Definition(_elements),
    "index": _Definition(_by_indices, wraps=True),
    "index_select": _Definition(_slices),
    "_unsafe_index": _Definition(_by_indices, wraps=True, is_checked=False),
    "index_add": _Definition(_slices, writes=True, accumulates=True),
    "index_copy": _Definition(_slices, writes=True),
    "index_fill": _Definition(_slices, wraps=True, writes=True),
    "index_put": _Definition(_by_indices, wraps=True, writes=True),
    "scatter": _Definition(_elements, writes=True),
    "scatter_add": _Definition(_elements, writes=True, accumulates=True),
}
_VALUE_ARGUMENTS = "grad_output", "src", "source", "value", "values"


@dataclass(frozen=True)
class IndexingRule:
    """A gather from the op's first argument, or a scatter into a copy of it."""

    name: str
    element: Element
    order: tuple[int, ...]
    op: str
    definition: _Definition
    arguments: Mapping[str, Any]
    origin: str
    """The op that a failed assertion names: the one that the user called, before it was decomposed."""

    def build(self, bindings: Bindings) -> Derived:
        arguments = {name: bindings.resolve(value) for name, value in self.arguments.items()}
        given = next(iter(arguments.values()))
        tensor = _with_axes(given)
        selection = self.definition.select(tensor, arguments)
        shape, axes = selection.shape, selection.axes
        self._require_elements(tensor.shape, shape)
        extents = (size for size, loop in zip(tensor.shape, axes, strict=True) if loop is None)
        indices = tuple(
            self._checked(index, extent).broadcast(shape)
            for index, extent in zip(selection.indices, extents, strict=True)
        )
        result = tensor.shape if self.definition.writes else shape
        order = self.order or range(len(result))
        header = self.name, self.element, result, dense_strides(result, order)
        buffer: Derived
        if self.definition.writes:
            values = self._values(arguments, shape)
            buffer = Scattered(*header, tensor, values, indices, axes, self.definition.accumulates)
        else:
            buffer = Gathered(*header, along_loops(tensor, shape, axes), indices)
        return self._with_own_rank(buffer)

    def _require_elements(self, *shapes: Sequence[int]) -> None:
        if any(0 in shape for shape in shapes):
            raise Refused(self.name, "it indexes an empty tensor, or has no indices")

    def _with_own_rank(self, buffer: Derived) -> Derived:
        if len(self.order) == len(buffer.shape):
            return buffer
        return computed(self.name, lambda value: value, [whole(buffer).take(())])

    def _checked(self, index: View, extent: int) -> View:
        """The index counted from the start of its axis, with the assertion that it lies on the axis."""
        definition = self.definition

        def check(value: Expr, size: Expr | int = extent) -> Expr:
            value = value.cast(Element.I64)
            if definition.wraps:
                value = (value < 0).select(value + size, value)
            if definition.is_checked:
                value = value.asserting((value >= 0) & (value < size), f"{self.origin}: index out of range")
            return value

        return whole(computed(f"{self.name}_index", check, [index, *_if_dynamic(extent)]))

    def _values(self, arguments: Mapping[str, Any], shape: tuple[int, ...]) -> View:
        given: View | Number = next(arguments[name] for name in _VALUE_ARGUMENTS if name in arguments)
        values = given if isinstance(given, View) else constant(self.name, given, self.element)
        if self.definition.select is _elements and values.shape:
            # `scatter` ignores the part of its source that lies past the indices.
            values = replace(values, shape=shape)
        return converted(values, self.element).broadcast(shape)


class SegmentSumRule(IndexingRule):
    """A sum by indices that sorts them, and so needs no atomics."""

    def build(self, bindings: Bindings) -> Derived:
        arguments = {name: bindings.resolve(value) for name, value in self.arguments.items()}
        if self.op == _EMBEDDING_GRADIENT:
            values, indices = arguments["grad_output"], [arguments["indices"]]
            shape = arguments["num_weights"], values.shape[-1]
            base = constant(self.name, 0, self.element).broadcast(shape)
            axes: Sequence[int | None] = None, len(values.shape) - 1
            if math.prod(values.shape[:-1]) != math.prod(indices[0].shape):
                raise Refused(self.name, "its gradient does not have one row for each index")
        else:
            base = _with_axes(next(iter(arguments.values())))
            selection = self.definition.select(base, arguments)
            values, axes = self._values(arguments, selection.shape), selection.axes
            token_axes = [loop for loop in range(len(values.shape)) if loop not in axes]
            indices = [index.broadcast(values.shape).take(token_axes) for index in selection.indices]
        self._require_elements(base.shape, values.shape)
        extents = [size for size, loop in zip(base.shape, axes, strict=True) if loop is None]
        tokens = self._sorted(bindings, indices, extents, arguments.get("padding_idx", -1))
        is_mean = arguments.get("scale_grad_by_freq", False)
        order = self.order or (0,)
        return self._with_own_rank(segment_sum(self.name, base, order, axes, tokens, values, is_mean=is_mean))

    def _sorted(
        self, bindings: Bindings, indices: Sequence[View], extents: Sequence[int], padding_row: int
    ) -> SortedTokens:
        """Sorts by the row-major number of the row that the indices pick, unless an earlier sum has."""
        key = SortedTokens, *indices, *extents, self.definition.wraps, padding_row
        if key not in bindings.shared:
            row, *others = map(self._checked, indices, extents)
            for index, extent in zip(others, extents[1:], strict=True):
                operands = [row, index, *_if_dynamic(extent)]
                row = whole(computed(row.buffer.name, lambda i, j, size=extent: i * size + j, operands))
            row = whole(cast(row.buffer.name, row, Element.I32, range(len(row.shape))))
            bindings.shared[key] = sort_tokens(self.name, row, math.prod(extents), padding_row)
        tokens: SortedTokens = bindings.shared[key]
        return tokens


def index_checks(result: Derived) -> list[Derived]:
    """The buffers that assert the bounds of the indices, given what an `IndexingRule` has built."""
    buffer: Buffer = result
    while isinstance(buffer, Computed):
        buffer = sources(buffer)[0].buffer
    if isinstance(buffer, OpResult) and isinstance(buffer.op, SegmentSum):
        rows = buffer.op.sort.indices.buffer
        assert isinstance(rows, Computed)
        return [rows]
    assert isinstance(buffer, Gathered | Scattered)
    checks = [index.buffer for index in buffer.indices]
    return [check for check in checks if isinstance(check, Computed) and check.expression.asserts]


def indexing_rule(node: fx.Node, element: Element, order: tuple[int, ...]) -> IndexingRule:
    """The rule for one of `INDEXING_OPS`. Raises `UnsupportedError` if the op has to stay in PyTorch."""
    op, arguments = op_name(node) or "", named_arguments(node)
    definition = INDEXING_OPS[op]
    given = arguments.get("index", arguments.get("indices"))
    indices = [fake(each) for each in (given if isinstance(given, Sequence) else [given]) if each is not None]
    if not indices or any(index.dtype not in _INDEX_TYPES for index in indices):
        raise UnsupportedError("it indexes by a mask, or by a type other than int32 and int64")
    if any(
        statically_known_true(t.numel() == 0) for each in node.all_input_nodes for t in fake_tensors(each)
    ):
        raise UnsupportedError("it indexes an empty tensor, or has no indices")
    origin = original_op_name(node) or op
    if not definition.writes:
        return IndexingRule(node.name, element, order, op, definition, arguments, origin)
    values = next(arguments[name] for name in _VALUE_ARGUMENTS if name in arguments)
    if isinstance(values, fx.Node) and not fake_tensors(values):
        raise UnsupportedError("its value is a number that changes between calls")
    if arguments.get("reduce", "add") != "add" or arguments.get("alpha", 1) != 1:
        raise UnsupportedError("it combines elements by something other than a plain sum")
    if _eager_sorts(op, arguments):
        _require_segment_sum(node, element, indices)
        return SegmentSumRule(node.name, element, order, op, definition, arguments, origin)
    definition = replace(definition, accumulates=definition.accumulates or "reduce" in arguments)
    _require_scatter(definition, element, values, indices)
    return IndexingRule(node.name, element, order, op, definition, arguments, origin)


def _eager_sorts(op: str, arguments: Mapping[str, Any]) -> bool:
    if op == "index_add":
        return torch.are_deterministic_algorithms_enabled()
    return op == _EMBEDDING_GRADIENT or bool(arguments.get("accumulate"))


def _require_segment_sum(node: fx.Node, element: Element, indices: Sequence[torch.Tensor]) -> None:
    if element is Element.BOOL or (element.is_float and element.bytes == 1):
        raise UnsupportedError(f"there is no addition of {element}")
    arguments, table, base = named_arguments(node), fake(node), root(node.all_input_nodes[0])
    is_updated = any(user.target is aten.copy_.default and user.args[0] is base for user in base.users)
    is_large = example_size(table.numel()) * element.bytes > _LARGE_TABLE_BYTES
    if is_updated and is_large and op_name(node) != _EMBEDDING_GRADIENT:
        axes = [arguments["dim"]] if "dim" in arguments else compress(count(), arguments["indices"])
        rows = math.prod(example_size(table.shape[axis]) for axis in axes)
        tokens = math.prod(broadcast_shapes([tuple(map(example_size, index.shape)) for index in indices]))
        if rows > _SPARSE_ROWS_PER_INDEX * tokens:
            raise UnsupportedError("it adds to few rows of a large input, and a kernel would write them all")


def _require_scatter(
    definition: _Definition, element: Element, values: Any, indices: Sequence[torch.Tensor]
) -> None:
    if definition.accumulates and element not in _ATOMIC_TYPES:
        raise UnsupportedError(f"there is no atomic addition of {element}")
    if torch.are_deterministic_algorithms_enabled():
        is_uniform = not isinstance(values, fx.Node) or not fake(values).dim()
        is_single = all(statically_known_true(index.numel() == 1) for index in indices)
        if definition.accumulates or not (is_uniform or is_single):
            raise UnsupportedError("deterministic algorithms are on, and its indices may repeat")
