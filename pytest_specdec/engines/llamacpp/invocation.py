"""A command that is ready to run, whoever wrote it, with its fingerprint and its state."""

import os
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import platformdirs
import psutil

from pytest_specdec.cache import digest, file_sha256
from pytest_specdec.engines.llamacpp.arguments import DRAFT_REPO, Arguments
from pytest_specdec.engines.llamacpp.build import Build
from pytest_specdec.engines.llamacpp.drafting import draft_limit
from pytest_specdec.engines.llamacpp.memory import memory_needed
from pytest_specdec.engines.llamacpp.models.source import Model
from pytest_specdec.engines.llamacpp.written_files import OUTPUTS
from pytest_specdec.kinds import Kind
from pytest_specdec.machine import nvidia
from pytest_specdec.machine.device import Device, ListsGpus, Memory
from pytest_specdec.masking import hidden, is_credential, matters
from pytest_specdec.records import Finding
from pytest_specdec.records.runs import UNIDENTIFIED
from pytest_specdec.scrubbing import Secrets
from pytest_specdec.shell import short_path
from pytest_specdec.suite import Cell

_FIT_MARGIN = 2**30  # what --fit leaves free on each GPU
_THREAD_FLAGS = ("-t", "-tb", "-td", "-tbd")
# What these name can change while the command stays the same.
_ELSEWHERE = ("-hf", "--hf-repo", "-mu", "--model-url", "-mmu", "-dr", "--rpc", *DRAFT_REPO)
_LIST_SEPARATOR = re.compile(r",|(?<!\b[A-Za-z]):")  # of a.gguf:0.5,b.gguf, and not of C:
_CONFIG = "llama.cpp/config.ini"
# Each with its flags, and the values that leave it off.
_UNPROBED = {
    "saved slots": (("--slot-save-path",), ()),
    "cache reuse": (("--cache-reuse",), ("0",)),
    "context shift": (("--context-shift",), ()),
    "adapters": (("--lora", "--lora-scaled"), ()),
    "a lookup cache on disk": (("--lookup-cache-dynamic", "-lcd"), ()),
}


@dataclass(frozen=True, kw_only=True)
class Invocation:
    cell: Cell
    timeout: float | None
    command: list[str] = field(repr=False)
    environment: dict[str, str] = field(repr=False)
    given: Arguments  # what the server will make of both
    build: Build | None  # None behind a wrapper
    lister: ListsGpus | None  # None if the server can't be asked for its GPUs
    device: Device
    kind: Kind | None
    target: Model | None  # None if it isn't here to read
    draft: Model | None
    typed_variables: dict[str, str] = field(default_factory=dict, repr=False)
    folder: Path = field(default_factory=Path.cwd)
    stop: Sequence[str] = ()
    # From the port to the server's processes, where they are not our children.
    processes_at: Callable[[int], list[psutil.Process]] | None = None
    say: Callable[[str], None] = print
    filtered: Callable[[dict[str, Any]], dict[str, Any]] = dict
    may_be_absent: bool = True  # otherwise a command that can't run is the user's mistake
    if_silent: Finding | None = None  # reported if the server turns out not to draft

    @property
    def has_one_thread(self) -> bool:
        """The other flags follow -t, unless they are given."""
        counts = {self.given.value(flag) for flag in _THREAD_FLAGS}
        return self.given.value("-t") == "1" and counts <= {"1", None}

    def on_one_thread(self) -> "Invocation":
        """Of a flag that comes twice, the server takes the last."""
        known = filter(self.given.help.first, _THREAD_FLAGS)
        return replace(self, command=[*self.command, *(w for flag in known for w in (flag, "1"))])

    @property
    def shown(self) -> list[str]:
        return [short_path(word) for word in hidden(OUTPUTS.out_of_command(self.command))]

    @property
    def k_limit(self) -> int | None:
        return draft_limit(self.given, self.kind) if self.kind else None

    @cached_property
    def secrets(self) -> Secrets:
        return Secrets(self.command, self.environment, self.typed_variables, self.folder)

    @cached_property
    def memory(self) -> Memory | None:
        """With every layer and the whole context, so that --fit has no cause to shrink either."""
        given, on_gpu = self.given, bool(self.device.gpus)
        if not self.target or (given.names_a_draft and not self.draft):
            return None
        if not self.lister and (not self.build or nvidia.all_cards()):  # it may be on any device
            return None
        needs = memory_needed([self.target, *filter(None, [self.draft])], given, on_gpu)
        projector = self.folder / (given.value("--mmproj") or "")
        more = projector.stat().st_size if os.path.isfile(projector) else 0  # noqa: PTH113
        if on_gpu and given.help.first("--fit") and given.value("--fit") != "off":
            more += _FIT_MARGIN * len(self.device.gpus)
        if self.device.shares_ram:
            return Memory(needs.device + needs.host + more)
        return replace(needs, device=needs.device + more)


def fingerprint(
    build: Build | None, given: Arguments, typed: Mapping[str, str], folder: Path
) -> str:
    """Of the variables that matter or are `typed`, and of each file that the command names."""
    if build is None or build.is_wrapper or given.has(*_ELSEWHERE):
        return UNIDENTIFIED
    variables = {
        name: value
        for name, value in given.env.items()
        if matters(name) or (name in typed and not is_credential(name))
    }
    words = [*(word for item in given.items for word in item.words), *variables.values()]
    names = {part for word in words for part in (word, *_LIST_SEPARATOR.split(word))}
    paths = [folder / os.path.expanduser(name) for name in names]  # noqa: PTH111
    home = given.env.get("XDG_CONFIG_HOME") or platformdirs.user_config_dir(roaming=True)
    paths += [Path(home, _CONFIG), Path("/etc", _CONFIG)]
    # Path.is_file would raise on an argument that is too long for a path.
    return digest([variables, sorted(map(file_sha256, filter(os.path.isfile, paths)))])


def unprobed_features(given: Arguments) -> list[str]:
    return [
        f"{name} ({flags[0]})"
        for name, (flags, off) in _UNPROBED.items()
        if given.has(*flags) and given.value(*flags) not in off
    ]


def sleeps_after(given: Arguments) -> float | None:
    seconds = given.number("--sleep-idle-seconds") or 0
    return seconds if seconds > 0 else None


def media_of(properties: Mapping[str, Any]) -> list[str]:
    """The server tells, since it may fetch a projector along with the model."""
    taken = properties.get("modalities")
    if not isinstance(taken, dict):
        return []
    return [name for name in ("vision", "audio") if taken.get(name)]


def shares_context(given: Arguments, slots: int | None) -> bool:
    """A server that chooses the number of slots itself also gives them one cache."""
    if (slots or 1) < 2:
        return False
    if (given.number("-np", "--parallel") or -1) < 0:
        return True
    switches = given.named("--kv-unified", "--no-kv-unified")  # one option, of which the last wins
    return bool(switches) and switches[-1].flag in ("--kv-unified", "-kvu")
