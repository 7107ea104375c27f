"""What a page opens on: the finding, whether the output is safe, and a command to run."""

import html
import re
import shlex
from dataclasses import replace

import pytest

from pytest_specdec.analysis.basis.evidence import Evidence
from pytest_specdec.analysis.change.gate_rule import GateCell
from pytest_specdec.analysis.summary import GateResult
from pytest_specdec.jobs.publish import read_summary
from pytest_specdec.records import Asked
from pytest_specdec.report.answer import Answer, Bar, Chart
from pytest_specdec.report.answers.gate import gate_answer, gate_sentence
from pytest_specdec.report.answers.ranking import answers
from pytest_specdec.report.page import Page
from pytest_specdec.report.render.html import as_html
from tests.support import clocked
from tests.support.lab import DRAFTING, PLAIN, ROOT, flat, serving
from tests.support.standin import WRONG

SEEN = [Evidence(count=9, of="requests", fault="a loss of {}", smallest=0.05)]
UNDER_PYTEST = Asked(options=[["--server", "conda:9"], ["--against", "conda:7"]], budget=60)


def page_of(**answer):
    return as_html(Page(title="", answers=[Answer(**{"headline": ""} | answer)]))


def gate_of(cell):
    return GateResult(
        cells=[cell],
        old=None,
        new=None,
        stored=False,
        finished=True,
        tolerance=0.05,
        changed_defaults={},
    )


@pytest.mark.parametrize(
    ("cell", "start", "safety", "command"),
    [
        ({"verdict": "unchanged", "output": "near-tie"}, "Ship.", "safe", "baseline ."),
        (
            {"verdict": "regressed", "cause": "output", "output": "lossy"},
            "Hold.",
            "unsafe",
            "bisect -k a conda:7 conda:9",
        ),
        (
            {"verdict": "inconclusive", "output": "unchecked", "launches": 2},
            "Hold for now.",
            "unknown",
            "gate --server conda:9 --against conda:7 --budget 3m",
        ),
    ],
)
def test_the_gate_says_ship_or_hold(cell, start, safety, command):
    answer = gate_answer(gate_of(GateCell(id="a", evidence=SEEN, **cell)), UNDER_PYTEST)
    assert answer.headline.startswith(start)
    assert answer.safety.verdict == safety
    assert answer.step.command == f"specdec {command}"


def test_no_count_of_prompts_stands_beside_a_vast_interval():
    cell = GateCell(id="a", verdict="inconclusive", change=1, change_ci=(-0.8, 29), more_prompts=2)
    assert "2 more prompts" not in gate_sentence(cell)


def test_a_loss_is_more_time_and_an_interval_that_is_cut_is_marked():
    bars = [Bar("a", -4.06, (-4.5, -3.8), "slower"), Bar("b", 0.1, (-90, 0.5), "unclear")]
    page = page_of(charts=[Chart(title="", bars=bars)])
    assert "406% more [380%, 450%]" in page
    assert page.count('class="cut low"') == 1


def test_a_term_is_explained_once_and_backticks_become_code():
    page = page_of(facts=[("", "Prefill is slow."), ("", "See `specdec tune` for prefill.")])
    assert page.count("<dt>prefill</dt>") == 1
    assert "<code>specdec tune</code>" in page


def test_a_chart_of_one_row_shows_both_sides_of_no_change():
    for value in (0.4, -0.4):
        chart = Chart(title="", bars=[Bar("a", value, (value - 0.1, value + 0.1), "")])
        assert 15 < chart.place(0) < 85
        assert not chart.is_cut


def test_the_gate_draws_the_figure_that_it_doubts():
    in_doubt = {"ttft_change": 0.1, "ttft_change_ci": (-0.05, 0.3)}
    cell = GateCell(id="a", verdict="inconclusive", change=0, change_ci=(-0.01, 0.01), **in_doubt)
    answer = gate_answer(gate_of(replace(cell, launches=2)), UNDER_PYTEST)
    (bar,) = answer.charts[0].bars
    assert bar.label == "a: prefill speed"
    assert bar.interval[0] < -0.05
    assert answer.charts[0].figures(bar) in answer.headline


def first_screen(lab, *words, command="check"):
    lab.check(*words, command=command, in_full=False)
    return [line for line in lab.printed.splitlines() if not line.startswith("specdec: ")]


def test_the_first_screen_is_short_and_in_the_users_words(lab):
    lines = first_screen(lab, "--", *DRAFTING)
    saved = f"{lab.own()['traffic_time_saved']:.0%}"
    assert lines[0].startswith(f"Speculation saves {saved} of your session's time [")
    assert len([*filter(None, lines)]) <= 11
    assert max(map(len, lines[:-2])) <= 80
    assert sum(line.startswith("Next: ") for line in lines) == 1
    for text in (lab.printed, (lab.out / "share.md").read_text()):
        assert "without speculation" in text
        assert not re.search(r"nats|-solo|-own|\w@\w|would have shown", text)
    assert f"{saved} less" in (lab.out / "report.html").read_text()


