"""A prompt's token ids, worked out once and sent to every server of the group."""

from collections.abc import Callable

from pytest_specdec.errors import RequestError
from pytest_specdec.models.header import Header
from pytest_specdec.prompts.prompt import Prompt
from pytest_specdec.prompts.variants import synthetic_ids
from pytest_specdec.server.client import Client

_NORMAL_TOKEN = 1
_KEPT_AT_FRONT = 64  # tokens, so that a cut leaves the chat template's opening whole


class Tokenizer:
    def __init__(self, target: Header, raw: bool, reply_to: Callable[[str], str | None]) -> None:
        """`reply_to` gives the baseline's reply to a prompt id."""
        self._raw = raw or not target.has_chat_template
        self._reply_to = reply_to
        kinds = target.fields.get("tokenizer.ggml.token_type") or [_NORMAL_TOKEN] * len(
            target.tokens
        )
        self._vocabulary = [token for token, kind in enumerate(kinds) if kind == _NORMAL_TOKEN]
        self._known: dict[str, list[int]] = {}

    def ids(self, prompt: Prompt, client: Client) -> list[int]:
        if prompt.content not in self._known:
            self._known[prompt.content] = self._work_out(prompt, client)
        return self._known[prompt.content]

    def known(self, content: str) -> list[int]:
        return self._known.get(content, [])

    def _work_out(self, prompt: Prompt, client: Client) -> list[int]:
        messages = self._conversation(prompt)
        raw_text = "\n\n".join(content for _, content in messages)
        ids = client.tokenize(raw_text if self._raw else client.apply_template(messages))
        if prompt.synthetic:
            if not self._vocabulary:
                raise RequestError("the target's GGUF lists no tokens to draw from")
            return synthetic_ids(prompt, len(ids), self._vocabulary)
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
