"""The options that name the user's own server, and the suite that they stand for."""

import os
import re
from collections.abc import Callable
from itertools import pairwise
from pathlib import Path
from typing import Any, TypeVar

import click

from pytest_specdec.keys import HIDDEN, hidden
from pytest_specdec.shell import split_words

_F = TypeVar("_F", bound=Callable[..., Any])
_PROGRAM = re.compile(r"llama-server|^(llama|docker|podman)$")
_KEYS = ("command", "preset", "llama_swap", "model", "url", "baseline_url", "api_key")
_PORT_FROM_POWERSHELL = "cABvAHIAdAA="  # "port" in UTF-16 and base 64, after -encodedCommand


class TakesCommand(click.Command):
    """What follows `--` is the server's command, so none of it is read as our options."""

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        at = args.index("--") if "--" in args else len(args)
        try:
            rest = super().parse_args(ctx, args[:at])
        except click.UsageError as error:
            if any(map(_PROGRAM.search, args[:at])) and at == len(args):
                raise click.UsageError("Put -- before the server's command.", ctx) from error
            raise
        words = args[at + 1 :]
        if _PORT_FROM_POWERSHELL in words:
            raise click.UsageError(
                "PowerShell took {port} for a script. Put the whole word that has it in quotes, "
                'as in "{port}" or "{port}:8080".'
            )
        # One word with spaces is the whole command in quotes.
        is_quoted = len(words) == 1 and not os.path.exists(words[0])  # noqa: PTH110
        try:
            ctx.params["command"] = split_words(words[0]) if is_quoted else words
        except ValueError as error:
            raise click.UsageError("A quote in the command is never closed. Close it.") from error
        return rest

    def collect_usage_pieces(self, ctx: click.Context) -> list[str]:
        return [*super().collect_usage_pieces(ctx), "[-- COMMAND...]"]


def source_options(function: _F) -> _F:
    for option in (
        click.option("--api-key", help="The key of the servers at those URLs [LLAMA_API_KEY]."),
        click.option("--baseline-url", help="The same server without speculation."),
        click.option("--url", help="A server that is already running."),
        click.option("--model", help="The model's name in that file, on a router, or at the URL."),
        click.option("--llama-swap", metavar="FILE", help="llama-swap's configuration."),
        click.option("--preset", metavar="FILE", help="llama-server's presets.ini."),
    ):
        function = option(function)
    return function


def traffic_options(function: _F) -> _F:
    function = click.option(
        "--max-tokens", type=int, help="The longest reply to time [its real length; 256 in a gate]."
    )(function)
    help_text = "A prompt file or set. May be repeated [agent, for your own server]."
    return click.option("--prompts", multiple=True, help=help_text)(function)


def target_from(given: dict[str, Any]) -> dict[str, Any] | None:
    """Takes the source's options out of `given`. None if there are none."""
    target = {key: value for key in _KEYS if (value := given.pop(key))}
    if not target:
        return None
    sources = target.keys() & {"command", "preset", "llama_swap", "url"}
    if len(sources) != 1:
        raise click.UsageError(
            "Give one of: -- COMMAND, --preset FILE --model NAME, "
            "--llama-swap FILE --model NAME, --url URL."
        )
    words = hidden(target.get("command", []))
    named = [
        after
        for flag, after in pairwise(words)
        if flag in ("-m", "--model", "-hf", "--hf-repo", "serve")
        and not after.startswith(("-", HIDDEN))
    ]
    name = target.get("model") or Path(named[-1] if named else "server").name.removesuffix(".gguf")
    return {"name": target_name(name), **target}


def target_name(model: str) -> str:
    return re.sub(r"[^\w.+-]+", "_", re.sub(r"-\d{5}-of-\d{5}$", "", model))[:60] or "server"


def traffic_tables(prompts: tuple[str, ...], max_tokens: int | None) -> dict[str, Any]:
    tables: dict[str, Any] = {} if max_tokens is None else {"decoding": {"max_tokens": max_tokens}}
    return tables | ({"prompts": {"sets": list(prompts)}} if prompts else {})
