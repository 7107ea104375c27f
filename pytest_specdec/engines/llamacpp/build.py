"""One llama.cpp build: its identity, its flags, and the GPUs that it lists and uses."""

import os
import re
import shutil
import subprocess
import sys
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property, partial
from pathlib import Path

from pytest_specdec.cache import cache_dir, digest, file_sha256
from pytest_specdec.engines.llamacpp import log
from pytest_specdec.engines.llamacpp.arguments import Arguments
from pytest_specdec.engines.llamacpp.asking import ANSWER_S, Said, ask
from pytest_specdec.engines.llamacpp.help_text import Help
from pytest_specdec.errors import BrokenBuildError
from pytest_specdec.machine.device import Device, Gpu
from pytest_specdec.machine.process import (
    NO_STATUS,
    ServerProcess,
    free_port,
    listens,
)
from pytest_specdec.machine.running_servers import is_script

_DEVICE = re.compile(r"^\s+(\w+): (.*?)(?: \(\d+ MiB, (\d+) MiB free\))?\r?$", re.MULTILINE)
_NOT_A_GPU = re.compile(r"^(BLAS|CPU|AMX|RPC)|llvmpipe|SwiftShader")
_VULKAN_UMA = re.compile(r"ggml_vulkan: (\d+) = .*\| uma: ([01])")
_ROCM_CHIP = re.compile(r"Device (\d+): .*, (gfx\w+)")
_SHARES_RAM = re.compile(
    r"^(Metal|MTL)|Apple|(UHD|Iris|HD).* Graphics|Intel\(R\) (Arc\(TM\) )?(Graphics|\d+[TV] GPU)"
    r"|Radeon ?(\(TM\))? ?(Graphics|\d+[MS]|Vega \d{1,2} Graphics)|Ryzen|GB10|Orin|Thor|Tegra"
)
# A driver that is older than a card calls it "Radeon Graphics", and only its chip tells.
_AMD_CARD = re.compile(r"NAVI\d|GFX(90[068A]|9[45]\d|101[0-2]|103[0-24]|110[0-2]|12\d\d)", re.I)
_LIBRARY = re.compile(r"(lib)?(llama|ggml|mtmd)[\w.-]*\.(so[\d.]*|dylib|dll)")
_SERVE_COMMAND = re.compile(r"^\s+serve\s", re.MULTILINE)
LIBRARY_PATHS = ("LD_LIBRARY_PATH", "DYLD_LIBRARY_PATH")


def listed_gpus(said: str) -> list[Gpu]:
    """Those to use, from the output of --list-devices."""
    unified = {f"Vulkan{index}": uma == "1" for index, uma in _VULKAN_UMA.findall(said)}
    chips = {f"ROCm{index}": chip for index, chip in _ROCM_CHIP.findall(said)}
    gpus = []
    for name, text, free in _DEVICE.findall(said.partition("Available devices:")[2]):
        label = f"{name} {text} {chips.get(name, '')}"
        if not _NOT_A_GPU.search(label):
            by_name = bool(_SHARES_RAM.search(label)) and not _AMD_CARD.search(label)
            gpus.append(Gpu(name, text, int(free or 0), unified.get(name, by_name)))
    gpus = [gpu for gpu in gpus if not gpu.shares_ram] or gpus
    # A card can be listed under two backends. Its native one is the faster.
    native = [gpu for gpu in gpus if gpu.backend != "Vulkan"] or gpus
    return [gpu for gpu in native if gpu.backend == native[0].backend]


def used_by(given: Arguments, device: Device) -> Device:
    device = device.restricted_to(given.value("-dev", "--device"))
    if given.value("-sm", "--split-mode") == "none":
        main = given.number("-mg", "--main-gpu") or 0
        return device.split_as([index == main for index in range(len(device.gpus))])
    if split := given.value("-ts", "--tensor-split"):
        with suppress(ValueError):  # the server says so
            return device.split_as([float(weight) for weight in re.split("[,/]+", split)])
    return device


def child_environment() -> dict[str, str]:
    """Ours, without the variables and the config.ini that change settings unseen."""
    environment = {k: v for k, v in os.environ.items() if not k.startswith("LLAMA_")}
    nowhere = str(cache_dir() / "no-config")
    return environment | {"XDG_CONFIG_HOME": nowhere, "APPDATA": nowhere}


