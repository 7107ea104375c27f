"""vLLM's routes."""

import json
import math
import uuid
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

from pytest_specdec.abilities import AnyReply, Continuation, TopLogprobs
from pytest_specdec.deadline import seconds_left
from pytest_specdec.engine import Request
from pytest_specdec.engines.shared.openai_stream import (
    CHAT,
    WARM_UP,
    Stream,
    read_stream,
    sendable,
    stop_words,
)
from pytest_specdec.engines.shared.transport import Transport, understood
from pytest_specdec.engines.vllm import replies, samplers
from pytest_specdec.engines.vllm.replies import reply_of, spec_metrics, with_counts
from pytest_specdec.errors import (
    InvalidReplyError,
    RefusedError,
    RequestError,
    SuiteError,
    remedy,
)
from pytest_specdec.prompts.recorded import COMPLETIONS, MESSAGES, RESPONSES
from pytest_specdec.records import Finding, Launch, Reply

_SILENCE_S = 600  # the longest that isn't a hang
_LATE_S = 60  # the same, under a budget
_PREFILL_S_PER_TOKEN = 0.02
_WARM_UP_TOKENS = 8
_OTHER_PROMPT = "the server read another prompt than it tokenized. Try a newer vLLM"


class Client:
    has_chat_template = has_chat_route = True

    def __init__(self, http: Transport, timeout: float | None, model: str | None = None) -> None:
        self._http, self._timeout, self._model = http, timeout, model
        self._meter = replies.Meter(http)
        self._salt = uuid.uuid4().hex  # so that no earlier run's prompts are found in the cache
        self._biases: dict[tuple[int, ...], dict[int, float]] = {}
        self.untimed_tokens = 0
        # `warm_up` finds these out.
        self.started = Launch()
        self.defaults: dict[str, Any] = {}  # its samplers; empty if it doesn't tell
        self.drafts = False
        self.has_own_clock = True
        self.needs_totals = True  # from /metrics: replies lack counts, or others may use it
        self._expects_drafts = False
        self._adapters: set[str] = set()
        self._picks_tools = True  # until it refuses to
        self._renders: dict[str, bool] = {}  # by route

    def warm_up(self, expects_drafts: bool) -> None:
        """With and without sampling, since a GPU compiles each on its first use."""
        self._expects_drafts, self.defaults = expects_drafts, self._default_samplers()
        ids = self.encode(str(WARM_UP["messages"][0]["content"]))
        for greedy in (False, True):
            request = Request(ids=ids, max_tokens=_WARM_UP_TOKENS, greedy=greedy)
            stream = self._stream(COMPLETIONS, self._body(request) | {"ignore_eos": True})
            self.untimed_tokens += _WARM_UP_TOKENS
        if not any(chunk.ids for chunk in stream.chunks):
            raise RequestError("it gives no token ids. Use a newer vLLM")
        with understood():
            told, usage = spec_metrics(stream), stream.totals["usage"]
            self.drafts = bool(told) or replies.STEPS in self._meter.read()
            self.has_own_clock = bool(
                (stream.totals.get("metrics") or {}).get("generation_time_ms")
            )
            tells_rounds = replies.rounds_of_metrics(told, ()) is not None or not self.drafts
            listed = self._http.look_up("/v1/models").get("data") or ()
            self._adapters = {own["id"] for own in listed if own.get("parent")}
            self.needs_totals = not (tells_rounds and usage.get("prompt_tokens_details"))
            self.started = Launch(
                generated=self.untimed_tokens,
                ctx=int(self._ask("/tokenize", {"prompt": "."})["max_model_len"]),
                k_limit=int(told.get("num_spec_tokens") or 0) or None,
            )

    def _default_samplers(self) -> dict[str, Any]:
        with suppress(RequestError), understood():
            (rendered,) = self._ask(f"{COMPLETIONS}/render", {"prompt": "."})
            told = rendered["sampling_params"]
            return {key: told.get(key, usual) for key, usual in samplers.NEUTRAL.items()}
        return {}

    def version(self) -> str:
        return str(self._http.look_up("/version").get("version", "unknown"))

    def encode(self, text: str) -> list[int]:
        with understood():
            return list(map(int, self._ask("/tokenize", {"prompt": text})["tokens"]))

    def encode_chat(self, chat: Mapping[str, Any]) -> list[int]:
        """Rendering is what the chat route does. It refuses a prompt that is too long."""
        body = {key: value for key, value in chat.items() if key not in ("model", "stream")}
        with suppress(RequestError), understood():
            if self.defaults:
                rendered = self._ask(f"{CHAT}/render", body | {"max_tokens": 1})
                return list(map(int, rendered["token_ids"]))
        with understood():
            return list(map(int, self._ask("/tokenize", body)["tokens"]))

    def encode_original(self, route: str, original: Mapping[str, Any]) -> list[int] | None:
        with understood():
            return list(map(int, self._render(route, original).get("token_ids", ()))) or None

    def detours(self) -> list[Finding]:
        text = (
            "Requests to {} went as chat requests, which vLLM may read in another way. Start it "
            "with --enable-scale-out, so that it tells how it reads them."
        )
        unfit = (route for route, renders in self._renders.items() if not renders)
        return [Finding("other-route", text.format(route)) for route in unfit]

    def tokens_read(self, route: str, original: Mapping[str, Any]) -> int | None:
        """Its own reading is what is sent, so there is nothing to compare."""
        return None

    def _render(self, route: str, original: Mapping[str, Any]) -> dict[str, Any]:
        """What that route makes of a request. Its own replies have no token ids or counts."""
        if route not in (MESSAGES, RESPONSES) or not self._renders.get(route, True):
            return {}
        try:
            with understood():
                name = self._http.look_up("/v1/models")["data"][0]["id"]
                rendered = dict(self._ask(f"{route}/render", {"model": name, **original}))
        except RefusedError as error:
            if not str(error).startswith("HTTP 404"):
                raise
            rendered = {}
        self._renders[route] = bool(rendered)
        return {} if rendered.get("features") else rendered  # an image is more than its tokens

    def _as_rendered(self, request: Request) -> dict[str, Any]:
        """The completion that does what the request's own route would. Empty if there is none."""
        if not (rendered := self._render(request.route, request.original)):
            return {}
        told = rendered["sampling_params"]
        kept = (*samplers.NEUTRAL, "stop", "structured_outputs", "thinking_token_budget")
        return {"prompt": request.ids} | {key: told[key] for key in kept if key in told}

    def decode(self, ids: Sequence[int]) -> str:
        with understood():
            text: str = self._ask("/detokenize", {"tokens": list(ids)})["prompt"]
            return text.encode(errors="replace").decode()

    def ordinary_tokens(self) -> list[int]:
        """No route lists them."""
        return []

    def with_every_id(self, request: Request, reply: AnyReply) -> AnyReply:
        return reply

    def generate(self, request: Request) -> Reply:
        if request.model in self._adapters and not self._model:
            raise SuiteError(
                f"The requests are for the adapter {request.model}, and would go to its base "
                f"model. Name it with {remedy('--model', '`model`')}."
            )
        try:
            return self._generate(request)
        except RefusedError as error:
            if not (self._picks_tools and "--enable-auto-tool-choice" in str(error)):
                raise
        self._picks_tools = False
        return self._generate(request)

    def _generate(self, request: Request) -> Reply:
        body = self._body(request)
        route = CHAT if "messages" in body else COMPLETIONS
        # A reply that ends at a stop word comes without its draft counters.
        with self._meter.watching(self.needs_totals or bool(body.get("stop"))) as watch:
            stream = self._stream(route, body)
        with understood():
            reply = reply_of(stream, self.has_own_clock, self.decode)
            reply = with_counts(reply, stream, watch.rise, self.drafts or self._expects_drafts)
            sampling = samplers.sampling_of(self.defaults | body, len(request.ids))
            if stream.first.get("prompt_token_ids") not in (None, request.ids):
                sampling = samplers.unknown_sampling(_OTHER_PROMPT)
        asked = {"max_tokens": body["max_tokens"], "stop_words": stop_words(body)}
        return replace(reply, sampling=sampling, **asked)

    def _body(self, request: Request) -> dict[str, Any]:
        asked = {**(request.chat or {}), **request.sampling}
        if request.chat is None or request.route == COMPLETIONS:
            asked.pop("messages", None)
            asked["prompt"] = request.ids
        elif rendered := self._as_rendered(request):
            asked = rendered | dict(request.sampling)
        elif "tools" in asked and not self._picks_tools:
            asked.setdefault("tool_choice", "none")  # which keeps them in the prompt
        if "repeat_penalty" in asked:
            asked["repetition_penalty"] = asked.pop("repeat_penalty")
        asked.pop("include_reasoning", None)  # or the token ids are hidden with it
        if request.greedy:
            asked |= samplers.GREEDY
        if request.coin_seed is not None:
            asked |= self._coin(request)
        if request.stop:
            asked["stop"] = list(request.stop)
        if request.pattern:
            asked["structured_outputs"] = {"regex": f"{request.pattern}+"}
        body = sendable(asked, self._model, self._limit(request)) | self._common_fields(
            request.cached
        )
        # An unknown penalty would make a sound greedy reply look wrong.
        return body if self.defaults else samplers.NO_PENALTY | body

    def _limit(self, request: Request) -> int:
        """vLLM refuses a request whose reply might not fit."""
        room = (self.started.ctx or 0) - len(request.ids)
        return min(request.max_tokens, room) if room > 0 else request.max_tokens

    def _common_fields(self, cached: bool) -> dict[str, Any]:
        """A new salt keeps a request from finding anything in the prompt cache."""
        return {"return_token_ids": True, "cache_salt": self._salt if cached else uuid.uuid4().hex}

    def _coin(self, request: Request) -> dict[str, Any]:
        if (place := tuple(request.ids)) not in self._biases:
            first = self.top_logprobs(request.ids, samplers.LISTED)
            ids = [*request.ids, max(first, key=first.__getitem__)]
            self._biases[place] = samplers.even_odds(first, self.top_logprobs(ids, samplers.LISTED))
        return samplers.COIN | {"seed": request.coin_seed, "logit_bias": self._biases[place]}

    def continue_greedily(
        self, ids: list[int], count: int, *, cached: bool = False, top: int = 0
    ) -> Continuation:
        probing = {"logprobs": top, "ignore_eos": True} if top else {}
        answer = self._complete(ids, count, cached, **probing)
        with understood():
            choice = answer["choices"][0]
            listed = choice["logprobs"]["top_logprobs"] if top else []
            return Continuation(
                tokens=list(map(int, choice["token_ids"])),
                ended=choice["finish_reason"] == "stop",
                prefill_ms=float((answer.get("metrics") or {}).get("time_to_first_token_ms") or 0),
                top=dict(enumerate(map(samplers.logprobs_in, listed))),
            )

    def top_logprobs(
        self,
        ids: list[int],
        count: int,
        *,
        cached: bool = True,
        penalties: Mapping[str, Any] | None = None,
        including: Sequence[int] = (),
    ) -> TopLogprobs:
        top = self._logprobs(ids, cached, logprobs=min(count, samplers.LISTED))
        if missing := [token for token in including if token not in top]:
            top = self._logprobs(ids, True, logprobs=1, logprob_token_ids=missing) | top
        return samplers.penalised(top, ids, penalties) if penalties else top

    def _logprobs(self, ids: list[int], cached: bool, **options: Any) -> TopLogprobs:
        answer = self._complete(ids, 1, cached, **options)
        with understood():
            return samplers.logprobs_in(answer["choices"][0]["logprobs"]["top_logprobs"][0])

    def may_end_text(self, ids: list[int], token: int) -> bool:
        answer = self._complete(ids, 2, True, logit_bias={token: 100})
        with understood():
            choice = answer["choices"][0]
            return bool(choice["token_ids"][:1] != [token] or choice["finish_reason"] == "stop")

    def allowed_logprobs(
        self, ids: list[int], count: int, rules: str, written: str, penalties: Mapping[str, Any]
    ) -> TopLogprobs:
        raise InvalidReplyError("vLLM can't say which tokens a tool call or a schema allows")

    def _complete(self, ids: list[int], count: int, cached: bool, **options: Any) -> Any:
        """An untimed greedy generation."""
        limit = self._limit(Request(ids=ids, max_tokens=count))
        body = {"prompt": ids, "max_tokens": limit, "return_tokens_as_token_ids": True}
        answer = self._ask(
            COMPLETIONS, body | samplers.GREEDY | self._common_fields(cached) | options
        )
        with understood():
            self.untimed_tokens += int(answer["usage"]["completion_tokens"])
        return answer

    def _stream(self, route: str, body: dict[str, Any]) -> Stream:
        pieces = self._http.pieces(route, body, self._patience(), unwatched=self.has_own_clock)
        with understood():
            return read_stream(pieces)

    def _ask(self, path: str, body: dict[str, Any]) -> Any:
        named = {"model": self._model} if self._model else {}
        content = self._http.send(path, body | named, self._patience())
        with understood():
            return json.loads(content)

    def _patience(self) -> float:
        """The longest silence, in seconds, that isn't a hang."""
        if self._timeout or math.isinf(seconds_left()):
            return self._timeout or _SILENCE_S
        needed = _LATE_S + _PREFILL_S_PER_TOKEN * (self.started.ctx or 0) + self._meter.in_flight
        return min(_SILENCE_S, needed)
