"""The online softmax of one warpgroup's 64 rows, with the mods and the masks that come before it."""

import functools
import math
import operator
from collections.abc import Callable, Sequence
from dataclasses import replace

from boxlift import language as bl
from boxlift.language.threads import reread_thread_index
from boxlift.layout import BlockShape, LinearLayout
from boxlift.target.fragments import WGMMA_ROWS
from boxlift.templates.attention.captured import thread_offsets
from boxlift.templates.attention.exponents import has_large_shift
from boxlift.templates.attention.match import LOG2_E
from boxlift.templates.attention.mods import ModPlan, apply_mod, invariants
from boxlift.templates.attention.problem import KEY, QUERY
from boxlift.templates.attention.registers import pinned
from boxlift.templates.attention.schedule import Schedule, Step
from boxlift.templates.position import TilePosition
from boxlift.templates.signature import Parameter

_MOD_KEYS = 32
"""A mod works on this many keys at a time, so that what it loads takes few registers."""
_FRAGMENT_COLUMNS = 8


def rows_layout(heads: int, columns: int) -> LinearLayout:
    """An accumulator's layout on the kernel's four axes, with its 64 rows divided among `heads`."""
    flat, queries = LinearLayout.wgmma_accumulator(WGMMA_ROWS, columns), WGMMA_ROWS // heads
    shape = BlockShape((1, heads, queries, columns))

    def moved(basis: int) -> int:
        row, column = (flat.shape.coordinate(basis, axis) for axis in (0, 1))
        return shape.pack((0, *divmod(row, queries), column))

    return LinearLayout(shape, tuple(map(moved, flat.registers)), tuple(map(moved, flat.threads)))


class OnlineSoftmax:
    """Keeps each row's highest score so far, and its sum of weights. Tensors have the kernel's four axes."""

    def __init__(self, schedule: Schedule, at: TilePosition, captured: Sequence[Sequence[Parameter]]) -> None:
        """`at` is where the warpgroup's scores start, and `captured` has the parameters of the two mods."""
        self._schedule, self._plan = schedule, (plan := schedule.plan)
        self._layout, self._query = at.layout, at.origin[QUERY]
        at = TilePosition(rows_layout(plan.config.heads, min(plan.config.keys, _MOD_KEYS)), at.axes)
        self._score_mod, self._mask_mod = (
            _TileMod(mod, parameters, at) if mod else None
            for mod, parameters in zip((plan.score_mod, plan.mask_mod), captured, strict=True)
        )
        # A positive scale changes no maximum, so it can share an FMA with the subtraction.
        self._scales_first = plan.score_mod is not None or plan.scale <= 0
        self._peak = bl.Variable(bl.full(at.layout_along(range(KEY)), -math.inf))
        # A thread sums only its own columns, and the lanes of a row meet once, at the end.
        self._norm = bl.Variable(bl.full(rows_layout(plan.config.heads, _FRAGMENT_COLUMNS), 0.0))

    def update(self, products: bl.Value, step: Step) -> tuple[bl.Tensor, bl.Tensor]:
        """The weights for this thread's part of `q @ k.T`, and the factor by which earlier weights fade."""
        scores = self._masked(bl.Tensor(products, self._layout), step)
        peak = bl.maximum(self._peak.value, scores.max(axis=KEY, keepdims=True))
        shift = bl.select(peak == -math.inf, 0.0, peak)
        factor = LOG2_E * (1 if self._scales_first else self._plan.scale)
        if self._scales_first:
            # A mask may add the lowest float, which leaves no digits for an FMA to cancel.
            exponents = (scores - shift) * factor
        else:
            centered, addend = bl.Variable(scores), bl.Variable(shift * -factor)
            with bl.when(has_large_shift(addend.value)):
                centered.value, addend.value = scores - shift, 0.0
            exponents = bl.math.fma(centered.value, factor, addend.value)
        weights = bl.math.exp2(exponents, approx=True)
        fading = bl.math.exp2((self._peak.value - shift) * factor, approx=True)
        count = self._plan.config.keys // _FRAGMENT_COLUMNS
        sums = functools.reduce(operator.add, (weights.part(i, _FRAGMENT_COLUMNS, KEY) for i in range(count)))
        self._peak.value, self._norm.value = peak, bl.math.fma(self._norm.value, fading, sums)
        return weights, fading

    def finish(self) -> tuple[bl.Tensor, bl.Tensor]:
        """Each row's highest score, and its sum of `exp(score - highest)`. That is 0 if all are masked."""
        peak = self._peak.value if self._scales_first else self._peak.value * self._plan.scale
        return peak, self._norm.value.sum(axis=KEY, keepdims=True)

    def _masked(self, products: bl.Tensor, step: Step) -> bl.Tensor:
        plan, score_mod, mask_mod = self._plan, self._score_mod, self._mask_mod
        scores = bl.Variable(products * plan.scale if self._scales_first else products)
        if score_mod:
            scores.value = score_mod.apply(scores.value, step, lambda _, result: result.cast(bl.f32))
        if mask_mod:
            with bl.when(step.is_partial):
                scores.value = mask_mod.apply(scores.value, step, _kept_where)
        first_limit = step.key_limit
        limits: bl.Tensor | bl.Value = step.key_limit
        if plan.causal:
            diagonal = self._query + self._schedule.diagonal + 1
            first_limit = bl.minimum(diagonal, step.key_limit)
            limits = bl.minimum(products.coordinates(QUERY) + diagonal, step.key_limit)
        with bl.when(step.key + plan.config.keys > first_limit):
            reread_thread_index()
            # Counted from the thread's own first column, each of its columns is a constant.
            own = step.key + products.coordinates(KEY).values[0]
            scores.value = _kept_where(scores.value, thread_offsets(self._layout, KEY) < limits - own)
        return scores.value


class _TileMod:
    """A mod for one tile's queries. What does not depend on the key is computed once."""

    def __init__(self, plan: ModPlan, parameters: Sequence[Parameter], at: TilePosition) -> None:
        self._plan, self._parameters, self._at = plan, parameters, at
        self._known = invariants(plan, parameters, at, KEY)

    def apply(
        self, scores: bl.Tensor, step: Step, combine: Callable[[bl.Tensor, bl.Tensor], bl.Tensor]
    ) -> bl.Tensor:
        """`combine` of the scores and the mod's result."""
        width, parts, (*rows, keys) = self._at.layout.shape[KEY], [], self._at.axes
        keys = replace(keys, extent=pinned(keys.extent))
        for number in range(scores.shape[KEY] // width):
            at = replace(self._at, axes=(*rows, replace(keys, origin=step.key + number * width)))
            part = scores.part(number, width, KEY)
            (result,) = apply_mod(self._plan, self._parameters, at, part, known=self._known)
            parts.append(combine(part, result).to_layout(at.layout).values)
        return bl.Tensor(bl.concatenate(parts), scores.layout)


def _kept_where(scores: bl.Tensor, is_kept: bl.Tensor) -> bl.Tensor:
    return bl.select(is_kept.to_layout(scores.layout), scores, -math.inf)
