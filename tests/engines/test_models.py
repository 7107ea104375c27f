import hashlib
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from pytest_specdec import cache
from pytest_specdec.engines.llamacpp.models import source
from pytest_specdec.engines.llamacpp.models.convert import architecture
from pytest_specdec.engines.llamacpp.models.header import (
    kind_of_file,
    read_header,
    vocabulary_mismatch,
)
from pytest_specdec.errors import ModelError, SpecdecError
from pytest_specdec.suite.cells import ModelRef
from tests.support.lab import write_gguf


@pytest.mark.parametrize("kept", [0, 3, 10, 200, 2000, -1])
def test_a_file_cut_anywhere_is_refused(tmp_path, kept):
    path = write_gguf(tmp_path / "m.gguf")
    path.write_bytes(path.read_bytes()[:kept])
    with pytest.raises(ModelError, match=r"truncated|not a GGUF"):
        read_header(path)


def test_every_part_of_a_split_model_is_checked_and_hashed(tmp_path):
    parts = [write_gguf(tmp_path / f"m-0000{part}-of-00002.gguf") for part in (1, 2)]
    found = source.ModelSource(ModelRef(parts[1].name, None), tmp_path, None)
    assert [file.name for file in found.on_disk().files] == [part.name for part in parts]
    parts[1].unlink()
    with pytest.raises(ModelError, match="m-00002-of-00002"):
        found.on_disk()


def test_a_hub_gguf_is_fetched_by_its_name_with_every_part(tmp_path, monkeypatch):
    asked = []

    def download(repo, name):
        asked.append((repo, name))
        return write_gguf(tmp_path / name.rpartition("/")[2])

    monkeypatch.setattr("huggingface_hub.hf_hub_download", download)
    ref = ModelRef("hf:some/repo/{quant}/m-00001-of-00002.gguf", "Q8_0")
    assert len(source.ModelSource(ref, tmp_path, None).fetch(None).paths) == 2
    assert asked == [("some/repo", f"Q8_0/m-0000{part}-of-00002.gguf") for part in (1, 2)]


def test_other_architectures_are_sent_to_llama_cpps_converter():
    settings = {"config.json": {"model_type": "qwen3"}, "tokenizer.json": {}}
    with pytest.raises(ModelError, match="convert_hf_to_gguf"):
        architecture(settings, "some/model")


def test_headers_tell_kinds_and_vocabularies(tmp_path):
    def header(*arguments, **settings):
        return read_header(write_gguf(tmp_path / "m.gguf", *arguments, **settings))

    assert kind_of_file(header("dflash", tensors=["markov_w1.weight"])) == "dspark"
    assert [kind_of_file(header(a)) for a in ("dflash", "eagle3", "llama")] == [
        "dflash",
        "eagle3",
        "draft-model",
    ]
    assert vocabulary_mismatch(header(), header(vocabulary=428)) is None
    assert vocabulary_mismatch(header(), header(vocabulary=429)) == "300 tokens against 429"


def test_a_file_is_hashed_once_until_it_changes(tmp_path, monkeypatch):
    calls, file_digest = [], hashlib.file_digest
    monkeypatch.setattr(
        hashlib, "file_digest", lambda *given: calls.append(1) or file_digest(*given)
    )
    path = tmp_path / "big"
    path.write_bytes(b"one")
    assert cache.file_sha256(path) == cache.file_sha256(path) == hashlib.sha256(b"one").hexdigest()
    path.write_bytes(b"other")
    assert (cache.file_sha256(path), len(calls)) == (hashlib.sha256(b"other").hexdigest(), 2)


def test_two_runs_at_once_make_a_cache_entry_once(tmp_path):
    made = []

    def make(path):
        made.append(path.write_text("half"))
        time.sleep(0.1)
        path.write_text("whole")

    with ThreadPoolExecutor(2) as threads:
        found = list(threads.map(lambda _: cache.cached(tmp_path / "x", make).read_text(), "ab"))
    assert (found, len(made)) == (["whole", "whole"], 1)


def test_an_interrupted_download_leaves_no_entry(tmp_path):
    def fill_the_disk(path):
        path.write_text("half")
        raise OSError(28, "No space left on device")

    with pytest.raises(SpecdecError, match="No space left"):
        cache.cached(tmp_path / "x", fill_the_disk)
    (tmp_path / "x.partial").mkdir()  # as kill -9 leaves it
    assert (
        cache.cached(tmp_path / "x", lambda path: path.write_text("whole")).read_text() == "whole"
    )
