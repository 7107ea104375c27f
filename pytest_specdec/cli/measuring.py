"""specdec check, tune and versus."""

import re
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from itertools import groupby
from pathlib import Path
from typing import Any

import click

from pytest_specdec.cli import common, sources
from pytest_specdec.errors import NOTHING_MEASURED, SpecdecError
from pytest_specdec.machine.running_servers import is_of_no_engine
from pytest_specdec.registry import ANY_SERVER
from pytest_specdec.shell import folder_name
from pytest_specdec.suite import Suite, parse_suite

_BUDGET_S = 300
_HOW = (
    "Give two commands, each after its own --: specdec versus -- COMMAND -- COMMAND\n"
    "With --running, your server is the first. Put a command in quotes if it has a -- of its own."
)


@click.command(cls=sources.TakesCommand)
@sources.source_options
@sources.traffic_options
@common.budget_option("How long to measure [5m for each model, and 3m with --health].")
@click.option(
    "--depth",
    type=click.IntRange(16),
    help="The longest context to measure, in tokens [the traffic's, or else the command's].",
)
@click.option(
    "--users", type=click.IntRange(1, 256), help="The most requests at once [the command's -np]."
)
@click.option("--health", is_flag=True, help="Hunt for faults of state, in place of timing.")
@click.option(
    "--servers",
    type=click.Choice(["auto", "together", "swap"]),
    default="auto",
    help="Whether both servers stay loaded [auto, by the free memory].",
)
@common.option("server", help="A preset's program, or a build to run the command with.")
@common.option("fresh", is_flag=True, help="Measure again, keeping the earlier data.")
@common.seed_option
@common.out_option
def check(
    prompts: tuple[str, ...],
    max_tokens: int | None,
    budget: float | None,
    health: bool,
    servers: str,
    seed: int | None,
    out: Path | None,
    **given: Any,
) -> None:
    """Is speculation helping your server, and is its output unharmed?

    It runs COMMAND as typed, and the same without speculation. Exits 1 if the output is lossy,
    a server breaks down, or the speculation that it asks for doesn't run.
    """
    from pytest_specdec.jobs.job import Options
    from pytest_specdec.jobs.publish import measure_and_conclude
    from pytest_specdec.jobs.selected_cells import measure_all
    from pytest_specdec.suite import cells_of

    if not (target := sources.target_from(given)):
        raise click.UsageError(
            "Give your server, with `specdec check --running` or `specdec check -- COMMAND`."
        )
    measure = {"servers": servers, "resync_every": 1}
    tables = sources.traffic_tables(prompts, max_tokens) | {"measure": measure}
    options = Options(asked=common.asked(), detail=common.is_verbose(), **given)
    suite = common.with_seed(sources.suite_of(target, tables, options), seed)
    options = replace(
        options,
        out=out or Path("reports") / f"check-{folder_name(suite.name)}",
        budget=budget or (None if health else _BUDGET_S * len(suite.target)),
    )
    cells = cells_of(suite, "health" if health else "final")
    summary, text, status = measure_and_conclude(suite, options, partial(measure_all, cells))
    if summary and status == NOTHING_MEASURED and len(suite.target) == 1:
        baseline, own = summary.cells
        raise SpecdecError(
            "\n".join([f"Your server can't be measured: {baseline.reason}", *map(str, own.faults)])
        )
    click.echo(text)
    raise SystemExit(status)


def _size(text: str) -> float:
    match = re.fullmatch(r"(\d+(?:\.\d+)?) ?([mg]?)(i?)b?", text.strip().lower())
    if not match:
        raise ValueError(f"{text!r} is not a size: write 16GB or 512MiB")
    return float(match[1]) * (1024 if match[3] else 1000) ** (2 if match[2] == "m" else 3)


def _listed(kind: Callable[[str], Any]) -> Callable[[str], list[Any]]:
    return lambda text: [kind(part) for part in text.split(",")]


