"""The part of the machine that a process measures on."""

import logging
import os
import platform
import socket
import subprocess
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, replace
from functools import cache, wraps
from pathlib import Path
from typing import Any, ParamSpec, Protocol, TypeVar

import psutil
from filelock import FileLock, Timeout

from pytest_specdec.cache import cache_dir, digest
from pytest_specdec.machine import nvidia
from pytest_specdec.records import Hardware

_P = ParamSpec("_P")
_T = TypeVar("_T")
_log = logging.getLogger(__name__)
MIB = 2**20
SYSTEM = Path("/sys/devices")
GRAPHICS = Path("/sys/class/drm")
_LEAST_CORES_PER_WORKER = 4
_GLANCE_S = 0.1
_AMD, _LEAST_CARD_BYTES = "0x1002", 2 * 2**30  # a desktop processor's own graphics have less


def or_else(fallback: Callable[_P, _T]) -> Callable[[Callable[_P, _T]], Callable[_P, _T]]:
    """If the probe fails, `fallback` is called with its arguments."""

    def guard(probe: Callable[_P, _T]) -> Callable[_P, _T]:
        @wraps(probe)
        def guarded(*arguments: _P.args, **named: _P.kwargs) -> _T:
            try:
                return probe(*arguments, **named)
            except Exception as error:  # each system and sandbox refuses in its own way
                _log.debug("%s failed: %r", probe.__name__, error)
                return fallback(*arguments, **named)

        return guarded

    return guard


@dataclass(frozen=True)
class Memory:
    """In bytes: on the device that runs the model, and in the host's RAM beside a GPU."""

    device: float
    host: float = 0


@dataclass(frozen=True)
class Gpu:
    name: str  # as the engine calls it
    description: str
    free_mib: int
    shares_ram: bool = False

    @property
    def backend(self) -> str:
        return self.name.rstrip("0123456789")


class ListsGpus(Protocol):
    def gpus(self) -> list[Gpu]: ...


