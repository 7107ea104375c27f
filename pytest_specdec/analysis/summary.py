"""The one result that every table, figure and export is made from."""

from collections import defaultdict
from dataclasses import dataclass, field, replace
from functools import lru_cache

from pytest_specdec.analysis.cell.from_runs import cell_result
from pytest_specdec.analysis.cell.result import CellResult
from pytest_specdec.analysis.change.drift import Drift, drifts
from pytest_specdec.analysis.change.gate_rule import GateCell
from pytest_specdec.analysis.change.gate_verdicts import gate_group
from pytest_specdec.analysis.change.stored import differences
from pytest_specdec.analysis.change.two_commands import TwoCommands
from pytest_specdec.analysis.outcomes import Outcome, gate_outcome, ranked, worst
from pytest_specdec.analysis.tuning import Decision, decide
from pytest_specdec.campaigns import VERSUS
from pytest_specdec.records import Asked, Entry, GatePoint, GateRule, Run, RunConfig, StoredBaseline
from pytest_specdec.records.index import grouped
from pytest_specdec.records.pairs import LoadRun


@dataclass(frozen=True, kw_only=True)
class GateResult:
    cells: list[GateCell]
    old: RunConfig | None
    new: RunConfig | None
    stored: bool
    builds: dict[str, str] = field(default_factory=dict)  # by side, as each server names its own
    finished: bool
    tolerance: float
    changed_defaults: dict[str, tuple[str, str]]
    differing: list[str] | None = None  # from a stored baseline; None without a cell in common
    history: list[GatePoint] = field(default_factory=list)
    drift: list[Drift] = field(default_factory=list)

    @property
    def worst_first(self) -> list[GateCell]:
        """Of equals, the largest loss first."""

        def loss(cell: GateCell) -> float:
            return min(cell.change or 0, cell.prefill_change)

        return sorted(self.cells, key=lambda cell: (gate_outcome(cell).rank, loss(cell)))

    @property
    def outcome(self) -> Outcome:
        if all(cell.doubt == "not-comparable" for cell in self.cells):
            return Outcome.NOT_MEASURED
        return worst(map(gate_outcome, self.cells))

    def with_history(self, history: list[GatePoint]) -> "GateResult":
        return replace(self, history=history, drift=drifts(history, self.tolerance))


@dataclass(frozen=True, kw_only=True)
class Summary:
    suite: str
    cells: list[CellResult]
    generated_tokens: int
    gate: GateResult | None = None
    decisions: list[Decision] = field(default_factory=list)  # of `tune`
    asked: dict[str, Asked] = field(default_factory=dict)  # by session

    @property
    def outcome(self) -> Outcome:
        """The worst of its cells'. A gate's cells are judged against the old build."""
        found = [outcome for outcome, _ in ranked(self._judged)]
        is_gated = self.gate and any(cell.entry.gate for cell in self.cells)
        return worst([*found, self.gate.outcome] if self.gate and is_gated else found)

    @property
    def is_an_empty_gate(self) -> bool:
        is_gate = any(cell.entry.gate for cell in self.cells)
        return is_gate and self.outcome is Outcome.NOT_MEASURED

    @property
    def _judged(self) -> list[CellResult]:
        tuned = [cell for decision in self.decisions for cell in decision.judged]
        others = (cell for cell in self.cells if cell.entry.campaign not in ("search", "tune"))
        return [*tuned, *(cell for cell in others if not cell.entry.gate)]

    @property
    def tokens_saved(self) -> int:
        """By stopping early. Campaigns can share a run, which counts once."""
        return sum({cell.entry.run: cell.tokens_saved or 0 for cell in self.cells}.values())

    @property
    def versus(self) -> TwoCommands | None:
        sides = self.of(VERSUS, ok=False)
        return TwoCommands(*sides) if len(sides) == 2 else None

    @property
    def of_the_latest_run(self) -> "Summary":
        """A folder may hold the cells of several."""
        latest = next(reversed(self.asked), None)
        cells = [cell for cell in self.cells if cell.entry.session == latest] or self.cells
        return replace(
            self, cells=cells, gate=self.gate if any(c.entry.gate for c in cells) else None
        )

    def asked_for(self, cell: CellResult) -> Asked:
        return self.asked.get(cell.entry.session, Asked())

    def of(self, *campaigns: str, ok: bool = True) -> list[CellResult]:
        cells = [cell for cell in self.cells if cell.entry.campaign in campaigns]
        return [cell for cell in cells if cell.status == "ok"] if ok else cells

    def drafters(self, *campaigns: str) -> list[CellResult]:
        return [cell for cell in self.of(*campaigns) if not cell.is_baseline]


