"""A llama-server that we launch, to measure it or so that it fetches its model."""

import logging
import math
import re
import tempfile
import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path, PureWindowsPath
from typing import Any

import psutil

from pytest_specdec.engine import Description, Identity, Launcher, Placement, Remarks, Weights
from pytest_specdec.engines.llamacpp import log
from pytest_specdec.engines.llamacpp.arguments import DRAFT_REPO, TARGET_ELSEWHERE, Arguments
from pytest_specdec.engines.llamacpp.client import Client
from pytest_specdec.engines.llamacpp.invocation import (
    Invocation,
    fingerprint,
    media_of,
    shares_context,
    sleeps_after,
    unprobed_features,
)
from pytest_specdec.engines.llamacpp.models.source import Model
from pytest_specdec.engines.llamacpp.written_files import (
    OUTPUTS,
    Latch,
    OutOfReachError,
    on_copies,
    writer_of,
)
from pytest_specdec.engines.shared.transport import Transport
from pytest_specdec.errors import (
    NoMemoryError,
    RequestError,
    ServerError,
    SpecdecError,
    UnsupportedError,
)
from pytest_specdec.kinds import kind_named
from pytest_specdec.machine.process import PORT, ServerProcess
from pytest_specdec.machine.running_servers import only_serves
from pytest_specdec.masking import hidden, hidden_digest, shown_variables
from pytest_specdec.records import Finding, Launch
from pytest_specdec.records.runs import UNIDENTIFIED
from pytest_specdec.shell import command_line, short_path

_PORT_TRIES = 3
_NORMAL_TOKEN = 1
_START_S, _START_S_PER_GB = 120, 30
_DOWNLOAD_S = 3600  # for a server that may have to fetch its model first
_REACH_S = 5  # from the log's word that it listens
_log = logging.getLogger(__name__)


def launcher_of(
    invocation: Invocation, identity: Identity, description: Description, remarks: Remarks
) -> Launcher:
    device, build, typed = invocation.device, invocation.build, invocation.typed_variables
    identified = fingerprint(build, invocation.given, typed, invocation.folder)
    return Launcher(
        open=partial(_launch, invocation),
        open_on_one_thread=partial(_launch, invocation.on_one_thread()) if build else None,
        command=invocation.shown,
        identity=identity,
        fingerprint=identified if invocation.target else UNIDENTIFIED,
        kind=invocation.kind,
        k_limit=invocation.k_limit,
        users=max(1, int(invocation.given.number("-np", "--parallel") or 1)),
        target=_weights(invocation.target),
        draft=_weights(invocation.draft),
        placement=Placement(
            device=device,
            hardware=device.hardware(build_has_gpu=bool(device.every_gpu) or not invocation.lister),
            memory=invocation.memory,
            free_memory=partial(device.free_memory, invocation.lister),
        ),
        description=replace(
            description,
            environment=OUTPUTS.out_of_environment(shown_variables(invocation.environment, typed)),
            hidden_digest=hidden_digest(invocation.command),
            one_thread=invocation.has_one_thread,
        ),
        remarks=replace(remarks, holds_state=unprobed_features(invocation.given)),
    )


def _weights(model: Model | None) -> Weights:
    return Weights(files=model.files, count=model.weights) if model else Weights()


class _HarmlessError(Exception):
    """A script's server writes no file. It starts again, since it took the latch for a template."""


def _launch(invocation: Invocation, keep_log: Callable[[str], None]) -> "Launched":
    for tries_left in reversed(range(_PORT_TRIES)):
        server = Launched(invocation, keep_log, is_latched=True)
        try:
            try:
                server.bring_up()
            except _HarmlessError:
                server.stop()
                server = Launched(invocation, keep_log, is_latched=False)
                server.bring_up()
            break
        except SpecdecError as error:
            said = server.stop()
            if isinstance(error, OutOfReachError):  # our refusal, of which its log knows nothing
                raise
            if not (tries_left and log.port_was_taken(said)):
                raise _start_error(invocation, error, said) from error
        except BaseException:
            server.stop()
            raise
    return server


def _start_error(invocation: Invocation, error: Exception, said: str) -> Exception:
    why = str(error) if isinstance(error, UnsupportedError) else log.cannot_run(said)
    if why and invocation.may_be_absent:
        what = f"this {invocation.kind.name} drafter" if invocation.kind else "this target"
        return UnsupportedError(f"this build can't run {what}: {why}")
    what = "failed on its first request" if isinstance(error, RequestError) else "didn't start"
    message = f"the server {what}: {error}. Its log says: {log.likely_cause(said)}\n"
    command = f"Command: {command_line(hidden(invocation.command))}"
    if isinstance(error, NoMemoryError) or log.out_of_memory(said):
        remedy = "It ran out of memory. Lower the context, use a smaller quant, or add --fit on."
        return NoMemoryError(f"{message}{remedy}\n{command}")
    return ServerError(message + command)


