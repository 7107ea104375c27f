"""A log's totals and findings, in memory that doesn't grow with it."""

from collections import defaultdict, deque
from collections.abc import Iterator
from dataclasses import dataclass, replace

from pytest_specdec.analysis.faults.symptoms import stops_being_accepted, stops_drafting
from pytest_specdec.records import Finding, Record
from pytest_specdec.records.replies import Crash, LoggedRequest

CRASH = "crash"
_KEPT = 5000  # requests, at each end of the log
_LONG_CONTEXT = 1024  # tokens
_LEAST_SILENT = 3  # requests with no draft, to speak of a drafter that stopped


def has_speed(record: Record) -> bool:
    """The first token comes from the prefill, and a reply of that one takes 0.00 ms."""
    return record.token_count > 1 and record.predicted_ms > 0


@dataclass
class Totals:
    requests: int = 0
    read: int = 0  # tokens
    prefill_ms: float = 0.0
    written: int = 0
    decode_ms: float = 0.0
    drafted: int = 0
    accepted: int = 0

    def add(self, record: Record) -> None:
        self.requests += 1
        self.read += record.prompt_n
        self.prefill_ms += record.prompt_ms
        self.drafted += record.draft_n
        self.accepted += record.draft_n_accepted
        if has_speed(record):
            self.written += record.token_count - 1
            self.decode_ms += record.predicted_ms

    @property
    def ms(self) -> float:
        return self.prefill_ms + self.decode_ms

    @property
    def acceptance(self) -> float | None:
        return self.accepted / self.drafted if self.drafted else None

    @property
    def tok_per_s(self) -> float | None:
        return 1000 * self.written / self.decode_ms if self.decode_ms else None

    @property
    def prefill_share(self) -> float:
        return self.prefill_ms / self.ms if self.ms else 0.0


class Tally:
    def __init__(self) -> None:
        self.whole, self.crashes = Totals(), 0
        self.by_depth = defaultdict[int, Totals](Totals)  # by the power of 2 that it is below
        self.by_model = defaultdict[str, Totals](Totals)
        self._first, self._last = list[LoggedRequest](), deque[LoggedRequest](maxlen=_KEPT)
        self._first_crash: Crash | None = None
        self._earlier: dict[tuple[str, int | None], Record] = {}  # by model and slot
        self._read_again = Totals()

    def add(self, request: LoggedRequest) -> None:
        record = request.record
        self.whole.add(record)
        self.by_depth[max(_LONG_CONTEXT, 1 << record.depth.bit_length())].add(record)
        self.by_model[request.model].add(record)
        (self._first if len(self._first) < _KEPT else self._last).append(request)
        earlier = self._earlier.get((request.model, record.slot))
        if earlier and _reads_again(earlier, record):
            self._read_again.add(record)
        self._earlier[request.model, record.slot] = record

    def add_crash(self, crash: Crash) -> None:
        self.crashes += 1
        self._first_crash = self._first_crash or crash

    @property
    def records(self) -> list[Record]:
        """Of a very long log, those at its two ends."""
        return [request.record for request in (*self._first, *self._last)]

    def findings(self) -> list[Finding]:
        """The worst first."""
        found = [*self._crashed(), *self._drafting_stopped(), *self._cache_read_again()]
        return sorted(found, key=lambda finding: not finding.fails)

    def _crashed(self) -> Iterator[Finding]:
        if crash := self._first_crash:
            often = f" {self.crashes} times" if self.crashes > 1 else ""
            yield Finding(
                CRASH,
                f"Line {crash.line:,} says: {crash.text}. To see whether speculation is the "
                "cause, run `specdec check --health` on your command.",
                fails=True,
                headline=f"Your server crashed{often}.",
            )

    def _drafting_stopped(self) -> Iterator[Finding]:
        launches = defaultdict[tuple[str, bool], list[Record]](list)
        for record, _, has_drafter in (*self._first, *self._last):
            launches[record.launch, has_drafter].append(record)
        for (_, has_drafter), records in launches.items():
            found = [*stops_being_accepted(records)] if has_drafter else []
            if sum(has_speed(own) and not own.draft_n for own in records) >= _LEAST_SILENT:
                found += stops_drafting(records)
            if found:
                yield found[0] if has_drafter else _of_a_lookup(found[0])
                return

    def _cache_read_again(self) -> Iterator[Finding]:
        if (again := self._read_again).requests:
            yield Finding(
                "cache-read-again",
                f"{again.requests:,} of {self.whole.requests:,} requests read most of a long "
                f"context again ({again.read:,} tokens, {again.prefill_ms / self.whole.ms:.0%} of "
                "the time). Either your client changed the history, or the server lost its cache. "
                "To tell which, record a session with the `record` command, and `check` it.",
            )


def _reads_again(earlier: Record, record: Record) -> bool:
    """It is long enough to continue the slot's last request, yet little of that was cached."""
    may_continue = (
        record.launch == earlier.launch and record.depth >= earlier.depth >= _LONG_CONTEXT
    )
    return may_continue and 2 * record.cache_n < earlier.depth and record.prompt_ms > 0


def _of_a_lookup(finding: Finding) -> Finding:
    doubt = "An n-gram lookup also does that when the text stops repeating."
    return replace(finding, message=f"{finding.message} {doubt}", fails=False)
