import json
from collections import Counter
from itertools import combinations

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given
from hypothesis import strategies as st

from pytest_specdec.errors import PromptError
from pytest_specdec.prompts import diversity, public
from pytest_specdec.prompts.files import PLACEHOLDER, read_prompt_file
from pytest_specdec.prompts.sets import narrowed, read_sets
from tests.support.web import file_server

EXPECTED = [("a", "math", "Two, plus two?"), ("b", "chat", "Grüße\u2028nach Köln")]
CSV = 'id,domain,prompt\na,math,"Two, plus two?"\nb,chat,Grüße\u2028nach Köln\n'
ROWS = [{"id": i, "domain": domain, "prompt": text} for i, domain, text in EXPECTED]
LINES = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in ROWS)


def read(tmp_path, name, text):
    (tmp_path / name).write_bytes(text if isinstance(text, bytes) else text.encode())
    return read_prompt_file(tmp_path / name).prompts


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("p.jsonl", LINES),
        ("p.JSONL", "\ufeff" + LINES.replace("\n", "\r\n\r\n").replace('"domain"', '"Category"')),
        ("p.json", json.dumps(ROWS, indent=2)),
        ("p.json", json.dumps({"prompts": ROWS})),
        ("p.csv", CSV),
        ("p.csv", "\ufeffMy prompts,,\r\n\r\n" + CSV.replace("\n", "\r\n") + ",,\r\n"),
        (
            "p.csv",
            "sep=;\nID; Domain; Prompt\na;Math;Two, plus two?\n\nb;chat;Grüße\u2028nach Köln",
        ),
        ("p.tsv", "id\tcategory\tprompt\n" + "\n".join("\t".join(row) for row in EXPECTED)),
    ],
)
def test_a_file_as_people_save_it_reads_the_same(tmp_path, name, text):
    assert [(p.id, p.domain, p.text) for p in read(tmp_path, name, text)] == EXPECTED


def test_plain_text_has_a_prompt_on_each_line(tmp_path):
    prompts = read(tmp_path, "mine.txt", "One\r\n\r\n Two \r\n")
    assert [(p.id, p.text) for p in prompts] == [("mine-00000", "One"), ("mine-00001", "Two")]


def test_spec_bench_rows_and_chat_logs(tmp_path):
    chat = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Hello"}]
    rows = [{"question_id": 81, "category": "writing", "turns": ["A", "B"]}, {"messages": chat}]
    turns, logged = read(tmp_path, "question.jsonl", "\n".join(map(json.dumps, rows)))
    assert [(turn.id, turn.text) for turn in turns.turns()] == [("81", "A"), ("81#2", "B")]
    assert logged.messages == (("user", "Hi"),)


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("p.jsonl", LINES + '{"prompt": ', "line 3: not valid JSON"),
        ("p.jsonl", LINES + '{"text": "x"}', "line 3: it needs a `prompt`"),
        ("p.jsonl", '{"prompt": 3}', "expected text"),
        ("p.jsonl", '{"prompt": "\\ud800"}', "line 1"),
        ("p.csv", "ask\nWhy?", "no header with a `prompt` column"),
        ("p.csv", "id,prompt\na,Two, plus two", "line 2: more fields than columns"),
        ("p.csv", 'prompt\n"never closed\nnext', "Check its quotes"),
        ("p.txt", "Grüße".encode("cp1252"), "Save it as UTF-8"),
        ("p.txt", "Hello".encode("utf-16-le"), "Save it as UTF-8"),
        ("p.txt", "\n\n", "holds no prompts"),
        ("p.parquet", "PAR1", "not a whole Parquet file"),
    ],
)
def test_a_bad_file_is_told_with_its_place(tmp_path, name, text, message):
    with pytest.raises(PromptError, match=message):
        read(tmp_path, name, text)


def test_a_huge_file_is_refused_unread(tmp_path):
    with (tmp_path / "big.txt").open("wb") as file:
        file.truncate(2**30)
    with pytest.raises(PromptError, match="512 MiB"):
        read_prompt_file(tmp_path / "big.txt")


def test_duplicate_ids_are_refused(tmp_path):
    (tmp_path / "p.jsonl").write_text(LINES * 2)
    with pytest.raises(PromptError, match="Duplicate prompt id 'a'"):
        read_sets(["p.jsonl"], tmp_path)


