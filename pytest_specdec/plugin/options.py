"""The command-line options, each also an ini key."""

import os
import re
from pathlib import Path

import pytest

from pytest_specdec.campaigns import CAMPAIGNS

_VALUES = {
    "suite": (
        "NAME_OR_PATH",
        "a shipped suite or a TOML file (default: specdec.toml, else default)",
    ),
    "server": ("SPEC", "llama-server or its folder, conda:9222 or github:b9222"),
    "out": ("DIR", "the results folder (default: reports/<suite>)"),
    "against": ("SPEC_OR_DIR", "the old build or a stored results folder, for -m regression"),
    "precision": ("SHARE", "stop a cell once its speedup is known to this half-width, say 0.02"),
    "budget": ("TIME", "how long the gate, a health run or your own server's run may take"),
    "data": ("DIR", "a folder with copies of the suite's GGUF files and benchmarks"),
    "history": ("FILE", "where gate runs add up (default: history.jsonl in the results folder)"),
}
_SWITCHES = {
    "fresh": "measure again, keeping the earlier data",
    "strict": "inconclusive counts as failure outside the gate too",
    "no-strict": "an undecided gate is an xfail, and not a failure",
}


def add_to(parser: pytest.Parser) -> None:
    group = parser.getgroup("specdec", "speculative decoding in llama.cpp")
    for name, (metavar, meaning) in _VALUES.items():
        group.addoption(f"--specdec-{name}", metavar=metavar, help=meaning)
        parser.addini(f"specdec_{name}", meaning)
    for name, meaning in _SWITCHES.items():
        group.addoption(f"--specdec-{name}", action="store_true", help=meaning)
        parser.addini(_key(name), meaning, type="bool", default=False)


def with_paths_attached(config: pytest.Config) -> list[str] | None:
    """The arguments with --specdec-server=PATH for --specdec-server PATH, if that matters.

    pytest picks its root and its ini file before it knows our options, and takes such a path for
    a folder of tests.
    """
    given, attached = config.invocation_params, list[str]()
    for word in map(str, given.args):
        is_ours = attached and attached[-1].removeprefix("--specdec-") in _VALUES
        if is_ours and attached[-1].startswith("--") and os.path.exists(given.dir / word):  # noqa: PTH110
            attached[-1] += f"={word}"
        else:
            attached.append(word)
    return None if config.rootpath == given.dir or len(attached) == len(given.args) else attached


def value(config: pytest.Config, name: str) -> str | None:
    return config.getoption(_key(name)) or config.getini(_key(name)) or None


def _key(name: str) -> str:
    return f"specdec_{name.replace('-', '_')}"


def place(config: pytest.Config, name: str, may_be_a_name: bool = False) -> str | None:
    """A path on the command line starts from where pytest was run, one in an ini from that file."""
    given = value(config, name)
    if given and not config.getoption(f"specdec_{name}") and config.inipath:
        beside = config.inipath.parent / Path(given).expanduser()
        return str(beside) if beside.exists() or not may_be_a_name else given
    return given


def campaigns_of(node: pytest.Item) -> list[str]:
    marked = {mark.name for mark in node.iter_markers()}
    return [name for name in CAMPAIGNS if name in marked]


def campaigns_asked_for(config: pytest.Config) -> set[str]:
    """Those that -m names. One that it only rules out doesn't count."""
    expression = re.sub(r"\bnot\s+(\w+|\([^()]*\))", "", config.option.markexpr or "")
    return set(re.findall(r"\w+", expression)) & CAMPAIGNS.keys()


def controls_workers(config: pytest.Config) -> bool:
    """xdist's controller collects nothing, so it has to go by the options and the folders."""
    if not config.pluginmanager.has_plugin("dsession"):
        return False
    places = [config.invocation_params.dir / arg.partition("::")[0] for arg in config.args]
    return any(value(config, name) for name in (*_VALUES, *_SWITCHES)) or any(
        "bench_cases" in place.parts or (place / "bench_cases").is_dir() for place in places
    )


def log_verbosity(config: pytest.Config) -> int:
    """Live logging shows our lines itself, and turns -v on."""
    live = config.pluginmanager.has_plugin("logging") and (
        config.getoption("log_cli_level") or config.getini("log_cli")
    )
    return 0 if live else config.get_verbosity()
