"""From a --specdec-server value to a build."""

import re
import shutil
from collections.abc import Callable, Sequence
from pathlib import Path

from pytest_specdec.cache import cache_dir, cached
from pytest_specdec.engines.llamacpp import conda, github
from pytest_specdec.engines.llamacpp.build import Build
from pytest_specdec.errors import BuildError, SuiteError, remedy
from pytest_specdec.shell import program_at

_SUBFOLDERS = ("", "bin", "build/bin", "Library/bin", "build/bin/Release")
_NUMBERED = re.compile(r"(conda|github):b?(\d{1,9})")
_SOURCES = {"conda": conda, "github": github}


def find_build(spec: str, folder: Path) -> Build:
    """A relative path starts from `folder`."""
    spec = _by_number(spec)
    source, _, version = spec.partition(":")
    if source not in _SOURCES:
        return _build_at(spec, folder / Path(spec).expanduser())
    if not (_NUMBERED.fullmatch(spec) or version == "latest"):
        raise BuildError(f"{spec} names no build. Write {source}:b9222 or {source}:latest.")
    installer = _SOURCES[source]
    number = installer.latest() if version == "latest" else int(version.lstrip("b"))
    if source == "github":
        return _build_at(github.name(number), github.install(number, _finds_a_gpu))
    return _build_at(conda.name(number), conda.install(number))


def _by_number(spec: str) -> str:
    stable = re.fullmatch(r"github:(v\d+(\.\d+)+)", spec)
    return github.name(github.build_of(stable[1])) if stable else spec


def default_build(earlier: Sequence[str], say: Callable[[str], None]) -> Build:
    """PATH; the build of the project's `earlier` results; the official release; conda-forge."""
    if on_path := shutil.which("llama-server"):
        return Build.inspect(on_path, Path(on_path).absolute())
    for match in filter(None, map(_NUMBERED.fullmatch, earlier)):
        if _SOURCES[match[1]].place(int(match[2])).exists():
            say(f"specdec: using {match[0]}, since this project has results from it")
            return find_build(match[0], cache_dir())
    try:
        build = find_build(github.name(_default_version("github")), cache_dir())
    except BuildError as error:
        spec = conda.name(_default_version("conda"))
        say(
            f"specdec: using {spec}, from conda-forge, since the official release can't be had "
            f"({str(error).partition('. ')[0]}). conda-forge's builds are older, and on x86 CPUs "
            f"drafting rarely pays on them. Give a better one{remedy(' with --server')}."
        )
        return find_build(spec, cache_dir())
    say(
        f"specdec: using {build.name}, llama.cpp's official release for this machine. Speedups "
        f"depend on the build{remedy(': to measure another, give --server')}."
    )
    return build


def _default_version(source: str) -> int:
    """The newest on first use, and the same from then on, so that results stay comparable."""
    name = f"conda-default-{conda.variants()[0]}" if source == "conda" else "github-default"
    newest = _SOURCES[source].latest
    note = cached(cache_dir() / "builds" / name, lambda new: new.write_text(str(newest()), "utf-8"))
    return int(note.read_text("utf-8"))


def numbered_builds(good: str, bad: str) -> list[str]:
    """Every named build from one end to the other."""
    first, last = (_NUMBERED.fullmatch(_by_number(end)) for end in (good, bad))
    if not (first and last and first[1] == last[1]):
        raise SuiteError(
            "Give two numbered builds of one source (conda:7126 conda:9222), or list every "
            "build from the good one to the bad one."
        )
    low, high = int(first[2]), int(last[2])
    if not low < high <= low + 100_000:
        raise SuiteError(f"The good build, {good}, must be older than the bad one, {bad}.")
    if first[1] == "github":
        return [github.name(number) for number in range(low, high + 1)]
    return [good, *(conda.name(number) for number in conda.versions() if low < number < high), bad]


def _build_at(name: str, place: Path) -> Build:
    binary = _program_in(place, "llama-server") if place.is_dir() else program_at(place)
    if binary is None and " -" in name:  # its flags may hold a key
        raise BuildError("A build is a program or its folder. A whole command needs {port} in it.")
    if binary is None:
        raise BuildError(
            f"No llama-server at {place}. Give the program or its folder, conda:9222 or "
            "github:b9222."
        )
    return Build.inspect(name, binary.absolute())


def _finds_a_gpu(place: Path) -> bool:
    try:
        return bool(_build_at("", place).gpus())
    except BuildError:
        return False


def find_quantizer(build: Build) -> Path:
    if beside := _program_in(build.binary.resolve().parent, "llama-quantize"):
        return beside
    if on_path := shutil.which("llama-quantize"):
        return Path(on_path)
    if installed := _program_in(conda.install(_default_version("conda")), "llama-quantize"):
        return installed
    raise BuildError("No llama-quantize was found. Put one on PATH, or name a GGUF in the suite.")


def _program_in(folder: Path, name: str) -> Path | None:
    folders = [*(folder / sub for sub in _SUBFOLDERS), *folder.glob("llama-*")]
    return next(filter(None, (program_at(place / name) for place in folders)), None)
