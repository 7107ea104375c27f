"""Where two servers went differently through one sequence of requests, in anything but time.

Two sound builds part at near-ties, and their counts follow. So counts are compared only where the
replies were the same, and only a clear loss is a suspect.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import groupby
from typing import cast

from scipy.stats import fisher_exact

from pytest_specdec.analysis.faults.findings import INCIDENTS
from pytest_specdec.analysis.faults.symptoms import ENOUGH_ACCEPTED, had_room, leak
from pytest_specdec.records import Failure, Record
from pytest_specdec.records.pairs import Pair

_LEAST_REREAD = 16  # tokens; more than for the user's own turns, since two builds differ more
_BY_CHANCE = 0.005  # at the most, that rounding changes so many more replies on one server
_LEAST_MISCOUNT, _LEAST_WASTED = 2, 40  # tokens


@dataclass(frozen=True, kw_only=True)
class Exchange:
    """One request. A reply's `content` is the same for equal requests."""

    what: str
    ours: Record | Failure
    theirs: Record | Failure | None  # None if the other server didn't get to it
    repeats: str = ""
    may_fail: bool = False

    @property
    def pair(self) -> Pair | None:
        is_whole = isinstance(self.ours, Record) and isinstance(self.theirs, Record)
        return cast(Pair, (self.ours, self.theirs)) if is_whole else None


@dataclass(frozen=True)
class Suspect:
    kind: str  # of the finding
    at: int  # the exchange that shows it
    text: str  # completes "For that request, ..."
    is_certain: bool = False  # or it has to show again on fresh servers
    failure: Failure | None = None


def suspects(
    exchanges: Sequence[Exchange],
    other: str,
    other_drafts: bool,
    remembers: bool,
    same_settings: bool,
    ours_led: bool = True,
    always_drafts: bool = False,
    has_other_users: bool = False,
) -> list[Suspect]:
    """The first of each kind. `other` names the second server, which drafts in a gate."""
    pairs = {at: pair for at, own in enumerate(exchanges) if (pair := own.pair)}
    alike = {at: pair for at, pair in pairs.items() if _is_alike(*pair)}
    if remembers:  # its drafts depend on every earlier reply
        parted = min(pairs.keys() - alike.keys(), default=len(exchanges))
        comparable = {at: pair for at, pair in alike.items() if at < parted}
    else:
        comparable = alike
    found = [
        *_failures(exchanges, other, has_other_users),
        *_read_again(pairs, other, ours_led),
        *_overlaps(pairs, other),
    ]
    if other_drafts:
        found += _fewer_drafts(comparable, other)
        found += _miscounted_or_wasted(comparable, other) if same_settings else []
    else:
        found += _stops_on_the_same_reply(pairs)
    if always_drafts:
        found += _falls_silent(pairs, other_drafts)
    found += _leaks(exchanges)
    first: dict[str, Suspect] = {}
    for suspect in found:
        first.setdefault(suspect.kind, suspect)
    return list(first.values())


def _is_alike(ours: Record, theirs: Record) -> bool:
    """The order of overlapping requests differs from run to run, and so may their counts."""
    is_plain = ours.users == 1 and not (ours.truncated or ours.uncounted or theirs.uncounted)
    return (
        is_plain
        and not (ours.among_others or theirs.among_others)
        and _wrote_the_same(ours, theirs)
    )


def _wrote_the_same(one: Record, other: Record) -> bool:
    return (one.tokens or one.text) == (other.tokens or other.text)


def _failures(
    exchanges: Sequence[Exchange], other: str, has_other_users: bool
) -> Iterator[Suspect]:
    for at, exchange in enumerate(exchanges):
        ours, theirs = exchange.ours, exchange.theirs
        if not isinstance(ours, Failure):
            continue
        if ours.is_breakdown:
            is_excused = isinstance(theirs, Failure) and theirs.is_breakdown
        else:  # two servers may have fitted their contexts differently
            may_fail = exchange.may_fail or ours.cause == "over_context"
            is_excused = may_fail or not isinstance(theirs, Record)
        if not is_excused:
            verb = INCIDENTS.get(ours.cause, INCIDENTS["retried"])
            unlike = f", and {other} didn't" if theirs else ""
            may_be_busy = has_other_users and not ours.is_breakdown
            yield Suspect("errors", at, f"the server {verb}{unlike}", not may_be_busy, ours)


