"""vLLM 0.36.0 on a CPU, with an untrained model. `tox -e vllm` runs these."""

import json
import os
from dataclasses import replace
from pathlib import Path

import pytest

from pytest_specdec.engine import Request
from pytest_specdec.engines.vllm.remote import Remote
from pytest_specdec.measure.forks import ForkPoint, toss
from pytest_specdec.prompts.recorded import MESSAGES, RESPONSES
from pytest_specdec.suite.cells import Source
from tests.support import real_vllm
from tests.support.lab import serving
from tests.support.real_vllm import FLAGS, NGRAM

pytestmark = [pytest.mark.real, pytest.mark.vllm]
PROGRAM = Path(os.environ.get("SPECDEC_TEST_VLLM", ""), "bin", "vllm")
ASKED = ["hello there hello there", "one two one two one", "a tide is a tide"]


@pytest.fixture(scope="module")
def plain(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        for name, value in real_vllm.ENVIRONMENT.items():
            patch.setenv(name, value)
        yield [
            PROGRAM,
            "serve",
            real_vllm.write_model(tmp_path_factory.mktemp("m") / "tiny"),
            *FLAGS,
        ]


def check(lab, *words, **settings):
    rows = [{"prompt": text, "max_tokens": 10, **settings} for text in ASKED]
    (lab.folder / "prompts.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    return lab.check("--max-tokens", 10, "--budget", "30m", *words)


def test_check_starts_a_command_and_counts_its_drafts(lab, plain):
    status, _ = check(lab, "--users", 2, "--", *plain, *NGRAM, temperature=0)
    cell = lab.own()
    assert status == 0
    assert cell["lossless"] == "identical"
    assert cell["alpha_pooled"] > 0
    assert [point["users"] for point in cell["by_users"]] == [1, 2]
    assert lab.kinds() == []


class TestRunningServers:
    """Neither tells its requests' metrics, so all is read from /metrics."""

    @pytest.fixture(scope="class")
    def urls(self, plain):
        with serving(*plain, *NGRAM) as url, serving(*plain) as baseline:
            yield url, baseline

    def test_replies_that_end_at_a_stop_word_are_counted(self, lab, urls):
        words = ["--url", urls[0], "--baseline-url", urls[1]]
        status, _ = check(lab, *words, temperature=0, stop=["ooo"])
        assert status == 0
        assert lab.own()["lossless"] == "identical"
        assert lab.own()["alpha_pooled"] > 0
        assert lab.kinds() == []

    def test_sampled_replies_pass_without_a_shared_seed(self, lab, urls):
        samplers = {"temperature": 1, "top_k": 5, "top_p": 0.95, "min_p": 0}
        assert check(lab, "--url", urls[0], "--baseline-url", urls[1], **samplers)[0] == 0
        assert lab.own()["lossless"] == "near-tie"

    def test_a_toss_under_a_pattern_goes_both_ways(self, urls):
        server = Remote(urls[0], Source(url=urls[0]), None)
        request = Request(ids=server.encode(ASKED[0]), max_tokens=2, greedy=True)
        place = ForkPoint(replace(request, pattern=r"[^\x01]"), range(1, 13), has_draft=True)
        assert {True, False} <= set(toss(server, place, needs_draft=True)[0])


def with_the_default_prompts(lab, verb, *words):
    status, output = lab.specdec(verb, "--out", lab.out, "--max-tokens", 6, *words)
    lost = [row for path in lab.out.rglob("errors.jsonl") for row in path.read_text().splitlines()]
    assert not lost, output
    return status, output


def test_versus_runs(lab, plain):
    words = ["--budget", "200s", "--", *plain, "--", *plain, *NGRAM]
    assert with_the_default_prompts(lab, "versus", *words)[0] == 0
    assert lab.cells()["second"]["traffic_time_saved"] is not None


def test_tune_runs(lab, plain):
    words = ["--budget", "4m", "--k", 2, "-k", "ngram-k2", "--", *plain, *NGRAM]
    assert with_the_default_prompts(lab, "tune", *words)[0] == 0
    assert lab.read("tune.json")["targets"][0]["winner"]


def test_a_gate_does_not_hold_an_install_against_itself(lab, plain):
    words = ["--against", PROGRAM, "--budget", "6m", "--", *plain, *NGRAM]
    status, output = with_the_default_prompts(lab, "gate", *words)
    assert status in (0, 5), output
    assert lab.read("gate.json")["cells"][-1]["steps"]


def test_a_recorded_request_is_read_by_its_own_route(plain):
    request = {"system": "Be brief.", "messages": [{"role": "user", "content": "hi"}]}
    with serving(*plain, "--enable-scale-out") as url:
        server = Remote(url, Source(url=url), None)
        for route, original in [
            (MESSAGES, request | {"max_tokens": 4}),
            (RESPONSES, {"input": "hi"}),
        ]:
            ids = server.encode_original(route, original)
            assert "user: hi" in server.decode(ids)
            asked = Request(ids=ids, chat={}, route=route, original=original, max_tokens=3)
            assert server.generate(asked).depth == len(ids)
        assert server.detours() == []
