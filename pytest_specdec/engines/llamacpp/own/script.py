"""A launch script. It is run until it starts its server, whose command is then taken over."""

import os
import re
from collections.abc import Callable
from contextlib import closing, suppress
from dataclasses import replace
from pathlib import Path

import psutil

from pytest_specdec.engines.llamacpp import log
from pytest_specdec.engines.llamacpp.arguments import ROUTER_FLAGS, TARGET_FLAGS
from pytest_specdec.engines.llamacpp.known import names_the_server
from pytest_specdec.engines.llamacpp.own.typed import ASK_IT, Typed
from pytest_specdec.engines.llamacpp.written_files import OUTPUTS, Latch, OutOfReachError, writer_in
from pytest_specdec.engines.shared.commands import MAX_FILE_BYTES
from pytest_specdec.errors import ServerError, SuiteError, remedy
from pytest_specdec.known import RUNNERS
from pytest_specdec.machine.process import ServerProcess, listens
from pytest_specdec.machine.running_command import with_its_program
from pytest_specdec.machine.running_servers import OUR_MARK, is_script
from pytest_specdec.masking import hidden
from pytest_specdec.records import Finding
from pytest_specdec.registry import DEFAULT_ENGINE, engine_of
from pytest_specdec.scrubbing import Secrets

_PATIENCE_S, _POLL_S = 600, 0.005
_NOT_THE_SCRIPTS = ("_", "SHLVL", "PWD", "OLDPWD", OUR_MARK)
_MODEL_VARIABLES = ("LLAMA_ARG_MODEL", "LLAMA_ARG_HF_REPO", "LLAMA_ARG_MODELS_")
_RUNNER = f"(?:{'|'.join(RUNNERS)})"
_ELSEWHERE = re.compile(rf"(?<![\w.-])({_RUNNER})\b.*\s(?:run|up|start|exec)\s")
_DETACHES = re.compile(
    rf"(?<![\w.-])(?:({_RUNNER})\b.*\s(?:-[it]*d[it]*|--detach|start)\s"
    r"|(systemctl|launchctl|service)\s(?:.*\s)?(?:(?:re)?start|load|--now)\s"
    r"|(tmux)\s+(?:new|send)|(screen)\s+-|(systemd-run)\s(?!.*--scope)|(ssh)\s)"
)
_NAMES_A_MODEL = re.compile(r"\s(?:-m|--model|-hf|--hf-repo)\s+\S*(?:gguf|\$|/)")
_IN_BACKGROUND = re.compile(r"(?<!&)&[ \t]*$", re.MULTILINE)
_INSTEAD = {"systemctl": "the path of its .service file", "ssh": "its command, on that machine,"}
_PLACES_IT = re.compile(r"\b(numactl|taskset)\s")
_PASSES_ON = re.compile(r"\$\{?[@*]|%\*")
_NOT_RUN = re.compile(r"^\s*(#|rem\s|::|echo\s[^;&|]*$|printf\s).*", re.MULTILINE | re.IGNORECASE)


def runs_elsewhere(typed: Typed, folder: Path) -> bool:
    """Whether it hands its server to another program. One that we couldn't stop is refused."""
    text = _what_it_runs(typed, folder)
    if why := _why_not_one_server(text):
        name = hidden(typed.words)[0]
        raise SuiteError(f"{name} {why}, so it was not run. Give the server's own command instead.")
    elsewhere = _ELSEWHERE.search(text)
    is_wrapper = typed.has_port and (_PASSES_ON.search(text) or not _scripts(typed, folder))
    if found := _DETACHES.search(text) or (None if is_wrapper else elsewhere):
        program = next(filter(None, found.groups()))
        usual = f"that `{program}` line" if re.match(_RUNNER, program) else "its command"
        instead = _INSTEAD.get(program, usual)
        raise SuiteError(
            f"{hidden(typed.words)[0]} starts a server through {program}, where we couldn't stop "
            f"it, so it was not run. Give {instead} instead. {ASK_IT}"
        )
    if elsewhere and (writer := writer_in(text.split())):  # no latch reaches that far
        raise OutOfReachError.of(writer)
    return bool(elsewhere)


