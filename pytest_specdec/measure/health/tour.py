"""Requests that go to the speculative server, and later in the same order to the baseline."""

import time
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace

from pytest_specdec.analysis.basis.sample import Pair
from pytest_specdec.analysis.faults.cache import cache_lost
from pytest_specdec.analysis.faults.drafting import (
    silent_beyond,
    stops_drafting,
    stops_on_the_same_reply,
)
from pytest_specdec.analysis.faults.findings import IMAGES_FAIL, which_fail
from pytest_specdec.analysis.faults.memory import memory_growth
from pytest_specdec.analysis.faults.splits import Case, only, splits
from pytest_specdec.engine import Request
from pytest_specdec.measure.arm import Arm
from pytest_specdec.measure.audit import agrees
from pytest_specdec.measure.health.bench import Bench, Played
from pytest_specdec.records import Finding, Record


@dataclass(eq=False)
class _Visit:
    request: Request
    name: str
    conversation: str
    ours: Played = ""
    base: Played = ""
    is_lossy: bool = False


class Tour:
    def __init__(self, bench: Bench, covers: str, repeats: str = "") -> None:
        """`repeats` names what it does over and over, for which memory shouldn't grow."""
        self._bench, self._arm = bench, bench.arm
        self.covers, self._repeats = covers, repeats
        self.is_whole = True
        self._visits: list[_Visit] = []

    @property
    def records(self) -> list[Record]:
        return [visit.ours for visit in self._visits if isinstance(visit.ours, Record)]

    @property
    def pairs(self) -> list[Pair]:
        both = ((visit.ours, visit.base) for visit in self._visits)
        return [(a, b) for a, b in both if isinstance(a, Record) and isinstance(b, Record)]

    def ask(self, name: str, request: Request, conversation: str = "") -> Record | None:
        """None if it failed. The time that it took is set aside again, for the baseline."""
        self._bench.progress.advance(f"{self._arm.cell.id}, {name}", 1)
        self._bench.server(self._arm)
        visit, started = _Visit(request, name, conversation), time.monotonic()
        visit.ours = self._send(self._arm, visit)
        self._visits.append(visit)
        if isinstance(visit.ours, str):
            self._bench.errors.append((name, visit.ours))
        self._bench.deadline -= time.monotonic() - started
        return visit.ours if isinstance(visit.ours, Record) else None

    def fall_short(self, why: str, needs_time: bool = False) -> None:
        self.is_whole = False
        self._bench.unprobed(why, needs_time)

    def replay(self) -> None:
        """Each difference is audited at once, while the baseline has its prompt cached."""
        baseline, audits = self._arm.baseline, {}
        for visit in self._visits:
            self._bench.progress.advance(f"{baseline.cell.id}, {visit.name}", 1)
            visit.base = self._send(baseline, visit)
            ours, base, ids = visit.ours, visit.base, visit.request.ids
            if isinstance(ours, str) or isinstance(base, str) or base.truncated or not ids:
                continue
            if not agrees(ours, base, self._arm.k):
                audits[visit] = self._bench.audit(ids, ours, base)
        for visit, audit in audits.items():  # last, since measuring the rounding empties the cache
            visit.is_lossy = self._bench.is_lossy(visit.name, audit)

    def _send(self, arm: Arm, visit: _Visit) -> Played:
        request = visit.request
        outcome = self._bench.play(arm, [request])
        if isinstance(outcome, str):
            return outcome
        return replace(
            outcome,
            prompt=visit.name,
            conversation=visit.conversation,
            media=request.chat is not None,
            slot=request.slot,
        )

    def report(self, fresh: Record | None) -> None:
        """`fresh` is the speculative server's very first reply."""
        self._report_errors()
        self._report_wrong_replies()
        if not self._bench.has_found("acceptance-collapse"):  # which is the same fault
            self._report(self._stopped_drafter(fresh), _accepted_nothing)
        self._doubt_a_silent_drafter(fresh)
        self._report(cache_lost([pair for pair in self.pairs if pair[0].conversation]))
        if self._repeats:
            grown = memory_growth(self.pairs, self._repeats)
            self._report(grown, lambda visit: visit is self._visits[-1])
        if refused := next((v for v in self._visits if isinstance(v.base, str)), None):
            self.fall_short(
                f"The probe of {self.covers} fell short, since the baseline failed on "
                f"{refused.name}: {str(refused.base).rstrip('.')}."
            )

    def _report(
        self, findings: Iterable[Finding], shows_it: Callable[[_Visit], bool] = lambda _: False
    ) -> None:
        """The script has the requests up to the first that shows it."""
        count = next((n for n, visit in enumerate(self._visits, 1) if shows_it(visit)), 0)
        for finding in findings:
            if not self._bench.has_found(finding.kind):
                self._bench.report(finding, [visit.request for visit in self._visits[:count]])

    def _stopped_drafter(self, fresh: Record | None) -> Iterator[Finding]:
        if not self._arm.may_draft_nothing:
            yield from stops_drafting(self.records)
        if fresh:
            kind = self._arm.launcher.kind
            is_lookup = kind and kind.is_ngram  # what it finds depends on all of the context
            alike = [r for r in self.records if r.depth == fresh.depth or not is_lookup]
            yield from stops_on_the_same_reply(fresh, alike)

    def _doubt_a_silent_drafter(self, fresh: Record | None) -> None:
        """One short reply can't tell a drafter that has stopped from a hard text."""
        kind = self._arm.launcher.kind
        is_known = any(map(self._bench.has_found, ("stops-drafting", "acceptance-collapse")))
        if is_known or not fresh or not kind or kind.is_ngram:
            return
        if depth := silent_beyond(fresh, self.records):
            self.fall_short(
                f"No draft was accepted from a depth of {depth:,} tokens on, which may only be a "
                "hard text. Check with your own requests at that depth."
            )

    def _report_errors(self) -> None:
        cases = {
            visit: Case(visit.base, isinstance(visit.ours, str))
            for visit in self._visits
            if isinstance(visit.base, Record)
        }
        if failed := next((visit for visit, case in cases.items() if case.wrong), None):
            which = IMAGES_FAIL if failed.request.chat else which_fail(splits([*cases.values()]))
            text = f"For {failed.name}, {str(failed.ours).rstrip('.')}. That takes speculation."
            finding = Finding("errors", f"{which or ''} {text}".strip(), fails=True, headline=which)
            self._report([finding], lambda visit: visit is failed)

    def _report_wrong_replies(self) -> None:
        cases = {
            visit: Case(visit.ours, visit.is_lossy)
            for visit in self._visits
            if isinstance(visit.ours, Record)
        }
        if wrong := next((visit for visit, case in cases.items() if case.wrong), None):
            text = (
                "Replies differ from the baseline's by more than rounding"
                f"{only(splits([*cases.values()]))}. "
                f"For {wrong.name}, it is {cases[wrong].record.text!r:.50}."
            )
            self._report([Finding("history", text, fails=True)], lambda visit: visit is wrong)


def _accepted_nothing(visit: _Visit) -> bool:
    reply = visit.ours
    return isinstance(reply, Record) and not (reply.draft_n_accepted or reply.media)
