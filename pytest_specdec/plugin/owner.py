"""The one process that holds the results folder, and reports at the end."""

from contextlib import AbstractContextManager, ExitStack, nullcontext
from typing import Any

import pytest

from pytest_specdec.analysis.outcomes import Outcome
from pytest_specdec.analysis.summary import Summary
from pytest_specdec.errors import NOTHING_MEASURED, InternalError, SpecdecError, explained
from pytest_specdec.jobs.options import Options
from pytest_specdec.jobs.publish import conclude_run
from pytest_specdec.measure.progress import Terminal, logged_to
from pytest_specdec.plugin.options import log_verbosity
from pytest_specdec.shell import inert, write_utf8
from pytest_specdec.store import LocalFiles
from pytest_specdec.suite import Suite


class Owner:
    def __init__(self, config: pytest.Config, suite: Suite, options: Options) -> None:
        self._suite, self._options = suite, options
        self._files: LocalFiles | None = None
        self._held = ExitStack()
        self._report: str | None = None
        self._error: str | None = None
        self._status = pytest.ExitCode.USAGE_ERROR
        self.screen = Terminal(shares_its_line=True)
        config.add_cleanup(self._held.close)

    def open(self) -> LocalFiles:
        if self._files is None:
            files = LocalFiles(self._options.folder_for(self._suite))
            self._held.enter_context(files.locked())
            self._files = files
        return self._files

    def measuring(self) -> AbstractContextManager[None]:
        return nullcontext()

    def fatal(self, message: str, is_crash: bool = False) -> None:
        if self._error is None and is_crash:
            self._status = pytest.ExitCode.INTERNAL_ERROR
        self._error = self._error or message

    def pytest_sessionfinish(self, session: pytest.Session) -> None:
        self.screen.status("")
        write_utf8()  # or pytest would escape the whole report, line ends and all
        try:
            with logged_to(self.screen, log_verbosity(session.config)), explained():
                if self._files:
                    summary, self._report = conclude_run(self._suite, self._options)
                    is_finished = session.exitstatus != pytest.ExitCode.INTERRUPTED
                    if summary and is_finished and _is_an_empty_gate(summary):
                        session.exitstatus = NOTHING_MEASURED
        except SpecdecError as error:
            self.fatal(str(error), isinstance(error, InternalError))
        if self._error:
            session.exitstatus = self._status

    @pytest.hookimpl(trylast=True)
    def pytest_terminal_summary(self, terminalreporter: Any) -> None:
        if self._report:
            terminalreporter.write_sep("=", "specdec")
            terminalreporter.write_line(self._report)
        if self._error:
            terminalreporter.write_line(f"ERROR: {inert(self._error)}", red=True)


def _is_an_empty_gate(summary: Summary) -> bool:
    is_gate = any(cell.entry.gate for cell in summary.cells)
    return is_gate and summary.outcome is Outcome.NOT_MEASURED
