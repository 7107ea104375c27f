"""Keep a llama-server that we run from writing to the user's files."""

import os
import shutil
import tempfile
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path, PurePosixPath

import psutil

from pytest_specdec.engines.llamacpp.known import KNOWN, UPDATED
from pytest_specdec.engines.shared.commands import Outputs
from pytest_specdec.engines.shared.container import Container, is_container
from pytest_specdec.errors import SuiteError
from pytest_specdec.known import flag_in

OUTPUTS = Outputs(
    tuple(flag for flag in KNOWN.writing_flags if flag not in UPDATED), KNOWN.writing_variables
)
# The server reads the files that these name before any flag, and before its log's variable.
_READ_FIRST = ("LLAMA_ARG_API_KEY_FILE", "LLAMA_ARG_CHAT_TEMPLATE_FILE")


def writer_in(words: Iterable[str]) -> str | None:
    """The first flag or variable among them that writes."""
    names = (name for word in words for name in (flag_in(word), word.partition("=")[0]))
    writers = {*KNOWN.writing_flags, *KNOWN.writing_variables}
    return next((name for name in names if name in writers), None)


def writer_of(processes: Iterable[psutil.Process], ours: Sequence[str] = ()) -> str | None:
    """`ours` are the words that we gave them."""
    for process in processes:
        with suppress(psutil.Error, OSError):
            words = [*process.cmdline(), *process.environ()]
            if writer := writer_in(word for word in words if word not in ours):
                return writer
    return None


class OutOfReachError(SuiteError):
    @classmethod
    def of(cls, writer: str) -> "OutOfReachError":
        return cls(
            f"{writer} is set inside a script, where it can't be taken out, and the server would "
            "overwrite your file. Move it from the script to the command, or leave it out."
        )


def without_writers(command: Sequence[str]) -> list[str]:
    """For a server that is only asked a question."""
    return Outputs.of(KNOWN).out_of_command(command)


def on_copies(command: Sequence[str], folder: Path, scratch: Path) -> list[str]:
    """Without its outputs, and with a copy in `scratch` of each file that it would update."""
    words, mounts = OUTPUTS.out_of_command(command), list[str]()
    container = Container(words, folder) if is_container(words) else None
    for at in (at for at in range(1, len(words)) if flag_in(words[at - 1]) in UPDATED):
        name, copy = words[at], scratch / f"lookup-{at}"
        original = container.on_host(name) if container else folder / name
        if container and not original:
            if any(map(PurePosixPath(name).is_relative_to, container.mounts)):
                raise SuiteError(
                    f"{name} is in a volume, where it can't be copied, and the server may "
                    "overwrite it. Mount it from a folder, or give it as --lookup-cache-static."
                )
            continue  # it is the image's own
        words[at] = f"/specdec/{copy.name}" if container else str(copy)
        if original and original.is_file():  # otherwise the server says that it is missing
            shutil.copyfile(original, copy)
            mounts += ["-v", f"{copy}:{words[at]}"] if container else []
    if mounts:
        options = words.index("run") + 1
        words[options:options] = mounts
    return words


class Latch:
    """Holds a server that a script starts, until we have seen its command.

    It is given a named pipe to read first, so it waits before it has opened its log.
    """

    def __init__(self, environment: Mapping[str, str], is_set: bool = True) -> None:
        self._folder = tempfile.TemporaryDirectory(prefix="specdec-")
        self._pipe, self._writer = Path(self._folder.name, "latch"), -1
        self.variables: dict[str, str] = {}
        if is_set and hasattr(os, "mkfifo"):
            os.mkfifo(self._pipe)
            unset = (name for name in _READ_FIRST if name not in environment)
            self.variables = dict.fromkeys(unset, str(self._pipe))

    def holds(self) -> bool:
        """Whether a program waits, which it does until `release`."""
        if self.variables and self._writer < 0:
            with suppress(OSError):  # nobody is reading
                self._writer = os.open(self._pipe, os.O_WRONLY | os.O_NONBLOCK)
        return self._writer >= 0

    def release(self) -> None:
        if self._writer >= 0:
            os.close(self._writer)
            self._writer = -1

    def close(self) -> None:
        """Only once the script has been stopped."""
        self.release()
        self._folder.cleanup()
