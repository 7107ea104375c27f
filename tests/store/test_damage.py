"""Missing or damaged evidence never improves a verdict."""

import shutil

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from pytest_specdec.errors import StoreError
from pytest_specdec.jobs.publish import read_summary
from tests.support.lab import CELL, DRAFTER, NGRAM, ROOT, SOLO, flat, write_gguf
from tests.support.standin import WRONG

LOSSY = {"swaps": {"9": WRONG}, "faulty_prompt": "<4>"}
GATE = "[gate]\nlaunches = 2\nprompts_per_launch = 6"


def lossy(lab):
    lab.build(**LOSSY)
    lab.run()


def failing(lab):
    lab.faults(cell={"on": "<4>", "do": "error"})
    lab.run()


def regressed(lab):
    lab.suite(tables=GATE)
    lab.build(round_ms=45.0)
    lab.gate(lab.build("old"))


def changed_since_stored(lab):
    lab.suite(tables=GATE)
    lab.run()
    lab.specdec("baseline", lab.out, "saved")
    shutil.rmtree(lab.out)
    lab.build(baseline_swaps={"5": WRONG})
    lab.gate("saved")


def frozen(name):
    return lambda lab: shutil.copytree(ROOT / "tests/data/format1" / name, lab.out)


def bad_verdicts(folder):
    summary = read_summary(folder)
    found = {
        (c.entry.campaign, c.id): "incomplete" if c.is_incomplete else "bad"
        for c in summary.cells
        if (c.lossless == "lossy" or c.faults) and not c.entry.gate
    }
    gated = summary.gate.cells if summary.gate else []
    return found | {c.id: c.verdict for c in gated if c.verdict in ("regressed", "incomplete")}


def damaged(data, how, share):
    lines, at = data.splitlines(keepends=True), int(share * len(data))
    line = int(share * len(lines))
    return {
        "cut": data[:at],
        "empty": b"",
        "delete a line": b"".join(lines[:line] + lines[line + 1 :]),
        "keep lines": b"".join(lines[:line]),
        "delete": None,
    }[how]


@pytest.mark.parametrize(
    "make",
    [lossy, failing, regressed, changed_since_stored, frozen("out"), frozen("gate")],
    ids=["lossy", "failing", "regressed", "stored", "format 1, lossy", "format 1, regressed"],
)
@pytest.mark.slow
def test_no_damage_improves_a_verdict(lab, make):
    make(lab)
    before = bad_verdicts(lab.out)
    assert before
    patterns = ("cells/*", "runs/*/*.jsonl", "runs/*/config.json", "*.json*")
    files = sorted(path for pattern in patterns for path in lab.out.glob(pattern))

    def check(path, how, share):
        data = path.read_bytes()
        spoilt = damaged(data, how, share)
        path.unlink() if spoilt is None else path.write_bytes(spoilt)
        try:
            assert before.keys() <= bad_verdicts(lab.out).keys(), (path, how)
        except StoreError as error:
            assert str(path.relative_to(lab.out)) in str(error)
        finally:
            path.write_bytes(data)

    for path in files:
        check(path, "delete", 0)
    for path in files[:1]:
        for line in range(lines := path.read_text().count("\n")):
            check(path, "delete a line", (line + 0.5) / lines)

    @settings(suppress_health_check=list(HealthCheck))
    @given(
        st.sampled_from(files),
        st.sampled_from(["cut", "empty", "delete a line", "keep lines"]),
        st.floats(0, 0.999),
    )
    def any_damage(path, how, share):
        check(path, how, share)

    any_damage()


def test_a_cut_lossy_cell_is_incomplete_and_is_no_baseline(lab):
    lossy(lab)
    path = lab.out / "runs" / lab.cells()[CELL]["run"] / "results.jsonl"
    path.write_text("".join(path.read_text().splitlines(keepends=True)[:3]) + '{"torn')
    output = flat(lab.specdec("report", lab.out)[1])
    assert "incomplete: 3 of 12 prompts" in output
    assert "results.jsonl has 1 damaged lines" in output
    assert [finding["kind"] for finding in lab.cells()[CELL]["findings"]] == [
        "incomplete",
        "damaged",
    ]
    status, output = lab.specdec("baseline", lab.out, "saved")
    assert status == 4
    assert "incomplete" in output


def test_a_lost_calibration_is_made_again(lab):
    lossy(lab)
    (lab.out / "runs" / lab.cells()[SOLO]["run"] / "calibrations.jsonl").unlink()
    assert (lab.run()[CELL]["lossless"], len(lab.journal("timed"))) == ("lossy", 24)


def test_running_again_mends_a_damaged_index(lab):
    lossy(lab)
    next(lab.out.glob("cells/*small*")).write_text("")
    status, output = lab.specdec("report", lab.out)
    assert status == 4
    assert "cells/final-t-small-k3" in output
    assert lab.run()[CELL]["lossless"] == "lossy"


def test_a_stored_baseline_guards_the_output_of_every_cell(lab):
    changed_since_stored(lab)
    cells = lab.read("gate.json")["cells"]
    assert [(cell["verdict"], cell["cause"]) for cell in cells] == [("regressed", "output")] * 2


@pytest.mark.slow
def test_a_stored_baseline_without_replies_says_so(lab):
    lab.run()
    lab.specdec("baseline", lab.out, "saved")
    path = lab.folder / "saved" / "baseline.json"
    path.write_text(path.read_text().replace('"replies"', '"unknown"'))
    solo = lab.gate("saved")[SOLO]
    assert solo["verdict"] == "inconclusive"
    assert "keeps no replies" in solo["notes"][0]


@pytest.mark.parametrize("model", ["target.gguf", "draft.gguf"])
@pytest.mark.slow
def test_cells_of_a_replaced_model_leave_the_report(lab, model):
    lab.suite(DRAFTER + "k = [2, 3]\n" + NGRAM)
    lab.run()
    old = lab.read("model-hashes.json")[model]
    write_gguf(lab.folder / model, block_count=7)
    assert lab.pytest("-k", "ngram")[0] == 0
    assert list(lab.cells()) == [SOLO, "t-ngram-k3"]
    assert old not in lab.read("model-hashes.json").values()


@pytest.mark.slow
def test_measuring_one_cell_afresh_leaves_the_others(lab):
    lab.suite(DRAFTER + NGRAM)
    before = lab.run()
    lab.pytest("--specdec-fresh", "-k", "ngram")
    requests, after = len(lab.journal("timed")), lab.run()
    assert (len(lab.journal("timed")), after[CELL]["run"]) == (requests, before[CELL]["run"])
    assert after["t-ngram-k3"]["run"] != before["t-ngram-k3"]["run"]


@pytest.mark.slow
def test_a_test_that_crashes_its_worker_fails_the_run(lab):
    (lab.folder / "bench_cases" / "test_mine.py").write_text(
        "import os, pytest\n@pytest.mark.final\n"
        "def test_crash(cell, comparison):\n    os._exit(1)\n"
    )
    status, output = lab.pytest("-n1")
    assert status == 1
    assert "1 failed, 4 passed" in output
    assert "resumed" not in output
