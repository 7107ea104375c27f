"""What a bisection found, written for llama.cpp's issue tracker."""

import json

from pytest_specdec.abilities import Repeats
from pytest_specdec.jobs.bisect import Bisection
from pytest_specdec.registry import engine_module
from pytest_specdec.report.answers.gate import gate_sentence
from pytest_specdec.report.tables.table import (
    Column,
    Table,
    as_markdown,
    markdown_code,
    markdown_list,
    markdown_text,
)
from pytest_specdec.store import FORMAT, Store
from pytest_specdec.store.folder import plain

_WHERE_TO_LOOK = {
    "acceptance": "Compare `timings.draft_n_accepted` and `timings.draft_n`.",
    "round-cost": "Compare `timings.predicted_ms`, over a few runs.",
    "decode": "Compare `timings.predicted_ms`, over a few runs.",
    "prefill": "Compare `timings.prompt_ms`, over a few runs.",
    "waiting": "Compare the whole request's time with `timings`, over a few runs.",
    "threads": "Compare `timings.predicted_ms`, with several threads and with `-t 1`.",
    "counts": "Compare `timings`, but for its times.",
    "output": "Compare `tokens`.",
    "broken": "It fails on the bad build alone.",
}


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
    request = engine.greedy_request(found.prompt, config.decoding["max_tokens"])
    commands = engine.how_to_repeat(config, json.dumps(request, separators=(",", ":")), True)
    machine = config.hardware
    facts = [f"{machine.system}, {machine.cpu}, {', '.join(machine.gpus) or 'no GPU'}"]
    facts += [f"{file.name}: SHA-256 {file.sha256}" for file in (*config.target, *config.draft)]
    return [
        "## To see it",
        "Save this as a script, and run it with sh from the folder that holds the models. Put each "
        f"build's llama-server on PATH in turn. {_WHERE_TO_LOOK[str(found.fault.cause)]}",
        markdown_code(commands),
        markdown_list(facts),
    ]
