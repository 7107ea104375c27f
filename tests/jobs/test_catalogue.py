"""A seeded sample of the catalogue of faults. `python -m scripts.catalogue` runs it all."""

import random

import pytest

from tests.support import catalogue
from tests.support.faulty import FAULTS


def sample():
    """One path for each fault, and three for a sound server."""
    rng = random.Random(17)
    for path in (catalogue.HEALTH, catalogue.BUMP):
        yield pytest.param("none", path, id=f"none-{path.command}", marks=pytest.mark.sequence)
    for number, (fault, own) in enumerate(FAULTS.items()):
        paths = [path for name, path in catalogue.cases() if name == fault]
        paths = [path for path in paths if path.servers != "core"]  # those take real time
        paths = [path for path in paths if path.sampled or own.kind != "sound"]
        if number % 6:  # the other commands launch many servers
            paths = [path for path in paths if path.command in ("check", "final")] or paths
        for path in rng.sample(paths, 3 if fault == "none" else 1):
            marks = [pytest.mark.sequence] * (path == catalogue.BUMP)
            marks += [pytest.mark.slow] * (path.command in ("gate", "tune", "health"))
            if fault == "no cuts" and path.tools:  # a known miss, which docs/trust.md lists
                marks.append(pytest.mark.xfail(reason="under a grammar, it can end as unknown"))
            yield pytest.param(fault, path, id=f"{fault}-{path}", marks=marks)


@pytest.mark.parametrize(("fault", "path"), list(sample()))
def test_every_fault_is_convicted_and_every_sound_server_passes(lab, fault, path, monkeypatch):
    if FAULTS[fault].hangs:
        monkeypatch.setattr("pytest_specdec.engines.llamacpp.client._LATE_S", 1)
    outcome = catalogue.run(lab, fault, path)
    assert not catalogue.is_wrong(fault, path, outcome), outcome


def test_a_product_that_never_answers_fails_the_catalogue():
    excused = {
        case[0] for case in catalogue.cases() if not catalogue.is_wrong(*case, catalogue.UNSURE)
    }
    assert excused == {"rare stalls"}
