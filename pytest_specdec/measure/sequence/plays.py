"""One sequence as each of two servers went through it, and whether their texts differ."""

from bisect import bisect_right
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field, fields, replace
from functools import partial
from itertools import accumulate, chain, repeat

from pytest_specdec.abilities import GivesLogprobs, HangsUp
from pytest_specdec.analysis.faults.sequence import Exchange, Suspect, suspects
from pytest_specdec.analysis.output.lossless import judge
from pytest_specdec.cache import digest
from pytest_specdec.deadline import Countdown, countdown
from pytest_specdec.engine import Endpoint
from pytest_specdec.errors import RequestError, ServerError
from pytest_specdec.measure.arm import Arm
from pytest_specdec.measure.audit import Auditor, audit_without_server, calibrate
from pytest_specdec.measure.concurrency import at_once
from pytest_specdec.measure.progress import Progress
from pytest_specdec.measure.sequence.moves import Step
from pytest_specdec.measure.sequence.texts import IMAGE, PROSE
from pytest_specdec.measure.servers import Server, ServerPool
from pytest_specdec.records import Audit, Calibration, Failure, Record, Reply, Usage

Batch = Sequence[Step]  # steps that are sent together
_LEAST_AUDITS = 8  # of replies that differ, however long they take


class Sender:
    """Unlike a timed request, a step is never tried again."""

    def __init__(self, pool: ServerPool, progress: Progress) -> None:
        self._pool, self._progress = pool, progress

    def server(self, arm: Arm, fresh: bool = False) -> Server:
        """Raises ServerError if it won't start."""
        if fresh:
            self._pool.begin_launch()
        elif arm not in self._pool.running:
            self._pool.close()
        if (server := self._pool.server(arm)) is None:
            raise ServerError(arm.failure)
        return server

    def send(self, arm: Arm, steps: Sequence[Step]) -> list[Record | Failure]:
        """At the same moment. A server that is gone or silent is stopped."""
        server = self.server(arm)
        self._progress.show(f"looking for faults: {steps[0].what}")
        with server.meter.measuring(set()):
            ask = partial(_ask, server, len(steps))
            answers = at_once(ask, steps) if steps[1:] else [ask(steps[0])]
        played: list[Record | Failure] = []
        failure = None
        for step, answer in zip(steps, answers, strict=True):
            if isinstance(answer, Reply):
                played.append(_record(step, answer, len(steps), server.meter.usage))
                continue
            if not (failure and failure.is_breakdown):  # or the server has been stopped already
                failure = self._pool.diagnose(arm, server, answer, step.what)
            played.append(failure)
        return played


def _ask(server: Server, users: int, step: Step) -> Reply | Exception:
    endpoint, request = server.endpoint, replace(step.request, users=users)
    try:
        if request.cancelled and isinstance(endpoint, HangsUp):
            endpoint.abandon(request)
            return Reply.of_text("", 0, "limit", 0, 0)
        return endpoint.generate(request)
    except (RequestError, ServerError) as error:
        return error


def _record(step: Step, reply: Reply, users: int, usage: Usage) -> Record:
    asked = replace(step.request, slot=None, cached=False, idle_s=0)
    return Record(
        **{field.name: getattr(reply, field.name) for field in fields(Reply)},
        prompt=step.what,
        content=digest([repr(asked)]),
        conversation=step.conversation,
        media=step.request.chat is IMAGE,
        users=users,
        block="",
        launch="",
        usage=usage,
    )


@dataclass
class Transcript:
    """`arm` is under test. `other` is its baseline, or the same cell on the old build."""

    arm: Arm
    other: Arm
    moments: list[Batch] = field(default_factory=list)
    answers: dict[Arm, list[Record | Failure]] = field(
        default_factory=dict
    )  # in the order of playing

    @property
    def is_gate(self) -> bool:
        return self.arm.cell.id == self.other.cell.id

    @property
    def other_name(self) -> str:
        return "the old build" if self.is_gate else "the server without speculation"

    @property
    def steps(self) -> list[Step]:
        return list(chain(*self.moments))

    @property
    def exchanges(self) -> list[Exchange]:
        ours = self.answers.get(self.arm, ())
        theirs = chain(self.answers.get(self.other, ()), repeat(None))
        return [
            Exchange(
                what=step.what, ours=own, theirs=other, repeats=step.repeats, may_fail=step.may_fail
            )
            for step, own, other in zip(self.steps, ours, theirs, strict=False)
        ]

    def suspects(self) -> list[Suspect]:
        """Those that show in the counts, with no server to ask."""
        ours, theirs = self.arm.run.config, self.other.run.config
        return suspects(
            self.exchanges,
            self.other_name,
            other_drafts=self.is_gate,
            remembers=self.arm.remembers,
            always_drafts=not self.arm.may_draft_nothing,
            ours_led=next(iter(self.answers), None) is self.arm,
            same_settings=(ours.defaults, ours.chosen_words)
            == (theirs.defaults, theirs.chosen_words),
            has_other_users=not self.arm.launcher.command,
        )

    def up_to(self, suspect: Suspect) -> list[Batch]:
        ends = list(accumulate(map(len, self.moments)))
        return self.moments[: bisect_right(ends, suspect.at) + 1]


def wrong_text(plays: Transcript, other: Endpoint, seconds: float) -> list[Suspect]:
    """By the word of the `other` server. These audits are no part of the run's verdict."""
    audits, noise = _audits(plays, other, countdown(seconds)), list[Calibration]()
    if audits and isinstance(other, GivesLogprobs):
        with suppress(RequestError, ServerError):
            noise = [calibrate(other, "", other.encode(PROSE[:200]), cached=False)]
    if (verdict := judge(list(audits.values()), noise, len(audits))).verdict != "lossy":
        return []
    worst = verdict.cases[0].divergence
    at = next(at for at, audit in audits.items() if worst in audit.divergences)
    has_margin = verdict.culprit and verdict.culprit.divergence.margin is not None
    how = " by more than rounding explains" if has_margin else f": {verdict.reason}"
    text = f"the reply differs from that of {plays.other_name}{how}"
    return [Suspect("history", at, text, is_certain=True)]


def _audits(plays: Transcript, other: Endpoint, left: Countdown) -> dict[int, Audit]:
    """Of the replies that differ, by their place. The last go first, since they are cached."""
    audits, seen, steps = dict[int, Audit](), set[tuple[str, str, str]](), plays.steps
    for at, exchange in reversed(list(enumerate(plays.exchanges))):
        if not exchange.pair:
            continue
        ours, theirs = exchange.pair
        # A request that is sent again shows the same near-tie again, which is no new evidence.
        reply = (ours.content, ours.text, theirs.text)
        if ours.truncated or theirs.truncated or ours.lost_ids or reply in seen:
            continue
        seen.add(reply)
        audit, ids = audit_without_server(ours, theirs, plays.arm.k), steps[at].request.ids
        has_time = len(audits) < _LEAST_AUDITS or left() > 0
        if not audit and ids and has_time and isinstance(other, GivesLogprobs):
            with suppress(RequestError, ServerError):
                audit = Auditor(other, ids, ours, theirs, plays.arm.k).audit(0)
        if audit and audit.divergences:
            audits[at] = audit
    return audits
