"""Parametrizes the tests and measures their cells, in each process that runs tests."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import pytest

from pytest_specdec.errors import SpecdecError, disk_trouble_explained
from pytest_specdec.plugin import options
from pytest_specdec.plugin.settings import options_from, suite_from
from pytest_specdec.suite import Cell, cells_of

if TYPE_CHECKING:
    from pytest_specdec.analysis.result import CellResult
    from pytest_specdec.jobs.session import Session
    from pytest_specdec.plugin.link import Link
    from pytest_specdec.plugin.owner import Owner

_NAME = "specdec-runner"


class Runner:
    def __init__(self, config: pytest.Config) -> None:
        self._config = config
        self._worker_input: dict[str, Any] | None = getattr(config, "workerinput", None)
        self._cells: dict[str, dict[str, Cell]] = {}
        self._selected: list[Cell] = []
        self._session: Session | None = None
        self._owner: Owner | Link | None = None
        self._error: SpecdecError | None = None
        self.strict = bool(options.value(config, "strict"))
        try:
            self._suite, self._options = suite_from(config), options_from(config)
        except SpecdecError as error:
            self._error = error

    @classmethod
    def of(cls, config: pytest.Config) -> Runner:
        if not config.pluginmanager.has_plugin(_NAME):
            config.pluginmanager.register(cls(config), _NAME)
        runner = config.pluginmanager.get_plugin(_NAME)
        assert isinstance(runner, cls)
        return runner

    def parametrize(self, metafunc: pytest.Metafunc, campaign: str) -> None:
        if campaign not in self._cells:
            cells = [] if self._error else cells_of(self._suite, campaign)
            self._cells[campaign] = {cell.id: cell for cell in cells}
        compares = "comparison" in metafunc.fixturenames
        ids = [
            i for i, cell in self._cells[campaign].items() if not (compares and cell.is_baseline)
        ]
        metafunc.parametrize("cell", ids, indirect=True)

    def _find(self, item: pytest.Item) -> Cell | None:
        campaigns = options.campaigns_of(item)
        name = getattr(getattr(item, "callspec", None), "params", {}).get("cell")
        known = self._cells.get(campaigns[0], {}) if campaigns else {}
        return known.get(name) if isinstance(name, str) else None

    def cell_of(self, item: pytest.Item) -> Cell:
        cell = self._find(item)
        assert cell
        return cell

    @pytest.hookimpl(trylast=True)
    def pytest_collection_modifyitems(self, items: list[pytest.Item]) -> None:
        """Without -m only `final` runs, unless nothing of it was collected."""
        if self._error and "specdec" not in (self._worker_input or {}):
            raise pytest.UsageError(str(self._error))
        if self._error:
            self._connect().fatal(str(self._error))
        cells = {item: cell for item in items if (cell := self._find(item))}
        if not self._config.option.markexpr and any(c.campaign == "final" for c in cells.values()):
            others = [item for item, cell in cells.items() if cell.campaign != "final"]
            self._config.hook.pytest_deselected(items=others)
            cells = {item: cell for item, cell in cells.items() if cell.campaign == "final"}
            items[:] = [item for item in items if item in cells or not self._find(item)]
        measuring = (c for i, c in cells.items() if "server_pool" in getattr(i, "fixturenames", ()))
        self._selected = list(dict.fromkeys(measuring))

    @pytest.hookimpl(trylast=True)
    def pytest_collection_finish(self, session: pytest.Session) -> None:
        idle = self._config.option.collectonly or self._config.option.setupplan
        if self._selected and self._worker_input is None and not idle and not session.testsfailed:
            try:
                with disk_trouble_explained():
                    self._prepare()
            except SpecdecError as error:
                raise pytest.UsageError(str(error)) from error

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_call(self, item: pytest.Item) -> None:
        """Here and not in the fixture, so that it is a failure and not an error."""
        result = getattr(item, "funcargs", {}).get("measurement") if self._find(item) else None
        if result and result.status == "failed":
            pytest.fail(f"{result.id} failed: {result.reason}", pytrace=False)

    @property
    def session(self) -> Session:
        with self._guarded():
            return self._session or self._prepare()

    def result(self, cell: Cell) -> CellResult:
        session = self.session
        with self._guarded():
            return session.result(cell)

    def _connect(self) -> Owner | Link:
        if self._owner is None and self._worker_input is None:
            from pytest_specdec.plugin.owner import Owner

            self._owner = Owner(self._config, self._suite, self._options)
            self._config.pluginmanager.register(self._owner)
        elif self._owner is None:
            from pytest_specdec.plugin.link import Link

            self._owner = Link((self._worker_input or {})["specdec"]["channel"])
        return self._owner

    def _prepare(self) -> Session:
        from pytest_specdec.jobs.session import Session
        from pytest_specdec.jobs.workbench import Workbench
        from pytest_specdec.store import Store

        settings = self._options
        if self._worker_input is not None:
            if "specdec" not in self._worker_input:
                advice = "With -n, keep the tests in bench_cases or give --specdec-suite."
                pytest.fail(advice, pytrace=False)
            settings = replace(settings, **self._worker_input["specdec"]["options"])
        owner = self._connect()
        bench = Workbench(self._suite, settings, Store(owner.open()), owner.screen)
        session = Session(bench, self._selected)
        session.prepare()
        self._session = session
        return session

    @contextmanager
    def _guarded(self) -> Iterator[None]:
        """Shows progress past pytest's capture. An error that stops everything is told once."""
        capture = self._config.pluginmanager.get_plugin("capturemanager")
        if self._error is None:
            try:
                uncaptured = capture.global_and_fixture_disabled() if capture else nullcontext()
                with uncaptured, disk_trouble_explained():
                    yield
                return
            except SpecdecError as error:
                self._error = error
                self._connect().fatal(str(error))
        pytest.skip("specdec stopped: see the error below")
