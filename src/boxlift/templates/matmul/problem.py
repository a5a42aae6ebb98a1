"""A matmul as its kernel sees it: which axis is M, N or K, and whether TMA can describe each tensor."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

from boxlift.core.elements import Element
from boxlift.core.errors import Finding, problems_of
from boxlift.core.integers import ceil_div
from boxlift.fusion.buffers import IOTA, Derived, Scalar, View, memory_order
from boxlift.fusion.expression import ScalarExpr
from boxlift.fusion.nest import Nest, NestBuilder
from boxlift.fusion.ops import Op
from boxlift.fusion.sizes import hint
from boxlift.target.fragments import WGMMA_ROWS
from boxlift.target.limits import TMA_UNIT_BYTES
from boxlift.templates.accesses import Access
from boxlift.templates.matmul.form import MatmulForm, Partials, Ragged
from boxlift.templates.template import MAX_EXTENT

_MAX_SINGLE_LINES = 8


@dataclass(frozen=True, eq=False)
class MatmulProblem:
    """The nest of a matmul, with the axes (batches..., M, N, K).

    It may have several sums, which then share one operand and differ in the other. In a grouped matmul the
    one batch axis counts the groups. The strides of A and B are always sorted, whatever
    `transpose_discontiguous_tensor_descriptor` says.
    """

    nest: Nest
    form: MatmulForm
    is_split: bool = False
    """Whether the first batch axis counts parts of K, each of which has a result of its own."""

    @classmethod
    def of(cls, nest: Nest, form: MatmulForm) -> "MatmulProblem":
        """The problem of a nest for which there is no `refusal`. Groups never lie along its N."""
        ordered = _in_kernel_order(nest)
        if (groups := form.groups) is None:
            return cls(ordered, form)
        if len(ordered.shape) == len(form.shape):
            ordered = ordered.map_views(lambda view: view.unsqueeze(0, groups.ends.shape[0]))
        problem = cls(ordered, replace(form, groups=replace(groups, matrices=())))
        if not groups.matrices:
            return problem
        problem = problem.swapped() if groups.along is Ragged.N else problem
        between = groups.matrices[0].strides[0]
        return problem.with_operands(lambda a, b: (a, replace(b, strides=(between, *b.strides[1:]))))

    @staticmethod
    def refusal(nest: Nest, form: MatmulForm) -> str | None:
        """Why the kernel cannot take this matmul, if it cannot."""
        expression, ordered = nest.expression, _in_kernel_order(nest)
        if any(expression.nodes[i].op is Op.BITCAST for i in expression.needed_for(matmul_sums(expression))):
            return "an operand is reinterpreted as another type"
        if len(ordered.reduced) > 1:
            return "K spans several axes of an operand"
        if any(size > MAX_EXTENT for size in ordered.shape):
            return f"an axis is longer than {MAX_EXTENT}"
        if any(isinstance(view.buffer, Derived) for view in form.views):
            return "its scales or its groups are not in memory"
        batches = ordered.shape[:-3]
        counts_groups = form.groups and form.ragged is Ragged.K and batches == form.groups.ends.shape
        if form.shape and (ordered.shape[-3:] != form.shape or (batches and not counts_groups)):
            return "an operand with scales or groups is broadcast"
        return None

    @property
    def m(self) -> int:
        return len(self.nest.shape) - 3

    @property
    def n(self) -> int:
        return self.m + 1

    @property
    def k(self) -> int:
        return self.m + 2

    @cached_property
    def a(self) -> list[Access]:
        views = dict.fromkeys(a for a, _ in operand_pairs(self.nest))
        return [_operand_access(view, self.m) for view in views]

    @cached_property
    def b(self) -> list[Access]:
        views = dict.fromkeys(b for _, b in operand_pairs(self.nest))
        return [_operand_access(view, self.n) for view in views]

    @cached_property
    def epilogue_operands(self) -> dict[int, View | Scalar]:
        """What the expression reads besides its sums, by position."""
        expression = self.nest.expression
        nodes = (
            expression.nodes[i] for i in expression.needed_for(expression.results, matmul_sums(expression))
        )
        positions = sorted(node.literal for node in nodes if node.op is Op.OPERAND)
        return {position: self.nest.operands[position] for position in positions}

    @cached_property
    def epilogue(self) -> list[Access]:
        """The tensors that the epilogue loads, and then those that it stores."""
        loads = (
            op for op in self.epilogue_operands.values() if isinstance(op, View) and op.buffer is not IOTA
        )
        return [
            *(Access.of(self.nest, load, is_store=False) for load in loads),
            *(Access.of(self.nest, store, is_store=True) for store in self.stores),
        ]

    @property
    def reduced_blocks(self) -> tuple[int, int]:
        """The axis along which the epilogue reduces, if it does, and how many elements at a time."""
        if (partials := self.form.partials) is None:
            return self.n, self.form.row_block or 1
        return self.m if partials is Partials.M else self.n, partials.block

    @property
    def stores(self) -> tuple[View, ...]:
        """The nest's stores. In one with an element for each reduced block, the axis of K counts blocks."""
        axis, block = self.reduced_blocks
        blocks = ceil_div(self.nest.shape[axis], block)
        return tuple(
            each.narrow(self.k, 0, blocks) if each.strides[self.k] else each for each in self.nest.stores
        )

    def swapped(self) -> "MatmulProblem":
        """The same work as the transposed matmul: A and B change places, and so do M and N."""
        order = [*range(self.m), self.n, self.m, self.k]
        nest, form = self.nest.map_views(lambda view: view.take(order)), self.form.swapped(len(self.a))
        return replace(self, nest=nest, form=form).with_operands(lambda a, b: (b, a))

    def with_operands(self, change: Callable[[View, View], tuple[View, View]]) -> "MatmulProblem":
        """The problem with other views for the A and the B of each sum."""
        nest, builder, sums = self.nest, NestBuilder(), {}
        for position, pair in zip(matmul_sums(nest.expression), operand_pairs(nest), strict=True):
            a, b = (builder.operand(view).cast(Element.F32) for view in change(*pair))
            sums[position] = (a * b).apply(Op.SUM_OF)
        return replace(self, nest=builder.finish(builder.inline(nest, sums), nest.stores, nest.reduced))

    def inner_axis(self, operand: Access, outer: int) -> int:
        """The axis along which A or B is contiguous for the kernel. `outer` is its M or N."""
        if self.form.ragged is Ragged.K:
            # A group may start anywhere, and along the innermost axis a box must start on 16 bytes.
            return outer
        # Only 16-bit types can be transposed on their way into the tensor cores.
        innermost = next(axis for axis in reversed(operand.axes) if axis in (outer, self.k))
        return innermost if operand.element_bytes == Element.F16.bytes else self.k

    def needs_copy(self, operand: Access, outer: int) -> bool:
        """Whether TMA cannot bring A or B to the tensor cores from where it lies."""
        return (
            self.k not in operand.axes
            or operand.axes[-1] != self.inner_axis(operand, outer)
            or any(operand.tma_findings())
        )

    @property
    def copies(self) -> int:
        """How many operands need a copy."""
        sides = (self.a, self.m), (self.b, self.n)
        return sum(self.needs_copy(each, outer) for operands, outer in sides for each in operands)

    def why_not_tma(self, access: Access) -> str | None:
        """Why one of the epilogue's tensors has to go by pointer, if it has to."""
        moving = [axis for axis in (self.m, self.n) if axis in access.axes]
        if not moving:
            return "one element for each matmul of the batch"
        if access.is_store and len(moving) == 1:
            return "it is only one row or column of each result"
        if not access.is_store and self.form.ragged is Ragged.M and self.m in moving:
            return "a tile must not read the rows of another group, which may be overwritten"
        return problems_of(_tma_findings(access, (self.m, self.n))) or None

    @property
    def matrices_by_pointer(self) -> int:
        """How many of the epilogue's tensors run along both M and N, and may have to go without TMA."""
        matrices = (access for access in self.epilogue if {self.m, self.n} <= set(access.axes))
        return sum(self.form.ragged is Ragged.M or bool(self.why_not_tma(access)) for access in matrices)

    @property
    def is_wasteful(self) -> bool:
        """Whether a split axis leaves the tiles mostly empty, or the epilogue would be uncoalesced."""
        a, b = self.a[0].view, self.b[0].view
        for own, other, axis in () if self.form.groups else ((a, b, self.m), (b, a, self.n)):
            if _only_along(own, other, range(self.m)) and hint(self.nest.shape[axis]) < WGMMA_ROWS:
                return True
        views = (access.view for access in self.epilogue)
        return any(view.strides[self.m] > 1 and view.strides[self.n] > 1 for view in views)