def test_a_slowdown_comes_before_the_news_that_nothing_was_drafted(lab):
    lab.build(no_drafts=True, with_word={"ngram-simple": {"token_ms": 100.0}})
    lines = first_screen(lab, "--", *PLAIN, "--spec-type", "ngram-simple")
    assert re.match(r"Speculation takes \d+% more time.*drafted nothing", " ".join(lines[:2]))


def test_the_next_step_agrees_with_the_finding(lab):
    text = flat("\n".join(first_screen(lab, "--", *PLAIN, "-md", "draft.gguf")))
    finding, step = text.split("Next: ")
    assert "--spec-type draft-simple" in finding
    assert step.startswith("Do as the first finding says")
    assert "llama-server" not in step


def test_tune_says_how_many_settings_it_tried(lab):
    lines = first_screen(lab, "--budget", "2s", "--", *DRAFTING, command="tune")
    assert re.search(r"tried \d+ of \d+", flat("\n".join(lines)))


@pytest.mark.parametrize(
    ("truth", "words"),
    [
        ({}, ["check", "--", *DRAFTING]),
        ({}, ["check", "--", *PLAIN]),
        ({"round_ms": 200}, ["check", "--", *DRAFTING]),
        ({"swaps": {"5": WRONG}}, ["check", "--", *DRAFTING]),
        ({}, ["check", "--health", "--", *DRAFTING]),
        ({}, ["tune", "--budget", "2s", "--", *DRAFTING]),
        ({}, ["versus", "--", *PLAIN, "--", *DRAFTING]),
        ({}, ["gate", "--against", "old", "--", *DRAFTING]),
        ({"round_ms": 200}, ["gate", "--against", "old", "--", *DRAFTING]),
        ({}, ["gate", "--against", "old", "--budget", "0.001s", "--", *DRAFTING]),
    ],
)
def test_the_next_step_runs_as_it_is_printed(lab, truth, words):
    lab.prompts(3)
    lab.build("old")
    lab.build(**truth)
    lines = first_screen(lab, *words[1:], command=words[0])
    for line in (own for own in lines if own.startswith(("  specdec ", "  build/"))):
        program, *rest = shlex.split(line)
        if program != "specdec":
            with serving(program, *rest) as url:
                assert url
        else:
            short = ["--budget", "1s"] * (rest[0] == "tune")
            status, output = lab.specdec(rest[0], *short, *rest[1:])
            assert status in (0, 1), output
            assert "ERROR" not in output
    assert any(line.startswith("Next: ") for line in lines)


def test_a_drafter_that_does_not_load_is_blamed_and_the_next_command_runs(lab):
    lab.prompts(2)
    lab.build(wont_start_with="draft.gguf")
    status, output = lab.check("--", *DRAFTING)
    assert status == 1
    assert "Your speculation doesn't run: the server didn't start" in output
    page = (lab.out / "report.html").read_text()
    command = html.unescape(re.search(r'<pre class="command"[^>]*>(.*?)</pre>', page)[1])
    words = shlex.split(re.sub("</?span>", "", command))
    assert "Your server doesn't speculate" in lab.check("--", *words)[1]


def test_the_depth_chart_marks_its_crossing_and_what_is_extrapolated(lab, register_engine):
    register_engine("clocked", clocked.__name__)
    clocked.run(lab, clocked.World(draft_cost_at_100k=1.5), budget="5m")
    page = (lab.out / "report.html").read_text()
    assert re.search(r"stops? saving time at about [\d,]+ tokens", page)
    assert re.search(r"\d\d,000 tokens, extrapolated", page)


def test_results_of_an_earlier_release_show_their_speeds():
    (answer,) = answers(read_summary(ROOT / "tests/data/20288e5/real-check"))
    assert answer.figures.rows[0] == ["decoding", "72.9 tok/s", "82.1 tok/s"]


def test_tune_does_not_recommend_a_drafter_that_drafts_nothing(lab):
    idle = {"no_drafts": True, "token_ms": 15.0}
    lab.build(round_ms=200, with_word=dict.fromkeys(("ngram-mod", "ngram-simple"), idle))
    lab.check("--budget", "20s", "-k", "ngram", "--", *DRAFTING, command="tune")
    assert "--spec-type" not in lab.read("tune.json")["command"]


def test_versus_of_two_builds_says_what_differs_and_has_no_warning_against_it(lab):
    lab.build("old", round_ms=60.0)
    lab.check("--", "old/llama-server", *DRAFTING[1:], "--", *DRAFTING, "-c", 999, command="versus")
    text = (lab.out / "share.md").read_text()
    assert all(word in text for word in ("First: ", "Second: ", "Only the second has -c 999"))
    assert "don't compare" not in text
