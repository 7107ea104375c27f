"""What to run next when each cell stops at a given precision."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Generic, Protocol, TypeVar

from pytest_specdec.analysis.basis.intervals import MIN_LAUNCHES
from pytest_specdec.analysis.basis.sample import Sample
from pytest_specdec.analysis.speed.replay import MIN_PROBES, Prediction, predict
from pytest_specdec.analysis.speed.speedup import is_precise, speedup

LAUNCH_SIZE, _SHORT_LAUNCH = 12, 4  # prompts


class Subject(Protocol):
    """A cell as measured so far."""

    @property
    def k(self) -> int: ...

    def lacking(self) -> list[str]:
        """The prompts that it may still run, in the seeded order."""

    def sample(self) -> Sample: ...

    def counts_at(self, k: int) -> Sample:
        """Its sample, replayed at a smaller k."""


_S = TypeVar("_S", bound=Subject)


class Stopping(Generic[_S]):
    def __init__(
        self, cells: Sequence[_S], sources: Mapping[_S, _S], order: Sequence[str], precision: float
    ) -> None:
        """`sources` maps each cell that may be replayed to the run that it is replayed from."""
        self.replayed = dict(sources)
        self._open = list(cells)
        self._rank = {prompt: rank for rank, prompt in enumerate(order)}
        self._precision = precision

    def next_launch(self, sized: Callable[[int], float]) -> dict[_S, list[str]]:
        """The prompts for each cell in the next launch. Empty when all are done.

        `sized` gives the launch's size, from the size that the statistics ask for.
        """
        probing = self._unsettled_predictions()
        self._open = [
            cell
            for cell in self._open
            if cell in self.replayed or (cell.lacking() and not self._precise(cell.sample()))
        ]
        measuring = [cell for cell in self._open if cell not in self.replayed]
        for cell, prediction in probing.items():
            source = self.replayed[cell]
            if source not in measuring and source.lacking() and not _needs_probes(prediction):
                measuring.append(source)
        lacking = {cell: cell.lacking() for cell in measuring}
        wanted = sorted(set().union(*lacking.values()), key=self._rank.__getitem__)
        done = self._rank[wanted[0]] if wanted else 0
        launch_bound = [_needs_launches(cell.sample(), len(self._rank)) for cell in measuring]
        # Launches grow slowly: loading costs less, and a stop overshoots by a fifteenth at most.
        size = max(LAUNCH_SIZE, done // 15)
        if 2 * sum(launch_bound) > len(launch_bound):
            size = _SHORT_LAUNCH
        batch = set(wanted[: math.ceil(sized(size))])
        work = {cell: [p for p in own if p in batch] for cell, own in lacking.items()}
        for cell, prediction in probing.items():
            work[cell] = self._probes(cell, prediction, work.get(self.replayed[cell], []))
        return {cell: prompts for cell, prompts in work.items() if prompts}

    def _precise(self, sample: Sample) -> bool:
        return is_precise(sample, len(self._rank), self._precision)

    def _unsettled_predictions(self) -> dict[_S, Prediction | None]:
        """A cell whose replay fails, or no longer saves anything, is measured from here on."""
        unsettled = {}
        for cell, source in list(self.replayed.items()):
            own, seen = cell.sample(), len(source.sample())
            prediction = predict(source.counts_at(cell.k), own) if seen else None
            checked = prediction is not None and prediction.probes >= MIN_PROBES
            if prediction and checked and prediction.holds and self._precise(prediction.sample):
                if self._precise(own) or not cell.lacking():
                    del self.replayed[cell]
                continue
            pointless = not cell.lacking() or (not source.lacking() and 2 * len(own) >= seen)
            if pointless or self._precise(own) or (prediction and checked and not prediction.holds):
                del self.replayed[cell]
            else:
                unsettled[cell] = prediction
        return unsettled

    def _probes(self, cell: _S, prediction: Prediction | None, source_runs: list[str]) -> list[str]:
        """One probe a launch while the source runs, since launches vary."""
        lacking = cell.lacking()
        known = set(source_runs or self.replayed[cell].sample().prompt)
        count = 1 if source_runs and prediction else 2
        return [prompt for prompt in lacking if prompt in known][:count]


def _needs_launches(sample: Sample, population: int) -> bool:
    """Whether the launch variance, which more prompts don't lessen, is much of the error."""
    if sample.launches < MIN_LAUNCHES:
        return False
    return sample.shared_noise.variance > speedup(sample, population).noise.variance / 5


def _needs_probes(prediction: Prediction | None) -> bool:
    """Whether the probes, not the prompts, are the larger part of the error."""
    if prediction is None:
        return False
    total = speedup(prediction.sample).noise.variance
    return prediction.sample.prediction_noise.variance > total / 2
