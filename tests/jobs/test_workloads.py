from itertools import pairwise

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from pytest_specdec.analysis.speed import cost_model
from pytest_specdec.analysis.speed.workloads import synthetic_gaps
from pytest_specdec.records import Record
from tests.support.lab import CELL, DRAFTER


def workload(lab, experiment, settings=""):
    lab.suite(tables=f'[workload]\nexperiments = "{experiment}"\n{settings}')
    return lab.run("workload")


@pytest.mark.slow
def test_synthetic_prompts_match_their_real_ones_in_length(lab):
    cell = workload(lab, "synthetic", "seeds = 2")[f"{CELL}-synthetic"]
    assert (cell["n"], len(lab.journal("timed"))) == (12, 2 * 12 * 5)
    assert [(gap["kind"], gap["prompts"]) for gap in cell["synthetic"]] == [("random", 12)] * 2 + [
        ("consecutive", 12)
    ] * 2
    lines = (lab.out / "runs" / cell["run"] / "results.jsonl").read_text().splitlines()
    assert len({line.partition(",")[0] for line in lines[:5]}) == 1  # prompt_n


def verdict_of(rng, bias):
    def record(name, variant, mean, origin=""):
        accepted = int(np.clip(rng.normal(mean, 8), 0, 62))
        counts = {"predicted_n": 64, "token_count": 64, "draft_n_accepted": accepted}
        return Record(
            prompt=name,
            origin=origin,
            variant=variant,
            block="",
            launch="",
            prompt_n=1,
            prompt_ms=1,
            predicted_ms=9,
            **counts,
        )

    records = [record(str(i), "real", 32) for i in range(44)]
    records += [
        record(f"{i}@{s}", f"random:{s}", 32 + bias, str(i)) for i in range(44) for s in range(4)
    ]
    return synthetic_gaps([(record, record) for record in records])[0].verdict


@pytest.mark.slow
def test_the_synthetic_verdict_follows_the_truth():
    rng = np.random.default_rng(6)
    assert (verdict_of(rng, 8), verdict_of(rng, -8)) == ("overestimates", "underestimates")
    assert 0.92 <= np.mean([verdict_of(rng, 0) == "inconclusive" for _ in range(300)]) <= 0.98


@pytest.mark.figures
@pytest.mark.slow
def test_concurrent_users_really_overlap_and_the_model_stands_beside_them(lab):
    lab.faults(sleep=0.05)
    settings = (
        "concurrency = [1, 4]\nconcurrency_prompts = 4\nbandwidth_gb_s = 288\ncompute_tflops = 22"
    )
    cells = workload(lab, "concurrency", settings)
    words = lab.journal("start")[-1]["arguments"]
    assert [words[words.index(flag) + 1] for flag in ("-np", "-c")] == ["4", "8192"]
    timed = lab.journal("timed")
    assert max(sum(o["started"] <= r["started"] < o["time"] for o in timed) for r in timed) == 4
    serving = cells[f"{CELL}-c4"]["serving"]
    assert serving["total_tok_per_s"] > 2 * serving["user_tok_per_s"]
    assert 50 <= serving["latency_p50_ms"] <= serving["latency_p99_ms"]
    table = (lab.out / "tables" / "best_k.csv").read_text()
    assert [
        table.count(source) for source in ("measured", "model: latencies", "model: roofline")
    ] == [2, 8, 8]
    assert (lab.out / "figures" / "best_k.png").exists()


@pytest.mark.figures
def test_inputs_are_cut_to_their_bucket_and_one_beyond_the_model_is_absent(lab):
    cells = workload(lab, "length", 'lengths = [300, "1k", "8k"]')
    assert [cells[f"{CELL}-len{name}"]["ttft_ms"] for name in ("300", "1k")] == [310, 1034]
    assert cells[f"{CELL}-len8k"]["status"] == "absent"
    assert "beyond the model's context of 4096" in cells[f"{CELL}-len8k"]["reason"]
    assert "text repeats" in lab.printed


def test_by_default_only_the_buckets_within_the_suites_context_run(lab):
    cells = workload(lab, "length")
    assert [name for name, cell in cells.items() if cell["status"] == "ok"] == [
        "t-solo-len1k",
        f"{CELL}-len1k",
    ]
    assert (len(cells), len(lab.journal("start"))) == (12, 2)


@pytest.mark.parametrize("servers", ["together", "swap"])
def test_later_turns_are_played_on_the_baselines_replies(lab, servers):
    lab.build(swaps={"2": 1})
    lab.prompts(0, *({"id": name, "turns": [name, "second", "third"]} for name in "abc"))
    lab.suite(DRAFTER, f'[measure]\nservers = "{servers}"')
    assert lab.run()[CELL]["n"] == 9
    baseline, cell = ({r["asked"] for r in lab.journal("timed") if r["k"] == k} for k in (0, 3))
    assert baseline == cell
    assert sorted(asked.count("assistant: ") for asked in cell) == [0] * 3 + [1] * 3 + [2] * 3


SIZES = st.floats(1e7, 1e11)


@given(
    st.floats(0.01, 0.99),
    SIZES,
    SIZES,
    st.floats(0.3, 4),
    st.floats(0.3, 4),
    st.floats(10, 4000),
    st.floats(0.1, 1000),
)
def test_the_rooflines_best_k_never_rises_with_the_batch(
    alpha, target, draft, target_width, draft_width, bandwidth, tflops
):
    latencies = [
        cost_model.roofline(weights * width, weights, bandwidth, tflops)
        for weights, width in ((target, target_width), (draft, draft_width))
    ]
    best = [cost_model.best_k(alpha, batch, *latencies)[0] for batch in range(1, 129)]
    assert all(first >= second for first, second in pairwise(best))


def test_alpha_is_inverted_as_in_the_reproduction():
    assert cost_model.alpha_from_accepted(1.90, 4) == pytest.approx(0.72, abs=0.005)
