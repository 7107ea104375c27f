"""Requests of every route: recorded, read back and replayed on the stand-in."""

import json
import time

import httpx
import pytest

from pytest_specdec.errors import PromptError
from pytest_specdec.jobs.recording.proxy import Recorder
from pytest_specdec.jobs.recording.rows import Row, open_log
from pytest_specdec.prompts.files import read_prompt_file
from pytest_specdec.prompts.rows import prompt_of
from tests.jobs.test_recorder import HELLO, recording
from tests.support.agents import REQUESTS, RULES, SCHEMA, messages_request, responses_request
from tests.support.lab import DRAFTING, ROOT, flat, serving

CHAT_BODY = json.dumps({"messages": HELLO}).encode()


def write_log(path, *routes, turns=3):
    rows = [REQUESTS[r](turn) | {"recorded": {"route": r}} for r in routes for turn in range(turns)]
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def timed(lab, path):
    """The requests that reached a route, without the probe of what it gives."""
    sent = (entry["request"] for entry in lab.journal("route") if entry["path"] == path)
    return [request for request in sent if request["max_tokens"] > 1]


def test_every_route_is_recorded_from_the_printed_url_and_survives_a_kill(lab):
    started = time.time()
    with (
        serving(lab.build(), "-m", "target.gguf") as upstream,
        recording(upstream, "log") as url,
        httpx.Client(trust_env=False) as http,
    ):
        for route, request in REQUESTS.items():  # Anthropic's client adds /v1 itself
            http.post(f"{url}/v1{route}", json=request(1)).raise_for_status()
    prompts = read_prompt_file(lab.folder / "log").prompts
    assert [prompt.route for prompt in prompts] == list(REQUESTS)
    assert prompts[0].reply_tokens == 1
    times = [started - 0.001, *prompts[0].span, *prompts[1].span, time.time()]
    assert times == sorted(times)


@pytest.mark.parametrize(
    ("path", "body", "status", "words"),
    [
        ("/infill", {"input_prefix": "a"}, 200, "/infill was passed on and not recorded"),
        ("/v1/responses", {"input": "a"}, 404, "the server answered 404"),
        ("/v1/responses", {"input": "a", "previous_response_id": "1"}, 200, "kept by the server"),
        ("/v1/completions", {"prompt": [1, 2]}, 200, "not one text"),
    ],
)
def test_what_cannot_be_recorded_is_said_once(tmp_path, path, body, status, words):
    said = []
    with open_log(tmp_path / "log", said.append) as file:
        recorder = Recorder("", file, said.append)
        for asked in (path, path, "/v1/messages/count_tokens", "/tokenize"):
            recorder._keep(asked, json.dumps(body).encode(), status, 0)
    (message,) = said
    assert words in message
    assert recorder.missed == 2


@pytest.mark.parametrize(
    "reply",
    [
        '{\n "text": "private",\n "usage": {"completion_tokens": 37}\n}',
        'data: {"text": "private"}\n\ndata: {"timings": {"predicted_n": 37}}\n\ndata: [DONE]\n\n',
        'event: a\r\ndata: {"response": {"usage": {"output_tokens": 37}}, "b": "private"}\r\n\r\n',
        'data: {"usage": {"output_tokens": 0}}\n\ndata: {"usage": {"output_tokens": 37}}\n\n',
    ],
)
def test_a_replys_length_is_kept_and_its_text_is_not(tmp_path, reply):
    with open_log(tmp_path / "log", print) as file:
        first, _ = Row(file, CHAT_BODY, "", 5), Row(file, CHAT_BODY, "", 6)
        for start in range(0, len(reply), 7):
            first.see(reply[start : start + 7].encode())
        first.end()
    finished, running = read_prompt_file(tmp_path / "log").prompts
    assert finished.reply_tokens == 37
    assert finished.span == (5, pytest.approx(time.time(), abs=60))
    assert running.span is None
    assert "private" not in (tmp_path / "log").read_text()


def test_a_log_that_was_emptied_meanwhile_is_not_written_into(tmp_path):
    with open_log(tmp_path / "log", print) as file:
        row = Row(file, CHAT_BODY, "", 5)
        (tmp_path / "log").write_text("")
        row.end()
    assert (tmp_path / "log").read_text() == ""


