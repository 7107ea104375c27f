"""What the second release, cf9fad3, stored and named still works.

tests/data/cf9fad3 is that release's own output, with its folder's name changed to ~/lab, and is
never regenerated. `real-check` is from a real server, and the rest from the stand-in.
"""

import json

import pytest

from tests.store.test_release_4cd4f5e import assert_holds, with_a_release
from tests.support.lab import CELL, DRAFTING, ROOT

FROZEN = ROOT / "tests" / "data" / "cf9fad3"


@pytest.fixture
def frozen(lab, monkeypatch):
    return with_a_release(lab, monkeypatch, FROZEN)


def then(name):
    return json.loads((FROZEN / name).read_text())


@pytest.mark.parametrize("folder", ["check", "tune", "gate", "out", "real-check"])
def test_every_figure_is_the_same_however_often_it_is_reported(frozen, folder):
    frozen.out = frozen.folder / folder
    for _ in range(2):
        assert frozen.specdec("report", frozen.out)[0] == 0
    stored = then(f"{folder}/summary.json")
    assert_holds(frozen.read("summary.json"), stored | {"warnings": {}, "notes": {}})
    if folder == "gate":
        assert_holds(frozen.read("gate.json"), then("gate/gate.json"))


def test_figures_from_slices_are_worked_out_again_without_their_report(frozen):
    frozen.out = frozen.folder / "check"
    (frozen.out / "summary.json").unlink()
    frozen.specdec("report", frozen.out)
    stored = then("check/summary.json")["cells"][-1]
    assert frozen.own()["time_saved"] == pytest.approx(
        stored["time_saved"], abs=0.01
    )  # by whole replies


def test_its_runs_are_found_and_nothing_is_measured_again(frozen):
    cells = frozen.run("final", "ksweep")
    assert all(cell["reused"] for cell in cells.values())
    assert frozen.journal("start", "standin") == []


def test_its_stored_baseline_still_gates(frozen):
    frozen.build("standin", round_ms=60.0)
    assert frozen.gate("saved")[CELL]["cause"] == "round-cost"


def test_its_recorded_traffic_replays(frozen):
    assert frozen.check("--prompts", "traffic.jsonl", "--", *DRAFTING)[0] == 0
    assert frozen.own()["n"] == 6
    assert frozen.own()["conversations"] == 3
