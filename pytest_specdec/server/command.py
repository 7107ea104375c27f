"""Translate a cell into one build's flags, pinning every setting that matters."""

from collections.abc import Sequence
from pathlib import Path

from pytest_specdec.errors import UnsupportedError
from pytest_specdec.server.build import Build
from pytest_specdec.server.device import Device
from pytest_specdec.server.help_text import RENAMED, Help
from pytest_specdec.suite.cells import Cell, Speculation
from pytest_specdec.suite.kinds import KNOWN_KINDS, Kind
from pytest_specdec.suite.schema import SERVER_DEFAULT

_LOOKUP = 3  # ngram-simple drafts nothing when its lookup is longer than k
_Pins = list[tuple[str | None, object]]  # a flag, or None where the build lacks it; its value


def check_supported(build: Build, speculation: Speculation) -> None:
    offered = build.help.spec_types
    wanted = speculation.kind.spec_type
    if wanted == "draft-simple" and build.help.first("-md", "--model-draft"):
        return
    if not set(wanted.split(",")) <= set(offered):
        names = {kind.spec_type: kind.name for kind in KNOWN_KINDS}
        kinds = [names.get(t, t) for t in dict.fromkeys(["draft-simple", *offered]) if t != "none"]
        raise UnsupportedError(
            f"this build has no {speculation.kind.name} drafter (it lists {', '.join(kinds)})"
        )


def draft_limit(build: Build, speculation: Speculation) -> int | None:
    """The most tokens that a round should draft."""
    if speculation.kind.name == "ngram-cache":  # it has a length of its own
        return None
    if speculation.k != SERVER_DEFAULT:
        return int(speculation.k)
    defaults = [build.help.default(flag) for flag in _k_flags(build.help, speculation)]
    return min((int(value) for value in defaults if value and value.isdigit()), default=None)


def server_command(
    build: Build, device: Device, cell: Cell, target: Path, draft: Path | None, extra: Sequence[str]
) -> list[str]:
    """All but the port. The user's `extra` arguments replace the pinned ones that they name."""
    flags, decoding, slots = build.help, cell.setup.decoding, cell.setup.concurrency or 1
    gpus = ",".join(gpu.name for gpu in device.gpus)
    place = {"-dev": gpus or "none", "-ngl": 999 if gpus else 0}
    pins: _Pins = [
        ("-m", target),
        ("--host", "127.0.0.1"),
        ("-c", decoding.ctx * slots),
        ("-np", slots),
        ("-t", device.threads),
        (flags.first("-tb"), device.threads),
        *((flags.first(flag), value) for flag, value in place.items()),
        (flags.first("--cache-ram"), 0),
        (flags.first("--fit"), "off"),
        (flags.first("--jinja"), None),
    ]
    if flags.first("--reasoning"):
        pins.append(("--reasoning", "on" if decoding.reasoning else "off"))
    else:
        pins.append((flags.first("--reasoning-budget"), -1 if decoding.reasoning else 0))
    if draft:
        pins.append(("-md", draft))
        pins += [(flags.first(f"{flag}d"), value) for flag, value in place.items()]
        pins += [(flags.first(flag), device.threads) for flag in ("-td", "-tbd")]
    if cell.speculation:
        pins += _speculation_pins(flags, cell.speculation)
    command = [str(build.binary)]
    for flag, value in pins:
        if flag and not set(flags.aliases(flag)) & set(extra):
            command += [flag] if value is None else [flag, str(value)]
    return [*command, *extra]


def _own_flags(flags: Help, kind: Kind, *settings: str) -> list[str]:
    """An n-gram kind's flags for one setting, under whichever of its names the build has."""
    # 9222 lists ngram-map-k4v's flags, and reads ngram-map-k's in their place.
    names = [kind.spec_type, *["ngram-map-k"] * (kind.name == "ngram-map-k4v")]
    found = (flags.first(*(f"--spec-{name}-{setting}" for setting in settings)) for name in names)
    return list(filter(None, found))


def _k_flags(flags: Help, speculation: Speculation) -> list[str]:
    kind = speculation.kind
    own = _own_flags(flags, kind, "n-max" if kind.name == "ngram-mod" else "size-m")
    if kind.is_ngram and own:
        return own
    # With one set of n-gram flags, the draft is the lesser of these two.
    shared = flags.first("--spec-ngram-size-m") if kind.is_ngram and not kind.remembers else None
    return list(filter(None, [shared, flags.first(*RENAMED["k"])]))


def _speculation_pins(flags: Help, speculation: Speculation) -> _Pins:
    kind, k = speculation.kind, speculation.k
    implied = kind.spec_type == "draft-simple" and kind.spec_type not in flags.spec_types
    pins: _Pins = [] if implied else [("--spec-type", kind.spec_type)]
    if k != SERVER_DEFAULT:
        pins += [(flag, k) for flag in _k_flags(flags, speculation)]
    pins.append((flags.first(*RENAMED["least draft"]), 0))
    if not kind.is_ngram:
        if speculation.p_min != SERVER_DEFAULT:
            pins.append((flags.first(*RENAMED["p-min"]), f"{speculation.p_min:g}"))
        return pins
    lookup = speculation.lookup
    if k != SERVER_DEFAULT:
        pins += [(flag, 0) for flag in _own_flags(flags, kind, "n-min")]
        lookup = lookup or (None if kind.remembers else min(int(k), _LOOKUP))
    if lookup:
        own = [(flag, lookup) for flag in _own_flags(flags, kind, "size-n", "n-match")]
        pins += own or [(flags.first("--spec-ngram-size-n"), lookup)]
    return pins
