"""What went wrong in a cell's runs, besides its speed and its output."""

import math
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Literal

from pytest_specdec.analysis.basis.evidence import Evidence, require_evidence
from pytest_specdec.analysis.basis.sample import loops
from pytest_specdec.analysis.faults.splits import Case, Split, only, splits, telling
from pytest_specdec.analysis.faults.symptoms import cache_lost, stops_being_accepted, stops_drafting
from pytest_specdec.kinds import is_ngram
from pytest_specdec.records import Coverage, Entry, Failure, Finding, Run, RunConfig
from pytest_specdec.records.pairs import LoadRun, Pair, in_step, lost_prompts, paired

# A server waits for its turn for up to this many seconds, or this many of the other's requests.
_PAUSE_S, _PAUSE_REQUESTS = 120, 10
IMAGES_FAIL = "With speculation, requests with images fail; text works."
_TRY_ANOTHER = "Try another build or drafter."
INCIDENTS = {"crash": "crashed", "hang": "hung", "retried": "gave an error"}
BASELINE_DRAFTS = (
    "the baseline drafts, so speculation would be compared with itself. Take what turns it on "
    "out of the target's arguments, its wrapper script or the server's own config file"
)


def may_draft_nothing(kind: str | None, p_min: float | str | None, config: RunConfig) -> bool:
    """An n-gram drafter may find nothing, and p-min may pass nothing. A URL may have either."""
    if is_ngram(kind) or kind == "unknown":
        return True
    if p_min in ("server", None):
        return config.defaults.get("p-min", "0") != "0"
    return bool(p_min)


def errors_of_one_side(run: Run, other: Run) -> list[Failure]:
    """Requests that failed, and that `other` answered. What both refuse is the request's fault."""
    if run is other or not run.failures:
        return []
    lost = lost_prompts(run, paired(run, other))
    answered = {record.prompt for record in other.records}
    last = {f.prompt: f for f in run.failures if f.prompt in lost}
    return [f for f in last.values() if f.cause == "error" and f.prompt in answered]


def server_trouble(run: Run, other: Run) -> list[Failure]:
    """All that fails a run, the worst first."""
    answered = {record.prompt for record in run.records}
    lost = [f for f in run.failures if f.is_breakdown]
    # Earlier releases didn't name the request.
    retried = [f for f in run.failures if f.cause == "retried" and f.prompt in {"", *answered}]
    return [*lost, *retried, *errors_of_one_side(run, other)]


def findings_of(
    run: Run, baseline: Run, pairs: Sequence[Pair], entry: Entry | None = None
) -> list[Finding]:
    told = (finding for launch in run.launches for finding in launch.findings)
    found = [*_errors(run, baseline, pairs), *_damage(run), *told, *run.findings]
    if entry and entry.drafter:
        probed = {finding.kind for finding in run.findings}
        of_state = [*_lost_cache(run, baseline, pairs), *_stopped_drafter(run, pairs, entry)]
        found += [finding for finding in of_state if finding.kind not in probed]
    return list(dict.fromkeys([*found, *_crowding(run, baseline), *_other_traffic(run)]))


def which_fail(found: Sequence[Split]) -> str | None:
    """What the failed requests have in common."""
    return f"With speculation, requests fail{only(found).removeprefix(',')}." if found else None


def _lost_cache(run: Run, baseline: Run, pairs: Sequence[Pair]) -> Iterator[Finding]:
    """A restart empties the cache. So does a sleep, while the other server has its turn."""
    starts = Counter(launch.launch for launch in run.launches)
    idle_s = min((launch.sleeps_after_s or math.inf for launch in run.launches), default=math.inf)
    busy_s = max((base.wall_ms / 1000 for _, base in pairs), default=0)
    if idle_s > max(_PAUSE_S, _PAUSE_REQUESTS * busy_s):
        unbroken = [pair for pair in pairs if starts[pair[0].launch] == 1]
        yield from cache_lost(unbroken, in_step(run, baseline))


def _stopped_drafter(run: Run, pairs: Sequence[Pair], entry: Entry) -> Iterator[Finding]:
    # Any drafter guesses a loop, so one doesn't show that it works.
    records = [r for r, _ in pairs if not (r.draft_n_accepted and loops(r))]
    if not may_draft_nothing(entry.kind, entry.p_min, run.config):
        yield from stops_drafting(records)
    if not (is_ngram(entry.kind) or entry.kind == "unknown"):
        yield from stops_being_accepted(records)


def _in_common(failures: Sequence[Failure], baseline: Run, pairs: Sequence[Pair]) -> str | None:
    """The baseline's replies say what each request was like, but not which slot it had."""
    failed, answered = {f.prompt for f in failures}, {record.prompt for record, _ in pairs}
    asked = {record.prompt: replace(record, slot=None) for record in baseline.records}
    cases = [Case(r, name in failed) for name, r in asked.items() if name in failed | answered]
    if all(case.wrong == case.record.media for case in cases):  # the warm-up is text
        return IMAGES_FAIL
    return which_fail(telling(splits(cases)))


