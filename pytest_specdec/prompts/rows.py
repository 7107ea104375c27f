"""One row of a prompt file, in whichever form, as a prompt. A bad row raises ValueError."""

import json
import math
import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from pytest_specdec.prompts.anthropic import as_openai, is_anthropic, without_stamp
from pytest_specdec.prompts.prompt import Prompt, in_pieces
from pytest_specdec.prompts.recorded import CHAT, COMPLETIONS, MESSAGES, RESPONSES, take_recorded
from pytest_specdec.prompts.responses import responses_as_chat

TEXT_KEYS = ("prompt", "turns", "messages", "conversations", "instruction", "question")
ID_KEYS = ("id", "question_id", "custom_id")
_MAX_ROW_BYTES = 32 * 2**20
_ENVELOPES = ("body", "request")  # of batch files and logs
_ROLES = {"human": "user", "gpt": "assistant", "bot": "assistant", "observation": "tool"}
_ROLES |= {"function_call": "assistant", "model": "assistant", "chatgpt": "assistant"}
_RENAMED = {"max_completion_tokens": "max_tokens", "n_predict": "max_tokens"}
_SETTINGS = set(
    "tools tool_choice parallel_tool_calls response_format json_schema grammar stop max_tokens "  # noqa: SIM905
    "temperature top_k top_p min_p typical_p repeat_penalty presence_penalty frequency_penalty "
    "repetition_penalty logit_bias seed chat_template_kwargs reasoning_effort".split()
)
# These say nothing of what is generated.
_LABELS = set(
    "id question_id custom_id domain category conversation conversation_id system model stream "  # noqa: SIM905
    "stream_options user metadata store method url headers timestamp time created response "
    "api_key authorization".split()
)
COLUMNS = sorted({*TEXT_KEYS, *_ENVELOPES, *_RENAMED, *_SETTINGS, *_LABELS, "input", "history"})
_BY_LETTERS = {name.replace("_", ""): name for name in COLUMNS}


def column_name(heading: str) -> str:
    """`Max Tokens`, `max-tokens` and `maxTokens` are all `max_tokens`."""
    name = heading.strip().lower()
    return _BY_LETTERS.get(re.sub(r"[\s_-]", "", name), name)


def prompt_of(row: Any, default_id: str, benchmark: str) -> Prompt:
    if isinstance(row, str):
        row = {"prompt": row}
    if not isinstance(row, dict):
        raise ValueError("a row is text, or an object with `prompt`, `turns` or `messages`")
    fields = _filled(row)
    empty = [key for key in map(column_name, row) if key in TEXT_KEYS]
    if empty and not fields.keys() & {*TEXT_KEYS, *_ENVELOPES, "input"}:
        raise ValueError(f"its `{empty[0]}` is empty. Fill it in, or take the row out")
    recorded = take_recorded(fields)
    envelope = next((key for key in _ENVELOPES if isinstance(fields.get(key), dict)), None)
    if envelope and not fields.keys() & set(TEXT_KEYS):
        fields = {k: v for k, v in fields.items() if k in _LABELS} | _filled(fields[envelope])
    route = recorded.route or (RESPONSES if _is_responses(fields, envelope) else CHAT)
    sent = _as_sent(fields) if route else ()
    fields = _with_messages(fields, route)
    messages, later_turns = _messages(
        fields, is_as_sent=bool(recorded.arrived or route or envelope)
    )
    # A data set has columns of its own. All that a logged request holds was meant for the server.
    is_request = "messages" in fields and bool(route or envelope or "model" in fields)
    chat, texts = _chat(_settings(fields, is_request) | {"messages": messages}, route)
    is_plain = chat == {"messages": [{"role": role, "content": text} for role, text in texts]}
    if later_turns and not is_plain:
        raise ValueError("`turns` can't have tools or settings. Write each request as `messages`")
    whole = json.dumps(chat, ensure_ascii=False, allow_nan=False).encode()
    if len(whole) > _MAX_ROW_BYTES:
        raise ValueError("it is over the limit of 32 MiB for a row. Take it out")
    conversation = fields.get("conversation", fields.get("conversation_id", ""))
    return Prompt(
        id=_label(fields, *ID_KEYS) or default_id,
        messages=texts,
        chat=None if is_plain and not route else in_pieces(whole),
        route=route,
        sent=sent,
        model=str(fields.get("model", "")),
        reply_tokens=recorded.reply_tokens,
        span=recorded.span,
        counts=recorded.counts,
        conversation=str(conversation) if isinstance(conversation, str | int) else "",
        later_turns=tuple(later_turns),
        domain=_label(fields, "domain", "category").lower() or "general",
        benchmark=benchmark,
    )


