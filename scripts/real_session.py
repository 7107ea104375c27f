"""A recorded session against its whole replay: python -m scripts.real_session CASE [RUNS] [FOLDER]

CASE is `ngram`, `draft`, `mtp`, `deep`, `deep-mtp` or `tune`. The session is recorded through
`specdec record`, with the server's own replies as its history. FOLDER keeps it for the next time.

The truth uses none of the product's measuring. A fresh server gets the recorded requests, and so
writes the recorded replies, which is asserted. A baseline on the same core writes as many tokens at
the same moment, after as many new ones. Their CPU times are compared.
"""

import json
import os
import shutil
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

import httpx

from pytest_specdec.engines.llamacpp.arguments import meaning_of
from pytest_specdec.engines.llamacpp.client import Client
from pytest_specdec.engines.llamacpp.locate import find_build
from pytest_specdec.engines.llamacpp.replies import CHAT
from pytest_specdec.jobs.publish import read_summary
from pytest_specdec.machine.cpu_clock import CpuClocks
from pytest_specdec.machine.process import ServerProcess, free_port
from pytest_specdec.report.tables.table import estimate
from scripts.common import SERVER, scratch_lab, smol_file
from tests.support.lab import ROOT, serving, wait_for
from tests.support.tiny_models import tiny_models

LOG = "session.jsonl"
SHARE_OF_A_REPLAY = 0.6
TUNED_K = (1, 2, 3, 4, 6, 8, 16)


def case(name):
    """The command, the number of turns, and the longest reply."""
    build = find_build(SERVER, Path.cwd())
    server = [build.binary, "-c", 32768, "-np", 1, "-t", 1, "--temp", 0, "-m"]
    mtp = [*server, tiny_models() / "hybrid-mtp.gguf", "--spec-type", "draft-mtp"]
    ngram = [*server, smol_file("135M", "Q8_0"), "--spec-type", "ngram-mod"]
    draft = [
        *server,
        smol_file("135M", "Q8_0"),
        "-md",
        smol_file("135M", "Q4_0"),
        "--spec-type",
        "draft-simple",
    ]
    return {
        "ngram": (ngram, 12, 260),
        "draft": (draft, 10, 160),
        "mtp": (mtp, 12, 1800),
        "deep": (ngram, 24, 300),
        "deep-mtp": (mtp, 16, 1800),
        "tune": ([*mtp, "--spec-draft-n-max", 8], 10, 400),
    }[name]


@contextmanager
def recorder(upstream):
    port = free_port()
    words = ["record", "--upstream", upstream, "--port", str(port), "--out", LOG]
    command = [sys.executable, "-m", "pytest_specdec", *words]
    with subprocess.Popen(command, stderr=subprocess.DEVNULL) as process:
        try:
            with httpx.Client(base_url=f"http://127.0.0.1:{port}", timeout=600) as client:
                wait_for(lambda: is_up(client))
                yield client
        finally:
            process.terminate()


def is_up(client):
    try:
        return client.get("/health").is_success
    except httpx.TransportError:
        return False


def record(command, turns, longest):
    """Edits of a file and questions about it, in turn."""
    edits = [json.loads(line) for line in (ROOT / "fixtures" / "edit-and-prose.jsonl").open()]
    sources = sorted((ROOT / "tests" / "support").glob("[a-z]*.py"))
    messages = []
    with serving(*command) as url, recorder(url) as client:
        for turn in range(turns):
            if turn < len(edits):
                task = edits[turn]["prompt"]
            else:
                code = sources[turn - len(edits)].read_text()[:900]
                task = f"Copy this file, and then explain it.\n```\n{code}\n```"
            messages.append({"role": "user", "content": task})
            request = {
                "messages": messages,
                "max_tokens": longest if turn % 3 < 2 else longest // 3,
            }
            reply = client.post("/v1/chat/completions", json=request).raise_for_status().json()
            messages.append(
                {"role": "assistant", "content": reply["choices"][0]["message"]["content"]}
            )
        wait_for(lambda: len(Path(LOG).read_text().splitlines()) == turns)


def run(lab, verb, command, budget, *options):
    """The user's own cell, and the seconds that the command took."""
    began = time.monotonic()
    words = ["--out", lab.out, "--prompts", LOG, "--budget", f"{budget:.0f}s", *options]
    status, output = lab.specdec(verb, *words, "--", *command)
    assert status == 0, output
    return read_summary(lab.out).cells[-1], time.monotonic() - began