def _why_not_one_server(text: str) -> str | None:
    if len(_NAMES_A_MODEL.findall(text)) > 1 and _IN_BACKGROUND.search(text):
        return "may start several servers"
    if (engine := engine_of(text.split())) != DEFAULT_ENGINE:
        return f"starts {engine}"
    return None


def _scripts(typed: Typed, folder: Path) -> list[Path]:
    paths = (folder / word for word in typed.words[:3] if not names_the_server(word))
    return [path for path in paths if os.path.isfile(path) and is_script(path)]  # noqa: PTH113


def _what_it_runs(typed: Typed, folder: Path) -> str:
    own = next((at for at, word in enumerate(typed.words) if word in TARGET_FLAGS), None)
    texts = [" ".join(typed.words[:own])]
    for path in _scripts(typed, folder):
        with path.open(encoding="utf-8", errors="replace") as file:
            texts.append(file.read(MAX_FILE_BYTES))
    return _NOT_RUN.sub("", "\n".join([*texts, ""])).replace("\\\n", " ")


def started_by(typed: Typed, folder: Path, say: Callable[[str], None]) -> Typed:
    """The server is stopped as soon as it is seen, before it has loaded its model."""
    name, env = hidden(typed.words)[0], OUTPUTS.out_of_environment(os.environ | typed.env)
    latch = Latch(env)
    seen: list[Typed] = []

    def has_started() -> bool:
        is_held, family = latch.holds(), process.family()
        seen.extend(filter(None, (command_if_a_server(member, is_held) for member in family)))
        if not seen:
            latch.release()  # it was only asked for its version, say
        return bool(seen) or any(map(listens, family))

    def tell(waited: float) -> None:
        say(f"specdec: waiting for {name} to start a server ({waited:.0f} s)")

    with closing(latch):
        process = ServerProcess(
            typed.words,
            env=env | latch.variables,
            folder=folder,
            stop=typed.stop,
            observed=True,
        )
        try:
            with suppress(ServerError):
                process.wait_until(has_started, _PATIENCE_S, tell, _POLL_S)
        finally:
            said = Secrets(typed.words, env, typed.env, folder).scrubbed(process.stop())
    if not seen:
        raise SuiteError(
            f"We ran {name}, and saw it start no llama-server. It said: {log.likely_cause(said)}\n"
            f"{ASK_IT} {remedy('For another kind of server, give --baseline-command too.')}"
        )
    scripts = [path.name for path in _scripts(typed, folder)]
    findings = list(typed.findings)
    if placed := _PLACES_IT.search(_what_it_runs(typed, folder)):
        text = f"The script's {placed[1]} was left out. To keep it, give that whole line instead."
        findings.append(Finding("left-out", text))
    return replace(
        typed,
        findings=findings,
        words=seen[0].words,
        env=dict(item for item in seen[0].env.items() if item not in latch.variables.items()),
        folder=seen[0].folder,
        stop=[],
        found_in=scripts[-1] if scripts else typed.found_in or "your command",
    )


def command_if_a_server(process: psutil.Process, is_held: bool = False) -> Typed | None:
    """None unless it is a llama-server. One that `is_held` by a latch can't listen yet."""
    with suppress(psutil.Error, OSError):
        words, env, folder = process.cmdline(), process.environ(), Path(process.cwd())
        has_model = {*TARGET_FLAGS, *ROUTER_FLAGS} & set(words) or any(
            name.startswith(_MODEL_VARIABLES) for name in env
        )
        # A process has no words while it ends, or turns into another program.
        if not (words and has_model) or "--help" in words or "--version" in words:
            return None
        command = with_its_program(process, words, env.get("PATH"))
        serves = listens(process) or (is_held and "--port" in words and not process.children())
        is_named = names_the_server(words[0]) or names_the_server(command[0])
        if not (is_named or (serves and ".gguf" in " ".join(words))):
            return None
        changed = {
            name: value
            for name, value in env.items()
            if os.environ.get(name) != value and name not in _NOT_THE_SCRIPTS
        }
        return Typed(words=command, env=changed, folder=folder)
    return None
