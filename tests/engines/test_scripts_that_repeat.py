"""Each kind of script that we write, run as its page says."""

import json
import os
import re
import subprocess
from dataclasses import replace

import pytest

from pytest_specdec.engine import Request
from pytest_specdec.engines.llamacpp import script_of
from pytest_specdec.engines.llamacpp.locate import find_build
from pytest_specdec.machine.process import free_port
from pytest_specdec.store import LocalFiles, Store
from tests.support.lab import PLAIN, is_running, serving, wait_for

COMMAND = ["LLAMA_ARG_SPEC_TYPE=ngram-simple", *PLAIN, "--api-key", "hunter2"]
ONE = [Request(ids=[40, 1], max_tokens=4)]


def run(line, folder, **variables):
    environment = os.environ | {"PORT": str(free_port()), "TMPDIR": str(folder)} | variables
    return subprocess.run(
        line, shell=True, cwd=folder, env=environment, capture_output=True, text=True, timeout=60
    )


def replies(done):
    return [json.loads(line)["tokens"] for line in done.stdout.splitlines() if line[:1] == "{"]


@pytest.fixture
def lossy(lab):
    """The line that the report gives."""
    lab.build(swaps={"9": 2}, spoiled_by=["stop"])
    lab.prompts(2)
    lab.check("--", *COMMAND)
    return re.search(r"from this folder:\s+```\w*\n(.*)", (lab.out / "report.md").read_text())[1]


def config_of(lab):
    return Store(LocalFiles(lab.out)).config(lab.own()["run"])


def test_the_worst_case_shows_its_fault_or_says_why_not(lab, lossy):
    (reply,) = replies(run(lossy, lab.out))
    records = (lab.out / "runs" / lab.own()["run"] / "results.jsonl").read_text().splitlines()
    assert reply in [json.loads(line)["tokens"] for line in records]
    wait_for(lambda: not is_running(lab.journal("start")[-1]["pid"]), 10)

    with serving(*PLAIN) as url:
        assert "is in use" in run(lossy, lab.out, PORT=url.rpartition(":")[2]).stderr
        running = script_of(replace(config_of(lab), command=[]), ONE, "one")
        assert len(replies(run(running, lab.out, URL=url))) == 1

    lab.build(wont_start_with="-m", last_words="the model is upside down")
    done = run(lossy, lab.out)
    assert done.returncode == 1
    assert "the model is upside down" in done.stderr


def test_a_fault_of_state_shows_as_two_replies(lab, lossy):
    subject = Request(ids=[40, 41, 1], max_tokens=12)
    stress = Request(ids=[50, 1], max_tokens=4, stop=("x",))
    (lab.out / "history.sh").write_text(script_of(config_of(lab), [stress, subject], "history"))
    fresh, later = replies(run("sh history.sh", lab.out))
    assert fresh != later


def test_a_script_sends_chat_requests_and_prompts_too_long_for_an_argument(lab, lossy):
    chat = Request(chat={"messages": [{"role": "user", "content": "It's a chat"}]}, max_tokens=2)
    deep = Request(ids=[100] * 50_000, max_tokens=2)
    (lab.out / "errors.sh").write_text(script_of(config_of(lab), [chat, deep], "errors"))
    assert run("sh errors.sh", lab.out).stdout.count("exceed_context_size_error") == 2
    assert lab.journal("chat")[-1]["request"]["messages"] == chat.chat["messages"]


def test_a_bug_reports_script_needs_only_the_models_and_the_program(lab, lossy):
    script = script_of(config_of(lab), ONE, "one", portable=True)
    assert str(lab.folder) not in script
    (lab.folder / "bug.sh").write_text(script)
    path = f"{lab.folder / 'build'}:{os.environ['PATH']}"
    assert len(replies(run("sh bug.sh", lab.folder, PATH=path))) == 1


@pytest.mark.real
def test_a_script_gets_past_a_real_servers_key(tiny, server):
    program = find_build(server, tiny.folder).binary
    words = [program, "-m", "tiny.gguf", "-c", 512, "--api-key", "hunter2", "--api-prefix", "/v"]
    tiny.prompts(1)
    tiny.check("--max-tokens", 4, "--", *words)
    store = Store(LocalFiles(tiny.out))
    script = script_of(store.config(tiny.cells()["tiny-solo"]["run"]), ONE, "one")
    assert len(replies(run(script, tiny.out, LLAMA_ARG_API_PREFIX="/v"))) == 1
