"""Resolve a suite's model reference to checked GGUF files."""

import json
import shutil
import subprocess
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from pytest_specdec.cache import (
    Download,
    NoSuchFileError,
    cache_dir,
    cached,
    cached_hub_file,
    digest,
    file_sha256,
    hub_file,
    hub_file_size,
    hub_folder,
    progress_bar,
)
from pytest_specdec.engines.llamacpp.models.header import Header, part_names, read_header
from pytest_specdec.errors import ModelError
from pytest_specdec.records import ModelFile
from pytest_specdec.suite.cells import ModelRef
from pytest_specdec.suite.schema import is_safetensors_repo

_WEIGHTS = "model.safetensors"
_WEIGHTS_INDEX = "model.safetensors.index.json"
_CONVERTER_VERSION = 1
_CONVERSION_ROOM = 2.0  # times the download: its F16 and the quants


@dataclass(frozen=True)
class Model:
    paths: tuple[Path, ...]  # several for a split GGUF
    header: Header
    weights: int
    expert_share: float = 0  # of the weights

    @classmethod
    def open(cls, paths: list[Path]) -> "Model":
        headers = [read_header(path) for path in paths]
        sizes = {name: size for header in headers for name, size in header.tensors.items()}
        weights = sum(sizes.values())
        experts = sum(size for name, size in sizes.items() if "_exps" in name)
        return cls(tuple(paths), headers[0], weights, experts / max(weights, 1))

    @property
    def bytes(self) -> int:
        return sum(path.stat().st_size for path in self.paths)

    @cached_property
    def files(self) -> list[ModelFile]:
        return [
            ModelFile(
                name=path.name,
                sha256=file_sha256(path),
                bytes=path.stat().st_size,
                title=self.header.title,
            )
            for path in self.paths
        ]


class ModelSource:
    """Where one reference's files are, or will come from."""

    def __init__(self, ref: ModelRef, folder: Path, data_dir: Path | None) -> None:
        self.name = ref.model.replace("{quant}", ref.quant or "")
        self._quant = (ref.quant or "F16").upper()
        self._converted = is_safetensors_repo(ref.model)
        self._repo: str | None = None
        if self.name.startswith("hf:"):
            parts = self.name.removeprefix("hf:").split("/")
            self._repo, self._file = "/".join(parts[:2]), "/".join(parts[2:])
            path = data_dir / parts[-1] if data_dir else None
            if path and path.is_file():
                self._repo, self._file = None, str(path)
        else:
            self._file = str(folder / Path(self.name).expanduser())

    def on_disk(self) -> Model | None:
        """The checked model, or None if it has yet to be fetched."""
        if self._repo is None:
            return Model.open([Path(name) for name in part_names(self._file)])
        if self._converted:
            path = self._converted_path(self._quant)
            return Model.open([path]) if path.exists() else None
        found = [cached_hub_file(self._repo, name) for name in part_names(self._file)]
        return Model.open([path for path in found if path]) if all(found) else None

    def downloads(self) -> dict[str, Download]:
        """The files still to download, with their sizes where the hub tells them."""
        if self._repo is None or (self._converted and self._converted_path("F16").exists()):
            return {}
        names = [_WEIGHTS] if self._converted else part_names(self._file)
        found = {}
        for name in names:
            if cached_hub_file(self._repo, name):
                continue
            size = hub_file_size(self._repo, name)
            room = {cache_dir(): _CONVERSION_ROOM * (size or 0) if self._converted else 0}
            found[f"{self._repo}/{name}"] = Download(size, room | {hub_folder(): size or 0})
        return found

    def fetch(self, find_quantizer: Callable[[], Path]) -> Model:
        if model := self.on_disk():
            return model
        assert self._repo
        if not self._converted:
            return Model.open([hub_file(self._repo, name) for name in part_names(self._file)])
        path = full = cached(self._converted_path("F16"), self._convert)
        if self._quant != "F16":
            path = cached(
                self._converted_path(self._quant),
                lambda output: self._quantize(find_quantizer(), full, output),
            )
        return Model.open([path])

    def _converted_path(self, quant: str) -> Path:
        folder = cache_dir() / "models" / digest([self._repo, _CONVERTER_VERSION])[:8]
        return folder / f"{str(self._repo).rpartition('/')[2]}-{quant}.gguf"

    def _convert(self, output: Path) -> None:
        from pytest_specdec.engines.llamacpp.models.convert import (
            SETTINGS_FILES,
            architecture,
            convert,
        )

        repo = str(self._repo)
        try:
            settings = {
                name: json.loads(hub_file(repo, name).read_bytes()) for name in SETTINGS_FILES
            }
        except NoSuchFileError as error:
            raise ModelError(
                f"{repo} is not a safetensors model. For a GGUF, name the file: "
                f"hf:{repo}/<file>.gguf."
            ) from error
        architecture(settings, repo)  # refuse before the long download
        try:
            weights = [hub_file(repo, _WEIGHTS)]
        except NoSuchFileError:
            shards = json.loads(hub_file(repo, _WEIGHTS_INDEX).read_bytes())["weight_map"]
            weights = [hub_file(repo, name) for name in sorted(set(shards.values()))]
        convert(settings, weights, repo, output)

    def _quantize(self, quantizer: Path, source: Path, output: Path) -> None:
        command = [str(quantizer), str(source), str(output), self._quant]
        with progress_bar() as bar:
            task = bar.add_task(f"Quantizing to {self._quant}", total=None)
            done = subprocess.run(command, capture_output=True, encoding="utf-8", errors="replace")
            size = output.stat().st_size if output.exists() else 0
            bar.update(task, total=size, completed=size)
        if done.returncode:
            lines = done.stderr.strip().splitlines() or [f"exit status {done.returncode}"]
            raise ModelError(
                f"Can't quantize {self.name} to {self._quant}: {lines[-1]}. Check the quant's "
                f"name (Q4_K_M, Q8_0, ...) and the disk "
                f"({shutil.disk_usage(output.parent).free / 1e9:.1f} GB free)."
            )
        read_header(output)
