"""What the recorder keeps, whom it serves, and what it does when a client hangs up."""

import json
import socket
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace

import httpx
import pytest

from pytest_specdec.jobs.recording import rows
from pytest_specdec.jobs.recording.known_fields import known_part
from pytest_specdec.prompts.rows import prompt_of
from tests.jobs.test_recorder import HELLO, KEY, record, recording
from tests.support.agents import REQUESTS

TIMINGS = {"cache_n": 900, "prompt_n": 100, "predicted_n": 8, "predicted_per_second": 41.25}
TIMINGS |= {"draft_n": 10, "draft_n_accepted": 6}
SCHEMA = {"type": "object", "properties": {"api_key": {"type": "string"}}}


class Handler(BaseHTTPRequestHandler):
    """The request's `model` says how far the reply gets before it waits for a hang-up."""

    def do_POST(self):
        how = json.loads(self.rfile.read(int(self.headers["content-length"])))["model"]
        reply = json.dumps({"timings": TIMINGS}).encode()
        if how != "silent":
            self.send_response(200)
            if how == "whole":
                self.send_header("content-length", str(len(reply)))
            self.end_headers()
            event = b"data: %b\n\n" % reply
            self.wfile.write(
                {"whole": reply, "begun": event, "done": event + b"data: [DONE]\n\n"}[how]
            )
        if how != "whole":
            self.server.waiting.release()
            self.rfile.read(1)
            self.server.hung_up.release()

    def log_message(self, *_):
        pass


@pytest.fixture(scope="module")
def upstream():
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.waiting, server.hung_up = threading.Semaphore(0), threading.Semaphore(0)
        server.url = f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield server
        server.shutdown()


def post(url, **headers):
    body = {"model": "whole", "messages": HELLO}
    return httpx.post(f"{url}/v1/chat/completions", json=body, headers=headers, trust_env=False)


def columns(out):
    return [json.loads(line)["recorded"] for line in out.read_text().splitlines()]


def test_a_hang_up_is_passed_on_and_only_a_finished_reply_counts(upstream, tmp_path):
    said = []
    with recording(upstream.url, tmp_path / "log", said) as url:
        for how, last in (("silent", b""), ("begun", b"timings"), ("done", b"[DONE]")):
            body = json.dumps({"model": how, "messages": HELLO}).encode()
            head = b"POST /v1/chat/completions HTTP/1.1\r\nHost: localhost\r\nContent-Length: %d"
            with socket.create_connection(("127.0.0.1", httpx.URL(url).port), 30) as client:
                client.sendall(head % len(body) + b"\r\n\r\n" + body)
                assert upstream.waiting.acquire(timeout=30)
                received = b""
                while last not in received:
                    received += client.recv(4096)
            assert upstream.hung_up.acquire(timeout=30)
        assert post(url).json() == {"timings": TIMINGS}
    begun, *finished = columns(tmp_path / "log")
    assert list(begun) == ["arrived"]
    assert [(row["reply_tokens"], row["timings"]) for row in finished] == [(8, TIMINGS)] * 2
    assert all(type(row["timings"]["cache_n"]) is int and row["ended"] for row in finished)
    assert said[:3] == [
        "A request was not recorded: its client hung up before any reply.",
        "Request 1: cut short.",
        "Request 2: depth 1,000, 900 cached, 8 tokens at 41.2 tok/s, "
        "60% of 10 drafted tokens accepted.",
    ]


def test_only_a_page_of_another_origin_is_refused(upstream, tmp_path):
    with recording(upstream.url, tmp_path / "log") as url:
        rebound = f"evil.example:{httpx.URL(url).port}"
        foreign = [
            {"origin": "https://evil.example", "content-type": "text/plain"},
            {"origin": f"http://{rebound}", "host": rebound},
            {"host": "127.0.0.1.evil.example"},
            {"origin": "null"},
            {"origin": "http://127.0.0.1:1"},
            {"sec-fetch-site": "cross-site"},
        ]
        own = [
            {},
            {"origin": url, "sec-fetch-site": "same-origin"},
            {"origin": "vscode-file://vscode-app", "sec-fetch-site": "cross-site"},
            {"host": "host.docker.internal:8089"},
        ]
        assert {post(url, **headers).status_code for headers in foreign} == {403}
        assert {post(url, **headers).status_code for headers in own} == {200}
    assert len(columns(tmp_path / "log")) == len(own)


def test_no_credential_is_written_wherever_it_stands(tmp_path):
    function = {"name": "log_in", "parameters": SCHEMA}
    image = {"type": "image_url", "image_url": {"url": f"https://me:{KEY}@a.example/b?sig={KEY}"}}
    request = {
        "messages": [{"role": "user", "content": [{"text": "Hi", "x": KEY}, image], "token": KEY}],
        "tools": [
            {"type": "function", "function": function | {"auth": KEY}, "authorization": KEY},
            {"type": "mcp", "server_url": f"https://a.example/{KEY}", "headers": {"a": KEY}},
        ],
        "mcp_servers": [{"authorization_token": KEY}],
        "extra_body": {"api_key": KEY},
        "chat_template_kwargs": {"enable_thinking": False, "api_key": KEY},
        "seed": {"key": KEY},
        "unheard_of": KEY,
    }
    said = record(tmp_path / "log", request)
    text = (tmp_path / "log").read_text()
    assert KEY not in text + said
    assert "'unheard_of'" in said
    assert json.loads(text)["tools"][0] == {"type": "function", "function": function}
    assert json.loads(text)["chat_template_kwargs"] == {"enable_thinking": False}


@pytest.mark.parametrize("route", REQUESTS)
def test_all_that_makes_an_agents_prompt_is_kept_in_its_order(route):
    sent = REQUESTS[route](2)
    rows = (body | {"recorded": {"route": route}} for body in (sent, known_part(sent)[0]))
    whole, kept = (prompt_of(row, "a", "log").request for row in rows)
    for part in ("messages", "tools"):
        assert json.dumps(kept.get(part)) == json.dumps(whole.get(part))


def test_a_long_reply_is_parsed_once(monkeypatch):
    parsed = []
    counting = SimpleNamespace(loads=lambda text: parsed.append(len(text)) or json.loads(text))
    monkeypatch.setattr(rows, "json", counting)
    whole = json.dumps({"choices": [{}] * 1000, "timings": TIMINGS}, indent=1).encode()
    reply = rows.PassingReply()
    for line in whole.splitlines(keepends=True):
        reply.see(line)
    reply.end()
    assert (parsed, reply.tokens) == ([len(whole)], 8)
