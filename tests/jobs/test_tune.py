"""`specdec tune` on the user's own command, with the stand-in's known truth."""

import shlex

from tests.support.lab import DRAFTING

SEARCH = ["--k", "1,4", "--p-min", "0", "-k", "draft-model-k"]


def tuned(lab, *arguments):
    status, output = lab.check(*SEARCH, *arguments, command="tune")
    assert status == 0, output
    return lab.read("tune.json")["targets"][0]


def test_a_better_k_comes_back_in_the_users_own_command(lab):
    found = tuned(lab, "--", *DRAFTING, "--spec-draft-n-max", "1", "--port", "8080", "-c", "512")
    wanted = [*DRAFTING, "--spec-draft-n-max", "4", "--port", "8080", "-c", "512"]
    assert (found["outcome"], shlex.split(found["command"])) == ("change", wanted)
    assert found["gain_ci"][0] > 1
    assert f"+ {found['command']}" in lab.printed


def test_the_best_setting_is_kept(lab):
    words = [*DRAFTING, "--spec-draft-n-max", "4"]
    found = tuned(lab, "--", *words)
    assert (found["outcome"], shlex.split(found["command"]), found["diff"]) == ("keep", words, None)


def test_a_gain_that_the_noise_hides_is_undecided(lab):
    lab.build(ms_per_k=5.5, launch_sd=0.0, noise_sd=0.0, spread=0.3, round_ms=15)
    lab.prompts(4)
    words = [*DRAFTING, "--spec-draft-n-max", "1"]
    found = tuned(lab, "--budget", "0.01s", "--", *words)
    assert (found["outcome"], shlex.split(found["command"])) == ("undecided", words)


def test_a_faster_setting_that_is_lossy_is_never_offered(lab):
    lab.build(cells={"target.gguf|draft.gguf|4|0|4096": {"swaps": {"3": 2}}})
    found = tuned(lab, "--", *DRAFTING, "--spec-draft-n-max", "1")
    assert found["outcome"] != "change"
    assert found["command"].endswith(" 1")


def test_a_preset_gets_a_diff_and_stays_as_it_was(lab):
    text = "[m]\nmodel = target.gguf\nmd = draft.gguf\n"
    text += "spec-type = draft-simple\nspec-draft-n-max = 1\n"
    (lab.folder / "presets.ini").write_text(text)
    found = tuned(lab, "--preset", "presets.ini", "--server", "build")
    assert found["diff"].endswith("-spec-draft-n-max = 1\n+spec-draft-n-max = 4")
    assert (lab.folder / "presets.ini").read_text() == text
