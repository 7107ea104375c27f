"""--running: the command comes from the server's own process."""

import json
import os
import shlex
import signal
from pathlib import Path
from unittest.mock import Mock

import httpx
import psutil
import pytest

from pytest_specdec.engines.llamacpp.client import Client
from pytest_specdec.engines.llamacpp.locate import find_build
from pytest_specdec.jobs.publish import read_summary
from pytest_specdec.machine import running_command as asking
from pytest_specdec.suite import load_suite
from tests.support.lab import DRAFTING, flat
from tests.support.real import RECENT, needs_recent
from tests.support.setups import write_script

KEY = "sk-running-0123456789"


@pytest.fixture
def real(tiny, server):
    words = ["-m", "tiny.gguf", "-md", "tiny-draft.gguf", "--spec-type", "draft-simple"]
    return [find_build(server, tiny.folder).binary, *words, "-c", "512"]


def measured(lab, *words):
    """What identifies the user's cell."""
    status, output = lab.check("--max-tokens", 8, "--budget", "5s", "--fresh", *words)
    assert status == 0, output
    config = read_summary(lab.out).cells[-1].config
    return config.key, config.command[1:], config.environment, config.folder


@pytest.mark.real
@pytest.mark.parametrize("starter", ["serve.sh", "llama-swap"])
def test_it_gives_the_same_cell_as_the_command_typed_out(tiny, real, start, starter, monkeypatch):
    """llama-swap is a stand-in of that name, which starts the server as its child."""
    tiny.prompts(2)
    write_script(starter, f'export GGML_X=1 TOKEN={KEY}\n{shlex.join(map(str, real))} "$@"')
    theirs, port = start(f"./{starter}")
    with monkeypatch.context() as ours:
        ours.setenv("LLAMA_ARG_SPEC_DRAFT_N_MAX", "7")  # which their server doesn't have
        found = measured(tiny, "--running")
    assert ("filters are not applied" in flat(tiny.printed)) == (starter == "llama-swap")
    assert Client(port).is_healthy()
    assert KEY not in tiny.everything_stored() + tiny.printed
    os.killpg(theirs.pid, signal.SIGKILL)
    theirs.wait()
    assert found == measured(tiny, "--", "GGML_X=1", *real)


@pytest.mark.real
@needs_recent
def test_a_routers_child_is_taken_and_not_the_router(tiny, start):
    tiny.prompts(2)
    Path("models.ini").write_text("[a]\nmodel = tiny.gguf\nspec-type = ngram-simple\nc = 512\n")
    program = find_build(RECENT, tiny.folder).binary
    router, port = start(program, "--models-preset", "models.ini")
    httpx.post(f"http://127.0.0.1:{port}/tokenize", json={"model": "a", "content": ""}, timeout=60)
    (child,) = psutil.Process(router.pid).children()
    found = measured(tiny, "--running", router.pid)
    from_the_router = f"KMP_BLOCKTIME={child.environ()['KMP_BLOCKTIME']}"
    assert found == measured(tiny, "--", from_the_router, *child.cmdline())
    assert child.is_running()


@pytest.mark.real
def test_several_are_listed_without_their_keys_and_one_is_picked(tiny, real, start):
    pids = [start(*real, "--api-key", KEY)[0].pid, start(*real[:3])[0].pid]
    status, output = tiny.check("--running")
    assert status == 4
    assert all(f"--running {pid}" in output for pid in pids)
    assert KEY not in output
    assert asking.running_command(str(pids[1])).pid == pids[1]
    assert "No running server has the process id 1." in tiny.check("--running", 1)[1]
    assert tiny.specdec("init", "new", "--running", pids[0])[0] == 0
    assert KEY not in Path("new/specdec.toml").read_text()
    assert load_suite("new/specdec.toml").target[0].folder == str(tiny.folder)


@pytest.mark.real
def test_a_copy_that_does_not_fit_waits_until_theirs_is_stopped(tiny, real, start, monkeypatch):
    tiny.prompts(2)
    theirs, _ = start(*real)
    monkeypatch.setattr("pytest_specdec.machine.device.free_ram", lambda: 1)
    stop_it = lambda _, text: "waiting for you" in text and theirs.kill()  # noqa: E731
    monkeypatch.setattr("pytest_specdec.screen.Terminal.status", stop_it)
    measured(tiny, "--running")
    assert "a second copy won't fit" in tiny.printed
    assert theirs.wait(1) == -signal.SIGKILL


def test_with_no_server_it_says_what_to_do(lab):
    status, output = lab.check("--running")
    assert status == 4
    assert "No server is running a model here" in output


