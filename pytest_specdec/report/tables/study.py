"""The study's tables, and the few that say what its figures rest on."""

from collections import Counter
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from pytest_specdec.analysis.cell.result import CellResult
from pytest_specdec.analysis.change.gate_rule import GateCell
from pytest_specdec.analysis.speed.figures import Figures
from pytest_specdec.analysis.summary import Summary
from pytest_specdec.campaigns import showing
from pytest_specdec.report.tables.table import Estimate, Named, Table, table

STUDY = tuple(showing("overview"))
ALL = "all"
Columns = list[tuple[str, str, Callable[[CellResult], Any]]]
CELL: Columns = [("cell", "", lambda c: named(c))]
BREAK_EVEN_NOTE = (
    "α_be is the acceptance at which a drafter breaks even; above 1 it can't. "
    "* is outside the observed alphas."
)


def main_campaign(summary: Summary) -> str:
    """The one that the answer and the first tables come from."""
    return next((c for c in (*STUDY, "tune") if summary.of(c, ok=False)), "final")


def domains_of(cells: list[CellResult]) -> list[str]:
    return sorted({domain for cell in cells for domain in cell.by_domain})


def with_domains(cell: CellResult) -> list[tuple[str, Figures]]:
    """Pooled, then each domain if there are several."""
    return [(ALL, cell), *(cell.by_domain.items() if len(cell.by_domain) > 1 else ())]


def dagger(cell: CellResult) -> str:
    return "†" if cell.predicted else ""


def named(cell: CellResult | GateCell, mark: str = "") -> Named:
    return Named(cell.id + mark, cell.label + mark)


def speedup_of(figures: Figures) -> Estimate:
    mark = dagger(figures) if isinstance(figures, CellResult) else ""
    return Estimate(figures.speedup, figures.speedup_ci, mark)


def ols_of(figures: Figures) -> Estimate:
    mark = "*" if figures.alpha_be_extrapolated else ""
    return Estimate(figures.alpha_be, figures.alpha_be_ci, mark)


def cost_of(figures: Figures) -> Estimate:
    return Estimate(figures.alpha_be_cost, figures.alpha_be_cost_ci)


def predicted_note(cells: list[CellResult]) -> str:
    return " † is predicted by replay from a larger k." if any(map(dagger, cells)) else ""


def _means_note(cells: list[CellResult]) -> str:
    text = " Wall speedup is the answer's figure. The rest are means over the requests that ran."
    return text if any(cell.session or cell.loops for cell in cells) else ""


def _by_domain(
    cells: list[CellResult], header: str, spec: str, value: Callable[[Figures], Any]
) -> Columns:
    def within(domain: str) -> Callable[[CellResult], Any]:
        return lambda cell: value(cell.by_domain[domain]) if domain in cell.by_domain else None

    domains = domains_of(cells)
    return [(f"{d} {header}", spec, within(d)) for d in domains if len(domains) > 1]


def status_word(cell: CellResult) -> str:
    return "incomplete" if cell.is_incomplete else cell.status


def _varied(cells: list[CellResult]) -> Columns:
    def value(flag: str) -> Callable[[CellResult], Any]:
        return lambda cell: cell.entry.flags.get(flag)

    flags = dict.fromkeys(flag for cell in cells for flag in cell.entry.flags)
    return [(flag, "", value(flag)) for flag in flags]


def overview(campaign: str, cells: list[CellResult]) -> Table:
    columns: Columns = [
        *CELL,
        ("n", "d", lambda c: c.n),
        ("tok/s", ".1f", lambda c: c.tok_per_s),
        ("speedup", ".2f", speedup_of),
        ("wall", ".2f", lambda c: c.figures.wall_speedup),
        ("α", ".3f", lambda c: c.alpha),
        ("tok/round", ".2f", lambda c: c.tokens_per_round),
        ("output", "", lambda c: c.lossless if c.status == "ok" else status_word(c)),
    ]
    note = (_means_note(cells) + predicted_note(cells)).strip()
    return table(f"overview_{campaign}", f"Speedup ({campaign})", cells, columns, note)


def break_even_overview(campaign: str, cells: list[CellResult]) -> Table:
    columns: Columns = [
        *CELL,
        ("acceptance", ".3f", lambda c: c.alpha_pooled),
        ("α_be, cost model", ".2f", cost_of),
        ("α_be, OLS", ".2f", ols_of),
        ("R²", ".2f", lambda c: c.r2),
    ]
    return table("", f"Break-even ({campaign})", cells, columns, BREAK_EVEN_NOTE)


