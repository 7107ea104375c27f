"""What went wrong reaches the reader, and no sentence claims more than its interval."""

import json
import re

import pytest

from pytest_specdec.analysis.speed.figures import Figures
from pytest_specdec.report.answers.cells import break_even_words
from tests.support.lab import CELL, DRAFTER, DRAFTING, SOLO, flat
from tests.support.standin import WRONG, stream_body


def test_a_request_that_fails_only_with_speculation_fails_the_test(lab):
    lab.faults(cell={"on": "<4>", "do": "error"})
    status, output = lab.pytest("--junitxml=junit.xml")
    (finding,) = lab.cells()[CELL]["findings"]
    assert status == 1
    assert finding["kind"] == "errors"
    assert "it went wrong" in finding["message"]
    pages = [lab.out / name for name in ("report.html", "report.md", "ci/comment.md")]
    told = [
        output.partition("= specdec =")[2],
        *(p.read_text() for p in (*pages, lab.folder / "junit.xml")),
    ]
    assert all("failed with speculation and worked without it" in flat(text) for text in told)
    assert all(text in told[2] for text in ("No drafter can be recommended", "at fault"))
    lab.faults()
    assert lab.pytest()[0] == 0


def test_it_is_a_regression_in_the_gate(lab):
    lab.faults(cell={"on": "<4>", "do": "error"})
    cell = lab.gate(lab.build("old"))[CELL]
    assert (cell["verdict"], cell["cause"]) == ("regressed", "broken")
    assert "it went wrong" in (lab.out / "ci" / "comment.md").read_text()


def check_with_fault(lab, fault, *flags):
    lab.build(module="faulty", fault=fault, journal=False)
    return lab.check("--max-tokens", 64, "--", *DRAFTING, *flags)


def test_check_names_the_slot_in_which_no_draft_is_accepted(lab):
    status, output = check_with_fault(lab, "no acceptance in later slots", "-np", 2)
    assert status == 1
    assert "Your drafter stops working on some requests" in output
    assert "only in slot 1" in output


def test_check_blames_a_lost_cache_and_not_the_draft_length(lab):
    lab.prompts(0, *({"prompt": f"{'Read this. ' * 300}{n}"} for n in range(5)))
    status, output = check_with_fault(lab, "no prompt cache")
    assert status == 0
    assert "Finding: With speculation, the prompt cache is off" in output
    assert "this one costs you the prompt cache" in output


def test_check_says_that_only_images_fail(lab):
    image = {"type": "image_url", "image_url": {"url": "data:image/png;base64,AAAA"}}
    lab.prompts(2, {"messages": [{"role": "user", "content": [image]}]})
    status, output = check_with_fault(lab, "images abort it")
    assert status == 1
    assert "With speculation, requests with images fail; text works." in output
    assert "doesn't run" not in output


def test_a_crash_that_a_retry_got_past_is_told(lab):
    lab.faults(cell={"on": "<5>", "do": "crash", "once": True})
    (finding,) = lab.run()[CELL]["findings"]
    assert "GGML_ASSERT" in finding["message"]
    assert finding["fails"]


def stream(**timings):
    fine = {"prompt_n": 1, "prompt_ms": 1, "predicted_n": 2, "predicted_ms": 5, "draft_n": 1}
    return stream_body([40, 41], "ab", [(1, 0)], {"stop": True, "timings": fine | timings})


@pytest.mark.parametrize(
    ("body", "cause"),
    [
        (stream(draft_n_accepted=2), "invalid"),
        (stream(predicted_ms=float("nan")), "invalid"),
        (stream(predicted_ms=None), "invalid"),
        (stream(predicted_n=10**12), "invalid"),
        (stream(prompt_n="many"), "error"),
        (stream().replace("[40]", '["x"]'), "error"),
        ("data: [1]\n\n", "error"),
        ('data: {"stop": true, "timings": null}\n\n', "error"),
        ('data: {"stop": true, "timings": 3}\n\n', "error"),
        ("data: " + "[" * 100_000, "error"),
    ],
    ids=lambda value: value[-24:].strip(),
)
def test_a_senseless_reply_is_one_lost_prompt(lab, body, cause):
    lab.faults(cell={"on": "<4>", "do": "send", "body": body})
    cell = lab.run()[CELL]
    assert (cell["n"], cell["excluded"], cell["findings"][0]["kind"]) == (11, {cause: 1}, "errors")


def test_pings_dont_hide_a_hang(lab):
    lab.suite(tables="[measure]\ntimeout = 1.5")
    lab.faults(cell={"on": "<5>", "do": "ping", "once": True})
    assert "it hung" in lab.run()[CELL]["findings"][0]["message"]


def test_running_out_of_memory_has_a_remedy(lab):
    lab.build(wont_start_with="-md", last_words="cudaMalloc failed: out of memory")
    assert "Lower the context" in lab.run()[CELL]["reason"]


