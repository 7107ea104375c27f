"""On conda-forge's llama.cpp, with real models. The first run downloads them.

With SPECDEC_TEST_SERVER, they also run on that build.
"""

import json
import os
import re
import subprocess
import sys
import zipfile
from contextlib import closing

import psutil
import pytest
from tokenizers import Tokenizer

from pytest_specdec.cache import hub_file
from pytest_specdec.engines.llamacpp.client import Client
from pytest_specdec.engines.llamacpp.locate import find_build, find_quantizer
from pytest_specdec.engines.llamacpp.models.source import ModelSource
from pytest_specdec.machine.process import ServerProcess
from pytest_specdec.suite.cells import ModelRef
from tests.support.lab import NGRAM, ROOT, write_program
from tests.support.real import NEWEST, RECENT
from tests.support.tiny_models import SMOL, tiny_models

pytestmark = pytest.mark.real
GPT2 = "distilbert/distilgpt2"
TARGET = f'model = "hf:{SMOL}"\nquants = "Q8_0"'
DRAFTER = f'[[target.drafter]]\nname = "small"\nmodel = "hf:{SMOL}"\nquants = "Q8_0"\n'
CELL, SOLO = "t-Q8_0-small-Q8_0-k3", "t-Q8_0-solo"
TEXTS = [
    "Repeat: the red fox ran home, the red fox ran home,",
    "请重复：今天天气很好 😀",
    "Count: 1, 2, 3,",
]


TINY = {
    "target": 'model = "tiny.gguf"\nquants = "Q8_0"',
    "drafters": DRAFTER.replace(f"hf:{SMOL}", "tiny-draft.gguf"),
}


@pytest.fixture
def real(lab, tiny):
    def set_up(drafters=DRAFTER, tables="", decoding="", texts=TEXTS, target=TARGET):
        lab.prompts(0, *({"prompt": text} for text in texts))
        lab.suite(drafters, tables, target, f"max_tokens = 16\nctx = 512\n{decoding}")
        return lab

    return set_up


def proxy(lab, server, **fault):
    binary = find_build(server, lab.folder).binary
    return str(write_program(lab.folder / "proxy", "proxy", {"real": str(binary), **fault}))


@pytest.mark.parametrize(
    ("repo", "start", "goes_on"),
    [
        (SMOL, "The capital of France is", " Paris"),
        (GPT2, "Monday, Tuesday, Wednesday,", " Thursday"),
    ],
)
def test_a_converted_model_tokenizes_and_speaks_as_the_original(tmp_path, repo, start, goes_on):
    build = find_build(NEWEST, tmp_path)
    model = ModelSource(ModelRef(f"hf:{repo}", "Q8_0"), tmp_path, None).fetch(
        lambda: find_quantizer(build)
    )
    process = ServerProcess(
        [str(build.binary), "-m", str(model.paths[0]), "-c", "256", "--host", "127.0.0.1"]
    )
    try:
        with closing(Client(process.port)) as client:
            process.wait_until(client.is_healthy, 120, print)
            text = "def f(x):\n    return 12345 + x  # café, 你好 😀"
            assert (
                client.tokenize(text)
                == Tokenizer.from_file(str(hub_file(repo, "tokenizer.json")))
                .compile()
                .encode(text)
                .ids
            )
            assert client.complete(client.tokenize(start), 3)["content"].startswith(goes_on)
    finally:
        process.stop()


@pytest.mark.parametrize("build", [NEWEST, "conda:8646", "conda:7126", *filter(None, [RECENT])])
@pytest.mark.slow
def test_one_suite_runs_on_every_build(real, build):
    find_build(build, ROOT)  # the installer's threads don't survive a fork
    eagle = DRAFTER.replace("small", "eagle") + 'kind = "eagle3"\n'
    lab = real(DRAFTER + NGRAM + eagle * (build != RECENT), texts=TEXTS[:2])
    status, output = lab.pytest("-m", "final or curves", f"--specdec-server={build}")
    assert status == 0, output
    cells = lab.cells()
    assert build == RECENT or cells["t-Q8_0-eagle-Q8_0-k3"]["status"] == "absent"
    assert cells["t-Q8_0-ngram-k3"]["status"] == ("absent" if build == "conda:7126" else "ok")
    cell = cells[CELL]
    assert cell["n"] == 2
    assert cell["k_effective"] == 3
    assert cell["alpha"] > 0.3
    assert cell["lossless"] in ("identical", "near-tie")
    assert cell["peak_ram_mib"] > 150
    for line in (lab.out / "runs" / cell["run"] / "results.jsonl").read_text().splitlines():
        record = json.loads(line)
        assert sum(record["accepted"]) == record["draft_n_accepted"]
        assert len(record["tokens"]) >= record["token_count"] - 3


