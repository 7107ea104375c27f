"""The time that a whole session takes on two servers, from the turns that ran on both."""

import math
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

from pytest_specdec.analysis.basis.comparison import PairedTimes, Speedup, TimeSaved
from pytest_specdec.analysis.basis.intervals import LAUNCH_SHIFT, Floats
from pytest_specdec.analysis.basis.sample import loops, without_loops
from pytest_specdec.analysis.session.counts import Counts, GuessedLengths, bands, counts_of
from pytest_specdec.analysis.session.decoding import EXTRAPOLATED_BEYOND, ReplyTimes, TimedReplies
from pytest_specdec.analysis.session.prefill import Prefill, prefill_of
from pytest_specdec.records import Record, Run
from pytest_specdec.records.index import Turn
from pytest_specdec.records.pairs import Pair, in_step, on_one_clock, paired, possible, usable


@dataclass(frozen=True, kw_only=True)
class Part(TimeSaved):
    """Some of a session's turns. The shares weigh the parts so that they add up to the whole."""

    share: float | None = None  # of the session's time without speculation


@dataclass(frozen=True, kw_only=True)
class AtDepth(Part):
    depth: int
    extrapolated: bool


@dataclass(frozen=True, kw_only=True)
class AtUsers(Part):
    users: int


@dataclass(frozen=True, kw_only=True)
class Saving(TimeSaved):
    prefill_share: float  # of the time without speculation
    prefill_time_saved: float | None
    decode_time_saved: float
    by_depth: list[AtDepth] = field(default_factory=list)
    by_domain: dict[str, Part] = field(default_factory=dict)
    by_users: list[AtUsers] = field(default_factory=list)
    depth: int  # of the deepest turn
    depth_reached: int
    reply_tokens: int  # the mean
    lengths_are_floors: bool
    starts_only: bool = False  # many tokens lie further into a reply than any request went
    by_recording: bool = False  # turns that didn't run have their recorded counts
    tok_per_s: float | None = None
    baseline_tok_per_s: float | None = None

    @property
    def extrapolated(self) -> bool:
        return self.depth > EXTRAPOLATED_BEYOND * self.depth_reached


def session_saving(turns: Sequence[Turn], run: Run, other: Run) -> Saving | None:
    """Of `run` against `other`, which is its baseline or ran beside it."""
    pairs = possible(paired(run, other))
    alone = on_one_clock([pair for pair in pairs if pair[0].variant in ("real", "depth")])
    ran = {before.prompt: before for _, before in alone}
    # Requests of our own count only if they ran. Those beyond the user's depth are no part of it.
    own = [turn for turn in turns if turn.prompt in ran or not turn.is_ours]
    deeper = [turn_of(record) for record in ran.values() if record.variant == "depth"]
    place = {turn.prompt: at for at, turn in enumerate([*own, *deeper])}
    alone = [pair for pair in alone if pair[0].prompt in place]
    if not (own and usable(alone)):
        return None
    counts = counts_of([*own, *deeper], ran)
    is_counted = "drafts" not in run.lacks and not any(before.draft_n for _, before in alone)
    return saving_of(
        counts,
        _timed_replies(usable(alone), place, is_counted),
        prefill_of(counts, alone, [place[after.prompt] for after, _ in alone], in_step(run, other)),
        waves=wave_times(without_loops(usable(pairs))),
        uses_recording=is_counted,
        turns=len(own),
    )


def turn_of(record: Record) -> Turn:
    return Turn(prompt=record.prompt, size=0, domain=record.domain, is_ours=True)


def _timed_replies(
    pairs: Sequence[Pair], place: Mapping[str, int], is_counted: bool
) -> TimedReplies:
    """Unless `is_counted`, each token is taken for a round, and all variety for noise."""

    def column(value: Callable[[Record], Any], side: int = 0, kind: type = float) -> Any:
        return np.array([value(pair[side]) for pair in pairs], kind)

    tokens = column(lambda record: record.token_count - 1)
    return TimedReplies(
        turn=column(lambda record: place[record.prompt], kind=int),
        depth=column(lambda record: record.depth) + tokens / 2,
        tokens=tokens,
        rounds=column(lambda record: record.rounds) if is_counted else tokens,
        drafted=column(lambda record: record.draft_n * is_counted),
        ms=column(lambda record: record.predicted_ms),
        baseline_token_ms=column(lambda record: 1000 / record.tok_per_s, side=1),
        loops=column(loops, kind=bool),
        is_sampled=column(lambda record: record.is_sampled, kind=bool),
    )


def wave_times(pairs: Sequence[Pair]) -> dict[int, PairedTimes]:
    """By the number of users, each reply's ms for a token. A wave is a turn."""
    rows, turns = defaultdict(list), dict[str, int]()
    for after, before in (pair for pair in pairs if pair[0].variant == "users"):
        turn = turns.setdefault(after.block, len(turns))
        rows[after.users].append((0, turn, 1000 / before.tok_per_s, 1000 / after.tok_per_s))
    return {users: PairedTimes.of(rows[users]) for users in sorted(rows)} if 1 in rows else {}


