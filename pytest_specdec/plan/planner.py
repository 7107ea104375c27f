"""Turn a cell into an arm: its launcher, and its run in the store."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from pytest_specdec.abilities import Prepares, preparation
from pytest_specdec.analysis.cell.telemetry import telemetry_of
from pytest_specdec.analysis.faults.findings import server_trouble
from pytest_specdec.cache import digest
from pytest_specdec.engine import Engine, Launcher
from pytest_specdec.errors import UnsupportedError
from pytest_specdec.kinds import UNKNOWN
from pytest_specdec.masking import hidden
from pytest_specdec.measure.arm import Arm
from pytest_specdec.measure.servers import now
from pytest_specdec.prompts.diversity import MISSING_EXTRA, can_embed
from pytest_specdec.prompts.prompt import Prompt
from pytest_specdec.records import Run, RunConfig, RunKey
from pytest_specdec.records.index import EDITION
from pytest_specdec.records.runs import UNIDENTIFIED
from pytest_specdec.store import Store
from pytest_specdec.suite import Cell


@dataclass(kw_only=True)
class Planner:
    """For one build."""

    engine: Engine
    engine_name: str
    store: Store
    session: str
    fresh: bool = False
    args: tuple[str, ...] = ()  # for every server, on one side of a gate
    _launchers: dict[Cell, Launcher] = field(default_factory=dict, init=False)
    _earlier: dict[str, Arm] = field(default_factory=dict, init=False)

    @property
    def prepares(self) -> Prepares:
        return preparation(self.engine)

    def why_not(self, cell: Cell) -> str | None:
        """Why the cell is absent, as far as can be told before any download."""
        if cell.experiment == "diversity" and not can_embed():
            return MISSING_EXTRA.rstrip(".")
        return cell.absent or self.prepares.why_not(cell, self.args)

    def why_absent(self, cell: Cell) -> str | None:
        """Fetches and hashes its models."""
        try:
            if not (why := self.why_not(cell)):
                self.launcher(cell)
        except UnsupportedError as error:
            return str(error)
        return why

    def launcher(self, cell: Cell) -> Launcher:
        """Made once for all campaigns, since making one may have to ask the build."""
        key = replace(cell, campaign="")
        if key not in self._launchers:
            launcher = self.engine.launcher(cell, self.args)
            kind = launcher.kind or (UNKNOWN if cell.speculation else None)
            self._launchers[key] = replace(launcher, kind=kind, command=hidden(launcher.command))
        return self._launchers[key]

    def arm(
        self,
        cell: Cell,
        prompts: Sequence[Prompt],
        *,
        reference: Arm | None = None,
        purpose: str | None = None,
    ) -> Arm:
        """An arm on the latest run with the same key. One with a `purpose` always starts anew."""
        key = self._key(cell, prompts, purpose)
        run = None if purpose else self.store.latest_run(key)
        if run and not self._can_reuse(run, cell):
            run = None
        if run and reference and cell.speculation and run.config.baseline_run != reference.run.name:
            earlier = self._earlier_baseline(run, reference, prompts)
            run, reference = (run, earlier) if earlier else (None, reference)
        return Arm(
            cell=cell,
            launcher=self.launcher(cell),
            run=run or self.store.create_run(self._config(cell, key, len(prompts), reference)),
            order=[prompt.id for prompt in prompts],
            reference=reference,
        )

    def arms(self, cells: Sequence[Cell], prompts: Sequence[Prompt], purpose: str) -> list[Arm]:
        """On new runs. The first cell is the others' baseline."""
        baseline = self.arm(cells[0], prompts, purpose=purpose)
        others = (
            self.arm(cell, prompts, reference=baseline, purpose=purpose) for cell in cells[1:]
        )
        return [baseline, *others]

    def _can_reuse(self, run: Run, cell: Cell) -> bool:
        if run.config.session == self.session:
            return True
        fingerprint = self.launcher(cell).fingerprint
        if self.fresh or fingerprint == UNIDENTIFIED or self._was_spoiled(run):
            return False
        return run.config.fingerprint in (None, fingerprint)

    def _was_spoiled(self, run: Run) -> bool:
        """By other work or by a server's trouble, here or in the baseline that it ran beside."""
        baseline = self.store.run(run.config.baseline_run) or run
        if any(telemetry_of(own).busy for own in (run, baseline)):
            return True
        if any(finding.fails or finding.needs_time for finding in run.findings):
            return True
        return bool(server_trouble(run, baseline) or server_trouble(baseline, baseline))

    def _earlier_baseline(self, run: Run, latest: Arm, prompts: Sequence[Prompt]) -> Arm | None:
        """A cell stays with the run that it was timed beside, when another cell got a fresh one."""
        name, key = str(run.config.baseline_run), self._key(latest.cell, prompts, None)
        if name not in self._earlier and (earlier := self.store.run_with_key(name, key)):
            self._earlier[name] = replace(latest, run=earlier)
        return self._earlier.get(name)

    def _key(self, cell: Cell, prompts: Sequence[Prompt], purpose: str | None) -> RunKey:
        launcher, setup = self.launcher(cell), cell.setup
        models = [launcher.target.files, launcher.draft.files]
        may_have_samplers = not setup.sending.pinned or any(prompt.chat for prompt in prompts)
        return RunKey(
            **vars(launcher.identity),
            target=cell.target,
            drafter=cell.drafter,
            purpose=purpose,
            raw=setup.raw,
            concurrency=setup.concurrency,
            models=[[file.sha256 for file in files] for files in models if files],
            decoding=setup.decoding.model_dump(exclude_defaults=True),
            insists_on=list(setup.insists_on) if may_have_samplers else [],
            prompts=digest([(p.id, p.content, p.stratum) for p in prompts]),
            hardware=launcher.placement.hardware,
        )

    def _config(self, cell: Cell, key: RunKey, prompts: int, reference: Arm | None) -> RunConfig:
        launcher, setup = self.launcher(cell), cell.setup
        sent = None if setup.sending.pinned else {"max_tokens", "prompt_cache", *setup.insists_on}
        return RunConfig(
            **vars(launcher.description),
            key=key.digest,
            edition=EDITION,
            cell=cell.id,
            session=self.session,
            date=now(),
            engine=self.engine_name,
            build_id=key.build,
            command=launcher.command,
            fingerprint=launcher.fingerprint,
            target=launcher.target.files,
            draft=launcher.draft.files,
            decoding=setup.decoding.model_dump(include=sent),
            prompts_digest=key.prompts,
            prompt_count=prompts,
            hardware=key.hardware,
            baseline_run=reference.run.name if reference and cell.speculation else None,
        )
