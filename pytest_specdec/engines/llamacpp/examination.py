"""What the models' headers say about a cell, before anything is launched."""

from collections.abc import Iterator, Sequence

from pytest_specdec.abilities import Diagnosis
from pytest_specdec.engines.llamacpp.help_text import Help
from pytest_specdec.engines.llamacpp.models.header import (
    Header,
    has_mtp_head,
    kind_of_file,
    vocabulary_mismatch,
)
from pytest_specdec.engines.llamacpp.models.source import Model
from pytest_specdec.kinds import KNOWN_KINDS
from pytest_specdec.suite import Cell


def why_model_cannot(cell: Cell, target: Header) -> str | None:
    length, trained = cell.setup.input_length, target.number("context_length")
    if length and trained and cell.setup.decoding.ctx > trained:
        return f"{length} tokens and a reply are beyond the model's context of {trained}"
    spec = cell.speculation
    if spec and spec.kind.includes("mtp") and not spec.model and not has_mtp_head(target):
        return "the target's GGUF has no MTP head. Give a separate one as the drafter's `model`"
    return None


def of_headers(cell: Cell, models: Sequence[Model]) -> Iterator[Diagnosis]:
    target, spec = models[0].header, cell.speculation
    if why := why_model_cannot(cell, target):
        yield Diagnosis("warning", f"{cell.id} will be absent: {why}.")
    if not spec or not spec.model:
        return
    draft, name = models[1].header, models[1].paths[0].name
    made_for = kind_of_file(draft)
    # A model with an MTP head of its own is still a model.
    fits = spec.kind.includes(made_for) or (made_for == "mtp" and spec.kind.includes("draft-model"))
    if all(kind in KNOWN_KINDS for kind in spec.kind.members) and not fits:
        text = f"{name} is for kind {made_for}, and {spec.name} is of kind {spec.kind.name}."
        yield Diagnosis("problem", f'{text} Set kind = "{made_for}", or use another file.')
    elif draft.tokens and (why := vocabulary_mismatch(target, draft)):
        text = f"{name} and {cell.target} have incompatible vocabularies: {why}."
        yield Diagnosis("problem", f"{text} Use a drafter of the target's own family.")


def notes(cell: Cell, headers: Sequence[Header], flags: Help) -> Iterator[str]:
    if not (spec := cell.speculation):
        return
    if spec.kind.includes("draft-model") and (why := vocabulary_mismatch(*headers)):
        yield f"{spec.name} has another vocabulary than its target ({why})."
    yield from miscounts(headers[0], flags)


def miscounts(target: Header, flags: Help) -> Iterator[str]:
    """A build is taken to have the fix if it lists DSpark, which came three days earlier."""
    if target.number("ssm.state_size") and "draft-dspark" not in flags.spec_types:
        yield (
            "On a hybrid model, builds before August 2026 can count a replayed token as accepted, "
            "so α and tokens per round may be too high. Times are right. Use a newer build."
        )
