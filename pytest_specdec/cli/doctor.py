"""specdec doctor."""

from collections import Counter
from pathlib import Path
from typing import Any

import click

from pytest_specdec.campaigns import showing
from pytest_specdec.cli import common, sources
from pytest_specdec.suite import parse_suite
from pytest_specdec.suite.cells import with_baselines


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
    from pytest_specdec.jobs.doctor import Doctor
    from pytest_specdec.jobs.headroom import headroom as headroom_of
    from pytest_specdec.jobs.job import scratch_job
    from pytest_specdec.jobs.options import Options
    from pytest_specdec.jobs.session import Session
    from pytest_specdec.report.render.terminal import wrapped

    own = sources.target_from(options)
    settings = (
        parse_suite({"name": "doctor", "target": own}, Path.cwd(), "doctor")
        if own
        else common.named_suite(suite)
    )
    cells = with_baselines(common.chosen_cells(settings, showing("overview"), words))
    counts: Counter[str] = Counter()
    with scratch_job(settings, Options(**options)) as job:
        session = Session(job, cells)
        if headroom:
            baselines = [cell for cell in cells if cell.is_baseline and not cell.absent]
            alone = list({cell.setup.name: cell for cell in baselines}.values())
            for cell in alone or cells[1:2]:
                click.echo(headroom_of(session, cell, 1 / max(1, len(alone))) + "\n")
            return
        doctor = Doctor(session.planner, session.prompts, session.rig)
        for finding in doctor.examine(cells, download, hashes):
            counts[finding.level] += 1
            click.echo(wrapped(finding.text, f"{finding.level}: "))
    click.echo(f"\nProblems: {counts['problem']}. Warnings: {counts['warning']}.")
    raise SystemExit(1 if counts["problem"] else 0)
