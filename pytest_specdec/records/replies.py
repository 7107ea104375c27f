"""A server's reply to one request, or its failure to give one."""

import math
from dataclasses import dataclass, field
from typing import Literal

SENTINEL_TOK_PER_S = 1e5


@dataclass(frozen=True, slots=True, kw_only=True)
class Reply:
    """One generation, with the server's own counters under the server's names."""

    prompt_n: int
    prompt_ms: float
    predicted_n: int
    predicted_ms: float
    predicted_per_second: float | None = None
    draft_n: int = 0
    draft_n_accepted: int = 0
    stop: str = "limit"
    truncated: bool = False
    token_count: int  # predicted_n, less what old builds count past the end of text
    drafted: list[int] = field(default_factory=list)  # for each round; 0 for a plain pass
    accepted: list[int] = field(default_factory=list)
    tokens: list[int] = field(default_factory=list)
    lost_ids: bool = False  # `tokens` has gaps that couldn't be filled
    text: str = ""
    wall_ms: float = 0.0
    untimed_tokens: int = 0  # generated besides: resets, and a repeat to recover ids

    @property
    def rounds(self) -> int:
        return len(self.drafted) or self.predicted_n - 1 - self.draft_n_accepted

    @property
    def tokens_per_round(self) -> float:
        return (self.token_count - 1) / self.rounds

    @property
    def tok_per_s(self) -> float:
        """The first token comes from the prefill, so it is outside `predicted_ms`."""
        return 1000 * (self.token_count - 1) / self.predicted_ms

    @property
    def is_impossible(self) -> bool:
        times = 0 <= self.prompt_ms < math.inf and math.isfinite(self.predicted_ms)
        return not (times and 0 <= self.draft_n_accepted <= self.draft_n)

    @property
    def is_sentinel(self) -> bool:
        if self.predicted_ms <= 0 or self.token_count < 2 or self.rounds < 1 or self.is_impossible:
            return True
        return max(self.tok_per_s, self.predicted_per_second or 0) >= SENTINEL_TOK_PER_S


@dataclass(frozen=True, slots=True)
class Usage:
    """What the machine did during a request. None is a reading that wasn't available."""

    ram_mib: float | None = None
    vram_mib: float | None = None
    power_w: float | None = None
    energy_j: float | None = None
    busy: bool = False
    throttled: bool = False


@dataclass(frozen=True, slots=True, kw_only=True)
class Record(Reply):
    """A timed reply. It is compared only with the baseline's of the same block and prompt."""

    prompt: str
    content: str = ""  # a digest of what was asked
    domain: str = "general"
    stratum: str = ""
    variant: str = "real"
    block: str
    launch: str  # shared by the servers that were started together
    started_ms: float = 0.0  # since the block's first request to this server
    usage: Usage = Usage()


@dataclass(frozen=True, slots=True)
class Failure:
    prompt: str  # empty for trouble that a retry got past
    cause: Literal["over_context", "error", "baseline_error", "invalid", "retried"]
    message: str
