"""The answer of a gate: ship the new build, or hold it?"""

from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from itertools import islice

from pytest_specdec.analysis.basis.evidence import sentence
from pytest_specdec.analysis.change.drift import Drift
from pytest_specdec.analysis.change.gate_rule import PASSES, THREADS_MARGIN, Change, GateCell
from pytest_specdec.analysis.outcomes import Outcome, gate_outcome
from pytest_specdec.analysis.summary import GateResult
from pytest_specdec.errors import remedy
from pytest_specdec.records import Asked
from pytest_specdec.records.index import NO_SPECULATION
from pytest_specdec.report.answer import (
    MOST_BARS,
    Answer,
    Bar,
    Chart,
    NextStep,
    Safety,
    brief,
    first_chart_as_table,
)
from pytest_specdec.report.answers.cells import fault_headline, finding_sentences
from pytest_specdec.report.answers.commands import again, bisecting, for_longer, saving_a_baseline
from pytest_specdec.report.answers.output import BROKE_DOWN, safe_within
from pytest_specdec.report.tables.study import named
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
_NOT_OF_SPEED = ("broken", "output", "counts")
_SPECULATION_DEFAULTS = ("k", "p-min", "least draft", "n-gram lookup", "n-gram draft")


def gate_answer(gate: GateResult, asked: Asked) -> Answer:
    worst_first = gate.worst_first
    bars = [*map(_bar, worst_first[:MOST_BARS])]
    charts = [Chart(title="Change in speed", bars=bars, of_time=False, tolerance=gate.tolerance)]
    held = (
        cell
        for cell in worst_first
        if cell.verdict not in PASSES and not cell.findings and cell.output != "lossy"
    )
    return Answer(
        job="Gate",
        headline=gate_headline(gate) + _same_build(gate),
        figures=first_chart_as_table(charts, "", "new against old"),
        safety=_safety(gate.cells),
        findings=finding_sentences(worst_first, without="incomplete"),
        cautions=[
            *(f"{cell.label}: {cell.notes[0]}" for cell in islice(held, 3) if cell.notes),
            *gate_cautions(gate),
        ],
        step=_next_step(worst_first, asked),
        charts=charts,
        facts=[("", line) for line in (f"{tally(gate)}.", *gate_lines(gate, with_findings=False))],
    )


def _decisive_change(cell: GateCell) -> Change:
    """The one that failed, or is most in doubt."""
    prefill = cell.prefill_change_ci
    is_in_doubt = (
        cell.verdict == "inconclusive" and prefill and prefill[0] < (cell.change_ci or (0,))[0]
    )
    return cell.change_for("prefill" if is_in_doubt else cell.cause)


def _bar(cell: GateCell) -> Bar:
    name, change, interval = _decisive_change(cell)
    if cell.cause in _NOT_OF_SPEED:
        change, interval = None, None
    word = f"{cell.verdict} ({cell.cause})" if cell.cause else cell.verdict
    fails, passes = cell.verdict == "regressed", cell.verdict == "unchanged"
    label = cell.label if change is None else f"{cell.label}: {name}"
    return Bar(label, change, interval, word, fails=fails, passes=passes)


def gate_headline(gate: GateResult) -> str:
    worst = gate.worst_first[0]
    alike = [cell for cell in gate.worst_first if gate_outcome(cell) is gate_outcome(worst)]
    match gate.outcome:
        case Outcome.BROKEN | Outcome.LOSSY | Outcome.REGRESSED:
            return f"Hold. For {_named([worst])}, {_what_is_worse(worst)}"
        case Outcome.INCOMPLETE:
            return f"Hold. The records of {_named(alike)} are incomplete."
        case Outcome.NOT_MEASURED:
            return f"Hold. Nothing was measured for {_named(alike)}. {brief(worst.notes[0])}"
        case Outcome.UNTESTED:
            return f"Hold for now. Speculation was not tested: {_named(alike)} drafted nothing."
        case Outcome.UNDECIDED:
            return f"Hold for now. {_doubt(worst, gate.tolerance)} for {_named(alike)}."
    return _ship(gate)


def _what_is_worse(cell: GateCell) -> str:
    if cell.lossy_on_both and not cell.cause:
        return "speculation changes the output, as it did on the old build."
    if cell.drafting_stopped:
        return "drafting stopped."
    faults = [own for own in cell.findings if own.fails]
    if cell.cause in _NOT_OF_SPEED and faults:
        return f"{CAUSES[cell.cause]}. {fault_headline(faults[0])}"
    if cell.cause == "broken" and cell.notes:
        return f"{CAUSES[cell.cause]}. {brief(cell.notes[0])}"
    name, change, interval = _decisive_change(cell)
    if change is None or cell.cause in _NOT_OF_SPEED:
        return f"{CAUSES[str(cell.cause)]}."
    return f"{name} changed by {estimate(change, interval, '+.1%')}: {CAUSES[str(cell.cause)]}."


def _doubt(cell: GateCell, tolerance: float) -> str:
    """An estimate that is past the tolerance comes first, though its interval isn't."""
    name, change, interval = _decisive_change(cell)
    if change is not None and change < -tolerance:
        return f"The {name} seems to have changed by {estimate(change, interval, '+.1%')}"
    if interval and interval[0] < -tolerance:
        return f"A loss of {tolerance:.0%} in {name} isn't ruled out"
    return "A regression isn't ruled out"


