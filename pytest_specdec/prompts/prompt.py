"""One prompt."""

from dataclasses import dataclass, replace
from functools import cached_property

from pytest_specdec.cache import digest


@dataclass(frozen=True, kw_only=True)
class Prompt:
    id: str
    messages: tuple[tuple[str, str], ...]  # (role, content)
    domain: str = "general"
    benchmark: str = ""
    later_turns: tuple[str, ...] = ()
    # A later turn: it is asked after this one and the baseline's reply to it.
    follows: "Prompt | None" = None
    # Replaced by as many made-up tokens: the kind, and its seed.
    synthetic: tuple[str, int] | None = None
    # Cut to so many tokens.
    length: int | None = None

    @property
    def text(self) -> str:
        return "\n\n".join(content for _, content in self.messages)

    @property
    def stratum(self) -> str:
        return f"{self.domain}/{self.benchmark}"

    @property
    def variant(self) -> str:
        return f"{self.synthetic[0]}:{self.synthetic[1]}" if self.synthetic else "real"

    @cached_property
    def content(self) -> str:
        """A digest of what is asked, whatever it is called."""
        earlier = self.follows.content if self.follows else None
        return digest([self.messages, earlier, self.synthetic, self.length])

    def turns(self) -> list["Prompt"]:
        """The conversation as one prompt for each turn."""
        turns = [replace(self, later_turns=())]
        for number, text in enumerate(self.later_turns, 2):
            turn = replace(turns[0], id=f"{self.id}#{number}", messages=(("user", text),))
            turns.append(replace(turn, follows=turns[-1]))
        return turns

    def repeated(self, lap: int) -> "Prompt":
        """The same prompt under another id, for a later lap through a short set."""
        if lap == 0:
            return self
        follows = self.follows.repeated(lap) if self.follows else None
        return replace(self, id=f"{self.id}~{lap + 1}", follows=follows)


def cycle_from(prompts: list[Prompt], start: int, count: int) -> list[Prompt]:
    """`count` prompts from position `start`, going round as often as it takes."""
    laps = (divmod(position, len(prompts)) for position in range(start, start + count))
    return [prompts[index].repeated(lap) for lap, index in laps]
