"""Successive halving: most of the tokens go to the settings that are hard to tell apart."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import TypeVar

from pytest_specdec.analysis.sample import Sample
from pytest_specdec.analysis.speedup import wall_speedup

PROMPTS_PER_LAUNCH = 4
CONFIRM_LAUNCHES = 6
_LAUNCHES_BY_SURVIVORS = ((17, 1), (9, 2), (5, 3), (3, 4), (2, 5))
_T = TypeVar("_T")


@dataclass(frozen=True)
class Heat:
    runners: int
    launches: int


def heats(settings: int) -> list[Heat]:
    plan = []
    while settings > 1:
        launches = next(n for least, n in _LAUNCHES_BY_SURVIVORS if settings >= least)
        plan.append(Heat(settings, launches))
        settings = (settings + 1) // 2
    return plan


def ranked(samples: Mapping[_T, Sample]) -> list[_T]:
    """Fastest first. They ran the same prompts beside one baseline."""
    timed = {setting: sample for setting, sample in samples.items() if len(sample)}
    return sorted(timed, key=lambda setting: -wall_speedup(timed[setting])[0])
