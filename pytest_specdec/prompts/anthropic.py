"""An Anthropic messages request as the OpenAI chat request that a server makes of it."""

import json
import re
from collections.abc import Iterator
from typing import Any

_OWN_BLOCKS = ("tool_use", "tool_result", "thinking", "image")
_CHOICES = {"auto": "auto", "any": "required", "tool": "required", "none": "none"}
# Claude Code changes these five characters with each request, which would stop a prompt cache.
_STAMP = re.compile(r"\A(x-anthropic-billing-header:[^\n]*?cch=)\w{5};")


def is_anthropic(request: dict[str, Any]) -> bool:
    contents = (message.get("content") for message in request["messages"])
    blocks = (block for content in contents if isinstance(content, list) for block in content)
    return (
        "stop_sequences" in request
        or any("input_schema" in tool for tool in request.get("tools", ()))
        or any(isinstance(block, dict) and block.get("type") in _OWN_BLOCKS for block in blocks)
    )


def has_stamp(system: str) -> bool:
    return without_stamp(system) != system


def without_stamp(system: str) -> str:
    """As the messages route reads it."""
    return _STAMP.sub(r"\1fffff;", system)


def as_openai(request: dict[str, Any], compact: bool = False) -> dict[str, Any]:
    """`compact` writes a call's arguments as the route does. Older logs keep their digests."""
    chat = dict(request)
    chat["messages"] = [own for m in request["messages"] for own in _messages(m, compact)]
    if "tools" in chat:
        chat["tools"] = [{"type": "function", "function": _function(t)} for t in chat["tools"]]
    if isinstance(chat.get("tool_choice"), dict):
        chat["tool_choice"] = _CHOICES[chat["tool_choice"]["type"]]
    if "stop_sequences" in chat:
        chat["stop"] = chat.pop("stop_sequences")
    if isinstance(chat.get("thinking"), dict) and chat["thinking"].get("budget_tokens"):
        chat["thinking_budget_tokens"] = chat.pop("thinking")["budget_tokens"]
    return chat


def _function(tool: dict[str, Any]) -> dict[str, Any]:
    return {
        "name": tool["name"],
        "description": tool.get("description", ""),
        "parameters": tool.get("input_schema", {}),
    }


def _arguments(call: dict[str, Any], compact: bool) -> str:
    separators = (",", ":") if compact else None
    return json.dumps(call.get("input", {}), separators=separators, ensure_ascii=not compact)


def _messages(message: dict[str, Any], compact: bool) -> Iterator[dict[str, Any]]:
    if not isinstance(blocks := message["content"], list):
        yield message
        return
    own: dict[str, Any] = {"role": message["role"], "content": []}
    results = []
    for block in blocks:
        if block["type"] == "tool_use":
            function = {"name": block["name"], "arguments": _arguments(block, compact)}
            call = {"id": block["id"], "type": "function", "function": function}
            own.setdefault("tool_calls", []).append(call)
        elif block["type"] == "tool_result":
            result = _result(block.get("content") or "")
            results.append(
                {"role": "tool", "tool_call_id": block["tool_use_id"], "content": result}
            )
        elif block["type"] == "thinking":
            own["reasoning_content"] = own.get("reasoning_content", "") + block["thinking"]
        elif block["type"] in ("image", "text"):
            own["content"].append(_part(block))
    if own["content"] or own.keys() - {"role", "content"}:
        yield own | {"content": own["content"] or ""}
    yield from results


def _result(content: str | list[dict[str, Any]]) -> str | list[dict[str, Any]]:
    """A tool's result is one text, unless it has an image."""
    if isinstance(content, str):
        return content
    if any(block.get("type") == "image" for block in content):
        return [_part(block) for block in content if block.get("type") in ("image", "text")]
    return "".join(block.get("text", "") for block in content)


def _part(block: dict[str, Any]) -> dict[str, Any]:
    if block["type"] == "text":
        return {"type": "text", "text": block["text"]}
    source = block["source"]
    url = source.get("url") or f"data:{source['media_type']};base64,{source['data']}"
    return {"type": "image_url", "image_url": {"url": url}}
