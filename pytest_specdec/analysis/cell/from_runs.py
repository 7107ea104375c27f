"""One cell's result, from its entry and its runs."""

from collections.abc import Container
from dataclasses import dataclass, replace

import numpy as np
from pydantic import TypeAdapter

from pytest_specdec.analysis.basis.sample import Sample, loops
from pytest_specdec.analysis.cell.result import CellResult, PublishedFigures, Status
from pytest_specdec.analysis.cell.scope import scope_of
from pytest_specdec.analysis.cell.telemetry import telemetry_of
from pytest_specdec.analysis.cell.versus import Versus, saved_against, unless_read_differently
from pytest_specdec.analysis.faults.findings import (
    BASELINE_DRAFTS,
    findings_of,
    may_draft_nothing,
    shortfall,
)
from pytest_specdec.analysis.output import lossless
from pytest_specdec.analysis.output.lossless import Losslessness
from pytest_specdec.analysis.session.saving import session_saving
from pytest_specdec.analysis.speed import replay
from pytest_specdec.analysis.speed.cost_model import alpha_from_accepted, modelled_k
from pytest_specdec.analysis.speed.figures import (
    Figures,
    baseline_figures,
    cell_figures,
    check_thresholds,
    lone_figures,
    without_draft_counts,
)
from pytest_specdec.analysis.speed.workloads import serving, synthetic_gaps
from pytest_specdec.campaigns import VERSUS
from pytest_specdec.kinds import is_ngram
from pytest_specdec.records import Entry, Finding, Launch, Record, Run
from pytest_specdec.records.index import EXTRAS
from pytest_specdec.records.pairs import (
    LoadRun,
    Pair,
    exclusions,
    lost_too_many,
    on_one_clock,
    paired,
    runs_of,
    usable,
)


def cell_result(entry: Entry, load: LoadRun) -> CellResult:
    runs = runs_of(entry, load)
    if entry.state == "absent" or runs is None:
        reason = entry.reason or "it hasn't been measured. Run again to resume"
        return CellResult(
            entry=entry,
            status="absent" if entry.state == "absent" else "failed",
            reason=reason,
            findings=entry.findings,
        )
    run, baseline = runs
    pairs = paired(run, baseline)
    real = on_one_clock([pair for pair in pairs if pair[0].variant == "real"])
    sample = Sample.of(real)
    status = _status(entry, run, baseline, pairs, load)
    prediction = _prediction(entry, sample, load)
    sample = prediction.sample if prediction else sample
    if failure := status.reason or _failure(status, run, baseline, sample, len(pairs)):
        # Its figures would describe something else than the cell, or a part that chance chose.
        return CellResult(**vars(replace(status, status="failed", reason=failure)), n=len(sample))
    estimator = _Estimator(entry, run, bool(prediction))
    timed = [record for record, _ in usable(real)]
    kept = [pair for pair in usable(pairs) if pair[0].variant not in EXTRAS]
    result = CellResult(
        **vars(status),
        **vars(estimator.figures(sample, run.config.prompt_count)),
        by_domain=estimator.by_domain(sample),
        predicted=bool(prediction),
        probes=prediction.probes if prediction else 0,
        timing="core" if timed and timed[0].one_core else "replies",
        sampled=any(record.is_sampled for record in timed),
        cached_share=_cached_share(timed),
        telemetry=telemetry_of(run),
        scope=scope_of(entry, run),
        seconds_per_token=(1 / sample.speed).tolist(),
        prompt_tokens=float(np.mean([record.prompt_n for record, _ in kept])) if kept else None,
        tokens_saved=_tokens_saved(run, pairs) if entry.precision else None,
        versus=_versus(entry, run, baseline, load),
    )
    if entry.drafter is None:
        return _with_workload(result, sample, kept)
    result = _with_output(_without_loops(result, estimator, sample, timed), run, baseline)
    if entry.traffic and run is not baseline:
        result = replace(result, session=session_saving(entry.traffic, run, baseline))
    result = _with_workload(_as_settled(result), sample, kept)
    return replace(result, checks=check_thresholds(result, entry.thresholds))


