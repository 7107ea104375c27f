"""What every probe needs: one server at a time, a clock, and a place for findings."""

import time
import uuid
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import fields, replace
from typing import Literal, TypeVar

from pytest_specdec.abilities import Probed, Repeats
from pytest_specdec.analysis.output.lossless import judge
from pytest_specdec.engine import Request
from pytest_specdec.errors import DisconnectedError, RequestError, ServerError
from pytest_specdec.measure.arm import Arm
from pytest_specdec.measure.audit import Auditor, calibrate
from pytest_specdec.measure.health.stresses import PHRASE
from pytest_specdec.measure.pool import Server, ServerPool
from pytest_specdec.measure.progress import Progress
from pytest_specdec.measure.supervisor import Supervisor
from pytest_specdec.records import Audit, Calibration, Failure, Finding, Record, Reply
from pytest_specdec.registry import engine_module

Played = Record | str  # a reply, or what went wrong
_T = TypeVar("_T")


class Bench:
    def __init__(self, arm: Arm, pool: ServerPool, progress: Progress) -> None:
        self.arm, self.pool, self.progress = arm, pool, progress
        self.deadline = 0.0
        self.errors: list[tuple[str, str]] = []  # of the speculative server, with what was asked
        self._supervisor = Supervisor(pool)
        self._noise: Calibration | None = None  # the baseline's rounding

    @property
    def seconds_left(self) -> float:
        return self.deadline - time.monotonic()

    def server(self, arm: Arm) -> Server:
        if arm not in self.pool.running:
            self.pool.close()
            self._supervisor.launch = uuid.uuid4().hex[:12]
        if (server := self._supervisor.server(arm)) is None:
            raise ServerError(arm.failure)
        return server

    def endpoint(self, arm: Arm) -> Probed:
        endpoint = self.server(arm).endpoint
        assert isinstance(endpoint, Probed)
        return endpoint

    def play(self, arm: Arm, requests: Sequence[Request]) -> Played:
        """The last one's reply. A server that is gone or silent is stopped."""
        endpoint, meter = self.endpoint(arm), self.server(arm).meter
        try:
            with meter.measuring(set()):
                reply = _last_reply(endpoint, requests)
        except (RequestError, ServerError) as error:
            gone = endpoint.why_gone(0.5)
            if not (gone or isinstance(error, ServerError | DisconnectedError)):
                return str(error)
            what = f"{gone or error}, and its log says: {self.pool.stop(arm)}"
            cause: Literal["crash", "hang"] = "hang" if isinstance(error, ServerError) else "crash"
            self.pool.store.add(arm.run, Failure("", cause, what))
            return what
        own = {field.name: getattr(reply, field.name) for field in fields(Reply)}
        return Record(**own, prompt="", block="", launch=self._supervisor.launch, usage=meter.usage)

    def audit(self, ids: list[int], reply: Record, other: Record) -> Audit | None:
        """Of two replies that differ. None if the baseline fails."""
        k = self.arm.k
        return self._on_baseline(lambda base: Auditor(base, ids, reply, other, k).audit(0))

    def is_lossy(self, name: str, audit: Audit | None) -> bool:
        """Whether it shows more than rounding. If that can't be told, the probe is named."""
        self._noise = self._noise or self._on_baseline(
            lambda baseline: calibrate(baseline, name, baseline.encode(PHRASE), cached=False)
        )
        verdict = judge([audit], [self._noise], 1).verdict if audit and self._noise else "unknown"
        if verdict == "unknown":
            self.unprobed(f"For {name}, two replies differ, and the baseline couldn't say why.")
        return verdict == "lossy"

    def _on_baseline(self, action: Callable[[Probed], _T]) -> _T | None:
        """None if it fails, which is no fault of the speculation. That server is then stopped."""
        endpoint = self.endpoint(self.arm.baseline)
        try:
            return action(endpoint)
        except (RequestError, ServerError):
            self.pool.stop(self.arm.baseline)
            return None

    def has_found(self, kind: str) -> bool:
        return any(finding.kind == kind for finding in self.arm.run.findings)

    def report(self, finding: Finding, requests: Sequence[Request] = ()) -> None:
        """With a script that sends `requests`, where the engine can write one."""
        run, store = self.arm.run, self.pool.store
        if requests and isinstance(engine := engine_module(run.config.engine), Repeats):
            name = store.path_beside(run.name, f"{finding.kind}.sh")
            store.files.write(name, engine.script_of(run.config, requests, str(finding)).encode())
            finding = replace(finding, script=name)
        store.add(run, finding)

    def unprobed(self, text: str, needs_time: bool = False) -> None:
        self.report(Finding("unprobed", text, needs_time=needs_time))


def _last_reply(endpoint: Probed, requests: Sequence[Request]) -> Reply:
    *before, last = requests
    with ThreadPoolExecutor() as users:
        beside = []
        for request in before:
            if request.alongside:
                beside.append(users.submit(endpoint.generate, request))
            elif request.cancelled:
                endpoint.abandon(request)
            else:
                endpoint.generate(request)
        reply = endpoint.generate(last)
        for future in beside:
            future.result()
    return reply