def test_another_users_process_is_named_as_such(lab, start, monkeypatch):
    start(*DRAFTING)
    monkeypatch.setattr(psutil.Process, "cwd", Mock(side_effect=psutil.AccessDenied))
    assert "is another user's" in lab.check("--running")[1]


def test_a_container_is_asked_for_its_mounts_and_gpus(lab, start, monkeypatch):
    start(*DRAFTING)
    monkeypatch.setattr(asking, "_container_of", lambda _: "c0ffee")
    monkeypatch.setattr(asking, "_has_our_files", lambda *_: False)
    monkeypatch.setattr(asking, "RUNNERS", ["./docker"])
    assert "neither docker nor podman shows" in lab.check("--running")[1]
    host = {"PortBindings": {"8080/tcp": []}, "DeviceRequests": [{"Count": -1}], "IpcMode": "host"}
    mount = {"Type": "bind", "Source": "/data", "Destination": "/models", "RW": False}
    told = {"Image": "sha256:ab", "Config": {"Env": ["A=1"]}, "HostConfig": host, "Mounts": [mount]}
    write_script("docker", f"echo '{json.dumps([told])}'")
    line = " ".join(asking.running_command("").words)
    assert line.startswith("./docker run -e A=1 --ipc host -p 8080 -v /data:/models:ro --gpus all")
    assert " sha256:ab " in line
    assert "-m target.gguf -md draft.gguf" in line


@pytest.mark.parametrize(
    ("truth", "cause"),
    [
        ({"always_drafts": "ngram-mod"}, "the baseline drafts with ngram-mod"),
        ({"tells_kinds": "ngram-mod", "no_drafts": True}, "the baseline drafts with ngram-mod"),
        ({"with_word": {"-md": {"tells_kinds": "draft-simple,ngram-mod"}}}, "also drafts with"),
        ({"loads": "other.gguf"}, "has loaded other.gguf, and not target.gguf"),
        ({"config_file": "config.ini"}, "config.ini sets spec-draft-n-max"),
    ],
)
def test_a_server_that_runs_something_else_stops_the_run(lab, truth, cause):
    Path("config.ini").write_text("[*]\nthreads = 2\nspec-draft-n-max = 8\n")
    lab.build(**truth)
    status, output = lab.check("--", *DRAFTING)
    assert status
    assert cause in output


def test_a_k_that_a_wrapper_overrides_stops_the_run(lab):
    answers = 'case "$*" in *--help) exec build/llama-server --help;; esac'
    write_script("serve.sh", f'{answers}\nexec build/llama-server "$@" --spec-draft-n-max 8')
    lab.build(agreement=0)
    words = ["./serve.sh", "--port", "{port}", *DRAFTING[1:], "--spec-draft-n-max", "2"]
    assert "tokens at a time, and not 2" in lab.check("--", *words)[1]


def test_a_config_file_that_the_command_overrides_does_no_harm(lab):
    Path("config.ini").write_text("[*]\nspec-draft-n-max = 8\n")
    lab.build(config_file="config.ini")
    assert lab.check("--", *DRAFTING, "--spec-draft-n-max", "2")[0] == 0


def test_a_model_that_was_replaced_since_the_start_is_refused(lab, start, monkeypatch):
    start(*DRAFTING)
    assert asking.running_command("").pid
    monkeypatch.setattr(asking, "_START_UNKNOWN_BY_S", -3600)
    assert "target.gguf has changed since" in lab.check("--running")[1]


def test_its_folder_may_be_gone_and_its_library_path_relative(lab, start):
    (gone := lab.folder / "gone").mkdir()
    words = [lab.folder / "build/llama-server", "-m", lab.folder / "target.gguf"]
    start(*words, cwd=gone, env=os.environ | {"LD_LIBRARY_PATH": "lib"})
    assert f"LD_LIBRARY_PATH={gone}/lib" in asking.running_command("").words
    gone.rmdir()
    assert asking.running_command("").folder is None


@pytest.mark.real
def test_whole_commands_of_llama_server_are_gated_and_leave_its_log_alone(tiny, real):
    tiny.prompts(2)
    Path("mine.log").write_text("precious")
    line = shlex.join([*map(str, real), "--log-file", "mine.log", "--port"]) + " {port}"
    words = ["--max-tokens", 8, "--budget", "8s", "--no-strict"]
    status, output = tiny.check(*words, "--against", line, "--", line, command="gate")
    assert status == 0, output
    assert Path("mine.log").read_text() == "precious"
    other = f"{real[0]} -m smol.gguf --port {{port}}"
    assert "Give both the same model" in tiny.check("--baseline-command", other, "--", line)[1]
    without_port = f"{real[0]} --api-key {KEY}"
    output = tiny.check("--against", without_port, "--", *real, command="gate")[1]
    assert "needs {port}" in output
    assert KEY not in output