def _read_again(pairs: Mapping[int, Pair], other: str, ours_led: bool) -> Iterator[Suspect]:
    """A turn quotes the first server's reply, which the second has only if it wrote the same."""
    for at, (ours, theirs) in pairs.items():
        before = pairs.get(at - 1)
        if not (before and ours.conversation and before[0].conversation == ours.conversation):
            continue
        lost = theirs.cache_n - ours.cache_n
        is_clear = lost >= max(_LEAST_REREAD, theirs.prompt_n / 2)
        if is_clear and (ours_led or _wrote_the_same(*before)):
            text = f"it reads {lost:,} tokens again that {other} has cached"
            yield Suspect("cache-lost", at, text)


def _fewer_drafts(pairs: Mapping[int, Pair], other: str) -> Iterator[Suspect]:
    for at, (ours, theirs) in pairs.items():
        yield from _collapse(at, ours, theirs, f"on {other}")


def _stops_on_the_same_reply(pairs: Mapping[int, Pair]) -> Iterator[Suspect]:
    """Any drafter that guessed a reply once can guess it again."""
    first: dict[str, Record] = {}
    for at, (ours, _) in pairs.items():
        if _is_alike(ours, earlier := first.setdefault(ours.content, ours)):
            yield from _collapse(at, ours, earlier, "the first time")


def _falls_silent(pairs: Mapping[int, Pair], other_drafts: bool) -> Iterator[Suspect]:
    """For a drafter that drafts in every round, whatever the reply is."""
    has_drafted = False
    for at, (ours, theirs) in pairs.items():
        is_expected = theirs.draft_n if other_drafts else has_drafted
        is_alone = ours.users == 1 and not ours.among_others
        if is_expected and is_alone and had_room(ours) and not (ours.draft_n or ours.sampling):
            yield Suspect("stops-drafting", at, "it drafts nothing")
        has_drafted |= bool(ours.draft_n)


def _collapse(at: int, ours: Record, earlier: Record, where: str) -> Iterator[Suspect]:
    then, now = earlier.draft_n_accepted, ours.draft_n_accepted
    if then >= ENOUGH_ACCEPTED and not ours.draft_n:
        yield Suspect(
            "stops-drafting",
            at,
            f"it drafts nothing, where {then} drafted tokens were accepted {where}",
        )
    elif then >= ENOUGH_ACCEPTED and now <= then / 3:
        yield Suspect(
            "acceptance-collapse", at, f"{now} drafted tokens are accepted, and {then} were {where}"
        )


def _miscounted_or_wasted(pairs: Mapping[int, Pair], other: str) -> Iterator[Suspect]:
    """For the same replies, with the same settings."""
    wasted, wasted_before = 0, 0
    for at, (ours, theirs) in pairs.items():
        now, then = ours.draft_n_accepted, theirs.draft_n_accepted
        if (
            ours.draft_n == theirs.draft_n
            and now - then >= _LEAST_MISCOUNT
            and ours.stop == "limit"
        ):
            text = (
                f"it counts {now} accepted tokens for the same drafts and reply, and {other} {then}"
            )
            yield Suspect("miscounted", at, text)
        wasted, wasted_before = wasted + ours.draft_n - now, wasted_before + theirs.draft_n - then
        if wasted > 2 * wasted_before + _LEAST_WASTED:
            text = f"it has drafted {wasted} tokens in vain by then, and {other} {wasted_before}"
            yield Suspect("wasted-drafts", at, text)


def _overlaps(pairs: Mapping[int, Pair], other: str) -> Iterator[Suspect]:
    """Rounding changes some replies when requests overlap, on both servers. A fault picks one."""
    alone = {pair[0].content: pair for pair in pairs.values() if pair[0].users == 1}
    changed = {
        at: [not _wrote_the_same(*own) for own in zip(pair, alone[pair[0].content], strict=True)]
        for at, pair in pairs.items()
        if pair[0].users > 1 and pair[0].content in alone
    }
    ours, theirs = (sum(own[side] for own in changed.values()) for side in (0, 1))
    table = [[own, len(changed) - own] for own in (ours, theirs)]
    if ours and fisher_exact(table, alternative="greater").pvalue < _BY_CHANCE:
        text = f"{ours} of {len(changed)} replies differ from those to the same requests alone"
        yield Suspect("history", max(changed), f"{text}, and {theirs} on {other}")


def _leaks(exchanges: Sequence[Exchange]) -> Iterator[Suspect]:
    for step, own in groupby(enumerate(exchanges), lambda item: item[1].repeats):
        pairs = {at: pair for at, exchange in own if (pair := exchange.pair)}
        if step and (mib := leak(list(pairs.values()))):
            text = (
                f"the server still grows by {mib:.1f} MiB with each {step}, after {len(pairs) - 1}"
            )
            yield Suspect("memory-growth", max(pairs), text, is_certain=True)
