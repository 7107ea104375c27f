"""What a log says: where the time went and, only with a baseline, what speculation saved."""

from collections.abc import Callable
from dataclasses import asdict
from typing import TYPE_CHECKING, Any

from pytest_specdec.analysis.logs.tally import Tally, Totals
from pytest_specdec.report.answer import Answer, Bar, Chart, NextStep, sentences
from pytest_specdec.report.tables.table import Table, table

if TYPE_CHECKING:
    from pytest_specdec.analysis.session.saving import Saving

_FOR_A_SPEEDUP = NextStep(
    "One log can't show what speculation saves. Add `--baseline OTHER`, a log without it, "
    "or `-- COMMAND` to measure that now."
)


def log_answer(tally: Tally, saving: "Saving | None") -> Answer:
    whole, findings = tally.whole, tally.findings()
    answer = _saving_words(saving) if saving else f"The log has {totals_words(whole)}."
    faults = [str(finding.headline) for finding in findings if finding.fails]
    facts = []
    if saving:
        facts += [("Log", f"{totals_words(whole)}."), ("Basis", _basis(tally, saving))]
    if whole.requests:
        facts.append(("Time", _time_words(whole)))
    return Answer(
        headline=sentences(*faults[:1], answer),
        figures=_parts(tally),
        charts=_by_depth(saving) if saving else [],
        facts=facts,
        findings={finding: finding.message for finding in findings},
        step=_next_step(whole, saving, bool(faults)),
    )


def _next_step(whole: Totals, saving: "Saving | None", has_faults: bool) -> NextStep:
    if has_faults:
        return NextStep(
            "With the server running, hunt for the cause.", "specdec check --running --health"
        )
    if not whole.drafted or (saving and saving.time_saved <= 0):
        return NextStep(
            "With the server running, look for a setting that pays.", "specdec tune --running"
        )
    if saving:
        return NextStep("With the server running, check its output.", "specdec check --running")
    return _FOR_A_SPEEDUP


def totals_words(totals: Totals) -> str:
    requests = f"{totals.requests:,} request{'s' * (totals.requests != 1)}"
    speed = f" at {totals.tok_per_s:,.1f} tok/s" if totals.tok_per_s else ""
    if totals.acceptance is None:
        return f"{requests}{speed}, with nothing drafted"
    return f"{requests}{speed}, with {totals.acceptance:.0%} of drafts accepted"


def log_json(tally: Tally, saving: "Saving | None") -> dict[str, Any]:
    def figures(totals: Totals) -> dict[str, Any]:
        shares = ("acceptance", "tok_per_s", "prefill_share")
        return asdict(totals) | {name: getattr(totals, name) for name in shares}

    return {
        **figures(tally.whole),
        "time_saved": saving and saving.time_saved,
        "time_saved_ci": saving and saving.time_saved_ci,
        "saving": saving and asdict(saving),
        "by_depth": [{"below": top, **figures(own)} for top, own in sorted(tally.by_depth.items())],
        "by_model": {name: figures(own) for name, own in tally.by_model.items()},
        "findings": [
            {"kind": own.kind, "message": own.message, "fails": own.fails}
            for own in tally.findings()
        ],
    }


def _saving_words(saving: "Saving") -> str:
    from pytest_specdec.report.answers.cells import time_words  # it takes a second to load

    return f"Speculation {time_words(saving)}."


def _basis(tally: Tally, saving: "Saving") -> str:
    text = "The log's times, against what the baseline takes for the same tokens."
    if saving.by_recording:
        text = "The log's counts at today's costs, since its times differ from today's."
    if saving.extrapolated:
        text += (
            f" The baseline got only {saving.depth_reached:,} tokens deep, of {saving.depth:,}, "
            "which widens the interval."
        )
    if len(records := tally.records) < tally.whole.requests:
        text += f" It is of {len(records):,} requests, at the log's two ends."
    if any(record.users > 1 for record in records):
        text += " Requests that overlapped count only where a log has no others."
    return f"{text} A log doesn't show whether the output is unharmed."


def _time_words(totals: Totals) -> str:
    return (
        f"{totals.prefill_share:.0%} prefill ({totals.read:,} tokens) and "
        f"{1 - totals.prefill_share:.0%} decoding ({totals.written:,} tokens), of "
        f"{totals.ms / 1000:,.1f} s. Speculation shortens only the decoding."
    )


def _parts(tally: Tally) -> Table | None:
    """By depth, or else by model, since the depths of several don't compare."""
    parts = {f"under {top // 1024}k": own for top, own in sorted(tally.by_depth.items())}
    if len(tally.by_model) > 1:
        parts = {name or "unnamed": own for name, own in tally.by_model.items()}
    columns: list[tuple[str, str, Callable[[str], Any]]] = [
        ("", "", str),
        ("requests", ",d", lambda name: parts[name].requests),
        ("tok/s", ",.1f", lambda name: parts[name].tok_per_s or None),
        ("acceptance", ".0%", lambda name: parts[name].acceptance),
    ]
    return table("figures", "", parts, columns) if len(parts) > 1 else None


def _by_depth(saving: "Saving") -> list[Chart]:
    bars = [
        Bar(
            f"at {part.depth:,} tokens",
            part.time_saved,
            part.time_saved_ci,
            "extrapolated" if part.extrapolated else "",
        )
        for part in saving.by_depth
    ]
    return [Chart(title="Time with speculation", bars=bars)] if len(bars) > 1 else []
