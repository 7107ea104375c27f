"""A pass needs evidence that would have shown the fault."""

import numpy as np
import pytest

from pytest_specdec.analysis.basis.evidence import Evidence
from pytest_specdec.analysis.faults.findings import Soundness
from pytest_specdec.analysis.output.damage import wrong_ending
from pytest_specdec.analysis.output.lossless import Losslessness
from pytest_specdec.analysis.output.statistics import fork_test
from pytest_specdec.analysis.tuning import Decision
from pytest_specdec.records import Fork, Grammar, Reply
from tests.support.lab import DRAFTING, PLAIN, serving


@pytest.mark.parametrize(
    "build",
    [
        lambda: Losslessness(verdict="identical", reason=""),
        lambda: Losslessness(verdict="near-tie", reason=""),
        lambda: Soundness("sound"),
        lambda: Decision(outcome="keep", baseline=None, present=None),
    ],
)
def test_a_pass_cannot_be_built_without_evidence(build):
    with pytest.raises(ValueError, match="needs evidence"):
        build()


def test_no_observation_is_no_evidence():
    with pytest.raises(ValueError, match="show nothing"):
        Evidence(count=0, of="tokens", fault="{}", smallest=0.1)


def reply(count, stop="limit", first=1, **more):
    times = {"prompt_n": 1, "prompt_ms": 1, "predicted_n": count, "predicted_ms": 1}
    tokens = [first, *range(2, count + 1)]
    return Reply(**times, token_count=count, tokens=tokens, stop=stop, max_tokens=24, **more)


@pytest.mark.parametrize(
    ("ours", "base", "fault"),
    [
        (reply(4, draft_n=3), reply(24), (4, "early-end")),
        (reply(4, first=99, draft_n=3), reply(24), (4, "early-end")),
        (reply(21, draft_n=15), reply(24), None),
        (reply(24, draft_n=15), reply(21), None),
        (reply(12, truncated=True, first=99), reply(8, "word"), None),
        (reply(4, truncated=True), reply(24), (4, "early-end")),
        (reply(8, "word"), reply(24), (8, "early-end")),
        (reply(24), reply(8, "word"), (8, "past-end")),
        (reply(40, draft_n=30), reply(24), (24, "past-end")),
        (reply(12, "eos", first=99), reply(24), None),
    ],
)
def test_only_about_one_draft_at_the_limit_is_excused(ours, base, fault):
    assert wrong_ending(ours, base, 3) == fault


def fork_outcomes(leniency):
    rng = np.random.default_rng(1)

    def tosses(share):
        return [bool(rng.random() < share) if rng.random() < 0.5 else None for _ in range(96)]

    return [
        fork_test(
            [
                Fork(
                    constrained=False,
                    tosses=tosses(0.5 + leniency / 2),
                    baseline_tosses=tosses(0.5),
                    generated=0,
                )
            ]
        )
        for _ in range(300)
    ]


def test_forks_rarely_fail_a_server_that_draws_its_own_numbers():
    assert sum(bool(outcome.fault) for outcome in fork_outcomes(0)) <= 1


def test_forks_see_the_fault_that_they_claim_to_see():
    claimed = np.median([own.evidence.smallest for own in fork_outcomes(0) if own.evidence])
    assert np.mean([bool(own.fault) for own in fork_outcomes(claimed)]) >= 0.75
    assert np.mean([bool(own.fault) for own in fork_outcomes(1)]) >= 0.98


def test_a_lazy_grammar_starts_at_the_first_group_of_its_trigger():
    grammar = Grammar(rules="", triggers=(r"\s*(<call>)",))
    assert grammar.texts_held("Let me see.") == []
    assert grammar.texts_held("Let me see. <call>{") == ["<call>{"]


def test_the_answer_says_what_its_pass_would_have_shown(lab):
    output = lab.check("--", *DRAFTING)[1]
    tokens = lab.own()["losslessness"]["evidence"][0]
    assert tokens["smallest"] == pytest.approx(3 / tokens["count"])
    assert f"would have shown wrong tokens at a rate of {tokens['smallest']:.2%}" in output


def test_health_names_what_the_command_turns_on_and_no_probe_covers(lab):
    words = [*DRAFTING, "-c", "512", "--lora", "draft.gguf"]
    output = lab.check("--health", "--", *words)[1]
    assert "No probe covers adapters (--lora)" in output
    assert lab.own()["health"]["verdict"] == "unproven"


def test_no_acceptance_at_all_is_a_mismatched_drafter(lab):
    lab.build(agreement=-1, spread=0)
    assert "a drafter that was made for this model" in lab.check("--", *DRAFTING)[1]


def test_a_url_that_drafts_nothing_has_not_failed(lab):
    lab.build(no_drafts=True)
    with serving(*PLAIN, "--spec-type", "ngram-mod") as url, serving(*PLAIN) as baseline:
        status, output = lab.check("--url", url, "--baseline-url", baseline)
    assert status == 0
    assert "drafted nothing" in output


def test_tune_turns_speculation_off_when_every_setting_has_a_fault(lab):
    lab.build(no_drafts=True)
    lab.check(
        "--k", 2, "--p-min", 0, "--budget", "5s", "--", *PLAIN, "-md", "draft.gguf", command="tune"
    )
    advised = lab.read("tune.json")
    assert advised["outcome"] == "change"
    assert advised["targets"][0]["drafter"] is None
