"""What a command could turn on, and the settings to try against the one that it has."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import product
from pathlib import Path
from typing import Any

from pytest_specdec.engines.llamacpp.arguments import K_FLAGS, Arguments
from pytest_specdec.engines.llamacpp.drafting import why_unsupported
from pytest_specdec.engines.llamacpp.help_text import Help
from pytest_specdec.engines.llamacpp.models.header import (
    has_mtp_head,
    kind_of_file,
    read_header,
    vocabulary_mismatch,
)
from pytest_specdec.engines.llamacpp.models.source import Model
from pytest_specdec.errors import ModelError
from pytest_specdec.kinds import Kind, kind_named
from pytest_specdec.shell import command_line
from pytest_specdec.suite.schema import OWN

_NEIGHBOURS = 40  # files
_SMALL = 0.25  # of the target's size


@dataclass(frozen=True)
class Candidate:
    kind: Kind
    file: Path | None
    why: str
    spec_type: str = ""  # as the build spells it

    def __str__(self) -> str:
        words = ["-md", str(self.file)] if self.file else []
        words += ["--spec-type", self.spec_type]
        return f"Add {command_line(words)}: {self.why}."


def candidates(
    target: Model | None, flags: Help, running: Kind | None, sees_our_files: bool = True
) -> list[Candidate]:
    """The likeliest to pay first."""
    members = running.members if running else []
    found = list(_trained(target)) if target and all(m.is_ngram for m in members) else []
    if not any(member.is_ngram for member in members):
        why = "it needs no file, and pays when replies repeat text, as code edits do"
        found.append(Candidate(kind_named("ngram-mod"), None, why))
    return [
        replace(candidate, spec_type=flags.spelled(candidate.kind.spec_type))
        for candidate in found
        if not why_unsupported(flags, candidate.kind) and (sees_our_files or not candidate.file)
    ]


def _trained(target: Model) -> Iterator[Candidate]:
    if has_mtp_head(target.header):
        yield Candidate(kind_named("mtp"), None, "the model's GGUF has an MTP head")
    width = target.header.number("embedding_length")
    for path in sorted(target.paths[0].parent.glob("*.gguf"))[:_NEIGHBOURS]:
        with suppress(ModelError, OSError):
            header, is_small = read_header(path), path.stat().st_size < _SMALL * target.bytes
            kind = kind_of_file(header)
            input_width = header.number("target_hidden_size") or header.number("embedding_length")
            if kind == "draft-model":
                same_vocabulary = header.tokens and not vocabulary_mismatch(target.header, header)
                fits = is_small and bool(same_vocabulary)
            else:  # a large file with an MTP head is a whole model
                fits = input_width == width and (is_small or kind != "mtp")
            if fits and path not in target.paths:
                yield Candidate(kind_named(kind), path, "this file lies beside the model")


def drafters_to_try(
    given: Arguments, running: Kind | None, found: list[Candidate]
) -> Iterator[dict[str, Any]]:
    members = running.members if running else []
    ngrams = [member.name for member in members if member.is_ngram]
    own_file = {"model": OWN} if given.names_a_draft else {}
    trained = [(member.name, own_file) for member in members if not member.is_ngram]
    trained += [
        (c.kind.name, {"model": str(c.file)} if c.file else {})
        for c in found
        if not c.kind.is_ngram
    ]
    own_k = int(given.number(*K_FLAGS) or 0) or "server"
    for number, (kind, file) in enumerate(trained[:3]):
        name = f"{kind}-{number}" if number else kind
        chain = {"ngram_k": "server"}
        searched = {
            "k": [1, 2, 3, 4, 5, 6, 8, 10, 12, 16],
            "p_min": [0, 0.75],
            **(chain if ngrams else {}),
        }
        yield {"name": "+".join([name, *ngrams]), "kind": [kind, *ngrams], **file, **searched}
        other: dict[str, Any] = {"name": name, "kind": kind}
        if not ngrams:
            other = {"name": f"{name}+ngram-mod", "kind": [kind, "ngram-mod"], **chain}
        yield other | file | {"k": own_k, "p_min": "server"}
    yield {"name": "ngram-mod", "kind": "ngram-mod", "k": "server"}
    yield {"name": "ngram-mod-n8", "kind": "ngram-mod", "lookup": 8, "k": 16}
    yield {"name": "ngram-simple-n3", "kind": "ngram-simple", "lookup": 3, "k": [3, 8]}
    yield {"name": "ngram-simple-n6", "kind": "ngram-simple", "lookup": 6, "k": 16}
    for (kind, file), ngram, length in product(trained[:1], ngrams, (8, 24)):
        if ngram != "ngram-cache":
            sizes = {"k": own_k, "p_min": "server", "ngram_k": length}
            yield {"name": f"{kind}+{ngram}-m{length}", "kind": [kind, ngram], **file, **sizes}
