"""A suite file for the user's own server."""

import os
import tomllib
from itertools import pairwise
from pathlib import Path
from typing import Any

import tomli_w

from pytest_specdec.keys import API_KEY, masked, shown_urls
from pytest_specdec.shell import command_line, split_words
from pytest_specdec.suite.left_out import PREFIX
from pytest_specdec.suite.loading import parse_suite


def suite_text(
    target: dict[str, Any], tables: dict[str, Any], server: str | None, folder: Path
) -> tuple[str, list[str]]:
    """Returns it with the variables that stand in for its secrets, since it will be committed."""

    def seen_from_there(word: str) -> str:
        is_here = os.path.exists(word) and not Path(word).is_absolute()  # noqa: PTH110
        return os.path.relpath(word, folder) if is_here and folder.resolve() != Path.cwd() else word

    target = {key: value for key, value in target.items() if key not in ("environment", "pid")}
    variables = [API_KEY] if target.pop("api_key", None) else []
    for key in target.keys() & {"preset", "llama_swap"}:
        target[key] = seen_from_there(target[key])

    inherited: set[str] = set()

    def from_environment(variable: str, value: str) -> str:
        variables.append(variable or f"{PREFIX}{len(variables) + 1}")
        if not variable:
            return f"${{{variables[-1]}}}"
        inherited.add(stand_in := f'"${variable}"')
        return stand_in

    for key in sorted(target.keys() & {"url", "baseline_url"}):
        target[key] = shown_urls(target[key], from_environment)
    for key in sorted(target.keys() & {"command", "baseline_command"}):
        words = _inheriting(masked(target[key], from_environment), inherited)
        words = words if "folder" in target else [seen_from_there(word) for word in words]
        line = command_line(words)
        target[key] = line if split_words(line) == words else words
    if "prompts" in tables:
        sets = [seen_from_there(name) for name in tables["prompts"]["sets"]]
        tables = tables | {"prompts": {"sets": sets}}
    top = {"name": target["name"]} | ({"server": seen_from_there(server)} if server else {})
    text = tomli_w.dumps(top | tables | {"target": [target]})
    parse_suite(tomllib.loads(text), folder, "init")
    return text, list(dict.fromkeys(variables))


def _inheriting(words: list[str], inherited: set[str]) -> list[str]:
    """Without what only passes a variable on, which no shell would do here. Servers inherit it."""
    kept: list[str] = []
    for before, word in pairwise(["", *words]):
        name, _, value = word.rpartition("=")
        if value not in inherited or " " in name:  # a script's shell fills it in
            kept.append(word)
        elif not name:
            kept = kept[:-1] if before.startswith("-") else kept  # the flag goes with its value
        elif before in ("-e", "--env") or word.startswith(("-e", "--env=")):
            kept.append(name)  # a container then takes it from ours
    return kept
