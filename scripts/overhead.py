"""What the harness and the recorder cost, on a real server: python -m scripts.overhead [PAIRS]"""

import json
import sys
import tempfile
import time
from functools import partial
from itertools import cycle, permutations

import numpy as np

from pytest_specdec.analysis.basis.intervals import Noise
from pytest_specdec.engines.shared.transport import Transport
from pytest_specdec.measure.requests import Requests
from pytest_specdec.measure.timer import Timer
from pytest_specdec.prompts.prompt import cycle_from
from pytest_specdec.report.tables.table import estimate
from scripts.common import smol, started, suite_of
from tests.jobs.test_recorder import recording

TOKENS = 16  # short, so that a pair shares the machine's noise


def ask(url, prompt, **settings):
    """One chat completion. Gives the server's timings, and the ms outside them."""
    body = {"messages": [{"role": "user", "content": prompt.text}], "max_tokens": TOKENS}
    body |= {"temperature": 0, "cache_prompt": False} | settings
    began = time.perf_counter()
    answer = Transport(url).send("/v1/chat/completions", body, 300)
    spent = 1000 * (time.perf_counter() - began)
    last = answer.rpartition(b"data: [DONE]")[0].rpartition(b"data: ")[2] or answer
    timings = json.loads(last)["timings"]
    return timings, spent - timings["prompt_ms"] - timings["predicted_ms"]


def harness(job, arm, url, prompts):
    timer, requests = Timer(job.rig.pool), Requests(arm.cell.setup, str)

    def ours(prompt):
        (record,) = timer.time(arm, requests, [prompt], "")
        job.store.add(arm.run, record)
        return record.tok_per_s

    def bare(prompt, stream):
        timings, _ = ask(url, prompt, stream=stream)
        return 1000 * (timings["predicted_n"] - 1) / timings["predicted_ms"]

    loops = {"streams": partial(bare, stream=True), "doesn't stream": partial(bare, stream=False)}
    speeds = {loop: [] for loop in (ours, *loops.values())}
    for prompt, order in zip(prompts, cycle(permutations(speeds))):
        for loop in order:
            speeds[loop].append(loop(prompt))
    for name, loop in loops.items():
        gaps = np.log(speeds[ours]) - np.log(speeds[loop])
        change = estimate(gaps.mean(), Noise.of_mean(gaps).around(gaps.mean()), "+.1%")
        print(f"against a bare loop that {name}: {change}, at {np.median(speeds[loop]):.0f} tok/s")


def recorder(url, prompts):
    with tempfile.TemporaryDirectory() as folder, recording(url, f"{folder}/log.jsonl") as through:
        outside = [
            [ask(own, prompt, stream=True, max_tokens=8)[1] for own in (url, through)]
            for prompt in prompts
        ]
    added = np.diff(outside).ravel()
    print(f"the recorder adds {np.median(added):.1f} ms, and {np.quantile(added, 0.9):.1f} at p90")


if __name__ == "__main__":
    target = {"name": "smol", **smol("135M"), "args": "--ignore-eos"}
    suite = suite_of(target=target, decoding={"max_tokens": TOKENS}, prompts={"max_chars": 200})
    with started(suite) as (job, arm, server):
        words = server.endpoint.processes()[0].cmdline()
        url = f"http://127.0.0.1:{words[words.index('--port') + 1]}"
        prompts = cycle_from(job.prompts.of(arm.cell.setup).prompts, 0, int([*sys.argv, 150][1]))
        harness(job, arm, url, prompts)
        recorder(url, prompts[:50])