@dataclass(frozen=True)
class _Estimator:
    """Gives the figures that one cell can have."""

    entry: Entry
    run: Run
    predicted: bool

    def figures(self, sample: Sample, prompts: int | None = None) -> Figures:
        if self.entry.drafter is None:
            figures = baseline_figures(sample)
        elif self.run.config.baseline_run is None:
            figures = lone_figures(sample)
        else:
            figures = cell_figures(sample, prompts if self.entry.precision else None)
        if self.predicted:  # replayed speeds lie on a line by construction
            return replace(figures, r2=None, alpha_be_ci_study=None)
        if "drafts" in self.run.lacks or self.entry.campaign == VERSUS:
            return without_draft_counts(figures)
        return figures

    def by_domain(self, sample: Sample) -> dict[str, Figures]:
        return {name: self.figures(sample.of_domain(name)) for name in sorted(set(sample.domain))}


def _cached_share(records: list[Record]) -> float | None:
    read = sum(record.prompt_n + record.cache_n for record in records)
    return sum(record.cache_n for record in records) / read if read else None


def _without_loops(
    result: CellResult, estimator: _Estimator, sample: Sample, records: list[Record]
) -> CellResult:
    if not (looping := [record.prompt for record in records if loops(record)]):
        return result
    rest = sample.of_prompts(sample.all_prompts - set(looping))
    return replace(
        result,
        loops=len(looping),
        without_loops=estimator.figures(rest),
        domains_without_loops=estimator.by_domain(rest),
        findings=[
            *result.findings,
            _loop_finding([*map(estimator.run.source_of, looping)], len(records)),
        ],
    )


def _with_output(result: CellResult, run: Run, baseline: Run) -> CellResult:
    losslessness, repeat_ids = audited(run, baseline)
    if run is baseline:
        losslessness = Losslessness(verdict="unknown", reason="there is no baseline to ask")
    elif result.entry.campaign == VERSUS:
        losslessness = unless_read_differently(losslessness, paired(run, baseline))
    return replace(
        result,
        k_effective=_k_effective(result.entry, run),
        losslessness=losslessness,
        repeat_ids=repeat_ids,
        shown=_shown(run),
    )


def _as_settled(result: CellResult) -> CellResult:
    if not result.entry.settled:
        return result
    settled = vars(TypeAdapter(PublishedFigures).validate_python(result.entry.settled))
    settled["session"] = settled["session"] or result.session
    return replace(result, **settled)


def _versus(entry: Entry, run: Run, baseline: Run, load: LoadRun) -> Versus | None:
    """Each cell is held to its own baseline's output, so two differ as their baselines do."""
    if not (entry.versus and (other := load(entry.versus.run))):
        return None
    other_baseline = load(other.config.baseline_run) or other
    sides = (run, baseline) if other_baseline.name == baseline.name else (baseline, other_baseline)
    if not (saved := saved_against(entry, run, other)):
        return None
    output = audited(*sides)[0]
    return Versus(
        of=entry.versus.id,
        time_saved=saved.time_saved,
        time_saved_ci=saved.time_saved_ci,
        output=output.verdict,
        reason=output.reason,
    )


def _loop_finding(prompts: list[str], total: int) -> Finding:
    return Finding(
        "loop",
        f"{len(prompts)} of {total} replies fell into a loop, first on {prompts[0]}. That flatters "
        "a drafter, so the advice doesn't go by them. Try a higher temperature or a repeat "
        "penalty.",
    )


def _shown(run: Run) -> list[Record]:
    """The reply that gained most from its drafts, and the one that gained least."""
    whole = (r for r in run.records if r.drafted and len(r.token_ends) == len(r.tokens) > 8)
    ordered = sorted((r for r in whole if not loops(r)), key=lambda r: -r.tokens_per_round)
    return ordered[:1] + ordered[1:][-1:]


def audited(
    run: Run, reference: Run, only: Container[str] | None = None
) -> tuple[Losslessness, list[int]]:
    """The verdict on `run`'s replies, or `only` those contents; the ids before the worst case."""
    records = [record for record, _ in paired(run, reference, with_greedy=True) if record.audited]
    wanted = {(r.block, r.prompt): r for r in records if only is None or r.content in only}
    audits = {
        audit.prompt: replace(audit, origin=record.origin) if record.origin else audit
        for audit in run.audits
        if (record := wanted.get((audit.block, audit.prompt)))
    }
    verdict = lossless.judge(list(audits.values()), reference.calibrations, len(wanted), run.forks)
    if not verdict.cases:
        return verdict, []
    worst = verdict.cases[0].divergence
    return verdict, next(audit.prefix for audit in audits.values() if worst in audit.divergences)


