"""specdec bisect."""

from pathlib import Path
from typing import Any

import click

from pytest_specdec.cli import common
from pytest_specdec.shell import command_line, folder_name


@click.command()
@click.argument("builds", nargs=-1)
@click.option("--good", help="The good end, if it isn't the first of BUILDS.")
@click.option("--bad", help="The bad end, if it isn't the last.")
@common.suite_option
@common.seed_option
@common.out_option
@common.data_option
@common.cells_option
@common.budget_option("How long to measure each build [the suite's, else 9m].")
def bisect(
    builds: tuple[str, ...],
    good: str | None,
    bad: str | None,
    suite: str | None,
    words: tuple[str, ...],
    seed: int | None,
    out: Path | None,
    **given: Any,
) -> None:
    """Find the first bad build, and write a bug report.

    BUILDS are a good and a bad end (conda:7126 conda:9222), or every build in order.
    Exits 1 if the ends show no regression.
    """
    from pytest_specdec.jobs import bisect as bisecting
    from pytest_specdec.jobs.bug_report import conclusion, write_bug_report
    from pytest_specdec.jobs.job import open_job
    from pytest_specdec.jobs.options import Options

    names = [name for name in (good, *builds, bad) if name]
    if len(names) < 2:
        raise click.UsageError("Give a good build and a bad one.")
    settings = common.with_seed(common.named_suite(suite), seed)
    cells = common.chosen_cells(settings, ["regression"], words)
    if len(names) == 2:
        names = bisecting.builds_between(names[0], names[1], settings.engine)
    out = out or Path("reports") / f"{folder_name(settings.name)}-bisect"
    options = Options(server=names[-1], against=names[0], out=out, **given)
    with open_job(settings, options) as job:
        with common.reported_if_stopped(settings, options):
            found = bisecting.bisect(job, cells, names)
        if found is None:
            click.echo(
                f"No cell clearly regressed from {names[0]} to {names[-1]}, so there is nothing to "
                "follow. Raise --budget, or pick the cell with -k."
            )
            raise SystemExit(1)
        if found.stopped:
            left = [found.last_good, *found.skipped_between, found.first_bad]
            click.echo(
                f"So far, {found.last_good} looks good and {found.first_bad} bad. To go on, run it "
                f"again with these builds: {command_line(left)}"
            )
            raise KeyboardInterrupt
        name = write_bug_report(found, job.store)
    click.echo(f"{conclusion(found)}\nBug report: {out / name}")
