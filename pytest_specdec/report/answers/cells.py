"""What is said of one cell. No sentence claims more than its interval."""

from collections.abc import Sequence

from pytest_specdec.abilities import Repeats
from pytest_specdec.analysis.basis.comparison import TimeSaved
from pytest_specdec.analysis.basis.evidence import sentence
from pytest_specdec.analysis.cell.result import CellResult
from pytest_specdec.analysis.change.gate_rule import GateCell
from pytest_specdec.analysis.outcomes import Outcome, ranked
from pytest_specdec.analysis.output.lossless import Case
from pytest_specdec.analysis.speed.figures import Figures, pays
from pytest_specdec.campaigns import VERSUS
from pytest_specdec.kinds import is_ngram
from pytest_specdec.records import Finding
from pytest_specdec.registry import engine_module
from pytest_specdec.report.answer import brief, share_words
from pytest_specdec.shell import counted
from pytest_specdec.store import Store

MISMATCH_BELOW = 0.05  # acceptance
WORST_CASE_SCRIPT = "worst-case.sh"


def time_words(figures: Figures | TimeSaved, time: str = "the time") -> str:
    saved, interval = figures.time_saved or 0, figures.time_saved_ci
    if interval is None:
        return f"seems to take {share_words(saved)} time, but too little ran to tell"
    low, high = interval
    if low >= 0:
        return f"saves {saved:.0%} of {time} [{low:.0%}, {high:.0%}]"
    if high < 0:
        return f"takes {-saved:.0%} more time [{-high:.0%}, {-low:.0%}]"
    return f"takes {share_words(saved)} time [{share_words(high)}, {share_words(low)}]"


def pays_sentence(cell: CellResult) -> str:
    if cell.time_saved is None:
        return f"{cell.label} {lone_words(cell)}."
    if not cell.advised.n:
        return f"{cell.label} can't be judged: every reply fell into a loop."
    verb = {"pass": "pays", "fail": "doesn't pay here", "inconclusive": "shows no clear gain"}
    who = "by prediction it" if cell.predicted else "it"
    return f"{cell.label} {verb[cell.pays]}: {who} {time_words(cell.advised)}. {why_sentence(cell)}"


def pays_word(figures: Figures) -> str:
    if not figures.n:
        return "only loops"
    if figures.wall_speedup_ci is None:
        return "no interval"
    return {"pass": "pays", "fail": "slower", "inconclusive": "unclear"}[pays(figures)]


def lone_words(cell: CellResult) -> str:
    if "drafts" in cell.lacks:
        return f"writes {cell.tok_per_s:.1f} tok/s, and its drafts can't be counted"
    if cell.alpha_pooled is None:
        return f"drafted nothing in {counted(cell.n, 'request')}, at {cell.tok_per_s:.1f} tok/s"
    return (
        f"has {cell.alpha_pooled:.0%} of its drafted tokens accepted, and yields "
        f"{cell.tokens_per_round:.2f} tokens a round, at {cell.tok_per_s:.1f} tok/s"
    )


def why_sentence(cell: CellResult, domain: str | None = None) -> str:
    """For all of its prompts, or one domain's."""
    own = cell.advised if domain is None else cell.advised_by_domain[domain]
    if own.alpha_pooled is None:
        return nothing_drafted(cell)
    if looks_mismatched(cell):
        return (
            f"Acceptance is {own.alpha_pooled:.3f}: the drafter is probably mismatched with this "
            "target, or badly converted."
        )
    return round_words(cell, own)


def round_words(cell: CellResult, own: Figures) -> str:
    return (
        f"A round costs {round_cost(own):.2f} plain tokens and yields {own.tokens_per_round:.2f}. "
        f"Acceptance is {own.alpha_pooled:.2f}{loops_aside(cell)}, and {break_even_words(own)}."
    )


def loops_aside(cell: CellResult) -> str:
    return " without the replies that loop" if cell.loops and cell.advised.n else ""


def looks_mismatched(cell: CellResult) -> bool:
    acceptance = cell.advised.alpha_pooled
    return acceptance is not None and acceptance < MISMATCH_BELOW and not is_ngram(cell.entry.kind)


def nothing_drafted(cell: CellResult) -> str:
    if "drafts" in cell.lacks:
        if "logprobs" not in cell.lacks:
            return "Not every request's drafts could be counted, so acceptance can't be known."
        return "This engine counts no drafts, so acceptance and break-even can't be known."
    if is_ngram(cell.entry.kind):
        return "Nothing was drafted: these replies repeat no text."
    if cell.entry.kind == "unknown":
        return "Nothing was drafted: its speculation is off, or found no text that repeats."
    return "Nothing was drafted: its threshold let no draft through. Lower p-min."


def round_cost(figures: Figures) -> float:
    """In plain tokens."""
    return (figures.round_ms or 0) * (figures.baseline_tok_per_s or 0) / 1000


