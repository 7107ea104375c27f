"""What an engine may have besides its core. Each ability unlocks something.

An engine has one by having its methods. Without it, the answer says what couldn't be known.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, Protocol, TypeVar, cast, runtime_checkable

import psutil

from pytest_specdec.cache import Download
from pytest_specdec.engine import Endpoint, Request
from pytest_specdec.errors import SuiteError
from pytest_specdec.records import Finding, Launch, Reply, RunConfig
from pytest_specdec.records.replies import Crash, LoggedRequest, Silence

if TYPE_CHECKING:
    from pytest_specdec.suite import Cell
    from pytest_specdec.suite.cells import Source


TopLogprobs = dict[int, float]
AnyReply = TypeVar("AnyReply", bound=Reply)
_T = TypeVar("_T")


# Of a running server.


@runtime_checkable
class CountsDrafts(Protocol):
    """Its replies have the draft counters. That unlocks acceptance and break-even."""

    drafts: bool  # it did while it warmed up


@runtime_checkable
class Tokenizes(Endpoint, Protocol):
    """It takes and gives token ids. That unlocks raw, synthetic and cut prompts."""

    has_chat_template: bool
    has_chat_route: bool  # without it, a chat request goes as its template's tokens

    def encode(self, text: str) -> list[int]: ...

    def encode_chat(self, chat: Mapping[str, Any]) -> list[int]: ...

    def decode(self, ids: Sequence[int]) -> str: ...

    def ordinary_tokens(self) -> list[int]: ...

    def with_every_id(self, request: Request, reply: AnyReply) -> AnyReply:
        """Fills the gaps of a reply that has `lost_ids`, untimed."""


@runtime_checkable
class ReplaysRoutes(Endpoint, Protocol):
    """It sends a recorded request through that request's own route, where it can."""

    def detours(self) -> list[Finding]:
        """One for each route whose requests have had to go another way."""

    def encode_original(self, route: str, original: Mapping[str, Any]) -> list[int] | None:
        """A request's prompt as its own route reads it, if that route can tell."""

    def tokens_read(self, route: str, original: Mapping[str, Any]) -> int | None:
        """The length of a request's prompt by its own route's count, if that route can count."""


@dataclass(frozen=True, kw_only=True)
class Continuation:
    tokens: list[int]
    ended: bool
    prefill_ms: float
    top: dict[int, TopLogprobs] = field(default_factory=dict)  # by position, where it is known


@runtime_checkable
class GivesLogprobs(Tokenizes, Protocol):
    """That unlocks `near-tie` against `lossy`."""

    untimed_tokens: int  # generated so far

    def continue_greedily(
        self, ids: list[int], count: int, *, cached: bool = False, top: int = 0
    ) -> Continuation:
        """With `top`, it gives so many log-probabilities, and goes past the end of text."""

    def top_logprobs(
        self,
        ids: list[int],
        count: int,
        *,
        cached: bool = True,
        penalties: Mapping[str, Any] | None = None,
        including: Sequence[int] = (),
    ) -> TopLogprobs:
        """A server that can't list `count` tokens adds those that are `including`."""

    def may_end_text(self, ids: list[int], token: int) -> bool:
        """False if the server would go on after writing `token`."""

    def allowed_logprobs(
        self, ids: list[int], count: int, rules: str, written: str, penalties: Mapping[str, Any]
    ) -> TopLogprobs:
        """Among the tokens that a grammar allows after `written`."""


@runtime_checkable
class TimesRounds(Tokenizes, Protocol):
    """Its own clock times a single pass. That unlocks the cost of one, and a gate's threads."""

    clocks_rounds: bool


@runtime_checkable
class Watched(Protocol):
    """Its life can be seen. That unlocks memory figures, and tells a crash from a refusal."""

    started: Launch

    def processes(self) -> list[psutil.Process]:
        """None of a server that somebody else started."""

    def why_gone(self, within: float = 0) -> str | None:
        """None while the server lives."""


@runtime_checkable
class HangsUp(Protocol):
    """That unlocks a move of the sequence."""

    def abandon(self, request: Request) -> None:
        """Sends it, and hangs up in the middle of the reply."""


def lacking(endpoint: Endpoint) -> list[str]:
    """The abilities whose lack costs the user a figure or a verdict."""
    wanted: dict[str, Any] = {
        "drafts": CountsDrafts,
        "tokens": Tokenizes,
        "logprobs": GivesLogprobs,
    }
    return [name for name, ability in wanted.items() if not isinstance(endpoint, ability)]


