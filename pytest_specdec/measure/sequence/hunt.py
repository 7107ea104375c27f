"""Play a sequence on two servers, and cut whatever differs down to the fewest requests."""

import math
import time
from bisect import bisect_right
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import accumulate, chain, repeat

from pytest_specdec.abilities import GivesLogprobs, Repeats
from pytest_specdec.analysis.faults.sequence import Exchange, Suspect, Trouble, suspects
from pytest_specdec.analysis.output.lossless import judge
from pytest_specdec.deadline import OutOfTime
from pytest_specdec.errors import RequestError, ServerError
from pytest_specdec.measure.arm import Arm
from pytest_specdec.measure.audit import Auditor, audit_without_server, calibrate
from pytest_specdec.measure.pool import ServerPool
from pytest_specdec.measure.progress import Progress
from pytest_specdec.measure.sequence.moves import Extent, Moves, Step
from pytest_specdec.measure.sequence.player import Played, Player
from pytest_specdec.measure.sequence.shrinking import Moment, leave_out_the_needless, likely_parts
from pytest_specdec.measure.sequence.texts import PHRASES, PROSE
from pytest_specdec.records import Audit, Calibration, Finding, Record
from pytest_specdec.records.findings import Coverage
from pytest_specdec.registry import engine_module
from pytest_specdec.remedies import remedy

_LEAST_AUDITS, _AUDIT_SHARE = 8, 0.5  # of replies that differ; more, in so much of a play's time
_SHRINKING_TRIES = 32
_LOGPROB_TOKENS = 24
_LEADER_SHARE = 0.45  # of the time, for the first server
_FOLLOWER_GRACE_S = 1
_FOLLOWER_TIME = 2  # times the first server's, since the second may be the slower


class _EndedError(Exception):
    """The server is gone, so the rest of the sequence would meet another past."""


