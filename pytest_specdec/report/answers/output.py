"""Whether the output is safe: in one plain line, and with its evidence."""

from collections.abc import Collection, Sequence

from pytest_specdec.analysis.basis.evidence import sentence
from pytest_specdec.analysis.cell.parts import CellResult
from pytest_specdec.analysis.cell.scope import Scope, narrowest
from pytest_specdec.report.answers.opening import Safety
from pytest_specdec.report.words.sentences import case_sentence

NOT_COMPARED = Safety("unknown", "No replies were compared, so nothing is known of the output.")
BROKE_DOWN = Safety("unknown", "The replies that came were sound, but not every request got one.")
NO_DRAFTER = Safety("safe", "The output is safe: with no drafter, it is the model's own.")
_SAFETY = {
    "lossy": Safety("unsafe", "The output is not safe: it differs by more than rounding explains."),
    "unknown": Safety("unknown", "The output may or may not be safe: it couldn't all be checked."),
}
_PASSES = {
    "identical": "every reply was the same, token for token",
    "near-tie": "replies differ only as much as rounding does",
}


def safety_of(*cells: CellResult) -> Safety:
    """The worst of them."""
    if any(fault.kind == "lossy-by-design" for cell in cells for fault in cell.faults):
        return Safety("unsafe", "The output is not safe: this way of accepting drafts changes it.")
    if any(fault.kind == "history" for cell in cells for fault in cell.faults):
        return Safety("unsafe", "The output is not safe: it goes wrong in some situations.")
    judged = [cell for cell in cells if cell.losslessness]
    verdicts = {str(cell.lossless) for cell in judged}
    if failed := next((verdict for verdict in _SAFETY if verdict in verdicts), None):
        return _SAFETY[failed]
    if not judged:
        return NOT_COMPARED
    if any(cell.broke_down for cell in cells):
        return BROKE_DOWN
    in_sequences = sum(cell.entry.coverage.drafted for cell in judged if cell.entry.coverage)
    if all(cell.draft_n == 0 for cell in judged) and not in_sequences:
        return Safety("unknown", "Nothing was drafted, so speculation was not tested.")
    return safe_within(verdicts, [cell.scope for cell in judged])


def safe_within(verdicts: Collection[str | None], scopes: Sequence[Scope]) -> Safety:
    """A pass, with what it covered."""
    scope = narrowest(scopes)
    of_ctx = f" of {scope.ctx:,}" if scope.ctx and scope.ctx > scope.depth else ""
    deep = f" up to {scope.depth:,} tokens{of_ctx}," if scope.depth else ""
    users = "one user" if scope.users == 1 else f"up to {scope.users} users"
    how = _PASSES["near-tie" if "near-tie" in verdicts else "identical"]
    untried = f" Not tried: {', '.join(scope.untried)}." if scope.untried else ""
    return Safety("safe", f"The output is safe{deep} with {users}: {how}.{untried}")


def worst_cases(*cells: CellResult) -> list[str]:
    return [
        f"{cell.id}, {case_sentence(case)}." if cells[1:] else f"{case_sentence(case)}."
        for cell in cells
        if cell.losslessness and (case := cell.losslessness.culprit)
    ]


def output_words(cell: CellResult) -> str:
    found = cell.losslessness
    assert found
    reason = found.reason
    if found.verdict == "identical" and cell.draft_n == 0:
        reason += ", and nothing was drafted"
    parts = [f"{found.verdict}: {reason}."]
    if found.prompts > cell.n:
        parts.append(f"Besides the {cell.n} timed, that counts our own extra requests.")
    if found.evidence:
        parts.append(sentence(found.evidence))
    return " ".join(parts)
