"""Lowers `nvgpu.warpgroup.*` (PTX ISA, "Asynchronous Warpgroup Level Matrix Multiply-Accumulate").

But for the store, the ops come out in MLIR's order and with its constants, so that tests written for mlir-opt
match. LLVM folds what is redundant in them.
"""

from dataclasses import dataclass
from functools import cache

from xdsl.dialects import arith, llvm
from xdsl.dialects.builtin import FloatAttr, IndexType, IntAttr, f32, i32, i64
from xdsl.ir import Attribute, Operation, SSAValue

from boxlift.dialects import gpu, memref, nvgpu
from boxlift.dialects.arith import integer
from boxlift.dialects.definitions import integer_attr
from boxlift.dialects.diagnostics import unsupported
from boxlift.dialects.nvvm import wgmma
from boxlift.dialects.nvvm.wgmma import wgmma_type_of
from boxlift.lowering.passes.conversion import Conversion
from boxlift.lowering.rules import Rules
from boxlift.lowering.type_conversion import lowered_type
from boxlift.target.fragments import (
    DESCRIPTOR_FIELD_BITS,
    DESCRIPTOR_LEADING_BIT,
    DESCRIPTOR_STRIDE_BIT,
    DESCRIPTOR_UNIT_BITS,
    WARPGROUP_THREADS,
    WGMMA_DEPTH_BYTES,
    WGMMA_ROWS,
    accumulator_offset,
    accumulator_origin,
    descriptor_layout_fields,
)

RULES = rule = Rules()

_USUAL_SPAN_BYTES = 128


@rule(nvgpu.WarpgroupGenerateDescriptorOp)
def _generate(op: nvgpu.WarpgroupGenerateDescriptorOp, conversion: Conversion) -> SSAValue:
    map_type = op.tensor_map.type
    assert isinstance(map_type, nvgpu.TensorMapDescriptorType)
    span = map_type.swizzle.data
    is_direct = all(isinstance(use.operation, nvgpu.WarpgroupMmaOp) for use in op.descriptor.uses)
    if span != _USUAL_SPAN_BYTES and not is_direct:
        # The descriptor's type has no swizzle, so a wgmma can learn it only from this op.
        raise unsupported(op, f"with a {span}-byte swizzle must feed nvgpu.warpgroup.mma directly")
    constant = conversion.constant

    def shifted(direction: type[Operation], value: SSAValue, bits: int) -> SSAValue:
        return conversion.apply(direction, [value, constant(bits)], i64)

    def with_field(descriptor: SSAValue, value: SSAValue, first_bit: int) -> SSAValue:
        return conversion.apply(llvm.OrOp, [descriptor, shifted(llvm.ShlOp, value, first_bit)], i64)

    fields = descriptor_layout_fields(span, _box_rows(map_type))
    # As in MLIR, whose users' FileCheck tests follow the order of ops, the two byte offsets are made first.
    offsets = {bit: constant(fields.pop(bit)) for bit in (DESCRIPTOR_STRIDE_BIT, DESCRIPTOR_LEADING_BIT)}
    address = conversion.value(llvm.PtrToIntOp(conversion.first_element(op.tile), i64))
    topmost = shifted(llvm.ShlOp, address, 64 - DESCRIPTOR_FIELD_BITS - DESCRIPTOR_UNIT_BITS)
    start = shifted(llvm.LShrOp, topmost, 64 - DESCRIPTOR_FIELD_BITS)
    descriptor = constant(0)
    for first_bit, number in fields.items():
        descriptor = with_field(descriptor, constant(number), first_bit)
    for first_bit, value in (offsets | {0: start}).items():
        descriptor = with_field(descriptor, value, first_bit)
    conversion.origins[descriptor] = map_type
    return descriptor


def _box_rows(map_type: nvgpu.TensorMapDescriptorType) -> int:
    return (1, *map_type.tensor.get_shape())[-2]


@rule(nvgpu.WarpgroupMmaInitAccumulatorOp)
def _init(op: nvgpu.WarpgroupMmaInitAccumulatorOp, conversion: Conversion) -> SSAValue:
    whole = lowered_type(op.accumulator.type)
    assert isinstance(whole, llvm.LLVMStructType)
    fragment_type = whole.types.data[0]
    assert isinstance(fragment_type, llvm.LLVMStructType)
    registers = fragment_type.types.data
    if registers[0] == f32:
        zero = conversion.apply(llvm.ConstantOp, [], f32, value=FloatAttr(0.0, f32))
    else:
        zero = conversion.apply(llvm.ZeroOp, [], registers[0])
    result = conversion.apply(llvm.UndefOp, [], whole)
    fragments = [
        conversion.filled(conversion.field(result, [band], fragment_type), [zero] * len(registers))
        for band in range(len(whole.types))
    ]
    return conversion.filled(result, fragments)


@dataclass(frozen=True)
class _Operand:
    """A matrix in shared memory, as panels one swizzle span wide that lie end to end."""

    descriptor: SSAValue
    span_bytes: int
    panel_rows: int
    is_k_major: bool
    element_bytes: int

    def at(self, conversion: Conversion, outer: int, k: int) -> SSAValue:
        """The descriptor of the block that starts at `outer` along M or N, and at `k`."""
        row, column = (outer, k) if self.is_k_major else (k, outer)
        panel, column_bytes = divmod(column * self.element_bytes, self.span_bytes)
        if not (offset := (panel * self.panel_rows + row) * self.span_bytes + column_bytes):
            return self.descriptor
        units = conversion.apply(
            llvm.ConstantOp, [], i64, value=integer_attr(offset >> DESCRIPTOR_UNIT_BITS, i32)
        )
        return conversion.apply(llvm.AddOp, [self.descriptor, units], i64)


