"""One sequence, as each of two servers went through it."""

from bisect import bisect_right
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import accumulate, chain, repeat

from pytest_specdec.analysis.faults.sequence import Exchange, Suspect, suspects
from pytest_specdec.measure.arm import Arm
from pytest_specdec.measure.sequence.moves import Step
from pytest_specdec.measure.sequence.player import Played

Moment = Sequence[Step]  # steps that are sent together


@dataclass
class Plays:
    """`arm` is under test. `other` is its baseline, or the same cell on the old build."""

    arm: Arm
    other: Arm
    moments: list[Moment] = field(default_factory=list)
    answers: dict[Arm, list[Played]] = field(default_factory=dict)  # in the order of playing

    @property
    def is_gate(self) -> bool:
        return self.arm.cell.id == self.other.cell.id

    @property
    def other_name(self) -> str:
        return "the old build" if self.is_gate else "the server without speculation"

    @property
    def steps(self) -> list[Step]:
        return list(chain(*self.moments))

    @property
    def exchanges(self) -> list[Exchange]:
        ours = self.answers.get(self.arm, ())
        theirs = chain(self.answers.get(self.other, ()), repeat(None))
        return [
            Exchange(
                what=step.what, ours=own, theirs=other, repeats=step.repeats, may_fail=step.may_fail
            )
            for step, own, other in zip(self.steps, ours, theirs, strict=False)
        ]

    def suspects(self) -> list[Suspect]:
        """Those that show in the counts, with no server to ask."""
        ours, theirs = self.arm.run.config, self.other.run.config
        return suspects(
            self.exchanges,
            self.other_name,
            other_drafts=self.is_gate,
            remembers=self.arm.remembers,
            always_drafts=not self.arm.may_draft_nothing,
            ours_led=next(iter(self.answers), None) is self.arm,
            same_settings=(ours.defaults, ours.chosen_words)
            == (theirs.defaults, theirs.chosen_words),
            has_other_users=not self.arm.launcher.command,
        )

    def up_to(self, suspect: Suspect) -> list[Moment]:
        ends = list(accumulate(map(len, self.moments)))
        return self.moments[: bisect_right(ends, suspect.at) + 1]
