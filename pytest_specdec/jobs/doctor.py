"""Check a suite against the build and the machine, from GGUF headers and one short request."""

import json
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Literal

from pytest_specdec.errors import ModelError, PromptError, RequestError, SpecdecError
from pytest_specdec.jobs.forecast import forecast
from pytest_specdec.jobs.inputs import memory_needed, model_refs, why_build_cannot, why_model_cannot
from pytest_specdec.jobs.workbench import Workbench
from pytest_specdec.measure.pool import Server
from pytest_specdec.measure.supervisor import Supervisor
from pytest_specdec.measure.tokenizing import Tokenizer
from pytest_specdec.models.compatibility import kind_of_file, vocabulary_mismatch
from pytest_specdec.models.source import Model
from pytest_specdec.prompts.prompt import Prompt
from pytest_specdec.report.sentences import MISMATCH_BELOW
from pytest_specdec.report.warnings import unused_gpu, unused_vectors
from pytest_specdec.suite import Cell
from pytest_specdec.suite.cells import ModelRef
from pytest_specdec.suite.kinds import KNOWN_KINDS

_TRIAL = Prompt(id="trial", messages=(("user", "Count from one to twenty in words: one, two,"),))
_TRIAL_TOKENS = 32
_TEMPLATE_TOKENS = 256  # at most


@dataclass(frozen=True)
class Finding:
    level: Literal["ok", "warning", "problem"]
    text: str  # ends with the remedy, unless all is well


