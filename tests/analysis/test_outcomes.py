"""The worst thing measured is the first line and sets the exit status, and no pass is unearned."""

import json

import pytest

from tests.support.lab import CELL, DRAFTING, NGRAM, PLAIN, flat
from tests.support.standin import WRONG


@pytest.fixture(autouse=True)
def small(lab):
    lab.prompts(6)
    lab.suite(tables="[gate]\nlaunches = 3")


def first_line(lab):
    """Of the answer, which share.md has without the progress before it."""
    line = (lab.out / "share.md").read_text().partition("\n")[0].strip("*").replace("\\", "")
    assert line[:30] in flat(lab.printed)
    return line


def gate(lab, *arguments, against="old"):
    return lab.check("--against", against, *arguments, command="gate")[0]


def suite_gate(lab, against, *arguments):
    status, lab.printed = lab.specdec("gate", "--out", lab.out, "--against", against, *arguments)
    return status


@pytest.mark.parametrize("flags", [[], ["--no-strict"], ["--strict"]])
def test_a_gate_whose_servers_never_start_measured_nothing(lab, flags):
    for name in ("old", "build"):
        lab.build(name, wont_start_with="--typo")
    assert gate(lab, *flags, "--", *DRAFTING, "--typo") == 4
    assert first_line(lab).startswith("Hold. Nothing was measured")


def test_a_gate_on_a_missing_model_measured_nothing(lab):
    for name in ("old", "build"):
        lab.build(name, wont_start_with="missing.gguf")
    assert gate(lab, "--", "build/llama-server", "-m", "missing.gguf") == 4


def test_without_an_old_build_that_starts_a_lossy_one_is_named_and_nothing_is_green(lab):
    lab.build(swaps={"5": WRONG})
    lab.build("old", wont_start_with="-m")
    assert gate(lab, "--", *DRAFTING) == 4
    assert "Output is not safe: speculation changes it" in flat(lab.printed)
    status, output = lab.pytest("-m", "regression", "--specdec-against=old", "--specdec-no-strict")
    assert status == 4
    assert "2 failed" in output


def test_an_undecided_gate_passes_only_if_asked_to(lab):
    short = ["--budget", "0.001s"]
    flags = ([], ["--no-strict"], ["--strict"], ["--bisect-run"], ["--strict", "--no-strict"])
    assert [suite_gate(lab, "build", *short, *own) for own in flags] == [5, 0, 1, 125, 4]
    words = ["-m", "regression", "--specdec-against=build", "--specdec-budget=0.001s"]
    assert lab.pytest(*words)[0] == 1
    status, output = lab.pytest(*words, "--specdec-no-strict")
    assert status == 0
    assert "2 xfailed" in output


@pytest.mark.parametrize("launches", [1, 2])
@pytest.mark.parametrize(
    ("worse", "told"),
    [
        ({"prefill_ms": 6.0}, "prefill speed changed by -"),
        ({"round_ms": 240.0}, "speed changed by -8"),
    ],
)
def test_a_loss_whose_wide_interval_is_all_past_the_tolerance_is_held(
    lab, monkeypatch, launches, worse, told
):
    monkeypatch.setattr(
        "pytest_specdec.measure.stop_rules.decided.UntilDecided._can_launch",
        lambda self, timing: len(self._timings) < launches,
    )
    lab.build("old", noise_sd=0.05)
    lab.build(noise_sd=0.05, **worse)
    assert gate(lab, "--", *DRAFTING) == 1
    assert first_line(lab).startswith("Hold. For")
    assert told in first_line(lab)


@pytest.mark.parametrize("command", ["check", "tune", "versus", "gate"])
@pytest.mark.parametrize(("fault", "told"), [("crash", "crashed"), ("error", "gave an error")])
def test_trouble_that_a_second_try_gets_past_fails_every_job(lab, command, fault, told):
    lab.build("old")
    lab.faults(cell={"on": "question", "do": fault, "once": True, "chat": True})
    before = {
        "tune": ["--k", 2, "--p-min", 0, "--budget", "5s"],
        "gate": ["--against", "old"],
        "versus": ["--", *PLAIN],
    }
    status, output = lab.check(*before.get(command, []), "--", *DRAFTING, command=command)
    assert status == 1
    assert f"The server {told} on p" in first_line(lab)
    assert command == "tune" or "Output is unchanged" not in output


