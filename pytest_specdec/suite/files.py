"""Find and read a suite file, and write one for the user's own server."""

import csv
import os
import re
import reprlib
import tomllib
from itertools import pairwise
from pathlib import Path
from typing import Any

import tomli_w
from pydantic import ValidationError

from pytest_specdec.errors import SuiteError
from pytest_specdec.masking import API_KEY, masked, shown_urls
from pytest_specdec.resources import BENCH_CASES, FIXTURES
from pytest_specdec.shell import command_line, split_words
from pytest_specdec.suite.grid import all_cells
from pytest_specdec.suite.schema import Suite

PREFIX = "SPECDEC_WORD_"
_PLACEHOLDER = re.compile(rf"\$\{{({PREFIX}\d+)\}}")
OWN_SUITE = "specdec.toml"
_MAY_BE_SECRET = {"api_key", "command", "baseline_command", "url", "baseline_url", "target"}


def fill_in(targets: Any) -> None:
    """`targets` is as the file has it, and not yet validated."""
    for target in targets if isinstance(targets, list) else ():
        for key in (
            ("command", "baseline_command", "url", "baseline_url")
            if isinstance(target, dict)
            else ()
        ):
            if _PLACEHOLDER.search(str(value := target.get(key))):
                is_a_line = key.endswith("command") and isinstance(value, str)
                target[key] = _filled(_words(value) if is_a_line else value)


def _words(line: str) -> list[str] | str:
    try:
        return split_words(line)
    except ValueError:  # validation says what is wrong with it
        return line


def _filled(value: Any) -> Any:
    if isinstance(value, list):
        return [*map(_filled, value)]
    return _PLACEHOLDER.sub(_from_environment, value) if isinstance(value, str) else value


def _from_environment(placeholder: re.Match[str]) -> str:
    if placeholder[1] not in os.environ:
        raise SuiteError(
            f"The suite has {placeholder[0]} in place of a word that may be secret. Set that "
            "variable to the word. If it is no secret, write it into the suite instead."
        )
    return os.environ[placeholder[1]]


def shipped_suites() -> list[str]:
    return sorted(path.stem for path in FIXTURES.glob("*.toml"))


def project_folder(folder: Path) -> Path:
    """From inside bench_cases/, the project is the folder that holds it."""
    inside = (place for place in (folder, *folder.parents) if place.name == BENCH_CASES.name)
    return next((place.parent for place in inside), folder)


def suite_or_default(name_or_path: str | None, *folders: Path) -> Suite:
    """Without a name: the first specdec.toml in `folders`, else the shipped default."""
    folders = (*folders, *map(project_folder, folders))
    own = (str(folder / OWN_SUITE) for folder in folders if (folder / OWN_SUITE).is_file())
    return load_suite(name_or_path or next(own, "default"))


def load_suite(name_or_path: str) -> Suite:
    shipped = name_or_path in shipped_suites()
    path = FIXTURES / f"{name_or_path}.toml" if shipped else Path(name_or_path).expanduser()
    try:
        data = tomllib.loads(path.read_text(encoding="utf-8-sig"))
    except OSError as error:
        raise SuiteError(
            f"Can't read the suite {name_or_path}: {error.strerror}. "
            f"Give a TOML file, or one of: {', '.join(shipped_suites())}."
        ) from error
    except UnicodeDecodeError as error:
        raise SuiteError(f"{path} is not UTF-8 text. Save it as UTF-8.") from error
    except RecursionError as error:
        raise SuiteError(f"{path} nests its brackets too deeply. Check that they close.") from error
    except ValueError as error:
        raise SuiteError(
            f"{path} is not valid TOML: {error}. Text goes in quotes, and a path with "
            "backslashes in 'single quotes'."
        ) from error
    if "name" not in map(str.lower, data):
        data["name"] = path.stem
    fill_in(data.get("target"))
    return parse_suite(data, path.absolute().parent, str(path))


def parse_suite(data: dict[str, Any], folder: Path, source: str) -> Suite:
    try:
        suite = Suite.model_validate(data).located_in(folder)
        all_cells(suite)
    except ValidationError as error:
        raise SuiteError(f"{source}: {_describe(error)}") from error
    except SuiteError as error:
        raise SuiteError(f"{source}: {error}") from error
    return suite


def _describe(error: ValidationError) -> str:
    problems = error.errors()
    # A list whose only item is wrong is also reported as too short.
    problems = [problem for problem in problems if problem["type"] != "too_short"] or problems
    lines = []
    for problem in problems:
        place = "".join(f"[{p + 1}]" if isinstance(p, int) else f".{p}" for p in problem["loc"])
        message = problem["msg"].removeprefix("Value error, ")
        is_nested = isinstance(problem["input"], dict | list)
        may_be_secret = is_nested or _MAY_BE_SECRET.intersection(problem["loc"][-1:])
        if problem["type"] == "missing":
            message = "this key is required"
        elif problem["type"] == "too_short":
            message = "give at least one value"
        elif problem["type"] != "value_error" and not may_be_secret:
            message += f", not {reprlib.repr(problem['input'])}"
        lines.append(f"{place[1:]}: {message}" if place else message)
    return "\n  ".join(lines)


def published_figures(suite: Suite) -> dict[tuple[str, str], dict[str, float]]:
    """Figures to show beside the user's, by campaign and cell id."""
    if not suite.published:
        return {}
    path = suite.folder / suite.published
    try:
        with path.open(encoding="utf-8-sig", newline="") as file:
            return {
                (row.pop("campaign"), row.pop("id")): {k: float(v) for k, v in row.items() if v}
                for row in csv.DictReader(file)
            }
    except (OSError, KeyError, ValueError, TypeError) as error:
        raise SuiteError(
            f"Can't read the published figures in {path} ({error}). It is a comma-separated "
            "file with the columns campaign and id, then numbers."
        ) from error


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
