"""What two results folders can fairly say about each other."""

from dataclasses import dataclass, field, replace

from statsmodels.stats.multitest import multipletests

from pytest_specdec.analysis.basis.comparison import Comparison, PairedTimes
from pytest_specdec.analysis.basis.intervals import Interval, Noise
from pytest_specdec.analysis.basis.sample import Sample
from pytest_specdec.analysis.cell.result import CellResult
from pytest_specdec.analysis.change.stored import (
    differences,
    flags_of,
    other_hidden_words,
    pairs_of,
)
from pytest_specdec.records import RunConfig
from pytest_specdec.records.pairs import LoadRun
from pytest_specdec.records.runs import UNIDENTIFIED


@dataclass(frozen=True)
class Folder:
    name: str
    cells: list[CellResult]
    load: LoadRun


@dataclass(frozen=True, kw_only=True)
class Row:
    campaign: str
    cell: str
    figure: str
    first: float | None  # with a change, these two are on the prompts in common too
    second: float | None
    change: float | None = None  # on the prompts in common, where it has an interval
    change_ci: Interval | None = None
    p_value: float | None = None
    differs: bool | None = None  # after Holm's correction over the whole comparison
    why_not: str | None = None


@dataclass(frozen=True, kw_only=True)
class TwoFolders:
    first: str
    second: str
    differences: dict[str, tuple[str, str]]
    rows: list[Row]
    notes: list[str] = field(default_factory=list)
    identified: bool = True  # or something that isn't listed may differ too


def compared(first: Folder, second: Folder) -> TwoFolders:
    ours, theirs = ({(c.entry.campaign, c.id): c for c in own.cells} for own in (first, second))
    rows, differing, notes = [], dict[str, tuple[str, str]](), []
    for key in ours | theirs:
        a, b = ours.get(key), theirs.get(key)
        if not (a and b):
            notes.append(f"{key[1]} ({key[0]}) is only in {first.name if a else second.name}.")
        elif not (a.status == b.status == "ok" and a.config and b.config):
            notes += [
                f"{c.id} is {c.status} in {own.name}: {c.reason}"
                for c, own in ((a, first), (b, second))
                if c.reason
            ]
        else:
            differing = what_differs(a.config, b.config) | differing
            rows += _rows(a, b, first.load, second.load)
            if a.lossless != b.lossless:
                notes.append(f"{a.id}'s output went from {a.lossless} to {b.lossless}.")
    tested = [row.p_value for row in rows if row.p_value is not None]
    fallen = iter(multipletests(tested, method="holm")[0] if tested else ())
    rows = [
        row if row.p_value is None else replace(row, differs=bool(next(fallen))) for row in rows
    ]
    configs = (cell.config for cell in (*first.cells, *second.cells) if cell.config)
    return TwoFolders(
        first=first.name,
        second=second.name,
        differences=differing,
        rows=rows,
        notes=notes,
        identified=all(config.command and config.fingerprint != UNIDENTIFIED for config in configs),
    )


def what_differs(a: RunConfig, b: RunConfig) -> dict[str, tuple[str, str]]:
    def facts(own: RunConfig) -> dict[str, str]:
        machine, files = own.hardware, (*own.target, *own.draft)
        settings = own.decoding | own.overrides | own.environment | flags_of(own)
        return {
            "build": f"{own.build} ({own.build_id})",
            "machine": ", ".join(
                [machine.system, machine.cpu, f"{machine.threads} threads", *machine.gpus]
            ),
            "models": ", ".join(f"{file.name} ({file.sha256[:8]})" for file in files),
            "prompts": f"{own.prompt_count} ({own.prompts_digest})",
        } | {f"settings, {key}": str(value) for key, value in settings.items() if value}

    same = {"build": a.build_id == b.build_id, "models": "models" not in differences(a, b)}
    before, after = facts(a), facts(b)
    found = {key: (before.get(key) or "-", after.get(key) or "-") for key in before | after}
    found = {key: pair for key, pair in found.items() if pair[0] != pair[1] and not same.get(key)}
    if not found and (digests := other_hidden_words(a, b)):
        return {"hidden words": digests}
    if not found and a.fingerprint and b.fingerprint and a.fingerprint != b.fingerprint:
        return {"files that the command names, or hidden values": (a.fingerprint, b.fingerprint)}
    return found


def _rows(a: CellResult, b: CellResult, load_a: LoadRun, load_b: LoadRun) -> list[Row]:
    assert a.config and b.config

    def row(figure: str, name: str, why_not: str | None) -> Row:
        values = {"first": getattr(a, name), "second": getattr(b, name)}
        return Row(campaign=a.entry.campaign, cell=a.id, figure=figure, why_not=why_not, **values)

    rows = [row("tok/s", "tok_per_s", "timed apart")]
    if a.is_baseline:
        return rows
    by_content = [
        {pair[0].content: pair for pair in pairs_of(*own)} for own in ((a, load_a), (b, load_b))
    ]
    common = [content for content in by_content[0] if content in by_content[1]]
    differing = differences(a.config, b.config)
    unfair = next((f"other {name}" for name in differing if name in ("models", "decoding")), None)
    unfair = unfair or ("too few prompts in common" if len(common) < 3 else None)
    unfair = unfair or ("predicted" if a.predicted or b.predicted else None)
    untimed = unfair or ("other machine" if "hardware" in differing else None)
    untimed = untimed or ("one launch" if min(a.launches, b.launches) < 2 else None)
    counts = row("tokens per round", "tokens_per_round", unfair)
    speed = row("wall speedup", "wall_speedup", untimed)
    if not unfair:
        x, y = (Sample.of([own[content] for content in common]) for own in by_content)
        before, after = (PairedTimes.independent(own.tokens, own.rounds) for own in (x, y))
        counts = _tested(counts, before, after, Noise())
        if not untimed:
            before, after = Comparison(x).whole, Comparison(y).whole
            speed = _tested(speed, before, after, x.shared_noise + y.shared_noise)
    return [*rows, counts, speed]


def _tested(row: Row, first: PairedTimes, second: PairedTimes, shared: Noise) -> Row:
    gain = second.against(first).with_more(shared)
    return replace(
        row,
        first=first.factor,
        second=second.factor,
        change=gain.change,
        change_ci=gain.change_ci,
        p_value=2 * min(gain.chance_if_no_loss, gain.reversed.chance_if_no_loss),
    )
