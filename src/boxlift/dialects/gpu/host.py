"""The `gpu` ops with which host code manages memory and streams."""

from typing import ClassVar

from xdsl.dialects.builtin import DYNAMIC_INDEX, IndexType, MemRefType, UnitAttr, UnrankedMemRefType, i32
from xdsl.ir import Operation, ParametrizedAttribute, TypeAttribute
from xdsl.irdl import (
    AnyAttr,
    IRDLOperation,
    VarConstraint,
    irdl_attr_definition,
    irdl_op_definition,
    operand_def,
    opt_prop_def,
    opt_result_def,
    result_def,
    var_operand_def,
)
from xdsl.irdl.declarative_assembly_format import (
    CustomDirective,
    ParsingState,
    PrintingState,
    TypeDirective,
    VariadicOperandVariable,
    irdl_custom_directive,
)
from xdsl.parser import Parser
from xdsl.printer import Printer

from boxlift.dialects.definitions import SEGMENTS, named, require
from boxlift.dialects.memref import require_same_elements


@irdl_attr_definition
class AsyncTokenType(ParametrizedAttribute, TypeAttribute):
    name = "gpu.async.token"


@irdl_custom_directive
class Async(CustomDirective):
    """`async [%a, %b]`. Either part may be absent."""

    token: TypeDirective
    dependencies: VariadicOperandVariable

    def parse(self, parser: Parser, state: ParsingState) -> None:
        self.token.set(state, [AsyncTokenType()] if parser.parse_optional_keyword("async") else [])
        operands = parser.parse_optional_comma_separated_list(
            parser.Delimiter.SQUARE, parser.parse_unresolved_operand
        )
        self.dependencies.set(state, operands or ())

    def print(self, printer: Printer, state: PrintingState, op: IRDLOperation) -> None:
        print_async(printer, op)


def print_async(printer: Printer, op: IRDLOperation) -> None:
    if AsyncTokenType() in op.result_types:
        printer.print_string(" async")
    if dependencies := getattr(op, "dependencies", ()):
        printer.print_string(" ")
        with printer.in_square_brackets():
            printer.print_list(dependencies, printer.print_operand)


_ASYNC = "custom<Async>(type($token), $dependencies)"


@irdl_op_definition
class WaitOp(IRDLOperation):
    name = "gpu.wait"

    dependencies = var_operand_def(AsyncTokenType)
    token = opt_result_def(AsyncTokenType)

    custom_directives = (Async,)
    assembly_format = f"{_ASYNC} attr-dict"


@irdl_op_definition
class AllocOp(IRDLOperation):
    name = "gpu.alloc"

    dependencies = var_operand_def(AsyncTokenType)
    sizes = var_operand_def(IndexType)
    symbols = var_operand_def(IndexType)
    host_shared = opt_prop_def(UnitAttr, prop_name="hostShared")
    memref = result_def(MemRefType)
    token = opt_result_def(AsyncTokenType)
    irdl_options = (SEGMENTS,)

    custom_directives = (Async,)
    assembly_format = (
        f"{_ASYNC} (`host_shared` $hostShared^)? ` ` `(` $sizes `)` (`[` $symbols^ `]`)? "
        "attr-dict `:` type($memref)"
    )

    def verify_(self) -> None:
        wanted = self.memref.type.get_shape().count(DYNAMIC_INDEX)
        require(len(self.sizes) == wanted, f"needs {wanted} dynamic sizes, but has {len(self.sizes)}")


@irdl_op_definition
class DeallocOp(IRDLOperation):
    name = "gpu.dealloc"

    dependencies = var_operand_def(AsyncTokenType)
    memref = operand_def(MemRefType)
    token = opt_result_def(AsyncTokenType)

    custom_directives = (Async,)
    assembly_format = f"{_ASYNC} $memref attr-dict `:` type($memref)"


@irdl_op_definition
class MemcpyOp(IRDLOperation):
    name = "gpu.memcpy"

    dependencies = var_operand_def(AsyncTokenType)
    target = operand_def(MemRefType)
    source = operand_def(MemRefType)
    token = opt_result_def(AsyncTokenType)

    custom_directives = (Async,)
    assembly_format = f"{_ASYNC} $target `,` $source `:` type($target) `,` type($source) attr-dict"

    def verify_(self) -> None:
        require_same_elements(self.target, self.source)


@irdl_op_definition
class MemsetOp(IRDLOperation):
    name = "gpu.memset"
    T: ClassVar = VarConstraint("T", AnyAttr())

    dependencies = var_operand_def(AsyncTokenType)
    target = operand_def(MemRefType.constr(T))
    value = operand_def(T)
    token = opt_result_def(AsyncTokenType)

    custom_directives = (Async,)
    assembly_format = f"{_ASYNC} $target `,` $value `:` type($target) `,` type($value) attr-dict"


class _Registration(IRDLOperation):
    value = operand_def(UnrankedMemRefType)

    assembly_format = "$value attr-dict `:` type($value)"


@irdl_op_definition
class SetDefaultDeviceOp(IRDLOperation):
    name = "gpu.set_default_device"

    device = operand_def(i32)

    assembly_format = "attr-dict $device"


OPS: list[type[Operation]] = [
    WaitOp,
    AllocOp,
    DeallocOp,
    MemcpyOp,
    MemsetOp,
    SetDefaultDeviceOp,
    *(named(_Registration, name) for name in ("gpu.host_register", "gpu.host_unregister")),
]