def _crowding(run: Run, baseline: Run) -> Iterator[Finding]:
    """A server that fits itself to the memory pays for its drafter with layers or context."""
    # A mixture of experts keeps its layers on the GPU, and gives up their experts.
    for name, what in (
        ("ctx", "tokens of context"),
        ("gpu_layers", "layers on the GPU"),
        ("gpu_weights_mib", "MiB of the model's weights on the GPU"),
    ):
        ours, theirs = (
            [getattr(one, name) for one in own.launches if getattr(one, name)]
            for own in (run, baseline)
        )
        if ours and theirs and max(ours) < max(theirs):
            yield Finding(
                "fit",
                f"Speculation costs memory: the server fits {max(ours):,} {what} with it, and "
                f"{max(theirs):,} without. Use a smaller drafter, or a quantized KV cache.",
            )
            if name == "gpu_layers":  # fewer layers hold less of the weights, which needn't be said
                return


def _other_traffic(run: Run) -> Iterator[Finding]:
    if shared := sum(record.among_others for record in run.records):
        yield Finding(
            "other-traffic",
            f"The server answered somebody else during {shared} of {len(run.records)} requests, "
            "which slows them. Measure when nobody else uses it.",
        )


def _errors(run: Run, baseline: Run, pairs: Sequence[Pair]) -> Iterator[Finding]:
    lost = lost_prompts(run, pairs)
    total, ours = len(lost) + len(pairs), errors_of_one_side(run, baseline)
    in_common = _in_common(ours, baseline, pairs) if ours else None
    if incidents := [own for own in server_trouble(run, baseline) if own.is_incident]:
        yield _incident_finding(incidents, run, in_common)
    if ours:
        count = f"{len(ours)} of {total} requests failed with speculation and worked without it."
        text = " ".join(filter(None, [in_common, count, _last(ours), _TRY_ANOTHER]))
        yield Finding("errors", text, fails=True, headline=in_common or count)
    reported = {failure.prompt for failure in ours}
    last = {f.prompt: f for f in run.failures if f.prompt in lost and f.prompt not in reported}
    if theirs := [f for f in last.values() if f.cause == "baseline_error"]:
        count = f"{len(theirs)} of {total} requests failed without speculation and worked with it."
        yield Finding("errors", f"{count} {_last(theirs)}", fails=True, headline=count)
    if rest := [f for f in last.values() if f.cause != "baseline_error"]:
        is_over_context = any(f.cause == "over_context" for f in rest)
        remedy = " Raise the context." if is_over_context else ""
        yield Finding(
            "errors", f"{len(rest)} of {total} requests are left out. {_last(rest)}{remedy}"
        )


def _incident_finding(incidents: Sequence[Failure], run: Run, in_common: str | None) -> Finding:
    first = incidents[0]
    where = f"on {run.source_of(first.prompt)}" if first.prompt else "during the run"
    worked = first.prompt in {record.prompt for record in run.records}
    headline = f"The server {INCIDENTS[first.cause]} {where}."
    parts = [
        headline,
        "A second try worked." if worked else None,
        f"It had trouble {len(incidents)} times." if incidents[1:] else None,
        f"The cause: {first.message.rstrip('.')}.",
    ]
    headline = " ".join(filter(None, [headline, in_common]))
    return Finding("errors", " ".join(filter(None, parts)), fails=True, headline=headline)


def _last(failures: Sequence[Failure]) -> str:
    return f"On {failures[-1].origin or failures[-1].prompt}: {failures[-1].message.rstrip('.')}."


def _damage(run: Run) -> Iterator[Finding]:
    for file, count in run.damaged.items():
        yield Finding(
            "damaged", f"runs/{run.name}/{file} has {count} damaged lines, which are skipped."
        )


def shortfall(entry: Entry, load: LoadRun) -> str | None:
    """What a concluded cell lacks, with the file."""
    for name, counts in entry.evidence.items():
        now = run.line_counts if (run := load(name)) else {}
        for file, count in counts.items():
            if now.get(file, 0) < count:
                return f"runs/{name}/{file} has {now.get(file, 0)} of its {count} lines"
    return entry.lost


@dataclass(frozen=True)
class Soundness:
    verdict: Literal["sound", "fault", "unproven"]
    evidence: list[Evidence] = field(default_factory=list)

    def __post_init__(self) -> None:
        if self.verdict == "sound":
            require_evidence(self.verdict, self.evidence)


def soundness(coverage: Coverage | None, findings: Sequence[Finding]) -> Soundness:
    if any(finding.fails for finding in findings):
        return Soundness("fault")
    if not (coverage and coverage.probes):
        return Soundness("unproven")
    fault = "a fault in a context of up to {}"
    evidence = [
        Evidence(
            count=coverage.probes,
            of="requests",
            fault=fault,
            smallest=coverage.depth,
            unit="tokens",
        )
    ]
    is_partial = any(finding.kind in ("unprobed", "unconfirmed") for finding in findings)
    return Soundness("unproven" if is_partial else "sound", evidence)
