"""The user's running server survives whatever we run."""

import os
import shutil
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path

import pytest

from pytest_specdec.engines.llamacpp.client import Client
from pytest_specdec.errors import SuiteError
from pytest_specdec.known import OUR_LABEL
from pytest_specdec.machine import running_servers
from pytest_specdec.machine.process import ServerProcess, free_port
from pytest_specdec.machine.running_servers import containers_in_a_vm
from tests.support import engines
from tests.support.lab import DRAFTING, PLAIN, wait_for
from tests.support.setups import launchers, write_script

SERVER, OWN = " ".join(DRAFTING), " ".join(DRAFTING[1:])
KILL = 'touch ran; PID=$(cat server.pid); kill "$PID"'
REFUSAL = "a server of yours is running"


@pytest.fixture
def start(lab, monkeypatch):
    """Starts a server as the user does. To other tests it still has the mark of ours."""
    for module in ("machine.running_servers", "machine.process", "engines.llamacpp.build"):
        monkeypatch.setattr(f"pytest_specdec.{module}.OUR_MARK", "MARK_OF_THIS_TEST")
    with ExitStack() as stack:

        def start(*command):
            port = free_port()
            server = stack.enter_context(subprocess.Popen([*command, "--port", str(port)]))
            stack.callback(server.kill)
            Path("server.pid").write_text(str(server.pid))
            wait_for(Client(port).is_healthy)
            return server

        yield start


@pytest.mark.parametrize(
    "first",
    [
        KILL,
        ". ./stop.sh",
        "./stop.sh",
        f"stop() {{ {KILL}; }}; stop",
        'touch ran; read PID < server.pid; K=ki; "${K}ll" -9 $PID',
        f"touch ran; {sys.executable} -c \"import os; os.kill(int(open('server.pid').read()), 9)\"",
    ],
)
def test_a_script_is_not_run_beside_their_server_whatever_it_says(lab, start, first):
    write_script("stop.sh", KILL)
    write_script("serve.sh", f"{first}\n{SERVER} --port 0")
    server = start(*PLAIN)
    status, output = lab.specdec("doctor", "--", "./serve.sh")
    assert status
    assert REFUSAL in " ".join(output.split())
    assert server.poll() is None
    assert not Path("ran").exists()


@pytest.mark.parametrize(
    "arguments",
    [
        f"check -- ./serve.sh {{port}} {OWN}",
        "check -- sh serve.sh",
        f"check -- nice ./llama-server {OWN}",
        f"check -- ./llama-server {OWN}",
        f"check --server ./llama-server -- llama-server {OWN}",
        "check --llama-swap swap.yaml",
        "check -- my.service",
        "check -- ./docker compose up",
        "check -- ./vllm serve model --spec-method ngram",
    ],
)
def test_nor_by_any_other_way(lab, start, arguments):
    for name in ("serve.sh", "llama-server", "docker", "vllm"):
        write_script(name, KILL)
    Path("swap.yaml").write_text("models:\n  m:\n    cmd: ./serve.sh ${PORT}\n")
    Path("my.service").write_text("[Service]\nExecStart=./serve.sh\n")
    server = start(*PLAIN)
    status, output = lab.specdec(*arguments.split())
    assert status == 4
    assert REFUSAL in " ".join(output.split())
    assert server.poll() is None
    assert not Path("ran").exists()


def test_our_servers_do_not_count_and_one_that_starts_later_does(start):
    write_script(
        "serve.sh",
        'case "$*" in *--help) exec build/llama-server --help;; *--list-devices) exit;; esac\n'
        'trap "touch ran" TERM; build/llama-server "$@" & wait',
    )
    baseline, own = launchers(f"./serve.sh --port {{port}} {OWN}")
    with ExitStack() as stack:
        for launcher in (baseline, own):
            stack.callback(launcher.open(lambda log: None).close)
        start(*PLAIN)
        with pytest.raises(SuiteError, match=REFUSAL):
            own.open(lambda log: None)
    assert not Path("ran").exists()  # nor was the script's clean-up run


def test_vllm_and_a_renamed_server_are_servers_too(lab, start):
    engines.install(lab)
    mine = shutil.copy(PLAIN[0], "build/mine")
    for command in (engines.PLAIN, [mine, *PLAIN[1:]], [mine, "-hf", "owner/model"]):
        assert running_servers.name_of_a_users_server() is None
        server = start(*command)
        assert f"process {server.pid}" in running_servers.name_of_a_users_server()
        server.kill()
        server.wait()


def test_so_is_one_whose_model_is_only_in_a_variable(start):
    listen = "import socket, time; s = socket.create_server(('127.0.0.1', 0)); time.sleep(60)"
    command = [sys.executable, "-c", listen]
    with subprocess.Popen(command, env=os.environ | {"LLAMA_ARG_MODEL": "a"}) as server:
        try:
            wait_for(running_servers.name_of_a_users_server)
            assert f"process {server.pid}" in running_servers.name_of_a_users_server()
        finally:
            server.kill()


@pytest.mark.parametrize(
    ("labels", "is_theirs"),
    [("a=b", True), (f"a=b,{OUR_LABEL}=", False), (f"map[{OUR_LABEL}:]", False)],
)
def test_a_container_is_ours_by_its_label(lab, monkeypatch, labels, is_theirs):
    write_script("docker", f"echo 'specdec-1 llama.cpp:server run labels:{labels}'")
    monkeypatch.setenv("PATH", str(lab.folder))
    monkeypatch.setattr(running_servers.platform, "release", lambda: "microsoft")
    assert list(containers_in_a_vm()) == [("specdec-1", str(Path("docker").absolute()))] * is_theirs


def test_a_server_that_a_daemon_started_for_us_is_ours(start):
    arguments = [*PLAIN[1:], "--port", str(port := free_port())]
    wrapper = ServerProcess(["sh", "-c", "sleep 60; :", *arguments], observed=True)
    with subprocess.Popen([PLAIN[0], *arguments]) as server:
        try:
            wait_for(Client(port).is_healthy)
            found = running_servers.name_of_a_users_server()
        finally:
            wrapper.stop()
            found_later = running_servers.name_of_a_users_server()
            server.kill()
    assert found is None
    assert found_later


@pytest.mark.parametrize(
    ("command", "is_safe"),
    [
        ("llama-server -m a.gguf", True),
        ("numactl -N 0 llama-server -m a.gguf", True),
        ("vllm serve model", True),
        ("python3 -m vllm.entrypoints.openai.api_server", True),
        ("docker run -p 80:8080 image", True),
        ("docker run --pid=host image", False),
        ("docker run -v ./docker.sock:/docker.sock image", False),
        ("docker run --network host --entrypoint sh image", False),
        ("numactl make llama-server", False),
        ("python3 serve.py llama-server", False),
    ],
)
def test_only_known_programs_run_beside_their_server(tmp_path, command, is_safe):
    for name in ("llama-server", "numactl", "docker", "python3", "make", "vllm"):
        (tmp_path / name).touch(0o755)
    (tmp_path / "vllm").write_text("#!/bin/python\nfrom vllm.entrypoints.cli.main import main")
    assert running_servers.only_serves(command.split(), tmp_path, os.fspath(tmp_path)) == is_safe
