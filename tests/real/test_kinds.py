"""Every drafter kind on a real server, with untrained heads."""

import json

import pytest

from tests.support.lab import SOLO, flat
from tests.support.real import NEWEST, RECENT, needs_recent

pytestmark = pytest.mark.real
HYBRID, SMOL = 'model = "hybrid-mtp.gguf"', 'model = "smol.gguf"'
SHORT = "max_tokens = 16\nctx = 512"


def drafter(name, kind, more=""):
    return f'[[target.drafter]]\nname = "{name}"\nkind = {json.dumps(kind)}\n{more}\n'


def test_mtp_and_a_chain_run_through_the_plugin(tiny, server):
    chain = drafter("chain", ["ngram-simple", "mtp"], "k = 2\nngram_k = 4\nlookup = 1")
    merged = drafter("merged", "mtp", 'k = 2\nargs = "--spec-type ngram-mod"')
    tiny.prompts(3)
    tiny.suite(drafter("mtp", "mtp", "k = 2") + chain + merged, "", HYBRID, "max_tokens = 32")
    status, output = tiny.pytest(f"--specdec-server={server}")
    assert status == 0, output
    _, *cells = tiny.cells().values()
    assert [cell["kind"] for cell in cells] == ["mtp", "mtp,ngram-simple", "mtp,ngram-mod"]
    assert [cell["k_effective"] for cell in cells] == [2, 4, 2]
    assert all(cell["tokens_per_round"] > 1.2 and cell["lossless"] != "lossy" for cell in cells)
    assert ("replayed token" in flat(output)) == (server == NEWEST)


@needs_recent
def test_every_kind_of_head_runs_through_the_plugin(tiny):
    kinds = ("eagle3", "dflash", "dspark")
    heads = "".join(drafter(kind, kind, f'model = "{kind}.gguf"\nk = 10') for kind in kinds)
    heads += drafter("sure", "dspark", 'model = "dspark.gguf"\np_min = 1')
    heads += drafter("chain", "ngram-mod,draft-dflash", 'model = "dflash.gguf"')
    tiny.prompts(2)
    tiny.suite(heads, "", SMOL, SHORT)
    status, output = tiny.pytest(f"--specdec-server={RECENT}")
    assert status == 0, output
    cells = tiny.cells()
    assert [cells[f"t-{kind}-k10"]["k_effective"] for kind in kinds] == [10, 6, 7]
    assert all(cell["lossless"] in ("identical", "near-tie", None) for cell in cells.values())
    assert cells["t-sure-k3-p1"]["draft_n"] == 0
    assert cells["t-chain-k3"]["draft_n"] > 0
    assert "its threshold let no draft through" in (tiny.out / "report.md").read_text()
    assert (
        "AVX" in (tiny.out / "report.md").read_text()
        or "NEON" in (tiny.out / "report.md").read_text()
    )


def test_a_baseline_that_a_wrapper_makes_draft_is_an_error(tiny, server):
    from pytest_specdec.engines.llamacpp.locate import find_build

    wrapper = tiny.folder / "llama-server"
    real = find_build(server, tiny.folder).binary
    wrapper.write_text(f'#!/bin/sh\nexec "{real}" "$@" --spec-type draft-mtp\n')
    wrapper.chmod(0o755)
    tiny.prompts(1)
    tiny.suite("", "", HYBRID, SHORT)
    assert "the baseline drafts" in tiny.run(server=str(wrapper))[SOLO]["reason"]
    assert tiny.specdec("doctor", "--server", wrapper)[0] == 1


def test_a_stored_baseline_guards_the_output(tiny, server):
    texts = ["The capital of France is Paris, and the capital of Spain is", "def add(a, b):"]
    tiny.prompts(0, *({"prompt": text} for text in texts))
    gate = "[gate]\nlaunches = 2\nprompts_per_launch = 1\n"
    tiny.suite("", gate, f"{SMOL}\nraw = true", SHORT)
    tiny.run(server=NEWEST)
    tiny.specdec("baseline", tiny.out, "saved")
    assert tiny.gate("saved", server=server)[SOLO]["verdict"] == "unchanged"
    tiny.suite("", gate + 'new_args = "--rope-freq-base 50"', f"{SMOL}\nraw = true", SHORT)
    cell = tiny.gate("saved", server=server)[SOLO]
    assert (cell["verdict"], cell["cause"]) == ("regressed", "output")
