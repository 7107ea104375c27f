"""The gate's verdict on each cell, against a live build or a stored baseline."""

from dataclasses import dataclass, replace

from pydantic import TypeAdapter

from pytest_specdec.analysis.basis.evidence import Evidence
from pytest_specdec.analysis.cell.from_runs import audited, cell_result
from pytest_specdec.analysis.cell.result import CellResult
from pytest_specdec.analysis.cell.telemetry import telemetry_of
from pytest_specdec.analysis.change.changes import Changes
from pytest_specdec.analysis.change.gate_rule import PASSES, Cause, GateCell, judge_group
from pytest_specdec.analysis.change.stored import differences, pairs_of
from pytest_specdec.analysis.faults.findings import errors_of_one_side
from pytest_specdec.analysis.faults.symptoms import ENOUGH_ACCEPTED
from pytest_specdec.records import Entry, Failure, Finding, GateRule, StoredBaseline, StoredCell
from pytest_specdec.records.findings import OF_STATE
from pytest_specdec.records.pairs import LoadRun, paired, runs_of

_KNOWN_BEFORE = (
    "metric",
    "old_tok_per_s",
    "new_tok_per_s",
    "old_alpha",
    "new_alpha",
    "output",
    "scope",
    "steps",
    "findings",
    "doubt",
    "drafting_stopped",
    "features_gained",
    "features_lost",
)
_ENOUGH_REPLIES = 12  # to compare with a stored baseline's
_MISS_CHANCE = 0.2  # for 80% power


@dataclass(frozen=True)
class _Case:
    """What is known of a cell before the timings are looked at."""

    known: GateCell
    changes: Changes | None = None


def gate_group(
    entries: list[Entry], load: LoadRun, stored: StoredBaseline | None, finished: bool = True
) -> list[GateCell]:
    """`entries` are one group's, of both sides."""
    results = {(entry.side, entry.id): cell_result(entry, load) for entry in entries}
    cases = {}
    for (side, name), new in results.items():
        if side == "new" and stored:
            cases[name] = _against_stored(new, stored.cell(name), load)
        elif side == "new":
            cases[name] = _against_live(new, results.get(("old", name)), load)
    timed = {name: c.changes for name, c in cases.items() if c.changes and c.changes.rounds}
    baseline = entries[0].baseline_id
    judged = judge_group(timed, baseline, entries[0].gate or GateRule(), finished)
    cells = {name: _merged(case.known, judged.get(name)) for name, case in cases.items()}
    # The cells share one error rate, so without one of them the others' verdicts can shift.
    if lacking := next((cell for cell in cells.values() if cell.verdict == "incomplete"), None):
        cells |= {
            name: replace(cell, verdict="incomplete", notes=lacking.notes, open=False)
            for name, cell in cells.items()
            if cell.verdict not in ("regressed", "incomplete")
        }
    for name, cell in cells.items():
        findings = _new_findings(results["new", name], results.get(("old", name)))
        cells[name] = replace(cell, findings=cell.findings + findings)
        cells[name] = _as_settled(cells[name], results["new", name].entry)
        if any(own.kind == "unconfirmed" for own in findings) and cells[name].verdict in PASSES:
            cells[name] = replace(cells[name], verdict="inconclusive")
    return [_like_its_baseline(cell, cells.get(baseline)) for cell in cells.values()]


def _as_settled(cell: GateCell, entry: Entry) -> GateCell:
    """A settled pass gives way to a regression or to damage that shows now."""
    settled = entry.settled_gate
    is_unearned = settled.get("verdict") in PASSES and (
        cell.cause or cell.doubt or not cell.evidence or cell.output == "unchecked"
    )
    if not settled or is_unearned or "incomplete" in (cell.verdict, settled.get("verdict")):
        return cell
    kept = {"evidence": cell.evidence, "output": cell.output, "open": False}
    return TypeAdapter(GateCell).validate_python(vars(cell) | settled | kept)