def _is_responses(fields: dict[str, Any], envelope: str | None) -> bool:
    is_request = bool(envelope or "model" in fields)
    return is_request and "input" in fields and not fields.keys() & set(TEXT_KEYS)


def _as_sent(fields: dict[str, Any]) -> tuple[bytes, ...]:
    body = {key: value for key, value in fields.items() if key not in _LABELS or key == "system"}
    return in_pieces(json.dumps(body, ensure_ascii=False, allow_nan=False).encode())


def _with_messages(fields: dict[str, Any], route: str) -> dict[str, Any]:
    """The row, with its text as the route reads it."""
    with _well_formed():
        if route == RESPONSES:
            return responses_as_chat(fields)
    if route == COMPLETIONS:
        settings = {key: value for key, value in fields.items() if key != "prompt"}
        return settings | {"messages": [_from("user", _one_text(fields.get("prompt")))]}
    if route == MESSAGES and "system" in fields:
        return fields | {"system": without_stamp(_text(fields["system"]))}
    return fields


def _one_text(prompt: Any) -> str:
    match prompt:
        case str(text) | [str(text)]:
            return text
    raise ValueError("its `prompt` is not one text. Send one in each request, and no token ids")


@contextmanager
def _well_formed() -> Iterator[None]:
    try:
        yield
    except (KeyError, TypeError, AttributeError) as error:
        raise ValueError(f"a message or a tool is malformed ({error!r})") from error


def _filled(row: dict[str, Any]) -> dict[str, Any]:
    fields: dict[str, Any] = {}
    for heading, value in row.items():
        name = column_name(heading)
        if value in (None, "", []):
            continue
        if name in fields and fields[name] != value:
            raise ValueError(f"it has two values for `{name}`. Take one out")
        fields[name] = value
    return fields


def _label(fields: dict[str, Any], *keys: str) -> str:
    """The first of those columns that is there. A number will do as a name."""
    value = next((fields[key] for key in keys if key in fields), "")
    if isinstance(value, list | dict) or (isinstance(value, float) and math.isnan(value)):
        raise ValueError(f"expected text as its {keys[0]}, found {value!r:.40}")
    return _text(str(value)).strip()


def _settings(fields: dict[str, Any], is_request: bool) -> dict[str, Any]:
    renamed = ((_RENAMED.get(key, key), value) for key, value in fields.items())
    return {
        key: _setting(key, value)
        for key, value in renamed
        if key in _SETTINGS or (is_request and key not in _LABELS)
    }


def _setting(key: str, value: Any) -> Any:
    """In a CSV field, a number or a list is text."""
    is_text = key in ("grammar", "reasoning_effort", "stop", "tool_choice") or key not in _SETTINGS
    if isinstance(value, str) and (not is_text or value.startswith('["')):
        value = _from_spreadsheet(key, value)
    is_number = type(value) is int or (type(value) is float and math.isfinite(value))
    if key in ("max_tokens", "temperature") and not is_number:
        raise ValueError(f"{key} is a number, not {value!r:.40}. Write one, or leave it out")
    if key == "max_tokens" and value % 1:
        raise ValueError(f"max_tokens is a whole number, not {value}. Write one, or leave it out")
    if key in ("grammar", "stop"):
        for text in value if isinstance(value, list) else [value]:
            _text(text)
    return value


def _from_spreadsheet(key: str, text: str) -> Any:
    """JSON, but also TRUE and 0,5. Only in a count does 1.200 or 1,200 mean one thing."""
    if key == "max_tokens" and re.fullmatch(r"[1-9]\d{0,2}([.,'\s]\d{3})+", text):
        return int(re.sub(r"\D", "", text))
    plain = text.lower() if text.isalpha() else re.sub(r"^(-?\d+),(\d\d?)$", r"\1.\2", text)
    try:
        return json.loads(plain)
    except ValueError as error:
        raise ValueError(f"{key} is {text!r:.40}. Write it as JSON, say 1200 or 0.5") from error


def _chat(
    request: dict[str, Any], route: str
) -> tuple[dict[str, Any], tuple[tuple[str, str], ...]]:
    """The request in OpenAI's form, and the role and text of each message."""
    with _well_formed():
        converts = route == MESSAGES or (route == CHAT and is_anthropic(request))
        chat = as_openai(request, compact=route == MESSAGES) if converts else request
        texts = tuple((message["role"], _text_of(message)) for message in chat["messages"])
    if not any(text.strip() for role, text in texts if role not in ("system", "developer")):
        raise ValueError("expected text from the user, and found none")
    return chat, texts


