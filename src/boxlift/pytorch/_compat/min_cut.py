"""AOTAutograd's min-cut partitioner, which has Inductor's ops built in as the ones that are cheap."""

from collections.abc import Collection, Sequence
from dataclasses import replace
from typing import Any

from torch import fx
from torch._dynamo.convert_frame import compile_lock
from torch._functorch import partitioners
from torch._ops import OpOverloadPacket


def min_cut_partition(
    joint: fx.GraphModule,
    inputs: Sequence[Any],
    views: Collection[OpOverloadPacket],
    recomputable: Collection[OpOverloadPacket],
    **settings: Any,
) -> tuple[fx.GraphModule, fx.GraphModule]:
    """The forward and the backward graph, given more ops that are views, and more that may be recomputed.

    The partitioner takes no argument for these. Dynamo's lock hides the change from other compilations.
    """
    with compile_lock:
        default = partitioners.get_default_op_list
        known = default()
        extended = replace(
            known,
            view_ops=known.view_ops.union(views),
            recomputable_ops=known.recomputable_ops.union(views, recomputable),
            fusible_ops=known.fusible_ops.union(views, recomputable),
        )
        partitioners.get_default_op_list = lambda: extended
        try:
            return partitioners.min_cut_rematerialization_partition(joint, inputs, **settings)
        finally:
            partitioners.get_default_op_list = default
