"""Servers that give only streamed text and a token count, on a stand-in."""

import json
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

from pytest_specdec.analysis.output.lossless import judge
from pytest_specdec.engines.shared.openai_stream import read_stream
from pytest_specdec.records import Audit, Divergence
from tests.support.engines import install, text_urls
from tests.support.lab import is_running
from tests.support.standin_openai import CAPTURE


def check(lab, **truth):
    lab.prompts(8)
    with text_urls(lab, **truth) as urls:
        return lab.check(*urls, "--max-tokens", 24)


def parting(prompt, at, origin=""):
    found = [Divergence(position=at, kind="parted")]
    return Audit(
        prompt=prompt, origin=origin, block="", checked=at + 1, total=64, divergences=found
    )


def test_equal_text_passes_and_the_answer_says_what_is_unknown(lab):
    status, output = check(lab, rounding=0, needs_model=True)
    assert status == 0
    assert lab.own()["lossless"] == "identical"
    assert lab.own()["time_saved_ci"] is not None
    assert lab.own()["alpha"] is None
    assert "Nothing shows whether other requests ran" in output


def test_a_gain_counts_though_no_draft_could_be_counted(lab):
    assert "Speculation saves" in check(lab, rounding=0, baseline={"token_s": 0.008})[1]


def test_a_difference_too_rare_to_judge_is_shown(lab):
    status, output = check(lab, rounding=0, fault="a wrong token")
    assert status == 1 or "Judge a difference yourself" in output
    assert "Output is unchanged" not in output


def test_one_url_says_that_its_drafts_are_uncounted(lab):
    lab.prompts(2)
    with text_urls(lab) as urls:
        assert "its drafts can't be counted" in lab.check(*urls[:2])[1]


def test_text_that_parts_at_once_is_lossy(lab):
    status, output = check(lab, fault="accepts every draft")
    assert status == 1
    assert "each server repeats its own text" in output


def test_a_server_that_doesnt_repeat_is_not_called_lossy(lab):
    status, output = check(lab, unsteady=True)
    assert status == 0
    assert lab.own()["lossless"] == "unknown"
    assert "also differs from itself" in output


@pytest.mark.parametrize(
    ("truth", "cause"),
    [
        ({"no_usage": True}, "its stream has no `usage`"),
        ({"baseline": {"template_tokens": 3}}, "the models differ"),
    ],
)
def test_servers_that_cant_be_compared_are_refused(lab, truth, cause):
    status, output = check(lab, **truth)
    assert status == 4
    assert cause in output


@pytest.mark.parametrize(
    ("partings", "whole_replies", "verdict"),
    [
        ([2, 1, 1], 0, "lossy"),  # as mlx-lm gave with a repetition penalty
        ([0], 0, "unknown"),
        ([5, 3], 3, "unknown"),  # as a sound mlx-lm gave
        ([11] * 6, 0, "lossy"),
        ([11] * 100, 100, "unknown"),
        ([40] * 200, 0, "unknown"),
    ],
)
def test_only_frequent_partings_are_a_fault(partings, whole_replies, verdict):
    audits = [Audit(prompt=f"w{n}", block="", checked=8, total=8) for n in range(whole_replies)]
    audits += [parting(f"p{n}", at) for n, at in enumerate(partings)]
    assert judge(audits, [], len(audits)).verdict == verdict


def test_one_near_tie_is_no_fault_however_often_its_prompt_is_sent():
    audits = [parting(f"p@users8-{n}", 0, origin="p") for n in range(8)]
    assert judge(audits, [], len(audits)).verdict == "unknown"


def test_a_real_stream_is_timed_by_its_first_text_however_it_is_cut():
    data = b": keepalive 1/34\r\n\r\n" + CAPTURE.read_bytes().replace(b"\n", b"\r\n")
    pieces = [(float(at), data[at : at + 1]) for at in range(len(data))]
    stream = read_stream(pieces)
    reply = stream.reply("".join(chunk.text for chunk in stream.chunks))
    assert reply.text == "Hello there, hello"
    assert reply.token_count == 4
    assert reply.prompt_ms == data.index(b"\n", data.index(b"Hello"))


def test_a_reply_that_comes_at_once_has_all_its_time_as_decoding():
    reply = read_stream([(900.0, CAPTURE.read_bytes())]).reply("")
    assert reply.predicted_ms == 900