def tried_table(summary: Summary) -> Table:
    """Each setting that tune tried, the fastest first."""
    tried = sorted(
        summary.of("search", ok=False),
        key=lambda cell: -(cell.figures.wall_speedup or 0),
    )
    columns: Columns = [
        ("setting", "", named),
        ("requests", "d", lambda c: c.n),
        ("wall speedup", ".2f", lambda c: c.figures.wall_speedup),
        ("acceptance", ".2f", lambda c: c.alpha_pooled),
        ("output", "", lambda c: c.lossless if c.status == "ok" else status_word(c)),
    ]
    note = "A slow setting drops out early. The winner's figure here is flattered by its luck."
    settings = [cell for cell in tried if not cell.is_baseline]
    return table("tried", "What was tried", settings, columns, note)


def study_tables(summary: Summary) -> list[Table]:
    campaign = main_campaign(summary)
    cells, drafters = summary.of(campaign), summary.drafters(campaign)
    return [
        _speedup(cells),
        _acceptance(drafters),
        _quantization(drafters),
        _draft_quant(cells),
        _p_min(drafters),
        _break_even(summary.drafters(*dict.fromkeys((campaign, "ksweep")))),
        _published(summary.of(*STUDY)),
        _positions(summary.drafters("curves", "ksweep") or drafters),
        _precision([cell for cell in summary.of(*STUDY) if cell.entry.precision]),
        _configurations(summary.of(campaign, ok=False)),
    ]


def _configurations(cells: list[CellResult]) -> Table:
    columns: Columns = [
        *CELL,
        ("target", "", lambda c: c.entry.target),
        ("quant", "", lambda c: c.entry.quant),
        ("kind", "", lambda c: c.entry.kind or "target only"),
        ("draft quant", "", lambda c: c.entry.draft_quant),
        ("p-min", "g", lambda c: c.entry.p_min),
        ("k", "d", lambda c: c.k_effective or c.entry.k),
        *_varied(cells),
        ("ctx", "d", lambda c: c.entry.ctx),
        ("n", "d", lambda c: c.n),
        ("status", "", lambda c: c.status),
    ]
    return table(
        "configurations", "Configurations", cells, columns, "k is the one that took effect."
    )


def _acceptance(cells: list[CellResult]) -> Table:
    columns: Columns = [
        *CELL,
        ("α", ".3f", lambda c: Estimate(c.alpha, c.alpha_ci)),
        *_by_domain(cells, "α", ".3f", lambda f: f.alpha),
        ("τ", ".1f", lambda c: c.tau),
        *_by_domain(cells, "τ", ".1f", lambda f: f.tau),
    ]
    note = "α is a reply's share of drafted tokens accepted, and τ their number: both are means."
    return table("acceptance", "Acceptance by domain", cells, columns, note)


def _speedup(cells: list[CellResult]) -> Table:
    columns: Columns = [
        *CELL,
        *_varied(cells),
        ("tok/s", ".1f", lambda c: c.tok_per_s),
        ("speedup", ".2f", speedup_of),
        *_by_domain(cells, "speedup", ".2f", speedup_of),
        ("wall speedup", ".2f", lambda c: c.figures.wall_speedup),
        ("α", ".3f", lambda c: c.alpha),
        ("τ", ".1f", lambda c: c.tau),
        ("TTFT ms", ".0f", lambda c: c.ttft_ms),
    ]
    note = "Intervals are 95%. Wall speedup includes the prefill."
    note += _means_note(cells) + predicted_note(cells)
    return table("speedup", "Speedup by domain", cells, columns, note)


_RATES: Columns = [
    ("n", "d", lambda c: c.n),
    ("tok/s", ".1f", lambda c: c.tok_per_s),
    ("speedup", ".2f", speedup_of),
    ("α", ".3f", lambda c: c.alpha),
    ("τ", ".1f", lambda c: c.tau),
]


def _quantization(cells: list[CellResult]) -> Table:
    columns: Columns = [
        ("target", "", lambda c: c.entry.target),
        ("drafter", "", lambda c: c.entry.drafter_label()),
        ("target quant", "", lambda c: c.entry.quant),
        *_RATES,
        ("tokens per round", ".2f", lambda c: c.tokens_per_round),
    ]
    ordered = sorted(cells, key=lambda cell: (cell.entry.target, cell.entry.drafter_label()))
    return table("target_quant", "Target quant by drafter", ordered, columns)


