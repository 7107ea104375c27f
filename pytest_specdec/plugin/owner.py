"""The one process that reads pytest's options, holds the results folder, and reports at the end."""

from contextlib import AbstractContextManager, ExitStack, nullcontext
from pathlib import Path
from typing import Any

import pytest

from pytest_specdec.errors import (
    NOTHING_MEASURED,
    InternalError,
    SpecdecError,
    SuiteError,
    explained,
)
from pytest_specdec.jobs.job import Options
from pytest_specdec.jobs.publish import conclude_run
from pytest_specdec.plugin.options import log_verbosity, place, value
from pytest_specdec.records import Asked
from pytest_specdec.screen import Terminal, logged_to
from pytest_specdec.shell import inert, short_path, write_utf8
from pytest_specdec.store import LocalFiles
from pytest_specdec.suite import Suite
from pytest_specdec.suite.files import suite_or_default
from pytest_specdec.suite.schema import seconds


def suite_from(config: pytest.Config) -> Suite:
    named = place(config, "suite", may_be_a_name=True)
    return suite_or_default(named, config.invocation_params.dir, config.rootpath)


def options_from(config: pytest.Config) -> Options:
    def path(name: str) -> Path | None:
        return Path(given) if (given := place(config, name)) else None

    try:
        budget = seconds(value(config, "budget"))
    except ValueError as error:
        raise SuiteError(f"--specdec-budget: {error}.") from error
    return Options(
        server=place(config, "server", may_be_a_name=True),
        out=path("out"),
        fresh=bool(value(config, "fresh")),
        against=place(config, "against", may_be_a_name=True),
        precision=_share(value(config, "precision")),
        budget=budget,
        data_dir=path("data"),
        history=path("history"),
        asked=_asked(config),
        detail=config.get_verbosity() > 0,
        root=config.invocation_params.dir,
    )


def _asked(config: pytest.Config) -> Asked:
    names = ("suite", "server", "against", "data", "out")
    given = {name: place(config, name, may_be_a_name=True) for name in names}
    return Asked(options=[[f"--{name}", short_path(text)] for name, text in given.items() if text])


def _share(text: str | None) -> float | None:
    try:
        return None if text is None else float(text.removesuffix("%")) / (100 if "%" in text else 1)
    except ValueError as error:
        raise SuiteError(f"--specdec-precision is a number such as 0.02, not {text!r}.") from error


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
                    if summary and is_finished and summary.is_an_empty_gate:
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
