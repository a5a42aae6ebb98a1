"""Fuses a computation, and hands each loop nest to its template."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from boxlift.fusion.buffers import Derived
from boxlift.fusion.fuser import Update, fuse
from boxlift.fusion.template_nest import TemplateNest
from boxlift.templates.attention.backward.match import AttentionBackwardNest
from boxlift.templates.attention.backward.plan import TunableAttentionBackward
from boxlift.templates.attention.match import AttentionNest
from boxlift.templates.attention.plan import TunableAttention
from boxlift.templates.matmul.match import MatmulNest
from boxlift.templates.matmul.plan import TunableMatmul
from boxlift.templates.matmul.sharing import share_launches
from boxlift.templates.segment_sum.match import SegmentSumNest, TokenSortNest
from boxlift.templates.segment_sum.plan import TunableSegmentSum, TunableTokenSort
from boxlift.templates.template import PlanOptions, TunableKernel
from boxlift.templates.tiled.match import fits
from boxlift.templates.tiled.plan import TunableStage

_TEMPLATES: dict[type[TemplateNest], Callable[[Any, PlanOptions], TunableKernel]] = {
    AttentionNest: TunableAttention,
    AttentionBackwardNest: TunableAttentionBackward,
    MatmulNest: TunableMatmul,
    SegmentSumNest: TunableSegmentSum,
    TokenSortNest: TunableTokenSort,
}
"""The tiled template takes every nest that none of these matches."""


def tunable_kernels(
    outputs: Sequence[Derived], updates: Sequence[Update], asserting: Sequence[Derived], options: PlanOptions
) -> list[TunableKernel]:
    """The kernels that store `outputs` and make `updates`, in an order in which they can run.

    Raises `Refused` for an op that has to stay with PyTorch.
    """
    kernels: list[TunableKernel] = []
    stages = fuse(outputs, updates, partial(fits, options=options), asserting, list(_TEMPLATES))
    for stage in share_launches(stages, outputs, options.target):
        kernels += [_TEMPLATES[type(nest)](nest, options) for nest in stage if isinstance(nest, TemplateNest)]
        if others := [nest for nest in stage if not isinstance(nest, TemplateNest)]:
            kernels.append(TunableStage(others, options))
    return kernels
