"""Choose the prompts that are least alike, or most, by the similarity of their embeddings."""

from collections.abc import Sequence
from importlib.util import find_spec
from itertools import combinations
from math import comb
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from pytest_specdec.cache import cache_dir, cached, digest, hub_file
from pytest_specdec.errors import PromptError
from pytest_specdec.prompts.prompt import Prompt
from pytest_specdec.prompts.sampling import draw
from pytest_specdec.records import Diversity, Selection
from pytest_specdec.records.index import grouped

MODEL = "Xenova/all-MiniLM-L6-v2"
MISSING_EXTRA = (
    "Diverse selection needs onnxruntime and tokenizers: install the `embeddings` extra."
)
_MAX_TOKENS = 256  # as sentence-transformers runs this model
_BATCH = 32
Vectors = NDArray[np.float32]
RANDOM_DRAWS = 20
_EXHAUSTIVE_BELOW = 5000  # subsets
_RESTART_WORK = 200_000  # pool size × subset size × starts


def can_embed() -> bool:
    return bool(find_spec("onnxruntime") and find_spec("tokenizers"))


def embed(texts: Sequence[str]) -> Vectors:
    """A unit vector for each text. Cached, so that a resumed run selects the same prompts."""
    if not can_embed():
        raise PromptError(MISSING_EXTRA)

    def save(path: Path) -> None:
        with path.open("wb") as file:
            np.save(file, _run_model(texts))

    vectors: Vectors = np.load(cached(cache_dir() / "embeddings" / digest(list(texts)), save))
    return vectors


def _run_model(texts: Sequence[str]) -> Vectors:
    import onnxruntime
    from tokenizers import Tokenizer, Truncation

    tokenizer = Tokenizer.from_file(str(hub_file(MODEL, "tokenizer.json"))).compile()
    cut = Truncation(_MAX_TOKENS)
    model = onnxruntime.InferenceSession(
        hub_file(MODEL, "onnx/model.onnx"), providers=["CPUExecutionProvider"]
    )
    by_length = np.argsort([len(text) for text in texts])  # like lengths need little padding
    vectors = np.empty((len(texts), 384), np.float32)
    for start in range(0, len(texts), _BATCH):
        rows = by_length[start : start + _BATCH]
        encoded = [tokenizer.encode(texts[row], padding=None, truncation=cut).ids for row in rows]
        ids, mask = np.zeros((2, len(rows), max(map(len, encoded))), np.int64)
        for line, own in enumerate(encoded):
            ids[line, : len(own)], mask[line, : len(own)] = own, 1
        inputs = {"input_ids": ids, "attention_mask": mask, "token_type_ids": np.zeros_like(ids)}
        summed = (model.run(None, inputs)[0] * mask[..., None]).sum(axis=1)
        vectors[rows] = summed / np.linalg.norm(summed, axis=1, keepdims=True)
    return vectors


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
