"""Counts the launches and the bytes of whole models at full size, beside Inductor's. Nothing is run."""

import warnings
from collections.abc import Sequence
from statistics import geometric_mean
from typing import Any

import inductor
import torch
from figures import Measured
from networks import NETWORKS
from torch._subclasses import FakeTensorMode
from workloads import FULL, Workload, backward

import boxlift

GIGABYTE = 1e9


def with_boxlift(network: Workload, *, use_templates: bool) -> tuple[int, int]:
    def training_step(*inputs: Any) -> None:
        backward(network.fn(*inputs))

    with torch.device("meta"):
        inputs = network.make(FULL)
    step = training_step if network.trains else network.fn
    log = boxlift.explain(step, *inputs, options={"use_templates": use_templates})
    return len(log.launches) + len(log.fallbacks), log.bytes


def with_inductor(network: Workload) -> tuple[int, int]:
    with FakeTensorMode(allow_non_fake_inputs=True), inductor.fake_h100():
        return inductor.launches_and_bytes(network.fn, network.make(FULL))


def count(network: Workload) -> dict[str, float]:
    torch.compiler.reset()
    with torch.set_grad_enabled(network.trains):
        sides = {
            "inductor_": with_inductor(network),
            "": with_boxlift(network, use_templates=False),
            "templates_": with_boxlift(network, use_templates=True),
        }
    row: dict[str, float] = {f"{side}launches": launches for side, (launches, _) in sides.items()}
    row |= {f"{side}gigabytes": moved / GIGABYTE for side, (_, moved) in sides.items()}
    return row | {
        f"{side}over_inductor": sides[side][1] / sides["inductor_"][1] for side in ("", "templates_")
    }


def measure(names: Sequence[str] = tuple(NETWORKS)) -> Measured:
    warnings.filterwarnings("error", "boxlift could not compile")
    measured: Measured = {}
    for name in names:
        for figure, value in count(NETWORKS[name]).items():
            measured.setdefault(figure, {})[name] = value
    for figure in "over_inductor", "templates_over_inductor":
        measured[figure]["mean"] = geometric_mean(measured[figure].values())
    return measured
