"""The drafter kinds, and what follows from each."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Kind:
    name: str
    spec_type: str  # llama-server's --spec-type
    needs_model: bool = False
    token_by_token: bool = False  # so that one k can be replayed from another
    remembers: bool = False  # its drafts depend on earlier requests

    @property
    def is_ngram(self) -> bool:
        return self.spec_type.startswith("ngram-") and "," not in self.spec_type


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
)


def kind_named(name: str) -> Kind:
    """A name that isn't ours is passed to the server as a --spec-type of its own."""
    spelled = name.lower().replace("_", "-").replace("eagle-3", "eagle3")
    for kind in KNOWN_KINDS:
        if spelled in (kind.name, kind.spec_type):
            return kind
    return Kind(name, name)
