"""The user's own server, for real: every source, the recorder, health and tune."""

import json
import shlex
import subprocess
from itertools import pairwise

import httpx
import openai
import psutil
import pytest

from pytest_specdec.engine import Request
from pytest_specdec.engines.llamacpp.client import Client
from pytest_specdec.engines.llamacpp.locate import find_build
from tests.jobs.test_recorder import recording
from tests.support.lab import SAMPLES, flat, serving
from tests.support.projector import write_projector
from tests.support.real import NEWEST, RECENT, needs_recent

pytestmark = pytest.mark.real
PLAIN = ["-m", "hybrid-mtp.gguf", "-c", "2048", "-t", "1"]
MTP = [*PLAIN, "--spec-type", "draft-mtp", "--spec-draft-n-max", "2"]
QUICK = ["--max-tokens", 24, "--budget", "3s"]
KEY = "sk-very-secret"


@pytest.fixture
def program(tiny, server, monkeypatch):
    binary = find_build(server, tiny.folder).binary
    monkeypatch.setenv("PATH", str(binary.parent), prepend=":")
    tiny.prompts(4)
    yield binary
    assert not [p for p in psutil.Process().children(recursive=True) if p.name() == "llama-server"]


def assert_answered(lab, *arguments):
    status, output = lab.check(*QUICK, *arguments)
    cell = lab.own()
    assert status == 0, output
    assert cell["lossless"] in ("identical", "near-tie"), output
    assert cell["draft_n_accepted"] > 0
    assert cell["time_saved"] is not None


@pytest.mark.parametrize("source", ["--preset presets.ini", "--llama-swap llama-swap.yaml"])
@pytest.mark.slow
def test_a_file_goes_from_nothing_to_an_answer(tiny, program, source):
    flag, name = source.split()
    assert_answered(tiny, flag, SAMPLES / name, "--model", "coder")


@pytest.mark.slow
def test_a_second_spec_type_in_a_preset_is_caught(tiny, program):
    status, output = tiny.check(*QUICK, "--preset", SAMPLES / "presets.ini", "--model", "two-types")
    assert status == 1
    assert "so draft-mtp never runs" in output


def test_a_wrapper_script_with_a_key(tiny, program):
    (script := tiny.folder / "serve.sh").write_text(
        '#!/bin/sh\np=$1; shift\nllama-server --port "$p" "$@"\n'
    )
    script.chmod(0o755)
    assert_answered(tiny, "--", "./serve.sh", "{port}", *MTP, "--api-key", KEY)
    assert KEY not in tiny.everything_stored()


def test_a_pair_of_urls_with_a_key(tiny, program):
    with serving(program, *MTP, "--api-key", KEY) as url, serving(program, *PLAIN) as baseline:
        assert "needs LLAMA_API_KEY" in tiny.check("--url", url)[1]
        assert_answered(tiny, "--url", url, "--baseline-url", baseline, "--api-key", KEY)
    assert KEY not in tiny.everything_stored()


def test_a_split_model(tiny, program):
    split = [
        program.with_name("llama-gguf-split"),
        "--split-max-tensors",
        "40",
        "hybrid-mtp.gguf",
        "part",
    ]
    subprocess.run(split, check=True, capture_output=True)
    assert_answered(tiny, "--", program, "-m", min(tiny.folder.glob("part-*")), *MTP[2:])


def test_a_command_that_fails_shows_the_servers_last_words(tiny, program):
    status, output = tiny.check("--", "llama-server", *MTP, "--no-such-flag")
    assert status == 4
    assert "invalid argument: --no-such-flag" in output


def test_a_drafter_that_is_loaded_and_never_used(tiny, program):
    words = ["-m", "tiny.gguf", "-md", "tiny.gguf", "-c", "512"]
    status, output = tiny.check("--max-tokens", 8, "--budget", "2s", "--", program, *words)
    assert status == ("loaded and never used" in output) == (not tiny.own()["draft_n"])


