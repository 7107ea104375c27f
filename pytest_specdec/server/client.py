"""The requests that we make of a running server."""

import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property
from typing import Any

import httpx

from pytest_specdec.errors import RequestError, ServerError
from pytest_specdec.records import Reply
from pytest_specdec.server.stream import read_stream, refusal
from pytest_specdec.suite.schema import Decoding

_SILENCE_S = 60.0
_PREFILL_S_PER_TOKEN = 0.2
_DECODE_S_PER_TOKEN = 1.0
_FILLER_TOKENS = 8  # fewer don't clear an old build's last draft
_FILLER = (
    "Tide tables list high and low water for each day. Harbour pilots read them before dawn, "
    "and plan every crossing of the sand bar by the hour, since the channel"
)
TopLogprobs = dict[int, float]


class Client:
    """Raises RequestError for a refused request, and ServerError for silence."""

    def __init__(self, port: int, timeout: float | None = None, slots: int = 1) -> None:
        self._http = httpx.Client(
            base_url=f"http://127.0.0.1:{port}",
            trust_env=False,
            verify=False,  # plain HTTP, and loading certificates takes 20 ms
            # A kept connection fails now and then after a stream.
            limits=httpx.Limits(max_keepalive_connections=0, max_connections=None),
            headers={"Connection": "close", "Accept-Encoding": "identity"},
        )
        self._timeout, self._slots = timeout, slots
        self._last_prompt: Sequence[int] = ()
        self.untimed_tokens = 0

    def close(self) -> None:
        self._http.close()

    def is_healthy(self) -> bool:
        try:
            return self._http.get("/health", timeout=5).status_code == httpx.codes.OK
        except httpx.HTTPError:
            return False

    def apply_template(self, messages: Sequence[tuple[str, str]]) -> str:
        chat = [{"role": role, "content": content} for role, content in messages]
        with _understood():
            return str(self._post("/apply-template", {"messages": chat}).json()["prompt"])

    def tokenize(self, text: str, add_special: bool = True) -> list[int]:
        body = {"content": text, "add_special": add_special}
        with _understood():
            return list(self._post("/tokenize", body).json()["tokens"])

    def detokenize(self, tokens: Sequence[int]) -> str:
        with _understood():
            return str(self._post("/detokenize", {"tokens": tokens}).json()["content"])

    def warm_up(self) -> None:
        """An unrelated generation. It also stops old builds from reusing their last draft."""
        self.complete(self.tokenize(_FILLER), _FILLER_TOKENS, ignore_eos=True)

    def generate(self, prompt: list[int], decoding: Decoding, k_limit: int | None) -> Reply:
        """The timed request. The stream is parsed after it ends, to stay off the CPU."""
        before = self.untimed_tokens
        if prompt == self._last_prompt and self._slots == 1:
            self.warm_up()
        self._last_prompt = prompt
        sampling = decoding.model_dump(include={"temperature", "top_k", "top_p", "seed"})
        body = _request(prompt, decoding.max_tokens) | sampling
        started = time.perf_counter()
        response = self._post("/completion", body | {"stream": True, "timings_per_token": True})
        wall_ms = 1000 * (time.perf_counter() - started)
        with _understood():
            reply = read_stream(response.content, k_limit)
        reply.wall_ms, reply.untimed_tokens = wall_ms, self.untimed_tokens - before
        return reply

    def recover_ids(self, prompt: list[int], reply: Reply, decoding: Decoding) -> None:
        """A stream drops the ids of tokens that end inside a character. A plain reply has all."""
        before = self.untimed_tokens
        self.warm_up()
        again = self.complete(prompt, decoding.max_tokens)
        reply.tokens, reply.lost_ids = again["tokens"], False
        if again.get("stop_type") == reply.stop == "eos":
            reply.token_count = min(reply.predicted_n, len(reply.tokens))
        reply.stop = again.get("stop_type", reply.stop)
        reply.untimed_tokens += self.untimed_tokens - before

    def complete(self, prompt: list[int], count: int, **options: Any) -> dict[str, Any]:
        """An untimed greedy generation."""
        self._last_prompt = prompt
        with _understood():
            answer = dict(self._post("/completion", _request(prompt, count) | options).json())
            self.untimed_tokens += len(answer["tokens"])
        return answer

    def top_logprobs(self, prompt: list[int], count: int, reuse_cache: bool = True) -> TopLogprobs:
        """The likeliest next tokens. Half a character gets no answer, so we force a full stop."""
        forced = [[self._full_stop, 1000]]
        answer = self.complete(
            prompt, 1, n_probs=count, logit_bias=forced, cache_prompt=reuse_cache
        )
        with _understood():
            return logprobs_of(answer["completion_probabilities"][0])

    @cached_property
    def _full_stop(self) -> int:
        return self.tokenize(".", add_special=False)[-1]

    def _post(self, path: str, body: dict[str, Any]) -> httpx.Response:
        silence = _SILENCE_S + _PREFILL_S_PER_TOKEN * len(body.get("prompt", ())) * self._slots
        if not body.get("stream"):
            silence += _DECODE_S_PER_TOKEN * body.get("n_predict", 0)
        timeout = self._timeout or silence
        try:
            response = self._http.post(path, json=body, timeout=timeout)
        except httpx.TimeoutException as error:
            raise ServerError(f"it hung: nothing came for {timeout:.0f} s") from error
        except httpx.HTTPError as error:
            raise RequestError(f"the connection failed ({error})") from error
        if response.is_error:
            try:
                problem = response.json()["error"]
            except (ValueError, KeyError, TypeError):
                problem = response.text
            raise refusal(problem, response.status_code)
        return response


def logprobs_of(position: dict[str, Any]) -> TopLogprobs:
    top = {e["id"]: e["logprob"] for e in position["top_logprobs"] if e["logprob"] is not None}
    if not top:
        raise RequestError("the server gave no log-probabilities")
    return top


def _request(prompt: list[int], count: int) -> dict[str, Any]:
    return {
        "prompt": prompt,
        "n_predict": count,
        "temperature": 0,
        "repeat_penalty": 1,
        "return_tokens": True,
        "cache_prompt": False,
    }


@contextmanager
def _understood() -> Iterator[None]:
    try:
        yield
    except (ValueError, LookupError, TypeError) as error:
        raise RequestError(f"the answer lacks what llama-server sends ({error!r})") from error
