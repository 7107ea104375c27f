"""HTTP to one server, with its streams and errors.

The standard library's client costs a timed stream the least CPU.
"""

import http.client
import json
import logging
import re
import selectors
import socket
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from typing import Any
from urllib.parse import urlsplit

from pytest_specdec.deadline import longest_wait
from pytest_specdec.errors import (
    DisconnectedError,
    OverContextError,
    RefusedError,
    RequestError,
    ServerError,
)
from pytest_specdec.masking import HIDDEN

_OVER_CONTEXT = re.compile("maximum (context|model) length")  # OpenAI's words, and vLLM's
_UNWATCHED_S, _UNWATCHED_BYTES = 5, 1 << 18
Piece = tuple[float, bytes]  # with the milliseconds since the request
_log = logging.getLogger(__name__)


def refusal(error: Any, status: int | None = None) -> RequestError:
    error = error if isinstance(error, dict) else {"message": error}
    code = status or error.get("code")
    message = f"HTTP {code}: {error.get('message')}"[:400]
    message = message.encode(errors="replace").decode()
    over = error.get("type") == "exceed_context_size_error" or _OVER_CONTEXT.search(message)
    if over:
        return OverContextError(message)
    return RefusedError(message) if code in range(400, 500) else RequestError(message)


def events(body: bytes) -> Iterator[dict[str, Any]]:
    for line in body.split(b"\n"):
        field, _, value = line.partition(b":")
        if field in (b"data", b"error") and value.strip() not in (b"[DONE]", b"null"):
            event = json.loads(value.decode(errors="replace"))
            if not isinstance(event, dict):
                raise RequestError(f"the stream holds {event!r:.60}, where an object belongs")
            if field == b"error" or "error" in event:
                raise refusal(event.get("error", event))
            yield event


class Transport:
    def __init__(self, url: str, api_key: str | None = None, own_routes: str = "") -> None:
        """`own_routes` goes in front of each route that isn't OpenAI's."""
        self._url, self._key, self._own_routes = urlsplit(url), api_key, own_routes
        # A kept connection fails now and then after a stream.
        self._headers = {"Connection": "close", "Content-Type": "application/json"}
        self._headers |= {"Authorization": f"Bearer {api_key}"} if api_key else {}

    def send(
        self,
        path: str,
        body: dict[str, Any] | None,
        timeout: float,
        hang_up: bool = False,
        unwatched: bool = False,
    ) -> bytes:
        """A POST, or a GET without a body. `timeout` is the longest wait for a token."""
        return _joined(self.pieces(path, body, timeout, hang_up, unwatched))

    def pieces(
        self,
        path: str,
        body: dict[str, Any] | None,
        timeout: float,
        hang_up: bool = False,
        unwatched: bool = False,
    ) -> list[Piece]:
        """The answer, as it arrived."""
        secure, started = self._url.scheme == "https", time.perf_counter()
        connect = http.client.HTTPSConnection if secure else http.client.HTTPConnection
        path = path if path.startswith("/v1/") else self._own_routes + path
        data = None if body is None else json.dumps(body).encode()
        try:
            with closing(
                connect(self._url.netloc, timeout=min(timeout, longest_wait()))
            ) as connection:
                connection.request(
                    "POST" if data else "GET", self._url.path + path, data, self._headers
                )
                incoming = connection.sock
                with connection.getresponse() as response:
                    if unwatched and response.will_close:
                        _sleep_until_it_ends(
                            incoming, min(_UNWATCHED_S, timeout / 2, longest_wait())
                        )
                    pieces = (
                        [(0.0, response.read(1000))]
                        if hang_up
                        else _read(response, incoming, timeout, started)
                    )
        except TimeoutError as error:
            longest_wait()  # a wait that the budget cut short is no hang
            raise ServerError(f"it hung: no token came for {timeout:.0f} s") from error
        except (OSError, http.client.HTTPException) as error:
            raise DisconnectedError(f"the connection failed ({error})") from error
        if body is not None:
            took_ms = 1000 * (time.perf_counter() - started)
            _log.debug("%s%s: %.0f ms", self._url.netloc, path, took_ms)
        if response.status >= 300:
            content = _joined(pieces)
            for secret in filter(None, [self._key, self._url.path]):  # a refusal may repeat them
                content = content.replace(secret.encode(), HIDDEN.encode())
            try:
                problem = json.loads(content)["error"]
            except (ValueError, KeyError, TypeError, RecursionError):
                problem = content.decode(errors="replace")
            raise refusal(problem, response.status)
        return pieces

    def is_healthy(self) -> bool:
        try:
            self.send("/health", None, 5)
        except (RequestError, ServerError):
            return False
        return True

    def look_up(self, path: str, timeout: float = 30) -> dict[str, Any]:
        """The JSON object at a route that the server may lack. Else an empty one."""
        with suppress(RequestError, ServerError), understood():
            return dict(json.loads(self.send(path, None, timeout)))
        return {}


def _joined(pieces: list[Piece]) -> bytes:
    return b"".join(data for _, data in pieces)


def _sleep_until_it_ends(incoming: socket.socket, seconds: float) -> None:
    """Sleep until a stream ends. Waking for each token takes the CPU from the server."""
    with suppress(OSError), selectors.DefaultSelector() as selector:
        selector.register(incoming, selectors.EVENT_READ)
        incoming.setsockopt(socket.SOL_SOCKET, socket.SO_RCVLOWAT, _UNWATCHED_BYTES)
        selector.select(seconds)
        incoming.setsockopt(socket.SOL_SOCKET, socket.SO_RCVLOWAT, 1)


def _read(
    response: http.client.HTTPResponse, incoming: socket.socket, timeout: float, started: float
) -> list[Piece]:
    """A server that hangs still sends pings, which are comments, so only other bytes count."""
    pieces, heard = [], time.perf_counter()
    while part := response.read1():
        now = time.perf_counter()
        pieces.append((1000 * (now - started), part))
        if not part.lstrip().startswith(b":") or b"\ndata" in part:
            heard = now if part.strip() else heard
        if now - heard > timeout:
            raise TimeoutError
        if (wait := longest_wait()) < timeout and not response.isclosed():
            incoming.settimeout(wait)
    return pieces


@contextmanager
def understood() -> Iterator[None]:
    """Whatever a server sends costs one request at the most."""
    try:
        yield
    except (
        ValueError,
        LookupError,
        TypeError,
        AttributeError,
        ArithmeticError,
        RecursionError,
    ) as e:
        problem = " ".join(str(e).split())[:160]
        raise RequestError(f"the answer isn't what such a server sends ({problem})") from e
