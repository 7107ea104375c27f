"""A cell's records beside those of the run that it is compared with."""

from collections import Counter
from collections.abc import Callable, Sequence
from itertools import pairwise

from pytest_specdec.records.index import Entry
from pytest_specdec.records.replies import GREEDY, Record
from pytest_specdec.records.runs import Run

Pair = tuple[Record, Record]  # the cell's, the baseline's
LoadRun = Callable[[str | None], Run | None]


def paired(run: Run, baseline: Run, with_greedy: bool = False) -> list[Pair]:
    """One pair for each prompt that both timed in one block. A baseline pairs with itself."""
    beside = {(record.block, record.prompt): record for record in baseline.records}
    pairs = {
        record.prompt: (record, other)
        for record in run.records
        if (other := beside.get((record.block, record.prompt)))
        and (with_greedy or record.variant != GREEDY)
    }
    return list(pairs.values())


def in_step(run: Run, other: Run) -> set[str]:
    """The prompts that came after the same request on both servers, so that caches compare."""
    ours, theirs = (
        {
            (before and before.prompt, record.prompt)
            for before, record in pairwise([None, *own.records])
            if record
        }
        for own in (run, other)
    )
    return {prompt for _, prompt in ours & theirs}


def on_one_clock(pairs: Sequence[Pair]) -> list[Pair]:
    """CPU times and ordinary ones don't add up. Where a gate has both, the first count."""
    return [pair for pair in pairs if pair[0].one_core] or list(pairs)


def possible(pairs: Sequence[Pair]) -> list[Pair]:
    """Those whose times make sense, however short their replies are."""
    return [pair for pair in pairs if not (pair[0].is_impossible or pair[1].is_impossible)]


def usable(pairs: Sequence[Pair]) -> list[Pair]:
    """Those that have a speed on both sides."""
    return [pair for pair in pairs if has_speed(pair)]


def has_speed(pair: Pair) -> bool:
    return not (pair[0].is_sentinel or pair[1].is_sentinel)


def lost_prompts(run: Run, pairs: Sequence[Pair]) -> dict[str, str]:
    """Prompt id -> why it has no pair."""
    kept = {record.prompt for record, _ in pairs}
    lost = (f for f in run.failures if f.prompt and f.prompt not in kept and not f.is_incident)
    return {failure.prompt: failure.cause for failure in lost}


def exclusions(run: Run, pairs: Sequence[Pair]) -> dict[str, int]:
    counts = Counter(lost_prompts(run, pairs).values())
    counts["sentinel"] = len(pairs) - len(usable(pairs))
    return dict(+counts)


def lost_too_many(lost: int, prompts: int) -> bool:
    return lost * 10 > prompts


def shared_length(ours: Sequence[object], theirs: Sequence[object]) -> int:
    pairs = zip(ours, theirs, strict=False)
    return next((i for i, (a, b) in enumerate(pairs) if a != b), min(len(ours), len(theirs)))


def runs_of(entry: Entry, load: LoadRun) -> tuple[Run, Run] | None:
    """The cell's, and its baseline's."""
    run = load(entry.run)
    baseline = run and (
        run
        if entry.drafter is None or not run.config.baseline_run
        else load(run.config.baseline_run)
    )
    return (run, baseline) if run and baseline else None
