"""Cut a sequence down to the fewest steps that still show its fault."""

from collections.abc import Callable, Iterator

from pytest_specdec.measure.sequence.plays import Moment


def likely_parts(whole: list[Moment]) -> Iterator[list[Moment]]:
    """The last step, then more and more before it, after the first request that was the same."""
    same = [steps for steps in whole[:-1] if steps[0].request == whole[-1][0].request][:1]
    size = 1
    while size + len(same) < len(whole):
        yield [*same * (size > 1), *whole[-size:]]
        size *= 3
    yield whole


def leave_out_the_needless(moments: list[Moment], shows: Callable[[list[Moment]], bool]) -> None:
    """Halves, then quarters, then single steps, for as long as the fault still `shows`."""
    size = (len(moments) - 1) // 2 or 1
    while size:
        at = 0
        while at + size < len(moments):
            if shows(fewer := moments[:at] + moments[at + size :]):
                moments = fewer
            else:
                at += size
        size //= 2
