"""Many requests at once: what they are taken to cost, and a client that falls behind."""

from itertools import count

import pytest

from pytest_specdec.measure import crowd
from pytest_specdec.prompts.prompt import Prompt


@pytest.mark.parametrize(("step_s", "is_behind"), [(0, False), (5, True)])
def test_a_client_whose_threads_run_late_is_behind(monkeypatch, step_s, is_behind):
    ticks = count()
    monkeypatch.setattr(crowd.time, "perf_counter", lambda: step_s * min(1, next(ticks)))
    answers, fell_behind = crowd.as_a_crowd(str, [1, 2, 3], 3)
    assert answers == ["1", "2", "3"]
    assert fell_behind == is_behind


@pytest.mark.parametrize(("waves", "seconds"), [({2: 2, 4: 4}, 64), ({1: 1, 4: 2}, 8)])
def test_a_wave_costs_what_smaller_ones_suggest(waves, seconds):
    prompts = [Prompt(id="p", messages=(("user", "hi"),))] * 64
    assert Pace(waves=waves).wave_s(prompts) == pytest.approx(seconds)
