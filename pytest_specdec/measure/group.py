"""Servers that are measured on the same requests, and the steps that a launch is made of."""

from collections.abc import Iterator, Mapping, Sequence, Set
from contextlib import contextmanager

from pytest_specdec.abilities import Tokenizes
from pytest_specdec.deadline import OutOfTime, longest_wait
from pytest_specdec.engine import Endpoint, Request
from pytest_specdec.errors import InvalidReplyError
from pytest_specdec.measure.arm import Arm, by_cell, on_both_builds
from pytest_specdec.measure.audit_queue import AuditQueue
from pytest_specdec.measure.progress import Progress
from pytest_specdec.measure.requests import GREEDY_REPEATS, Requests
from pytest_specdec.measure.servers import CrowdedError, ServerPool
from pytest_specdec.measure.timer import Timer
from pytest_specdec.prompts.prompt import Prompt
from pytest_specdec.records import Failure, Record
from pytest_specdec.records.replies import GREEDY
from pytest_specdec.suite.schema import Measure

_USABLE_MEMORY = 0.9
Replies = dict[Arm, dict[str, Record | Failure]]  # by prompt


class Group:
    def __init__(
        self,
        arms: Sequence[Arm],
        prompts: Sequence[Prompt],
        settings: Measure,
        pool: ServerPool,
        progress: Progress,
    ) -> None:
        self.arms, self.prompts, self.progress = list(arms), list(prompts), progress
        self._pool, self._settings = pool, settings
        setup = arms[0].cell.setup
        self.block_size, self.is_cached = setup.block_size, setup.decoding.prompt_cache
        self._by_id = {prompt.id: prompt for prompt in prompts}
        self._requests = {
            arm.cell.setup: Requests(arm.cell.setup, self._baseline_reply) for arm in arms
        }
        self._timer = Timer(pool)
        self.audits = AuditQueue(
            pool, self._audited_ids, settings.resync_every, self._audited_request
        )
        self.why_not_on_one_core = "the suite says so" if settings.timing == "replies" else None
        self._together: bool | None = None
        self._turn = 0
        # Of the launch that is under way.
        self._wanted: Mapping[Arm, Set[str]] = {}
        self._forks = True
        self.in_one_pass = False  # each reply is audited while the baseline has its context
        self._greedy_repeats: list[Prompt] | None = None

    @property
    def cells(self) -> list[Arm]:
        return [arm for arm in self.arms if not arm.cell.is_baseline]

    @property
    def running(self) -> list[Arm]:
        """Those of this launch."""
        return list(self._wanted)

    @property
    def together(self) -> bool:
        """Whether the servers stay loaded side by side. When free memory is unknown they don't."""
        if self._together is None:
            mode = self._settings.servers
            self._together = self._all_fit() if mode == "auto" else mode == "together"
        return self._together

    def _all_fit(self) -> bool:
        free = self.arms[0].launcher.placement.free_memory()
        needs = [need for arm in self.arms if (need := arm.launcher.placement.memory)]
        if free is None or len(needs) < len(self.arms):
            return False
        on_device, on_host = sum(need.device for need in needs), sum(need.host for need in needs)
        return on_device <= _USABLE_MEMORY * free.device and on_host <= _USABLE_MEMORY * free.host

    @property
    def all_will_fail(self) -> bool:
        """Every cell of this launch has failed, or is known to draft nothing."""
        cells = [arm for arm in self.running if not arm.cell.is_baseline]
        return self.is_cached and bool(cells) and all(a.failure or a.will_fail for a in cells)

    def sent_ids(self, content: str) -> list[int]:
        return self._requests[self.arms[0].cell.setup].known(content)

    @contextmanager
    def launch(
        self,
        wanted: Mapping[Arm, Set[str]],
        forks: bool,
        one_thread: bool = False,
        in_one_pass: bool = False,
    ) -> Iterator[None]:
        """Servers start when they are first asked, and all stop at the end."""
        self._wanted, self._forks, self._greedy_repeats = wanted, forks, None
        self._pool.begin_launch()
        self.in_one_pass = in_one_pass
        self._pool.one_thread = one_thread
        try:
            yield
        finally:
            self._pool.one_thread = False
            self.stop_servers()

    def start_together(self) -> bool:
        """False if they don't fit."""
        if self._pool.one_thread:
            self._pool.start_all([arm for arm in self.running if not arm.failure])
        try:
            for arm in self.running if self.together else ():
                if not arm.baseline.failure:
                    self._pool.server(arm, may_be_crowded=self._settings.servers == "auto")
                    refuse_slow_loading(arm, len(self.running) - len(self._pool.running))
        except CrowdedError:
            self.stop_servers()
            self._together = False
        if not self._turn:
            self.progress.resume()  # or the first estimate would charge each request for loading
        return self.together

    def start(self, arm: Arm) -> bool:
        """False if it or its baseline has failed."""
        return not arm.baseline.failure and self._pool.server(arm) is not None

    def stop_servers(self) -> None:
        self._pool.close()

    def rotated(self, arms: list[Arm]) -> list[Arm]:
        """Each in turn goes first, and every other turn runs backwards, so that drift cancels."""
        shift, backwards = divmod(self._turn, 2)
        self._turn += 1
        if pairs := on_both_builds(arms):  # neighbours in time share the most noise
            return [arm for pair in pairs for arm in (pair[::-1] if backwards else pair)]
        rotated = arms[shift % len(arms) :] + arms[: shift % len(arms)]
        return rotated[::-1] if backwards else rotated

    def time_in_turn(self, block: Sequence[Prompt], index: int) -> Replies:
        return {arm: self.time_block(arm, block, index) for arm in self.rotated(self.running)}

    def time_on_one_core(self, block: Sequence[Prompt], index: int) -> Replies:
        """A block of one prompt, on all servers at once. In a gate, on each cell's two builds."""
        prompt, name = block[0], f"{self._pool.launch}-{index}"
        self._by_id[prompt.id] = prompt
        requests, outcomes = self._requests[self.arms[0].cell.setup], Replies()
        order = self.rotated(self.running)
        for pair in by_cell(order) if on_both_builds(self.arms) else [order]:
            arms = [arm for arm in pair if not (arm.failure or arm.baseline.failure)]
            self.progress.show(_timing(prompt, "on both servers"))
            if arms[1:] and (records := self._timer.time_on_one_core(arms, requests, prompt, name)):
                for arm, record in records.items():
                    self._pool.store.add(arm.run, record)
                    outcomes[arm] = {prompt.id: record}
                self.progress.advance(len(arms))
            else:
                outcomes |= {arm: self.time_block(arm, block, index) for arm in arms}
        return outcomes

    def time_block(
        self, arm: Arm, block: Sequence[Prompt], index: int
    ) -> dict[str, Record | Failure]:
        prompts = [prompt for prompt in block if self._wants(arm, prompt)]
        self._by_id |= {prompt.id: prompt for prompt in prompts}
        if not prompts or arm.failure or arm.baseline.failure:
            return {}
        self.progress.show(_timing(prompts[0], f"({arm.cell.label})"))
        outcomes = self._time(arm, prompts, str(index))
        # A request of ours counts as lost only if speculation failed it.
        if prompts[0].extra or prompts[0].greedy:
            outcomes = [own for own in outcomes if isinstance(own, Record) or _is_its_own(arm, own)]
        for outcome in outcomes:
            self._pool.store.add(arm.run, outcome)
        self.progress.advance(len(prompts))
        return {outcome.prompt: outcome for outcome in outcomes}

    def _wants(self, arm: Arm, prompt: Prompt) -> bool:
        return not self._wanted[arm] or prompt.id in self._wanted[arm]

    def _time(self, arm: Arm, prompts: Sequence[Prompt], block: str) -> list[Record | Failure]:
        requests = self._requests[arm.cell.setup]
        return self._timer.time(arm, requests, prompts, f"{self._pool.launch}-{block}")

    def repeat_greedily(self, arm: Arm, done: Sequence[Prompt]) -> dict[str, Record | Failure]:
        """A few requests once more at temperature 0, where a wrong token is plainest.

        They are streamed, so they also show each round, which the chat route doesn't.
        """
        if self._greedy_repeats is None:
            is_wanted = len(self.arms) > 1 and not self.in_one_pass  # a walk has its own
            self._greedy_repeats = _worth_repeating(arm, done) if is_wanted else []
        found: dict[str, Record | Failure] = {}
        for prompt in self._greedy_repeats:
            is_out = arm.failure or arm.baseline.failure or arm.will_fail
            if self._wants(arm, prompt) and not is_out:
                repeat = prompt.greedy_twin()
                self._by_id[repeat.id] = repeat
                for outcome in self._time(arm, [repeat], GREEDY):
                    if isinstance(outcome, Record):
                        self._pool.store.add(arm.run, outcome)
                        found[outcome.prompt] = outcome
                    elif _is_its_own(arm, outcome):
                        self._pool.store.add(arm.run, outcome)
        return found

    def settle(self, outcomes: Replies) -> None:
        """Holds each reply against its reference's, or queues it for that."""
        for arm, own in outcomes.items():
            theirs = outcomes.get(arm.reference, {}) if arm.reference else {}
            for record in (outcome for outcome in own.values() if isinstance(outcome, Record)):
                base = theirs.get(record.prompt)
                if record.content in arm.stored_replies:
                    self.audits.add_stored(arm, record)
                elif isinstance(base, Record):
                    self.audits.add(arm, record, base)
                elif base and arm.baseline is not arm:
                    cause = "baseline_error" if base.cause == "error" else base.cause
                    failure = Failure(record.prompt, cause, base.message, record.origin)
                    self._pool.store.add(arm.run, failure)

    def audit(self, alone: bool = False) -> None:
        """With `alone`, no other server stays loaded beside the one that is asked."""
        for reference in self.audits.references:
            self.progress.show("checking the output")
            if alone and reference not in self._pool.running:
                self.stop_servers()
            self.audits.work_off(reference)

    def fork(self, arm: Arm) -> None:
        if self._forks and self.audits.forks_wanted(arm):
            self.progress.show("checking the output")
            self.audits.fork(arm)

    def finish_audits(self) -> None:
        """Those that an earlier run didn't get to."""
        self.audits.add_unfinished(self.arms, again=True)
        if not (self.audits.references or any(map(self.audits.forks_wanted, self.arms))):
            return
        with self.launch({}, forks=True):
            self.audit(alone=True)
            for arm in filter(self.audits.forks_wanted, self.arms):
                self.stop_servers()
                self.fork(arm)
            self.audit(alone=True)

    def _audited_prompt(self, record: Record) -> Prompt:
        prompt = self._by_id.get(record.prompt)
        if not prompt and record.variant == GREEDY:  # an earlier run's, with the same tokens
            prompt = self._by_id.get(record.origin)
        if not prompt:
            raise InvalidReplyError("the run stopped first. Measure afresh")
        return prompt

    def _audited_request(self, arm: Arm, record: Record, endpoint: Endpoint) -> Request:
        return self._requests[arm.cell.setup].of(self._audited_prompt(record), endpoint)

    def _audited_ids(self, arm: Arm, record: Record, endpoint: Tokenizes) -> list[int]:
        prompt = self._audited_prompt(record)
        if prompt.has_media:
            raise InvalidReplyError("a prompt with an image or a sound can't be asked as tokens")
        return self._requests[arm.cell.setup].ids(prompt, endpoint)

    def _baseline_reply(self, prompt: str) -> str | None:
        baselines = (arm for arm in self.arms if arm.cell.is_baseline)
        replies = (r.text for arm in baselines for r in arm.run.records if r.prompt == prompt)
        return next(replies, None)


