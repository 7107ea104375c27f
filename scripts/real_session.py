"""A real recorded session against its whole replay: python -m scripts.real_session CASE [RUNS]

CASE is `ngram`, `draft`, `mtp`, `deep`, `deep-mtp` or `tune`. The session is recorded through
`specdec record`, with the server's own replies as its history. The truth is added up here, from a
whole replay on the shared core, at the recorded lengths and the recorded new tokens.
"""

import json
import subprocess
import sys
import time
from contextlib import contextmanager
from pathlib import Path

import httpx

from pytest_specdec.analysis.basis.sample import paired
from pytest_specdec.engines.llamacpp.locate import find_build, find_quantizer
from pytest_specdec.jobs.publish import read_summary
from pytest_specdec.machine.process import free_port
from pytest_specdec.models.source import ModelSource
from pytest_specdec.report.tables.table import estimate
from pytest_specdec.store import LocalFiles, Store
from pytest_specdec.suite.cells import ModelRef
from scripts.common import SERVER, scratch_lab, smol
from tests.support.lab import ROOT, serving, wait_for
from tests.support.tiny_models import tiny_models

LOG = "session.jsonl"
SHARE_OF_A_REPLAY = 0.6
REPLAY_S = 900  # enough for every turn; with more, the sequence of requests would take longer
TUNED_K = (1, 2, 3, 4, 6, 8, 16)


def case(name):
    """The command, the number of turns, and the longest reply."""
    build = find_build(SERVER, Path.cwd())

    def file(quant):
        source = ModelSource(ModelRef(smol("135M")["model"], quant), Path.cwd(), None)
        return source.fetch(lambda: find_quantizer(build)).paths[0]

    server = [build.binary, "-c", 16384, "-np", 1, "-t", 1, "--temp", 0, "-m"]
    mtp = [*server, tiny_models() / "hybrid-mtp.gguf", "--spec-type", "draft-mtp"]
    ngram = [*server, file("Q8_0"), "--spec-type", "ngram-mod"]
    draft = [*server, file("Q8_0"), "-md", file("Q4_0"), "--spec-type", "draft-simple"]
    return {
        "ngram": (ngram, 12, 260),
        "draft": (draft, 10, 160),
        "mtp": (mtp, 12, 600),
        "deep": (ngram, 24, 300),
        "deep-mtp": (mtp, 16, 600),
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
    return [json.loads(line)["recorded"]["timings"] for line in Path(LOG).read_text().splitlines()]


def run(lab, verb, command, budget, *options):
    """The user's own cell, and the seconds that the command took."""
    began = time.monotonic()
    words = ["--out", lab.out, "--prompts", LOG, "--budget", f"{budget:.0f}s", *options]
    status, output = lab.specdec(verb, *words, "--", *command)
    assert status == 0, output
    return read_summary(lab.out).cells[-1], time.monotonic() - began


def replay(lab, command, recorded):
    """The time saved, and the seconds that the prefill and the decoding took on both servers."""
    cell, _ = run(lab, "check", command, REPLAY_S, "--fresh")
    store = Store(LocalFiles(lab.out))
    own = store.run(cell.entry.run)
    pairs = paired(own, store.run(own.config.baseline_run))
    assert len(pairs) == len(recorded)

    def ms(side):
        return sum(
            pair[side].prompt_ms / pair[side].prompt_n * turn["prompt_n"]
            + (
                0
                if pair[side].is_sentinel
                else 1000 / pair[side].tok_per_s * (turn["predicted_n"] - 1)
            )
            for pair, turn in zip(pairs, recorded, strict=True)
        )

    records = [record for pair in pairs for record in pair]
    prefill_s = sum(record.prompt_ms for record in records) / 1000
    return 1 - ms(0) / ms(1), prefill_s, sum(record.predicted_ms for record in records) / 1000


def tune(lab, command, recorded, runs):
    saved = {}
    for k in TUNED_K:
        saved[k], *seconds = replay(lab, [*command[:-1], k], recorded)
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


def main(name, runs=3):
    command, turns, longest = case(name)
    with scratch_lab() as lab:
        recorded = record(command, turns, longest)
        depth = recorded[-1]["prompt_n"] + recorded[-1]["cache_n"]
        print(f"{turns} turns, to a depth of {depth:,} tokens", flush=True)
        if name == "tune":
            return tune(lab, command, recorded, int(runs))
        truth, prefill_s, decoding_s = replay(lab, command, recorded)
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
