"""Where a server's time and memory go, and at which sizes speculation stops paying."""

from dataclasses import replace
from itertools import pairwise

from pytest_specdec.analysis.cell.result import CellResult
from pytest_specdec.analysis.session.decoding import EXTRAPOLATED_BEYOND
from pytest_specdec.analysis.session.saving import AtDepth, AtUsers, round_to_two_digits
from pytest_specdec.analysis.speed.figures import against
from pytest_specdec.report.answer import (
    Bar,
    Chart,
    figures_of,
    sentences,
    share_words,
    tokens_words,
)
from pytest_specdec.report.tables.table import Table
from pytest_specdec.shell import counted

_SAME = 0.05  # of the time
SPEED_WORDS = {"pass": "faster", "fail": "slower", "inconclusive": "unclear"}
_DEPTH = "Each row is for the turns whose contexts are about that long."
_EXTRAPOLATED = "No request went as deep as an extrapolated row, which has the deepest one's costs."


def main_figures(cell: CellResult, other: CellResult, sides: tuple[str, str]) -> Table:
    """The few figures of a first screen. `other` is the first side."""
    own, speeds = cell.figures, cell.speeds
    saved, memory = own.prefill_time_saved or 0, _memory(cell, other)
    prefill = f"{share_words(saved)} time" if abs(saved) >= _SAME else "about the same"
    limits = [f"about {tokens_words(depth)} tokens"] if (depth := crossing_depth(cell)) else []
    if losing := losing_users(cell):
        most = max(point.users for point in cell.by_users if point.users < losing.users)
        limits.append(counted(most, "user"))
    rows = [
        [
            "decoding",
            *(
                f"{speed or 0:,.{int((speed or 0) < 100)}f} tok/s"
                for speed in (speeds.baseline_tok_per_s, speeds.tok_per_s)
            ),
        ],
        None if own.prefill_time_saved is None else ["prefill", "", prefill],
        None if own.alpha_pooled is None else ["acceptance", "", f"{own.alpha_pooled:.0%}"],
        ["pays up to", "", ", and ".join(limits)] if limits else None,
        *([name, f"{before:,.0f} MiB", f"{after:,.0f} MiB"] for name, before, after in memory[:1]),
    ]
    return figures_of(["", *sides], rows)


def time_sentences(cell: CellResult) -> str:
    own = cell.figures
    parts = [f"Decoding takes {share_words(own.decode_time_saved or 0)} time."]
    if own.prefill_time_saved is not None:
        prefill = share_words(own.prefill_time_saved)
        parts.append(f"Prefill takes {prefill}, and is {own.prefill_share or 0:.0%} of the time.")
    parts.append(_basis(cell))
    if session := cell.session:
        at_least = "at least " if session.lengths_are_floors else ""
        parts.append(
            f"That is for contexts of up to {session.depth:,} tokens, and replies of "
            f"{at_least}{session.reply_tokens:,} on average."
        )
    return sentences(*parts)


def _basis(cell: CellResult) -> str:
    total = cell.config.prompt_count if cell.config else 0
    text = (
        f"From {cell.n} of {total} requests"
        if cell.n < total
        else f"From {counted(cell.n, 'request')}"
    )
    if cell.conversations < cell.n:
        text += f" in {counted(cell.conversations, 'conversation')}"
    if cell.cached_share:
        text += f", {cell.cached_share:.0%} of their tokens cached"
    if cell.session and cell.session.by_recording and cell.n < total:
        text += ", and the recorded counts of the rest"
    return f"{text}, on one thread each." if cell.timing == "core" else f"{text}."


def _memory(cell: CellResult, other: CellResult) -> list[tuple[str, float, float]]:
    """In MiB, on the other side and on this one."""
    ours, theirs = cell.telemetry, other.telemetry
    kinds = [
        ("VRAM", theirs.peak_vram_mib, ours.peak_vram_mib),
        ("RAM", theirs.peak_ram_mib, ours.peak_ram_mib),
    ]
    return [(name, before, after) for name, before, after in kinds if before and after]


