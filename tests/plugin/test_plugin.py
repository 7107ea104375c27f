"""pytest as users run it."""

import json
import shutil
import subprocess
import sys
from xml.etree import ElementTree

import pytest

from tests.support import paper_standin
from tests.support.lab import CELL, DRAFTER, NGRAM, ROOT, forked
from tests.support.standin import WRONG


@pytest.mark.slow
def test_the_main_job(lab):
    lab.suite(DRAFTER + NGRAM)
    status, output = lab.pytest(
        "--benchmark-json=rows.json", "--benchmark-save=first", "--junitxml=junit.xml"
    )
    assert status == 0
    assert "7 passed" in output
    assert {cell["campaign"] for cell in lab.cells().values()} == {"final"}
    assert len(lab.journal("timed")) == 36
    rows = {
        row["param"]: row
        for row in json.loads((lab.folder / "rows.json").read_text())["benchmarks"]
    }
    assert rows[CELL]["extra_info"]["speedup"] == lab.cells()[CELL]["speedup"]
    assert (rows["t-solo"]["stats"]["mean"], rows["t-solo"]["stats"]["rounds"]) == (
        pytest.approx(0.02),
        12,
    )
    assert "speedup" in {
        p.get("name") for p in ElementTree.parse(lab.folder / "junit.xml").iter("property")
    }
    ours = output.partition("= specdec =")[2].partition("\nReport")[0]
    assert f"{CELL} pays" in ours
    assert max(len(line) for line in ours.splitlines() if " -m " not in line) <= 80
    assert len(ours.splitlines()) <= 24
    lab.build(round_ms=40.0)
    assert lab.pytest("--benchmark-compare", "--benchmark-compare-fail=mean:5%")[0] != 0


def test_only_what_is_selected_is_touched(lab):
    lab.suite(DRAFTER.replace("draft.gguf", "missing.gguf") + NGRAM)
    status, output = lab.pytest("--collect-only", "-q", "--specdec-server=nowhere")
    assert status == 0
    assert f"test_lossless[{CELL}]" in output
    assert not lab.out.exists()
    assert lab.pytest("-k", "ngram")[0] == 0
    assert list(lab.cells()) == ["t-solo", "t-ngram-k3"]


@pytest.mark.slow
def test_thresholds_pass_fail_or_stay_inconclusive(lab):
    measured = lab.run()[CELL]["speedup"]
    limits = {
        "met": "min_speedup = 1.1",
        "missed": "max_alpha_be = 0.05",
        "close": f"min_speedup = {measured}",
        "loss": "k = 1\np_min = 0.9",
    }
    lab.build(p_min_costs=0.6)
    lab.suite(
        "".join(f"{DRAFTER.replace('small', name)}{limit}\n" for name, limit in limits.items())
    )
    for flags, close in (([], "XFAIL"), (["--specdec-strict"], "FAILED")):
        lab.run()
        status, output = lab.pytest("-v", "-k", "break_even", *flags)
        outcomes = [
            line.split()[1]
            for line in output.splitlines()
            if line.startswith("bench_cases/test_campaigns.py::TestFinal::")
        ]
        assert (status, outcomes) == (1, ["PASSED", "FAILED", close, "XFAIL"])


def test_a_lossy_cell_fails_with_its_worst_case(lab):
    lab.build(swaps={"9": WRONG}, faulty_prompt="<4>")
    status, output = lab.pytest()
    assert status == 1
    assert "prompt p4, token 9" in output
    assert "margin 2.50 nats" in output
    script = (lab.out / "runs" / lab.cells()[CELL]["run"] / "worst-case.sh").read_text()
    assert ',1],"n_predict"' in script


def test_a_comparison_is_plain_data(lab):
    (lab.folder / "bench_cases" / "test_mine.py").write_text(
        "import dataclasses, pickle, pytest\n@pytest.mark.final\ndef test_mine(comparison):\n"
        "    assert dataclasses.asdict(pickle.loads(pickle.dumps(comparison)))['n']\n"
    )
    status, output = lab.pytest("-k", "test_mine")
    assert (status, "1 passed" in output) == (0, True)


def test_sampled_replies_get_a_verdict(lab):
    lab.suite(decoding="max_tokens = 48\ntemperature = 0.8\nreasoning = true")
    status, output = lab.pytest("-rs")
    assert status == 0
    assert "4 passed" in output
    assert lab.cells()[CELL]["lossless"] == "identical"
    assert "--reasoning on" in " ".join(lab.journal("start")[0]["arguments"])