@pytest.mark.alone
@pytest.mark.skipif(psutil.cpu_count(logical=False) < 2, reason="one thread never spins")
def test_a_waiting_server_stays_off_the_cpu(real, monkeypatch):
    states, generate = [], Client.generate

    def watched(*arguments):
        servers = [
            p for p in psutil.Process().children(recursive=True) if p.name() == "llama-server"
        ]
        states.append(sorted(server.status() == psutil.STATUS_STOPPED for server in servers))
        return generate(*arguments)

    monkeypatch.setattr(Client, "generate", watched)
    real(NGRAM, texts=TEXTS[:1], target=f'{TARGET}\nargs = "-dev none"').run(server=NEWEST)
    assert states == [[False, True]] * 2


def test_every_ngram_kind_and_mtp_without_a_head(real, server):
    kinds = ("ngram-map-k", "ngram-map-k4v", "ngram-mod", "ngram-cache", "mtp")
    drafters = "".join(
        f'[[target.drafter]]\nname = "{k}"\nkind = "{k}"\nlookup = 3\n' for k in kinds
    )
    lab = real(
        drafters,
        texts=["red, cat, dog, hen, " * 6 + "red, cat,"],
        target=f"{TARGET}\nraw = true",
    )
    *ngrams, mtp = list(lab.run(server=server).values())[1:]
    assert all(cell["draft_n_accepted"] > 0 and cell["lossless"] == "identical" for cell in ngrams)
    assert ([cell["k_effective"] for cell in ngrams[:3]], mtp["status"]) == ([3, 3, 3], "absent")


def test_another_vocabulary_fails_the_cell_and_the_doctor_says_so(real, server):
    lab = real(DRAFTER.replace(SMOL, GPT2), texts=TEXTS[:1])
    assert "vocab" in lab.run(server=server)["t-Q8_0-small-Q8_0-k3"]["reason"]
    status, output = lab.specdec("doctor", "--server", server)
    assert status == 1
    assert "incompatible vocabularies" in " ".join(output.split())


def test_a_wrong_token_is_lossy_by_the_real_margins(real, server):
    lab = real(tables='[measure]\nservers = "swap"', texts=TEXTS[:1])
    found = lab.run(server=proxy(lab, server, wrong_token_at=12))[CELL]["losslessness"]
    assert found["verdict"] == "lossy"
    assert found["worst"]["divergence"]["margin"] > 2
    assert 0 < found["noise"] < 0.3


@pytest.mark.slow
def test_the_gate_sees_fewer_tokens_per_round_against_a_stored_baseline(real, server):
    texts = [f"Count: {start}, {start + 1}, {start + 2}," for start in range(6)]
    lab = real(
        tables="[gate]\nlaunches = 2\nprompts_per_launch = 3",
        texts=texts,
        target=f"{TINY['target']}\nraw = true",
        drafters=TINY["drafters"].replace("tiny-draft", "tiny"),
    )
    lab.run(server=server)
    cell = lab.gate(lab.out, server=proxy(lab, server, tokens_per_round=0.4))[CELL]
    assert (cell["verdict"], cell["cause"]) == ("regressed", "acceptance")


def test_the_gate_times_a_real_build_against_itself_on_one_core(real, server):
    lab = real(NGRAM, "[gate]\nlaunches = 2\nprompts_per_launch = 1", "", TEXTS[:2], TINY["target"])
    cells = lab.gate(server, server=server).values()
    assert {cell["timing"] for cell in cells} == {"core"}
    assert {cell["output"] for cell in cells} == {"identical"}
    assert {cell["tokens_per_round_change"] for cell in cells} == {0}


@pytest.mark.slow
def test_bisect_finds_the_build_that_drops_a_drafter(real):
    lab = real(NGRAM, "[gate]\nlaunches = 2\nprompts_per_launch = 1", "", TEXTS[:1], TINY["target"])
    assert (
        lab.specdec("bisect", NEWEST, "conda:8646", "conda:7126", "--out", lab.out, "-k", "ngram")[
            0
        ]
        == 0
    )
    assert [lab.read("bisect.json")[key] for key in ("last_good", "cause")] == [
        "conda:8646",
        "broken",
    ]


def test_sampling_and_a_second_turn(real, server):
    lab = real(decoding="temperature = 0.8\nreasoning = true", **TINY)
    lab.prompts(0, {"turns": ["Name a fruit.", "Name another."]})
    cell = lab.run(server=server)[CELL]
    assert cell["n"] == 2
    assert cell["lossless"] in ("identical", "near-tie")


