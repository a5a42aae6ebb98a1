"""`scf`: xDSL's ops, reading the short forms that MLIR allows and xDSL does not."""

from collections.abc import Callable
from typing import Self

from xdsl.dialects import scf
from xdsl.dialects.builtin import IndexType, i1
from xdsl.dialects.scf import ConditionOp, YieldOp
from xdsl.dialects.utils import parse_assignment
from xdsl.ir import Attribute, Block, Dialect, Operation, Region
from xdsl.parser import Parser
from xdsl.printer import Printer
from xdsl.traits import IsTerminator

__all__ = ["SCF", "ConditionOp", "ForOp", "IfOp", "WhileOp", "YieldOp"]


def parse_result_types(parser: Parser) -> list[Attribute]:
    if not parser.parse_optional_punctuation("->"):
        return []
    types = parser.parse_optional_comma_separated_list(parser.Delimiter.PAREN, parser.parse_type)
    return [parser.parse_type()] if types is None else list(types)


def terminate(body: Region, implied: Callable[[], Operation]) -> None:
    if not body.blocks:
        body.add_block(Block())
    block = body.blocks[-1]
    if block.last_op is None or not block.last_op.has_trait(IsTerminator, value_if_unregistered=False):
        block.add_op(implied())


class IfOp(scf.IfOp):
    @classmethod
    def parse(cls, parser: Parser) -> Self:
        condition = parser.parse_operand(i1)
        types = parse_result_types(parser)
        then = cls.parse_region_with_yield(parser)
        otherwise = cls.parse_region_with_yield(parser) if parser.parse_optional_keyword("else") else Region()
        return cls(condition, types, then, otherwise, parser.parse_optional_attr_dict())


class ForOp(scf.ForOp):
    @classmethod
    def parse(cls, parser: Parser) -> Self:
        start = parser.pos
        counter, lower = parse_assignment(parser)
        bounds = [lower]
        for keyword in ("to", "step"):
            parser.parse_keyword(keyword)
            bounds.append(parser.parse_unresolved_operand())
        carried = []
        if parser.parse_optional_keyword("iter_args"):
            carried = parser.parse_comma_separated_list(
                parser.Delimiter.PAREN, lambda: parse_assignment(parser)
            )
        types = parse_result_types(parser)
        initial = parser.resolve_operands([operand for _, operand in carried], types, start)
        counter_type = parser.parse_type() if parser.parse_optional_punctuation(":") else IndexType()
        first, last, step = parser.resolve_operands(bounds, [counter_type] * 3, start)
        arguments = [name.resolve(value.type) for (name, _), value in zip(carried, initial, strict=True)]
        body = parser.parse_region([counter.resolve(counter_type), *arguments])
        terminate(body, YieldOp)
        op = cls(first, last, step, initial, body)
        op.attributes |= parser.parse_optional_attr_dict()
        return op


class WhileOp(scf.WhileOp):
    @classmethod
    def parse(cls, parser: Parser) -> Self:
        if not parser.parse_optional_punctuation(":"):
            return super().parse(parser)
        results = parser.parse_function_type().outputs.data
        before = parser.parse_region(())
        parser.parse_keyword("do")
        op = cls((), results, before, parser.parse_region())
        if attributes := parser.parse_optional_attr_dict_with_keyword():
            op.attributes |= attributes.data
        return op


class ExecuteRegionOp(scf.ExecuteRegionOp):
    def print(self, printer: Printer) -> None:
        """Unlike the other ops, it implies no `scf.yield`."""
        if self.results:
            printer.print_string(" -> ")
            with printer.in_parens():
                printer.print_list(self.result_types, printer.print_attribute)
        printer.print_string(" ")
        printer.print_region(self.region)
        printer.print_op_attributes(self.attributes)


class ParallelOp(scf.ParallelOp):
    @classmethod
    def parse(cls, parser: Parser) -> Self:
        start = parser.pos
        counters = [Parser.Argument(each.span, IndexType()) for each in parser.parse_op_args_list()]
        bounds = []
        for keyword in ("=", "to", "step"):
            parser.parse_characters(keyword)
            bounds.append(
                parser.resolve_operands(parser.parse_op_args_list(), [IndexType()] * len(counters), start)
            )
        names = parser.parse_op_args_list() if parser.parse_optional_keyword("init") else []
        initial = parser.resolve_operands(names, parse_result_types(parser), start)
        body = parser.parse_region(counters)
        terminate(body, scf.ReduceOp)
        op = cls(bounds[0], bounds[1], bounds[2], body, initial)
        op.attributes |= parser.parse_optional_attr_dict()
        return op

    def print(self, printer: Printer) -> None:
        for keyword, values in (
            (" ", self.body.block.args),
            (" = ", self.lowerBound),
            (" to ", self.upperBound),
            (" step ", self.step),
            (" init ", self.initVals),
        ):
            if values:
                printer.print_string(keyword)
                printer.print_operands(values)
        if self.results:
            printer.print_string(" -> ")
            with printer.in_parens():
                printer.print_list(self.result_types, printer.print_attribute)
        printer.print_string(" ")
        printer.print_region(self.body, print_entry_block_args=False)
        printer.print_op_attributes(self.attributes)


SCF = Dialect("scf", [*scf.Scf.operations, IfOp, ForOp, WhileOp, ExecuteRegionOp, ParallelOp], [])
