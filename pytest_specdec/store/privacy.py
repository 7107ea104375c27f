"""Results hold prompts and replies, so their owner alone reads them, and git ignores them.

A folder that we make is closed as a whole. In a folder of the user's, only what we write is.
"""

import os
import re
import subprocess
from contextlib import suppress
from pathlib import Path

_IGNORE = ".gitignore"
_IGNORE_ALL = "# Written by pytest-specdec: results hold prompts and replies.\n*\n"
_RUN = re.compile(r".+-[\da-f]{16}-\d+")
# All that earlier releases wrote at the top of a results folder.
_EARLIER_FILE = re.compile(
    r"(report|compare)\.html|(report|share|bug-report)\.md|history\.jsonl|\.lock"
    r"|(summary|model-hashes|gate|against|tune|versus|bisect)\.json|\.derived"
)
_EARLIER_FOLDERS = ("runs", "cells", "tables", "figures", "ci")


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
    return [path for path in root.glob("runs/*") if _RUN.fullmatch(path.name)]


def close_earlier_results(root: Path) -> None:
    """Earlier releases left theirs open."""
    runs = _runs_in(root)
    if not runs or any(map(_is_closed, (root, root / "runs", root / "cells"))):
        return
    files = [path for path in root.iterdir() if _EARLIER_FILE.fullmatch(path.name)]
    if all(path in files or path.name in _EARLIER_FOLDERS for path in root.iterdir()):
        _close(root)
        return
    for folder in filter(Path.is_dir, [*runs, root / "cells"]):
        _close(folder)
    for file in files:
        _restrict(file)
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
    question = ["git", "rev-parse", "--git-path", "info/exclude", "--show-prefix"]
    with suppress(OSError, subprocess.CalledProcessError):  # no git, or no repository
        answer = subprocess.run(question, cwd=file.parent, capture_output=True, check=True)
        name, prefix = answer.stdout.split(b"\n")[:2]
        line = b"/" + re.sub(rb"[][*?\\ ]", rb"\\\g<0>", prefix + os.fsencode(file.name))
        listing = file.parent / os.fsdecode(name)
        listing.parent.mkdir(exist_ok=True)
        listed = listing.read_bytes() if listing.exists() else b""
        if line not in listed.splitlines():
            with listing.open("ab") as end:
                end.write((b"" if listed.endswith(b"\n") else b"\n") + line + b"\n")
