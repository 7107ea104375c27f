"""What the report says, in order. HTML and Markdown are two renderings of it."""

from dataclasses import dataclass, field

from pytest_specdec.analysis.cell.parts import CellResult
from pytest_specdec.analysis.summary import Summary
from pytest_specdec.report.answers.opening import Opening
from pytest_specdec.report.answers.openings import openings
from pytest_specdec.report.pages.colouring import Coloured, coloured_replies
from pytest_specdec.report.pages.plots import Plot, plots
from pytest_specdec.report.tables.provenance import exclusions, provenance
from pytest_specdec.report.tables.study import main_campaign, study_tables, tried_table
from pytest_specdec.report.tables.table import Table
from pytest_specdec.report.tables.workloads import workload_tables
from pytest_specdec.report.words.advice import BestDrafters, best_drafters
from pytest_specdec.report.words.gate import gate_table
from pytest_specdec.report.words.sentences import cell_sentence
from pytest_specdec.report.words.warnings import notes_for, warnings_for


@dataclass(frozen=True, kw_only=True)
class Page:
    title: str
    openings: list[Opening]
    sides: tuple[str, str] = ("baseline", "with speculation")  # of a divergence
    answers: list[BestDrafters] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    trades: list[CellResult] = field(default_factory=list)  # a round's cost against its yield
    replies: list[Coloured] = field(default_factory=list)
    verdicts: list[str] = field(default_factory=list)
    tables: list[Table] = field(default_factory=list)
    plots: list[Plot] = field(default_factory=list)
    diverged: list[CellResult] = field(default_factory=list)
    exclusions: Table | None = None
    provenance: Table | None = None

    @classmethod
    def of(cls, summary: Summary) -> "Page":
        gate, main = summary.gate, summary.of(main_campaign(summary), ok=False)
        lossy = [cell for cell in summary.cells if cell.lossless == "lossy" and cell not in main]
        # Campaigns can share a run, and its divergences are shown once.
        diverged = {
            c.entry.run: c for c in summary.cells[::-1] if c.losslessness and c.losslessness.cases
        }
        drafting = [c for c in main if c.status == "ok" and c.advised.alpha_pooled is not None]
        drafting.sort(key=lambda cell: -(cell.advised.wall_speedup or 0))
        tables = [gate_table(gate)] if gate else []
        tables += [tried_table(summary), *study_tables(summary), *workload_tables(summary)]
        found = openings(summary)
        return cls(
            title=_title(found, summary.suite),
            openings=found,
            sides=("first command", "second command") if summary.versus else cls.sides,
            answers=best_drafters(summary) if len(main) > 2 and not summary.decisions else [],
            warnings=warnings_for(summary.cells),
            notes=notes_for(summary.cells),
            trades=[cell for cell in drafting if cell.time_saved is not None][:12],
            replies=coloured_replies(drafting),
            verdicts=[
                cell_sentence(c) for c in lossy + main if not c.is_baseline or c.status != "ok"
            ],
            tables=[table for table in tables if table.rows],
            plots=plots(summary),
            diverged=sorted(
                diverged.values(), key=lambda c: (c.lossless != "lossy", c.entry.order)
            ),
            exclusions=exclusions(summary.cells),
            provenance=provenance(summary),
        )


def _title(found: list[Opening], suite: str) -> str:
    jobs = " and ".join(dict.fromkeys(opening.job.lower() for opening in found)) or "report"
    return f"{jobs.capitalize()} of {suite}"
