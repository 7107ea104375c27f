"""Write each cell into the folder's index: as asked, and as it ended."""

from dataclasses import replace
from functools import cached_property

from pytest_specdec.cache import file_sha256
from pytest_specdec.campaigns import showing
from pytest_specdec.measure.arm import Arm
from pytest_specdec.records import Entry, Rival, Thresholds
from pytest_specdec.records.index import EDITION
from pytest_specdec.store import Index
from pytest_specdec.store.migration import cell_digests
from pytest_specdec.suite import Cell, Suite
from pytest_specdec.suite.files import published_figures
from pytest_specdec.suite.grid import all_cells


class Entries:
    def __init__(self, suite: Suite, index: Index, session: str) -> None:
        self._suite, self._index, self._session = suite, index, session
        self._published = published_figures(suite)

    @cached_property
    def _order(self) -> dict[tuple[str, str], int]:
        return {(cell.campaign, cell.id): at for at, cell in enumerate(all_cells(self._suite))}

    def of(self, cell: Cell) -> Entry:
        return Entry(
            **vars(cell.axes),
            id=cell.id,
            campaign=cell.campaign,
            suite=self._suite.name,
            order=self._order.get((cell.campaign, cell.id), len(self._order)),
            definition=definitions(self._suite, cell)[0],
            session=self._session,
            edition=EDITION,
            baseline_id=cell.baseline.id,
            kind=cell.speculation.kind.name if cell.speculation else None,
            ctx=cell.setup.decoding.ctx,
            thresholds=Thresholds(
                min_speedup=cell.min_speedup,
                min_alpha=cell.min_alpha,
                max_alpha_be=cell.max_alpha_be,
            ),
            published=self._published.get((cell.campaign, cell.id), {}),
            notes=[self._suite.note] if self._suite.note else [],
        )

    def save(self, entry: Entry) -> Entry:
        self._index.save(entry)
        return entry

    def conclude(self, entry: Entry, arm: Arm) -> Entry:
        return self.save(concluded(entry, arm))


def concluded(entry: Entry, arm: Arm) -> Entry:
    launcher, source, versus = arm.launcher, arm.replayed_from, arm.versus
    rests_on = [arm, arm.reference, versus, source, source.baseline if source else None]
    notes, kind = list(launcher.remarks.notes), launcher.kind
    if (
        arm.remembers
        and kind
        and entry.campaign in showing("overview")
        and len({r.launch for r in arm.run.records}) > 1
    ):
        notes.append(
            f"{kind.name} learns from earlier requests, and a restart made it forget. For one "
            "unbroken pass, measure afresh."
        )
    ctx = launcher.description.overrides.get("ctx", entry.ctx)
    return replace(
        entry,
        run=arm.run.name,
        reason=arm.failure,
        state=("absent" if arm.absent else "failed") if arm.failure else "done",
        kind=kind.name if kind else None,
        ctx=ctx or next((launch.ctx for launch in arm.run.launches if launch.ctx), 0),
        notes=list(dict.fromkeys([*entry.notes, *notes])),
        findings=list(dict.fromkeys([*entry.findings, *launcher.remarks.findings])),
        coverage=arm.run.coverages[-1] if arm.run.coverages else None,
        turns_on=launcher.remarks.holds_state,
        suggestions=launcher.remarks.suggestions,
        replayed_from=source.run.name if source else None,
        versus=Rival(versus.cell.id, versus.run.name) if versus else None,
        evidence={own.run.name: own.run.line_counts for own in rests_on if own},
    )


def definitions(suite: Suite, cell: Cell) -> tuple[str, ...]:
    """Digests that change when the suite's words for the cell do. The first is the one to store."""
    paths = (suite.folder / name for name in cell.setup.prompts.sets)
    files = [file_sha256(path) for path in paths if path.is_file()]
    return cell_digests(cell, files)
