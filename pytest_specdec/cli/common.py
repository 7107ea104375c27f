"""Options and error handling that the commands share."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from itertools import takewhile
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

import click

from pytest_specdec.errors import (
    CRASH,
    INTERRUPTED,
    NOTHING_KNOWN,
    NOTHING_MEASURED,
    InternalError,
    SpecdecError,
    advising_on,
    explained,
)
from pytest_specdec.masking import hidden, shown_option, without_credentials
from pytest_specdec.records import Asked
from pytest_specdec.screen import Terminal, logged_to
from pytest_specdec.shell import inert, short_path
from pytest_specdec.suite import Cell, Suite, cells_of
from pytest_specdec.suite.files import suite_or_default
from pytest_specdec.suite.grid import matching
from pytest_specdec.suite.schema import seconds

if TYPE_CHECKING:
    from pytest_specdec.jobs.job import Options

_F = TypeVar("_F", bound=Callable[..., Any])


class Commands(click.Group):
    def add_command(self, cmd: click.Command, name: str | None = None) -> None:
        super().add_command(verbose_option(cmd), name)
        for command in cmd.commands.values() if isinstance(cmd, click.Group) else [cmd]:
            assert command.callback
            command.callback = advising_on(options_of(command))(command.callback)

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        rest = super().parse_args(ctx, args)
        ctx.meta["words"] = list(rest)
        return rest

    def invoke(self, ctx: click.Context) -> Any:
        try:
            with explained(click.ClickException, click.exceptions.Exit, BrokenPipeError):
                return super().invoke(ctx)
        except SpecdecError as error:
            click.echo(inert(f"ERROR: {error}"), err=True)
            status = CRASH if isinstance(error, InternalError) else NOTHING_MEASURED
            ctx.exit(ctx.meta.get("error_status", status))
        except click.UsageError as error:
            error.show()
            ctx.exit(ctx.meta.get("error_status", NOTHING_MEASURED))
        except KeyboardInterrupt:
            Terminal().say("specdec: stopped by Ctrl-C")
            ctx.exit(INTERRUPTED)


def options_of(command: click.Command) -> list[str]:
    return [name for parameter in command.params for name in parameter.opts]


def asked() -> Asked:
    """The running subcommand, as it was typed."""
    ctx, options = click.get_current_context(), list[list[str]]()
    typed = list(takewhile(lambda word: word != "--", ctx.meta["words"]))
    for word in without_credentials(typed):
        if word.startswith("-"):
            options.append(word.replace("--specdec-", "--", 1).split("=", 1))
        else:
            options[-1].append(short_path(word))
    commands = ctx.params.get("commands") or [ctx.params["command"]]
    return Asked(
        verb=str(ctx.command.name),
        options=[*map(shown_option, options)],
        commands=[[*map(short_path, hidden(words))] for words in commands if words],
        budget=ctx.params["budget"],
    )


def _set_verbosity(ctx: click.Context, _: click.Parameter, count: int) -> None:
    ctx.meta["verbose"] = ctx.meta.get("verbose", 0) + count
    ctx.find_root().with_resource(logged_to(Terminal(), count))


def is_verbose() -> bool:
    return bool(click.get_current_context().meta.get("verbose"))


verbose_option = click.option(
    "-v",
    "--verbose",
    count=True,
    expose_value=False,
    callback=_set_verbosity,
    help="Show launches, requests and every table.",
)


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


seed_option = click.option(
    "--seed", type=int, help="Of the requests that look for faults of state [the suite's, else 0]."
)


def with_seed(suite: Suite, seed: int | None) -> Suite:
    measure = suite.measure.model_copy(update={} if seed is None else {"seed": seed})
    return suite.model_copy(update={"measure": measure})


def budget_option(meaning: str, default: str | None = None) -> Callable[[_F], _F]:
    return option("budget", type=seconds, metavar="TIME", default=default, help=meaning)


@contextmanager
def reported_if_stopped(suite: Suite, options: "Options") -> Iterator[None]:
    """After Ctrl-C, print what is known."""
    from pytest_specdec.jobs.publish import conclude_run

    try:
        yield
    except KeyboardInterrupt:
        click.echo(conclude_run(suite, options)[1] or NOTHING_KNOWN)
        raise


def named_suite(name: str | None) -> Suite:
    return suite_or_default(name, Path.cwd())


def chosen_cells(suite: Suite, campaigns: Sequence[str], words: Sequence[str]) -> list[Cell]:
    return matching([c for campaign in campaigns for c in cells_of(suite, campaign)], tuple(words))
