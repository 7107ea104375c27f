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
from itertools import dropwhile
from pathlib import Path

import psutil

from pytest_specdec.errors import SuiteError
from pytest_specdec.shell import find_program

OUR_MARK = "SPECDEC_LAUNCHED"  # a variable of all that we start, which our other runs see too
RUNNERS = ("docker", "podman", "nerdctl")
# Forks and packages add to the name, as in ik-llama-server and llama-server-vulkan.
_LLAMA_SERVER = re.compile(r"[\w.-]*llama[-_]server[\w-]*|llama")
_OTHER_SERVER = re.compile(r"llama-swap[\w-]*|vllm|vllm\.entrypoints\.[\w.]+")
_NAMES_A_MODEL = re.compile(r".*\.gguf|-hfr?|--hf-repo|--models-(dir|preset)")
_INTERPRETER = re.compile(r"[Pp]ython[\d.]*|(ba|da|z)?sh")
_SERVER_IMAGE = re.compile(r"llama[._-]?(cpp|server|swap)|vllm|\.gguf")
# These do nothing but run the rest of their command.
_LAUNCHERS = ("numactl", "taskset", "nice", "ionice", "chrt", "env", "stdbuf", "sudo", "uv")
_OUR_NETWORK = re.compile(r"\s-+net(work)?[ =]host")
_REACHES_THE_HOST = re.compile(r"--pid(=.*)?|.*\.sock\b.*|--use-api-socket")


def _name(word: str) -> str:
    return re.split(r"[/\\]", word)[-1].removesuffix(".exe")


def names_the_server(word: str) -> bool:
    return bool(_LLAMA_SERVER.fullmatch(_name(word)))


def _names_any_server(word: str) -> bool:
    return names_the_server(word) or bool(_OTHER_SERVER.fullmatch(_name(word)))


def is_script(program: Path) -> bool:
    with suppress(OSError), program.open("rb") as file:
        return file.read(2) == b"#!" or program.suffix.lower() in (".sh", ".bat", ".cmd", ".ps1")
    return False


def refuse_beside_a_server(command: Sequence[str], folder: Path, search: str | None) -> None:
    """Called before each run of a command, since a server may have started since the last."""
    if not only_serves(command, folder, search) and (server := users_server()):
        raise SuiteError(
            f"{_name(command[0])} was not run, because a server of yours is running ({server}), "
            "and a script or an unknown program could end it. Stop that server first, or give "
            "the server's own command, which is safe beside it."
        )


def only_serves(command: Sequence[str], folder: Path, search: str | None) -> bool:
    """Whether each program, up to a server or a container's runner, is one that we know."""
    for at, word in enumerate(command):
        name, found = _name(word), find_program(word, folder, search)
        if not found:
            if os.path.isfile(folder / word):  # noqa: PTH113  (a launcher may run it)
                return False
        elif is_script(Path(found)):
            return name == "vllm" and b"from vllm.entrypoints" in Path(found).read_bytes()
        elif name.removesuffix("-compose") in RUNNERS:
            return _is_confined(command[at:])
        elif name.startswith("python"):
            module = command[at + 1 : at + 3]
            return len(module) == 2 and module[0] == "-m" and _names_any_server(module[1])
        elif name not in _LAUNCHERS:
            return names_the_server(name)
    return False


def _is_confined(container: Sequence[str]) -> bool:
    options = " ".join(container)
    script_on_our_network = "--entrypoint" in options and _OUR_NETWORK.search(options)
    return not (script_on_our_network or any(map(_REACHES_THE_HOST.fullmatch, container)))


def users_server() -> str | None:
    """One that is running and that we didn't start, named without its arguments."""
    processes = _every_process()
    for process in processes:
        with suppress(psutil.Error):
            if _serves(process) and not _is_ours(process, processes) and _words(process):
                return f"{process.name()}, process {process.pid}"
    return next(_in_a_virtual_machine(), None)


def _every_process() -> list[psutil.Process]:
    return list(psutil.process_iter())


def _words(process: psutil.Process) -> list[str]:
    """Empty once it is ending."""
    try:
        return process.cmdline()
    except psutil.AccessDenied:  # another user's, on macOS and Windows
        return [process.name()]


def _serves(process: psutil.Process) -> bool:
    """By its name, so also while it loads. Under another name, by its model and its port."""
    words = _words(process)
    programs = [word for word in words if not word.startswith("-")]
    is_interpreted = bool(programs and _INTERPRETER.fullmatch(_name(programs[0])))
    if any(map(_names_any_server, programs[: 2 if is_interpreted else 1])):
        return True
    if not any(map(_NAMES_A_MODEL.fullmatch, words)):
        return False
    try:
        return any(one.status == psutil.CONN_LISTEN for one in process.net_connections("all"))
    except psutil.AccessDenied:
        return process not in psutil.Process().parents()  # as `sudo specdec` is


def _is_ours(server: psutil.Process, processes: list[psutil.Process]) -> bool:
    """One that a daemon started for us has the arguments of an earlier process of ours."""
    if any(map(_has_our_mark, [server, *server.parents()])):
        return True
    words = _words(server)
    program = next((at for at, word in enumerate(words) if _names_any_server(word)), 0)
    arguments = list(dropwhile(lambda word: not word.startswith("-"), words[program:]))
    for other in filter(_has_our_mark, processes if arguments else []):
        with suppress(psutil.Error):
            is_earlier = other.create_time() <= server.create_time()
            if is_earlier and other.cmdline()[-len(arguments) :] == arguments:
                return True
    return False


def _has_our_mark(process: psutil.Process) -> bool:
    with suppress(psutil.Error, OSError):
        return OUR_MARK in process.environ()
    return False


def _in_a_virtual_machine() -> Iterator[str]:
    """Containers whose processes can't be seen from here, as under Docker Desktop."""
    if sys.platform == "linux" and "microsoft" not in platform.release().lower():
        return
    for runner in filter(None, map(shutil.which, RUNNERS)):
        asked = [runner, "ps", "--no-trunc", "--format", "{{.Names}} {{.Image}} {{.Command}}"]
        with suppress(OSError, subprocess.SubprocessError):
            listed = subprocess.run(asked, capture_output=True, timeout=30).stdout
            for line in listed.decode(errors="replace").splitlines():
                if _SERVER_IMAGE.search(line) and not line.startswith("specdec-"):
                    yield f"the container {line.split()[0]}"
