"""One model of a router, as the command that the router would start for it."""

import re
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path, PurePosixPath

from pytest_specdec.engines.llamacpp.arguments import ROUTER_FLAGS, TARGET_FLAGS, Arguments
from pytest_specdec.engines.llamacpp.own.preset import Preset, is_passed_on
from pytest_specdec.engines.llamacpp.own.typed import (
    ASK_IT,
    UNNAMED,
    Changes,
    Typed,
    chosen_name,
    diff_of_flags,
)
from pytest_specdec.errors import SuiteError

_COMPANION = re.compile("mmproj|^(mtp|dflash|dspark)-")  # of a model, and none itself
Locate = Callable[[str], Path | None]  # from a path that the server sees to ours


def is_router(given: Arguments) -> bool:
    return given.has(*ROUTER_FLAGS) and not given.has(*TARGET_FLAGS)


def routed(typed: Typed, front: list[str], given: Arguments, name: str, locate: Locate) -> Typed:
    """`given` are the router's arguments, which follow `front`. They override the preset's."""
    listed = _models_in(given.value("--models-dir"), locate, name)
    if "/" in name:  # it may be in llama.cpp's cache
        listed.setdefault(name, [])
    if preset := given.value("--models-preset"):
        own = Preset(_found(preset, locate), name, listed).typed(front[0], given.help)
    else:
        name = chosen_name(name, {model: model for model in listed}, Path("The router"))
        own = Typed(words=[front[0], *(listed[name] or ["-hf", name])])
    shared = Arguments(_passed_on(given), given.help)
    words = Arguments(own.words[1:], given.help).without(lambda flag: bool(shared.named(flag)))
    address = [word for item in given.named("--host", "--port") for word in item.words]
    return replace(
        typed,
        words=[*front, *_passed_on(given), *words, *address],
        findings=[*typed.findings, *own.findings],
        diff=partial(_diff, own, shared, typed.found_in or "the router's command"),
    )


def _passed_on(given: Arguments) -> list[str]:
    """Of a repeated flag, the router keeps the last."""
    return [
        word
        for item in given.items
        if not item.flag or item is given.named(item.flag)[-1]
        if is_passed_on(given.help.aliases(item.flag))
        if not {"--mmproj", "--alias"} & set(given.help.aliases(item.flag))
        for word in item.words
    ]


def _found(path: str, locate: Locate) -> Path:
    if found := locate(path):
        return found
    raise SuiteError(f"{path} is only inside the container. Mount it from a folder, with -v.")


def _models_in(folder: str | None, locate: Locate, name: str) -> dict[str, list[str]]:
    """A file is a model, and so is a folder, with its projector and the parts of a split file."""
    if not folder:
        return {}
    root, models = _found(folder, locate), {}
    if not root.is_dir():
        raise SuiteError(f"There is no folder {root}. Check the router's --models-dir.")

    def as_given(path: Path) -> str:
        return str(PurePosixPath(folder, *path.relative_to(root).parts))

    for entry in sorted(root.iterdir()):
        inside = sorted(entry.glob("*.gguf"))
        projectors = [path for path in inside if "mmproj" in path.name]
        weights = [path for path in inside if path not in projectors]
        later_parts = [path for path in weights if re.search(r"-(?!00001)\d{5}-of-", path.name)]
        if name.lower() in (entry.name.lower(), UNNAMED) and (
            len(weights) - len(later_parts) > 1 or projectors[1:]
        ):
            raise SuiteError(f"Builds differ in which files of {entry} they take. {ASK_IT}")
        if weights:
            models[entry.name] = ["--model", as_given(weights[0])]
            models[entry.name] += ["--mmproj", as_given(projectors[0])] if projectors else []
        elif entry.suffix == ".gguf" and not _COMPANION.search(entry.name):
            models[entry.stem] = ["--model", as_given(entry)]
    return models


def _diff(own: Typed, shared: Arguments, place: str, changes: Changes) -> str:
    """A flag on the router's command can be changed only there."""
    there = {flag: value for flag, value in changes.items() if shared.named(flag) or not own.diff}
    in_preset = {flag: value for flag, value in changes.items() if flag not in there}
    parts = [diff_of_flags(shared, place, there)] if there else []
    parts += [own.diff(in_preset)] if own.diff and in_preset else []
    return "\n".join(parts)
