"""The speed-bench suite on other prompts: python -m scripts.real_workloads DATA OUT

DATA is a folder with the public benchmarks' .jsonl files, and each benchmark is a category.
"""

import json
import sys
from pathlib import Path

from pytest_specdec.prompts.files import read_prompt_file
from pytest_specdec.report.printout import terminal_report
from pytest_specdec.suite import load_suite, parse_suite
from scripts.common import run

if __name__ == "__main__":
    data, out = map(Path, sys.argv[1:])
    out.mkdir(parents=True, exist_ok=True)
    rows = [
        {"id": prompt.id, "category": prompt.benchmark, "prompt": prompt.text}
        for path in sorted(data.glob("*.jsonl"))
        for prompt in read_prompt_file(path).prompts
    ]
    (out / "prompts.json").write_text(json.dumps(rows))
    settings = load_suite("speed-bench").model_dump(exclude_unset=True)
    # Cut down to a few minutes on two cores.
    settings["decoding"]["max_tokens"] = 24
    settings["prompts"] = {"sets": "prompts.json", "per_domain": 2, "max_chars": 400}
    settings["workload"] |= {"concurrency": [1, 4], "concurrency_k": [1, 4], "length_prompts": 3}
    summary, _ = run(parse_suite(settings, out, "script"), "workload", out=out)
    print(terminal_report(summary, summary.cells, out))
