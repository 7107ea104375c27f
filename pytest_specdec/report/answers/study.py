"""The answer for a suite: which drafter pays?"""

from collections import Counter
from collections.abc import Iterator

from pytest_specdec.analysis.cell.parts import CellResult
from pytest_specdec.analysis.summary import Summary
from pytest_specdec.report.answers.chart import MOST_BARS, Bar, Chart
from pytest_specdec.report.answers.failures import failure_headline
from pytest_specdec.report.answers.opening import Opening, Safety, Step
from pytest_specdec.report.answers.output import output_words, safety_of, worst_cases
from pytest_specdec.report.tables.study import ALL, dagger, status_word
from pytest_specdec.report.words.advice import best_drafters, command_to_paste
from pytest_specdec.report.words.sentences import (
    cell_sentence,
    finding_sentences,
    pays_word,
    sentences,
    time_words,
    versus_sentence,
    why_sentence,
)

_DOMAIN_BARS = 4


def time_saved_chart(cells: list[CellResult]) -> Chart | None:
    def bars_of(cell: CellResult) -> list[Bar]:
        label, own = cell.id + dagger(cell), cell.advised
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
    return Chart(title=f"Time with speculation{more}", bars=bars) if bars else None


def _is_changed(cell: CellResult) -> bool:
    return bool(cell.versus and cell.versus.output == "lossy")


def _speedup_across_values(cell: CellResult, cells: list[CellResult]) -> float:
    """Over the baseline at the first value of `vary`, so that a slower baseline flatters nobody."""
    first = next((own for own in cells if cell.versus and own.id == cell.versus.of), None)
    if cell.versus and first and first.advised.wall_speedup:
        return first.advised.wall_speedup / (1 - cell.versus.time_saved)
    return cell.advised.wall_speedup or 0


def study_opening(summary: Summary, cells: list[CellResult]) -> Opening:
    ran = [cell for cell in cells if cell.status == "ok" and not cell.is_baseline]
    sound = [
        cell for cell in ran if not cell.is_at_fault and cell.advised.n and not _is_changed(cell)
    ]
    best = max(
        sound, key=lambda c: (c.pays == "pass", _speedup_across_values(c, cells)), default=None
    )
    every_pick = (pick for target in best_drafters(summary) for pick in target.picks)
    picks = [pick for pick in every_pick if pick.domain != ALL and pick.cell]
    facts = [(p.domain.capitalize(), f"{p.cell.id} {p.text}.") for p in picks[:6] if p.cell]
    chosen = next((cell for cell in cells if cell.is_baseline), None)
    change = "Use no drafter until what is said below is mended."
    why = why_sentence(best) if best and best.time_saved is not None else None
    if best and best.pays == "pass":
        chosen, change = best, f"Use {best.id}."
        text = f"{best.id} pays: it {time_words(best.advised)}."
    elif picks and picks[0].cell:
        domain, chosen = picks[0].domain, picks[0].cell
        text = f"No drafter clearly pays on all prompts. On {domain}, {chosen.id} {picks[0].text}."
        why = f"On {domain}: {why_sentence(chosen, domain)}"
        change = f"For work like {domain}, use {chosen.id}."
    elif best and best.time_saved is not None:
        text = f"No drafter clearly pays. The nearest, {best.id}, {time_words(best.advised)}."
        change = "Use no drafter, or let `specdec tune` try other settings."
    else:
        text = "No drafter can be recommended." if ran else "No drafter ran."
    if why:
        facts.append(("Why", why))
    studied = [c for c in summary.cells if not c.entry.gate and c.entry.campaign != "health"]
    return Opening(
        job="Study",
        headline=sentences(failure_headline(cells, names_cell=True), text),
        safety=_safety(ran),
        step=Step(change, command_to_paste(chosen) if chosen else None),
        chart=time_saved_chart(cells),
        facts=[*facts, *_other_facts(cells, ran)],
        worst_cases=worst_cases(*ran),
        findings=finding_sentences(studied),
    )


def workload_opening(cells: list[CellResult]) -> Opening:
    drafters = [cell for cell in cells if not cell.is_baseline]
    ran = [cell for cell in drafters if cell.status == "ok"]
    paying = sum(cell.pays == "pass" for cell in ran)
    text = f"Speculation clearly pays in {paying} of {len(drafters)} workload cells."
    return Opening(
        job="Workloads",
        headline=sentences(failure_headline(cells, names_cell=True), text),
        safety=_safety(ran),
        chart=time_saved_chart(cells),
        findings=finding_sentences(cells),
    )


def _safety(ran: list[CellResult]) -> Safety:
    """Names the drafters that are to blame, where not all are."""
    safety = safety_of(*ran)
    blamed = [cell.id for cell in ran if safety_of(cell) == safety] or [cell.id for cell in ran]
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
        if cell.status == "failed" or (cell.status == "absent" and len(cells) < 12):
            yield status_word(cell).capitalize(), cell_sentence(cell)
        elif (found := cell.losslessness) and cell.lossless == "lossy" and len(ran) > 1:
            yield "Lossy", f"{cell.id}: {found.reason}."
