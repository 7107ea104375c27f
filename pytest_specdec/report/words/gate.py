"""The gate's result in words and tables."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import replace

from pytest_specdec.analysis.basis.evidence import sentence
from pytest_specdec.analysis.change.drift import Drift
from pytest_specdec.analysis.change.gate_rule import PASSES, GateCell
from pytest_specdec.analysis.outcomes import Outcome, gate_outcome
from pytest_specdec.analysis.summary import GateResult
from pytest_specdec.remedies import remedy
from pytest_specdec.report.tables.table import Estimate, Table, estimate, table

CAUSES = {
    "acceptance": "fewer drafted tokens are accepted",
    "round-cost": "rounds got slower, and the baseline didn't",
    "decode": "plain decoding got slower",
    "prefill": "the first token takes longer",
    "waiting": "requests wait longer, outside the server's own clock",
    "threads": "rounds got slower with several threads, and not with one",
    "counts": "it caches or drafts worse in some situations",
    "output": "the output changed by more than rounding explains",
    "broken": "it no longer runs as it did",
}
_SPECULATION_DEFAULTS = ("k", "p-min", "least draft", "n-gram lookup", "n-gram draft")


def headline(gate: GateResult) -> str:
    counts: Counter[str] = Counter(cell.verdict for cell in gate.cells)
    order = ("regressed", "incomplete", "inconclusive", "improved", "unchanged")
    old, new = (
        config.build if config else "a build that didn't run" for config in (gate.old, gate.new)
    )
    tally = ", ".join(f"{counts[verdict]} {verdict}" for verdict in order if counts[verdict])
    if lossy := sum(cell.lossy_on_both for cell in gate.cells):
        tally += f"; {lossy} lossy on both builds"
    old = f"stored {old}" if gate.stored else old
    return f"{old} -> {new}: {tally} (tolerance {100 * gate.tolerance:g}%)"


def gate_sentence(cell: GateCell) -> str:
    cause = f" ({cell.cause}: {CAUSES[cell.cause]})" if cell.cause else ""
    lossy = ", and lossy on both builds" if cell.lossy_on_both else ""
    parts = [f"{cell.id}: {cell.verdict}{cause}{lossy}.", *_changes(cell), *cell.notes]
    if cell.verdict in PASSES:
        parts.append(sentence(cell.evidence))
    elif (
        cell.verdict == "inconclusive"
        and cell.change_ci
        and cell.change_ci[1] - cell.change_ci[0] > 1
    ):
        parts.append("That is too wide to say how many more prompts it would take.")
    elif gate_outcome(cell) is Outcome.UNDECIDED and cell.more_prompts:
        parts.append(f"It would take about {cell.more_prompts} more prompts.")
    parts += [f"Finding, {found}" for found in cell.findings if found.kind != "incomplete"]
    return " ".join(parts)


def _changes(cell: GateCell) -> Iterator[str]:
    if cell.change is not None:
        yield f"Change in {cell.metric}: {estimate(cell.change, cell.change_ci, '+.1%')}."
    if cell.cause in ("acceptance", "round-cost") and cell.round_time_change is not None:
        per_round, round_time = cell.tokens_per_round_change, cell.round_time_change
        yield f"Tokens per round {per_round:+.1%}, round time {round_time:+.1%}."
    if cell.threads_change_ci and (cell.cause == "threads" or cell.wants_threads):
        yield f"With all threads: {estimate(cell.threads_change, cell.threads_change_ci, '+.1%')}."
    if cell.cause == "waiting":
        yield f"Waiting adds {cell.waiting_change:.1%} to a request's time."
    if cell.old_alpha and cell.new_alpha and abs(cell.new_alpha - cell.old_alpha) >= 0.01:
        yield f"Acceptance went from {cell.old_alpha:.2f} to {cell.new_alpha:.2f}."
    if cell.cause == "prefill" or (cell.verdict == "inconclusive" and cell.ttft_change_ci):
        yield f"Time to the first token: {estimate(cell.ttft_change, cell.ttft_change_ci, '+.1%')}."


def gate_lines(gate: GateResult, with_findings: bool = True) -> list[str]:
    """What needs saying besides the table, the worst first."""
    plain = [cell for cell in gate.cells if _is_plainly_unchanged(cell)]
    flagged = [cell for cell in gate.cells if not _is_plainly_unchanged(cell)]
    flagged.sort(key=lambda cell: cell.verdict != "regressed")
    flagged = flagged if with_findings else [replace(cell, findings=[]) for cell in flagged]
    return [*map(gate_sentence, flagged), *_weakest_evidence(plain), *gate_notes(gate)]


def _is_plainly_unchanged(cell: GateCell) -> bool:
    return cell.verdict == "unchanged" and not (cell.notes or cell.findings)


def _weakest_evidence(cells: list[GateCell]) -> list[str]:
    """One line for many cells: for each kind of fault, the cell that could see least."""
    every = sorted((e for cell in cells for e in cell.evidence), key=lambda e: e.smallest)
    weakest = {evidence.fault: evidence for evidence in every}
    if not weakest:
        return []
    subject = cells[0].id if len(cells) == 1 else f"Each of {len(cells)} cells"
    return [f"{subject} is unchanged. {sentence(list(weakest.values()))}"]


def drift_sentence(drift: Drift) -> str:
    return (
        f"{drift.cell} has drifted by {estimate(drift.change, drift.change_ci, '+.1%')} over "
        f"{drift.bumps} bumps since {drift.since[:10]}, though no single one regressed."
    )


def _feature_notes(cells: list[GateCell]) -> Iterator[str]:
    gained = sorted({name for cell in cells for name in cell.features_gained})
    lost = sorted({name for cell in cells for name in cell.features_lost})
    for side, names in (("new", gained), ("old", lost)):
        if names:
            yield (
                f"Only the {side} build uses {', '.join(names)}, so a change in speed may come "
                "from how the builds were compiled. To compare their code, build both alike."
            )


def gate_notes(gate: GateResult) -> list[str]:
    notes = [*map(drift_sentence, gate.drift), *_feature_notes(gate.cells)]
    if any(cell.timing == "core" for cell in gate.cells):
        notes.append(
            "The two builds shared one core, so speeds are those of one thread, by CPU time."
        )
    if any(gate_outcome(cell) is Outcome.UNDECIDED and cell.launches for cell in gate.cells):
        notes.append(
            f"For more prompts, raise {remedy('--budget', 'the budget')}, and then [gate] launches."
        )
    if changed := gate.changed_defaults:
        listed = "; ".join(f"{name}: {old} -> {new}" for name, (old, new) in changed.items())
        felt = any(name in _SPECULATION_DEFAULTS for name in changed)
        hint = ' A drafter feels k and p-min when it sets them to "server".' if felt else ""
        notes.append(f"Changed defaults: {listed}.{hint}")
    if gate.stored and gate.old:
        if gate.differing is None:
            told = "It has none of the cells that ran."
        elif gate.differing:
            told = f"It has other {' and '.join(gate.differing)}."
        else:
            told = "Hardware, models and prompts match."
        notes.append(f"The stored baseline is from {gate.old.date[:10]}. {told}")
    return notes


def gate_table(gate: GateResult) -> Table:
    whole = table(
        "gate",
        "Gate",
        gate.cells,
        [
            ("cell", "", lambda c: c.id),
            ("verdict", "", lambda c: c.verdict),
            ("cause", "", lambda c: c.cause),
            ("output", "", lambda c: c.output),
            ("change", "+.1%", lambda c: Estimate(c.change, c.change_ci)),
            ("could see", ".0%", lambda c: c.detectable),
            ("n", "d", lambda c: c.prompts),
            ("launches", "d", lambda c: c.launches),
            ("timed in", "", lambda c: c.timing if c.launches else None),
            ("tokens per round", "+.1%", lambda c: c.tokens_per_round_change),
            ("round time", "+.1%", lambda c: c.round_time_change),
            ("old acceptance", ".2f", lambda c: c.old_alpha),
            ("new acceptance", ".2f", lambda c: c.new_alpha),
            ("TTFT", "+.1%", lambda c: c.ttft_change),
            ("old tok/s", ".1f", lambda c: c.old_tok_per_s),
            ("new tok/s", ".1f", lambda c: c.new_tok_per_s),
        ],
        '"Could see" is the smallest loss that this run would probably have called regressed.',
    )
    # A stored baseline's tok/s is from another day, and the change is not of it.
    return whole.without("old tok/s", "new tok/s") if gate.stored else whole
