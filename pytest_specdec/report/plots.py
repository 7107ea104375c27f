"""The figures, as PNG."""

import io
import math
import warnings
from collections.abc import Callable, Hashable, Iterable, Iterator
from dataclasses import dataclass
from itertools import cycle
from typing import Any, TypeVar

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import MaxNLocator, PercentFormatter

from pytest_specdec.analysis.cell.result import CellResult
from pytest_specdec.analysis.change.drift import levels
from pytest_specdec.analysis.speed.figures import Figures
from pytest_specdec.analysis.summary import GateResult, Summary
from pytest_specdec.records.index import grouped
from pytest_specdec.report.tables.study import domains_of, main_campaign
from pytest_specdec.report.tables.workloads import KChoice, k_choices

_STYLE: Any = {
    "text.parse_math": False,  # a $ in a name is a dollar sign
    "font.size": 9,
    "axes.titlesize": 9,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.grid": True,
    "grid.alpha": 0.25,
    "legend.frameon": False,
}
_COLORS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#7f3c8d", "#666666")
_MARKERS = "os^DvP*X<>h"
_PANELS = 12  # in one figure
_M2_PRO = {2: (0.380, 0.528), 4: (0.777, 0.901)}  # α_be by k, as the study quotes Fonal (2026)
_T = TypeVar("_T")
_K = TypeVar("_K", bound=Hashable)


@dataclass(frozen=True)
class Plot:
    name: str
    caption: str
    png: bytes


def plots(summary: Summary) -> list[Plot]:
    main = summary.drafters(main_campaign(summary))
    curves = [c for c in summary.drafters("curves") or main if c.acceptance_by_position]
    sweeps = grouped([c for c in summary.drafters("ksweep") if c.alpha is not None], _sweep_name)
    points = grouped([c for c in main if c.alpha is not None], lambda c: c.entry.target)
    workloads = summary.of("workload")
    lengths = [c for c in workloads if c.entry.input_length and not c.is_baseline]
    with matplotlib.rc_context(_STYLE), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")
        return [
            *_panels(
                "speedup_vs_alpha",
                "Speedup against acceptance, by cell and domain. The shaded region is a loss.",
                points,
                _speedup_against_alpha,
                ("acceptance α", "speedup"),
            ),
            *_panels(
                "acceptance_by_position",
                "Acceptance by draft position and domain, with 95% bands.",
                {cell.label: cell for cell in curves},
                lambda axes, cell: _curves(axes, cell.by_domain, domains_of(curves)),
                ("draft position", "share of rounds accepted"),
                fixed_margins=True,
            ),
            *_panels(
                "break_even_vs_k",
                "Break-even acceptance against k, with 95% intervals: OLS where there is one "
                "(filled), else the cost model (hollow). Above the dashed line is unreachable.",
                grouped(sweeps.values(), lambda cells: cells[0].entry.target_label),
                _break_even_against_k,
                ("draft length k", "α_be"),
            ),
            *_panels(
                "acceptance_by_k",
                "Acceptance by draft position for each k, with 95% bands.",
                sweeps,
                lambda axes, cells: _curves(axes, {_k_label(cell): cell for cell in cells}),
                ("draft position", "share of rounds accepted"),
                fixed_margins=True,
            ),
            *_panels(
                "best_k",
                "The best draft length by batch size. Stars were measured; lines are models.",
                grouped(k_choices(workloads), lambda choice: choice.drafter),
                _best_k,
                ("batch size", "best k (0 is no drafter)"),
            ),
            *_panels(
                "input_length",
                "Speedup by input length, with 95% intervals.",
                grouped(lengths, lambda cell: cell.entry.label()),
                _speedup_against_length,
                ("input tokens", "speedup"),
            ),
            *(_trend(summary.gate) if summary.gate else ()),
        ]


def _sweep_name(cell: CellResult) -> str:
    return cell.entry.label(with_k=False)


