"""specdec tune."""

from __future__ import annotations

import re
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from pytest_specdec.cli import common
from pytest_specdec.shell import folder_name, inert
from pytest_specdec.suite.cells import with_baselines

if TYPE_CHECKING:
    from pytest_specdec.jobs.tune import Tuning


def _size(text: str) -> float:
    match = re.fullmatch(r"(\d+(?:\.\d+)?) ?([mg]?)(i?)b?", text.strip().lower())
    if not match:
        raise ValueError(f"{text!r} is not a size: write 16GB or 512MiB")
    return float(match[1]) * (1024 if match[3] else 1000) ** (2 if match[2] == "m" else 3)


def _listed(kind: Callable[[str], Any]) -> Callable[[str], list[Any]]:
    return lambda text: [kind(part) for part in text.split(",")]


@click.command()
@common.suite_option
@click.option("--target", help="A GGUF file or hf: reference, in place of a suite.")
@click.option("--draft", "drafts", multiple=True, help="A drafter's file. May be repeated.")
@click.option("--prompts", multiple=True, help="A prompt file or set. May be repeated.")
@common.budget_option("How long to measure.", default="10m")
@click.option("--memory", type=_size, metavar="SIZE", help="Leave out settings that need more.")
@click.option("--k", "ks", type=_listed(int), metavar="1,2,3", help="The draft lengths to race.")
@click.option("--p-min", type=_listed(float), metavar="0,0.75", help="The p-min values to race.")
@click.option("--max-tokens", type=int, help="The length of a reply.")
@click.option("--ctx", type=int, help="The context size.")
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
    words: tuple[str, ...],
    out: Path | None,
    **given: Any,
) -> None:
    """Find the fastest drafter, draft quant, k and p-min, and print the command for it."""
    from pytest_specdec.jobs.job import open_job
    from pytest_specdec.jobs.options import Options
    from pytest_specdec.jobs.outdated import drop_outdated
    from pytest_specdec.jobs.publish import publish
    from pytest_specdec.jobs.session import Session
    from pytest_specdec.jobs.tune import Tuner
    from pytest_specdec.jobs.tune_grid import suite_of_files, with_grid
    from pytest_specdec.report.terminal import wrapped
    from pytest_specdec.report.warnings import warnings_for
    from pytest_specdec.store import FORMAT
    from pytest_specdec.suite import parse_suite

    if (suite and target) or (drafts and not target):
        raise click.UsageError("Give either --suite, or --target with any --draft files.")
    here = Path.cwd()
    base = (
        parse_suite(suite_of_files(target, drafts, here), here, "tune")
        if target
        else common.named_suite(suite)
    )
    decoding = {key: value for key, value in (("max_tokens", max_tokens), ("ctx", ctx)) if value}
    sets = [str(here / name) if (here / name).exists() else name for name in prompts]
    changes = {"decoding": decoding} | ({"prompts": {"sets": sets}} if sets else {})
    settings = with_grid(base, ks or (), p_min or (), changes)
    cells = with_baselines(common.chosen_cells(settings, ["final"], words))
    out = out or Path("reports") / ("tune" if target else f"{folder_name(settings.name)}-tune")
    options = Options(out=out, **given)
    with open_job(settings, options) as job:
        session, tunings = Session(job, cells), []
        session.prepare(announce=False)
        baselines = [cell for cell in cells if cell.is_baseline]
        for baseline in baselines:
            group = [cell for cell in cells if cell.baseline == baseline]
            share = budget / len(baselines)
            tuner = Tuner(session.planner, session.entries, session.rig, group, share, memory)
            tunings.append(tuner.run(session.prompts.conversations(baseline.setup.prompts)))
        drop_outdated(job)
        summary = publish(out)
        answers = [_document(tuning) for tuning in tunings]
        tokens = summary.generated_tokens
        job.store.save_json(
            "tune.json", {"format": FORMAT, "generated_tokens": tokens, "targets": answers}
        )
    for text in warnings_for([tuning.baseline for tuning in tunings]):
        click.echo(wrapped(text, "Warning: "))
    click.echo("\n\n".join(map(_text, tunings)))
    click.echo(f"\n{tokens:,} tokens generated. Report: {out / 'report.html'}")
    raise SystemExit(1 if any(tuning.baseline.status != "ok" for tuning in tunings) else 0)


def _document(tuning: Tuning) -> dict[str, Any]:
    choice, winner = tuning.choice, tuning.winner
    return {
        "choice": choice.id,
        "drafter": choice.entry.drafter,
        "command": choice.config and choice.config.to_paste,
        "winner": winner and winner.id,
        "wall_speedup": winner and winner.wall_speedup,
        "wall_speedup_ci": winner and winner.wall_speedup_ci,
        "lossless": winner and winner.lossless,
        "standings": [vars(standing) for standing in tuning.standings],
    }


def _text(tuning: Tuning) -> str:
    from pytest_specdec.report.sentences import cell_sentence
    from pytest_specdec.report.table import estimate, table
    from pytest_specdec.report.terminal import shown, wrapped

    choice, winner = tuning.choice, tuning.winner
    if choice.status != "ok" or choice.config is None:
        return wrapped(cell_sentence(choice))
    standings = table(
        "",
        f"The race for {tuning.baseline.entry.target_label}",
        tuning.standings,
        [
            ("setting", "", lambda s: s.id),
            ("prompts", "d", lambda s: s.prompts),
            ("wall speedup", ".2f", lambda s: s.wall_speedup),
            ("outcome", "", lambda s: s.outcome[:44]),
        ],
    )
    answer = "Use no drafter." if choice.is_baseline else f"Use {choice.id}."
    if winner and winner.status != "ok":
        answer += f" {cell_sentence(winner)}"
    elif winner:
        who = f"The best setting, {winner.id}, has" if choice.is_baseline else "It has"
        answer += (
            f" {who} a wall speedup of {estimate(winner.wall_speedup, winner.wall_speedup_ci)} on "
            f"{winner.n} prompts that the search didn't use. Output: {winner.lossless}."
        )
    race = [shown(standings)] if standings.rows else []
    return "\n\n".join([*race, wrapped(answer), inert(str(choice.config.to_paste))])
