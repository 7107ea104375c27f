"""The machine while it measures: its servers, who else may use it, and the live line."""

from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager

from filelock import FileLock

from pytest_specdec.cache import cache_dir, digest
from pytest_specdec.machine.device import Device
from pytest_specdec.measure.arm import Arm
from pytest_specdec.measure.group import Group
from pytest_specdec.measure.progress import Progress
from pytest_specdec.measure.sequence.hunt import Hunt
from pytest_specdec.measure.sequence.moves import Length, SequenceSettings
from pytest_specdec.measure.servers import ServerPool
from pytest_specdec.prompts.prompt import Prompt
from pytest_specdec.screen import Screen
from pytest_specdec.store import Store
from pytest_specdec.suite.cells import Setup
from pytest_specdec.suite.schema import Measure

_QUOTED_PROMPTS, _QUOTED_CHARS = 16, 2000


class Rig:
    def __init__(self, store: Store, settings: Measure, screen: Screen, session: str) -> None:
        self.progress, self._settings, self._session = Progress(screen), settings, session
        self.pool = ServerPool(store, self.progress.show)

    def hunt(
        self,
        arm: Arm,
        other: Arm,
        length: Length,
        prompts: Sequence[Prompt] = (),
        depth: int | None = None,
    ) -> Hunt:
        """`prompts` are the user's own, which the sequence then quotes."""
        texts = [prompt.messages[-1][1][:_QUOTED_CHARS] for prompt in prompts[:_QUOTED_PROMPTS]]
        extent = SequenceSettings(seed=self._settings.seed, length=length, texts=texts, depth=depth)
        return Hunt(arm, other, extent, self.pool, self.progress)

    def group(self, arms: Sequence[Arm], prompts: Sequence[Prompt]) -> Group:
        return Group(arms, prompts, self._settings, self.pool, self.progress)

    @contextmanager
    def reserved(self, device: Device, setup: Setup) -> Iterator[None]:
        """The device, and the session's group of that setup, for this process alone."""
        screen, folder = self.progress.screen, cache_dir() / "groups"
        folder.mkdir(parents=True, exist_ok=True)
        group_lock = FileLock(folder / f"{digest([repr(setup), self._session])[:3]}.lock")
        waiting = "specdec: waiting for another measurement on this device"
        with device.reserved(lambda: screen.status(waiting)), group_lock, closing(self.pool):
            self.progress.resume()
            try:
                yield
            finally:
                screen.status("")
