"""The user's running servers, and the rule that keeps them safe from what we run.

Nobody can tell what a script will do by reading it, and no sandbox both keeps it from a socket
and lets it serve on one. So it is run only while no server of the user's is.
"""

import os
import platform
import re
import shutil
import subprocess
import sys
from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import dropwhile, pairwise
from pathlib import Path

import psutil

from pytest_specdec.errors import SuiteError
from pytest_specdec.known import (
    LAUNCHERS,
    OUR_LABEL,
    PYTHON,
    RUNNER,
    RUNNERS,
    SHELL,
    fits,
    program_name,
)
from pytest_specdec.masking import servers
from pytest_specdec.shell import find_program

OUR_MARK = "SPECDEC_LAUNCHED"  # a variable of all that we start, which our other runs see too
_LISTING = "{{.Names}} {{.Image}} {{.Command}} labels:{{.Labels}}"
_OUR_NETWORK = re.compile(r"\s-+net(work)?[ =]host")
_REACHES_THE_HOST = re.compile(r"--pid(=.*)?|.*\.sock\b.*|--use-api-socket")


def names_any_server(word: str) -> bool:
    return any(fits(f"{own.program}|{own.proxies}", program_name(word)) for own in servers())


def names_a_model(word: str) -> bool:
    return any(fits(server.models, word) for server in servers())


def is_script(program: Path) -> bool:
    with suppress(OSError), program.open("rb") as file:
        return file.read(2) == b"#!" or program.suffix.lower() in (".sh", ".bat", ".cmd", ".ps1")
    return False


def refuse_beside_a_server(command: Sequence[str], folder: Path, search: str | None) -> None:
    """Called before each run of a command, since a server may have started since the last."""
    if not only_serves(command, folder, search) and (server := name_of_a_users_server()):
        raise SuiteError(
            f"{program_name(command[0])} was not run, because a server of yours is running "
            f"({server}), and a script or an unknown program could end it. Stop that server "
            "first, or give the server's own command, which is safe beside it."
        )


def only_serves(command: Sequence[str], folder: Path, search: str | None) -> bool:
    """Whether each program, up to a server or a container's runner, is one that we know."""
    for at, word in enumerate(command):
        found = find_program(word, folder, search)
        if not found:
            if os.path.isfile(folder / word):  # noqa: PTH113  (a launcher may run it)
                return False
        elif is_script(Path(found)):
            return _is_an_entry_point(Path(found))
        elif RUNNER.is_named(word):
            return _is_confined(command[at:])
        elif PYTHON.is_named(word):
            module = command[at + 1 : at + 3]
            return len(module) == 2 and module[0] == "-m" and names_any_server(module[1])
        elif not any(launcher.is_named(word) for launcher in LAUNCHERS):
            return any(server.is_named(word) for server in servers()) or _is_serving(found)
    return False


def _is_an_entry_point(script: Path) -> bool:
    """As pip writes one for a server's package."""
    imported = re.findall(rb"^from ([\w.]+) import", script.read_bytes(), re.MULTILINE)
    return names_any_server(script.name) and any(names_any_server(own.decode()) for own in imported)


def _is_serving(program: str) -> bool:
    """A server under another name is known by the one that is running."""
    for process in () if SHELL.is_named(program) else users_servers():
        with suppress(psutil.Error, OSError):
            if Path(process.exe()).samefile(program) and any(map(names_a_model, words_of(process))):
                return True
    return False


def _is_confined(container: Sequence[str]) -> bool:
    options = " ".join(container)
    programs = (word for flag, word in pairwise(container) if flag == "--entrypoint")
    has_own_entrypoint = "--entrypoint" in options and not any(map(names_any_server, programs))
    script_on_our_network = has_own_entrypoint and _OUR_NETWORK.search(options)
    return not (script_on_our_network or any(map(_REACHES_THE_HOST.fullmatch, container)))


def name_of_a_users_server() -> str | None:
    """One that is running and that we didn't start, named without its arguments."""
    for process in users_servers():
        with suppress(psutil.Error):
            return f"{process.name()}, process {process.pid}"
    return next((f"the container {name}" for name, _ in containers_in_a_vm()), None)


def users_servers() -> Iterator[psutil.Process]:
    processes = _every_process()
    for process in processes:
        with suppress(psutil.Error):
            if _serves(process) and not _is_ours(process, processes) and words_of(process):
                yield process


def _every_process() -> list[psutil.Process]:
    return list(psutil.process_iter())


def words_of(process: psutil.Process) -> list[str]:
    """Empty once it is ending."""
    try:
        return process.cmdline()
    except psutil.AccessDenied:  # another user's, on macOS and Windows
        return [process.name()]


def _serves(process: psutil.Process) -> bool:
    """By its name, so also while it loads. Under another name, by its model and its port."""
    words = words_of(process)
    programs = [word for word in words if not word.startswith("-")]
    is_interpreted = any(PYTHON.is_named(word) or SHELL.is_named(word) for word in programs[:1])
    if any(map(names_any_server, programs[: 2 if is_interpreted else 1])):
        return True
    given = [*words, *_variables(process)]
    if not any(map(names_a_model, given)):
        return False
    try:
        return any(one.status == psutil.CONN_LISTEN for one in process.net_connections("all"))
    except psutil.AccessDenied:
        return process not in psutil.Process().parents()  # as `sudo specdec` is


def _is_ours(server: psutil.Process, processes: list[psutil.Process]) -> bool:
    """One that a daemon started for us has the arguments of an earlier process of ours."""
    if any(map(_has_our_mark, [server, *server.parents()])):
        return True
    words = words_of(server)
    program = next((at for at, word in enumerate(words) if names_any_server(word)), 0)
    arguments = list(dropwhile(lambda word: not word.startswith("-"), words[program:]))
    for other in filter(_has_our_mark, processes if arguments else []):
        with suppress(psutil.Error):
            is_earlier = other.create_time() <= server.create_time()
            if is_earlier and other.cmdline()[-len(arguments) :] == arguments:
                return True
    return False


def _has_our_mark(process: psutil.Process) -> bool:
    return OUR_MARK in _variables(process)


def _variables(process: psutil.Process) -> list[str]:
    with suppress(psutil.Error, OSError):
        return list(process.environ())
    return []


def containers_in_a_vm() -> Iterator[tuple[str, str]]:
    """Each container whose processes we can't see, as under Docker Desktop, and its runner."""
    if sys.platform == "linux" and "microsoft" not in platform.release().lower():
        return
    for runner in filter(None, map(shutil.which, RUNNERS)):
        asked = [runner, "ps", "--no-trunc", "--format", _LISTING]
        with suppress(OSError, subprocess.SubprocessError):
            listed = subprocess.run(asked, capture_output=True, timeout=30).stdout
            for line in listed.decode(errors="replace").splitlines():
                container, _, labels = line.partition(" labels:")
                is_server = any(fits(server.containers, container) for server in servers())
                if is_server and OUR_LABEL not in re.split(r"[\s,=:\[]", labels):
                    yield line.split()[0], runner


def is_of_no_engine(command: Sequence[str]) -> bool:
    """It takes {port}, and neither it nor a script in it names a server or a model that we know."""
    scripts = [Path(word) for word in command[:3] if os.path.isfile(word) and is_script(Path(word))]  # noqa: PTH113
    texts = [" ".join(command), *(path.read_text("utf-8", "replace") for path in scripts)]
    lines = "\n".join(texts).splitlines()
    is_known = any(fits(server.containers, line) for server in servers() for line in lines)
    return "{port}" in texts[0] and not is_known
