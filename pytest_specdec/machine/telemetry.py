"""Memory, power and interference during one server's requests."""

import math
import threading
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

import psutil
import pynvml

from pytest_specdec.machine.device import MIB, Device, or_else
from pytest_specdec.machine.nvidia import all_cards, reading
from pytest_specdec.records import Usage

_SAMPLE_EVERY_S = 0.25
# Thermal and hardware slowdowns. A card at its power cap is working as designed.
_SLOWDOWN_REASONS = 0x08 | 0x20 | 0x40 | 0x80
_FOREIGN_GPU_PERCENT = 10
_FOREIGN_CPU_SHARE = 0.15
_SHORTEST_JUDGED_S = 0.3  # CPU time is counted in ticks of 10 ms


def _total(values: Iterable[float | None], unit: float) -> float | None:
    """The sum over cards, or None if one gives no reading."""
    found = list(values)
    return sum(filter(None, found)) / unit if found and None not in found and any(found) else None


class Meter:
    def __init__(self, processes: list[psutil.Process], device: Device) -> None:
        self._device, self._processes = device, processes
        self.pids = {process.pid for process in self._processes}
        # Prefer the cards on which the driver lists our processes.
        listing = [card for card in all_cards() if self._ours_on(card)] if device.gpus else []
        self._cards = listing if 0 < len(listing) <= len(device.gpus) else device.cards()
        self._listed = bool(listing)
        self.usage = Usage()

    @contextmanager
    def measuring(self, siblings: set[int]) -> Iterator[None]:
        """Sets `usage`. `siblings` are the pids of our other servers."""
        samples: list[tuple[float | None, float | None, bool]] = []
        finished = threading.Event()

        def sample_until_finished() -> None:
            while not finished.wait(_SAMPLE_EVERY_S):
                samples.append(self._gpu_sample())

        sampler = threading.Thread(target=sample_until_finished, daemon=True)
        since, started = time.time(), time.monotonic()
        energy, foreign_cpu = self._energy(), self._foreign_cpu_seconds()
        if self._cards:
            sampler.start()
        try:
            yield
        finally:
            finished.set()
        seconds = time.monotonic() - started
        foreign_cpu = self._foreign_cpu_seconds() - foreign_cpu
        cpu_busy = foreign_cpu > _FOREIGN_CPU_SHARE * seconds * len(self._device.cpus)
        if self._cards:
            sampler.join()
            samples.append(self._gpu_sample())
        watts = [power for _, power, _ in samples if power]
        joules = (self._energy() or 0) - energy if energy else 0
        if joules <= 0 and watts:  # cards before Volta have no energy counter
            joules = seconds * sum(watts) / len(watts)
        self.usage = Usage(
            ram_mib=self.ram_mib(),
            vram_mib=max((vram for vram, _, _ in samples if vram), default=None),
            power_w=max(watts, default=None),
            energy_j=round(joules, 3) if joules > 0 else None,
            busy=(cpu_busy and seconds > _SHORTEST_JUDGED_S) or self._gpu_shared(since, siblings),
            throttled=any(slowed for _, _, slowed in samples),
        )

    def _gpu_sample(self) -> tuple[float | None, float | None, bool]:
        reasons = (
            reading(pynvml.nvmlDeviceGetCurrentClocksThrottleReasons, c) for c in self._cards
        )
        return (
            _total((self._vram_on(card) for card in self._cards), MIB),
            _total((reading(pynvml.nvmlDeviceGetPowerUsage, card) for card in self._cards), 1000),
            any((mask or 0) & _SLOWDOWN_REASONS for mask in reasons),
        )

    def _vram_on(self, card: Any) -> int | None:
        """Windows lists a process, and keeps its memory from NVML."""
        return sum(self._ours_on(card).values()) or None

    def _ours_on(self, card: Any) -> dict[int, int]:
        """CUDA shows as a compute process, Vulkan as a graphics one, and some as both."""
        listed = [
            *(reading(pynvml.nvmlDeviceGetComputeRunningProcesses, card) or ()),
            *(reading(pynvml.nvmlDeviceGetGraphicsRunningProcesses, card) or ()),
        ]
        return {p.pid: p.usedGpuMemory or 0 for p in listed if p.pid in self.pids}

    def _energy(self) -> float | None:
        counter = pynvml.nvmlDeviceGetTotalEnergyConsumption
        return _total((reading(counter, card) for card in self._cards), 1000)

    def _gpu_shared(self, since: float, siblings: set[int]) -> bool:
        if not self._listed:  # in a container our own pid would look foreign
            return False
        return any(
            use.pid not in self.pids | siblings and use.smUtil > _FOREIGN_GPU_PERCENT
            for card in self._cards
            for use in reading(pynvml.nvmlDeviceGetProcessUtilization, card, int(since * 1e6)) or ()
        )

    @or_else(lambda self: math.nan)  # which is never above a threshold
    def _foreign_cpu_seconds(self) -> float:
        times = psutil.cpu_times(percpu=True)
        ours = [times[cpu] for cpu in self._device.cpus if cpu < len(times)]
        used = sum(t.user + t.system + getattr(t, "nice", 0) + getattr(t, "steal", 0) for t in ours)
        for process in self._processes:
            with suppress(psutil.Error):
                used -= sum(process.cpu_times()[:2])
        return float(used - time.process_time())

    def ram_mib(self) -> float | None:
        return round(self._resident_bytes() / MIB, 1) or None

    @or_else(lambda self: 0)
    def _resident_bytes(self) -> int:
        """Weights and buffers stay mapped between requests, so the end of one shows the peak."""
        resident = 0
        for process in self._processes:
            with suppress(psutil.Error):
                resident += process.memory_info().rss
        return resident