def test_a_tool_call_counts_without_its_random_id():
    call = {"id": "call_83", "function": {"name": "read", "arguments": "{}"}}
    choice = {"delta": {"tool_calls": [call]}, "finish_reason": "tool_calls"}
    event = {"choices": [choice], "usage": {"completion_tokens": 5}}
    assert read_stream([(1.0, f"data: {json.dumps(event)}".encode())]).chunks[0].calls == "read{}"


@pytest.mark.parametrize("mark", "@-#~")
def test_an_id_is_never_parsed(lab, mark):
    lab.prompts(0, *({"id": f"a{mark}{n}", "prompt": f"question {n}"} for n in range(1, 7)))
    with text_urls(lab, rounding=0, fault="a wrong token") as urls:
        status, _ = lab.check(*urls, "--max-tokens", 24)
    assert (status, lab.own()["lossless"]) == (1, "lossy")


@pytest.mark.parametrize(
    ("rate", "least", "most"), [(0.01, 0, 0.005), (0.03, 0, 0.01), (0.2, 0.9, 1)]
)
def test_how_often_replies_that_part_at_a_known_rate_are_convicted(rate, least, most):
    rng, whole = np.random.default_rng(0), Audit(prompt="", block="", checked=64, total=64)

    def verdict():
        places = enumerate(rng.geometric(rate, 8) - 1)
        audits = [
            parting(str(n), at) if at < 64 else replace(whole, prompt=str(n)) for n, at in places
        ]
        return judge(audits, [], len(audits)).verdict

    assert least <= np.mean([verdict() == "lossy" for _ in range(500)]) <= most


def launched(lab, program, **truth):
    lab.prompts(12)
    return install(lab, "text", "standin_openai", program, **{"rounding": 0} | truth)


def starts(lab):
    return {start["said"] for start in lab.journal("start", "text/bin")}


@pytest.mark.parametrize(
    ("program", "words"),
    [
        ("sglang", "serve --model-path m --speculative-algorithm NGRAM --speculative-num-steps=3"),
        ("sglang", "serve --config engine.yaml --speculative-algorithm NGRAM --port 30000"),
        ("trtllm-serve", "m --extra_llm_api_options engine.yaml"),
    ],
)
def test_one_command_of_a_known_server_gives_its_acceptance(lab, program, words):
    kept = "max_batch_size: 7\n"
    speculation = "speculative_config: {decoding_type: NGram}\n" * (program != "sglang")
    Path("engine.yaml").write_text(kept + speculation)
    status, output = lab.check("--max-tokens", 24, "--", launched(lab, program), *words.split())
    assert status == 0, output
    assert lab.own()["lossless"] == "identical"
    assert 0.2 < lab.own()["alpha_pooled"] < 0.8
    baseline, own = sorted(starts(lab), key=lambda said: "speculative" in said)[
        :: len(starts(lab)) - 1
    ]
    assert "speculative" not in baseline
    assert "speculative" in own
    assert (kept in baseline) == ("engine.yaml" in words)
    assert "30000" not in own
    assert Path("engine.yaml").read_text() == kept + speculation


def test_a_threshold_of_acceptance_is_lossy_by_design(lab):
    words = "serve --speculative-algorithm EAGLE --speculative-accept-threshold-single 0.5"
    assert lab.check("--max-tokens", 24, "--", launched(lab, "sglang"), *words.split())[0] == 1
    assert "lossy-by-design" in lab.kinds()


def test_any_two_commands_are_checked_compared_and_gated(lab):
    plain = f"{launched(lab, 'server')} --port {{port}}"
    drafting = f"{plain} --draft-model"
    assert lab.check("--baseline-command", plain, "--", drafting)[0] == 0
    assert lab.own()["lossless"] == "identical"
    status, output = lab.check("--", plain, "--", drafting, command="versus")
    assert status == 0, output
    lossy = install(lab, "new", "standin_openai", "server", fault="accepts every draft", rounding=0)
    new = f"{lossy} --port {{port}} --draft-model"
    assert lab.check("--against", drafting, "--budget", "20s", "--", new, command="gate")[0] == 1
    assert lab.read("gate.json")["cells"][-1]["cause"] == "output"
    assert not any(is_running(start["pid"]) for start in lab.journal("start", "text/bin"))


def test_a_command_that_takes_no_port_is_told_so(lab):
    status, output = lab.check("--baseline-command", "server", "--", "server", "--draft")
    assert status == 4
    assert "Write {port}" in output
