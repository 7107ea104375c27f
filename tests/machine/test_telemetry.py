"""NVML's readings, from a fake with pynvml's names and units."""

import itertools
from types import SimpleNamespace

import pynvml
import pytest

from pytest_specdec.machine import nvidia
from tests.support.lab import CELL, DRAFTING

MIB = 2**20


def unsupported(*_):
    raise pynvml.NVMLError(pynvml.NVML_ERROR_NOT_SUPPORTED)


@pytest.fixture
def nvml(lab, monkeypatch):
    """Two cards. Our servers are on the second, with somebody else's process."""
    lab.build(devices=["CUDA0: NVIDIA Card (16000 MiB, 15000 MiB free)"])
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "1")
    millijoules = itertools.count(5000, 24_000)

    def processes(card):
        sizes = {s["pid"]: 900 if "-md" in s["arguments"] else 700 for s in lab.journal("start")}
        found = [
            SimpleNamespace(pid=pid, usedGpuMemory=size * MIB)
            for pid, size in (sizes | {1: 5000}).items()
        ]
        return found if card == "b" else []

    def patch(**functions):
        for name, function in functions.items():
            monkeypatch.setattr(pynvml, f"nvml{name}", function)

    patch(
        Init=lambda: None,
        DeviceGetCount=lambda: 2,
        DeviceGetHandleByIndex="ab".__getitem__,
        DeviceGetUUID=lambda card: f"GPU-{card}123",
        DeviceGetName=lambda card: f"NVIDIA {card}",
        DeviceGetComputeRunningProcesses=processes,
        DeviceGetGraphicsRunningProcesses=unsupported,
        DeviceGetPowerUsage={"a": 30_000, "b": 160_000}.get,
        DeviceGetTotalEnergyConsumption=lambda card: next(millijoules),
        DeviceGetCurrentClocksThrottleReasons=lambda card: (
            pynvml.nvmlClocksThrottleReasonSwPowerCap
        ),
        DeviceGetProcessUtilization=unsupported,
    )
    nvidia.all_cards.cache_clear()
    yield patch
    nvidia.all_cards.cache_clear()


def test_readings_are_this_servers_own(lab, nvml):
    cell = lab.run()[CELL]
    readings = lab.read(f"runs/{cell['run']}/vram.json")
    assert [
        readings[key] for key in ("peak_vram_mib", "peak_power_w", "joules_per_token", "throttled")
    ] == [900, 160, 0.5, False]
    assert lab.cells()["t-solo"]["peak_vram_mib"] == 700


def test_what_a_card_cant_tell_is_null(lab, nvml):
    names = (
        "PowerUsage",
        "TotalEnergyConsumption",
        "ComputeRunningProcesses",
        "CurrentClocksThrottleReasons",
    )
    nvml(**{f"DeviceGet{name}": unsupported for name in names})
    cell = lab.run()[CELL]
    assert [cell[key] for key in ("peak_vram_mib", "peak_power_w", "joules_per_token")] == [
        None
    ] * 3
    assert cell["peak_ram_mib"] > 1


def test_windows_lists_our_servers_without_their_memory(lab, nvml):
    def processes(card):
        starts = lab.journal("start") if card == "b" else []
        return [SimpleNamespace(pid=start["pid"], usedGpuMemory=None) for start in starts]

    nvml(
        DeviceGetComputeRunningProcesses=processes,
        DeviceGetProcessUtilization=lambda card, since: [SimpleNamespace(pid=1, smUtil=60)],
    )
    lab.prompts(4)
    output = lab.check("--", *DRAFTING)[1]
    assert "The GPU's driver doesn't tell what a server takes" in output
    assert "busy with other work" in output


def test_a_busy_or_throttling_card_is_reported(lab, nvml):
    nvml(
        DeviceGetCurrentClocksThrottleReasons=lambda card: (
            pynvml.nvmlClocksThrottleReasonHwThermalSlowdown
        ),
        DeviceGetProcessUtilization=lambda card, since: [SimpleNamespace(pid=1, smUtil=60)],
    )
    lab.run()
    assert "busy with other work" in lab.printed
    assert "throttling" in lab.printed


def test_a_build_that_leaves_the_gpu_idle_is_reported(lab, nvml):
    lab.build()
    assert lab.run()[CELL]["peak_power_w"] is None
    assert "doesn't use the machine's GPU (NVIDIA b)" in lab.printed


@pytest.mark.parametrize(
    ("setting", "cards"), [("1,0", "ba"), ("GPU-b1", "b"), ("", ""), ("0,-1,1", "a"), ("7", "")]
)
def test_cuda_visible_devices(nvml, monkeypatch, setting, cards):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", setting)
    assert nvidia.visible_cards() == list(cards)


def test_cudas_order_is_not_taken_for_nvmls(nvml, monkeypatch):
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES")
    assert nvidia.cards_named(["NVIDIA b", "NVIDIA a"]) == ["b", "a"]


def test_a_mig_instance_stands_for_its_card(nvml):
    nvml(
        DeviceGetMaxMigDeviceCount=lambda card: 1,
        DeviceGetMigDeviceHandleByIndex=lambda card, index: f"part-of-{card}",
        DeviceGetUUID=lambda own: f"MIG-{own}" if "part" in own else f"GPU-{own}",
    )
    assert nvidia.visible_cards("MIG-part-of-b") == nvidia.visible_cards("MIG-GPU-b/1/0") == ["b"]
