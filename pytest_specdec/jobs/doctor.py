"""Check a suite against the build and the machine."""

import json
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

from pytest_specdec.abilities import Diagnosis
from pytest_specdec.analysis.faults.findings import BASELINE_DRAFTS, may_draft_nothing
from pytest_specdec.errors import ModelError, PromptError, RequestError, SpecdecError, SuiteError
from pytest_specdec.jobs.job import Job
from pytest_specdec.measure.arm import Arm
from pytest_specdec.measure.requests import Requests
from pytest_specdec.measure.servers import Server
from pytest_specdec.plan.forecast import forecast
from pytest_specdec.prompts.prompt import Prompt
from pytest_specdec.report.answers.cells import MISMATCH_BELOW
from pytest_specdec.report.answers.warnings import unused_gpu, unused_vectors
from pytest_specdec.report.render.terminal import wrapped
from pytest_specdec.suite import Cell

_TRIAL = Prompt(id="trial", messages=(("user", "Count from one to twenty in words: one, two,"),))
_TRIAL_TOKENS = 32
_TEMPLATE_TOKENS = 256  # at most


class Doctor:
    def __init__(self, job: Job) -> None:
        self._planner, self._prompts, self._rig = job.planner, job.prompts, job.rig

    def examine(
        self, cells: Sequence[Cell], download: bool, hashes: Path | None
    ) -> Iterator[Diagnosis]:
        seen = set()
        for found in self._examine(cells, download, _read_hashes(hashes) if hashes else None):
            if found not in seen:
                seen.add(found)
                yield found

    def _examine(
        self, cells: Sequence[Cell], download: bool, hashes: dict[str, str] | None
    ) -> Iterator[Diagnosis]:
        runnable, sound = [], []
        for cell in cells:
            try:
                why = self._planner.why_not(cell)
            except SuiteError as error:
                yield Diagnosis("problem", str(error))
                continue
            if cell.absent:
                yield Diagnosis("ok", f"{cell.id} is absent, as the suite says.")
            elif why:
                remedy = "Use a newer build, or remove the drafter."
                yield Diagnosis("warning", f"{cell.drafter} will be absent: {why}. {remedy}")
            else:
                runnable.append(cell)
        yield from self._forecast(runnable)
        for found in self._planner.prepares.examine(runnable, download):
            if isinstance(found, Diagnosis):
                yield found
            else:
                sound.append(found)
        if hashes is not None:
            yield from self._hashes(sound, hashes)
        if sound:
            yield from self._memory(sound)
        yield from self._trials(sound)

    def _forecast(self, cells: list[Cell]) -> Iterator[Diagnosis]:
        try:
            plan = forecast(self._planner.prepares, self._prompts, cells)
        except PromptError as error:
            yield Diagnosis("problem", str(error))
        except ModelError:
            pass  # the engine tells it, with every other bad file
        else:
            yield Diagnosis("ok", f"{plan}.")
            if plan.disk_problem:
                yield Diagnosis("problem", f"{plan.disk_problem} Free some, or pick fewer cells.")

    def _hashes(self, cells: list[Cell], expected: dict[str, str]) -> Iterator[Diagnosis]:
        launchers = map(self._planner.launcher, cells)
        for file in (file for own in launchers for file in (*own.target.files, *own.draft.files)):
            if file.name not in expected:
                text = f"{file.name} isn't in the given hashes. Check that it is the same model."
                yield Diagnosis("warning", text)
            elif expected[file.name] != file.sha256:
                text = f"{file.name} has another hash than the given one. Fetch the original file."
                yield Diagnosis("problem", text)
            else:
                yield Diagnosis("ok", f"{file.name} has the given hash.")

    def _memory(self, cells: list[Cell]) -> Iterator[Diagnosis]:
        placements = {cell: self._planner.launcher(cell).placement for cell in cells}
        needs = {cell: own.memory.device for cell, own in placements.items() if own.memory}
        if idle := placements[cells[0]].hardware.idle_gpus:
            yield Diagnosis("warning", unused_gpu(idle))
        if not needs or (free := placements[cells[0]].free_memory()) is None:
            yield Diagnosis("ok", "Memory is unknown, so servers will run one at a time.")
            return
        largest = max(needs, key=needs.__getitem__)
        text = f"{largest.id} needs up to {needs[largest] / 1e9:.1f} GB of memory"
        text += f", and {free.device / 1e9:.1f} GB is free."
        if needs[largest] <= free.device:
            yield Diagnosis("ok", text)
        else:
            yield Diagnosis("warning", f"{text} Lower `ctx`, or use a smaller quant.")

    def _trials(self, cells: list[Cell]) -> Iterator[Diagnosis]:
        """One launch for each target file and each of its drafters' files."""
        chosen: dict[object, Cell] = {}
        for cell in cells:
            spec = cell.speculation
            chosen.setdefault((cell.setup.name, spec and (spec.name, spec.model)), cell)
        for cell in chosen.values():
            arm = self._planner.arm(cell, [])
            own = [other for other in cells if other.setup.name == cell.setup.name]
            with self._rig.reserved(arm.device, cell.setup):
                try:
                    found = self._rig.pool.attempt(arm, partial(self._try, arm, own))
                except RequestError as error:
                    remedy = "Use another build or file, or change the cell's `args`."
                    text = f"{cell.id}: {error}\n{remedy}"
                    found = [Diagnosis("warning" if arm.absent else "problem", text)]
            yield from found
            yield from _remarks(arm)

    def _try(self, arm: Arm, related: list[Cell], server: Server) -> list[Diagnosis]:
        cell, kind, endpoint = arm.cell, arm.launcher.kind, server.endpoint
        request = Requests(cell.setup, lambda _: "").of(_TRIAL, endpoint)
        if cell.speculation is None:
            found = list(self._context(related, server))
            if server.started.drafts:
                found.insert(0, Diagnosis("problem", f"{cell.id}: {BASELINE_DRAFTS}."))
            return found
        reply = endpoint.generate(replace(request, max_tokens=_TRIAL_TOKENS))
        counts = f"{reply.draft_n_accepted} of {reply.draft_n} drafted tokens were accepted"
        excused = kind and may_draft_nothing(kind.name, cell.axes.p_min, arm.run.config)
        if (kind and kind.is_ngram) or (excused and not reply.draft_n):
            return [Diagnosis("ok", f"{cell.id} runs.")]
        if not reply.draft_n:
            text = f"{cell.id} drafted nothing: the server turned speculation off."
            return [Diagnosis("problem", f"{text} Check the drafter's kind and file.")]
        if reply.draft_n_accepted < MISMATCH_BELOW * reply.draft_n:
            text = f"{cell.id} has alpha near zero ({counts}): a probable mismatch."
            remedy = "Use a drafter made for this target, or convert it again."
            return [Diagnosis("problem", f"{text} {remedy}")]
        return [Diagnosis("ok", f"{cell.id} runs: {counts}.")]

    def _context(self, cells: list[Cell], server: Server) -> Iterator[Diagnosis]:
        for cell in (cell for cell in cells if cell.is_baseline):
            setup, requests = cell.setup, Requests(cell.setup, lambda _: "")
            ctx = self._planner.launcher(cell).description.overrides.get("ctx", setup.decoding.ctx)
            ctx = ctx or server.started.ctx or setup.decoding.ctx
            try:
                prompts = self._prompts.of(setup).prompts
            except PromptError:
                continue  # told already
            # A token is at least a byte, so most prompts need no request.
            long = (p for p in prompts if len(p.text.encode()) + _TEMPLATE_TOKENS >= ctx)
            over = [p.id for p in long if len(requests.ids(p, server.endpoint)) >= ctx]
            if not over:
                text = f"All {len(prompts)} prompts fit {setup.target}'s context of {ctx}."
                yield Diagnosis("ok", text)
                continue
            yield Diagnosis(
                "problem" if len(over) * 10 > len(prompts) else "warning",
                f"{len(over)} of {len(prompts)} prompts are over {setup.target}'s context of {ctx} "
                f"({', '.join(over[:3])}). Raise `ctx`, or set `max_chars`.",
            )


