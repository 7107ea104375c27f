"""The gate's verdict on each cell, against a live build or a stored baseline."""

from dataclasses import dataclass, replace

import numpy as np

from pytest_specdec.analysis.changes import Changes
from pytest_specdec.analysis.gate_rule import GateCell, judge_group
from pytest_specdec.analysis.intervals import Noise
from pytest_specdec.analysis.result import CellResult, LoadRun, audited, cell_result
from pytest_specdec.analysis.sample import Pair, Sample, paired, usable
from pytest_specdec.records import Entry, GateRule, RunConfig, StoredBaseline, StoredCell

_STORED_PROMPTS = 240


@dataclass(frozen=True)
class _Case:
    """What is known of a cell before the timings are looked at."""

    known: GateCell
    changes: Changes | None = None


def gate_group(
    entries: list[Entry], load: LoadRun, stored: StoredBaseline | None, finished: bool = True
) -> list[GateCell]:
    """`entries` are one group's, of both sides."""
    results = {
        (entry.side, entry.id): cell_result(entry if finished else _as_done(entry), load)
        for entry in entries
    }
    cases = {}
    for (side, name), new in results.items():
        if side == "new" and stored:
            then = next((cell for cell in stored.cells if cell.id == name), None)
            cases[name] = _against_stored(new, then, load)
        elif side == "new":
            cases[name] = _against_live(new, results.get(("old", name)), load)
    timed = {name: c.changes for name, c in cases.items() if c.changes and c.changes.launches}
    judged = judge_group(timed, entries[0].baseline_id, entries[0].gate or GateRule(), finished)
    return [_merged(case.known, judged.get(name)) for name, case in cases.items()]


def _as_done(entry: Entry) -> Entry:
    return replace(entry, state="done") if entry.state == "unfinished" else entry


def _merged(known: GateCell, timed: GateCell | None) -> GateCell:
    if timed is None:
        return known
    fields = ("metric", "old_tok_per_s", "new_tok_per_s", "output", "notes")
    cell = replace(timed, **{name: getattr(known, name) for name in fields})
    if known.cause:
        return replace(cell, verdict="regressed", cause=known.cause, open=False, more_prompts=None)
    if known.output == "unchecked" and cell.verdict != "regressed":
        return replace(cell, verdict="inconclusive")
    return cell


def _not_comparable(new: CellResult, why_not_old: str | None) -> _Case | None:
    cell = GateCell(id=new.id, verdict="inconclusive")
    if why_not_old:
        now = "" if new.status == "ok" else f" On the new side it is {new.status}: {new.reason}."
        return _Case(replace(cell, notes=[f"Not compared: {why_not_old}.{now}"]))
    if new.entry.state == "unfinished":
        return _Case(replace(cell, notes=["The gate stopped before this cell was finished."]))
    if new.status != "ok":
        note = f"It ran on the old build. On the new one it is {new.status}: {new.reason}"
        return _Case(replace(cell, verdict="regressed", cause="broken", notes=[note]))
    return None


def _with_output(cell: GateCell, new: CellResult, old_verdict: str | None) -> GateCell:
    if new.losslessness is None or new.sampled:
        return cell
    verdict, reason = new.losslessness.verdict, new.losslessness.reason
    subject = "Against the old build's output" if new.is_baseline else "Against its baseline"
    if verdict == "lossy" and old_verdict != "lossy":
        return replace(cell, cause="output", output=verdict, notes=[f"{subject}, {reason}."])
    if verdict == "lossy":
        return replace(cell, output=verdict, notes=[f"Lossy on both builds: {reason}."])
    if verdict == "unknown":
        return replace(cell, output="unchecked", notes=[f"{subject}, {reason}."])
    changed = new.is_baseline and verdict == "near-tie"
    return replace(cell, output=verdict, notes=[f"{subject}, {reason}."] * changed)


