"""A client that falls behind many requests at once."""

from itertools import count

import pytest

from pytest_specdec.measure import concurrency


@pytest.mark.parametrize(("step_s", "is_behind"), [(0, False), (5, True)])
def test_a_client_whose_threads_run_late_is_behind(monkeypatch, step_s, is_behind):
    ticks = count()
    monkeypatch.setattr(concurrency.time, "perf_counter", lambda: step_s * min(1, next(ticks)))
    answers, fell_behind = concurrency.as_a_wave(str, [1, 2, 3], 3)
    assert answers == ["1", "2", "3"]
    assert fell_behind == is_behind
