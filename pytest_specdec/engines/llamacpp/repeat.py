"""Shell lines that show a fault again, with nothing but llama-server and curl."""

from __future__ import annotations

from pathlib import PurePath
from typing import TYPE_CHECKING, Any

from pytest_specdec.engines.llamacpp.arguments import Arguments
from pytest_specdec.shell import command_line

if TYPE_CHECKING:
    from pytest_specdec.records import RunConfig


def without_pins(config: RunConfig) -> str:
    pinned = Arguments(config.command[: len(config.command) - len(config.extra_args)])
    places = ("-devd", "-ngld", "-td", "-tbd")
    kept = pinned.without(
        lambda f: f != "-m" and (f in places or not pinned.help.is_speculative(f))
    )
    return command_line([*kept, *config.extra_args])


def greedy_request(ids: list[int], max_tokens: int) -> dict[str, Any]:
    return {
        "prompt": ids or "Hello",
        "n_predict": max_tokens,
        "temperature": 0,
        "cache_prompt": False,
        "return_tokens": True,
    }


def how_to_repeat(config: RunConfig, body: str, portable: bool = False) -> str:
    """`portable` leaves this machine's folders out."""
    words = config.command
    if portable:
        files = {file.name for file in (*config.target, *config.draft)}
        named = (
            PurePath(word).name if PurePath(word).name in files else word for word in words[1:]
        )
        words = ["llama-server", *named]
    ask = ["curl", "-s", "--retry", "60", "--retry-connrefused", "-d", body]
    server = command_line([*words, "--port", "8080"])
    return f"{server} &\n{command_line([*ask, 'http://127.0.0.1:8080/completion'])}"
