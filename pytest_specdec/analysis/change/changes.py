"""What two builds timed on the same work, and the changes that it shows after each launch."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from pytest_specdec.analysis.basis.comparison import Comparison, PairedTimes, Speedup
from pytest_specdec.analysis.basis.intervals import Noise
from pytest_specdec.analysis.basis.sample import Sample
from pytest_specdec.analysis.change.threads import Threads
from pytest_specdec.records import Record, StoredCell
from pytest_specdec.records.pairs import Pair, on_one_clock, possible, usable

_ENOUGH_STORED_LAUNCHES = 4  # to estimate the variance between them
_ROUNDING_VARIANCE = 2 / 12  # of the difference between two whole numbers


@dataclass(frozen=True, kw_only=True)
class Look:
    """The changes after so many launches. Below 0 is worse, in all of them."""

    launches: int
    requests: int
    prompts: int  # distinct ones, with a reply long enough to have rounds
    acceptance: Speedup
    speed: Speedup  # tokens per round, round time and waiting together
    round_speed: float | None = None
    waiting: Speedup | None = None
    prefill: Speedup | None = None
    rounds: int = 0  # that were timed on the new build
    one_core: bool = False
    threads: Threads | None = None  # where a shared core leaves that open
    across_runs: bool = False  # counts repeat across runs and times don't, so a pass needs no speed

    @property
    def needed_for_a_pass(self) -> Speedup:
        return self.acceptance if self.across_runs else self.speed


@dataclass(frozen=True, kw_only=True)
class Changes:
    """The old build is `before` and the new one `after`, for replies of the old one's length."""

    launch: NDArray[Any]  # of each request: 0, 1, ... in the order they ran
    rounds: PairedTimes  # counts, which have no timing noise, so each prompt is taken once
    decode: PairedTimes | None  # None where timings can't be compared
    timed_rounds: NDArray[Any]  # of each request
    prefill: PairedTimes | None = None
    waiting: PairedTimes | None = None
    one_core: bool = False
    threads: Threads | None = None
    across_runs: bool = False
    stored_noise: Noise = field(default_factory=Noise)
    # Of a stored run too short to show the variance between launches. It is taken to be ours.
    stored_launches: float = math.inf

    @classmethod
    def between(cls, pairs: Sequence[Pair], has_threads: bool = False, users: int = 1) -> "Changes":
        """From pairs of the new build's record and the old one's."""
        with_threads = [pair for pair in pairs if pair[0].variant == "threads"]
        pairs = possible(on_one_clock([pair for pair in pairs if pair[0].variant != "threads"]))
        both = Comparison(Sample.of(pairs))
        one_core = any(new.one_core for new, _ in pairs)
        launch = [both.sample.launch_ids.index(new.launch) for new, _ in pairs]
        waiting = PairedTimes.of(
            (launch[turn], turn, *_with_waiting_ms(*pair)) for turn, pair in enumerate(pairs)
        )
        return cls(
            launch=np.array(launch),
            rounds=both.rounds.where(_first_of_each(usable(pairs))),
            decode=both.decoding,
            timed_rounds=np.array([new.rounds for new, _ in pairs]),
            prefill=both.prefill,
            waiting=waiting if users == 1 else None,  # or a request also waits for the others
            one_core=one_core,
            threads=Threads.of(with_threads) if one_core and has_threads else None,
        )

    @classmethod
    def since(cls, stored: StoredCell, pairs: Sequence[Pair], timed: bool) -> "Changes":
        """From pairs of a cell's record and its baseline's.

        The old build is taken to have the stored ratios to this run's baseline.
        """
        pairs = [pair for pair in usable(pairs) if pair[0].content in stored.prompts]
        contents = [record.content for record, _ in pairs]
        sample = Sample.of(pairs)
        now = Comparison(sample)

        per_round, speedup = np.array([stored.prompts[own] for own in contents]).reshape(-1, 2).T
        rounds = replace(now.rounds, before=sample.tokens / per_round, after=sample.rounds)
        decode = replace(now.decoding, before=now.decoding.before / speedup)

        read_alike = [
            at
            for at, (own, base) in enumerate(pairs)
            if own.content in stored.prefill and own.prompt_n == base.prompt_n
        ]
        prefill = now.prefill.where(read_alike)
        ratios = np.array([stored.prefill[contents[at]] for at in read_alike])
        is_short = stored.launches < _ENOUGH_STORED_LAUNCHES
        return cls(
            launch=sample.launch,
            rounds=rounds.where(_first_of_each(pairs)),
            decode=decode if timed else None,
            timed_rounds=sample.rounds,
            prefill=replace(prefill, before=prefill.before * ratios) if timed else None,
            across_runs=True,
            stored_noise=Noise(stored.variance),
            stored_launches=stored.launches if is_short else math.inf,
        )

    @cached_property
    def launches(self) -> int:
        return int(self.launch.max(initial=-1)) + 1

    def after(self, launches: int) -> Look:
        rounds = self.rounds.until(launches)
        acceptance = _of_whole_rounds(rounds)
        look = Look(
            launches=launches,
            requests=int((self.launch < launches).sum()),
            prompts=len(rounds),
            acceptance=acceptance,
            speed=acceptance,
            across_runs=self.across_runs,
        )
        if self.decode is None:
            return look
        decode = self._with_stored_noise(self.decode.until(launches))
        waiting = self.waiting.until(launches).over_launches() if self.waiting else None
        return replace(
            look,
            speed=decode + (waiting or Speedup()),
            round_speed=decode.log - acceptance.log,
            waiting=waiting,
            prefill=self._with_stored_noise(self.prefill.until(launches)) if self.prefill else None,
            rounds=int(self.timed_rounds[self.launch < launches].sum()),
            one_core=self.one_core,
            threads=self.threads,
        )

    def _with_stored_noise(self, times: PairedTimes) -> Speedup:
        ratio = times.over_launches()
        both_runs = ratio.noise.times(math.sqrt(1 + times.launches / self.stored_launches))
        return replace(ratio, noise=both_runs + self.stored_noise)


def _of_whole_rounds(rounds: PairedTimes) -> Speedup:
    """Counts that differ are each rounded, so a few that differ alike by chance prove nothing."""
    ratio = rounds.over_turns()
    if differing := int((~np.isclose(rounds.before, rounds.after)).sum()):
        least = differing * _ROUNDING_VARIANCE / float(rounds.before.sum()) ** 2
        return replace(ratio, noise=Noise(max(ratio.noise.variance, least), ratio.noise.df))
    return ratio


def _first_of_each(pairs: Sequence[Pair]) -> list[int]:
    """The place at which each prompt comes first."""
    contents = [record.content for record, _ in pairs]
    return [contents.index(content) for content in dict.fromkeys(contents)]


def _with_waiting_ms(new: Record, old: Record) -> tuple[float, float]:
    """The old build's request, with each build's waiting."""
    working = old.prompt_ms + old.predicted_ms
    return working + _waiting_ms(old), working + _waiting_ms(new)


def _waiting_ms(record: Record) -> float:
    """What the client's clock shows, and the server's doesn't."""
    return max(0.0, record.wall_ms - record.prompt_ms - record.predicted_ms)
