"""How far a walk through one setup's traffic is to go."""

from collections.abc import Sequence

from pytest_specdec.engine import Launcher
from pytest_specdec.measure.stop_rules.walk import Reach
from pytest_specdec.prompts.prompt import Prompt
from pytest_specdec.prompts.traffic import turns_of
from pytest_specdec.suite.cells import Setup
from pytest_specdec.suite.grid import SHIPPED_TRAFFIC


def reach_of(
    setup: Setup,
    prompts: Sequence[Prompt],
    launcher: Launcher,
    depth: int | None = None,
    users: int | None = None,
) -> Reach:
    # A length that the user wrote out is that of their bare prompts' replies.
    is_written = "max_tokens" in setup.decoding.model_fields_set or not setup.sending.budgeted
    limit = setup.decoding.max_tokens if is_written else None
    turns = turns_of(prompts, limit, are_ours=setup.prompts.sets == (SHIPPED_TRAFFIC,))
    most = users or max(launcher.users, *(turn.users for turn in turns))
    return Reach(turns=turns, longest_reply=limit, depth=depth, users=most)
