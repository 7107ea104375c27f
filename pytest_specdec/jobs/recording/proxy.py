"""A pass-through on loopback that writes each request for a reply to a prompt file."""

import asyncio
import os
import re
import socket
import time
from collections.abc import Callable
from contextlib import suppress
from io import FileIO
from pathlib import Path

import httpx
import uvicorn
from starlette.datastructures import Headers
from starlette.requests import ClientDisconnect, Request
from starlette.responses import JSONResponse
from starlette.types import Receive, Scope, Send

from pytest_specdec.errors import SpecdecError
from pytest_specdec.jobs.recording.rows import Row, open_log
from pytest_specdec.prompts.recorded import route_of
from pytest_specdec.shell import command_line
from pytest_specdec.suite.schema import server_url

_HOP_BY_HOP = {b"host", b"connection", b"keep-alive", b"transfer-encoding", b"upgrade", b"te"}
_NOT_PASSED_ON = {*_HOP_BY_HOP, b"accept-encoding"}  # a compressed reply would hide its length
_GENERATES_NOTHING = re.compile(
    r"/((de)?tokenize|\w+_tokens|apply-template|embeddings?|rerank\w*)$"
)
# No stranger's DNS can answer for these: addresses, and names that are reserved for local use.
_OWN_HOST = re.compile(r"([\d.]+|\[[\da-f:]+\]|([\w-]+\.)*localhost|[\w.-]+\.internal)(:\d+)?")
_PAGE_ORIGIN = re.compile(r"(https?|file)://.*|null")  # an editor's or an app's has its own scheme


class Recorder:
    def __init__(self, upstream: str, file: FileIO, say: Callable[[str], None]) -> None:
        self._upstream, self._file, self._say = upstream, file, say
        self.count = self.missed = 0
        self._said: set[str] = set()
        # llama-server now and then drops a kept connection after a stream.
        self._client = httpx.AsyncClient(
            timeout=httpx.Timeout(None, connect=10),
            limits=httpx.Limits(max_keepalive_connections=0),
            trust_env=False,
        )

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        request, arrived = Request(scope, receive), time.time()
        if _is_from_another_origin(request.headers):
            problem = "a request that a web page may have sent was refused. Use 127.0.0.1 as host."
            self._say_once(f"specdec: {problem}")
            await _error(problem, "permission_error", 403)(scope, receive, send)
            return
        try:
            body = await request.body()
        except ClientDisconnect:
            return
        relay = asyncio.create_task(self._pass_on(request, body, arrived, send))
        # After the body, all that can come is the hang-up, which closes the server's connection.
        hang_up = asyncio.ensure_future(receive())
        hang_up.add_done_callback(lambda _: relay.cancel())
        try:
            with suppress(asyncio.CancelledError):
                await relay
        finally:
            hang_up.cancel()

    async def _pass_on(self, request: Request, body: bytes, arrived: float, send: Send) -> None:
        query = request.scope["query_string"].decode("latin-1")
        # Anthropic's clients add /v1 to the URL that they are given, and OpenAI's don't.
        path = re.sub("^/v1/v1/", "/v1/", request.scope["raw_path"].decode("latin-1"))
        url = self._upstream + path + (f"?{query}" if query else "")
        headers = [pair for pair in request.headers.raw if pair[0] not in _NOT_PASSED_ON]
        try:
            answer = await self._client.send(
                httpx.Request(request.method, url, headers=headers, content=body), stream=True
            )
        except httpx.HTTPError as error:
            problem = f"{self._upstream} doesn't answer ({error!r}). Start it, or mend --upstream."
            self._say(f"specdec: {problem}")
            await _error(problem, "upstream_error", 502)(request.scope, request.receive, send)
            return
        except asyncio.CancelledError:
            if request.method == "POST" and route_of(path.rstrip("/")) is not None:
                self.missed += 1
                self._say("A request was not recorded: its client hung up before any reply.")
            raise
        # Before the client sees any of the reply, so that a kill loses no finished request.
        is_post = request.method == "POST"
        row = self._keep(path.rstrip("/"), body, answer.status_code, arrived) if is_post else None
        number = self.count
        try:
            await _relay(answer, row, send)
        finally:
            if row:
                told = row.reply.summary() if row.is_finished else "cut short"
                self._say(f"Request {number}: {told}.")
            await asyncio.shield(answer.aclose())

    def _keep(self, path: str, body: bytes, status: int, arrived: float) -> Row | None:
        if _GENERATES_NOTHING.search(path):
            return None
        try:
            row = Row(self._file, body, _route(path, status), arrived)
        except (ValueError, TypeError, AttributeError, RecursionError, OSError) as error:
            self.missed += 1
            self._say_once(f"specdec: a request to {path} was passed on and not recorded: {error}.")
            return None
        if names := ", ".join(f"{name!r:.40}" for name in sorted(row.left_out)):
            self._say_once(f"specdec: these fields are passed on and not recorded: {names}.")
        self.count += 1
        return row

    def _say_once(self, message: str) -> None:
        if message not in self._said:  # an editor asks for a completion at each key
            self._said.add(message)
            self._say(message)


