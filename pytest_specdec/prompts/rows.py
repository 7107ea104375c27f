"""One row of a prompt file, in whichever form, as a prompt. A bad row raises ValueError."""

import json
from typing import Any

from pytest_specdec.prompts.anthropic import as_openai, is_anthropic
from pytest_specdec.prompts.prompt import Prompt

TEXT_KEYS = ("prompt", "turns", "messages", "conversations", "instruction", "question")
_ENVELOPES = ("body", "request")  # of batch files and logs
_ROLES = {"human": "user", "gpt": "assistant", "bot": "assistant", "observation": "tool"}
_ROLES |= {"function_call": "assistant", "model": "assistant", "chatgpt": "assistant"}
_RENAMED = {"max_completion_tokens": "max_tokens", "n_predict": "max_tokens"}
_SETTINGS = set(
    "tools tool_choice parallel_tool_calls response_format json_schema grammar stop max_tokens "  # noqa: SIM905
    "temperature top_k top_p min_p typical_p repeat_penalty presence_penalty frequency_penalty "
    "logit_bias seed chat_template_kwargs reasoning_effort".split()
)
# These say nothing of what is generated.
_LABELS = set(
    "id question_id custom_id domain category conversation conversation_id system model stream "  # noqa: SIM905
    "stream_options user metadata store method url headers timestamp time created response "
    "api_key authorization".split()
)


def prompt_of(row: Any, default_id: str, benchmark: str) -> Prompt:
    if isinstance(row, str):
        row = {"prompt": row}
    if not isinstance(row, dict):
        raise ValueError("a row is text, or an object with `prompt`, `turns` or `messages`")
    fields = _filled(row)
    envelope = next((key for key in _ENVELOPES if isinstance(fields.get(key), dict)), None)
    if envelope and not fields.keys() & set(TEXT_KEYS):
        fields = {k: v for k, v in fields.items() if k in _LABELS} | _filled(fields[envelope])
    # A data set has columns of its own. All that a logged request holds was meant for the server.
    is_request = "messages" in fields and bool(envelope or "model" in fields)
    messages, later_turns = _messages(fields)
    settings = {
        _RENAMED.get(key, key): _setting(key, value)
        for key, value in fields.items()
        if _RENAMED.get(key, key) in _SETTINGS or (is_request and key not in _LABELS)
    }
    try:
        chat = settings | {"messages": messages}
        chat = as_openai(chat) if is_anthropic(chat) else chat
        texts = tuple((message["role"], _text_of(message)) for message in chat["messages"])
    except (KeyError, TypeError, AttributeError) as error:
        raise ValueError(f"a message or a tool is malformed ({error!r})") from error
    is_plain = chat == {"messages": [{"role": role, "content": text} for role, text in texts]}
    if later_turns and not is_plain:
        raise ValueError("`turns` can't have tools or settings. Write each request as `messages`")
    whole = json.dumps(chat, ensure_ascii=False, allow_nan=False)
    whole.encode()  # a lone surrogate can't be sent
    name = next((fields[k] for k in ("id", "question_id", "custom_id") if k in fields), default_id)
    conversation = fields.get("conversation", fields.get("conversation_id", ""))
    return Prompt(
        id=_text(str(name)).strip(),
        messages=texts,
        chat=None if is_plain else whole,
        conversation=str(conversation) if isinstance(conversation, str | int) else "",
        later_turns=tuple(later_turns),
        domain=_text(
            str(fields.get("domain", fields.get("category", ""))).strip() or "general"
        ).lower(),
        benchmark=benchmark,
    )


def _filled(row: dict[str, Any]) -> dict[str, Any]:
    return {key.strip().lower(): value for key, value in row.items() if value not in (None, "", [])}


def _setting(key: str, value: Any) -> Any:
    """In a CSV field, a number or a list is text."""
    is_text = key in ("grammar", "reasoning_effort", "stop", "tool_choice") or key not in _SETTINGS
    if isinstance(value, str) and (not is_text or value.startswith('["')):
        try:
            value = json.loads(value)
        except ValueError as error:
            raise ValueError(f"{key} is {value!r:.40}. Write JSON, with a decimal point") from error
    if _RENAMED.get(key, key) in ("max_tokens", "temperature") and type(value) not in (int, float):
        raise ValueError(f"{key} is a number, not {value!r:.40}")
    return value


def _messages(fields: dict[str, Any]) -> tuple[list[dict[str, Any]], list[str]]:
    """Up to the reply that is to be generated; and the user's later turns."""
    later: list[str] = []
    if "prompt" in fields:
        messages = [_from("user", fields["prompt"])]
    elif "turns" in fields:
        first, *later = (_text(turn) for turn in _as_list(fields["turns"]))
        messages = [_from("user", first)]
    elif "messages" in fields or "conversations" in fields:
        messages = [
            _message(m) for m in _as_list(fields.get("messages") or fields["conversations"])
        ]
    elif "instruction" in fields:
        parts = (_text(fields[key]) for key in ("instruction", "input") if key in fields)
        earlier = (pair for pair in _as_list(fields.get("history", [])) if isinstance(pair, list))
        messages = [_from(*m) for p in earlier for m in zip(("user", "assistant"), p, strict=True)]
        messages.append(_from("user", "\n\n".join(parts)))
    elif "question" in fields:
        messages = [_from("user", fields["question"])]
    else:
        found = ", ".join(fields)
        raise ValueError(f"it needs a `prompt`, `turns` or `messages` (it has {found})")
    # A logged chat ends on the reply, which is what we are here to generate.
    while messages and messages[-1]["role"] == "assistant":
        messages.pop()
    if not messages:
        raise ValueError("`messages` needs a message from the user")
    system = [_from("system", fields["system"])] if "system" in fields else []
    return system + messages, later


def _from(role: str, content: Any) -> dict[str, Any]:
    return {"role": role, "content": _text(content)}


def _message(item: Any) -> dict[str, Any]:
    if not isinstance(item, dict):
        raise ValueError("each of `messages` is an object with `role` and `content`")
    message = {key.strip().lower(): value for key, value in item.items() if value is not None}
    if "from" in message:
        speaker = _text(message["from"]).strip().lower()
        return _from(_ROLES.get(speaker, speaker), message.get("value"))
    role, content = _text(message.get("role")).lower(), message.get("content", "")
    may_be_empty = role in ("assistant", "tool") and isinstance(content, str)
    if not (
        may_be_empty or (isinstance(content, list) and len(content) > 1) or _has_media(content)
    ):
        content = _text(content)
    return message | {"role": role, "content": content}


def _has_media(content: Any) -> bool:
    return isinstance(content, list) and any(
        isinstance(p, dict) and "text" not in p for p in content
    )


def _text_of(message: dict[str, Any]) -> str:
    content = message["content"]
    if isinstance(content, list):
        content = "".join(part.get("text", f"[{part.get('type')}]") for part in content)
    calls = (call["function"] for call in message.get("tool_calls", ()))
    return str(content) + "".join(f"{call['name']}({call['arguments']})" for call in calls)


def _as_list(value: Any) -> list[Any]:
    if isinstance(value, str) and value.startswith(('["', "[{", "[[")):  # a list in a CSV field
        value = json.loads(value)
    return value if isinstance(value, list) else [value]


def _text(value: Any) -> str:
    if isinstance(value, list) and all(isinstance(p, dict) and "text" in p for p in value):
        value = "".join(str(part["text"]) for part in value)
    if not isinstance(value, str) or not value.strip():
        raise ValueError(f"expected text, found {value!r:.40}")
    value.encode()  # a lone surrogate can't be sent
    return value
