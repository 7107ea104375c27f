"""Which drafter to choose, by the time that it saves."""

from dataclasses import dataclass

from pytest_specdec.analysis.cell.parts import CellResult
from pytest_specdec.analysis.speed.figures import Figures
from pytest_specdec.analysis.speed.thresholds import pays
from pytest_specdec.analysis.summary import Summary
from pytest_specdec.report.tables.study import ALL, main_campaign, with_domains
from pytest_specdec.report.words.sentences import time_words


@dataclass(frozen=True)
class Pick:
    domain: str
    cell: CellResult | None  # None is no drafter
    text: str


@dataclass(frozen=True)
class BestDrafters:
    """For one target file: the best on all prompts, and in each domain."""

    target: str
    picks: list[Pick]
    commands: dict[str, str]


def command_to_paste(cell: CellResult) -> str | None:
    return (cell.config.to_paste or None) if cell.config else None


def diff_of_file(cell: CellResult) -> str | None:
    """The change that gives this cell, where the user keeps their command in a file."""
    diff = cell.config.diff if cell.config else None
    return diff if diff and diff.startswith("---") else None


def best_drafters(summary: Summary) -> list[BestDrafters]:
    cells = summary.of(main_campaign(summary))
    found = []
    for baseline in (cell for cell in cells if cell.is_baseline):
        own = [c for c in cells if c.entry.baseline_id == baseline.id and not c.is_baseline]
        picks = [_pick(domain, own) for domain, _ in with_domains(baseline)]
        chosen = [pick.cell or baseline for pick in picks]
        commands = {cell.id: line for cell in chosen if (line := command_to_paste(cell))}
        found.append(BestDrafters(baseline.entry.target_label, picks, commands))
    return found


def _pick(domain: str, ran: list[CellResult]) -> Pick:
    def figures(cell: CellResult) -> Figures:
        return cell.advised if domain == ALL else cell.advised_by_domain.get(domain, Figures())

    if not (cells := [cell for cell in ran if not cell.is_at_fault]):
        why = "was lossy" if all(cell.lossless == "lossy" for cell in ran) else "had a fault"
        return Pick(domain, None, f"every drafter {why}" if ran else "no drafter ran")
    paying = [cell for cell in cells if pays(figures(cell)) == "pass"]
    best = max(paying or cells, key=lambda cell: figures(cell).wall_speedup or 0)
    if figures(best).time_saved is None:
        return Pick(domain, None, "there is no reply to go by")
    words = time_words(figures(best))
    if not paying:
        return Pick(domain, None, f"none clearly pays; the nearest, {best.id}, {words}")
    caveat = ", with its output unchecked" if best.lossless == "unknown" else ""
    return Pick(domain, best, words + caveat)
