import gc
import math
import os
import signal
import subprocess
import threading
from contextlib import nullcontext, suppress

import psutil
import pytest
from hypothesis import settings

from pytest_specdec.engines.llamacpp.client import Client
from pytest_specdec.engines.llamacpp.locate import find_build
from pytest_specdec.machine import running_servers
from pytest_specdec.machine.process import free_port
from pytest_specdec.measure.sequence.moves import LAPS, Length
from tests.support.lab import ROOT, Lab, wait_for
from tests.support.real import NEWEST, RECENT
from tests.support.sites import write_site
from tests.support.tiny_models import tiny_models

settings.register_profile("seeded", derandomize=True, max_examples=60, deadline=None, database=None)
settings.load_profile("seeded")
# A shell's background job ignores Ctrl-C, and so would every program that a test interrupts.
if threading.current_thread() is threading.main_thread():
    signal.signal(signal.SIGINT, signal.default_int_handler)


def pytest_runtest_setup(item):
    """These take many minutes, so they run only when asked for by name."""
    for engine in ("vllm", "mlx"):
        if item.get_closest_marker(engine) and item.config.option.markexpr != engine:
            pytest.skip(f"`tox -e {engine}` runs it")


def pytest_collection_finish():
    """statsmodels collects garbage in each Holm test, which the simulations run by the thousand."""
    gc.freeze()


@pytest.fixture(autouse=True)
def own_environment(request, tmp_path_factory, monkeypatch):
    """Only the tests on a real server share the user's cache."""
    for name in [name for name in os.environ if name.startswith(("GITHUB_", "PYTEST_XDIST"))]:
        monkeypatch.delenv(name)
    if not any(map(request.node.get_closest_marker, ("sequence", "real"))):
        # Most tests count launches and requests, or set a fault for one request of their own.
        monkeypatch.setattr("pytest_specdec.jobs.gate.GroupGate._hunt", lambda *_: None)
        monkeypatch.setattr("pytest_specdec.measure.stop_rules.session._SEQUENCE_SHARE", 0)
    if not request.node.get_closest_marker("whole_sequence"):  # fewer laps, and little shrinking
        monkeypatch.setitem(LAPS, Length.USUAL, 1)
        monkeypatch.setitem(LAPS, Length.LONG, 2)
        monkeypatch.setattr("pytest_specdec.measure.sequence.hunt._SHRINKING_TRIES", 4)
    if not request.node.get_closest_marker("deadline"):  # a busy machine mustn't cut a test short
        monkeypatch.setattr("pytest_specdec.deadline._GRACE_S", 60)
    if not request.node.get_closest_marker("real"):
        monkeypatch.setenv("SPECDEC_CACHE", str(tmp_path_factory.mktemp("cache")))
    elif not request.node.get_closest_marker("alone"):
        # These tests assert on no time, so several may run at once, with a thread for each server.
        monkeypatch.setattr("pytest_specdec.machine.device.fast_cores", lambda _: 1)
        monkeypatch.setenv("LLAMA_ARG_THREADS", "1")
        monkeypatch.setattr("pytest_specdec.machine.telemetry._FOREIGN_CPU_SHARE", math.inf)
        monkeypatch.setattr(
            "pytest_specdec.machine.device.Device.reserved", lambda *_: nullcontext()
        )


@pytest.fixture(autouse=True)
def own_processes(monkeypatch):
    """No server of another test counts as the user's, nor does one that you are running."""
    monkeypatch.setenv(running_servers.OUR_MARK, "1")
    monkeypatch.setenv("SPECDEC_TEST_PID", str(os.getpid()))
    monkeypatch.setenv("PYTHONPATH", str(ROOT / "tests/support/own_processes"), prepend=os.pathsep)
    monkeypatch.setattr(running_servers, "_every_process", lambda: psutil.Process().children(True))
    monkeypatch.setattr(running_servers, "containers_in_a_vm", lambda: iter(()))


@pytest.fixture
def lab(request, tmp_path, monkeypatch):
    if not request.node.get_closest_marker("figures"):  # drawing is most of a small run's time
        monkeypatch.setattr("pytest_specdec.report.page.plots", lambda summary: [])
    monkeypatch.chdir(tmp_path)
    return Lab(tmp_path)


@pytest.fixture(params=[NEWEST, *filter(None, [RECENT])], ids=lambda s: s if s == NEWEST else "own")
def server(request, tmp_path):
    find_build(request.param, tmp_path)  # the installer's threads don't survive a fork
    return request.param


@pytest.fixture
def register_engine(tmp_path_factory, monkeypatch):
    def register(name, module):
        monkeypatch.syspath_prepend(write_site(tmp_path_factory.mktemp("site"), name, module))

    return register


@pytest.fixture
def tiny(lab):
    """A lab that has the tiny models."""
    for path in tiny_models().iterdir():
        (lab.folder / path.name).symlink_to(path)
    return lab


@pytest.fixture
def start(lab, monkeypatch):
    """Starts a program as the user does. To other tests it still has the mark of ours."""
    for module in ("machine.running_servers", "machine.process", "engines.llamacpp.build"):
        monkeypatch.setattr(f"pytest_specdec.{module}.OUR_MARK", "MARK_OF_THIS_TEST")
    started = []

    def start(*command, **settings):
        port = free_port()
        words = [*map(str, command), "--host", "127.0.0.1", "--port", str(port)]
        quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
        started.append(subprocess.Popen(words, start_new_session=True, **quiet, **settings))
        wait_for(Client(port).is_healthy)
        return started[-1], port

    yield start
    for process in started:
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()
