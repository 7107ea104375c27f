"""Results as frames, measuring from Python, and comparing folders."""

import json
import shutil

import pytest

import pytest_specdec
from pytest_specdec.records import Hardware, RunKey
from tests.support.lab import CELL, DRAFTER, NGRAM, ROOT, flat


@pytest.mark.slow
def test_run_gives_current_rows_only_each_beside_its_baseline(lab):
    lab.suite(DRAFTER + 'vary = { "-ctk" = "q8_0" }\n' + NGRAM, "[ksweep]\nk = 3")
    pytest_specdec.run(out="out")
    results = pytest_specdec.run("specdec.toml", ["final", "ksweep"], out=lab.out, fresh=True)
    cells, replies, rounds = results.cells, results.replies, results.rounds
    assert len(cells) == 8
    assert len(replies) == 48
    assert not replies.duplicated(["cell", "prompt"]).any()
    name = "t-ctk_q8_0-small-k3"
    own, row = replies[replies.cell == name], cells[cells.cell == name].iloc[0]
    assert own.tok_per_s.mean() / own.baseline_tok_per_s.mean() == pytest.approx(row.speedup)
    assert (own.alpha.mean(), set(own["-ctk"])) == (pytest.approx(row.alpha), {"q8_0"})
    assert row.speedup_low < row.speedup < row.speedup_high
    totals = rounds[rounds.cell == name].groupby("prompt", observed=True)[["accepted", "round"]]
    assert totals.sum().accepted.sum() == row.draft_n_accepted
    assert totals.max()["round"].sum() == own.rounds.sum()


def test_every_column_is_documented(lab):
    results, page = pytest_specdec.run(), (ROOT / "docs" / "python.md").read_text()
    assert [name for name in (*results.replies, *results.rounds) if f"`{name}`" not in page] == []


def test_load_changes_nothing_and_opens_format_1(lab):
    shutil.copytree(ROOT / "tests/data/format1/real", lab.out)
    before = sorted(lab.out.rglob("*"))
    assert pytest_specdec.load("out").replies.groupby("cell").size().tolist() == [12] * 6
    assert sorted(lab.out.rglob("*")) == before


def test_a_folder_of_failed_cells_gives_empty_frames(lab):
    lab.build(wont_start_with="-m")
    results = pytest_specdec.run()
    assert (len(results.cells), len(results.replies), len(results.rounds)) == (2, 0, 0)


@pytest.mark.parametrize(
    ("folder", "message"),
    [("nowhere", "no folder"), ("build", "holds no results"), ("out", "Upgrade")],
)
def test_a_missing_foreign_or_later_folder_is_a_clear_error(lab, folder, message):
    lab.run()
    shutil.copytree(lab.out, "sound")
    entry = next((lab.out / "cells").glob("*.json"))
    entry.write_text(json.dumps(json.loads(entry.read_text()) | {"format": 99}))
    with pytest.raises(pytest_specdec.SpecdecError, match=message):
        pytest_specdec.load(folder)
    status, output = lab.specdec("compare", "sound", folder)
    assert status == 4
    assert message in output


def compare(lab):
    pytest_specdec.run(out="second")
    status, output = lab.specdec("compare", "first", "second", "--out", lab.out)
    assert status == 0
    rows = lab.read("compare.json")["rows"]
    return {row["figure"]: row for row in rows if row["cell"] == CELL}, flat(output)


@pytest.mark.slow
def test_compare_gives_an_interval_only_for_what_is_fair(lab):
    lab.prompts(36)
    pytest_specdec.run(out="first")
    lab.build(round_ms=36.0, prefill_ms=0.0)
    rows, output = compare(lab)
    assert "Differs build:" in output
    assert "machine:" not in output
    assert [row["differs"] for row in rows.values()] == [None, False, True]
    assert rows["wall speedup"]["change"] == pytest.approx(30 / 36 - 1, abs=0.03)
    lab.build(agreement=0.5, devices=["CUDA0: Card (9000 MiB, 9000 MiB free)"])
    rows, output = compare(lab)
    assert rows["tokens per round"]["differs"]
    assert rows["wall speedup"]["why_not"] == "other machine"
    lab.suite(DRAFTER + NGRAM, decoding="max_tokens = 20")
    rows, output = compare(lab)
    assert not any(row["change_ci"] for row in rows.values())
    assert "settings, max_tokens: 48 -> 20" in output
    assert "t-ngram-k3 (final) is only in second" in output


def test_a_run_key_is_pinned_and_a_field_at_its_default_leaves_it_alone():
    machine = Hardware(system="s", cpu="c", threads=2, cpu_features=[], gpus=[])
    named = {"target": "t", "build": "b", "models": [["m"]], "arguments": [], "prompts": "p"}
    assert RunKey(**named, hardware=machine).digest == "3e67beb06f18c3dc"
    assert RunKey(**named, hardware=machine, raw=False).digest == "3e67beb06f18c3dc"
    assert RunKey(**named, hardware=machine, raw=True).digest != "3e67beb06f18c3dc"
