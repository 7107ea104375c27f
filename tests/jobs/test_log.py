"""`specdec log`, on logs with known costs and on a real server's."""

import json
import os
import signal
import subprocess
import sys
import tracemalloc
from itertools import takewhile

import httpx
import pytest
import yaml

from pytest_specdec.analysis.logs.saving import against_probes
from pytest_specdec.analysis.logs.tally import Tally
from pytest_specdec.engines.llamacpp import read_log
from pytest_specdec.engines.llamacpp.client import Client
from pytest_specdec.engines.llamacpp.locate import find_build
from pytest_specdec.engines.llamacpp.own.swap import Swap
from pytest_specdec.jobs.every_model import models_in
from pytest_specdec.jobs.job import Options
from pytest_specdec.machine.process import ServerProcess
from pytest_specdec.prompts.files import read_prompt_file
from pytest_specdec.records.replies import LoggedRequest
from tests.support.lab import DRAFTING, PLAIN, ROOT, flat, wait_for

LOADING = ["srv    load_model: loading model '/models/big.gguf'"]
WITH_MTP = [*LOADING, "common_speculative_init_result: creating MTP draft context"]
ABORT = "/src/ggml.c:12: GGML_ASSERT(n > 0) failed"


def request(
    task, *, slot=0, read=100, cached=0, reply=101, ms=1000, drafts=(60, 120), prefill=None
):
    def line(function, text):
        return f"slot {function:>12}: id {slot:2} | task {task} | {text}"

    timings = [
        f"prompt eval time = {prefill or read:10.2f} ms / {read:5} tokens (1.00 ms per token)",
        f"       eval time = {ms:10.2f} ms / {reply:5} tokens (1.00 ms per token)",
        "   graphs reused =         28",
    ]
    if drafts:
        counts = "({:5} accepted / {:5} generated)".format(*drafts)
        timings.append(f"draft acceptance = 0.50000 {counts}, mean len =  4.20")
    return [
        line("launch_slot_", "processing task, is_child = 0"),
        *(line("print_timing", text) for text in timings),
        line("release", f"stop processing: n_tokens = {cached + read + reply - 1}, truncated = 0"),
    ]


def requests(count, start=0, **alike):
    return [line for task in range(start, start + count) for line in request(task, **alike)]


def older(lines):
    """The timings follow one line that names the task, and come after the release."""
    launch, *timings, release = lines
    bare = [
        line.rpartition("| ")[2].replace("acceptance =", "acceptance rate =") for line in timings
    ]
    header = timings[0].rpartition("| ")[0] + "| "
    return [launch, release.replace("n_tokens", "n_past"), header, *bare]


def records(lines):
    return [event.record for event in read_log(lines) if isinstance(event, LoggedRequest)]


def run(lab, lines, *arguments, baseline=None, **saved_as):
    (lab.folder / "server.log").write_text("\n".join(lines) + "\n", **saved_as)
    if baseline:
        (lab.folder / "plain.log").write_text("\n".join(baseline))
        arguments = ("--baseline", "plain.log", *arguments)
    status, output = lab.specdec("log", "server.log", "--out", lab.out, *arguments)
    return status, flat(output)


