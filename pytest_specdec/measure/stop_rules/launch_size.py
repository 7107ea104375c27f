"""How much a launch does, for every stop rule that takes several.

An interval rests on the number of launches, but each has to load its servers first.
"""

from collections.abc import Sequence
from statistics import fmean

from pytest_specdec.measure.arm import Arm

_WORK_PER_LOAD = 9  # so that loading is about a tenth of the time
_RECENT = 12  # records


def launch_size(wanted: float, loading: float, most: float) -> float:
    """`wanted`, or up to `most` where loading is slow. All are in seconds, or all in prompts."""
    return max(wanted, min(_WORK_PER_LOAD * loading, most))


def loading_in_seconds(arms: Sequence[Arm]) -> float:
    return sum(arm.load_s for arm in arms)


def loading_in_prompts(arms: Sequence[Arm]) -> float:
    """0 until a prompt has run."""
    recent = [arm.run.records[-_RECENT:] for arm in arms if arm.run.records]
    prompt_ms = sum(fmean(r.prompt_ms + r.predicted_ms for r in own) for own in recent)
    return 1000 * loading_in_seconds(arms) / prompt_ms if prompt_ms else 0
