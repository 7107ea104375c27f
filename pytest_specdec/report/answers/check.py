"""The answer for the user's own server."""

from dataclasses import replace
from itertools import starmap

from pytest_specdec.analysis.cell.result import CellResult
from pytest_specdec.analysis.outcomes import worst_of
from pytest_specdec.analysis.speed.cost_model import fastest
from pytest_specdec.analysis.tuning import MeasuredLength, predicted_speedup
from pytest_specdec.records import Asked, Finding
from pytest_specdec.records.index import SIDES
from pytest_specdec.registry import ANY_SERVER
from pytest_specdec.report.answer import (
    Answer,
    Bar,
    Chart,
    NextStep,
    figures_of,
    less_or_more,
    sentences,
)
from pytest_specdec.report.answers.cells import (
    case_sentence,
    cause_of,
    cell_sentence,
    failure_headline,
    finding_sentences,
    lone_words,
    looks_mismatched,
    nothing_drafted,
    pays_word,
    round_words,
    time_words,
)
from pytest_specdec.report.answers.commands import (
    again,
    command_to_paste,
    diff_of_file,
    for_longer,
    on_the_same_server,
    recording,
)
from pytest_specdec.report.answers.costs import (
    crossing_depth,
    losing_users,
    main_figures,
    memory_words,
    size_charts,
    sizes_not_reached,
    time_sentences,
)
from pytest_specdec.report.answers.output import (
    NO_DRAFTER,
    NOT_COMPARED,
    output_words,
    safety_of,
    worst_cases,
)
from pytest_specdec.report.answers.study import time_saved_charts
from pytest_specdec.shell import counted

_WORTH_TRYING = 1.04  # the speedup of another k over the present one, prefill included
_WITHOUT_FIGURES = {"absent": "no speculation", "failed": "failed"}


def check_answer(baseline: CellResult, cell: CellResult, asked: Asked) -> Answer:
    answer = _without_a_comparison(baseline, cell, asked) or Answer(
        headline=_headline(baseline, cell),
        figures=main_figures(cell, baseline, SIDES),
        safety=safety_of(cell),
        cautions=sizes_not_reached(cell),
        step=_next_step(baseline, cell, asked),
        charts=[_chart(cell), *size_charts(cell)],
        facts=[
            ("Time", time_sentences(cell)),
            ("Drafts", _acceptance(cell)),
            ("Output", output_words(cell)),
            ("Memory", memory_words(cell, baseline)),
        ],
        worst_cases=worst_cases(cell),
    )
    return replace(answer, job="Check", findings=_findings(baseline, cell))


def models_answer(pairs: list[tuple[CellResult, CellResult]], asked: Asked) -> Answer:
    """For a file of several models. Each pair is a baseline and the user's setting."""

    def row(baseline: CellResult, cell: CellResult) -> list[str]:
        figures = cell.speeds.baseline_tok_per_s or baseline.tok_per_s, cell.speeds.tok_per_s
        time = (
            less_or_more(own.time_saved, own.time_saved_ci)
            if (own := cell.advised).time_saved is not None
            else ""
        )
        output = cell.lossless if cell.status == "ok" else _WITHOUT_FIGURES[cell.status]
        return [
            cell.entry.target,
            *(f"{speed:.1f}" if speed else "" for speed in figures),
            time,
            str(output),
        ]

    cells = [cell for pair in pairs for cell in pair]
    own = [cell for _, cell in pairs if cell.status == "ok"]
    paying = sum(cell.pays == "pass" for cell in own)
    pairs = sorted(pairs, key=lambda pair: (worst_of(pair).rank, pair[1].advised.time_saved or 0))
    worst = pairs[0]
    model = worst[1].entry.target
    step = check_answer(*worst, replace(asked, options=[*asked.options, ["--model", model]])).step
    return Answer(
        job="Check",
        headline=sentences(
            failure_headline(cells, names_cell=True),
            f"Speculation clearly saves time for {paying} of {len(pairs)} models.",
        ),
        figures=figures_of(
            ["model", "tok/s without", "with", "time", "output"], starmap(row, pairs)
        ),
        safety=safety_of(*own),
        findings=finding_sentences(cells),
        cautions=[cell_sentence(cell) for cell in cells if cell.status == "failed"],
        step=step and replace(step, text=f"For {model}: {step.text}"),
        charts=time_saved_charts(own),
        worst_cases=worst_cases(*own),
    )