@dataclass(frozen=True)
class Device:
    gpus: tuple[Gpu, ...]
    cpus: tuple[int, ...]
    threads: int
    pinned: bool = False  # to `cpus`, because other workers have the rest
    every_gpu: tuple[Gpu, ...] = ()  # other workers' too
    split: tuple[float, ...] = ()  # a model's share on each of `gpus`, if the user sets it
    visible: str | None = None  # the server's CUDA_VISIBLE_DEVICES, if it isn't ours

    @classmethod
    def for_worker(
        cls, build: ListsGpus | None, threads: int | None = None, worker: int = 0, workers: int = 1
    ) -> "Device":
        """A GPU or a set of cores for each worker, while they last. Others take turns."""
        gpus, cpus = tuple(build.gpus() if build else ()), _usable_cpus()
        cores = max(1, min(fast_cores(cpus), _cpu_quota() or len(cpus)))
        if gpus and workers > 1:
            share = max(1, cores // min(workers, len(gpus)))
            return cls((gpus[worker % len(gpus)],), cpus, threads or share, every_gpu=gpus)
        sets = min(workers, cores // (threads or _LEAST_CORES_PER_WORKER))
        if sets < 2 or not hasattr(psutil.Process, "cpu_affinity"):
            return cls(gpus, cpus, threads or cores, every_gpu=gpus)
        size, by_core = len(cpus) // sets, sorted(cpus, key=_core_of)
        own = by_core[worker % sets * size :][:size]
        return cls((), tuple(own), threads or cores // sets, pinned=True)

    def restricted_to(self, names: str | None) -> "Device":
        """To the GPUs that the user names, with commas."""
        if names is None:
            return self
        known = {gpu.name: gpu for gpu in self.every_gpu}
        return replace(self, gpus=tuple(known[name] for name in names.split(",") if name in known))

    def split_as(self, weights: Sequence[float]) -> "Device":
        """Each GPU takes its weight's share of a model. One with no weight is not used."""
        used = {gpu: weight for gpu, weight in zip(self.gpus, weights, strict=False) if weight > 0}
        if not used:
            return self
        shares = tuple(weight / sum(used.values()) for weight in used.values())
        return replace(self, gpus=tuple(used), split=shares)

    def hardware(self, build_has_gpu: bool) -> Hardware:
        cpu, features = _cpu()
        present = ["Apple GPU"] if cpu.startswith("Apple") else nvidia.card_names() + _amd_cards()
        return Hardware(
            system=f"{platform.system()} {platform.machine()}",
            cpu=cpu,
            threads=self.threads,
            cpu_features=features,
            gpus=[gpu.description for gpu in self.gpus],
            idle_gpus=[] if build_has_gpu else present,
        )

    def cards(self) -> list[Any]:
        """The NVML handles of these GPUs."""
        cuda = [gpu for gpu in self.every_gpu if gpu.backend == "CUDA"]
        if cuda:
            named = nvidia.cards_named([gpu.description for gpu in cuda], self.visible)
            cards = zip(cuda, named, strict=True)
            return [card for gpu, card in cards if gpu in self.gpus and card is not None]
        is_nvidia = any("NVIDIA" in gpu.description for gpu in self.gpus)
        return nvidia.visible_cards(self.visible) if is_nvidia else []

    def free_bytes(self, build: ListsGpus | None) -> int | None:
        """What models may take, or None if the build doesn't say."""
        if not (build and self.gpus):
            return free_ram()
        now = {gpu.name: gpu.free_mib * MIB for gpu in build.gpus()}
        free = [now.get(gpu.name, 0) for gpu in self.gpus]
        if not all(free):
            return None
        if self.shares_ram:
            return min(*free, free_ram())
        if self.split:  # the card that fills first sets the limit
            return int(min(own / share for own, share in zip(free, self.split, strict=True)))
        return sum(free)

    @property
    def shares_ram(self) -> bool:
        return not self.gpus or any(gpu.shares_ram for gpu in self.gpus)

    def free_memory(self, build: ListsGpus | None) -> Memory | None:
        free = self.free_bytes(build)
        return None if free is None else Memory(free, free_ram())

    def has_idle_cpus(self) -> bool:
        """Whether each thread would have one to itself now. It looks for a moment."""
        busy = psutil.cpu_percent(_GLANCE_S, percpu=True)
        return sum(1 - busy[cpu] / 100 for cpu in self.cpus if cpu < len(busy)) > self.threads - 0.5

    @contextmanager
    def reserved(self, on_wait: Callable[[], None]) -> Iterator[None]:
        """Keep other workers and other runs from timing anything here."""
        parts = [nvidia.card_uuid(card) for card in self.cards()] or [g.name for g in self.gpus]
        folder = cache_dir() / "devices"
        folder.mkdir(parents=True, exist_ok=True)
        with ExitStack() as held:
            for part in sorted(parts or map(str, self.cpus)):
                lock = FileLock(folder / f"{digest([socket.gethostname(), part])}.lock")
                try:
                    held.enter_context(lock.acquire(blocking=False))
                except Timeout:
                    on_wait()
                    held.enter_context(lock)
            yield


def _amd_cards() -> list[str]:
    """As Linux's driver lists them."""
    found = []
    for card in GRAPHICS.glob("renderD*/device"):
        with suppress(OSError, ValueError):
            is_amd = (card / "vendor").read_text("utf-8").strip() == _AMD
            memory = int((card / "mem_info_vram_total").read_text("utf-8"))
            if is_amd and memory >= _LEAST_CARD_BYTES:
                found.append(f"AMD GPU with {memory / 2**30:.0f} GiB")
    return sorted(found)


@or_else(lambda: 0)  # servers then take turns
def free_ram() -> int:
    """A container's limit counts too, which psutil doesn't see."""
    limit = _cgroup("memory.max")
    available = int(psutil.virtual_memory().available)
    return min(available, int(limit[0])) if limit and limit[0].isdigit() else available


def _cpu_quota() -> int | None:
    quota = _cgroup("cpu.max")
    return max(1, int(quota[0]) // int(quota[1])) if quota and quota[0].isdigit() else None


@or_else(lambda name: list[str]())
def _cgroup(name: str) -> list[str]:
    path = Path("/sys/fs/cgroup") / name
    return path.read_text("utf-8").split() if path.is_file() else []


@or_else(lambda: tuple(range(os.cpu_count() or 1)))
def _usable_cpus() -> tuple[int, ...]:
    if hasattr(psutil.Process, "cpu_affinity"):
        return tuple(psutil.Process().cpu_affinity() or ())
    return tuple(range(psutil.cpu_count() or 1))


@or_else(lambda cpus: len(cpus))
def fast_cores(cpus: tuple[int, ...]) -> int:
    """Threads wait for each other, so efficiency cores and hyperthreads would slow them all."""
    if platform.system() == "Darwin":
        return int(_sysctl("hw.perflevel0.physicalcpu") or psutil.cpu_count(logical=False) or 1)
    if not (SYSTEM / "system/cpu/cpu0/topology").is_dir():
        return min(len(cpus), psutil.cpu_count(logical=False) or len(cpus))
    listed, slow = SYSTEM / "cpu_atom/cpus", set[int]()
    for span in listed.read_text("utf-8").strip().split(",") if listed.is_file() else ():
        ends = [int(end) for end in span.split("-") if end]
        slow |= set(range(min(ends), max(ends) + 1) if ends else ())
    return len({_core_of(cpu)[0] for cpu in set(cpus) - slow or cpus})


def _sysctl(name: str) -> str:
    done = subprocess.run(["/usr/sbin/sysctl", "-n", name], capture_output=True, encoding="utf-8")
    return done.stdout.strip()


@or_else(lambda cpu: (cpu, cpu))
def _core_of(cpu: int) -> tuple[int, int]:
    """Sorts hyperthreads of one core together, so that two workers never share it."""
    path = SYSTEM / f"system/cpu/cpu{cpu}/topology/thread_siblings_list"
    first = path.read_text("utf-8").replace("-", ",").split(",")[0] if path.is_file() else cpu
    return int(first), cpu


@cache
@or_else(lambda: (platform.machine(), list[str]()))
def _cpu() -> tuple[str, list[str]]:
    """The processor's name, and its vector instructions as llama.cpp's log names them."""
    from numpy._core._multiarray_umath import __cpu_features__ as has

    name = platform.processor() or platform.machine()
    if platform.system() == "Darwin":
        name = _sysctl("machdep.cpu.brand_string") or name
    elif (info := Path("/proc/cpuinfo")).is_file():
        lines = [
            line for line in info.read_text("utf-8").splitlines() if line.startswith("model name")
        ]
        name = lines[0].partition(":")[2].strip() if lines else name
    known = {"AVX": "AVX", "AVX2": "AVX2", "AVX512F": "AVX512", "ASIMD": "NEON"}
    return name, [ours for theirs, ours in known.items() if has.get(theirs)]
