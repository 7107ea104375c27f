"""Every option that we print exists on the command that was run, and every command parses."""

import ast
import re
import shlex
from functools import cache

import click
import pytest

from pytest_specdec.campaigns import CAMPAIGNS
from pytest_specdec.cli import main, sources
from pytest_specdec.cli.common import options_of
from pytest_specdec.errors import OPTION, UNDER_PYTEST, advising_on, remedy
from pytest_specdec.store import LocalFiles
from tests.support.lab import DRAFTING, ROOT
from tests.support.standin import help_text

SOURCE = ROOT / "pytest_specdec"
COMMANDS = main.commands | main.commands["prompts"].commands
OPTIONS = {name: set(options_of(command)) for name, command in COMMANDS.items()}
OPTIONS["pytest"] = {*UNDER_PYTEST.values(), "-n"}
OURS = {option for options in OPTIONS.values() for option in options} | UNDER_PYTEST.keys()
# Of the programs that we run or advise on.
FOREIGN = {
    *OPTION.findall(help_text({})),
    "--ssl",
    "--retry",
    "--retry-connrefused",
    "--retry-delay",
    "--disable-log-stats",
    "--enable-scale-out",
    "--gpu-memory-utilization",
    "--logprobs-mode",
    "--max-model-len",
    "--max-num-seqs",
}
# Files whose messages only some commands print. Any command may print those of the rest.
PRINTED_BY = {
    "plugin/": ["pytest"],
    "cli/sources.py": [
        n for n, c in COMMANDS.items() if isinstance(c, sources.TakesCommand) and n != "log"
    ],
    "cli/measuring.py": ["check", "tune", "versus"],
    "jobs/log.py": ["log"],
    "report/answers/log.py": ["log"],
    "jobs/recording/": ["record"],
    "jobs/tuning/": ["tune"],
    "jobs/bisect.py": ["bisect"],
    "engines/llamacpp/repeat.py": [],  # shell scripts, with other programs' options
}
COMMAND = re.compile(r"(?:^|(?<=`)|(?<=: ))(?:specdec|pytest) (?!stopped)[^`\n]+")


def text_of(node):
    if isinstance(node, ast.JoinedStr):
        return "".join(p.value if isinstance(p, ast.Constant) else "VALUE" for p in node.values)
    return node.value if isinstance(node, ast.Constant) and isinstance(node.value, str) else None


def strings_in(node, is_remedy=False):
    """Each with its line, and whether it goes through `remedy`. Docstrings aren't printed."""
    if isinstance(node, ast.Expr) and text_of(node.value):
        return
    if isinstance(node, ast.Call) and getattr(node.func, "id", "") == "Known":  # patterns
        return
    if (text := text_of(node)) is not None:
        yield node.lineno, text, is_remedy
    calls_remedy = isinstance(node, ast.Call) and getattr(node.func, "id", "") == "remedy"
    for child in ast.iter_child_nodes(node):
        if not (isinstance(node, ast.JoinedStr) and isinstance(child, ast.Constant)):
            yield from strings_in(child, calls_remedy)


def printers_of(file, statement):
    if file.startswith("cli/") and getattr(statement, "name", None) in COMMANDS:
        return [statement.name]
    return next((names for start, names in PRINTED_BY.items() if file.startswith(start)), OPTIONS)


@cache
def messages():
    """Place, text, whether it is a remedy, and the commands that can print it."""
    files = {path.relative_to(SOURCE).as_posix(): path for path in SOURCE.rglob("*.py")}
    return [
        (f"{file}:{line}", text, is_remedy, printers_of(file, statement))
        for file, path in files.items()
        for statement in ast.parse(path.read_text()).body
        for line, text, is_remedy in strings_in(statement)
        if is_remedy or " " in text
    ]


def options_missing(text, commands):
    prose = COMMAND.sub("", text)
    named = set(OPTION.findall(prose)) - FOREIGN
    named |= {"-m" for campaign in CAMPAIGNS if f"-m {campaign}" in prose}  # else it is a model
    meant_as_ours = {option for option in named if option in OURS or option.startswith("--")}
    return {option for option in meant_as_ours for name in commands if option not in OPTIONS[name]}


def parses(line, pytestconfig):
    program, *words = shlex.split(line)
    if program == "pytest":
        return not pytestconfig._parser.parse_known_and_unknown_args(words)[1]
    command = main
    try:
        while isinstance(command, click.Group):
            command = command.commands[words.pop(0)]
        with click.Context(main) as root:
            command.make_context(command.name, words, root)
    except (LookupError, click.UsageError):
        return False
    return True


def test_a_message_names_only_options_of_the_commands_that_print_it():
    """To mend one, pass the clause with the option through `remedy`."""
    wrong = {
        place: missing
        for place, text, is_remedy, commands in messages()
        if not is_remedy and (missing := options_missing(text, commands))
    }
    assert wrong == {}


def test_each_remedy_fits_some_command():
    known = [UNDER_PYTEST.keys(), *(OPTIONS[name] for name in COMMANDS)]
    wrong = [
        place
        for place, text, is_remedy, _ in messages()
        if is_remedy and not any(options >= set(OPTION.findall(text)) for options in known)
    ]
    assert wrong == []


def test_every_command_in_a_message_parses(pytestconfig):
    lines = {line for _, text, _, _ in messages() for line in COMMAND.findall(text)}
    assert "specdec baseline RESULTS" in lines
    assert [line for line in lines if not parses(line, pytestconfig)] == []


def test_the_spellings_under_pytest_are_the_plugins_options(pytestconfig):
    plugins = {option.names()[0] for option in pytestconfig._parser.getgroup("specdec").options}
    assert {name for name in UNDER_PYTEST.values() if name.startswith("--")} == plugins


def test_a_remedy_is_worded_for_the_command():
    wordings = "Give --prompts.", "Use --fresh."
    assert remedy(*wordings) == "Use --specdec-fresh."
    with advising_on(OPTIONS["check"]):
        assert remedy(*wordings) == "Give --prompts."
    with advising_on(OPTIONS["bisect"]):
        assert remedy(*wordings) == ""


@pytest.mark.parametrize(
    ("words", "ending"),
    [
        (["check", "--out", "out", "--", *DRAFTING], "another folder with --out."),
        (["tune", "--out", "out"], "another folder with --out."),
        (["gate", "--against", "build", "--out", "out"], "another folder with --out."),
        (["report", "out"], "another folder."),
    ],
)
def test_each_command_gives_advice_in_its_own_options(lab, words, ending):
    with LocalFiles(lab.out).locked():
        assert lab.specdec(*words)[1].strip().endswith(ending)
