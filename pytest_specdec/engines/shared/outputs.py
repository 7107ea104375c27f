"""The flags and variables that have a server write to the user's files."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from pytest_specdec.engines.shared.container import without_variables
from pytest_specdec.known import flag_in


@dataclass(frozen=True)
class Outputs:
    """No measurement needs them, so a server that we launch goes without."""

    flags: tuple[str, ...]  # each takes one value
    variables: tuple[str, ...]

    def out_of_command(self, command: Sequence[str]) -> list[str]:
        """Each time that it comes, since a log is emptied as soon as its flag is read."""
        kept, words = [], iter(without_variables(command, set(self.variables)))
        for word in words:
            if flag_in(word) in self.flags:
                if "=" not in word:
                    next(words, None)
            elif word.partition("=")[0] not in self.variables:
                kept.append(word)
        return kept

    def out_of_environment(self, environment: Mapping[str, str]) -> dict[str, str]:
        return {name: value for name, value in environment.items() if name not in self.variables}