def _new_findings(new: CellResult, old: CellResult | None) -> list[Finding]:
    """Its findings, less the faults of state that the old build has too."""
    known = {finding.kind for finding in old.findings} & set(OF_STATE) if old else set()
    return [finding for finding in new.findings if finding.kind not in known]


def _merged(known: GateCell, timed: GateCell | None) -> GateCell:
    cell = _with_timings(known, timed) if timed else known
    if known.cause:
        # The fault may have shown only after the timings were decided.
        cell = replace(cell, prompts=max(cell.prompts, known.prompts))
        return replace(cell, verdict="regressed", cause=known.cause, open=False, more_prompts=None)
    return cell


def _with_timings(known: GateCell, timed: GateCell) -> GateCell:
    if (known.output == "unchecked" or known.doubt) and timed.verdict != "regressed":
        # A later prompt may yet be drafted for.
        timed = replace(timed, verdict="inconclusive", open=timed.open or known.open)
    notes = known.notes + ([] if known.cause else timed.notes)
    cell = replace(timed, notes=notes, **{name: getattr(known, name) for name in _KNOWN_BEFORE})
    if cell.metric == "tok/s" and cell.new_tok_per_s and cell.change is not None:
        # So that the three agree, and the new one is summary.json's.
        return replace(cell, old_tok_per_s=cell.new_tok_per_s / (1 + cell.change))
    return cell


def _like_its_baseline(cell: GateCell, baseline: GateCell | None) -> GateCell:
    """A cell is held to its baseline's output, so that one's verdict on it is the cell's too."""
    if baseline is None or cell.id == baseline.id or cell.verdict == "incomplete":
        return cell
    if baseline.verdict == "incomplete":
        return replace(cell, verdict="incomplete", cause=None, notes=baseline.notes, open=False)
    if baseline.cause == "output" and cell.cause != "broken":
        note = "Its baseline's output changed, and its own with it."
        return replace(cell, verdict="regressed", cause="output", notes=[note], open=False)
    return cell


def _incomplete(name: str, message: str, findings: list[Finding]) -> _Case:
    return _Case(GateCell(id=name, verdict="incomplete", notes=[message], findings=findings))


def _not_comparable(new: CellResult, why_not_old: str | None, old_failed: bool) -> _Case | None:
    cell = GateCell(id=new.id, verdict="inconclusive", output=new.lossless)
    if new.entry.coverage and new.faults and new.status != "ok":  # the sequence needs no timing
        return _Case(_with_faults(cell, new, []))
    if new.entry.state == "unfinished":
        return _Case(replace(cell, notes=["The gate stopped before this cell was finished."]))
    if new.is_incomplete:
        return _incomplete(new.id, new.findings[0].message, [])
    if why_not_old:
        now = "" if new.status == "ok" else f" On the new side it is {new.status}: {new.reason}."
        now = " So it is on the new one." if new.reason and new.reason in why_not_old else now
        cell = replace(cell, doubt="not-run" if old_failed else "not-comparable")
        cell = replace(cell, cause="broken") if new.broke_down and not old_failed else cell
        return _Case(replace(cell, notes=[f"Not compared: {why_not_old}.{now}"]))
    if new.status != "ok":
        note = f"On the new build alone, {new.reason}"
        return _Case(replace(cell, verdict="regressed", cause="broken", notes=[note]))
    return None


def _with_output(cell: GateCell, new: CellResult, old_verdict: str | None) -> GateCell:
    if new.losslessness is None:
        return cell
    verdict, reason = new.losslessness.verdict, new.losslessness.reason
    subject = "Against the old build's output" if new.is_baseline else "Against its baseline"
    if verdict == "lossy" and old_verdict != "lossy":
        return replace(
            cell, cause=cell.cause or "output", output=verdict, notes=[f"{subject}, {reason}."]
        )
    if verdict == "lossy":
        note = f"Speculation changes its output on the old build and on the new one: {reason}."
        return replace(cell, output=verdict, notes=[note])
    if verdict == "unknown":
        return replace(cell, output="unchecked", notes=[f"{subject}, {reason}."])
    changed = new.is_baseline and verdict == "near-tie"
    return replace(cell, output=verdict, notes=[f"{subject}, {reason}."] if changed else [])


