"""Under xdist: share out the groups and the hosts, and keep what the workers send.

Two things that we need of xdist have no hook. A test pins both.
"""

import threading
from collections import Counter
from collections.abc import Callable, Mapping
from functools import partial
from itertools import count
from typing import Any

import pytest
from xdist.scheduler import LoadScopeScheduling

from pytest_specdec.errors import SpecdecError
from pytest_specdec.plugin.owner import Owner, options_from, suite_from
from pytest_specdec.shell import inert

_FILE_CALLS = ("read", "write", "append", "names", "remove")


def send_paths_as_they_are(config: pytest.Config) -> None:
    """Without rsync, xdist refuses to send a remote worker any argument that is a path."""
    patch = pytest.MonkeyPatch()
    patch.setattr("xdist.workermanage.make_reltoroot", lambda _, args: args)
    config.add_cleanup(patch.undo)


def survive_next_replacement(
    config: pytest.Config, on_failure: Callable[[Exception], bool]
) -> None:
    """xdist replaces a lost worker, and aborts the run when its host doesn't answer.

    `on_failure` says whether to go on.
    """
    distributor: Any = config.pluginmanager.get_plugin("dsession")

    def replace_or_not(node: Any) -> None:
        del distributor._clone_node
        try:
            distributor._clone_node(node)
        except Exception as problem:  # execnet's errors share no base class
            if not on_failure(problem):
                distributor.shouldstop = "every worker was lost"

    distributor._clone_node = replace_or_not


class GroupScheduling(LoadScopeScheduling):  # type: ignore[misc]
    collection: list[str] | None

    def __init__(self, config: pytest.Config, groups: Mapping[str, str]) -> None:
        """`groups` maps a test to its group. The workers fill it in as they collect."""
        super().__init__(config)
        self._groups = groups

    def _split_scope(self, nodeid: str) -> str:
        return self._groups.get(nodeid, nodeid)

    def schedule(self) -> None:
        """Idle workers stay until the end, to take over from one that is lost."""
        if self.collection is None and self._check_nodes_have_same_collection():
            self.collection = list(next(iter(self.registered_collections.values())))
            for test in self.collection:
                self.workqueue.setdefault(self._split_scope(test), {})[test] = False
        for node in self.nodes * 2:  # a worker holds its last test back until it has another
            self._reschedule(node)

    def _reschedule(self, node: Any) -> None:
        """A busy worker is promised no second group."""
        is_idle = self._pending_of(self.assigned_work[node]) <= 1
        if self.workqueue and is_idle and node in self.registered_collections:
            super()._reschedule(node)

    def remove_node(self, node: Any) -> Any:
        """The test that it was running is run again only if it is marked as pending."""
        for tests in self.assigned_work[node].values():
            if running := next((test for test, done in tests.items() if not done), None):
                tests[running] = True
                unfinished = self.assigned_work.pop(node).items()
                self.workqueue.update((s, own) for s, own in unfinished if not all(own.values()))
                return running
        return super().remove_node(node)

    def mark_test_pending(self, item: str) -> None:
        self.workqueue.setdefault(self._split_scope(item), {})[item] = False
        self.schedule()


def _host(spec: Any) -> str:
    host = str(spec.ssh or spec.via or (spec.socket or "localhost:").rpartition(":")[0])
    return "localhost" if host.startswith("127.") else host


class Controller:
    def __init__(self, config: pytest.Config) -> None:
        try:
            self._suite, self._options = suite_from(config), options_from(config)
        except SpecdecError as error:
            raise pytest.UsageError(inert(str(error))) from error
        self._config = config
        self._owner = Owner(config, self._suite, self._options)
        config.pluginmanager.register(self._owner)
        self._workers_on: Counter[str] = Counter()
        self._places: dict[Any, tuple[str, int]] = {}
        self._groups: dict[str, str] = {}
        self._measuring: dict[Any, bool] = {}
        self._scheduler: GroupScheduling | None = None
        self._one_at_a_time = threading.Lock()

    def pytest_xdist_setupnodes(self, specs: list[Any]) -> None:
        self._workers_on.update(map(_host, specs))
        if not (self._config.getoption("rsyncdir", None) or self._config.getini("rsyncdirs")):
            send_paths_as_they_are(self._config)

    def pytest_xdist_make_scheduler(self) -> GroupScheduling:
        self._scheduler = GroupScheduling(self._config, self._groups)
        return self._scheduler

    def pytest_configure_node(self, node: Any) -> None:
        host = _host(node.gateway.spec)
        index = next(i for i in count() if (host, i) not in self._places.values())
        self._places[node] = host, index
        channel = node.gateway.newchannel()
        channel.setcallback(partial(self._answer, node, channel))
        workers = self._workers_on[host]
        share = {"session": self._options.session, "worker": index, "workers": workers}
        node.workerinput["specdec"] = {"channel": channel, "options": share}

    def _answer(self, node: Any, channel: Any, request: tuple[Any, ...]) -> None:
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
                elif call == "groups":
                    self._groups.update(*arguments)
                elif call == "measuring":
                    self._measuring[node] = arguments[0]
                elif call == "open":
                    self._owner.open()
        except SpecdecError as error:
            channel.send((False, str(error)))
        else:
            channel.send((True, answer))

    def pytest_testnodedown(self, node: Any, error: object) -> None:
        self._places.pop(node, None)
        if error and not node.gateway.spec.popen:
            survive_next_replacement(self._config, self._go_on_without)

    def _go_on_without(self, problem: Exception) -> bool:
        self._owner.screen.say(f"specdec: going on without that worker ({problem})")
        if not self._places:
            self._owner.fatal("Every worker was lost. Run again to resume.")
        return bool(self._places)

    def pytest_handlecrashitem(self, crashitem: str, report: Any, sched: GroupScheduling) -> None:
        """A lost measurement is resumed by another worker. Any other crash stays a failure."""
        if self._measuring.pop(report.node, False):
            report.outcome = "rerun"
            sched.mark_test_pending(crashitem)
        else:
            sched.schedule()

    @pytest.hookimpl(tryfirst=True)
    def pytest_report_teststatus(self, report: Any) -> tuple[str, str, str] | None:
        return ("resumed", "R", "RESUMED") if report.outcome == "rerun" else None

    @pytest.hookimpl(tryfirst=True)
    def pytest_sessionfinish(self, exitstatus: int) -> None:
        if self._scheduler and self._scheduler.has_pending and exitstatus == pytest.ExitCode.OK:
            self._owner.fatal("Workers were lost before every test had run. Run again.", True)