def _k_label(cell: CellResult) -> str:
    return f"k = {cell.entry.k} (predicted)" if cell.predicted else f"k = {cell.entry.k}"


def _panels(
    name: str,
    caption: str,
    subjects: dict[str, _T],
    draw: Callable[[Axes, _T], None],
    labels: tuple[str, str],
    fixed_margins: bool = False,
) -> Iterator[Plot]:
    """A panel for each subject, over as many figures as it takes."""
    titles = list(subjects)
    for number, start in enumerate(range(0, len(titles), _PANELS), 1):
        page = titles[start : start + _PANELS]
        across = 2 if len(page) == 4 else min(3, len(page))
        down = math.ceil(len(page) / across)
        width, height = (5.2, 3.8) if across < 3 else (3.6, 2.9)
        size = (max(width * across, 6), height * down)
        figure = Figure(figsize=size, layout=None if fixed_margins else "constrained")
        for index, title in enumerate(page, 1):
            axes = figure.add_subplot(down, across, index)
            axes.set(title=title[-48:], xlabel=labels[0], ylabel=labels[1])
            draw(axes, subjects[title])
            if fixed_margins:
                _place(axes, index - 1, across, down)
        output = io.BytesIO()
        figure.savefig(output, format="png", dpi=100, metadata={"Software": None})
        yield Plot(name if number == 1 else f"{name}_{number}", caption, output.getvalue())


def _place(axes: Axes, index: int, across: int, down: int) -> None:
    """Fixed margins, since matplotlib's own layout takes most of a large report's time."""
    row, column = divmod(index, across)
    axes.set_position(
        ((column + 0.16) / across, (down - row - 0.84) / down, 0.8 / across, 0.73 / down)
    )
    axes.set_title(axes.get_title(), y=1)
    axes.xaxis.set_label_coords(0.5, -0.11)
    axes.yaxis.set_label_coords(-0.12, 0.5)


def _styles(names: Iterable[_K]) -> dict[_K, tuple[str, str]]:
    return dict(zip(names, zip(cycle(_COLORS), cycle(_MARKERS)), strict=False))


def _curves(axes: Axes, lines: dict[str, Any], names: Iterable[str] | None = None) -> None:
    for name, (color, marker) in _styles(names or lines).items():
        figures: Figures = lines.get(name, Figures())
        if shares := figures.acceptance_by_position:
            positions = range(1, len(shares) + 1)
            bands = [band or (np.nan, np.nan) for band in figures.acceptance_by_position_ci or ()]
            axes.plot(positions, shares, color=color, marker=marker, markersize=4, label=name)
            axes.fill_between(positions, *np.array(bands).T, color=color, alpha=0.13, linewidth=0)
    axes.set_ylim(0, 1.02)
    axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    axes.legend(fontsize=8)


def _speedup_against_alpha(axes: Axes, cells: list[CellResult]) -> None:
    drafters = _styles(dict.fromkeys(str(cell.entry.drafter) for cell in cells))
    domains = _styles(domains_of(cells))
    top = 1.2
    for cell in cells:
        color = drafters[str(cell.entry.drafter)][0]
        for domain, figures in cell.by_domain.items():
            if figures.alpha is not None and figures.speedup:
                axes.plot(
                    figures.alpha, figures.speedup, domains[domain][1], color=color, alpha=0.8
                )
                top = max(top, 1.1 * figures.speedup)
    axes.axhspan(0, 1, color="#d55e00", alpha=0.07, linewidth=0)
    axes.set(xlim=(-0.03, 1.03), ylim=(0, top))
    keys = [Line2D([], [], color=color, linewidth=5, label=n) for n, (color, _) in drafters.items()]
    keys += [
        Line2D([], [], color="#444", marker=m, linestyle="", label=n)
        for n, (_, m) in domains.items()
    ]
    axes.legend(handles=keys, fontsize=8, loc="upper left", bbox_to_anchor=(1, 1))


