"""Find the first build on which one cell got worse."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field

from pytest_specdec.analysis.gate_rule import GateCell
from pytest_specdec.errors import BuildError, SuiteError
from pytest_specdec.jobs.gate import GroupGate, Side
from pytest_specdec.jobs.session import Session
from pytest_specdec.jobs.workbench import Workbench
from pytest_specdec.records import RunConfig
from pytest_specdec.report.gate_report import gate_sentence
from pytest_specdec.server import conda, github
from pytest_specdec.server.locate import find_build
from pytest_specdec.suite import Cell


@dataclass(frozen=True)
class Step:
    build: str
    outcome: str  # good, bad or skipped
    detail: str


@dataclass(kw_only=True)
class Bisection:
    cell: Cell
    fault: GateCell
    steps: list[Step] = field(default_factory=list)
    last_good: str
    first_bad: str
    skipped_between: list[str] = field(default_factory=list)
    config: RunConfig | None = None  # the cell on the first bad build
    prompt: list[int] = field(default_factory=list)  # the ids on which the fault is plainest


def builds_between(good: str, bad: str) -> list[str]:
    """Every named build from one end to the other."""
    (source, low), (other, high) = (spec.partition(":")[::2] for spec in (good, bad))
    low, high = low.lstrip("b"), high.lstrip("b")
    if source != other or source not in ("conda", "github") or not (low + high).isdigit():
        raise SuiteError(
            "Give two numbered builds of one source (conda:7126 conda:9222), or list every "
            "build from the good one to the bad one."
        )
    if int(low) >= int(high):
        raise SuiteError(f"The good build, {good}, must be older than the bad one, {bad}.")
    if source == "github":
        return [github.name(number) for number in range(int(low), int(high) + 1)]
    inner = [number for number in conda.versions() if int(low) < number < int(high)]
    return [good, *map(conda.name, inner), bad]


def bisect(bench: Workbench, cells: Sequence[Cell], builds: Sequence[str]) -> Bisection | None:
    """`bench` has the ends as its --against and --server. None if they don't differ clearly."""
    say = bench.progress.screen.say
    session = Session(bench, cells)
    session.prepare()
    assert session.sides and isinstance(session.sides[0], Side)
    regressed = [cell for cell in cells if session.verdict(cell).verdict == "regressed"]
    if not regressed:
        for cell in cells:
            say(gate_sentence(session.verdict(cell)))
        return None
    cell = min(regressed, key=lambda cell: _weight(session.verdict(cell)))
    fault = session.verdict(cell)
    say(f"specdec: following {cell.id} ({fault.cause})")
    found = Bisection(cell=cell, fault=fault, last_good=builds[0], first_bad=builds[-1])
    found.config = session.result(cell).config
    found.prompt = session.gates[cell].plainest_prompt(cell)
    low, high, skipped = 0, len(builds) - 1, set[int]()
    while untried := [index for index in range(low + 1, high) if index not in skipped]:
        index = min(untried, key=lambda index: abs(2 * index - low - high))
        step, config = _try(bench, session.sides[0], builds[index], cell, fault)
        found.steps.append(step)
        say(f"specdec: {step.build} is {step.outcome}: {step.detail}")
        if step.outcome == "good":
            low = index
        elif step.outcome == "bad":
            high, found.config = index, config
        else:
            skipped.add(index)
    found.last_good, found.first_bad = builds[low], builds[high]
    found.skipped_between = list(builds[low + 1 : high])
    return found


def _weight(cell: GateCell) -> float:
    """The fault that is easiest to follow comes first."""
    return -math.inf if cell.cause in ("broken", "output") else _size(cell, cell.cause)[0] or 0


def _size(cell: GateCell, cause: str | None) -> tuple[float | None, tuple[float, float] | None]:
    """The change in what the fault moved, as a log in which lower is worse."""
    if cause == "acceptance":
        change, interval, sign = cell.tokens_per_round_change, cell.tokens_per_round_change_ci, 1
    elif cause == "prefill":
        change, interval, sign = cell.ttft_change, cell.ttft_change_ci, -1
    else:
        change, interval, sign = cell.change, cell.change_ci, 1
    ends = sorted(sign * math.log1p(max(end, -0.999999)) for end in interval or ())
    size = None if change is None else sign * math.log1p(change)
    return size, (ends[0], ends[1]) if ends else None


def _try(
    bench: Workbench, good: Side, spec: str, cell: Cell, fault: GateCell
) -> tuple[Step, RunConfig | None]:
    """Is this build nearer the good end or the bad one?"""
    try:
        side = Side("new", find_build(spec, bench.options.root), bench.suite.gate.new_args)
    except BuildError as error:
        return Step(spec, "skipped", str(error)), None
    halfway = (_size(fault, fault.cause)[0] or 0) / 2
    by_size = fault.cause not in ("broken", "output")

    def is_open(seen: GateCell) -> bool:
        if seen.id != cell.id or seen.cause == "broken" or not seen.launches:
            return False
        if not by_size:
            return (
                fault.cause == "output" and seen.cause != "output" and seen.prompts < fault.prompts
            )
        interval = _size(seen, fault.cause)[1]
        return interval is None or interval[0] < halfway < interval[1]

    cells = list(dict.fromkeys([cell.baseline, cell]))
    gate = GroupGate(bench, cells, good, side, len(cells), sequential=False)
    verdicts = gate.run(bench.options.budget or bench.suite.gate.budget, is_open)
    seen, config = verdicts[-1], bench.store.config(gate.entries[-1].run)
    size = _size(seen, fault.cause)[0]
    no_server = verdicts[0].cause == "broken" and not cell.is_baseline
    if no_server or (fault.cause != "broken" and size is None):
        return Step(spec, "skipped", " ".join(seen.notes).partition("\n")[0]), None
    if not by_size:
        bad = seen.cause == fault.cause
        detail = " ".join(seen.notes).partition("\n")[0] if bad else "it shows no such fault"
        return Step(spec, "bad" if bad else "good", detail), config
    assert size is not None
    detail = f"{math.expm1(size):+.1%}, and the bad end is {math.expm1(2 * halfway):+.1%}"
    detail += " (close to halfway)" * is_open(seen)
    return Step(spec, "bad" if size < halfway else "good", detail), config
