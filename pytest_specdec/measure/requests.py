"""The request for a prompt, worked out once and sent to every server of the group."""

from collections.abc import Callable, Iterator
from itertools import count, takewhile
from typing import Any

from pytest_specdec.abilities import ReplaysRoutes, Tokenizes
from pytest_specdec.engine import Endpoint, Request
from pytest_specdec.errors import RefusedError
from pytest_specdec.prompts.conversations import filler
from pytest_specdec.prompts.prompt import Prompt
from pytest_specdec.prompts.sampling import synthetic_ids
from pytest_specdec.records import Finding
from pytest_specdec.suite.cells import Setup

SHALLOWEST = 1024  # tokens
_KEPT_AT_FRONT = 64  # tokens, so that a cut leaves the chat template's opening whole
GREEDY_REPEATS, GREEDY_TOKENS = 4, 64  # at the most: in a run, and in each
_FILLER_CHARS_PER_TOKEN = 4  # at the most
_SAMPLERS = (
    "temperature",
    "top_k",
    "top_p",
    "seed",
    "min_p",
    "typical_p",
    "repeat_penalty",
    "presence_penalty",
)
_NEED_THE_CHAT_ROUTE = ("tools", "tool_choice", "response_format")


def doubling_depths(reach: int) -> list[int]:
    """Up to `reach`, which is the last."""
    halved = (reach >> power for power in count())
    return sorted(takewhile(lambda depth: depth >= SHALLOWEST, halved))


def usual_limit(prompt: Prompt, max_tokens: int) -> int:
    return min(prompt.own_limit or max_tokens, max_tokens)


