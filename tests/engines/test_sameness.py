"""Two runs are the same only if the command, the build, the files and the variables are."""

import shutil
from pathlib import Path

import pytest

from pytest_specdec.engines.llamacpp.arguments import Arguments
from pytest_specdec.engines.llamacpp.build import Build
from pytest_specdec.engines.llamacpp.invocation import fingerprint
from pytest_specdec.records.runs import UNIDENTIFIED
from tests.support.lab import DRAFTING, PLAIN, flat, serving, write_program


def fingerprint_of(lab, *words, **variables):
    build = Build.inspect("build", lab.folder / PLAIN[0])
    return fingerprint(build, Arguments(words, build.help, variables), {}, lab.folder)


def test_what_is_behind_a_script_is_measured_again(lab):
    (script := lab.folder / "run.sh").write_text('#!/bin/sh\nexec build/llama-server "$@"\n')
    script.chmod(0o755)
    lab.prompts(3)
    words = ["--", "./run.sh", "--port", "{port}", *DRAFTING[1:]]
    lab.check(*words)
    assert lab.own()["lossless"] == "identical"
    lab.build(swaps={"9": 2})
    lab.check(*words)
    assert lab.own()["lossless"] == "lossy"


@pytest.mark.parametrize("flag", ["-hf", "--hf-repo-draft", "-mu", "--rpc"])
def test_a_model_that_is_elsewhere_is_unidentified(lab, flag):
    assert fingerprint_of(lab, flag, "somewhere") == UNIDENTIFIED


def test_a_script_that_passes_help_on_is_no_build(lab):
    script = Path(shutil.copy(PLAIN[0], "run.sh")).absolute()
    assert fingerprint(Build.inspect("run.sh", script), Arguments([]), {}, Path()) == UNIDENTIFIED


def test_a_file_counts_however_it_is_named(lab):
    def both():
        named = fingerprint_of(lab, LLAMA_ARG_CHAT_TEMPLATE_FILE="file")
        return {named, fingerprint_of(lab, "--lora-scaled", "file:0.5")}

    Path("file").write_text("one")
    before = both()
    Path("file").write_text("another")
    assert not before & both()


def test_only_a_variable_that_matters_makes_a_new_run(lab, monkeypatch):
    lab.prompts(2)
    first = lab.run()["t-solo"]["run"]
    monkeypatch.setenv("EDITOR", "another")
    assert lab.run()["t-solo"]["run"] == first
    monkeypatch.setenv("OMP_WAIT_POLICY", "active")
    assert lab.run()["t-solo"]["run"] != first


def test_compare_names_the_flags_and_its_figures_agree(lab):
    lab.prompts(6)
    lab.check("--", *DRAFTING, "--temp", "0.0")
    shutil.move(lab.out, "first")
    lab.prompts(4)
    lab.check("--", *DRAFTING, "--temp", "0", "-ctk", "q8_0")
    output = flat(lab.specdec("compare", "first", lab.out, "--out", lab.out)[1])
    assert "-ctk: - -> q8_0" in output
    assert "--temp: 0.0 -> 0" in output
    rows = [row for row in lab.read("compare.json")["rows"] if row["change"] is not None]
    assert rows
    for row in rows:
        assert row["second"] / row["first"] - 1 == pytest.approx(row["change"], abs=1e-5)


@pytest.mark.parametrize(
    "target",
    [f'command = "{" ".join(PLAIN)} --no-mmap"', 'model = "target.gguf"\nargs = "--no-mmap"'],
    ids=["command", "args"],
)
def test_a_switch_that_is_varied_to_false_is_taken_out(lab, target):
    lab.suite("", target=target + '\nvary = { "--no-mmap" = [true, false] }')
    lab.prompts(2)
    lab.run()
    assert {"--no-mmap" in start["arguments"] for start in lab.journal("start")} == {True, False}


@pytest.mark.parametrize(
    ("truth", "what"),
    [({"size": 2}, "size"), ({"tokenizer": 1}, "tokenizer"), ({"weights": 7}, "what they predict")],
)
def test_two_urls_with_different_models_of_one_name_are_refused(lab, truth, what):
    one = write_program(lab.folder / "one", "other_model", {})
    other = write_program(lab.folder / "other", "other_model", truth)
    with serving(one, *PLAIN[1:]) as baseline, serving(other, *DRAFTING[1:]) as url:
        status, output = lab.check("--url", url, "--baseline-url", baseline)
    assert status == 4
    assert f"the models differ in {what}" in output
