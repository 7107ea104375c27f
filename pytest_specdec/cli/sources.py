"""The options that name the user's own server, and the suite that they stand for."""

import os
import re
from collections.abc import Callable
from itertools import pairwise
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

import click

from pytest_specdec.known import RUNNER
from pytest_specdec.machine.running_command import running_command
from pytest_specdec.machine.running_servers import names_any_server
from pytest_specdec.masking import hidden, model_named_in
from pytest_specdec.screen import Terminal
from pytest_specdec.shell import command_line, slug, split_words
from pytest_specdec.suite import Suite, parse_suite

if TYPE_CHECKING:
    from pytest_specdec.jobs.job import Options

_F = TypeVar("_F", bound=Callable[..., Any])
_NAMING_A_PROGRAM = ("--server", "--against", "--baseline-command")
_SOURCES = ("command", "running", "preset", "llama_swap", "url")
_DETAILS = ("model", "baseline_command", "baseline_url", "api_key")
THE_ONLY_ONE = "only"  # --running without a value
_PORT_FROM_POWERSHELL = "cABvAHIAdAA="  # "port" in UTF-16 and base 64, after -encodedCommand


class TakesCommand(click.Command):
    """What follows `--` is the server's command, so none of it is read as our options."""

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        at = args.index("--") if "--" in args else len(args)
        try:
            rest = super().parse_args(ctx, args[:at])
        except click.UsageError as error:
            loose = (word for flag, word in pairwise(["", *args]) if flag not in _NAMING_A_PROGRAM)
            if at == len(args) and any(names_any_server(w) or RUNNER.is_named(w) for w in loose):
                raise click.UsageError("Put -- before the server's command.", ctx) from error
            raise
        ctx.params["command"] = command_in(args[at + 1 :])
        return rest

    def collect_usage_pieces(self, ctx: click.Context) -> list[str]:
        return [*super().collect_usage_pieces(ctx), "[-- COMMAND...]"]


def command_in(words: list[str]) -> list[str]:
    """One word with spaces is the whole command in quotes."""
    if _PORT_FROM_POWERSHELL in words:
        raise click.UsageError(
            "PowerShell took {port} for a script. Put the whole word that has it in quotes, "
            'as in "{port}" or "{port}:8080".'
        )
    is_quoted = len(words) == 1 and not os.path.exists(words[0])  # noqa: PTH110
    try:
        return split_words(words[0]) if is_quoted else words
    except ValueError as error:
        raise click.UsageError("A quote in the command is never closed. Close it.") from error


running_option = click.option(
    "--running",
    is_flag=False,
    flag_value=THE_ONLY_ONE,
    metavar="[PID]",
    help="Take the command from the server that is running.",
)


def source_options(function: _F) -> _F:
    for option in (
        click.option("--api-key", help="The key of the servers at those URLs [LLAMA_API_KEY]."),
        click.option("--baseline-url", help="The same server without speculation."),
        click.option("--url", help="A server that is already running."),
        click.option("--model", help="The model's name in that file, on a router, or at the URL."),
        click.option("--llama-swap", metavar="FILE", help="llama-swap's configuration."),
        click.option("--preset", metavar="FILE", help="llama-server's presets.ini."),
        click.option(
            "--baseline-command",
            metavar="COMMAND",
            callback=lambda _, __, line: line and command_in([line]),
            help="The same without speculation, for a server whose flags we don't know.",
        ),
        running_option,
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
    target = {key: value for key in (*_SOURCES, *_DETAILS) if (value := given.pop(key, None))}
    if not target:
        return None
    if len(target.keys() & set(_SOURCES)) != 1:
        raise click.UsageError(
            "Give one of: --running, -- COMMAND, --preset FILE, --llama-swap FILE, --url URL."
        )
    if "running" in target:
        target |= _as_it_runs(target.pop("running"))
    named = model_named_in(target.get("command", []))
    name = target.get("model") or Path(named or "server").name.removesuffix(".gguf")
    return {"name": target_name(name), **target}


def _as_it_runs(wanted: str) -> dict[str, Any]:
    found = running_command("" if wanted == THE_ONLY_ONE else wanted)
    for text in [f"your server runs as: {command_line(hidden(found.words))}", *found.cautions]:
        Terminal().say(f"specdec: {text}")
    variables = found.environment and list(found.environment.items())
    told = {"command": found.words, "folder": found.folder, "environment": variables}
    return {key: value for key, value in (told | {"pid": found.pid}).items() if value is not None}


def suite_of(target: dict[str, Any], tables: dict[str, Any], options: "Options") -> Suite:
    """For a file of models with none named, all that can run."""
    from pytest_specdec.jobs.every_model import models_in

    data = {"name": target["name"], "target": target, **tables}
    file: dict[str, str] = {key: target[key] for key in ("preset", "llama_swap") if key in target}
    if file and "model" not in target:
        models, refusals = models_in(file, options)
        (path,) = file.values()
        data["name"] = slug(Path(path).name)
        data["target"] = [{"name": name[-80:], "model": name, **file} for name in models]
        if refusals:
            data["note"] = " ".join(f"{name} was left out. {why}" for name, why in refusals.items())
    return parse_suite(data, Path.cwd(), options.asked.verb)


def target_name(model: str) -> str:
    return re.sub(r"[^\w.+-]+", "_", re.sub(r"-\d{5}-of-\d{5}$", "", model))[:60] or "server"


def traffic_tables(prompts: tuple[str, ...], max_tokens: int | None) -> dict[str, Any]:
    tables: dict[str, Any] = {} if max_tokens is None else {"decoding": {"max_tokens": max_tokens}}
    return tables | ({"prompts": {"sets": list(prompts)}} if prompts else {})
