"""Send one block of prompts through one server."""

import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import fields, replace

from pytest_specdec.errors import OverContextError, RequestError
from pytest_specdec.measure.arm import Arm
from pytest_specdec.measure.pool import Server
from pytest_specdec.measure.supervisor import Supervisor
from pytest_specdec.measure.tokenizing import Tokenizer
from pytest_specdec.prompts.prompt import Prompt
from pytest_specdec.records import Failure, Record, Reply


class Timer:
    def __init__(self, supervisor: Supervisor, tokenizer: Tokenizer) -> None:
        self._supervisor, self._tokenizer = supervisor, tokenizer

    def time(self, arm: Arm, prompts: Sequence[Prompt], block: str) -> list[Record | Failure]:
        """One prompt, or several at the cell's concurrency. Empty if the arm has failed."""
        try:
            outcomes = self._supervisor.attempt(arm, lambda s: self._send(arm, s, prompts, block))
        except RequestError as error:
            return [] if arm.failure else [_failure(prompt, error) for prompt in prompts]
        for prompt, record in zip(prompts, outcomes, strict=True):
            if isinstance(record, Record) and record.lost_ids:
                self._recover_ids(arm, prompt, record)
        return outcomes

    def _send(
        self, arm: Arm, server: Server, prompts: Sequence[Prompt], block: str
    ) -> list[Record | Failure]:
        setup, client = arm.cell.setup, server.client
        ids = {prompt.id: self._tokenizer.ids(prompt, client) for prompt in prompts}
        origin = time.perf_counter()

        def ask(prompt: Prompt) -> Record | Failure:
            started_ms = 1000 * (time.perf_counter() - origin)
            try:
                reply = client.generate(ids[prompt.id], setup.decoding, server.k_limit)
            except OverContextError as error:
                return _failure(prompt, error)
            return Record(
                **{field.name: getattr(reply, field.name) for field in fields(Reply)},
                prompt=prompt.id,
                content=prompt.content,
                domain=prompt.domain,
                stratum=prompt.stratum,
                variant=prompt.variant,
                block=block,
                launch=self._supervisor.launch,
                started_ms=round(started_ms, 3),
            )

        siblings = {other.process.pid for other in self._supervisor.pool.running.values()}
        with server.meter.measuring(siblings):
            if len(prompts) == 1:
                outcomes = [ask(prompts[0])]
            else:
                users = ThreadPoolExecutor(setup.concurrency or 1)
                try:
                    outcomes = list(users.map(ask, prompts))
                finally:
                    users.shutdown(wait=False, cancel_futures=True)
        records, usage = [o for o in outcomes if isinstance(o, Record)], server.meter.usage
        for record in records:
            record.usage = replace(usage, energy_j=usage.energy_j and usage.energy_j / len(records))
        return outcomes

    def _recover_ids(self, arm: Arm, prompt: Prompt, record: Record) -> None:
        decoding = arm.cell.setup.decoding
        if decoding.temperature > 0:
            return

        def repeat(server: Server) -> None:
            server.client.recover_ids(self._tokenizer.ids(prompt, server.client), record, decoding)

        try:
            self._supervisor.attempt(arm, repeat)
        except RequestError:
            return  # its timing stands, and its audit will say that the ids are missing


def _failure(prompt: Prompt, error: RequestError) -> Failure:
    over = isinstance(error, OverContextError)
    return Failure(prompt.id, "over_context" if over else "error", str(error))
