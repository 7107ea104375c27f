"""The settings that `specdec tune` races."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from pytest_specdec.engine import engine_module
from pytest_specdec.records.runs import DEFAULT_ENGINE
from pytest_specdec.suite import Suite, parse_suite
from pytest_specdec.suite.kinds import kind_named
from pytest_specdec.suite.schema import is_safetensors_repo

DEFAULT_K = (1, 2, 3, 4, 6, 8)
DEFAULT_P_MIN = (0.0, 0.75)


def suite_of_files(target: str, drafts: Sequence[str], root: Path) -> dict[str, Any]:
    """A suite for one target, its draft files and an n-gram drafter."""

    def named(model: str) -> dict[str, Any]:
        name = model.replace("\\", "/").rpartition("/")[2].removesuffix(".gguf")
        return {"name": name[:70], "model": model, "quants": ["Q8_0"] * is_safetensors_repo(model)}

    drafters = [{"name": "ngram", "kind": "ngram-simple"}]
    for model in dict.fromkeys(drafts):
        drafter = named(model)
        if not is_safetensors_repo(model):
            drafter["kind"] = engine_module(DEFAULT_ENGINE).kind_of_model(model, root)
        if any(drafter["name"] == other["name"] for other in drafters):
            drafter["name"] += f"-{len(drafters)}"
        drafters.append(drafter)
    return {"name": "tune", "target": [named(target) | {"drafter": drafters}]}


def with_grid(
    suite: Suite, k: Sequence[int], p_min: Sequence[float], changes: dict[str, Any]
) -> Suite:
    """An axis with several values in the suite is raced as written; one value is widened."""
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
    for table in ("curves", "ksweep", "workload"):
        data.pop(table, None)
    if "prompts" in changes:
        data.get("final", {}).pop("prompts", None)
    return parse_suite(data, suite.folder, "tune")


def _axis(given: Sequence[Any], own: Sequence[Any], usual: Sequence[Any], as_is: bool) -> list[Any]:
    if given:
        return list(given)
    return list(own) if len(own) > 1 or (as_is and own) else list(dict.fromkeys([*own, *usual]))
