"""What the report says, in order. HTML and Markdown are two renderings of it."""

from dataclasses import dataclass, field
from itertools import groupby, pairwise
from typing import Literal

from pytest_specdec.analysis.cell.result import CellResult
from pytest_specdec.analysis.summary import Summary
from pytest_specdec.kinds import kind_named
from pytest_specdec.records import ModelFile, Record
from pytest_specdec.records.replies import GREEDY
from pytest_specdec.report.answer import Answer
from pytest_specdec.report.answers.cells import cell_sentence
from pytest_specdec.report.answers.gate import gate_table
from pytest_specdec.report.answers.ranking import answers
from pytest_specdec.report.answers.study import BestDrafters, best_drafters
from pytest_specdec.report.answers.warnings import notes_for
from pytest_specdec.report.plots import Plot, plots
from pytest_specdec.report.tables.study import main_campaign, named, study_tables, tried_table
from pytest_specdec.report.tables.table import Column, Table, table
from pytest_specdec.report.tables.workloads import workload_tables
from pytest_specdec.shell import command_line

_CELLS, _TOKENS = 3, 320
Author = Literal["drafted", "target", "rejected"]  # the last is the target's, in place of a draft


@dataclass(frozen=True)
class Coloured:
    cell: str
    prompt: str
    remark: str
    spans: list[tuple[Author, str]]


def coloured_replies(cells: list[CellResult]) -> list[Coloured]:
    return [_coloured(cell, record) for cell in cells[:_CELLS] for record in cell.shown]


def authors(record: Record) -> list[Author]:
    found: list[Author] = ["target"]
    for drafted, accepted in zip(record.drafted, record.accepted, strict=True):
        found += ["drafted"] * accepted
        found.append("rejected" if accepted < drafted else "target")
    return found


def _coloured(cell: CellResult, record: Record) -> Coloured:
    pieces = (record.text[start:end] for start, end in pairwise([0, *record.token_ends[:_TOKENS]]))
    tokens = groupby(zip(authors(record), pieces, strict=False), lambda token: token[0])
    remark = f"{record.tokens_per_round:.1f} tokens a round"
    if record.variant == GREEDY:
        remark += ", asked again at temperature 0"
        if kind_named(str(cell.entry.kind)).remembers:
            remark += ", which flatters a drafter that remembers"
    spans = [(author, "".join(text for _, text in own)) for author, own in tokens]
    return Coloured(cell.label, record.source, remark, spans)


@dataclass(frozen=True, kw_only=True)
class Page:
    title: str
    answers: list[Answer]
    sides: tuple[str, str] = ("without speculation", "with speculation")  # of a divergence
    picks: list[BestDrafters] = field(default_factory=list)
    files: list[str] = field(default_factory=list)  # beside it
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
        found = answers(summary)
        return cls(
            title=_title(found, summary.suite),
            answers=found,
            sides=("first command", "second command") if summary.versus else cls.sides,
            picks=best_drafters(summary) if len(main) > 2 and not summary.decisions else [],
            files=[
                *["share.md"] * bool(found),
                "report.md",
                "summary.json",
                *["gate.json"] * bool(gate),
                *["versus.json"] * bool(summary.versus),
                *["tune.json"] * bool(summary.decisions),
            ],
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


def _title(found: list[Answer], suite: str) -> str:
    jobs = " and ".join(dict.fromkeys(answer.job.lower() for answer in found)) or "report"
    return f"{jobs.capitalize()} of {suite}"


def model_files(summary: Summary) -> list[ModelFile]:
    configs = [cell.config for cell in summary.cells if cell.config]
    files = (file for config in configs for file in (*config.target, *config.draft))
    return list(dict.fromkeys(files))


def exclusions(cells: list[CellResult]) -> Table:
    def left_out(cell: CellResult) -> str:
        counts = cell.excluded.items()
        return ", ".join(f"{count} {cause.replace('_', ' ')}" for cause, count in counts)

    return table(
        "exclusions",
        "Exclusions",
        [cell for cell in cells if cell.excluded or cell.status != "ok"],
        [
            ("cell", "", named),
            ("campaign", "", lambda c: c.entry.campaign),
            ("status", "", lambda c: c.status),
            ("prompts left out", "", left_out),
            ("reason", "", lambda c: c.reason),
        ],
    )


def provenance(summary: Summary) -> Table:
    facts = []
    for cell in summary.cells:
        if config := cell.config:
            machine = config.hardware
            device = ", ".join(machine.gpus) or "no GPU"
            ran = config.decoding | config.overrides | {"ctx": cell.entry.ctx}
            threads = ran.pop("threads", machine.threads)
            decoding = ", ".join(
                f"{key} {value}" for key, value in ran.items() if value is not None
            )
            facts += [
                ("build", f"{config.build} ({config.build_id})"),
                ("date", config.date[:10]),
                ("hardware", f"{machine.system}, {machine.cpu}, {threads} threads, {device}"),
                ("system_info", cell.launch.system_info),
                ("decoding", decoding),
                ("prompts", f"{config.prompt_count} (digest {config.prompts_digest})"),
            ]
            facts += [("environment", f"{name}={v}") for name, v in config.environment.items()]
            facts.append((f"arguments, {cell.label}", command_line(config.chosen_words)))
    facts.sort(key=lambda fact: fact[0])
    facts += [(f"SHA-256, {file.name}", file.sha256) for file in model_files(summary)]
    facts.append(("generated tokens", f"{summary.generated_tokens:,}"))
    rows = [fact for fact in dict.fromkeys(facts) if fact[1]]
    return Table("provenance", "Provenance", [Column("what"), Column("value")], rows)
