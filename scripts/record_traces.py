"""Record tests/data/traces.jsonl: python -m scripts.record_traces DATA [COUNT]

Each round's counts, and no text, for the first prompts of each benchmark in the folder DATA:
SmolLM2 360M with the 135M drafter, both Q8_0, k = 10, 256 tokens.
"""

import json
import sys
from pathlib import Path

from pytest_specdec.measure.requests import Requests
from pytest_specdec.prompts.files import read_prompt_file
from scripts.common import SMOL, started, suite_of


def main(data, count):
    target = SMOL | {"drafter": SMOL["drafter"] | {"k": 10}}
    suite = suite_of(target=target, decoding={"ctx": 1024})
    files = [read_prompt_file(path).prompts for path in sorted(data.glob("*.jsonl"))]
    short = [[prompt for prompt in prompts if len(prompt.text) <= 1500] for prompts in files]
    with started(suite) as (_, arm, server):
        requests = Requests(arm.cell.setup, str)
        for prompt in [prompt for row in zip(*short, strict=False) for prompt in row][:count]:
            reply = server.endpoint.generate(requests.of(prompt, server.endpoint))
            counts = {
                key: getattr(reply, key) for key in ("token_count", "stop", "drafted", "accepted")
            }
            row = {"prompt": prompt.id, "benchmark": prompt.benchmark, **counts}
            print(json.dumps(row, separators=(",", ":")), flush=True)


if __name__ == "__main__":
    main(Path(sys.argv[1]), int(sys.argv[2]) if sys.argv[2:] else 64)