@dataclass(frozen=True)
class Build:
    name: str  # as the user gave it
    binary: Path
    id: str
    help: Help
    subcommand: tuple[str, ...] = ()  # `serve`, where the binary is all of llama.cpp's tools
    variables: Mapping[str, str] = field(default_factory=dict, repr=False, compare=False)

    @classmethod
    def inspect(cls, name: str, binary: Path, variables: Mapping[str, str] = {}) -> "Build":
        """`variables` are those that the user's command sets."""
        subcommand: tuple[str, ...] = ()
        said = _ask([binary, "--help"], variables)
        if _SERVE_COMMAND.search(said.text) and not Help(said.text).first("--port"):
            subcommand = ("serve",)
            said = _ask([binary, *subcommand, "--help"], variables)
        flags = Help(said.text)
        if not flags.first("-m", "--model"):  # some forks print their help and exit with 1
            last = " ".join(said.text.strip().splitlines()[-3:])
            raise BrokenBuildError(
                f"`{binary} --help` exited with status {said.status}: {last} Give another build."
                if not said.succeeded
                else f"{binary} is not llama-server: its --help has no --model."
            )
        real = binary.resolve()
        hashes = sorted(file_sha256(path) for path in {real, *_libraries(real, variables)})
        return cls(name, binary, digest(hashes), flags, subcommand, variables)

    @property
    def program(self) -> list[str]:
        """The words before the server's arguments."""
        return [str(self.binary), *self.subcommand]

    @property
    def is_wrapper(self) -> bool:
        """A script of the user's, whose hash says nothing of the server that it starts."""
        return is_script(self.binary) and self.binary.name != "llama-server"

    def gpus(self) -> list[Gpu]:
        """The GPUs to use, with the memory that is free now."""
        if not self.help.first("--list-devices"):
            return []
        said = _ask([*self.program, "--list-devices"], self.variables)
        if not said.succeeded:
            last = log.likely_cause(said.text)
            raise BrokenBuildError(f"{self.binary} can't list its devices: {last}. Give another.")
        return listed_gpus(said.text)

    @cached_property
    def system_info(self) -> str:
        """Recent builds log it only at trace level, so start one at that level with no model."""
        if not self.help.first("-lv"):
            return ""
        address = "--host", "127.0.0.1", "--port", str(free_port())
        command = [*self.program, "-lv", "4", "-m", os.devnull, *address]
        return log.system_info(_ask(command, self.variables).text)


def libraries_in(*folders: Path) -> set[Path]:
    found = (path for folder in folders for path in folder.glob("*"))
    return {path.resolve() for path in found if _LIBRARY.fullmatch(path.name) and path.is_file()}


def _libraries(program: Path, variables: Mapping[str, str]) -> set[Path]:
    searched = (part for name in LIBRARY_PATHS for part in variables.get(name, "").split(":"))
    prefix = program.parent.parent
    near = libraries_in(program.parent, prefix / "lib", prefix / "lib64")
    near |= libraries_in(*map(Path, filter(None, searched)))
    if any("ggml" in path.name for path in near):
        return near
    # A ggml that is installed apart, as Homebrew's and Debian's are, with its backends.
    lister = ["otool", "-L"] if shutil.which("otool") else ["ldd"]
    if not shutil.which(lister[0]):
        return near
    env, linked = _environment_with(variables), ""
    with suppress(subprocess.TimeoutExpired):
        done = subprocess.run([*lister, program], capture_output=True, env=env, timeout=ANSWER_S)
        linked = os.fsdecode(done.stdout)
    apart = {Path(path).resolve().parent for path in re.findall(r"(/\S*/libggml\S*)", linked)}
    return near | libraries_in(
        *(p / sub for p in apart for sub in (".", "../libexec", "ggml/backends0"))
    )


def _ask(command: Sequence[str | Path], variables: Mapping[str, str]) -> Said:
    def refuse_to_serve(process: ServerProcess) -> bool:
        if "--help" in command and any(map(listens, process.family())):
            raise BrokenBuildError(
                f"{command[0]} starts a server when it is asked for --help. "
                "Give the program that it runs."
            )
        return False

    said = ask(
        list(map(str, command)),
        _environment_with(variables),
        partial(print, file=sys.stderr),
        is_latched=is_script(Path(command[0])),
        serves_instead=refuse_to_serve,
    )
    if said.status == NO_STATUS:
        raise BrokenBuildError(f"Can't run {command[0]}: {said.text.strip()}. Give another build.")
    if said.status is None:
        raise BrokenBuildError(f"{command[0]} gave no answer in {ANSWER_S} s. Give another build.")
    return said


def _environment_with(variables: Mapping[str, str]) -> dict[str, str]:
    needed = {name: value for name, value in variables.items() if not name.startswith("LLAMA_")}
    return child_environment() | needed
