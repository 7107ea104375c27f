"""A `docker run` command, or that of a runner with the same options."""

import os
import re
import subprocess
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path, PurePosixPath

import psutil

from pytest_specdec.engines.shared.commands import text_of
from pytest_specdec.errors import SuiteError, remedy
from pytest_specdec.known import LABELLED, RUNNERS
from pytest_specdec.machine.process import PORT

_NAME = "specdec-{port}"
_DETACHED = re.compile(r"-[dit]+|--detach|--interactive|--tty")
_SWITCH = re.compile(
    r"-[ditqP]+|--(rmi?|init|privileged|read-only|replace|detach|interactive|tty|quiet|sig-proxy"
    r"|publish-all|no-\w+|oom-kill-disable|env-host|http-proxy|unsetenv-all|use-api-socket)"
)
_LONG_NAMES = {"-p": "--publish", "-e": "--env", "-v": "--volume", "--net": "--network"}
_REPLACED: tuple[str, ...] = (
    "--name",
    "--publish",
    "--restart",
    "--env-file",
    "-P",
    "--publish-all",
    "--cidfile",
)
_REPLACED += ("--sdnotify", "--cgroups")  # of a container that systemd runs
_VOLUME = re.compile(r"((?:[A-Za-z]:[\\/])?[^:]+):([^:]+)")


@dataclass(frozen=True)
class _Option:
    flag: str
    value: str
    words: tuple[str, ...]  # as typed


def is_container(words: Sequence[str]) -> bool:
    return any(Path(word).stem in RUNNERS for word in words[:2])


class Container:
    def __init__(self, words: Sequence[str], folder: Path) -> None:
        if "run" not in words[:4]:
            raise SuiteError(
                "A container needs `run`, or `compose up`. For one that is already running, "
                f"give {remedy('--running', '`url` in the suite')}."
            )
        self._folder, self._start = folder, list(words[: words.index("run") + 1])
        self._options: list[_Option] = []
        rest = list(words[len(self._start) :])
        while rest and rest[0].startswith("-"):
            self._options.append(_first_option(rest))
            del rest[: len(self._options[-1].words)]
        self._image, self.arguments = rest[:1], rest[1:]

    def _values(self, flag: str) -> list[str]:
        return [option.value for option in self._options if option.flag == flag]

    def _command(self, *words: str) -> list[str]:
        return [*(word for word in self._start if word not in ("run", "container")), *words]

    @property
    def stop(self) -> list[str]:
        return self._command("rm", "-f", _NAME)

    @property
    def shares_our_network(self) -> bool:
        return "host" in self._values("--network")

    def contained(self, server_port: str | None) -> list[str]:
        """Up to the image: in the foreground, on loopback, and under a name that we can stop."""
        kept = [
            word
            for option in self._options
            if option.flag not in _REPLACED and not _DETACHED.fullmatch(option.flag)
            for word in option.words
        ]
        # Written out, so that a baseline can do without those that turn speculation on.
        from_files = [word for line in self._lines_of_files() for word in ("-e", line)]
        published = [] if self.shares_our_network else self._published(server_port)
        ours = [LABELLED, "--name", _NAME, *published]
        return [*self._start, *ours, *from_files, *kept, *self._image]

    def _published(self, server_port: str | None) -> list[str]:
        ports = self._values("--publish")
        inner = [value[value.index(PORT) :].partition(":")[2] for value in ports if PORT in value]
        inner += [server_port or ""]
        inner += [value.rpartition(":")[2] for value in ports]
        if not any(inner):
            raise SuiteError("The container publishes no port. Add the server's: -p {port}:8080.")
        return ["-p", f"127.0.0.1:{PORT}:{next(filter(None, inner))}"]

    def _lines_of_files(self) -> list[str]:
        texts = (text_of(self._folder / name) for name in self._values("--env-file"))
        lines = (line.lstrip() for text in texts for line in text.splitlines())
        return [line for line in lines if line and not line.startswith("#")]

    def variables(self, ours: Mapping[str, str]) -> dict[str, str]:
        """Those that it is given. One with no value is taken from `ours`."""
        pairs = (line.partition("=") for line in [*self._lines_of_files(), *self._values("--env")])
        return {
            name: value if sign else ours[name]
            for name, sign, value in pairs
            if sign or name in ours
        }

    @property
    def visible_cards(self) -> str:
        """As CUDA_VISIBLE_DEVICES would name them on the host."""
        variables = self.variables(os.environ)
        given = " ".join([*self._values("--gpus"), *self._values("--device")])
        named = re.findall(r"(?:device|nvidia.com/gpu)=([\w,-]+)", given)
        cards = ",".join(named) or variables.get("NVIDIA_VISIBLE_DEVICES", "all")
        return variables.get("CUDA_VISIBLE_DEVICES", "all") if cards == "all" else cards

    @property
    def mounts(self) -> dict[PurePosixPath, str]:
        """From a place inside to its folder, or to the name of a volume."""
        volumes = filter(None, map(_VOLUME.match, self._values("--volume")))
        found = {PurePosixPath(match[2]): match[1] for match in volumes}
        for mount in self._values("--mount"):
            fields = dict(re.findall(r"(\w+)=([^,]*)", mount))
            inside = fields.get("target") or fields.get("dst") or fields.get("destination", "")
            found[PurePosixPath(inside)] = fields.get("source") or fields.get("src", "")
        return found

    def on_host(self, path: str) -> Path | None:
        inner, mounts = PurePosixPath(path), self.mounts
        place = next((place for place in (inner, *inner.parents) if place in mounts), None)
        if place is None or not re.search(r"^\.|[/\\]", mounts[place]):
            return None
        return self._folder / Path(mounts[place]).expanduser() / inner.relative_to(place)

    def processes_at(
        self, names_the_server: Callable[[str], bool], port: int
    ) -> list[psutil.Process]:
        """Empty where containers run in a virtual machine, whose numbers mean nothing here."""
        asked = self._command("inspect", "-f", "{{.State.Pid}}", _NAME.replace(PORT, str(port)))
        with suppress(OSError, ValueError, subprocess.SubprocessError, psutil.Error):
            told = subprocess.run(asked, capture_output=True, cwd=self._folder, timeout=30).stdout
            first = psutil.Process(int(told))
            family = [first, *first.children(recursive=True)]
            is_new = first.create_time() >= psutil.Process().create_time()
            if is_new and any(names_the_server(w) for own in family for w in own.cmdline()[:3]):
                return family
        return []


def _first_option(words: Sequence[str]) -> _Option:
    word = words[0]
    if _SWITCH.fullmatch(word):
        return _Option(word, "", (word,))
    if word.startswith("--"):
        flag, _, value = word.partition("=")
    else:
        flag, value = word[:2], word[2:].removeprefix("=")
    typed = tuple(words[: 2 if word == flag else 1])
    return _Option(_LONG_NAMES.get(flag, flag), typed[-1] if word == flag else value, typed)
