"""Record tests/data/traces.jsonl: python -m scripts.record_traces DATA [COUNT]

Each round's counts, and no text, for the first prompts of each benchmark in the folder DATA:
SmolLM2 360M with the 135M drafter, both Q8_0, k = 10, 256 tokens.
"""

import json
import sys
from pathlib import Path

from pytest_specdec.jobs.options import Options
from pytest_specdec.jobs.standalone import scratch_workbench
from pytest_specdec.prompts.files import read_prompt_file
from pytest_specdec.suite import cells_of
from scripts.common import SERVER, suite_of

SMOL = "hf:HuggingFaceTB/SmolLM2-{}-Instruct"


def main(data, count):
    drafter = {"name": "small", "model": SMOL.format("135M"), "quants": "Q8_0", "k": 10}
    target = {"name": "smol", "model": SMOL.format("360M"), "quants": "Q8_0", "drafter": drafter}
    suite = suite_of(target=target, decoding={"ctx": 1024})
    cell = cells_of(suite, "final")[1]
    files = [read_prompt_file(path).prompts for path in sorted(data.glob("*.jsonl"))]
    short = [[prompt for prompt in prompts if len(prompt.text) <= 1500] for prompts in files]
    with scratch_workbench(suite, Options(server=SERVER)) as bench:
        arm = bench.arm(cell, bench.inputs.build, [])
        client = bench.pool.start(arm, bench.device(cell, arm.build), "").client
        for prompt in [prompt for row in zip(*short, strict=False) for prompt in row][:count]:
            ids = client.tokenize(client.apply_template(prompt.messages))
            reply = client.generate(ids, cell.setup.decoding, 10)
            counts = {
                key: getattr(reply, key) for key in ("token_count", "stop", "drafted", "accepted")
            }
            row = {"prompt": prompt.id, "benchmark": prompt.benchmark, **counts}
            print(json.dumps(row, separators=(",", ":")), flush=True)


if __name__ == "__main__":
    main(Path(sys.argv[1]), int(sys.argv[2]) if sys.argv[2:] else 64)
