"""Find and read a suite file."""

import csv
import reprlib
import tomllib
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from pytest_specdec.errors import SuiteError
from pytest_specdec.resources import BENCH_CASES, FIXTURES
from pytest_specdec.suite.campaigns import all_cells
from pytest_specdec.suite.left_out import fill_in
from pytest_specdec.suite.schema import Suite

OWN_SUITE = "specdec.toml"
_MAY_BE_SECRET = {"api_key", "command", "baseline_command", "url", "baseline_url", "target"}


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
