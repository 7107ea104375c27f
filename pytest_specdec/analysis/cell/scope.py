"""The sizes and features that a verdict on the output holds for."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from pytest_specdec.records import Entry, Launch, Run
from pytest_specdec.records.findings import IMAGES, SHARED_CONTEXT, SLEEP, Coverage


@dataclass(frozen=True, kw_only=True)
class Scope:
    tokens: int = 0  # whose output was checked
    depth: int = 0  # the longest context in which it was; 0 where the server doesn't tell
    ctx: int | None = None
    users: int = 1
    untried: list[str] = field(default_factory=list)


def scope_of(entry: Entry, run: Run) -> Scope:
    """Of the replies whose output was checked, and of the seeded sequence."""
    checked = {(own.block, own.prompt): own.checked for own in run.audits if not own.error}
    records = [
        (record, tokens)
        for record in run.records
        if (tokens := checked.get((record.block, record.prompt)))
    ]
    launch = run.launches[-1] if run.launches else Launch()
    sequence = entry.coverage or Coverage(probes=0)
    users = max([sequence.users, *(record.users for record, _ in records)])
    features = [f"{launch.slots} users at once"] if (launch.slots or 1) > users else []
    if not any(record.media for record in run.records):
        features += [IMAGES if name == "vision" else name for name in launch.media]
    features += [SLEEP] * bool(launch.sleeps_after_s) + [SHARED_CONTEXT] * launch.shares_context
    depths = (record.depth + tokens for record, tokens in records if record.depth)
    return Scope(
        tokens=sum(tokens for _, tokens in records),
        depth=max([sequence.depth, *depths]),
        ctx=launch.ctx,
        users=users,
        untried=[name for name in (*features, *entry.turns_on) if name not in sequence.covered],
    )


def narrowest(scopes: Sequence[Scope]) -> Scope:
    """What holds for all of them."""
    shallowest = min(scopes, key=lambda scope: scope.depth)
    return replace(
        shallowest,
        tokens=sum(scope.tokens for scope in scopes),
        users=min(scope.users for scope in scopes),
        untried=list(dict.fromkeys(name for scope in scopes for name in scope.untried)),
    )
