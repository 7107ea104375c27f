"""Under xdist: give each worker its share of a host, and keep what the workers send."""

import threading
from collections import Counter
from functools import partial
from itertools import count
from typing import Any

import pytest

from pytest_specdec.errors import SpecdecError
from pytest_specdec.plugin.owner import Owner
from pytest_specdec.plugin.scheduler import GroupScheduling
from pytest_specdec.plugin.settings import options_from, suite_from

_FILE_CALLS = ("read", "write", "append", "names", "remove")


def _host(spec: Any) -> str:
    host = str(spec.ssh or spec.via or (spec.socket or "localhost:").rpartition(":")[0])
    return "localhost" if host.startswith("127.") else host


class Controller:
    def __init__(self, config: pytest.Config) -> None:
        try:
            self._suite, self._options = suite_from(config), options_from(config)
        except SpecdecError as error:
            raise pytest.UsageError(str(error)) from error
        self._config = config
        self._owner = Owner(config, self._suite, self._options)
        config.pluginmanager.register(self._owner)
        self._workers_on: Counter[str] = Counter()
        self._places: dict[Any, tuple[str, int]] = {}
        self._one_at_a_time = threading.Lock()

    def pytest_xdist_setupnodes(self, specs: list[Any]) -> None:
        self._workers_on = Counter(map(_host, specs))
        if not (self._config.getoption("rsyncdir", None) or self._config.getini("rsyncdirs")):
            # Without rsync, xdist refuses to send a remote worker any argument that is a path.
            patch = pytest.MonkeyPatch()
            patch.setattr("xdist.workermanage.make_reltoroot", lambda _, args: args)
            self._config.add_cleanup(patch.undo)

    def pytest_xdist_make_scheduler(self, config: pytest.Config, log: Any) -> GroupScheduling:
        return GroupScheduling(config, log, self._suite)

    def pytest_configure_node(self, node: Any) -> None:
        host = _host(node.gateway.spec)
        index = next(i for i in count() if (host, i) not in self._places.values())
        self._places[node] = host, index
        channel = node.gateway.newchannel()
        channel.setcallback(partial(self._answer, channel))
        share = {
            "session": self._options.session,
            "worker": index,
            "workers": self._workers_on[host],
        }
        node.workerinput["specdec"] = {"channel": channel, "options": share}

    def _answer(self, channel: Any, request: tuple[Any, ...]) -> None:
        """Runs in the thread that receives from that worker."""
        call, *arguments = request
        answer = None
        try:
            with self._one_at_a_time:
                if call in _FILE_CALLS:
                    answer = getattr(self._owner.open(), call)(*arguments)
                elif call in ("say", "status"):
                    getattr(self._owner.screen, call)(*arguments)
                elif call == "fatal":
                    self._owner.fatal(*arguments)
                else:
                    self._owner.open()
        except SpecdecError as error:
            channel.send((False, str(error)))
        else:
            channel.send((True, answer))

    def pytest_testnodedown(self, node: Any, error: object) -> None:
        self._places.pop(node, None)
        if error and not node.gateway.spec.popen:
            self._go_on_if_unreachable()

    def _go_on_if_unreachable(self) -> None:
        """xdist replaces a lost worker, and aborts the run when its host doesn't answer."""
        distributor: Any = self._config.pluginmanager.get_plugin("dsession")

        def replace_or_not(node: Any) -> None:
            del distributor._clone_node
            try:
                distributor._clone_node(node)
            except Exception as problem:  # execnet's errors share no base class
                self._owner.screen.say(f"specdec: going on without that worker ({problem})")
                if not self._places:
                    self._owner.fatal("Every worker was lost. Run again to resume.")
                    distributor.shouldstop = "every worker was lost"

        distributor._clone_node = replace_or_not

    def pytest_handlecrashitem(self, report: pytest.TestReport) -> None:
        """The scheduler gives the group to another worker, which resumes it."""
        report.outcome = "rerun"  # type: ignore[assignment]

    @pytest.hookimpl(tryfirst=True)
    def pytest_report_teststatus(self, report: pytest.TestReport) -> tuple[str, str, str] | None:
        return ("resumed", "R", "RESUMED") if report.when == "???" else None  # type: ignore[comparison-overlap]