def refuse_slow_loading(arm: Arm, servers_to_come: int) -> None:
    """Ends at once a launch that the deadline would end before its first comparison."""
    if servers_to_come * arm.load_s > longest_wait():
        raise OutOfTime


def _timing(prompt: Prompt, where: str) -> str:
    deep = f" at {tokens:,} tokens" if (tokens := prompt.padded_to) else ""
    return f"timing {prompt.source[:40]}{deep} {where}"


def _is_its_own(arm: Arm, failure: Failure) -> bool:
    return failure.cause == "error" and not arm.cell.is_baseline


def _worth_repeating(arm: Arm, done: Sequence[Prompt]) -> list[Prompt]:
    """Those that were sampled or hid their rounds: the last of each domain, rare domains first."""
    earlier = [record for record in arm.run.records if record.variant == GREEDY]
    recent = arm.run.records[-len(done) - 1 :]
    unclear = {record.prompt for record in recent if record.sampling or not record.drafted}
    fit = [p for p in done if p.id in unclear and not (p.has_media or p.synthetic or p.extra)]
    fit.sort(key=lambda prompt: -sum(record.domain == prompt.domain for record in earlier))
    last_of_domain = list({prompt.domain: prompt for prompt in fit}.values())
    room = min(max(1, len(done) // 3), GREEDY_REPEATS - len(earlier))
    return list(dict.fromkeys([*reversed(last_of_domain), *reversed(fit)]))[: max(0, room)]
