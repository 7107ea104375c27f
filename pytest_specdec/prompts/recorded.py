"""What a recording tells of a request beside its text: its route, its times and its counts."""

import dataclasses
from typing import Annotated, Any, Self

from pydantic import BaseModel, Field, FiniteFloat, ValidationError, model_validator

from pytest_specdec.records.index import ServerCounts

CHAT = ""
COMPLETIONS = "/v1/completions"
MESSAGES = "/v1/messages"
RESPONSES = "/v1/responses"
_BY_ENDING = {
    "/chat/completions": CHAT,
    COMPLETIONS: COMPLETIONS,
    MESSAGES: MESSAGES,
    "/responses": RESPONSES,
}
COLUMN = "recorded"
_COUNTS = (("usage", "completion_tokens"), ("usage", "output_tokens"), ("timings", "predicted_n"))
_WRAPPERS = ("response", "body")  # of logs, batch results and a stream's last event


def route_of(path: str) -> str | None:
    """None if its requests can't be read. A proxy may put a prefix before a route."""
    return next((route for end, route in _BY_ENDING.items() if path.endswith(end)), None)


class Recorded(BaseModel):
    """The recorder's column. Times are in seconds."""

    route: str = CHAT
    arrived: FiniteFloat | None = None
    ended: FiniteFloat | None = None
    reply_tokens: Annotated[int, Field(ge=0)] | None = None
    timings: dict[str, int | FiniteFloat] | None = None  # the server's own, under its names

    @model_validator(mode="after")
    def _has_a_known_route(self) -> Self:
        if self.route not in (CHAT, COMPLETIONS, MESSAGES, RESPONSES):
            raise ValueError(f"write {COMPLETIONS}, {MESSAGES} or {RESPONSES} as its route")
        return self

    @property
    def counts(self) -> ServerCounts | None:
        """None unless they are all there, and can be true."""
        told = self.timings or {}
        counts = {
            own.name: told[own.name] for own in dataclasses.fields(ServerCounts) if own.name in told
        }
        if not (
            {"prompt_n", "predicted_n"} <= counts.keys()
            and all(0 <= n < 2**31 for n in counts.values())
        ):
            return None
        found = ServerCounts(**{name: int(count) for name, count in counts.items()})
        return found if found.draft_n_accepted <= found.draft_n else None

    @property
    def span(self) -> tuple[float, float] | None:
        return None if self.arrived is None or self.ended is None else (self.arrived, self.ended)


def take_recorded(fields: dict[str, Any]) -> Recorded:
    """Takes the column out of the row. A data set may have another of that name, say a date."""
    column = fields.get(COLUMN)
    if not (isinstance(column, dict) and column.keys() <= Recorded.model_fields.keys()):
        return Recorded(reply_tokens=reply_tokens_in(fields))
    try:
        return Recorded.model_validate(
            {"reply_tokens": reply_tokens_in(fields)} | fields.pop(COLUMN)
        )
    except ValidationError as error:
        problem = error.errors()[0]["msg"]
        raise ValueError(f"`{COLUMN}` is malformed ({problem}). Mend it, or take it out") from error


def reply_tokens_in(reply: Any) -> int | None:
    """From a whole reply, an event of a stream, or a row that has the reply in it."""
    if not isinstance(reply, dict):
        return None
    for group, name in _COUNTS:
        count = reply[group].get(name) if isinstance(reply.get(group), dict) else None
        if type(count) is int and 0 <= count < 2**31:
            return count
    inner = (reply_tokens_in(reply.get(key)) for key in _WRAPPERS)
    return next((count for count in inner if count is not None), None)
