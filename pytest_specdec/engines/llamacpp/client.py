"""llama-server's routes."""

import json
import time
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any

from pydantic import TypeAdapter

from pytest_specdec.engine import AnyReply, Continuation, Request, TopLogprobs
from pytest_specdec.engines.llamacpp.stream import read_stream
from pytest_specdec.engines.llamacpp.transport import Transport, understood
from pytest_specdec.errors import RequestError, ServerError
from pytest_specdec.records import Reply

_SILENCE_S = 60.0
_PREFILL_S_PER_TOKEN = 0.2
_DECODE_S_PER_TOKEN = 1.0
_FILLER_TOKENS = 8  # fewer don't clear an old build's last draft
_FILLER = (
    "Tide tables list high and low water for each day. Harbour pilots read them before dawn, "
    "and plan every crossing of the sand bar by the hour, since the channel"
)
_IDS, _LOGPROBS = TypeAdapter(list[int]), TypeAdapter(TopLogprobs)


class Client:
    """Raises RequestError for a refused request, and ServerError for silence."""

    def __init__(self, port: int | Transport, timeout: float | None = None, slots: int = 1) -> None:
        self._http = Transport(f"http://127.0.0.1:{port}") if isinstance(port, int) else port
        self._timeout, self._slots = timeout, slots
        self._last_prompt: Sequence[int] = ()
        self.k_limit: int | None = None
        self.untimed_tokens = 0
        self.drafts = False

    def close(self) -> object:
        """No connection is kept."""
        return None

    def is_healthy(self) -> bool:
        try:
            self._http.send("/health", None, 5)
        except (RequestError, ServerError):
            return False
        return True

    def properties(self) -> dict[str, Any]:
        try:
            with understood():
                return dict(json.loads(self._http.send("/props", None, 30)))
        except RequestError:  # it only adds detail
            return {}

    def encode_chat(self, chat: Mapping[str, Any]) -> list[int]:
        with understood():
            return self.tokenize(self._ask("/apply-template", dict(chat))["prompt"])

    def tokenize(self, text: str, add_special: bool = True) -> list[int]:
        body = {"content": text, "add_special": add_special}
        with understood():
            return _IDS.validate_python(self._ask("/tokenize", body)["tokens"])

    def encode(self, text: str) -> list[int]:
        return self.tokenize(text)

    def decode(self, ids: Sequence[int]) -> str:
        with understood():
            text: str = self._ask("/detokenize", {"tokens": ids})["content"]
            return text.encode(errors="replace").decode()

    def warm_up(self) -> None:
        """An unrelated generation. It also stops old builds from reusing their last draft."""
        answer = self.complete(self.tokenize(_FILLER), _FILLER_TOKENS, ignore_eos=True)
        with understood():
            self.drafts = bool((answer.get("timings") or {}).get("draft_n"))

    def generate(self, request: Request) -> Reply:
        """The timed request. The stream is parsed after it ends, to stay off the CPU."""
        before = self.untimed_tokens
        if request.ids == self._last_prompt and self._slots == 1 and not request.cached:
            self.warm_up()
        self._last_prompt = request.ids
        started = time.perf_counter()
        content = self._post("/completion", _body(request) | _STREAMED)
        wall_ms = 1000 * (time.perf_counter() - started)
        with understood():
            reply = read_stream(content, self.k_limit)
        return replace(reply, wall_ms=wall_ms, untimed_tokens=self.untimed_tokens - before)

    def with_every_id(self, request: Request, reply: AnyReply) -> AnyReply:
        """A stream drops the ids of tokens that end inside a character. A plain reply has all."""
        before = self.untimed_tokens
        self.warm_up()
        again = self.complete(request.ids, request.max_tokens, **request.sampling)
        ended = again.get("stop_type") == reply.stop == "eos"
        return replace(
            reply,
            tokens=again["tokens"],
            lost_ids=False,
            token_count=min(reply.predicted_n, len(again["tokens"]))
            if ended
            else reply.token_count,
            stop=str(again.get("stop_type", reply.stop)),
            untimed_tokens=reply.untimed_tokens + self.untimed_tokens - before,
        )

    def complete(self, prompt: list[int], count: int, **options: Any) -> dict[str, Any]:
        """An untimed generation, greedy unless `options` say otherwise."""
        self._last_prompt = prompt
        request = Request(ids=prompt, max_tokens=count, sampling=_GREEDY)
        with understood():
            answer = dict(self._ask("/completion", _body(request) | options))
            answer["tokens"] = _IDS.validate_python(answer["tokens"])
        self.untimed_tokens += len(answer["tokens"])
        return answer

    def continue_greedily(
        self, ids: list[int], count: int, *, cached: bool = False, top: int = 0
    ) -> Continuation:
        probing = {"n_probs": top, "ignore_eos": True} if top else {}
        answer, found = self.complete(ids, count, cache_prompt=cached, **probing), {}
        with understood():
            entries = list(answer.get("completion_probabilities", []))
            for position, token in enumerate(answer["tokens"]):
                # Half a character has no entry.
                if entries and entries[0].get("id") == token and entries[0].get("top_logprobs"):
                    found[position] = _logprobs(entries.pop(0))
            return Continuation(
                tokens=answer["tokens"],
                ended=answer.get("stop_type") == "eos",
                prefill_ms=float(answer["timings"]["prompt_ms"]),
                top=found,
            )

    def top_logprobs(self, ids: list[int], count: int, *, cached: bool = True) -> TopLogprobs:
        """The likeliest next tokens. Half a character gets no answer, so we force a full stop."""
        forced = [[self._full_stop, 1000]]
        answer = self.complete(ids, 1, n_probs=count, logit_bias=forced, cache_prompt=cached)
        with understood():
            return _logprobs(answer["completion_probabilities"][0])

    @cached_property
    def _full_stop(self) -> int:
        with understood():
            return self.tokenize(".", add_special=False)[-1]

    def _ask(self, path: str, body: dict[str, Any]) -> Any:
        return json.loads(self._post(path, body))

    def _post(self, path: str, body: dict[str, Any]) -> bytes:
        silence = _SILENCE_S + _PREFILL_S_PER_TOKEN * len(body.get("prompt", ())) * self._slots
        if not body.get("stream"):
            silence += _DECODE_S_PER_TOKEN * body.get("n_predict", 0)
        return self._http.send(path, body, self._timeout or silence)


_GREEDY = {"temperature": 0, "repeat_penalty": 1}
_STREAMED = {"stream": True, "timings_per_token": True}


def _body(request: Request) -> dict[str, Any]:
    return {
        "prompt": request.ids,
        "n_predict": request.max_tokens,
        "return_tokens": True,
        "cache_prompt": request.cached,
        **request.sampling,
    }


def _logprobs(position: dict[str, Any]) -> TopLogprobs:
    listed = {e["id"]: e["logprob"] for e in position["top_logprobs"] if e["logprob"] is not None}
    top = {token: p for token, p in _LOGPROBS.validate_python(listed).items() if -1e30 < p < 1}
    if not top:
        raise RequestError("the server gave no log-probabilities")
    return top
