"""specdec check."""

from dataclasses import replace
from pathlib import Path
from typing import Any

import click

from pytest_specdec.cli import common, sources
from pytest_specdec.errors import INTERRUPTED, SpecdecError
from pytest_specdec.shell import folder_name

_BUDGET_S = 300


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
    from pytest_specdec.analysis.outcomes import Outcome
    from pytest_specdec.jobs.job import open_job
    from pytest_specdec.jobs.options import Options
    from pytest_specdec.jobs.publish import conclude_run
    from pytest_specdec.jobs.session import Session
    from pytest_specdec.suite import cells_of

    if not (target := sources.target_from(given)):
        raise click.UsageError(
            "Give your server: specdec check --running, or specdec check -- COMMAND"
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
    cells, interrupted = cells_of(suite, "health" if health else "final"), False
    with open_job(suite, options) as job:
        session = Session(job, cells)
        session.prepare(announce=False)
        try:
            for cell in cells:
                session.result(cell)
        except KeyboardInterrupt:
            interrupted = True
        job.screen.status("specdec: writing the report")
        summary, text = conclude_run(suite, options)
    if not summary or all(result.entry.state == "unfinished" for result in summary.cells):
        click.echo(common.NOTHING_KNOWN, err=True)
        raise SystemExit(INTERRUPTED)
    baseline, own, *_ = summary.cells
    if summary.outcome is Outcome.NOT_MEASURED and len(suite.target) == 1:
        raise SpecdecError(
            "\n".join([f"Your server can't be measured: {baseline.reason}", *map(str, own.faults)])
        )
    click.echo(text)
    raise SystemExit(summary.outcome.exit_status() or INTERRUPTED * interrupted)
