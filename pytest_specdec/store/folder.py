"""A results folder: its JSON documents, its runs, whose files only grow, and its cells."""

import json
import re
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, lru_cache
from typing import Any, TypeVar

from pydantic import TypeAdapter, ValidationError

from pytest_specdec.cache import digest
from pytest_specdec.errors import StoreError
from pytest_specdec.records import Entry, Run, RunConfig, RunKey
from pytest_specdec.records.runs import LINE_FILES, Line
from pytest_specdec.shell import slug
from pytest_specdec.store import migration
from pytest_specdec.store.files import Files
from pytest_specdec.store.migration import migrated_entries, reported_cells

FORMAT = 1
_COUNT = "values"
_T = TypeVar("_T")
_adapter: Callable[[Any], TypeAdapter[Any]] = cache(TypeAdapter)
_LIST = "cells/list.jsonl"


def plain(value: object) -> Any:
    """A dataclass as JSON values, with null for NaN and infinity."""
    return json.loads(_adapter(type(value)).dump_json(value))


def _count(value: Any) -> int:
    inside = value.values() if isinstance(value, dict) else value if isinstance(value, list) else ()
    return 1 + sum(map(_count, inside))


class Store:
    def __init__(self, files: Files) -> None:
        self.files = files

    def save(self, name: str, value: object) -> None:
        """Write a dataclass as a JSON document, with the format and a count of its values."""
        fields = plain(value)
        self.save_json(name, {"format": FORMAT, _COUNT: _count(fields), **fields})

    def save_json(self, name: str, value: object) -> None:
        text = json.dumps(value, indent=1, ensure_ascii=False, allow_nan=False)
        self.files.write(name, f"{text}\n".encode())

    def load(self, name: str, kind: type[_T]) -> _T | None:
        """None if the document is missing or damaged."""
        try:
            document = json.loads(self.files.read(name).decode("utf-8-sig"))
            if (version := document.pop("format")) > FORMAT:
                raise StoreError(
                    f"{name} has results format {version}, and this version reads up "
                    f"to {FORMAT}. Upgrade pytest-specdec, or use another folder."
                )
            # Count the values: a file that lost a line can still be valid JSON.
            told = document.pop(_COUNT, None)
            is_whole = told == _count(document) if told else migration.is_whole(kind, document)
            value: _T = _adapter(kind).validate_python(document)
        except (ValueError, KeyError, TypeError, AttributeError, RecursionError):
            return None
        return value if is_whole else None

    def append_line(self, name: str, value: object) -> None:
        self.files.append(name, _adapter(type(value)).dump_json(value) + b"\n")

    def read_lines(self, name: str, kind: type[_T]) -> tuple[list[_T], int]:
        """The whole lines, and the number of torn ones."""
        values, torn, adapter = [], 0, _adapter(kind)
        for line in self.files.read(name).splitlines():
            try:
                values.append(adapter.validate_json(line))
            except ValidationError:
                torn += bool(line.strip())
        return values, torn

    def create_run(self, config: RunConfig) -> Run:
        """A new run, numbered after any earlier ones with this key."""
        number = max(self._numbered(config.key), default=0) + 1
        run = Run(name=f"{slug(config.cell)}-{config.key}-{number}", config=config)
        self.save(f"runs/{run.name}/config.json", config)
        for name in ("results.jsonl", "errors.jsonl"):
            self.files.append(f"runs/{run.name}/{name}", b"")
        return run

    def latest_run(self, key: RunKey) -> Run | None:
        runs = next(filter(None, map(self._numbered, migration.run_digests(key))), None)
        return self.run(runs[max(runs)]) if runs else None

    def run_with_key(self, name: str | None, key: RunKey) -> Run | None:
        config = self.config(name)
        fits = config and config.key in migration.run_digests(key)
        return self.run(name) if fits else None

    def _numbered(self, key: str) -> dict[int, str]:
        matches = (re.fullmatch(rf".*-{key}-(\d+)", name) for name in self.files.names("runs"))
        return {int(match[1]): match[0] for match in matches if match}

    def config(self, run: str | None) -> RunConfig | None:
        config = self.load(f"runs/{run}/config.json", RunConfig) if run else None
        return migration.migrated_config(config) if config else None

    def run(self, name: str | None) -> Run | None:
        config = self.config(name)
        if name is None or config is None:
            return None
        run = Run(name=name, config=config)
        for kind, (file, field) in LINE_FILES.items():
            lines: list[Any]
            lines, torn = self.read_lines(f"runs/{name}/{file}", kind)
            getattr(run, field).extend(lines)
            if torn:
                run.damaged[file] = torn
        return migration.migrated_run(run, self.files)

    def needed_run(self, name: str | None) -> Run | None:
        """A run that the index points at, so that it must be there."""
        run = self.run(name)
        if name and run is None:
            raise damaged(self.path_beside(name, "config.json"))
        return run

    def run_loader(self) -> Callable[[str | None], Run | None]:
        """`needed_run` with the last few kept, since cells share a baseline. For finished runs."""
        return lru_cache(maxsize=4)(self.needed_run)

    def add(self, run: Run, line: Line) -> None:
        file, field = LINE_FILES[type(line)]
        self.append_line(f"runs/{run.name}/{file}", line)
        getattr(run, field).append(line)

    def add_log(self, run: Run, text: str) -> None:
        self.files.append(f"runs/{run.name}/server.log", text.encode())

    def save_beside(self, run: str, name: str, value: object) -> None:
        """A file derived from a run's records, for people and scripts. It is never read back."""
        self.save_json(self.path_beside(run, name), value)

    @staticmethod
    def path_beside(run: str, name: str) -> str:
        return f"runs/{run}/{name}"


