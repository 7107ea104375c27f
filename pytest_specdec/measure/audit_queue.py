"""Audits wait here until the baseline's server is up and no timing is running."""

from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial

from pytest_specdec.abilities import GivesLogprobs, Tokenizes
from pytest_specdec.analysis.change.stored import changed_parts
from pytest_specdec.analysis.output.damage import damage, parting
from pytest_specdec.analysis.output.lossless import forks_lacking
from pytest_specdec.deadline import seconds_left
from pytest_specdec.engine import Endpoint, Request
from pytest_specdec.errors import InvalidReplyError, RequestError
from pytest_specdec.measure.arm import Arm
from pytest_specdec.measure.audit import (
    MOST_FOLLOWED,
    NO_LOGPROBS,
    Auditor,
    audit_without_server,
    calibrate,
)
from pytest_specdec.measure.forks import (
    SEEDS,
    ForkPoint,
    Tosses,
    bias_against_drafts,
    find_fork_point,
    toss,
)
from pytest_specdec.measure.servers import Server, ServerPool
from pytest_specdec.records import Audit, Calibration, Fork, Record
from pytest_specdec.records.index import EDITION
from pytest_specdec.records.pairs import paired, shared_length

_ALWAYS_RESYNCED = 24  # the first so many replies of a cell
_CALIBRATIONS = (2, 8)  # at the first divergences, and at the most
_USUAL_K = 16  # where the server doesn't tell
_TOKENS_PER_SEED = 8  # what a fork costs both servers
_AUDIT_SHARE = 0.04  # of the time that is left, for following one reply past its first difference
_MOST_FORKS = 3  # of one kind, for a cell
_REQUESTS_PER_TOKEN = 1.5  # what following a token costs, in the baseline's tokens
_TOKENS_BEYOND = 12  # that a repeat runs past the difference
DOESNT_REPEAT = (
    "their text differs, and a server also differs from itself when it is asked again. "
    "Send requests with a temperature of 0, to a server that nobody else uses"
)


@dataclass(frozen=True)
class _Pending:
    arm: Arm
    reference: Arm
    record: Record
    base: Record


@dataclass(frozen=True)
class _HalfFork:
    """The cell's tosses, which wait for the baseline's."""

    arm: Arm
    place: ForkPoint
    tosses: Tosses
    generated: int


