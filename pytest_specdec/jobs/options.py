"""What a user asks for, besides the suite."""

import uuid
from dataclasses import dataclass, field
from pathlib import Path

from pytest_specdec.errors import SuiteError
from pytest_specdec.shell import slug
from pytest_specdec.suite import Suite


@dataclass(frozen=True, kw_only=True)
class Options:
    server: str | None = None
    out: Path | None = None
    fresh: bool = False
    against: str | None = None
    precision: float | None = None
    budget: float | None = None  # seconds, for the gate
    data_dir: Path | None = None
    history: Path | None = None
    root: Path = field(default_factory=Path.cwd)  # what relative paths start from
    session: str = field(default_factory=lambda: uuid.uuid4().hex[:12])
    worker: int = 0  # among the workers on this host
    workers: int = 1

    def __post_init__(self) -> None:
        if self.precision is not None and not 0 < self.precision < 1:
            raise SuiteError(
                f"--specdec-precision is a share between 0 and 1, not {self.precision:g}. "
                "For ±2%, write 0.02."
            )

    def folder_for(self, suite: Suite) -> Path:
        return self.root / (self.out or Path("reports") / slug(suite.name)).expanduser()
