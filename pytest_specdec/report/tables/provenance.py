"""What was left out, and what the figures were measured on."""

from pytest_specdec.analysis.cell.parts import CellResult
from pytest_specdec.analysis.summary import Summary
from pytest_specdec.records import ModelFile
from pytest_specdec.report.tables.table import Column, Table, table
from pytest_specdec.shell import command_line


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
            ("cell", "", lambda c: c.id),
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
                ("system_info", cell.system_info),
                ("decoding", decoding),
                ("prompts", f"{config.prompt_count} (digest {config.prompts_digest})"),
            ]
            facts += [("environment", f"{name}={v}") for name, v in config.environment.items()]
            facts.append((f"arguments, {cell.id}", command_line(config.chosen_words)))
    facts.sort(key=lambda fact: fact[0])
    facts += [(f"SHA-256, {file.name}", file.sha256) for file in model_files(summary)]
    facts.append(("generated tokens", f"{summary.generated_tokens:,}"))
    rows = [fact for fact in dict.fromkeys(facts) if fact[1]]
    return Table("provenance", "Provenance", [Column("what"), Column("value")], rows)
