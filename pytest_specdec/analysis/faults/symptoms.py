"""The faults that counts show: a lost cache, a drafter that stops, and a server that grows."""

import statistics
from collections.abc import Callable, Container, Iterator, Sequence
from itertools import pairwise

from pytest_specdec.analysis.basis.sample import LEAST_CACHE_LOSS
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
from pytest_specdec.records.pairs import Pair, shared_length

_ENOUGH_HITS = 3  # of the baseline's cache, to say that the other one is off
ENOUGH_ACCEPTED = 8  # tokens in one reply, for their absence from another to mean something
_LONG_ENOUGH = 20  # tokens, so that there was room for a draft
_BARREN_ROUNDS = 150  # with nothing accepted, which is more than a hard text explains
_LEAK_MIB = 0.5
WINDOW = 8  # steps


def cache_lost(pairs: Sequence[Pair], stepped: Container[str] | None = None) -> Iterator[Finding]:
    """`pairs` are in the order sent. With `stepped`, only those prompts' turns are judged."""
    hits = [pair for pair in pairs if _is_hit(pair)]
    if len(hits) >= _ENOUGH_HITS and not any(record.cache_n for record, _ in pairs):
        yield _cache_finding("the prompt cache is off", hits)
        return
    turns = [(before, pair) for before, pair in pairwise(pairs) if _is_next_turn(before, pair)]
    turns = [turn for turn in turns if stepped is None or turn[1][0].prompt in stepped]
    if lost := [pair for _, pair in turns if _is_lost(pair)]:
        cases = [Case(pair[0], _is_lost(pair), before[0].stop == "word") for before, pair in turns]
        yield _cache_finding(
            f"{len(lost)} of {len(turns)} turns read again what the baseline had cached"
            f"{only(telling(splits(cases)))}",
            lost,
        )


def _is_hit(pair: Pair) -> bool:
    return pair[1].cache_n >= LEAST_CACHE_LOSS and pair[0].users == 1


def _is_lost(pair: Pair) -> bool:
    return pair[1].cache_n - pair[0].cache_n >= LEAST_CACHE_LOSS


def _is_next_turn(before: Pair, pair: Pair) -> bool:
    """After anything else, what is cached depends on our audits, which only the baseline gets."""
    (earlier, earlier_base), (record, base) = before, pair
    follows = (earlier.launch, earlier.conversation) == (record.launch, record.conversation)
    is_alike = record.depth == base.depth and earlier.variant == record.variant == "real"
    # A turn that quotes the baseline's reply isn't cached on a server that wrote another.
    in_common = earlier_base.depth + shared_length(earlier.tokens, earlier_base.tokens)
    quotes_another = base.cache_n > in_common and earlier.text != earlier_base.text
    is_comparable = follows and is_alike and not quotes_another
    return bool(record.conversation) and _is_hit(pair) and is_comparable


def _cache_finding(what: str, lost: Sequence[Pair]) -> Finding:
    worst, base = max(lost, key=lambda pair: pair[1].cache_n - pair[0].cache_n)
    return Finding(
        "cache-lost",
        f"With speculation, {what}. For {worst.prompt} it read {worst.prompt_n:,} tokens, against "
        f"{base.prompt_n:,}. Try another build or drafter.",
    )


def stops_drafting(records: Sequence[Record]) -> Iterator[Finding]:
    """For a drafter that drafts in every round. `records` are in the order sent."""
    # A sound server may do without speculation under load.
    alone = [record for record in records if had_room(record) and record.users == 1]
    if found := _places(alone, lambda record: not record.draft_n):
        yield _drafting_finding(found, alone)


def stops_being_accepted(records: Sequence[Record]) -> Iterator[Finding]:
    """For a trained drafter. A lookup may well miss in every round, as in a list that counts up."""
    drafted = [record for record in records if had_room(record) and record.draft_n]
    if found := telling(_places(drafted, lambda record: not record.draft_n_accepted)):
        inside, outside = _sides(found[0], drafted)
        working = sum(record.draft_n_accepted >= ENOUGH_ACCEPTED for record in outside)
        is_barren = len(inside) > 1 and sum(map(_drafting_rounds, inside)) >= _BARREN_ROUNDS
        shares_a_domain = {r.domain for r in inside} & {r.domain for r in outside}
        if is_barren and shares_a_domain and 2 * working >= len(outside):
            yield _drafting_finding(found, drafted)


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


def _drafting_finding(found: Sequence[Split], records: Sequence[Record]) -> Finding:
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


def is_growing(records: Sequence[Record]) -> bool:
    return _growth(records) >= _LEAK_MIB


def leak(pairs: Sequence[Pair]) -> float:
    """MiB in each step, if that is clearly more than on the other server. Else 0."""
    ours, theirs = _growth([own for own, _ in pairs]), _growth([base for _, base in pairs])
    return ours if len(pairs) > WINDOW and ours >= 2 * max(0, theirs) + _LEAK_MIB else 0


def _growth(records: Sequence[Record]) -> float:
    """MiB in a usual step, among the last. Buffers fill during the first."""
    held = [(r.usage.ram_mib or 0) + (r.usage.vram_mib or 0) for r in records[-WINDOW - 1 :]]
    steps = [after - before for before, after in pairwise(held)]
    return statistics.median_low(steps) if steps else 0
