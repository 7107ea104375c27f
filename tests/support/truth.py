"""Simulations from known truth, for the tests and for scripts/simulate.py."""

import math
from collections import Counter
from dataclasses import replace
from functools import cache
from itertools import product

import numpy as np

from pytest_specdec.analysis.basis.comparison import PairedTimes
from pytest_specdec.analysis.basis.sample import Sample
from pytest_specdec.analysis.change.changes import Changes
from pytest_specdec.analysis.change.gate_rule import judge_group
from pytest_specdec.analysis.output.lossless import judge
from pytest_specdec.analysis.speed.figures import cell_figures
from pytest_specdec.jobs.tuning.grid import DEFAULT_K
from pytest_specdec.records import Audit, Calibration, Divergence, GateRule, Record
from tests.support.lab import SOLO
from tests.support.standin import play_rounds

PROMPT_SD, LAUNCH_SD = 0.095, 0.028  # of a pair


def sample_of(tokens, rounds, drafted, speed, base_speed, launch, stratum=None, prompt=None):
    n = len(tokens)
    return Sample(
        prompt=np.arange(n) if prompt is None else prompt,
        conversation=np.arange(n),
        domain=np.zeros(n),
        stratum=np.zeros(n, int) if stratum is None else stratum,
        launch=launch,
        speed=speed,
        base_speed=base_speed,
        tokens=tokens,
        base_tokens=tokens,
        rounds=rounds,
        base_rounds=tokens,
        drafted=drafted,
        accepted=tokens - rounds,
        drafting_rounds=rounds,
        by_position=np.zeros((n, 0)),
        ttft_ms=np.full(n, 50.0),
        base_ttft_ms=np.full(n, 50.0),
    ).with_launch_noise()


@cache
def population(length=96, k=3, agreement=0.7, spread=0.2, size=20_000):
    """Tokens, rounds and drafted tokens of each of many prompts."""
    played = [play_rounds(seed, length, k, agreement, spread) for seed in range(size)]
    return np.array([(length - 1, len(r), sum(d for d, _ in r)) for r in played], float).T


def true_figures(counts, round_cost):
    """`round_cost` is a round's time in plain tokens."""
    tokens, rounds, drafted = counts
    speed = tokens / rounds / round_cost
    beta, intercept = np.polyfit((tokens - rounds) / drafted, speed, 1)
    return {
        "speedup": speed.mean(),
        "alpha_be": (1 - intercept) / beta,
        "alpha_be_cost": (round_cost - 1) * rounds.sum() / drafted.sum(),
    }


def coverage(prompts, launches=1, launch_sd=0.0, round_cost=2.3, repeats=500, seed=1):
    rng, counts = np.random.default_rng(seed), population()
    truth = true_figures(counts, round_cost)
    hits = {name: [] for name in truth}
    launch = np.arange(prompts) * launches // prompts
    for _ in range(repeats):
        tokens, rounds, drafted = counts[:, rng.integers(counts.shape[1], size=prompts)]
        drift = rng.normal(1, 0.03, prompts)  # shared by the pair
        noise = (
            rng.normal(1, 0.05, (2, prompts))
            * rng.normal(1, launch_sd / 2**0.5, (2, launches))[:, launch]
        )
        speed, base = 30 * drift * noise * [tokens / rounds / round_cost, np.ones(prompts)]
        figures = cell_figures(sample_of(tokens, rounds, drafted, speed, base, launch))
        for name, value in truth.items():
            if interval := getattr(figures, f"{name}_ci"):
                hits[name].append(interval[0] <= value <= interval[1])
    return {name: float(np.mean(found)) for name, found in hits.items()}


