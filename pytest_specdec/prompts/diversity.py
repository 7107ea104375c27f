"""Choose the prompts that are least alike, or most, by cosine similarity."""

from itertools import combinations
from math import comb

import numpy as np
from numpy.typing import NDArray

from pytest_specdec.prompts.embedding import Vectors, embed
from pytest_specdec.prompts.prompt import Prompt
from pytest_specdec.prompts.sampling import draw, grouped
from pytest_specdec.records import Diversity, Selection

RANDOM_DRAWS = 20
_EXHAUSTIVE_BELOW = 5000  # subsets
_RESTART_WORK = 200_000  # pool size × subset size × starts


def mean_similarity(vectors: Vectors) -> float:
    """Over pairs of unit vectors: |sum|² = n + the sum over ordered pairs."""
    n = len(vectors)
    total = vectors.sum(axis=0, dtype=np.float64)
    return float((total @ total - n) / (n * (n - 1))) if n > 1 else 1.0


def select(vectors: Vectors, count: int, alike: bool = False) -> list[int]:
    """Indices of `count` rows with the least mean similarity, or the most."""
    size, sign = len(vectors), -1 if alike else 1
    if count >= size:
        return list(range(size))
    if min(count, size - count) < 20 and comb(size, count) < _EXHAUSTIVE_BELOW:
        options = [list(subset) for subset in combinations(range(size), count)]
    else:
        outermost = np.argsort(sign * (vectors @ vectors.sum(axis=0)), kind="stable")
        starts = outermost[: max(1, min(64, _RESTART_WORK // (size * count)))]
        options = [_greedy_then_swaps(vectors, count, int(start), sign) for start in starts]
    return sorted(min(options, key=lambda rows: sign * mean_similarity(vectors[rows])))


def _greedy_then_swaps(vectors: Vectors, count: int, start: int, sign: int) -> list[int]:
    """Holds count × n similarities, never n × n."""
    chosen: list[int] = []
    similarity = np.empty((count, len(vectors)), np.float32)
    summed = np.zeros(len(vectors))

    def cost_of_adding() -> NDArray[np.float64]:
        cost = summed.copy()
        cost[chosen] = np.inf
        return cost

    for slot in range(count):
        chosen.append(int(cost_of_adding().argmin()) if slot else start)
        similarity[slot] = sign * (vectors @ vectors[chosen[slot]])
        summed += similarity[slot]
    while True:
        cost_in = cost_of_adding().astype(np.float32) - similarity
        best_in = cost_in.argmin(axis=1)
        gain = summed[chosen] - sign - cost_in[np.arange(count), best_in]
        slot = int(gain.argmax())
        if gain[slot] < 1e-4:
            return chosen
        chosen[slot] = int(best_in[slot])
        summed -= similarity[slot]
        similarity[slot] = sign * (vectors @ vectors[chosen[slot]])
        summed += similarity[slot]


def diverse_prompts(prompts: list[Prompt], count: int) -> list[Prompt]:
    return [prompts[row] for row in select(embed([prompt.text for prompt in prompts]), count)]


def against_random(category: str, vectors: Vectors, chosen: list[int]) -> Diversity:
    generator = np.random.default_rng(int(draw(category) * 2**32))
    draws = [
        mean_similarity(vectors[generator.choice(len(vectors), len(chosen), replace=False)])
        for _ in range(RANDOM_DRAWS)
    ]
    return Diversity(
        category=category,
        pool=len(vectors),
        chosen=len(chosen),
        diverse=mean_similarity(vectors[chosen]),
        random=float(np.mean(draws)),
        random_sd=float(np.std(draws, ddof=1)),
    )


def study_diversity(pool: list[Prompt], measured: list[Prompt], per_category: int) -> Selection:
    """Selection against chance in each category of `pool`, and two subsets of `measured`."""
    categories = []
    for category, members in sorted(grouped(pool, lambda prompt: prompt.domain).items()):
        vectors = embed([prompt.text for prompt in members])
        count = min(per_category, len(members) - 1)
        if count >= 2:
            categories.append(against_random(category, vectors, select(vectors, count)))
    vectors = embed([prompt.text for prompt in measured])
    count = max(min(per_category, len(measured) // 2), len(measured) // 5, 1)
    rows = {"diverse": select(vectors, count), "look-alike": select(vectors, count, alike=True)}
    return Selection(
        categories=categories,
        subsets={name: [measured[row].id for row in chosen] for name, chosen in rows.items()},
        similarity={name: mean_similarity(vectors[chosen]) for name, chosen in rows.items()}
        | {"whole": mean_similarity(vectors)},
    )
