"""Verdicts and figures about time count all of it, and a pass says what it could have seen."""

from dataclasses import replace

import pytest

from pytest_specdec.analysis.basis.evidence import Evidence
from pytest_specdec.analysis.basis.sample import Sample
from pytest_specdec.analysis.change.changes import Changes
from pytest_specdec.analysis.change.gate_rule import GateCell, judge_group
from pytest_specdec.analysis.session.saving import session_saving, turn_of
from pytest_specdec.analysis.speed.figures import cell_figures
from pytest_specdec.jobs.bisect import Bisection, _place, conclusion
from pytest_specdec.records import GateRule, Run
from tests.support import truth
from tests.support.lab import CELL, SOLO, flat
from tests.support.standin import WRONG
from tests.support.truth import record_of

QUICK = "[gate]\nlaunches = 3\nprompts_per_launch = 4\n"


def judged(pairs, **options):
    return judge_group({"a": Changes.between(pairs, **options)}, "", GateRule(), True)["a"]


def replies(**changes):
    """Four launches of three like replies, which take 600 ms after a prefill of 50."""
    records = [record_of(str(index), index // 3, [3] * 20, 600.0) for index in range(12)]
    return [replace(record, **changes) for record in records]


def test_rounds_that_are_often_slow_regress():
    assert truth.verdict_shares(truth.stalled_gates(0.15, 2, 15))["regressed"] == 1


def test_rare_stalls_seldom_pass():
    assert truth.verdict_shares(truth.stalled_gates(0.003, 51, 20))["unchanged"] <= 0.05


def test_a_sound_build_passes_the_same_gate():
    assert truth.verdict_shares(truth.stalled_gates(0, 1, 15))["unchanged"] == 1


def test_a_long_reply_weighs_by_its_time():
    long = [record_of(f"long{launch}", launch, [3] * 180, 5400.0) for launch in range(4)]
    slower = [replace(record, predicted_ms=6480.0) for record in long]
    cell = judged(list(zip(replies() + slower, replies() + long, strict=True)))
    assert cell.change == pytest.approx(7200 / 8280 - 1)


def test_a_prefill_too_noisy_to_rule_out_a_loss_is_inconclusive():
    new = [replace(r, prompt_ms=(20, 80)[int(r.launch) % 2]) for r in replies()]
    cell = judged(list(zip(new, replies(), strict=True)))
    assert cell.ttft_change == pytest.approx(0)
    assert cell.verdict == "inconclusive"
    assert cell.notes == ["A longer time to the first token isn't ruled out."]
    assert cell.more_prompts > 100


@pytest.mark.parametrize(("users", "cause"), [(1, "waiting"), (4, None)])
def test_waiting_counts_for_one_user(users, cause):
    cell = judged(list(zip(replies(wall_ms=780), replies(wall_ms=650), strict=True)), users=users)
    assert cell.cause == cause
    assert cell.change == pytest.approx(650 / 780 - 1 if cause else 0)


def test_a_wall_clock_below_the_servers_is_no_waiting():
    cell = judged(list(zip(replies(wall_ms=300), replies(wall_ms=3), strict=True)))
    assert cell.verdict == "unchanged"


def test_a_server_that_sleeps_before_it_answers_regresses(lab):
    lab.build(token_ms=1.0)
    lab.faults(sleep=0.15)
    lab.suite(
        "",
        '[gate]\nprompts_per_launch = 2\n[measure]\ntiming = "replies"',
        decoding="max_tokens = 8",
    )
    assert lab.gate(lab.build("old", token_ms=1.0))[SOLO]["cause"] == "waiting"
    assert "Waiting adds" in flat(lab.printed)


def test_a_pass_needs_evidence():
    with pytest.raises(ValueError, match="needs evidence"):
        GateCell(id="a", verdict="improved")


def test_a_pass_needs_its_output_checked():
    evidence = Evidence(count=1, of="requests", fault="{}", smallest=0.1)
    with pytest.raises(ValueError, match="unchecked"):
        GateCell(id="a", verdict="unchanged", output="unchecked", evidence=[evidence])


def test_the_gates_reports_show_evidence_and_name_the_builds_difference(lab):
    lab.suite(tables=QUICK)
    lab.build(round_ms=20.0, noise_sd=0.002)
    cells = lab.gate(lab.build("old", features="SSE3 = 1 | AVX = 0 | NEON = 1"))
    cell = cells[CELL]
    assert cell["verdict"] == "improved"
    assert cell["new_tok_per_s"] / cell["old_tok_per_s"] - 1 == pytest.approx(cell["change"])
    assert {evidence["of"] for evidence in cell["evidence"]} == {"requests", "prompts", "rounds"}
    lab.specdec("report", lab.out)
    pages = [(lab.out / name).read_text() for name in ("report.html", "report.md", "ci/comment.md")]
    for text in map(flat, [lab.printed, *pages]):
        assert f"{SOLO} is unchanged" in text
        assert "a loss of 5% in prefill speed" in text
        assert "Only the new build uses AVX, AVX2," in text


@pytest.mark.slow
def test_a_cell_that_is_lossy_on_both_builds_says_so(lab):
    lab.suite(tables=QUICK)
    lab.build(swaps={"5": WRONG})
    lab.gate("build")
    assert "1 lossy on both builds" in flat(lab.printed)
    assert f"{CELL}: unchanged, and lossy on both builds." in flat(lab.printed)


@pytest.mark.parametrize(
    ("prompts", "output", "outcome"),
    [(3, "identical", "unplaced"), (12, "unchecked", "unplaced"), (12, "identical", "good")],
)
def test_bisect_calls_a_build_good_only_if_it_could_have_shown_the_fault(prompts, output, outcome):
    fault = GateCell(id="a", verdict="regressed", cause="output", prompts=12)
    seen = GateCell(id="a", verdict="inconclusive", launches=1, prompts=prompts, output=output)
    assert _place("b", seen, fault).outcome == outcome


def test_bisect_names_a_build_that_it_could_not_place():
    fault = GateCell(id="a", verdict="regressed", cause="output", prompts=12)
    step = _place("b", GateCell(id="a", verdict="inconclusive", launches=1, prompts=1), fault)
    ends = {"last_good": "a", "first_bad": "c", "skipped_between": ["b"]}
    found = Bisection(cell=None, fault=fault, steps=[step], **ends)
    assert "may be c, but b could not be placed" in conclusion(found)


def one_token_traffic(prefill, round_ms):
    """Four long prompts that get one token and four short ones, beside a baseline's records."""

    def records(prefill, drafted, ms):
        return [
            *(record_of(f"long{i}", i, [], 0.0, prompt_ms=2000 * prefill) for i in range(4)),
            *(record_of(f"short{i}", i, drafted, ms, prompt_ms=50 * prefill) for i in range(4)),
        ]

    cell, baseline = records(prefill, [3] * 20, 20 * round_ms), records(1, [0] * 40, 800.0)
    return list(zip(cell, baseline, strict=True))


def test_replies_of_one_token_count_in_the_time_saved():
    figures = cell_figures(Sample.of(one_token_traffic(1.6, 20)))
    assert figures.time_saved == pytest.approx(1 - (1.6 * 2050 + 400) / 2850)
    assert figures.prefill_time_saved == pytest.approx(-0.6)
    assert figures.speedup == pytest.approx(2)


def test_replies_of_one_token_count_in_a_session():
    def run_of(prefill, round_ms):
        return Run(
            name="", config=None, records=[own for own, _ in one_token_traffic(prefill, round_ms)]
        )

    slow_prefill, slow_rounds = run_of(1.6, 20), run_of(1, 30)
    turns = [replace(turn_of(own), reply_tokens=own.token_count) for own in slow_rounds.records]
    assert session_saving(turns, slow_rounds, slow_prefill).speedup == pytest.approx(3680 / 2650)


def test_replies_of_one_token_count_in_the_gates_prefill():
    old = [record for record, _ in one_token_traffic(1, 20)]
    new = [replace(r, prompt_ms=3200.0) if r.token_count == 1 else r for r in old]
    cell = judged(list(zip(new, old, strict=True)))
    assert cell.cause == "prefill"
    assert cell.ttft_change == pytest.approx(3250 / 2050 - 1)


def test_check_counts_a_request_that_gets_one_token(lab):
    lab.prompts(4, {"id": "long", "prompt": "<long> " + "word " * 300})
    lab.build(sentinel_on="<long>")
    cell = lab.run()[CELL]
    assert cell["n"] == 4
    assert cell["prefill_share"] > 0.28


def test_two_short_replies_that_each_take_a_round_more_by_chance_are_no_regression():
    old = [record_of(str(index), 0, [1, 0, 0, 0, 0, 0], 60.0) for index in range(2)]
    new = [record_of(str(index), 0, [0] * 7, 70.0) for index in range(2)]
    assert judged(list(zip(new, old, strict=True))).verdict == "inconclusive"


def test_a_gate_looks_at_a_shared_core_before_any_launch_with_all_threads():
    record = replace(record_of("p", 0, [3] * 15, 100), one_core=True)
    changes = Changes.between([(record, record)], has_threads=True)
    cell = judge_group({"a": changes}, "", GateRule(), finished=False)["a"]
    assert (cell.verdict, cell.wants_threads, cell.change) == ("inconclusive", True, 0)


def test_replies_without_a_speed_compare_by_their_prefill_alone():
    new, old = (record_of("p", 0, [], 0, prompt_ms) for prompt_ms in (100, 50))
    assert Changes.between([(new, old)]).after(1).prefill.change == pytest.approx(-0.5)
    assert Changes.between([]).launches == 0