@pytest.mark.parametrize("form", [list, older])
@pytest.mark.parametrize(
    "prefixed",
    [
        str,
        "0.08.611.998 I {}".format,
        "\x1b[34m0.08.611.998\x1b[0m \x1b[32mI \x1b[0m{}".format,
        "[47995] 0.02.455.614 I {}".format,
        "Aug 21 10:00:01 box llama-server[812]: {}".format,
        "Aug 21 10:00:01 box ollama[812]: {}".format,
        "llama-1  | 2026-08-21T10:00:01.000000000Z {}".format,
        lambda line: json.dumps({"type": "log", "time": 1, "level": "info", "msg": line + "\n"}),
        lambda line: json.dumps({"log": line + "\n", "stream": "stderr"}),
    ],
)
def test_every_form_of_a_log_reads_the_same_and_is_never_sent_as_prompts(lab, form, prefixed):
    lines = [*map(prefixed, [*LOADING, *form(request(1)), *form(request(7, cached=3000))])]
    status, output = run(lab, lines)
    found = lab.read("log.json")
    assert (status, found["requests"], found["time_saved"]) == (0, 2, None)
    assert (found["acceptance"], found["tok_per_s"]) == (0.5, 100)
    assert found["prefill_share"] == pytest.approx(1 / 11)
    assert [row["below"] for row in found["by_depth"]] == [1024, 4096]
    assert output.startswith("The log has 2 requests at 100.0 tok/s, with 50% of drafts accepted.")
    status, output = lab.check("--prompts", "server.log", "--", *DRAFTING)
    assert status == 4
    assert "is a server's log" in output
    assert "specdec log" in output


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_log_that_windows_saved_reads_the_same(lab, encoding):
    run(lab, requests(2), encoding=encoding, newline="\r\n")
    assert lab.read("log.json")["requests"] == 2


def test_prompts_that_quote_a_log_are_prompts(tmp_path):
    rows = [json.dumps({"prompt": "\n".join(requests(2))})] * 3
    (tmp_path / "p.jsonl").write_text("\n".join(rows))
    assert len(read_prompt_file(tmp_path / "p.jsonl").prompts) == 3


def test_slots_and_a_routers_children_interleave():
    def mixed(*logs):
        return records(line for lines in zip(*logs, strict=True) for line in lines)

    one, other = request(1, cached=50), request(2, slot=1, read=7, drafts=(1, 9))
    found = mixed(one, other)
    assert [(r.depth, r.draft_n, r.users) for r in found] == [(150, 120, 2), (7, 9, 2)]
    other = request(1, read=7, drafts=(1, 9))
    found = mixed([f"[5001] {line}" for line in one], [f"[5002] {line}" for line in other])
    assert [(r.depth, r.draft_n, r.users) for r in found] == [(150, 120, 1), (7, 9, 1)]


def test_odd_requests_and_quoted_text_spoil_no_figure(lab):
    cancelled = [request(3)[0], request(3)[-1]]
    quoted = f"D srv  log_server_r: request: {json.dumps({'prompt': [ABORT, *request(9)]})}"
    total = "statistics draft-mtp: #gen tokens = 9999, #acc tokens = 9999"
    lines = [*request(1), *request(2, reply=1, ms=0, drafts=None), *cancelled, quoted, total]
    lines.append("MESA-INTEL: warning: ../src/intel/vulkan/anv_formats.c:763: FINISHME")
    status, _ = run(lab, lines)
    found = lab.read("log.json")
    assert (status, found["requests"], found["tok_per_s"], found["acceptance"]) == (0, 2, 100, 0.5)


@pytest.mark.parametrize(
    ("lines", "cause"),
    [
        (["hello"], "2>&1"),
        ([*LOADING, "srv  llama_server: exiting due to model loading error"], "didn't start"),
        ([*LOADING, "srv  llama_server: listening on http://127.0.0.1:1"], "finished no request"),
    ],
)
def test_a_log_with_no_requests_names_the_cause(lab, lines, cause):
    status, output = run(lab, lines)
    assert status == 4
    assert cause in output


@pytest.mark.parametrize("before", [0, 2])
@pytest.mark.parametrize("abort", [ABORT, "/app/ggml/src/ggml-cuda/ggml-cuda.cu:88: CUDA error"])
def test_a_crash_comes_first_and_fails(lab, before, abort):
    lines = [*requests(before), abort, "Aborted (core dumped)"]
    status, output = run(lab, lines, baseline=requests(3, drafts=None))
    assert status == 1
    assert "Your server crashed." in output.partition("Result")[0]
    assert abort in output


@pytest.mark.parametrize(("lines_kept", "status"), [(1, 1), (None, 0)])
def test_a_routers_child_has_crashed_if_it_dies_in_a_request(lab, lines_kept, status):
    child = [f"[5001] {line}" for line in [*request(1), *request(2)[:lines_kept]]]
    spawned = "srv load: spawning server instance with name=big on port 5001"
    assert run(lab, [spawned, *child, "srv x: instance name=big exited with status 1"])[0] == status