@click.command(cls=sources.TakesCommand)
@sources.source_options
@common.suite_option
@click.option("--target", help="A GGUF file or hf: reference, in place of a suite.")
@click.option("--draft", "drafts", multiple=True, help="A drafter's file. May be repeated.")
@sources.traffic_options
@common.budget_option("How long to measure [10m].", default="10m")
@click.option("--memory", type=_size, metavar="SIZE", help="Leave out settings that need more.")
@click.option("--k", "ks", type=_listed(int), metavar="1,2,3", help="The draft lengths to try.")
@click.option("--p-min", type=_listed(float), metavar="0,0.75", help="The p-min values to try.")
@click.option("--ctx", type=int, help="The context size.")
@click.option(
    "--users",
    type=click.IntRange(1, 256),
    help="On vLLM, also find k for up to so many users [the command's --max-num-seqs].",
)
@common.server_option
@common.out_option
@common.data_option
@common.cells_option
def tune(
    suite: str | None,
    target: str | None,
    drafts: tuple[str, ...],
    prompts: tuple[str, ...],
    budget: float,
    memory: float | None,
    ks: list[int] | None,
    p_min: list[float] | None,
    max_tokens: int | None,
    ctx: int | None,
    users: int | None,
    words: tuple[str, ...],
    out: Path | None,
    **given: Any,
) -> None:
    """Look for a faster drafter, k, p-min or chain than your server has, and give it back."""
    from pytest_specdec.jobs.job import Options
    from pytest_specdec.jobs.tuning.grid import drafters_of_files, suite_of_files, with_grid
    from pytest_specdec.jobs.tuning.run import run_tune

    own, here = sources.target_from(given), Path.cwd()
    if sum(map(bool, (suite, target, own))) > 1 or (drafts and not (target or own)):
        raise click.UsageError(
            "Give your server, or --suite, or --target. --draft adds to the first or the last."
        )
    if own:
        drafters = {"drafter": drafters_of_files(drafts, here, own.get("command", ()))}
        base = parse_suite({"name": own["name"], "target": own | drafters}, here, "tune")
    elif target:
        base = parse_suite(suite_of_files(target, drafts, here), here, "tune")
    else:
        base = common.named_suite(suite)
    if any(one.url for one in base.target):
        raise click.UsageError(
            "tune restarts the server with other flags, so it needs its command, and not a URL."
        )
    decoding = {key: value for key, value in (("max_tokens", max_tokens), ("ctx", ctx)) if value}
    sets = [str(here / name) if (here / name).exists() else name for name in prompts]
    changes = {"decoding": decoding} | ({"prompts": {"sets": sets}} if sets else {})
    settings = with_grid(base, ks or (), p_min or (), changes)
    out = out or Path("reports") / ("tune" if target else f"{folder_name(settings.name)}-tune")
    options = Options(
        out=out,
        asked=common.asked(),
        detail=common.is_verbose(),
        budget=budget,
        users=users,
        **given,
    )
    raise SystemExit(run_tune(settings, options, words, ks or (), p_min or (), memory, click.echo))


class TakesTwoCommands(click.Command):
    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        at = args.index("--") if "--" in args else len(args)
        rest = super().parse_args(ctx, args[:at])
        parts = groupby(args[at:], lambda word: word == "--")
        commands = [
            sources.command_in(list(words)) for is_separator, words in parts if not is_separator
        ]
        if rest or len(commands) + bool(ctx.params["running"]) != 2 or not all(commands):
            raise click.UsageError(_HOW, ctx)
        ctx.params["commands"] = commands
        return rest

    def collect_usage_pieces(self, ctx: click.Context) -> list[str]:
        return [*super().collect_usage_pieces(ctx), "-- COMMAND... -- COMMAND..."]


@click.command(cls=TakesTwoCommands, context_settings={"allow_extra_args": True})
@click.option("--model", help="The model to measure, where a command starts a router.")
@sources.running_option
@sources.traffic_options
@common.budget_option("How long to measure [5m].", default="5m")
@click.option(
    "--depth",
    type=click.IntRange(16),
    help="The longest context to measure, in tokens [the traffic's, or else the shorter context].",
)
@click.option(
    "--users", type=click.IntRange(1, 256), help="The most requests at once [the first command's]."
)
@click.option(
    "--servers",
    type=click.Choice(["auto", "together", "swap"]),
    default="auto",
    help="Whether both servers stay loaded [auto, by the free memory].",
)
@common.out_option
def versus(
    commands: list[list[str]],
    running: str | None,
    model: str | None,
    prompts: tuple[str, ...],
    max_tokens: int | None,
    servers: str,
    out: Path | None,
    **given: Any,
) -> None:
    """Is this flag, quant or fork better? Compare two commands' time, memory and output.

    Each runs as typed. Exits 1 if a server breaks down, and 4 if one can't be measured.
    """
    from pytest_specdec.jobs.job import Options
    from pytest_specdec.jobs.publish import measure_and_conclude
    from pytest_specdec.jobs.versus import measure_versus

    # A shared core would hide what the two commands' threads do differently.
    measure = {"servers": servers, "resync_every": 1, "timing": "replies"}
    tables = sources.traffic_tables(prompts, max_tokens) | {"measure": measure}
    first = _suite(
        "first", {"running": running} if running else {"command": commands[0]}, model, tables
    )
    second = _suite("second", {"command": commands[-1]}, model, tables)
    out = out or Path("reports", "versus")
    options = Options(out=out, asked=common.asked(), detail=common.is_verbose(), **given)
    _, text, status = measure_and_conclude(first, options, partial(measure_versus, second))
    click.echo(text)
    raise SystemExit(status)


def _suite(name: str, source: dict[str, Any], model: str | None, tables: dict[str, Any]) -> Suite:
    target = (sources.target_from(source | {"model": model}) or {}) | {"name": name}
    engine = {"engine": ANY_SERVER} if is_of_no_engine(target["command"]) else {}
    data = {"name": "two commands", "target": target, **engine, **tables}
    return parse_suite(data, Path.cwd(), f"the {name} command")
