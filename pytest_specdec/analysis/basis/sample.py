"""A cell's records beside its baseline's, as arrays with a row for each reply with a speed."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field, fields, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from pytest_specdec.analysis.basis.intervals import Floats, Noise
from pytest_specdec.records import Record, Reply
from pytest_specdec.records.pairs import Pair, has_speed, possible, usable

LEAST_CACHE_LOSS = 8  # tokens; builds differ in whether a reply's last few are cached
_UNLIKE_DRAFTS = 0.25
_LONGEST_PERIOD = 64  # tokens
_LEAST_TOKENS = 24
_LEAST_LAPS = 4  # fewer are what a list or a table looks like


def conversation_of(record: Record) -> str:
    """A lone prompt is a conversation of its own."""
    return record.conversation or f" {record.prompt}"


@dataclass(frozen=True, kw_only=True)
class Sample:
    prompt: NDArray[Any]
    domain: NDArray[Any]
    stratum: NDArray[Any]  # as numbers
    launch: NDArray[Any]  # as places in `launch_ids`
    speed: Floats  # tok/s
    base_speed: Floats
    tokens: Floats  # without the first, which the prefill gives
    base_tokens: Floats
    rounds: Floats
    base_rounds: Floats
    drafted: Floats
    accepted: Floats
    drafting_rounds: Floats
    by_position: Floats  # prompts × draft positions: rounds in which that one was accepted
    ttft_ms: Floats
    base_ttft_ms: Floats
    conversation: NDArray[Any]
    short: Sequence[Pair] = ()  # replies without a speed, whose prefill still takes time
    launch_ids: Sequence[str] = ()  # in the order they ran
    # The launch variance, and for a replayed cell the error of its round time. Both scale
    # many prompts' speeds at once, so more prompts don't average them away.
    launch_noise: Noise = field(default_factory=Noise)
    prediction_noise: Noise = field(default_factory=Noise)
    cached: bool = False  # traffic in its own order

    @classmethod
    def of(cls, pairs: Sequence[Pair]) -> "Sample":
        launch_ids = list(dict.fromkeys(record.launch for record, _ in possible(pairs)))
        short = [pair for pair in possible(pairs) if not has_speed(pair)]
        pairs = usable(pairs)

        def column(value: Callable[[Record], Any], side: int = 0, kind: Any = float) -> Any:
            return np.array([value(pair[side]) for pair in pairs], kind)

        depth = max((max(record.drafted, default=0) for record, _ in pairs), default=0)
        lengths = np.zeros((len(pairs), depth + 1))
        for row, (record, _) in enumerate(pairs):
            lengths[row] = np.bincount(record.accepted or [0], minlength=depth + 1)[: depth + 1]
        return cls(
            prompt=column(lambda r: r.prompt, kind=object),
            domain=column(lambda r: r.domain, kind=object),
            stratum=np.unique(column(lambda r: r.stratum, kind=str), return_inverse=True)[1],
            launch=column(lambda r: launch_ids.index(r.launch), kind=int),
            launch_ids=launch_ids,
            conversation=column(conversation_of, kind=str),
            short=short,
            speed=column(lambda r: r.tok_per_s),
            base_speed=column(lambda r: r.tok_per_s, 1),
            tokens=column(lambda r: r.token_count - 1),
            base_tokens=column(lambda r: r.token_count - 1, 1),
            rounds=column(lambda r: r.rounds),
            base_rounds=column(lambda r: r.rounds, 1),
            drafted=column(lambda r: r.draft_n),
            accepted=column(lambda r: r.draft_n_accepted),
            drafting_rounds=column(lambda r: len(r.drafted) - r.drafted.count(0)),
            by_position=lengths[:, :0:-1].cumsum(axis=1)[:, ::-1],
            ttft_ms=column(lambda r: r.prompt_ms),
            base_ttft_ms=column(lambda r: r.prompt_ms, 1),
            cached=any(record.cache_n for record, _ in pairs),
        ).with_launch_noise()

    def __len__(self) -> int:
        return len(self.speed)

    def where(self, rows: Any) -> "Sample":
        """Those rows, and none of the short replies."""
        columns = {f.name: getattr(self, f.name) for f in fields(self)}
        chosen: dict[str, Any] = {
            name: value[rows] for name, value in columns.items() if isinstance(value, np.ndarray)
        }
        return replace(self, **chosen, short=())

    def of_prompts(self, prompts: Collection[str]) -> "Sample":
        rows = np.array([prompt in prompts for prompt in self.prompt], bool)
        return replace(self.where(rows), short=[p for p in self.short if p[0].prompt in prompts])

    def of_domain(self, domain: str) -> "Sample":
        short = [pair for pair in self.short if pair[0].domain == domain]
        return replace(self.where(self.domain == domain), short=short)

    @property
    def all_prompts(self) -> set[str]:
        return {*self.prompt, *(record.prompt for record, _ in self.short)}

    @property
    def launches(self) -> int:
        return int(np.count_nonzero(np.bincount(self.launch)))

    @property
    def conversations(self) -> int:
        return len(np.unique(self.conversation))

    def noise_of(self, influence: Floats) -> Noise:
        """Of its mean, clustered by conversation."""
        return Noise.of_sum((influence - influence.mean()) / len(self), self.conversation)

    @property
    def log_round_cost(self) -> Floats:
        """Log of a round's time over the baseline's time for a token: timing, not acceptance."""
        return np.log(self.tokens / self.rounds * self.base_speed / self.speed)

    def with_launch_noise(self) -> "Sample":
        """A one-way analysis of variance of the round cost."""
        n, launches = len(self), self.launches
        if not 1 < launches < n:
            return replace(self, launch_noise=Noise())
        cost, sizes = self.log_round_cost, np.bincount(self.launch)
        depth = np.log1p(self.drafted / self.rounds)
        if self.cached and n > launches + 2 and np.ptp(depth) > _UNLIKE_DRAFTS:
            # Traffic in its order gives launches unlike drafts, so regress their length out.
            cost = cost - np.polyfit(depth, cost, 1)[0] * depth
        within = squares_within(cost, self.launch)
        between = (float(cost.var()) * n - within) / (launches - 1)
        typical_size = (n - float(sizes @ sizes) / n) / (launches - 1)
        expected = max(within / (n - launches), 1e-12)
        excess = max(between - expected, expected / 1000)
        # Satterthwaite's degrees of freedom for a difference of mean squares.
        df = (launches - 1) * (excess / max(between, expected)) ** 2
        # Short traffic has only two launches, and one degree of freedom gives no usable interval.
        df = 2 if self.cached and launches == 2 else df
        return replace(self, launch_noise=Noise(excess / typical_size, df))

    @property
    def shared_noise(self) -> Noise:
        """The error in mean log speed that the spread between prompts doesn't show."""
        shares = np.bincount(self.launch) / len(self)
        weight = max(0.0, float(shares @ shares) - 1 / len(self))
        return self.launch_noise.times(weight**0.5) + self.prediction_noise


def squares_within(values: Floats, groups: NDArray[Any]) -> float:
    means = np.bincount(groups, values) / np.maximum(np.bincount(groups), 1)
    return float(((values - means[groups]) ** 2).sum())


def loops(reply: Reply) -> bool:
    """It ran into the limit while saying the same thing over and over."""
    tokens = reply.tokens
    if reply.stop != "limit" or len(tokens) < _LEAST_TOKENS:
        return False
    for period in range(1, min(_LONGEST_PERIOD, len(tokens) // _LEAST_LAPS) + 1):
        if tokens[-1] == tokens[-1 - period]:
            tail = tokens[-max(_LEAST_TOKENS, _LEAST_LAPS * period) :]
            if tail[period:] == tail[:-period]:
                return True
    return False


def without_loops(pairs: Sequence[Pair]) -> list[Pair]:
    return [pair for pair in pairs if not loops(pair[0])]
