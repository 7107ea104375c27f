"""A launch script. It is run until it starts its server, whose command is then taken over."""

import os
import re
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import psutil

from pytest_specdec.engines.llamacpp import log
from pytest_specdec.engines.llamacpp.arguments import ROUTER_FLAGS, TARGET_FLAGS
from pytest_specdec.engines.llamacpp.build import is_script
from pytest_specdec.engines.llamacpp.own.typed import Typed, names_the_server
from pytest_specdec.engines.shared.as_typed import MAX_FILE_BYTES
from pytest_specdec.engines.shared.container import RUNNERS
from pytest_specdec.errors import ServerError, SuiteError
from pytest_specdec.keys import hidden
from pytest_specdec.machine.process import ServerProcess, listens
from pytest_specdec.records import Finding
from pytest_specdec.registry import DEFAULT_ENGINE, engine_of
from pytest_specdec.scrubbing import Secrets

_PATIENCE_S, _POLL_S = 600, 0.005
_SHELLS_OWN = ("_", "SHLVL", "PWD", "OLDPWD")
_MODEL_VARIABLES = ("LLAMA_ARG_MODEL", "LLAMA_ARG_HF_REPO", "LLAMA_ARG_MODELS_")
_RUNNER = f"(?:{'|'.join(RUNNERS)})"
_ELSEWHERE = re.compile(rf"(?<![\w.-])(?:({_RUNNER})\b.*\s(?:run|up|start|exec)\s|(ssh)\s)")
_DETACHES = re.compile(
    rf"(?<![\w.-])(?:({_RUNNER})\b.*\s(?:-[it]*d[it]*|--detach|start)\s"
    r"|(systemctl|launchctl|service)\s(?:.*\s)?(?:(?:re)?start|load|--now)\s"
    r"|(tmux)\s+(?:new|send)|(screen)\s+-|(systemd-run)\s(?!.*--scope)|(ssh)\s(?!.*-tt))"
)
_KILLS = re.compile(r"\b(?:pkill|killall|taskkill|fuser\s.*-k|xargs\s.*kill|kill\s.*(?:\$\(|`))")
_NAMES_A_MODEL = re.compile(r"\s(?:-m|--model|-hf|--hf-repo)\s+\S*(?:gguf|\$|/)")
_IN_BACKGROUND = re.compile(r"(?<!&)&[ \t]*$", re.MULTILINE)
_INSTEAD = {"systemctl": "the path of its .service file", "ssh": "its command, on that machine,"}
_PLACES_IT = re.compile(r"\b(numactl|taskset)\s")
_PASSES_ON = re.compile(r"\$\{?[@*]|%\*")
_NOT_RUN = re.compile(r"^\s*(#|rem\s|::|echo\s[^;&|]*$|printf\s).*", re.MULTILINE | re.IGNORECASE)


def runs_elsewhere(typed: Typed, folder: Path) -> bool:
    """Whether it hands its server to another program. One that we couldn't stop is refused."""
    text = _what_it_runs(typed, folder)
    if harm := _why_not_to_run(text):
        name = hidden(typed.words)[0]
        raise SuiteError(
            f"{name} {harm}, so it was not run. Give the server's own command instead."
        )
    elsewhere = _ELSEWHERE.search(text)
    is_wrapper = typed.has_port and (_PASSES_ON.search(text) or not _scripts(typed, folder))
    if found := _DETACHES.search(text) or (None if is_wrapper else elsewhere):
        program = next(filter(None, found.groups()))
        usual = f"that `{program}` line" if re.match(_RUNNER, program) else "its command"
        instead = _INSTEAD.get(program, usual)
        raise SuiteError(
            f"{hidden(typed.words)[0]} starts a server through {program}, where we couldn't stop "
            f"it, so it was not run. Give {instead} instead."
        )
    return bool(elsewhere)


def _why_not_to_run(text: str) -> str | None:
    if _KILLS.search(text):
        return "ends other processes, which may include a server of yours"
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
    name, env = hidden(typed.words)[0], os.environ | typed.env
    process = ServerProcess(typed.words, env=env, folder=folder, stop=typed.stop, observed=True)
    seen: list[Typed] = []

    def has_started() -> bool:
        family = process.family()
        seen.extend(filter(None, map(server_command, family)))
        return bool(seen) or any(map(listens, family))

    try:
        with suppress(ServerError):
            process.wait_until(
                has_started,
                _PATIENCE_S,
                lambda waited: say(
                    f"specdec: waiting for {name} to start a server ({waited:.0f} s)"
                ),
                _POLL_S,
            )
    finally:
        said = Secrets(typed.words, env, typed.env, folder).scrubbed(process.stop())
    if not seen:
        raise SuiteError(
            f"We ran {name}, and saw it start no llama-server. It said: {log.likely_cause(said)}\n"
            "If your server is running already, stop it. Or give llama-server's own command."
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
        env=seen[0].env,
        folder=seen[0].folder,
        stop=[],
        found_in=scripts[-1] if scripts else typed.found_in or "your command",
    )


def server_command(process: psutil.Process) -> Typed | None:
    """None unless it is a llama-server."""
    with suppress(psutil.Error, OSError):
        words, env, folder = process.cmdline(), process.environ(), Path(process.cwd())
        has_model = {*TARGET_FLAGS, *ROUTER_FLAGS} & set(words) or any(
            name.startswith(_MODEL_VARIABLES) for name in env
        )
        if not has_model or "--help" in words or "--version" in words:
            return None
        program = Path(process.exe())
        # A server that is itself a script follows its interpreter.
        own = [at for at, word in enumerate(words[:3]) if names_the_server(word)]
        if own and own[0] and is_script(folder / words[own[0]]):
            program, words = folder / words[own[0]], words[own[0] :]
        elif own[:1] != [0] and not (listens(process) and ".gguf" in " ".join(words)):
            return None
        changed = {
            name: value
            for name, value in env.items()
            if os.environ.get(name) != value and name not in _SHELLS_OWN
        }
        return Typed(words=[str(program), *words[1:]], env=changed, folder=folder)
    return None
