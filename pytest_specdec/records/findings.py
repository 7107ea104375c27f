"""Something that went wrong with a cell, besides its speed and its output."""

from dataclasses import dataclass, field

IMAGES, SLEEP, SHARED_CONTEXT = "images", "sleep", "a full shared context"  # in `Coverage`
OF_STATE = (
    "history",
    "acceptance-collapse",
    "memory-growth",
    "logprobs",
    "cache-lost",
    "stops-drafting",
    "miscounted",
    "wasted-drafts",
)


@dataclass(frozen=True)
class Finding:
    kind: str
    message: str  # ends with the remedy, where there is one
    fails: bool = False  # the cell's tests, and the exit status
    headline: str | None = None  # where its kind and message don't make one
    script: str | None = None  # in the results folder, which shows it again
    needs_time: bool = False  # a larger budget would mend it
    requests: int = 0  # of the seeded sequence, up to the one that showed it

    @property
    def sentence(self) -> str:
        return f"{self.kind}: {self.message}"

    @property
    def to_see(self) -> str:
        return f" To see it, from the results folder: sh {self.script}" if self.script else ""

    def __str__(self) -> str:
        return self.sentence + self.to_see


@dataclass(frozen=True, kw_only=True)
class Coverage:
    """How far a seeded sequence got on both servers."""

    probes: int  # its requests
    depth: int = 0
    users: int = 1
    covered: list[str] = field(default_factory=list)  # such as "2 slots" and "sleep"
    seed: int | None = None
    drafted: int = 0  # tokens
