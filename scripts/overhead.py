"""What the harness costs, on a real server: python -m scripts.overhead [PAIRS]"""

import sys
import tempfile
import time
from pathlib import Path

import httpx
import numpy as np

from pytest_specdec.analysis.intervals import Noise
from pytest_specdec.jobs.options import Options
from pytest_specdec.jobs.standalone import open_workbench
from pytest_specdec.prompts.prompt import cycle_from
from pytest_specdec.report.table import estimate
from pytest_specdec.suite import cells_of
from scripts.common import SERVER, suite_of

TARGET = {"name": "smol", "model": "hf:HuggingFaceTB/SmolLM2-135M-Instruct", "quants": "Q8_0"}
TOKENS = 256


def bare_request(server, prompt):
    """As llama.cpp's speed-bench client asks: one chat completion, not streamed."""
    body = {
        "messages": [{"role": "user", "content": prompt.text}],
        "max_tokens": TOKENS,
        "temperature": 0,
    }
    url = f"http://127.0.0.1:{server.process.port}/v1/chat/completions"
    with httpx.Client(trust_env=False, verify=False, timeout=300) as client:
        started = time.perf_counter()
        timings = client.post(url, json=body | {"cache_prompt": False}).json()["timings"]
    outside = (
        1000 * (time.perf_counter() - started) - timings["prompt_ms"] - timings["predicted_ms"]
    )
    return 1000 * (timings["predicted_n"] - 1) / timings["predicted_ms"], outside


def main(pairs):
    decoding = {"max_tokens": TOKENS}
    suite = suite_of(target=TARGET | {"args": "--ignore-eos"}, decoding=decoding)
    cell, ratios, outside = cells_of(suite, "final")[0], [], []
    with (
        tempfile.TemporaryDirectory() as folder,
        open_workbench(suite, Options(server=SERVER, out=Path(folder))) as bench,
    ):
        prompts = cycle_from(bench.inputs.prompts(cell.setup).prompts, 0, pairs)
        arm = bench.arm(cell, bench.inputs.build, prompts)
        group = bench.group([arm], prompts)
        server = bench.pool.start(arm, bench.device(cell, arm.build), "")
        close, bench.pool.close = bench.pool.close, lambda: None  # one server for both sides
        for index, prompt in enumerate(prompts):
            bare = bare_request(server, prompt) if index % 2 else None
            started = time.perf_counter()
            group.launch([prompt], {arm: {prompt.id}})
            spent, record = 1000 * (time.perf_counter() - started), arm.run.records[-1]
            bare = bare or bare_request(server, prompt)
            ratios.append(np.log(record.tok_per_s / bare[0]))
            outside.append((spent - record.prompt_ms - record.predicted_ms, bare[1]))
        close()
    ours, theirs = np.median(outside, axis=0)
    mean, speed = float(np.mean(ratios)), np.mean([r.tok_per_s for r in arm.run.records])
    change = estimate(mean, Noise.of_mean(np.array(ratios)).around(mean), "+.1%")
    print(
        f"outside the server, a request: {ours:.1f} ms "
        f"({ours / (1000 * TOKENS / 50):.2%} at 50 tok/s); bare loop {theirs:.1f} ms"
    )
    print(f"tok/s against the bare loop: {change}, at {speed:.0f} tok/s")


if __name__ == "__main__":
    main(int(sys.argv[1]) if sys.argv[1:] else 30)
