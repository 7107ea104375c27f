"""A suite's cell as one build's command, with every setting that matters pinned.

Each of the suite's extra arguments takes effect, or is refused.
"""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from pytest_specdec.engines.llamacpp.arguments import (
    DRAFT_FILE,
    DRAFT_REPO,
    TARGET_FLAGS,
    Arguments,
)
from pytest_specdec.engines.llamacpp.build import Build
from pytest_specdec.engines.llamacpp.drafting import (
    Pins,
    k_flags,
    lookup_flags,
    speculation_pins,
    with_pins,
)
from pytest_specdec.engines.llamacpp.help_text import RENAMED, Help
from pytest_specdec.errors import SuiteError
from pytest_specdec.machine.device import Device
from pytest_specdec.suite.cells import Cell

# A request sets these, so the server's own value would count for nothing.
_SET_BY_REQUESTS = {
    "temperature": ("--temp", "--temperature"),
    "top_k": ("--top-k",),
    "top_p": ("--top-p",),
    "seed": ("-s", "--seed"),
    "max_tokens": ("-n", "--predict", "--n-predict"),
}


def server_command(
    build: Build, device: Device, cell: Cell, target: Path, draft: Path | None, extra: Sequence[str]
) -> list[str]:
    """All but the port. The user's `extra` arguments replace the pinned ones that they name."""
    flags, decoding, slots = build.help, cell.setup.decoding, cell.setup.concurrency or 1
    place = _placement(device, Arguments(extra, flags))
    pins: Pins = [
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
        pins += speculation_pins(flags, cell.speculation)
    words = Arguments(with_pins(flags, pins, extra), flags).without_switches(cell.switched_off)
    return [*build.program, *words]


def command_to_paste(
    build: Build, cell: Cell, target: Path, draft: Path | None, extra: Sequence[str]
) -> list[str]:
    """The models and the drafter's settings. The cache, thinking and the rest stay the user's."""
    pins: Pins = [("-m", target), ("-md" if draft else None, draft)]
    pins += speculation_pins(build.help, cell.speculation) if cell.speculation else []
    return [*build.program, *with_pins(build.help, pins, extra)]


def _placement(device: Device, given: Arguments) -> dict[str, object]:
    gpus, remote = ",".join(gpu.name for gpu in device.gpus), given.has("--rpc")
    place: dict[str, object] = {"-dev": gpus or "none", "-ngl": 999 if gpus or remote else 0}
    if remote:  # its devices exist only once the server has connected
        del place["-dev"]
    fits_itself = given.value("--fit") not in (None, "off", "0", "false", "disabled")
    if fits_itself and (gpus or remote):  # --fit gives up when the layers are set
        del place["-ngl"]
    return place


def refuse_conflicts(cell: Cell, flags: Help, side: list[str]) -> None:
    """`side` are the arguments of one side of a gate, which may change a drafter on purpose."""
    given = Arguments([*cell.args, *side], flags)
    if problem := next(_conflicts(cell, given, side), None):
        raise SuiteError(f"{cell.id}: {problem}")


def _conflicts(cell: Cell, given: Arguments, side: list[str]) -> Iterator[str]:
    for key, names in _SET_BY_REQUESTS.items():
        sent, value = getattr(cell.setup.decoding, key), given.number(*names)
        if value is not None and value != sent:
            yield (
                f"`args` has {given.named(*names)[-1].flag} {value:g}, and each request would "
                f"override it with {sent:g}. Remove it, and set `{key}` under [decoding]."
            )
    if given.number("--repeat-penalty") not in (None, 1):
        yield "each request would override --repeat-penalty with 1. Remove it from `args`."
    for item in given.named(*TARGET_FLAGS):
        yield f"{item.flag} in `args` would replace the target. Name the file as `model`."
    for_all = Arguments([*cell.baseline.args, *side], given.help)
    for item in for_all.named(*DRAFT_FILE, *DRAFT_REPO, "--spec-type", "--spec-default"):
        if item.value != "none":
            yield (
                f"{' '.join(item.words)} would make the baseline draft, so speculation would be "
                "compared with itself. Move it to a [[target.drafter]], as `kind` or `model`."
            )
    if not (spec := cell.speculation):
        return
    own = Arguments(cell.args, given.help)
    if spec.model and own.named(*DRAFT_FILE, *DRAFT_REPO):
        yield "`args` would replace the drafter's `model`. Name the file in one place."
    k_names = k_flags(own.help, spec.kind.members[0])
    doubled: list[tuple[str, float | None, str, object]]
    doubled = [(flag, own.number(flag), "k", spec.k) for flag in k_names]
    doubled.append(("--draft-p-min", own.number(*RENAMED["p-min"]), "p_min", spec.p_min))
    for flag, value, key, written in doubled:
        if value is not None and written not in (value, "server"):
            yield f"`args` sets {flag} {value:g}, and {key} is {written}. Set `{key}` alone."


def overrides(cell: Cell, given: Arguments) -> dict[str, Any]:
    """The settings of the report that the user's arguments changed."""
    slots, found = cell.setup.concurrency or 1, dict[str, Any]()
    if given.has("-c", "--ctx-size", "-np", "--parallel"):
        total = given.number("-c", "--ctx-size")
        shares = 1 if given.has("-kvu") else max(1, given.number("-np", "--parallel") or slots)
        found["ctx"] = int((cell.setup.decoding.ctx * slots if total is None else total) // shares)
    if threads := given.number("-t", "--threads"):
        found["threads"] = int(threads)
    if given.has("--reasoning"):
        found["reasoning"] = given.value("--reasoning")
    return found


def without_effect(cell: Cell, flags: Help) -> list[str]:
    spec = cell.speculation
    if spec and spec.lookup and not any(lookup_flags(flags, m) for m in spec.kind.members):
        return [f"`lookup` has no effect on {spec.name}: {spec.kind.name} has none. Remove it."]
    return []
