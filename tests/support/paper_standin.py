"""The paper suite's files, and a stand-in whose times follow from the published figures.

What comes out of it checks the pipeline. It is never a measurement.
"""

import json
import shutil

import numpy as np

from pytest_specdec.analysis.speed.cost_model import alpha_from_accepted
from pytest_specdec.prompts.public import BENCHMARKS
from pytest_specdec.suite import cells_of, load_suite
from pytest_specdec.suite.files import published_figures
from tests.support.lab import write_gguf, write_standin
from tests.support.truth import population

LABEL = "a pipeline check on a stand-in, not a measurement"


def _file(ref):
    return ref.model.replace("{quant}", ref.quant).rpartition("/")[2] if ref else ""


def set_up(folder, only="", limit=None):
    """Returns the options that run the suite on it."""
    suite, data, truths = load_suite("paper"), folder / "data", {}
    published = published_figures(suite)
    data.mkdir(parents=True)
    for name, benchmark in BENCHMARKS.items():
        rows = (
            json.dumps({"turns": [f"{name} {row}"]}) for row in range(benchmark.sample_size + 20)
        )
        kept = list(rows)[: benchmark.sample_size if benchmark.sample_size < 200 else None]
        (data / f"{name}.jsonl").write_text("\n".join(kept))
    for campaign in ("final", "curves", "ksweep"):
        for cell in cells_of(suite, campaign):
            spec = cell.speculation
            if cell.absent or only not in cell.id:
                continue
            for ref in filter(None, (cell.setup.model, spec and spec.model)):
                write_gguf(data / _file(ref))
            at_2048 = campaign != "final" and published.get(("ksweep", cell.baseline.id))
            base = (at_2048 or published["final", cell.baseline.id])["tok_per_s"]
            parts = (_file(cell.setup.model), _file(spec and spec.model), cell.k or 0)
            key = "|".join(
                map(str, (*parts, f"{spec.p_min if spec else 0:g}", cell.setup.decoding.ctx))
            )
            truths[key] = {"token_ms": 1000 / base} | (
                _drafting(cell, published, base) if spec else {}
            )
    server = write_standin(folder / "build", cells=truths, journal=False)
    path = _labelled_copy(suite, folder, limit)
    return [f"--specdec-suite={path}", f"--specdec-server={server}", f"--specdec-data={data}"]


def _labelled_copy(suite, folder, limit):
    """The suite's name is the title of its reports."""
    shutil.copy(suite.folder / suite.published, folder)
    text = (suite.folder / "paper.toml").read_text(encoding="utf-8")
    if limit:
        text = text.replace("[prompts]\n", f"[prompts]\nlimit = {limit}\n")
    path = folder / "paper.toml"
    path.write_text(text.replace('name = "paper"', f'name = "{LABEL}"'), encoding="utf-8")
    return path


def _drafting(cell, published, base):
    at_k3 = published["final", cell.id.replace(f"-k{cell.k}", "-k3")]
    agreement = round(alpha_from_accepted(3 * at_k3["alpha"], 3), 3)
    spread = min(0.1, agreement)
    tokens, rounds, drafted = population(256, cell.k, agreement, spread, 3000)
    if cell.campaign == "ksweep":
        slope, intercept = np.polyfit((tokens - rounds) / drafted, tokens / rounds, 1)
        cost = intercept + slope * published["ksweep", cell.id]["alpha_be"]
    else:
        cost = (tokens / rounds).mean() / at_k3["speedup"]
    return {"agreement": agreement, "spread": spread, "round_ms": float(1000 * cost / base)}


def largest_misses(summary):
    """The largest distance from the published speedups, and from the published α_be."""
    return [
        max(
            abs(cell[key] - cell["published"][key])
            for cell in summary["cells"]
            if key in (cell["published"] or {})
        )
        for key in ("speedup", "alpha_be")
    ]
