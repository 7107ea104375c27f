"""Audits wait here until the baseline's server is up and no timing is running."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass

from pytest_specdec.analysis.sample import paired
from pytest_specdec.errors import RequestError
from pytest_specdec.measure.arm import Arm
from pytest_specdec.measure.audit import Auditor, audit_without_server, calibrate
from pytest_specdec.measure.pool import Server
from pytest_specdec.measure.supervisor import Supervisor
from pytest_specdec.records import Audit, Record
from pytest_specdec.server.client import Client
from pytest_specdec.store import Store

_ALWAYS_RESYNCED = 24  # the first so many replies of a cell
_CALIBRATIONS = (2, 8)  # at the first divergences, and at the most


@dataclass(frozen=True)
class _Pending:
    arm: Arm
    reference: Arm
    record: Record
    base: Record


class AuditQueue:
    def __init__(
        self,
        store: Store,
        supervisor: Supervisor,
        prompt_ids: Callable[[str, Client], list[int]],
        resync_every: int,
    ) -> None:
        self._store, self._supervisor = store, supervisor
        self._prompt_ids, self._resync_every = prompt_ids, resync_every
        self._pending: list[_Pending] = []

    @property
    def references(self) -> list[Arm]:
        """Those that have audits waiting."""
        return list(dict.fromkeys(item.reference for item in self._pending))

    def add_unfinished(self, arms: Sequence[Arm]) -> None:
        """What an earlier run timed and didn't get to check."""
        for arm in arms:
            done = {(audit.block, audit.prompt) for audit in arm.run.audits if not audit.error}
            for record, base in paired(arm.run, arm.reference.run) if arm.reference else ():
                if (record.block, record.prompt) not in done:
                    self.add(arm, record, base)

    def add(self, arm: Arm, record: Record, base: Record) -> None:
        if arm.reference is None or arm.cell.setup.decoding.temperature > 0:
            return
        if audit := audit_without_server(record, base):
            self._store.add(arm.run, audit)
        else:
            self._pending.append(_Pending(arm, arm.reference, record, base))

    def work_off(self, reference: Arm) -> None:
        for item in [item for item in self._pending if item.reference is reference]:
            self._store.add(item.arm.run, self._audit(item))
        self._pending = [item for item in self._pending if item.reference is not reference]

    def _audit(self, item: _Pending) -> Audit:
        record, count = item.record, len(item.arm.run.audits)
        resync = count < _ALWAYS_RESYNCED or count % self._resync_every == 0

        def follow(server: Server) -> Audit:
            client = server.client
            ids, before = self._prompt_ids(record.prompt, client), client.untimed_tokens
            audit = Auditor(client, ids, record, item.base).audit(resync)
            audit.generated = client.untimed_tokens - before
            return audit

        try:
            audit = self._supervisor.attempt(item.reference, follow)
        except RequestError as error:
            total = len(record.tokens)
            return Audit(
                prompt=record.prompt, block=record.block, checked=0, total=total, error=str(error)
            )
        if any(divergence.margin is not None for divergence in audit.divergences):
            self._calibrate(item.reference, record.prompt, count)
            if not any(calibration.shifts for calibration in item.reference.run.calibrations):
                audit.error = "the target's own noise couldn't be measured"
        return audit

    def _calibrate(self, reference: Arm, prompt: str, audited: int) -> None:
        done = {
            calibration.prompt for calibration in reference.run.calibrations if calibration.shifts
        }
        if prompt in done or len(done) >= min(_CALIBRATIONS[0] + audited // 24, _CALIBRATIONS[1]):
            return
        with suppress(RequestError):  # the next divergence tries again
            calibration = self._supervisor.attempt(
                reference, lambda s: calibrate(s.client, prompt, self._prompt_ids(prompt, s.client))
            )
            self._store.add(reference.run, calibration)
