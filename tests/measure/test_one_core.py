"""The gate on a shared core, with a stand-in that really spends its time on the CPU."""

import os
import time

import psutil
import pytest

from pytest_specdec.machine import cpu_clock
from pytest_specdec.machine.cpu_clock import CpuClocks
from pytest_specdec.measure import one_core
from tests.support.catalogue import prepare_shared_core
from tests.support.lab import CELL, SOLO, flat

pytestmark = pytest.mark.skipif(not cpu_clock.is_available(), reason="it needs Linux's clocks")
QUICK = "[gate]\nlaunches = 2\nprompts_per_launch = 3\n[measure]\nthreads = {}\n"


@pytest.fixture
def core(lab, monkeypatch):
    """The stand-in's threads don't spin, so other tests may keep the CPUs busy."""
    monkeypatch.setattr("pytest_specdec.machine.device.Device.has_idle_cpus", lambda _: True)
    prepare_shared_core(lab)

    def gate(threads=1, **new):
        lab.suite(tables=QUICK.format(threads), decoding="max_tokens = 32")
        lab.build(module="burning", **new)
        return lab.gate(lab.build("old", module="burning"))

    return gate


def test_the_clocks_tell_work_from_sleep():
    process = [psutil.Process()]
    before, began, until = CpuClocks.of(process), time.perf_counter(), time.thread_time() + 0.05
    while time.thread_time() < until:
        pass
    time.sleep(0.1)
    used = CpuClocks.of(process).since(before)
    assert used.cpu_ms >= 50
    assert used.asleep_ms(1000 * (time.perf_counter() - began)) >= 95


def test_work_on_a_helper_thread_is_not_sleep():
    used = CpuClocks(95, {"main": 60, "helper": 33, "http": 2}, {"main": 0, "helper": 2, "http": 9})
    assert used.asleep_ms(100) == 5


def test_either_build_may_lead_and_they_never_start_in_step():
    gaps = [first - second for first, second in (one_core._delays(2) for _ in range(64))]
    assert min(map(abs, gaps)) >= 0.04
    assert min(gaps) < 0 < max(gaps)


@pytest.mark.slow
def test_slower_rounds_are_seen_with_one_thread_each(lab, core):
    cells = core(fault="slower rounds")
    assert cells[CELL]["timing"] == "core"
    assert 0.02 < cells[CELL]["round_time_change"] < 0.25  # it is 0.15, less the overhead
    assert lab.cells()[SOLO]["timing"] == "core"
    assert "The two builds shared one core" in flat(lab.printed)


@pytest.mark.slow
def test_a_loss_that_needs_several_threads_is_named(core):
    cells = core(threads=2, threads_cost=1.5)
    assert cells[CELL]["cause"] == "threads"
    assert cells[CELL]["threads_change"] == pytest.approx(1 / 1.5 - 1)


@pytest.mark.slow
def test_with_no_idle_cpus_only_one_thread_is_timed(lab, core, monkeypatch):
    monkeypatch.setattr("pytest_specdec.machine.device.Device.has_idle_cpus", lambda _: False)
    cell = core(threads=2)[CELL]
    assert cell["verdict"] == "inconclusive"
    assert "only with several threads isn't ruled out" in flat(lab.printed)
    assert lab.journal("start")[0]["arguments"][-4:-2] == ["-tbd", "1"]
    lab.specdec("baseline", lab.out, "saved")
    assert lab.gate("saved")[CELL]["metric"] == "tokens per round"


@pytest.mark.parametrize(
    ("setting", "truth", "why"),
    [
        ('servers = "swap"', {}, "the servers don't stay loaded together"),
        ('timing = "replies"', {}, "the suite says so"),
        ("", {"devices": ["CUDA0: Card (16000 MiB, 15000 MiB free)"]}, "a GPU does the work"),
        ("", {}, "the servers' CPU time doesn't account for the time that they take"),
    ],
)
def test_elsewhere_it_times_whole_replies_and_says_why(lab, setting, truth, why):
    prepare_shared_core(lab)
    lab.build(**truth)
    lab.suite("", f"[gate]\nlaunches = 2\nprompts_per_launch = 1\n[measure]\n{setting}")
    assert lab.gate("build")[SOLO]["timing"] == "replies"
    assert why in flat(lab.printed)


def test_a_model_too_large_for_one_thread_is_not_tried_on_it(lab, monkeypatch):
    monkeypatch.setattr("pytest_specdec.measure.one_core._BYTES_PER_S", 1e5)
    os.truncate(lab.folder / "target.gguf", 2**21)
    lab.suite("", "[gate]\nlaunches = 2\nprompts_per_launch = 1")
    lab.gate("build")
    assert "one thread would need a budget of" in flat(lab.printed)