def break_even_words(figures: Figures) -> str:
    """An end of the interval that lies outside 0 to 1 is left out."""
    low, high = figures.alpha_be_cost_ci or (-1, 2)
    if low > 1:
        return "it would lose time even if every draft were accepted"
    if high <= 0:
        return "drafting costs so little that any acceptance would pay"
    if low <= 0 and high > 1:
        return "this run is too short to tell where it breaks even"
    if low <= 0:
        return f"it breaks even at {high:.2f} or less"
    if high > 1:
        return f"it needs at least {low:.2f} to break even, if it can at all"
    return f"it breaks even at {figures.alpha_be_cost:.2f} [{low:.2f}, {high:.2f}]"


def cell_sentence(cell: CellResult) -> str:
    if cell.status != "ok":
        verbs = {"absent": "is absent:", "failed": "is" if cell.is_incomplete else "failed:"}
        text = f"{cell.label} {verbs[cell.status]} {str(cell.reason).rstrip('.')}"
        return text if "\n" in text else f"{text}."
    if cell.entry.campaign == VERSUS:
        return f"The second command {time_words(cell.advised)}. Its output is {cell.lossless}."
    parts = [pays_sentence(cell)]
    if cell.entry.k and cell.k_effective not in (None, cell.entry.k):
        parts.append(f"It ran at k = {cell.k_effective}.")
    if lossless := cell.losslessness:
        share = lossless.checked_share
        checked = f"; {share:.0%} of tokens checked" if lossless.divergences and share else ""
        parts.append(f"Output: {lossless.verdict} ({lossless.reason}{checked}).")
        parts += [sentence(lossless.evidence)] if lossless.evidence else []
    parts += [f"Its {check.text}." for check in cell.checks]
    if cell.entry.reused and cell.config:
        parts.append(f"Reused from {cell.config.date[:10]}.")
    return " ".join(parts)


def versus_sentence(cell: CellResult) -> str:
    assert cell.versus
    verdict = cell.versus.output
    output = "differs beyond rounding" if verdict == "lossy" else f"is {verdict}"
    return f"{cell.label} {time_words(cell.versus)} against {cell.versus.of}. Its output {output}."


def finding_sentences(
    cells: Sequence[CellResult | GateCell], without: str | None = None
) -> dict[Finding, str]:
    """Those that fail a test come first. One that several cells have is told once."""
    cells_with: dict[Finding, dict[str, None]] = {}
    for cell in cells:
        for finding in (own for own in cell.findings if own.kind != without):
            cells_with.setdefault(finding, {})[cell.label] = None
    ordered = sorted(cells_with, key=lambda finding: not finding.fails)
    if len(cells) <= 2 and all(cell.name for cell in cells):  # the user's one server
        return {own: own.message for own in ordered}
    return {own: f"{', '.join(cells_with[own])}: {own.message}" for own in ordered}


def case_sentence(case: Case) -> str:
    found = case.divergence
    place = f"prompt {case.prompt}, token {found.position}"
    if found.margin is None:
        if found.kind == "past-end":
            return f"{place}: {found.actual_text!r} came after the reply should have ended"
        if found.kind in ("text", "parted"):
            return f"prompt {case.prompt}: {found.actual_text!r} for {found.expected_text!r}"
        if not found.expected_text:
            return f"{place}: the reply was cut short"
        return f"{place}: the reply ended where the baseline says {found.expected_text!r}"
    return (
        f"{place}: {found.actual_text!r} ({found.actual}) where the baseline says "
        f"{found.expected_text!r} ({found.expected}), margin {found.margin:.2f} nats"
    )


def repeat_command(cell: CellResult) -> str | None:
    """Starts the cell's server and sends the request with the worst divergence."""
    config = cell.config
    if not (config and config.command and isinstance(engine_module(config.engine), Repeats)):
        return None
    return f"sh {Store.path_beside(str(cell.entry.run), WORST_CASE_SCRIPT)}"


def failure_headline(cells: Sequence[CellResult], names_cell: bool = False) -> str | None:
    """Of the worst cell. None if none is worse than an answer."""
    outcome, cell = ranked(cells)[0]
    text = _headline(outcome, cell)
    if text and names_cell:
        return f"{cell.label}: {text}"
    if outcome is Outcome.BROKEN and cell.is_baseline:
        return f"{text} That was without speculation."
    return text


def fault_headline(fault: Finding) -> str:
    return fault.headline or f"Your speculation has a fault. {brief(fault.message)}"


def _headline(outcome: Outcome, cell: CellResult) -> str | None:
    match outcome:
        case Outcome.BROKEN if cell.broke_down:
            return fault_headline(next(own for own in cell.faults if own.kind == "errors"))
        case Outcome.BROKEN:
            return f"Your speculation doesn't run: {brief(cell.reason)}"
        case Outcome.LOSSY:
            return "Speculation changes your output."
        case Outcome.FAULT | Outcome.INCOMPLETE:
            return fault_headline(cell.faults[0])
        case Outcome.NOT_MEASURED:
            return f"Your server can't be measured: {brief(cell.reason)}"
        case Outcome.DIFFERS:
            return "Their output differs."
    return None


def cause_of(cell: CellResult) -> list[str]:
    """Why it has no figures, unless a headline has all of that."""
    reason = str(cell.reason)
    return [] if brief(reason).rstrip(".") == reason.rstrip(".") else [f"The cause: {reason}"]
