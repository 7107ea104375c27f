"""The answer of `tune`: change the setting, or keep it?"""

from pytest_specdec.analysis.cell.parts import CellResult
from pytest_specdec.analysis.choice.decision import WORTH_A_CHANGE, Decision
from pytest_specdec.analysis.outcomes import ranked
from pytest_specdec.records import Asked
from pytest_specdec.remedies import remedy
from pytest_specdec.report.answers.failures import failure_headline
from pytest_specdec.report.answers.opening import Fact, Opening, Step, brief
from pytest_specdec.report.answers.output import (
    NO_DRAFTER,
    NOT_COMPARED,
    output_words,
    safety_of,
    worst_cases,
)
from pytest_specdec.report.answers.sizes import sizes_sentence
from pytest_specdec.report.answers.study import time_saved_chart
from pytest_specdec.report.tables.table import estimate
from pytest_specdec.report.words.advice import command_to_paste
from pytest_specdec.report.words.commands import again, for_longer
from pytest_specdec.report.words.sentences import (
    cell_sentence,
    counted,
    finding_sentences,
    sentences,
)


def tune_opening(decision: Decision, asked: Asked) -> Opening:
    baseline, choice = decision.baseline, decision.choice
    if baseline.status != "ok":
        return Opening(
            job="Tuning",
            headline=f"Your server can't be measured: {brief(baseline.reason)}",
            safety=NOT_COMPARED,
            step=Step("Mend the cause below, and tune again.", again(asked)),
            facts=[("Cause", cell_sentence(baseline))],
        )
    finalists = (decision.present, decision.challenger)
    cells = list({c.id: c for c in finalists if c and not c.is_baseline}.values())
    return Opening(
        job="Tuning",
        headline=sentences(_failure(decision), _headline(decision)),
        safety=NO_DRAFTER if choice.is_baseline else safety_of(choice),
        step=_next_step(decision, asked),
        chart=time_saved_chart(cells),
        facts=_facts(decision, cells),
        worst_cases=worst_cases(*cells),
        findings=finding_sentences([baseline, *cells, *decision.broken]),
    )


def _failure(decision: Decision) -> str | None:
    cells = decision.judged
    return failure_headline(cells, names_cell=not ranked(cells)[0][1].entry.as_typed)


def _name(cell: CellResult) -> str:
    if cell.is_baseline:
        return "no drafter"
    return "your setting" if cell.entry.as_typed else cell.id


def _headline(decision: Decision) -> str:
    present, other = decision.present, decision.challenger
    if not other:
        return f"Undecided. Use {_name(present)}. No other setting was confirmed."
    against = "no drafter" if present.is_at_fault else _name(present)
    gain = f"{estimate(decision.gain, decision.gain_ci)} times as fast as {against}"
    if decision.outcome == "change":
        fault = "lossy" if present.lossless == "lossy" else "at fault"
        why = f"It is {gain}." if decision.gain else f"Your setting is {fault}."
        return f"Change. Use {_name(other)}. {why}"
    nearest = f"Use {_name(present)}. The nearest, {_name(other)}, is {gain}"
    if decision.outcome == "keep":
        return f"Keep. {nearest}: not {WORTH_A_CHANGE:.0%} better."
    return f"Undecided between {_name(present)} and {_name(other)}, which is {gain}."


def _next_step(decision: Decision, asked: Asked) -> Step:
    choice = decision.choice
    if decision.outcome == "undecided":
        text = f"For a clearer answer, {remedy('raise --budget or ')}give more prompts."
        if longer := for_longer(asked):
            return Step(text, longer)
        return Step(f"{text} Until then, run this.", command_to_paste(choice))
    if decision.outcome == "keep":
        return Step("Go on running this.", command_to_paste(choice))
    diff = choice.config.diff if choice.config else None
    return Step("Run this from now on.", command_to_paste(choice), diff)


def _facts(decision: Decision, cells: list[CellResult]) -> list[Fact]:
    other, facts = decision.challenger, []
    if decision.tried:
        facts.append(("Tried", f"{', '.join(decision.tried)}."))
    if other:
        facts.append(
            ("Basis", f"{counted(other.n, 'request')}, on servers that were started anew.")
        )
    for cell in (cell for cell in cells if cell.losslessness):
        facts.append(("Output", f"With {_name(cell)} it is {output_words(cell)}"))
    if other and (sizes := sizes_sentence(other)):
        facts.append(("Sizes", sizes))
    return facts
