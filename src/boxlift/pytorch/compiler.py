"""From Dynamo's graph, through AOTAutograd, to a graph of fused regions and what is left to PyTorch."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import fx
from torch._decomp import get_decompositions
from torch._dynamo.backends.common import aot_autograd
from torch._functorch.aot_autograd import make_boxed_func  # type: ignore[attr-defined]

from boxlift.errors import InputError
from boxlift.pytorch.options import parse_options
from boxlift.pytorch.partition import partition

# These break into views and elementwise ops only, so nothing slower is left behind.
_DECOMPOSED = [torch.ops.aten.glu, torch.ops.aten.log_sigmoid_forward]


def backend(
    graph: fx.GraphModule,
    example_inputs: Sequence[Any],
    *,
    options: Mapping[str, Any] | None = None,
    mode: str | None = None,
) -> Callable[..., Any]:
    """What `torch.compile(backend="boxlift")` calls."""
    if mode is not None:
        raise InputError(f"boxlift has no mode {mode!r}: leave `mode` out, and use `options`")
    parsed = parse_options(options or {})
    # Dynamo calls the user's variable `x` "L_x_".
    names = [
        str(node.target).removeprefix("L_").strip("_") for node in graph.graph.find_nodes(op="placeholder")
    ]

    def compile_graph(aten_graph: fx.GraphModule, _: Sequence[Any]) -> Any:
        user_names = {
            node: names[node.meta["desc"].idx]
            for node in aten_graph.graph.find_nodes(op="placeholder")
            if type(node.meta.get("desc")).__name__ == "PlainAOTInput"
        }
        return make_boxed_func(partition(aten_graph, parsed, user_names).forward)

    compile_with_autograd = aot_autograd(
        fw_compiler=compile_graph,
        decompositions=get_decompositions(_DECOMPOSED),
        keep_inference_input_mutations=True,
    )
    return compile_with_autograd(graph, example_inputs)