def lossy_rate(prompts, wrong=None, repeats=500, seed=2):
    """Shifts are lognormal with Q4_K_M's median of 0.08 and p90 of 0.22 nats.

    A token flips when a shift exceeds its margin, which favours the large shifts.
    """
    rng, sigma, called = np.random.default_rng(seed), math.log(0.22 / 0.08) / 1.2816, 0
    for _ in range(repeats):
        shifts = rng.lognormal(math.log(0.08), sigma, 15 * min(8, 2 + prompts // 24))
        counts = rng.poisson(1.5, prompts)
        flipped = rng.lognormal(math.log(0.08) + sigma**2, sigma, counts.sum())
        margins = iter((flipped * rng.random(counts.sum())).tolist())
        audits = [
            Audit(
                prompt=str(i),
                block="",
                checked=1,
                total=1,
                divergences=[Divergence(position=0, margin=next(margins)) for _ in range(count)],
            )
            for i, count in enumerate(counts)
        ]
        for audit in audits[::12] if wrong else ():
            audit.divergences.append(Divergence(position=9, margin=wrong))
        called += judge(audits, [Calibration("", shifts.tolist(), 0)], prompts).verdict == "lossy"
    return called / repeats


def times_of(launch, log_ratio, turn=None):
    """Pairs with those logs of old over new. The slower side is the one that met the noise."""
    turn = np.arange(len(launch)) if turn is None else turn
    before, after = np.exp(np.maximum(log_ratio, 0)), np.exp(np.maximum(-log_ratio, 0))
    return PairedTimes(launch, turn, before, after)


def changes_of(launch, speed, prefill, per_round=0.0):
    return Changes(
        launch=launch,
        rounds=times_of(launch, per_round + np.zeros(len(launch))),
        decode=times_of(launch, speed),
        timed_rounds=np.full(len(launch), 40),
        prefill=times_of(launch, prefill),
    )


def gate_trials(repeats, round_time=1.0, per_round=1.0, decode=1.0, seed=3):
    """Two groups of a baseline and four cells; the fault is in one cell, or for decode one group.

    Yields the verdicts, and the cells that a 5% limit on the mean time of all 120 would fail.
    """
    rng, launch = np.random.default_rng(seed), np.repeat(np.arange(10), 12)
    rule = GateRule(cells=10)

    def noise():
        return rng.normal(0, PROMPT_SD, 120) + rng.normal(0, LAUNCH_SD, 10)[launch]

    for _ in range(repeats):
        verdicts, naive = {}, {}
        for group in "ab":
            cells = {}
            for name in (f"{group}{index}" for index in range(5)):
                fewer = np.zeros(120)
                if name == "a1" and per_round != 1:
                    fewer = rng.normal(math.log(per_round), 0.05, 120)
                slower = math.log(round_time if name == "a1" else 1) + math.log(
                    decode if group == "a" else 1
                )
                # The machine drifts, and the two sides of a pair run a moment apart, in turns.
                drift = np.cumsum(rng.normal(0, 0.01, 240)).reshape(120, 2)
                apart = (drift[:, 1] - drift[:, 0]) * (-1) ** np.arange(120)
                speed = fewer - slower + noise() + apart
                cells[name] = changes_of(launch, speed, noise(), fewer)
                naive[name] = np.exp(-speed).mean() > 1.05
            verdicts |= judge_group(cells, f"{group}0", rule, finished=True)
        yield verdicts, naive


def core_gates(repeats, loss=0, threaded_loss=0, stalls=(0, 1), tolerance=0.01, seed=4):
    """Gates of one cell on a shared core, for a minute: 8 launches of 2 replies with 15 rounds.

    A reply has 0.2% of noise, and a launch 0.1% of luck. `stalls` are their chance in a round,
    and their cost in rounds. With all threads, a third of the rounds
    meet a burst, which can slow one side tenfold.
    """
    rng = np.random.default_rng(seed)

    def reply(launch, index, new, luck):
        rounds = np.where(rng.random(15) < stalls[0] * new, stalls[1], 1) / (1 - loss * new)
        ms, prompt_ms = luck * rng.lognormal(0, 0.002, 2) * [30 * rounds.sum(), 50]
        record = record_of(f"{launch}-{index}", launch, [3] * 15, ms, prompt_ms)
        return replace(record, one_core=True)

    def piece(turn, new, luck, burst):
        ms = 30 * luck * rng.lognormal(0, 0.03) * (rng.uniform(1, 10) if burst else 1)
        ms /= (1 - loss * new) * (1 - threaded_loss * new)
        return replace(record_of(f"t{turn}", turn // 20, [3], ms), variant="threads", round_ms=[ms])

    for _ in range(repeats):
        pairs, luck = [], rng.lognormal(0, 0.02)
        for launch, own in enumerate(rng.lognormal(0, 0.001, 8)):
            pairs += [(reply(launch, i, True, own), reply(launch, i, False, 1)) for i in range(2)]
        bursts = enumerate(rng.random(40) < 1 / 3)
        pairs += [(piece(t, True, luck, b), piece(t, False, 1, b)) for t, b in bursts]
        rule = GateRule(tolerance=tolerance)
        yield judge_group({"a": Changes.between(pairs, has_threads=True)}, "", rule, True)


def false_alarms(gates):
    return np.mean([any(cell.verdict == "regressed" for cell in run.values()) for run in gates])


def verdict_shares(gates):
    verdicts = Counter(cell.verdict for run in gates for cell in run.values())
    return Counter({verdict: count / verdicts.total() for verdict, count in verdicts.items()})


def stalled_gates(chance, stall, repeats, seed=7):
    """Gates of one cell, whose rounds on the new build take `stall` times as long by `chance`.

    Each of ten launches has 4 whole replies of 100 rounds. A round has 3% of noise, and a reply
    3% more. The records go through the code that reads real ones.
    """
    rng = np.random.default_rng(seed)

    def reply(launch, index, new):
        stalls = np.where(rng.random(100) < chance * new, stall, 1)
        ms = (30 * stalls * rng.lognormal(0, 0.03, 100)).sum() * rng.lognormal(0, 0.03)
        return record_of(f"{launch}-{index}", launch, [3] * 100, ms, 50 * rng.lognormal(0, 0.02))

    for _ in range(repeats):
        places = product(range(10), range(4))
        pairs = [(reply(*place, True), reply(*place, False)) for place in places]
        yield judge_group({"a": Changes.between(pairs)}, "", GateRule(), True)


def record_of(prompt, launch, drafted, ms, prompt_ms=50.0, totals_only=False):
    """A reply in which every round that drafts has one token accepted."""
    accepted = [min(1, size) for size in drafted]
    tokens = 1 + len(drafted) + sum(accepted)
    return Record(
        prompt=prompt,
        content=prompt,
        block=prompt,
        launch=str(launch),
        prompt_n=10,
        prompt_ms=prompt_ms,
        predicted_n=tokens,
        token_count=tokens,
        predicted_ms=ms,
        draft_n=sum(drafted),
        draft_n_accepted=sum(accepted),
        drafted=[] if totals_only else drafted,
        accepted=[] if totals_only else accepted,
    )


def tune_trial(lab, rng, budget="12s"):
    """`specdec tune` on the stand-in. Returns its choice's share of the best k's true speed."""
    agreement, ms_per_k = round(rng.uniform(0.6, 0.85), 2), rng.uniform(1.5, 5)
    noise = {"noise_sd": PROMPT_SD / 2**0.5, "launch_sd": LAUNCH_SD / 2**0.5}
    lab.build(agreement=agreement, round_ms=20.0, ms_per_k=ms_per_k, journal=False, **noise)
    lab.prompts(96)
    lab.suite(decoding="max_tokens = 96")
    lab.specdec("tune", "--p-min", "0", "--budget", budget, "--out", lab.out)
    reply_ms = {SOLO: 95 * 20.0} | {
        f"t-small-k{k}": population(96, k, agreement, size=1000)[1].mean() * (20 + ms_per_k * k)
        for k in DEFAULT_K
    }
    return min(reply_ms.values()) / reply_ms[lab.read("tune.json")["targets"][0]["choice"]]
