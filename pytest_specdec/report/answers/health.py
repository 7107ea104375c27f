"""The answer of a health run."""

from pytest_specdec.analysis.basis.evidence import sentence
from pytest_specdec.analysis.cell.result import CellResult
from pytest_specdec.records import Asked
from pytest_specdec.report.answer import Answer, Fact, NextStep, Safety
from pytest_specdec.report.answers.cells import cell_sentence, failure_headline, finding_sentences
from pytest_specdec.report.answers.commands import (
    again,
    command_to_paste,
    for_longer,
    in_the_folder,
    on_the_same_server,
)
from pytest_specdec.report.answers.output import NOT_COMPARED, safety_of


def health_answer(cells: list[CellResult], asked: Asked) -> Answer:
    probed = [cell for cell in cells if not cell.is_baseline and cell.status == "ok"]
    unfit = [cell_sentence(cell) for cell in cells if cell.status != "ok"]
    return Answer(
        job="Health",
        headline=failure_headline(cells, names_cell=len(probed) > 1) or _headline(probed),
        safety=_safety(probed),
        step=_next_step(probed, asked),
        cautions=[*unfit, *_skipped(probed)],
        facts=[*map(_verdict, probed), *_covered(probed)],
        findings=finding_sentences(cells, without="unprobed"),
    )


def _headline(probed: list[CellResult]) -> str:
    if any(cell.health.verdict == "unproven" for cell in probed):
        return "Unproven: not every probe ran that this server needs."
    if any(finding.kind == "cache-lost" for cell in probed for finding in cell.findings):
        return "Replies are sound, but speculation costs the prompt cache."
    return "No fault of state was found." if probed else "Nothing could be probed."


def _safety(probed: list[CellResult]) -> Safety:
    if not probed:
        return NOT_COMPARED
    replies = safety_of(*probed)
    if replies.verdict == "safe" and _skipped(probed):
        return Safety("unknown", "No probe that ran changed the output, but one that didn't might.")
    return replies


def _next_step(probed: list[CellResult], asked: Asked) -> NextStep:
    if faults := [fault for cell in probed for fault in cell.faults]:
        text = "Try another drafter or build, and send share.md with a bug report."
        if script := next((fault.script for fault in faults if fault.script), None):
            command = in_the_folder(asked, f"sh {script}")
            return NextStep(f"{text} Attach this script, which shows it.", command)
        return NextStep(text, again(asked))
    if not probed:
        return NextStep("Mend that, and probe again.", again(asked))
    check = on_the_same_server("check", asked, command_to_paste(probed[0]))
    if not any(cell.entry.coverage for cell in probed):
        return NextStep("No probe could run. A check needs none.", check)
    if _skipped(probed):
        if any(finding.needs_time for cell in probed for finding in cell.findings):
            return NextStep("Give the probes more time.", for_longer(asked))
        return NextStep("Do as is said above of what was skipped, and probe again.", again(asked))
    if any(cell.findings for cell in probed):
        return NextStep("To see what that costs in time, check it.", check)
    return NextStep("Nothing needs mending. To see whether it saves time too, check it.", check)


def _verdict(cell: CellResult) -> Fact:
    if kinds := ", ".join(dict.fromkeys(finding.kind for finding in cell.faults)):
        seen = f"{kinds}."
    else:
        seen = sentence(cell.health.evidence) if cell.health.evidence else "no probe ran."
    return cell.health.verdict.capitalize(), f"{cell.label}: {seen}"


def _covered(probed: list[CellResult]) -> list[Fact]:
    return [
        ("Probed", f"{cell.label}: {', '.join(cell.entry.coverage.covered)}.")
        for cell in probed
        if cell.entry.coverage and cell.entry.coverage.covered
    ]


def _skipped(probed: list[CellResult]) -> list[str]:
    told = finding_sentences(probed)
    return [text for finding, text in told.items() if finding.kind == "unprobed"]
