"""The answer of a gate: ship the new build, or hold it?"""

from pytest_specdec.analysis.change.gate_rule import PASSES, THREADS_MARGIN, GateCell
from pytest_specdec.analysis.outcomes import Outcome, gate_outcome
from pytest_specdec.analysis.summary import GateResult
from pytest_specdec.records import Asked
from pytest_specdec.report.answers.chart import MOST_BARS, Bar, Chart
from pytest_specdec.report.answers.failures import fault_headline
from pytest_specdec.report.answers.opening import Opening, Safety, Step, brief
from pytest_specdec.report.answers.output import BROKE_DOWN, safe_within
from pytest_specdec.report.tables.table import estimate
from pytest_specdec.report.words.commands import again, bisecting, for_longer, saving_a_baseline
from pytest_specdec.report.words.gate import CAUSES, gate_lines, headline
from pytest_specdec.report.words.sentences import finding_sentences


def gate_opening(gate: GateResult, asked: Asked) -> Opening:
    worst_first = gate.worst_first
    bars = [*map(_bar, worst_first[:MOST_BARS])]
    return Opening(
        job="Gate",
        headline=gate_headline(gate) + _same_build(gate),
        safety=_safety(gate.cells),
        step=_next_step(worst_first, asked),
        chart=Chart(title="Change in speed", bars=bars, of_time=False, tolerance=gate.tolerance),
        facts=[
            ("", line) for line in (f"{headline(gate)}.", *gate_lines(gate, with_findings=False))
        ],
        findings=finding_sentences(worst_first, without="incomplete"),
    )


def _bar(cell: GateCell) -> Bar:
    word = f"{cell.verdict} ({cell.cause})" if cell.cause else cell.verdict
    fails, passes = cell.verdict == "regressed", cell.verdict == "unchanged"
    return Bar(cell.id, cell.change, cell.change_ci, word, fails=fails, passes=passes)


def gate_headline(gate: GateResult) -> str:
    worst = gate.worst_first[0]
    alike = [cell for cell in gate.worst_first if gate_outcome(cell) is gate_outcome(worst)]
    match gate.outcome:
        case Outcome.BROKEN | Outcome.LOSSY | Outcome.REGRESSED:
            return f"Hold. In {worst.id}, {_what_is_worse(worst)}"
        case Outcome.INCOMPLETE:
            return f"Hold. The records of {_named(alike)} are incomplete."
        case Outcome.NOT_MEASURED:
            return f"Hold. Nothing was measured in {_named(alike)}. {brief(worst.notes[0])}"
        case Outcome.UNTESTED:
            return f"Hold for now. Speculation was not tested: {_named(alike)} drafted nothing."
        case Outcome.UNDECIDED:
            return f"Hold for now. {_doubt(worst, gate.tolerance)} in {_named(alike)}."
    return _ship(gate)


def _what_is_worse(cell: GateCell) -> str:
    if cell.lossy_on_both and not cell.cause:
        return "speculation changes the output, as it did on the old build."
    if cell.drafting_stopped:
        return "drafting stopped."
    faults = [own for own in cell.findings if own.fails]
    if cell.cause in ("broken", "output", "counts") and faults:
        return f"{CAUSES[cell.cause]}. {fault_headline(faults[0])}"
    if cell.cause == "broken" and cell.notes:
        return f"{CAUSES[cell.cause]}. {brief(cell.notes[0])}"
    figures = {
        "prefill": ("the time to the first token", cell.ttft_change, cell.ttft_change_ci),
        "threads": ("speed with all threads", cell.threads_change, cell.threads_change_ci),
        "acceptance": (
            "tokens per round",
            cell.tokens_per_round_change,
            cell.tokens_per_round_change_ci,
        ),
    }
    name, change, interval = figures.get(str(cell.cause), ("speed", cell.change, cell.change_ci))
    if change is None or cell.cause in ("broken", "output"):
        return f"{CAUSES[str(cell.cause)]}."
    return f"{name} changed by {estimate(change, interval, '+.1%')}: {CAUSES[str(cell.cause)]}."


def _doubt(cell: GateCell, tolerance: float) -> str:
    """An estimate that is past the tolerance comes first, though its interval isn't."""
    ttft, speed = cell.ttft_change or 0, cell.change or 0
    if cell.prefill_change < min(speed, -tolerance):
        return f"The first token seems to take {ttft:.0%} longer, which isn't yet certain,"
    if speed < -tolerance:
        return f"The new build seems {-speed:.0%} slower, which isn't yet certain,"
    return "A regression isn't ruled out"


def _ship(gate: GateResult) -> str:
    parts = ["Ship. The new build is no worse."]
    if gate.stored:
        parts = ["Ship. The new build's counts and output are no worse."]
    if all(cell.new_alpha is None for cell in gate.cells):
        parts.append("No speculation was tested.")
    if faster := [cell for cell in gate.cells if cell.verdict == "improved"]:
        parts.append(f"It is faster in {_named(faster)}.")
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
    return f"{cells[0].id} and {len(cells) - 1} more" if cells[1:] else cells[0].id


def _safety(cells: list[GateCell]) -> Safety:
    if changed := [cell for cell in cells if cell.cause == "output"]:
        return Safety("unsafe", f"The output is not safe: it changed in {_named(changed)}.")
    if lossy := [cell for cell in cells if cell.output == "lossy"]:
        builds = " on either build" if all(cell.lossy_on_both for cell in lossy) else ""
        text = f"The output is not safe{builds}: speculation changes it in {_named(lossy)}."
        return Safety("unsafe", text)
    if unchecked := [
        cell for cell in cells if cell.doubt or cell.output not in ("identical", "near-tie")
    ]:
        text = f"The output may or may not be safe: it couldn't be checked in {_named(unchecked)}."
        return Safety("unknown", text)
    if any(cell.cause == "broken" for cell in cells):
        return BROKE_DOWN
    return safe_within([cell.output for cell in cells], [cell.scope for cell in cells])


def _next_step(worst_first: list[GateCell], asked: Asked) -> Step:
    worst = worst_first[0]
    if worst.verdict == "regressed" and (bisect := bisecting(asked, worst.id)):
        return Step("Keep the old build, and find the first bad one for a bug report.", bisect)
    if worst.verdict == "regressed":
        text = "Keep the old build, and paste share.md into a bug report. This tests it again."
        return Step(text, again(asked, "-k", worst.id, verb="gate"))
    if worst.lossy_on_both:
        return Step("Turn that speculation off, and run the gate again.")
    if worst.verdict in PASSES:
        text = "Switch to the new build. This saves the run, to gate a later build against."
        return Step(text, saving_a_baseline(asked))
    if gate_outcome(worst) is Outcome.UNDECIDED and worst.launches:
        return Step("Measure for longer, on a quiet machine.", for_longer(asked, verb="gate"))
    return Step("Mend what is said below, and run the gate again.", again(asked, verb="gate"))