def _messages(fields: dict[str, Any], is_as_sent: bool) -> tuple[list[dict[str, Any]], list[str]]:
    """Up to the reply that is to be generated; and the user's later turns."""
    later: list[str] = []
    if "prompt" in fields:
        messages = [_from("user", fields["prompt"])]
    elif "turns" in fields:
        first, *later = map(_turn, _as_list(fields["turns"]))
        messages = [_from("user", first)]
    elif "messages" in fields or "conversations" in fields:
        messages = [
            _message(m) for m in _as_list(fields.get("messages") or fields["conversations"])
        ]
    elif "instruction" in fields:
        parts = (_text(fields[key]) for key in ("instruction", "input") if key in fields)
        messages = [m for pair in _as_list(fields.get("history", [])) for m in _exchange(pair)]
        messages.append(_from("user", "\n\n".join(parts)))
    elif "question" in fields:
        messages = [_from("user", fields["question"])]
    else:
        found = ", ".join(fields)
        raise ValueError(f"it needs a `prompt`, `turns` or `messages` (it has {found})")
    # A logged chat ends on the reply that we are here to generate. A request's is to be continued.
    while messages and messages[-1]["role"] == "assistant" and not is_as_sent:
        messages.pop()
    if not messages:
        raise ValueError("`messages` needs a message from the user")
    system = [_from("system", fields["system"])] if "system" in fields else []
    return system + messages, later


def _turn(value: Any) -> str:
    if not (text := _text(value)).strip():
        raise ValueError("expected text in each of `turns`, and one is empty")
    return text


def _exchange(pair: Any) -> list[dict[str, Any]]:
    if not (isinstance(pair, list) and len(pair) == 2):
        raise ValueError(f"each of `history` is a question and its answer, not {pair!r:.40}")
    return [_from("user", pair[0]), _from("assistant", pair[1])]


def _from(role: str, content: Any) -> dict[str, Any]:
    return {"role": role, "content": _text(content)}


def _message(item: Any) -> dict[str, Any]:
    if not isinstance(item, dict):
        raise ValueError("each of `messages` is an object with `role` and `content`")
    message = {key.strip().lower(): value for key, value in item.items() if value is not None}
    if "from" in message:
        speaker = _role(message["from"])
        return _from(_ROLES.get(speaker, speaker), message.get("value"))
    role = _role(message.get("role"))
    # Clients leave out the content of a tool call, or of a system message that they don't use.
    content = message.get("content", None if role == "user" else "")
    if not ((isinstance(content, list) and len(content) > 1) or _has_media(content)):
        content = _text(content)
    return message | {"role": role, "content": content}


def _role(value: Any) -> str:
    role = _text(value).strip().lower()
    if not re.fullmatch(r"[a-z][a-z0-9_ -]*", role):
        raise ValueError(f"{value!r:.40} is no role. Write user, assistant, system or tool")
    return role


def _has_media(content: Any) -> bool:
    return isinstance(content, list) and any(
        isinstance(p, dict) and "text" not in p for p in content
    )


def _text_of(message: dict[str, Any]) -> str:
    content = message["content"]
    if isinstance(content, list):
        content = "".join(map(_part_text, content))
    calls = (call["function"] for call in message.get("tool_calls", ()))
    return _text(content) + "".join(map(_call_text, calls))


def _part_text(part: dict[str, Any]) -> str:
    is_text = "text" in part or part["type"] == "text"
    return _text(part.get("text")) if is_text else f"[{_text(part['type'])}]"


def _call_text(call: dict[str, Any]) -> str:
    arguments = call["arguments"]
    return (
        f"{_text(call['name'])}({arguments if isinstance(arguments, dict) else _text(arguments)})"
    )


def _as_list(value: Any) -> list[Any]:
    if isinstance(value, str) and value.startswith(
        ('["', "[{", "[[", "[]")
    ):  # a list in a CSV field
        value = json.loads(value)
    return value if isinstance(value, list) else [value]


def _text(value: Any) -> str:
    if isinstance(value, list) and all(isinstance(p, dict) and "text" in p for p in value):
        value = "".join(_text(part["text"]) for part in value)
    if not isinstance(value, str):
        raise ValueError(f"expected text, found {value!r:.40}. Mend the row, or take it out")
    value.encode()  # a lone surrogate can't be sent
    return value
