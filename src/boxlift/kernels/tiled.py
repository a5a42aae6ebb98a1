"""The pointwise and reduction kernels: a block brings tiles in, computes on them, and sends results out."""

import functools
import operator
from collections.abc import Sequence
from dataclasses import replace
from itertools import accumulate

from boxlift import language as bl
from boxlift.hopper.elements import Element
from boxlift.kernels import transfers
from boxlift.kernels.arithmetic import evaluate
from boxlift.kernels.fragments import Position, counter_values
from boxlift.kernels.rows import Rows
from boxlift.kernels.signature import Parameter, SectionParameters, StridedArray, Strides, declare
from boxlift.language import tma
from boxlift.language.module import Module
from boxlift.language.types import stored_as
from boxlift.language.values import index
from boxlift.plan.launches import KernelPlan
from boxlift.plan.sections import Counter, Mode, Section, Transfer


def build(plan: KernelPlan) -> Module:
    module = Module(plan.name, threads=plan.threads)
    with module.host():
        declared = [declare(module, section) for section in plan.sections]
        ends = list(accumulate(blocks for _, blocks in declared))
        boundaries = [module.parameter(end.cast(Element.U32)) for end in ends[:-1]]
    with module.kernel():
        block = bl.block_index().cast(Element.U32)
        for i, (section, (parameters, _)) in enumerate(zip(plan.sections, declared, strict=True)):
            started = i == 0 or block >= boundaries[i - 1]
            unfinished = i == len(boundaries) or block < boundaries[i]
            with bl.when(started), bl.when(unfinished), module.shared_scope():
                number = block - boundaries[i - 1] if i else block
                _Block(section, parameters, number, plan.threads).run()
    module.launch(ends[-1])
    return module


class _Block:
    """The work of one thread block in one section."""

    def __init__(
        self,
        section: Section,
        parameters: SectionParameters,
        number: bl.Value,
        threads: int,
    ) -> None:
        self._section, self._parameters = section, parameters
        origin = [bl.constant(0, Element.I32)] * len(section.tile.shape)
        thread = bl.thread_index()
        self._at = Position(section.tile, origin, parameters.extents, thread, threads)
        if section.mode is Mode.SPLIT:
            self._split = number // parameters.blocks_per_split
            number %= parameters.blocks_per_split
        self._at = self._moved(number, section.block_axes)
        self._rows = Rows(section.tile, section.layout, section.reduced)

    def run(self) -> None:
        section, formula = self._section, self._section.formula
        stores = list(map(self._operand, section.stores, self._store_targets()))
        positions = range(len(section.operands))
        known: dict[int, bl.Value] = {}
        if section.mode is Mode.ONE_TILE:
            operands = self._fetch(positions, self._at, transfers.Inbox(prefetching=stores))
        else:
            per_row = [i for i in positions if section.per_row(section.operands[i])]
            operands = self._fetch(per_row, self._at, transfers.Inbox(prefetching=stores))
            known = self._reduce_in_steps([i for i in positions if i not in per_row], operands)
        results = evaluate(formula, formula.results, operands, self._rows, self._at, known)
        if section.reduced:
            # Many threads read a row's own operands, and the one that stores may be overwriting them.
            bl.sync_threads()
        results = [
            (result if section.per_row(store) else self._rows.expand(result)).cast(stored_as(result.element))
            for result, store in zip(results, section.stores, strict=True)
        ]
        transfers.send_out(stores, results)

    def _reduce_in_steps(self, streamed: Sequence[int], per_row: dict[int, bl.Value]) -> dict[int, bl.Value]:
        """Each thread folds its share of every tile, and the threads combine their totals once."""
        section, parameters, rows = self._section, self._parameters, self._rows
        steps = [section.formula.steps[position] for position in section.formula.reductions]
        first, stop = bl.constant(0, Element.U32), parameters.steps
        if section.mode is Mode.SPLIT:
            first = self._split * parameters.steps_per_split
            stop = bl.minimum(first + parameters.steps_per_split, stop)
        inbox = transfers.Inbox.for_reuse([section.operands[i] for i in streamed])

        totals = [bl.Variable(rows.identity(step.op, step.element)) for step in steps]
        for step_number in bl.loop(first, stop):
            at = self._moved(step_number, section.reduced)
            operands = per_row | self._fetch(streamed, at, replace(inbox, parity=step_number - first))
            values = evaluate(section.formula, [step.inputs[0] for step in steps], operands, rows, at)
            for step, total, value in zip(steps, totals, values, strict=True):
                total.value = rows.combine(step.op, total.value, rows.fold_in_thread(step.op, value, at))
        return {
            position: rows.fold_across_threads(step.op, total.value, self._at)
            for position, step, total in zip(section.formula.reductions, steps, totals, strict=True)
        }

    def _moved(self, number: bl.Value, axes: Sequence[int]) -> Position:
        """The position of a tile, given its number among those along `axes`. The last counts fastest."""
        origin = list(self._at.origin)
        for axis in reversed(axes):
            place = number
            if axis != axes[0]:
                count = self._parameters.tile_counts[axis]
                place, number = number % count, number // count
            origin[axis] = place.cast(Element.I32) * self._section.tile.shape[axis]
        return replace(self._at, origin=origin)

    def _fetch(self, positions: Sequence[int], at: Position, inbox: transfers.Inbox) -> dict[int, bl.Value]:
        """The values of these operands in the tile at `at`."""
        values: dict[int, bl.Value] = {}
        loads: dict[int, transfers.Operand] = {}
        for position in positions:
            operand, parameter = self._section.operands[position], self._parameters.operands[position]
            layout = self._rows.layout if self._section.per_row(operand) else self._section.layout
            if isinstance(operand, Transfer):
                loads[position] = self._operand(operand, parameter, at)
            elif isinstance(operand, Counter):
                assert isinstance(parameter, Strides)
                values[position] = counter_values(at, layout, operand.axes, parameter)
            else:
                assert isinstance(parameter, bl.Value)
                values[position] = parameter.cast(operand).broadcast(self._rows.lanes)
        for (position, load), value in zip(loads.items(), inbox.receive(list(loads.values())), strict=True):
            values[position] = value.cast(load.transfer.element)
        return values

    def _operand(
        self, transfer: Transfer, tensor: Parameter, at: Position | None = None
    ) -> transfers.Operand:
        assert isinstance(tensor, tma.Descriptor | StridedArray)
        memory = None
        if shared := transfer.shared:
            boxes = (1 << len(shared.box_steps), *shared.box)
            memory = bl.shared(boxes, stored_as(transfer.element), swizzle=shared.swizzle)
        layout = self._rows.layout if self._section.per_row(transfer) else self._section.layout
        return transfers.Operand(transfer, tensor, memory, at or self._at, layout)

    def _store_targets(self) -> Sequence[Parameter]:
        if self._section.mode is not Mode.SPLIT:
            return self._parameters.stores
        # Each split has its own copy of the result, one after the other.
        sizes = (index(self._parameters.extents[axis]) for axis in self._section.block_axes)
        start = functools.reduce(operator.mul, sizes, index(self._split))
        targets = []
        for target in self._parameters.stores:
            assert isinstance(target, StridedArray)
            targets.append(replace(target, strides=replace(target.strides, start=start)))
        return targets