def replay(command, is_the_recorded_setting=True):
    """The time saved, and the seconds that the prefill and the decoding took on both servers."""
    plain = meaning_of([*map(str, command[1:])]).of_target
    ours = theirs = prefill_s = 0.0
    with on_a_shared_core(command) as own, on_a_shared_core([command[0], *plain]) as baseline:
        for request in map(json.loads, Path(LOG).read_text().splitlines()):
            recorded = request.pop("recorded")["timings"]
            same_length = request | {"max_tokens": recorded["predicted_n"], "ignore_eos": True}
            for server in [baseline] if is_the_recorded_setting else [baseline, own]:
                if cached := server.encode_chat(request)[: recorded["cache_n"]]:
                    server.complete(cached, 1, cache_prompt=True)
            with ThreadPoolExecutor() as threads:
                ahead = threads.submit(
                    own.timed, request if is_the_recorded_setting else same_length
                )
                time.sleep(0.05)  # in step, one would find the weights in the CPU's cache
                both = baseline.timed(same_length), ahead.result()
            if is_the_recorded_setting:
                counts = ("prompt_n", "predicted_n", "draft_n", "draft_n_accepted")
                assert [*map(both[1][1].get, counts)] == [*map(recorded.get, counts)]
            theirs, ours = theirs + both[0][0], ours + both[1][0]
            prefill_s += sum(
                s * t["prompt_ms"] / (t["prompt_ms"] + t["predicted_ms"]) for s, t in both
            )
    return 1 - ours / theirs, prefill_s, ours + theirs - prefill_s


class OnACpuClock(Client):
    def __init__(self, process):
        super().__init__(process.port, timeout=600)
        self.process = process

    def timed(self, request):
        """Its CPU seconds, and the server's own timings."""
        before = CpuClocks.of(self.process.family()).cpu_ms
        timings = self._ask(CHAT, request)["timings"]
        return (CpuClocks.of(self.process.family()).cpu_ms - before) / 1000, timings


@contextmanager
def on_a_shared_core(command):
    core = max(os.sched_getaffinity(0))
    process = ServerProcess([*map(str, command), "--host", "127.0.0.1"], [core])
    try:
        process.wait_until(Client(process.port).is_healthy, 600, print)
        yield OnACpuClock(process)
    finally:
        process.stop()


def tune(lab, command, runs):
    saved = {}
    for k in TUNED_K:
        saved[k], *seconds = replay([*command[:-1], k], is_the_recorded_setting=False)
        print(f"k = {k}: {saved[k]:+.1%}", flush=True)
    saved[0] = 0
    for _ in range(runs):
        lengths = ",".join(map(str, TUNED_K))
        _, took = run(
            lab, "tune", command, 6 * sum(seconds), "--k", lengths, "--p-min", 0, "-k", "mtp-k"
        )
        found = lab.read("tune.json")
        k = int(found["command"].split()[-1]) if found["targets"][0]["drafter"] else 0
        lost = (1 - saved[k]) / (1 - max(saved.values())) - 1
        print(f"{found['outcome']} to k = {k} in {took:.0f} s, {lost:.1%} slower than the best")


def main(name, runs=3, folder=None):
    command, turns, longest = case(name)
    kept = folder and Path(folder, f"{name}.jsonl").absolute()
    with scratch_lab() as lab:
        if kept and kept.exists():
            shutil.copy(kept, LOG)
        else:
            record(command, turns, longest)
        if kept:
            shutil.copy(LOG, kept)
        rows = map(json.loads, Path(LOG).read_text().splitlines())
        recorded = [row["recorded"]["timings"] for row in rows]
        depth = recorded[-1]["prompt_n"] + recorded[-1]["cache_n"]
        print(f"{turns} turns, to a depth of {depth:,} tokens", flush=True)
        if name == "tune":
            return tune(lab, command, int(runs))
        truth, prefill_s, decoding_s = replay(command)
        print(
            f"replayed: {truth:+.1%}, in {prefill_s:.0f} s of prefill, {decoding_s:.0f} of decoding"
        )
        budget = SHARE_OF_A_REPLAY * (prefill_s + decoding_s)
        budget = prefill_s + decoding_s / 10 if name.startswith("deep") else budget
        for _ in range(int(runs)):
            cell, took = run(lab, "check", command, budget, "--fresh")
            saved = estimate(cell.traffic_time_saved, cell.traffic_time_saved_ci, "+.1%")
            reached = f"{cell.n} turns, to {cell.session.depth_reached:,} tokens"
            print(f"{saved} in {took:.0f} s of {budget:.0f}, from {reached}", flush=True)
    return None


if __name__ == "__main__":
    main(*sys.argv[1:])
