"""What a sound server's samplers may do is no fault."""

import math
from types import SimpleNamespace

import pytest

from pytest_specdec.engines.llamacpp.samplers import sampling_of
from pytest_specdec.measure.audit import Auditor
from pytest_specdec.records import Record, Sampling

PENALISED = {"temperature": 0.6, "repeat_penalty": 1.1, "dry_multiplier": 0.5, "top_k": 20}


def test_a_penalty_that_comes_after_the_cuts_rules_out_no_token():
    order = ["penalties", "top_k", "temperature", "dry"]
    sampling = sampling_of(PENALISED | {"samplers": order})
    assert sampling.penalties == {"repeat_penalty": 1.1, "dry_multiplier": 0}
    assert sampling.reshaped


def test_a_banned_token_stays_banned_in_the_probes_and_a_bias_of_zero_is_no_ban():
    biases = [{"token": 2, "bias": None}, {"token": 7, "bias": 0.0}]
    sampling = sampling_of({"temperature": 1, "ignore_eos": True, "logit_bias": biases})
    assert repr(sampling.penalties["logit_bias"]) == "[[2, False], [7, 0.0]]"


@pytest.mark.parametrize(("message", "worst"), [(None, 11), ("", 11), (" Stop.", 0)])
def test_what_a_thinking_budget_forces_is_excused(message, worst):
    words = ["a", "b", " Stop.", "</", "think>"]
    baseline = SimpleNamespace(
        untimed_tokens=0,
        decode=lambda ids: "".join(words[token] for token in ids),
        top_logprobs=lambda *_, **__: {0: -1, 1: -1, 2: -12, 3: -12, 4: -12},
    )

    def record(tokens):
        return Record(
            **dict.fromkeys(("prompt_n", "prompt_ms", "predicted_n", "predicted_ms"), 1),
            **dict.fromkeys(("prompt", "block", "launch"), ""),
            token_count=len(tokens),
            tokens=tokens,
            sampling=Sampling(temperature=1, min_p=1),
            budget_message=message,
        )

    audit = Auditor(baseline, [], record([1, 0, 2, 3, 4, 0]), record([0] * 6)).audit(math.inf)
    assert max(divergence.margin for divergence in audit.divergences) == worst
