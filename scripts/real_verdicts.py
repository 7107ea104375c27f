"""How often a verdict is wrong on a real server.

    python -m scripts.real_verdicts sampled [RUNS [PROMPTS]]
    python -m scripts.real_verdicts health [RUNS]

To count the faults that `sampled` catches, set SPECDEC_TEST_SERVER to a build that has one.
"""

import json
import sys
import tempfile
from collections import Counter
from itertools import cycle, product
from pathlib import Path

from pytest_specdec.engines.llamacpp.locate import find_build, find_quantizer
from pytest_specdec.engines.llamacpp.models.source import ModelSource
from pytest_specdec.suite.cells import ModelRef
from scripts.common import SERVER, run, smol, suite_of
from tests.support.tiny_models import tiny_models

TOPICS = ["rain", "a market", "an old bridge", "tea", "a night train", "bees", "a library", "snow"]
SCHEMA = {
    "type": "object",
    "properties": {"mood": {"enum": ["calm", "wild"]}, "text": {"type": "string"}},
    "required": ["mood", "text"],
}
NGRAMS = "--spec-type ngram-simple --spec-ngram-simple-size-n 2 --spec-ngram-simple-size-m 4"


def requests(count, seed, with_grammar):
    for index, topic in zip(range(count), cycle(TOPICS), strict=False):
        line = f"I like {topic}, and I like {topic} in the morning, and I like {topic} at night."
        asked = {"role": "user", "content": f"Go on with this poem, part {index}: {line}"}
        form = {"response_format": {"type": "json_schema", "json_schema": {"schema": SCHEMA}}}
        yield {"messages": [asked], "seed": 1000 * seed + index} | (form if with_grammar else {})


def sampled(runs, prompts=8):
    """`check` at temperature 0.8. Quants, drafters, and a grammar or none take turns."""
    build = find_build(SERVER, Path.cwd())

    def file(quant):
        source = ModelSource(ModelRef(smol("135M")["model"], quant), Path.cwd(), None)
        return source.fetch(lambda: find_quantizer(build)).paths[0]

    other = {"Q8_0": "Q4_K_M", "Q4_K_M": "Q8_0"}
    settings, verdicts = product((False, True), ("draft", "ngram"), other), Counter()
    for seed, (grammar, kind, quant) in zip(range(runs), cycle(settings), strict=False):
        drafter = (
            f"-md {file(other[quant])} --spec-type draft-simple" if kind == "draft" else NGRAMS
        )
        command = f"{build.binary} -m {file(quant)} {drafter} --temp 0.8 -c 1024 -np 1 -t 1"
        with tempfile.TemporaryDirectory() as folder:
            traffic = Path(folder) / "traffic.jsonl"
            traffic.write_text("\n".join(map(json.dumps, requests(prompts, seed, grammar))))
            suite = suite_of(
                target={"name": "smol", "command": command},
                prompts={"sets": str(traffic)},
                decoding={"max_tokens": 32, "prompt_cache": True},
                measure={"timing": "replies", "resync_every": 1},
            )
            summary, seconds = run(suite, "final", server=None, budget=300)
        found = summary.cells[-1].losslessness
        verdicts[found.verdict] += 1
        setting = f"{quant}, {kind}{', grammar' * grammar}, {seconds:.0f} s"
        print(f"{setting}: {found.verdict}: {found.reason}", *found.evidence, sep="; ", flush=True)
    print(dict(verdicts))


def health(runs):
    """Sound drafters take turns: a draft model, an n-gram drafter, and MTP on a hybrid model."""
    plain, hybrid = (str(tiny_models() / name) for name in ("tiny.gguf", "hybrid-mtp.gguf"))
    pairs = [
        (plain, {"model": str(tiny_models() / "tiny-draft.gguf")}),
        (plain, {"kind": "ngram-simple"}),
        (hybrid, {"kind": "mtp"}),
    ]
    for number in range(runs):
        model, drafter = pairs[number % len(pairs)]
        target = {"name": "t", "model": model, "drafter": {"name": "d", **drafter}}
        summary, seconds = run(suite_of(target=target, decoding={"ctx": 512}), "health")
        cell = summary.cells[-1]
        print(cell.entry.kind, f"{seconds:.0f} s", *cell.findings, *cell.entry.notes, flush=True)


if __name__ == "__main__":
    {"sampled": sampled, "health": health}[sys.argv[1]](*map(int, sys.argv[2:] or [20]))
