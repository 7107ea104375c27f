"""Interleave a baseline and its cells, so that the machine's drift hits all alike."""

import math
import time
import uuid
from collections.abc import Mapping, Sequence, Set

from pytest_specdec.measure.arm import Arm
from pytest_specdec.measure.audit_queue import AuditQueue
from pytest_specdec.measure.pool import ServerPool
from pytest_specdec.measure.progress import Progress
from pytest_specdec.measure.requests import Requests
from pytest_specdec.measure.supervisor import CrowdedError, Supervisor
from pytest_specdec.measure.timing import Timer
from pytest_specdec.prompts.prompt import Prompt
from pytest_specdec.records import Failure, Record
from pytest_specdec.suite.schema import Measure

_USABLE_MEMORY = 0.9
_LOADING_SHARE = 0.1
_Outcomes = dict[Arm, dict[str, Record | Failure]]


class Group:
    def __init__(
        self,
        arms: Sequence[Arm],
        prompts: Sequence[Prompt],
        settings: Measure,
        pool: ServerPool,
        progress: Progress,
    ) -> None:
        self.arms, self.prompts = list(arms), list(prompts)
        self.progress = progress
        self._store, self._settings = pool.store, settings
        self._by_id = {prompt.id: prompt for prompt in prompts}
        setup = arms[0].cell.setup
        self.block_size = setup.block_size
        self._supervisor = Supervisor(pool)
        self._requests = Requests(setup, self._baseline_reply)
        self._timer = Timer(self._supervisor, self._requests)
        self._audits = AuditQueue(
            self._supervisor,
            lambda name, endpoint: self._requests.ids(self._by_id[name], endpoint),
            settings.resync_every,
        )
        self._together: bool | None = None
        self._turn = 0

    @property
    def cells(self) -> list[Arm]:
        return [arm for arm in self.arms if not arm.cell.is_baseline]

    @property
    def together(self) -> bool:
        """Whether the servers stay loaded side by side. When free memory is unknown they don't."""
        if self._together is None:
            mode = self._settings.servers
            self._together = self._all_fit() if mode == "auto" else mode == "together"
        return self._together

    def _all_fit(self) -> bool:
        free, needs = self.arms[0].launcher.free_memory(), [a.launcher.memory for a in self.arms]
        known = [need for need in needs if need]
        if free is None or len(known) < len(needs):
            return False
        on_device, on_host = sum(need.device for need in known), sum(need.host for need in known)
        return on_device <= _USABLE_MEMORY * free.device and on_host <= _USABLE_MEMORY * free.host

    def cheap_launch_size(self) -> int:
        """When swapping: enough prompts to keep loading under a tenth of the time."""
        loading = sum(arm.run.launches[-1].load_s for arm in self.arms if arm.run.launches)
        recent = [arm.run.records[-12:] for arm in self.arms if arm.run.records]
        per_prompt = sum(
            sum(r.prompt_ms + r.predicted_ms for r in own) / len(own) for own in recent
        )
        if self.together or not per_prompt:
            return 0
        return math.ceil(1000 * loading * (1 / _LOADING_SHARE - 1) / per_prompt)

    def sent_ids(self, content: str) -> list[int]:
        return self._requests.known(content)

    def finish_audits(self) -> None:
        self._audits.add_unfinished(self.arms)
        try:
            self._audit_each_alone()
        finally:
            self._supervisor.pool.close()

    def launch(
        self, prompts: Sequence[Prompt], work: Mapping[Arm, Set[str]], seconds: float = math.inf
    ) -> int:
        """Start the arms afresh and run their share of `prompts`, each beside its baseline.

        Stops early so as to take about `seconds`. Returns how many of `prompts` it got through.
        """
        work = dict(work)
        for arm, own in list(work.items()):
            work[arm.baseline] = work.get(arm.baseline, set()) | own
        arms = [arm for arm in self.arms if work.get(arm)]
        size = self.block_size
        blocks = [prompts[start : start + size] for start in range(0, len(prompts), size)]
        self._by_id |= {prompt.id: prompt for prompt in prompts}
        self._supervisor.launch = uuid.uuid4().hex[:12]
        started = time.monotonic()
        try:
            if self.together and self._start_all(arms):
                done = self._side_by_side(arms, blocks, work, started + seconds)
            else:
                done = self._one_at_a_time(arms, blocks, work, seconds)
        finally:
            self._supervisor.pool.close()
        for arm in self.cells:
            if arm.baseline.failure and not arm.failure and arm.lacking():
                arm.failure = f"its baseline can't run: {arm.baseline.failure}"
                arm.absent = arm.baseline.absent
        return min(len(prompts), done * size)

    def _start_all(self, arms: list[Arm]) -> bool:
        try:
            for arm in arms:
                if not arm.baseline.failure:
                    self._supervisor.server(arm, may_be_crowded=self._settings.servers == "auto")
        except CrowdedError:
            self._supervisor.pool.close()
            self._together = False
        return self.together

    def _side_by_side(
        self,
        arms: list[Arm],
        blocks: list[Sequence[Prompt]],
        work: Mapping[Arm, Set[str]],
        deadline: float,
    ) -> int:
        if not self._turn:
            self.progress.resume()  # or the first estimate would charge each request for loading
        for index, block in enumerate(blocks):
            began = time.monotonic()
            outcomes = {arm: self._time(arm, block, index, work) for arm in self._rotated(arms)}
            self._settle(outcomes)
            for reference in self._audits.references:
                self._audits.work_off(reference)
            if 2 * time.monotonic() - began > deadline:
                return index + 1
        return len(blocks)

    def _one_at_a_time(
        self,
        arms: list[Arm],
        blocks: list[Sequence[Prompt]],
        work: Mapping[Arm, Set[str]],
        seconds: float,
    ) -> int:
        order = self._rotated(arms)
        first_time = not self.arms[0].run.launches
        if first_time or any(prompt.follows for block in blocks for prompt in block):
            order.sort(key=lambda arm: not arm.cell.is_baseline)
        outcomes: _Outcomes = {arm: {} for arm in arms}
        for arm in order:
            self._supervisor.pool.close()
            sets_the_pace = not any(outcomes.values())
            deadline = time.monotonic() + seconds / len(arms)
            for index, block in enumerate(blocks):
                outcomes[arm] |= self._time(arm, block, index, work)
                if sets_the_pace and outcomes[arm] and time.monotonic() > deadline:
                    blocks = blocks[: index + 1]
                    break
        self._settle(outcomes)
        self._audit_each_alone()
        return len(blocks)

    def _audit_each_alone(self) -> None:
        pool = self._supervisor.pool
        for reference in self._audits.references:
            if reference not in pool.running:
                pool.close()
            self._audits.work_off(reference)

    def _rotated(self, arms: list[Arm]) -> list[Arm]:
        """Each in turn goes first, and every other turn runs backwards, so that drift cancels."""
        shift, backwards = divmod(self._turn, 2)
        self._turn += 1
        rotated = arms[shift % len(arms) :] + arms[: shift % len(arms)]
        return rotated[::-1] if backwards else rotated

    def _time(
        self, arm: Arm, block: Sequence[Prompt], index: int, work: Mapping[Arm, Set[str]]
    ) -> dict[str, Record | Failure]:
        prompts = [prompt for prompt in block if prompt.id in work[arm]]
        if not prompts or arm.failure or arm.baseline.failure:
            return {}
        outcomes = self._timer.time(arm, prompts, f"{self._supervisor.launch}-{index}")
        for outcome in outcomes:
            self._store.add(arm.run, outcome)
        self.progress.advance(arm.cell.id, len(prompts))
        return {outcome.prompt: outcome for outcome in outcomes}

    def _settle(self, outcomes: _Outcomes) -> None:
        for arm, own in outcomes.items():
            theirs = outcomes.get(arm.reference, {}) if arm.reference else {}
            for prompt, record in own.items():
                base = theirs.get(prompt)
                if isinstance(record, Record) and record.content in arm.stored_replies:
                    self._audits.add_stored(arm, record)
                elif isinstance(record, Record) and isinstance(base, Record):
                    self._audits.add(arm, record, base)
                elif (
                    isinstance(record, Record) and isinstance(base, Failure) and arm.baseline != arm
                ):
                    self._store.add(arm.run, Failure(prompt, "baseline_error", base.message))

    def _baseline_reply(self, prompt: str) -> str | None:
        baselines = (arm for arm in self.arms if arm.cell.is_baseline)
        replies = (r.text for arm in baselines for r in arm.run.records if r.prompt == prompt)
        return next(replies, None)
