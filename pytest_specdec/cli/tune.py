"""specdec tune."""

from __future__ import annotations

import re
from collections.abc import Callable
from dataclasses import asdict, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from pytest_specdec.cli import common, sources
from pytest_specdec.shell import folder_name
from pytest_specdec.suite.cells import with_baselines

if TYPE_CHECKING:
    from pytest_specdec.analysis.choice.decision import Standing
    from pytest_specdec.jobs.session import Session
    from pytest_specdec.jobs.tune import Tuning
    from pytest_specdec.jobs.tune_users import UsersTuner
    from pytest_specdec.suite import Cell


def _size(text: str) -> float:
    match = re.fullmatch(r"(\d+(?:\.\d+)?) ?([mg]?)(i?)b?", text.strip().lower())
    if not match:
        raise ValueError(f"{text!r} is not a size: write 16GB or 512MiB")
    return float(match[1]) * (1024 if match[3] else 1000) ** (2 if match[2] == "m" else 3)


def _listed(kind: Callable[[str], Any]) -> Callable[[str], list[Any]]:
    return lambda text: [kind(part) for part in text.split(",")]


@click.command(cls=sources.TakesCommand)
@sources.source_options
@common.suite_option
@click.option("--target", help="A GGUF file or hf: reference, in place of a suite.")
@click.option("--draft", "drafts", multiple=True, help="A drafter's file. May be repeated.")
@sources.traffic_options
@common.budget_option("How long to measure [10m].", default="10m")
@click.option("--memory", type=_size, metavar="SIZE", help="Leave out settings that need more.")
@click.option("--k", "ks", type=_listed(int), metavar="1,2,3", help="The draft lengths to try.")
@click.option("--p-min", type=_listed(float), metavar="0,0.75", help="The p-min values to try.")
@click.option("--ctx", type=int, help="The context size.")
@click.option(
    "--users",
    type=click.IntRange(1, 256),
    help="On vLLM, also find k for up to so many users [the command's --max-num-seqs].",
)
@common.server_option
@common.out_option
@common.data_option
@common.cells_option
def tune(
    suite: str | None,
    target: str | None,
    drafts: tuple[str, ...],
    prompts: tuple[str, ...],
    budget: float,
    memory: float | None,
    ks: list[int] | None,
    p_min: list[float] | None,
    max_tokens: int | None,
    ctx: int | None,
    users: int | None,
    words: tuple[str, ...],
    out: Path | None,
    **given: Any,
) -> None:
    """Look for a faster drafter, k, p-min or chain than your server has, and give it back."""
    from pytest_specdec.abilities import Tunes, needed
    from pytest_specdec.jobs.job import Job, engine_for, open_job
    from pytest_specdec.jobs.options import Options
    from pytest_specdec.jobs.outdated import drop_outdated
    from pytest_specdec.jobs.publish import publish, save_asked
    from pytest_specdec.jobs.session import Session
    from pytest_specdec.jobs.tune import Tuner
    from pytest_specdec.jobs.tune_grid import (
        drafters_of_files,
        suite_of_files,
        with_grid,
        with_own_drafters,
    )
    from pytest_specdec.report.answers.tune import schedule_answer, standings_table
    from pytest_specdec.report.printout import terminal_report
    from pytest_specdec.report.render.terminal import shown
    from pytest_specdec.store import FORMAT
    from pytest_specdec.suite import cells_of, parse_suite

    own, here = sources.target_from(given), Path.cwd()
    if sum(map(bool, (suite, target, own))) > 1 or (drafts and not (target or own)):
        raise click.UsageError(
            "Give your server, or --suite, or --target. --draft adds to the first or the last."
        )
    if own:
        drafters = {"drafter": drafters_of_files(drafts, here, own.get("command", ()))}
        base = parse_suite({"name": own["name"], "target": own | drafters}, here, "tune")
    elif target:
        base = parse_suite(suite_of_files(target, drafts, here), here, "tune")
    else:
        base = common.named_suite(suite)
    if any(one.url for one in base.target):
        raise click.UsageError(
            "tune restarts the server with other flags, so it needs its command, and not a URL."
        )
    decoding = {key: value for key, value in (("max_tokens", max_tokens), ("ctx", ctx)) if value}
    sets = [str(here / name) if (here / name).exists() else name for name in prompts]
    changes = {"decoding": decoding} | ({"prompts": {"sets": sets}} if sets else {})
    settings = with_grid(base, ks or (), p_min or (), changes)
    out = out or Path("reports") / ("tune" if target else f"{folder_name(settings.name)}-tune")
    options = Options(out=out, asked=common.asked(), **given)
    with open_job(settings, options) as job:
        written = cells_of(settings, "final")
        if len(settings.target) == 1 and any(cell.as_typed for cell in written):
            engine = needed(engine_for(job, options.server), Tunes, "suggest settings to try")
            found = engine.drafters_to_try(written[0])
            settings = with_own_drafters(settings, found, ks or (), p_min or ())
            job = Job(settings, options, job.store, job.screen)
        typed = [c for c in cells_of(settings, "final") if c.as_typed]
        chosen = common.chosen_cells(settings, ["final"], words)
        cells = with_baselines(
            [*(c for c in typed if any(c.setup == o.setup for o in chosen)), *chosen]
        )
        session, tunings = Session(job, cells), []
        session.prepare(announce=False)
        baselines = [cell for cell in cells if cell.is_baseline]
        for baseline in baselines:
            group = [cell for cell in cells if cell.baseline == baseline]
            by_users = _users_tuner(session, baseline, users)
            share = budget / len(baselines) / (2 if by_users else 1)
            tuner = Tuner(session.planner, session.entries, session.rig, group, share, memory)
            try:
                tunings.append(tuner.run(session.prompts.in_order(baseline.setup)))
            except KeyboardInterrupt:
                click.echo(_so_far(tunings, tuner.standings))
                raise
            if by_users:
                tunings[-1] = _with_schedule(tunings[-1], by_users, group, share)
        job.screen.status("specdec: writing the report")
        drop_outdated(job)
        save_asked(settings, options)
        summary = publish(out)
        stored = {decision.baseline.id: decision for decision in summary.decisions}
        tunings = [replace(own, decision=stored[own.baseline.id]) for own in tunings]
        answers = [_document(tuning) for tuning in tunings]
        tokens = summary.generated_tokens
        first = {key: answers[0][key] for key in ("outcome", "command", "diff")}
        document = {"format": FORMAT, **first, "generated_tokens": tokens, "targets": answers}
        job.store.save_json("tune.json", document)
    for tuning in (own for own in tunings if own.standings and common.is_verbose()):
        title = f"The settings for {tuning.baseline.entry.target_label}"
        click.echo(shown(standings_table(title, tuning.standings)) + "\n")
    schedules = [schedule_answer(own.schedule) for own in tunings if own.schedule]
    click.echo(terminal_report(summary, summary.cells, out, common.is_verbose(), schedules))
    raise SystemExit(summary.outcome.exit_status())


