"""Install one of llama.cpp's official releases."""

import os
import platform
import re
import shutil
import tarfile
import zipfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import httpx

from pytest_specdec.cache import cache_dir, cached, download
from pytest_specdec.errors import BuildError, UnreachableError
from pytest_specdec.machine.nvidia import compute_capability, cuda_version

_ARCHIVE = r"\.(tar\.gz|zip)"
_CUDA = re.compile(r"-cuda-(\d+)\.(\d+)")
_TIMEOUT = httpx.Timeout(8, connect=4)  # so that a machine without GitHub soon moves on
_OLDEST_CARD = {11: (5, 0), 12: (5, 0)}  # for CUDA 13 and later it is 7.5


def name(number: int) -> str:
    return f"github:b{number}"


def place(number: int) -> Path:
    return cache_dir() / "builds" / f"github-b{number}-{'gpu' if _has_gpu() else 'cpu'}"


def latest() -> int:
    """Not /releases/latest: that can be a version tag without binaries."""
    for release in _get("releases?per_page=20"):
        tag = re.fullmatch(r"b(\d+)", release["tag_name"])
        if tag and _for_this_machine(release):
            return int(tag[1])
    raise BuildError(
        "No recent llama.cpp release has a build for this machine. Name one: github:bN."
    )


def build_of(version: str) -> int:
    """A stable release, such as v0.3.0, only names the build that it is."""
    assets = _get(f"releases/tags/{version}")["assets"]
    for url in (own["browser_download_url"] for own in assets if own["name"] == "nightly-tag.txt"):
        try:
            tag = httpx.get(url, follow_redirects=True, timeout=_TIMEOUT).raise_for_status().text
        except httpx.HTTPError as error:
            raise UnreachableError(f"Can't fetch {url}: {error}. Check the network.") from error
        if number := re.fullmatch(r"b(\d{1,9})", tag.strip()):
            return int(number[1])
    raise BuildError(f"Release {version} doesn't say which build it is. Name one: github:bN.")


def install(number: int, finds_a_gpu: Callable[[Path], bool] = lambda _: True) -> Path:
    """A GPU build that finds no GPU here gives way to the next best."""

    def make(folder: Path) -> None:
        candidates = _for_this_machine(_get(f"releases/tags/b{number}"))
        if not candidates:
            raise BuildError(
                f"Release b{number} has no build for {platform.system()} {platform.machine()}. "
                "Try another number, or conda:N."
            )
        for assets in candidates:
            shutil.rmtree(folder, ignore_errors=True)
            _fetch(assets[0], folder)
            for runtime in assets[1:]:
                _add_runtime(runtime, folder)
            if assets is candidates[-1] or finds_a_gpu(folder):
                return

    return cached(place(number), make)


def _add_runtime(asset: dict[str, Any], folder: Path) -> None:
    """Move the CUDA libraries beside the program, which is the only place where it looks."""
    home = next((path.parent for path in folder.rglob("llama-server*")), folder)
    _fetch(asset, folder / "runtime")
    for path in [path for path in (folder / "runtime").rglob("*") if not path.is_dir()]:
        path.replace(home / path.name)


def choose_assets(
    names: list[str],
    system: str,
    machine: str,
    cuda: tuple[int, int] | None,
    gpu: bool,
    card: tuple[int, int] | None = None,
) -> list[str]:
    """The archive that fits, and its CUDA runtime if it has one. `card` is a compute capability."""
    machine = machine.lower()
    arch = {"x86_64": "x64", "amd64": "x64", "aarch64": "arm64"}.get(machine, machine)
    os_name = {"Linux": "ubuntu", "Darwin": "macos", "Windows": "win"}.get(system, system)
    offered = {(int(major), int(minor)) for major, minor in _CUDA.findall(" ".join(names))}
    # Most cards run a build's PTX, which a driver refuses from any toolkit newer than itself.
    backends = [
        rf"-cuda-{major}\.{minor}"
        for major, minor in sorted(offered, reverse=True)
        if cuda and (major, minor) <= cuda
        if not card or card >= _OLDEST_CARD.get(major, (7, 5))
    ]
    backends += ["-vulkan", "-cpu", ""] if gpu else ["-cpu", ""]
    for backend in backends:
        pattern = re.compile(rf"llama-b\d+-(bin-{os_name}{backend}-{arch}){_ARCHIVE}")
        for match in filter(None, map(pattern.fullmatch, names)):
            runtime = re.compile(rf"cudart-llama-(b\d+-)?{re.escape(match[1])}{_ARCHIVE}")
            return [match[0], *filter(runtime.fullmatch, names)]
    return []


def _has_gpu() -> bool:
    return bool(cuda_version()) or any(Path("/dev/dri").glob("renderD*")) or os.name == "nt"


def _for_this_machine(release: dict[str, Any]) -> list[list[dict[str, Any]]]:
    """The archives of each build that could run here, the best first."""
    assets, candidates = {asset["name"]: asset for asset in release["assets"]}, []
    machine = platform.system(), platform.machine(), cuda_version(), _has_gpu()
    while chosen := choose_assets(list(assets), *machine, compute_capability()):
        candidates.append([assets.pop(archive) for archive in chosen])
    return candidates


def _get(path: str) -> Any:
    api = os.environ.get("SPECDEC_GITHUB_API")
    # The token is for GitHub, never for a mirror.
    token = None if api else os.environ.get("GITHUB_TOKEN")
    url = f"{api or 'https://api.github.com'}/repos/ggml-org/llama.cpp/{path}"
    headers = {"Authorization": f"Bearer {token}"} if token else {}
    try:
        response = httpx.get(url, headers=headers, follow_redirects=True, timeout=_TIMEOUT)
        if response.status_code == httpx.codes.NOT_FOUND:
            raise BuildError(f"llama.cpp has no release {path.rpartition('/')[2]}. Try the next.")
        return response.raise_for_status().json()
    except (httpx.HTTPError, ValueError) as error:
        raise UnreachableError(
            f"Can't read {url}: {str(error).partition(chr(10))[0]}. Check the network; "
            "GITHUB_TOKEN lifts the rate limit."
        ) from error


def _fetch(asset: dict[str, Any], folder: Path) -> None:
    folder.mkdir()
    archive = folder / asset["name"]
    try:
        sha256 = download(asset["browser_download_url"], archive)
        if asset.get("digest") not in (None, f"sha256:{sha256}"):
            raise BuildError(f"{archive.name} doesn't have its published hash. Try again.")
        _unpack(archive, folder)
    except httpx.HTTPError as error:
        raise UnreachableError(
            f"Can't fetch {archive.name}: {error}. Check the network."
        ) from error
    except (tarfile.TarError, zipfile.BadZipFile, EOFError) as error:
        raise BuildError(f"Can't install {archive.name}: {error}. Try another build.") from error
    archive.unlink()


def _unpack(archive: Path, folder: Path) -> None:
    """Neither call writes outside `folder`."""
    if archive.suffix != ".zip":
        with tarfile.open(archive) as tar:
            tar.extractall(folder, filter="data")
        return
    with zipfile.ZipFile(archive) as zipped:
        for member in zipped.infolist():
            Path(zipped.extract(member, folder)).chmod(0o755)  # zipfile drops the modes
