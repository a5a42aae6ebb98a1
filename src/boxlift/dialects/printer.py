"""Prints IR as LLVM 19 does, where xDSL's habits differ or lose information."""

import math
from io import StringIO

from xdsl.dialects import llvm
from xdsl.dialects.builtin import (
    AnyFloat,
    ArrayAttr,
    DenseArrayBase,
    DenseIntOrFPElementsAttr,
    IntegerAttr,
    MemRefType,
    ModuleOp,
    NoneAttr,
    UnknownLoc,
    UnrankedMemRefType,
    i64,
)
from xdsl.ir import Attribute, Block, Operation, ParametrizedAttribute
from xdsl.printer import Printer

from boxlift.dialects.diagnostics import invalid

_LLVM_CONTAINERS = (llvm.LLVMStructType, llvm.LLVMArrayType, llvm.LLVMFunctionType)


class MlirPrinter(Printer):
    """With `locations`, each op's location is printed: in place, or as an alias that goes into that table."""

    def __init__(
        self,
        stream: StringIO,
        *,
        generic: bool = False,
        locations: dict[Attribute, str] | None = None,
        aliases: bool = True,
    ) -> None:
        super().__init__(stream, print_generic_format=generic)
        self._locations, self._aliases = locations, aliases
        self._inside_llvm_type = False
        self._implies_type_names = False

    def print_op(self, op: Operation) -> None:
        if isinstance(op, ModuleOp) and not self.print_generic_format:
            self.enter_scope()
            self.print_string("module")
            op.print(self)
            self.exit_scope()
        elif isinstance(op, llvm.ConstantOp) and not self.print_generic_format:
            self._print_results(op)
            self.print_string(f"{op.name}({show(op.value)}) : {show(op.result.type)}")
        else:
            # LLVM 19 would take the next op's results for the operands of a bare printf.
            generic = self.print_generic_format
            self.print_generic_format |= op.name == "gpu.printf" and not op.operands
            self._implies_type_names = op.name.startswith("nvgpu.") and not generic
            try:
                super().print_op(op)
            except (AssertionError, LookupError) as error:
                # Some of xDSL's ops check an enum only as they print it.
                raise invalid(op, f"is malformed: one of its properties is out of range ({error})") from None
            self.print_generic_format, self._implies_type_names = generic, False
        if self._locations is not None and not isinstance(op.location, UnknownLoc):
            if self._aliases:
                alias = self._locations.setdefault(op.location, f"#loc{len(self._locations)}")
            self.print_string(f" loc({alias})" if self._aliases else f" {show(op.location)}")

    def _print_op_properties(self, properties: dict[str, Attribute]) -> None:
        spelled = dict(properties)
        # Until LLVM 20 a vector.shuffle's mask was an ordinary array.
        if isinstance(mask := spelled.get("mask"), DenseArrayBase) and mask.elt_type == i64:
            spelled["mask"] = ArrayAttr(IntegerAttr(int(lane), i64) for lane in mask.get_values())
        super()._print_op_properties(spelled)

    def print_block(
        self, block: Block, print_block_args: bool = True, print_block_terminator: bool = True
    ) -> None:
        super().print_block(block, print_block_args, print_block_terminator)
        parent = block.parent_op()
        if self.print_generic_format and parent is not None and parent.name == "gpu.module":
            with self.indented():
                self.print_string('\n"gpu.module_end"() : () -> ()')

    def print_attribute(self, attribute: Attribute) -> None:
        if isinstance(attribute, MemRefType | UnrankedMemRefType):
            self._print_memref(attribute)
        elif isinstance(attribute, (*_LLVM_CONTAINERS, llvm.LLVMPointerType, llvm.LLVMVoidType)):
            outer, self._inside_llvm_type = self._inside_llvm_type, True
            self.print_string(attribute.name.removeprefix("llvm.") if outer else f"!{attribute.name}")
            attribute.print_parameters(self)
            self._inside_llvm_type = outer
        elif (
            self._implies_type_names
            and attribute.name.startswith("nvgpu.")
            and isinstance(attribute, ParametrizedAttribute)
            and attribute.parameters
        ):
            attribute.print_parameters(self)
        elif isinstance(attribute, DenseIntOrFPElementsAttr) and _hides_a_sign(attribute):
            self.print_string(f'dense<"0x{attribute.data.data.hex().upper()}"> : {show(attribute.type)}')
        else:
            super().print_attribute(attribute)

    def _print_memref(self, memref: MemRefType | UnrankedMemRefType) -> None:
        self.print_string("memref<")
        if isinstance(memref, UnrankedMemRefType):
            self.print_string("*x")
        elif shape := memref.get_shape():
            self.print_dimension_list(shape)
            self.print_string("x")
        self.print_attribute(memref.element_type)
        if isinstance(memref, MemRefType) and not isinstance(memref.layout, NoneAttr):
            self.print_string(", ")
            self.print_attribute(memref.layout)
        if not isinstance(memref.memory_space, NoneAttr):
            self.print_string(f", {show_memory_space(memref.memory_space)}")
        self.print_string(">")

    def print_float(self, value: float, type: AnyFloat) -> None:
        if type.bitwidth > 64:  # xDSL holds these as doubles, and cannot pack them.
            self.print_string(f"{value:.16e}")
            return
        packed = type.pack((value,))
        if not math.isfinite(value):
            self.print_string(f"0x{packed[::-1].hex().upper()}")
            return
        short = f"{value:.6e}"
        try:
            exact = type.pack((float(short),)) == packed
        except OverflowError:
            exact = False
        self.print_string(short if exact else f"{value:.16e}")


def _hides_a_sign(dense: DenseIntOrFPElementsAttr) -> bool:
    """xDSL prints a mix of 0.0 and -0.0 as a splat of the first."""
    data = dense.data.data
    return len(dense) > 1 and data != data[: len(data) // len(dense)] * len(dense) and dense.is_splat()


def show(attribute: Attribute) -> str:
    """A type or an attribute as MLIR spells it."""
    stream = StringIO()
    MlirPrinter(stream).print_attribute(attribute)
    return stream.getvalue()


def show_memory_space(space: Attribute) -> str:
    return str(space.value.data) if isinstance(space, IntegerAttr) and space.type == i64 else show(space)
