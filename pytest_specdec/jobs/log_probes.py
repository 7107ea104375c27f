"""Time the user's command with and without speculation, at the depths that a log has."""

import math
import time
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from pytest_specdec.analysis.session.counts import SHALLOW
from pytest_specdec.deadline import Countdown, seconds_left, within
from pytest_specdec.errors import SpecdecError
from pytest_specdec.jobs.job import Options, scratch_job
from pytest_specdec.jobs.selected_cells import prepare
from pytest_specdec.measure.group import Group
from pytest_specdec.measure.loop import Block, WayOfTiming, Work, measure, on_one_core, side_by_side
from pytest_specdec.measure.stop_rules.session import can_share_a_core
from pytest_specdec.prompts.conversations import filler
from pytest_specdec.prompts.prompt import Prompt
from pytest_specdec.records.pairs import Pair, on_one_clock, usable
from pytest_specdec.suite import cells_of, parse_suite

_PROBES, _REPLY_TOKENS = 8, 128
# One that any drafter guesses and one that none does, to tell a round's cost from a draft's.
_TASKS = (f"Repeat this code exactly, twice:\n{filler(250)}", "Write a long story about the sea.")


def probed(target: dict[str, Any], depths: Sequence[int], budget: float) -> list[Pair]:
    """Until the budget ends, or Ctrl-C."""
    suite = parse_suite({"name": "log", "target": target}, Path.cwd(), "check")
    cells = cells_of(suite, "final")
    levels = _levels(min(depths), max(depths))
    prompts = [probe for level in levels for probe in level]
    with scratch_job(suite, Options(budget=budget)) as job:
        prepare(job, cells)
        if reason := job.planner.why_absent(cells[-1]):
            raise SpecdecError(f"Give the command that wrote the log, since {reason}.")
        baseline, own = job.planner.arms(cells, prompts, purpose="log")
        group = job.rig.group([baseline, own], prompts)
        job.rig.progress.remaining = 2 * len(prompts)
        reserved = job.rig.reserved(own.device, own.cell.setup)
        with suppress(KeyboardInterrupt), reserved, within(budget):
            measure(group, _until_probed(group, levels))
    if not (pairs := usable(on_one_clock(own.pairs()))):
        why = own.failure or next((f.message for f in own.run.failures), "no probe was answered")
        raise SpecdecError(f"Your server can't be measured: {why}")
    return pairs


def _levels(shallowest: int, deepest: int) -> list[list[Prompt]]:
    """Each is twice as deep as the last, whose padding the server has cached."""
    halvings = int(math.log2(max(1, deepest / max(SHALLOW, shallowest))))
    each = max(len(_TASKS), _PROBES // (halvings + 1))
    return [
        [_probe(deepest >> halving, number) for number in range(each)]
        for halving in range(halvings, -1, -1)
    ]


def _probe(depth: int, number: int) -> Prompt:
    return Prompt(
        id=f"probe-{depth}-{number}",
        messages=(("user", f"Task {depth + number}. {_TASKS[number % len(_TASKS)]}"),),
        extra="depth",
        padded_to=depth,
        limit=_REPLY_TOKENS,
    )


def _until_probed(group: Group, levels: list[list[Prompt]]) -> Iterator[Work]:
    def blocks(left: Countdown) -> Iterator[Block]:
        for level in levels:
            began = time.monotonic()
            yield from ([probe] for probe in level if left() > 0)
            if time.monotonic() - began > left():  # the next would take longer still
                return

    def launch(timing: WayOfTiming) -> Work:
        work = Work.for_all(group.cells, [], seconds_left(), timing)
        return replace(work, choose=blocks, forks=False)

    if can_share_a_core(group):
        yield launch(on_one_core)
        if not group.why_not_on_one_core:
            return
    yield launch(side_by_side)
