"""What a build can do, read from its --help. Its build number says nothing reliable."""

import re
from dataclasses import dataclass

from pytest_specdec.kinds import kind_named

_SETTING = re.compile(r"""(\w+)=((?:'[^']*'|"[^"]*"|\\.|[^,])*)""")
_FLAG = r"--?[A-Za-z][\w.-]*"
_LEADING_FLAGS = re.compile(rf"({_FLAG}(?:,\s+{_FLAG})*)( \S)?")
_ENTRY = re.compile(r"\n(?= {0,10}-{1,2}[A-Za-z]|-----)")
_DEFAULT = re.compile(r"default: ?('[^']*'|[^,)]*)")
_SPECULATIVE = re.compile(
    r"--spec(ulative)?-.*|.*draft.*|--lookup-cache-.*|--mtp.*"
    r"|-(m|dev|ngl|t|tb|c|ctk|ctv|ot|cmoe|ncmoe|hf|hfr|C|Cr|Cb|Crb)d|-lc[sd]"
)

# One name for a setting whose flag was renamed, newest flag first.
RENAMED = {
    "k": ("--spec-draft-n-max", "--draft-max"),
    "least draft": ("--spec-draft-n-min", "--draft-min"),
    "p-min": ("--spec-draft-p-min", "--draft-p-min"),
    "n-gram lookup": ("--spec-ngram-simple-size-n", "--spec-ngram-size-n"),
    "n-gram draft": ("--spec-ngram-simple-size-m", "--spec-ngram-size-m"),
}


@dataclass(frozen=True)
class Stage:
    name: str  # as it was written
    settings: dict[str, str]

    @property
    def spec_type(self) -> str:
        """As upstream spells it."""
        return "draft-simple" if self.name == "draft" else kind_named(self.name).spec_type

    def __str__(self) -> str:
        settings = ",".join(f"{key}={value}" for key, value in self.settings.items())
        return f"{self.name}:{settings}" if settings else self.name


def stages_in(value: str) -> list[Stage]:
    """Of one --spec-type, in either form."""
    names, _, settings = value.partition(":")
    named = filter(None, map(str.strip, names.split(",")))
    return [Stage(name, dict(_SETTING.findall(settings))) for name in named]


@dataclass(frozen=True)
class Option:
    flags: tuple[str, ...]
    text: str
    takes_value: bool
    section: str

    @property
    def default(self) -> str | None:
        match = _DEFAULT.search(self.text)
        if not match:
            return None
        value = match[1].strip("' ")
        return f"{float(value):g}" if re.fullmatch(r"-?\d+\.\d+", value) else value

    @property
    def variable(self) -> str | None:
        match = re.search(r"\(env: (\w+)\)", self.text)
        return match[1] if match else None

    @property
    def negations(self) -> tuple[str, ...]:
        """Of a switch that has both: -kvo, --kv-offload, -nkvo, --no-kv-offload."""
        if self.flags[0].startswith(("-n", "--no-")):
            return ()
        return tuple(flag for flag in self.flags if flag.startswith(("-n", "--no-")))


class Help:
    def __init__(self, text: str = "") -> None:
        self.options: dict[str, Option] = {}
        self.removed: dict[str, Option] = {}
        section = ""
        for entry in _ENTRY.split("\n" + text):
            section = entry.strip("-\n ") if entry.startswith("-----") else section
            if match := _LEADING_FLAGS.match(entry.lstrip()):
                flags, words = tuple(re.findall(_FLAG, match[1])), " ".join(entry.split())
                table = self.removed if "has been removed" in words else self.options
                table |= dict.fromkeys(flags, Option(flags, words, bool(match[2]), section))

    def first(self, *flags: str) -> str | None:
        """The first of these flags that the build has."""
        return next((flag for flag in flags if flag in self.options), None)

    def aliases(self, flag: str) -> tuple[str, ...]:
        return self.options[flag].flags if flag in self.options else (flag,)

    def default(self, *flags: str) -> str | None:
        flag = self.first(*flags)
        return self.options[flag].default if flag else None

    def is_speculative(self, flag: str) -> bool:
        """By the section that lists it, or else by its name."""
        option = self.options.get(flag) or self.removed.get(flag)
        if option and "speculative" in option.section:
            return True
        return any(map(_SPECULATIVE.fullmatch, option.flags if option else [flag]))

    @property
    def spec_names(self) -> dict[str, str]:
        """From each kind that it lists, as upstream spells that, to its own spelling."""
        option = self.options.get("--spec-type")
        pattern = r"types: ((?:[\w-]+, )*[\w-]+)" if self.has_stages else r"--spec-type\s+(\S+)"
        match = option and re.search(pattern, option.text)
        names = re.findall(r"[a-z][\w-]*", match[1]) if match else []
        return {Stage(name, {}).spec_type: name for name in names}

    @property
    def spec_types(self) -> list[str]:
        return list(self.spec_names)

    def spelled(self, spec_type: str) -> str:
        return ",".join(self.spec_names.get(name, name) for name in spec_type.split(","))

    @property
    def has_stages(self) -> bool:
        """Whether --spec-type holds the drafter's settings too."""
        option = self.options.get("--spec-type")
        return bool(option and "[:k=v" in option.text)

    @property
    def defaults(self) -> dict[str, str]:
        """By flag, or by the setting's name where builds spell its flag differently."""
        names = {flag: name for name, flags in RENAMED.items() for flag in flags}
        found = {}
        for option in self.options.values():
            if option.default:
                renamed = [names[flag] for flag in option.flags if flag in names]
                long = [f for f in option.flags if f.startswith("--") and not f.startswith("--no-")]
                found[renamed[0] if renamed else (long or option.flags)[-1]] = option.default
        return found