def _ship(gate: GateResult) -> str:
    parts = ["Ship. The new build is no worse."]
    if gate.stored:
        parts = ["Ship. The new build's counts and output are no worse."]
    if all(cell.new_alpha is None for cell in gate.cells):
        parts.append("No speculation was tested.")
    if faster := [cell for cell in gate.cells if cell.verdict == "improved"]:
        parts.append(f"It is faster for {_named(faster)}.")
    if any(cell.threads_change_ci for cell in gate.cells):
        margin = max(THREADS_MARGIN, gate.tolerance)
        parts.append(
            f"That is on one thread. With all, only a loss over {margin:.0%} is ruled out."
        )
    return " ".join(parts)


def _same_build(gate: GateResult) -> str:
    """As after an upgrade in place, which leaves no old build to compare with."""
    is_same = gate.old and gate.new and gate.old.build_id == gate.new.build_id
    return " Both sides ran the same build." if is_same and not gate.stored else ""


def _named(cells: list[GateCell]) -> str:
    first = f"the server {NO_SPECULATION}" if cells[0].label == NO_SPECULATION else cells[0].label
    return f"{first} and {len(cells) - 1} more" if cells[1:] else first


def _safety(cells: list[GateCell]) -> Safety:
    if changed := [cell for cell in cells if cell.cause == "output"]:
        return Safety("unsafe", f"Output is not safe: it changed for {_named(changed)}.")
    if lossy := [cell for cell in cells if cell.output == "lossy"]:
        builds = " on either build" if all(cell.lossy_on_both for cell in lossy) else ""
        text = f"Output is not safe{builds}: speculation changes it for {_named(lossy)}."
        return Safety("unsafe", text)
    if unchecked := [
        cell for cell in cells if cell.doubt or cell.output not in ("identical", "near-tie")
    ]:
        text = f"Output is unknown, since it couldn't be checked for {_named(unchecked)}."
        return Safety("unknown", text)
    if any(cell.cause == "broken" for cell in cells):
        return BROKE_DOWN
    # A baseline gets no sequence of its own where a cell that speculates had one.
    hunted = [cell for cell in cells if cell.steps] or cells
    return safe_within([cell.output for cell in cells], [cell.scope for cell in hunted])


def _next_step(worst_first: list[GateCell], asked: Asked) -> NextStep:
    worst = worst_first[0]
    if worst.verdict == "regressed" and (bisect := bisecting(asked, worst.id)):
        return NextStep("Keep the old build, and find the first bad one for a bug report.", bisect)
    if worst.verdict == "regressed":
        text = "Keep the old build, and paste share.md into a bug report."
        command = again(asked, "-k", worst.id, verb="gate")
        return NextStep(f"{text} This tests it again." if command else text, command)
    if worst.lossy_on_both:
        return NextStep("Turn that speculation off, and run the gate again.")
    if worst.verdict in PASSES:
        text = "Switch to the new build. This saves the run, to gate a later build against."
        return NextStep(text, saving_a_baseline(asked))
    if gate_outcome(worst) is Outcome.UNDECIDED and worst.launches:
        return NextStep("Measure for longer, on a quiet machine.", for_longer(asked, verb="gate"))
    return NextStep("Mend that, and run the gate again.", again(asked, verb="gate"))


def tally(gate: GateResult) -> str:
    counts: Counter[str] = Counter(cell.verdict for cell in gate.cells)
    order = ("regressed", "incomplete", "inconclusive", "improved", "unchanged")
    old, new = (
        config.build if config else "a build that didn't run" for config in (gate.old, gate.new)
    )
    verdicts = ", ".join(f"{counts[verdict]} {verdict}" for verdict in order if counts[verdict])
    if lossy := sum(cell.lossy_on_both for cell in gate.cells):
        verdicts += f"; {lossy} lossy on both builds"
    old = f"stored {old}" if gate.stored else old
    return f"{old} -> {new}: {verdicts} (tolerance {100 * gate.tolerance:g}%)"


def gate_sentence(cell: GateCell) -> str:
    cause = f" ({cell.cause}: {CAUSES[cell.cause]})" if cell.cause else ""
    lossy = ", and lossy on both builds" if cell.lossy_on_both else ""
    parts = [f"{cell.label}: {cell.verdict}{cause}{lossy}.", *_changes(cell), *cell.notes]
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
        yield f"Prefill speed: {estimate(cell.prefill_change, cell.prefill_change_ci, '+.1%')}."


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
    subject = cells[0].label if len(cells) == 1 else f"Each of {len(cells)} cells"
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


def gate_cautions(gate: GateResult) -> list[str]:
    return [*map(drift_sentence, gate.drift), *_feature_notes(gate.cells)]


def gate_notes(gate: GateResult) -> list[str]:
    notes = []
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
            ("cell", "", named),
            ("verdict", "", lambda c: c.verdict),
            ("cause", "", lambda c: c.cause),
            ("output", "", lambda c: c.output),
            ("change", "+.1%", lambda c: Estimate(c.change, c.change_ci)),
            ("n", "d", lambda c: c.prompts),
            ("launches", "d", lambda c: c.launches),
            ("tokens per round", "+.1%", lambda c: c.tokens_per_round_change),
            ("round time", "+.1%", lambda c: c.round_time_change),
            ("old acceptance", ".2f", lambda c: c.old_alpha),
            ("new acceptance", ".2f", lambda c: c.new_alpha),
            (
                "prefill speed",
                "+.1%",
                lambda c: c.ttft_change and Estimate(c.prefill_change, c.prefill_change_ci),
            ),
            ("old tok/s", ".1f", lambda c: c.old_tok_per_s),
            ("new tok/s", ".1f", lambda c: c.new_tok_per_s),
        ],
    )
    # A stored baseline's tok/s is from another day, and the change is not of it.
    return whole.without("old tok/s", "new tok/s") if gate.stored else whole
