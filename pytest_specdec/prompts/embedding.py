"""Sentence embeddings from all-MiniLM-L6-v2 on ONNX."""

from collections.abc import Sequence
from importlib.util import find_spec
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from pytest_specdec.cache import cache_dir, cached, digest
from pytest_specdec.errors import PromptError
from pytest_specdec.hub import hub_file

MODEL = "Xenova/all-MiniLM-L6-v2"
MISSING_EXTRA = (
    "Diverse selection needs onnxruntime and tokenizers: install the `embeddings` extra."
)
_MAX_TOKENS = 256  # as sentence-transformers runs this model
_BATCH = 32
Vectors = NDArray[np.float32]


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
