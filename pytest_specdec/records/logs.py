"""What an engine finds in its server's log."""

from typing import NamedTuple

from pytest_specdec.records.replies import Record


class LoggedRequest(NamedTuple):
    record: Record
    model: str  # empty if the log doesn't go back to its loading
    has_drafter: bool  # a model, which unlike a lookup drafts for any text


class Crash(NamedTuple):
    line: int
    text: str


class Silence(NamedTuple):
    """Why the log would have no requests. It comes last."""

    cause: str  # ends with the remedy