def _against_live(new: CellResult, old: CellResult | None, load: LoadRun) -> _Case:
    missing = "the old side has no such cell" if old is None else None
    if old and old.status != "ok":
        missing = f"on the old build it is {old.status}: {old.reason}"
    if case := _not_comparable(new, missing):
        return case
    assert old
    new_run, old_run = load(new.entry.run), load(old.entry.run)
    assert new_run and old_run
    if new.is_baseline:
        new = replace(new, losslessness=audited(new_run, old_run)[0])
    cell = GateCell(
        id=new.id, verdict="inconclusive", old_tok_per_s=old.tok_per_s, new_tok_per_s=new.tok_per_s
    )
    changes = Changes.between(usable(paired(new_run, old_run)))
    return _Case(_with_output(cell, new, old.lossless), changes)


def differences(new: RunConfig, old: RunConfig) -> list[str]:
    def hashes(config: RunConfig) -> list[str]:
        return [file.sha256 for file in (*config.target, *config.draft)]

    pairs = {
        "models": (hashes(new), hashes(old)),
        "decoding": (new.decoding, old.decoding),
        "hardware": (new.hardware, old.hardware),
        "prompts": (new.prompts_digest, old.prompts_digest),
        "arguments": (new.extra_args, old.extra_args),
    }
    return [name for name, (ours, theirs) in pairs.items() if ours != theirs]


def _against_stored(new: CellResult, old: StoredCell | None, load: LoadRun) -> _Case:
    differing = differences(new.config, old.config) if old and new.config else []
    missing = "the stored baseline has no such cell" if old is None else None
    if blocking := [name for name in differing if name in ("models", "decoding")]:
        missing = f"the stored baseline has other {' and '.join(blocking)}"
    if case := _not_comparable(new, missing):
        return case
    assert old
    timed = "hardware" not in differing
    cell = GateCell(
        id=new.id,
        verdict="inconclusive",
        metric="speedup" if timed else "tokens per round",
        old_tok_per_s=old.tok_per_s,
        new_tok_per_s=new.tok_per_s,
    )
    if new.is_baseline:
        note = "It runs. Its tok/s is shown and not gated."
        return _Case(replace(cell, verdict="unchanged", metric="tok/s", notes=[note]))
    cell = _with_output(cell, new, old.lossless)
    changes = Changes.since(old, _pairs_of(new, load), timed)
    notes = list(cell.notes)
    if differing:
        gated = f"Gated: {cell.metric}, on the {len(set(changes.prompt))} prompts in common."
        notes.append(f"The stored baseline has other {' and '.join(differing)}. {gated}")
    verdict = "regressed" if cell.cause else cell.verdict
    return _Case(replace(cell, verdict=verdict, notes=notes), changes)


def _pairs_of(result: CellResult, load: LoadRun) -> list[Pair]:
    run = load(result.entry.run)
    baseline = run and (run if result.is_baseline else load(run.config.baseline_run))
    return usable(paired(run, baseline)) if run and baseline else []


def stored_cell(result: CellResult, load: LoadRun) -> StoredCell:
    assert result.config
    pairs = _pairs_of(result, load)[:_STORED_PROMPTS]
    sample = Sample.of(pairs)
    rows: dict[str, list[Pair]] = {}
    for record, base in pairs:
        rows.setdefault(record.content, []).append((record, base))
    noise = Noise.of_mean(sample.round_cost) + sample.shared_noise
    prompts = {
        content: (
            round(own[0][0].tokens_per_round, 6),
            round(float(np.exp(np.mean([np.log(r.tok_per_s / b.tok_per_s) for r, b in own]))), 4),
        )
        for content, own in rows.items()
    }
    return StoredCell(
        id=result.id,
        config=replace(result.config, command=[]),
        lossless=result.lossless,
        tok_per_s=result.tok_per_s,
        prompts={} if result.is_baseline else prompts,
        variance=min(noise.variance, 1.0),
        launches=sample.launches,
    )
