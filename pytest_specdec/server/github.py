"""Install one of llama.cpp's official releases."""

import os
import platform
import re
import tarfile
import zipfile
from pathlib import Path
from typing import Any

import httpx

from pytest_specdec.cache import cache_dir, cached, download
from pytest_specdec.errors import BuildError
from pytest_specdec.server.nvidia import cuda_version

_ARCHIVE = r"\.(tar\.gz|zip)"


def name(number: int) -> str:
    return f"github:b{number}"


def latest() -> int:
    """Not /releases/latest: that can be a version tag without binaries."""
    for release in _get("releases?per_page=20"):
        tag = re.fullmatch(r"b(\d+)", release["tag_name"])
        if tag and _for_this_machine(release):
            return int(tag[1])
    raise BuildError(
        "No recent llama.cpp release has a build for this machine. Name one: github:bN."
    )


def install(number: int) -> Path:
    def make(folder: Path) -> None:
        release = _get(f"releases/tags/b{number}")
        assets = _for_this_machine(release)
        if not assets:
            raise BuildError(
                f"Release b{number} has no build for {platform.system()} {platform.machine()}. "
                "Try another number, or conda:N."
            )
        folder.mkdir()
        for asset in assets:
            _fetch(asset, folder)

    kind = "gpu" if _has_gpu() else "cpu"
    return cached(cache_dir() / "builds" / f"github-b{number}-{kind}", make)


def choose_assets(
    names: list[str], system: str, machine: str, cuda: tuple[int, int] | None, gpu: bool
) -> list[str]:
    """The archive that fits, and its CUDA runtime if it has one."""
    arch = {"x86_64": "x64", "amd64": "x64", "aarch64": "arm64"}.get(
        machine.lower(), machine.lower()
    )
    os_name = {"Linux": "ubuntu", "Darwin": "macos", "Windows": "win"}.get(system, system)
    # A CUDA build runs on any driver of its major version or later.
    majors = range(cuda[0], 10, -1) if cuda else ()
    backends = [rf"-cuda-{major}\.\d+" for major in majors] + ["-vulkan"] * gpu + ["-cpu", ""]
    for backend in backends:
        pattern = re.compile(rf"llama-b\d+-(bin-{os_name}{backend}-{arch}){_ARCHIVE}")
        for match in filter(None, map(pattern.fullmatch, names)):
            runtime = re.compile(rf"cudart-llama-(b\d+-)?{re.escape(match[1])}{_ARCHIVE}")
            return [match[0], *filter(runtime.fullmatch, names)]
    return []


def _has_gpu() -> bool:
    return bool(cuda_version()) or any(Path("/dev/dri").glob("renderD*")) or os.name == "nt"


def _for_this_machine(release: dict[str, Any]) -> list[dict[str, Any]]:
    assets = {asset["name"]: asset for asset in release["assets"]}
    machine = platform.system(), platform.machine(), cuda_version(), _has_gpu()
    return [assets[chosen] for chosen in choose_assets(list(assets), *machine)]


def _get(path: str) -> Any:
    api = os.environ.get("SPECDEC_GITHUB_API")
    # The token is for GitHub, never for a mirror.
    token = None if api else os.environ.get("GITHUB_TOKEN")
    url = f"{api or 'https://api.github.com'}/repos/ggml-org/llama.cpp/{path}"
    headers = {"Authorization": f"Bearer {token}"} if token else {}
    try:
        response = httpx.get(url, headers=headers, follow_redirects=True, timeout=30)
        if response.status_code == httpx.codes.NOT_FOUND:
            raise BuildError(f"llama.cpp has no release {path.rpartition('/')[2]}. Try the next.")
        return response.raise_for_status().json()
    except (httpx.HTTPError, ValueError) as error:
        raise BuildError(
            f"Can't read {url}: {str(error).partition(chr(10))[0]}. Check the network; "
            "GITHUB_TOKEN lifts the rate limit."
        ) from error


def _fetch(asset: dict[str, Any], folder: Path) -> None:
    archive = folder / asset["name"]
    try:
        sha256 = download(asset["browser_download_url"], archive)
        if asset.get("digest") not in (None, f"sha256:{sha256}"):
            raise BuildError(f"{archive.name} doesn't have its published hash. Try again.")
        _unpack(archive, folder)
    except (httpx.HTTPError, tarfile.TarError, zipfile.BadZipFile, EOFError) as error:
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
