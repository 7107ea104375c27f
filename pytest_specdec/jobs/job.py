"""What every job starts from, and what its steps share: the planner, prompts, index and rig."""

import tempfile
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from pathlib import Path

from pytest_specdec.abilities import RecognisesServers
from pytest_specdec.engine import EngineModule, Place
from pytest_specdec.errors import StoreError, SuiteError, remedy
from pytest_specdec.measure.rig import Rig
from pytest_specdec.plan.entries import Entries
from pytest_specdec.plan.planner import Planner
from pytest_specdec.plan.prompts import PromptSource
from pytest_specdec.records import Asked
from pytest_specdec.registry import ANY_SERVER, engine_module, installed_engines
from pytest_specdec.screen import Screen, Terminal
from pytest_specdec.shell import folder_name, slug
from pytest_specdec.store import Index, LocalFiles, Store
from pytest_specdec.suite import Suite
from pytest_specdec.suite.cells import Source
from pytest_specdec.suite.files import project_folder


@dataclass(frozen=True, kw_only=True)
class Options:
    server: str | None = None
    out: Path | None = None
    fresh: bool = False
    against: str | None = None
    precision: float | None = None
    budget: float | None = None  # seconds
    depth: int | None = None  # tokens
    users: int | None = None
    data_dir: Path | None = None
    history: Path | None = None
    asked: Asked = field(default_factory=Asked)
    detail: bool = False  # in what is printed
    root: Path = field(default_factory=Path.cwd)  # what relative paths start from
    session: str = field(default_factory=lambda: uuid.uuid4().hex[:12])
    worker: int = 0  # among the workers on this host
    workers: int = 1

    def __post_init__(self) -> None:
        if self.precision is not None and not 0 < self.precision < 1:
            raise SuiteError(
                f"{remedy('--precision')} is a share between 0 and 1, not {self.precision:g}. "
                "For ±2%, write 0.02."
            )

    def folder_for(self, suite: Suite) -> Path:
        if self.out:
            return self.root / self.out.expanduser()
        reports = project_folder(self.root) / "reports"
        plain, own = reports / slug(suite.name), reports / folder_name(suite.name)
        if plain == own or own.exists():
            return own
        # The first release gave all non-ASCII names the same slug.
        stored = filter(None, Index(Store(LocalFiles(plain))).read().values())
        return plain if {entry.suite for entry in stored} == {suite.name} else own

    def data_dir_for(self, suite: Suite) -> Path | None:
        if self.data_dir:
            return self.root / self.data_dir.expanduser()
        return suite.folder / Path(suite.data_dir).expanduser() if suite.data_dir else None


@dataclass(frozen=True)
class Job:
    suite: Suite
    options: Options
    store: Store
    screen: Screen

    @cached_property
    def engine_name(self) -> str:
        """A running server is asked what it is, unless the suite says."""
        target = self.suite.target[0]
        if not target.url or "engine" in self.suite.model_fields_set:
            return self.suite.engine
        source = Source(url=target.url, api_key=target.api_key, model=target.model)
        for name in installed_engines():
            module = engine_module(name)
            if isinstance(module, RecognisesServers) and module.answers_at(source):
                return name
        return ANY_SERVER

    @cached_property
    def planner(self) -> Planner:
        """For the build that the options name."""
        return self.planner_for(self.options.server)

    def planner_for(self, server: str | None, args: tuple[str, ...] = ()) -> Planner:
        options = self.options
        place = Place(
            root=options.root,
            data_dir=options.data_dir_for(self.suite),
            worker=options.worker,
            workers=options.workers,
            earlier_builds=partial(_earlier_builds, self),
            say=self.screen.say if options.worker == 0 else lambda _: None,
        )
        module: EngineModule = engine_module(self.engine_name)
        return Planner(
            engine=module.open_engine(server, self.suite, place),
            engine_name=self.engine_name,
            store=self.store,
            session=options.session,
            fresh=options.fresh,
            args=args,
        )

    @cached_property
    def prompts(self) -> PromptSource:
        return PromptSource(self.suite, self.options.data_dir_for(self.suite))

    @cached_property
    def entries(self) -> Entries:
        return Entries(self.suite, Index(self.store), self.options.session)

    @cached_property
    def rig(self) -> Rig:
        return Rig(self.store, self.suite.measure, self.screen, self.options.session)


@contextmanager
def open_job(suite: Suite, options: Options) -> Iterator[Job]:
    """Outside pytest. It holds the folder's lock."""
    files = LocalFiles(options.folder_for(suite))
    with files.locked():
        screen = Terminal()
        try:
            yield Job(suite, options, Store(files), screen)
        finally:
            screen.status("")


@contextmanager
def scratch_job(suite: Suite, options: Options) -> Iterator[Job]:
    """For a job that keeps no results."""
    with (
        tempfile.TemporaryDirectory(prefix="specdec-") as folder,
        open_job(suite, replace(options, out=Path(folder))) as job,
    ):
        yield job


def _earlier_builds(job: Job) -> list[str]:
    """Newest first: of this folder's results, then of the project's other folders."""
    reports = replace(job.options, out=None).folder_for(job.suite).parent
    others = [Store(LocalFiles(cells.parent)) for cells in reports.glob("*/cells")]
    builds = []
    for store in [job.store, *others]:
        try:
            entries = [e for e in Index(store).read().values() if e and e.side == "new"]
        except StoreError:  # another folder, of a later format
            continue
        configs = filter(None, (store.config(entry.run) for entry in entries))
        builds += [c.build for c in sorted(configs, key=lambda config: config.date, reverse=True)]
    return builds
