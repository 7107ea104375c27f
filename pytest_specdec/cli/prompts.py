"""specdec prompts."""

import json
from collections import Counter
from pathlib import Path
from typing import TextIO

import click

from pytest_specdec.cli import common
from pytest_specdec.errors import PromptError
from pytest_specdec.prompts.conversations import conversations_in
from pytest_specdec.prompts.prompt import Prompt


@click.group()
def prompts() -> None:
    """Look at prompt sets, and choose from them."""


def _read(sets: tuple[str, ...], data_dir: Path | None) -> list[Prompt]:
    from pytest_specdec.prompts.sets import read_sets

    found = read_sets(sets, Path.cwd(), data_dir)
    for note in found.notes:
        click.echo(note, err=True)
    return found.prompts


def _as_row(prompt: Prompt) -> dict[str, object]:
    named: dict[str, object] = {"id": prompt.id, "domain": prompt.domain}
    if prompt.route:
        return named | prompt.original | {"recorded": {"route": prompt.route}}
    if prompt.later_turns:
        *system, (_, first) = prompt.messages
        return named | dict(system) | {"turns": [first, *prompt.later_turns]}
    if prompt.messages == (("user", prompt.text),) and not prompt.chat:
        return named | {"prompt": prompt.text}
    return named | prompt.request


def _print(chosen: list[Prompt], file: TextIO | None = None) -> None:
    for prompt in chosen:
        click.echo(json.dumps(_as_row(prompt), ensure_ascii=False), file)


def _by_domain(chosen: list[Prompt]) -> str:
    return ", ".join(f"{n} {name}" for name, n in sorted(Counter(p.domain for p in chosen).items()))


@prompts.command()
@click.argument("sets", nargs=-1, required=True)
@common.data_option
def show(sets: tuple[str, ...], data_dir: Path | None) -> None:
    """Print SETS (files or names) as a suite would read them, in JSON Lines."""
    from pytest_specdec.shell import counted

    found = _read(sets, data_dir)
    _print(found)
    count = len(conversations_in(found))
    threads = f" in {counted(count, 'conversation')}" if count < len(found) else ""
    click.echo(f"{len(found)} prompts{threads}: {_by_domain(found)}", err=True)


@prompts.command()
@click.argument("sets", nargs=-1, required=True)
@click.option("-n", "--count", type=click.IntRange(2), required=True, help="How many to choose.")
@click.option("--per-domain", is_flag=True, help="Choose that many from each domain.")
@click.option("-o", "--out", type=Path, help="A new JSON Lines file [standard output].")
@common.data_option
def select(
    sets: tuple[str, ...], count: int, per_domain: bool, out: Path | None, data_dir: Path | None
) -> None:
    """Choose the least alike prompts of SETS, and compare them with 20 random draws."""
    from pytest_specdec.prompts import diversity
    from pytest_specdec.prompts.diversity import embed
    from pytest_specdec.records.index import grouped

    if out and any(out.resolve() == Path(name).resolve() for name in sets):
        raise PromptError(f"{out} is one of the inputs. Choose another name for the output.")
    chosen = []
    pools = grouped(_read(sets, data_dir), lambda prompt: prompt.domain if per_domain else "all")
    for name, pool in pools.items():
        vectors = embed([prompt.text for prompt in pool])
        rows = diversity.select(vectors, count)
        chosen += [pool[row] for row in rows]
        found = diversity.against_random(name, vectors, rows)
        click.echo(
            f"{name}: {found.chosen} of {found.pool}, mean similarity {found.diverse:.3f} against "
            f"{found.random:.3f} (sd {found.random_sd:.3f}) at random",
            err=True,
        )
    if out is None:
        _print(chosen)
        return
    try:
        with out.open("w", encoding="utf-8") as file:
            _print(chosen, file)
    except OSError as error:
        raise PromptError(f"Can't write {out}: {error.strerror}. Choose another place.") from error
    click.echo(f"Wrote {out}: {_by_domain(chosen)}", err=True)
