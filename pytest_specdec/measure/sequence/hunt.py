"""Play a sequence on two servers, and cut whatever differs down to the fewest requests."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace

from pytest_specdec.abilities import GivesLogprobs
from pytest_specdec.analysis.faults.sequence import Suspect
from pytest_specdec.deadline import Countdown, OutOfTime, countdown
from pytest_specdec.errors import RequestError, ServerError
from pytest_specdec.measure.arm import Arm
from pytest_specdec.measure.progress import Progress
from pytest_specdec.measure.sequence.findings import (
    breakdowns_of_the_other,
    finding_of,
    gaps,
    with_script,
)
from pytest_specdec.measure.sequence.moves import Moves, SequenceSettings, Step
from pytest_specdec.measure.sequence.plays import Batch, Sender, Transcript, wrong_text
from pytest_specdec.measure.sequence.texts import PHRASES
from pytest_specdec.measure.servers import ServerPool
from pytest_specdec.records import Failure, Finding, Record
from pytest_specdec.records.findings import Coverage

_AUDIT_SHARE = 0.5  # of a play's time
_SHRINKING_TRIES = 32
_LOGPROB_TOKENS = 24
_LEADER_SHARE = 0.45  # of the time, for the first server
_FOLLOWER_GRACE_S = 1
_FOLLOWER_TIME = 2  # times the first server's, since the second may be the slower


class _EndedError(Exception):
    """The server is gone, so the rest of the sequence would meet another past."""


class Hunt:
    def __init__(
        self, arm: Arm, other: Arm, extent: SequenceSettings, pool: ServerPool, progress: Progress
    ) -> None:
        self.arm, self._other, self._extent, self._pool = arm, other, extent, pool
        self._sender, self._plays = Sender(pool, progress), Transcript(arm, other)
        self._moves: Moves | None = None
        self._leader_s = 0.0
        self._wrong_text: list[Suspect] = []
        self._lacking_logprobs: dict[Arm, int] = {}

    def run(self, seconds: float, follow_up_s: float) -> None:
        """On fresh servers, in about `seconds`. A suspect may take `follow_up_s` more."""
        left = countdown(seconds)
        try:
            for arm in (self.arm, self._other):
                with suppress(ServerError):  # the arm has the reason
                    self._sender.server(arm, fresh=True)
                    playing_s = max(seconds - 2 * arm.load_s, seconds / 2)
                    self.play_on(arm, self._leader_s or playing_s * _LEADER_SHARE)
        except OutOfTime:
            pass
        except KeyboardInterrupt:
            self.conclude(0)
            raise
        self.conclude(max(0, left()) + follow_up_s)

    def play_on(self, arm: Arm, seconds: float) -> None:
        """The first server to play draws the sequence, from its own replies."""
        plays = self._plays
        if (
            arm not in (self.arm, self._other)
            or arm in plays.answers
            or arm.failure
            or seconds <= 0
        ):
            return
        is_first = not plays.answers
        left = countdown(
            seconds if is_first else _FOLLOWER_TIME * self._leader_s + _FOLLOWER_GRACE_S
        )
        played = plays.answers[arm] = []

        def send(steps: Sequence[Step]) -> list[Record | None]:
            answers = self._sender.send(arm, steps)
            if is_first:
                plays.moments.append(steps)
            played.extend(answers)
            if any(isinstance(own, Failure) and own.is_breakdown for own in answers):
                raise _EndedError
            return [own if isinstance(own, Record) else None for own in answers]

        with suppress(_EndedError, RequestError, ServerError):
            if is_first:
                self._leader_s = seconds
                server, is_ours = self._sender.server(arm), bool(arm.launcher.command)
                self._moves = Moves(server, is_ours, self._extent, send, left)
                self._moves.play()
            for steps in () if is_first else plays.moments:
                if left() > 0:
                    send(steps)
            self._ask_for_logprobs(arm)
        if not is_first:
            self._wrong_text = self._audit(plays)

    @property
    def seconds_owed(self) -> float:
        """What following its suspects up may take: two more plays on both servers."""
        if not self._plays.suspects():
            return 0
        return 2 * (2 * self._leader_s + self.arm.load_s + self._other.load_s)

    def conclude(self, seconds: float) -> None:
        """Adds the findings and the coverage to the run."""
        if self._moves is None or self.arm not in self._plays.answers:
            return
        left, found = countdown(seconds), self._plays.suspects()
        found += [
            own for own in self._wrong_text if own.kind not in {other.kind for other in found}
        ]
        try:
            with suppress(OutOfTime, ServerError):
                while found:
                    if (shrunk := self._shrunk(found[0], left)) or found[0].is_certain:
                        self._report(found[0], shrunk)
                    found.pop(0)
        finally:
            self._pool.close()
            for suspect in found:
                self._report(suspect)
            self._report_the_rest(self._moves)

    def _audit(self, plays: Transcript) -> list[Suspect]:
        if not (server := self._pool.running.get(self._other)):
            return []
        self._pool.give_way_to(self._other)
        return wrong_text(plays, server.endpoint, _AUDIT_SHARE * self._leader_s)

    def _shrunk(self, suspect: Suspect, left: Countdown) -> tuple[Suspect, list[Batch]] | None:
        """None if it doesn't show again. Raises OutOfTime if that couldn't be tried."""
        best: tuple[Suspect, list[Batch]] | None = None
        tries, loading_s = 0, self.arm.load_s + self._other.load_s

        def shows(moments: list[Batch]) -> bool:
            nonlocal best, tries
            tries += 1
            if left() < loading_s or tries > _SHRINKING_TRIES:
                raise OutOfTime
            plays = self._played_afresh(moments)
            found = plays.suspects() + (self._audit(plays) if suspect.kind == "history" else [])
            if again := next((own for own in found if own.kind == suspect.kind), None):
                best = again, plays.up_to(again)
            return bool(again)

        try:
            if any(map(shows, likely_subsets(self._plays.up_to(suspect)))) and best:
                delta_debugged(best[1], shows)
        except OutOfTime:
            if best is None:
                raise
        return best

    def _played_afresh(self, moments: list[Batch]) -> Transcript:
        plays = Transcript(self.arm, self._other, moments)
        for arm in (self.arm, self._other):
            self._sender.server(arm, fresh=True)
            plays.answers[arm] = []
            for steps in moments:
                if arm in self._pool.running:
                    plays.answers[arm] += self._sender.send(arm, steps)
        return plays

    def _report(self, first: Suspect, shrunk: tuple[Suspect, list[Batch]] | None = None) -> None:
        suspect, moments = shrunk or (first, self._plays.up_to(first))
        finding = finding_of(suspect, moments, self._plays, self._extent.seed, bool(shrunk))
        finding = with_script(finding, moments, self.arm, self._pool.store)
        self._pool.store.add(self.arm.run, replace(finding, requests=first.at + 1))

    def _ask_for_logprobs(self, arm: Arm) -> None:
        endpoint = self._sender.server(arm).endpoint
        if self._extent.is_long and isinstance(endpoint, GivesLogprobs):
            answer = endpoint.continue_greedily(endpoint.encode(PHRASES[0]), _LOGPROB_TOKENS, top=2)
            self._lacking_logprobs[arm] = len(answer.tokens) - sum(
                len(top) > 1 for top in answer.top.values()
            )

    def _report_the_rest(self, moves: Moves) -> None:
        exchanges, run = self._plays.exchanges, self.arm.run
        compared = sum(bool(own.theirs) for own in exchanges)
        covered = [name for name, steps in moves.covered.items() if steps <= compared]
        found = [*breakdowns_of_the_other(self._plays), *self._lost_logprobs()]
        if self._extent.is_long:
            found += gaps(
                self.arm, [own for own in (*moves.covered, *moves.skipped) if own not in covered]
            )
        elif self._plays.is_gate and self.arm.cell.speculation and not (covered or run.findings):
            text = "There was no time for the sequence of requests. Raise the budget."
            found.append(Finding("unconfirmed", text, needs_time=True))
        told = {finding.kind for finding in run.findings}
        for finding in (own for own in found if own.kind not in told):
            self._pool.store.add(run, finding)
        records = [pair[0] for own in exchanges if (pair := own.pair)]
        coverage = Coverage(
            probes=compared,
            depth=max((record.depth for record in records if not record.truncated), default=0),
            users=max((record.users for record in records), default=1),
            covered=covered,
            drafted=sum(record.draft_n for record in records),
            seed=self._extent.seed,
        )
        self._pool.store.add(run, coverage)

    def _lost_logprobs(self) -> Iterator[Finding]:
        ours, theirs = (
            self._lacking_logprobs.get(arm, math.inf) for arm in (self.arm, self._other)
        )
        if theirs < ours < math.inf:
            text = f"{ours} of {_LOGPROB_TOKENS} tokens come without their log-probabilities."
            yield Finding("logprobs", f"{text} If your client uses those, turn speculation off.")


def likely_subsets(whole: list[Batch]) -> Iterator[list[Batch]]:
    """The last step, then more and more before it, after the first request that was the same."""
    same = [steps for steps in whole[:-1] if steps[0].request == whole[-1][0].request][:1]
    size = 1
    while size + len(same) < len(whole):
        yield [*same * (size > 1), *whole[-size:]]
        size *= 3
    yield whole


def delta_debugged(moments: list[Batch], shows: Callable[[list[Batch]], bool]) -> None:
    """Halves, then quarters, then single steps, for as long as the fault still `shows`."""
    size = (len(moments) - 1) // 2 or 1
    while size:
        at = 0
        while at + size < len(moments):
            if shows(fewer := moments[:at] + moments[at + size :]):
                moments = fewer
            else:
                at += size
        size //= 2
