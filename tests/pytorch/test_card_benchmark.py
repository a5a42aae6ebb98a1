"""The logic of `make gpu-bench`, at small sizes on the emulator, with a scripted clock."""

import itertools
import json

import card
import pytest
import torch
from support.stopwatch import ScriptedStopwatch
from workloads import SMALL, WORKLOADS

CPU = torch.device("cpu")
CASES = [
    card.Case(each, SMALL) for each in WORKLOADS if each.name in ("quantize", "row_norms", "linear_relu")
]


def contenders(**others):
    """Inductor's place is taken by eager, since on a CPU it would build C++."""
    return {
        **card.CONTENDERS,
        "Inductor": card.CONTENDERS["eager"],
        "Inductor TMA": lambda _: 1 / 0,
        **others,
    }


def test_targets_are_judged_and_saved(tmp_path, capsys):
    seconds = {"pointwise": 1e-6, "reduction": 1.2e-6, "matmul": 0.5e-6}
    stopwatch = ScriptedStopwatch(lambda log: seconds[log.launches[0].name] if log.launches else 1e-6)
    assert not card.run(CASES, CPU, stopwatch, tmp_path / "out.json", contenders())
    rows = json.loads((tmp_path / "out.json").read_text())["rows"]
    assert [row["missed"] for row in rows] == [[], ["under 0.9 of a copy", "slower than Inductor"], []]
    assert rows[0]["bytes"] == 192 * 256 * 3
    assert all(list(row["failures"]) == ["Inductor TMA"] for row in rows)
    assert " 2.00\n" in capsys.readouterr().out


@pytest.mark.parametrize("case", CASES, ids=lambda case: case.workload.name)
def test_a_wrong_result_is_not_timed(case):
    def wrong(workload):
        return lambda *inputs: workload.fn(*inputs).roll(1)

    row = card.measure(case, CPU, ScriptedStopwatch(lambda log: 1), {"boxlift": wrong})
    assert "off by" in row.failures["boxlift"]
    assert ("boxlift" not in row.seconds, row.missed) == (True, ["boxlift failed"])


def test_the_time_limit_skips_what_is_left(tmp_path):
    minutes = itertools.count(0, 5 * 60)
    eager = {"boxlift": card.CONTENDERS["eager"]}
    assert not card.run(
        CASES, CPU, ScriptedStopwatch(lambda log: 1), tmp_path / "out.json", eager, minutes.__next__
    )
    assert json.loads((tmp_path / "out.json").read_text())["skipped"] == ["row_norms", "linear_relu"]


def test_the_tuned_column_gives_way_when_time_is_short(tmp_path):
    minutes = itertools.count(0, 2 * 60)
    eager = dict.fromkeys(["boxlift", card.TUNED], card.CONTENDERS["eager"])
    card.run(CASES, CPU, ScriptedStopwatch(lambda log: 1), tmp_path / "out.json", eager, minutes.__next__)
    rows = json.loads((tmp_path / "out.json").read_text())["rows"]
    assert [card.TUNED in row["seconds"] for row in rows] == [True, False, True]
    assert all("no Inductor to compare with" in row["missed"] for row in rows)


def test_inductor_knows_the_options_and_the_headline_products_run():
    card.CONTENDERS["Inductor TMA"](CASES[0].workload)
    for case in card.headline_products():
        row = card.measure(
            card.Case(case.workload, 64),
            CPU,
            ScriptedStopwatch(lambda log: 1),
            {"boxlift": card.with_boxlift},
        )
        assert not row.failures
