"""`specdec check` on the user's own command, with the stand-in's known truth."""

import signal
import subprocess
import sys
import tomllib

import pytest

import pytest_specdec
from tests.support.lab import DRAFTER, DRAFTING, PLAIN, is_running, serving, wait_for, write_gguf

SECRET = "sk-very-secret"


def commands(lab):
    """Each distinct launch, without its address."""
    started = (entry["arguments"] for entry in lab.journal("start"))
    return {" ".join(words[: words.index("--host")]) for words in started}


def test_the_command_runs_as_typed_beside_itself_without_speculation(lab):
    status, output = lab.check("--", *DRAFTING, "--port", "8080", "-ctk", "q8_0", "--temp", "0")
    assert commands(lab) == {
        "-m target.gguf -ctk q8_0 --temp 0",
        "-m target.gguf -md draft.gguf --spec-type draft-simple -ctk q8_0 --temp 0",
    }
    cell = lab.own()
    assert (status, cell["lossless"], cell["n"]) == (0, "identical", 12)
    assert cell["round_ms"] == pytest.approx(30, rel=0.01)
    assert f"Speculation saves {cell['time_saved']:.0%} of your session's time" in output
    assert all(word in output for word in ("Acceptance", "breaks even", "Memory", "Next"))


def test_a_second_check_measures_nothing_again(lab):
    lab.check("--", *DRAFTING)
    sent = len(lab.journal("chat"))
    assert "Speculation saves" in lab.check("--", *DRAFTING)[1]
    assert len(lab.journal("chat")) == sent


def test_variables_apply_and_are_recorded_and_the_baseline_loses_those_that_speculate(
    lab, monkeypatch
):
    monkeypatch.setenv("LLAMA_ARG_SPEC_TYPE", "ngram-simple")
    monkeypatch.setenv("LLAMA_ARG_CACHE_TYPE_K", "q8_0")
    assert lab.check("--", *PLAIN)[0] == 0
    assert {frozenset(entry["environment"]) for entry in lab.journal("start")} == {
        frozenset(["LLAMA_ARG_CACHE_TYPE_K"]),
        frozenset(["LLAMA_ARG_CACHE_TYPE_K", "LLAMA_ARG_SPEC_TYPE"]),
    }
    assert '"LLAMA_ARG_CACHE_TYPE_K": "q8_0"' in lab.everything_stored()


def test_a_command_with_no_speculation_is_told_what_it_could_turn_on(lab):
    write_gguf(
        lab.folder / "target.gguf",
        "qwen35",
        nextn_predict_layers=1,
        tensors=["blk.1.nextn.eh_proj.weight"],
    )
    status, output = lab.check("--", *PLAIN)
    assert status == 0
    assert "Your server doesn't speculate" in output
    assert "Add --spec-type draft-mtp" in output
    assert "Add --spec-type ngram-mod" in output


@pytest.mark.parametrize(
    ("words", "kind", "remedy", "status"),
    [
        (["-md", "draft.gguf"], "unused-drafter", "Add --spec-type draft-simple", 1),
        (["--spec-draft-n-max", "4"], "unused-drafter", "Add a --spec-type", 1),
        ([*DRAFTING[3:], "--draft-max", "4"], "removed-flag", "--spec-draft-n-max", 1),
        (
            [*DRAFTING[3:], *["--spec-draft-n-max", "2"], *["--spec-draft-n-max", "4"]],
            "replaced-key",
            "Keep one",
            0,
        ),
        (["-md", "other.gguf", "--spec-type", "draft-simple"], "vocabulary", "target's family", 1),
        (["--spec-type", "draft-mtp"], "no-head", "give a head", 1),
        (
            ["-md", "draft.gguf", "--spec-type", "draft-dflash", "--spec-draft-n-max", "15"],
            "clamped-k",
            "6 or less",
            0,
        ),
    ],
)
def test_a_mistake_is_named_with_its_remedy(lab, words, kind, remedy, status):
    write_gguf(lab.folder / "other.gguf", vocabulary=900)
    got, output = lab.check("--", *PLAIN, *words)
    assert got == status, output
    assert kind in lab.kinds(), output
    assert remedy in output, output


def test_context_that_speculation_costs_is_a_finding(lab):
    lab.build(drafter_takes_ctx=1024)
    assert (
        "fits 3,072 tokens of context with it, and 4,096 without" in lab.check("--", *DRAFTING)[1]
    )


@pytest.mark.slow
def test_lossy_output_exits_1_and_a_loss_of_time_does_not(lab):
    lab.build(round_ms=200)
    status, output = lab.check("--", *DRAFTING)
    assert status == 0
    assert "Speculation takes" in output
    assert "Turn speculation off" in output
    lab.build(swaps={"9": 2})
    status, output = lab.check("--", *DRAFTING)
    assert status == 1
    assert "Speculation changes your output" in output


def test_one_conversation_gets_an_answer(lab):
    lab.build(round_ms=200)
    lab.prompts(0, {"turns": ["One.", "Two.", "Three.", "Four.", "Five."]})
    output = lab.check("--", *DRAFTING)[1]
    assert lab.own()["conversations"] == 1
    assert lab.own()["traffic_time_saved_ci"][1] < 0
    assert "Speculation takes" in output


def test_a_drafter_that_finds_nothing_claims_no_saving(lab):
    lab.build(no_drafts=True, noise_sd=0.1)
    status, output = lab.check("--", *PLAIN, "--spec-type", "ngram-mod")
    assert status == 0
    assert "drafted nothing in 12 requests, so it saves no time" in output


