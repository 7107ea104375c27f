"""Send the steps of a sequence to one server at a time."""

import uuid
from collections.abc import Sequence
from dataclasses import fields, replace
from functools import partial

from pytest_specdec.abilities import HangsUp
from pytest_specdec.analysis.faults.sequence import Trouble
from pytest_specdec.cache import digest
from pytest_specdec.errors import DisconnectedError, OverContextError, RequestError, ServerError
from pytest_specdec.measure.arm import Arm
from pytest_specdec.measure.at_once import at_once
from pytest_specdec.measure.pool import Server, ServerPool
from pytest_specdec.measure.progress import Progress
from pytest_specdec.measure.sequence.moves import Step
from pytest_specdec.measure.sequence.texts import IMAGE
from pytest_specdec.measure.supervisor import Supervisor
from pytest_specdec.records import Record, Reply, Usage

Played = Record | Trouble


class Player:
    def __init__(self, pool: ServerPool, progress: Progress) -> None:
        self.pool, self._progress, self._supervisor = pool, progress, Supervisor(pool)

    def server(self, arm: Arm, fresh: bool = False) -> Server:
        """Raises ServerError if it won't start."""
        if fresh or arm not in self.pool.running:
            self.pool.close()
            self._supervisor.launch = uuid.uuid4().hex[:12]
        if (server := self._supervisor.server(arm)) is None:
            raise ServerError(arm.failure)
        return server

    def send(self, arm: Arm, steps: Sequence[Step]) -> list[Played]:
        """At the same moment. A server that is gone or silent is stopped."""
        server = self.server(arm)
        self._progress.show(f"looking for faults: {steps[0].what}")
        with server.meter.measuring(set()):
            ask = partial(_ask, server, len(steps))
            answers = at_once(ask, steps) if steps[1:] else [ask(steps[0])]
        played: list[Played] = []
        for step, answer in zip(steps, answers, strict=True):
            if isinstance(answer, Reply):
                played.append(_record(step, answer, len(steps), server.meter.usage))
            else:
                played.append(self._trouble(arm, server, answer))
        return played

    def _trouble(self, arm: Arm, server: Server, error: Exception) -> Trouble:
        gone = server.why_gone(0.5 if isinstance(error, DisconnectedError) else 0)
        if not gone and isinstance(error, RequestError):
            return Trouble("error", str(error), isinstance(error, OverContextError))
        return Trouble(
            "crash" if gone else "hang", f"{gone or error}. Its log says: {self.pool.stop(arm)}"
        )


def _ask(server: Server, users: int, step: Step) -> Reply | Exception:
    endpoint, request = server.endpoint, replace(step.request, users=users)
    try:
        if request.cancelled and isinstance(endpoint, HangsUp):
            endpoint.abandon(request)
            return Reply.of_text("", 0, "limit", 0, 0)
        return endpoint.generate(request)
    except (RequestError, ServerError) as error:
        return error


def _record(step: Step, reply: Reply, users: int, usage: Usage) -> Record:
    asked = replace(step.request, slot=None, cached=False, idle_s=0)
    return Record(
        **{field.name: getattr(reply, field.name) for field in fields(Reply)},
        prompt=step.what,
        content=digest([repr(asked)]),
        conversation=step.conversation,
        media=step.request.chat is IMAGE,
        users=users,
        block="",
        launch="",
        usage=usage,
    )
