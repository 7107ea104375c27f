"""specdec init, specdec report."""

from pathlib import Path
from typing import Any

import click

from pytest_specdec.cli import common, sources
from pytest_specdec.errors import SpecdecError, StoreError
from pytest_specdec.registry import DEFAULT_ENGINE, engine_module
from pytest_specdec.resources import BENCH_CASES, FIXTURES
from pytest_specdec.suite.loading import OWN_SUITE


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
    from pytest_specdec.suite.writing import suite_text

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
    click.echo("Next: pytest bench_cases -m final")


def _with_its_model(target: dict[str, Any]) -> dict[str, Any]:
    """Written out, so that the suite still works when its file gains a model."""
    from pytest_specdec.abilities import ReadsSetups, needed

    is_router = {"--models-preset", "--models-dir"} & set(target.get("command", ()))
    if is_router and "model" not in target:
        raise SpecdecError("That command starts a router. Name one of its models with --model.")
    for key in target.keys() & {"preset", "llama_swap"}:
        engine = needed(engine_module(DEFAULT_ENGINE), ReadsSetups, "read that file")
        model = engine.model_in_file(key, Path(target[key]).expanduser(), target.get("model"))
        if "model" not in target:
            return target | {"name": sources.target_name(model), "model": model}
    return target


@click.command()
@click.argument("folder", type=Path)
@click.option("--history", type=Path, help="The gate's history, if it is kept elsewhere.")
def report(folder: Path, history: Path | None) -> None:
    """Rebuild every report from the records in FOLDER."""
    from pytest_specdec.jobs.publish import publish
    from pytest_specdec.report.printout import terminal_report
    from pytest_specdec.store import LocalFiles

    if not folder.is_dir():
        raise StoreError(f"There is no folder {folder}. Give the one that a run wrote to.")
    with LocalFiles(folder).locked():
        summary = publish(folder, history)
    click.echo(terminal_report(summary, summary.cells, folder, common.is_verbose()))


@click.command()
@click.argument("first", type=Path)
@click.argument("second", type=Path)
@click.option("--out", type=Path, help="A folder for compare.html and compare.json.")
def compare(first: Path, second: Path, out: Path | None) -> None:
    """Set two results folders side by side."""
    from pytest_specdec.jobs.compare import compare_folders

    click.echo(compare_folders(first, second, out, common.is_verbose()))
