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
from pytest_specdec.prompts import diversity, json_rows, public
from pytest_specdec.prompts.files import PLACEHOLDER, read_prompt_file
from pytest_specdec.prompts.sets import narrowed, read_sets
from tests.support.lab import SAMPLES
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
        ("p.log", LINES),
        ("p.jsonl", "".join(json.dumps(row, indent=2) for row in ROWS)),
        ("p.csv", CSV),
        ("p.csv", "\ufeffMy prompts,,\r\n\r\n" + CSV.replace("\n", "\r\n") + ",,\r\n"),
        (
            "p.csv",
            "sep=;\nID; Domain; Prompt\na;Math;Two, plus two?\n\nb;chat;Grüße\u2028nach Köln",
        ),
        ("p.tsv", "id\tcategory\tprompt\n" + "\n".join("\t".join(row) for row in EXPECTED)),
    ],
)
@pytest.mark.parametrize("read_at_once", [3, 2**20])
def test_a_file_as_people_save_it_reads_the_same(tmp_path, monkeypatch, name, text, read_at_once):
    monkeypatch.setattr(json_rows, "_READ_CHARS", read_at_once)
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
        ("p.jsonl", LINES + '{"prompt": "to\n' + LINES, "line 3: not valid JSON"),
        ("p.jsonl", LINES + '{"prompt": "mistyped",}', "line 3: not valid JSON"),
        ("p.jsonl", '{"prompt": "the only r', "line 1: not valid JSON"),
        ("p.json", json.dumps(ROWS)[:-1], "line 1: not valid JSON"),
        ("p.json", json.dumps(ROWS)[:-9], "line 1: not valid JSON"),
        ("p.csv", "prompt,max_tokens,Max Tokens\na,1,2", "two `max_tokens` columns"),
        ("p.jsonl", '{"prompt": "a", "Prompt": "b"}', "two values for `prompt`"),
        ("p.jsonl", LINES + '{"text": "x"}', "line 3: it needs a `prompt`"),
        ("p.csv", 'prompt,max_tokens\na,"1,2345"', "line 2: max_tokens is '1,2345"),
        ("p.jsonl", '{"prompt": "a", "temperature": NaN}', "temperature is a number"),
        ("p.jsonl", '{"messages": [{"role": "user.", "content": "a"}]}', "is no role"),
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


@pytest.mark.parametrize(
    "heading", ["Max Tokens", "max-tokens", "maxTokens", " MAX_TOKENS", "Max Completion Tokens"]
)
def test_a_column_is_known_in_any_spelling(tmp_path, heading):
    (prompt,) = read(tmp_path, "p.csv", f'Question ID,Prompt,{heading},Top-P\nq,Hi,32,"0,5"')
    assert prompt.id == "q"
    assert prompt.request == {"messages": [said("Hi")], "max_tokens": 32, "top_p": 0.5}


def said(content, role="user", **more):
    return {"role": role, "content": content, **more}


NULL_PART = {"type": "text", "text": None}
NAMELESS_CALL = {"function": {"name": None, "arguments": "{}"}}


@pytest.mark.parametrize(
    "row",
    [
        {"messages": [said([NULL_PART])]},
        {"messages": [said([{"type": "text", "text": "Hi"}, NULL_PART])]},
        {"messages": [said([{"type": "text", "text": 5}])]},
        {"messages": [said([{"type": "text"}])]},
        {"messages": [said(None)]},
        {"messages": [said("Be brief.", "system"), said("")]},
        {"messages": [said("", "assistant", tool_calls=[NAMELESS_CALL]), said("Hi")]},
        {"prompt": "Hi", "system": [NULL_PART]},
        {"prompt": "Hi", "id": {"a": 1}},
        {"prompt": "Hi", "category": float("nan")},
        {"prompt": "Hi", "stop": [None]},
        {"turns": ["Hi", None]},
    ],
)
def test_what_is_not_text_never_becomes_text(tmp_path, row):
    with pytest.raises(PromptError, match="line 1: expected text"):
        read(tmp_path, "p.jsonl", json.dumps(row))


@pytest.mark.parametrize("nothing", ["", None, [], [{"type": "text", "text": ""}]])
def test_an_empty_system_message_is_sent_as_it_was(tmp_path, nothing):
    row = {"messages": [said(nothing, "system"), said("Hi")]}
    assert read(tmp_path, "p.jsonl", json.dumps(row))[0].messages == (
        ("system", ""),
        ("user", "Hi"),
    )


def test_a_last_row_that_is_torn_at_any_byte_is_skipped_with_a_warning(tmp_path):
    row = {"messages": [said("{🙂}\x01")], "stream": True, "top_p": 0.5}
    last = json.dumps(row, ensure_ascii=False).encode()
    for size in range(1, len(last)):
        (tmp_path / "p.jsonl").write_bytes(LINES.encode() + last[:size])
        found = read_prompt_file(tmp_path / "p.jsonl")
        assert [prompt.id for prompt in found.prompts] == ["a", "b"]
        assert found.warnings[0].startswith("p.jsonl, line 3")


def test_the_gate_tells_of_a_torn_row(lab):
    with (lab.folder / "prompts.jsonl").open("a") as file:
        file.write('{"prompt": "to')
    assert "warning: prompts.jsonl, line 13" in lab.specdec("gate", "--against", "nowhere")[1]


def test_a_log_shares_its_history_and_keeps_its_released_digests():
    prompts = read_prompt_file(SAMPLES / "agent-log.jsonl").prompts
    released = ["8bb6f229a8918a9a", "1ec16d6de53176e9", "b96f8a3b185d7c6a"]
    assert [prompt.content for prompt in prompts] == released
    assert prompts[1].messages[1] is prompts[2].messages[1]
    assert prompts[1].chat[1] is prompts[2].chat[1]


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


@pytest.mark.parametrize("written", ["1.200", "1,200", "1 200", "1200", "1200,0"])
def test_a_count_may_have_its_thousands_marked(tmp_path, written):
    assert read(tmp_path, "p.csv", f"prompt;max_tokens\na;{written}\n")[0].own_limit == 1200


@pytest.mark.parametrize(
    "text", ['[\n{"prompt":"a"},\n{"prompt":"b"}]', '["a", "b"]\n', '[\n "a",\n "b"]']
)
def test_a_json_array_is_one_under_any_name(tmp_path, text):
    assert [prompt.text for prompt in read(tmp_path, "p.txt", text)] == ["a", "b"]


def test_an_empty_prompt_is_called_empty(tmp_path):
    with pytest.raises(PromptError, match="line 1: its `prompt` is empty"):
        read(tmp_path, "p.jsonl", '{"id": "a", "prompt": ""}')


def test_a_recorded_request_keeps_the_reply_that_it_has_begun(tmp_path):
    chat = {"messages": [{"role": "user", "content": "a"}, {"role": "assistant", "content": "{"}]}
    rows = json.dumps(chat | {"recorded": {"arrived": 1}}), json.dumps(chat)
    assert [len(read(tmp_path, "p.jsonl", row)[0].messages) for row in rows] == [2, 1]


def test_an_image_in_a_tools_result_is_kept(tmp_path):
    image = {"type": "image", "source": {"media_type": "image/png", "data": "AA=="}}
    result = {"type": "tool_result", "tool_use_id": "1", "content": [image]}
    row = {
        "messages": [{"role": "user", "content": [result]}],
        "recorded": {"route": "/v1/messages"},
    }
    (message,) = read(tmp_path, "p.jsonl", json.dumps(row))[0].request["messages"]
    assert message["content"][0]["image_url"] == {"url": "data:image/png;base64,AA=="}