def matmul_sums(expression: ScalarExpr) -> list[int]:
    """The positions of the reductions along K. Any other reduction needs one, and is the epilogue's."""
    every = expression.reductions
    return [i for i in every if set(every).isdisjoint(expression.needed_for(expression.nodes[i].inputs))]


def operand_pairs(nest: Nest) -> list[tuple[View, View]]:
    """The A and the B of each sum: the loads that are cast, multiplied and summed."""
    nodes = nest.expression.nodes

    def load(position: int) -> View:
        while nodes[position].op is not Op.OPERAND:
            (position,) = nodes[position].inputs
        view = nest.operands[nodes[position].literal]
        assert isinstance(view, View)
        return view

    terms = (nodes[nodes[total].inputs[0]] for total in matmul_sums(nest.expression))
    return [(load(term.inputs[0]), load(term.inputs[1])) for term in terms]


def _in_kernel_order(nest: Nest) -> Nest:
    """Of several axes that could be M or N, all but one become batch axes."""
    merged = Nest(nest.operands, nest.expression, nest.stores, nest.reduced).coalesced(nest.stores[0])
    # Two spare axes stand in for an M or an N of extent 1.
    spare = len(merged.shape)
    padded = merged.map_views(lambda view: view.unsqueeze(spare).unsqueeze(spare))
    a, b = operand_pairs(padded)[0]
    kept = [axis for axis in range(spare) if axis not in padded.reduced]

    def best(own: View, other: View, default: int) -> int:
        def merit(axis: int) -> tuple[bool, bool, int]:
            size = hint(own.shape[axis])
            return own.strides[axis] == 1, padded.stores[0].strides[axis] == 1 and size >= WGMMA_ROWS, size

        axis = max(_only_along(own, other, kept), key=merit, default=default)
        # Single elements that lie 16 bytes apart are rows of one to TMA. Each line then takes a tile.
        is_sparse = not any(stride * own.element.bytes % TMA_UNIT_BYTES for stride in own.strides)
        return default if is_sparse and hint(own.shape[axis]) < _MAX_SINGLE_LINES else axis

    m, n = best(a, b, spare), best(b, a, spare + 1)
    order = [*(axis for axis in kept if axis not in (m, n)), m, n, *padded.reduced]
    ordered = padded.map_views(lambda view: view.take(order))
    return replace(ordered, reduced=tuple(range(len(order) - len(padded.reduced), len(order))))


def _only_along(own: View, other: View, axes: Sequence[int]) -> list[int]:
    return [axis for axis in axes if own.strides[axis] and not other.strides[axis]]


def _operand_access(view: View, outer: int) -> Access:
    """A and B keep both axes of their matrices, even one of extent 1."""
    axes = memory_order(view)
    if outer not in axes:
        axes = (outer, *axes) if axes and view.strides[axes[-1]] == 1 else (*axes, outer)
    return Access(view, False, axes, False)


def _tma_findings(access: Access, matrix_axes: Sequence[int]) -> list[Finding]:
    found = list(access.tma_findings())
    if not found and access.axes[-1:] not in [(axis,) for axis in matrix_axes]:
        problem = "its contiguous axis must run along the rows or the columns of its matrices"
        found.append(Finding("INNER-STRIDE", problem, "make one of those contiguous"))
    return found
