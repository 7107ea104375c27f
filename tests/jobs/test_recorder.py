"""`specdec record`, between the real openai client and a server."""

import json
import stat
import subprocess
import sys
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import httpx
import openai
import pytest

from pytest_specdec.errors import SpecdecError
from pytest_specdec.jobs.recording import proxy, rows
from pytest_specdec.machine.process import free_port
from pytest_specdec.prompts.files import read_prompt_file
from pytest_specdec.prompts.sets import read_sets

KEY = "sk-very-secret"
HELLO = [{"role": "user", "content": "Héllo"}]


@contextmanager
def recording(upstream, out, said=None):
    """Gives its URL, and kills it at the end. `said` gets the lines that it printed."""
    port = free_port()
    words = ["record", "--upstream", upstream, "--port", str(port), "--out", out]
    with subprocess.Popen(
        [sys.executable, "-m", "pytest_specdec", *words], stderr=subprocess.PIPE
    ) as process:
        try:
            assert b"Point your client" in process.stderr.readline()
            yield f"http://127.0.0.1:{port}"
        finally:
            process.kill()
            if said is not None:
                said += process.stderr.read().decode().splitlines()


@pytest.fixture
def upstream():
    """It holds a stream's second chunk back until the test has seen the first."""

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_response(418)
            self.end_headers()
            self.wfile.write(f"{self.path} {self.headers['authorization']}".encode())

        def do_POST(self):
            self.rfile.read(int(self.headers["content-length"]))
            self.send_response(200)
            self.end_headers()
            for text in ("one", "two"):
                self.wfile.write(
                    f"data: {json.dumps({'choices': [{'delta': {'content': text}}]})}\n\n".encode()
                )
                if not server.seen.wait(30):
                    return

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.seen = threading.Event()
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield server
        server.shutdown()


def test_it_streams_passes_every_route_on_and_keeps_the_chats_when_killed(upstream, tmp_path):
    out = tmp_path / "traffic.log"
    with (
        recording(f"http://127.0.0.1:{upstream.server_port}", out) as url,
        httpx.Client(trust_env=False) as http,
    ):
        client = openai.OpenAI(base_url=f"{url}/v1", api_key=KEY, http_client=http)
        stream = client.chat.completions.create(
            model="m", messages=HELLO, temperature=0.5, stream=True
        )
        assert next(stream).choices[0].delta.content == "one"
        upstream.seen.set()
        assert [chunk.choices[0].delta.content for chunk in stream] == ["two"]
        http.post(
            f"{url}/v1/messages", json={"system": "Be brief.", "messages": HELLO, "api_key": KEY}
        )
        http.post(f"{url}/tokenize", json={"content": "x"})
        other = http.get(f"{url}/props?a=%2F", headers={"authorization": KEY})
        assert (other.status_code, other.text) == (418, f"/props?a=%2F {KEY}")
    first, second = read_prompt_file(out).prompts
    assert first.request == {"messages": HELLO, "temperature": 0.5}
    assert second.messages[0] == ("system", "Be brief.")
    assert KEY not in out.read_text()
    assert stat.S_IMODE(out.stat().st_mode) == 0o600


def record(out, *requests):
    """What the recorder said."""
    said = []
    with rows.open_log(out, said.append) as file:
        keeper = proxy.Recorder("", file, said.append)
        for request in requests:
            keeper._keep("/v1/chat/completions", json.dumps(request).encode(), 200, 0)
    return " ".join(said)


@pytest.mark.parametrize("name", ["traffic", "t.txt", "t.csv", "t.json", "t.parquet"])
def test_a_log_of_any_name_is_read_back_right(tmp_path, name):
    request = {"id": "the same each time", "prompt": "ignored", "messages": HELLO}
    record(tmp_path / name, request, request)
    assert [prompt.text for prompt in read_sets([name], tmp_path).prompts] == ["Héllo", "Héllo"]


def test_a_request_that_could_not_be_read_back_is_left_out_aloud(tmp_path):
    said = record(tmp_path / "t.jsonl", {"messages": [{"role": "user"}]}, {"messages": HELLO})
    assert "not recorded: expected text" in said
    assert len(read_prompt_file(tmp_path / "t.jsonl").prompts) == 1


@pytest.mark.parametrize(("lost", "count"), [(1, 3), (9, 2)])
def test_recording_goes_on_after_a_torn_line(tmp_path, lost, count):
    record(out := tmp_path / "t.jsonl", {"messages": HELLO}, {"messages": HELLO})
    out.write_bytes(out.read_bytes()[:-lost])
    record(out, {"messages": HELLO})
    assert len(read_prompt_file(out).prompts) == count


def test_a_file_of_another_kind_is_left_alone(tmp_path):
    (out := tmp_path / "mine.txt").write_text("A prompt\n")
    with pytest.raises(SpecdecError, match="is not a log"):
        record(out)
    assert out.read_text() == "A prompt\n"


def test_a_taken_port_is_refused(lab, upstream):
    status, output = lab.specdec(
        "record", "--upstream", "http://127.0.0.1:1", "--port", upstream.server_port
    )
    assert status == 4
    assert "Choose another --port" in output
