"""`specdec versus`, from the stand-in's known truth."""

import sys

import pytest

from pytest_specdec.engines.llamacpp.locate import find_build
from tests.support import toy_engine
from tests.support.lab import DRAFTING, PLAIN

TOY = [sys.executable, "-S", toy_engine.__file__, "toy-serve"]


def versus(lab, first, second):
    return lab.check("--", *first, "--", *second, command="versus")


def test_a_flag_is_held_against_the_first_command_in_time_and_output(lab):
    slower = {"token_ms": 25.0, "prefill_ms": 1.25, "baseline_swaps": {"5": 2}}
    lab.build(with_word={"q8_0": slower})
    status, output = versus(lab, PLAIN, [*PLAIN, "-ctk", "q8_0"])
    found = lab.read("versus.json")
    assert status == 0
    assert found["differences"] == {"-ctk": ["-", "q8_0"]}
    assert found["time_saved"] == pytest.approx(-0.25, abs=0.01)
    assert found["time_saved_ci"][1] < 0
    assert found["time_saved_ci"][0] < -0.28  # with no noise at all, one launch may still be lucky
    assert found["output"] == "lossy"
    assert "The second command is slower: it takes 25% more time" in output
    assert "keep the first. build/llama-server -m target.gguf" in output
    assert "peculation" not in output


def test_both_commands_keep_their_speculation(lab):
    lab.prompts(14)
    lab.build(with_word={"q8_0": {"round_ms": 15.0, "prefill_ms": 0.5}})
    status, _ = versus(lab, DRAFTING, [*DRAFTING, "-ctk", "q8_0"])
    found = lab.read("versus.json")
    assert status == 0
    assert found["time_saved"] == pytest.approx(0.5, abs=0.02)
    assert found["output"] == "identical"
    assert lab.cells()["second"]["n"] == 14
    (lab.out / "versus.json").unlink()
    lab.specdec("report", lab.out)
    assert lab.read("versus.json") == found


def test_two_engines_are_compared(lab, register_engine):
    register_engine("toy", toy_engine.__name__)
    lab.prompts(4)
    status, output = versus(lab, PLAIN, TOY)
    found = lab.read("versus.json")
    assert status == 0
    assert found["time_saved"] is not None
    assert found["output"] == "unknown"
    assert "4 of 4 replies differ as text" in output


@pytest.mark.parametrize("side", ["first", "second"])
def test_a_command_that_does_not_start_is_named(lab, side):
    lab.prompts(2)
    lab.build(wont_start_with="q8_0")
    commands = {"first": PLAIN, "second": PLAIN} | {side: [*PLAIN, "-ctk", "q8_0"]}
    status, output = versus(lab, **commands)
    assert status == 4
    assert f"The {side} command can't be measured" in output
    assert "tensor 'blk.0' is missing" in output
    assert lab.read("versus.json")[side]["status"] == "failed"
    assert lab.read("versus.json")["time_saved"] is None


@pytest.mark.parametrize(
    "words", [[], ["--", "a"], ["a", "--", "b"], ["--", "a", "--", "b", "--", "c"]]
)
def test_anything_but_two_commands_is_refused(lab, words):
    status, output = lab.specdec("versus", *words)
    assert status == 4
    assert "Give two commands" in output


@pytest.mark.real
@pytest.mark.slow
def test_a_real_server_that_drafts_can_judge_another_cache_type(tiny, server):
    tiny.prompts(4)
    program = find_build(server, tiny.folder).binary
    drafting = [program, "-m", "tiny.gguf", "-md", "tiny-draft.gguf", "-c", 512, "-fa", "on"]
    drafting += ["--spec-type", "draft-simple", "--spec-draft-p-min", 0, "--temp", 0]
    status, output = versus(tiny, drafting, [*drafting, "-ctk", "q4_0", "-ctv", "q4_0"])
    found = tiny.read("versus.json")
    assert status == 0, output
    assert list(found["differences"]) == ["-ctk", "-ctv"]
    assert found["output"] in ("near-tie", "lossy"), output
    assert found["second"]["peak_ram_mib"] > 0
