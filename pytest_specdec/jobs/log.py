"""Read a server's log, from a file or while it is written."""

import codecs
import io
import json
import sys
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from pytest_specdec.abilities import ReadsLogs, needed
from pytest_specdec.analysis.logs.tally import Tally
from pytest_specdec.errors import FAILED, INTERRUPTED, SpecdecError
from pytest_specdec.records.replies import Crash, Silence
from pytest_specdec.registry import DEFAULT_ENGINE, engine_module
from pytest_specdec.report.answers.log import log_answer, log_json, totals_words
from pytest_specdec.report.render.terminal import as_text
from pytest_specdec.screen import Screen, Terminal

if TYPE_CHECKING:
    from pytest_specdec.analysis.session.saving import Saving

PIPE = "-"
_LONGEST_LINE = 2**20  # characters. Longer ones are read in pieces


class LogReading:
    def __init__(self, name: str, model: str | None, screen: Screen) -> None:
        """With `model`, only the requests to models that have it in their name count."""
        self.name, self._model, self._screen = name, model, screen
        self.was_interrupted = False

    def tally(self) -> Tally:
        """Until the log ends, or Ctrl-C."""
        reader = needed(engine_module(DEFAULT_ENGINE), ReadsLogs, "read logs")
        tally, cause, others = Tally(), "", set[str]()
        try:
            for event in reader.read_log(self._lines()):
                if isinstance(event, Silence):
                    cause = event.cause
                elif isinstance(event, Crash):
                    tally.add_crash(event)
                elif event.model and (self._model or "").lower() not in event.model.lower():
                    others.add(event.model)
                else:
                    tally.add(event)
                    if self.name == PIPE:
                        self._screen.status(f"specdec: {totals_words(tally.whole)}")
        except KeyboardInterrupt:
            self.was_interrupted = True
        self._screen.status("")
        if tally.whole.requests or tally.crashes:
            return tally
        if self.was_interrupted:
            raise KeyboardInterrupt
        if others:
            cause = f"Give --model one of: {', '.join(sorted(others))}."
        raise SpecdecError(f"{self} has no requests. {cause}")

    def __str__(self) -> str:
        return "The piped log" if self.name == PIPE else self.name

    def _lines(self) -> Iterator[str]:
        try:
            is_piped = self.name == PIPE
            with open(
                sys.stdin.fileno() if is_piped else self.name, "rb", closefd=not is_piped
            ) as file:
                is_wide = file.peek(2).startswith(codecs.BOM_UTF16_LE)  # as PowerShell saves it
                text = io.TextIOWrapper(file, "utf-16" if is_wide else "utf-8-sig", "replace")
                yield from iter(partial(text.readline, _LONGEST_LINE), "")
        except KeyboardInterrupt:  # the reader still has requests to end
            self.was_interrupted = True
        except OSError as error:
            raise SpecdecError(f"Can't read {self}: {error.strerror}. Check its path.") from error


def tell_of_log(
    file: str,
    baseline: str | None,
    model: str | None,
    target: dict[str, Any] | None,
    budget: float,
    out: Path | None,
    say: Callable[[str], None],
) -> int:
    """`target` is the server that wrote it, to measure a baseline on. Returns the exit status."""
    other = LogReading(baseline, model, Terminal()).tally() if baseline else None
    reading = LogReading(file, model, Terminal())
    tally, saving, trouble = reading.tally(), None, None
    try:
        if other or target:
            saving = _saving(tally, other, target or {}, budget)
    except SpecdecError as error:  # what the log shows by itself still stands
        trouble = error
    say(as_text(log_answer(tally, saving), in_full=True))
    if out:
        _write(out.expanduser() / "log.json", json.dumps(log_json(tally, saving), indent=2))
    if any(finding.fails for finding in tally.findings()):
        if trouble:
            Terminal().say(f"specdec: {trouble}")
        return FAILED
    if trouble:
        raise trouble
    return INTERRUPTED * reading.was_interrupted


def _write(path: Path, text: str) -> None:
    """Not through the store, which takes a second to import."""
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text, "utf-8")
    except OSError as error:
        raise SpecdecError(f"Can't write {path}: {error.strerror}. Give another --out.") from error


def _saving(tally: Tally, other: Tally | None, target: dict[str, Any], budget: float) -> "Saving":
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
