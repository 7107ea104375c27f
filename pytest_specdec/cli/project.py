"""specdec init, specdec report."""

from pathlib import Path

import click

from pytest_specdec.errors import SpecdecError, StoreError
from pytest_specdec.resources import BENCH_CASES, FIXTURES
from pytest_specdec.suite.loading import OWN_SUITE


@click.command()
@click.argument("folder", type=Path, default=".")
def init(folder: Path) -> None:
    """Write the test files and a suite to edit. Files that exist are kept."""
    files = {folder / "bench_cases" / path.name: path for path in sorted(BENCH_CASES.glob("*.py"))}
    for destination, source in (files | {folder / OWN_SUITE: FIXTURES / "default.toml"}).items():
        click.echo(f"{'kept ' if destination.exists() else 'wrote'} {destination}")
        try:
            if not destination.exists():
                destination.parent.mkdir(parents=True, exist_ok=True)
                destination.write_bytes(source.read_bytes())
        except OSError as error:
            raise SpecdecError(
                f"Can't write {destination}: {error.strerror}. Try another folder."
            ) from error
    click.echo("Next: pytest bench_cases -m final")


@click.command()
@click.argument("folder", type=Path)
@click.option("--history", type=Path, help="The gate's history, if it is kept elsewhere.")
def report(folder: Path, history: Path | None) -> None:
    """Rebuild every report from the records in FOLDER."""
    from pytest_specdec.jobs.publish import publish
    from pytest_specdec.report.terminal import terminal_report
    from pytest_specdec.store import LocalFiles

    if not folder.is_dir():
        raise StoreError(f"There is no folder {folder}. Give the one that a run wrote to.")
    with LocalFiles(folder).locked():
        summary = publish(folder, history)
    click.echo(terminal_report(summary, summary.cells, folder))


@click.command()
@click.argument("first", type=Path)
@click.argument("second", type=Path)
@click.option("--out", type=Path, help="A folder for compare.json.")
def compare(first: Path, second: Path, out: Path | None) -> None:
    """Set two results folders side by side."""
    from pytest_specdec.jobs.compare import compare_folders

    click.echo(compare_folders(first, second, out))
