"""Under xdist: a baseline and its cells go to one worker."""

from typing import Any

import pytest
from xdist.scheduler import LoadScopeScheduling

from pytest_specdec.suite import CAMPAIGNS, Suite, cells_of


class GroupScheduling(LoadScopeScheduling):  # type: ignore[misc]
    def __init__(self, config: pytest.Config, log: Any, suite: Suite) -> None:
        super().__init__(config, log)
        self._groups = {
            cell.id.encode("unicode_escape").decode(): cell.baseline.id  # as pytest writes ids
            for campaign in CAMPAIGNS
            for cell in cells_of(suite, campaign)
        }

    def _split_scope(self, nodeid: str) -> str:
        return self._groups.get(nodeid.partition("[")[2][:-1], nodeid)

    def schedule(self) -> None:
        """Idle workers stay until the end, to take over from one that is lost."""
        if self.collection is None:
            if not self._check_nodes_have_same_collection():
                return
            self.collection: list[str] | None = list(
                next(iter(self.registered_collections.values()))
            )
            for nodeid in self.collection:
                self.workqueue.setdefault(self._split_scope(nodeid), {})[nodeid] = False
        for node in self.nodes * 2:
            self._reschedule(node)

    def _reschedule(self, node: Any) -> None:
        # A worker holds its last test back until it knows the next.
        ready = node in self.registered_collections and not node.shutting_down
        if ready and self.workqueue and self._pending_of(self.assigned_work[node]) <= 1:
            self._assign_work_unit(node)
            if len(self.nodes) == 1:
                self._reschedule(node)
