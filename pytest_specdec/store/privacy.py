"""Results hold prompts and replies, so their owner alone reads them, and git ignores them.

A folder that we make is closed as a whole. In a folder of the user's, only what we write is.
"""

import os
import re
import subprocess
from contextlib import suppress
from functools import cache
from pathlib import Path

_IGNORE = ".gitignore"
_IGNORE_ALL = "# Written by pytest-specdec: results hold prompts and replies.\n*\n"
_EARLIER_FILE = re.compile(
    r"(report|compare)\.html|(report|share|bug-report)\.md|history\.jsonl"
    r"|(summary|model-hashes|gate|against|tune|versus|bisect)\.json"
)


def opener(path: str, flags: int) -> int:
    return os.open(path, flags, 0o600)


def make_room_for(file: Path, root: Path) -> None:
    """Make the folders from `root` down to it, and see to it that git ignores it."""
    root.parent.mkdir(parents=True, exist_ok=True)
    is_closed = False
    for folder in (root / inner for inner in reversed(file.relative_to(root).parents)):
        if not folder.is_dir():
            folder.mkdir(0o700, exist_ok=True)
            if not is_closed:
                _close(folder)
        is_closed = is_closed or _is_closed(folder)
    if not is_closed:
        _exclude(file)


def file_of_the_users(root: Path) -> Path | None:
    """One that a run would replace, in a folder that no run has had."""
    was_used = any((root / name).exists() for name in (".lock", "cells/list.jsonl"))
    if not root.is_dir() or was_used or _is_closed(root) or _runs_in(root):
        return None
    files = (path for path in sorted(root.iterdir()) if _EARLIER_FILE.fullmatch(path.name))
    return next(files, None)


def _runs_in(root: Path) -> list[Path]:
    return list(root.glob(f"runs/*-{'[0-9a-f]' * 16}-[0-9]*"))


def close_earlier_results(root: Path) -> None:
    """Earlier releases left theirs open."""
    runs = _runs_in(root)
    if not runs or any(map(_is_closed, (root, root / "runs", root / "cells"))):
        return
    for folder in filter(Path.is_dir, [*runs, root / "cells"]):
        _close(folder)
    for file in (path for path in root.iterdir() if _EARLIER_FILE.fullmatch(path.name)):
        _exclude(file)


def _is_closed(folder: Path) -> bool:
    with suppress(OSError, ValueError):
        return (folder / _IGNORE).read_text("utf-8") == _IGNORE_ALL
    return False


def _close(folder: Path) -> None:
    if not (folder / _IGNORE).exists():
        (folder / _IGNORE).write_text(_IGNORE_ALL, "utf-8")
    for path in (folder, *folder.rglob("*")):
        _restrict(path)


def _restrict(path: Path) -> None:
    with suppress(OSError):  # some file systems have no modes
        if not path.is_symlink():
            path.chmod(path.stat().st_mode & 0o700)


def _exclude(file: Path) -> None:
    """In the repository's own list, which leaves the user's .gitignore as it is."""
    _restrict(file)
    with suppress(OSError, ValueError):  # no git, or no repository
        name, prefix = _asked_of_git(file.parent.absolute())
        line = b"/" + re.sub(rb"[][*?\\ ]", rb"\\\g<0>", prefix + os.fsencode(file.name))
        listing = file.parent / os.fsdecode(name)
        listing.parent.mkdir(exist_ok=True)
        with listing.open("a+b") as end:
            if line not in listing.read_bytes().splitlines():
                end.write(b"\n" + line + b"\n")


@cache
def _asked_of_git(folder: Path) -> list[bytes]:
    question = ["git", "rev-parse", "--git-path", "info/exclude", "--show-prefix"]
    return subprocess.run(question, cwd=folder, capture_output=True).stdout.splitlines()
