"""Advice that can be typed: it names only options of the command that was run.

A message that several commands can print passes each clause with an option through `remedy`.
"""

import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager

OPTION = re.compile(r"(?<![\w-])--?[a-z][a-z-]*")
# From an option as `specdec` spells it, to what is typed under pytest.
_SHARED = "against budget data fresh history no-strict out precision server strict suite"
UNDER_PYTEST = {"-k": "-k", "-m": "-m", "-v": "-v"} | {
    f"--{name}": f"--specdec-{name}" for name in _SHARED.split()
}
_spellings = [UNDER_PYTEST]  # the last is the running command's


@contextmanager
def advising_on(options: Iterable[str]) -> Iterator[None]:
    """While a command with those options runs."""
    _spellings.append({option: option for option in options})
    try:
        yield
    finally:
        _spellings.pop()


def remedy(*wordings: str) -> str:
    """The first wording whose options the command has, as it spells them. Else nothing."""
    spelling = _spellings[-1]
    usable = (text for text in wordings if spelling.keys() >= set(OPTION.findall(text)))
    return OPTION.sub(lambda option: spelling[option[0]], next(usable, ""))
