"""A service of a compose file, as the `docker run` command that starts the same container.

Compose itself reads the file, with its variables, profiles and anchors.
"""

import json
import os
import re
import shlex
import subprocess
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import pairwise
from pathlib import Path
from typing import Any

import yaml

from pytest_specdec.engines.llamacpp.arguments import Arguments
from pytest_specdec.engines.llamacpp.own.typed import Typed
from pytest_specdec.errors import SuiteError
from pytest_specdec.known import RUNNERS
from pytest_specdec.machine.running_servers import refuse_beside_a_server
from pytest_specdec.records import Finding
from pytest_specdec.scrubbing import Secrets
from pytest_specdec.shell import command_line

_LIKE_THEIR_FLAGS = (
    "cap_add cap_drop cpus dns group_add ipc platform runtime security_opt shm_size tmpfs user"
)
_FLAGS = {key: f"--{key.replace('_', '-')}" for key in _LIKE_THEIR_FLAGS.split()} | {
    "devices": "--device",
    "working_dir": "--workdir",
    "cpuset": "--cpuset-cpus",
    "mem_limit": "--memory",
    "memswap_limit": "--memory-swap",
    "extra_hosts": "--add-host",
}
_READ_APART = re.compile(
    "image|command|entrypoint|environment|env_file|volumes|ports|gpus|deploy|ulimits|privileged"
    "|network_mode"
)
_WITHOUT_EFFECT = re.compile(
    "x-.*|build|container_name|depends_on|expose|healthcheck|hostname|init|labels|logging|networks"
    "|profiles|pull_policy|read_only|restart|stdin_open|stop_.*|tty"
)
_SERVER = re.compile(r"llama[.-]?cpp|llama-server|LLAMA_ARG_|\.gguf")
_UP_VALUES = ("--pull", "--scale", "-t", "--timeout", "--wait-timeout", "--attach", "--no-attach")
_SHELLS = ("sh", "bash")


def is_compose(words: Sequence[str]) -> bool:
    names = [Path(word).stem for word in words[:3]]
    return any(
        f"{runner}-compose" in names or (runner in names and "compose" in names)
        for runner in RUNNERS
    )


def service_command(typed: Typed, folder: Path) -> Typed:
    words = typed.words
    verb = next((at for at, word in enumerate(words) if word in ("up", "start")), len(words))
    start, rest = words[:verb], words[verb:]
    named = [
        word
        for before, word in pairwise(rest)
        if not word.startswith("-") and before not in _UP_VALUES
    ]
    project = _project([*start, "config", *named], os.environ | typed.env, folder)
    name = _chosen(project["services"], named, start)
    service = project["services"][name]
    entrypoint, arguments = _program(service)
    options = [*_options(service), *_volumes(service, project), *_gpus(service), *entrypoint]
    if not (service.get("ports") or Arguments(arguments).has("--port")):
        arguments += ["--port", _variables(service).get("LLAMA_ARG_PORT", "8080")]
    runner = words[: words.index("compose")] if "compose" in words[:3] else None
    runner = runner or [words[0].removesuffix(".exe").removesuffix("-compose")]
    image = service.get("image") or f"{project.get('name')}-{name}"
    command = [*runner, "run", *options, image, *arguments]
    return replace(
        typed,
        words=[word.replace("$$", "$") for word in command],
        findings=list(_left_out(service)),
        found_in=f"the compose file, service {name}",
    )


def _project(command: list[str], env: dict[str, str], folder: Path) -> dict[str, Any]:
    refuse_beside_a_server(command, folder, env.get("PATH"))
    try:
        done = subprocess.run(
            command, capture_output=True, stdin=subprocess.DEVNULL, env=env, cwd=folder, timeout=30
        )
        project = None if done.returncode else yaml.safe_load(done.stdout)
    except (OSError, subprocess.TimeoutExpired, yaml.YAMLError) as error:
        raise SuiteError(
            f"`{command_line(command)}` gave no answer that we can read. Check that it runs here."
        ) from error
    if not isinstance(project, dict) or not isinstance(project.get("services"), dict):
        said = Secrets([], env).scrubbed(done.stderr.decode(errors="replace").strip()[-300:])
        raise SuiteError(f"`{command_line(command)}` failed: {said or 'it lists no services'}")
    return project


def _chosen(services: dict[str, Any], named: list[str], start: list[str]) -> str:
    if len(named) == 1 and named[0] in services:
        return named[0]
    servers = [name for name, own in services.items() if _is_server(own)]
    if len(servers) != 1:
        raise SuiteError(
            f"Name the service that runs llama-server: {command_line(start)} up NAME. "
            f"It has: {', '.join(servers or services) or 'none'}, besides any in another profile."
        )
    return servers[0]


