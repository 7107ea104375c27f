"""A drafter's flags, on whichever build."""

from collections.abc import Mapping, Sequence

from pytest_specdec.engines.llamacpp.arguments import Arguments
from pytest_specdec.engines.llamacpp.help_text import RENAMED, Help, Stage
from pytest_specdec.kinds import Kind, kind_named
from pytest_specdec.suite.cells import Speculation
from pytest_specdec.suite.schema import SERVER_DEFAULT

_LOOKUP = 3  # ngram-simple drafts nothing when its lookup is longer than k
Pins = list[tuple[str | None, object]]  # a flag, or None where the build lacks it; its value


def with_pins(flags: Help, pins: Pins, extra: Sequence[str]) -> list[str]:
    given, words = Arguments(extra, flags), []
    for flag, value in pins:
        if flag and not given.named(flag):
            words += [flag] if value is None else [flag, str(value)]
    return [*words, *extra]


def why_unsupported(flags: Help, kind: Kind) -> str | None:
    if not flags.options:  # a wrapper that doesn't pass --help on
        return None
    offered = flags.spec_types
    if kind.spec_type == "draft-simple" and flags.first("-md", "--model-draft"):
        return None
    if kind.is_chain and "draft-simple" not in offered:
        return "this build can't chain drafters"
    if kind.is_chain and flags.has_stages:
        return "on this build, a chain is measured only as you type it"
    if missing := [member.name for member in kind.members if member.spec_type not in offered]:
        names = [kind_named(t).name for t in dict.fromkeys(["draft-simple", *offered])]
        listed = ", ".join(name for name in names if name != "none")
        return f"this build has no {missing[0]} drafter (it lists {listed})"
    return None


def draft_limit(given: Arguments, kind: Kind) -> int | None:
    """The most tokens that a round should draft, with the whole command as `given`."""
    limits = []
    for member in kind.members:
        if member.name == "ngram-cache":  # it has a length of its own
            return None
        values = [
            given.value(flag) or given.help.default(flag) for flag in k_flags(given.help, member)
        ]
        values.append(given.stage_settings(member.spec_type).get("n_max"))
        limits.append(min((int(v) for v in values if v and v.isdigit()), default=0))
    return max(limits) or None


def own_flags(flags: Help, kind: Kind, *settings: str) -> list[str]:
    """An n-gram kind's flags for one setting, under whichever of its names the build has."""
    # 9222 lists ngram-map-k4v's flags, and reads ngram-map-k's in their place.
    names = [kind.spec_type, "ngram-map-k"] if kind.name == "ngram-map-k4v" else [kind.spec_type]
    found = (flags.first(*(f"--spec-{name}-{setting}" for setting in settings)) for name in names)
    return list(filter(None, found))


def k_flags(flags: Help, kind: Kind) -> list[str]:
    own = own_flags(flags, kind, "n-max" if kind.name == "ngram-mod" else "size-m")
    if kind.is_ngram and own:
        return own
    # With one set of n-gram flags, the draft is the lesser of these two.
    shared = flags.first("--spec-ngram-size-m") if kind.is_ngram and not kind.remembers else None
    return list(filter(None, [shared, flags.first(*RENAMED["k"])]))


def lookup_flags(flags: Help, kind: Kind) -> list[str]:
    shared = flags.first("--spec-ngram-size-n") if kind.is_ngram else None
    return own_flags(flags, kind, "size-n", "n-match") or list(filter(None, [shared]))


def speculation_pins(flags: Help, speculation: Speculation, typed: Mapping[str, str] = {}) -> Pins:
    """`typed` are the settings that the user's own stage of that kind has."""
    kind = speculation.kind
    if flags.has_stages:
        return [("--spec-type", str(_stage(flags, speculation, typed)))]
    implied = kind.spec_type == "draft-simple" and kind.spec_type not in flags.spec_types
    pins = {} if implied else {"--spec-type": flags.spelled(kind.spec_type)}
    for member in kind.members:
        for flag, value in _member_pins(flags, speculation, member):
            if flag:
                pins.setdefault(flag, str(value))
    return list(pins.items())


def _stage(flags: Help, speculation: Speculation, typed: Mapping[str, str]) -> Stage:
    settings = dict(typed)
    if speculation.k != SERVER_DEFAULT:
        settings |= {"n_max": str(speculation.k), "n_min": "0"}
    if speculation.p_min != SERVER_DEFAULT and not speculation.kind.is_ngram:
        settings["p_min"] = f"{speculation.p_min:g}"
    if speculation.lookup:
        settings["ngram_size_n"] = str(speculation.lookup)
    return Stage(flags.spelled(speculation.kind.spec_type), settings)


def _member_pins(flags: Help, speculation: Speculation, kind: Kind) -> Pins:
    k = speculation.ngram_k if kind.is_ngram and speculation.ngram_k else speculation.k
    pins: Pins = [(flag, k) for flag in k_flags(flags, kind) if k != SERVER_DEFAULT]
    pins.append((flags.first(*RENAMED["least draft"]), 0))
    if not kind.is_ngram:
        if speculation.p_min != SERVER_DEFAULT:
            pins.append((flags.first(*RENAMED["p-min"]), f"{speculation.p_min:g}"))
        return pins
    lookup = speculation.lookup
    if k != SERVER_DEFAULT:
        pins += [(flag, 0) for flag in own_flags(flags, kind, "n-min")]
        lookup = lookup or (None if kind.remembers else min(int(k), _LOOKUP))
    return pins + [(flag, lookup) for flag in lookup_flags(flags, kind) if lookup]
