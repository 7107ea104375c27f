"""Write each cell into the folder's index: as asked, and as it ended."""

from dataclasses import replace
from functools import cached_property

from pytest_specdec.cache import digest, file_sha256
from pytest_specdec.campaigns import showing
from pytest_specdec.measure.arm import Arm
from pytest_specdec.records import Entry, Thresholds
from pytest_specdec.records.key import canonical
from pytest_specdec.store import Index, format1
from pytest_specdec.suite import Cell, Suite
from pytest_specdec.suite.campaigns import all_cells
from pytest_specdec.suite.loading import published_figures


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

    def conclude(self, entry: Entry, arm: Arm, *others: Arm) -> Entry:
        """`others` are arms besides its baseline whose records its figures rest on."""
        return self.save(concluded(entry, arm, *others))


def concluded(entry: Entry, arm: Arm, *others: Arm) -> Entry:
    launcher, runs = arm.launcher, [a.run for a in (arm, arm.reference, *others) if a]
    notes, kind = list(launcher.notes), launcher.kind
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
    ctx = launcher.overrides.get("ctx", entry.ctx)
    return replace(
        entry,
        run=arm.run.name,
        reason=arm.failure,
        state=("absent" if arm.absent else "failed") if arm.failure else "done",
        kind=kind.name if kind else None,
        ctx=ctx or next((launch.ctx for launch in arm.run.launches if launch.ctx), 0),
        notes=list(dict.fromkeys([*entry.notes, *notes])),
        findings=list(dict.fromkeys([*entry.findings, *launcher.findings])),
        suggestions=launcher.suggestions,
        evidence={run.name: run.line_counts for run in runs},
    )


def definitions(suite: Suite, cell: Cell) -> tuple[str, str]:
    """Digests that change when the suite's words for the cell do: ours, and the first release's."""
    paths = (suite.folder / name for name in cell.setup.prompts.sets)
    files = [file_sha256(path) for path in paths if path.is_file()]
    return digest([canonical(cell), files]), format1.cell_digest(cell, files)
