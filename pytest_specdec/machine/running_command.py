"""The command of a server that is running, taken from its process or from its container."""

import json
import os
import re
import shutil
import subprocess
import sys
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import psutil

from pytest_specdec.errors import SuiteError, remedy
from pytest_specdec.known import PYTHON, RUNNERS, SHELL, fits, program_name
from pytest_specdec.machine.running_servers import (
    OUR_MARK,
    containers_in_a_vm,
    names_a_model,
    names_any_server,
    users_servers,
    words_of,
)
from pytest_specdec.masking import hidden, is_credential, matters, servers
from pytest_specdec.shell import command_line, find_program

_START_UNKNOWN_BY_S = 2
# From a setting that `docker inspect` shows, to the option of `docker run` that makes it.
_CONTAINER_OPTIONS = {
    "Config": {"Env": "-e", "WorkingDir": "--workdir", "User": "--user"},
    "HostConfig": {
        "Runtime": "--runtime",
        "IpcMode": "--ipc",
        "ShmSize": "--shm-size",
        "Memory": "--memory",
        "CpusetCpus": "--cpuset-cpus",
        "GroupAdd": "--group-add",
        "CapAdd": "--cap-add",
        "SecurityOpt": "--security-opt",
    },
}


@dataclass(frozen=True, kw_only=True)
class RunningCommand:
    words: list[str] = field(repr=False)  # with the variables that matter in front
    environment: dict[str, str] | None = field(default=None, repr=False)  # the rest of them
    folder: str | None = None
    pid: int | None = None
    cautions: list[str] = field(default_factory=list)  # where our copy will differ


def running_command(wanted: str) -> RunningCommand:
    """`wanted` is a process id or a container's name. Empty, it means the only server."""
    processes = {str(process.pid): process for process in users_servers()}
    innermost = [pid for pid, own in processes.items() if _is_the_server(own, processes)]
    containers = dict(containers_in_a_vm())
    listed = {pid: command_line(hidden(words_of(processes[pid]))) for pid in innermost}
    listed |= dict.fromkeys(containers, "a container")
    if wanted in processes:  # such as a script or a router, which stands for what it runs
        below = {wanted, *(str(own.pid) for own in processes[wanted].children(recursive=True))}
        listed = {pid: line for pid, line in listed.items() if pid in below}
    elif wanted in listed:
        listed = {wanted: ""}
    elif wanted:
        raise SuiteError(f"No running server has the process id {wanted}. {_choices(listed)}")
    if len(listed) != 1:
        raise SuiteError(f"{'Several servers are running. ' * bool(listed)}{_choices(listed)}")
    (name,) = listed
    if name in containers:
        return RunningCommand(words=_container_command([containers[name]], name))
    try:
        return _of_process(processes[name])
    except psutil.AccessDenied as error:
        raise SuiteError(
            f"Process {name} is another user's, so its variables and folder can't be read. Run "
            f"specdec as that user. {_instead()}"
        ) from error
    except psutil.Error as error:
        raise SuiteError(f"Process {name} has just ended. Start your server again.") from error


def _instead() -> str:
    return f"Or give its command after --{remedy(', or its address with --url')}."


def _choices(listed: dict[str, str]) -> str:
    if not listed:
        return (
            "No server is running a model here. Start yours, or send llama-swap or a router a "
            "request so that it loads one. Or give its command after --."
        )
    lines = (f"  {remedy('--running ')}{name}  {line[:200]}" for name, line in listed.items())
    return "\n".join(["Pick one:", *lines])


def _is_the_server(process: psutil.Process, others: dict[str, psutil.Process]) -> bool:
    """And not what started it, nor a worker that it has forked."""
    with suppress(psutil.Error):
        words, parent = words_of(process), others.get(str(process.ppid()))
        started = (own for own in process.children(recursive=True) if str(own.pid) in others)
        return not (
            _is_a_proxy(process)
            or (parent and words_of(parent) == words)
            or any(words_of(own) != words for own in started)
        )
    return False


def _is_a_proxy(process: psutil.Process) -> bool:
    names = [program_name(word) for word in words_of(process)[:2]]
    return any(fits(server.proxies, name) for server in servers() for name in names)


def _of_process(process: psutil.Process) -> RunningCommand:
    if not (words := words_of(process)):
        raise psutil.NoSuchProcess(process.pid)
    shares_our_files = any(word[:1] == "/" for word in words) and _has_our_files(process, words)
    if (container := _container_of(process)) and not shares_our_files:
        return RunningCommand(words=_container_command(RUNNERS, container, words), pid=process.pid)
    environment, folder = process.environ(), Path(process.cwd())
    if not _has_our_files(process, words[1:]):
        raise SuiteError(
            f"Process {process.pid} sees other files than we do, as in a container or a sandbox. "
            f"Run specdec in there. {_instead()}"
        )
    if changed := _changed_model(process, folder):
        raise SuiteError(
            f"{changed} has changed since process {process.pid} started, so a copy would run "
            f"another model. Restart your server. {_instead()}"
        )
    # Its program is also asked for its flags, from another folder.
    for name in (name for name in environment if name.endswith("LD_LIBRARY_PATH")):
        places = environment[name].split(os.pathsep)
        environment[name] = os.pathsep.join(str(folder / own) if own else "" for own in places)
    dropped = "|".join([OUR_MARK, *(server.of_a_child for server in servers())])
    environment = {name: own for name, own in environment.items() if not fits(dropped, name)}
    typed = {name: own for name, own in environment.items() if matters(name) or is_credential(name)}
    return RunningCommand(
        words=[
            *(f"{name}={value}" for name, value in sorted(typed.items())),
            *with_its_program(process, words, environment.get("PATH")),
        ],
        environment={name: own for name, own in environment.items() if name not in typed},
        folder=str(folder) if folder.is_dir() else None,
        pid=process.pid,
        cautions=list(_cautions(process)),
    )