class Requests:
    def __init__(self, setup: Setup, reply_to: Callable[[str], str | None]) -> None:
        """`reply_to` gives the baseline's reply to a prompt id."""
        self._setup, self._reply_to = setup, reply_to
        self._known: dict[str, list[int]] = {}
        self._tools_checked = False
        self._one_lacks_the_chat_route = False

    def of(self, prompt: Prompt, endpoint: Endpoint) -> Request:
        decoding, ids, chat = self._setup.decoding, self.ids(prompt, endpoint), self._chat(prompt)
        chat.pop("max_tokens", None)
        limit = prompt.limit or usual_limit(prompt, decoding.max_tokens)
        if prompt.greedy:
            return Request(
                ids=ids,
                max_tokens=min(limit, GREEDY_TOKENS),
                greedy=True,
                chat=None if ids else {k: v for k, v in chat.items() if k not in _SAMPLERS},
                cached=decoding.prompt_cache,
            )
        asked = {key: chat.pop(key) for key in _SAMPLERS if key in chat}
        words = chat.get("stop") or ()
        as_chat = self.goes_as_chat(prompt, endpoint) and not self._is_unfair(prompt, endpoint)
        return Request(
            ids=ids,
            max_tokens=limit,
            stop=(words,) if isinstance(words, str) else tuple(words),
            sampling=self._sampling(prompt, asked),
            cached=decoding.prompt_cache,
            chat=chat if as_chat else None,
            clocked=prompt.extra == "threads",
            route=prompt.route,
            model=prompt.model,
            original=prompt.original,
        )

    def _sampling(self, prompt: Prompt, asked: dict[str, Any]) -> dict[str, Any]:
        """What the suite writes out, then the request's own, then the pins."""
        setup, decoding = self._setup, self._setup.decoding
        usual = decoding.model_dump() | {"repeat_penalty": 1}
        pins = {key: usual[key] for key in setup.sending.pinned}
        found = pins | asked | decoding.model_dump(include=set(setup.insists_on) - {"seed"})
        if "seed" in setup.insists_on or found.get("seed", -1) in (-1, 2**32 - 1):
            # Every server gets the same, and with one for all requests their draws would be alike.
            own = int(prompt.content[:7], 16) if found.get("temperature") != 0 else 0
            found["seed"] = (decoding.seed + own) % (2**32 - 1)
        return found

    def goes_as_chat(self, prompt: Prompt, endpoint: Endpoint) -> bool:
        setup = self._setup
        if not isinstance(endpoint, Tokenizes):
            return True
        is_altered = prompt.synthetic or prompt.length or prompt.extra or prompt.padded_to
        wanted = setup.sending.as_chat or setup.decoding.prompt_cache or prompt.chat
        loses_template = self._is_raw(endpoint) and not prompt.is_raw
        return bool(wanted) and not (loses_template or is_altered)

    def _is_unfair(self, prompt: Prompt, endpoint: Endpoint) -> bool:
        """Beside a build that gets tokens, one that gets the chat would pay for its template."""
        if not isinstance(endpoint, Tokenizes) or prompt.has_media:
            return False
        return endpoint.has_chat_route and self._one_lacks_the_chat_route

    def remarks(self, prompt: Prompt, endpoint: Endpoint) -> Iterator[Finding]:
        """What of a request that was just sent didn't reach the model."""
        if isinstance(endpoint, ReplaysRoutes):
            yield from endpoint.detours()
            yield from self._miscounted(prompt, endpoint)
        if prompt.extra or prompt.padded_to or not isinstance(endpoint, Tokenizes):
            return
        self._one_lacks_the_chat_route |= not endpoint.has_chat_route  # known only by now
        chat = prompt.request if prompt.chat else {}
        lost = [key for key in _NEED_THE_CHAT_ROUTE if key in chat]
        if chat and not self.goes_as_chat(prompt, endpoint):
            lost = sorted(chat.keys() - {"messages", "max_tokens", *_SAMPLERS})
            if lost:
                text = (
                    f"Raw prompts go without {', '.join(lost)}. Use a model with a chat template."
                )
                yield Finding("not-sent", text)
            return
        if lost and not endpoint.has_chat_route:
            yield Finding(
                "not-sent",
                "This build's chat route gives no token ids, so requests went as the template's "
                f"tokens, without the grammar for {' and '.join(lost)}. Use a newer build.",
            )
        if "tools" in chat and not self._tools_checked:
            self._tools_checked = True
            bare = {
                key: value for key, value in chat.items() if key not in ("tools", "tool_choice")
            }
            if endpoint.encode_chat(bare) == self.ids(prompt, endpoint):
                yield Finding(
                    "ignored-tools",
                    "The model's chat template ignores tools, so they aren't in the prompt. "
                    "Give the server a template that has them.",
                )

    def _miscounted(self, prompt: Prompt, endpoint: ReplaysRoutes) -> Iterator[Finding]:
        ids = self.known(prompt.content)
        if not (prompt.route and ids and self.goes_as_chat(prompt, endpoint)) or prompt.has_media:
            return
        if endpoint.tokens_read(prompt.route, prompt.original) not in (None, len(ids)):
            yield Finding(
                "other-prompt",
                f"This build's {prompt.route} reads a request as more or fewer tokens than its "
                "chat form has, so the prompts differ from your client's. Try a newer build.",
            )

    def ids(self, prompt: Prompt, endpoint: Endpoint) -> list[int]:
        if not isinstance(endpoint, Tokenizes):
            return []
        if prompt.content not in self._known:
            self._known[prompt.content] = self._work_out(prompt, endpoint)
        return self._known[prompt.content]

    def known(self, content: str) -> list[int]:
        return self._known.get(content, [])

    def _is_raw(self, endpoint: Tokenizes) -> bool:
        return self._setup.raw or not (endpoint.has_chat_template or self._setup.sending.as_chat)

    def _work_out(self, prompt: Prompt, endpoint: Tokenizes) -> list[int]:
        if prompt.is_raw or self._is_raw(endpoint):
            ids = endpoint.encode("\n\n".join(content for _, content in self._conversation(prompt)))
        else:
            own = None
            if isinstance(endpoint, ReplaysRoutes):
                own = endpoint.encode_original(prompt.route, prompt.original)
            ids = own or endpoint.encode_chat(self._chat(prompt))
        if prompt.padded_to:
            room = max(0, prompt.padded_to - len(ids))
            return endpoint.encode(filler(_FILLER_CHARS_PER_TOKEN * room))[:room] + ids
        if prompt.synthetic:
            if not (vocabulary := endpoint.ordinary_tokens()):
                raise RefusedError("the target lists no tokens to draw from")
            return synthetic_ids(prompt, len(ids), vocabulary)
        if prompt.length and len(ids) > prompt.length:
            front = min(_KEPT_AT_FRONT, prompt.length // 2)
            return ids[:front] + ids[front - prompt.length :]
        return ids

    def _chat(self, prompt: Prompt) -> dict[str, Any]:
        if prompt.chat:
            return prompt.request
        return {"messages": [{"role": r, "content": c} for r, c in self._conversation(prompt)]}

    def _conversation(self, prompt: Prompt) -> list[tuple[str, str]]:
        if prompt.follows is None:
            return list(prompt.messages)
        reply = self._reply_to(prompt.follows.id)
        if reply is None:
            raise RefusedError("the baseline has no reply to the turn before")
        return [*self._conversation(prompt.follows), ("assistant", reply), *prompt.messages]
