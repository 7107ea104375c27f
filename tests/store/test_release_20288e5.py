"""What the third release, 20288e5, stored still opens.

tests/data/20288e5 is that release's own output, and is never regenerated. `real-check` is from a
real server, and the rest from the stand-in.
"""

import json

import pytest

from tests.store.test_release_4cd4f5e import assert_holds, with_a_release
from tests.support.lab import CELL, DRAFTING, ROOT

FROZEN = ROOT / "tests" / "data" / "20288e5"


@pytest.fixture
def frozen(lab, monkeypatch):
    return with_a_release(lab, monkeypatch, FROZEN)


@pytest.mark.parametrize("folder", ["check", "tune", "versus", "gate", "out", "real-check"])
def test_every_figure_is_the_same_however_often_it_is_reported(frozen, folder):
    frozen.out = frozen.folder / folder
    for _ in range(2):
        assert frozen.specdec("report", frozen.out)[0] == 0
    for name in ("summary.json", "gate.json", "versus.json"):
        if (stored := FROZEN / folder / name).exists():
            then = json.loads(stored.read_text())
            figures = {
                key: value for key, value in then.items() if key not in ("warnings", "notes")
            }
            assert_holds(frozen.read(name), figures)


def test_its_runs_are_found_and_nothing_is_measured_again(frozen):
    assert all(cell["reused"] for cell in frozen.run().values())
    assert frozen.journal("start", "standin") == []


def test_its_stored_baseline_still_gates(frozen):
    assert {cell["verdict"] for cell in frozen.gate("saved").values()} == {"unchanged"}
    frozen.build("standin", round_ms=60.0)
    assert frozen.gate("saved")[CELL]["cause"] == "round-cost"


def test_its_recorded_traffic_replays(frozen):
    assert frozen.check("--prompts", "traffic.jsonl", "--", *DRAFTING)[0] == 0
    assert (frozen.own()["n"], frozen.own()["conversations"]) == (4, 1)
