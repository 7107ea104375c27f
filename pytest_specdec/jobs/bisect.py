"""Find the first build on which one cell got worse, and write the bug report."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field

from pytest_specdec.abilities import NamesBuilds, Repeats, needed
from pytest_specdec.analysis.change.gate_rule import GateCell
from pytest_specdec.engine import at_temperature_0
from pytest_specdec.errors import BuildError, UnreachableError
from pytest_specdec.jobs.gate import GroupGate, Side
from pytest_specdec.jobs.job import Job
from pytest_specdec.jobs.selected_cells import SelectedCells
from pytest_specdec.records import GateRule, RunConfig
from pytest_specdec.registry import DEFAULT_ENGINE, engine_module
from pytest_specdec.report.answers.gate import gate_sentence
from pytest_specdec.report.tables.table import (
    Column,
    Table,
    as_markdown,
    estimate,
    markdown_code,
    markdown_list,
    markdown_text,
)
from pytest_specdec.store import FORMAT, Store
from pytest_specdec.store.folder import plain
from pytest_specdec.suite import Cell

_PRESENT_OR_NOT = ("broken", "output", "counts")  # causes that have no size


@dataclass(frozen=True)
class TriedBuild:
    build: str
    outcome: str  # good, bad, skipped or unplaced
    detail: str
    sure: bool = True  # or the budget ended before it was clear


@dataclass(kw_only=True)
class Bisection:
    cell: Cell
    fault: GateCell
    steps: list[TriedBuild] = field(default_factory=list)
    last_good: str
    first_bad: str
    skipped_between: list[str] = field(default_factory=list)
    stopped: bool = False  # by Ctrl-C
    config: RunConfig | None = None  # the cell on the first bad build
    prompt: list[int] = field(default_factory=list)  # the ids on which the fault is plainest


def builds_between(good: str, bad: str, engine: str = DEFAULT_ENGINE) -> list[str]:
    """Every named build from one end to the other."""
    return needed(engine_module(engine), NamesBuilds, "list builds").builds_between(good, bad)


def bisect(job: Job, cells: Sequence[Cell], builds: Sequence[str]) -> Bisection | None:
    """`job` has the ends as its --against and --server. None if they don't differ clearly."""
    say = job.screen.say
    ends = SelectedCells(job, cells)
    ends.prepare()
    assert ends.sides and isinstance(ends.sides[0], Side)
    regressed = [cell for cell in cells if ends.verdict(cell).verdict == "regressed"]
    if not regressed:
        for cell in cells:
            say(gate_sentence(ends.verdict(cell)))
        return None
    cell = min(regressed, key=lambda cell: _weight(ends.verdict(cell)))
    fault = ends.verdict(cell)
    say(f"specdec: following {cell.id} ({fault.cause})")
    found = Bisection(cell=cell, fault=fault, last_good=builds[0], first_bad=builds[-1])
    found.config = ends.result(cell).config
    found.prompt = ends.gates[cell].plainest_prompt(cell)
    low, high, skipped = 0, len(builds) - 1, set[int]()
    while untried := [index for index in range(low + 1, high) if index not in skipped]:
        index = min(untried, key=lambda index: abs(2 * index - low - high))
        try:
            step, config = _try(job, ends.sides[0], builds[index], cell, fault)
        except KeyboardInterrupt:
            found.stopped = True
            break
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
    return -math.inf if cell.cause in _PRESENT_OR_NOT else cell.change_for(cell.cause).size or 0


def _try(
    job: Job, good: Side, spec: str, cell: Cell, fault: GateCell
) -> tuple[TriedBuild, RunConfig | None]:
    """Gate one build against the good end, until it is placed or its budget is spent."""
    planner = job.planner_for(spec, job.suite.gate.new_args)
    try:
        planner.prepares.locate()
    except UnreachableError:
        raise  # a rate limit says nothing about the build
    except BuildError as error:
        return TriedBuild(spec, "skipped", str(error)), None
    cells = list(dict.fromkeys([cell.baseline, cell]))
    rule = GateRule(cells=len(cells), sequential=False)
    gate = GroupGate(job, cells, good, Side("new", planner), rule)

    def is_open(seen: GateCell) -> bool:
        is_running = seen.id == cell.id and seen.cause != "broken" and seen.launches > 0
        return is_running and not _place(spec, seen, fault).sure

    budget = job.options.budget or job.suite.gate.budget
    verdicts = gate.run(
        budget,
        is_open,
        checks_threads=fault.cause == "threads",
        hunts=fault.cause in _PRESENT_OR_NOT,
    )
    if verdicts[0].cause == "broken" and not cell.is_baseline:
        return TriedBuild(spec, "skipped", _first_line(verdicts[-1])), None
    return _place(spec, verdicts[-1], fault), job.store.config(gate.entries[-1].run)


def _place(build: str, seen: GateCell, fault: GateCell) -> TriedBuild:
    if fault.cause in _PRESENT_OR_NOT:
        return _place_by_presence(build, seen, fault)
    return _place_by_size(build, seen, fault)


