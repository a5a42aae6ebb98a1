"""Emits a formula, on all the elements that one thread holds at once."""

import operator
from collections.abc import Callable, Sequence

from boxlift import language as bl
from boxlift.plan.formula import Formula, Op

_OPERATIONS: dict[Op, Callable[..., bl.Value]] = {
    Op.SELECT: bl.select,
    Op.EQUAL: bl.Value.equals,
    Op.NOT_EQUAL: bl.Value.differs,
    Op.LESS: operator.lt,
    Op.LESS_EQUAL: operator.le,
    Op.ADD: operator.add,
    Op.SUBTRACT: operator.sub,
    Op.MULTIPLY: operator.mul,
    Op.DIVIDE: operator.truediv,
    Op.REMAINDER: operator.mod,
    Op.NEGATE: operator.neg,
    Op.AND: operator.and_,
    Op.OR: operator.or_,
    Op.XOR: operator.xor,
    Op.SHIFT_LEFT: operator.lshift,
    Op.SHIFT_RIGHT: operator.rshift,
    Op.MINIMUM: bl.minimum,
    Op.MAXIMUM: bl.maximum,
}


def evaluate(formula: Formula, operands: Sequence[bl.Value], lanes: int) -> list[bl.Value]:
    values: list[bl.Value] = []
    for step in formula.steps:
        inputs = [values[position] for position in step.inputs]
        if step.op is Op.OPERAND:
            value = operands[step.literal]
        elif step.op is Op.CONSTANT:
            value = bl.constant(step.constant, step.element).broadcast(lanes)
        elif step.op is Op.CAST:
            value = inputs[0].cast(step.element)
        elif step.op is Op.BITCAST:
            value = inputs[0].bitcast(step.element)
        elif step.op in _OPERATIONS:
            value = _OPERATIONS[step.op](*inputs)
        else:
            value = bl.math(step.op, *inputs)
        values.append(value)
    return [values[position] for position in formula.results]
