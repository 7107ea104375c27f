"""The answer for the user's own server."""

from dataclasses import replace

from pytest_specdec.analysis.cell.parts import CellResult
from pytest_specdec.analysis.speed.cost_model import alpha_from_accepted, fastest, speedups
from pytest_specdec.records import Asked, Finding
from pytest_specdec.records.kinds import is_ngram
from pytest_specdec.remedies import remedy
from pytest_specdec.report.answers.chart import Bar, Chart
from pytest_specdec.report.answers.costs import memory_words, time_sentences
from pytest_specdec.report.answers.failures import failure_headline
from pytest_specdec.report.answers.opening import Opening, Step, cause_in_full
from pytest_specdec.report.answers.output import (
    NO_DRAFTER,
    NOT_COMPARED,
    output_words,
    safety_of,
    worst_cases,
)
from pytest_specdec.report.answers.sizes import (
    crossing_depth,
    limit_sentences,
    losing_users,
    size_charts,
)
from pytest_specdec.report.words.advice import command_to_paste, diff_of_file
from pytest_specdec.report.words.commands import again, for_longer, on_the_same_server
from pytest_specdec.report.words.sentences import (
    break_even_words,
    case_sentence,
    counted,
    lone_words,
    looks_mismatched,
    loops_aside,
    nothing_drafted,
    pays_word,
    round_cost,
    time_words,
)

_WORTH_TRYING = 1.04


def own_opening(baseline: CellResult, cell: CellResult, asked: Asked) -> Opening:
    opening = _without_a_comparison(baseline, cell, asked) or Opening(
        headline=_headline(baseline, cell),
        safety=safety_of(cell),
        step=_next_step(baseline, cell, asked),
        chart=_chart(cell),
        more_charts=size_charts(cell),
        facts=[
            ("Time", time_sentences(cell)),
            ("Acceptance", _acceptance(cell)),
            ("Output", output_words(cell)),
            ("Memory", memory_words(cell, baseline)),
        ],
        worst_cases=worst_cases(cell),
    )
    return replace(opening, job="Check", findings=_findings(baseline, cell))


def _findings(baseline: CellResult, cell: CellResult) -> dict[Finding, str]:
    """Those that fail it come first. What both servers show is told once."""
    kinds = {finding.kind for finding in cell.findings}
    found = [
        *cell.findings,
        *(own for own in baseline.findings if own.fails or own.kind not in kinds),
    ]
    return {own: own.sentence for own in sorted(found, key=lambda finding: not finding.fails)}


