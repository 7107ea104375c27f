"""The part of the machine that a process measures on."""

import platform
import socket
import subprocess
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path
from typing import Any

import psutil
from filelock import FileLock, Timeout

from pytest_specdec.cache import cache_dir, digest
from pytest_specdec.records import Hardware
from pytest_specdec.server import nvidia
from pytest_specdec.server.build import Build, Gpu

MIB = 2**20
_LEAST_CORES_PER_WORKER = 4


@dataclass(frozen=True)
class Device:
    gpus: tuple[Gpu, ...]
    cpus: tuple[int, ...]
    threads: int
    pinned: bool = False  # to `cpus`, because other workers have the rest

    @classmethod
    def for_worker(
        cls, build: Build, threads: int | None = None, worker: int = 0, workers: int = 1
    ) -> "Device":
        """A GPU or a set of cores for each worker, while they last. Others take turns."""
        gpus, cpus = tuple(build.gpus()), _usable_cpus()
        per_core = max(1, (psutil.cpu_count() or 1) // (psutil.cpu_count(logical=False) or 1))
        cores = max(1, min(len(cpus) // per_core, _cpu_quota() or len(cpus)))
        if gpus and workers > 1:
            share = max(1, cores // min(workers, len(gpus)))
            return cls((gpus[worker % len(gpus)],), cpus, threads or share)
        sets = min(workers, cores // (threads or _LEAST_CORES_PER_WORKER))
        if sets < 2 or not hasattr(psutil.Process, "cpu_affinity"):
            return cls(gpus, cpus, threads or cores)
        size, by_core = len(cpus) // sets, sorted(cpus, key=_core_of)
        own = by_core[worker % sets * size :][:size]
        return cls((), tuple(own), threads or cores // sets, pinned=True)

    def restricted_by(self, args: Sequence[str]) -> "Device":
        """Follow a -dev among the user's own arguments."""
        named = [args[i + 1] for i, word in enumerate(args[:-1]) if word in ("-dev", "--device")]
        if not named:
            return self
        return replace(self, gpus=tuple(g for g in self.gpus if g.name in named[-1].split(",")))

    def hardware(self, build_has_gpu: bool) -> Hardware:
        cpu, features = _cpu()
        present = nvidia.card_names() or ["Apple GPU"] * cpu.startswith("Apple")
        return Hardware(
            system=f"{platform.system()} {platform.machine()}",
            cpu=cpu,
            threads=self.threads,
            cpu_features=features,
            gpus=[gpu.description for gpu in self.gpus],
            idle_gpus=[] if build_has_gpu else present,
        )

    def cards(self) -> list[Any]:
        """The NVML handles of these GPUs, going by their order."""
        visible = nvidia.visible_cards()
        cuda = [
            int(gpu.name.removeprefix("CUDA") or 0) for gpu in self.gpus if gpu.backend == "CUDA"
        ]
        if cuda:
            return [visible[index] for index in cuda if index < len(visible)]
        return visible if any("NVIDIA" in gpu.description for gpu in self.gpus) else []

    def free_bytes(self, build: Build) -> int | None:
        """What models may take, or None if the build doesn't say."""
        if not self.gpus:
            return free_ram()
        names = {gpu.name for gpu in self.gpus}
        free = [gpu.free_mib * MIB for gpu in build.gpus() if gpu.name in names]
        if not free or not all(free):
            return None
        unified = any(gpu.shares_ram for gpu in self.gpus)
        return min(*free, free_ram()) if unified else sum(free)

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


def free_ram() -> int:
    """A container's limit counts too, which psutil doesn't see."""
    limit = _cgroup("memory.max")
    available = int(psutil.virtual_memory().available)
    return min(available, int(limit[0])) if limit and limit[0].isdigit() else available


def _cpu_quota() -> int | None:
    quota = _cgroup("cpu.max")
    return max(1, int(quota[0]) // int(quota[1])) if quota and quota[0].isdigit() else None


def _cgroup(name: str) -> list[str]:
    path = Path("/sys/fs/cgroup") / name
    return path.read_text().split() if path.is_file() else []


def _usable_cpus() -> tuple[int, ...]:
    if hasattr(psutil.Process, "cpu_affinity"):
        return tuple(psutil.Process().cpu_affinity() or ())
    return tuple(range(psutil.cpu_count() or 1))


def _core_of(cpu: int) -> tuple[int, int]:
    """Sorts hyperthreads of one core together, so that two workers never share it."""
    path = Path(f"/sys/devices/system/cpu/cpu{cpu}/topology/thread_siblings_list")
    first = path.read_text().replace("-", ",").split(",")[0] if path.is_file() else cpu
    return int(first), cpu


@cache
def _cpu() -> tuple[str, list[str]]:
    """The processor's name, and its vector instructions as llama.cpp's log names them."""
    from numpy._core._multiarray_umath import __cpu_features__ as has

    name = platform.processor() or platform.machine()
    if platform.system() == "Darwin":
        command = ["/usr/sbin/sysctl", "-n", "machdep.cpu.brand_string"]
        name = subprocess.run(command, capture_output=True, text=True).stdout.strip() or name
    elif (info := Path("/proc/cpuinfo")).is_file():
        lines = [line for line in info.read_text().splitlines() if line.startswith("model name")]
        name = lines[0].partition(":")[2].strip() if lines else name
    known = {"AVX": "AVX", "AVX2": "AVX2", "AVX512F": "AVX512", "ASIMD": "NEON"}
    return name, [ours for theirs, ours in known.items() if has.get(theirs)]
