"""What the workload experiments record besides replies."""

from dataclasses import dataclass


@dataclass(frozen=True, kw_only=True)
class Diversity:
    """Mean pairwise similarity of one category's chosen prompts, and of random draws."""

    category: str
    pool: int
    chosen: int
    diverse: float
    random: float
    random_sd: float


@dataclass(frozen=True, kw_only=True)
class Selection:
    categories: list[Diversity]
    subsets: dict[str, list[str]]  # "diverse" and "look-alike" -> prompt ids
    similarity: dict[str, float]  # of those, and of "whole"


@dataclass(frozen=True)
class Latencies:
    ms: dict[int, float]  # for one pass over so many tokens
    generated: int


@dataclass(frozen=True, kw_only=True)
class Costs:
    """What the batch-size model needs."""

    target_ms: dict[int, float]
    draft_ms: dict[int, float]
    target_bytes: int
    target_weights: int
    draft_bytes: int
    draft_weights: int
    bandwidth_gb_s: float | None
    compute_tflops: float | None
    generated: int
