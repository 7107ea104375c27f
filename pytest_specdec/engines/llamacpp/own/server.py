"""The user's command: as typed, without its speculation, or with another drafter."""

import os
import re
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any

from pytest_specdec.cache import digest, file_sha256
from pytest_specdec.engine import Description, Identity, Launcher, Place, Remarks
from pytest_specdec.engines.llamacpp import examination
from pytest_specdec.engines.llamacpp.arguments import DRAFT_FILE, DRAFT_REPO, Arguments
from pytest_specdec.engines.llamacpp.build import Build, used_by
from pytest_specdec.engines.llamacpp.drafting import k_flags, speculation_pins, why_unsupported
from pytest_specdec.engines.llamacpp.endpoint import Fetched, fetch, launcher_of, what_it_fetches
from pytest_specdec.engines.llamacpp.help_text import RENAMED, Help
from pytest_specdec.engines.llamacpp.invocation import Invocation
from pytest_specdec.engines.llamacpp.known import names_the_server
from pytest_specdec.engines.llamacpp.models.header import part_names
from pytest_specdec.engines.llamacpp.models.source import Model
from pytest_specdec.engines.llamacpp.own import candidates, mistakes
from pytest_specdec.engines.llamacpp.own.setup import OwnSetup
from pytest_specdec.engines.llamacpp.own.typed import Changes, Typed, edited
from pytest_specdec.engines.llamacpp.own.wrapper import runnable
from pytest_specdec.engines.shared.commands import without_variables
from pytest_specdec.errors import ModelError, SuiteError
from pytest_specdec.kinds import Kind
from pytest_specdec.machine.device import Device
from pytest_specdec.machine.process import PORT
from pytest_specdec.masking import HIDDEN, hidden, is_credential, without_credentials
from pytest_specdec.scrubbing import Secrets
from pytest_specdec.shell import runnable_line, short_path, without_home
from pytest_specdec.suite import Cell, Suite
from pytest_specdec.suite.cells import Source, Speculation
from pytest_specdec.suite.schema import OWN

_SPECULATIVE_VARIABLE = re.compile(r"LLAMA_ARG_(SPEC_.*|.*DRAFT.*|HFD_.*)")
_FLAGS_IN_A_WORD = re.compile(r"\s(--spec-type|--model-draft|-md)\s")

# Assumed of a wrapper that doesn't pass --help on.
_USUAL_FLAGS = "--spec-type draft-simple\n--spec-draft-n-max N\n--spec-draft-p-min P"
_USUAL_PORT = "8080"
_MOST_FILES = 999  # words of a command that are looked for on disk


@dataclass(frozen=True)
class _Edit:
    """From the command as it was typed to one cell's."""

    extra: Sequence[str] = ()
    switched_off: Sequence[str] = ()
    changes: Changes = field(default_factory=dict)
    unset: set[str] = field(default_factory=set)  # variables


