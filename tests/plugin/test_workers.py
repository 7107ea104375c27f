"""pytest-xdist."""

import inspect
import shutil
import subprocess
import sys
from itertools import pairwise

import execnet.script.socketserver
import psutil
import pytest
from xdist import workermanage
from xdist.dsession import DSession
from xdist.scheduler import Scheduling

from pytest_specdec.machine.process import free_port
from pytest_specdec.plugin.controller import GroupScheduling
from tests.support.lab import DRAFTER, is_running, wait_for, write_gguf

COUNTS = ("status", "n", "excluded", "draft_n", "draft_n_accepted", "lossless")


@pytest.fixture
def two_groups(lab):
    for quant in ("Q4", "Q8"):
        write_gguf(lab.folder / f"t-{quant}.gguf")
    lab.faults(sleep=0.03)
    return lambda tables="": lab.suite(
        DRAFTER, tables, 'model = "t-{quant}.gguf"\nquants = ["Q4", "Q8"]'
    )


def counts(cells):
    return {name: [cell[key] for key in COUNTS] for name, cell in cells.items()}


@pytest.mark.slow
def test_workers_on_one_device_take_turns_and_a_plain_run_reuses_their_records(lab, two_groups):
    two_groups("[measure]\nthreads = 999")
    status, output = lab.pytest("-n2", "--specdec-fresh")
    assert status == 0
    assert "8 passed" in output
    assert output.count("= specdec =") == 1
    timed = sorted(lab.journal("timed"), key=lambda request: request["started"])
    assert all(first["time"] <= second["started"] for first, second in pairwise(timed))
    assert all(cell["reused"] and cell["n"] == 12 for cell in lab.run().values())
    assert len(timed) == 48


@pytest.mark.slow
def test_each_worker_gets_a_gpu_and_keeps_its_group_there(lab, two_groups):
    lab.build(devices=[f"CUDA{i}: Card {i} (16000 MiB, 15000 MiB free)" for i in range(2)])
    two_groups()
    assert lab.pytest("-n2")[0] == 0
    places = {
        (words[1][-7:], words[words.index("-dev") + 1])
        for words in (s["arguments"] for s in lab.journal("start"))
    }
    assert (len(places), {device for _, device in places}) == (2, {"CUDA0", "CUDA1"})
    assert "different builds or hardware" in lab.read("summary.json")["warnings"][-1]


@pytest.mark.skipif(
    sys.platform != "linux" or psutil.cpu_count(logical=False) < 2, reason="needs two cores to pin"
)
@pytest.mark.slow
def test_each_worker_gets_cores_of_its_own(lab, two_groups):
    two_groups("[measure]\nthreads = 1")
    assert lab.pytest("-n2")[0] == 0
    first, second = {frozenset(start["cpus"]) for start in lab.journal("start")}
    assert not first & second


@pytest.mark.slow
def test_a_lost_remote_workers_group_resumes(lab, two_groups, tmp_path_factory):
    two_groups("[measure]\nthreads = 999")
    alone = counts(lab.run(out=lab.out))
    shutil.rmtree(lab.out)
    (lab.folder / "build" / "journal.jsonl").unlink()
    hosts, options = [], ["-d", f"--specdec-server={lab.folder / 'build'}"]
    for _ in range(2):
        folder, port = tmp_path_factory.mktemp("host"), free_port()
        shutil.copytree(lab.folder, folder, dirs_exist_ok=True)
        command = [sys.executable, "-u", execnet.script.socketserver.__file__, f"127.0.0.1:{port}"]
        hosts.append(subprocess.Popen(command, cwd=folder, stdout=subprocess.PIPE))
        hosts[-1].stdout.readline()
        options += ["--tx", f"socket=127.0.0.1:{port}//chdir={folder}"]
    try:
        controller = lab.start_pytest(*options)
        wait_for(lambda: len(lab.journal("timed")) >= 8, 30)
        measuring = {
            parent.pid for parent in psutil.Process(lab.journal("timed")[0]["pid"]).parents()
        }
        next(host for host in hosts if host.pid in measuring).kill()
        output = controller.communicate(timeout=120)[0]
    finally:
        for host in hosts:
            host.kill()
            host.communicate()
    assert controller.returncode == 0, output
    assert "8 passed" in output, output
    assert counts(lab.cells()) == alone
    assert len(lab.journal("timed")) <= 48 + 2
    assert not any(is_running(start["pid"]) for start in lab.journal("start"))


def test_the_private_parts_of_xdist_that_we_use_are_as_we_know_them():
    assert list(inspect.signature(workermanage.make_reltoroot).parameters) == ["roots", "args"]
    assert "make_reltoroot(" in inspect.getsource(workermanage.WorkerController.setup)
    assert list(inspect.signature(DSession._clone_node).parameters) == ["self", "node"]
    assert "self._clone_node(node)" in inspect.getsource(DSession.worker_errordown)
    assert "self.shouldstop" in inspect.getsource(DSession.pytest_runtestloop)


def test_our_scheduler_has_all_of_xdists_protocol():
    assert {name for name in vars(Scheduling) if name[0] != "_"} <= set(dir(GroupScheduling))
