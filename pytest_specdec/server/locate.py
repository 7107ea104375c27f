"""From a --specdec-server value to a build."""

import os
import re
import shutil
from pathlib import Path

from pytest_specdec.errors import BuildError
from pytest_specdec.server import conda, github
from pytest_specdec.server.build import Build

_SUBFOLDERS = ("", "bin", "build/bin", "Library/bin", "build/bin/Release")


def find_build(spec: str | None, folder: Path) -> Build:
    """Without a spec: PATH, then conda-forge. A relative path starts from `folder`."""
    if spec is None:
        if on_path := shutil.which("llama-server"):
            return Build.inspect(on_path, Path(on_path).absolute())
        spec = f"conda:{conda.default_version()}"
    source, _, version = spec.partition(":")
    if source in ("conda", "github"):
        if not re.fullmatch(r"b?\d+|latest", version):
            raise BuildError(f"{spec} names no build. Write {source}:b9222 or {source}:latest.")
        installer = conda if source == "conda" else github
        number = installer.latest() if version == "latest" else int(version.lstrip("b"))
        spec, place = installer.name(number), installer.install(number)
    else:
        place = folder / Path(spec).expanduser()
    binary = place if place.is_file() else _program_in(place, "llama-server")
    if binary is None:
        raise BuildError(
            f"No llama-server at {place}. Give the program or its folder, conda:9222 or "
            "github:b9222."
        )
    return Build.inspect(spec, binary.absolute())


def find_quantizer(build: Build) -> Path:
    if beside := _program_in(build.binary.resolve().parent, "llama-quantize"):
        return beside
    if on_path := shutil.which("llama-quantize"):
        return Path(on_path)
    if installed := _program_in(conda.install(conda.default_version()), "llama-quantize"):
        return installed
    raise BuildError("No llama-quantize was found. Put one on PATH, or name a GGUF in the suite.")


def _program_in(folder: Path, name: str) -> Path | None:
    name += ".exe" if os.name == "nt" else ""
    places = [*(folder / sub / name for sub in _SUBFOLDERS), *folder.glob(f"llama-*/{name}")]
    return next((path for path in places if path.is_file()), None)