def _downloaded_bytes(processes: list[psutil.Process]) -> int:
    total = 0
    for process in processes:
        with suppress(psutil.Error, OSError):
            paths = {Path(file.path) for file in process.open_files()}
            total += sum(p.stat().st_size for p in paths if p.suffix == ".downloadInProgress")
    return total


def slots_of(properties: Mapping[str, Any]) -> int | None:
    return slots if isinstance(slots := properties.get("total_slots"), int) else None


def as_reported(properties: Mapping[str, Any]) -> dict[str, Any]:
    """The fields of a `Launch` that /props has."""

    def told(kind: type, table: Any, key: str) -> Any:
        value = table.get(key) if isinstance(table, Mapping) else None
        return value if isinstance(value, kind) else None

    return {
        "ctx": told(int, properties.get("default_generation_settings"), "n_ctx"),
        "slots": slots_of(properties),
        "build": told(str, properties, "build_info"),
        "model": _file_name(told(str, properties, "model_path")),
        "quant": told(str, properties, "model_ftype"),
    }


def _file_name(path: str | None) -> str | None:
    return PureWindowsPath(path).name if path else None  # which takes either slash


def _unseen_setting(config_file: Path, given: Arguments) -> str | None:
    """A key of speculation in llama.cpp's own config file that the command doesn't override."""
    with suppress(OSError):  # it may be in a container
        keys = re.findall(r"^\s*([\w-]+)\s*=", config_file.read_text("utf-8", "replace"), re.M)
        for flag, option in given.help.options.items():
            is_set = flag.lstrip("-") in keys or option.variable in keys
            if is_set and given.help.is_speculative(flag) and not given.has(flag):
                return flag.lstrip("-")
    return None


