"""The core of an engine: all that it must have. `abilities.py` has what it may have.

An engine recognises a command, says how to start it with and without speculation, and answers
a request.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any, Protocol

from pytest_specdec.kinds import Kind
from pytest_specdec.machine.device import Device, Memory
from pytest_specdec.records import Finding, Hardware, ModelFile, Reply, RunConfig
from pytest_specdec.records.runs import UNIDENTIFIED

if TYPE_CHECKING:
    from pytest_specdec.suite import Cell, Suite


@dataclass(frozen=True, kw_only=True)
class Request:
    max_tokens: int
    chat: Mapping[str, Any] | None = None  # OpenAI's form; it is sent in place of `ids`
    route: str = ""  # that `chat` was recorded on, if not the chat route: see prompts/recorded.py
    original: Mapping[str, Any] = field(default_factory=dict)  # `chat` in that route's own form
    model: str = ""  # that the client named
    ids: list[int] = field(default_factory=list)  # only for a server that `Tokenizes`
    sampling: Mapping[str, Any] = field(default_factory=dict)  # the server's own for the rest
    cached: bool = False
    greedy: bool = False  # with none of the server's own samplers
    users: int = 1  # whose requests are sent at once, with this one
    # The rest come only with `ids`.
    clocked: bool = False  # the reply has each round's time, on a server that `TimesRounds`
    coin_seed: int | None = None  # each token is a coin toss between the two likeliest
    stop: tuple[str, ...] = ()
    pattern: str | None = None  # a class of characters that the reply is held to
    alongside: bool = False  # sent at the same time as the request after it
    cancelled: bool = False  # the client hangs up after a few tokens
    slot: int | None = None  # or the server chooses
    idle_s: float = 0  # sent once the server has gone to sleep, which it does after so long


def at_temperature_0(ids: list[int], config: RunConfig) -> Request:
    """As that run would send it, with the server's other samplers."""
    return Request(ids=ids, max_tokens=config.decoding["max_tokens"], sampling={"temperature": 0})


class Endpoint(Protocol):
    """A running server."""

    def generate(self, request: Request) -> Reply:
        """Raises RequestError if it is refused, and ServerError on silence."""

    def close(self) -> str:
        """Stops what we started. Returns the telling lines of its log."""


@dataclass(frozen=True, kw_only=True)
class Identity:
    """The engine's part of a run's key."""

    build: str
    arguments: list[str]
    named_files: list[str] = field(default_factory=list)
    environment: dict[str, str] = field(default_factory=dict, repr=False)  # only ever hashed


@dataclass(frozen=True, kw_only=True)
class Weights:
    files: list[ModelFile] = field(default_factory=list)
    count: int = 0

    @property
    def bytes(self) -> int:
        return sum(file.bytes for file in self.files)


@dataclass(frozen=True, kw_only=True)
class Placement:
    """Where a server runs. Servers whose memory is unknown take turns."""

    device: Device
    hardware: Hardware
    memory: Memory | None = None  # what it needs
    free_memory: Callable[[], Memory | None] = lambda: None

    def has_room(self) -> bool:
        """For one such server, now. One whose needs are unknown is taken to fill its GPU."""
        if not (self.memory and (free := self.free_memory())):
            return not self.device.gpus
        return self.memory.device <= free.device

    @classmethod
    def here(cls) -> Placement:
        device = Device.for_worker(None)
        return cls(device=device, hardware=device.hardware(build_has_gpu=True))

    @classmethod
    def elsewhere(cls) -> Placement:
        """Of a server that is already running."""
        hardware = Hardware(
            system="a running server", cpu="unknown", threads=0, cpu_features=[], gpus=[]
        )
        return cls(
            device=Device((), (), 0),
            hardware=hardware,
            memory=Memory(0),
            free_memory=lambda: Memory(math.inf, math.inf),
        )


@dataclass(frozen=True, kw_only=True)
class Description:
    """What reports say of a server. The names are those of `RunConfig`."""

    build: str = "unknown"
    defaults: dict[str, str] = field(default_factory=dict)
    extra_args: list[str] = field(default_factory=list)
    overrides: dict[str, Any] = field(default_factory=dict)
    environment: dict[str, str] = field(default_factory=dict)
    folder: str | None = None
    hidden_digest: str | None = None
    to_paste: str = ""
    diff: str | None = None
    k_flag: str | None = None
    as_typed: bool = True
    one_thread: bool = False


@dataclass(frozen=True, kw_only=True)
class Remarks:
    """What the engine sees in a command, without running it."""

    notes: list[str] = field(default_factory=list)
    findings: list[Finding] = field(default_factory=list)
    suggestions: list[str] = field(default_factory=list)
    holds_state: list[str] = field(default_factory=list)  # features that no probe covers


@dataclass(frozen=True, kw_only=True)
class Launcher:
    """How to run one cell. Only the first three are needed."""

    # Takes where to write the log. Raises ServerError or UnsupportedError.
    open: Callable[[Callable[[str], None]], Endpoint]
    command: list[str]  # empty for a server that somebody else started
    identity: Identity
    fingerprint: str = UNIDENTIFIED  # a stored run is reused only if it has the same
    open_on_one_thread: Callable[[Callable[[str], None]], Endpoint] | None = None  # for a gate
    kind: Kind | None = None
    k_limit: int | None = None
    users: int = 1  # that the command asks to serve at once
    target: Weights = Weights()
    draft: Weights = Weights()
    placement: Placement = field(default_factory=Placement.here)
    description: Description = Description()
    remarks: Remarks = Remarks()


class Engine(Protocol):
    """One build of an engine, for one suite."""

    def launcher(self, cell: Cell, args: Sequence[str] = ()) -> Launcher:
        """A baseline's has no speculation. `args` are added. Raises UnsupportedError."""


@dataclass(frozen=True, kw_only=True)
class Place:
    """Where an engine finds things, and its share of the machine."""

    root: Path  # what a relative server path starts from
    data_dir: Path | None = None
    worker: int = 0
    workers: int = 1
    earlier_builds: Callable[[], list[str]] = list  # that this project has results from
    say: Callable[[str], None] = print


class EngineModule(Protocol):
    """What an entry point in the group `pytest_specdec.engines` names.

    Its `KNOWN`, a `known.Known`, says which words of its commands may be shown.
    """

    def recognises(self, command: Sequence[str]) -> bool: ...

    def open_engine(self, server: str | None, suite: Suite, place: Place) -> Engine:
        """`server` is the build that the user named."""
