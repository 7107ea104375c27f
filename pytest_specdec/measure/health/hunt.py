"""The order of the probes. A sound cell takes three launches of its own, and the baseline's."""

import time
from contextlib import suppress
from dataclasses import replace

from pytest_specdec.abilities import Probed
from pytest_specdec.deadline import OutOfTime
from pytest_specdec.engine import Request
from pytest_specdec.errors import RequestError, ServerError
from pytest_specdec.measure.arm import Arm
from pytest_specdec.measure.health.bench import Bench
from pytest_specdec.measure.health.history import History
from pytest_specdec.measure.health.stresses import PLAIN, Stresses
from pytest_specdec.measure.health.tours import Tours
from pytest_specdec.measure.pool import ServerPool
from pytest_specdec.measure.progress import Progress
from pytest_specdec.records import Coverage, Finding
from pytest_specdec.remedies import remedy


class Health:
    """For one cell. One server runs at a time."""

    def __init__(self, arm: Arm, pool: ServerPool, progress: Progress) -> None:
        self._arm, self._bench = arm, Bench(arm, pool, progress)

    def run(self, seconds: float, depth: int | None = None) -> Coverage | None:
        """Adds findings to the cell's run. By default, it goes as deep as the context."""
        bench = self._bench
        try:
            if why_not := self._why_not():
                bench.unprobed(why_not)
                return None
            return self._hunt(seconds, depth)
        except OutOfTime:
            self._report_what_is_known("The budget ended before the probes did.", needs_time=True)
            return None
        except KeyboardInterrupt:
            self._report_what_is_known("The probes were stopped before their end.")
            raise
        except (RequestError, ServerError) as error:
            text = f"The health probes couldn't finish: {error}"
            bench.report(Finding("errors", text, fails=True))
            return None
        finally:
            bench.pool.close()

    def _report_what_is_known(self, why: str, needs_time: bool = False) -> None:
        for name, error in self._bench.errors[:1]:
            if not self._bench.has_found("errors"):
                headline = f"The server gave an error for {name}."
                self._bench.report(Finding("errors", f"{headline} {error}", True, headline))
        self._bench.unprobed(why, needs_time)

    def _why_not(self) -> str | None:
        if not self._arm.launcher.command or self._arm.baseline is self._arm:
            return "The health probes need fresh servers, so they didn't run. Give a command."
        self._bench.pool.close()
        if not isinstance(self._bench.server(self._arm).endpoint, Probed):
            return "The health probes need token ids, which this engine doesn't give."
        return None

    def _hunt(self, seconds: float, depth: int | None) -> Coverage:
        bench, endpoint = self._bench, self._bench.endpoint(self._arm)
        launch = endpoint.started
        ctx = launch.ctx or self._arm.cell.setup.decoding.ctx
        stresses = Stresses(endpoint.encode, ctx, launch.slots or 1)
        history, plain = History(bench, stresses), stresses.subjects[PLAIN]
        deadline = bench.deadline = time.monotonic() + seconds
        probes = history.probe(seconds / 2)
        lacking = self._lacking_logprobs(self._arm, plain)
        bench.pool.close()  # so that on the tours, both servers have the same past
        tours = Tours(bench, stresses, ctx).run(launch, min(depth or ctx, ctx))
        for tour in tours:
            tour.replay()
        self._judge_logprobs(lacking, plain)
        history.excuse_rounding()
        bench.deadline = deadline + self._arm.baseline.load_s
        history.confirm()  # first, since it cuts a fault down to its fewest requests
        for tour in tours:
            tour.report(next(iter(tours[0].records), None))
        self._report_unprobed(launch.media, ctx, depth)
        answered = [base for tour in tours for _, base in tour.pairs]
        return Coverage(
            probes=probes + sum(len(tour.records) for tour in tours),
            longest=max(len(request.ids) for request in stresses.subjects.values()),
            depth=max((base.depth for base in answered if not base.truncated), default=0),
            covered=[tour.covers for tour in tours if tour.is_whole],
        )

    def _report_unprobed(self, media: list[str], ctx: int, depth: int | None) -> None:
        features = [*self._arm.launcher.remarks.holds_state, *(m for m in media if m != "vision")]
        if features:
            listed = ", ".join(features)
            self._bench.unprobed(f"No probe covers {listed}, which the command turns on.")
        if depth and depth > ctx:
            self._bench.unprobed(
                f"A slot holds only {ctx:,} of {depth:,} tokens. "
                f"Raise the context{remedy(', or lower --depth')}."
            )

    def _lacking_logprobs(self, arm: Arm, request: Request) -> int:
        with suppress(RequestError):  # a server may offer none at all
            answer = self._bench.endpoint(arm).continue_greedily(
                request.ids, request.max_tokens, top=2
            )
            return len(answer.tokens) - sum(len(top) > 1 for top in answer.top.values())
        return 0

    def _judge_logprobs(self, lacking: int, request: Request) -> None:
        if lacking and lacking > self._lacking_logprobs(self._arm.baseline, request):
            text = (
                f"{lacking} of {request.max_tokens} tokens come without their log-probabilities. "
                "If your client uses those, turn speculation off."
            )
            self._bench.report(
                Finding("logprobs", text), [replace(request, sampling={"n_probs": 2})]
            )
