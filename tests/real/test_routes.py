"""Agents' routes on a real server: recorded, and replayed with the tokens that it really reads."""

import json

import httpx
import pytest

from pytest_specdec.engines.llamacpp.client import Client
from pytest_specdec.engines.llamacpp.locate import find_build
from pytest_specdec.engines.shared.transport import Transport
from pytest_specdec.prompts.files import read_prompt_file
from tests.jobs.test_recorder import recording
from tests.support.agents import REQUESTS
from tests.support.lab import serving
from tests.support.real import NEWEST, RECENT, needs_recent

pytestmark = pytest.mark.real
TEMPLATE = (
    "{% if tools %}{{ tools | tojson }}{% endif %}{% for m in messages %}{{ m.role }}: "
    "{{ m.reasoning_content }}{{ m.content }}{% for call in m.tool_calls or [] %}"
    "{{ call.function | tojson }}{% endfor %}\n{% endfor %}assistant:"
)
PLAIN = ["-m", "tiny.gguf", "-c", "2048", "-t", "1", "--jinja", "--chat-template", TEMPLATE]
DRAFTER = ["-md", "tiny-draft.gguf", "--spec-type", "draft-simple", "--spec-draft-p-min", "0"]


def tokens_read(usage):
    cached = usage.get("cache_read_input_tokens", 0)
    return usage.get("prompt_tokens") or usage["input_tokens"] + cached


@pytest.mark.slow
def test_each_route_is_recorded_and_replayed(tiny, server):
    program = find_build(server, tiny.folder).binary
    with (
        serving(program, *PLAIN, "--ignore-eos") as upstream,
        recording(upstream, "traffic.jsonl") as url,
        httpx.Client(base_url=url, trust_env=False, timeout=120) as http,
    ):
        read = []
        for route, request in REQUESTS.items():
            http.post(route, json=request(0) | {"stream": True}).raise_for_status()
            read.append(tokens_read(http.post(route, json=request(1)).json()["usage"]))
        prompts = read_prompt_file(tiny.folder / "traffic.jsonl").prompts
        client = Client(Transport(upstream))
        ours = [
            client.encode(p.text) if p.is_raw else client.encode_chat(p.request) for p in prompts
        ]
    assert [len(ids) for ids in ours[1::2]] == read
    assert [prompt.reply_tokens for prompt in prompts] == [12] * 6
    rows = map(json.loads, (tiny.folder / "traffic.jsonl").read_text().splitlines())
    timed = [row["recorded"]["timings"] for row in rows if "timings" in row["recorded"]]
    assert {timings["predicted_n"] for timings in timed} == {12}
    assert timed[-1]["prompt_n"] + timed[-1]["cache_n"] in map(len, ours)

    status, output = tiny.check(
        "--prompts", "traffic.jsonl", "--budget", "5s", "--", program, *PLAIN, *DRAFTER
    )
    assert status == 0, output
    assert tiny.own()["lossless"] in ("identical", "near-tie")
    assert tiny.own()["cached_share"] > 0.3
    assert "/v1/messages gives no token ids" in output
    assert ("/v1/completions gives no token ids" in output) == (server == NEWEST)
    assert "more or fewer tokens" not in output


@needs_recent
@pytest.mark.deadline
def test_a_gate_sends_both_builds_tokens_if_one_has_no_chat_route(tiny):
    tiny.prompts(4)
    words = ["--against", NEWEST, "--server", RECENT, "--max-tokens", 8, "--budget", "6s"]
    tiny.check(*words, "--", "llama-server", "-m", "tiny.gguf", "-c", 512, command="gate")
    for file in tiny.out.glob("runs/*/results.jsonl"):
        streamed = [json.loads(line)["drafted"] for line in file.read_text().splitlines()]
        assert streamed[2:]  # the first two requests find the routes out
        assert all(streamed[2:])
