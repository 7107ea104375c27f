"""report.md."""

from collections.abc import Iterator

from pytest_specdec.report.answer import Answer
from pytest_specdec.report.answers.cells import case_sentence, repeat_command
from pytest_specdec.report.page import Page
from pytest_specdec.report.tables.table import (
    as_markdown,
    markdown_code,
    markdown_list,
    markdown_prose,
    markdown_text,
)

_LONGEST_TABLE = 150  # rows


def as_report(page: Page) -> str:
    return "\n\n".join(block.strip() for block in _blocks(page) if block) + "\n"


def _answer(answer: Answer) -> Iterator[str]:
    yield f"**{markdown_prose(answer.headline)}**"
    yield as_markdown(answer.figures) if answer.figures else ""
    yield markdown_text(answer.safety.text) if answer.safety else ""
    for finding, text in answer.findings.items():
        yield f"> **Finding:** {markdown_prose(text + finding.to_see)}"
    yield from (f"> **Note:** {markdown_prose(text)}" for text in answer.cautions)
    if step := answer.step:
        yield f"Next: {markdown_prose(step.text)}"
        yield from map(markdown_code, filter(None, [step.command, step.diff]))
    for chart in answer.other_charts:
        yield f"{chart.title}:"
        yield markdown_list(f"{b.label}: {chart.figures(b) or '-'}, {b.word}" for b in chart.bars)
    for label, text in answer.all_facts:
        yield markdown_prose(f"{label}: {text}" if label else text)


def _blocks(page: Page) -> Iterator[str]:
    yield f"# {markdown_text(page.title)}"
    for answer in page.answers:
        yield from _answer(answer)
    for target in page.picks:
        yield f"## Best drafter for {markdown_text(target.target)}"
        yield markdown_list(
            f"{p.domain}: {p.cell.label if p.cell else 'no drafter'} ({p.text})"
            for p in target.picks
        )
        yield markdown_code(
            "\n".join(f"# {name}\n{line}" for name, line in target.commands.items())
        )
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
        yield markdown_text(f"{cell.label} is {cell.lossless}. Worst case: {worst}.")
        if command := repeat_command(cell):
            yield from ("To repeat it, from this folder:", markdown_code(command))
    for facts in (page.exclusions, page.provenance):
        if facts and facts.rows:
            yield from (f"## {facts.title}", as_markdown(facts))
    yield "Files: " + ", ".join(f"[{name}]({name})" for name in page.files if name != "report.md")