def _findings(baseline: CellResult, cell: CellResult) -> dict[Finding, str]:
    """Those that fail it come first. What both servers show is told once."""
    kinds = {finding.kind for finding in cell.findings}
    found = [
        *cell.findings,
        *(own for own in baseline.findings if own.fails or own.kind not in kinds),
    ]
    return {own: own.message for own in sorted(found, key=lambda finding: not finding.fails)}


def _without_a_comparison(baseline: CellResult, cell: CellResult, asked: Asked) -> Answer | None:
    tune = on_the_same_server("tune", asked, command_to_paste(cell) or command_to_paste(baseline))
    if baseline.is_to_blame(cell):
        return Answer(
            headline=str(failure_headline([baseline, cell])),
            safety=NOT_COMPARED,
            cautions=cause_of(baseline),
            step=NextStep("Mend that, and check again.", again(asked)),
        )
    if cell.status == "absent":
        offers = baseline.entry.suggestions
        speed = baseline.tok_per_s or 0
        return Answer(
            headline=failure_headline([baseline, cell])
            or f"Your server doesn't speculate. It writes {speed:.1f} tok/s.",
            safety=NO_DRAFTER,
            step=NextStep(f"{offers[0]} This finds the best setting.", tune)
            if offers
            else NextStep(
                "Turn a drafter on in its command, or try a newer build, and check again."
            ),
            facts=[("Or", text) for text in offers[1:4]],
        )
    if cell.status == "failed":
        return Answer(
            headline=str(failure_headline([baseline, cell])),
            safety=NOT_COMPARED,
            cautions=cause_of(cell),
            step=_mending(asked)
            if cell.faults and not cell.broke_down
            else _turned_off("Turn it off until the cause is mended.", baseline),
        )
    if cell.time_saved is None:
        text = (
            "Start the same server without speculation too, and give its address in place of URL."
        )
        return Answer(
            headline=failure_headline([cell]) or f"Your server {lone_words(cell)}.",
            safety=NOT_COMPARED,
            step=NextStep(text, again(asked, "--baseline-url", "URL")),
            facts=[("Missing", f"The {baseline.reason}.")],
        )
    return None


def _headline(baseline: CellResult, cell: CellResult) -> str:
    if failure := failure_headline([baseline, cell]):
        return failure
    if not cell.advised.n:
        return (
            "Every reply fell into a loop, so no advice can be given. "
            f"On those, speculation {time_words(cell)}."
        )
    if cell.draft_n == 0:
        nothing = f"drafted nothing in {counted(cell.n, 'request')}"
        if cell.pays == "fail":
            return f"Speculation {time_words(cell.advised)}, and {nothing}."
        return f"Speculation {nothing}, so it saves no time."
    is_theirs = cell.entry.traffic and not cell.entry.traffic[0].is_ours
    words = time_words(cell.advised, "your session's time" if is_theirs else "the time")
    if cell.pays == "inconclusive" and cell.advised.time_saved_ci:
        return f"No clear gain: speculation {words}."
    return f"Speculation {words}."


def _chart(cell: CellResult) -> Chart:
    parts = {"all traffic" if cell.session else "all requests": cell.advised}
    if len(cell.advised_by_domain) > 1:
        parts |= cell.advised_by_domain
    bars = [
        Bar(name, f.time_saved, f.time_saved_ci, pays_word(f)) for name, f in parts.items() if f.n
    ]
    return Chart(title="Time with speculation", bars=bars[:12])


def _acceptance(cell: CellResult) -> str:
    own = cell.figures
    return nothing_drafted(cell) if own.alpha_pooled is None else round_words(cell, own)