class AuditQueue:
    def __init__(
        self,
        pool: ServerPool,
        prompt_ids: Callable[[Arm, Record, Tokenizes], list[int]],
        resync_every: int,
        request: Callable[[Arm, Record, Endpoint], Request],
    ) -> None:
        self._request = request
        self._store, self._pool = pool.store, pool
        self._prompt_ids, self._resync_every = prompt_ids, resync_every
        self._pending: list[_Pending] = []
        self._half_forks: list[_HalfFork] = []
        self._fork_tries = Counter[tuple[Arm, bool]]()

    @property
    def references(self) -> list[Arm]:
        """Those that have audits waiting."""
        waiting = [item.reference for item in self._pending]
        waiting += [half.arm.reference for half in self._half_forks if half.arm.reference]
        return list(dict.fromkeys(waiting))

    def seconds_owed(self, arms: Sequence[Arm]) -> float:
        """About how long the waiting audits will take, and the forks that `arms` call for."""
        total_ms = 0.0
        for item in self._pending:
            base, reply = item.base, item.record.tokens
            followed = min(MOST_FOLLOWED, len(reply) - shared_length(reply, base.tokens))
            total_ms += 0 if base.cache_n else base.prompt_ms
            total_ms += _REQUESTS_PER_TOKEN * followed * _token_ms(base)
        for arm in arms:
            if arm.run.records and arm.run.records[-1].is_sampled and self._tosses_wanted(arm):
                total_ms += _TOKENS_PER_SEED * SEEDS * min(map(_token_ms, arm.run.records[:3]))
        return total_ms / 1000

    def add_unfinished(self, arms: Sequence[Arm], again: bool = False) -> None:
        """What was timed and not checked. With `again`, also what couldn't be checked in full."""
        for arm in (arm for arm in arms if arm.reference):
            assert arm.reference
            known = arm.reference.run.calibrations
            calibrated = any(calibration.shifts for calibration in known)
            done = {
                (audit.block, audit.prompt)
                for audit in arm.run.audits
                if not (again and (audit.error or (audit.divergences and not calibrated)))
            }
            for record, base in paired(arm.run, arm.reference.run, with_greedy=True):
                if (record.block, record.prompt) not in done:
                    self.add(arm, record, base)

    def add(self, arm: Arm, record: Record, base: Record) -> None:
        if arm.reference:
            self._add(_Pending(arm, arm.reference, record, base))

    def add_stored(self, arm: Arm, record: Record) -> None:
        """The old build isn't here to ask, so this one is asked about the old one's reply."""
        stored = arm.stored_replies[record.content]
        then = replace(record, tokens=stored.tokens, stop=stored.stop, lost_ids=False)
        if then.tokens != record.tokens:
            then = replace(then, text="", received={})  # only their digests are stored
        elif changed := changed_parts(record, stored):
            count, found = len(record.tokens), [damage(changed[0], record.parts[changed[0]], "")]
            audit = Audit(prompt=record.prompt, block=record.block, checked=count, total=count)
            return self._store.add(arm.run, replace(audit, divergences=found))
        return self._add(_Pending(arm, arm, then, record))

    def _add(self, item: _Pending) -> None:
        if not item.record.audited:
            return
        if audit := audit_without_server(item.record, item.base, item.arm.k):
            self._keep(item, audit)
        else:
            self._pending.append(item)

    def _keep(self, item: _Pending, audit: Audit) -> None:
        """A token that breaks a grammar ends its request with an error, which a retry hides."""
        for failure in item.arm.run.failures:
            if failure.is_incident and failure.prompt == audit.prompt:
                audit = replace(audit, error=f"a first try was lost ({failure.message})")
        self._store.add(item.arm.run, audit)

    def work_off(self, reference: Arm) -> None:
        # The latest first: the server still has its context, of which the earlier ones are part.
        waiting = [item for item in reversed(self._pending) if item.reference is reference]
        texts = [item for item in waiting if not (item.record.tokens or item.base.tokens)]
        for item in (item for item in waiting if item.record.tokens or item.base.tokens):
            self._keep(item, self._audit(item))
        self._audit_texts(texts)
        self._pending = [item for item in self._pending if item.reference is not reference]
        for half in [half for half in self._half_forks if half.arm.reference is reference]:
            self._half_forks.remove(half)
            self._finish_fork(half, reference)

    def forks_wanted(self, arm: Arm) -> bool:
        return bool(self._tosses_wanted(arm)) or self._wants_handicaps(arm)

    def _doubted(self, arm: Arm) -> list[Record]:
        """The replies that aren't known to match. The baseline's stands for one where it can."""
        if not arm.reference or arm.failure or "logprobs" in arm.run.lacks:
            return []
        matched = {(a.block, a.prompt) for a in arm.run.audits if not a.divergences}
        beside = {(r.block, r.prompt): r for r in arm.reference.run.records}
        return [
            base or record
            for record in arm.run.records
            if record.audited
            and (key := (record.block, record.prompt)) not in matched
            and not ((base := beside.get(key)) and base.tokens == record.tokens)
        ]

    def _wants_handicaps(self, arm: Arm) -> bool:
        if arm.run.config.edition < EDITION:  # an earlier release's run is complete without them
            return False
        if not _longest_draft(arm) or any(not fork.tosses for fork in arm.run.forks):
            return False
        return any(not own.is_sampled for own in self._doubted(arm))

    def _tosses_wanted(self, arm: Arm) -> list[bool]:
        """The kinds of sampled reply, free or constrained, that only forks can clear."""
        doubted = self._doubted(arm)
        kinds = {own.sampling.constrained for own in doubted if own.sampling and own.is_sampled}
        kinds -= {half.place.constrained for half in self._half_forks if half.arm is arm}
        return [
            kind
            for kind in forks_lacking(kinds, arm.run.forks)
            if self._fork_tries[arm, kind] < _MOST_FORKS
        ]

    def fork(self, arm: Arm) -> None:
        """The cell's half, while its server is up."""
        k = _longest_draft(arm)
        if self._wants_handicaps(arm):
            with suppress(RequestError):
                fork = self._pool.attempt(
                    arm, lambda server: bias_against_drafts(_giving_logprobs(server), k)
                )
                self._store.add(arm.run, fork)
        for constrained in self._tosses_wanted(arm):
            number = len(arm.run.forks) + self._fork_tries[arm, constrained]
            self._fork_tries[arm, constrained] += 1
            with suppress(RequestError):  # the verdict will say that forks are lacking
                self._pool.attempt(arm, partial(self._begin_fork, arm, k, constrained, number))

    def _begin_fork(self, arm: Arm, k: int, constrained: bool, number: int, server: Server) -> None:
        if place := find_fork_point(_giving_logprobs(server), k, constrained, number):
            tosses, generated = toss(server.endpoint, place, place.has_draft)
            self._half_forks.append(_HalfFork(arm, place, tosses, generated))

    def _finish_fork(self, half: _HalfFork, reference: Arm) -> None:
        with suppress(RequestError):
            tosses, generated = self._pool.attempt(
                reference, lambda server: toss(server.endpoint, half.place, needs_draft=False)
            )
            fork = Fork(
                constrained=half.place.constrained,
                tosses=half.tosses,
                baseline_tosses=tosses,
                generated=half.generated + generated,
            )
            self._store.add(half.arm.run, fork)

    def _audit(self, item: _Pending) -> Audit:
        record, count = item.record, len(item.arm.run.audits)
        resync = count < _ALWAYS_RESYNCED or count % self._resync_every == 0
        seconds = _AUDIT_SHARE * seconds_left() if resync else 0

        def follow(server: Server) -> Audit:
            endpoint = _giving_logprobs(server)
            ids = self._prompt_ids(item.reference, record, endpoint)
            auditor = Auditor(endpoint, ids, record, item.base, item.arm.k)
            return auditor.audit(seconds, either_side=item.arm is item.reference)

        try:
            audit = self._pool.attempt(item.reference, follow)
        except RequestError as error:
            total = len(record.tokens)
            return Audit(
                prompt=record.prompt, block=record.block, checked=0, total=total, error=str(error)
            )
        if any(divergence.margin is not None for divergence in audit.divergences):
            self._calibrate(item.reference, record, count)
            if not any(calibration.shifts for calibration in item.reference.run.calibrations):
                return replace(audit, error="the target's own noise couldn't be measured")
        return audit

    def _audit_texts(self, items: list[_Pending]) -> None:
        """A difference counts only if each server gives its own text again."""
        audits, pool = [parting(item.record, item.base) for item in items], self._pool
        asked = [(at, item.reference, item.base) for at, item in enumerate(items)]
        asked += [(at, item.arm, item.record) for at, item in enumerate(items)]
        for at, arm, earlier in asked:
            if audits[at].error:
                continue
            if arm.launcher.command and arm not in pool.running:  # they take turns
                pool.close()
            if error := self._why_unsteady(arm, earlier, audits[at].divergences[0].position):
                audits[at] = replace(audits[at], divergences=[], error=error)
        for item, audit in zip(items, audits, strict=True):
            self._keep(item, audit)

    def _why_unsteady(self, arm: Arm, earlier: Record, position: int) -> str | None:
        def ask_again(server: Server) -> bool:
            request = self._request(arm, earlier, server.endpoint)
            return repeats(server.endpoint, request, earlier, position)

        try:
            return None if self._pool.attempt(arm, ask_again) else DOESNT_REPEAT
        except RequestError as error:
            return str(error)

    def _calibrate(self, reference: Arm, record: Record, audited: int) -> None:
        prompt = record.prompt
        done = {
            calibration.prompt for calibration in reference.run.calibrations if calibration.shifts
        }
        if prompt in done or len(done) >= min(_CALIBRATIONS[0] + audited // 24, _CALIBRATIONS[1]):
            return

        def measure_noise(server: Server) -> Calibration:
            endpoint = _giving_logprobs(server)
            ids = self._prompt_ids(reference, record, endpoint)
            keeps = reference.cell.setup.decoding.prompt_cache
            return calibrate(
                endpoint, prompt, ids, cached=not reference.restarts, keeps_prompt=keeps
            )

        with suppress(RequestError):  # the next divergence tries again
            self._store.add(reference.run, self._pool.attempt(reference, measure_noise))


def _giving_logprobs(server: Server) -> GivesLogprobs:
    if not isinstance(server.endpoint, GivesLogprobs):
        raise InvalidReplyError(NO_LOGPROBS)
    return server.endpoint


def _longest_draft(arm: Arm) -> int:
    """0 if none was accepted."""
    accepts = any(record.draft_n_accepted for record in arm.run.records)
    return (arm.k or _USUAL_K) if accepts else 0


def _token_ms(record: Record) -> float:
    return record.predicted_ms / max(1, record.token_count)


def repeats(endpoint: Endpoint, request: Request, earlier: Record, position: int) -> bool:
    """Whether it writes its earlier text again, to well past `position`.

    Another seed shows a server that samples by default.
    """
    sampling = {**request.sampling, "seed": request.sampling.get("seed", 0) + 1}
    limit = min(earlier.max_tokens or request.max_tokens, 2 * position + _TOKENS_BEYOND)
    again = endpoint.generate(replace(request, max_tokens=limit, sampling=sampling))
    if again.stop != "limit":
        return again.text == earlier.text
    return earlier.text.startswith(again.text.rstrip("\ufffd"))
