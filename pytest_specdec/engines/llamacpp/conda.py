"""Install llama.cpp from conda-forge, without conda."""

import asyncio
import platform
import sys
from pathlib import Path
from typing import Any

from pytest_specdec.cache import cache_dir, cached
from pytest_specdec.errors import BuildError, UnreachableError, remedy
from pytest_specdec.machine.nvidia import cuda_version

_CHANNELS = ["conda-forge"]


def name(version: int) -> str:
    return f"conda:{version}"


def variants() -> list[str]:
    """Build strings, best first. "cpu" includes Metal on Apple silicon, and Vulkan off the Mac."""
    if platform.system() == "Darwin":
        return ["mps", "metal", "cpu"] if platform.machine() == "arm64" else ["cpu"]
    return ["cuda", "vulkan", "cpu"] if cuda_version() else ["cpu", "vulkan"]


def latest() -> int:
    record = next(record for record in _solve("*") if record.name.normalized == "llama.cpp")
    return int(str(record.version))


def versions() -> list[int]:
    import rattler

    query = rattler.Gateway(cache_dir() / "conda").query(
        _CHANNELS, [rattler.Subdir.current()], ["llama.cpp"], recursive=False
    )
    try:
        found = {str(record.version) for records in asyncio.run(query) for record in records}
    except Exception as error:  # rattler's errors share no base class
        problem = f"Can't list conda-forge's builds: {error}. Check the network."
        raise UnreachableError(problem) from error
    return sorted(int(version) for version in found if version.isdigit())


def place(version: int) -> Path:
    return cache_dir() / "builds" / f"conda-{version}-{variants()[0]}"


def install(version: int) -> Path:
    import rattler

    prefix = place(version)

    def make(partial: Path) -> None:
        records = _solve(f"=={version}")
        print(f"Installing llama.cpp {version} from conda-forge", file=sys.stderr)
        job = rattler.install(
            records, partial, cache_dir() / "conda" / "pkgs", alternative_target_prefix=prefix
        )
        try:
            asyncio.run(job)
        except Exception as error:
            raise UnreachableError(
                f"Can't install llama.cpp {version}: {error}. Check the network and the disk."
            ) from error

    return cached(prefix, make)


def _solve(version: str) -> list[Any]:
    import rattler
    from rattler.exceptions import SolverError

    gateway = rattler.Gateway(cache_dir() / "conda")
    machine = rattler.VirtualPackage.detect()
    for variant in variants():
        specs = [f"llama.cpp {version} {variant}*"]
        try:
            return asyncio.run(rattler.solve(_CHANNELS, specs, gateway, virtual_packages=machine))
        except SolverError:
            continue
        except Exception as error:
            raise UnreachableError(
                f"Can't reach conda-forge: {error}. Check the network, or give a build of your "
                f"own{remedy(' with --server')}."
            ) from error
    newest = ", ".join(map(str, versions()[-8:]))
    raise BuildError(
        f"conda-forge has no llama.cpp {version.lstrip('=')} for this machine. It has: {newest}."
    )
