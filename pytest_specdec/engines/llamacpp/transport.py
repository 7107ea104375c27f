"""HTTP to one server. The standard library's client costs a timed stream the least CPU."""

import http.client
import json
import logging
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager
from typing import Any
from urllib.parse import urlsplit

from pytest_specdec.engines.llamacpp.stream import refusal
from pytest_specdec.errors import DisconnectedError, RequestError, ServerError

_log = logging.getLogger(__name__)


class Transport:
    def __init__(self, url: str, api_key: str | None = None) -> None:
        self._url = urlsplit(url)
        # A kept connection fails now and then after a stream.
        self._headers = {"Connection": "close", "Content-Type": "application/json"}
        self._headers |= {"Authorization": f"Bearer {api_key}"} if api_key else {}

    def send(
        self, path: str, body: dict[str, Any] | None, timeout: float, hang_up: bool = False
    ) -> bytes:
        """A POST, or a GET without a body. `timeout` is the longest wait for a token."""
        secure, started = self._url.scheme == "https", time.monotonic()
        connect = http.client.HTTPSConnection if secure else http.client.HTTPConnection
        data = None if body is None else json.dumps(body).encode()
        try:
            with closing(connect(self._url.netloc, timeout=timeout)) as connection:
                connection.request(
                    "POST" if data else "GET", self._url.path + path, data, self._headers
                )
                with connection.getresponse() as response:
                    content = response.read(1000) if hang_up else _read(response, timeout)
        except TimeoutError as error:
            raise ServerError(f"it hung: no token came for {timeout:.0f} s") from error
        except (OSError, http.client.HTTPException) as error:
            raise DisconnectedError(f"the connection failed ({error})") from error
        if body is not None:
            _log.debug("%s%s: %.0f ms", self._url.netloc, path, 1000 * (time.monotonic() - started))
        if response.status >= 300:
            try:
                problem = json.loads(content)["error"]
            except (ValueError, KeyError, TypeError, RecursionError):
                problem = content.decode(errors="replace")
            raise refusal(problem, response.status)
        return content


def _read(response: http.client.HTTPResponse, timeout: float) -> bytes:
    """A server that hangs still sends pings, which are comments, so only other bytes count."""
    parts, heard = [], time.monotonic()
    while part := response.read1():
        parts.append(part)
        if not part.lstrip().startswith(b":") or b"\ndata" in part:
            heard = time.monotonic() if part.strip() else heard
        if time.monotonic() - heard > timeout:
            raise TimeoutError
    return b"".join(parts)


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
        raise RequestError(f"the answer isn't what llama-server sends ({problem})") from e
