"""specdec log and record."""

from pathlib import Path
from typing import Any

import click

from pytest_specdec.cli import common, sources


@click.command(cls=sources.TakesCommand)
@click.argument("file")
@click.option("--baseline", metavar="OTHER", help="A log of the same model without speculation.")
@click.option("--model", help="Only the models with this in their name, of a log with several.")
@sources.running_option
@common.budget_option("How long to measure COMMAND, at most [5m].", default="5m")
@common.option("out", type=Path, help="A folder for log.json.")
def log(
    file: str,
    baseline: str | None,
    model: str | None,
    budget: float,
    out: Path | None,
    **given: Any,
) -> None:
    """What does llama-server's log say? FILE may be - for a pipe, which Ctrl-C ends.

    With --baseline, or the COMMAND that wrote the log, it also gives the time that speculation
    saved. Exits 1 if the server crashed or its drafter stopped.
    """
    from pytest_specdec.jobs.log import PIPE, tell_of_log

    target = sources.target_from(given)
    if baseline and target:
        raise click.UsageError("Give --baseline or your server's command, not both.")
    if file == baseline == PIPE:
        raise click.UsageError("Only one log can come from the pipe. Save the other in a file.")
    raise SystemExit(tell_of_log(file, baseline, model, target, budget, out, click.echo))


@click.command()
@click.option("--upstream", required=True, metavar="URL", help="Your server.")
@click.option(
    "--port",
    type=click.IntRange(1, 65535),
    default=8089,
    help="Where to listen, on loopback [8089].",
)
@click.option(
    "--out",
    type=Path,
    default="traffic.jsonl",
    help="The prompt file. It is added to [traffic.jsonl].",
)
def record(upstream: str, port: int, out: Path) -> None:
    """Pass a client's requests on to your server, and keep them as a prompt file."""
    from pytest_specdec.jobs.recording.proxy import record_traffic

    record_traffic(upstream, port, out, lambda text: click.echo(text, err=True))