def test_a_recorded_conversation_is_checked_at_a_temperature_with_tools_and_the_cache(
    tiny, program
):
    turns = "{% for m in messages %}{{ m.role }}: {{ m.content }}\n{% endfor %}"
    template = "{% if tools %}{{ tools | tojson }}{% endif %}" + turns + "assistant:"
    plain = ["-m", "tiny.gguf", "-c", "2048", "--jinja", "--chat-template", template]
    rows = [json.loads(line) for line in (SAMPLES / "agent-log.jsonl").read_text().splitlines()]
    with (
        serving(program, *plain) as upstream,
        recording(upstream, "traffic.jsonl") as url,
        httpx.Client(trust_env=False, timeout=120) as http,
    ):
        chat = openai.OpenAI(base_url=f"{url}/v1", api_key=KEY, http_client=http).chat.completions
        for row in rows:
            asked = {"messages": row["messages"], "tools": row["tools"], "temperature": 0.8}
            assert list(chat.create(model="m", max_tokens=12, stream=True, **asked))
    drafter = ["-md", "tiny-draft.gguf", "--spec-type", "draft-simple", "--spec-draft-p-min", "0"]
    status, output = tiny.check(
        "--prompts", "traffic.jsonl", "--budget", "10s", "--", program, *plain, *drafter
    )
    cell = tiny.own()
    assert status == 0, output
    assert cell["n"] == 3, output
    assert cell["sampled"], output
    assert cell["cached_share"] > 0.4, output
    assert cell["lossless"] in ("identical", "near-tie")
    assert "ignores tools" not in output


@pytest.mark.slow
def test_the_command_that_tune_gives_back_speculates_as_it_says(tiny, program):
    words = [*PLAIN, "--spec-type", "draft-mtp", "--spec-draft-n-max", "16", "--temp", "0"]
    search = ["--k", "1,2", "--p-min", "0", "-k", "mtp-k", "--budget", "6s", "--max-tokens", 24]
    assert tiny.check(*search, "--", "llama-server", *words, command="tune")[0] == 0
    found = tiny.read("tune.json")["targets"][0]
    pasted = shlex.split(found["command"])
    k = int(dict(pairwise(pasted)).get("--spec-draft-n-max", 0))
    assert (pasted[1:7], k != 16) == (PLAIN, found["outcome"] == "change")
    with serving(*pasted) as url:
        client = Client(int(url.rpartition(":")[2]))
        reply = client.generate(Request(ids=client.encode("Once upon a time"), max_tokens=40))
    assert max(reply.drafted) == k


@pytest.mark.slow
def test_health_finds_that_a_hybrid_model_loses_its_cache_after_a_stop_word(tiny):
    program = find_build(NEWEST, tiny.folder).binary
    status, output = tiny.check("--health", "--", program, *MTP, "-c", "1024", "-np", "2")
    assert status == 0, output
    assert set(tiny.kinds()) - {"unprobed"} == {"logprobs", "cache-lost"}, output
    assert "For the turn after a stop word" in output


@needs_recent
def test_health_finds_no_fault_in_a_server_with_slots_images_and_sleep(tiny):
    projector = write_projector(tiny.folder / "projector.gguf", tiny.folder / "tiny.gguf")
    words = ["-m", "tiny.gguf", "-md", "tiny-draft.gguf", "--spec-type", "draft-simple", "-t", 1]
    features = ["-c", 2048, "-np", 2, "--mmproj", projector, "--sleep-idle-seconds", 1]
    output = tiny.check("--health", "--", RECENT, *words, *features)[1]
    assert tiny.own()["health"]["verdict"] == "sound", output
    assert "2 slots, memory, the prompt cache, images, sleep" in output


@needs_recent
def test_health_finds_that_ngram_cache_stops_accepting(tiny):
    words = ["-m", "smol.gguf", "-c", "512", "-t", "1", "--spec-type", "ngram-cache"]
    status, output = tiny.check("--health", "--budget", "60s", "--", RECENT, *words)
    assert status == 1, output
    assert "acceptance-collapse" in tiny.kinds(), output


def test_headroom_needs_no_drafter(tiny, program, monkeypatch):
    monkeypatch.setattr("pytest_specdec.jobs.headroom._SECONDS", 2)
    status, output = tiny.specdec(
        "doctor", "--headroom", "--", program, "-m", "tiny.gguf", "-c", "512"
    )
    assert status == 0
    assert "always right would decode" in flat(output)
    assert "α needed" in output


def test_a_mistyped_model_is_named_as_missing(tiny, program):
    status, output = tiny.check("--", "llama-server", "-m", "nowhere.gguf")
    assert status == 4
    assert "No such file" in output
