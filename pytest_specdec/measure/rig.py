"""The machine while it measures: its servers, who else may use it, and the live line."""

from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager

from filelock import FileLock

from pytest_specdec.cache import cache_dir, digest
from pytest_specdec.machine.device import Device
from pytest_specdec.measure.arm import Arm
from pytest_specdec.measure.group import Group
from pytest_specdec.measure.pool import ServerPool
from pytest_specdec.measure.progress import Progress, Screen
from pytest_specdec.prompts.prompt import Prompt
from pytest_specdec.store import Store
from pytest_specdec.suite.cells import Setup
from pytest_specdec.suite.schema import Measure


class Rig:
    def __init__(self, store: Store, settings: Measure, screen: Screen) -> None:
        self.pool, self.progress, self._settings = ServerPool(store), Progress(screen), settings

    def group(self, arms: Sequence[Arm], prompts: Sequence[Prompt]) -> Group:
        return Group(arms, prompts, self._settings, self.pool, self.progress)

    @contextmanager
    def reserved(self, device: Device, setup: Setup, session: str) -> Iterator[None]:
        """The device, and the session's group of that setup, for this process alone."""
        screen, folder = self.progress.screen, cache_dir() / "groups"
        folder.mkdir(parents=True, exist_ok=True)
        group_lock = FileLock(folder / f"{digest([repr(setup), session])[:3]}.lock")
        waiting = "specdec: waiting for another measurement on this device"
        with device.reserved(lambda: screen.status(waiting)), group_lock, closing(self.pool):
            self.progress.resume()
            try:
                yield
            finally:
                screen.status("")