class OwnServer:
    def __init__(
        self,
        source: Source,
        name: str,
        suite: Suite,
        place: Place,
        build: Callable[[], Build],
        named: bool,
    ) -> None:
        """`build` is the suite's, which takes the program's place if the user has `named` one."""
        self._suite, self._place, self._inherited = suite, place, source.inherited
        self._setup = setup = OwnSetup(source, name, suite.folder, build, named, place.say)
        self._typed, self._folder = setup.typed, setup.folder
        self._build = setup.runner if isinstance(setup.runner, Build) else None
        self._runnable = self._typed if self._build else runnable(self._typed, self._folder)
        self._fetched: dict[tuple[str | None, ...], Fetched] = {}

    @property
    def _help(self) -> Help:
        return self._setup.help

    @cached_property
    def _device(self) -> Device:
        """The command picks its own GPUs, so workers take turns on them."""
        place, container = self._place, self._setup.container
        device = Device.for_worker(self._setup.runner, None, place.worker, place.workers)
        if device.every_gpu and place.workers > 1:
            device = Device.for_worker(self._setup.runner)
        typed = self._typed.env.get("CUDA_VISIBLE_DEVICES")
        return replace(device, visible=container.visible_cards if container else typed)

    def _as_typed(self, cell: Cell, args: Sequence[str]) -> Arguments:
        return self._setup.given(
            [*self._typed.words, *cell.baseline.args, *args], self._inherited | self._typed.env
        )

    def _model(self, name: str | None) -> Model | None:
        """None if it isn't here to read. The server then says what is wrong with it."""
        with suppress(ModelError, OSError):
            paths = [self._setup.locate(part) for part in part_names(name)] if name else []
            if paths and all(paths):
                return Model.open([path for path in paths if path])
        return None

    def why_not(self, cell: Cell, args: Sequence[str]) -> str | None:
        given, spec, container = self._as_typed(cell, args), cell.speculation, self._setup.container
        if given.has("--ssl-key-file"):
            raise SuiteError("The command serves HTTPS. Leave its two --ssl flags out.")
        if not self._build and any(map(_FLAGS_IN_A_WORD.search, self._typed.words)):
            raise SuiteError(
                "The speculation flags are inside a quoted script, where they can't be taken out. "
                'End the script with "$@", and put a dash and those flags after it.'
            )
        if container and not container.mounts and what_it_fetches(given):
            raise SuiteError(
                "The container would download its model again at each launch. "
                "Give it a volume to keep it in: -v llama-cache:/root/.cache"
            )
        if spec and spec.as_typed:
            return None if mistakes.kind_asked_for(given) else "the command turns on no speculation"
        return why_unsupported(self._help, spec.kind) if spec else None

    def drafters_to_try(self, baseline: Cell) -> list[dict[str, Any]]:
        given, typed = self._as_typed(baseline, ()), self._own_invocation(baseline, ())
        kind = mistakes.kind_asked_for(given, typed.draft)
        return list(candidates.drafters_to_try(given, kind, self._candidates(typed.target, kind)))

    def _own_invocation(self, cell: Cell, args: Sequence[str]) -> Invocation:
        """Of the command with its speculation, whichever cell asks."""
        return self._invocation(cell, _Edit([*cell.baseline.args, *args]))

    def _candidates(self, target: Model | None, running: Kind | None) -> list[candidates.Candidate]:
        return candidates.candidates(target, self._help, running, not self._setup.container)

    def _changes(self, spec: Speculation | None, given: Arguments, draft: Path | None) -> Changes:
        """Each flag's new value, or None to take it out."""
        if spec is None:
            named = [item.flag for item in given.items]
            named += [flag for flag in self._help.options if given.has(flag)]
            return dict.fromkeys(filter(self._help.is_speculative, named))
        if spec.as_typed:
            return {}
        flags = self._help if self._help.options else Help(_USUAL_FLAGS)
        changes: dict[str, str | None] = {"--spec-default": None}
        if not (spec.model and spec.model.model == OWN):
            removed = ["-hfd"] if draft else [*DRAFT_REPO, *DRAFT_FILE[1:]]
            changes |= dict.fromkeys(removed)
            changes["-md"] = str(draft) if draft else None
        for flag, value in speculation_pins(flags, spec, given.stage_settings(spec.kind.spec_type)):
            if flag == "--spec-type":
                typed: str | None = ",".join(given.values("--spec-type"))
            else:
                typed = given.value(str(flag))
            if (typed or flags.default(str(flag))) != value or given.has("--spec-default"):
                changes[str(flag)] = str(value)
        return {flag: value for flag, value in changes.items() if value or given.has(flag)}

    def _changed(self, typed: Typed, edit: _Edit) -> list[str]:
        words = without_variables([*typed.words, *edit.extra], edit.unset)
        front, arguments = self._setup.split(words)
        kept = Arguments(arguments, self._help).without_switches(edit.switched_off)
        return [*front, *edited(Arguments(kept, self._help), edit.changes)]

    def _edit(self, cell: Cell, args: Sequence[str], draft_file: Path | None) -> _Edit:
        given, options = self._as_typed(cell, args), self._help.options
        changes = self._changes(cell.speculation, given, draft_file)
        changed = (options[flag] for flag in (*changes, *cell.switched_off) if flag in options)
        variables = {option.variable for option in changed}
        unset = {
            name
            for name in {*self._inherited, *self._typed.env, *given.env}
            if name in variables or (cell.is_baseline and _SPECULATIVE_VARIABLE.fullmatch(name))
        }
        return _Edit([*cell.args, *args], cell.switched_off, changes, unset)

    def launcher(self, cell: Cell, args: Sequence[str], draft_file: Path | None) -> Launcher:
        edit = self._edit(cell, args, draft_file)
        invocation = self._invocation(cell, edit)
        return launcher_of(
            invocation,
            self._identity(invocation),
            self._description(invocation, edit),
            self._remarks(invocation, self._as_typed(cell, args)),
        )

    def _invocation(self, cell: Cell, edit: _Edit) -> Invocation:
        unread = self._before_its_models(cell, edit)
        given, spec, fetched = unread.given, cell.speculation, self._fetch(unread, edit)
        draft = self._model(fetched.draft or given.value(*DRAFT_FILE))
        return replace(
            unread,
            kind=mistakes.kind_asked_for(given, draft) if spec else None,
            target=self._model(fetched.target or given.value("-m", "--model")),
            draft=draft,
            if_silent=mistakes.unused_drafter(given, draft) if spec else None,
        )

    def _fetch(self, invocation: Invocation, edit: _Edit) -> Fetched:
        if not (wanted := what_it_fetches(invocation.given)):
            return Fetched()
        if invocation.cell.is_baseline and edit.changes:  # one launch fetches for both
            own = _Edit(edit.extra)
            if target := self._fetch(self._before_its_models(invocation.cell, own), own).target:
                self._fetched.setdefault(wanted, Fetched(target))
        if wanted not in self._fetched:
            self._fetched[wanted] = fetch(invocation)
        return self._fetched[wanted]

    def _before_its_models(self, cell: Cell, edit: _Edit) -> Invocation:
        typed, build, container = self._typed, self._build, self._setup.container
        environment = {
            k: v for k, v in (self._inherited | typed.env).items() if k not in edit.unset
        }
        command = self._changed(self._runnable, edit)
        given = self._setup.given(command, environment)
        if build:
            rest = [*edited(given, {"--host": None, "--port": None}), "--host", "127.0.0.1"]
            command, given = [*build.program, *rest], Arguments(rest, self._help, environment)
        return Invocation(
            cell=cell,
            timeout=self._suite.measure.timeout,
            command=command,
            environment=environment,
            given=given,
            build=build,
            lister=self._setup.runner if self._help.first("--list-devices") else None,
            device=used_by(given, self._device),
            kind=None,
            target=None,
            draft=None,
            typed_variables=typed.env,
            folder=self._folder,
            stop=() if build else self._runnable.stop,  # we can end the server itself
            processes_at=partial(container.processes_at, names_the_server) if container else None,
            say=self._place.say,
            filtered=typed.filtered,
            may_be_absent=bool(cell.speculation) and not cell.as_typed,
        )

    def _identity(self, invocation: Invocation) -> Identity:
        build, options = self._build, self._help.options.values()
        words = invocation.command if build else invocation.command[1:]
        keyed = [*map(short_path, without_credentials(invocation.command))][1 if build else 0 :]
        paths = (self._folder / word for word in words[:_MOST_FILES])
        return Identity(
            build=build.id if build else digest(sorted(option.text for option in options)),
            arguments=[*keyed, *map(str, self._typed.filters.items())],
            named_files=[file_sha256(path) for path in filter(os.path.isfile, paths)],
            environment=_keyed_variables(invocation.environment, self._typed.env),
        )

    def _description(self, invocation: Invocation, edit: _Edit) -> Description:
        given, kind, to_paste = invocation.given, invocation.kind, self._to_paste(edit)
        defaults = dict(self._help.defaults)
        if p_min := given.value(*RENAMED["p-min"]) or self._help.default(*RENAMED["p-min"]):
            defaults["p-min"] = p_min if p_min.strip("0.") else "0"  # as for "0.00"
        single = k_flags(self._help, kind) if kind and not kind.is_chain else ()
        return Description(
            build=short_path(self._build.name if self._build else self._typed.words[0]),
            defaults=defaults,
            extra_args=hidden(edit.extra),
            overrides={"ctx": 0} | ({"threads": given.value("-t")} if given.has("-t") else {}),
            folder=short_path(str(self._folder)),
            to_paste=to_paste,
            diff=self._diff(invocation.secrets, edit.changes, to_paste),
            k_flag=next(iter(single), None),
        )

    def _remarks(self, invocation: Invocation, as_typed: Arguments) -> Remarks:
        cell, given, target, findings = invocation.cell, invocation.given, invocation.target, []
        if cell.as_typed:
            findings = [*self._typed.findings, *mistakes.mistakes(given, target, invocation.draft)]
        elif cell.is_baseline and not (cell.setup.source and cell.setup.source.pid):
            free = invocation.device.free_memory(invocation.lister)
            findings = list(mistakes.memory_held(invocation.memory, free, given.value("-m", "-hf")))
        suggested = self._candidates(target, mistakes.kind_asked_for(as_typed))
        drafting = target if invocation.kind else None
        return Remarks(
            notes=list(examination.miscounts(drafting.header, self._help)) if drafting else [],
            findings=findings,
            suggestions=list(map(str, suggested)),
        )

    def _to_paste(self, edit: _Edit) -> str:
        words, unset = self._changed(self._typed, edit), edit.unset
        if self._build:
            words[0] = words[0] if self._build.name == words[0] else str(self._build.binary)
            if Arguments(words[1:], self._help).value("--port") == PORT:
                words[1:] = edited(Arguments(words[1:], self._help), {"--port": None})
            words[1:1] = self._build.subcommand
        words = [word.replace(PORT, _USUAL_PORT) for word in words]
        front = [word for name in sorted(unset & set(self._inherited)) for word in ("-u", name)]
        front += [f"{name}={value}" for name, value in self._typed.env.items() if name not in unset]
        return runnable_line(hidden(["env", *front, *words] if front else words))

    def _diff(self, secrets: Secrets, changes: Changes, to_paste: str) -> str | None:
        if not changes:
            return None
        if self._typed.diff:
            return secrets.without_values(self._typed.diff(changes))
        return f"- {self._to_paste(_Edit())}\n+ {to_paste}"


def _keyed_variables(env: dict[str, str], typed: dict[str, str]) -> dict[str, str]:
    """For the run's key, which a new API key leaves as it is."""
    return {
        name: HIDDEN if is_credential(name) else without_home(value)
        for name, value in env.items()
        if name.startswith(("LLAMA_", "GGML_", "CUDA_VISIBLE")) or name in typed
    }
