"""The values of `vary` run interleaved, and each is compared with the first."""

import pytest

from tests.support.lab import DRAFTER, flat

VARIED = 'model = "target.gguf"\nvary = { "-ctk" = ["f16", "q8_0"] }'


def test_each_prompt_goes_through_every_value_before_the_next(lab):
    lab.suite(DRAFTER, target=VARIED)
    lab.run()
    first_block = lab.journal("timed")[:4]
    assert len({request["asked"] for request in first_block}) == 1
    assert len({request["pid"] for request in first_block}) == 4


def test_a_value_is_held_against_the_first_in_time_and_output(lab):
    lab.build(
        with_word={"q8_0": {"token_ms": 25.0, "prefill_ms": 1.25, "baseline_swaps": {"5": 2}}}
    )
    lab.suite("", target=VARIED)
    cells = lab.run()
    versus = cells["t-ctk_q8_0-solo"]["versus"]
    assert "versus" not in cells["t-ctk_f16-solo"]
    assert versus["of"] == "t-ctk_f16-solo"
    assert versus["time_saved"] == pytest.approx(-0.25, abs=0.005)
    assert versus["output"] == "lossy"
    assert "against t-ctk_f16-solo. Its output differs beyond rounding" in flat(lab.printed)


def test_a_value_that_is_added_later_gets_the_first_beside_it(lab):
    lab.suite("", target=VARIED.replace(', "q8_0"', ""))
    lab.run()
    lab.suite("", target=VARIED)
    assert lab.run()["t-ctk_q8_0-solo"]["versus"]["output"] == "identical"
    requests = len(lab.journal("timed"))
    lab.run()
    assert len(lab.journal("timed")) == requests == 36


def test_a_value_that_only_slows_its_baseline_is_not_advised(lab):
    lab.build(with_word={"q8_0": {"token_ms": 40.0, "round_ms": 45.0}})
    lab.suite(DRAFTER, target=VARIED)
    lab.run()
    assert "Use t-ctk_f16-small-k3" in flat(lab.printed)
