"""The paper suite's cost in tokens, with prompts resampled from real traces."""

import json
import math
import random
from collections import Counter, defaultdict
from dataclasses import replace
from functools import cache, partial
from pathlib import Path

import numpy as np

from pytest_specdec.analysis.speed import replay
from pytest_specdec.analysis.speed.speedup import speedup
from pytest_specdec.analysis.speed.stopping import Stopping
from pytest_specdec.prompts.prompt import Prompt
from pytest_specdec.prompts.public import BENCHMARKS
from pytest_specdec.prompts.sets import narrowed
from pytest_specdec.records import Reply
from pytest_specdec.suite import cells_of, load_suite
from tests.support.truth import LAUNCH_SD, sample_of

TRACES = Path(__file__).parents[1] / "data" / "traces.jsonl"
WARM_UP = 8
UNLIKE = 0.1  # of the prompts. It is an assumption, and was not measured.


def _reply(length, stop, rounds):
    drafted, accepted = map(list, zip(*rounds, strict=True))
    zeros = {"prompt_n": 0, "prompt_ms": 0, "predicted_n": length, "predicted_ms": 1}
    return Reply(**zeros, token_count=length, stop=stop, drafted=drafted, accepted=accepted)


@cache
def traces():
    """For each trace: its benchmark, length, true rounds by k, and rounds replayed from k = 10."""
    rows = [json.loads(line) for line in TRACES.read_text().splitlines()]
    recorded = [
        _reply(r["token_count"], r["stop"], zip(r["drafted"], r["accepted"], strict=True))
        for r in rows
    ]
    unseen, rng, found = replay.late_agreement(recorded), random.Random(0), []
    for row, reply in zip(rows, recorded, strict=True):
        agrees = [False]
        for size, kept in zip(reply.drafted, reply.accepted, strict=True):
            agrees += [True] * kept + [kept == size and rng.random() < unseen]
        rounds = {}
        for k in (3, 5, 7, 10):
            position = rounds[k] = 0
            while (position := position + 1) < reply.token_count:
                rounds[k] += 1
                position += [*agrees[position : position + k], False].index(False)
        replayed = {k: replay.replay(reply, k, unseen).rounds for k in (5, 7)}
        found.append((row["benchmark"], reply.token_count, rounds, replayed))
    return found


@cache
def benchmark_order(per_domain):
    pool = [
        Prompt(id=f"{name}-{row}", messages=(), domain=benchmark.domain, benchmark=name)
        for name, benchmark in BENCHMARKS.items()
        for row in range(benchmark.sample_size)
    ]
    # No trace of Alpaca was recorded, and MT-Bench is the most like it.
    return [
        p.benchmark.replace("alpaca", "mt-bench") for p in narrowed(pool, per_domain, None, False)
    ]


class Simulated:
    def __init__(self, cell, drawn, strata):
        self.cell, self.k, self._drawn, self._strata = cell, cell.k, drawn, strata
        self.tokens = np.array([trace[1] - 1 for trace in drawn], float)
        self.rounds = np.array([trace[2][self.k] for trace in drawn], float)
        self.speed, self.launch = np.zeros(len(drawn)), np.full(len(drawn), -1)
        self.base_speed = np.zeros(len(drawn))

    @property
    def truth(self):
        return (self.tokens / self.rounds).mean()

    def lacking(self):
        return np.flatnonzero(self.launch < 0).tolist()

    def sample(self):
        rows = np.flatnonzero(self.launch >= 0)
        counts = self.tokens[rows], self.rounds[rows], self.rounds[rows] * self.k
        return sample_of(
            *counts,
            self.speed[rows],
            self.base_speed[rows],
            self.launch[rows],
            self._strata[rows],
            rows,
        )

    def counts_at(self, k):
        sample = self.sample()
        return replace(sample, rounds=np.array([self._drawn[row][3][k] for row in sample.prompt]))


def _audit_tokens(lengths):
    """Half the replies diverge, as at Q4_K_M. Each costs a probe, and some a re-sync of most."""
    resynced = [length for index, length in enumerate(lengths) if index < 24 or index % 8 == 0]
    return 0.5 * (len(lengths) + 0.7 * sum(resynced))


