"""Containers and compose files, with a script in docker's place."""

from pathlib import Path

import pytest

from pytest_specdec.engines.llamacpp.own.typed import Typed
from pytest_specdec.engines.llamacpp.own.wrapper import runnable
from pytest_specdec.errors import SuiteError
from pytest_specdec.known import LABELLED
from tests.machine.test_telemetry import nvml  # noqa: F401  (a fixture)
from tests.support.setups import DOCKER, findings, launchers, write_script

NGRAM = "image -m /models/target.gguf --spec-type ngram-simple"
# As `docker compose config` writes a project.
RESOLVED = """name: home
services:
  chat:
    image: some/chat-page
    environment: {UPSTREAM: "http://llama-server:8080"}
  llm:
    image: image
    restart: unless-stopped
    ipc: host
    oom_score_adj: 5
    command: [-m, /models/target.gguf]
    environment: {LLAMA_ARG_SPEC_TYPE: ngram-simple, LLAMA_API_KEY: very$$secret}
    volumes:
      - {type: bind, source: ./, target: /models, read_only: true}
      - {type: volume, source: kept, target: /root/.cache}
    deploy:
      resources:
        reservations:
          devices: [{driver: nvidia, device_ids: ["1"], capabilities: [gpu]}]
volumes:
  kept: {name: home_kept}
"""


@pytest.fixture
def docker(lab):
    write_script("docker", DOCKER)
    Path("resolved.yaml").write_text(RESOLVED)
    return lab


@pytest.mark.parametrize(
    ("options", "ours", "address"),
    [
        ("-dit --restart always -p 0.0.0.0:80:8080 -p 9:9", "-p 127.0.0.1:{port}:8080", ""),
        ("--rm --name=mine --publish={port}:9931", "-p 127.0.0.1:{port}:9931 --rm", ""),
        ("--net=host", "--net=host", " --host 127.0.0.1 --port {port}"),
    ],
)
def test_a_container_is_run_in_the_foreground_and_on_loopback(options, ours, address):
    contained = runnable(Typed(words=f"docker run {options} {NGRAM}".split()), Path()).words
    front = f"docker run {LABELLED} --name specdec-{{port}}"
    assert " ".join(contained) == f"{front} {ours} {NGRAM}{address}"


def test_the_runners_options_are_not_read_as_the_servers(docker):
    Path("variables").write_text("# drafting\nLLAMA_ARG_SPEC_TYPE=ngram-mod\n")
    options = "-m 8g -v ./:/models --env-file variables -p 80:8080"
    baseline, own = launchers(f"./docker run {options} image -m /models/target.gguf")
    assert own.target.files[0].name == "target.gguf"
    assert own.kind.name == "ngram-mod"
    assert "LLAMA_ARG_SPEC_TYPE" not in " ".join(baseline.command)


def test_a_containers_gpu_is_recorded_and_locked_and_the_memory_is_its_servers(docker, nvml):  # noqa: F811
    own = launchers(f"./docker run --gpus device=0 -p 80:8080 {NGRAM}")[1]
    assert own.placement.hardware.gpus == ["NVIDIA Card"]
    assert own.placement.device.cards() == ["a"]
    server = own.open(lambda log: None)
    try:
        assert [one.pid for one in server.processes()] == [docker.journal("start")[-1]["pid"]]
        next(Path().glob(f"specdec-{server._process.port}.pid")).write_text("0")
        assert server.processes() == []
    finally:
        server.close()


def test_a_compose_service_is_measured_with_and_without_its_variables(docker):
    docker.prompts(3)
    status, output = docker.check("--", "./docker", "compose", "up", "-d")
    assert status == 0
    assert "Speculation saves" in output
    assert "`oom_score_adj` was left out" in output
    assert "secret" not in output + docker.everything_stored()


def test_a_compose_service_keeps_its_mounts_and_gpus_and_a_change_names_its_variable(docker):
    drafter = {"name": "n", "kind": "ngram-mod", "k": "server"}
    _, own, tuned = launchers("./docker compose -f my.yaml up llm", drafter=drafter)
    assert "compose -f my.yaml config llm" in Path("docker.log").read_text()
    assert '-v ./:/models:ro -v home_kept:/root/.cache --gpus "device=1"' in " ".join(own.command)
    assert tuned.description.diff.endswith(
        "-LLAMA_ARG_SPEC_TYPE=ngram-simple\n+LLAMA_ARG_SPEC_TYPE=ngram-mod"
    )


def test_a_compose_file_with_two_servers_asks_which(docker):
    Path("resolved.yaml").write_text(RESOLVED.replace("some/chat-page", "llama.cpp:server"))
    with pytest.raises(SuiteError, match=r"compose up NAME\. It has: chat, llm"):
        launchers("./docker compose up")


def test_a_router_in_a_container_is_read_through_its_mounts(docker):
    Path("models.ini").write_text("[m]\nmodel = /models/target.gguf\nport = 1\nnew-key = 1")
    options = "-v ./models.ini:/p.ini:ro --mount type=bind,src=.,dst=/models -p 80:8080"
    own = launchers(
        f"./docker run {options} image --models-preset /p.ini --spec-default", model="m"
    )
    assert own[1].command[-4:] == ["image", "--spec-default", "--model", "/models/target.gguf"]
    assert list(findings(own[1])) == ["left-out"]


@pytest.mark.parametrize(
    ("words", "remedy"),
    [
        (["-hf", "some/model"], "-v llama-cache:/root/.cache"),
        (["-c", "llama-server -m a --spec-type draft-mtp"], "inside a quoted script"),
    ],
)
def test_a_container_that_cannot_be_measured_is_refused_with_the_remedy(docker, words, remedy):
    with pytest.raises(SuiteError, match=remedy):
        launchers(["./docker", "run", "-p", "80:8080", "image", *words])