@pytest.mark.parametrize(("start", "fails"), [(WITH_MTP, True), (LOADING, False)])
def test_drafting_that_stops_fails_unless_it_may_be_a_lookups(lab, start, fails):
    status, output = run(lab, [*start, *requests(4), *requests(4, 4, drafts=None)])
    assert status == fails
    assert "stops drafting, only after task 3" in output


def test_a_restart_without_speculation_is_no_fault(lab):
    run(lab, [*WITH_MTP, *requests(4), *LOADING, *requests(4, drafts=None)])
    assert lab.read("log.json")["findings"] == []


def test_only_a_context_that_is_read_again_is_a_finding(lab):
    sound = [*request(1, read=4000), *request(2, cached=4100), *request(3, read=20)]
    assert "again" not in run(lab, sound)[1]
    status, output = run(lab, [*request(1, read=4000), *request(2, read=4200)])
    assert status == 0
    assert "1 of 2 requests read most of a long context again (4,200 tokens" in output


def plain_at(depths, wobble=0.0):
    """A token takes 20 ms, and as much again for every 20,000 tokens of depth."""
    lines = []
    for task, depth in enumerate(depths):
        ms = 100 * (20 + depth / 1000) * (1 + wobble * (-1) ** task)
        lines += request(task, cached=depth - 100, ms=ms, drafts=None)
    return lines


def saved(lab, baseline):
    assert run(lab, requests(6, cached=39_900, ms=3000), baseline=baseline)[0] == 0
    found = lab.read("log.json")
    low, high = found["time_saved_ci"]
    assert low < 1 - 3100 / 6100 < high
    return found["time_saved"], high - low


def test_the_baseline_is_charged_at_the_logs_depth_and_its_doubts_widen_the_interval(lab):
    depths = [1000, 1000, 20_000, 20_000, 60_000, 60_000]
    value, width = saved(lab, plain_at(depths))
    assert value == pytest.approx(1 - 3100 / 6100, abs=0.002)
    assert width < 0.06  # the luck of a launch, and nothing else
    assert saved(lab, plain_at(depths, wobble=0.1))[1] > 2 * width
    assert saved(lab, plain_at([1000] * 4))[1] > 5 * width
    assert saved(lab, plain_at([200_000] * 4))[1] > 5 * width


def test_short_prompts_are_not_charged_at_the_rate_of_long_ones(lab):
    sizes = enumerate([300, 350, 400, 450, 500])
    plain = [request(task, read=n, prefill=200 + n, drafts=None) for task, n in sizes]
    run(lab, requests(4, read=10, prefill=210), baseline=[line for own in plain for line in own])
    assert lab.read("log.json")["time_saved"] == pytest.approx(0, abs=0.005)


@pytest.mark.parametrize(
    ("baseline", "told"),
    [
        (requests(2), "The baseline has drafts"),
        ([LOADING[0].replace("big", "small"), *plain_at([200])], "Different models"),
    ],
)
def test_a_baseline_that_is_none_is_refused_and_the_log_still_told(lab, baseline, told):
    status, output = run(lab, [*LOADING, *requests(2)], baseline=baseline)
    assert status == 4
    assert told in output
    assert lab.read("log.json")["time_saved"] is None


def test_models_are_told_apart(lab):
    lines = [*LOADING, *requests(2), LOADING[0].replace("big", "small"), *requests(1, ms=100)]
    assert "small 1 1,000.0" in run(lab, lines)[1]
    run(lab, lines, "--model", "BIG")
    assert lab.read("log.json")["tok_per_s"] == 100