def _with_faults(cell: GateCell, new: CellResult, old: list[Finding]) -> GateCell:
    """A breakdown makes it broken, and so does a fault that the old build didn't have."""
    fresh = {finding.kind for finding in new.faults} - {finding.kind for finding in old}
    if new.broke_down:
        return replace(cell, cause="broken")
    cause: Cause = (
        "output" if "history" in fresh else "counts" if fresh <= set(OF_STATE) else "broken"
    )
    return replace(cell, cause=cell.cause or cause) if fresh else cell


def _with_lost_requests(cell: GateCell, lost: list[Failure]) -> GateCell:
    """`lost` are requests that the old build answered."""
    if not lost:
        return cell
    count = f"{len(lost)} of the requests that the old build answered failed."
    text = f"{count} On {lost[-1].prompt}: {lost[-1].message.rstrip('.')}."
    finding = Finding("errors", text, fails=True, headline=count)
    return replace(cell, cause="broken", findings=[*cell.findings, finding])


def _with_drafts(
    cell: GateCell, new: CellResult, old_drafted: bool, old_accepted: float
) -> GateCell:
    """A pass needs drafts, and a build that no longer makes any has regressed."""
    if new.draft_n != 0 or new.is_baseline:
        return cell
    if old_accepted >= ENOUGH_ACCEPTED:
        note = f"Drafts gave {old_accepted:,.0f} tokens on the old build, and none were made now."
        cause = cell.cause or "acceptance"
        return replace(cell, cause=cause, drafting_stopped=True, notes=[*cell.notes, note])
    who = "The new build drafted nothing" if old_drafted else "Neither build drafted anything"
    note = (
        f"{who} for the prompts, so speculation was not tested. Give prompts that it can draft for."
    )
    is_open = new.config is not None and new.n < new.config.prompt_count
    return replace(cell, doubt="no-drafts", open=is_open, notes=[*cell.notes, note])


def _against_live(new: CellResult, old: CellResult | None, load: LoadRun) -> _Case:
    if old and old.is_incomplete and old.entry.state != "unfinished":
        return _incomplete(new.id, old.findings[0].message, old.findings[:1])
    missing = "the old side has no such cell" if old is None else None
    if old and old.status != "ok":
        missing = f"on the old build it is {old.status}: {old.reason}"
    if case := _not_comparable(new, missing, bool(old and old.status == "failed")):
        return case
    assert old
    new_run, old_run = load(new.entry.run), load(old.entry.run)
    assert new_run and old_run
    pairs = paired(new_run, old_run)
    if new.is_baseline:
        new = replace(new, losslessness=audited(new_run, old_run)[0])
    cell = GateCell(
        id=new.id,
        verdict="inconclusive",
        old_tok_per_s=old.tok_per_s,
        new_tok_per_s=new.tok_per_s,
        old_alpha=old.alpha_pooled,
        new_alpha=new.alpha_pooled,
        prompts=len(pairs),
        scope=new.scope,
        steps=new.entry.coverage.probes if new.entry.coverage else 0,
    )
    cell = _with_faults(_with_output(cell, new, old.lossless), new, old.faults)
    cell = _with_lost_requests(cell, [] if new.broke_down else errors_of_one_side(new_run, old_run))
    if old.broke_down:
        cell = replace(cell, notes=[*cell.notes, f"On the old build: {old.faults[0].message}"])
    accepted = sum(before.draft_n_accepted for _, before in pairs)
    cell = _with_drafts(cell, new, bool(old.draft_n), accepted)
    one_thread = new_run.config.one_thread and old_run.config.one_thread
    changes = Changes.between(pairs, not one_thread, new.entry.concurrency or 1)
    return _Case(_with_features(cell, new.launch.cpu_features, old.launch.cpu_features), changes)


