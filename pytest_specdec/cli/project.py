"""specdec init, doctor, report and compare."""

from collections import Counter
from pathlib import Path
from typing import Any

import click

from pytest_specdec.campaigns import showing
from pytest_specdec.cli import common, sources
from pytest_specdec.errors import SpecdecError
from pytest_specdec.registry import DEFAULT_ENGINE, engine_module
from pytest_specdec.resources import BENCH_CASES, FIXTURES
from pytest_specdec.shell import command_line
from pytest_specdec.suite import parse_suite
from pytest_specdec.suite.cells import with_baselines
from pytest_specdec.suite.files import OWN_SUITE

_FIRST_RUN = "pytest bench_cases -m final"


@click.command(cls=sources.TakesCommand)
@click.argument("folder", type=Path, default=".")
@sources.source_options
@sources.traffic_options
@common.option("server", help="A preset's program.")
def init(
    folder: Path, prompts: tuple[str, ...], max_tokens: int | None, server: str | None, **given: Any
) -> None:
    """Write the test files and a suite to edit: of your own server, if you give one.

    Files that exist are kept.
    """
    from pytest_specdec.suite.files import suite_text

    theirs = sorted((folder / BENCH_CASES.name).glob("test_*.py"))
    (tests,) = BENCH_CASES.glob("test_*.py")
    files = dict.fromkeys(
        theirs or [folder / BENCH_CASES.name / tests.name], tests.read_text("utf-8")
    )
    files[folder / OWN_SUITE] = (FIXTURES / "default.toml").read_text("utf-8")
    if target := sources.target_from(given):
        if (folder / OWN_SUITE).exists():
            raise SpecdecError(
                f"{folder / OWN_SUITE} exists, and is never "
                "overwritten. Move it, or give another folder."
            )
        target = _with_its_model(target)
        tables = sources.traffic_tables(prompts, max_tokens)
        files[folder / OWN_SUITE], variables = suite_text(target, tables, server, folder)
        for name in variables:
            remedy = f"Set {name} when you run it"
            click.echo(f"A value that may be secret was left out of the suite. {remedy}.")
    for destination, text in files.items():
        click.echo(f"{'kept ' if destination.exists() else 'wrote'} {destination}")
        try:
            if not destination.exists():
                destination.parent.mkdir(parents=True, exist_ok=True)
                destination.write_text(text, encoding="utf-8")
        except OSError as error:
            raise SpecdecError(
                f"Can't write {destination}: {error.strerror}. Try another folder."
            ) from error
    going_there = "" if folder == Path() else f"{command_line(['cd', str(folder)])} && "
    click.echo(f"Next: {going_there}{_FIRST_RUN}")


def _with_its_model(target: dict[str, Any]) -> dict[str, Any]:
    """Written out, so that the suite still works when its file gains a model."""
    from pytest_specdec.abilities import ReadsSetups, needed

    engine = needed(engine_module(DEFAULT_ENGINE), ReadsSetups, "read that file")
    if engine.starts_a_router(target.get("command", ())) and "model" not in target:
        raise SpecdecError("That command starts a router. Name one of its models with --model.")
    for key in target.keys() & {"preset", "llama_swap"}:
        model = engine.model_in_file(key, Path(target[key]).expanduser(), target.get("model"))
        if "model" not in target:
            return target | {"name": sources.target_name(model), "model": model}
    return target


@click.command()
@click.argument("folder", type=Path)
@click.option("--history", type=Path, help="The gate's history, if it is kept elsewhere.")
def report(folder: Path, history: Path | None) -> None:
    """Rebuild every report from the records in FOLDER."""
    from pytest_specdec.jobs.publish import republish

    click.echo(republish(folder, history, common.is_verbose()))


@click.command()
@click.argument("first", type=Path)
@click.argument("second", type=Path)
@click.option("--out", type=Path, help="A folder for compare.html and compare.json.")
def compare(first: Path, second: Path, out: Path | None) -> None:
    """Set two results folders side by side."""
    from pytest_specdec.jobs.publish import compare_folders

    click.echo(compare_folders(first, second, out, common.is_verbose()))


@click.command(cls=sources.TakesCommand)
@sources.source_options
@common.suite_option
@common.server_option
@common.data_option
@common.cells_option
@click.option("--hashes", "--model-hashes", type=Path, help="A model-hashes.json to compare with.")
@click.option("--download", is_flag=True, help="Fetch the models that aren't here yet.")
@click.option("--headroom", is_flag=True, help="Tell the best speedup that any drafter could give.")
def doctor(
    suite: str | None,
    words: tuple[str, ...],
    hashes: Path | None,
    download: bool,
    headroom: bool,
    **options: Any,
) -> None:
    """Check a suite against the build and this machine. Exits 1 on a problem."""
    from pytest_specdec.jobs.doctor import Doctor, diagnosis_text
    from pytest_specdec.jobs.headroom import headroom as headroom_of
    from pytest_specdec.jobs.job import Options, scratch_job

    own = sources.target_from(options)
    settings = (
        parse_suite({"name": "doctor", "target": own}, Path.cwd(), "doctor")
        if own
        else common.named_suite(suite)
    )
    cells = with_baselines(common.chosen_cells(settings, showing("overview"), words))
    counts: Counter[str] = Counter()
    with scratch_job(settings, Options(**options)) as job:
        if headroom:
            baselines = [cell for cell in cells if cell.is_baseline and not cell.absent]
            alone = list({cell.setup.name: cell for cell in baselines}.values())
            for cell in alone or cells[1:2]:
                click.echo(headroom_of(job, cell, 1 / max(1, len(alone))) + "\n")
            return
        for finding in Doctor(job).examine(cells, download, hashes):
            counts[finding.level] += 1
            click.echo(diagnosis_text(finding))
    click.echo(f"\nProblems: {counts['problem']}. Warnings: {counts['warning']}.")
    raise SystemExit(1 if counts["problem"] else 0)
