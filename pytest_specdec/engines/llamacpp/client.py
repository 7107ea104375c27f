"""llama-server's routes."""

import json
import math
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cached_property
from typing import Any
from urllib.parse import urlencode

from pydantic import TypeAdapter

from pytest_specdec.abilities import AnyReply, Continuation, TopLogprobs
from pytest_specdec.deadline import OutOfTime, countdown, seconds_left
from pytest_specdec.engine import Request
from pytest_specdec.engines.llamacpp import replies
from pytest_specdec.engines.llamacpp.repeat import DROWSY_S, completion_body
from pytest_specdec.engines.llamacpp.replies import read_stream, reply_of, round_times
from pytest_specdec.engines.llamacpp.samplers import UNCUT
from pytest_specdec.engines.shared.transport import Transport, understood
from pytest_specdec.errors import InvalidReplyError, RequestError, ServerError
from pytest_specdec.prompts.recorded import COMPLETIONS
from pytest_specdec.records import Finding, Reply
from pytest_specdec.records.pairs import shared_length

_SILENCE_S = 60.0
_WAKING_S = 600
_PREFILL_S_PER_TOKEN = 0.2
_DECODE_S_PER_TOKEN = 1.0
# Under a budget, a silence is a hang after so long, and so many times what the work needs.
_LATE_S, _LATE_FACTOR = 10, 5
_ENOUGH_TO_PACE = 16  # tokens of a prompt
_FILLER_TOKENS = 8  # fewer don't clear an old build's last draft
_FILLER = (
    "Tide tables list high and low water for each day. Harbour pilots read them before dawn, "
    "and plan every crossing of the sand bar by the hour, since the channel"
)
_IDS, _LOGPROBS = TypeAdapter(list[int]), TypeAdapter(TopLogprobs)


