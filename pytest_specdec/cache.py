"""Downloads and their caches: ours, and Hugging Face's. An entry appears whole or not at all."""

import hashlib
import json
import os
import shutil
import sys
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import httpx
import platformdirs
from filelock import FileLock
from rich.console import Console
from rich.progress import DownloadColumn, Progress

from pytest_specdec.errors import ModelError, SpecdecError

_SLOW_TO_HASH_BYTES = 2e9


@dataclass(frozen=True)
class Download:
    bytes: int | None
    room: dict[Path, float]  # folder -> what it will take there


def cache_dir() -> Path:
    return Path(os.environ.get("SPECDEC_CACHE") or platformdirs.user_cache_dir("pytest-specdec"))


def digest(value: object) -> str:
    """A short, stable name for any JSON value."""
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:16]


def cached(path: Path, make: Callable[[Path], object]) -> Path:
    """Return `path`, a file or folder, first having `make` write it under another name."""
    if path.exists():
        return path
    partial = path.with_name(path.name + ".partial")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(path.with_name(path.name + ".lock")):
            if not path.exists():
                _remove(partial)
                try:
                    make(partial)
                    partial.replace(path)
                finally:
                    _remove(partial)
    except OSError as error:
        raise SpecdecError(
            f"Can't write {path}: {error.strerror or error}. "
            "Free some space, or set SPECDEC_CACHE to another folder."
        ) from error
    return path


def _remove(path: Path) -> None:
    if path.is_dir():
        shutil.rmtree(path)
    path.unlink(missing_ok=True)


def progress_bar() -> Progress:
    """A bar over bytes, on standard error."""
    columns = (*Progress.get_default_columns(), DownloadColumn())
    console = Console(file=sys.stderr, markup=False)
    return Progress(*columns, console=console, redirect_stdout=False, redirect_stderr=False)


def download(url: str, destination: Path) -> str:
    """Save `url` and return its SHA-256. Raises httpx.HTTPError."""
    sha256 = hashlib.sha256()
    with (
        httpx.stream("GET", url, follow_redirects=True, timeout=60) as response,
        destination.open("wb") as file,
    ):
        response.raise_for_status()
        size = int(response.headers.get("content-length", 0)) or None
        with progress_bar() as bar:
            task = bar.add_task(url.rsplit("/", 1)[-1], total=size)
            for chunk in response.iter_bytes():
                file.write(chunk)
                sha256.update(chunk)
                bar.update(task, completed=response.num_bytes_downloaded)
    return sha256.hexdigest()


def file_sha256(path: Path) -> str:
    """Hash a file once for as long as its place, size and times stay the same."""
    stat = path.stat()
    identity = [str(path.resolve()), stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns]

    def write_hash(note: Path) -> None:
        if stat.st_size > _SLOW_TO_HASH_BYTES:
            print(f"specdec: hashing {path.name!r}, which is done once", file=sys.stderr)
        with path.open("rb") as file:
            note.write_text(hashlib.file_digest(file, "sha256").hexdigest(), "utf-8")

    return cached(cache_dir() / "hashes" / digest(identity), write_hash).read_text("utf-8")


class NoSuchFileError(ModelError):
    """The repository exists, and has no such file."""


def cached_hub_file(repo: str, name: str) -> Path | None:
    from huggingface_hub import try_to_load_from_cache

    try:
        found = try_to_load_from_cache(repo, name)
    except ValueError:  # a malformed name, which the download reports
        return None
    return Path(found) if isinstance(found, str) else None


def hub_file(repo: str, name: str) -> Path:
    from huggingface_hub import errors, hf_hub_download

    try:
        return cached_hub_file(repo, name) or Path(hf_hub_download(repo, name))
    except Exception as error:  # the hub client has no base class for its errors
        cause = str(error).strip().partition("\n")[0]
        kind = NoSuchFileError if isinstance(error, errors.RemoteEntryNotFoundError) else ModelError
        raise kind(
            f"Can't download {name} from {repo}: {cause} Check the name, the network and the "
            "free disk space. A gated model needs HF_TOKEN."
        ) from error


def hub_file_size(repo: str, name: str) -> int | None:
    from huggingface_hub import get_hf_file_metadata, hf_hub_url

    try:
        return get_hf_file_metadata(hf_hub_url(repo, name)).size
    except Exception:  # only an estimate is lost; the download reports the cause
        return None


def hub_folder() -> Path:
    from huggingface_hub import constants

    return Path(constants.HF_HUB_CACHE)
