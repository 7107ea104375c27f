"""Timing in slices, from known truth."""

from collections import Counter
from contextlib import closing

import psutil
import pytest

from pytest_specdec.jobs.job import scratch_job
from pytest_specdec.jobs.options import Options
from pytest_specdec.jobs.session import Session
from pytest_specdec.suite import cells_of, load_suite
from tests.support.lab import CELL, DRAFTING, wait_for


def test_whole_replies_overrule_slices_that_miss_a_slowdown(lab):
    lab.build(long_replies_cost=1.3)
    assert "from what its slices predict" in lab.check("--", *DRAFTING)[1]
    assert lab.own()["round_ms"] == pytest.approx(39, rel=0.01)


def test_the_fixed_protocol_takes_slices_only_when_asked(lab):
    assert (lab.run()[CELL]["timing"], lab.journal("slice")) == ("replies", [])
    lab.suite(tables='[measure]\ntiming = "slices"')
    cell = lab.run(fresh=True)[CELL]
    assert (cell["timing"], cell["round_ms"]) == ("slices", pytest.approx(30, rel=0.01))


def test_a_precision_finer_than_the_slices_own_error_is_still_reached(lab):
    lab.build(spread=0.01, journal=False)
    lab.prompts(300)
    lab.suite(decoding="max_tokens = 256")
    cell = lab.run(precision=0.018)[CELL]
    assert cell["timing"] == "slices"
    assert cell["n"] < 200
    assert cell["speedup_ci"][1] / cell["speedup"] <= 1.018


def test_a_cell_takes_its_turns_next_to_itself_on_the_other_build(lab):
    lab.gate("build", server=lab.build("new"))
    asked = [
        (request["time"], name, request["k"])
        for name in ("build", "new")
        for request in lab.journal("timed", name)
    ]
    _, builds, ks = zip(*sorted(asked), strict=True)
    assert ks[::2] == ks[1::2]
    firsts = Counter(zip(builds[::2], builds[1::2], strict=True))
    assert set(firsts) == {("build", "new"), ("new", "build")}
    assert min(firsts.values()) > 0.4 * firsts.total()


def test_a_server_that_waits_is_kept_off_the_cpu(lab):
    cells = cells_of(suite := load_suite("specdec.toml"), "final")
    with scratch_job(suite, Options()) as job:
        session = Session(job, cells)
        arms = [session.planner.arm(cell, []) for cell in cells]
        with closing(pool := session.rig.pool):
            first, second = (pool.start(arm, "").endpoint.processes()[0] for arm in arms)
            for arm, waiting, timed in ((arms[0], second, first), (arms[1], first, second)):
                pool.give_way_to(arm)
                wait_for(lambda own=waiting: own.status() == psutil.STATUS_STOPPED)
                assert timed.status() != psutil.STATUS_STOPPED
    assert not (first.is_running() or second.is_running())


def test_the_slices_of_one_turn_are_not_used():
    def piece(turn, drafted, round_ms):
        rounds = {"drafted": drafted, "round_ms": round_ms}
        return Slice(launch="a", turn=turn, prefill_n=1, prefill_ms=1, **rounds)

    turns = [(piece(n, [2] * 3, [30, 31, 29 + n]), piece(n, [0] * 2, [20, 20])) for n in (0, 1)]
    assert round_costs(turns[:1]) is None
    assert round_costs(turns).costs[-1] == pytest.approx(1.5, abs=0.02)
