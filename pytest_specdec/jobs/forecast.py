"""What a run will download and roughly how long it will take, before it starts."""

import shutil
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

from pytest_specdec.cache import cache_dir
from pytest_specdec.jobs.inputs import Inputs, model_refs
from pytest_specdec.measure.progress import duration
from pytest_specdec.server.build import Build
from pytest_specdec.suite import Cell
from pytest_specdec.suite.cells import ModelRef
from pytest_specdec.suite.schema import is_safetensors_repo

# Decoding reads the weights once for each token. The study's card did so at 270 GB/s.
_GPU_BYTES_PER_S = 270e9
_CPU_BYTES_PER_S_PER_THREAD = 1.5e9
_CPU_BYTES_PER_S_MOST = 30e9
_CONVERSION_ROOM = 3  # the download, its F16 and the quants


@dataclass(frozen=True, kw_only=True)
class Forecast:
    cells: int
    requests: int
    download_bytes: int
    unknown_sizes: int
    disk_bytes: int
    free_disk_bytes: int
    seconds: float | None

    @property
    def disk_problem(self) -> str | None:
        if self.disk_bytes <= self.free_disk_bytes:
            return None
        return (
            f"The models need about {self.disk_bytes / 1e9:.1f} GB of disk, and "
            f"{self.free_disk_bytes / 1e9:.1f} GB is free."
        )

    @property
    def download(self) -> str:
        parts = [f"{self.download_bytes / 1e9:.1f} GB"] * bool(self.download_bytes)
        parts += [f"{self.unknown_sizes} files of unknown size"] * bool(self.unknown_sizes)
        return f"{self.cells} cells, {' and '.join(parts) or 'nothing'} to download"

    def __str__(self) -> str:
        time = f"roughly {duration(self.seconds)}" if self.seconds else "time unknown"
        return f"{self.download}; up to {self.requests:,} requests, {time} if none is stored"


def forecast(inputs: Inputs, cells: Sequence[Cell], build: Build) -> Forecast:
    """`cells` are those that the build can run."""
    runs = [setup for setup, _ in dict.fromkeys((cell.setup, cell.speculation) for cell in cells)]
    counts = {setup: len(inputs.prompts(setup).prompts) for setup in set(runs)}
    refs = dict.fromkeys(ref for cell in cells for ref in model_refs(cell))
    missing = [ref for ref in refs if inputs.on_disk(ref) is None]
    with ThreadPoolExecutor(8) as threads:
        found = threads.map(lambda ref: inputs.source(ref).downloads(), missing)
        downloads = dict(zip(missing, found, strict=True))
    files = {name: size for own in downloads.values() for name, size in own.items()}
    converted = {
        name for ref in missing if is_safetensors_repo(ref.model) for name in downloads[ref]
    }

    def size(ref: ModelRef) -> float:
        if model := inputs.on_disk(ref):
            return model.bytes
        return inputs.source(ref).expected_bytes(downloads[ref])

    read = [counts[setup] * setup.decoding.max_tokens * size(setup.model) for setup in runs]
    device = inputs.device(build)
    on_cpu = min(_CPU_BYTES_PER_S_PER_THREAD * device.threads, _CPU_BYTES_PER_S_MOST)
    room = {name: _CONVERSION_ROOM if name in converted else 1 for name in files}
    return Forecast(
        cells=len(cells),
        requests=sum(counts[setup] for setup in runs),
        download_bytes=sum(filter(None, files.values())),
        unknown_sizes=sum(size is None for size in files.values()),
        disk_bytes=sum((size or 0) * room[name] for name, size in files.items()),
        free_disk_bytes=shutil.disk_usage(cache_dir()).free,
        seconds=sum(read) / (_GPU_BYTES_PER_S if device.gpus else on_cpu) if all(read) else None,
    )