def _status(entry: Entry, run: Run, baseline: Run, pairs: list[Pair], load: LoadRun) -> Status:
    # What only one of two commands does can't be laid on speculation.
    is_versus = entry.campaign == VERSUS
    found = findings_of(run, run, pairs) if is_versus else findings_of(run, baseline, pairs, entry)
    findings, reason = [*entry.findings, *found], entry.reason
    lacks = "it stopped before its end" if entry.state == "unfinished" else None
    if entry.state == "done":
        lacks = shortfall(entry, load)
    if lacks:
        had = "" if entry.gate else f"{len(pairs)} of {run.config.prompt_count} prompts; "
        findings.insert(0, Finding("incomplete", f"{had}{lacks}. Run it again.", fails=True))
        reason = str(findings[0]).rstrip(".")
    return Status(
        entry=entry,
        status="ok",
        reason=reason,
        findings=findings,
        config=run.config,
        launch=run.launches[-1] if run.launches else Launch(),
        excluded=exclusions(run, pairs),
        lacks=run.lacks,
    )


def _prediction(entry: Entry, probes: Sample, load: LoadRun) -> replay.Prediction | None:
    source = load(entry.replayed_from)
    baseline = load(source.config.baseline_run) if source else None
    pairs = paired(source, baseline) if source and baseline else []
    if not usable(pairs):
        return None
    return replay.predict(replay.replayed_counts(pairs, int(entry.k or 0)), probes)


def _failure(cell: Status, run: Run, baseline: Run, sample: Sample, pairs: int) -> str | None:
    drafts = any(r.draft_n for r in baseline.records) or any(
        own.drafts for own in baseline.launches
    )
    # Such a side is a whole command, which runs as it is typed.
    may_draft = cell.entry.campaign == VERSUS or (cell.is_baseline and cell.entry.kind == "unknown")
    if drafts and (run is not baseline or cell.is_baseline) and not may_draft:
        return BASELINE_DRAFTS
    lost = sum(count for cause, count in cell.excluded.items() if cause != "sentinel")
    lost -= len({own.prompt for own in run.failures if own.cause == "hang" and own.prompt})
    if lost_too_many(lost, lost + max(pairs, len(sample))):
        last = next(own for own in reversed(run.failures) if own.prompt and not own.is_incident)
        remedy = " Raise the context." if last.cause == "over_context" else ""
        return (
            f"it lost {lost} of {lost + max(pairs, len(sample))} prompts to errors. "
            f"The last, on {run.source_of(last.prompt)}: {last.message}.{remedy}"
        )
    if not len(sample):
        return "no reply was long enough to time"
    entry = cell.entry
    excused = not entry.drafter or may_draft_nothing(entry.kind, entry.p_min, run.config)
    if "drafts" in run.lacks:
        return None
    told = next((fault for fault in cell.faults if fault.kind == "unused-drafter"), None)
    if told and not sample.drafted.any():
        return "it drafted nothing"
    if not (excused or sample.drafted.any()):
        return (
            "it drafted nothing: the server turned speculation off. "
            "`specdec doctor` checks the vocabularies and the drafter's kind"
        )
    return None


def _k_effective(entry: Entry, run: Run) -> int | None:
    seen = max((max(record.drafted, default=0) for record in run.records), default=0)
    told = run.launches[-1].k_limit if run.launches else None
    if told is None or seen > told:
        return seen or None
    # With p-min 0 a model fills every draft that has room, so a shorter one was clamped.
    fills = entry.p_min == 0 and not any(map(is_ngram, str(entry.kind).split(",")))
    has_room = any(record.token_count > told + 2 for record in run.records)
    return seen if fills and has_room and seen else told


def _tokens_saved(run: Run, pairs: list[Pair]) -> int:
    typical = np.mean([record.token_count for record, _ in pairs]) if pairs else 0
    return round(float(typical) * (run.config.prompt_count - len(pairs)))


def _with_workload(result: CellResult, sample: Sample, kept: list[Pair]) -> CellResult:
    entry = result.entry
    if entry.experiment == "concurrency":
        result = replace(result, serving=serving(kept, entry.concurrency))
    if entry.drafter is None:
        return result
    if entry.experiment == "synthetic":
        return replace(result, synthetic=synthetic_gaps(kept))
    if entry.selection:
        subsets = {
            name: cell_figures(sample.of_prompts(set(prompts)))
            for name, prompts in entry.selection.subsets.items()
        }
        return replace(result, subsets=subsets)
    if entry.costs and result.acceptance_by_position and result.k_effective and result.round_ms:
        alpha = alpha_from_accepted(sum(result.acceptance_by_position), result.k_effective)
        modelled = modelled_k(entry.costs, alpha, result.k_effective, result.round_ms)
        return replace(result, modelled=modelled)
    return result
