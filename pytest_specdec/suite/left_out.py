"""The words that `specdec init` left out of a suite come from the environment."""

import os
import re
from typing import Any

from pytest_specdec.errors import SuiteError
from pytest_specdec.shell import split_words

PREFIX = "SPECDEC_WORD_"
_PLACEHOLDER = re.compile(rf"\$\{{({PREFIX}\d+)\}}")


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
