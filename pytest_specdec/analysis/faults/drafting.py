"""Whether a drafter that worked has stopped: beyond a depth, after a request, or in a slot."""

from collections.abc import Callable, Iterator, Sequence

from pytest_specdec.analysis.faults.splits import (
    DEPTH,
    ORDER,
    SLOT,
    Case,
    Split,
    only,
    splits,
    telling,
)
from pytest_specdec.records import Finding, Record

ENOUGH_ACCEPTED = 8  # tokens in one reply, for their absence from another to mean something
_LONG_ENOUGH = 20  # tokens, so that there was room for a draft
_BARREN_ROUNDS = 150  # with nothing accepted, which is more than a hard text explains


def stops_drafting(records: Sequence[Record]) -> Iterator[Finding]:
    """For a drafter that drafts in every round. `records` are in the order sent."""
    # A sound server may do without speculation under load.
    alone = [record for record in records if had_room(record) and record.users == 1]
    if found := _places(alone, lambda record: not record.draft_n):
        yield _finding(found, alone)


def stops_being_accepted(records: Sequence[Record]) -> Iterator[Finding]:
    """For a trained drafter. A lookup may well miss in every round, as in a list that counts up."""
    drafted = [record for record in records if had_room(record) and record.draft_n]
    if found := telling(_places(drafted, lambda record: not record.draft_n_accepted)):
        inside, outside = _sides(found[0], drafted)
        working = sum(record.draft_n_accepted >= ENOUGH_ACCEPTED for record in outside)
        is_barren = len(inside) > 1 and sum(map(_drafting_rounds, inside)) >= _BARREN_ROUNDS
        shares_a_domain = {r.domain for r in inside} & {r.domain for r in outside}
        if is_barren and shares_a_domain and 2 * working >= len(outside):
            yield _finding(found, drafted)


def had_room(record: Record) -> bool:
    """A sound server may do without speculation for images."""
    is_exempt = record.media or record.truncated or record.is_impossible or record.uncounted
    return record.token_count >= _LONG_ENOUGH and not is_exempt


def _drafting_rounds(record: Record) -> int:
    """Where a reply doesn't list its rounds, the most that there can have been."""
    if record.drafted:
        return len(record.drafted) - record.drafted.count(0)
    return min(record.rounds, record.draft_n)


def _places(records: Sequence[Record], is_wrong: Callable[[Record], bool]) -> list[Split]:
    """The depths, orders and slots that have every wrong reply, and no other."""
    found = splits([Case(record, is_wrong(record)) for record in records])
    return [split for split in found if split.by in (SLOT, DEPTH, ORDER) and split.is_clean]


def _sides(split: Split, records: Sequence[Record]) -> tuple[list[Record], list[Record]]:
    inside = {id(case.record): case.record for case in split.members}
    return list(inside.values()), [record for record in records if id(record) not in inside]


def _finding(found: Sequence[Split], records: Sequence[Record]) -> Finding:
    inside, outside = _sides(found[0], records)
    stops = "stops being accepted" if any(r.draft_n for r in inside) else "stops drafting"
    return Finding(
        "stops-drafting",
        f"The drafter {stops}{only(found)}. Drafts gave {_counts(inside)} tokens there, and "
        f"{_counts(outside)} elsewhere. Try another build or drafter.",
        fails=True,
        headline="Your drafter stops working on some requests.",
    )


def _counts(records: Sequence[Record]) -> str:
    accepted = sum(record.draft_n_accepted for record in records)
    return f"{accepted:,} of {sum(record.token_count for record in records):,}"
