"""Where speculation stops paying: by depth, and by the number of users."""

from dataclasses import replace
from itertools import pairwise

from pytest_specdec.analysis.cell.parts import CellResult
from pytest_specdec.analysis.session.decoding import EXTRAPOLATED_BEYOND
from pytest_specdec.analysis.session.saving import AtDepth, AtUsers, round_to_two_digits
from pytest_specdec.analysis.speed.thresholds import against
from pytest_specdec.report.answers.chart import Bar, Chart
from pytest_specdec.report.words.sentences import counted, time_words

SPEED_WORDS = {"pass": "faster", "fail": "slower", "inconclusive": "unclear"}
_DEPTH = "Each row is for the turns whose contexts are about that long."
_EXTRAPOLATED = "No request went as deep as an extrapolated row, which has the deepest one's costs."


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


def limit_sentences(cell: CellResult) -> list[str]:
    found = []
    if depth := crossing_depth(cell):
        found.append(f"It stops paying at a depth of about {depth:,} tokens.")
    if point := losing_users(cell):
        found.append(f"With {point.users} users at once it {time_words(point)}.")
    return found


def sizes_sentence(cell: CellResult) -> str | None:
    """The sizes that the answer holds for, and those that it didn't reach."""
    if not (session := cell.session):
        return None
    at_least = "at least " if session.lengths_are_floors else ""
    parts = [
        f"That is for contexts of up to {session.depth:,} tokens, and replies of "
        f"{at_least}{session.reply_tokens:,} on average."
    ]
    gaps, wanted = [], max(session.depth, cell.entry.depth or 0)
    if wanted > EXTRAPOLATED_BEYOND * session.depth_reached:
        rest = "so the rest is extrapolated" if session.extrapolated else f"of {wanted:,}"
        gaps.append(f"It was measured to {session.depth_reached:,} tokens, {rest}.")
    if session.starts_only:
        gaps.append("Only the starts of replies were timed, which are harder to guess.")
    if cell.entry.users > (reached := max((p.users for p in cell.by_users), default=1)):
        gaps.append(f"It was measured with {counted(reached, 'user')}, of {cell.entry.users}.")
    if (
        gaps
        and not session.by_recording
        and cell.n < len(cell.entry.traffic)
        and not cell.entry.traffic[0].is_ours
    ):
        gaps.append("A recorded session has its own counts, and needs less time.")
    return " ".join([*parts, *gaps])
