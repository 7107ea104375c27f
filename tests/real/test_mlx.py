"""mlx-lm 0.32.2, by its URLs and by its command. `tox -e mlx` runs these."""

import json
import shutil

import pytest

from pytest_specdec.jobs.publish import read_summary
from tests.support.lab import serving
from tests.support.real_mlx import commands

PROGRAM = shutil.which("mlx_lm.server")
pytestmark = [pytest.mark.real, pytest.mark.mlx]
ASKED = [
    "What is the capital of France?",
    "Which planet is the largest?",
    "Explain what a tide is.",
    "Why is the sky blue?",
]


@pytest.fixture(scope="module")
def urls():
    drafting, plain = commands(PROGRAM)
    with serving(*drafting) as url, serving(*plain) as baseline:
        yield ["--url", url, "--baseline-url", baseline]


def check(lab, urls, command=(), **settings):
    rows = [{"prompt": text, "max_tokens": 8, **settings} for text in ASKED]
    (lab.folder / "prompts.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    return lab.check(*urls, "--max-tokens", 8, "--budget", "20m", "--", *command)


def test_the_drafter_alone_is_no_fault(lab, urls):
    status, output = check(lab, urls)
    assert status == 0
    assert lab.own()["lossless"] != "lossy"  # in bfloat16, a near-tie may make it unknown
    assert lab.own()["time_saved_ci"] is not None
    assert "This engine counts no drafts" in output


def test_the_drafter_changes_the_text_under_a_repetition_penalty(lab, urls):
    status, output = check(lab, urls, repetition_penalty=1.5)
    assert status == 1
    assert "each server repeats its own text" in output


def test_one_command_is_enough(lab):
    status, output = check(lab, [], command=commands(PROGRAM)[0])
    assert status == 0, output
    assert lab.own()["time_saved_ci"] is not None
    assert "--draft-model" not in read_summary(lab.out).cells[0].config.command