def write_benchmarks(folder):
    for name, benchmark in public.BENCHMARKS.items():
        rows = benchmark.sample_size * (3 if benchmark.sample_size == 200 else 1)
        lines = (json.dumps({"turns": [f"{name} {row}", "And then?"]}) for row in range(rows))
        (folder / f"{name}.jsonl").write_text("\n".join(lines))


def test_the_studys_samples_have_its_sizes_and_never_change(tmp_path):
    write_benchmarks(tmp_path)
    found = read_sets(list(public.BENCHMARKS), tmp_path, data_dir=tmp_path)
    assert Counter(p.domain for p in found.prompts) == {"math": 430, "code": 564, "chat": 480}
    assert not any(prompt.later_turns for prompt in found.prompts)
    small = narrowed(found.prompts, 60, None, diverse=False)
    assert Counter(p.domain for p in small) == {"math": 60, "code": 60, "chat": 60}
    assert {p.benchmark for p in small} == set(public.BENCHMARKS)
    assert [p.id for p in small[:3]] == ["math500-00035", "mbpp-00101", "mt-bench-00076"]
    assert "is not the published file" in found.notes[0]


def test_a_benchmark_is_downloaded_once_and_its_hash_checked(tmp_path, monkeypatch):
    write_benchmarks(tmp_path)
    with file_server(tmp_path) as url:
        monkeypatch.setattr(public, "DEEPSPEC_URL", url)
        assert len(read_sets(["alpaca"], tmp_path).prompts) == 200
        with pytest.raises(PromptError, match="expected hash"):
            read_sets(["gsm8k"], tmp_path)
        (tmp_path / "alpaca.jsonl").unlink()
        (tmp_path / "mbpp.jsonl").unlink()
        assert len(read_sets(["alpaca"], tmp_path).prompts) == 200
        with pytest.raises(PromptError, match="--specdec-data"):
            read_sets(["mbpp"], tmp_path)


def write_speed_bench(path):
    turns = [["Real", "Again"], [f"{PLACEHOLDER} USING SPECDEC_BENCH"], ["Also real"]]
    columns = {"question_id": list("abc"), "category": ["STEM", "rag", "qa"], "turns": turns}
    path.parent.mkdir(parents=True, exist_ok=True)
    pq.write_table(pa.table(columns), path)


@pytest.mark.parametrize("name", ["speed-bench", "qualitative.parquet"])
def test_speed_bench_placeholders_are_left_out_and_counted(tmp_path, name):
    write_speed_bench(tmp_path / "qualitative.parquet")
    found = read_sets([name], tmp_path, data_dir=tmp_path)
    assert [(p.id, p.domain, p.later_turns) for p in found.prompts] == [
        ("a", "stem", ("Again",)),
        ("c", "qa", ()),
    ]
    assert "1 placeholder rows" in found.notes[0]


def test_speed_bench_by_name_asks_the_hub_for_one_subset(tmp_path, monkeypatch):
    def snapshot(repo, repo_type, allow_patterns, local_dir):
        assert (repo, repo_type, allow_patterns) == (
            "nvidia/SPEED-Bench",
            "dataset",
            ["throughput_8k/*.parquet"],
        )
        write_speed_bench(local_dir / "throughput_8k" / "test-00000-of-00001.parquet")

    monkeypatch.setattr("huggingface_hub.snapshot_download", snapshot)
    assert len(read_sets([public.throughput_set(4096)], tmp_path).prompts) == 2


@given(st.integers(0, 999), st.integers(6, 13), st.integers(2, 5))
def test_the_heuristic_is_within_two_percent_of_exhaustive_search(seed, size, count):
    vectors = (np.random.default_rng(seed).normal(size=(size, 16)) + 1).astype(np.float32)
    vectors /= np.linalg.norm(vectors, axis=1, keepdims=True)
    best = min(
        diversity.mean_similarity(vectors[list(rows)]) for rows in combinations(range(size), count)
    )
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(diversity, "_EXHAUSTIVE_BELOW", 0)
        found = diversity.mean_similarity(vectors[diversity.select(vectors, count)])
    assert found <= best + 0.02 * abs(best)
    assert diversity.mean_similarity(vectors[diversity.select(vectors, count)]) == best
