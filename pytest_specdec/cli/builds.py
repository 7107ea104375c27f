"""specdec gate, baseline and bisect."""

from dataclasses import replace
from pathlib import Path
from typing import Any

import click

from pytest_specdec.cli import common, sources
from pytest_specdec.errors import UNDECIDED_STATUS, BuildError, UnreachableError
from pytest_specdec.machine.process import PORT
from pytest_specdec.registry import ANY_SERVER
from pytest_specdec.shell import command_line, folder_name, inert
from pytest_specdec.suite.cells import with_baselines

SKIP = 125  # to git bisect
ABORT = 128


def _abort_on_bad_input(ctx: click.Context, _: click.Parameter, value: bool) -> bool:
    if value:  # git would read the usual status as "this commit is bad"
        ctx.meta["error_status"] = ABORT
    return value


@click.command(cls=sources.TakesCommand)
@sources.source_options
@sources.traffic_options
@common.suite_option
@common.option("server", help="The new build: a path, conda:9222 or github:b9222 [the command's].")
@common.option(
    "against",
    required=True,
    help="The old build, a stored results folder, or a command with {port}.",
)
@common.seed_option
@common.out_option
@common.data_option
@common.cells_option
@common.budget_option("How long to measure, say 10m [the suite's, else 9m].")
@common.option("history", type=Path, help="Where gate runs add up [history.jsonl in --out].")
@click.option(
    "--health", is_flag=True, help="Send a longer sequence to both builds, and look for leaks."
)
@click.option(
    "--tolerance",
    type=click.FloatRange(0, 1, min_open=True, max_open=True),
    help="The loss that may pass [the suite's, else 0.05].",
)
@common.option("strict", is_flag=True, help="Exit 1, and not 5, when it is undecided.")
@common.option("no-strict", "no_strict", is_flag=True, help="Exit 0 when it is undecided.")
@click.option(
    "--bisect-run",
    "--git-bisect",
    "bisect_run",
    is_flag=True,
    is_eager=True,
    callback=_abort_on_bad_input,
    help="For `git bisect run`: exit 125 if the build won't start or stays inconclusive.",
)
def gate(
    suite: str | None,
    prompts: tuple[str, ...],
    max_tokens: int | None,
    words: tuple[str, ...],
    strict: bool,
    no_strict: bool,
    bisect_run: bool,
    health: bool,
    seed: int | None,
    tolerance: float | None,
    **given: Any,
) -> None:
    """Is it safe to update? Run your server, or a suite, on a new build and an old one.

    A preset's or llama-swap's models all run, unless --model names one. Exits 0 only for Ship:
    1 if any is worse, 4 if nothing could be measured, and 5 if it is undecided.
    """
    from pytest_specdec.jobs.job import Options, open_job
    from pytest_specdec.jobs.publish import conclude_run
    from pytest_specdec.jobs.selected_cells import SelectedCells

    if strict and no_strict:
        raise click.UsageError("Give --strict or --no-strict, and not both.")
    target, tables = sources.target_from(given), sources.traffic_tables(prompts, max_tokens)
    if target and "url" in target:
        raise click.UsageError("The gate starts each build, so it needs a command, and not a URL.")
    if target and suite:
        raise click.UsageError("Give your server, or --suite, and not both.")
    if tables and not target:
        raise click.UsageError(
            "A suite sets its own prompts. Leave out --prompts and --max-tokens."
        )
    options = Options(asked=common.asked(), detail=common.is_verbose(), **given)
    if target and PORT in str(options.against):  # the old side is a whole command
        tables["engine"] = ANY_SERVER
    settings = sources.suite_of(target, tables, options) if target else common.named_suite(suite)
    if target and not options.out:
        options = replace(options, out=Path("reports") / f"gate-{folder_name(settings.name)}")
    changes = {key: value for key, value in (("health", health), ("tolerance", tolerance)) if value}
    settings = settings.model_copy(update={"gate": settings.gate.model_copy(update=changes)})
    settings = common.with_seed(settings, seed)
    cells = common.chosen_cells(settings, ["regression"], words)
    with open_job(settings, options) as job:
        selected = SelectedCells(job, cells)
        try:
            if bisect_run:
                job.planner.prepares.locate()
        except UnreachableError:
            raise  # a rate limit says nothing about the build
        except BuildError as error:
            click.echo(inert(f"Skipping this build: {error}"), err=True)
            raise SystemExit(SKIP) from error
        selected.prepare()
        with common.reported_if_stopped(settings, options):
            for cell in filter(selected.is_gated, with_baselines(cells)):
                selected.verdict(cell)
        job.screen.status("specdec: writing the report")
        summary, text = conclude_run(settings, options)
    click.echo(text)
    assert summary
    if_undecided = 1 if strict else 0 if no_strict and not bisect_run else UNDECIDED_STATUS
    status = summary.outcome.exit_status(if_undecided)
    # To git, a build that can't be judged is skipped, and not bad.
    is_judged = summary.outcome.is_failure and any(cell.status == "ok" for cell in summary.cells)
    raise SystemExit(SKIP if bisect_run and status and not is_judged else status)


@click.command()
@click.argument("results", type=Path)
@click.argument("destination", type=Path, default="specdec-baseline")
def baseline(results: Path, destination: Path) -> None:
    """Save the little of RESULTS that a later gate needs, small enough to commit."""
    from pytest_specdec.jobs.baselines import save_baseline

    file = save_baseline(results, destination)
    click.echo(f"Wrote {file} ({file.stat().st_size / 1000:.0f} kB).")
    click.echo(f"Next: specdec gate --against {command_line([str(destination)])}")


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
    from pytest_specdec.jobs.bisect import conclusion, write_bug_report
    from pytest_specdec.jobs.job import Options, open_job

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
