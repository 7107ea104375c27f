"""specdec log."""

import json
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from pytest_specdec.cli import common, sources
from pytest_specdec.errors import INTERRUPTED, SpecdecError
from pytest_specdec.measure.progress import Terminal

if TYPE_CHECKING:
    from pytest_specdec.analysis.logs.tally import Tally
    from pytest_specdec.analysis.session.saving import Saving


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
    from pytest_specdec.jobs.log import PIPE, LogReading
    from pytest_specdec.report.answers.log import log_answer, log_json
    from pytest_specdec.report.render.terminal import as_text

    target = sources.target_from(given)
    if baseline and target:
        raise click.UsageError("Give --baseline or your server's command, not both.")
    if file == baseline == PIPE:
        raise click.UsageError("Only one log can come from the pipe. Save the other in a file.")
    other = LogReading(baseline, model, Terminal()).tally() if baseline else None
    reading = LogReading(file, model, Terminal())
    tally, saving, trouble = reading.tally(), None, None
    try:
        if other or target:
            saving = _saving(tally, other, target or {}, budget)
    except SpecdecError as error:  # what the log shows by itself still stands
        trouble = error
    click.echo(as_text(log_answer(tally, saving), in_full=True))
    if out:
        _write(out.expanduser() / "log.json", json.dumps(log_json(tally, saving), indent=2))
    if any(finding.fails for finding in tally.findings()):
        from pytest_specdec.analysis.outcomes import Outcome

        if trouble:
            Terminal().say(f"specdec: {trouble}")
        raise SystemExit((Outcome.BROKEN if tally.crashes else Outcome.FAULT).exit_status())
    if trouble:
        raise trouble
    raise SystemExit(INTERRUPTED * reading.was_interrupted)


def _write(path: Path, text: str) -> None:
    """Not through the store, which takes a second to import."""
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text, "utf-8")
    except OSError as error:
        raise SpecdecError(f"Can't write {path}: {error.strerror}. Give another --out.") from error


def _saving(
    tally: "Tally", other: "Tally | None", target: dict[str, Any], budget: float
) -> "Saving":
    from pytest_specdec.analysis.logs.saving import against_a_log, against_probes

    if other and other.whole.drafted:
        raise SpecdecError("The baseline has drafts. Give --baseline the log without speculation.")
    if not (tally.whole.drafted and tally.whole.written):
        raise SpecdecError("Nothing was drafted, so nothing was saved. Give a log with drafts.")
    if len(models := {*tally.by_model, *(other.by_model if other else ())} - {""}) > 1:
        raise SpecdecError(
            f"Different models don't compare: {', '.join(sorted(models))}. Pick one with --model."
        )
    if other:
        saving = against_a_log(tally.records, other.records)
    else:
        from pytest_specdec.jobs.log_probes import probed

        pairs = probed(target, [record.depth for record in tally.records], budget)
        saving = against_probes(tally.records, pairs)
    if not saving:
        raise SpecdecError("No replies can be compared. Give logs with longer ones, sent alone.")
    return saving
