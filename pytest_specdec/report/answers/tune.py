"""The answer of `tune`: change the setting, or keep it?"""

from collections.abc import Callable, Iterable
from dataclasses import replace
from itertools import groupby
from typing import Any

from pytest_specdec.analysis.cell.result import CellResult
from pytest_specdec.analysis.outcomes import ranked
from pytest_specdec.analysis.tuning import WORTH_A_CHANGE, Decision, Schedule, Standing
from pytest_specdec.records import Asked
from pytest_specdec.report.answer import (
    Answer,
    Fact,
    NextStep,
    brief,
    figures_of,
    first_chart_as_table,
    less_or_more,
    sentences,
)
from pytest_specdec.report.answers.cells import (
    cause_of,
    failure_headline,
    finding_sentences,
)
from pytest_specdec.report.answers.commands import again, command_to_paste, for_longer
from pytest_specdec.report.answers.costs import sizes_not_reached, time_sentences
from pytest_specdec.report.answers.output import (
    NO_DRAFTER,
    NOT_COMPARED,
    output_words,
    safety_of,
    worst_cases,
)
from pytest_specdec.report.answers.study import time_saved_charts
from pytest_specdec.report.tables.table import Table, estimate, table
from pytest_specdec.shell import counted


def tune_answer(decision: Decision, asked: Asked) -> Answer:
    baseline, choice = decision.baseline, decision.choice
    if baseline.status != "ok":
        return Answer(
            job="Tuning",
            headline=f"Your server can't be measured: {brief(baseline.reason)}",
            safety=NOT_COMPARED,
            cautions=cause_of(baseline),
            step=NextStep("Mend that, and tune again.", again(asked)),
        )
    finalists = (decision.present, decision.challenger)
    cells = list({c.label: c for c in finalists if c and not c.is_baseline}.values())
    charts = time_saved_charts(cells)
    return Answer(
        job="Tuning",
        headline=sentences(_failure(decision), _headline(decision)),
        safety=NO_DRAFTER if choice.is_baseline else safety_of(choice),
        step=_next_step(decision, asked),
        figures=first_chart_as_table(charts, "", "time with speculation"),
        cautions=[*_how_many_ran(decision), *sizes_not_reached(decision.challenger or choice)],
        charts=charts,
        facts=_facts(decision, cells),
        worst_cases=worst_cases(*cells),
        findings=finding_sentences([baseline, *cells, *decision.broken]),
    )


def _failure(decision: Decision) -> str | None:
    cells = decision.judged
    return failure_headline(cells, names_cell=not ranked(cells)[0][1].entry.as_typed)


def _name(cell: CellResult) -> str:
    return "no drafter" if cell.is_baseline else cell.label


def _how_many_ran(decision: Decision) -> list[str]:
    tried, settings = len(decision.tried), decision.baseline.entry.settings
    return [f"It tried {tried} of {settings} other settings."] if tried < settings else []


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


def _next_step(decision: Decision, asked: Asked) -> NextStep:
    choice = decision.choice
    if decision.outcome == "undecided":
        if longer := for_longer(asked):
            return NextStep("For a clearer answer, measure for longer.", longer)
        return NextStep("Until there is a clearer answer, run this.", command_to_paste(choice))
    if decision.outcome == "keep":
        return NextStep("Go on running this.", command_to_paste(choice))
    diff = choice.config.diff if choice.config else None
    return NextStep("Run this from now on.", command_to_paste(choice), diff)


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
    if other and other.time_saved is not None:
        facts.append(("Time", time_sentences(other)))
    return facts


def schedule_answer(schedule: Schedule) -> Answer:
    """Of `tune --users`."""
    if not (lengths := schedule.k_by_users):
        return Answer(headline="The budget had no time left to measure several users.")
    stretches = groupby(lengths, key=lambda users: lengths[users])
    best = ", ".join(f"{k} up to {counted(list(users)[-1], 'user')}" for k, users in stretches)
    rows = [
        [counted(point.users, "user"), less_or_more(point.time_saved, point.time_saved_ci)]
        for point in schedule.by_users
    ]
    reached = f"It was measured to {max(lengths)} users, of {schedule.users}."
    unconfirmed = " Run as a schedule, that was no clear gain." if schedule.by_users else ""
    answer = Answer(
        headline=f"By users, the fastest k was {best}.{unconfirmed}",
        figures=figures_of(["", "time against a fixed k"], rows) if rows else None,
        cautions=[reached] if max(lengths) < schedule.users else [],
        facts=[("Output", f"{schedule.lossless}.")] if schedule.lossless else [],
    )
    if not schedule.command:
        return answer
    headline = f"With many users, let k follow their number: {best}."
    return replace(answer, headline=headline, step=NextStep("Run this.", schedule.command))


def standings_table(title: str, standings: Iterable[Standing]) -> Table:
    columns: list[tuple[str, str, Callable[[Standing], Any]]] = [
        ("setting", "", lambda own: own.id),
        ("prompts", "d", lambda own: own.prompts),
        ("wall speedup", ".2f", lambda own: own.wall_speedup),
        ("outcome", "", lambda own: own.outcome[:44]),
    ]
    return table("", title, standings, columns)
