"""The workload experiments' tables."""

from collections import defaultdict
from dataclasses import dataclass

from pytest_specdec.analysis.cell.result import CellResult
from pytest_specdec.analysis.speed.workloads import Serving
from pytest_specdec.analysis.summary import Summary
from pytest_specdec.report.tables.study import speedup_of
from pytest_specdec.report.tables.table import Estimate, Table, table


@dataclass(frozen=True)
class KChoice:
    drafter: str
    source: str  # "measured", or the model that gave it
    users: int
    k: int  # 0 is no drafter
    speedup: Estimate


def workload_tables(summary: Summary) -> list[Table]:
    cells = summary.of("workload")
    tables = [
        _synthetic(cells),
        _diversity(cells),
        _subsets(cells),
        _concurrency(cells),
        _best_k(k_choices(cells)),
        _lengths([c for c in summary.of("workload", ok=False) if c.entry.experiment == "length"]),
    ]
    return [found for found in tables if found.rows]


def _synthetic(cells: list[CellResult]) -> Table:
    return table(
        "synthetic",
        "Synthetic prompts against real ones",
        [(cell.entry.label(), gap) for cell in cells for gap in cell.synthetic],
        [
            ("cell", "", lambda r: r[0]),
            ("kind", "", lambda r: r[1].kind),
            ("metric", "", lambda r: r[1].metric),
            ("real", ".2f", lambda r: r[1].real),
            ("synthetic", ".2f", lambda r: r[1].synthetic),
            ("over seeds", "", lambda r: "{:.2f} to {:.2f}".format(*r[1].over_seeds)),
            (
                "difference",
                "+.2f",
                lambda r: Estimate(r[1].synthetic - r[1].real, r[1].difference_ci),
            ),
            ("verdict", "", lambda r: r[1].verdict),
        ],
    )


def _diversity(cells: list[CellResult]) -> Table:
    selections = (cell.entry.selection for cell in cells if cell.entry.selection)
    rows = dict.fromkeys(row for selection in selections for row in selection.categories)
    return table(
        "diversity",
        "Diverse selection against random draws",
        rows,
        [
            ("category", "", lambda r: r.category),
            ("prompts", "d", lambda r: r.pool),
            ("chosen", "d", lambda r: r.chosen),
            ("diverse", ".3f", lambda r: r.diverse),
            ("random", ".3f", lambda r: r.random),
            ("random sd", ".3f", lambda r: r.random_sd),
        ],
        "Mean pairwise cosine similarity; lower is more diverse. Random is the mean of 20 draws.",
    )


def _subsets(cells: list[CellResult]) -> Table:
    rows = [
        (cell.entry.label(), name, selection.similarity[name], figures)
        for cell in cells
        if (selection := cell.entry.selection) and cell.subsets
        for name, figures in {"whole": cell, **cell.subsets}.items()
    ]
    return table(
        "look_alike",
        "What low diversity does to the answer",
        rows,
        [
            ("cell", "", lambda r: r[0]),
            ("prompts", "", lambda r: r[1]),
            ("n", "d", lambda r: r[3].n),
            ("similarity", ".3f", lambda r: r[2]),
            ("speedup", ".2f", lambda r: speedup_of(r[3])),
            ("α", ".3f", lambda r: r[3].alpha),
        ],
    )


def _total_speedup(serving: Serving) -> Estimate:
    return Estimate(serving.total_speedup, serving.total_speedup_ci)


def _concurrency(cells: list[CellResult]) -> Table:
    return table(
        "concurrency",
        "Concurrent users (measured)",
        [(cell, cell.serving) for cell in cells if cell.serving],
        [
            ("cell", "", lambda r: r[0].id),
            ("tok/s", ".1f", lambda r: r[1].total_tok_per_s),
            ("per user", ".1f", lambda r: r[1].user_tok_per_s),
            ("speedup", ".2f", lambda r: None if r[0].is_baseline else _total_speedup(r[1])),
            ("p50 ms", ".0f", lambda r: r[1].latency_p50_ms),
            ("p90 ms", ".0f", lambda r: r[1].latency_p90_ms),
            ("p99 ms", ".0f", lambda r: r[1].latency_p99_ms),
        ],
        "By the clock, prefill included. -c4 is 4 users on a server with 4 slots.",
    )


def k_choices(cells: list[CellResult]) -> list[KChoice]:
    """A k is best only if it clearly beats no drafter."""
    options: dict[tuple[str, int], list[KChoice]] = defaultdict(list)
    modelled = []
    for cell in cells:
        entry = cell.entry
        if cell.serving and not cell.is_baseline:
            p_min = f"p{entry.p_min}" if entry.p_min else None
            parts = (entry.target, entry.quant, entry.drafter, entry.draft_quant, p_min)
            name, users = "-".join(filter(None, parts)), cell.serving.users
            own = options[name, users]
            own.append(KChoice(name, "measured", users, 0, Estimate(1.0)))
            if (cell.serving.total_speedup_ci or (0,))[0] > 1:
                speedup = _total_speedup(cell.serving)
                own.append(KChoice(name, "measured", users, cell.k_effective or 0, speedup))
            modelled += [
                KChoice(name, f"model: {best.source}", best.batch, best.k, Estimate(best.speedup))
                for best in cell.modelled
            ]
    measured = [max(own, key=lambda choice: choice.speedup.value or 0) for own in options.values()]
    return sorted(measured + modelled, key=lambda c: (c.drafter, c.source, c.users))


def _best_k(choices: list[KChoice]) -> Table:
    return table(
        "best_k",
        "Best draft length by batch size",
        choices,
        [
            ("drafter", "", lambda c: c.drafter),
            ("source", "", lambda c: c.source),
            ("batch", "d", lambda c: c.users),
            ("best k", "d", lambda c: c.k or "none"),
            ("speedup", ".2f", lambda c: c.speedup),
        ],
        "Only rows marked measured were run; there a k counts if it clearly beats no drafter.",
    )


def _lengths(cells: list[CellResult]) -> Table:
    return table(
        "input_length",
        "Input length",
        cells,
        [
            ("cell", "", lambda c: c.id),
            ("tokens", ".0f", lambda c: c.prompt_tokens),
            ("status", "", lambda c: c.status),
            ("TTFT ms", ".0f", lambda c: c.ttft_ms),
            ("tok/s", ".1f", lambda c: c.tok_per_s),
            ("speedup", ".2f", speedup_of),
            ("wall", ".2f", lambda c: c.wall_speedup),
        ],
    )
