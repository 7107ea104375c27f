"""Send one block of prompts through one server, or through all at once."""

import logging
import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import fields, replace
from functools import partial

from pytest_specdec.abilities import Tokenizes
from pytest_specdec.cache import digest
from pytest_specdec.engine import Request
from pytest_specdec.errors import (
    RefusedError,
    RequestError,
    ServerError,
)
from pytest_specdec.machine import cpu_clock
from pytest_specdec.measure.arm import Arm
from pytest_specdec.measure.concurrency import BEHIND, as_a_wave, at_once
from pytest_specdec.measure.one_core import ServerFailedError, replies_at_once
from pytest_specdec.measure.requests import Requests
from pytest_specdec.measure.servers import Server, ServerPool, as_failure
from pytest_specdec.prompts.prompt import Prompt
from pytest_specdec.records import Failure, Record, Reply, Usage

_SHOWN_REPLIES = 12  # of a run, which a report can colour token by token
_LARGE_WAVE, _AUDITED_OF_LARGE = 8, 2  # replies are followed one at a time, which is slow
_log = logging.getLogger(__name__)


class Timer:
    def __init__(self, pool: ServerPool) -> None:
        self._pool = pool

    def time(
        self, arm: Arm, requests: Requests, prompts: Sequence[Prompt], block: str
    ) -> list[Record | Failure]:
        """One prompt, or several at once. Empty if the arm has failed."""
        send = partial(self._send, arm, requests, prompts, block)
        try:
            outcomes = self._pool.attempt(arm, send, prompts[0].id)
        except RequestError as error:
            return (
                []
                if arm.failure
                else [as_failure(prompt.id, error, prompt.origin) for prompt in prompts]
            )
        return [
            self._with_every_id(arm, requests, prompt, own) if isinstance(own, Record) else own
            for prompt, own in zip(prompts, outcomes, strict=True)
        ]

    def time_on_one_core(
        self, arms: Sequence[Arm], requests: Requests, prompt: Prompt, block: str
    ) -> dict[Arm, Record]:
        """Empty after any trouble, so that `time` can try each server by itself."""
        pool, ready = self._pool, list[Request]()
        if not all(map(self._pool.server, arms)):
            return {}
        servers = [pool.running[arm] for arm in arms]
        try:
            for server in servers:
                server.pause(False)
                cpu_clock.pin(server.on_the_cpu, arms[0].device.cpus[-1])
                ready.append(_ready(server, requests, prompt))
            is_first = not any(record.one_core for arm in arms for record in arm.run.records)
            replies = replies_at_once(servers, ready, checks_fit=is_first)
            replies = at_once(_with_every_id_from_cache, arms, servers, ready, replies)
        except ServerFailedError as trouble:
            arm = arms[servers.index(trouble.server)]
            if not self._pool.recover(arm, trouble.server, trouble.error, prompt.id):
                pool.store.add(arm.run, Failure(prompt.id, "retried", str(trouble.error)))
            return {}
        except (RequestError, ServerError) as error:
            _log.info("on one core, prompt %r: %s", prompt.id, error)
            return {}
        for arm, server in zip(arms, servers, strict=True):
            self._keep_remarks(arm, requests, prompt, server)
        return {
            arm: replace(
                self._record(arm, prompt, reply, block),
                one_core=True,
                usage=Usage(ram_mib=server.meter.ram_mib()),
            )
            for arm, server, reply in zip(arms, servers, replies, strict=True)
        }

    def _record(self, arm: Arm, prompt: Prompt, reply: Reply, block: str) -> Record:
        told = arm.cell.id, prompt.id, reply.token_count, reply.wall_ms
        _log.info("request to %s: prompt %r, %d tokens in %.0f ms", *told)
        if len(arm.run.records) >= _SHOWN_REPLIES and not prompt.greedy:
            reply = replace(reply, token_ends=[])
        return Record(
            **{field.name: getattr(reply, field.name) for field in fields(Reply)},
            prompt=prompt.id,
            origin=prompt.origin,
            follows_our_reply=prompt.follows is not None,
            content=digest([prompt.content, prompt.limit]) if prompt.limit else prompt.content,
            conversation=prompt.conversation,
            domain=prompt.domain,
            stratum=prompt.stratum,
            variant=prompt.variant,
            media=prompt.has_media,
            block=block,
            launch=self._pool.launch,
        )

    def _send(
        self, arm: Arm, requests: Requests, prompts: Sequence[Prompt], block: str, server: Server
    ) -> list[Record | Failure]:
        ready = {prompt.id: _ready(server, requests, prompt) for prompt in prompts}
        origin, users = time.perf_counter(), arm.cell.setup.concurrency or len(prompts)
        is_large_wave = prompts[0].variant == "users" and len(prompts) > _LARGE_WAVE
        unaudited = {own.id for own in prompts[_AUDITED_OF_LARGE:]} if is_large_wave else set()

        def ask(prompt: Prompt) -> Record | Failure:
            started_ms = round(1000 * (time.perf_counter() - origin), 3)
            try:
                reply = server.endpoint.generate(replace(ready[prompt.id], users=len(prompts)))
            except RefusedError as error:
                return as_failure(prompt.id, error, prompt.origin)
            record = self._record(arm, prompt, reply, block)
            audited = prompt.id not in unaudited
            return replace(record, users=users, started_ms=started_ms, audited=audited)

        running = self._pool.running.values()
        with server.meter.measuring({pid for other in running for pid in other.meter.pids}):
            if len(prompts) == 1:
                outcomes = [ask(prompts[0])]
            else:
                outcomes, fell_behind = as_a_wave(ask, prompts, users)
                if fell_behind and BEHIND not in arm.run.findings:
                    self._pool.store.add(arm.run, BEHIND)
        self._keep_remarks(arm, requests, prompts[0], server)
        usage, timed = server.meter.usage, sum(isinstance(own, Record) for own in outcomes)
        usage = replace(usage, energy_j=usage.energy_j and usage.energy_j / max(1, timed))
        return [replace(own, usage=usage) if isinstance(own, Record) else own for own in outcomes]

    def _keep_remarks(self, arm: Arm, requests: Requests, prompt: Prompt, server: Server) -> None:
        if arm.baseline is arm and not prompt.greedy:
            for finding in requests.remarks(prompt, server.endpoint):
                if finding not in arm.run.findings:
                    self._pool.store.add(arm.run, finding)

    def _with_every_id(
        self, arm: Arm, requests: Requests, prompt: Prompt, record: Record
    ) -> Record:
        def repeat(server: Server) -> Record:
            assert isinstance(server.endpoint, Tokenizes)
            return server.endpoint.with_every_id(requests.of(prompt, server.endpoint), record)

        if record.lost_ids and not arm.remembers:
            with suppress(RequestError):  # its audit will then say that the ids are missing
                return self._pool.attempt(arm, repeat)
        return record


def _with_every_id_from_cache(arm: Arm, server: Server, request: Request, reply: Reply) -> Reply:
    """The timed reply came from the cache, and another way could round differently."""
    if reply.lost_ids and not arm.remembers and isinstance(server.endpoint, Tokenizes):
        return server.endpoint.with_every_id(replace(request, cached=True), reply)
    return reply


def _ready(server: Server, requests: Requests, prompt: Prompt) -> Request:
    request = requests.of(prompt, server.endpoint)
    if request.cached and prompt.conversation not in server.conversations:
        _catch_up(server, requests, prompt)
    return request


def _catch_up(server: Server, requests: Requests, prompt: Prompt) -> None:
    """A server that joins a conversation late first caches what the user's would have."""
    server.conversations.add(prompt.conversation)
    if prompt.previous:
        with suppress(RefusedError):
            earlier = requests.of(prompt.previous, server.endpoint)
            server.endpoint.generate(replace(earlier, max_tokens=1))
