"""What a page opens on: the finding, whether the output is safe, and a command to run."""

import html
import re
import shlex

import pytest

from pytest_specdec.analysis.basis.evidence import Evidence
from pytest_specdec.analysis.change.gate_rule import GateCell
from pytest_specdec.analysis.summary import GateResult
from pytest_specdec.records import Asked
from pytest_specdec.report.answer import Answer, Bar, Chart
from pytest_specdec.report.answers.gate import gate_answer, gate_sentence
from pytest_specdec.report.page import Page
from pytest_specdec.report.render.html import as_html
from tests.support import clocked
from tests.support.lab import DRAFTING

SEEN = [Evidence(count=9, of="requests", fault="a loss of {}", smallest=0.05)]
UNDER_PYTEST = Asked(options=[["--server", "conda:9"], ["--against", "conda:7"]], budget=60)


def page_of(**answer):
    return as_html(Page(title="", answers=[Answer(**{"headline": ""} | answer)]))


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
    gate = GateResult(
        cells=[GateCell(id="a", evidence=SEEN, **cell)],
        old=None,
        new=None,
        stored=False,
        finished=True,
        tolerance=0.05,
        changed_defaults={},
    )
    answer = gate_answer(gate, UNDER_PYTEST)
    assert answer.headline.startswith(start)
    assert answer.safety.verdict == safety
    assert answer.step.command == f"specdec {command}"


def test_no_count_of_prompts_stands_beside_a_vast_interval():
    cell = GateCell(id="a", verdict="inconclusive", change=1, change_ci=(-0.8, 29), more_prompts=2)
    assert "2 more prompts" not in gate_sentence(cell)


def test_a_loss_is_more_time_and_an_interval_that_is_cut_is_marked():
    bars = [Bar("a", -4.06, (-4.5, -3.8), "slower"), Bar("b", 0.1, (-90, 0.5), "unclear")]
    page = page_of(chart=Chart(title="", bars=bars))
    assert "406% more [380%, 450%]" in page
    assert page.count('class="cut low"') == 1


def test_a_term_is_explained_once_and_backticks_become_code():
    page = page_of(facts=[("", "Prefill is slow."), ("", "See `specdec tune` for prefill.")])
    assert page.count("<b>prefill:</b>") == 1
    assert page.index("<b>prefill:</b>") < page.index("<code>specdec tune</code>")


def test_a_drafter_that_does_not_load_is_blamed_and_the_next_command_runs(lab):
    lab.prompts(2)
    lab.build(wont_start_with="draft.gguf")
    status, output = lab.check("--", *DRAFTING)
    assert status == 1
    assert "Your speculation doesn't run: the server didn't start" in output
    page = (lab.out / "report.html").read_text()
    command = html.unescape(re.search(r'<pre class="command"[^>]*>(.*?)</pre>', page)[1])
    assert "Your server doesn't speculate" in lab.check("--", *shlex.split(command))[1]


def test_the_depth_chart_marks_its_crossing_and_what_is_extrapolated(lab, register_engine):
    register_engine("clocked", clocked.__name__)
    clocked.run(lab, clocked.World(draft_cost_at_100k=1.5), budget="5m")
    page = (lab.out / "report.html").read_text()
    assert re.search(r"stops? saving time at about [\d,]+ tokens", page)
    assert re.search(r"\d\d,000 tokens, extrapolated", page)
