"""Whole chat requests, in order, cached and sampled, on the stand-in."""

import json

import pytest

from pytest_specdec.errors import PromptError
from pytest_specdec.prompts.files import read_prompt_file
from tests.support.lab import DRAFTING, PLAIN, SAMPLES

LOG = SAMPLES / "agent-log.jsonl"


@pytest.mark.parametrize(
    ("name", "messages"),
    [
        ("alpaca.json", [("user", "Translate into French.\n\nGood morning")]),
        ("openai-batch.jsonl", [("user", "What is a mutex?")]),
        (
            "system-column.csv",
            [("system", "Answer in one word."), ("user", "What is the capital of Peru?")],
        ),
        (
            "sharegpt.json",
            [
                ("system", "Be brief."),
                ("user", "Name a fruit."),
                ("assistant", "A pear."),
                ("user", "And another?"),
            ],
        ),
    ],
)
def test_each_public_form_is_read(name, messages):
    assert list(read_prompt_file(SAMPLES / name).prompts[0].messages) == messages


def test_an_anthropic_request_becomes_the_same_chat(tmp_path):
    row = {
        "model": "m",
        "system": [{"type": "text", "text": "Be brief."}],
        "tools": [{"name": "ls", "description": "List.", "input_schema": {"type": "object"}}],
        "messages": [
            {"role": "user", "content": "Look."},
            {
                "role": "assistant",
                "content": [{"type": "tool_use", "id": "1", "name": "ls", "input": {}}],
            },
            {
                "role": "user",
                "content": [{"type": "tool_result", "tool_use_id": "1", "content": "a.py"}],
            },
        ],
    }
    (path := tmp_path / "log.jsonl").write_text(json.dumps(row))
    request = read_prompt_file(path).prompts[0].request
    assert [message["role"] for message in request["messages"]] == [
        "system",
        "user",
        "assistant",
        "tool",
    ]
    assert request["tools"][0]["function"]["parameters"] == {"type": "object"}


@pytest.mark.parametrize(
    "row",
    ['{"messages": [{"role": "user"}]}', '{"messages": [}', '{"prompt": "x", "max_tokens": "a"}'],
)
def test_a_broken_row_is_named(tmp_path, row):
    (path := tmp_path / "log.jsonl").write_text(f"{LOG.read_text()}{row}\n{LOG.read_text()}")
    with pytest.raises(PromptError, match="line 4"):
        read_prompt_file(path)


def test_prompts_show_gives_the_system_text_and_the_tools(lab):
    output = lab.specdec("prompts", "show", LOG)[1]
    assert "You edit code" in output
    assert "read_file" in output


def test_a_log_goes_whole_and_in_order_to_both_servers_and_is_served_from_the_cache(lab):
    assert lab.check("--prompts", LOG, "--", *DRAFTING)[0] == 0
    rows = [json.loads(line) for line in LOG.read_text().splitlines()]
    sent = [entry for entry in lab.journal("chat") if entry["request"]["max_tokens"] > 1]
    ours, theirs = ([e["request"] for e in sent if bool(e["k"]) == side] for side in (True, False))
    assert ours == theirs
    for row, request in zip(rows, ours, strict=True):
        assert (request["tools"], request["temperature"]) == (row["tools"], row["temperature"])
        assert len(request["messages"]) == len(row["messages"])
    assert len({request["seed"] for request in ours}) == 3
    cell = lab.own()
    assert cell["n"] == 3
    assert cell["conversations"] == 1
    assert cell["cached_share"] > 0.4


def test_a_template_that_ignores_tools_is_named(lab):
    lab.build(ignores_tools=True)
    assert "template ignores tools" in lab.check("--prompts", LOG, "--", *DRAFTING)[1]


@pytest.mark.parametrize(
    ("swaps", "verdict"), [({}, "identical"), ({"9": 1}, "near-tie"), ({"9": 2}, "lossy")]
)
def test_sampled_output_gets_a_verdict(lab, swaps, verdict):
    lab.build(swaps=swaps)
    lab.check("--", *DRAFTING, "--temp", "0.8")
    assert lab.own()["sampled"]
    assert lab.own()["lossless"] == verdict


def test_a_drafter_that_remembers_sees_each_request_once_and_in_order(lab):
    lab.prompts(30)
    lab.check("--", *PLAIN, "--spec-type", "ngram-mod")
    sent = [e for e in lab.journal("chat") if e["k"] and e["request"]["max_tokens"] > 1]
    assert [e["request"]["messages"][0]["content"] for e in sent] == [
        f"question <{i}>" for i in range(30)
    ]
    assert len({entry["pid"] for entry in sent}) == 1


def test_replies_that_loop_are_counted_and_stay_out_of_the_advice(lab):
    lab.build(loops_on="<1", fast_on="<1", round_ms=70)
    output = lab.check("--max-tokens", 96, "--", *DRAFTING)[1]
    cell = lab.own()
    assert (cell["loops"], lab.kinds()) == (3, ["loop"])
    assert cell["without_loops"]["time_saved"] < cell["time_saved"] - 0.02
    assert "Speculation takes" in output
