"""Which buffers are matmuls, which copies of their operands they can do without, and which epilogues fuse."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import combinations
from typing import Self

from boxlift.fusion.buffers import Buffer, Computed, Derived, Reduced, View, sources, whole
from boxlift.fusion.inlining import NeedsStoring, inline
from boxlift.fusion.template_nest import Refused, TemplateNest
from boxlift.templates.matmul.form import MatmulForm, Ragged
from boxlift.templates.matmul.problem import MatmulProblem, matmul_sums

MAX_EPILOGUE_TENSORS = 6
MAX_EPILOGUE_COST = 160
"""More arithmetic than this would keep the tensor cores idle, and spill the accumulators."""
MAX_MATRICES_BY_POINTER = 3
"""Such a matrix moves an element at a time, and the registers for more of them would spill."""
MAX_ROW_BLOCK_MATRICES = 3
"""An epilogue that reduces holds a whole tile of each at once. A second sum counts as two."""


@dataclass(frozen=True, eq=False)
class MatmulSums(Reduced):
    """The f32 sums along K of a buffer that multiplies two views. Only what reads them is ever stored."""

    form: MatmulForm = field(default_factory=MatmulForm)


@dataclass(frozen=True)
class MatmulNest(TemplateNest):
    """A nest whose reductions are matmuls of two loads. The rest of its expression is the epilogue."""

    form: MatmulForm = field(default_factory=MatmulForm)
    siblings: tuple["MatmulNest", ...] = ()
    """The other matmuls of its launch."""
    padded_copies: Mapping[View, View] = field(default_factory=dict, compare=False)
    """The copies that earlier launches have made of operands that TMA cannot load, by their sources."""

    @property
    def loads(self) -> tuple[View, ...]:
        return (*super().loads, *self.form.views)

    @property
    def written(self) -> tuple[View, ...]:
        """A store with an element for each reduced block has its true extent only in the problem."""
        own = self.problem.stores if self.form.reduces else self.stores
        return (*own, *(store for sibling in self.siblings for store in sibling.written))

    @cached_property
    def problem(self) -> MatmulProblem:
        return MatmulProblem.of(self, self.form)

    @classmethod
    def matches(cls, buffer: Derived) -> bool:
        return any(isinstance(view.buffer, MatmulSums) for view in sources(buffer))

    @classmethod
    def of(cls, result: Derived, stored: Collection[Buffer]) -> Self:
        """Reads each operand where it lies if TMA can, and otherwise asks for the graph's copy of it.

        If that does not serve either, the planner adds a padded copy.
        """
        (sums,) = (view.buffer for view in sources(result) if isinstance(view.buffer, MatmulSums))
        terms = sums.source.buffer
        assert isinstance(terms, Computed)
        copies = [view.buffer for view in sources(terms) if isinstance(view.buffer, Derived)]
        optional = [copy for copy in dict.fromkeys(copies) if copy not in stored]
        attempts: list[tuple[Sequence[Derived], Self]] = []
        for made in (each for count in range(3) for each in combinations(optional, count)):
            (nest,) = inline(whole(result), whole(result), {*stored, *made}, lambda _: True)
            if (reason := MatmulProblem.refusal(nest, sums.form)) is None:
                attempts.append((made, cls(**vars(nest), name=result.name, form=sums.form)))
        if not attempts:
            raise Refused(result.name, reason or "")
        needed, best = min(attempts, key=lambda each: (each[1].problem.copies, each[1].problem.is_wasteful))
        if needed:
            raise NeedsStoring(needed[0])
        return best

    def allows_epilogue(self, fused: Self) -> bool:
        expression = fused.expression
        sums = len(matmul_sums(expression))
        if (
            len(fused.views) - sums - 1 > MAX_EPILOGUE_TENSORS
            or expression.cost > MAX_EPILOGUE_COST
            or any(node.op.spills(node.element) for node in expression.nodes)
            # A failed assertion calls an external function, and ptxas then serializes the kernel's wgmmas.
            or expression.asserts
            or MatmulProblem.refusal(fused, fused.form)
        ):
            return False
        before, after = self.problem, fused.problem
        if after.is_wasteful and not before.is_wasteful:
            return False
        matrices = sum({after.m, after.n} <= set(access.axes) for access in after.epilogue)
        if fused.form.row_block and (
            after.matrices_by_pointer or matrices + 2 * (sums - 1) > MAX_ROW_BLOCK_MATRICES
        ):
            return False
        needs_more_copies = after.copies > before.copies + sums - 1
        # The masks of a group's rows take about as many registers as one more matrix.
        by_pointer = after.matrices_by_pointer + (after.form.ragged is Ragged.M)
        return not needs_more_copies and by_pointer <= MAX_MATRICES_BY_POINTER
