"""`specdec gate` on the user's own command, preset or llama-swap file."""

import json

import pytest

from tests.support.lab import DRAFTING, PLAIN

PRESET = """[fast]
model = target.gguf
model-draft = draft.gguf
spec-type = draft-simple

[plain]
model = target.gguf
"""


@pytest.fixture(autouse=True)
def old_build(lab):
    lab.prompts(4)
    lab.build("old", journal=False)


def gate(lab, *arguments):
    return lab.check("--against", "old", *arguments, command="gate")


def verdicts(lab):
    return {cell["id"]: cell["verdict"] for cell in lab.read("gate.json")["cells"]}


@pytest.mark.slow
def test_a_command_runs_on_both_builds(lab):
    lab.build(round_ms=45.0)
    status, _ = gate(lab, "--", *DRAFTING)
    assert status == 1
    assert verdicts(lab) == {"target-solo": "unchanged", "target-own": "regressed"}


@pytest.mark.slow
def test_every_model_of_a_preset_runs_and_one_that_does_not_speculate_can_pass(lab):
    (lab.folder / "presets.ini").write_text(PRESET)
    status, _ = gate(lab, "--preset", "presets.ini", "--server", "build", "--strict")
    assert status == 0
    assert verdicts(lab) == dict.fromkeys(["fast-solo", "fast-own", "plain-solo"], "unchanged")


def test_model_picks_one(lab):
    (lab.folder / "presets.ini").write_text(PRESET)
    gate(lab, "--preset", "presets.ini", "--model", "plain", "--server", "build")
    assert list(verdicts(lab)) == ["plain-solo"]


def test_a_model_of_llama_swap_that_another_program_serves_is_named_as_left_out(lab):
    models = {
        "chat": {"cmd": " ".join([*PLAIN, "--port ${PORT}"])},
        "speech": {"cmd": "whisper-server --port ${PORT}"},
    }
    (lab.folder / "swap.yaml").write_text(json.dumps({"models": models}))
    status, output = gate(lab, "--llama-swap", "swap.yaml")
    assert status == 0
    assert verdicts(lab) == {"chat-solo": "unchanged"}
    assert "speech was left out" in output


def test_under_pytest_speculation_that_is_not_there_is_skipped(lab):
    lab.suite(drafters="", target=f"command = {json.dumps(PLAIN)}")
    status, output = lab.pytest("-m", "regression", "--specdec-against=old", "--specdec-strict")
    assert status == 0
    assert "1 passed, 1 skipped" in output


@pytest.mark.parametrize(
    ("words", "told"),
    [
        (["--url", "127.0.0.1:1"], "needs a command"),
        (["--suite", "default", "--", *PLAIN], "not both"),
        (["--preset", "missing.ini"], "Can't read"),
        (["--preset", "empty.ini"], "lists no models"),
        (["--", "docker", "run", "-p", "{port}:8080", "image"], "specdec versus"),
    ],
)
def test_what_cannot_be_gated_is_refused(lab, words, told):
    (lab.folder / "empty.ini").touch()
    status, output = gate(lab, *words)
    assert status == 4
    assert told in output
