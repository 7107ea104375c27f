"""The result of `versus`: the second command, with the first as its baseline."""

from dataclasses import dataclass

from pytest_specdec.analysis.cell.result import CellResult
from pytest_specdec.analysis.change.two_folders import what_differs


@dataclass(frozen=True)
class TwoCommands:
    first: CellResult
    second: CellResult

    @property
    def failed(self) -> CellResult | None:
        if self.first.status == "absent" or self.first.is_to_blame(self.second):
            return self.first
        return None if self.second.status == "ok" else self.second

    @property
    def has_two_models(self) -> bool:
        configs = (cell.config for cell in (self.first, self.second) if cell.config)
        return len({tuple(file.sha256 for file in own.target) for own in configs}) > 1

    @property
    def differences(self) -> dict[str, tuple[str, str]]:
        first, second = self.first.config, self.second.config
        if not (first and second):
            return {}
        found = what_differs(first, second)
        programs = first.command[0], second.command[0]
        if "build" not in found and programs[0] != programs[1]:  # two wrappers, say
            found["program"] = programs
        return {name.removeprefix("settings, "): values for name, values in found.items()}
