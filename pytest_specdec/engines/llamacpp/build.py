"""One llama.cpp build: its identity, its flags, and the GPUs that it lists and uses."""

import os
import re
import shutil
import subprocess
import sys
import time
from collections.abc import Mapping, Sequence
from contextlib import closing, suppress
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path

import psutil

from pytest_specdec.cache import cache_dir, digest, file_sha256
from pytest_specdec.engines.llamacpp import log
from pytest_specdec.engines.llamacpp.arguments import Arguments
from pytest_specdec.engines.llamacpp.help_text import Help
from pytest_specdec.engines.llamacpp.written_files import Latch, OutOfReachError, writer_of
from pytest_specdec.errors import BrokenBuildError
from pytest_specdec.machine.device import Device, Gpu
from pytest_specdec.machine.process import FIRST_NOTICE_S, NOTICE_EVERY_S, free_port, listens
from pytest_specdec.machine.running_servers import OUR_MARK, is_script, refuse_beside_a_server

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
_ANSWER_S, _POLL_S = 120, 0.05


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
        status, said = _ask([binary, "--help"], variables)
        if _SERVE_COMMAND.search(said) and not Help(said).first("--port"):
            subcommand = ("serve",)
            status, said = _ask([binary, *subcommand, "--help"], variables)
        flags = Help(said)
        if not flags.first("-m", "--model"):  # some forks print their help and exit with 1
            last = " ".join(said.strip().splitlines()[-3:])
            raise BrokenBuildError(
                f"`{binary} --help` exited with status {status}: {last} Give another build."
                if status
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
        status, said = _ask([*self.program, "--list-devices"], self.variables)
        if status:
            last = log.likely_cause(said)
            raise BrokenBuildError(f"{self.binary} can't list its devices: {last}. Give another.")
        return listed_gpus(said)

    @cached_property
    def system_info(self) -> str:
        """Recent builds log it only at trace level, so start one at that level with no model."""
        if not self.help.first("-lv"):
            return ""
        address = "--host", "127.0.0.1", "--port", str(free_port())
        command = [*self.program, "-lv", "4", "-m", os.devnull, *address]
        return log.system_info(_ask(command, self.variables)[1])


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
    linked = _output_of([*lister, program], variables)[1] if shutil.which(lister[0]) else ""
    apart = {Path(path).resolve().parent for path in re.findall(r"(/\S*/libggml\S*)", linked)}
    return near | libraries_in(
        *(p / sub for p in apart for sub in (".", "../libexec", "ggml/backends0"))
    )


def _ask(command: Sequence[str | Path], variables: Mapping[str, str]) -> tuple[int, str]:
    refuse_beside_a_server(list(map(str, command)), Path.cwd(), variables.get("PATH"))
    return _output_of(command, variables)


def _output_of(command: Sequence[str | Path], variables: Mapping[str, str]) -> tuple[int, str]:
    needed = {name: value for name, value in variables.items() if not name.startswith("LLAMA_")}
    latch = Latch({})
    held = latch.variables if is_script(Path(command[0])) else {}
    try:
        process = subprocess.Popen(
            command,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            encoding="utf-8",
            errors="replace",
            env=child_environment() | needed | held | {OUR_MARK: "1"},
        )
    except OSError as error:
        latch.close()
        raise BrokenBuildError(f"Can't run {command[0]}: {error}. Give another build.") from error
    with closing(latch), process:
        try:
            said = _answer(process, command, latch)
        finally:
            for member in _family(process):
                with suppress(psutil.Error):
                    member.kill()
    return process.returncode, said


def _answer(process: "subprocess.Popen[str]", command: Sequence[str | Path], latch: Latch) -> str:
    started, next_notice = time.monotonic(), FIRST_NOTICE_S
    while (waited := time.monotonic() - started) < _ANSWER_S:
        with suppress(subprocess.TimeoutExpired):
            return process.communicate(timeout=_POLL_S)[0]
        if latch.holds() and (writer := writer_of(_family(process))):
            raise OutOfReachError.of(writer)
        latch.release()
        if "--help" in command and any(map(listens, _family(process))):
            raise BrokenBuildError(
                f"{command[0]} starts a server when it is asked for --help. "
                "Give the program that it runs."
            )
        if waited >= next_notice:
            next_notice += NOTICE_EVERY_S
            print(f"specdec: waiting for the build to answer ({waited:.0f} s)", file=sys.stderr)
    raise BrokenBuildError(f"{command[0]} gave no answer in {_ANSWER_S} s. Give another build.")


def _family(process: "subprocess.Popen[str]") -> list[psutil.Process]:
    if process.poll() is None:
        with suppress(psutil.Error):
            first = psutil.Process(process.pid)
            return [first, *first.children(recursive=True)]
    return []
