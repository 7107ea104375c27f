"""Write docs/reference.md from the code: python -m scripts.reference"""

import inspect
from pathlib import Path

import click

import pytest_specdec
from pytest_specdec.cli import main
from pytest_specdec.plugin import options

PAGE = Path(__file__).parents[1] / "docs" / "reference.md"
OPENING = """# Reference

This page is generated from the code. `pytest-specdec` is a second name for `specdec`, and every
command takes `-v`. An option is explained where it first appears, and a default is in brackets."""


def listed(rows):
    return "\n".join(f"- `{option}`: {text}" for option, text in rows)


def command_blocks(name, command, explained):
    if isinstance(command, click.Group):
        for inner in command.commands.values():
            yield from command_blocks(f"{name} {inner.name}", inner, explained)
        return
    usage = " ".join([name, *command.collect_usage_pieces(click.Context(command))[1:]])
    yield f"## `{usage}`"
    yield inspect.cleandoc(command.help).partition("\n\n")[0]
    rows = [
        (f"{max(own.opts[:1] + [o for o in own.opts if 'specdec' not in o], key=len)}", own.help)
        for own in command.params
        if isinstance(own, click.Option) and own.name != "verbose"
    ]
    if new := [row for row in rows if row not in explained]:
        yield listed(new)
    if known := [f"`{option}`" for option, text in rows if (option, text) in explained]:
        yield f"It {'also ' * bool(new)}takes {', '.join(known)}."
    explained.update(rows)


def function_blocks(function):
    signature = inspect.signature(function)
    bare = [own.replace(annotation=own.empty) for own in signature.parameters.values()]
    yield f"`pytest_specdec.{function.__name__}{inspect.Signature(bare)}`"
    yield inspect.getdoc(function)


def reference():
    rows = [(f"--specdec-{name} {value}", text) for name, (value, text) in options._VALUES.items()]
    rows += [(f"--specdec-{name}", text) for name, text in options._SWITCHES.items()]
    blocks = [
        OPENING,
        *command_blocks("specdec", main, set()),
        "## pytest",
        "Each option is also an ini key, such as `specdec_suite`.",
        listed((option, text.replace("<suite>", "SUITE")) for option, text in rows),
        "## Python",
        *function_blocks(pytest_specdec.load),
        *function_blocks(pytest_specdec.run),
    ]
    return "\n\n".join(blocks) + "\n"


if __name__ == "__main__":
    PAGE.write_text(reference(), encoding="utf-8")