class Client:
    """Raises RequestError for a refused request, and ServerError for silence."""

    has_chat_template = has_chat_route = clocks_rounds = True

    def __init__(self, port: int | Transport, timeout: float | None = None, slots: int = 1) -> None:
        self._http = Transport(f"http://127.0.0.1:{port}") if isinstance(port, int) else port
        self._timeout, self._slots = timeout, slots
        self._last_prompt: Sequence[int] = ()
        self._ids_by_route: dict[str, bool] = {}
        self.k_limit: int | None = None
        self.resets = True  # between two equal prompts, for the sake of old builds
        self.model: str | None = None  # for a server that has several
        self.filtered: Callable[[dict[str, Any]], dict[str, Any]] = dict  # as its proxy would
        self.untimed_tokens = 0
        self.drafts = False
        self.kinds: list[str] = []  # of speculation, by its own word
        self.draft_length = 0.0  # on average, as it warmed up
        # What ends its thinking when a budget is spent. None where it is known to have none.
        self.budget_message: str | None = ""
        self.load_s = 0.0
        # The slowest that it has been, for a prompt's token and for a round.
        self.read_s, self.round_s = 0.0, 0.0
        self._cached: Sequence[int] = ()

    def close(self) -> object:
        """No connection is kept."""
        return None

    def is_healthy(self) -> bool:
        return self._http.is_healthy()

    def properties(self) -> dict[str, Any]:
        query = f"?{urlencode({'model': self.model})}" if self.model else ""
        try:
            with understood():
                return dict(json.loads(self._http.send(f"/props{query}", None, 30)))
        except RequestError:  # it only adds detail
            return {}

    def encode_chat(self, chat: Mapping[str, Any]) -> list[int]:
        with understood():
            return self.tokenize(self._ask("/apply-template", self.filtered(dict(chat)))["prompt"])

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
            timings = answer.get("timings") or {}
            self.drafts = bool(timings.get("draft_n"))
            told = (answer.get("generation_settings") or {}).get("speculative.types") or ""
            self.kinds = [kind for kind in str(told).split(",") if kind not in ("", "none")]
        with suppress(RequestError), understood():
            rounds = timings["predicted_n"] - 1 - timings["draft_n_accepted"]
            self.draft_length = timings["draft_n"] / rounds
        with suppress(RequestError), understood():
            self.read_s = max(self.read_s, timings["prompt_ms"] / timings["prompt_n"] / 1000)
            self.round_s = max(
                self.round_s, timings["predicted_ms"] / timings["predicted_n"] / 1000
            )

    def generate(self, request: Request) -> Reply:
        reply = self._generate(request)
        if reply.prompt_n >= _ENOUGH_TO_PACE:
            self.read_s = max(self.read_s, reply.prompt_ms / reply.prompt_n / 1000)
        if not reply.is_sentinel:
            self.round_s = max(self.round_s, reply.predicted_ms / reply.rounds / 1000)
        return reply

    def _generate(self, request: Request) -> Reply:
        """The timed request. The stream is parsed after it ends, to stay off the CPU."""
        before = self.untimed_tokens
        if request.idle_s:
            self._sleep_and_wake(request.idle_s)
        if request.chat is not None:
            return self._whole(request, request.chat)
        if (
            request.ids == self._last_prompt
            and self._slots == 1
            and not request.cached
            and self.resets
        ):
            self.warm_up()
        self._last_prompt = request.ids
        started = time.perf_counter()
        body = completion_body(request) | _STREAMED
        content = self._post("/completion", body, request, unwatched=True)
        wall_ms = 1000 * (time.perf_counter() - started)
        with understood():
            reply = read_stream(content, self.k_limit, body)
            reply = (
                replace(reply, round_ms=round_times(content, reply)) if request.clocked else reply
            )
        return replace(reply, wall_ms=wall_ms, untimed_tokens=self.untimed_tokens - before)

    def _sleep_and_wake(self, idle_s: float) -> None:
        """Asking for its properties doesn't keep a server awake. Waking loads the model again."""
        left = countdown(idle_s + DROWSY_S)
        while not self.properties().get("is_sleeping") and left() > 0:
            time.sleep(0.1)
        patience = _WAKING_S if math.isinf(seconds_left()) else _LATE_S + _LATE_FACTOR * self.load_s
        self._http.send("/tokenize", {"content": ""}, patience)

    def _gives_ids(self, route: str) -> bool:
        if route not in self._ids_by_route:
            try:
                with understood():
                    tokens = (
                        self._ask(route, replies.hello(route)).get("__verbose", {}).get("tokens")
                    )
            except RequestError:
                if route == replies.CHAT:
                    raise
                tokens = None  # an older build lacks the route
            self._ids_by_route[route] = bool(tokens)
        return self._ids_by_route[route]

    def _whole(self, request: Request, chat: Mapping[str, Any]) -> Reply:
        """By the first way that gives token ids: its own route, the chat route, or as tokens."""
        if request.route and self._gives_ids(request.route):
            return self._through(request.route, request.original, request)
        if request.route != COMPLETIONS:
            self.has_chat_route = self._gives_ids(replies.CHAT)
            if self.has_chat_route or not request.ids:
                return self._through(replies.CHAT, chat, request)
        asked = self.filtered({**chat, **request.sampling})
        settings = {k: v for k, v in asked.items() if k not in ("messages", "tools", "max_tokens")}
        return self.generate(replace(request, chat=None, sampling=settings))

    def _through(self, route: str, asked: Mapping[str, Any], request: Request) -> Reply:
        body = replies.with_ids(self.filtered({**asked, **request.sampling}), request.max_tokens)
        body["cache_prompt"] = request.cached
        started = time.perf_counter()
        content = self._post(route, body, request)
        wall_ms = 1000 * (time.perf_counter() - started)
        with understood():
            answer = json.loads(content)
            reply = reply_of(replies.in_full(answer, needs_ids=bool(request.ids)), body)
            reply = replace(reply, received=replies.received_in(answer))
        return replace(reply, wall_ms=wall_ms, budget_message=self._budget_message(body))

    def _budget_message(self, body: dict[str, Any]) -> str | None:
        has_own = any(key.endswith("budget_tokens") for key in body)
        usual = self.budget_message or ("" if has_own else self.budget_message)
        return str(body.get("reasoning_budget_message", usual)) if usual is not None else None

    def detours(self) -> list[Finding]:
        unfit = (route for route, gives_ids in self._ids_by_route.items() if not gives_ids)
        return [replies.detour(route) for route in unfit if route != replies.CHAT]

    def encode_original(self, route: str, original: Mapping[str, Any]) -> list[int] | None:
        """It turns each into a chat request first, as `prompts` does."""
        return None

    def tokens_read(self, route: str, original: Mapping[str, Any]) -> int | None:
        """It generates nothing, so it leaves the cache alone."""
        if path := replies.COUNTS_TOKENS.get(route):
            with suppress(RequestError), understood():  # an older build can't count
                return int(self._ask(path, self.filtered(dict(original)))["input_tokens"])
        return None

    def abandon(self, request: Request) -> None:
        body = completion_body(request) | _STREAMED | ({"model": self.model} if self.model else {})
        self._http.send("/completion", body, self._timeout or _SILENCE_S, hang_up=True)

    def with_every_id(self, request: Request, reply: AnyReply) -> AnyReply:
        """A stream drops the ids of tokens that end inside a character. A plain reply has all."""
        before = self.untimed_tokens
        if not request.cached:
            self.warm_up()
        again = self._untimed(completion_body(request))
        # A reply may end inside a character, which only the plain one then shows.
        texts = {str(own).replace("\ufffd", "") for own in (again.get("content"), reply.text)}
        if len(texts) > 1 and reply.sampling:
            return reply  # rounding moved a draw, so these are another reply's ids
        ended = again.get("stop_type") == reply.stop == "eos"
        return replace(
            reply,
            tokens=again["tokens"],
            lost_ids=False,
            token_ends=[],
            token_count=min(reply.predicted_n, len(again["tokens"]))
            if ended
            else reply.token_count,
            stop=str(again.get("stop_type", reply.stop)),
            untimed_tokens=reply.untimed_tokens + self.untimed_tokens - before,
        )

    def complete(self, prompt: list[int], count: int, **options: Any) -> dict[str, Any]:
        """An untimed generation, greedy unless `options` say otherwise."""
        request = Request(ids=prompt, max_tokens=count, greedy=True)
        return self._untimed(completion_body(request) | options)

    def _untimed(self, body: dict[str, Any]) -> dict[str, Any]:
        self._last_prompt = body["prompt"]
        with understood():
            answer = dict(self._ask("/completion", body))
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

    def top_logprobs(
        self,
        ids: list[int],
        count: int,
        *,
        cached: bool = True,
        penalties: Mapping[str, Any] | None = None,
        including: Sequence[int] = (),
    ) -> TopLogprobs:
        """The likeliest next tokens. Half a character gets no answer, so we force a full stop."""
        for seed in range(8) if penalties else ():  # forcing would show here, so we draw again
            options = {"n_probs": count, "seed": seed, "cache_prompt": cached, **UNCUT}
            answer = self.complete(ids, 1, **options, **(penalties or {}))
            with suppress(RequestError):
                return _sampled_logprobs(answer)
        if penalties:
            raise RequestError("the server gave no probabilities after its penalties")
        forced = [[self._full_stop, 1000]]
        answer = self.complete(ids, 1, n_probs=count, logit_bias=forced, cache_prompt=cached)
        with understood():
            return _logprobs(answer["completion_probabilities"][0])

    def may_end_text(self, ids: list[int], token: int) -> bool:
        answer = self.complete(ids, 2, logit_bias=[[token, 1000]], cache_prompt=True)
        return answer["tokens"][:1] != [token] or answer.get("stop_type") == "eos"

    def allowed_logprobs(
        self, ids: list[int], count: int, rules: str, written: str, penalties: Mapping[str, Any]
    ) -> TopLogprobs:
        if not self._resumes_grammars:
            raise InvalidReplyError("this build can't say what a grammar allows. Use a newer one")
        return self._allowed(ids, count, rules, written, penalties)

    @cached_property
    def _resumes_grammars(self) -> bool:
        try:
            top = self._allowed([self._full_stop], 20, 'root ::= "ab"', "a", {})
        except RequestError:
            return False
        return {self.decode([token]) for token in top} == {"b"}

    def _allowed(
        self, ids: list[int], count: int, rules: str, written: str, penalties: Mapping[str, Any]
    ) -> TopLogprobs:
        """The server applies a grammar only after a draw that it forbids, so we force one."""
        never_allowed = self.tokenize("\0", add_special=False)[-1:]
        biases = [*penalties.get("logit_bias", []), *([token, 1000] for token in never_allowed)]
        options = {
            **UNCUT,
            **penalties,
            "logit_bias": biases,
            "grammar": rules,
            "grammar_type": "tool_calls",  # the type that is first given `generation_prompt`
            "generation_prompt": written,
        }
        for seed in range(8):  # half a character gets no answer
            answer = self.complete(ids, 1, n_probs=count, seed=seed, cache_prompt=True, **options)
            with suppress(RequestError):
                return _sampled_logprobs(answer)
        raise RequestError("the server gave no probabilities under its grammar")

    @cached_property
    def _full_stop(self) -> int:
        with understood():
            return self.tokenize(".", add_special=False)[-1]

    def _ask(self, path: str, body: dict[str, Any]) -> Any:
        return json.loads(self._post(path, body))

    def _post(
        self,
        path: str,
        body: dict[str, Any],
        request: Request | None = None,
        unwatched: bool = False,
    ) -> bytes:
        named = {"model": self.model} if self.model else {}
        prompt = request.ids if request else body.get("prompt", ())
        users, began = max(self._slots, request.users if request else 1), time.monotonic()
        written = 0 if body.get("stream") else body.get("n_predict", body.get("max_tokens", 0))
        new = len(prompt) - shared_length(prompt, self._cached) * bool(body.get("cache_prompt"))
        self._cached = prompt or self._cached
        patience = self._timeout or self._patience(len(prompt) * users, written * users)
        try:
            return self._http.send(path, body | named, patience, unwatched=unwatched)
        except OutOfTime:
            # The patience allows for a lost cache. Where the budget doesn't, this is a hang too.
            if (waited := time.monotonic() - began) > self._patience(new * users, written * users):
                raise ServerError(f"it hung: no token came for {waited:.0f} s") from None
            raise

    def _patience(self, read: int, written: int) -> float:
        """The longest silence, in seconds, that isn't a hang."""
        if math.isinf(seconds_left()) or not self.round_s:
            return _SILENCE_S + _PREFILL_S_PER_TOKEN * read + _DECODE_S_PER_TOKEN * written
        return _LATE_S + _LATE_FACTOR * (self.read_s * read + self.round_s * written)


_STREAMED = {"stream": True, "timings_per_token": True}


def _sampled_logprobs(answer: dict[str, Any]) -> TopLogprobs:
    with understood():
        listed = answer["completion_probabilities"][0]["top_probs"]
        return {int(entry["id"]): math.log(entry["prob"]) for entry in listed if entry["prob"] > 0}


def _logprobs(position: dict[str, Any]) -> TopLogprobs:
    listed = {e["id"]: e["logprob"] for e in position["top_logprobs"] if e["logprob"] is not None}
    top = {token: p for token, p in _LOGPROBS.validate_python(listed).items() if -1e30 < p < 1}
    if not top:
        raise RequestError("the server gave no log-probabilities")
    return top
