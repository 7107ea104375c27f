"""Read a list of llama-server's arguments as it does: the last of a flag counts."""

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

from pytest_specdec.engines.llamacpp.help_text import RENAMED, Help, Stage, stages_in
from pytest_specdec.known import spelled
from pytest_specdec.suite.grid import Meaning

K_FLAGS = (*RENAMED["k"], "--draft", "--draft-n")
DRAFT_FILE = ("-md", "--model-draft", "--spec-draft-model")
DRAFT_REPO = ("-hfd", "-hfrd", "--hf-repo-draft", "--spec-draft-hf")
TARGET_ELSEWHERE = ("-hf", "-hfr", "--hf-repo", "-mu", "--model-url", "-dr", "--docker-repo")
TARGET_FLAGS = ("-m", "--model", *TARGET_ELSEWHERE)
ROUTER_FLAGS = ("--models-preset", "--models-dir")
_FLAG = re.compile(r"--?[A-Za-z][\w.-]*")


@dataclass(frozen=True)
class Argument:
    flag: str  # empty for words that belong to no flag
    words: tuple[str, ...]  # as typed

    @property
    def value(self) -> str:
        return self.words[1] if self.words[1:] else ""


class Arguments:
    def __init__(
        self, words: Sequence[str], flags: Help | None = None, env: Mapping[str, str] | None = None
    ) -> None:
        self.help, self.env = flags or Help(), env or {}
        self.items: list[Argument] = []
        for word in words:
            last = self.items[-1] if self.items else Argument("", ())
            option = self.help.options.get(last.flag) or self.help.removed.get(last.flag)
            awaits = bool(option and option.takes_value and not last.words[1:])
            if _FLAG.fullmatch(word) and (not awaits or spelled(word) in self.help.options):
                self.items.append(Argument(spelled(word), (word,)))
            elif awaits or (last.flag and not option):
                self.items[-1] = Argument(last.flag, (*last.words, word))
            else:
                self.items.append(Argument("", (word,)))

    def named(self, *flags: str) -> list[Argument]:
        names = {alias for flag in flags for alias in self.help.aliases(flag)}
        return [item for item in self.items if item.flag in names]

    def values(self, *flags: str) -> list[str]:
        """In the order in which they take effect: the environment's first."""
        options = (self.help.options.get(flag) for flag in flags)
        variables = dict.fromkeys(option.variable for option in options if option)
        given = [self.env[name] for name in variables if name and name in self.env]
        return given + [item.value for item in self.named(*flags)]

    def has(self, *flags: str) -> bool:
        return bool(self.values(*flags))

    def value(self, *flags: str) -> str | None:
        return next(reversed(self.values(*flags)), None)

    def number(self, *flags: str) -> float | None:
        try:
            return float(self.value(*flags) or "")
        except ValueError:
            return None

    def without(self, unwanted: Callable[[str], bool]) -> list[str]:
        kept = (item for item in self.items if not (item.flag and unwanted(item.flag)))
        return [word for item in kept for word in item.words]

    def without_switches(self, flags: Sequence[str]) -> list[str]:
        """In any spelling. Taking --no-mmap out leaves --mmap, which the help lists with it."""
        unwanted = set(flags)
        for flag in flags:
            if option := self.help.options.get(flag):
                negations = set(option.negations)
                unwanted |= negations if flag in negations else set(option.flags) - negations
        return self.without(lambda flag: flag in unwanted)

    @property
    def names_a_draft(self) -> bool:
        return bool(self.value(*DRAFT_FILE) or self.value(*DRAFT_REPO))

    @property
    def stages(self) -> list[Stage]:
        """A repeated --spec-type adds to the chain."""
        return [stage for value in self.values("--spec-type") for stage in stages_in(value)]

    def stage_settings(self, spec_type: str) -> dict[str, str]:
        return next((own.settings for own in self.stages if own.spec_type == spec_type), {})

    @property
    def spec_types(self) -> list[str]:
        named = [stage.spec_type for stage in self.stages]
        if self.has("--spec-default"):
            named.append("ngram-mod")
        return [name for name in dict.fromkeys(named) if name != "none"]


def meaning_of(args: Sequence[str]) -> Meaning:
    given = Arguments(args)
    k = given.number(*K_FLAGS)
    return Meaning(
        of_target=tuple(given.without(given.help.is_speculative)),
        rest=tuple(given.without(lambda flag: flag == "--spec-type")),
        kinds=tuple(given.spec_types) if given.has("--spec-type") else (),
        k=int(k) if k and 1 <= k <= 256 else None,
        p_min=given.number(*RENAMED["p-min"]),
    )
