"""Results stored by the first release, 4cd4f5e, open whole and resume.

tests/data/format1 is that release's own output, and is never regenerated. `real` is from a real
server, and the rest from the stand-in behind a program whose hash is the same on every machine.
"""

import json
import shutil

import pytest

from pytest_specdec.machine import device
from tests.support.lab import CELL, ROOT, SOLO

FROZEN = ROOT / "tests" / "data" / "format1"
RUNS = {
    "t-solo-3631b24fd0846c91-1",
    "t-small-k2-11fb1944a223fc03-1",
    "t-small-k3-a0353cc1595a98fe-1",
    "t-ngram-k3-22b951694b714624-1",
}


def with_a_release(lab, monkeypatch, stored):
    monkeypatch.setenv("STANDIN", lab.build("standin"))
    shutil.copytree(stored, lab.folder, dirs_exist_ok=True)
    on_the_frozen_machine(monkeypatch)
    return lab


@pytest.fixture
def frozen(lab, monkeypatch):
    return with_a_release(lab, monkeypatch, FROZEN)


def on_the_frozen_machine(monkeypatch):
    monkeypatch.setattr(device, "_cpu", lambda: ("Test CPU", ["AVX2"]))
    monkeypatch.setattr("platform.system", lambda: "Linux")
    monkeypatch.setattr("platform.machine", lambda: "x86_64")
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")


def assert_holds(now, then, place=""):
    """Every value of then is in now, which may have more keys."""
    if isinstance(then, dict):
        for key, value in then.items():
            assert_holds(now[key], value, f"{place}.{key}")
    elif isinstance(then, list):
        for index, pair in enumerate(zip(now, then, strict=True)):
            assert_holds(*pair, f"{place}[{index}]")
    else:
        assert now == (pytest.approx(then, abs=1e-7) if isinstance(then, float) else then), place


def then(name):
    return json.loads((FROZEN / name).read_text())


@pytest.mark.parametrize("folder", ["out", "gate", "real"])
def test_every_figure_is_the_same(frozen, folder):
    frozen.out = frozen.folder / folder
    assert frozen.specdec("report", frozen.out)[0] == 0
    stored = then(f"{folder}/summary.json")
    assert_holds(frozen.read("summary.json"), stored | {"warnings": {}, "notes": {}})
    if folder == "gate":
        assert_holds(frozen.read("gate.json"), then("gate/gate.json"))


def test_its_runs_are_found_and_nothing_is_measured_again(frozen):
    frozen.run("final", "ksweep")
    cells = frozen.read("summary.json")["cells"]
    assert ({cell["run"] for cell in cells}, frozen.journal("start", "standin")) == (RUNS, [])
    assert_holds(cells, [cell | {"reused": True} for cell in then("out/summary.json")["cells"]])


def test_cells_that_a_later_run_doesnt_select_stay_in_the_report(frozen):
    frozen.run("ksweep")
    assert len(frozen.read("summary.json")["cells"]) == len(then("out/summary.json")["cells"])


def test_an_unfinished_run_goes_on_where_it_stopped(frozen):
    path = frozen.out / "runs" / "t-ngram-k3-22b951694b714624-1" / "results.jsonl"
    path.write_text("".join(path.read_text().splitlines(keepends=True)[:4]))
    cell = frozen.run()["t-ngram-k3"]
    assert cell["n"] == 6
    assert cell["run"] in RUNS
    assert len(frozen.journal("timed", "standin")) == 4


def test_its_stored_baseline_still_gates(frozen):
    frozen.build("standin", round_ms=60.0)
    cells = frozen.gate("saved")
    assert (cells[CELL]["verdict"], cells[CELL]["cause"]) == ("regressed", "round-cost")
    assert cells[SOLO]["old_tok_per_s"] == then("saved/baseline.json")["cells"][0]["tok_per_s"]