def _without_a_comparison(baseline: CellResult, cell: CellResult, asked: Asked) -> Opening | None:
    tune = on_the_same_server("tune", asked, command_to_paste(cell) or command_to_paste(baseline))
    if baseline.is_to_blame(cell):
        return Opening(
            headline=str(failure_headline([baseline, cell])),
            safety=NOT_COMPARED,
            step=Step("Mend the cause below, and check again.", again(asked)),
            facts=[("Cause", str(baseline.reason))],
        )
    if cell.status == "absent":
        offers = baseline.entry.suggestions or ["This build offers no drafter. Try a newer one."]
        speed = baseline.tok_per_s or 0
        return Opening(
            headline=failure_headline([baseline, cell])
            or f"Your server doesn't speculate. It writes {speed:.1f} tok/s.",
            safety=NO_DRAFTER,
            step=Step(f"{offers[0]} Then check again, or let `specdec tune` choose.", tune),
            facts=[("Or", text) for text in offers[1:4]],
        )
    if cell.status == "failed":
        return Opening(
            headline=str(failure_headline([baseline, cell])),
            safety=NOT_COMPARED,
            step=_turned_off("Turn it off until the cause is mended.", baseline),
            facts=cause_in_full(cell.reason),
        )
    if cell.time_saved is None:
        text = (
            "Start the same server without speculation too, and give its address in place of URL."
        )
        return Opening(
            headline=failure_headline([cell]) or f"Your server {lone_words(cell)}.",
            safety=NOT_COMPARED,
            step=Step(text, again(asked, "--baseline-url", "URL") if asked.verb else None),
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
    verdict = {
        "pass": "Speculation helps",
        "fail": "Speculation hurts",
        "inconclusive": "No clear gain",
    }
    limits = limit_sentences(cell)
    return " ".join([f"{verdict[cell.pays]}: it {time_words(cell.advised)}.", *limits])


def _chart(cell: CellResult) -> Chart:
    parts = {"all traffic" if cell.session else "all requests": cell.advised}
    if len(cell.advised_by_domain) > 1:
        parts |= cell.advised_by_domain
    bars = [
        Bar(name, f.time_saved, f.time_saved_ci, pays_word(f)) for name, f in parts.items() if f.n
    ]
    return Chart(title="Time with speculation", bars=bars[:12])


def _acceptance(cell: CellResult) -> str:
    own = cell.advised if cell.advised.n else cell
    if own.alpha_pooled is None:
        return nothing_drafted(cell)
    return (
        f"{own.alpha_pooled:.2f}{loops_aside(cell)}, and {break_even_words(own)}. A round costs "
        f"{round_cost(own):.2f} plain tokens and yields {own.tokens_per_round:.2f}."
    )


def _turned_off(text: str, baseline: CellResult) -> Step:
    if not (command := command_to_paste(baseline)):
        return Step(text)
    return Step(f"{text} This is your command without it.", command, diff_of_file(baseline))


def _next_step(baseline: CellResult, cell: CellResult, asked: Asked) -> Step:
    own, command = cell.advised, command_to_paste(cell)
    tune = on_the_same_server("tune", asked, command)
    if cell.lossless == "lossy":
        return _turned_off("Turn speculation off, or try another build.", baseline)
    if cell.faults or baseline.faults:
        recheck = on_the_same_server("check", asked, command)
        return Step("Mend it as the first finding below says, and check again.", recheck)
    cases = cell.losslessness.cases if cell.losslessness else []
    if parting := next((case for case in cases if case.divergence.kind == "parted"), None):
        return Step(f"Judge a difference yourself, such as that in {case_sentence(parting)}.")
    if any(finding.kind == "cache-lost" for finding in cell.findings) and cell.pays != "pass":
        return Step("Try another build or drafter: this one costs you the prompt cache.", tune)
    if not own.n:
        text = f"Check again with your own requests: {remedy('--prompts FILE', '[prompts] sets')}."
        return Step(text, again(asked, "--prompts", "FILE"))
    if looks_mismatched(cell):
        return Step("Use a drafter that was made for this model: almost nothing is accepted.", tune)
    if point := losing_users(cell):
        text = f"Turn speculation off on a server that often has {point.users} users at once."
        return _turned_off(text, baseline)
    if depth := crossing_depth(cell):
        text = f"Keep contexts below {depth:,} tokens, or look for a setting that pays beyond that."
        return Step(text, tune)
    if better := _better_k(cell):
        return Step(f"{better} `specdec tune` measures that.", tune)
    if cell.pays == "fail":
        search = ", or let `specdec tune` look for a drafter that pays" if tune else ""
        return _turned_off(f"Turn speculation off{search}.", baseline)
    others = " `specdec tune` tries other settings." if tune else ""
    if cell.pays == "inconclusive" and own.draft_n != 0:
        return _to_be_sure(cell, asked, Step(others, tune))
    return Step(next(iter(cell.entry.suggestions), f"Nothing stands out.{others}"), tune)


def _to_be_sure(cell: CellResult, asked: Asked, tuning: Step) -> Step:
    looks_slower = (cell.advised.wall_speedup or 1) < 1 / _WORTH_TRYING
    lead = "It looks slower. To be sure," if looks_slower else "To be sure,"
    if cell.config and cell.n < cell.config.prompt_count:
        return Step(f"{lead} measure for longer.", for_longer(asked) or tuning.command)
    return Step(f"{lead} give more requests, since all of these ran.{tuning.text}", tuning.command)


def _better_k(cell: CellResult) -> str | None:
    """If each drafted token costs the same, and is as likely to be right as the one before."""
    own, k, flag = cell.advised, cell.k_effective, cell.config and cell.config.k_flag
    if not (k and flag and own.tokens_per_round and own.alpha_pooled) or is_ngram(cell.entry.kind):
        return None
    if (own.tokens_per_round - 1) / own.alpha_pooled < 0.8 * k:  # p-min cuts its drafts short
        return None
    alpha = alpha_from_accepted(own.tokens_per_round - 1, k)
    draft_cost = max(0.02, (round_cost(own) - 1) / k)
    by_k = speedups(alpha, lambda size: 1 + draft_cost * size, range(1, k + 3))
    best, speedup = fastest(by_k)
    if speedup < _WORTH_TRYING * max(1, by_k[k]):
        return None
    gain = speedup / by_k[k] - 1
    return f"Set {flag} {best}. By this run's figures, decoding might be {gain:.0%} faster."