class Doctor:
    def __init__(self, bench: Workbench, cells: Sequence[Cell], download: bool) -> None:
        self._bench, self._inputs, self._build = bench, bench.inputs, bench.inputs.build
        self._cells, self._download = cells, download
        self._models: dict[ModelRef, Model] = {}

    def findings(self, hashes: Path | None) -> Iterator[Finding]:
        seen = set()
        for finding in self._examine(_read_hashes(hashes) if hashes else None):
            if finding not in seen:
                seen.add(finding)
                yield finding

    def _examine(self, hashes: dict[str, str] | None) -> Iterator[Finding]:
        build = self._build
        device = self._inputs.device(build)
        machine = device.hardware(build_has_gpu=bool(device.gpus))
        yield Finding("ok", f"{build.name} runs, on {', '.join(machine.gpus) or machine.cpu}.")
        if machine.idle_gpus:
            yield Finding("warning", unused_gpu(machine.idle_gpus))
        cells = []
        for cell in self._cells:
            if cell.absent:
                yield Finding("ok", f"{cell.id} is absent, as the suite says.")
            elif why := why_build_cannot(cell, build):
                remedy = "Use a newer build (github:latest), or remove the drafter."
                yield Finding("warning", f"{cell.drafter} will be absent: {why}. {remedy}")
            else:
                cells.append(cell)
        yield from self._files(cells)
        if hashes is not None:
            yield from self._hashes(hashes)
        ready = [cell for cell in cells if all(ref in self._models for ref in model_refs(cell))]
        sound = []
        for cell in ready:
            found = list(self._headers(cell))
            yield from found
            sound += [] if found else [cell]
        yield from self._memory(ready)
        yield from self._trials(sound)

    def _files(self, cells: list[Cell]) -> Iterator[Finding]:
        try:
            plan = forecast(self._inputs, cells, self._build)
        except PromptError as error:
            yield Finding("problem", str(error))
        except ModelError:
            pass  # told below, with every other bad file
        else:
            yield Finding("ok", f"{plan}.")
            if plan.disk_problem:
                yield Finding("problem", f"{plan.disk_problem} Free some, or pick fewer cells.")
        for ref in dict.fromkeys(ref for cell in cells for ref in model_refs(cell)):
            try:
                model = self._inputs.model(ref) if self._download else self._inputs.on_disk(ref)
            except SpecdecError as error:
                yield Finding("problem", str(error))
                continue
            if model:
                self._models[ref] = model
            else:
                name = self._inputs.source(ref).name
                yield Finding("warning", f"{name} isn't here yet. Add --download to check it.")

    def _hashes(self, expected: dict[str, str]) -> Iterator[Finding]:
        for file in (file for model in self._models.values() for file in model.files):
            if file.name not in expected:
                text = f"{file.name} isn't in the given hashes. Check that it is the same model."
                yield Finding("warning", text)
            elif expected[file.name] != file.sha256:
                text = f"{file.name} has another hash than the given one. Fetch the original file."
                yield Finding("problem", text)
            else:
                yield Finding("ok", f"{file.name} has the given hash.")

    def _headers(self, cell: Cell) -> Iterator[Finding]:
        target, spec = self._models[cell.setup.model], cell.speculation
        if why := why_model_cannot(cell, target):
            yield Finding("warning", f"{cell.id} will be absent: {why}.")
        if not spec or not spec.model:
            return
        draft = self._models[spec.model]
        made_for, name = kind_of_file(draft.header), draft.paths[0].name
        # A model with an MTP head of its own is still a model.
        fits = made_for == spec.kind.name or (made_for, spec.kind.name) == ("mtp", "draft-model")
        if spec.kind in KNOWN_KINDS and not fits:
            text = f"{name} is for kind {made_for}, and {spec.name} is of kind {spec.kind.name}."
            yield Finding("problem", f'{text} Set kind = "{made_for}", or use another file.')
        elif draft.header.tokens and (why := vocabulary_mismatch(target.header, draft.header)):
            text = f"{name} and {cell.target} have incompatible vocabularies: {why}."
            yield Finding("problem", f"{text} Use a drafter of the target's own family.")

    def _memory(self, cells: list[Cell]) -> Iterator[Finding]:
        free = self._inputs.device(self._build).free_bytes(self._build)
        needs = {c: memory_needed(c, [self._models[ref] for ref in model_refs(c)]) for c in cells}
        if free is None:
            yield Finding("ok", "Free memory is unknown, so servers will run one at a time.")
        elif needs:
            largest = max(needs, key=needs.__getitem__)
            text = f"{largest.id} needs up to {needs[largest] / 1e9:.1f} GB of memory"
            text += f", and {free / 1e9:.1f} GB is free."
            if needs[largest] <= free:
                yield Finding("ok", text)
            else:
                yield Finding("warning", f"{text} Lower `ctx`, or use a smaller quant.")

    def _trials(self, cells: list[Cell]) -> Iterator[Finding]:
        """One launch for each target file and each of its drafters' files."""
        chosen: dict[object, Cell] = {}
        for cell in cells:
            spec = cell.speculation
            chosen.setdefault((cell.setup.model, spec and (spec.name, spec.model)), cell)
        for cell in chosen.values():
            arm = self._bench.arm(cell, self._build, [])
            supervisor = Supervisor(self._bench.pool, self._bench.device(cell, self._build))
            own = [other for other in cells if other.setup.model == cell.setup.model]
            with self._bench.reserved(cell, self._build):
                try:
                    found = supervisor.attempt(arm, partial(self._try, cell, own))
                except RequestError as error:
                    remedy = "Use another build or file, or change the cell's `args`."
                    text = f"{cell.id}: {error}\n{remedy}"
                    found = [Finding("warning" if arm.absent else "problem", text)]
                finally:
                    self._bench.pool.close()
            yield from found
            hardware = arm.run.config.hardware
            for launch in arm.run.launches if not hardware.gpus else ():
                if warning := unused_vectors(launch.system_info, hardware.cpu_features):
                    yield Finding("warning", warning)

    def _try(self, cell: Cell, related: list[Cell], server: Server) -> list[Finding]:
        tokenizer = Tokenizer(self._models[cell.setup.model].header, cell.setup.raw, lambda _: "")
        if cell.speculation is None:
            return list(self._context(related, tokenizer, server))
        decoding = cell.setup.decoding.model_copy(update={"max_tokens": _TRIAL_TOKENS})
        reply = server.client.generate(tokenizer.ids(_TRIAL, server.client), decoding, None)
        counts = f"{reply.draft_n_accepted} of {reply.draft_n} drafted tokens were accepted"
        if cell.speculation.kind.is_ngram:
            return [Finding("ok", f"{cell.id} runs.")]
        if not reply.draft_n:
            text = f"{cell.id} drafted nothing: the server turned speculation off."
            return [Finding("problem", f"{text} Check the drafter's kind, file and p_min.")]
        if reply.draft_n_accepted < MISMATCH_BELOW * reply.draft_n:
            text = f"{cell.id} has alpha near zero ({counts}): a probable mismatch."
            return [
                Finding(
                    "problem", f"{text} Use a drafter made for this target, or convert it again."
                )
            ]
        return [Finding("ok", f"{cell.id} runs: {counts}.")]

    def _context(
        self, cells: list[Cell], tokenizer: Tokenizer, server: Server
    ) -> Iterator[Finding]:
        for setup in dict.fromkeys(cell.setup for cell in cells):
            try:
                prompts, ctx = self._inputs.prompts(setup).prompts, setup.decoding.ctx
            except PromptError:
                continue  # told already
            # A token is at least a byte, so most prompts need no request.
            long = (p for p in prompts if len(p.text.encode()) + _TEMPLATE_TOKENS >= ctx)
            over = [p.id for p in long if len(tokenizer.ids(p, server.client)) >= ctx]
            if not over:
                yield Finding(
                    "ok", f"All {len(prompts)} prompts fit {setup.target}'s context of {ctx}."
                )
                continue
            yield Finding(
                "problem" if len(over) * 10 > len(prompts) else "warning",
                f"{len(over)} of {len(prompts)} prompts are over {setup.target}'s context of {ctx} "
                f"({', '.join(over[:3])}). Raise `ctx`, or set `max_chars`.",
            )


def _read_hashes(path: Path) -> dict[str, str]:
    """Ours map a name to a hash. Others map a path to an object with `sha256`."""
    try:
        listed = json.loads(path.read_text(encoding="utf-8-sig"))
        return {
            Path(name).name: (value if isinstance(value, str) else value["sha256"]).strip().lower()
            for name, value in listed.items()
        }
    except (OSError, ValueError, KeyError, TypeError, AttributeError) as error:
        raise SpecdecError(
            f"Can't read the hashes in {path} ({error}). Give a run's model-hashes.json."
        ) from error