@pytest.mark.slow
def test_replay_predicts_a_real_run(real, server):
    texts = [f"Day {day} of the trip began with" for day in range(10)]
    lab = real(tables="[ksweep]\nk = [2, 5]", texts=[f"{t} {t.split()[1]}" for t in texts], **TINY)
    name = CELL.replace("k3", "k2")
    early = lab.run("ksweep", server=server, precision=0.9)[name]
    measured = lab.run("ksweep", server=server)[name]
    assert early["predicted"]
    assert not measured["predicted"]
    assert early["tokens_per_round"] == pytest.approx(measured["tokens_per_round"], rel=0.05)


def test_tune(real, server):
    lab = real(texts=["red", "green", "blue", "black"], **TINY)
    status, output = lab.specdec(
        "tune", "--server", server, "--k", "2,4", "--budget", "4s", "--out", lab.out
    )
    assert status == 0, output
    found = lab.read("tune.json")["targets"][0]
    assert found["lossless"] == "identical"
    assert "llama-server -m" in found["command"]


@pytest.mark.slow
def test_every_workload_experiment_on_raw_prompts(real, server):
    tables = "[workload]\nseeds = 1\nsubset = 2\nconcurrency = 2\n"
    tables += "lengths = [128, '32k']\nlength_prompts = 2"
    texts = ["The cat sat on", "A cat sat upon", "Interest rates rose", "def main():"]
    lab = real(TINY["drafters"], tables, texts=texts, target=f"{TINY['target']}\nraw = true")
    cells = lab.run("workload", server=server)
    assert len(cells[f"{CELL}-synthetic"]["synthetic"]) == 4
    look_alike = cells[f"{CELL}-diversity"]["selection"]["subsets"]["look-alike"]
    assert set(look_alike) == {"prompts-00000", "prompts-00001"}
    assert cells[f"{CELL}-c2"]["serving"]["users"] == 2
    assert len(cells[f"{CELL}-c2"]["modelled"]) == 8
    assert [cells[f"{CELL}-len{name}"]["status"] for name in ("128", "32k")] == ["ok", "absent"]


@pytest.mark.slow
def test_diverse_selection_by_command_and_by_suite(real):
    texts = [
        "How do I boil an egg?",
        "How to boil eggs",
        "Best way to boil an egg",
        "Prove that 2 is prime",
    ]
    lab = real("", 'select = "diverse"\nlimit = 2', texts=texts)
    assert (
        lab.specdec("prompts", "select", "prompts.jsonl", "-n", "2", "-o", "chosen.jsonl")[0] == 0
    )
    assert "prime" in (lab.folder / "chosen.jsonl").read_text()
    run = lab.run(server=NEWEST)[SOLO]["run"]
    assert "prompts-00003" in (lab.out / "runs" / run / "results.jsonl").read_text()


def test_the_wheel_runs_in_an_empty_folder(tmp_path):
    subprocess.run(
        [sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", tmp_path],
        cwd=ROOT,
        check=True,
    )
    with zipfile.ZipFile(next(tmp_path.glob("*.whl"))) as wheel:
        wheel.extractall(tmp_path / "site")
    (empty := tmp_path / "empty").mkdir()

    def python(*words):
        environment = os.environ | {"PYTHONPATH": str(tmp_path / "site")}
        return subprocess.run(
            [sys.executable, *words],
            cwd=empty,
            env=environment,
            capture_output=True,
            text=True,
            check=True,
        ).stdout

    assert "shipped" in python(
        "-c", "from pytest_specdec.resources import FIXTURES; print(FIXTURES)"
    )
    python("-m", "pytest_specdec", "init")
    suite = empty / "specdec.toml"
    models = re.sub(r"hf:[\w/-]+", str(tiny_models() / "tiny.gguf"), suite.read_text())
    suite.write_text(models.replace("[measure]", "[measure]\nthreads = 1"))
    assert "kept  specdec.toml" in python("-m", "pytest_specdec", "init")
    output = python(
        "-m",
        "pytest",
        "bench_cases",
        "-m",
        "final",
        "-k",
        "smol-Q8_0",
        f"--specdec-server={NEWEST}",
    )
    assert "time with speculation" in output
    assert (empty / "reports" / "default" / "report.html").exists()


def test_a_sampled_reply_that_ends_inside_a_character_gets_its_ids(real, server):
    lab = real(
        NGRAM,
        decoding="temperature = 0.8",
        texts=["请写：鑫淼", "请写：😀犇"],
        target=f"{TARGET}\nraw = true",
    )
    assert lab.run(server=server)["t-Q8_0-ngram-k3"]["lossless"] in ("identical", "near-tie")
