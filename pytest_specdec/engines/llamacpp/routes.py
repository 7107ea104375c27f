"""What the routes that take a whole request need, and what is said when one can't be used.

Only recent builds give token ids on any of them. Even there, /v1/responses gives none, and
/v1/messages also gives no timings and drops the seed. The server turns both into a chat request,
so the chat route can stand in for them.
"""

from typing import Any

from pytest_specdec.prompts.routes import COMPLETIONS, MESSAGES, RESPONSES
from pytest_specdec.records import Finding
from pytest_specdec.records.replies import received_parts

CHAT = "/v1/chat/completions"
COUNTS_TOKENS = {MESSAGES: f"{MESSAGES}/count_tokens", RESPONSES: f"{RESPONSES}/input_tokens"}
_WITH_IDS = {"stream": False, "verbose": True, "return_tokens": True}
_LIMITS = ("n_predict", "max_completion_tokens", "max_output_tokens")  # these beat max_tokens


def with_ids(body: dict[str, Any], max_tokens: int) -> dict[str, Any]:
    """Not streamed, since only then do these routes give token ids."""
    kept = {key: value for key, value in body.items() if key not in _LIMITS}
    return kept | _WITH_IDS | {"max_tokens": max_tokens}


def in_full(answer: dict[str, Any], needs_ids: bool) -> dict[str, Any]:
    """An answer as /completion would give it. An older build's chat route has only the text."""
    if needs_ids or "__verbose" in answer:
        return dict(answer["__verbose"])
    text = answer["choices"][0]["message"].get("content") or ""
    return {"timings": answer["timings"], "tokens": [], "content": text}


def hello(route: str) -> dict[str, Any]:
    """The smallest request, to see what a route gives back."""
    bodies: dict[str, dict[str, Any]] = {COMPLETIONS: {"prompt": "Hi"}, RESPONSES: {"input": "Hi"}}
    return with_ids(bodies.get(route, {"messages": [{"role": "user", "content": "Hi"}]}), 1)


def detour(route: str) -> Finding:
    return Finding(
        "other-route",
        f"This build's {route} gives no token ids, so the same prompts went by another route. "
        "A fault in that route alone would not show.",
    )


def received_in(answer: dict[str, Any]) -> dict[str, str]:
    """Empty for a route that has no choices."""
    for choice in answer.get("choices") or ():
        message = choice.get("message") or {"content": choice.get("text")}
        functions = (call.get("function") or {} for call in message.get("tool_calls") or ())
        return received_parts(
            message.get("content") or "",
            message.get("reasoning_content") or "",
            [(own.get("name") or "", str(own.get("arguments") or "")) for own in functions],
            choice.get("finish_reason") or "",
        )
    return {}
