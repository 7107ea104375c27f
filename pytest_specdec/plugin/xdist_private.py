"""The two things that we need of xdist and that it has no hook for. A test pins both."""

from collections.abc import Callable
from typing import Any

import pytest


def send_paths_as_they_are(config: pytest.Config) -> None:
    """Without rsync, xdist refuses to send a remote worker any argument that is a path."""
    patch = pytest.MonkeyPatch()
    patch.setattr("xdist.workermanage.make_reltoroot", lambda _, args: args)
    config.add_cleanup(patch.undo)


def survive_next_replacement(
    config: pytest.Config, on_failure: Callable[[Exception], bool]
) -> None:
    """xdist replaces a lost worker, and aborts the run when its host doesn't answer.

    `on_failure` says whether to go on.
    """
    distributor: Any = config.pluginmanager.get_plugin("dsession")

    def replace_or_not(node: Any) -> None:
        del distributor._clone_node
        try:
            distributor._clone_node(node)
        except Exception as problem:  # execnet's errors share no base class
            if not on_failure(problem):
                distributor.shouldstop = "every worker was lost"

    distributor._clone_node = replace_or_not
