"""Tune each target of a suite, and write what was found."""

from collections.abc import Callable, Sequence
from dataclasses import asdict, replace
from typing import Any

from pytest_specdec.abilities import SchedulesDrafts, Tunes, needed
from pytest_specdec.analysis.tuning import Standing
from pytest_specdec.errors import NOTHING_KNOWN
from pytest_specdec.jobs.job import Job, Options, open_job
from pytest_specdec.jobs.publish import publish_run
from pytest_specdec.jobs.selected_cells import prepare
from pytest_specdec.jobs.tuning.grid import with_own_drafters
from pytest_specdec.jobs.tuning.search import Tuner, Tuning
from pytest_specdec.jobs.tuning.users import UsersTuner
from pytest_specdec.records import Asked
from pytest_specdec.report.answers.tune import schedule_answer, standings_table, tune_answer
from pytest_specdec.report.printout import terminal_report
from pytest_specdec.report.render.terminal import as_text, shown
from pytest_specdec.store import FORMAT
from pytest_specdec.suite import Cell, Suite, cells_of
from pytest_specdec.suite.cells import with_baselines
from pytest_specdec.suite.grid import matching


def run_tune(
    suite: Suite,
    options: Options,
    words: tuple[str, ...],
    k: Sequence[int],
    p_min: Sequence[float],
    memory: float | None,
    say: Callable[[str], None],
) -> int:
    """`words` choose among the cells, and `memory` is a limit in bytes. Returns the exit status."""
    out = options.folder_for(suite)
    with open_job(suite, options) as job:
        written = cells_of(suite, "final")
        if len(suite.target) == 1 and any(cell.as_typed for cell in written):
            engine = needed(job.planner.engine, Tunes, "suggest settings to try")
            found = engine.drafters_to_try(written[0])
            suite = with_own_drafters(suite, found, k, p_min)
            job = replace(job, suite=suite)
        typed = [c for c in cells_of(suite, "final") if c.as_typed]
        chosen = matching(cells_of(suite, "final"), words)
        cells = with_baselines(
            [*(c for c in typed if any(c.setup == o.setup for o in chosen)), *chosen]
        )
        prepare(job, cells)
        baselines, tunings = [cell for cell in cells if cell.is_baseline], []
        for baseline in baselines:
            group = [cell for cell in cells if cell.baseline == baseline]
            by_users = _users_tuner(job, baseline)
            share = (options.budget or 0) / len(baselines) / (2 if by_users else 1)
            tuner = Tuner(job, group, share, memory)
            try:
                tunings.append(tuner.run())
            except KeyboardInterrupt:
                say(_so_far(tunings, tuner.standings, options.asked))
                raise
            if by_users:
                tunings[-1] = _with_schedule(tunings[-1], by_users, group, share)
        job.screen.status("specdec: writing the report")
        summary = publish_run(job)
        assert summary
        stored = {decision.baseline.id: decision for decision in summary.decisions}
        tunings = [replace(own, decision=stored[own.decision.baseline.id]) for own in tunings]
        answers = [_document(tuning) for tuning in tunings]
        tokens = summary.generated_tokens
        first = {key: answers[0][key] for key in ("outcome", "command", "diff")}
        document = {"format": FORMAT, **first, "generated_tokens": tokens, "targets": answers}
        job.store.save_json("tune.json", document)
    for tuning in (own for own in tunings if own.standings and options.detail):
        title = f"The settings for {tuning.decision.baseline.entry.target_label}"
        say(shown(standings_table(title, tuning.standings)) + "\n")
    schedules = [schedule_answer(own.schedule) for own in tunings if own.schedule]
    say(terminal_report(summary, summary.cells, out, options.detail, schedules))
    return summary.outcome.exit_status()


def _users_tuner(job: Job, baseline: Cell) -> UsersTuner | None:

    planner, users = job.planner, job.options.users
    if users is None and isinstance(planner.engine, SchedulesDrafts):
        users = planner.launcher(baseline).users
    if not users or users == 1:
        return None
    engine = needed(planner.engine, SchedulesDrafts, "change k with the number of users")
    prompts = [own.turns()[0] for own in job.prompts.in_order(baseline.setup)]
    return UsersTuner(job, engine, prompts, users)


def _with_schedule(tuning: Tuning, tuner: UsersTuner, cells: list[Cell], seconds: float) -> Tuning:
    """Where no drafter pays for one user, none is tried with more."""
    choice = tuning.decision.choice
    if not (choice.k_effective and choice.is_sound):
        return tuning
    chosen = next(cell for cell in cells if cell.id == choice.id)
    return replace(tuning, schedule=tuner.run(chosen, choice.k_effective, seconds))


def _document(tuning: Tuning) -> dict[str, Any]:
    choice, winner = tuning.decision.choice, tuning.winner
    return {
        "outcome": tuning.decision.outcome,
        "gain": tuning.decision.gain,
        "gain_ci": tuning.decision.gain_ci,
        "diff": choice.config and choice.config.diff
        if tuning.decision.outcome == "change"
        else None,
        "evidence": [vars(own) for own in tuning.decision.evidence],
        "choice": choice.id,
        "drafter": choice.entry.drafter,
        "command": choice.config and choice.config.to_paste,
        "winner": winner and winner.id,
        "wall_speedup": winner and winner.wall_speedup,
        "wall_speedup_ci": winner and winner.wall_speedup_ci,
        "lossless": winner and winner.lossless,
        "schedule": tuning.schedule and asdict(tuning.schedule),
        "standings": [vars(standing) for standing in tuning.standings],
    }


def _so_far(finished: list[Tuning], standings: list[Standing], asked: Asked) -> str:

    blocks = [as_text(tune_answer(own.decision, asked)) for own in finished]
    if any(standing.prompts for standing in standings):
        known = [standing for standing in standings if standing.wall_speedup or standing.prompts]
        caution = "No winner was confirmed, and a leader may be lucky. Keep your setting for now."
        blocks += [shown(standings_table("The search so far", known)), caution]
    return "\n\n".join(blocks) or NOTHING_KNOWN