def _with_features(cell: GateCell, new: list[str] | None, old: list[str] | None) -> GateCell:
    if new is None or old is None:
        return cell
    return replace(
        cell, features_gained=sorted({*new} - {*old}), features_lost=sorted({*old} - {*new})
    )


def _against_stored(new: CellResult, old: StoredCell | None, load: LoadRun) -> _Case:
    differing = differences(new.config, old.config) if old and new.config else []
    missing = "the stored baseline has no such cell" if old is None else None
    if blocking := [name for name in differing if name in ("models", "decoding")]:
        missing = f"the stored baseline has other {' and '.join(blocking)}"
    if case := _not_comparable(new, missing, old_failed=False):
        return case
    assert old
    # Other work slows a drafter and its baseline unequally.
    timed = "hardware" not in differing and not _was_busy(new, load)
    cell = GateCell(
        id=new.id,
        verdict="inconclusive",
        metric="speedup" if timed else "tokens per round",
        old_tok_per_s=old.tok_per_s,
        new_tok_per_s=new.tok_per_s,
        old_alpha=old.alpha,
        new_alpha=new.alpha_pooled,
        scope=new.scope,
    )
    if new.is_baseline:
        cell = _against_stored_replies(replace(cell, metric="tok/s"), new, old, load)
        return _Case(_with_faults(cell, new, []))
    cell = _with_faults(_with_output(cell, new, old.lossless), new, [])
    changes = Changes.since(old, pairs_of(new, load), timed)
    # With no drafts now, the rounds that the old build saved are its accepted tokens.
    accepted = float(changes.rounds.after.sum() - changes.rounds.before.sum())
    cell = _with_drafts(cell, new, old.alpha is not None, accepted)
    if len(changes.rounds) < max(len(old.prompts), new.n):  # α depends on the prompts
        cell = replace(cell, old_alpha=None)
    notes = list(cell.notes)
    if not (timed or differing):
        notes.append("The machine was busy, so only counts and output were gated.")
    if differing:
        gated = f"Gated: {cell.metric}, on the {len(changes.rounds)} prompts in common."
        notes.append(f"The stored baseline has other {' and '.join(differing)}. {gated}")
    return _Case(replace(cell, notes=notes), changes)


def _was_busy(cell: CellResult, load: LoadRun) -> bool:
    return any(telemetry_of(run).busy for run in runs_of(cell.entry, load) or ())


def _against_stored_replies(
    cell: GateCell, new: CellResult, old: StoredCell, load: LoadRun
) -> GateCell:
    """Only a baseline's output can be compared with a stored one's, and not its speed."""
    run = load(new.entry.run)
    assert run
    if not old.replies:
        note = (
            "Not compared: the stored baseline keeps no replies, so a change in the output can't "
            "be seen. Save it again with `specdec baseline RESULTS`."
        )
        return replace(cell, output="unchecked", notes=[note])
    answered = {record.prompt for record in run.records}
    lost = [own for own in run.failures if own.cause == "error" and own.prompt not in answered]
    cell = _with_lost_requests(cell, lost)  # only the stored run's requests are sent
    found = audited(run, run, old.replies)[0]
    cell = _with_output(cell, replace(new, losslessness=found), None)
    if cell.output == "unchecked" or not found.prompts:
        return cell
    evidence = Evidence(
        count=found.prompts,
        of="replies",
        fault="a change in the output of {} of prompts",
        smallest=1 - _MISS_CHANCE ** (1 / found.prompts),
    )
    return replace(
        cell,
        verdict="unchanged",
        evidence=[evidence],
        notes=[*cell.notes, "Its tok/s is not gated."],
        open=found.prompts < min(len(old.replies), _ENOUGH_REPLIES) and not cell.cause,
        prompts=found.prompts,
    )