def _draft_quant(cells: list[CellResult]) -> Table:
    columns: Columns = [
        *CELL,
        ("draft quant", "", lambda c: c.entry.draft_quant),
        *_RATES,
        ("VRAM MiB", ".0f", lambda c: c.telemetry.peak_vram_mib),
        ("RAM MiB", ".0f", lambda c: c.telemetry.peak_ram_mib),
        ("power W", ".0f", lambda c: c.telemetry.peak_power_w),
        ("J/token", ".2f", lambda c: c.telemetry.joules_per_token),
    ]
    note = "Memory and power are peaks. A dash is a reading that this machine doesn't give."
    return table("draft_quant", "Draft quant, memory and power", cells, columns, note)


def _p_min(cells: list[CellResult]) -> Table:
    def family(cell: CellResult) -> tuple[object, ...]:
        return cell.entry.baseline_id, replace(cell.entry, p_min=None).drafter_label()

    sizes = Counter(map(family, cells))
    varied = [cell for cell in cells if sizes[family(cell)] > 1]
    columns: Columns = [
        *CELL,
        ("p-min", "g", lambda c: c.entry.p_min),
        *_RATES,
        *_by_domain(varied, "speedup", ".2f", lambda f: f.speedup),
    ]
    return table("p_min", "Confidence threshold (p-min)", varied, columns)


_Row = tuple[CellResult, str, Figures]


def _break_even(cells: list[CellResult]) -> Table:
    rows: list[_Row] = [(cell, *part) for cell in cells for part in with_domains(cell)]
    return table(
        "break_even",
        "Break-even",
        rows,
        [
            ("cell", "", lambda r: named(r[0], dagger(r[0]))),
            ("campaign", "", lambda r: r[0].entry.campaign),
            ("domain", "", lambda r: r[1]),
            ("k", "d", lambda r: r[0].k_effective),
            ("n", "d", lambda r: r[2].n),
            ("baseline tok/s", ".1f", lambda r: r[2].baseline_tok_per_s),
            ("α", ".3f", lambda r: r[2].alpha),
            ("acceptance", ".3f", lambda r: r[2].alpha_pooled),
            ("α_be, cost model", ".3f", lambda r: cost_of(r[2])),
            ("α_be, OLS", ".3f", lambda r: ols_of(r[2])),
            ("β", ".1f", lambda r: r[2].beta),
            ("R²", ".3f", lambda r: r[2].r2),
            ("no OLS because", "", lambda r: r[2].alpha_be_reason),
        ],
        BREAK_EVEN_NOTE + predicted_note(cells),
    )


def _positions(cells: list[CellResult]) -> Table:
    rows = []
    for cell in cells:
        for domain, figures in with_domains(cell):
            shares, bands = figures.acceptance_by_position, figures.acceptance_by_position_ci
            estimates = map(Estimate, shares or (), bands or ())
            rows += [(cell, domain, *numbered) for numbered in enumerate(estimates, 1)]
    return table(
        "acceptance_by_position",
        "Acceptance by draft position",
        rows,
        [
            ("cell", "", lambda r: named(r[0])),
            ("campaign", "", lambda r: r[0].entry.campaign),
            ("domain", "", lambda r: r[1]),
            ("position", "d", lambda r: r[2]),
            ("accepted", ".3f", lambda r: r[3]),
        ],
    )


def _published(cells: list[CellResult]) -> Table:
    def theirs(key: str) -> Callable[[CellResult], Any]:
        return lambda cell: cell.entry.published.get(key)

    def ours(key: str) -> Callable[[CellResult], Any]:
        return lambda cell: getattr(cell, key) if key in cell.entry.published else None

    columns = list(CELL)
    shown = {"tok_per_s": "tok/s", "speedup": "speedup", "alpha": "α", "alpha_be": "α_be"}
    for key, header in shown.items():
        spec = {"tok_per_s": ".1f", "speedup": ".2f"}.get(key, ".3f")
        columns += [(header, spec, ours(key)), (f"published {header}", spec, theirs(key))]
    compared = [cell for cell in cells if cell.entry.published]
    return table("published", "This run beside the published figures", compared, columns)


def _precision(cells: list[CellResult]) -> Table:
    columns: Columns = [
        *CELL,
        ("campaign", "", lambda c: c.entry.campaign),
        ("speedup", ".2f", speedup_of),
        ("asked ±", ".1%", lambda c: None if c.is_baseline else c.entry.precision),
        ("reached ±", ".1%", lambda c: c.precision_reached),
        ("prompts used", "d", lambda c: c.n),
        ("of", "d", lambda c: c.config and c.config.prompt_count),
        ("probes", "d", lambda c: c.probes or None),
        ("tokens saved", ",d", lambda c: c.tokens_saved),
    ]
    note = "Intervals are for the value that running every prompt would give."
    note += predicted_note(cells)
    return table("precision", "What stopping early saved", cells, columns, note)