def test_a_baselines_crash_fails_a_check_too(lab):
    lab.faults(baseline={"on": "<2>", "do": "crash", "once": True, "chat": True})
    assert lab.check("--", *DRAFTING)[0] == 1
    assert first_line(lab) == "The server crashed on p2. That was without speculation."


def test_a_crash_fails_under_pytest(lab):
    lab.faults(cell={"on": "<2>", "do": "crash", "once": True})
    status, output = lab.pytest()
    assert status == 1
    assert "The server crashed on p2. A second try worked." in flat(output)


def test_a_request_that_only_the_new_builds_baseline_fails_is_held(lab):
    lab.prompts(12)
    lab.build("old")
    lab.faults(baseline={"on": "<5>", "do": "error", "chat": True})
    assert gate(lab, "--", *PLAIN) == 1
    assert "that the old build answered failed" in first_line(lab)


def test_a_request_that_both_servers_always_refuse_is_only_left_out(lab):
    lab.prompts(12)
    fault = {"on": "<5>", "do": "error", "chat": True}
    lab.faults(cell=fault, baseline=fault)
    status, output = lab.check("--", *DRAFTING)
    assert status == 0
    assert "1 of 12 requests are left out" in output


@pytest.fixture
def stored(lab):
    lab.suite(NGRAM, tables="[gate]\nlaunches = 3")
    lab.run()
    assert lab.specdec("baseline", lab.out, "saved")[0] == 0
    return "saved"


def test_a_build_that_stops_drafting_is_held_though_it_is_as_fast(lab, stored):
    lab.build("old")
    lab.build(no_drafts=True, token_ms=12.0)
    for against in (stored, "old"):
        assert suite_gate(lab, against) == 1
        assert first_line(lab) == "Hold. For t-ngram-k3, drafting stopped."


def test_fewer_tokens_a_round_are_held_against_a_stored_baseline_at_any_speed(lab, stored):
    lab.build(agreement=0.4, round_ms=15.0)
    assert suite_gate(lab, stored) == 1
    assert "tokens per round changed by -" in first_line(lab)


def test_noise_doesnt_keep_an_unchanged_build_from_shipping_against_a_stored_baseline(lab, stored):
    lab.build(noise_sd=0.2)
    assert suite_gate(lab, stored) == 0
    assert first_line(lab).startswith("Ship. The new build's counts and output are no worse.")


def on_a_busy_machine(monkeypatch):
    monkeypatch.setattr("pytest_specdec.machine.telemetry.Meter._gpu_shared", lambda *_: True)


def test_speed_on_a_busy_runner_says_nothing_against_a_stored_baseline(lab, stored, monkeypatch):
    on_a_busy_machine(monkeypatch)
    lab.build(round_ms=60.0)
    assert suite_gate(lab, stored) == 0
    assert "counts and output are no worse" in first_line(lab)
    assert "only counts and output were gated" in (lab.out / "report.md").read_text()


def test_a_stored_baseline_knows_what_the_client_received(lab):
    lab.build(module="faulty", rounding=0)
    assert lab.check("--", *DRAFTING)[0] == 0
    assert lab.specdec("baseline", lab.out, "saved")[0] == 0
    assert gate(lab, "--", *DRAFTING, against="saved") == 0
    lab.build(module="faulty", rounding=0, fault="another finish reason", spoils_baseline=True)
    assert gate(lab, "--", *DRAFTING, against="saved") == 1
    assert "the finish reason that the client receives" in flat(lab.printed)