def test_a_command_that_fails_shows_its_last_words_and_leaves_no_process(lab):
    lab.build(wont_start_with="-m", last_words="error: the model is upside down")
    status, output = lab.check("--", *DRAFTING)
    assert status == 4
    assert "the model is upside down" in output
    assert "Traceback" not in output
    assert not any(is_running(entry["pid"]) for entry in lab.journal("start"))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([], "Give your server"),
        (PLAIN, "Put -- before"),
        (["--", "no-such-llama-server", "-m", "x"], "There is no program"),
        (["--", *PLAIN, "|", "tee", "log"], "never goes through a shell"),
        (["--", "docker", "run", "image"], "{port}"),
        (["--url", "http://127.0.0.1:1", "--", *PLAIN], "Give one of"),
    ],
)
def test_a_source_that_cannot_work_is_refused_with_the_remedy(lab, arguments, message):
    status, output = lab.check(*arguments)
    assert status == 4, output
    assert message in output, output


def test_secrets_are_kept_nowhere_and_no_word_meets_a_shell(lab, monkeypatch):
    monkeypatch.setenv("LLAMA_API_KEY", f"{SECRET}-too")
    words = [
        *DRAFTING,
        "--api-key",
        SECRET,
        "--hf-token",
        f"hf_{SECRET}",
        "--alias",
        "$(touch ran)",
    ]
    status, output = lab.check("-v", "--", *words)
    assert status == 0
    assert SECRET not in output + lab.everything_stored()
    assert SECRET in lab.journal("start")[0]["arguments"]
    assert not (lab.folder / "ran").exists()
    (lab.folder / "specdec.toml").unlink()
    lab.specdec("init", "--", *words)
    assert SECRET not in (lab.folder / "specdec.toml").read_text()


def test_a_container_gets_our_name_and_loopback_and_is_removed(lab):
    (docker := lab.folder / "docker").write_text(
        '#!/bin/sh\necho "$@" >> docker.log\n[ "$1" = run ] || exit 0\n'
        'while [ "$1" != image ]; do case $1 in 127.0.0.1:*) p=${1#*:};; esac; shift; done\n'
        'shift; exec build/llama-server "$@" --host 0 --port "${p%:*}"\n'
    )
    docker.chmod(0o755)
    words = ["./docker", "run", "--name", "mine", "-p", "{port}:8080", "image", *DRAFTING[1:]]
    assert "Speculation saves" in lab.check("--", *words)[1]
    calls = [line.split() for line in (lab.folder / "docker.log").read_text().splitlines()]
    started = {call[call.index("--name") + 1] for call in calls if call[0] == "run"}
    assert started == {call[2] for call in calls if call[0] == "rm"}
    assert "mine" not in {word for call in calls for word in call}


def test_two_urls_give_the_whole_answer_and_one_says_what_needs_the_second(lab):
    with serving(*DRAFTING) as url, serving(*PLAIN) as baseline:
        assert "Speculation saves" in lab.check("--url", f"{url}/v1", "--baseline-url", baseline)[1]
        status, output = lab.check("--url", url)
        assert status == 0
        assert "tokens a round" in output
        assert "--baseline-url" in output
        assert "the baseline drafts" in lab.check("--url", baseline, "--baseline-url", url)[1]
        assert all(is_running(entry["pid"]) for entry in lab.journal("start"))


@pytest.mark.slow
def test_ctrl_c_prints_what_is_known(lab):
    lab.faults(sleep=0.05)
    lab.prompts(400)
    words = ["check", "--prompts", "prompts.jsonl", "--max-tokens", "48", "--", *DRAFTING]
    process = subprocess.Popen(
        [sys.executable, "-m", "pytest_specdec", *words],
        stdout=subprocess.PIPE,
        text=True,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    )
    wait_for(lambda: len(lab.journal("chat")) > 24)
    process.send_signal(signal.SIGINT)
    assert "Speculation saves" in process.communicate(timeout=60)[0]
    assert process.returncode == 130
    assert not any(is_running(entry["pid"]) for entry in lab.journal("start"))


@pytest.mark.slow
def test_init_writes_a_suite_that_pytest_and_the_gate_run(lab):
    (lab.folder / "specdec.toml").unlink()
    assert (
        lab.specdec("init", "--prompts", "prompts.jsonl", "--max-tokens", 32, "--", *DRAFTING)[0]
        == 0
    )
    suite = tomllib.loads((lab.folder / "specdec.toml").read_text())
    assert suite["target"][0]["command"] == " ".join(DRAFTING)
    assert lab.pytest("-m", "final")[0] == 0
    assert lab.own()["speedup"] > 1.3
    cell = lab.gate("build", server=lab.build("slow", round_ms=40))["target-own"]
    assert (cell["verdict"], cell["cause"]) == ("regressed", "round-cost")


def test_a_varied_flag_is_an_axis_with_a_baseline_for_each_value(lab):
    lab.suite(DRAFTER, target='model = "target.gguf"\nvary = { "-ctk" = ["f16", "q8_0"] }')
    assert list(lab.run()) == [
        f"t-ctk_{v}-{c}" for v in ("f16", "q8_0") for c in ("solo", "small-k3")
    ]
    assert list(pytest_specdec.load(lab.out).cells["-ctk"]) == ["f16", "f16", "q8_0", "q8_0"]
    assert sum("q8_0" in entry["arguments"] for entry in lab.journal("start")) == 2