@pytest.mark.parametrize("slowdown", [1, 1.5])
def test_recorded_times_are_used_only_while_the_machine_is_the_same(slowdown):
    def timed(accepted, drafted, factor):
        ms = factor * (20 * (100 - accepted) + 2 * drafted)  # a plain token takes 20
        return records(request(1, ms=ms, drafts=(accepted, drafted), prefill=100 * factor))[0]

    probes = [timed(*counts, slowdown) for counts in [(90, 100), (10, 200), (0, 0)] * 2]
    pairs = [(probe, timed(0, 0, slowdown)) for probe in probes]
    saving = against_probes([timed(60, 120, 1)] * 5, pairs)
    assert saving.by_recording == (slowdown != 1)
    assert saving.time_saved == pytest.approx(1 - (100 + 800 + 240) / 2100, abs=0.005)


def test_memory_does_not_grow_with_the_log(monkeypatch):
    monkeypatch.setattr("pytest_specdec.analysis.logs.tally._KEPT", 20)

    def peak(count):
        tally = Tally()
        tracemalloc.start()
        for event in read_log(line for task in range(count) for line in request(task)):
            if isinstance(event, LoggedRequest):
                tally.add(event)
        most = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        assert tally.whole.requests == count
        return most

    assert peak(1000) < 1.5 * peak(100)


@pytest.mark.skipif(os.name == "nt", reason="sends SIGINT")
def test_ctrl_c_on_a_live_pipe_gives_what_is_known_without_the_slow_imports():
    command = [sys.executable, "-X", "importtime", "-m", "pytest_specdec", "log", "-"]
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    with subprocess.Popen(command, text=True, cwd=ROOT, **pipes) as process:
        print(*request(1), sep="\n", file=process.stdin, flush=True)
        imported = "".join(takewhile(lambda line: "1 request" not in line, process.stderr))
        process.send_signal(signal.SIGINT)
        imported += process.stderr.read()
        assert process.stdout.read().startswith("The log has 1 request")
    assert process.returncode == 130
    assert not any(name in imported for name in ("scipy.stats", "pandas"))


def test_a_llama_swap_file_is_parsed_once_for_all_its_models(lab, monkeypatch, capsys):
    parsed, load = [], yaml.safe_load
    monkeypatch.setattr(yaml, "safe_load", lambda text: parsed.append(text) or load(text))
    models = {f"m{number}": {"cmd": " ".join([*PLAIN, "--port ${PORT}"])} for number in range(9)}
    path = lab.folder / "swap.yaml"
    path.write_text(json.dumps({"models": models}))
    options = Options(server="build", against="build")
    assert models_in({"llama_swap": "swap.yaml"}, options) == (list(models), {})
    assert len(parsed) == 1
    assert "model 1 of 9" in capsys.readouterr().err
    path.write_text(json.dumps({"models": {"edited": models["m0"]}}))
    assert Swap(path, None).name == "edited"


@pytest.mark.real
@pytest.mark.slow
def test_a_real_log_has_the_servers_own_counts_and_its_command_is_probed(tiny, server):
    command = [str(find_build(server, tiny.folder).binary), "-m", "tiny.gguf", "-c", "2048"]
    command += ["-t", "1", "-md", "tiny-draft.gguf", "--spec-type", "draft-simple"]
    command += ["--spec-draft-p-min", "0", "--spec-draft-n-max", "3"]
    process = ServerProcess([*command, "--host", "127.0.0.1"])
    try:
        process.wait_until(Client(process.port).is_healthy, 600, print)
        url = f"http://127.0.0.1:{process.port}/completion"
        bodies = [{"prompt": "a b " * n, "n_predict": 40, "temperature": 0} for n in (20, 40, 90)]
        told = [httpx.post(url, json=body, timeout=60).json()["timings"] for body in bodies]
        wait_for(lambda: process.log().count("stop proc") == 3)
        lines = process.log().splitlines()
    finally:
        process.stop()
    for record, timings in zip(records(lines), told, strict=True):
        for name in ("prompt_n", "predicted_n", "draft_n", "draft_n_accepted"):
            assert getattr(record, name) == timings[name]
        assert record.cache_n == pytest.approx(timings["cache_n"], abs=1)
    status, output = run(tiny, lines, "--budget", "60s", "--", *command)
    assert status == 0, output
    assert tiny.read("log.json")["time_saved"] is not None
