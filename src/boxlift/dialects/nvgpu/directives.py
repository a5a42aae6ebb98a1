"""Operands that the syntax of July 2023 left out or typed otherwise, and that the parser makes up."""

from abc import ABC, abstractmethod

from xdsl.dialects.builtin import IndexType, i1
from xdsl.ir import Operation
from xdsl.irdl import IRDLOperation
from xdsl.irdl.declarative_assembly_format import (
    CustomDirective,
    OperandVariable,
    ParsingState,
    PrintingState,
    irdl_custom_directive,
)
from xdsl.parser import Parser, UnresolvedOperand
from xdsl.printer import Printer

from boxlift.dialects import arith


class DerivedOperand(UnresolvedOperand, ABC):
    """An operand that a new op computes. The parser puts that op before the one it is reading."""

    @abstractmethod
    def definition(self, parser: Parser) -> Operation: ...


class _FirstBarrier(DerivedOperand):
    def definition(self, parser: Parser) -> Operation:
        return arith.integer(0, IndexType())


class _IndexPhase(DerivedOperand):
    def definition(self, parser: Parser) -> Operation:
        phase = parser.resolve_operand(UnresolvedOperand(self.span, self.index), IndexType())
        return arith.IndexCastOp(phase, i1)


@irdl_custom_directive
class BarrierId(CustomDirective):
    """`[%i]`, which is 0 if absent."""

    operand: OperandVariable

    def parse(self, parser: Parser, state: ParsingState) -> None:
        if not parser.parse_optional_punctuation("["):
            self.operand.set(state, _FirstBarrier(parser._current_token.span, 0))
            return
        self.operand.parse(parser, state)
        parser.parse_punctuation("]")

    def print(self, printer: Printer, state: PrintingState, op: IRDLOperation) -> None:
        with printer.in_square_brackets():
            printer.print_operand(self.operand.get(op))


@irdl_custom_directive
class Phase(CustomDirective):
    """An `i1`, or an `index` whose lowest bit counts."""

    operand: OperandVariable

    def parse(self, parser: Parser, state: ParsingState) -> None:
        phase = parser.parse_unresolved_operand()
        values = parser.ssa_values.get(phase.operand_name, ())[phase.index :]
        is_index = values and values[0].type == IndexType()
        self.operand.set(state, _IndexPhase(phase.span, phase.index) if is_index else phase)

    def print(self, printer: Printer, state: PrintingState, op: IRDLOperation) -> None:
        self.operand.print(printer, state, op)
