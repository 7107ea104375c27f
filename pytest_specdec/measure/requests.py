"""The request for a prompt, worked out once and sent to every server of the group."""

from collections.abc import Callable

from pytest_specdec.engine import Endpoint, Request
from pytest_specdec.errors import RequestError
from pytest_specdec.prompts.prompt import Prompt
from pytest_specdec.prompts.variants import synthetic_ids
from pytest_specdec.suite.cells import Setup

_KEPT_AT_FRONT = 64  # tokens, so that a cut leaves the chat template's opening whole


class Requests:
    def __init__(self, setup: Setup, reply_to: Callable[[str], str | None]) -> None:
        """`reply_to` gives the baseline's reply to a prompt id."""
        self._setup, self._reply_to = setup, reply_to
        self._known: dict[str, list[int]] = {}

    def of(self, prompt: Prompt, endpoint: Endpoint) -> Request:
        decoding = self._setup.decoding
        sampling = decoding.model_dump(include={"temperature", "top_k", "top_p", "seed"})
        return Request(
            ids=self.ids(prompt, endpoint),
            max_tokens=decoding.max_tokens,
            sampling=sampling | {"repeat_penalty": 1},
        )

    def ids(self, prompt: Prompt, endpoint: Endpoint) -> list[int]:
        if prompt.content not in self._known:
            self._known[prompt.content] = self._work_out(prompt, endpoint)
        return self._known[prompt.content]

    def known(self, content: str) -> list[int]:
        return self._known.get(content, [])

    def _work_out(self, prompt: Prompt, endpoint: Endpoint) -> list[int]:
        messages = self._conversation(prompt)
        if self._setup.raw or not endpoint.capabilities.chat_template:
            ids = endpoint.encode("\n\n".join(content for _, content in messages))
        else:
            ids = endpoint.encode_chat(
                {"messages": [{"role": r, "content": c} for r, c in messages]}
            )
        if prompt.synthetic:
            if not (vocabulary := endpoint.ordinary_tokens()):
                raise RequestError("the target lists no tokens to draw from")
            return synthetic_ids(prompt, len(ids), vocabulary)
        if prompt.length and len(ids) > prompt.length:
            front = min(_KEPT_AT_FRONT, prompt.length // 2)
            return ids[:front] + ids[front - prompt.length :]
        return ids

    def _conversation(self, prompt: Prompt) -> list[tuple[str, str]]:
        if prompt.follows is None:
            return list(prompt.messages)
        reply = self._reply_to(prompt.follows.id)
        if reply is None:
            raise RequestError("the baseline has no reply to the turn before")
        return [*self._conversation(prompt.follows), ("assistant", reply), *prompt.messages]
