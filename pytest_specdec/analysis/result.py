"""One cell's result, from its entry and its runs."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, replace
from typing import Literal

import numpy as np

from pytest_specdec.analysis import lossless, replay
from pytest_specdec.analysis.batch_model import BestK, alpha_from_accepted, modelled_k
from pytest_specdec.analysis.figures import Figures, baseline_figures, cell_figures
from pytest_specdec.analysis.lossless import Losslessness
from pytest_specdec.analysis.sample import Pair, Sample, exclusions, lost_too_many, paired, usable
from pytest_specdec.analysis.thresholds import Check, Outcome, against, check_thresholds
from pytest_specdec.analysis.workloads import Gap, Serving, serving, synthetic_gaps
from pytest_specdec.records import Entry, Run, RunConfig

LoadRun = Callable[[str | None], Run | None]
_BUSY_SHARE = 0.2


@dataclass(frozen=True, kw_only=True)
class Telemetry:
    peak_vram_mib: float | None = None
    peak_power_w: float | None = None
    joules_per_token: float | None = None
    peak_ram_mib: float | None = None
    busy: bool = False
    throttled: bool = False


@dataclass(frozen=True, kw_only=True)
class CellResult(Figures):
    """The figures over all prompts, and all that goes with them."""

    entry: Entry
    status: Literal["ok", "absent", "failed"]
    reason: str | None = None
    config: RunConfig | None = None
    system_info: str = ""
    k_effective: int | None = None
    predicted: bool = False
    probes: int = 0
    excluded: dict[str, int] = field(default_factory=dict)
    by_domain: dict[str, Figures] = field(default_factory=dict)
    losslessness: Losslessness | None = None
    repeat_ids: list[int] = field(default_factory=list)  # the ids before the worst divergence
    checks: list[Check] = field(default_factory=list)
    telemetry: Telemetry = Telemetry()
    seconds_per_token: list[float] = field(default_factory=list)
    prompt_tokens: float | None = None
    tokens_saved: int | None = None
    synthetic: list[Gap] = field(default_factory=list)
    subsets: dict[str, Figures] = field(default_factory=dict)
    serving: Serving | None = None
    modelled: list[BestK] = field(default_factory=list)

    @property
    def id(self) -> str:
        return self.entry.id

    @property
    def is_baseline(self) -> bool:
        return self.entry.drafter is None

    @property
    def lossless(self) -> str | None:
        if self.losslessness:
            return self.losslessness.verdict
        return None if self.is_baseline else "unknown"

    @property
    def precision_reached(self) -> float | None:
        return self.speedup_ci[1] / self.speedup - 1 if self.speedup and self.speedup_ci else None

    @property
    def pays(self) -> Outcome:
        return against(self.speedup_ci, 1)

    @property
    def sampled(self) -> bool:
        return self.config is not None and self.config.decoding["temperature"] > 0


def cell_result(entry: Entry, load: LoadRun) -> CellResult:
    run = load(entry.run)
    if entry.state == "absent" or run is None:
        reason = entry.reason or "it hasn't been measured. Run again to resume"
        return CellResult(
            entry=entry, status="absent" if entry.state == "absent" else "failed", reason=reason
        )
    baseline = run if entry.drafter is None else load(run.config.baseline_run)
    if baseline is None:
        return CellResult(entry=entry, status="failed", reason="its baseline's run is missing")
    pairs = paired(run, baseline)
    kept = usable(pairs)
    sample = Sample.of([pair for pair in kept if pair[0].variant == "real"])
    excluded = exclusions(run, pairs)
    source = load(entry.replayed_from)
    prediction = _prediction(entry, sample, source, load) if source else None
    if prediction:
        sample = prediction.sample
    result = CellResult(
        **vars(_figures(entry, sample, run.config.prompt_count, bool(prediction))),
        entry=entry,
        status="ok",
        config=run.config,
        system_info=run.launches[-1].system_info if run.launches else "",
        predicted=bool(prediction),
        probes=prediction.probes if prediction else 0,
        excluded=excluded,
        by_domain={
            domain: _figures(entry, sample.where(sample.domain == domain), None, bool(prediction))
            for domain in sorted(set(sample.domain))
        },
        telemetry=_telemetry(run),
        seconds_per_token=(1 / sample.speed).tolist(),
        prompt_tokens=float(np.mean([record.prompt_n for record, _ in kept])) if kept else None,
        tokens_saved=_tokens_saved(run, pairs) if entry.precision else None,
    )
    if failure := _failure(entry, run, result, len(pairs)):
        # Its figures describe something else than the cell, or a part of it that chance chose.
        known = {key: getattr(result, key) for key in ("n", "config", "excluded", "system_info")}
        return CellResult(entry=entry, status="failed", reason=failure, **known)
    if entry.drafter is not None:
        losslessness, repeat_ids = audited(run, baseline)
        result = replace(
            result,
            k_effective=_k_effective(entry, run),
            losslessness=losslessness,
            repeat_ids=repeat_ids,
            checks=check_thresholds(result, entry.thresholds),
        )
    return _with_workload(result, sample, kept)


def audited(run: Run, reference: Run) -> tuple[Losslessness, list[int]]:
    """The verdict on `run`'s replies, and the ids before its worst divergence."""
    if run.config.decoding["temperature"] > 0:
        reason = "with a temperature above 0, token identity says nothing"
        return Losslessness(verdict="unknown", reason=reason), []
    wanted = {(record.block, record.prompt) for record, _ in paired(run, reference)}
    audits = {a.prompt: a for a in run.audits if (a.block, a.prompt) in wanted}
    verdict = lossless.judge(list(audits.values()), reference.calibrations, len(wanted))
    return verdict, audits[verdict.cases[0].prompt].prefix if verdict.cases else []


