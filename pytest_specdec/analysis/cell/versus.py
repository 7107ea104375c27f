"""One cell against another that ran beside it on the same requests."""

from collections.abc import Sequence
from dataclasses import dataclass

from pytest_specdec.analysis.basis.comparison import Comparison, TimeSaved
from pytest_specdec.analysis.basis.sample import Sample
from pytest_specdec.analysis.output.lossless import Losslessness
from pytest_specdec.analysis.session.saving import session_saving
from pytest_specdec.records import Entry, Run
from pytest_specdec.records.pairs import Pair, paired


@dataclass(frozen=True, kw_only=True)
class Versus(TimeSaved):
    of: str  # the other cell
    output: str
    reason: str


def saved_against(entry: Entry, run: Run, other: Run) -> TimeSaved | None:
    """The time that `run` saves against any run that was timed beside it."""
    if entry.traffic:
        return session_saving(entry.traffic, run, other)
    sample = Sample.of([pair for pair in paired(run, other) if pair[0].variant == "real"])
    return Comparison(sample).wall_speedup.saved if len(sample) else None


def unless_read_differently(output: Losslessness, pairs: Sequence[Pair]) -> Losslessness:
    """One server can't judge the tokens of another that has its own tokenizer or template."""
    asked = [pair for pair in pairs if pair[0].variant == "real"]
    if output.verdict == "identical" or all(ours.depth == theirs.depth for ours, theirs in asked):
        return output
    differing = sum(ours.text != theirs.text for ours, theirs in asked)
    return Losslessness(
        verdict="unknown",
        reason=(
            f"{differing} of {len(asked)} replies differ as text. The two read a request as "
            "different tokens, so their tokenizers or chat templates differ"
        ),
    )
