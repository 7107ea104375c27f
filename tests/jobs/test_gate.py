"""The gate, stored baselines, CI exports and bisection, on the stand-in."""

import json
import math
from xml.etree import ElementTree

import pytest

from pytest_specdec.analysis.change.drift import drifts
from pytest_specdec.jobs.bisect import Bisection, TriedBuild, conclusion
from pytest_specdec.records import GatePoint
from tests.support.lab import CELL, DRAFTER, NGRAM, SOLO, write_gguf
from tests.support.standin import NEAR_TIE, WRONG

SHORT = "[gate]\nlaunches = 3\n"


def outcome(cell):
    return cell["verdict"], cell["cause"]


@pytest.mark.parametrize(
    ("new", "solo", "cell"),
    [
        ({}, ("unchanged", None), ("unchanged", None)),
        ({"round_ms": 31.0}, ("unchanged", None), ("unchanged", None)),
        ({"round_ms": 25.0}, ("unchanged", None), ("improved", None)),
        ({"round_ms": 33.0}, ("unchanged", None), ("regressed", "round-cost")),
        ({"agreement": 0.6}, ("unchanged", None), ("regressed", "acceptance")),
        ({"round_ms": 36.0, "token_ms": 24.0}, ("regressed", "decode"), ("regressed", "decode")),
        ({"prefill_ms": 1.5}, ("regressed", "prefill"), ("regressed", "prefill")),
        (
            {"swaps": {"5": WRONG}, "faulty_prompt": "<3>"},
            ("unchanged", None),
            ("regressed", "output"),
        ),
        ({"wont_start_with": "draft.gguf"}, ("unchanged", None), ("regressed", "broken")),
        ({"no_drafts": True}, ("unchanged", None), ("regressed", "broken")),
    ],
)
@pytest.mark.slow
def test_verdicts_and_causes(lab, new, solo, cell):
    lab.build(**new)
    cells = lab.gate(lab.build("old"))
    assert (outcome(cells[SOLO]), outcome(cells[CELL])) == (solo, cell)
    if "round_ms" in new:
        assert cells[CELL]["change"] == pytest.approx(30 / new["round_ms"] - 1)


@pytest.mark.parametrize(
    ("swap", "output", "verdict"),
    [(NEAR_TIE, "near-tie", "unchanged"), (WRONG, "lossy", "regressed")],
)
def test_a_changed_baseline_output_is_judged_by_margins(lab, swap, output, verdict):
    lab.build(baseline_swaps={"5": swap})
    lab.suite("")
    solo = lab.gate(lab.build("old"))[SOLO]
    assert (solo["output"], solo["verdict"]) == (output, verdict)
    assert "Against the old build's output" in " ".join(lab.printed.split())


@pytest.mark.slow
def test_it_measures_anew_with_each_sides_own_arguments(lab):
    lab.suite(tables='[gate]\nold_args = "-fa off"\nnew_args = "-fa on"')
    for _ in range(2):
        lab.gate("build")
    assert len(lab.journal("timed")) == 2 * 2 * 4 * 12
    assert [start["arguments"][-3] for start in lab.journal("start")[:4]] == [
        "off",
        "off",
        "on",
        "on",
    ]


@pytest.mark.slow
def test_noise_takes_every_launch_and_ends_inconclusive(lab):
    lab.build(noise_sd=0.25, launch_sd=0.1)
    lab.suite(
        tables=SHORT + 'tolerance = 0.001\nprompts_per_launch = 2\n[measure]\ntiming = "replies"'
    )
    cells = lab.gate("build").values()
    unclear = [cell for cell in cells if cell["verdict"] == "inconclusive"]
    assert unclear
    assert all(
        cell["launches"] == 3 and cell["more_prompts"] and cell["detectable"] > 0.05
        for cell in unclear
    )


def test_a_spent_budget_stops_after_one_prompt(lab):
    cell = lab.gate("build", budget=0.001)[CELL]
    assert (cell["verdict"], cell["prompts"]) == ("inconclusive", 1)


@pytest.mark.slow
def test_a_cell_that_one_build_lacks_is_never_a_pass(lab):
    lab.suite(NGRAM)
    without = lab.build("old", kinds="none,draft-simple")
    assert lab.gate(without)["t-ngram-k3"]["verdict"] == "inconclusive"
    assert outcome(lab.gate("build", server=without)["t-ngram-k3"]) == ("regressed", "broken")