def test_where_neither_build_drafts_speculation_was_not_tested(lab):
    lab.suite(NGRAM, tables="[gate]\nlaunches = 3")
    lab.build(no_drafts=True)
    assert suite_gate(lab, "build") == 5
    assert first_line(lab).startswith("Hold for now. Speculation was not tested")
    assert "a loss of 5% in tokens per round" not in (lab.out / "report.md").read_text()


def test_a_pass_names_its_depth_its_users_and_what_was_not_tried(lab):
    lab.build(module="faulty")
    features = ["-c", 32768, "-np", 4, "--kv-unified", "--mmproj", "draft.gguf"]
    status, output = lab.check("--depth", 200, "--users", 1, "--", *DRAFTING, *features)
    depth = lab.own()["scope"]["depth"]
    assert status == 0
    assert 48 < depth < 300
    assert f"tokens up to {depth} deep, with one user" in output
    assert "Not tried: 4 users at once, images, a full shared context." in output


def test_health_fills_a_shared_context(lab):
    lab.build(module="faulty")
    output = lab.check("--health", "--", *DRAFTING, "-c", 1024, "-np", 2, "--kv-unified")[1]
    assert "a full context, a full shared context" in output
    assert lab.own()["scope"]["untried"] == []


def test_a_run_that_other_work_disturbed_is_measured_again(lab, monkeypatch):
    with monkeypatch.context() as busy:
        on_a_busy_machine(busy)
        disturbed = lab.run()[CELL]
    again = lab.run()[CELL]
    assert (disturbed["busy"], again["busy"], again["reused"]) == (True, False, False)
    assert lab.run()[CELL]["reused"]


def test_of_two_answers_the_worse_comes_first(lab):
    lab.build(leaks_mib=4)
    lab.run("final", "health", detail=False)
    assert lab.read("summary.json")["outcome"] == "fault"
    assert lab.printed.startswith("For a repeated request, the server still grows")


def test_an_error_that_only_a_request_of_our_own_meets_fails_the_run(lab):
    lab.faults(cell={"on": "question", "do": "error"})
    assert lab.check("--", *DRAFTING)[0] == 1


def test_a_slower_prefill_is_held_against_a_stored_baseline(lab, stored):
    lab.build(with_word={"ngram-simple": {"prefill_ms": 8.0}})
    assert suite_gate(lab, stored) == 1
    assert "prefill speed changed by -" in first_line(lab)


def test_two_prompts_in_common_with_a_stored_baseline_ship_nothing(lab, stored):
    lab.prompts(2, *({"id": f"n{n}", "prompt": f"another {n}"} for n in range(4)))
    assert suite_gate(lab, stored) == 5


@pytest.mark.slow
def test_speculation_that_is_lossy_on_both_builds_is_held(lab):
    lab.build(swaps={"5": WRONG})
    assert suite_gate(lab, "build") == 1
    assert "as it did on the old build" in first_line(lab)


@pytest.mark.slow
def test_a_crash_of_the_old_build_is_told_and_holds_nothing(lab):
    lab.build("old")
    fault = {"cell": {"on": "<2>", "do": "crash", "once": True, "chat": True}}
    (lab.folder / "old" / "faults.json").write_text(json.dumps(fault))
    assert gate(lab, "--", *DRAFTING) == 0
    assert "On the old build: The server crashed on p2." in flat(lab.printed)


def test_a_gate_without_speculation_says_so(lab):
    assert gate(lab, "--", *PLAIN, against="build") == 0
    assert "No speculation was tested." in first_line(lab)


def test_a_tool_call_that_no_token_spells_is_seen_in_a_reply_that_parted(lab):
    lab.build(module="faulty", fault="a tool call that it never wrote", rounding=0.5)
    assert lab.check("--", *DRAFTING)[0] == 1


@pytest.mark.sequence
def test_a_ship_counts_what_its_sequence_tried(lab):
    lab.build(module="faulty")
    lab.build("old", module="faulty")
    lab.prompts(3)
    output = lab.check("--against", "old", "--", *DRAFTING, "-np", 2, "-c", 600, command="gate")[1]
    assert "with up to 2 users" in output