# Of an engine.


@dataclass(frozen=True)
class Diagnosis:
    level: Literal["ok", "warning", "problem"]
    text: str  # ends with the remedy, unless all is well


@runtime_checkable
class Prepares(Protocol):
    """It fetches builds and models. That unlocks absent cells, forecasts and the doctor."""

    def locate(self) -> None:
        """Raises BuildError, or BrokenBuildError for one that is there and doesn't run."""

    def why_not(self, cell: Cell, args: Sequence[str] = ()) -> str | None:
        """Before any download. Raises SuiteError for a setting that couldn't take effect."""

    def downloads(self, cells: Sequence[Cell]) -> list[Download]:
        """What is still to fetch."""

    def check_files(self, cell: Cell) -> list[str] | None:
        """Its models' hashes, or None if one is yet to fetch. Raises ModelError for a bad one."""

    def examine(self, cells: Sequence[Cell], download: bool) -> Iterator[Diagnosis | Cell]:
        """What shows without a launch, and each cell that is fit to try."""


class Unprepared:
    """In place of an engine that doesn't prepare: all that it needs is there already."""

    def locate(self) -> None:
        return None

    def why_not(self, cell: Cell, args: Sequence[str] = ()) -> str | None:
        return None

    def downloads(self, cells: Sequence[Cell]) -> list[Download]:
        return []

    def check_files(self, cell: Cell) -> list[str] | None:
        return None

    def examine(self, cells: Sequence[Cell], download: bool) -> Iterator[Diagnosis | Cell]:
        return iter(cells)


def preparation(engine: object) -> Prepares:
    return engine if isinstance(engine, Prepares) else Unprepared()


@runtime_checkable
class Tunes(Protocol):
    """That unlocks `tune`."""

    def drafters_to_try(self, baseline: Cell) -> list[dict[str, Any]]:
        """[[target.drafter]] tables that might beat the setting of the baseline's command."""


@runtime_checkable
class SchedulesDrafts(Protocol):
    """That unlocks `tune --users`."""

    def args_for_draft_lengths(self, by_users: Mapping[int, int]) -> list[str]:
        """A drafter's arguments for that k at up to so many users. With one item, k is fixed."""


# Of an engine's module. `suite.grid.ReadsFlags` is one more.


@runtime_checkable
class RecognisesServers(Protocol):
    """That unlocks `--url`. A server that no engine recognises is taken as OpenAI-compatible."""

    def answers_at(self, source: Source) -> bool: ...


@runtime_checkable
class KnowsDrafters(Protocol):
    """That unlocks `tune --draft`."""

    def kind_of_model(self, model: str, folder: Path) -> str:
        """The drafter kind that a model was made for."""


@runtime_checkable
class ReadsSetups(Protocol):
    """That lets `init` check a preset or a llama-swap file."""

    def model_in_file(self, key: str, path: Path, name: str | None) -> str:
        """The model of that name, or the only one. `key` is the target's that names the file."""

    def starts_a_router(self, command: Sequence[str]) -> bool: ...


@runtime_checkable
class ReadsLogs(Protocol):
    """That unlocks `log`. `prompts.files.RecognisesLogs` goes with it."""

    def read_log(self, lines: Iterable[str]) -> Iterator[LoggedRequest | Crash | Silence]:
        """Each request as soon as it has ended, so that a log can be followed live."""


@runtime_checkable
class NamesBuilds(Protocol):
    """That unlocks `bisect` between two names."""

    def builds_between(self, good: str, bad: str) -> list[str]: ...


@runtime_checkable
class Repeats(Protocol):
    """That unlocks the scripts that show a fault again."""

    def script_of(
        self, config: RunConfig, requests: Sequence[Request], title: str, portable: bool = False
    ) -> str:
        """A shell script that sends the last request to a fresh server.

        If there are others, it then sends all of them to a second fresh server.
        `portable` leaves this machine's folders out.
        """

    def what_to_compare(self, cause: str) -> str:
        """In the replies to its last request, for a gate's cause."""


def needed(owner: object, ability: Callable[[], _T], what: str) -> _T:
    """`owner`, if it has the ability that `what` needs."""
    if not isinstance(owner, cast(type, ability)):
        raise SuiteError(f"This engine can't {what}. `specdec check` works with every engine.")
    return cast(_T, owner)