def _break_even_against_k(axes: Axes, sweeps: list[list[CellResult]]) -> None:
    for cells, (color, marker) in zip(sweeps, _styles(range(len(sweeps))).values(), strict=True):
        points = []
        for cell in sorted(cells, key=lambda cell: cell.k_effective or 0):
            ols = cell.alpha_be is not None
            value = (cell.alpha_be if ols else cell.alpha_be_cost) or 0
            low, high = (cell.alpha_be_ci if ols else cell.alpha_be_cost_ci) or (value, value)
            points.append((cell.k_effective or 0, value))
            error = [[value - low], [high - value]]
            axes.errorbar(
                *points[-1], error, color=color, marker=marker, mfc=color if ols else "w", capsize=3
            )
        label = cells[0].entry.drafter_label(with_k=False)
        axes.plot(*zip(*points, strict=True), color=color, label=label)
    for k, (low, high) in _M2_PRO.items():
        label = "Apple M2 Pro (published)" if k == 2 else ""
        axes.fill_between(
            [k - 0.3, k + 0.3], low, high, color="#e6c200", alpha=0.5, linewidth=0, label=label
        )
    axes.axhline(1, color="#444", linestyle="--", linewidth=0.8)
    axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    axes.set_ylim(bottom=0)
    axes.legend(fontsize=8)


def _best_k(axes: Axes, choices: list[KChoice]) -> None:
    sources = grouped(choices, lambda choice: choice.source)
    for (source, own), color in zip(sources.items(), cycle(_COLORS), strict=False):
        style = "*" if source == "measured" else "--"
        axes.plot(
            [c.users for c in own], [c.k for c in own], style, color=color, ms=13, label=source
        )
    _powers_of_two(axes, [choice.users for choice in choices])
    axes.set_ylim(-0.4, max(choice.k for choice in choices) + 1.4)
    axes.yaxis.set_major_locator(MaxNLocator(integer=True))
    axes.legend(fontsize=8)


def _speedup_against_length(axes: Axes, cells: list[CellResult]) -> None:
    lengths = [cell.entry.input_length or 0 for cell in cells]
    for key, color in (("speedup", _COLORS[0]), ("wall_speedup", _COLORS[1])):
        values = np.array([getattr(cell, key) for cell in cells])
        bands = np.array([getattr(cell, f"{key}_ci") or (np.nan, np.nan) for cell in cells])
        label = key.replace("_", " ")
        axes.errorbar(
            lengths, values, abs(bands.T - values), color=color, marker="o", capsize=3, label=label
        )
    axes.axhline(1, color="#444", linestyle="--", linewidth=0.8)
    _powers_of_two(axes, lengths)
    axes.legend(fontsize=8)


def _powers_of_two(axes: Axes, values: list[int]) -> None:
    axes.set_xscale("log", base=2)
    axes.set_xticks(sorted(set(values)), map(str, sorted(set(values))))
    axes.minorticks_off()


def _trend(gate: GateResult) -> Iterator[Plot]:
    def draw(axes: Axes, points: list[Any]) -> None:
        totals = levels(points)
        runs = range(1, len(points) + 1)
        bands = np.array([own.change_ci or (own.change, own.change) for own in totals])
        axes.plot(runs, [own.change for own in totals], "o-", color=_COLORS[0])
        axes.vlines(runs, *bands.T, color=_COLORS[0], alpha=0.5)
        axes.axhline(-gate.tolerance, color=_COLORS[1], linestyle="--", linewidth=0.8)
        axes.set_xlim(0.5, len(points) + 0.5)
        axes.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
        axes.yaxis.set_major_formatter(PercentFormatter(1))

    caption = (
        "Speed over the history of gate runs, added up from bump to bump. Dashed: the tolerance."
    )
    return _panels(
        "trend",
        caption,
        grouped(gate.history, lambda point: point.cell),
        draw,
        ("gate run", "change in speed"),
    )