def _figures(entry: Entry, sample: Sample, prompts: int | None, predicted: bool) -> Figures:
    if entry.drafter is None:
        return baseline_figures(sample)
    figures = cell_figures(sample, prompts if entry.precision else None)
    # Replayed speeds lie on a line by construction, so their fit is no evidence.
    return replace(figures, r2=None, alpha_be_ci_study=None) if predicted else figures


def _prediction(
    entry: Entry, probes: Sample, source: Run, load: LoadRun
) -> replay.Prediction | None:
    baseline = load(source.config.baseline_run)
    pairs = usable(paired(source, baseline)) if baseline else []
    return (
        replay.predict(replay.replayed_counts(pairs, int(entry.k or 0)), probes) if pairs else None
    )


def _failure(entry: Entry, run: Run, result: CellResult, pairs: int) -> str | None:
    lost = sum(count for cause, count in result.excluded.items() if cause != "sentinel")
    if entry.state == "failed":
        return entry.reason
    if entry.state == "unfinished":
        return f"it stopped after {pairs} of {run.config.prompt_count} prompts. Run again to resume"
    if lost_too_many(lost, lost + max(pairs, result.n)):
        last = run.failures[-1]
        remedy = " Raise `ctx`." if last.cause == "over_context" else ""
        return (
            f"it lost {lost} of {lost + max(pairs, result.n)} prompts to errors. "
            f"The last, on {last.prompt}: {last.message}.{remedy}"
        )
    if not result.n:
        return "no reply was long enough to time"
    if entry.drafter and not result.draft_n and not str(entry.kind).startswith("ngram"):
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
    fills = entry.p_min == 0 and not str(entry.kind).startswith("ngram")
    has_room = any(record.token_count > told + 2 for record in run.records)
    return seen if fills and has_room and seen else told


def _telemetry(run: Run) -> Telemetry:
    def peak(values: Iterable[float | None]) -> float | None:
        return max((value for value in values if value is not None), default=None)

    usages = [record.usage for record in run.records]
    metered = [record for record in run.records if record.usage.energy_j is not None]
    joules = sum(record.usage.energy_j or 0 for record in metered)
    return Telemetry(
        peak_vram_mib=peak(usage.vram_mib for usage in usages),
        peak_power_w=peak(usage.power_w for usage in usages),
        joules_per_token=joules / sum(r.token_count for r in metered) if joules else None,
        peak_ram_mib=peak(usage.ram_mib for usage in usages),
        busy=sum(usage.busy for usage in usages) > _BUSY_SHARE * len(usages),
        throttled=any(usage.throttled for usage in usages),
    )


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
            name: cell_figures(sample.where(np.isin(sample.prompt, prompts)))
            for name, prompts in entry.selection.subsets.items()
        }
        return replace(result, subsets=subsets)
    if entry.costs and result.acceptance_by_position and result.k_effective and result.round_ms:
        alpha = alpha_from_accepted(sum(result.acceptance_by_position), result.k_effective)
        modelled = modelled_k(entry.costs, alpha, result.k_effective, result.round_ms)
        return replace(result, modelled=modelled)
    return result