def _users_tuner(session: Session, baseline: Cell, users: int | None) -> UsersTuner | None:
    from pytest_specdec.abilities import SchedulesDrafts, needed
    from pytest_specdec.jobs.tune_users import UsersTuner

    planner = session.planner
    if users is None and isinstance(planner.engine, SchedulesDrafts):
        users = planner.launcher(baseline).users
    if not users or users == 1:
        return None
    engine = needed(planner.engine, SchedulesDrafts, "change k with the number of users")
    prompts = [own.turns()[0] for own in session.prompts.in_order(baseline.setup)]
    return UsersTuner(planner, engine, session.rig, prompts, users)


def _with_schedule(tuning: Tuning, tuner: UsersTuner, cells: list[Cell], seconds: float) -> Tuning:
    """Where no drafter pays for one user, none is tried with more."""
    choice = tuning.choice
    if not (choice.k_effective and choice.is_sound):
        return tuning
    chosen = next(cell for cell in cells if cell.id == choice.id)
    return replace(tuning, schedule=tuner.run(chosen, choice.k_effective, seconds))


def _document(tuning: Tuning) -> dict[str, Any]:
    choice, winner = tuning.choice, tuning.winner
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


def _so_far(finished: list[Tuning], standings: list[Standing]) -> str:
    from pytest_specdec.report.answers.tune import standings_table, tune_answer
    from pytest_specdec.report.render.terminal import as_text, shown

    blocks = [as_text(tune_answer(own.decision, common.asked())) for own in finished]
    if any(standing.prompts for standing in standings):
        known = [standing for standing in standings if standing.wall_speedup or standing.prompts]
        caution = "No winner was confirmed, and a leader may be lucky. Keep your setting for now."
        blocks += [shown(standings_table("The search so far", known)), caution]
    return "\n\n".join(blocks) or common.NOTHING_KNOWN
