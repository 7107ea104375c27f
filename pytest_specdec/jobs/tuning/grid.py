"""The settings that `specdec tune` chooses from."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from pytest_specdec.abilities import KnowsDrafters, needed
from pytest_specdec.kinds import kind_named
from pytest_specdec.registry import DEFAULT_ENGINE, engine_module, engine_of
from pytest_specdec.suite import Suite, parse_suite
from pytest_specdec.suite.schema import is_safetensors_repo

DEFAULT_K = (1, 2, 3, 4, 5, 6, 8, 10, 12, 16)
DEFAULT_P_MIN = (0.0, 0.75)


def suite_of_files(target: str, drafts: Sequence[str], root: Path) -> dict[str, Any]:
    """A suite for one target, its draft files and an n-gram drafter."""

    drafters = [{"name": "ngram", "kind": "ngram-simple"}, *drafters_of_files(drafts, root)]
    return {"name": "tune", "target": [_named(target) | {"drafter": drafters}]}


def _named(model: str) -> dict[str, Any]:
    name = model.replace("\\", "/").rpartition("/")[2].removesuffix(".gguf")
    quants = ["Q8_0"] if is_safetensors_repo(model) else []
    return {"name": name[:70], "model": model, "quants": quants}


def drafters_of_files(
    drafts: Sequence[str], root: Path, command: Sequence[str] = ()
) -> list[dict[str, Any]]:
    module = engine_module(engine_of(command) if command else DEFAULT_ENGINE)
    drafters: list[dict[str, Any]] = []
    for model in dict.fromkeys(drafts):
        drafter = _named(model)
        if not is_safetensors_repo(model):
            engine = needed(module, KnowsDrafters, "read a drafter's file")
            drafter["kind"] = engine.kind_of_model(model, root)
        if drafter["name"] in ("ngram", *(other["name"] for other in drafters)):
            drafter["name"] += f"-{len(drafters) + 1}"
        drafters.append(drafter)
    return drafters


def with_own_drafters(
    suite: Suite, found: list[dict[str, Any]], k: Sequence[int], p_min: Sequence[float]
) -> Suite:
    """`found` are the engine's drafters to try on the suite's one target, the user's own server."""
    data = suite.model_dump(exclude_unset=True)
    for drafter in (own for own in found if isinstance(own["k"], list)):
        drafter["k"] = list(k) or drafter["k"]
        if "p_min" in drafter:
            drafter["p_min"] = list(p_min) or drafter["p_min"]
    own = data["target"][0]
    named = {drafter["name"] for drafter in own.get("drafter", ())}
    own["drafter"] = [*own.get("drafter", ()), *(d for d in found if d["name"] not in named)]
    return parse_suite(data, suite.folder, "tune")


def with_grid(
    suite: Suite, k: Sequence[int], p_min: Sequence[float], changes: dict[str, Any]
) -> Suite:
    """An axis with several values in the suite is tried as written; one value is widened."""
    data = suite.model_dump(exclude_unset=True)
    for target in data["target"]:
        lists = len({drafter["name"] for drafter in target.get("drafter", ())}) < len(
            target.get("drafter", ())
        )
        for drafter in target.get("drafter", ()):
            drafter["k"] = _axis(k, drafter.get("k", ()), DEFAULT_K, lists)
            if not kind_named(drafter.get("kind", "draft-model")).is_ngram:
                drafter["p_min"] = _axis(p_min, drafter.get("p_min", ()), DEFAULT_P_MIN, lists)
    for table, values in changes.items():
        data[table] = {**data.get(table, {}), **values}
    for table in ("curves", "ksweep", "workload", "health"):
        data.pop(table, None)
    if "prompts" in changes:
        data.get("final", {}).pop("prompts", None)
    return parse_suite(data, suite.folder, "tune")


def _axis(given: Sequence[Any], own: Sequence[Any], usual: Sequence[Any], as_is: bool) -> list[Any]:
    if given:
        return list(given)
    return list(own) if len(own) > 1 or (as_is and own) else list(dict.fromkeys([*own, *usual]))