@pytest.mark.parametrize(
    "beside",
    [
        {"usage": {"output_tokens": 9}},
        {"response": {"usage": {"completion_tokens": 9}}},
        {"response": {"body": {"usage": {"output_tokens": 9}}}},
    ],
)
def test_a_length_is_read_from_someones_own_log(beside):
    assert prompt_of({"request": {"messages": HELLO}} | beside, "a", "log").reply_tokens == 9


def test_a_malformed_column_is_refused(tmp_path):
    (path := tmp_path / "log.jsonl").write_text('{"prompt": "a", "recorded": {"route": "/x"}}')
    with pytest.raises(PromptError, match=r"line 1.*write /v1/completions"):
        read_prompt_file(path)


def test_a_responses_request_has_the_chat_form_that_the_server_makes():
    call = {"id": "c0", "type": "function", "function": {"name": "read", "arguments": "{}"}}
    reply = {"content": "So.", "reasoning_content": "Look first.", "tool_calls": [call]}
    function = {"name": "read", "parameters": SCHEMA, "strict": True}
    assert prompt_of(responses_request(1), "a", "log").request == {
        "max_tokens": 12,
        "tools": [{"type": "function", "function": function}],
        "messages": [
            {"role": "system", "content": RULES},
            {"role": "user", "content": "Mend the tests."},
            {"role": "assistant", **reply},
            {"role": "tool", "tool_call_id": "c0", "content": "y = 0"},
        ],
    }


def test_released_logs_keep_their_digests(tmp_path):
    (stamped := tmp_path / "log.jsonl").write_text(json.dumps(messages_request(1)))
    released = read_prompt_file(ROOT / "tests" / "data" / "cf9fad3" / "traffic.jsonl")
    assert released.prompts[1].content == "3bde4413dd3401a8"
    assert read_prompt_file(stamped).prompts[0].content == "2c044ee4b0d651da"
    assert "Record it again" in read_prompt_file(stamped).warnings[0]


def test_prompts_show_keeps_the_routes(lab):
    log = write_log(lab.folder / "log.jsonl", *REQUESTS, turns=1)
    rows = [line for line in lab.specdec("prompts", "show", log)[1].splitlines() if line[0] == "{"]
    shown = [prompt_of(json.loads(row), "a", "log").content for row in rows]
    assert shown == [prompt.content for prompt in read_prompt_file(log).prompts]


def test_completions_go_raw_through_their_own_route(lab):
    log = write_log(lab.folder / "log.jsonl", "/v1/completions")
    assert lab.check("--prompts", log, "--", *DRAFTING)[0] == 0
    sent = timed(lab, "/v1/completions")
    assert {request["prompt"] for request in sent} == {RULES + "x += 1\n" * n for n in range(3)}
    assert sent[0]["stop"] == ["END"]
    assert lab.own()["lossless"] == "identical"
    assert lab.own()["conversations"] == 1
    assert "gives no token ids" not in flat(lab.printed)


def test_responses_go_through_their_own_route_on_a_build_that_gives_ids_there(lab):
    lab.build(responses_give_ids=True)
    (log := lab.folder / "log.jsonl").write_text('{"model": "m", "input": "Hello"}')
    lab.check("--prompts", log, "--", *DRAFTING)
    assert {request["input"] for request in timed(lab, "/v1/responses")} == {"Hello"}
    assert "gives no token ids" not in flat(lab.printed)


def test_each_route_without_ids_is_named_and_the_cache_gets_past_the_stamp(lab):
    lab.build(completions_hide_ids=True)
    log = write_log(lab.folder / "log.jsonl", *REQUESTS)
    output = lab.check("--prompts", log, "--", *DRAFTING)[1]
    assert [route for route in REQUESTS if f"{route} gives no token ids" not in output] == []
    assert lab.own()["n"] == 9
    assert lab.own()["lossless"] == "identical"
    systems = {entry["request"]["messages"][0]["content"] for entry in lab.journal("chat")}
    stamped = {text for text in systems if "cch=" in text}
    assert stamped == {f"x-anthropic-billing-header: cc_version=1; cch=fffff;{RULES}"}


def test_a_route_that_reads_another_prompt_is_named(lab):
    lab.build(counts=5)
    lab.check("--prompts", write_log(lab.folder / "log.jsonl", "/v1/messages"), "--", *DRAFTING)
    assert "more or fewer tokens" in flat(lab.printed)
