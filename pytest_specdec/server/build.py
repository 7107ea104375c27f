"""One llama.cpp build: its identity, flags and devices."""

import os
import re
import subprocess
from dataclasses import dataclass
from pathlib import Path

from pytest_specdec.cache import cache_dir, digest, file_sha256
from pytest_specdec.errors import BrokenBuildError
from pytest_specdec.server.help_text import Help

_LIBRARY = re.compile(r"(lib)?(llama|ggml|mtmd)[\w.-]*\.(so[\d.]*|dylib|dll)")
_DEVICE = re.compile(r"^\s+(\w+): (.*?)(?: \((\d+) MiB, (\d+) MiB free\))?$", re.MULTILINE)
_NOT_A_GPU = re.compile(r"^(BLAS|CPU|AMX|RPC)|llvmpipe|SwiftShader")
_SHARES_RAM = re.compile(
    r"^(Metal|MTL)|Apple|(UHD|Iris|HD).* Graphics|Intel\(R\) (Arc\(TM\) )?Graphics"
    r"|Radeon(\(TM\))? (Graphics|\d+[MS])|GB10|Orin|Thor|Tegra"
)


@dataclass(frozen=True)
class Gpu:
    name: str  # as -dev takes it
    description: str
    total_mib: int
    free_mib: int

    @property
    def backend(self) -> str:
        return self.name.rstrip("0123456789")

    @property
    def shares_ram(self) -> bool:
        return bool(_SHARES_RAM.search(f"{self.name} {self.description}"))


def child_environment() -> dict[str, str]:
    """Ours, without the variables and the config.ini that change settings unseen."""
    environment = {k: v for k, v in os.environ.items() if not k.startswith("LLAMA_")}
    nowhere = str(cache_dir() / "no-config")
    return environment | {"XDG_CONFIG_HOME": nowhere, "APPDATA": nowhere}


@dataclass(frozen=True)
class Build:
    name: str  # as the user gave it
    binary: Path
    id: str
    help: Help

    @classmethod
    def inspect(cls, name: str, binary: Path) -> "Build":
        flags = Help(_ask(binary, "--help"))
        if not flags.first("-m", "--model"):
            raise BrokenBuildError(f"{binary} is not llama-server: its --help has no --model.")
        real = binary.resolve()
        folders = [real.parent, real.parent.parent / "lib", real.parent.parent / "lib64"]
        found = (path for folder in folders for path in folder.glob("*"))
        libraries = {p.resolve() for p in found if _LIBRARY.fullmatch(p.name) and p.is_file()}
        hashes = sorted(file_sha256(path) for path in {real, *libraries})
        return cls(name, binary, digest(hashes), flags)

    def gpus(self) -> list[Gpu]:
        """The GPUs to use, with the memory that is free now."""
        if not self.help.first("--list-devices"):
            return []
        listing = _ask(self.binary, "--list-devices").rpartition("Available devices:")[2]
        gpus = [
            Gpu(name, description, int(total or 0), int(free or 0))
            for name, description, total, free in _DEVICE.findall(listing)
            if not _NOT_A_GPU.search(f"{name} {description}")
        ]
        gpus = [gpu for gpu in gpus if not gpu.shares_ram] or gpus
        # A card can be listed under two backends. Its native one is the faster.
        native = [gpu for gpu in gpus if gpu.backend != "Vulkan"] or gpus
        return [gpu for gpu in native if gpu.backend == native[0].backend]


def _ask(binary: Path, flag: str) -> str:
    try:
        done = subprocess.run(
            [binary, flag],
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            encoding="utf-8",
            errors="replace",
            env=child_environment(),
            timeout=120,
        )
    except (OSError, subprocess.TimeoutExpired) as error:
        raise BrokenBuildError(f"Can't run {binary}: {error}. Give another build.") from error
    if done.returncode:
        said = " ".join(done.stdout.strip().splitlines()[-3:])
        raise BrokenBuildError(
            f"`{binary} {flag}` exited with status {done.returncode}: {said} Give another build."
        )
    return done.stdout
