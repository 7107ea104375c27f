"""report.md."""

from collections.abc import Iterator

from pytest_specdec.report.answers.opening import Opening
from pytest_specdec.report.pages.page import Page
from pytest_specdec.report.tables.formats import (
    as_markdown,
    markdown_code,
    markdown_list,
    markdown_prose,
    markdown_text,
)
from pytest_specdec.report.words.sentences import case_sentence, repeat_commands

_LONGEST_TABLE = 150  # rows


def as_report(page: Page) -> str:
    return "\n\n".join(block.strip() for block in _blocks(page) if block) + "\n"


def _opening(opening: Opening) -> Iterator[str]:
    yield f"**{markdown_prose(opening.headline)}**"
    if opening.safety:
        yield markdown_text(opening.safety.text)
    if step := opening.step:
        yield f"Next: {markdown_prose(step.text)}"
        yield from map(markdown_code, filter(None, [step.command, step.diff]))
    for chart in opening.charts:
        yield f"{chart.title}:"
        yield markdown_list(f"{b.label}: {chart.figures(b) or '-'}, {b.word}" for b in chart.bars)
    for label, text in opening.all_facts:
        yield markdown_prose(f"{label}: {text}" if label else text)
    for finding, text in opening.findings.items():
        yield f"> **Finding:** {markdown_prose(text + finding.to_see)}"


def _blocks(page: Page) -> Iterator[str]:
    yield f"# {markdown_text(page.title)}"
    for opening in page.openings:
        yield from _opening(opening)
    for answer in page.answers:
        yield f"## Best drafter for {markdown_text(answer.target)}"
        yield markdown_list(
            f"{p.domain}: {p.cell.id if p.cell else 'no drafter'} ({p.text})" for p in answer.picks
        )
        yield markdown_code(
            "\n".join(f"# {name}\n{line}" for name, line in answer.commands.items())
        )
    yield from (f"> **Warning:** {markdown_prose(text)}" for text in page.warnings)
    yield from (f"> {markdown_prose(text)}" for text in page.notes)
    if page.verdicts:
        yield from ("## Verdicts", markdown_list(page.verdicts))
    for table in page.tables:
        yield f"## {table.title}"
        if len(table.rows) > _LONGEST_TABLE:
            yield f"{len(table.rows)} rows: [tables/{table.name}.md](tables/{table.name}.md)"
        else:
            yield as_markdown(table)
    if page.plots:
        yield "## Figures"
    for plot in page.plots:
        yield f"![{plot.name}](figures/{plot.name}.png)\n\n{plot.caption}"
    if page.diverged:
        yield "## Divergences"
    for cell in page.diverged:
        assert cell.losslessness
        worst = case_sentence(cell.losslessness.cases[0])
        yield markdown_text(
            f"{cell.id} is {cell.lossless}. Worst case: {worst}. To repeat it, from this folder:"
        )
        yield markdown_code(repeat_commands(cell))
    for facts in (page.exclusions, page.provenance):
        if facts and facts.rows:
            yield from (f"## {facts.title}", as_markdown(facts))
