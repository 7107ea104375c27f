"""The events of a stream, and the errors that servers send."""

import json
import re
from collections.abc import Iterator
from typing import Any

from pytest_specdec.errors import OverContextError, RefusedError, RequestError

_OVER_CONTEXT = re.compile("maximum (context|model) length")  # OpenAI's words, and vLLM's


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
