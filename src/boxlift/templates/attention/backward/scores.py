"""What a warpgroup computes for each score between its wgmmas: the probability, and the gradient."""

import functools
import math
import operator
from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import islice

from boxlift import language as bl
from boxlift.language.control import either
from boxlift.language.tensors.groups import Predicate
from boxlift.language.threads import reread_thread_index
from boxlift.layout import LinearLayout
from boxlift.target.fragments import WGMMA_ROWS
from boxlift.templates.attention.backward.plan import BackwardPlan, CapturedPlan, Operands
from boxlift.templates.attention.backward.walk import Step, Walk
from boxlift.templates.attention.captured import coordinates_at, thread_offsets
from boxlift.templates.attention.match import LOG2_E
from boxlift.templates.attention.mods import ModPlan, apply_mod, score_position
from boxlift.templates.attention.problem import KEY, QUERY
from boxlift.templates.attention.registers import depending_on, pinned
from boxlift.templates.indexed import IndexedTensor
from boxlift.templates.operands import Route
from boxlift.templates.position import TilePosition
from boxlift.templates.signature import Parameter

LOG_SUM_EXP, DELTA = range(2)
"""The positions of the statistics."""
_WORD_BITS = 32


def load_statistics(plan: BackwardPlan, parameters: Sequence[Parameter], at: TilePosition) -> list[bl.Tensor]:
    """The log-sum-exp as `ScoreTile` takes it, and minus delta, for the queries `at` a position."""
    log_sum, delta = (
        bl.load(at.block_pointer(*each), at.layout_along(each[0].axes)).to_layout(at.layout_along([QUERY]))
        for each in zip(plan.statistics, parameters, strict=True)
    )
    if not plan.is_base_2 and plan.score_mod is None:
        log_sum *= LOG2_E
    # In a row that is wholly masked, every probability is then 0 and not NaN.
    return [bl.select(log_sum == -math.inf, math.inf, log_sum), -delta]


def finite_sizes(log_sum: bl.Tensor) -> bl.Tensor:
    """The magnitudes of what `load_statistics` gave, with 0 for a row that is wholly masked."""
    return bl.select(log_sum == math.inf, 0.0, abs(log_sum))


