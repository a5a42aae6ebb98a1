import pytest
import torch
from support.against_eager import check, random_tensor

from boxlift.plan import launches
from boxlift.plan.tuning import CANDIDATES


def function(x, y):
    return x * y.T, x.amax(0), x - x.amin(1, keepdim=True)


@pytest.mark.parametrize("tuning", CANDIDATES[1:], ids=str)
def test_every_candidate_gives_eagers_result(tuning, device, monkeypatch):
    plan_section = launches.plan_section
    monkeypatch.setattr(
        launches, "plan_section", lambda nest, options, *_: plan_section(nest, options, tuning)
    )
    x, y = (random_tensor(*shape, dtype=torch.int16) for shape in ([2100, 520], [520, 2100]))
    check(function, x, y, device=device)
