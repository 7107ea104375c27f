"""Options and error handling that the commands share."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, TypeVar

import click

from pytest_specdec.errors import SpecdecError, SuiteError, disk_trouble_explained
from pytest_specdec.suite import Cell, Suite, cells_of
from pytest_specdec.suite.loading import suite_or_default
from pytest_specdec.suite.schema import seconds

BAD_INPUT = 4  # as pytest has it
INTERRUPTED = 130
_F = TypeVar("_F", bound=Callable[..., Any])


class Commands(click.Group):
    def invoke(self, ctx: click.Context) -> Any:
        try:
            with disk_trouble_explained():
                return super().invoke(ctx)
        except SpecdecError as error:
            click.echo(f"ERROR: {error}", err=True)
            ctx.exit(ctx.meta.get("error_status", BAD_INPUT))
        except click.UsageError as error:
            error.show()
            ctx.exit(ctx.meta.get("error_status", BAD_INPUT))
        except KeyboardInterrupt:
            ctx.exit(INTERRUPTED)


def option(name: str, *names: str, **settings: Any) -> Callable[[_F], _F]:
    """--name, which may also be spelled as pytest's --specdec-name."""
    return click.option(f"--{name}", f"--specdec-{name}", *(names or [name]), **settings)


suite_option = option("suite", help="A shipped suite or a TOML file [specdec.toml, else default].")
server_option = option("server", help="llama-server or its folder, conda:9222 or github:b9222.")
out_option = option("out", type=Path, help="The results folder.")
data_option = option("data", "data_dir", type=Path, help="A folder with the GGUFs and benchmarks.")
cells_option = click.option(
    "-k", "--cell", "words", multiple=True, help="Only ids with this in them."
)


def budget_option(meaning: str, default: str | None = None) -> Callable[[_F], _F]:
    return option("budget", type=seconds, metavar="TIME", default=default, help=meaning)


def named_suite(name: str | None) -> Suite:
    return suite_or_default(name, Path.cwd())


def chosen_cells(suite: Suite, campaigns: Sequence[str], words: Sequence[str]) -> list[Cell]:
    cells = [cell for campaign in campaigns for cell in cells_of(suite, campaign)]
    exact = [cell for cell in cells if cell.id in words]
    partial = [word.lower() for word in words if all(word != cell.id for cell in exact)]
    chosen = [
        c for c in cells if not words or c in exact or any(w in c.id.lower() for w in partial)
    ]
    if not chosen:
        raise SuiteError(
            f"No cell has {' or '.join(words)} in its id. Ids are like {cells[-1].id}."
        )
    return chosen
