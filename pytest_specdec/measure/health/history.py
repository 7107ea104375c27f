"""Whether a reply depends on the one or two requests before it."""

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from pytest_specdec.analysis.faults.drafting import ENOUGH_ACCEPTED
from pytest_specdec.engine import Request
from pytest_specdec.measure.arm import Arm
from pytest_specdec.measure.audit import agrees
from pytest_specdec.measure.health.bench import Bench, Played
from pytest_specdec.measure.health.stresses import PLAIN, Probe, Step, Stresses
from pytest_specdec.records import Finding

_SHRINKING_TRIES = 10


@dataclass(frozen=True)
class _Symptom:
    kind: str
    text: str


@dataclass(frozen=True)
class _Suspect:
    history: list[Step]  # since the launch
    probe: Probe
    outcome: Played
    symptom: _Symptom


class History:
    """All probes share a launch. Only a suspect that is more than rounding costs fresh ones."""

    def __init__(self, bench: Bench, stresses: Stresses) -> None:
        self._bench, self._arm, self._stresses = bench, bench.arm, stresses
        self._first: dict[tuple[Arm, str], Played] = {}  # by subject, to compare later ones with
        self._fresh: set[tuple[Arm, str]] = set()  # those that were a server's very first
        self._history: list[Step] = []
        self._suspects: dict[tuple[str, _Symptom], _Suspect] = {}

    def probe(self, seconds: float) -> int:
        """On a fresh server. Returns how many probes ran."""
        deadline, probes = time.monotonic() + seconds, list(self._stresses.probes())
        self._fresh.add((self._arm, PLAIN))
        self._first[self._arm, PLAIN] = self._bench.play(self._arm, self._requests([], PLAIN))
        self._bench.pool.close()  # a drafter may keep only its first request, so another is first
        for count, probe in enumerate(probes):
            if time.monotonic() > deadline:
                text = f"Only {count} of {len(probes)} pairs of stresses ran. Raise the budget."
                self._bench.unprobed(text, needs_time=True)
                return count
            self._bench.progress.advance(
                f"{self._arm.cell.id}, probe {count + 1} of {len(probes)}", 1
            )
            self._run(probe)
        return len(probes)

    def _run(self, probe: Probe) -> None:
        requests = self._requests(probe.before, probe.subject)
        outcome = self._bench.play(self._arm, requests)
        self._first.setdefault((self._arm, probe.subject), outcome)
        history = [*self._history, *probe.before]
        if symptom := self._symptom(self._arm, probe.subject, outcome):
            suspect = _Suspect(history, probe, outcome, symptom)
            self._suspects.setdefault((probe.subject, symptom), suspect)
        is_alive = self._arm in self._bench.pool.running
        self._history = [*history, Step(probe.subject, requests[-1])] if is_alive else []

    def excuse_rounding(self) -> None:
        """Drop the suspects that rounding explains. That needs the baseline's server."""
        self._suspects = {
            key: own
            for key, own in self._suspects.items()
            if not self._is_rounding(own.probe.subject, own.outcome)
        }

    def confirm(self) -> None:
        """Past the budget, only the first suspect of each kind is followed up."""
        tried = set()
        for suspect in self._suspects.values():
            kind = suspect.symptom.kind
            is_late = kind in tried and self._bench.seconds_left < 0
            if not (is_late or self._bench.has_found(kind)):
                tried.add(kind)
                self._confirm(suspect)

    def _confirm(self, suspect: _Suspect) -> None:
        """It must show again on a fresh server, not on the baseline, and be more than rounding."""
        history, subject, kind = suspect.history, suspect.probe.subject, suspect.symptom.kind
        seen: dict[int, tuple[Played, _Symptom]] = {}

        def shows(steps: list[Step]) -> bool:
            outcome, symptom = self._on_fresh(self._arm, steps, subject)
            if symptom and symptom.kind == kind:
                seen[len(steps)] = outcome, symptom
            return bool(symptom and symptom.kind == kind)

        recent = len(suspect.probe.before)
        # The probe's own requests first, then a few more, then all since the launch.
        starts = dict.fromkeys(max(0, len(history) - n) for n in (recent, recent + 3, len(history)))
        steps = next((history[start:] for start in starts if shows(history[start:])), None)
        if steps is None or self._is_rounding(subject, seen[len(steps)][0]):
            return
        steps = _shortest(steps, lambda fewer: self._bench.seconds_left > 0 and shows(fewer))
        base, base_symptom = self._on_fresh(self._arm.baseline, steps, subject)
        baseline_has_it = base_symptom and base_symptom.kind == kind
        if not baseline_has_it or self._is_rounding(subject, base):
            self._report(steps, subject, seen[len(steps)][1])

    def _on_fresh(
        self, arm: Arm, steps: Sequence[Step], subject: str
    ) -> tuple[Played, _Symptom | None]:
        if (arm, subject) not in self._fresh:
            self._bench.pool.close()
            self._first[arm, subject] = self._bench.play(arm, self._requests([], subject))
            self._fresh.add((arm, subject))
        self._bench.pool.close()
        outcome = self._bench.play(arm, self._requests(steps, subject))
        return outcome, self._symptom(arm, subject, outcome)

    def _requests(self, steps: Sequence[Step], subject: str) -> list[Request]:
        cached = any(step.request.cached for step in steps[-2:])
        return [
            *(step.request for step in steps),
            replace(self._stresses.subjects[subject], cached=cached),
        ]

    def _symptom(self, arm: Arm, subject: str, now: Played) -> _Symptom | None:
        first = self._first[arm, subject]
        if isinstance(now, str):
            return _Symptom("errors", now)
        if isinstance(first, str):
            return None
        if not agrees(now, first):
            return _Symptom("history", f"the reply is {now.text!r:.50}, not {first.text!r:.50}")
        before, after = first.draft_n_accepted, now.draft_n_accepted
        text = f"{after} drafted tokens are accepted, not {before}"
        if before >= ENOUGH_ACCEPTED and after <= before / 3:
            return _Symptom("acceptance-collapse", text)
        moved = abs(after - before) >= max(ENOUGH_ACCEPTED, max(after, before) / 3)
        return _Symptom("history", text) if moved and not arm.remembers else None

    def _is_rounding(self, subject: str, outcome: Played) -> bool:
        first = self._first[self._arm, subject]
        if isinstance(outcome, str) or isinstance(first, str):
            return False
        if agrees(outcome, first):
            return False
        audit = self._bench.audit(self._stresses.subjects[subject].ids, outcome, first)
        return not self._bench.is_lossy(subject, audit)

    def _report(self, steps: list[Step], subject: str, symptom: _Symptom) -> None:
        names = [step.what for step in steps]
        past = " and ".join(names) if len(names) < 4 else f"{len(names)} other requests"
        when = f"After {past}, for {subject}" if steps else f"For {subject}"
        fresh = "" if symptom.kind == "errors" else " as on a fresh server"
        text = f"{when}, {symptom.text}{fresh}. That takes speculation."
        self._bench.report(Finding(symptom.kind, text, fails=True), self._requests(steps, subject))


def _shortest(steps: list[Step], shows: Callable[[list[Step]], bool]) -> list[Step]:
    """Leave out halves, then quarters, then single requests, for as long as it still shows."""
    size, tries = max(1, len(steps) // 2), _SHRINKING_TRIES + 2 * len(steps).bit_length()
    while size:
        at = 0
        while at < len(steps) and len(steps) > 1 and tries:
            tries -= 1
            if shows(fewer := steps[:at] + steps[at + size :]):
                steps = fewer
            else:
                at += size
        size //= 2
    return steps
