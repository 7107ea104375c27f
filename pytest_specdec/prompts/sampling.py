"""Seeded samples, orders and variants of prompts. No version of Python can change them."""

import hashlib
from dataclasses import replace
from itertools import count
from typing import TypeVar

from pytest_specdec.prompts.prompt import Prompt
from pytest_specdec.records.index import grouped

SEED = 42
_T = TypeVar("_T")
SYNTHETIC_KINDS = ("random", "consecutive")
_MOST_CHARS_PER_TOKEN = 7  # generous, since the text is cut to length after tokenizing


def draw(label: str, seed: int = SEED) -> float:
    """A number in [0, 1) that depends on the seed and the label alone."""
    return int.from_bytes(hashlib.sha256(f"{seed}:{label}".encode()).digest()[:6]) / 2**48


def sample(prompts: list[Prompt], count: int) -> list[Prompt]:
    return sorted(prompts, key=lambda prompt: draw(prompt.id))[:count]


def stratified_order(prompts: list[Prompt]) -> list[Prompt]:
    """Shuffle so that every prefix holds each benchmark and domain in proportion."""
    placed = []
    for stratum, members in grouped(prompts, lambda prompt: prompt.stratum).items():
        offset = draw(stratum)
        for rank, prompt in enumerate(sample(members, len(members))):
            placed.append(((rank + offset) / len(members), prompt.id, prompt))
    return [prompt for *_, prompt in sorted(placed, key=lambda item: item[:2])]


def with_synthetic(prompts: list[Prompt], seeds: int) -> list[Prompt]:
    """Each first turn, then its made-up twins, so that they are timed side by side."""
    mixed = []
    for prompt in prompts:
        real = replace(prompt, later_turns=())
        twins = [(kind, seed) for seed in range(1, seeds + 1) for kind in SYNTHETIC_KINDS]
        mixed += [
            real,
            *(
                replace(real, id=f"{real.id}@{k}{s}", origin=real.id, synthetic=(k, s))
                for k, s in twins
            ),
        ]
    return mixed


def synthetic_ids(prompt: Prompt, length: int, vocabulary: list[int]) -> list[int]:
    """Uniform tokens, or SPEED-Bench's own kind: consecutive ids from a random offset."""
    assert prompt.synthetic
    kind, seed = prompt.synthetic
    size = len(vocabulary)
    if kind == "random":
        return [vocabulary[int(draw(f"{prompt.id}:{i}", seed) * size)] for i in range(length)]
    offset = int(draw(prompt.id, seed) * size)
    return [vocabulary[(offset + i) % size] for i in range(length)]


def at_length(prompts: list[Prompt], length: int, wanted: int) -> tuple[list[Prompt], bool]:
    """Prompts padded in front with the set's other text; and whether text had to repeat."""
    padded, repeats = [], False
    for index, prompt in enumerate(prompts[:wanted]):
        parts, size = [prompt.text], len(prompt.text)
        for step in count(1):
            if size >= length * _MOST_CHARS_PER_TOKEN:
                break
            # What lies beyond 4 characters a token is most likely cut off again.
            repeats |= step >= len(prompts) and size < length * 4
            parts.append(prompts[(index * len(prompts) // wanted + step) % len(prompts)].text)
            size += len(parts[-1])
        messages = (("user", "\n\n".join(reversed(parts))),)
        padded.append(replace(prompt, messages=messages, chat=None, later_turns=(), length=length))
    return padded, repeats