def _route(path: str, status: int) -> str:
    if not httpx.codes.is_success(status):
        raise ValueError(f"the server answered {status}. See its log")
    if (route := route_of(path)) is None:
        raise ValueError(
            "that route can't be replayed. Have the client use /v1/chat/completions, "
            "/v1/responses, /v1/messages or /v1/completions"
        )
    return route


def _is_from_another_origin(headers: Headers) -> bool:
    """A page whose name was rebound to loopback has its own origin, but not our host."""
    host, origin = headers.get("host", "localhost").lower(), headers.get("origin", "").lower()
    if not _OWN_HOST.fullmatch(host):
        return True
    if origin:
        return origin != f"http://{host}" and bool(_PAGE_ORIGIN.fullmatch(origin))
    return headers.get("sec-fetch-site") in ("cross-site", "same-site")  # a link, or an image


def _error(problem: str, kind: str, status: int) -> JSONResponse:
    return JSONResponse({"error": {"message": problem, "type": kind}}, status)


async def _relay(answer: httpx.Response, row: Row | None, send: Send) -> None:
    headers = [(k.lower(), v) for k, v in answer.headers.raw if k.lower() not in _HOP_BY_HOP]
    await send({"type": "http.response.start", "status": answer.status_code, "headers": headers})
    length, last = answer.headers.get("content-length"), b""
    async for part in answer.aiter_raw():
        if row:
            row.see(part)
        if length == str(answer.num_bytes_downloaded):  # the row is filled in first
            last = part
        else:
            await send({"type": "http.response.body", "body": part, "more_body": True})
    if row:
        row.end()
    await send({"type": "http.response.body", "body": last})


def record_traffic(upstream: str, port: int, out: Path, say: Callable[[str], None]) -> None:
    try:
        upstream = server_url(upstream)
    except ValueError as error:
        raise SpecdecError(f"--upstream: {error}.") from error
    if httpx.URL(upstream).port == port and httpx.URL(upstream).host in ("127.0.0.1", "localhost"):
        raise SpecdecError("--port is your server's own. Choose another for the recorder.")
    try:
        listener = socket.create_server(("127.0.0.1", port))
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    except OSError as error:
        raise SpecdecError(
            f"Can't listen on port {port}: {os.strerror(error.errno or 0)}. Choose another --port."
        ) from error
    try:
        file = open_log(out, say)
    except OSError as error:
        raise SpecdecError(f"Can't write {out}: {error.strerror}. Choose another --out.") from error
    recorder = Recorder(upstream, file, say)
    say(f"Point your client at http://127.0.0.1:{port}/v1, and work. Ctrl-C ends the recording.")
    settings = uvicorn.Config(
        recorder,
        log_level="critical",
        lifespan="off",
        ws="none",
        server_header=False,
        date_header=False,
        timeout_graceful_shutdown=2,
    )
    with file, suppress(KeyboardInterrupt):
        uvicorn.Server(settings).run([listener])
    name = str(out) if out.suffix else os.path.join(os.curdir, out)  # noqa: PTH118  (not a set's)
    check = command_line(["specdec", "check", "--prompts", name, "--"])
    missed = f", and left out {recorder.missed}" if recorder.missed else ""
    say(f"Recorded {recorder.count} requests{missed}. Next: {check} COMMAND")