def _turned_off(text: str, baseline: CellResult) -> NextStep:
    if not (command := command_to_paste(baseline)):
        return NextStep(text)
    return NextStep(f"{text} This is your command without it.", command, diff_of_file(baseline))


def _mending(asked: Asked) -> NextStep:
    """A typed command has to be edited first, so none is given."""
    # A server that is mended has been restarted, under another process id.
    options = [own[:1] if own[0] == "--running" else own for own in asked.options]
    recheck = None if asked.commands else again(replace(asked, options=options))
    return NextStep("Do as the first finding says, and check again.", recheck)


def _next_step(baseline: CellResult, cell: CellResult, asked: Asked) -> NextStep:
    own, command = cell.advised, command_to_paste(cell)
    can_be_tuned = cell.config and cell.config.engine != ANY_SERVER
    tune = on_the_same_server("tune", asked, command) if can_be_tuned else None
    if cell.lossless == "lossy":
        return _turned_off("Turn speculation off, or try another build.", baseline)
    if cell.faults or baseline.faults:
        return _mending(asked)
    cases = cell.losslessness.cases if cell.losslessness else []
    if parting := next((case for case in cases if case.divergence.kind == "parted"), None):
        return NextStep(f"Judge a difference yourself, such as that in {case_sentence(parting)}.")
    if any(finding.kind == "cache-lost" for finding in cell.findings) and cell.pays != "pass":
        return NextStep("Try another build or drafter: this one costs you the prompt cache.", tune)
    if not own.n:
        return NextStep("Record some requests of your own, and check with those.", recording(cell))
    if looks_mismatched(cell):
        return NextStep(
            "Use a drafter that was made for this model: almost nothing is accepted.", tune
        )
    if point := losing_users(cell):
        text = f"Turn speculation off on a server that often has {point.users} users at once."
        return _turned_off(text, baseline)
    if depth := crossing_depth(cell):
        text = f"Keep contexts below {depth:,} tokens, or look for a setting that pays beyond that."
        return NextStep(text, tune)
    if cell.pays == "inconclusive" and own.draft_n != 0:
        return _to_be_sure(cell, asked)
    if better := _better_k(cell):
        return NextStep(better, tune)
    if cell.pays == "fail":
        return _turned_off("Turn speculation off.", baseline)
    if cell.lossless == "unknown" and cell.losslessness:
        return NextStep(f"Settle the output before you rely on it: {cell.losslessness.reason}.")
    if not tune:
        return NextStep("Keep your setting.")
    if cell.entry.suggestions:
        return NextStep(f"{cell.entry.suggestions[0]} This tries that, and other settings.", tune)
    return NextStep("Keep it, or look for a faster setting.", tune)


def _to_be_sure(cell: CellResult, asked: Asked) -> NextStep:
    if cell.telemetry.busy:
        return NextStep("Close other programs, and check again.", again(asked))
    is_ours = not cell.entry.traffic or cell.entry.traffic[0].is_ours
    if cell.config and cell.n < cell.config.prompt_count:
        if (
            cell.session
            and not (cell.session.by_recording or is_ours)
            and not cell.advised.time_saved_ci
        ):
            return NextStep("Record a session, whose own counts need less time.", recording(cell))
        return NextStep("To be sure, measure for longer.", for_longer(asked))
    return NextStep("Every request ran. To be sure, record more of your own.", recording(cell))


def _better_k(cell: CellResult) -> str | None:
    flag, measured = cell.config and cell.config.k_flag, MeasuredLength.of(cell)
    if not (flag and measured):
        return None
    by_k = {k: predicted_speedup(k, [measured]) for k in range(1, measured.k + 3)}
    best, speedup = fastest(by_k)
    if speedup < max(1, _WORTH_TRYING * by_k[measured.k]):
        return None
    more = 1 / by_k[measured.k] - 1 / speedup
    gain = f"may save {more:.0%} more" if cell.pays == "pass" else "may pay"
    return f"Try {flag} {best}, which {gain}."
