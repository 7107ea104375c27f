"""The few file operations that a store needs, so that a remote worker can ask for them."""

import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Protocol

from filelock import FileLock, Timeout

from pytest_specdec.errors import StoreError, remedy
from pytest_specdec.store import privacy


class Files(Protocol):
    def read(self, name: str) -> bytes:
        """Empty if there is no such file."""

    def write(self, name: str, data: bytes) -> None:
        """Replace the file, all at once."""

    def append(self, name: str, data: bytes) -> None:
        """Add lines, starting a new one if the last was torn."""

    def names(self, folder: str) -> list[str]: ...

    def remove(self, name: str) -> None: ...


class LocalFiles:
    def __init__(self, root: Path, private: bool = True) -> None:
        """What isn't `private` is the user's to commit."""
        self.root, self._is_private = root, private
        self._opener = privacy.opener if private else None
        self._prepared: set[Path] = set()

    def read(self, name: str) -> bytes:
        with self._at(name) as path:
            return path.read_bytes() if path.exists() else b""

    def write(self, name: str, data: bytes) -> None:
        with self._at(name) as path:
            self._prepare(path)
            partial = path.with_name(f".{path.name}.partial")
            with open(partial, "wb", opener=self._opener) as file:
                file.write(data)
            partial.replace(path)

    def append(self, name: str, data: bytes) -> None:
        with self._at(name) as path:
            self._prepare(path)
            with open(path, "a+b", opener=self._opener) as file:
                if size := file.tell():
                    file.seek(size - 1)
                    data = data if file.read(1) == b"\n" else b"\n" + data
                file.write(data)

    def names(self, folder: str) -> list[str]:
        with self._at(folder) as path:
            return sorted(p.name for p in path.glob("*") if not p.name.startswith("."))

    def remove(self, name: str) -> None:
        with self._at(name) as path:
            path.unlink(missing_ok=True)

    @contextmanager
    def locked(self) -> Iterator[None]:
        """Held by the one run that may write here. The system frees it when that run dies."""
        with self._at(".lock") as path:
            made = [folder for folder in path.parents if not folder.exists()]
            if theirs := privacy.file_of_the_users(self.root):
                raise StoreError(
                    f"{theirs} is not from a run of ours, and a run would replace it. "
                    "Move it, or choose another folder for the results."
                )
            self._prepare(path)
            lock = FileLock(path, mode=0o600)
            try:
                lock.acquire(blocking=False)
            except Timeout as error:
                raise StoreError(
                    f"Another run is using {self.root}. Wait for it, or choose another folder"
                    f"{remedy(' with --out')}."
                ) from error
        try:
            yield
        finally:
            lock.release()
            if made and not self.names(""):  # a command that was refused leaves nothing
                shutil.rmtree(self.root, ignore_errors=True)
                with suppress(OSError):
                    for folder in made[1:]:
                        folder.rmdir()

    def _prepare(self, path: Path) -> None:
        if self._is_private and not self._prepared:
            privacy.close_earlier_results(self.root)
        if self._is_private and not (path in self._prepared and path.exists()):
            privacy.make_room_for(path, self.root)
            self._prepared.add(path)
        path.parent.mkdir(parents=True, exist_ok=True)

    @contextmanager
    def _at(self, name: str) -> Iterator[Path]:
        if Path(name).anchor or ".." in Path(name).parts:
            raise StoreError(f"{name} is outside {self.root}: that folder's index is damaged.")
        try:
            yield self.root / name
        except OSError as error:
            raise StoreError(
                f"Can't use {self.root / name}: {error.strerror}. Free some space or choose "
                f"another folder{remedy(' with --out')}. "
                "What was measured is kept: run again to resume."
            ) from error
