"""Verdicts in plain words."""

from dataclasses import dataclass

from pytest_specdec.analysis.figures import Figures
from pytest_specdec.analysis.lossless import Case
from pytest_specdec.analysis.result import CellResult
from pytest_specdec.analysis.summary import Summary
from pytest_specdec.analysis.thresholds import against
from pytest_specdec.report.study_tables import ALL, main_campaign, with_domains
from pytest_specdec.report.table import estimate
from pytest_specdec.shell import command_line
from pytest_specdec.store import Store

MISMATCH_BELOW = 0.05  # alpha
WORST_CASE = "worst-case.json"


def pays_sentence(cell: CellResult) -> str:
    verb = {"pass": "pays", "fail": "doesn't pay here", "inconclusive": "shows no clear gain"}
    speedup = f"{'predicted ' * cell.predicted}speedup {estimate(cell.speedup, cell.speedup_ci)}"
    return f"{cell.id} {verb[cell.pays]}: {speedup}. {_why(cell)}"


def _why(cell: CellResult) -> str:
    alpha, needed = cell.alpha, cell.alpha_be_cost
    if alpha is None or needed is None:
        return "It found nothing to draft in these prompts."
    if alpha < MISMATCH_BELOW and not str(cell.entry.kind).startswith("ngram"):
        return (
            f"α is {alpha:.3f} against an α_be of {needed:.2f}: the drafter is probably "
            "mismatched with this target, or badly converted."
        )
    cost = (cell.round_ms or 0) * (cell.baseline_tok_per_s or 0) / 1000
    trade = f"A round costs {cost:.2f} plain tokens and yields {cell.tokens_per_round:.2f}"
    if needed > 1:
        return f"{trade}. α is {alpha:.2f}, and no α would do (α_be {needed:.2f})."
    return f"{trade}. α is {alpha:.2f}, and it breaks even at α_be {needed:.2f}."


def cell_sentence(cell: CellResult) -> str:
    if cell.status != "ok":
        verb = "is absent" if cell.status == "absent" else "failed"
        return f"{cell.id} {verb}: {str(cell.reason).rstrip('.')}" + "." * (
            "\n" not in str(cell.reason)
        )
    parts = [pays_sentence(cell)]
    if cell.k_effective not in (None, cell.entry.k):
        parts.append(f"It ran at k = {cell.k_effective}.")
    if lossless := cell.losslessness:
        share = lossless.checked_share
        checked = f"; {share:.0%} of tokens checked" if lossless.divergences and share else ""
        parts.append(f"Output: {lossless.verdict} ({lossless.reason}{checked}).")
    parts += [f"Its {check.text}." for check in cell.checks]
    if cell.entry.reused and cell.config:
        parts.append(f"Reused from {cell.config.date[:10]}.")
    return " ".join(parts)


def case_sentence(case: Case) -> str:
    found = case.divergence
    place = f"prompt {case.prompt}, token {found.position}"
    if found.margin is None:
        if found.kind == "past-end":
            return f"{place}: {found.actual_text!r} came after the end of text"
        return f"{place}: the reply ended where the baseline says {found.expected_text!r}"
    return (
        f"{place}: {found.actual_text!r} ({found.actual}) where the baseline says "
        f"{found.expected_text!r} ({found.expected}), margin {found.margin:.2f} nats"
    )


def repeat_commands(cell: CellResult) -> str:
    """Starts the cell's server and sends the request with the worst divergence."""
    assert cell.config and cell.entry.run
    body = Store.path_beside(cell.entry.run, WORST_CASE)
    request = ["curl", "-s", "--retry", "60", "--retry-connrefused", "-d", f"@{body}"]
    server = command_line([*cell.config.command, "--port", "8080"])
    return f"{server} &\n{command_line([*request, 'http://127.0.0.1:8080/completion'])}"


@dataclass(frozen=True)
class Pick:
    domain: str
    cell: CellResult | None  # None is no drafter
    text: str


@dataclass(frozen=True)
class Answer:
    """The best drafter for one target file."""

    target: str
    picks: list[Pick]
    commands: dict[str, str]


def answers(summary: Summary) -> list[Answer]:
    cells = summary.of(main_campaign(summary))
    found = []
    for baseline in (cell for cell in cells if cell.is_baseline):
        own = [c for c in cells if c.entry.baseline_id == baseline.id and not c.is_baseline]
        sound = [cell for cell in own if cell.lossless != "lossy"]
        picks = [_pick(domain, sound, bool(own)) for domain, _ in with_domains(baseline)]
        chosen = [pick.cell or baseline for pick in picks]
        commands = {cell.id: command_line(cell.config.command) for cell in chosen if cell.config}
        found.append(Answer(baseline.id.removesuffix("-solo"), picks, commands))
    return found


def _pick(domain: str, cells: list[CellResult], any_ran: bool) -> Pick:
    def figures(cell: CellResult) -> Figures:
        return cell if domain == ALL else cell.by_domain.get(domain, Figures())

    if not cells:
        return Pick(domain, None, "every drafter was lossy" if any_ran else "no drafter ran")
    paying = [cell for cell in cells if against(figures(cell).speedup_ci, 1) == "pass"]
    best = max(paying or cells, key=lambda cell: figures(cell).speedup or 0)
    speedup = estimate(figures(best).speedup, figures(best).speedup_ci)
    if paying:
        return Pick(domain, best, f"speedup {speedup}")
    return Pick(domain, None, f"none clearly pays; the nearest is {best.id} at {speedup}")