def _changed_model(process: psutil.Process, folder: Path) -> str | None:
    """A file or a link that was put in its place after the start."""
    for word in words_of(process):
        if names_a_model(word):
            with suppress(OSError):
                changed = max((folder / word).stat().st_ctime, (folder / word).lstat().st_ctime)
                if changed > process.create_time() + _START_UNKNOWN_BY_S:
                    return word
    return None


def with_its_program(process: psutil.Process, words: list[str], search: str | None) -> list[str]:
    """Its `words`, with the whole path of its program."""
    folder = Path(process.cwd())
    if not (PYTHON.is_named(words[0]) or SHELL.is_named(words[0])):
        return [process.exe(), *words[1:]]
    for at, word in enumerate(words[1:3], 1):
        if names_any_server(word) and shutil.which(folder / word):  # it names its own interpreter
            return [str(folder / word), *words[at + 1 :]]
    # A virtual environment's Python is a link, and only the link has the packages.
    return [find_program(words[0], folder, search) or words[0], *words[1:]]


def _cautions(process: psutil.Process) -> Iterator[str]:
    maps = Path(f"/proc/{process.pid}/maps")  # most of a server's code is in its libraries
    lost_a_library = maps.exists() and re.search(rb"\.so[.\d]* \(deleted\)", maps.read_bytes())
    if lost_a_library or not _is_same_file(f"/proc/{process.pid}/exe", process.exe()):
        yield "Its program or a library was replaced since it started. The new one is measured."
    if sys.platform == "linux" and (
        cpus := os.sched_getaffinity(process.pid)
    ) < os.sched_getaffinity(0):
        listed = ",".join(map(str, sorted(cpus)))
        yield f"It is held to some CPUs. For the same, put `taskset -c {listed}` before specdec."
    if any(map(_is_a_proxy, process.parents())):
        advice = remedy(" For those, give --llama-swap FILE.")
        yield f"Its proxy's filters are not applied.{advice}"


def _has_our_files(process: psutil.Process, words: list[str]) -> bool:
    """Whether each whole path among the words means the same to it as to us."""
    paths = (word for word in words if word.startswith("/"))
    return all(_is_same_file(f"/proc/{process.pid}/root{path}", path) for path in paths)


def _is_same_file(theirs: str, ours: str) -> bool:
    """Only Linux shows another process's files, and one that it lacks is no difference."""
    try:
        their_file = os.stat(theirs)  # noqa: PTH116  (a word may be no valid path)
    except PermissionError:
        return False
    except (OSError, ValueError):
        return True
    return os.path.exists(ours) and os.path.samestat(their_file, os.stat(ours))  # noqa: PTH110, PTH116


def _container_of(process: psutil.Process) -> str | None:
    """Its id, unless we are in there too."""

    def ids(pid: int) -> list[str]:
        with suppress(OSError):
            return re.findall(r"[\da-f]{64}", Path(f"/proc/{pid}/cgroup").read_text("utf-8"))
        return []

    return next((own for own in ids(process.pid) if own not in ids(os.getpid())), None)


def _container_command(
    runners: Sequence[str], name: str, words: list[str] | None = None
) -> list[str]:
    """The `run` command of a container like it. `words` are those of the server inside."""
    for runner in runners:
        with suppress(OSError, ValueError, LookupError, subprocess.SubprocessError):
            asked = [runner, "container", "inspect", name]
            told = json.loads(subprocess.run(asked, capture_output=True, timeout=30).stdout)[0]
            if "run" in (typed := told["Config"].get("CreateCommand") or [])[:4]:  # Podman's
                return list(typed)
            program, *arguments = words or [told["Path"], *told["Args"]]
            options = [word for option in _options_of(told) for word in option]
            return [runner, "run", *options, "--entrypoint", program, told["Image"], *arguments]
    raise SuiteError(
        f"The server is in the container {name[:12]}, which neither docker nor podman shows to "
        f"this user. Run specdec as the container's owner. {_instead()}"
    )


def _options_of(told: dict[str, Any]) -> Iterator[tuple[str, ...]]:
    host = told["HostConfig"]
    for table, flags in _CONTAINER_OPTIONS.items():
        for key, flag in flags.items():
            values = told[table].get(key) or []
            yield from ((flag, str(own)) for own in (values if type(values) is list else [values]))
    yield ("--privileged",) if host.get("Privileged") else ()
    yield ("--network", "host") if host.get("NetworkMode") == "host" else ()
    yield ("--cpus", str(host["NanoCpus"] / 1e9)) if host.get("NanoCpus") else ()
    for port in host.get("PortBindings") or told["Config"].get("ExposedPorts") or ():
        yield "-p", port.partition("/")[0]
    for mount in (own for own in told["Mounts"] if own["Type"] != "tmpfs"):
        source, mode = mount.get("Name") or mount["Source"], "" if mount["RW"] else ":ro"
        yield "-v", f"{source}:{mount['Destination']}{mode}"
    for device in host.get("Devices") or ():
        yield "--device", f"{device['PathOnHost']}:{device['PathInContainer']}"
    for gpus in host.get("DeviceRequests") or ():
        ids = gpus.get("DeviceIDs") or []
        if gpus.get("Driver") == "cdi":
            yield from (("--device", own) for own in ids)
        else:
            count = "all" if gpus["Count"] < 0 else str(gpus["Count"])
            yield "--gpus", f'"device={",".join(ids)}"' if ids else count