def _remarks(arm: Arm) -> Iterator[Diagnosis]:
    hardware, findings = arm.run.config.hardware, list(arm.launcher.remarks.findings)
    for launch in arm.run.launches:
        findings += launch.findings
        text = unused_vectors(launch.cpu_features, hardware.cpu_features)
        if text and not hardware.gpus:
            yield Diagnosis("warning", text)
    yield from (Diagnosis("warning", note) for note in arm.launcher.remarks.notes)
    for finding in findings:
        text = f"{arm.cell.id}: {finding.message}"
        yield Diagnosis("problem" if finding.fails else "warning", text)


def _read_hashes(path: Path) -> dict[str, str]:
    """Ours map a name to a hash. Others map a path to an object with `sha256`."""
    try:
        listed = json.loads(path.read_text(encoding="utf-8-sig"))
        return {
            Path(name).name: (value if isinstance(value, str) else value["sha256"]).strip().lower()
            for name, value in listed.items()
        }
    except (OSError, ValueError, KeyError, TypeError, AttributeError, RecursionError) as error:
        raise SpecdecError(
            f"Can't read the hashes in {path} ({error}). Give a run's model-hashes.json."
        ) from error


def diagnosis_text(found: Diagnosis) -> str:
    return wrapped(found.text, f"{found.level}: ")