class Launched(Client):
    started: Launch

    def __init__(
        self, invocation: Invocation, keep_log: Callable[[str], None], is_latched: bool = False
    ) -> None:
        self._invocation, self._keep_log = invocation, keep_log
        given, device, setup = invocation.given, invocation.device, invocation.cell.setup
        api_key = invocation.secrets.api_key
        environment = OUTPUTS.out_of_environment(invocation.environment)
        may_fit = given.help.first("--fit") and given.number("-ngl") is None
        if device.gpus and may_fit and not given.has("-lv", "-v"):
            environment["LLAMA_ARG_LOG_VERBOSITY"] = "4"  # so that it logs the layers that fit
        cpus = device.cpus if device.pinned else ()
        self._scratch = tempfile.TemporaryDirectory(prefix="specdec-")
        command = on_copies(invocation.command, invocation.folder, Path(self._scratch.name))
        # A script may name a log only when it serves, and not when it is asked for --help.
        is_script = not only_serves(command, invocation.folder, environment.get("PATH"))
        self._latch = Latch(environment, is_set=is_script and is_latched)
        environment |= self._latch.variables
        self._process = ServerProcess(
            command, cpus, environment, folder=invocation.folder, stop=invocation.stop
        )
        self._in_container: list[psutil.Process] = []
        self._listening_since: float | None = None
        self._shown = command_line(hidden(self._process.command))
        _log.info("launching %s", self._shown)
        url = f"http://127.0.0.1:{self._process.port}{given.value('--api-prefix') or ''}"
        super().__init__(Transport(url, api_key), invocation.timeout, setup.concurrency or 1)
        self.filtered, self.resets = invocation.filtered, not setup.probed
        has_budget = (given.number("--reasoning-budget") or 0) > 0
        self.budget_message = given.value("--reasoning-budget-message") or (
            "" if has_budget else None
        )
        self.has_chat_template = not invocation.target or invocation.target.header.has_chat_template

    def bring_up(self) -> None:
        timeout, memory = self._invocation.timeout, self._invocation.memory
        if memory:
            patience = (timeout or _START_S) + _START_S_PER_GB * (memory.device + memory.host) / 1e9
        else:
            patience = timeout or _DOWNLOAD_S
        began = time.monotonic()
        self.wait(patience)
        self.load_s = time.monotonic() - began
        self.warm_up()  # some mismatched drafters load, and crash on first use
        self._read_log(self.log())

    def wait(self, patience: float) -> None:
        """Until it has loaded."""
        self._process.wait_until(self._is_up, patience, self._tell_wait)

    def _is_up(self) -> bool:
        process = self._process
        if self._latch.holds():
            writer = writer_of(process.family(), process.command)
            raise OutOfReachError.of(writer) if writer else _HarmlessError()
        if self.is_healthy():
            return True
        if not self._invocation.build and (address := log.address(self.log())):
            self._listening_since = self._listening_since or time.monotonic()
            if time.monotonic() - self._listening_since > _REACH_S:
                raise ServerError(
                    f"it listens on {address}, and not where {PORT} leads. Pass that port on "
                    "to it. In a container, give it --host 0.0.0.0, and publish its --port"
                )
        return False

    def _tell_wait(self, waited: float) -> None:
        doing = "loading"
        if downloaded := _downloaded_bytes(self.processes()):
            doing = f"downloading, {downloaded / 1e9:.2f} GB so far"
        self._invocation.say(f"specdec: the server is {doing} ({waited:.0f} s)")

    def log(self) -> str:
        return self._process.log()

    def _read_log(self, said: str) -> None:
        invocation, findings = self._invocation, []
        kind, build = invocation.kind, invocation.build
        if invocation.if_silent:
            if not (self.drafts or log.substituted(said, "") or log.detected_a_kind(said)):
                findings.append(invocation.if_silent)
        elif kind and (other := log.substituted(said, kind.spec_type)):
            raise UnsupportedError(f"it lists the kind, and runs {other} in its place")
        elif kind and (off := log.speculation_off(said)):
            raise ServerError(f"it would draft nothing: {off}")
        self.k_limit = invocation.k_limit
        if clamped := log.clamped_k(said):
            text = f"The drafter's trained block cuts k to {clamped}. Set k to {clamped} or less."
            findings.append(Finding("clamped-k", text))
            if not (kind and kind.is_chain):
                self.k_limit = clamped
        config_file, properties = log.config_file(said), self.properties()
        if config_file and kind and (key := _unseen_setting(Path(config_file), invocation.given)):
            raise ServerError(
                f"{config_file} sets {key}. Move that to the command, so that it shows"
            )
        system_info = log.system_info(said) or (build.system_info if build else "")
        drafts_more = self.k_limit and self.draft_length > self.k_limit
        self.started = Launch(
            **as_reported(properties),
            drafter=_file_name(log.draft_file(said)),
            kinds=self.kinds,
            config_file=config_file and short_path(config_file),
            generated=self.untimed_tokens,
            system_info=system_info,
            cpu_features=log.cpu_features(system_info),
            k_limit=math.ceil(self.draft_length) if drafts_more else self.k_limit,
            token_ms=1000 * self.round_s or None,
            shares_context=shares_context(invocation.given, slots_of(properties)),
            media=media_of(properties),
            sleeps_after_s=sleeps_after(invocation.given),
            gpu_layers=log.gpu_layers(said),
            gpu_weights_mib=log.gpu_weights_mib(said),
            findings=findings,
        )

    def processes(self) -> list[psutil.Process]:
        if self._invocation.processes_at:
            self._in_container = self._invocation.processes_at(self._process.port)
            return self._in_container
        return self._process.family() + ([] if self._invocation.build else self._process.strays())

    def ordinary_tokens(self) -> list[int]:
        if not (target := self._invocation.target):
            return []
        kinds = target.header.fields.get("tokenizer.ggml.token_type")
        if not kinds:
            return list(range(len(target.header.tokens)))
        return [token for token, kind in enumerate(kinds) if kind == _NORMAL_TOKEN]

    def why_gone(self, within: float = 0) -> str | None:
        return self._process.why_gone(within)

    def stop(self) -> str:
        for process in self._in_container:  # a suspended one would hold up its runner
            with suppress(psutil.Error):
                process.resume()
        said = self._invocation.secrets.scrubbed(self._process.stop())
        self._scratch.cleanup()
        self._latch.close()
        self._keep_log(f"$ {self._shown}\n{said}")
        return said

    def close(self) -> str:
        return log.likely_cause(self.stop())


@dataclass(frozen=True)
class Fetched:
    """The files that the server loaded, as it names them."""

    target: str | None = None
    draft: str | None = None


def what_it_fetches(given: Arguments) -> tuple[str | None, ...]:
    """The same for two commands that fetch the same, and empty if it fetches nothing."""
    if not (given.value(*TARGET_ELSEWHERE) or given.value(*DRAFT_REPO)):
        return ()
    # A repository may hold a head for each of these kinds.
    heads = [name for name in given.spec_types if not kind_named(name).is_ngram]
    return (*map(given.value, (*TARGET_ELSEWHERE, *DRAFT_REPO, "-hff", "-md")), *heads)


def fetch(invocation: Invocation) -> Fetched:
    """If it doesn't start, the launch that is measured says why."""
    invocation.say("specdec: starting the server once, so that it fetches its model if it must")
    server = Launched(invocation, keep_log=lambda _: None)
    try:
        with suppress(ServerError):
            server.wait(math.inf)
            return Fetched(server.properties().get("model_path"), log.draft_file(server.log()))
        return Fetched()
    finally:
        server.stop()
