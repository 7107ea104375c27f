"""Every form of vLLM's speculation flags, and the commands that follow from them."""

import json
import shlex
from pathlib import Path

import pytest

from pytest_specdec.engine import Place
from pytest_specdec.engines import vllm
from pytest_specdec.engines.vllm.arguments import Arguments
from pytest_specdec.engines.vllm.command import Command
from pytest_specdec.engines.vllm.drafting import kind_of
from pytest_specdec.errors import SuiteError
from pytest_specdec.suite import cells_of, parse_suite

K = "num_speculative_tokens"
NGRAM = {"method": "ngram", K: 3}
AS_JSON = shlex.quote(json.dumps(NGRAM))


@pytest.fixture
def folder(tmp_path, monkeypatch):
    (tmp_path / "vllm").touch(0o755)
    monkeypatch.setenv("PATH", str(tmp_path), prepend=":")
    return tmp_path


def opened(folder, **target):
    suite = parse_suite(
        {"name": "s", "engine": "vllm", "target": {"name": "t", **target}}, folder, ""
    )
    return vllm.open_engine(None, suite, Place(root=folder)), cells_of(suite, "final")


def launchers(folder, **target):
    engine, cells = opened(folder, **target)
    return [engine.launcher(cell) for cell in cells]


def speculation_of(launcher):
    return Arguments.of(launcher.command).speculation


@pytest.mark.parametrize(
    "flags",
    [
        f"--speculative-config {AS_JSON}",
        f"--speculative_config={AS_JSON}",
        f"--speculative-conf {AS_JSON}",
        f"-sc {AS_JSON} --per-request-spec-decode-metrics summary",
        f"-sc.method ngram -sc.{K}=3",
        "--speculative-config.method=ngram --speculative-config.num-speculative-tokens 3",
        "--spec-method ngram --spec_tokens=3",
        """-sc '{"method": "ngram"}' --spec-tokens 3""",
        f"""-sc.method ngram -sc.{K} 3 -sc '{{"method": "mtp"}}'""",
    ],
)
def test_the_baseline_loses_the_speculation_and_nothing_else(folder, flags):
    baseline, own = launchers(folder, command=f"vllm serve m -tp 2 {flags} --seed -1")
    assert baseline.description.to_paste == "vllm serve m -tp 2 --seed -1"
    assert speculation_of(own) == NGRAM
    assert own.k_limit == 3


def test_a_config_file_is_read_and_the_command_wins(folder):
    text = (
        "\ufeffmodel: m\r\nport: 9\r\napi_key: hunter2hunter2\r\nenable-prefix-caching: false\r\n"
        f"max-num-seqs: 8\r\nspeculative_config:\r\n  method: ngram\r\n  {K}: 3\r\n"
    )
    (folder / "c.yaml").write_text(text, "utf-8")
    baseline, own = launchers(folder, command="vllm serve --config c.yaml --max-num-seqs 512")
    assert speculation_of(own) == NGRAM
    assert speculation_of(baseline) == {}
    assert own.users == 256
    assert "--no-enable-prefix-caching" in baseline.command
    assert "9" not in baseline.command
    assert "hunter2" not in repr([own.command, own.description, own.identity])


def test_a_speculators_checkpoint_has_its_target_as_the_baseline(folder):
    told = {
        "verifier": {"name_or_path": "big/one"},
        "proposal_methods": [{"speculative_tokens": 5}],
    }
    (folder / "head").mkdir()
    config = {"speculators_model_type": "eagle3", "speculators_config": told}
    (folder / "head" / "config.json").write_text(json.dumps(config))
    baseline, own = launchers(folder, command="vllm serve head")
    assert baseline.description.to_paste == "vllm serve big/one"
    assert own.description.to_paste == "vllm serve head"
    assert own.kind.name == "eagle3"


@pytest.mark.parametrize(
    "start",
    [
        "CUDA_VISIBLE_DEVICES=1 /opt/env/bin/vllm serve",
        "uv run vllm serve",
        "python -m vllm.entrypoints.openai.api_server --model",
        "docker run --gpus all -p {port}:8000 vllm/vllm-openai:v0.36.0",
    ],
)
def test_each_way_to_start_it_is_recognised(start):
    assert vllm.recognises(shlex.split(f"{start} m"))


def test_another_server_is_not_recognised():
    assert not vllm.recognises(["llama-server", "-m", "models/vllm", "--alias", "vllm"])


def test_another_install_keeps_what_stands_in_front_of_the_program(folder):
    command = Command.typed(["taskset", "-c", "0", "env/bin/vllm", "serve", "m"], folder)
    program = command.on_install(".", folder).program
    assert program == ["taskset", "-c", "0", str(folder / "vllm"), "serve"]


def test_suffix_decoding_is_a_lookup():
    assert kind_of({"method": "suffix"}).is_ngram


def test_a_container_keeps_its_own_port_and_is_published_on_loopback(folder):
    command = f"docker run -p {{port}}:8000 vllm/vllm-openai m -sc {AS_JSON}"
    baseline, _ = launchers(folder, command=command)
    assert "127.0.0.1:{port}:8000" in baseline.command
    assert "--port" not in baseline.command
    assert speculation_of(baseline) == {}


def test_a_suites_drafters_become_configs_or_say_why_they_cant(folder):
    drafters = [
        {"name": "small", "model": "hf:a/small", "k": 2, "args": "-sc.quantization fp8"},
        {"name": "lookup", "kind": "ngram-simple", "lookup": 4},
        {"name": "sure", "kind": "mtp", "p_min": 0.5},
    ]
    engine, (_, small, lookup, sure) = opened(folder, model="./big", drafter=drafters)
    assert speculation_of(engine.launcher(small)) == {
        "method": "draft_model",
        "model": "a/small",
        "quantization": "fp8",
        K: 2,
    }
    assert speculation_of(engine.launcher(lookup))["prompt_lookup_min"] == 4
    assert engine.why_not(sure) == "vLLM has no p-min"


@pytest.mark.parametrize("method", ["synthetic", "fly"])
def test_a_method_that_is_lossy_by_design_fails(folder, method):
    _, own = launchers(folder, command=f"vllm serve m -sc.rejection_sample_method {method}")
    (finding,) = own.remarks.findings
    assert finding.kind == "lossy-by-design"
    assert finding.fails


@pytest.mark.parametrize(
    ("command", "cause"),
    [
        ("vllm serve m -sc {method:ngram}", "isn't a JSON object"),
        ("vllm serve m --uds /tmp/socket", "no plain HTTP port"),
        ("vllm serve --config absent.yaml", "Can't read"),
        ("vllm serve --config torn.yaml", "isn't YAML at line 2"),
        ("vllm serve --config aliases.yaml", "is too long"),
        ("./absent/vllm serve m", "There is no program"),
    ],
)
def test_a_bad_command_is_refused_with_its_cause(folder, command, cause):
    (folder / "torn.yaml").write_text("model: m\nseed: : 1")
    levels = (f"  a{n + 1}: &a{n + 1} [{', '.join([f'*a{n}'] * 10)}]\n" for n in range(9))
    (folder / "aliases.yaml").write_text("all:\n  a0: &a0 x\n" + "".join(levels))
    with pytest.raises(SuiteError, match=cause):
        launchers(folder, command=command)


def test_a_containers_config_is_read_through_its_mount(tmp_path):
    (tmp_path / "serve.yaml").write_text("max_num_seqs: 7")
    words = f"docker run -p 8000:8000 -v {tmp_path}:/c vllm/vllm-openai m --config /c/serve.yaml"
    assert Command.typed(words.split(), Path()).slots == 7
