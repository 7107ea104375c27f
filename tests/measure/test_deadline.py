"""A budget is a deadline. The clocked engine shows that by its own clock, so no test is timed."""

import pytest

from tests.support import clocked
from tests.support.clocked import World
from tests.support.lab import DRAFTING


@pytest.fixture(autouse=True)
def engine(register_engine):
    register_engine("clocked", clocked.__name__)


@pytest.mark.deadline
@pytest.mark.parametrize("command", ["check", "tune"])
@pytest.mark.parametrize("minutes", [5, 12])
def test_a_command_ends_within_its_budget(lab, command, minutes):
    world = World(load_s=30, dearer_beyond=20_000)
    clocked.run(lab, world, command=command, budget=f"{minutes}m")
    assert world.now <= 1.1 * 60 * minutes + 5


@pytest.mark.deadline
def test_a_launch_that_doesnt_fit_is_said_after_the_first_load(lab):
    world = World(load_s=60)
    output = clocked.run(lab, world, budget="90s", expected=4)
    assert world.now == 60
    assert (
        "the budget doesn't fit one launch of its 2 servers, since loading one takes 60 s" in output
    )


def test_a_hang_costs_one_request(lab, monkeypatch):
    monkeypatch.setattr("pytest_specdec.engines.llamacpp.client._LATE_S", 1)
    lab.build(token_ms=1.0, round_ms=1.5, prefill_ms=0.01)
    lab.prompts(4)
    lab.faults(cell={"on": "<2>", "do": "hang", "chat": True})
    status, output = lab.check("--", *DRAFTING)
    assert status == 1
    assert "The server hung on p2." in output
    assert lab.own()["losslessness"]["verdict"] == "identical"
    assert lab.own()["n"] == 3
    assert len(lab.journal("start")) == 3


@pytest.mark.slow
def test_a_hang_on_waking_is_a_finding(lab, monkeypatch):
    monkeypatch.setattr("pytest_specdec.engines.llamacpp.client._LATE_S", 1)
    lab.build(module="faulty", fault="hangs on waking", clock=0.05)
    status, output = lab.check("--health", "--", *DRAFTING, "-c", 1024, "--sleep-idle-seconds", 1)
    assert status == 1
    assert "the server hung" in output


def test_ctrl_c_during_the_health_probes_tells_what_has_failed(lab, monkeypatch):
    def press(*_):
        raise KeyboardInterrupt

    monkeypatch.setattr("pytest_specdec.measure.sequence.moves.Moves._fill", press)
    lab.build(module="faulty", fault="images abort it")
    status, output = lab.check("--health", "--", *DRAFTING, "-c", 1024, "--mmproj", "draft.gguf")
    assert status == 1
    assert "the server crashed" in output
