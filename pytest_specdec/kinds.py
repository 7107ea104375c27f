"""The drafter kinds, and what follows from each."""

from collections.abc import Iterable
from dataclasses import dataclass


@dataclass(frozen=True)
class Kind:
    name: str
    spec_type: str  # its other spelling, which servers take
    needs_model: bool = False
    token_by_token: bool = False  # so that one k can be replayed from another
    remembers: bool = False  # its drafts depend on earlier requests

    @property
    def members(self) -> list["Kind"]:
        """Of a chain; or itself."""
        return [_single(name) for name in self.name.split(",")]

    @property
    def is_chain(self) -> bool:
        return "," in self.name

    def includes(self, name: str) -> bool:
        return any(member.name == name for member in self.members)

    @property
    def is_ngram(self) -> bool:
        return is_ngram(self.name)


KNOWN_KINDS = (
    Kind("draft-model", "draft-simple", needs_model=True, token_by_token=True),
    Kind("eagle3", "draft-eagle3", needs_model=True, token_by_token=True),
    Kind("dflash", "draft-dflash", needs_model=True),
    Kind("dspark", "draft-dspark", needs_model=True),
    Kind("mtp", "draft-mtp", token_by_token=True),
    Kind("ngram-simple", "ngram-simple"),
    Kind("ngram-map-k", "ngram-map-k"),
    Kind("ngram-map-k4v", "ngram-map-k4v"),
    Kind("ngram-mod", "ngram-mod", remembers=True),
    Kind("ngram-cache", "ngram-cache", remembers=True),
    Kind("suffix", "suffix", remembers=True),
)
UNKNOWN = Kind("unknown", "unknown")  # until the user's command is read, or at a URL
_HEADS = ("dflash", "dspark", "eagle", "lilicorr")  # families of trained drafters


def kind_named(name: str) -> Kind:
    """One kind, or a chain with commas. A name that isn't ours goes to the server as it is."""
    return chain_of(_single(part.strip()) for part in name.split(",") if part.strip())


def chain_of(kinds: Iterable[Kind]) -> Kind:
    """A chain is a set: order and repeats mean nothing."""
    members = sorted(
        {m for kind in kinds for m in kind.members}, key=lambda m: (m.is_ngram, m.name)
    )
    if len(members) == 1:
        return members[0]
    return Kind(
        ",".join(member.name for member in members),
        ",".join(member.spec_type for member in members),
        needs_model=any(member.needs_model for member in members),
        remembers=any(member.remembers for member in members),
    )


def _single(name: str) -> Kind:
    spelled = name.lower().replace("_", "-").replace("eagle-3", "eagle3")
    for kind in KNOWN_KINDS:
        if spelled in (kind.name, kind.spec_type):
            return kind
    return Kind(name, name, needs_model=any(head in spelled for head in _HEADS))


def is_ngram(kind: str | None) -> bool:
    """It looks text up and runs no model, so it may find nothing to draft."""
    return all(name.startswith("ngram") or name == "suffix" for name in str(kind).split(","))
