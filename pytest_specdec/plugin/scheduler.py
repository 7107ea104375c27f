"""Under xdist: a baseline and its cells go to one worker. This is xdist's `Scheduling` protocol."""

from collections.abc import Mapping, Sequence
from typing import Any


class GroupScheduling:
    def __init__(self, workers: int, groups: Mapping[str, str]) -> None:
        """`groups` maps a test to its group. The workers fill it in as they collect."""
        self._expected, self._groups = workers, groups
        self._collections: dict[Any, list[str]] = {}
        self._sent: dict[Any, list[int]] = {}
        self._waiting: dict[str, list[int]] = {}
        self.collection: list[str] | None = None

    @property
    def nodes(self) -> list[Any]:
        return list(self._sent)

    @property
    def collection_is_completed(self) -> bool:
        return len(self._collections) >= self._expected

    @property
    def collections_differ(self) -> bool:
        return len(set(map(tuple, self._collections.values()))) > 1

    @property
    def tests_finished(self) -> bool:
        """A worker holds its last test back until it is told that none follows."""
        idle = all(len(sent) < 2 for sent in self._sent.values())
        return self.collection_is_completed and not self._waiting and idle

    @property
    def has_pending(self) -> bool:
        return bool(self._waiting) or any(self._sent.values())

    def add_node(self, node: Any) -> None:
        self._sent[node] = []

    def add_node_collection(self, node: Any, collection: Sequence[str], *_: object) -> None:
        self._collections[node] = list(collection)

    def mark_test_complete(self, node: Any, item_index: int, duration: float = 0) -> None:
        self._sent[node].remove(item_index)
        self._feed(node)

    def mark_test_pending(self, item: str) -> None:
        assert self.collection
        self._wait(self.collection.index(item))
        self.schedule()

    def remove_pending_tests_from_node(self, node: Any, indices: Sequence[int]) -> None:
        raise NotImplementedError("no test is ever taken back from a worker")

    def remove_node(self, node: Any) -> str | None:
        """Returns the test that it was running. Its later ones wait for another worker."""
        running, *later = self._sent.pop(node) or [-1]
        for index in later:
            self._wait(index)
        return self.collection[running] if self.collection and running >= 0 else None

    def schedule(self) -> None:
        """Idle workers stay until the end, to take over from one that is lost."""
        if self.collection is None and not self.collections_differ:
            self.collection = next(iter(self._collections.values()))
            for index in range(len(self.collection)):
                self._wait(index)
        for node in self.nodes * 2:
            self._feed(node)

    def _wait(self, index: int) -> None:
        assert self.collection
        test = self.collection[index]
        self._waiting.setdefault(self._groups.get(test, test), []).append(index)

    def _feed(self, node: Any) -> None:
        ready = self._collections.get(node) == self.collection and not node.shutting_down
        if ready and self._waiting and len(self._sent[node]) <= 1:
            tests = sorted(self._waiting.pop(next(iter(self._waiting))))
            self._sent[node] += tests
            node.send_runtest_some(tests)
            if len(self._sent) == 1:
                self._feed(node)