@pytest.mark.slow
def test_a_changed_default_is_listed_and_felt(lab):
    lab.build(default_p=0.75, p_min_costs=0.3)
    lab.suite(DRAFTER + 'p_min = [0, "server"]')
    cells = lab.gate(lab.build("old", p_min_costs=0.3))
    assert (cells[CELL]["verdict"], cells[f"{CELL}-pserver"]["cause"]) == (
        "unchanged",
        "acceptance",
    )
    assert lab.read("gate.json")["changed_defaults"] == {"p-min": {"old": "0", "new": "0.75"}}
    assert "p-min: 0 -> 0.75" in lab.printed


@pytest.fixture
def stored(lab):
    lab.run()
    assert lab.specdec("baseline", lab.out, "saved")[0] == 0
    assert (lab.folder / "saved" / "baseline.json").stat().st_size < 20_000
    return "saved"


@pytest.mark.slow
def test_against_a_stored_folder_speedups_are_gated_and_tok_per_s_is_not(lab, stored):
    lab.build(round_ms=60.0, token_ms=40.0)
    for against in (stored, lab.out):
        assert {cell["verdict"] for cell in lab.gate(against).values()} == {"unchanged"}
    lab.build(round_ms=36.0)
    assert outcome(lab.gate(stored)[CELL]) == ("regressed", "round-cost")


@pytest.mark.slow
def test_on_other_hardware_only_counts_are_gated(lab, stored):
    gpu = ["CUDA0: Card (16000 MiB, 15000 MiB free)"]
    lab.build(devices=gpu, round_ms=60.0)
    cell = lab.gate(stored)[CELL]
    assert (cell["verdict"], cell["metric"]) == ("unchanged", "tokens per round")
    assert "other hardware" in lab.printed
    lab.build(devices=gpu, agreement=0.6)
    assert outcome(lab.gate(stored)[CELL]) == ("regressed", "acceptance")


@pytest.mark.slow
def test_what_the_stored_baseline_cant_speak_for_is_inconclusive(lab, stored):
    write_gguf(lab.folder / "draft.gguf", block_count=5)
    assert "other models" in lab.gate(stored)[CELL]["notes"][0]
    assert "It has other models." in " ".join(lab.printed.split())
    lab.suite(NGRAM)
    cells = lab.gate(stored)
    assert [cells[name]["verdict"] for name in (CELL, "t-ngram-k3")] == ["inconclusive"] * 2


@pytest.mark.slow
def test_a_stored_baseline_is_held_against_the_cells_that_ran(lab):
    write_gguf(lab.folder / "second.gguf", block_count=5)
    second = '\n[[target]]\nname = "u"\nmodel = "second.gguf"\n'
    lab.suite(DRAFTER + second + NGRAM)
    lab.run()
    assert lab.specdec("baseline", lab.out, "saved")[0] == 0
    output = lab.specdec("gate", "-v", "--against", "saved", "-k", "u-ngram")[1]
    assert "Hardware, models and prompts match." in " ".join(output.split())
    lab.suite(DRAFTER + second.replace('"u"', '"v"') + NGRAM)
    output = lab.specdec("gate", "-v", "--against", "saved", "-k", "v-ngram")[1]
    assert "It has none of the cells that ran." in " ".join(output.split())


@pytest.mark.slow
def test_ci_gets_the_alert_in_every_form(lab, monkeypatch):
    monkeypatch.setenv("GITHUB_ACTIONS", "true")
    monkeypatch.setenv("GITHUB_STEP_SUMMARY", str(lab.folder / "step.md"))
    lab.build(round_ms=36.0)
    status, output = lab.pytest(
        "-m", "regression", f"--specdec-against={lab.build('old')}", "--junitxml=j.xml"
    )
    assert status == 1
    assert "1 failed, 1 passed" in output
    assert f"\n::error title=specdec::{CELL}: regressed (round-cost" in output
    assert "-16.7%25" in output
    properties = {
        (p.get("name"), p.get("value"))
        for p in ElementTree.parse(lab.folder / "j.xml").iter("property")
    }
    assert {("verdict", "regressed"), ("cause", "round-cost")} <= properties
    assert (lab.out / "ci" / "comment.md").read_text() in (lab.folder / "step.md").read_text()
    assert all(
        {"name", "unit", "value"} <= set(row) for row in lab.read("ci/github-action-benchmark.json")
    )
    assert set(lab.read("ci/bencher.json")[f"regression/{CELL}"]["speedup"]) == {
        "value",
        "lower_value",
        "upper_value",
    }


