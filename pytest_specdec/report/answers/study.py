"""The answer for a suite: which drafter pays?"""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass

from pytest_specdec.analysis.cell.result import CellResult
from pytest_specdec.analysis.speed.figures import Figures, pays
from pytest_specdec.analysis.summary import Summary
from pytest_specdec.report.answer import (
    MOST_BARS,
    Answer,
    Bar,
    Chart,
    NextStep,
    Safety,
    first_chart_as_table,
    sentences,
)
from pytest_specdec.report.answers.cells import (
    cell_sentence,
    failure_headline,
    finding_sentences,
    pays_word,
    time_words,
    versus_sentence,
    why_sentence,
)
from pytest_specdec.report.answers.commands import command_to_paste
from pytest_specdec.report.answers.output import output_words, safety_of, worst_cases
from pytest_specdec.report.tables.study import ALL, dagger, main_campaign, status_word, with_domains

_DOMAIN_BARS = 4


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


def best_drafters(summary: Summary) -> list[BestDrafters]:
    cells = summary.of(main_campaign(summary))
    found = []
    for baseline in (cell for cell in cells if cell.is_baseline):
        own = [c for c in cells if c.entry.baseline_id == baseline.id and not c.is_baseline]
        picks = [_pick(domain, own) for domain, _ in with_domains(baseline)]
        chosen = [pick.cell or baseline for pick in picks]
        commands = {cell.label: line for cell in chosen if (line := command_to_paste(cell))}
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
        return Pick(domain, None, f"none clearly pays; the nearest, {best.label}, {words}")
    caveat = ", with its output unchecked" if best.lossless == "unknown" else ""
    return Pick(domain, best, words + caveat)


def time_saved_charts(cells: list[CellResult]) -> list[Chart]:
    def bars_of(cell: CellResult) -> list[Bar]:
        label, own = cell.label + dagger(cell), cell.advised
        word = status_word(cell) if cell.status != "ok" else pays_word(own)
        if cell.status == "ok" and cell.is_at_fault:
            word = "lossy" if cell.lossless == "lossy" else "at fault"
        domains = cell.advised_by_domain
        has_room = not cell.is_at_fault and 1 < len(domains) <= _DOMAIN_BARS / len(drafters)
        return [
            Bar(
                label,
                own.time_saved,
                own.time_saved_ci,
                word,
                fails=cell.status == "ok" and cell.is_at_fault,
            )
        ] + [
            Bar(f"… on {name}", part.time_saved, part.time_saved_ci, pays_word(part))
            for name, part in domains.items()
            if has_room
        ]

    drafters = [cell for cell in cells if not cell.is_baseline]
    best = sorted(drafters, key=lambda cell: -(cell.advised.wall_speedup or 0))[:MOST_BARS]
    more = f", the best {MOST_BARS} of {len(drafters)}" if len(drafters) > MOST_BARS else ""
    bars = [bar for c in drafters if any(c is own for own in best) for bar in bars_of(c)]
    return [Chart(title=f"Time with speculation{more}", bars=bars)] if bars else []


def _is_changed(cell: CellResult) -> bool:
    return bool(cell.versus and cell.versus.output == "lossy")


def _speedup_across_values(cell: CellResult, cells: list[CellResult]) -> float:
    """Over the baseline at the first value of `vary`, so that a slower baseline flatters nobody."""
    first = next((own for own in cells if cell.versus and own.id == cell.versus.of), None)
    if cell.versus and first and first.advised.wall_speedup:
        return first.advised.wall_speedup / (1 - cell.versus.time_saved)
    return cell.advised.wall_speedup or 0


