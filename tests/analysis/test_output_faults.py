"""Crashes, hangs, kills, and what is reused afterwards."""

import errno
import json
import os
import resource
import signal

import pytest

from pytest_specdec.errors import StoreError
from pytest_specdec.store import LocalFiles
from tests.support.lab import CELL, DRAFTER, NGRAM, SOLO, is_running, wait_for, write_gguf


def no_server_is_left(lab):
    wait_for(lambda: not any(is_running(start["pid"]) for start in lab.journal("start")), 10)
    return True


@pytest.mark.parametrize("how", [signal.SIGKILL, signal.SIGTERM, signal.SIGINT])
def test_a_killed_run_resumes_and_leaves_no_server(lab, how):
    lab.faults(sleep=0.05)
    process = lab.start_pytest(
        start_new_session=True,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.default_int_handler),
    )
    wait_for(lambda: len(lab.journal("timed")) >= 9)
    os.killpg(process.pid, how)
    assert "Traceback" not in process.communicate()[0]
    assert no_server_is_left(lab)
    lab.faults()
    cells = lab.run()
    assert (cells[CELL]["n"], cells[SOLO]["n"], cells[CELL]["lossless"]) == (12, 12, "identical")
    assert len(lab.journal("timed")) <= 24 + 2


@pytest.mark.parametrize("cell", [CELL, SOLO])
def test_a_torn_line_costs_one_block(lab, cell):
    before = lab.run()
    path = lab.out / "runs" / before[cell]["run"] / "results.jsonl"
    torn = path.read_bytes()[:-40]
    path.write_bytes(torn)
    after = lab.run()
    assert (after[CELL]["n"], after[CELL]["alpha"]) == (12, pytest.approx(before[CELL]["alpha"]))
    assert len(lab.journal("timed")) == 26
    assert path.read_bytes().startswith(torn)


def test_a_finished_run_is_reused_and_fresh_keeps_the_old_one(lab):
    first = lab.run()[CELL]
    again = lab.run()[CELL]
    assert again["reused"]
    assert again["speedup"] == first["speedup"]
    assert len(lab.journal("start")) == 2
    assert f"reused from {first['date'][:10]}" in " ".join(lab.printed.split())
    fresh = lab.run(fresh=True)[CELL]
    assert not fresh["reused"]
    assert fresh["n"] == 12
    assert len(lab.journal("timed")) == 48
    assert (lab.out / "runs" / first["run"] / "results.jsonl").read_text().count("\n") == 12


def test_a_cell_added_later_gets_the_baseline_beside_it(lab):
    lab.run()
    lab.suite(DRAFTER + "min_speedup = 1.1\n" + NGRAM)
    cells = lab.run()
    assert [(cell["n"], cell["reused"]) for cell in cells.values()] == [
        (12, False),
        (12, True),
        (12, False),
    ]
    assert len(lab.journal("timed")) == 48


CHANGES = {
    "build": lambda lab: lab.build(round_ms=31.0),
    "model": lambda lab: write_gguf(lab.folder / "draft.gguf", block_count=3),
    "arguments": lambda lab: lab.suite(DRAFTER + 'args = "-fa on"'),
    "sampling": lambda lab: lab.suite(decoding="max_tokens = 48\nseed = 1"),
    "threads": lambda lab: lab.suite(tables="[measure]\nthreads = 99"),
    "prompt": lambda lab: lab.prompts(11, {"id": "p11", "prompt": "other", "domain": "chat"}),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_changed_input_is_never_reused(lab, change):
    before = lab.run()[CELL]["run"]
    CHANGES[change](lab)
    after = lab.run()[CELL]
    assert after["run"] != before
    assert after["n"] == 12
    assert not after["reused"]


@pytest.mark.parametrize(
    ("fault", "timed", "starts"), [("crash", 12, 3), ("hang", 11, 3), ("error", 12, 2)]
)
def test_one_fault_fails_the_cell_and_the_run_goes_on(lab, fault, timed, starts):
    lab.suite(tables="[measure]\ntimeout = 2")
    lab.faults(cell={"on": "<5>", "do": fault, "once": True})
    cell = lab.run()[CELL]
    assert (cell["n"], len(lab.journal("start"))) == (timed, starts)
    assert cell["findings"][0]["fails"]
    assert "on p5" in cell["findings"][0]["headline"]
    assert no_server_is_left(lab)
    assert lab.run()[CELL]["findings"] == []


def test_restarts_are_bounded(lab):
    lab.faults(cell={"on": "question", "do": "crash"})
    cells = lab.run()
    assert (cells[CELL]["status"], cells[SOLO]["n"], len(lab.journal("start"))) == ("failed", 12, 7)
    assert "GGML_ASSERT" in cells[CELL]["reason"]


def test_a_cell_that_lost_a_tenth_fails_and_is_tried_again(lab):
    lab.faults(cell={"on": "<1", "do": "error"})
    cell = lab.run()[CELL]
    assert (cell["status"], cell["excluded"]) == ("failed", {"error": 3})
    lab.faults()
    assert lab.run()[CELL]["n"] == 12


def test_a_server_that_cant_start_fails_only_its_cell(lab):
    lab.build(wont_start_with="draft.gguf")
    lab.suite(DRAFTER + NGRAM)
    status, output = lab.pytest()
    assert (status, lab.cells()["t-ngram-k3"]["status"]) == (1, "ok")
    assert "3 failed, 4 passed" in output
    assert "tensor 'blk.0' is missing" in lab.cells()[CELL]["reason"]
    assert "--spec-type draft-simple" in lab.cells()[CELL]["reason"]


def test_a_baseline_that_cant_start_fails_its_cells(lab):
    lab.build(wont_start_with="target.gguf")
    assert "its baseline can't run" in lab.run()[CELL]["reason"]


def test_a_second_run_on_the_folder_is_turned_away(lab):
    with LocalFiles(lab.out).locked():
        status, output = lab.pytest()
    assert (status, lab.journal("start")) == (4, [])
    assert "Another run is using" in output


def test_a_full_disk_stops_the_run_with_one_message_and_loses_nothing(lab):
    lab.build(journal=False)
    status, output = lab.pytest_anew(
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (6000, 6000)),
        env=os.environ | {"PYTHONDONTWRITEBYTECODE": "1"},
    )
    assert status == 4
    assert output.count("Free some space") == 1
    assert "Traceback" not in output
    assert lab.run()[CELL]["n"] == 12


def test_a_full_temporary_folder_is_one_message(lab, monkeypatch):
    def no_room(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr("tempfile.TemporaryFile", no_room)
    status, output = lab.specdec("gate", "--against", "build")
    assert status == 4
    assert "TMPDIR" in output


def test_a_newer_format_is_refused(lab):
    lab.run()
    entry = next((lab.out / "cells").glob("*.json"))
    entry.write_text(json.dumps(json.loads(entry.read_text()) | {"format": 2}))
    with pytest.raises(StoreError, match="Upgrade"):
        lab.run()