def memory_words(cell: CellResult, baseline: CellResult) -> str:
    costs = [
        f"{round(after - before):+,} MiB of {name}, from {before:,.0f} to {after:,.0f}"
        for name, before, after in _memory(cell, baseline)
    ]
    if not costs:
        return "It can't be read from outside the server."
    if cell.config and cell.config.hardware.gpus and not cell.telemetry.peak_vram_mib:
        return f"{costs[0]}. The GPU's driver doesn't tell what a server takes of its memory."
    return f"{', and '.join(costs)}."


def size_charts(cell: CellResult) -> list[Chart]:
    return [chart for chart in (_by_depth(cell), _by_users(cell)) if len(chart.bars) > 1]


def _by_depth(cell: CellResult) -> Chart:
    crossing, bars = _last_crossing(cell.by_depth), []
    verb = "stops" if crossing_depth(cell) else "may stop"
    for point in cell.by_depth:
        bar = _bar(f"{point.depth:,} tokens", point)
        if point.extrapolated:
            bar = replace(bar, label=f"{bar.label}, extrapolated", extrapolated=True)
        if crossing and point is crossing[1]:
            bar = replace(bar, heading=f"It {verb} saving time at about {crossing[0]:,} tokens")
        bars.append(bar)
    note = f"{_DEPTH} {_EXTRAPOLATED}" if any(bar.extrapolated for bar in bars) else _DEPTH
    return Chart(title="Time by depth", bars=bars, note=note)


def _by_users(cell: CellResult) -> Chart:
    losing, bars = losing_users(cell), []
    for point in cell.by_users:
        heading = f"It costs time from {point.users} users on" if point is losing else ""
        bars.append(replace(_bar(counted(point.users, "user"), point), heading=heading))
    return Chart(title="Time by users", bars=bars, note="Users are requests that run at once.")


def _bar(label: str, point: AtDepth | AtUsers) -> Bar:
    word = SPEED_WORDS[against(point.time_saved_ci, 0)]
    return Bar(label, point.time_saved, point.time_saved_ci, word)


def _loses(point: AtDepth | AtUsers) -> bool:
    return against(point.time_saved_ci, 0) == "fail"


def crossing_depth(cell: CellResult) -> int | None:
    """Where the last gain turns into a loss that is clear at the deepest point."""
    crossing = _last_crossing(cell.by_depth)
    return crossing[0] if crossing and _loses(cell.by_depth[-1]) else None


def _last_crossing(points: list[AtDepth]) -> tuple[int, AtDepth] | None:
    """The depth beyond which no estimate is a gain, and the first point there."""
    for before, after in reversed(list(pairwise(points))):
        if after.time_saved > 0:
            return None
        if before.time_saved > 0:
            share = before.time_saved / (before.time_saved - after.time_saved)
            return round_to_two_digits(before.depth + share * (after.depth - before.depth)), after
    return None


def losing_users(cell: CellResult) -> AtUsers | None:
    """The fewest at which it clearly loses, if it doesn't with one."""
    losing = next(filter(_loses, cell.by_users), None)
    return losing if losing and losing.users > 1 else None


def sizes_not_reached(cell: CellResult) -> list[str]:
    if not (session := cell.session):
        return []
    gaps, wanted = [], max(session.depth, cell.entry.depth or 0)
    if wanted > EXTRAPOLATED_BEYOND * session.depth_reached:
        rest = "so the rest is extrapolated" if session.extrapolated else f"of {wanted:,}"
        gaps.append(f"It was measured to {session.depth_reached:,} tokens, {rest}.")
    if session.starts_only:
        gaps.append("Only the starts of replies were timed, which are harder to guess.")
    if cell.entry.users > (reached := max((p.users for p in cell.by_users), default=1)):
        gaps.append(f"It was measured with {counted(reached, 'user')}, of {cell.entry.users}.")
    return [" ".join(gaps)] if gaps else []