def _is_server(service: dict[str, Any]) -> bool:
    """A client's variables may hold the server's address, so their values don't count."""
    told = [*map(service.get, ("image", "command", "entrypoint")), *_variables(service)]
    return bool(_SERVER.search(json.dumps(told)))


def _as_list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [] if value is None else [value]


def _words(value: Any) -> list[str]:
    return shlex.split(value) if isinstance(value, str) else list(map(str, value or ()))


def _program(service: dict[str, Any]) -> tuple[list[str], list[str]]:
    """The option that sets the entry point, and the arguments."""
    entrypoint, arguments = _words(service.get("entrypoint")), _words(service.get("command"))
    whole = [*entrypoint, *arguments]
    if len(whole) == 3 and Path(whole[0]).name in _SHELLS and whole[1] == "-c":
        line = whole[2].replace("\\\n", " ").strip().removeprefix("exec ")
        if not re.search(r"[$;&|<>`\n]", line):  # one plain command, which needs no shell
            entrypoint, arguments = shlex.split(line), []
    return (["--entrypoint", entrypoint[0]] if entrypoint else []), [*entrypoint[1:], *arguments]


def _variables(service: dict[str, Any]) -> dict[str, str]:
    given = service.get("environment") or {}
    if isinstance(given, list):
        given = dict(line.split("=", 1) for line in given if "=" in line)
    return {name: str(value) for name, value in given.items() if value is not None}


def _options(service: dict[str, Any]) -> Iterator[str]:
    yield from ["--privileged"] if service.get("privileged") else []
    yield from ["--network", "host"] if service.get("network_mode") == "host" else []
    for key, flag in _FLAGS.items():
        for value in _as_list(service.get(key)):
            yield from (flag, _short_form(value))
    for path in _as_list(service.get("env_file")):
        yield from ("--env-file", path["path"] if isinstance(path, dict) else path)
    for name, value in _variables(service).items():
        yield from ("-e", f"{name}={value}")
    for port in service.get("ports") or ():
        inner = port["target"] if isinstance(port, dict) else str(port).rpartition(":")[2]
        outer = port.get("published", inner) if isinstance(port, dict) else inner
        yield from ("-p", f"{outer}:{inner}")
    for name, limit in (service.get("ulimits") or {}).items():
        both = f"{limit['soft']}:{limit['hard']}" if isinstance(limit, dict) else limit
        yield from ("--ulimit", f"{name}={both}")
    limits = _resources(service).get("limits") or {}
    for key in ("cpus", "memory"):
        yield from (f"--{key}", str(limits[key])) if key in limits else ()


def _short_form(value: Any) -> str:
    if not isinstance(value, dict):
        return str(value)
    is_cdi_name = "=" in str(value.get("source"))  # nvidia.com/gpu=all
    return str(value["source"] if is_cdi_name else f"{value.get('source')}:{value.get('target')}")


def _resources(service: dict[str, Any]) -> dict[str, Any]:
    return dict((service.get("deploy") or {}).get("resources") or {})


def _volumes(service: dict[str, Any], project: dict[str, Any]) -> Iterator[str]:
    for volume in service.get("volumes") or ():
        if isinstance(volume, str):
            yield from ("-v", volume)
        elif source := volume.get("source"):
            named = (project.get("volumes") or {}).get(source) or {}
            modes = ["ro"] if volume.get("read_only") else []
            modes += _as_list((volume.get("bind") or {}).get("selinux"))
            parts = [named.get("name", source), volume["target"], ",".join(modes)]
            yield from ("-v", ":".join(filter(None, parts)))


def _gpus(service: dict[str, Any]) -> Iterator[str]:
    reserved = (_resources(service).get("reservations") or {}).get("devices") or []
    for request in [*_as_list(service.get("gpus")), *reserved]:
        request = request if isinstance(request, dict) else {}
        ids, count = list(map(str, request.get("device_ids") or ())), request.get("count", -1)
        if request.get("driver") == "cdi":
            yield from (word for name in ids for word in ("--device", name))
        elif ids:
            yield from ("--gpus", f'"device={",".join(ids)}"')
        else:
            yield from ("--gpus", "all" if count == -1 else str(count))


def _left_out(service: dict[str, Any]) -> Iterator[Finding]:
    for key in service:
        if not (key in _FLAGS or _READ_APART.fullmatch(key) or _WITHOUT_EFFECT.fullmatch(key)):
            yield Finding(
                "left-out",
                f"The service's `{key}` was left out. If it matters, give a `docker run` command.",
            )
