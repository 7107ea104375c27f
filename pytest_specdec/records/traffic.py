"""The shape of the user's traffic, from which its time is worked out."""

from dataclasses import dataclass

CHARS_PER_TOKEN = 3.5  # where no server has counted
LONGEST_REPLY = 4096  # tokens, where nothing else limits one
# The variants of requests that are no turn of the traffic. Only earlier releases sent the last two.
EXTRAS = ("depth", "users", "threads", "inside", "whole")


@dataclass(frozen=True, slots=True, kw_only=True)
class ServerCounts:
    """Of a recorded request, under llama-server's names."""

    prompt_n: int
    predicted_n: int
    cache_n: int = 0
    draft_n: int = 0
    draft_n_accepted: int = 0


@dataclass(frozen=True, slots=True, kw_only=True)
class Turn:
    """One request. Sizes are in characters, since planning asks no server."""

    prompt: str
    size: int
    domain: str = "general"
    is_later: bool = False  # than the first of its conversation
    is_ours: bool = False  # and not the user's, so it counts only if it ran
    shared: int = 0  # with the request before it and its reply, which a server has cached
    reply_size: int | None = None  # as the next turn's history shows it
    reply_tokens: int | None = None  # as recorded
    recorded: ServerCounts | None = None
    limit: int | None = None  # of its reply, in tokens
    users: int = 1  # whose requests were open at the same time
