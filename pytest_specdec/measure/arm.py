"""One server configuration, and the run that its records go to."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from pytest_specdec.analysis.basis.sample import Sample
from pytest_specdec.analysis.faults.findings import may_draft_nothing
from pytest_specdec.analysis.speed.replay import replayed_counts
from pytest_specdec.campaigns import VERSUS
from pytest_specdec.engine import Launcher
from pytest_specdec.machine.device import Device
from pytest_specdec.records import Run, StoredReply
from pytest_specdec.records.index import grouped
from pytest_specdec.records.pairs import (
    Pair,
    lost_prompts,
    lost_too_many,
    on_one_clock,
    paired,
    usable,
)
from pytest_specdec.suite import Cell
from pytest_specdec.suite.cells import Speculation

_PROMPTS_TO_PROVE_DRAFTING = 12


@dataclass(eq=False, kw_only=True)
class Arm:
    cell: Cell
    launcher: Launcher
    run: Run
    order: list[str]  # every prompt id
    # Whose replies these are audited against: a cell's baseline, or the old build's baseline.
    reference: "Arm | None" = None
    stored_replies: dict[str, StoredReply] = field(default_factory=dict)  # in place of an old build
    versus: "Arm | None" = None  # the same cell at the first value of `vary`
    replayed_from: "Arm | None" = None
    failure: str | None = None
    absent: bool = False
    restarts: int = 0
    earlier_failures: int = field(init=False, default=0)

    def __post_init__(self) -> None:
        # A run that failed for the requests that it lost gets another go at them.
        lost = lost_prompts(self.run, pairs := self.pairs())
        if lost_too_many(len(lost), len(lost) + len(pairs)):
            self.earlier_failures = len(self.run.failures)

    @property
    def baseline(self) -> "Arm":
        return self.reference if self.reference and not self.cell.is_baseline else self

    @property
    def compared_with(self) -> list["Arm"]:
        return [other for other in (self.baseline, self.versus) if other and other is not self]

    @property
    def device(self) -> Device:
        return self.launcher.placement.device

    @property
    def load_s(self) -> float:
        return self.run.launches[-1].load_s if self.run.launches else 0

    @property
    def k(self) -> int:
        return self.launcher.k_limit or 0

    @property
    def family(self) -> Speculation | None:
        return self.cell.speculation and replace(self.cell.speculation, k=0)

    @property
    def remembers(self) -> bool:
        return bool(self.launcher.kind and self.launcher.kind.remembers)

    def pairs(self) -> list[Pair]:
        return paired(self.run, self.baseline.run)

    def sample(self) -> Sample:
        return Sample.of(on_one_clock([pair for pair in self.pairs() if pair[0].variant == "real"]))

    def counts_at(self, k: int) -> Sample:
        return replayed_counts(usable(self.pairs()), k)

    def lacking(self) -> list[str]:
        if self.failure or self.will_fail:
            return []
        done = {record.prompt for record, _ in self.pairs()}
        if self.versus and not self.versus.failure:
            answered = {record.prompt for record, _ in paired(self.run, self.versus.run)}
            done &= answered | {failure.prompt for failure in self.versus.run.failures}
        done |= {failure.prompt for failure in self.run.failures[self.earlier_failures :]}
        done |= {own.prompt for own in self.run.failures if own.cause == "over_context"}
        return [prompt for prompt in self.order if prompt not in done]

    @property
    def may_draft_nothing(self) -> bool:
        kind, spec = self.launcher.kind, self.cell.speculation
        if not (kind and spec):
            return True
        return may_draft_nothing(kind.name, self.cell.axes.p_min, self.run.config)

    @property
    def never_drafts(self) -> bool:
        """So far, though it should."""
        may_have = any(record.draft_n or record.uncounted for record in self.run.records)
        return not (self.may_draft_nothing or may_have)

    @property
    def will_fail(self) -> bool:
        """No use in going on: the analysis will fail it."""
        timed = sum(not record.is_sentinel for record in self.run.records)
        told = any(finding.fails for launch in self.run.launches for finding in launch.findings)
        is_plain = self.baseline.cell.is_baseline and self.cell.campaign != VERSUS
        base = self.baseline.run.records if is_plain else []
        enough = timed >= (1 if told else _PROMPTS_TO_PROVE_DRAFTING)
        silent = told and not any(record.draft_n for record in self.run.records)
        return enough and (silent or self.never_drafts or any(record.draft_n for record in base))


def by_cell(arms: Sequence[Arm]) -> list[list[Arm]]:
    return list(grouped(arms, lambda arm: arm.cell.id).values())


def on_both_builds(arms: Sequence[Arm]) -> list[list[Arm]]:
    """Each cell's arms, where a gate has it on two builds. Otherwise nothing."""
    cells = by_cell(arms)
    return cells if len(cells) < len(arms) else []
