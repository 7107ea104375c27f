"""Read a server's log, from a file or while it is written."""

import codecs
import io
import sys
from collections.abc import Iterator
from functools import partial

from pytest_specdec.abilities import ReadsLogs, needed
from pytest_specdec.analysis.logs.tally import Tally
from pytest_specdec.errors import SpecdecError
from pytest_specdec.measure.progress import Screen
from pytest_specdec.records.logs import Crash, Silence
from pytest_specdec.registry import DEFAULT_ENGINE, engine_module
from pytest_specdec.report.answers.log import totals_words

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