def saving_of(
    counts: Counts,
    timed: TimedReplies,
    prefill: Prefill,
    *,
    waves: Mapping[int, PairedTimes] | None = None,
    uses_recording: bool = True,
    turns: int | None = None,
) -> Saving | None:
    """The session is the first `turns` of `counts`. None if every reply loops."""
    in_session = np.arange(len(counts.depth)) < (turns or len(counts.depth))
    ways = []
    if uses_recording and counts.has_drafts:
        ways.append(ReplyTimes(counts, timed, by_recording=True))
    is_open = not ways or ways[0].doubts_its_counts
    if is_open and not timed.loops.all():  # any drafter guesses a loop
        ways.append(ReplyTimes(counts, timed.where(~timed.loops), by_recording=False))
    if not ways:
        return None
    decoding = min(ways, key=lambda way: way.noise(way.after * in_session).half_width())
    times = _Times(prefill, decoding, waves or {}, counts.guess)
    before, after = (ms * in_session for ms in times.decode_ms(counts.users))
    prefill_ms, prefill_after = prefill.before @ in_session, prefill.after @ in_session
    total = prefill_ms + before.sum()

    def part(rows: NDArray[Any], users: Floats = counts.users) -> dict[str, Any]:
        share = float((prefill.before * in_session + before) @ rows / total)
        return vars(times.speedup(rows, users).saved) | {"share": share}

    band, reached = bands(counts.depth), float(counts.depth[timed.turn].max() or 1)
    middles = np.bincount(band, counts.depth) / np.bincount(band)
    whole, written = part(in_session), 1000 * counts.written @ in_session
    return Saving(
        time_saved=whole["time_saved"],
        time_saved_ci=whole["time_saved_ci"],
        prefill_share=float(prefill_ms / total),
        prefill_time_saved=float(1 - prefill_after / prefill_ms) if prefill_ms else None,
        decode_time_saved=float(1 - after.sum() / before.sum()) if before.any() else 0.0,
        by_depth=[
            AtDepth(
                depth=round_to_two_digits(depth),
                extrapolated=bool(depth > EXTRAPOLATED_BEYOND * reached),
                **part(band == number),
            )
            for number, depth in enumerate(middles)
        ],
        by_domain={
            str(name): Part(**part(in_session & (counts.domain == name)))
            for name in np.unique(counts.domain[in_session])
        },
        by_users=[
            AtUsers(users=users, **part(in_session, np.full(len(band), users)))
            for users in waves or ()
        ],
        depth=int(counts.depth[in_session].max()),
        depth_reached=int(reached),
        reply_tokens=round(float(counts.reply[in_session].mean())),
        lengths_are_floors=bool(counts.guess and counts.guess.are_floors),
        starts_only=decoding.saw_only_starts,
        by_recording=decoding.by_recording,
        tok_per_s=float(written / after.sum()) if after.any() else None,
        baseline_tok_per_s=float(written / before.sum()) if before.any() else None,
    )


def round_to_two_digits(depth: float) -> int:
    return max(1, int(float(f"{depth:.2g}")))


@dataclass(frozen=True)
class _Times:
    prefill: Prefill
    decoding: ReplyTimes
    waves: Mapping[int, PairedTimes]
    guess: GuessedLengths | None

    def decode_ms(self, users: Floats) -> tuple[Floats, Floats]:
        """Before and after. Other users slow a token by the factor that they did in the waves."""
        if not self.waves:
            return self.decoding.before, self.decoding.after
        means = np.array([(own.before.mean(), own.after.mean()) for own in self.waves.values()])
        before, after = (np.interp(users, list(self.waves), own / own[0]) for own in means.T)
        return self.decoding.before * before, self.decoding.after * after

    def speedup(self, rows: NDArray[Any], users: Floats) -> Speedup:
        """Of those turns."""
        before, after = (ms * rows for ms in self.decode_ms(users))
        prefill_ms = self.prefill.after @ rows
        total = max(1e-9, prefill_ms + after.sum())
        noise = self.decoding.noise(after) + self.prefill.noise.times(prefill_ms)
        if self.waves and (crowded_ms := after @ (users > 1)):
            most = min(self.waves, key=lambda count: abs(count - users[rows].max()))
            for count in {1, most}:
                noise += self.waves[count].over_turns().noise.times(crowded_ms)
        speedup = max(1e-9, self.prefill.before @ rows + before.sum()) / total
        if self.guess:  # longer replies would give the decoding more weight, on both servers
            noise += self.guess.noise.times((after - before / speedup) @ self.guess.turns)
        return Speedup(math.log(speedup), noise.times(1 / total) + LAUNCH_SHIFT)