def summarise(entries: list[Entry], read_run: LoadRun, stored: StoredBaseline | None) -> Summary:
    generated: dict[str, int] = {}

    @lru_cache(maxsize=4)  # a cell needs its own run, its baseline's and its source's
    def load(name: str | None) -> Run | None:
        run = read_run(name)
        if run:
            generated[run.name] = run.generated_tokens
        return run

    cells = [cell_result(entry, load) for entry in entries if entry.side == "new"]
    names = _names(cells)
    cells = [replace(cell, name=names.get(cell.id, "")) for cell in cells]
    gated = [entry for entry in entries if entry.gate]
    gate = _gate(gated, load, stored) if gated else None
    if gate:
        gate = replace(gate, cells=[replace(c, name=names.get(c.id, "")) for c in gate.cells])
    finalists = sorted(
        (c for c in cells if c.entry.campaign == "tune"), key=lambda c: not c.is_baseline
    )
    tuned = grouped(finalists, lambda cell: cell.entry.baseline_id)
    probes = sum(entry.costs.generated for entry in entries if entry.costs)
    return Summary(
        suite=entries[0].suite,
        cells=cells,
        generated_tokens=sum(generated.values()) + probes,
        gate=gate,
        decisions=[_decision(own, cells, load) for own in tuned.values() if own[0].is_baseline],
    )


def _names(cells: list[CellResult]) -> dict[str, str]:
    """By id, for the user's own servers. A study's cells go by the ids that select them."""
    own = {c.entry.target for c in cells if c.entry.as_typed or (c.config and c.config.as_typed)}
    among_models = len({cell.entry.target_label for cell in cells}) > 1
    return {
        cell.id: cell.entry.plain_name(among_models, may_draft=cell.entry.kind == "unknown")
        for cell in cells
        if cell.entry.target in own and cell.entry.campaign not in (VERSUS, "workload")
    }


def _decision(confirmed: list[CellResult], cells: list[CellResult], load: LoadRun) -> Decision:
    searched = [
        c for c in cells if c.entry.campaign == "search" and c.entry.baseline_id == confirmed[0].id
    ]
    broken = [cell for cell in (*searched, *confirmed) if cell.broke_down]
    others = (c for c in (*searched, *confirmed) if not (c.is_baseline or c.entry.as_typed))
    tried = list(dict.fromkeys(cell.entry.drafter_label() for cell in others if cell.n))
    return replace(decide(confirmed, load), tried=tried, broken=broken)


def _gate(entries: list[Entry], load: LoadRun, stored: StoredBaseline | None) -> GateResult:
    groups = defaultdict(list)
    configs: dict[str, RunConfig] = {}
    builds: dict[str, str] = {}
    for entry in entries:
        groups[entry.baseline_id].append(entry)
        if entry.side not in configs and (run := load(entry.run)):
            configs[entry.side] = run.config
            builds[entry.side] = next((own.build for own in run.launches if own.build), "")
    if any(entry.side == "old" for entry in entries):
        stored = None
    cells = [cell for group in groups.values() for cell in gate_group(group, load, stored)]
    if stored and stored.cells:
        configs["old"] = stored.cells[0].config
        note = "Not compared: it is in the stored baseline, and no longer in the suite."
        cells += [
            GateCell(id=name, verdict="inconclusive", doubt="not-comparable", notes=[note])
            for name in stored.dropped
        ]
    old, new = configs.get("old"), configs.get("new")
    before, after = (config.defaults if config else {} for config in (old, new))
    return GateResult(
        cells=cells,
        old=old,
        new=new,
        builds=builds,
        stored=stored is not None,
        finished=all(entry.state != "unfinished" for entry in entries),
        differing=_differing(entries, load, stored) if stored else None,
        tolerance=(entries[0].gate or GateRule()).tolerance,
        changed_defaults={
            name: (value, after[name])
            for name, value in before.items()
            if after.get(name, value) != value
        },
    )


def _differing(entries: list[Entry], load: LoadRun, stored: StoredBaseline) -> list[str] | None:
    then = {cell.id: cell.config for cell in stored.cells}
    by_cell = [
        differences(run.config, then[entry.id])
        for entry in entries
        if entry.id in then and (run := load(entry.run))
    ]
    return list(dict.fromkeys(name for names in by_cell for name in names)) if by_cell else None
