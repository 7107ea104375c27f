"""Parametrizes the tests and measures their cells, in each process that runs tests."""

from __future__ import annotations

from collections.abc import Generator, Iterator
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import replace
from typing import TYPE_CHECKING, Any, NoReturn

import pytest

from pytest_specdec.campaigns import DEFAULT_CAMPAIGN
from pytest_specdec.errors import InternalError, SpecdecError, explained
from pytest_specdec.plugin import options
from pytest_specdec.plugin.link import Link
from pytest_specdec.plugin.owner import options_from, suite_from
from pytest_specdec.shell import inert
from pytest_specdec.suite import Cell, cells_of

if TYPE_CHECKING:
    from pytest_specdec.analysis.cell.result import CellResult
    from pytest_specdec.jobs.selected_cells import SelectedCells
    from pytest_specdec.plugin.owner import Owner

_NAME = "specdec-runner"


class Runner:
    def __init__(self, config: pytest.Config) -> None:
        self._config = config
        self._is_worker = hasattr(config, "workerinput")
        # What our controller sent. It is empty outside xdist, and where no controller of ours runs.
        self._sent: dict[str, Any] = getattr(config, "workerinput", {}).get("specdec", {})
        self._cells: dict[str, list[Cell]] = {}
        self._by_parameter: dict[tuple[str, str], Cell] = {}
        self._to_measure: list[Cell] = []
        self._selected: SelectedCells | None = None
        self._owner: Owner | Link | None = None
        self._error: SpecdecError | None = None
        self.strict = bool(options.value(config, "strict"))
        self.gate_is_strict = self.strict or not options.value(config, "no-strict")
        try:
            with explained():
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

    def parametrize(self, metafunc: pytest.Metafunc, campaigns: list[str]) -> None:
        """A test of several campaigns runs for the cells of each, and its ids say which."""
        compares, names = "comparison" in metafunc.fixturenames, []
        for campaign in campaigns:
            if campaign not in self._cells:
                self._cells[campaign] = [] if self._error else cells_of(self._suite, campaign)
            for cell in self._cells[campaign]:
                name = f"{campaign}-{cell.id}" if len(campaigns) > 1 else cell.id
                self._by_parameter[" ".join(campaigns), name] = cell
                if not (compares and cell.is_baseline):
                    names.append(name)
        metafunc.parametrize("cell", names, indirect=True)

    def _find(self, item: pytest.Item) -> Cell | None:
        name = getattr(getattr(item, "callspec", None), "params", {}).get("cell")
        campaigns = " ".join(options.campaigns_of(item))
        return self._by_parameter.get((campaigns, name)) if isinstance(name, str) else None

    def cell_of(self, item: pytest.Item) -> Cell:
        cell = self._find(item)
        assert cell
        return cell

    @pytest.hookimpl(trylast=True)
    def pytest_collection_modifyitems(self, items: list[pytest.Item]) -> None:
        """Keep the campaigns that -m names, else `final`. If none was collected, keep all."""
        if self._error and not self._sent:
            _stop(self._error)
        if self._error:
            self._connect().fatal(str(self._error))
        cells = {item: cell for item in items if (cell := self._find(item))}
        wanted = options.campaigns_asked_for(self._config) or {DEFAULT_CAMPAIGN}
        if any(cell.campaign in wanted for cell in cells.values()):
            others = [item for item, cell in cells.items() if cell.campaign not in wanted]
            self._config.hook.pytest_deselected(items=others)
            cells = {item: cell for item, cell in cells.items() if cell.campaign in wanted}
            items[:] = [item for item in items if item in cells or not self._find(item)]
        measuring = (c for i, c in cells.items() if "server_pool" in getattr(i, "fixturenames", ()))
        self._to_measure = list(dict.fromkeys(measuring))
        if self._sent:
            groups = {item.nodeid: cell.group_id for item, cell in cells.items()}
            Link(self._sent["channel"]).tell_groups(groups)

    @pytest.hookimpl(trylast=True)
    def pytest_collection_finish(self, session: pytest.Session) -> None:
        idle = self._config.option.collectonly or self._config.option.setupplan
        if self._to_measure and not self._is_worker and not idle and not session.testsfailed:
            try:
                with explained():
                    self._prepare()
            except SpecdecError as error:
                _stop(error)

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_call(self, item: pytest.Item) -> Generator[None, object, object]:
        """Here and not in the fixture, so that a failed cell is a failure and not an error."""
        result = getattr(item, "funcargs", {}).get("measurement") if self._find(item) else None
        if not (result and (result.status == "failed" or result.faults)):
            return (yield)
        from pytest_specdec.plugin.verdicts import fail

        told = [f"failed: {result.reason}"] if result.status == "failed" else []
        told += [f"has a finding, {fault}" for fault in result.faults if fault.kind != "incomplete"]
        if result.status == "failed":
            item.runtest = lambda: None  # type: ignore[method-assign]  # it has no figures to test
        with suppress(pytest.xfail.Exception, pytest.skip.Exception):
            yield
        fail("\n".join(f"{result.id} {text}" for text in told))

    @property
    def selected(self) -> SelectedCells:
        with self._guarded():
            return self._selected or self._prepare()

    def result(self, cell: Cell) -> CellResult:
        selected = self.selected
        with self._guarded():
            return selected.result(cell)

    def _connect(self) -> Owner | Link:
        if self._owner is None and not self._is_worker:
            from pytest_specdec.plugin.owner import Owner

            self._owner = Owner(self._config, self._suite, self._options)
            self._config.pluginmanager.register(self._owner)
        elif self._owner is None:
            if not self._sent:
                advice = "With -n, keep the tests in bench_cases or give --specdec-suite."
                pytest.fail(advice, pytrace=False)
            self._owner = Link(self._sent["channel"])
        return self._owner

    def _prepare(self) -> SelectedCells:
        from pytest_specdec.jobs.job import Job
        from pytest_specdec.jobs.selected_cells import SelectedCells
        from pytest_specdec.store import Store

        owner = self._connect()
        settings = replace(self._options, **self._sent.get("options", {}))
        selected = SelectedCells(
            Job(self._suite, settings, Store(owner.open()), owner.screen), self._to_measure
        )
        selected.prepare()
        self._selected = selected
        return selected

    @contextmanager
    def _guarded(self) -> Iterator[None]:
        """Shows progress past pytest's capture. An error that stops everything is told once."""
        from pytest_specdec.screen import logged_to

        capture = self._config.pluginmanager.get_plugin("capturemanager")
        if self._error is None:
            owner = self._connect()
            try:
                uncaptured = capture.global_and_fixture_disabled() if capture else nullcontext()
                logged = logged_to(owner.screen, options.log_verbosity(self._config))
                with uncaptured, owner.measuring(), logged, explained():
                    yield
                return
            except SpecdecError as error:
                self._error = error
                owner.fatal(str(error), isinstance(error, InternalError))
        pytest.skip("specdec stopped: see the error below")


def _stop(error: SpecdecError) -> NoReturn:
    if isinstance(error, InternalError):
        pytest.exit(inert(str(error)), pytest.ExitCode.INTERNAL_ERROR)
    raise pytest.UsageError(inert(str(error))) from error
