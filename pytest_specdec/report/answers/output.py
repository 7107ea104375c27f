"""Whether the output is safe: in one plain line, and with its evidence."""

from collections.abc import Collection, Sequence

from pytest_specdec.analysis.basis.evidence import sentence
from pytest_specdec.analysis.cell.result import CellResult
from pytest_specdec.analysis.cell.scope import Scope, narrowest
from pytest_specdec.report.answer import Safety, tokens_words
from pytest_specdec.report.answers.cells import case_sentence

NOT_COMPARED = Safety("unknown", "Output is unknown, since no replies were compared.")
BROKE_DOWN = Safety("unknown", "The replies that came were sound, but not every request got one.")
NO_DRAFTER = Safety("safe", "With no drafter, the output is the model's own.")
_SAFETY = {
    "lossy": Safety("unsafe", "Output is not safe: it differs by more than rounding explains."),
    "unknown": Safety("unknown", "Output is unknown, since not all of it could be checked."),
}
_PASSES = {"identical": "Output is unchanged", "near-tie": "Output differs only by rounding"}


def safety_of(*cells: CellResult) -> Safety:
    """The worst of them."""
    if any(fault.kind == "lossy-by-design" for cell in cells for fault in cell.faults):
        return Safety("unsafe", "Output is not safe: this way of accepting drafts changes it.")
    if any(fault.kind == "history" for cell in cells for fault in cell.faults):
        return Safety("unsafe", "Output is not safe: it goes wrong in some situations.")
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
    how = _PASSES["near-tie" if "near-tie" in verdicts else "identical"]
    checked = f" in {scope.tokens:,} tokens" if scope.tokens else ""
    deep = f" up to {tokens_words(scope.depth)} deep" if scope.depth else ""
    users = "one user" if scope.users == 1 else f"up to {scope.users} users"
    untried = f" Not tried: {', '.join(scope.untried)}." if scope.untried else ""
    return Safety(
        "safe", f"{how}{',' * bool(checked or deep)}{checked}{deep}, with {users}.{untried}"
    )


def worst_cases(*cells: CellResult) -> list[str]:
    return [
        f"{cell.label}, {case_sentence(case)}." if cells[1:] else f"{case_sentence(case)}."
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
