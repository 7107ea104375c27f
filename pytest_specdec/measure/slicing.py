"""Walk through real replies a few tokens at a time, on every server in turn."""

import math
import statistics
import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from itertools import count

from pytest_specdec.abilities import TimesRounds
from pytest_specdec.analysis.speed.slices import LONGEST_DRAFT
from pytest_specdec.engine import Request
from pytest_specdec.errors import RefusedError, RequestError
from pytest_specdec.measure.arm import Arm
from pytest_specdec.measure.requests import Requests
from pytest_specdec.measure.supervisor import Supervisor
from pytest_specdec.prompts.prompt import Prompt
from pytest_specdec.records import Record, Slice

_LEAST_PREFILL = 16  # tokens, below which a pass costs no less
_STEPS = 10  # of one walk
_GOOD_ENOUGH = 0.002  # the standard error of one launch
_TURNS = (8, 300)  # in a launch


class Slicer:
    def __init__(
        self, supervisor: Supervisor, requests: Requests, rotated: Callable[[list[Arm]], list[Arm]]
    ) -> None:
        self._supervisor, self._requests, self._rotated = supervisor, requests, rotated
        self._walks = 0
        self.works = True

    def run(self, arms: list[Arm], places: Sequence[tuple[Prompt, Record]], seconds: float) -> None:
        """`arms` are running, a baseline first. `places` are its replies."""
        deadline, timed = time.monotonic() + seconds, list[dict[Arm, Slice]]()
        # Room for the longest draft: the first token is the prefill's, and the last the target's.
        length = max(3, *(arm.k for arm in arms if arm.k <= LONGEST_DRAFT)) + 2
        # The latest reply's prompt is still cached, so it costs nothing to start there.
        quick = [(p, r) for p, r in places[:-1] if _reading_s(r) * len(arms) < seconds / 3]
        places = [*places[-1:], *quick]
        turns = self._turns(arms, places, length) if places else iter(())
        try:
            for turn, pieces in enumerate(turns):
                for arm, piece in pieces.items():
                    own = replace(piece, launch=self._supervisor.launch, turn=turn)
                    self._supervisor.pool.store.add(arm.run, own)
                if all(arm in pieces and pieces[arm].round_ms for arm in arms):
                    timed.append(pieces)
                self.works = bool(timed) or turn < 4 * _TURNS[0]
                if (
                    not self.works
                    or time.monotonic() > deadline
                    or turn > _TURNS[1]
                    or _is_settled(timed)
                ):
                    return
        except RequestError:
            return  # whole replies have the say

    def _turns(
        self, arms: list[Arm], places: Sequence[tuple[Prompt, Record]], length: int
    ) -> Iterator[dict[Arm, Slice]]:
        """Always forward, so that nothing is rolled back and a drafter sees no text twice."""
        for walk in count():
            self._walks += bool(walk)
            lap, index = divmod(self._walks, len(places))
            prompt, reply = places[index if walk else 0]
            whole = self._requests.of(prompt, self._endpoint(arms[0]))
            skipped = lap * 7 * length % max(1, len(reply.tokens) - 2 * length)
            ids = whole.ids + reply.tokens[:skipped]
            piece = Request(ids=ids, max_tokens=1, sampling=whole.sampling, cached=True)
            pieces, tokens = self._turn(arms, piece)
            yield pieces
            for _ in range(_STEPS):
                if not tokens:
                    break
                ids = ids + tokens
                pieces, tokens = self._turn(arms, replace(piece, ids=ids, max_tokens=length))
                yield pieces

    def _turn(self, arms: list[Arm], request: Request) -> tuple[dict[Arm, Slice], list[int]]:
        def send(arm: Arm) -> tuple[Slice, list[int]]:
            return self._supervisor.attempt(arm, lambda _: self._endpoint(arm).time_slice(request))

        found = {arm: send(arm) for arm in self._rotated(arms)}
        return {arm: found[arm][0] for arm in arms}, found[arms[0]][1]

    def _endpoint(self, arm: Arm) -> TimesRounds:
        self._supervisor.pool.give_way_to(arm)
        endpoint = self._supervisor.pool.running[arm].endpoint
        if not isinstance(endpoint, TimesRounds):
            self.works = False
            raise RefusedError("this engine doesn't time its rounds")
        return endpoint


def _reading_s(record: Record) -> float:
    return record.prompt_ms / 1000 * (1 + record.cache_n / max(_LEAST_PREFILL, record.prompt_n))


def _is_settled(turns: list[dict[Arm, Slice]]) -> bool:
    """More turns in this launch would tell nothing that another launch doesn't tell better."""
    if len(turns) < _TURNS[0]:
        return False
    first, *others = turns[0]
    for arm in others:
        gaps = defaultdict(list)
        for turn in turns:
            gaps[turn[arm].drafted[0]].append(
                math.log(turn[arm].round_ms[0] / turn[first].round_ms[0])
            )
        squares = sum(len(own) * statistics.pvariance(own) for own in gaps.values())
        drafts = sum(len(own) for size, own in gaps.items() if size)
        unseen = drafts < 3 and any(record.draft_n for record in arm.run.records)
        if unseen or math.sqrt(squares) / len(turns) > _GOOD_ENOUGH:
            return False
    return True