@pytest.mark.figures
@pytest.mark.slow
def test_small_losses_add_up_to_a_drift_alert(lab):
    builds = [lab.build(f"b{step}", round_ms=30 * 1.03**step) for step in range(4)]
    for step in (1, 2, 3):
        assert lab.gate(builds[step - 1], server=builds[step])[CELL]["verdict"] == "unchanged"
        assert bool(lab.read("gate.json")["drift"]) == (step > 1)
    assert lab.read("gate.json")["drift"][0]["change"] == pytest.approx(1.03**-3 - 1, abs=1e-5)
    lab.specdec("report", lab.out)
    assert (lab.out / "history.jsonl").read_text().count("\n") == 6
    assert (lab.out / "figures" / "trend.png").exists()


def test_repeated_runs_against_one_build_dont_add_up():
    same = {
        "date": "",
        "cell": "c",
        "old": "a",
        "build": "",
        "verdict": "unchanged",
        "se": 0.001,
        "df": 9,
    }
    history = [
        GatePoint(session=str(i), new=f"n{i}", change=math.log(0.97), **same) for i in range(9)
    ]
    assert drifts(history, 0.05) == []


@pytest.mark.slow
def test_exit_statuses_of_the_command(lab):
    lab.suite(tables=SHORT)
    broken = lab.folder / "broken"
    broken.write_text("#!/bin/sh\nexit 1\n")
    broken.chmod(0o755)

    def statuses(server, *more):
        words = ["gate", "--against", "build", "--server", server, *more]
        return lab.specdec(*words)[0], lab.specdec(*words, "--bisect-run")[0]

    assert statuses("build") == (0, 0)
    assert statuses(lab.build("slow", round_ms=40.0)) == (1, 1)
    assert statuses(broken) == (1, 125)
    assert statuses(lab.build("dead", wont_start_with="-m")) == (1, 125)
    assert statuses("never-built") == (4, 125)
    assert statuses("build", "--budget", "0.001s") == (5, 125)
    assert statuses("build", "--suite", "nope") == (4, 128)


@pytest.mark.parametrize(
    ("fault", "cause"),
    [
        ({"round_ms": 36.0}, "round-cost"),
        ({"agreement": 0.55}, "acceptance"),
        ({"swaps": {"5": WRONG}, "faulty_prompt": "<3>"}, "output"),
        ({"wont_start_with": "draft.gguf"}, "broken"),
    ],
)
@pytest.mark.slow
def test_bisect_finds_the_first_bad_build_past_one_that_wont_start(lab, fault, cause):
    lab.suite(DRAFTER + NGRAM)
    truths = [{}, {"round_ms": 31.0}, fault, {"wont_start_with": "-m"}, fault, fault, fault]
    builds = [lab.build(f"b{index}", **truth) for index, truth in enumerate(truths)]
    assert lab.specdec("bisect", *builds, "--out", lab.out, "-k", "small")[0] == 0
    found = lab.read("bisect.json")
    assert (found["last_good"], found["first_bad"], found["cause"]) == (builds[1], builds[2], cause)
    assert found["steps"][0]["outcome"] == "skipped"
    assert not any("ngram-simple" in start["arguments"] for start in lab.journal("start", "b2"))
    report = (lab.out / "bug-report.md").read_text()
    assert "llama-server -m target.gguf" in report
    if cause == "output":
        assert json.dumps([ord(c) + 3 for c in "<3>"], separators=(",", ":"))[1:-1] in report


@pytest.mark.slow
def test_bisect_needs_a_regression_between_the_ends(lab):
    status, output = lab.specdec("bisect", "build", lab.build("b1"), lab.build("b2"))
    assert status == 1
    assert "nothing to follow" in output
    assert f"{CELL}: unchanged. Change in tok/s" in output


def test_alpha_is_held_against_a_stored_one_only_on_the_same_prompts(lab, stored):
    assert lab.gate(stored, budget=0.001)[CELL]["old_alpha"] is None


@pytest.mark.parametrize(("sure", "says"), [(True, "build is c; b is good"), (False, "may be c")])
def test_bisect_doubts_its_answer_when_a_build_next_to_it_was_not_placed(sure, says):
    steps = [TriedBuild("a", "good", "", sure=False), TriedBuild("b", "good", "", sure)]
    found = Bisection(cell=None, fault=None, steps=steps, last_good="b", first_bad="c")
    assert says in conclusion(found)
