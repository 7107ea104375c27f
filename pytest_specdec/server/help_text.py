"""What a build can do, read from its --help. Its build number says nothing reliable."""

import re
from dataclasses import dataclass

_FLAG = r"--?[A-Za-z][\w.-]*"
_LEADING_FLAGS = re.compile(rf"{_FLAG}(?:,\s+{_FLAG})*")
_DEFAULT = re.compile(r"default: ?('[^']*'|[^,)]*)")

# One name for a setting whose flag was renamed, newest flag first.
RENAMED = {
    "k": ("--spec-draft-n-max", "--draft-max"),
    "least draft": ("--spec-draft-n-min", "--draft-min"),
    "p-min": ("--spec-draft-p-min", "--draft-p-min"),
    "n-gram lookup": ("--spec-ngram-simple-size-n", "--spec-ngram-size-n"),
    "n-gram draft": ("--spec-ngram-simple-size-m", "--spec-ngram-size-m"),
}


@dataclass(frozen=True)
class Option:
    flags: tuple[str, ...]
    text: str

    @property
    def default(self) -> str | None:
        match = _DEFAULT.search(self.text)
        if not match:
            return None
        value = match[1].strip("' ")
        return f"{float(value):g}" if re.fullmatch(r"-?\d+\.\d+", value) else value


class Help:
    def __init__(self, text: str) -> None:
        self._options: dict[str, Option] = {}
        for entry in re.split(r"\n(?= {0,4}-{1,2}[A-Za-z])", "\n" + text):
            match = _LEADING_FLAGS.match(entry.lstrip())
            words = " ".join(entry.split())
            if match and "has been removed" not in words:
                option = Option(tuple(re.findall(_FLAG, match[0])), words)
                self._options |= dict.fromkeys(option.flags, option)

    def first(self, *flags: str) -> str | None:
        """The first of these flags that the build has."""
        return next((flag for flag in flags if flag in self._options), None)

    def aliases(self, flag: str) -> tuple[str, ...]:
        return self._options[flag].flags if flag in self._options else (flag,)

    def default(self, *flags: str) -> str | None:
        flag = self.first(*flags)
        return self._options[flag].default if flag else None

    @property
    def spec_types(self) -> list[str]:
        option = self._options.get("--spec-type")
        match = option and re.search(r"--spec-type\s+(\S+)", option.text)
        return re.findall(r"[a-z][\w-]*", match[1]) if match else []

    @property
    def defaults(self) -> dict[str, str]:
        """By flag, or by the setting's name where builds spell its flag differently."""
        names = {flag: name for name, flags in RENAMED.items() for flag in flags}
        found = {}
        for option in self._options.values():
            if option.default:
                renamed = [names[flag] for flag in option.flags if flag in names]
                long = [f for f in option.flags if f.startswith("--") and not f.startswith("--no-")]
                found[renamed[0] if renamed else (long or option.flags)[-1]] = option.default
        return found
