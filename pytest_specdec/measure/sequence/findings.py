"""What a sequence showed and what it left untried, in the user's words."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from pytest_specdec.abilities import Repeats
from pytest_specdec.analysis.faults.sequence import Suspect
from pytest_specdec.errors import remedy
from pytest_specdec.measure.arm import Arm
from pytest_specdec.measure.sequence.plays import Batch, Transcript
from pytest_specdec.records import Failure, Finding
from pytest_specdec.registry import engine_module
from pytest_specdec.store import Store


def finding_of(
    suspect: Suspect, moments: Sequence[Batch], plays: Transcript, seed: int, is_confirmed: bool
) -> Finding:
    """`moments` are the fewest that are known to show it, and `plays` those that first did."""
    *before, last = (steps[0].what for steps in moments)
    headline = f"For {last}, {suspect.text}."
    parts = [headline, _what_it_takes(before) if is_confirmed else None, _cause(suspect, plays)]
    text = " ".join([*filter(None, parts), f"The seed was {seed}."])
    if not (is_confirmed or suspect.is_certain):
        text += " There was no time to see whether that repeats."
        return Finding("unconfirmed", text, needs_time=True)
    # Against a baseline, a lost cache is a cost of speculation, which the time saved has.
    fails = plays.is_gate or suspect.kind != "cache-lost"
    return Finding(suspect.kind, text, fails, headline)


def with_script(finding: Finding, moments: Sequence[Batch], arm: Arm, store: Store) -> Finding:
    """Writes the script that shows it again, where the engine has such scripts."""
    if not isinstance(engine := engine_module(arm.run.config.engine), Repeats):
        return finding
    sent = [
        replace(step.request, alongside=step is not steps[-1])
        for steps in moments
        for step in steps
    ]
    path = store.path_beside(arm.run.name, f"{finding.kind}.sh")
    store.files.write(path, engine.script_of(arm.run.config, sent, finding.message).encode())
    return replace(finding, script=path)


def _what_it_takes(before: Sequence[str]) -> str:
    if not before:
        return "It shows on a fresh server."
    past = ", then ".join(before) if len(before) < 4 else f"{len(before)} other requests"
    return f"It shows after {past}."


def _cause(suspect: Suspect, plays: Transcript) -> str | None:
    """An error may be the first sign of a crash, whose log says more."""
    failures = [own for own in plays.answers[plays.arm] if isinstance(own, Failure)]
    fatal = next((own for own in failures if own.is_breakdown), suspect.failure)
    return f"The cause: {fatal.message.rstrip('.')}." if fatal and suspect.failure else None


def breakdowns_of_the_other(plays: Transcript) -> Iterator[Finding]:
    for own in plays.exchanges:
        if isinstance(own.theirs, Failure) and own.theirs.is_breakdown:
            headline = f"For {own.what}, {plays.other_name} broke down."
            yield Finding("errors", f"{headline} {own.theirs.message}", not plays.is_gate, headline)


def gaps(arm: Arm, skipped: Sequence[str]) -> Iterator[Finding]:
    if skipped:
        advice = f"Raise it{remedy(', or lower --depth')}."
        text = f"The budget didn't cover {', '.join(skipped)}. {advice}"
        yield Finding("unprobed", text, needs_time=True)
    launch = arm.run.launches[-1]
    features = [
        *arm.launcher.remarks.holds_state,
        *(m for m in launch.media if m != "vision"),
    ]
    if features:
        yield Finding(
            "unprobed", f"No probe covers {', '.join(features)}, which the command turns on."
        )
    if not arm.launcher.command:
        text = "A running server gets no image, sleep, hang-up or full context. Give its command."
        yield Finding("unprobed", text)
