"""Two results folders side by side, in words and tables."""

from pytest_specdec.analysis.change.two_folders import Row, TwoFolders
from pytest_specdec.report.answer import MOST_BARS, Answer, Bar, Chart
from pytest_specdec.report.tables.table import Estimate, Table, table

_ALIKE = " Build, machine, settings and prompts are the same."
_UNIDENTIFIED = " What lies behind a script, a container, a URL or -hf may differ."


def _headline(comparison: TwoFolders) -> str:
    tested = [row for row in comparison.rows if row.differs is not None]
    names = f"{comparison.first} -> {comparison.second}"
    if not tested:
        return f"{names}: no figure can fairly be compared."
    alike = "" if comparison.differences else _ALIKE if comparison.identified else _UNIDENTIFIED
    count = sum(bool(row.differs) for row in tested)
    return f"{names}: {count} of the {len(tested)} comparable figures clearly changed.{alike}"


def _verdict(row: Row) -> str:
    return "changed" if row.differs else "no clear change"


def compare_table(comparison: TwoFolders) -> Table:
    return table(
        "compare",
        "Side by side",
        comparison.rows,
        [
            ("cell", "", lambda r: r.cell),
            ("campaign", "", lambda r: r.campaign),
            ("figure", "", lambda r: r.figure),
            ("first", ".2f", lambda r: r.first),
            ("second", ".2f", lambda r: r.second),
            ("change", "+.1%", lambda r: Estimate(r.change, r.change_ci)),
            ("", "", lambda r: r.why_not or _verdict(r)),
        ],
        "A change and its two figures are on the prompts in common. "
        "The last column says why a figure has none.",
    )


def compare_answer(comparison: TwoFolders) -> Answer:
    changed = [row for row in comparison.rows if row.change is not None][:MOST_BARS]
    bars = [Bar(f"{r.cell}, {r.figure}", r.change, r.change_ci, _verdict(r)) for r in changed]
    chart = Chart(
        title="Change from the first to the second",
        bars=bars,
        of_time=False,
        ends=("worse", "better"),
    )
    facts = [("Differs", f"{what}: {a} -> {b}") for what, (a, b) in comparison.differences.items()]
    facts += [("Note", note) for note in comparison.notes]
    if left_out := dict.fromkeys(f"{r.figure} ({r.why_not})" for r in comparison.rows if r.why_not):
        facts.append(("No interval", f"{', '.join(left_out)}. The full table has these figures."))
    return Answer(headline=_headline(comparison), charts=[chart] if bars else [], facts=facts)