def _place_by_presence(build: str, seen: GateCell, fault: GateCell) -> TriedBuild:
    """A build is good only once it has got through the prompts that showed the fault."""
    if seen.cause == fault.cause:
        return TriedBuild(build, "bad", _first_line(seen))
    if not seen.launches:
        return TriedBuild(build, "skipped", _first_line(seen))
    if doubt := next((own for own in seen.findings if own.kind == "unconfirmed"), None):
        return TriedBuild(build, "unplaced", doubt.message, sure=False)
    if needed := max((finding.requests for finding in fault.findings), default=0):
        if seen.steps < needed:
            detail = f"it got through {seen.steps} of the {needed} requests that showed the fault"
            return TriedBuild(build, "unplaced", f"{detail}. Raise --budget", sure=False)
    elif seen.prompts < fault.prompts:
        detail = f"it ran {seen.prompts} of the {fault.prompts} prompts that showed the fault"
        return TriedBuild(build, "unplaced", f"{detail}. Raise --budget", sure=False)
    if fault.cause == "output" and seen.output == "unchecked":
        return TriedBuild(build, "unplaced", _first_line(seen), sure=False)
    return TriedBuild(build, "good", "it shows no such fault")


def _place_by_size(build: str, seen: GateCell, fault: GateCell) -> TriedBuild:
    _, change, ends = seen.change_for(fault.cause)
    if change is None:
        return TriedBuild(build, "skipped", _first_line(seen))
    whole = fault.change_for(fault.cause).size or 0
    halfway = math.sqrt(1 + whole) - 1  # as a ratio
    sure = ends is not None and not ends[0] < halfway < ends[1]
    detail = f"{estimate(change, ends, '+.1%')}, and the bad end is {whole:+.1%}"
    detail += "" if sure else " (close to halfway)"
    return TriedBuild(build, "bad" if change < halfway else "good", detail, sure)


def _first_line(cell: GateCell) -> str:
    faults = (own.headline or own.message for own in cell.findings if own.fails)
    return " ".join([*faults, *cell.notes]).partition("\n")[0]


def conclusion(found: Bisection) -> str:
    text = f"The first bad build is {found.first_bad}; {found.last_good} is good."
    near = {found.last_good, *found.skipped_between, found.first_bad}
    unsure = [step.build for step in found.steps if step.build in near and not step.sure]
    if unsure:
        text = (
            f"The first bad build may be {found.first_bad}, but {' and '.join(unsure)} could not "
            "be placed for sure. Run it again with a larger --budget."
        )
    if untried := [build for build in found.skipped_between if build not in unsure]:
        text += f" It may be one that couldn't be tried: {', '.join(untried)}."
    return text


def write_bug_report(found: Bisection, store: Store) -> str:
    columns = [Column("build"), Column("result"), Column("against the good end")]
    steps = Table("", "", columns, [(s.build, s.outcome, s.detail) for s in found.steps])
    title = f"{found.cell.id}: {found.fault.cause} regression in {found.first_bad}"
    blocks = [
        f"# {markdown_text(title)}",
        markdown_text(conclusion(found)),
        markdown_text(f"Between the two ends: {gate_sentence(found.fault)}"),
        *(_script_of(found, store) or _how_to_see_it(found)),
        *(["## Builds tried", as_markdown(steps)] if found.steps else []),
    ]
    store.files.write("bug-report.md", "\n\n".join(blocks).encode() + b"\n")
    document = {
        "format": FORMAT,
        "cell": found.cell.id,
        "cause": found.fault.cause,
        "last_good": found.last_good,
        "first_bad": found.first_bad,
        "skipped_between": found.skipped_between,
        "steps": [plain(step) for step in found.steps],
    }
    store.save_json("bisect.json", document)
    return "bug-report.md"


def _script_of(found: Bisection, store: Store) -> list[str]:
    """Where the seeded sequence showed the fault."""
    for script in filter(None, (finding.script for finding in found.fault.findings)):
        told = "Save this as a script, put each build's program in it in turn, and run it with sh."
        return ["## To see it", told, markdown_code(store.files.read(script).decode())]
    return []


def _how_to_see_it(found: Bisection) -> list[str]:
    config = found.config
    if not (config and isinstance(engine := engine_module(config.engine), Repeats)):
        return []
    request = at_temperature_0(found.prompt, config)
    commands = engine.script_of(config, [request], "One server, one request.", portable=True)
    machine = config.hardware
    facts = [f"{machine.system}, {machine.cpu}, {', '.join(machine.gpus) or 'no GPU'}"]
    facts += [f"{file.name}: SHA-256 {file.sha256}" for file in (*config.target, *config.draft)]
    return [
        "## To see it",
        "Save this as a script, and run it with sh from the folder that holds the models. Put each "
        f"build's program on PATH in turn. {engine.what_to_compare(str(found.fault.cause))}",
        markdown_code(commands),
        markdown_list(facts),
    ]
