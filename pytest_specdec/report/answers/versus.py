"""The answer of `versus`: is the second command better than the first?"""

from pytest_specdec.analysis.change.two_commands import TwoCommands
from pytest_specdec.analysis.speed.figures import against
from pytest_specdec.records import Asked
from pytest_specdec.report.answer import (
    DIFFERS,
    Answer,
    Bar,
    Chart,
    Fact,
    NextStep,
    Safety,
    brief,
    sentences,
)
from pytest_specdec.report.answers.cells import (
    cause_of,
    failure_headline,
    finding_sentences,
    time_words,
)
from pytest_specdec.report.answers.commands import again, command_to_paste, for_longer, recording
from pytest_specdec.report.answers.costs import (
    SPEED_WORDS,
    main_figures,
    memory_words,
    size_charts,
    sizes_not_reached,
    time_sentences,
)
from pytest_specdec.report.answers.output import NOT_COMPARED, output_words, safety_of, worst_cases
from pytest_specdec.report.tables.table import MISSING

_LEADS = {
    "pass": "The second command is faster: it",
    "fail": "The second command is slower: it",
    "inconclusive": "Neither is clearly faster: the second",
}
_SAME_LENGTH = "Both are timed for replies as long as the first's."


def versus_answer(both: TwoCommands, asked: Asked) -> Answer:
    first, second, figures = both.first, both.second, both.second.figures
    findings = finding_sentences([first, second])
    if failed := both.failed:
        return Answer(
            job="Comparison",
            headline=f"The {failed.id} command can't be measured: {brief(failed.reason)}",
            safety=NOT_COMPARED,
            cautions=cause_of(failed),
            step=NextStep("Mend that, and compare them again.", again(asked)),
            facts=_differences(both),
            findings=findings,
        )
    outcome = against(figures.time_saved_ci, 0)
    failure = failure_headline([first, second], names_cell=bool(first.faults or second.faults))
    speed = f"{_LEADS[outcome]} {time_words(figures)}."
    whole = Bar("all traffic", figures.time_saved, figures.time_saved_ci, SPEED_WORDS[outcome])
    return Answer(
        job="Comparison",
        headline=sentences(failure, speed),
        figures=main_figures(second, first, ("first", "second")),
        cautions=sizes_not_reached(second),
        safety=_safety(both),
        step=_next_step(both, asked),
        charts=[Chart(title="The second's time", bars=[whole]), *size_charts(second)],
        facts=[
            *_differences(both),
            ("Time", f"{time_sentences(second)} {_SAME_LENGTH}"),
            ("Memory", memory_words(second, first)),
            ("Output", output_words(second)),
        ],
        worst_cases=worst_cases(second),
        findings=findings,
    )


def _safety(both: TwoCommands) -> Safety:
    if both.second.lossless == "lossy":
        return Safety("unsafe", "Their output differs, by more than rounding explains.")
    if both.second.lossless == "near-tie" and both.has_two_models:
        text = "The models differ, and so do their replies, though no token was clearly worse."
        return Safety("unknown", text)
    return safety_of(both.second)


def _differences(both: TwoCommands) -> list[Fact]:
    def alone(side: int) -> str:
        own = {name: pair[side] for name, pair in pairs.items() if pair[1 - side] == MISSING}
        return ", ".join(f"{name} {value}".removesuffix(" given") for name, value in own.items())

    pairs = both.differences
    files = " ".join(pairs.get("models", ())).split()  # a flag that names them says no more
    found = [
        f"{name}: {first} in the first, and {second} in the second."
        for name, (first, second) in pairs.items()
        if MISSING not in (first, second) and first not in files
    ]
    for side, name in enumerate(("first", "second")):
        if words := alone(side):
            found.append(f"Only the {name} has {words}.")
    return [(DIFFERS, text) for text in found or ["Nothing that shows in the two commands."]]


def _next_step(both: TwoCommands, asked: Asked) -> NextStep:
    first, second = both.first, both.second
    outcome = against(both.second.figures.time_saved_ci, 0)
    if second.faults or first.faults:
        return NextStep("Do as the first finding says, and compare them again.", again(asked))
    if outcome == "fail":
        return NextStep("For speed, keep the first.", command_to_paste(first))
    if outcome == "pass" and _safety(both).verdict == "safe":
        return NextStep("Use the second.", command_to_paste(second))
    if outcome == "pass":
        text = "Use the second only if its replies are good enough for you, which isn't measured."
        return NextStep(text, command_to_paste(second))
    if second.config and second.n < second.config.prompt_count:
        return NextStep("To tell them apart, measure for longer.", for_longer(asked))
    return NextStep(
        "Every request ran. To tell them apart, record more of your own.", recording(first)
    )