@rule(nvgpu.WarpgroupMmaOp)
def _mma(op: nvgpu.WarpgroupMmaOp, conversion: Conversion) -> SSAValue:
    matrix_a, matrix_b = op.matrices
    (m, k), n = matrix_a.get_shape(), matrix_b.get_shape()[1]

    def operand(value: SSAValue, extent: int, transposed: bool) -> _Operand:
        descriptor = conversion.lowered(value)
        origin = conversion.origins.get(descriptor)
        span = origin.swizzle.data if origin else _USUAL_SPAN_BYTES
        # A matrix may be some rows of taller boxes.
        rows = max(k if transposed else extent, _box_rows(origin) if origin else 0)
        return _Operand(descriptor, span, rows, not transposed, op.element_bytes)

    a, b = operand(op.a, m, op.transpose_a is not None), operand(op.b, n, op.transpose_b is not None)
    k_step = WGMMA_DEPTH_BYTES // op.element_bytes
    properties: dict[str, Attribute] = {
        "shape": wgmma.ShapeAttr(IntAttr(WGMMA_ROWS), IntAttr(n), IntAttr(k_step)),
        "typeA": wgmma.TypeAttr(wgmma_type_of(matrix_a.element_type)),
        "typeB": wgmma.TypeAttr(wgmma_type_of(matrix_b.element_type)),
        "typeD": wgmma.TypeAttr(wgmma_type_of(op.d.type.fragmented.element_type)),
        "scaleD": wgmma.ScaleOutAttr("one"),
        "satfinite": wgmma.OverflowAttr("wrapped"),
        "scaleA": wgmma.ScaleInAttr("one"),
        "scaleB": wgmma.ScaleInAttr("one"),
        "layoutA": wgmma.LayoutAttr("row" if a.is_k_major else "col"),
        "layoutB": wgmma.LayoutAttr("col" if b.is_k_major else "row"),
    }
    accumulator = conversion.lowered(op.c)
    assert isinstance(accumulator.type, llvm.LLVMStructType)
    fragment_type = accumulator.type.types.data[0]
    conversion.add(wgmma.WgmmaFenceOp())
    result, fragments = conversion.apply(llvm.UndefOp, [], accumulator.type), []
    for band in range(m // WGMMA_ROWS):
        fragment = conversion.field(accumulator, [band], fragment_type)
        for depth in range(0, k, k_step):
            operands = [fragment, a.at(conversion, band * WGMMA_ROWS, depth), b.at(conversion, 0, depth)]
            fragment = conversion.value(
                wgmma.WgmmaMmaAsyncOp.create(
                    operands=operands, result_types=[fragment_type], properties=properties
                )
            )
        fragments.append(fragment)
    result = conversion.filled(result, fragments)
    conversion.add(wgmma.WgmmaCommitGroupOp())
    conversion.add(wgmma.WgmmaWaitGroupOp(1 if op.wait_group is None else op.wait_group.value.data))
    return result


@dataclass(frozen=True)
class _Index:
    """A value that is never negative, with the arithmetic that `target.fragments` needs."""

    value: SSAValue
    conversion: Conversion

    def _apply(self, kind: type[arith.SignlessIntegerBinaryOperation], other: "_Index | int") -> "_Index":
        right = self.conversion.value(integer(other, IndexType())) if isinstance(other, int) else other.value
        return _Index(self.conversion.value(kind(self.value, right)), self.conversion)

    def __add__(self, other: "_Index | int") -> "_Index":
        return self._apply(arith.AddiOp, other)

    def __rmul__(self, other: int) -> "_Index":
        return self._apply(arith.MuliOp, other)

    def __floordiv__(self, other: int) -> "_Index":
        return self._apply(arith.DivUIOp, other)

    def __mod__(self, other: int) -> "_Index":
        return self._apply(arith.RemUIOp, other)


@rule(nvgpu.WarpgroupMmaStoreOp)
def _store(op: nvgpu.WarpgroupMmaStoreOp, conversion: Conversion) -> None:
    assert isinstance(op.accumulator.type, nvgpu.WarpgroupAccumulatorType)
    m, n = op.accumulator.type.fragmented.get_shape()
    origin = accumulator_origin(_Index(_linear_thread_id(conversion), conversion) % WARPGROUP_THREADS)

    @cache
    def coordinate(axis: int, offset: int) -> SSAValue:
        moved: _Index = origin[axis] + offset
        return moved.value

    accumulator = conversion.lowered(op.accumulator)
    for band in range(m // WGMMA_ROWS):
        for register in range(n // 2):
            down, right = accumulator_offset(register)
            place = [coordinate(0, band * WGMMA_ROWS + down), coordinate(1, right)]
            conversion.add(
                memref.StoreOp(conversion.field(accumulator, [band, register], f32), op.target, place)
            )


def _linear_thread_id(conversion: Conversion) -> SSAValue:
    linear: Operation = conversion.add(gpu.ThreadIdOp("z"))
    for axis in "yx":
        scaled = conversion.add(arith.MuliOp(linear, conversion.add(gpu.BlockDimOp(axis))))
        linear = conversion.add(arith.AddiOp(scaled, conversion.add(gpu.ThreadIdOp(axis))))
    return linear.results[0]
