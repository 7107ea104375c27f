"""Ctrl-C: what is known is printed, and the exit status says that it was interrupted."""

import signal
import subprocess
import sys
import weakref

import pytest

from pytest_specdec.errors import explained
from pytest_specdec.measure.group import Group
from tests.support.lab import CELL, DRAFTER, SOLO, flat, wait_for


@pytest.fixture
def press_when(monkeypatch):
    """Ctrl-C comes before the first launch for which `condition(launches so far)` holds."""

    def arrange(condition):
        launch, groups = Group.launch, []

        def interrupted(group, *arguments, **keywords):
            if condition(len(groups)):
                raise KeyboardInterrupt
            groups.append(group)
            return launch(group, *arguments, **keywords)

        monkeypatch.setattr(Group, "launch", interrupted)

    return arrange


def verdicts(lab):
    return {cell["id"]: cell["verdict"] for cell in lab.read("gate.json")["cells"]}


def test_the_gate_prints_its_figures_and_passes_no_cell_that_it_did_not_reach(lab, press_when):
    lab.suite(DRAFTER + '[[target]]\nname = "u"\nmodel = "draft.gguf"\n')
    press_when(lambda launches: launches == 1)
    words = ["--server", lab.build("slow", round_ms=60.0), "--against", "build", "--out", lab.out]
    status, output = lab.specdec("gate", *words)
    assert status == 130
    assert f"Hold. For {CELL}, decoding speed changed by -50.0%" in flat(output)
    assert verdicts(lab)["u-solo"] == "inconclusive"
    assert not (lab.out / "history.jsonl").exists()


def test_a_gate_that_measured_nothing_blames_no_build(lab, press_when):
    press_when(lambda launches: True)
    assert lab.specdec("gate", "--against", "build", "--out", lab.out)[0] == 130
    assert verdicts(lab) == {SOLO: "inconclusive", CELL: "inconclusive"}


def test_tune_prints_the_search_so_far(lab, press_when):
    press_when(lambda launches: launches == 2)
    status, output = lab.specdec("tune", "--k", "2,3", "--p-min", "0", "--out", lab.out)
    assert status == 130
    assert CELL in output.partition("The search so far")[2]
    assert "No winner was confirmed" in output


def test_bisect_prints_the_builds_that_are_left(lab, monkeypatch):
    def interrupted(*_):
        raise KeyboardInterrupt

    monkeypatch.setattr("pytest_specdec.jobs.bisect._try", interrupted)
    lab.build("bad", wont_start_with="-m")
    status, output = lab.specdec("bisect", "build", "between", "bad", "--budget", "1s")
    assert status == 130
    assert "again with these builds: build between bad" in output


def in_an_import(folder):
    """Compiled modules, such as numpy's, turn it into an ImportError."""
    (folder / "touchy.py").write_text(
        "import signal\ntry:\n    signal.raise_signal(signal.SIGINT)\n"
        "except KeyboardInterrupt:\n    raise ImportError from None\n"
    )
    __import__("touchy")


def in_a_finalizer(_):
    weakref.finalize(set(), signal.raise_signal, signal.SIGINT)


@pytest.mark.parametrize("press", [in_an_import, in_a_finalizer])
def test_ctrl_c_is_neither_lost_nor_taken_for_a_failure(tmp_path, monkeypatch, press):
    monkeypatch.syspath_prepend(tmp_path)
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt), explained():
            press(tmp_path)
            wait_for(lambda: False, 10)
    finally:
        signal.signal(signal.SIGINT, before)


def test_ctrl_c_while_the_program_loads_shows_no_traceback(tmp_path):
    (tmp_path / "click.py").write_text("import signal\nsignal.raise_signal(signal.SIGINT)\n")
    ended = subprocess.run(
        [sys.executable, "-m", "pytest_specdec", "--help"],
        cwd=tmp_path,
        capture_output=True,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    )
    assert ended.returncode == 130
    assert ended.stderr == b""
