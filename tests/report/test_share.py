"""share.md is short, and holds no key and no local path."""

import re
import shutil
from dataclasses import replace

import pytest

from pytest_specdec.jobs.publish import read_summary
from pytest_specdec.records import Finding
from pytest_specdec.report.answer import Answer
from pytest_specdec.report.page import Page
from pytest_specdec.report.render.html import as_html
from pytest_specdec.report.render.share import as_share
from pytest_specdec.report.render.terminal import as_text
from tests.support.lab import ROOT, flat

KEY = "sk-private-123"


@pytest.fixture(scope="module")
def summary():
    return read_summary(ROOT / "tests" / "data" / "format1" / "real")


def with_command(summary, command):
    cells = [replace(c, config=replace(c.config, to_paste=command)) for c in summary.cells]
    return replace(summary, cells=cells)


@pytest.mark.parametrize("verb", ["check", "tune", "gate", "versus"])
def test_each_command_writes_one_without_its_key_or_folders(lab, verb):
    lab.prompts(4)
    private = lab.folder / "Private Models"
    private.mkdir()
    shutil.copy("target.gguf", private)
    command = ["--", lab.build(), "-m", private / "target.gguf", "--api-key", KEY]
    words = {
        "tune": ["--k", 2, "--budget", "1s", *command],
        "gate": ["--against", lab.build("old"), "--budget", "0.1s", *command],
        "versus": [*command, *command, "--lora", private / "missing.gguf"],
    }
    lab.check(*words.get(verb, command), command=verb)
    text = (lab.out / "share.md").read_text()
    assert len(text.splitlines()) <= 20
    assert "llama-server -m target.gguf --api-key '***'" in text
    assert "Private" not in text
    assert lab.folder.name not in text
    assert KEY not in lab.everything_stored()


@pytest.mark.parametrize(
    ("typed", "shown"),
    [
        ("~/me/bin/llama-server -m me/a.gguf", "llama-server -m a.gguf"),
        (
            "me/run --slot-save-path me/slots/ --lora=/me/l.gguf",
            "run --slot-save-path slots --lora=l.gguf",
        ),
        (r"'C:\Users\me too\llama-server.exe' -m 'me\a.gguf'", "llama-server.exe -m a.gguf"),
        ("env LD_LIBRARY_PATH=/me/a:/me/lib s", "env LD_LIBRARY_PATH=lib s"),
        ("sh -c 'cd /me/x && ./s -m /me/a.gguf'", "sh -c 'cd x && s -m a.gguf'"),
        ("docker run -v /home/me:/models s", "docker run -v models s"),
        (
            r"s -hf org/Model-3.5:Q4_K_M -ot 'blk\.1=CPU'",
            r"s -hf org/Model-3.5:Q4_K_M -ot 'blk\.1=CPU'",
        ),
        ("""s -sc '{"model":"/me/e3","k":3}'""", """s -sc '{"model":"e3","k":3}'"""),
        ("s -m '/me/Acme - secret/t.gguf'", "s -m t.gguf"),
        ("s -m '/me/Acme -secret project/t.gguf'", "s -m t.gguf"),
        ("vllm serve org/Model-7B", "vllm serve org/Model-7B"),
        ("s -ts 3/1/1 -r '</s>' -lcs me/ngrams", "s -ts 3/1/1 -r '</s>' -lcs ngrams"),
        ("s --lora /me/x.gguf,/me/y.gguf", "s --lora x.gguf,y.gguf"),
    ],
)
def test_a_command_keeps_its_flags_and_loses_its_folders(summary, typed, shown):
    assert f"Command: `{shown}`" in as_share(with_command(summary, typed), Answer(headline="x"))


def test_a_log_loses_its_folders_and_a_reply_is_not_quoted(summary):
    finding = Finding("history", "It differs.", script="runs/a/history.sh")
    answer = Answer(
        headline="x",
        cautions=[r"Cause: can't open '/srv/me/a.gguf' or D:\me\b.gguf, at 3 tok/s"],
        worst_cases=["'my diary'."],
        findings={finding: finding.sentence},
    )
    text = as_share(summary, answer)
    assert "history: It differs.\n- Cause: can't open 'a.gguf' or b.gguf, at 3 tok/s\n" in text
    assert "my diary" not in text
    for whole in (as_text(answer, in_full=True), as_html(Page(title="", answers=[answer]))):
        assert "my diary" in whole
        assert "sh runs/a/history.sh" in flat(re.sub("</?span>", "", whole))


def test_a_long_answer_is_cut_to_20_lines_and_says_so(summary):
    text = as_share(summary, Answer(headline="one\ntwo", cautions=["three\nfour"] * 50))
    assert len(text.splitlines()) == 20
    assert "more remarks" in text


@pytest.mark.real
def test_it_has_what_a_forum_asks_for(tiny, server):
    tiny.prompts(2)
    words = ["llama-server", "-m", "smol.gguf", "-c", 512, "--spec-type", "ngram-simple"]
    tiny.check("--server", server, "--max-tokens", 8, "--budget", "20s", "--", *words)
    text = (tiny.out / "share.md").read_text()
    assert len(text.splitlines()) <= 20
    assert re.search(r"decoding +\| [\d.]+ tok/s +\| [\d.]+ tok/s", text)
    assert re.search(r"Build: .*\d.*[\da-f]{7}", text)
    assert re.search(r"Model: .*SmolLM2.*Q\d", text)
    assert all(word in text for word in ("Device: ", "Context: 512", "`--spec-type ngram-simple`"))