def study_answer(summary: Summary, cells: list[CellResult]) -> Answer:
    ran = [cell for cell in cells if cell.status == "ok" and not cell.is_baseline]
    sound = [
        cell for cell in ran if not cell.is_at_fault and cell.advised.n and not _is_changed(cell)
    ]
    best = max(
        sound, key=lambda c: (c.pays == "pass", _speedup_across_values(c, cells)), default=None
    )
    every_pick = (pick for target in best_drafters(summary) for pick in target.picks)
    picks = [pick for pick in every_pick if pick.domain != ALL and pick.cell]
    facts = [(p.domain.capitalize(), f"{p.cell.label} {p.text}.") for p in picks[:6] if p.cell]
    chosen = next((cell for cell in cells if cell.is_baseline), None)
    change = "Use no drafter until that is mended."
    why = why_sentence(best) if best and best.time_saved is not None else None
    if best and best.pays == "pass":
        chosen, change = best, f"Use {best.label}."
        text = f"{best.label} pays: it {time_words(best.advised)}."
    elif picks and picks[0].cell:
        domain, chosen = picks[0].domain, picks[0].cell
        text = (
            f"No drafter clearly pays on all prompts. On {domain}, {chosen.label} {picks[0].text}."
        )
        why = f"On {domain}: {why_sentence(chosen, domain)}"
        change = f"For work like {domain}, use {chosen.label}."
    elif best and best.time_saved is not None:
        text = f"No drafter clearly pays. The nearest, {best.label}, {time_words(best.advised)}."
        change = "Use no drafter, or let `specdec tune` try other settings."
    else:
        text = "No drafter can be recommended." if ran else "No drafter ran."
    if why:
        facts.append(("Why", why))
    studied = [c for c in summary.cells if not c.entry.gate and c.entry.campaign != "health"]
    charts = time_saved_charts(cells)
    return Answer(
        job="Study",
        headline=sentences(failure_headline(cells, names_cell=True), text),
        safety=_safety(ran),
        step=NextStep(change, command_to_paste(chosen) if chosen else None),
        figures=first_chart_as_table(charts, "", "time with speculation"),
        charts=charts,
        cautions=[cell_sentence(cell) for cell in cells if cell.status == "failed"],
        facts=[*facts, *_other_facts(cells, ran)],
        worst_cases=worst_cases(*ran),
        findings=finding_sentences(studied),
    )


def workload_answer(cells: list[CellResult]) -> Answer:
    drafters = [cell for cell in cells if not cell.is_baseline]
    ran = [cell for cell in drafters if cell.status == "ok"]
    paying = sum(cell.pays == "pass" for cell in ran)
    text = f"Speculation clearly pays in {paying} of {len(drafters)} workload cells."
    charts = time_saved_charts(cells)
    return Answer(
        job="Workloads",
        headline=sentences(failure_headline(cells, names_cell=True), text),
        safety=_safety(ran),
        figures=first_chart_as_table(charts, "", "time with speculation"),
        charts=charts,
        findings=finding_sentences(cells),
    )


def _safety(ran: list[CellResult]) -> Safety:
    """Names the drafters that are to blame, where not all are."""
    safety = safety_of(*ran)
    blamed = [c.label for c in ran if safety_of(c) == safety] or [c.label for c in ran]
    if safety.verdict == "safe" or len(blamed) == len(ran):
        return safety
    names = f"{blamed[0]} and {len(blamed) - 1} more" if blamed[1:] else blamed[0]
    return Safety(safety.verdict, f"{safety.text} That is of {names}, and not of every drafter.")


def _other_facts(cells: list[CellResult], ran: list[CellResult]) -> Iterator[tuple[str, str]]:
    if len(ran) == 1:
        yield "Output", output_words(ran[0])
    elif ran:
        counts = Counter(cell.lossless for cell in ran)
        order = ("lossy", "unknown", "near-tie", "identical")
        words = ", ".join(f"{name} in {counts[name]}" for name in order if counts[name])
        yield "Output", f"{words} of {len(ran)} cells."
    yield from [("Varied", versus_sentence(cell)) for cell in cells if cell.versus][:MOST_BARS]
    for cell in cells:
        if cell.status == "absent" and len(cells) < 12:
            yield status_word(cell).capitalize(), cell_sentence(cell)
        elif (found := cell.losslessness) and cell.lossless == "lossy" and len(ran) > 1:
            yield "Lossy", f"{cell.label}: {found.reason}."