def _calibration_tokens(prompts):
    return 31 * min(8, 2 + prompts // 24)


def paper_trial(rng, precision, prompt_sd, launch_sd=LAUNCH_SD, least_launch=0):
    """Tokens by use under the fixed protocol and under `precision`, and each cell's outcome.

    `least_launch` is the number of prompts that it takes to pay for loading the models.
    """

    def timing(size):
        return np.exp(rng.normal(0, prompt_sd / 2**0.5, size) + rng.normal(0, launch_sd / 2**0.5))

    suite, groups = load_suite("paper"), defaultdict(list)
    for campaign in ("final", "curves", "ksweep"):
        for cell in cells_of(suite, campaign):
            if not cell.absent and not cell.is_baseline:
                groups[cell.setup].append(cell)
    by_benchmark = defaultdict(list)
    for trace in traces():
        by_benchmark[trace[0]].append(trace)
    fixed, spent, outcomes = Counter(), Counter(), []
    for setup, cells in groups.items():
        order = benchmark_order(setup.prompts.per_domain)
        drawn = [
            by_benchmark[b][i] for b, i in zip(order, rng.integers(8, size=len(order)), strict=True)
        ]
        lengths = np.array([trace[1] for trace in drawn])
        fixed["replies"] += (len(cells) + 1) * lengths.sum()
        fixed["audits"] += len(cells) * _audit_tokens(lengths) + _calibration_tokens(len(order))
        fixed["warm-ups"] += (len(cells) + 1) * 10 * WARM_UP
        strata = np.unique(order, return_inverse=True)[1]
        # Curves are read from the final runs.
        own = defaultdict(partial(_unlike, rng, drawn, by_benchmark))
        measured = [
            Simulated(c, own[replace(c.speculation, k=0)], strata)
            for c in cells
            if c.campaign != "curves"
        ]
        if measured:
            outcomes += _run_group(timing, measured, lengths, precision, least_launch, spent)
    return fixed, spent, outcomes


def _unlike(rng, drawn, by_benchmark):
    """Each drafter finds some prompts easier or harder than the others do."""
    others = rng.integers(8, size=len(drawn))
    swapped = rng.random(len(drawn)) < UNLIKE
    return [
        by_benchmark[t[0]][i] if s else t for t, i, s in zip(drawn, others, swapped, strict=True)
    ]


def _run_group(timing, cells, lengths, precision, least_launch, spent):
    sources = {
        cell: next(c for c in cells if c.k == 10 and c.cell.drafter == cell.cell.drafter)
        for cell in cells
        if cell.cell.campaign == "ksweep"
        and cell.k < 10
        and cell.cell.speculation.kind.token_by_token
    }
    stopping, launch = Stopping(cells, sources, range(len(lengths)), precision), 0
    while work := stopping.next_launch(lambda size: max(size, least_launch)):
        rows = sorted(set().union(*work.values()))
        base = np.zeros(len(lengths))
        base[rows] = timing(len(rows))
        for cell, own in work.items():
            cell.speed[own] = cell.tokens[own] / cell.rounds[own] * timing(len(own))
            cell.base_speed[own], cell.launch[own] = base[own], launch
        spent["baselines"] += lengths[rows].sum()
        spent["warm-ups"] += WARM_UP * (len(work) + 1)
        launch += 1
    outcomes = []
    for cell in cells:
        sample, replayed = cell.sample(), cell in stopping.replayed
        spent["probes" if replayed else cell.cell.campaign] += lengths[sample.prompt].sum()
        spent["audits"] += _audit_tokens(lengths[sample.prompt])
        if replayed:
            sample = replay.predict(sources[cell].counts_at(cell.k), sample).sample
        found = speedup(sample, len(lengths))
        outcomes.append(
            (abs(found.log - math.log(cell.truth)) <= found.noise.half_width(), replayed)
        )
    spent["audits"] += _calibration_tokens(len(lengths))
    return outcomes
