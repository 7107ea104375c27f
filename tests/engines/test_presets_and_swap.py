"""Presets and llama-swap files, as their own parsers read them."""

from pathlib import Path

import pytest

from pytest_specdec.engines.llamacpp.help_text import Help
from pytest_specdec.engines.llamacpp.own.preset import Preset
from pytest_specdec.engines.llamacpp.own.swap import Swap
from pytest_specdec.errors import SuiteError
from tests.support.lab import DRAFTING, SAMPLES
from tests.support.standin import help_text

FLAGS = Help(help_text({}))
PRESET, SWAP = SAMPLES / "presets.ini", SAMPLES / "llama-swap.yaml"


def test_a_preset_is_its_section_over_the_shared_one():
    assert " ".join(Preset(PRESET, "coder").typed("llama-server", FLAGS).words) == (
        "llama-server -c 8192 --flash-attn on --cache-type-k q8_0 --cache-type-v q8_0 --jinja "
        "--model hybrid-mtp.gguf --spec-type draft-mtp,ngram-mod --spec-draft-n-max 2 --temp 0.6 "
        '--top-k 20 --chat-template-kwargs {"enable_thinking": true}'
    )


def test_a_repeated_key_replaces_the_first_and_is_named():
    typed = Preset(PRESET, "two-types").typed("llama-server", FLAGS)
    assert typed.words[-2:] == ["--spec-type", "ngram-simple"]
    assert "so draft-mtp never runs" in typed.findings[0].message


def test_llama_swap_has_its_macros_comments_and_variables_applied():
    typed = Swap(SWAP, None).typed(FLAGS)
    assert " ".join(typed.words) == (
        "llama-server --port {port} -fa on -m hybrid-mtp.gguf -c 8192 "
        "--spec-type draft-mtp --spec-draft-n-max 2 --temp 0.6"
    )
    assert typed.env == {"LLAMA_ARG_CACHE_TYPE_K": "q8_0"}


@pytest.mark.parametrize("start", ["\ufeff", "\r\n\r\n"])
def test_a_file_as_windows_saves_it_reads_the_same(tmp_path, start):
    for sample in (PRESET, SWAP):
        (tmp_path / sample.name).write_text(start + sample.read_text(), newline="\r\n")
    saved, clean = (Preset(path, "Coder") for path in (tmp_path / PRESET.name, PRESET))
    assert saved.typed("x", FLAGS).words == clean.typed("x", FLAGS).words
    assert Swap(tmp_path / SWAP.name, "coder").typed().words == Swap(SWAP, "coder").typed().words


@pytest.mark.parametrize(
    ("reader", "text", "message"),
    [
        (Preset, "[a]\nc = 1\n[b]\nc = 2", "no model 'm'. It has: a, b"),
        (Preset, "[m]\n--ctx-size 4", "line 2"),
        (Preset, "[m]\nspec-typ = x", "Did you mean 'spec-type'"),
        (Preset, "#" * 2**21, "limit of 1 MiB"),
        (Swap, "models:\n  a: {cmd: x}", "no model 'm'. It has: a"),
        (Swap, "models: [", "not valid YAML"),
        (Swap, "models:\n  m: {}", "`cmd`"),
        (Swap, "models:\n  m:\n    cmd: x ${y}", "Add it to `macros`"),
        (Swap, "macros:\n  y: ${y}\nmodels:\n  m:\n    cmd: x ${y}", "uses itself"),
    ],
    ids=range(9),
)
def test_a_bad_file_is_refused_with_the_cause(tmp_path, reader, text, message):
    (path := tmp_path / "file").write_text(text)
    with pytest.raises(SuiteError, match=message):
        reader(path, "m").typed(*["x"] * (reader is Preset), FLAGS)


def test_a_change_is_a_diff_in_the_files_own_form():
    change = {"--spec-draft-n-max": "4", "--spec-draft-p-min": "0.5"}

    def edits(typed):
        lines = typed.diff(change).splitlines()[2:]
        return [line[0] + line[1:].strip() for line in lines if line[0] in "+-"]

    assert edits(Preset(PRESET, "coder").typed("x", FLAGS)) == [
        "-spec-draft-n-max = 2",
        "+spec-draft-n-max = 4",
        "+spec-draft-p-min = 0.5",
    ]
    assert edits(Swap(SWAP, "coder").typed(FLAGS)) == [
        "---spec-type draft-mtp --spec-draft-n-max 2",
        "+--spec-type draft-mtp --spec-draft-n-max 4",
        "+--spec-draft-p-min 0.5",
    ]


def test_a_llama_swap_model_with_a_draft_file_is_checked(lab):
    lab.prompts(2)
    Path("s.yaml").write_text(f"models:\n  a:\n    cmd: {' '.join(DRAFTING)} --port ${{PORT}}\n")
    status, output = lab.check("--llama-swap", "s.yaml")
    assert status == 0, output
    assert lab.own()["draft_n"] > 0