@pytest.mark.parametrize(
    ("spoil", "arguments", "message"),
    [
        (lambda lab: lab.suite(decoding="max_token = 3"), [], "Did you mean 'max_tokens'"),
        (lambda lab: lab.suite(decoding="max_token = 3"), ["-n2"], "Did you mean 'max_tokens'"),
        (lambda lab: (lab.folder / "draft.gguf").unlink(), [], "Can't read the model"),
        (lambda lab: (lab.folder / "draft.gguf").unlink(), ["-n2"], "Can't read the model"),
        (lambda lab: (lab.folder / "prompts.jsonl").write_text("{"), [], "not valid JSON"),
        (lambda lab: None, ["--specdec-server=nowhere"], "No llama-server at"),
        (lambda lab: None, ["--specdec-precision=2"], "write 0.02"),
        (lambda lab: None, ["-m", "regression"], "needs --specdec-against"),
    ],
)
@pytest.mark.slow
def test_bad_input_is_one_message_before_any_work(lab, spoil, arguments, message):
    spoil(lab)
    status, output = lab.pytest(*arguments)
    assert status == 4
    assert output.count(message) == 1
    assert "Traceback" not in output
    assert lab.journal("start") == []


def test_options_are_ini_keys(lab):
    (lab.folder / "specdec.toml").rename(lab.folder / "other.toml")
    (lab.folder / "pytest.ini").write_text(
        "[pytest]\nspecdec_suite = other.toml\nspecdec_precision = 0.2\n"
    )
    assert lab.pytest()[0] == 0
    assert lab.cells()[CELL]["precision"] == 0.2


def test_another_project_doesnt_notice_the_plugin(tmp_path):
    (tmp_path / "test_theirs.py").write_text(
        "import sys, pytest\n"
        "@pytest.fixture\ndef cell(): return 3\n"
        "@pytest.mark.final\ndef test_it(cell):\n"
        "    assert cell == 3\n"
        "    assert not {'numpy', 'pydantic', 'pytest_specdec.suite'} & set(sys.modules)\n"
    )
    command = [sys.executable, "-m", "pytest", "-q", "-p", "no:huggingface_hub"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0
    assert "specdec" not in done.stdout + done.stderr


@pytest.mark.slow
def test_one_pair_of_the_paper_suite_gives_back_the_published_figures(lab):
    """A check of the pipeline on the stand-in. scripts/paper_pipeline.py runs all of it."""
    options = paper_standin.set_up(lab.folder / "paper", only="qwen-Q8_0", limit=240)
    status, output = lab.pytest(
        *options, "-m", "final or curves or ksweep", "-k", "qwen-Q8_0-eagle3"
    )
    assert status == 0
    assert f"up to {2 * 240 + 5 * 180:,} requests" in output
    speedup_miss, break_even_miss = paper_standin.largest_misses(lab.read("summary.json"))
    assert speedup_miss <= 0.02
    assert break_even_miss <= 0.01
    assert "published speedup" in (lab.out / "tables" / "published.csv").read_text()
    assert "not a measurement</h1>" in (lab.out / "report.html").read_text()


def collected(lab, *arguments):
    output = lab.pytest("--collect-only", "-q", *arguments)[1]
    return [line.partition("::")[::2] for line in output.splitlines() if "::" in line]


@pytest.mark.parametrize(
    ("expression", "campaign"),
    [("not slow", "Final"), ("not curves", "Final"), ("ksweep and not slow", "Ksweep")],
)
def test_only_final_runs_unless_a_campaign_is_named(lab, expression, campaign):
    found = {test.partition("::")[0] for _, test in collected(lab, "-m", expression)}
    assert found == {f"Test{campaign}"}


def test_a_test_of_two_campaigns_gets_the_cells_of_both(lab):
    (lab.folder / "bench_cases" / "test_both.py").write_text(
        "import pytest\n@pytest.mark.final\n@pytest.mark.ksweep\ndef test_both(comparison): ...\n"
    )

    def cells(expression):
        return [name[10:-1] for _, name in collected(lab, "-k", "test_both", "-m", expression)]

    sweep = [f"ksweep-t-small-k{k}" for k in (5, 7, 10)]
    assert (cells("final or ksweep"), cells("ksweep")) == ([f"final-{CELL}", *sweep], sweep)


@pytest.mark.parametrize(
    ("folder", "arguments"), [(".", ["-n2"]), (".", ["-p", "no:benchmark"]), ("bench_cases", [])]
)
@pytest.mark.slow
def test_other_ways_to_run_it(lab, monkeypatch, folder, arguments):
    monkeypatch.chdir(folder)
    status, output = forked(pytest.main, arguments)
    assert status == 0, output
    assert "4 passed" in output, output
    assert (lab.folder / "reports" / "lab" / "summary.json").exists()


@pytest.mark.slow
def test_logging_shows_launches_and_requests(lab):
    for flag in ("-v", "--log-cli-level=INFO"):
        output = lab.pytest(flag, "--specdec-fresh")[1]
        assert (output.count("launching "), output.count("request to ")) == (2, 24)


def test_the_files_that_the_first_release_wrote_still_run(lab):
    shutil.rmtree("bench_cases")
    shutil.copytree(ROOT / "tests/data/format1/bench_cases", "bench_cases")
    lab.suite(tables="[workload]\nexperiments = 'synthetic'\nseeds = 1")
    campaigns = "final or curves or ksweep or workload or regression"
    status, output = lab.pytest("-m", campaigns, "--specdec-against=build")
    assert status == 0, output
    assert "21 passed" in output, output