def damaged(name: str) -> StoreError:
    return StoreError(
        f"{name} in the results folder is missing or damaged, so no verdict can be given. "
        "Restore the file, or run its campaign again."
    )


@dataclass(frozen=True)
class _Listed:
    file: str
    present: bool = True


def entry_file(campaign: str, cell: str, side: str = "new") -> str:
    return f"cells/{campaign}-{slug(cell)}-{digest([cell, side])[:6]}.json"


class Index:
    def __init__(self, store: Store) -> None:
        self._store = store

    def save(self, entry: Entry) -> None:
        name = entry_file(entry.campaign, entry.id, entry.side)
        self._store.save(name, entry)
        self._note(name, present=True)

    def remove(self, name: str) -> None:
        self._note(name, present=False)
        self._store.files.remove(name)

    def read(self) -> dict[str, Entry | None]:
        """By file. None is a cell that is missing or damaged."""
        present = [f"cells/{name}" for name in self._store.files.names("cells")]
        names = {name for name in present if name.endswith(".json")} | self._listed()
        return {name: self._store.load(name, Entry) for name in sorted(names)}

    def entries(self) -> list[Entry]:
        found = self.read()
        if lost := [name for name, entry in found.items() if entry is None]:
            raise damaged(lost[0])
        entries = sorted(filter(None, found.values()), key=lambda entry: (entry.order, entry.side))
        return migrated_entries(entries, self._store.files, lru_cache(4)(self._store.run))

    def _note(self, name: str, present: bool) -> None:
        if _LIST.removeprefix("cells/") not in self._store.files.names("cells"):
            for earlier in self._reported():
                self._store.append_line(_LIST, _Listed(earlier))
        self._store.append_line(_LIST, _Listed(name, present))

    def _listed(self) -> set[str]:
        lines, _ = self._store.read_lines(_LIST, _Listed)
        last = {line.file: line.present for line in lines}
        return {name for name, present in last.items() if present} if lines else self._reported()

    def _reported(self) -> set[str]:
        return {entry_file(*cell) for cell in reported_cells(self._store.files)}
