"""specdec versus."""

from itertools import groupby
from pathlib import Path
from typing import Any

import click

from pytest_specdec.cli import common, sources
from pytest_specdec.errors import INTERRUPTED
from pytest_specdec.machine.running_servers import is_of_no_engine
from pytest_specdec.registry import ANY_SERVER
from pytest_specdec.suite import Suite, parse_suite

_HOW = (
    "Give two commands, each after its own --: specdec versus -- COMMAND -- COMMAND\n"
    "With --running, your server is the first. Put a command in quotes if it has a -- of its own."
)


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
    from pytest_specdec.jobs.job import open_job
    from pytest_specdec.jobs.options import Options
    from pytest_specdec.jobs.publish import conclude_run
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
    status = 0
    with open_job(first, options) as job:
        try:
            measure_versus(job, second)
        except KeyboardInterrupt:
            status = INTERRUPTED
        job.screen.status("specdec: writing the report")
        summary, text = conclude_run(first, options)
    if not summary or any(cell.entry.state == "unfinished" for cell in summary.cells):
        click.echo(common.NOTHING_KNOWN, err=True)
        raise SystemExit(INTERRUPTED)
    click.echo(text)
    raise SystemExit(summary.outcome.exit_status() or status)


def _suite(name: str, source: dict[str, Any], model: str | None, tables: dict[str, Any]) -> Suite:
    target = (sources.target_from(source | {"model": model}) or {}) | {"name": name}
    engine = {"engine": ANY_SERVER} if is_of_no_engine(target["command"]) else {}
    data = {"name": "two commands", "target": target, **engine, **tables}
    return parse_suite(data, Path.cwd(), f"the {name} command")