class Hunt:
    """`arm` is under test. `other` is its baseline, or the same cell on the old build."""

    def __init__(
        self, arm: Arm, other: Arm, extent: Extent, pool: ServerPool, progress: Progress
    ) -> None:
        self.arm, self._other, self._extent = arm, other, extent
        self._player = Player(pool, progress)
        self._is_gate = arm.cell.id == other.cell.id
        self._other_name = "the old build" if self._is_gate else "the baseline"
        self._moments: list[Moment] = []
        self._played: dict[Arm, list[Played]] = {}
        self._moves: Moves | None = None
        self._leader_s = 0.0
        self._noise: list[Calibration] = []
        self._wrong_text: list[Suspect] = []
        self._lacking_logprobs: dict[Arm, int] = {}

    def run(self, seconds: float, follow_up_s: float) -> None:
        """On fresh servers, in about `seconds`. A suspect may take `follow_up_s` more."""
        end = time.monotonic() + seconds
        try:
            for arm in (self.arm, self._other):
                with suppress(ServerError):  # the arm has the reason
                    self._player.server(arm, fresh=True)
                    playing_s = max(seconds - 2 * arm.load_s, seconds / 2)
                    self.play_on(arm, self._leader_s or playing_s * _LEADER_SHARE)
        except OutOfTime:
            pass
        except KeyboardInterrupt:
            self.conclude(0)
            raise
        self.conclude(max(0, end - time.monotonic()) + follow_up_s)

    def play_on(self, arm: Arm, seconds: float) -> None:
        """The first server to play draws the sequence, from its own replies."""
        if arm not in (self.arm, self._other) or arm in self._played or arm.failure or seconds <= 0:
            return
        is_first, began = not self._played, time.monotonic()
        played = self._played[arm] = []

        def send(steps: Sequence[Step]) -> list[Record | None]:
            answers = self._player.send(arm, steps)
            if is_first:
                self._moments.append(steps)
            played.extend(answers)
            if any(isinstance(own, Trouble) and own.cause != "error" for own in answers):
                raise _EndedError
            return [own if isinstance(own, Record) else None for own in answers]

        with suppress(_EndedError, RequestError, ServerError):
            if is_first:
                self._leader_s = seconds
                server, is_ours = self._player.server(arm), bool(arm.launcher.command)
                self._moves = Moves(
                    server, is_ours, self._extent, send, lambda: began + seconds - time.monotonic()
                )
                self._moves.play()
            for steps in () if is_first else self._moments:
                if time.monotonic() - began < _FOLLOWER_TIME * self._leader_s + _FOLLOWER_GRACE_S:
                    send(steps)
            self._ask_for_logprobs(arm)
        if len(self._played) == 2 and self._other in self._player.pool.running:
            self._wrong_text = self._audited(self._moments, self._played)

    @property
    def seconds_owed(self) -> float:
        """What following its suspects up may take: two more plays on both servers."""
        if not self._suspects(self._moments, self._played):
            return 0
        return 2 * (2 * self._leader_s + self.arm.load_s + self._other.load_s)

    def conclude(self, seconds: float) -> None:
        """Adds the findings and the coverage to the run."""
        if self._moves is None or self.arm not in self._played:
            return
        end, found = time.monotonic() + seconds, self._suspects(self._moments, self._played)
        found += [
            own for own in self._wrong_text if own.kind not in {other.kind for other in found}
        ]
        try:
            with suppress(OutOfTime, ServerError):
                while found:
                    if shown := self._shrunk(found[0], end):
                        self._report(*shown, requests=found[0].at + 1)
                    elif found[0].is_certain:
                        self._report_as_first_seen(found[0])
                    found.pop(0)
        finally:
            self._player.pool.close()
            for suspect in found:
                self._report_as_first_seen(suspect)
            self._report_the_rest()

    def _exchanges(
        self, moments: Sequence[Moment], played: Mapping[Arm, list[Played]]
    ) -> list[Exchange]:
        steps, theirs = chain(*moments), chain(played.get(self._other, ()), repeat(None))
        return [
            Exchange(
                what=step.what,
                ours=ours,
                theirs=other,
                repeats=step.repeats,
                may_fail=step.may_fail,
            )
            for step, ours, other in zip(steps, played.get(self.arm, ()), theirs, strict=False)
        ]

    def _suspects(
        self, moments: Sequence[Moment], played: Mapping[Arm, list[Played]]
    ) -> list[Suspect]:
        ours, theirs = self.arm.run.config, self._other.run.config
        return suspects(
            self._exchanges(moments, played),
            self._other_name,
            other_drafts=self._is_gate,
            remembers=self.arm.remembers,
            always_drafts=not self.arm.may_draft_nothing,
            ours_led=next(iter(self._played), None) is self.arm,
            same_settings=(ours.defaults, ours.chosen_words)
            == (theirs.defaults, theirs.chosen_words),
        )

    def _audited(
        self, moments: Sequence[Moment], played: Mapping[Arm, list[Played]]
    ) -> list[Suspect]:
        """Whether replies differ by more than rounding, by the other server's word."""
        endpoint, audits = self._player.server(self._other).endpoint, dict[int, Audit]()
        until = time.monotonic() + _AUDIT_SHARE * self._leader_s
        seen: set[tuple[str, str, str]] = set()
        asked = list(
            enumerate(zip(chain(*moments), self._exchanges(moments, played), strict=False))
        )
        for at, (step, exchange) in reversed(asked):
            if not exchange.pair:
                continue
            ours, theirs = exchange.pair
            # A request that is sent again shows the same near-tie again, which is no new evidence.
            reply = (ours.content, ours.text, theirs.text)
            if ours.truncated or theirs.truncated or ours.lost_ids or reply in seen:
                continue
            seen.add(reply)
            audit = audit_without_server(ours, theirs, self.arm.k)
            if (
                not audit
                and step.request.ids
                and isinstance(endpoint, GivesLogprobs)
                and (len(audits) < _LEAST_AUDITS or time.monotonic() < until)
            ):
                with suppress(RequestError, ServerError):
                    audit = Auditor(endpoint, step.request.ids, ours, theirs, self.arm.k).audit(0)
            if audit and audit.divergences:
                audits[at] = audit
        if audits and isinstance(endpoint, GivesLogprobs) and not self._noise:
            with suppress(RequestError, ServerError):
                self._noise = [calibrate(endpoint, "", endpoint.encode(PROSE[:200]), cached=False)]
        if (verdict := judge(list(audits.values()), self._noise, len(audits))).verdict != "lossy":
            return []
        at = next(
            at for at, audit in audits.items() if verdict.cases[0].divergence in audit.divergences
        )
        text = f"the reply differs from {self._other_name}'s: {verdict.reason}"
        return [Suspect("history", at, text, is_certain=True)]

    def _up_to(self, suspect: Suspect, moments: Sequence[Moment]) -> list[Moment]:
        return list(moments[: bisect_right(list(accumulate(map(len, moments))), suspect.at) + 1])

    def _shrunk(self, suspect: Suspect, end: float) -> tuple[Suspect, list[Moment]] | None:
        """None if it doesn't show again. Raises OutOfTime if that couldn't be tried."""
        whole, tries = self._up_to(suspect, self._moments), 0
        best: tuple[Suspect, list[Moment]] | None = None

        def shows(moments: list[Moment]) -> bool:
            nonlocal best, tries
            tries += 1
            if (
                time.monotonic() + self.arm.load_s + self._other.load_s > end
                or tries > _SHRINKING_TRIES
            ):
                raise OutOfTime
            if again := self._again(suspect.kind, moments):
                best = again, self._up_to(again, moments)
            return bool(again)

        try:
            if any(map(shows, likely_parts(whole))) and best:
                leave_out_the_needless(best[1], shows)
        except OutOfTime:
            if best is None:
                raise
        return best

    def _again(self, kind: str, moments: list[Moment]) -> Suspect | None:
        played: dict[Arm, list[Played]] = {}
        for arm in (self.arm, self._other):
            self._player.server(arm, fresh=True)
            played[arm] = []
            for steps in moments:
                if arm in self._player.pool.running:
                    played[arm] += self._player.send(arm, steps)
        found = self._suspects(moments, played)
        if kind == "history" and self._other in self._player.pool.running:
            found += self._audited(moments, played)
        return next((own for own in found if own.kind == kind), None)

    def _report_as_first_seen(self, suspect: Suspect) -> None:
        moments = self._up_to(suspect, self._moments)
        self._report(suspect, moments, requests=suspect.at + 1, is_confirmed=False)

    def _report(
        self, suspect: Suspect, moments: list[Moment], requests: int, is_confirmed: bool = True
    ) -> None:
        *before, last = (steps[0].what for steps in moments)
        headline = f"For {last}, {suspect.text}."
        parts = [headline, _what_it_takes(before) if is_confirmed else None, self._cause(suspect)]
        text = " ".join([*filter(None, parts), f"The seed was {self._extent.seed}."])
        # Against a baseline, a lost cache is a cost of speculation, which the time saved has.
        fails = self._is_gate or suspect.kind != "cache-lost"
        finding = Finding(suspect.kind, text, fails, headline, requests=requests)
        if not (is_confirmed or suspect.is_certain):
            text = f"{text} There was no time to see whether that repeats."
            finding = Finding("unconfirmed", text, needs_time=True)
        run, store = self.arm.run, self._player.pool.store
        if isinstance(engine := engine_module(run.config.engine), Repeats):
            sent = [
                replace(step.request, alongside=step is not steps[-1])
                for steps in moments
                for step in steps
            ]
            finding = replace(finding, script=store.path_beside(run.name, f"{finding.kind}.sh"))
            store.files.write(
                str(finding.script), engine.script_of(run.config, sent, text).encode()
            )
        store.add(run, finding)

    def _cause(self, suspect: Suspect) -> str | None:
        """An error may be the first sign of a crash, whose log says more."""
        troubles = [own for own in self._played[self.arm] if isinstance(own, Trouble)]
        fatal = next((own for own in troubles if own.cause != "error"), suspect.trouble)
        return f"The cause: {fatal.message.rstrip('.')}." if fatal and suspect.trouble else None

    def _ask_for_logprobs(self, arm: Arm) -> None:
        endpoint = self._player.server(arm).endpoint
        if self._extent.is_long and isinstance(endpoint, GivesLogprobs):
            answer = endpoint.continue_greedily(endpoint.encode(PHRASES[0]), _LOGPROB_TOKENS, top=2)
            self._lacking_logprobs[arm] = len(answer.tokens) - sum(
                len(top) > 1 for top in answer.top.values()
            )

    def _report_the_rest(self) -> None:
        assert self._moves
        exchanges, run = self._exchanges(self._moments, self._played), self.arm.run
        compared = [own for own in exchanges if own.theirs]
        records = [pair[0] for own in exchanges if (pair := own.pair)]
        covered = [name for name, steps in self._moves.covered.items() if steps <= len(compared)]
        found = list(self._remarks(exchanges))
        if self._extent.is_long:
            found += self._gaps(
                [
                    name
                    for name in (*self._moves.covered, *self._moves.skipped)
                    if name not in covered
                ]
            )
        elif self._is_gate and self.arm.cell.speculation and not covered:
            text = "There was no time for the sequence of requests. Raise the budget."
            found.append(Finding("unconfirmed", text, needs_time=True))
        told = {finding.kind for finding in run.findings}
        for finding in (own for own in found if own.kind not in told):
            self._player.pool.store.add(run, finding)
        coverage = Coverage(
            probes=len(compared),
            depth=max((record.depth for record in records if not record.truncated), default=0),
            users=max((record.users for record in records), default=1),
            covered=covered,
            drafted=sum(record.draft_n for record in records),
            seed=self._extent.seed,
        )
        self._player.pool.store.add(run, coverage)

    def _remarks(self, exchanges: Sequence[Exchange]) -> Iterator[Finding]:
        for own in exchanges:
            if isinstance(own.theirs, Trouble) and own.theirs.cause != "error":
                headline = f"For {own.what}, {self._other_name} broke down."
                yield Finding(
                    "errors", f"{headline} {own.theirs.message}", not self._is_gate, headline
                )
        ours, theirs = (
            self._lacking_logprobs.get(arm, math.inf) for arm in (self.arm, self._other)
        )
        if theirs < ours < math.inf:
            text = f"{ours} of {_LOGPROB_TOKENS} tokens come without their log-probabilities."
            yield Finding("logprobs", f"{text} If your client uses those, turn speculation off.")

    def _gaps(self, skipped: Sequence[str]) -> Iterator[Finding]:
        if skipped:
            advice = f"Raise it{remedy(', or lower --depth')}."
            text = f"The budget didn't cover {', '.join(skipped)}. {advice}"
            yield Finding("unprobed", text, needs_time=True)
        launch = self.arm.run.launches[-1]
        features = [
            *self.arm.launcher.remarks.holds_state,
            *(m for m in launch.media if m != "vision"),
        ]
        if features:
            yield Finding(
                "unprobed", f"No probe covers {', '.join(features)}, which the command turns on."
            )
        if not self.arm.launcher.command:
            text = (
                "A running server gets no image, sleep, hang-up or full context. Give its command."
            )
            yield Finding("unprobed", text)


def _what_it_takes(before: Sequence[str]) -> str:
    if not before:
        return "It shows on a fresh server."
    past = " and ".join(before) if len(before) < 4 else f"{len(before)} other requests"
    return f"It shows after {past}."