def test_a_recent_build_without_vector_instructions_is_named(lab, monkeypatch):
    monkeypatch.setattr("pytest_specdec.machine.device._cpu", lambda: ("CPU", ["AVX2"]))
    lab.build(features="SSE3 = 1")
    lab.run()
    assert "vector instructions (AVX2)" in flat(lab.printed)


def test_a_crash_of_our_own_has_its_own_exit_status(lab, monkeypatch):
    monkeypatch.setattr("pytest_specdec.measure.group.Group.launch", lambda *_: 1 / 0)
    for status, output in (lab.specdec("gate", "--against", "build"), lab.pytest()):
        assert status == 3
        assert "itself failed" in output
        assert "Traceback" not in output
    assert "Traceback" in lab.specdec("gate", "-v", "--against", "build")[1]


@pytest.mark.slow
def test_a_step_summary_that_cant_be_written_is_a_warning(lab, monkeypatch):
    monkeypatch.setenv("GITHUB_STEP_SUMMARY", str(lab.folder / "no" / "such"))
    status, output = lab.specdec("gate", "--against", "build")
    assert status == 0
    assert "Warning: GITHUB_STEP_SUMMARY" in output


def test_names_and_ids_are_never_commands_to_github(lab):
    lab.build(swaps={"3": WRONG}, says="##[error]x")
    lab.prompts(0, {"id": "x\n::warning::y", "prompt": "a"})
    suite = lab.folder / "specdec.toml"
    suite.write_text(suite.read_text().replace('name = "t"', 'name = "::error::x"'))
    status, output = lab.pytest("-rA")
    assert status == 1
    assert "::warning::y" in output
    assert not re.search(r"(?m)^\s*::|##\[", output)


def test_one_fast_prompt_doesnt_make_a_drafter_pay(lab):
    lab.build(round_ms=60.0, spread=0.0, fast_on="<1>")
    lab.prompts(6)
    cell = lab.run()[CELL]
    assert cell["speedup"] > 1.4
    assert cell["wall_speedup"] < 1.05
    assert "No drafter clearly pays" in lab.printed
    assert "Use no drafter" in (lab.out / "report.md").read_text()


@pytest.mark.parametrize(
    ("value", "interval", "words"),
    [
        (1.04, (0.70, 1.37), "at least 0.70"),
        (-0.26, (-0.5, -0.02), "any acceptance would pay"),
        (-0.26, (-0.7, 0.2), "0.20 or less"),
        (4.46, (-9.40, 18.32), "too short to tell"),
        (1.3, (1.1, 1.5), "even if every draft were accepted"),
        (0.5, (0.4, 0.6), "at 0.50 [0.40, 0.60]"),
        (0.5, None, "too short to tell"),
    ],
)
def test_break_even_is_told_as_far_as_its_interval_goes(value, interval, words):
    assert words in break_even_words(Figures(alpha_be_cost=value, alpha_be_cost_ci=interval))


@pytest.mark.parametrize(
    ("name", "text", "place"),
    [
        ("prompts.jsonl", '"a"\n{"prompt": "a", "x": ' + "[" * 1000 + "]" * 1000 + "}", "line 2"),
        ("prompts.jsonl", '"a"\n{"prompt": "a", "domain": "\\ud800"}', "line 2"),
        ("prompts.jsonl", '"a"\n{"prompt": "a", "id": ' + "9" * 5000 + "}", "line 2"),
        ("specdec.toml", "name = " + "[" * 2000 + "]" * 2000, "specdec.toml"),
        ("specdec.toml", "name = " + "9" * 5000, "specdec.toml"),
    ],
    ids=["nested", "surrogate", "digits", "nested suite", "digits in a suite"],
)
def test_outlandish_input_is_refused_with_its_place(lab, name, text, place):
    (lab.folder / name).write_text(text)
    status, output = lab.specdec("gate", "--against", "build")
    assert status == 4
    assert place in output
    assert len(output) < 600


def test_a_failed_cell_brings_no_benchmark_warning(lab):
    lab.build(wont_start_with="draft.gguf")
    status, output = lab.pytest()
    assert status == 1
    assert "BenchmarkWarning" not in output


@pytest.mark.slow
def test_suites_that_share_a_history_keep_their_own(lab):
    builds = [lab.build(f"b{step}", round_ms=30 * 1.03**step) for step in range(3)]
    for step, name in ((1, "one"), (2, "other")):
        lab.suite(DRAFTER)
        suite = lab.folder / "specdec.toml"
        suite.write_text(suite.read_text().replace('"lab"', json.dumps(name)))
        assert lab.gate(builds[step - 1], server=builds[step])[SOLO]["verdict"] == "unchanged"
    assert lab.read("gate.json")["drift"] == []
