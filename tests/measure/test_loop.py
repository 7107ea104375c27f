"""Whole measurements against the stand-in's known truth."""

import itertools

import pytest

from tests.support import truth
from tests.support.lab import CELL, DRAFTER, NGRAM, SOLO, write_gguf
from tests.support.standin import NEAR_TIE, WRONG


def value_of(arguments, flag):
    return arguments[arguments.index(flag) + 1]


def test_speedup_and_both_break_even_estimates_recover_the_truth(lab):
    lab.build(round_ms=46.0, noise_sd=0.01)
    lab.prompts(180)
    lab.suite(decoding="max_tokens = 96")
    cells = lab.run()
    for name, value in truth.true_figures(truth.population(), round_cost=2.3).items():
        assert cells[CELL][name] == pytest.approx(value, abs=0.05 if name == "speedup" else 0.01)
    assert cells[SOLO]["tok_per_s"] == pytest.approx(50, rel=0.01)
    assert cells[CELL]["launches"] == 10
    assert {name: part["n"] for name, part in cells[CELL]["by_domain"].items()} == dict.fromkeys(
        ("chat", "code", "math"), 60
    )
    assert lab.read("summary.json")["generated_tokens"] == 2 * (180 * 96 + 10 * 8)


def test_each_prompt_goes_through_every_server_in_a_changing_order(lab):
    lab.suite(DRAFTER + "k = [2, 3]")
    lab.run()
    timed = lab.journal("timed")
    blocks = [timed[start : start + 3] for start in range(0, 36, 3)]
    assert all(len({request["asked"] for request in block}) == 1 for block in blocks)
    assert len({tuple(request["k"] for request in block) for block in blocks}) == 6


@pytest.mark.parametrize(
    ("tables", "devices"),
    [
        ('[measure]\nservers = "swap"', []),
        ("", ["CUDA0: Card (0 MiB, 0 MiB free)"]),
        ("", ["CUDA0: Card (900 MiB, 600 MiB free)"]),
    ],
    ids=["forced", "memory unknown", "only one fits"],
)
def test_servers_are_swapped(lab, tables, devices):
    lab.build(devices=devices, swaps={"4": NEAR_TIE})
    lab.suite(tables=tables)
    cell = lab.run()[CELL]
    assert (cell["n"], cell["launches"], cell["lossless"]) == (12, 3, "near-tie")
    events = sorted(lab.journal("start") + lab.journal("timed"), key=lambda event: event["time"])
    pids = [pid for pid, _ in itertools.groupby(event["pid"] for event in events)]
    assert len(pids) == len(set(pids))


def test_settings_are_pinned_and_the_users_arguments_win(lab, monkeypatch):
    monkeypatch.setenv("LLAMA_ARG_CTX_SIZE", "7")
    lab.build(
        devices=[
            "CUDA0: Card (16000 MiB, 15000 MiB free)",
            "Vulkan0: Card (16000 MiB, 15000 MiB free)",
        ]
    )
    lab.suite(
        DRAFTER + 'args = "--spec-draft-ngl 5"',
        target='model = "target.gguf"\nargs = ["--gpu-layers", 20]',
    )
    lab.run()
    baseline, cell = (start["arguments"] for start in lab.journal("start"))
    pinned = [
        value_of(cell, flag)
        for flag in ("--host", "-dev", "--spec-type", "--spec-draft-p-min", "--fit")
    ]
    assert pinned == ["127.0.0.1", "CUDA0", "draft-simple", "0", "off"]
    assert value_of(baseline, "--gpu-layers") == "20"
    assert not {"-ngl", "-ngld"} & {*baseline, *cell}
    assert "--spec-draft-ngl" not in baseline
    assert lab.journal("start")[0]["environment"] == []
    assert "--gpu-layers 20" in (lab.out / "report.md").read_text()


