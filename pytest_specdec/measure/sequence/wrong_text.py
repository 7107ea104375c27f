"""Whether two servers' replies to a sequence differ by more than rounding."""

import time
from contextlib import suppress

from pytest_specdec.abilities import GivesLogprobs
from pytest_specdec.analysis.faults.sequence import Suspect
from pytest_specdec.analysis.output.lossless import judge
from pytest_specdec.engine import Endpoint
from pytest_specdec.errors import RequestError, ServerError
from pytest_specdec.measure.audit import Auditor, audit_without_server, calibrate
from pytest_specdec.measure.sequence.plays import Plays
from pytest_specdec.measure.sequence.texts import PROSE
from pytest_specdec.records import Audit, Calibration

_LEAST_AUDITS = 8  # of replies that differ, however long they take


def wrong_text(plays: Plays, other: Endpoint, seconds: float) -> list[Suspect]:
    """By the word of the `other` server. These audits are no part of the run's verdict."""
    audits, noise = _audits(plays, other, time.monotonic() + seconds), list[Calibration]()
    if audits and isinstance(other, GivesLogprobs):
        with suppress(RequestError, ServerError):
            noise = [calibrate(other, "", other.encode(PROSE[:200]), cached=False)]
    if (verdict := judge(list(audits.values()), noise, len(audits))).verdict != "lossy":
        return []
    worst = verdict.cases[0].divergence
    at = next(at for at, audit in audits.items() if worst in audit.divergences)
    text = f"the reply differs from {plays.other_name}'s: {verdict.reason}"
    return [Suspect("history", at, text, is_certain=True)]


def _audits(plays: Plays, other: Endpoint, until: float) -> dict[int, Audit]:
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
        has_time = len(audits) < _LEAST_AUDITS or time.monotonic() < until
        if not audit and ids and has_time and isinstance(other, GivesLogprobs):
            with suppress(RequestError, ServerError):
                audit = Auditor(other, ids, ours, theirs, plays.arm.k).audit(0)
        if audit and audit.divergences:
            audits[at] = audit
    return audits