class ScoreTile:
    """One warpgroup's part of a step's scores. Its rows are the owned positions."""

    def __init__(
        self,
        plan: BackwardPlan,
        parameters: Operands[Parameter],
        walk: Walk,
        step: Step,
        corner: tuple[bl.Value, bl.Value],
    ) -> None:
        """`corner` is the part's first position along the owned axis and along the streamed one."""
        self._plan, self._parameters, self._walk, self._step = plan, parameters, walk, step
        self._matrix = LinearLayout.wgmma_accumulator(WGMMA_ROWS, plan.config.score_columns)
        query, key = (0, 1) if plan.owner == QUERY else (1, 0)
        stops = step.owned[1], step.stop
        if plan.captured:
            # The scatters compare each column with these, and ptxas would prepare that ahead of the loop.
            stops = step.anew(stops[0]), step.anew(stops[1])
        self.at = score_position(
            self._matrix.permuted((None, None, query, key)),
            tuple(map(step.anew, (walk.batch, step.head, corner[query], corner[key]))),
            (*walk.extents[:QUERY], stops[query], stops[key]),
        )
        self._allowed = self._mask_mod_bits(plan.mask_mod) if plan.mask_mod else []

    def _mask_mod_bits(self, mask_mod: ModPlan) -> list[bl.Value]:
        """A bit for each score. The mod runs ahead of the matmuls, while their registers are still free."""
        words = [bl.Variable(bl.constant(0, bl.u32)) for _ in self.at.layout.indices[::_WORD_BITS]]
        with bl.when(self._step.is_partial):
            reread_thread_index()
            allowed = list(apply_mod(mask_mod, self._parameters.mask_mod, self.at)[0].values)
            for number, word in enumerate(words):
                own = allowed[number * _WORD_BITS :][:_WORD_BITS]
                bits = (each.cast(bl.u32) << position for position, each in enumerate(own))
                word.value = pinned(functools.reduce(operator.or_, bits))
        return [word.value for word in words]

    def probabilities(
        self, products: bl.Tensor, log_sum: Callable[[], bl.Tensor], is_large: Predicate
    ) -> tuple[bl.Tensor, list[bl.Tensor]]:
        """P as an operand of wgmma, and what `gradient` needs: P times each derivative of `score_mod`.

        `log_sum` loads the log-sum-exp, and `is_large` says whether it is too large for an FMA.
        """
        plan, products = self._plan, bl.Tensor(products.values, self.at.layout)
        derivatives: list[bl.Tensor] = []
        if plan.score_mod is None:
            # The first side rounds as the forward does. Its clamp is for the log-sum-exp of another kernel.
            values = either(
                is_large,
                lambda: bl.minimum(products * plan.scale * LOG2_E - log_sum(), 0.0).values,
                lambda: bl.math.fma(products, plan.scale * LOG2_E, -log_sum()).values,
            )
            exponent = bl.Tensor(values, self.at.layout)
        else:
            score, *derivatives = apply_mod(
                plan.score_mod, self._parameters.score_mod, self.at, products * plan.scale
            )
            # A mod may add a huge number to a whole row, which leaves no digits for an FMA to cancel.
            exponent = score * LOG2_E - log_sum() if plan.is_base_2 else (score - log_sum()) * LOG2_E
        exact = bl.math.exp2(exponent, approx=True)
        if plan.has_unit_derivatives:
            (exact,) = self._masked([exact])
            rounded, weights = exact.cast(plan.element), [exact] * (1 + len(plan.captured))
        else:
            # P waits for its wgmma in 16 bits, which leaves room for the derivatives.
            rounded, *weights = self._masked([exact.cast(plan.element), *(exact * d for d in derivatives)])
        return bl.Tensor(rounded.values, self._matrix), weights

    def gradient(self, weights: Sequence[bl.Tensor], products: bl.Tensor) -> bl.Tensor:
        """dS as an operand of wgmma, from `dP - delta`. It stores the captured tensors' gradients too."""
        plan, centered = self._plan, bl.Tensor(products.values, self.at.layout)
        parameters = iter(self._parameters.captured)
        for each, weight in zip(plan.captured, weights[1:], strict=True):
            self._store_captured(each, list(islice(parameters, len(each.operands))), weight * centered)
        return bl.Tensor((weights[0] * centered).cast(plan.element).values, self._matrix)

    def _masked(self, tensors: Sequence[bl.Tensor]) -> list[bl.Tensor]:
        """The tensors with zeros where a score is masked or does not exist. Most tiles skip this."""
        held = [bl.Variable(each) for each in tensors]

        def keep_where(is_kept: bl.Tensor) -> None:
            for each in held:
                each.value = bl.select(is_kept, each.value, 0)

        if self._allowed:
            with bl.when(self._step.is_partial):
                keep_where(_unpacked(self._allowed, self.at.layout))
        with bl.when(self._is_cut()):
            reread_thread_index()
            keep_where(self._inside())
        return [each.value for each in held]

    def _is_cut(self) -> bl.Value | bool:
        """Whether the tile crosses the diagonal, or an end of the scores or of a block of the mask."""
        at, step = self.at, self._step
        ends = {axis: at.origin[axis] + at.layout.shape[axis] for axis in (QUERY, KEY)}
        reasons: list[bl.Value | bool] = [at.axes[axis].extent < end for axis, end in ends.items()]
        if step.owned[0] is not None:
            reasons.append(step.owned[0] > at.origin[self._plan.owner])
        if self._plan.causal:
            reasons.append(ends[KEY] - 1 > at.origin[QUERY] + self._walk.diagonal)
        return functools.reduce(operator.or_, reasons)

    def _inside(self) -> bl.Tensor:
        """What is left of a tile that is cut. That is one stretch of each row, and so one comparison."""
        plan, at, step = self._plan, self.at, self._step
        rows = coordinates_at(at, plan.owner)
        start, stop = step.owned
        high = bl.select(rows < stop if start is None else (rows >= start) & (rows < stop), step.stop, 0)
        # Counted from the thread's own first column, each of its columns is a constant.
        columns = thread_offsets(at.layout, plan.streamed_axis)
        first = coordinates_at(at, plan.streamed_axis).values[0]
        if plan.causal and plan.owner == KEY:
            low = rows - self._walk.diagonal
            return (columns - (low - first)).cast(bl.u32) < bl.maximum(high - low, 0).cast(bl.u32)
        if plan.causal:
            high = bl.minimum(high, rows + self._walk.diagonal + 1)
        return columns < high - first

    def _store_captured(self, plan: CapturedPlan, parameters: Sequence[Parameter], value: bl.Tensor) -> None:
        """Sums first along the axes on which the address does not change, to spare atomics."""
        target, *captured = parameters
        if summed := [axis for axis in (QUERY, KEY) if axis not in plan.target.axes]:
            value = value.sum(summed, keepdims=True)
        at = TilePosition(self.at.layout_along(plan.target.axes), self.at.axes)
        value = value.to_layout(at.layout)
        if plan.target.route is Route.DIRECT:
            bl.store(at.block_pointer(plan.target, target), at.to_store(value, plan.target))
            return
        # A sum counts even where the first of its elements lies past the end.
        axes = (replace(each, inside=1) if axis in summed else each for axis, each in enumerate(at.axes))
        # Indices that are computed again here need no registers from the mod's loads until now.
        origin = [depending_on(self._step.first + 1, each) for each in at.origin]
        at = replace(at, axes=tuple(axes)).moved_to(origin)
        indices = apply_mod(plan.indices, captured, at) if plan.indices else []
        IndexedTensor(plan.target, target).store(value, indices, at)


def _unpacked(words: Sequence[bl.Value], layout: LinearLayout) -> bl.Tensor:
    places = (divmod(position, _WORD_BITS) for position in range(len(layout.indices)))
    return bl.Tensor(bl.concatenate([words[word] & (1 << bit) for word, bit in places]) != 0, layout)