def test_every_kind_gets_its_flags_and_reports_the_k_that_ran(lab):
    write_gguf(lab.folder / "target.gguf", nextn_predict_layers=1)
    kinds = {
        "eagle3": "draft-eagle3",
        "dflash": "draft-dflash",
        "dspark": "draft-dspark",
        "draft-novel": "draft-novel",
    }
    with_model = "".join(
        DRAFTER.replace("small", kind) + f'kind = "{kind}"\nk = 10\n' for kind in kinds
    )
    others = "".join(
        f'[[target.drafter]]\nname = "{kind}"\nkind = "{kind}"\n' for kind in ("mtp", "nope")
    )
    lab.suite(with_model + others)
    cells = lab.run()
    assert [cells[f"t-{kind}-k10"]["k_effective"] for kind in kinds] == [10, 6, 7, 10]
    started = [start["arguments"] for start in lab.journal("start")[1:]]
    assert [value_of(words, "--spec-type") for words in started] == [*kinds.values(), "draft-mtp"]
    assert "-md" not in started[-1]
    assert (cells["t-nope-k3"]["status"], cells["t-nope-k3"]["speedup"]) == ("absent", None)
    assert "no nope drafter" in cells["t-nope-k3"]["reason"]


@pytest.mark.parametrize(
    ("behaviour", "verdict"),
    [
        ({}, "identical"),
        ({"ends_at": 20}, "identical"),
        ({"swaps": {"3": NEAR_TIE, "30": NEAR_TIE}}, "near-tie"),
        ({"swaps": {"30": WRONG}, "faulty_prompt": "<7>"}, "lossy"),
        ({"swaps": {"3": NEAR_TIE, "30": WRONG}, "faulty_prompt": "<7>"}, "lossy"),
        ({"swaps": {"30": 40}, "faulty_prompt": "<7>"}, "lossy"),
        ({"ends_at": 20, "runs_on": True, "faulty_prompt": "<7>"}, "lossy"),
        (
            {"ends_at": 20, "runs_on": True, "swaps": {"3": NEAR_TIE}, "faulty_prompt": "<7>"},
            "lossy",
        ),
    ],
)
def test_losslessness(lab, behaviour, verdict):
    lab.build(**behaviour)
    found = lab.run()[CELL]["losslessness"]
    assert found["verdict"] == verdict
    if verdict == "lossy":
        assert found["worst"]["prompt"] == "p7"
        assert found["worst"]["divergence"]["position"] == (21 if "runs_on" in behaviour else 30)
    else:
        assert found["checked_share"] == 1


def test_failed_probing_is_unknown_and_is_tried_again(lab):
    lab.build(swaps={"3": NEAR_TIE})
    lab.faults(no_probabilities=True)
    assert lab.run()[CELL]["lossless"] == "unknown"
    lab.faults()
    assert lab.run()[CELL]["lossless"] == "near-tie"
    assert len(lab.journal("timed")) == 24


@pytest.mark.slow
def test_a_model_that_drafts_nothing_fails_and_an_ngram_drafter_may(lab):
    lab.build(no_drafts=True)
    lab.prompts(120)
    lab.suite(DRAFTER + NGRAM)
    cells = lab.run()
    assert (cells[CELL]["status"], cells[CELL]["n"], cells[CELL]["speedup"]) == ("failed", 12, None)
    assert "drafted nothing" in cells[CELL]["reason"]
    ngram = cells["t-ngram-k3"]
    assert (ngram["status"], ngram["alpha"], ngram["alpha_be_cost"]) == ("ok", None, None)


def test_exclusions_are_counted_by_cause(lab):
    lab.build(sentinel_on="<1>")
    lab.prompts(23, {"prompt": "long " * 500})
    lab.faults(baseline={"on": "<2>", "do": "error"})
    cells = lab.run()
    assert cells[SOLO]["excluded"] == {"sentinel": 1, "over_context": 1, "error": 1}
    assert cells[CELL]["excluded"] == {"sentinel": 1, "over_context": 1, "baseline_error": 1}
    assert (cells[CELL]["status"], cells[CELL]["n"]) == ("ok", 21)


def test_campaigns_share_a_run_and_curves_add_up(lab):
    lab.suite(tables="[ksweep]\nk = [3, 5]")
    lab.run("final", "curves", "ksweep")
    assert len(lab.journal("timed")) == 3 * 12
    for cell in lab.read("summary.json")["cells"]:
        if cell["drafter"]:
            shares, bands = cell["acceptance_by_position"], cell["acceptance_by_position_ci"]
            assert len(shares) == cell["k"]
            assert sum(shares) * cell["drafting_rounds"] == pytest.approx(cell["draft_n_accepted"])
            assert all(low < share < high for share, (low, high) in zip(shares, bands, strict=True))


def test_alpha_near_zero_is_called_a_mismatch(lab):
    lab.build(agreement=0.02, spread=0.01)
    lab.run()
    assert "mismatched" in lab.printed
