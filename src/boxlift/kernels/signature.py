"""What the pointwise kernel is told at a launch: its host arguments, declared and supplied side by side."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

from boxlift import language as bl
from boxlift.hopper.elements import Element
from boxlift.language import tma
from boxlift.plan.buffers import Buffer, Scalar
from boxlift.plan.methods import Access
from boxlift.plan.pointwise import PlannedNest, Route, Section, Transfer
from boxlift.runtime import Late, Layout, Operand


@dataclass(frozen=True)
class StridedArray:
    array: bl.Array
    strides: tuple[bl.Value | int, ...]
    """Along the transfer's axes."""


@dataclass(frozen=True)
class SectionParameters:
    extents: tuple[bl.Value, ...]
    inner_tile_counts: tuple[bl.Value, ...]
    """Of every axis but the outermost."""
    tensors: tuple[tma.Descriptor | StridedArray, ...]
    """One for each of the section's transfers."""
    scalars: tuple[bl.Value, ...]


def stored_as(element: Element) -> Element:
    return Element.U8 if element is Element.BOOL else element


def declare(module: bl.Module, section: Section) -> tuple[SectionParameters, bl.Value]:
    """Adds a section's arguments to the host function. Gives the kernel's parameters, and its block count."""
    extents = [module.index_argument() for _ in section.tile.shape]
    counts = [bl.ceil_div(extent, size) for extent, size in zip(extents, section.tile.shape, strict=True)]
    blocks = counts[0]
    for count in counts[1:]:
        blocks *= count
    parameters = SectionParameters(
        tuple(module.parameter(extent.cast(Element.I32)) for extent in extents),
        tuple(module.parameter(count.cast(Element.U32)) for count in counts[1:]),
        tuple(_declare_tensor(module, transfer) for transfer in section.transfers),
        tuple(
            module.parameter(module.scalar_argument(_passed_as(operand)))
            for operand in section.operands
            if isinstance(operand, Element)
        ),
    )
    return parameters, blocks


def supply(planned: PlannedNest, slots: Mapping[Buffer, int]) -> Iterator[Operand | Late | int]:
    """The values of the arguments that `declare` added."""
    yield from planned.nest.shape
    for transfer, access in zip(planned.section.transfers, planned.accesses, strict=True):
        yield from _supply_tensor(transfer, access, slots[access.view.buffer])
    yield from (Late(operand.source) for operand in planned.nest.operands if isinstance(operand, Scalar))


def _passed_as(element: Element) -> Element:
    return Element.F64 if element.is_float else Element.I64


def _declare_tensor(module: bl.Module, transfer: Transfer) -> tma.Descriptor | StridedArray:
    element = stored_as(transfer.element)
    if transfer.pointer is None:
        assert transfer.shared is not None
        source = module.strided_argument(element, len(transfer.shared.box))
        return module.parameter(tma.describe(source, transfer.shared.box, swizzle=transfer.shared.swizzle))
    array = module.parameter(module.array_argument(element))
    strides: list[bl.Value | int] = [
        module.parameter(module.index_argument()) for _ in _passed_strides(transfer, transfer.axes)
    ]
    return StridedArray(array, tuple([*strides, 1][: len(transfer.axes)]))


def _supply_tensor(transfer: Transfer, access: Access, slot: int) -> Iterator[Operand | int]:
    element = stored_as(transfer.element)
    offset_bytes = access.view.offset * element.bytes
    if transfer.route is Route.TMA:
        yield Operand(slot, offset_bytes, Layout(element, access.shape, access.strides))
        return
    reach = 1 + sum((size - 1) * stride for size, stride in zip(access.shape, access.strides, strict=True))
    yield Operand(slot, offset_bytes, Layout(element, (reach,), (1,)))
    yield from _passed_strides(transfer, access.strides)


def _passed_strides(transfer: Transfer, per_axis: Sequence[int]) -> Sequence[int]:
    assert transfer.pointer is not None
    return per_axis[:-1] if transfer.pointer.unit_stride else per_axis
