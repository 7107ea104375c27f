"""A server that gives only streamed text and a token count, and perhaps its drafts."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import product
from typing import Any

import psutil

from pytest_specdec.engine import Request
from pytest_specdec.engines.openai.dialects import COUNTERS, DIALECTS, Dialect
from pytest_specdec.engines.shared.openai_stream import (
    CHAT,
    WARM_UP,
    read_stream,
    sendable,
    stop_words,
)
from pytest_specdec.engines.shared.python_server import PythonServer
from pytest_specdec.engines.shared.transport import Transport, understood
from pytest_specdec.errors import InvalidReplyError, RefusedError, RequestError, ServerError
from pytest_specdec.prompts.recorded import COMPLETIONS
from pytest_specdec.records import Launch, Reply, Sampling

_SILENCE_S = 600  # it may have to load the model, or read a long prompt
_WARM_UP_TOKENS = 4  # enough for a round with a draft


class Client:
    drafts: bool  # unset unless the warm-up drafted, since `CountsDrafts` goes by its presence

    def __init__(
        self, http: Transport, timeout: float | None, model: str | None, dialect: Dialect | None
    ) -> None:
        self._http, self._timeout, self._model = http, timeout or _SILENCE_S, model
        self._dialect = dialect

    def warm_up(self) -> Reply:
        """A server that wants to hear its only model's name is told it."""
        listed = self._http.look_up("/v1/models").get("data")
        only = listed[0] if isinstance(listed, list) and len(listed) == 1 else {}
        request = Request(chat=WARM_UP, max_tokens=_WARM_UP_TOKENS, greedy=True)
        with understood():
            owners = (own for own in DIALECTS if own.name == only.get("owned_by"))
            self._dialect = next(owners, self._dialect)
        try:
            reply = self.generate(request)
        except RequestError:
            if self._model or "id" not in only:
                raise
            self._model = str(only["id"])
            reply = self.generate(request)
        if reply.draft_n:
            self.drafts = True
        return reply

    def generate(self, request: Request) -> Reply:
        is_raw = request.route == COMPLETIONS
        asked = {**(request.original if is_raw else request.chat or {}), **request.sampling}
        # Servers share no draws anyway, and a seed stops mlx-lm from batching requests.
        asked.pop("seed", None)
        if request.greedy:
            asked["temperature"] = 0
        body = sendable(asked, self._model, request.max_tokens)
        body |= self._dialect.fields if self._dialect else {}
        pieces = self._http.pieces(COMPLETIONS if is_raw else CHAT, body, self._timeout)
        with understood():
            stream = read_stream(pieces)
            temperature = float(body.get("temperature", 0))
            reply = stream.reply("".join(chunk.text + chunk.calls for chunk in stream.chunks))
            drafted, accepted = _drafts_in(stream.last_events)
            return replace(
                reply,
                draft_n=drafted,
                # The limit may have cut accepted tokens. A reply's first and last are no drafts.
                draft_n_accepted=max(0, min(accepted, reply.token_count - 2)),
                max_tokens=request.max_tokens,
                stop_words=stop_words(body),
                sampling=Sampling(temperature=temperature) if temperature else None,
            )

    def close(self) -> str:
        return "it is not ours to read"


class Launched(Client):
    def __init__(
        self,
        server: PythonServer,
        say: Callable[[str], None],
        timeout: float | None,
        model: str | None,
        dialect: Dialect | None,
    ) -> None:
        super().__init__(server.http, timeout, model, dialect)
        self._server, self.started = server, Launch()
        with server.starting(self._is_up, say):
            self.warm_up()

    def _is_up(self) -> bool:
        """Not every server has /health."""
        try:
            self._http.send("/health", None, 5)
        except RefusedError:
            return True
        except (RequestError, ServerError):
            return False
        return True

    def processes(self) -> list[psutil.Process]:
        return self._server.process.family()

    def why_gone(self, within: float = 0) -> str | None:
        return self._server.process.why_gone(within)

    def close(self) -> str:
        return self._server.close()


def _drafts_in(events: Sequence[dict[str, Any]]) -> tuple[int, int]:
    """The drafted and the accepted tokens: in an event, its choice, or SGLang's part of it."""
    for event in events:
        places = [event, event.get("sglext") or {}, *(event.get("choices") or ())]
        for place, (name, drafted, accepted) in product(places, COUNTERS):
            told = place.get(name) or {}
            told = told[0] if isinstance(told, list) else told
            if drafted in told:
                if not 0 <= told[accepted] <= told[drafted]:
                    raise InvalidReplyError("it accepted more tokens than it drafted")
                return int(told[drafted]), int(told[accepted])
    return 0, 0
