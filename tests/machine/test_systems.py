"""What differs between systems. `tox -e windows` runs this on Windows Python too."""

import ast
import importlib
import os
import subprocess
import sys
from contextlib import closing
from pathlib import Path

import psutil
import pytest
import yaml

from pytest_specdec.engines.llamacpp.client import Client
from pytest_specdec.jobs.recording import rows
from pytest_specdec.machine import device
from pytest_specdec.machine.process import ServerProcess
from pytest_specdec.prompts.files import read_prompt_file
from pytest_specdec.prompts.recorded import CHAT
from tests.support.lab import CELL, DRAFTING, ROOT, is_running, wait_for

on_windows = pytest.mark.skipif(os.name != "nt", reason="`tox -e windows` runs it")
QUICK = ["--out", "α", "--prompts", "prompts.jsonl", "--max-tokens", "48", "--budget", "20s"]
CODE_PAGE = {"PYTHONIOENCODING": "cp1252"}  # what a pipe gets on a western Windows


@pytest.fixture(scope="module")
def source():
    """Each node of the package's code, with its file's name."""
    paths = (ROOT / "pytest_specdec").rglob("*.py")
    return [(path.name, node) for path in paths for node in ast.walk(ast.parse(path.read_bytes()))]


def uses_the_code_page(call):
    name = ast.unparse(call.func)
    texts = [word.value for word in call.args if isinstance(word, ast.Constant)]
    named = {keyword.arg for keyword in call.keywords}
    if "encoding" in named or {"utf-8", "utf-8-sig"} & set(texts):
        return False
    if name in ("open", "os.fdopen") or name.lower().endswith(("path.open", ").open")):
        return not any("b" in str(text) for text in texts)
    is_process = name.startswith("subprocess.")
    return name.endswith((".read_text", ".write_text")) or (is_process and "text" in named)


@pytest.mark.slow
def test_no_text_is_read_or_written_in_the_systems_code_page(source):
    calls = [(name, node) for name, node in source if isinstance(node, ast.Call)]
    assert [f"{name}:{call.lineno}" for name, call in calls if uses_the_code_page(call)] == []


@on_windows
def test_only_the_code_for_processes_uses_what_windows_lacks(source):
    modules = {name: importlib.import_module(name) for name in ("os", "signal", "socket", "errno")}
    missing = [
        f"{name}: {ast.unparse(node)}"
        for name, node in source
        if isinstance(node, ast.Attribute) and name not in ("process.py", "watchdog.py")
        if (module := modules.get(ast.unparse(node.value))) and not hasattr(module, node.attr)
    ]
    assert missing == []


@pytest.mark.slow
def test_a_check_answers_through_a_code_page_and_names_no_home(lab):
    lab.prompts(4, {"prompt": "Qu'est-ce que α ? 你好"})
    lab.out = lab.folder / "α"
    home = dict.fromkeys(["HOME", "USERPROFILE"], str(lab.folder))
    command = [os.path.join(".", "build", "llama-server"), *DRAFTING[1:]]  # noqa: PTH118
    command[2] = str(lab.folder / "target.gguf")
    caches = {"MPLCONFIGDIR": importlib.import_module("matplotlib").get_cachedir()}
    done = subprocess.run(
        [sys.executable, "-m", "pytest_specdec", "check", *QUICK, "--", *command],
        env=os.environ | CODE_PAGE | home | caches,
        capture_output=True,
        encoding="utf-8",
    )
    assert done.returncode == 0, done.stderr
    assert "α" in done.stdout
    assert lab.own()["lossless"] == "identical"
    assert lab.folder.name not in done.stdout + lab.everything_stored()
    assert not any(is_running(start["pid"]) for start in lab.journal("start"))


@on_windows
def test_pytest_reports_through_a_code_page(lab):
    lab.prompts(4)
    lab.out = lab.folder / "α"
    status, output = lab.pytest_anew("-m", "final", encoding="utf-8")
    assert status == 0, output
    assert "α" in output


@pytest.fixture
def wrapped(lab):
    """A server behind a batch file, and its process."""
    Path("serve.bat").write_text("@call build\\llama-server.bat -m target.gguf --port %1\n")
    process = ServerProcess(["./serve", "{port}"])
    try:
        process.wait_until(Client(process.port).is_healthy, 60, print)
        yield process, lab.journal("start")[0]["pid"]
    finally:
        process._watchdog.kill()


@on_windows
def test_a_batch_files_server_is_stopped_with_it(wrapped):
    process, server = wrapped
    process.stop()
    assert not is_running(server)


@on_windows
def test_a_batch_files_server_dies_with_a_killed_watchdog(wrapped):
    process, server = wrapped
    assert is_running(server)
    process._watchdog.kill()
    wait_for(lambda: not is_running(server), 20)


def test_a_log_that_is_read_as_it_grows_loses_no_line():
    count = "import sys; [print(n, flush=True) for n in range(3000)]"
    process = ServerProcess([sys.executable, "-S", "-c", count])
    while not process.has_exited(0):
        process.log()
    assert process.stop() == "".join(f"{n}\n" for n in range(3000))


def test_the_recorder_goes_on_with_a_log_that_has_no_last_line_end(tmp_path):
    request = b'{"model": "m", "messages": [{"role": "user", "content": "%d"}]}'
    (log := tmp_path / "traffic.jsonl").write_bytes(request % 1)
    with closing(rows.open_log(log, print)) as file:
        row = rows.Row(file, request % 2, CHAT, 0)
        row.see(b'{"usage": {"completion_tokens": 7}}')
        row.end()
    assert len(read_prompt_file(log).prompts) == 2
    assert b'"reply_tokens":7' in log.read_bytes()


def refuse(*_, **__):
    raise PermissionError(13, "Permission denied")


def test_a_mac_that_refuses_every_probe_still_gets_its_answer(lab, monkeypatch):
    monkeypatch.setattr(device.platform, "system", lambda: "Darwin")
    monkeypatch.setattr(device, "_sysctl", refuse)
    monkeypatch.setattr(device, "_cpu", device._cpu.__wrapped__)
    for name in ("virtual_memory", "cpu_times"):
        monkeypatch.setattr(psutil, name, refuse)
    for name in ("cpu_affinity", "memory_info"):
        monkeypatch.setattr(psutil.Process, name, refuse, raising=False)
    lab.prompts(4)
    cell = lab.run()[CELL]
    assert cell["lossless"] == "identical"
    assert cell["peak_ram_mib"] is None


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux has the variable")
@pytest.mark.parametrize("name", ["Install pytest-specdec", "Gate"])
def test_the_action_tells_its_python_where_libpython_is(tmp_path, name):
    steps = yaml.safe_load((ROOT / "action.yml").read_bytes())["runs"]["steps"]
    step = next(step for step in steps if step.get("name") == name)
    for program in ("python/bin/python", "specdec-venv/bin/pip", "specdec-venv/bin/specdec"):
        (path := tmp_path / program).parent.mkdir(parents=True, exist_ok=True)
        path.write_text('#!/bin/sh\necho "$LD_LIBRARY_PATH"\n')
        path.chmod(0o755)
    given = {"PYTHON": f"{tmp_path}/python/bin/python", "RUNNER_TEMP": str(tmp_path)}
    said = subprocess.check_output(
        ["/bin/bash", "-ec", step["run"]], env=given | {"LD_LIBRARY_PATH": "/cuda"}, text=True
    )
    assert "PYTHON" in step["env"]
    assert set(said.split()) == {f"{tmp_path}/python/lib:/cuda"}
