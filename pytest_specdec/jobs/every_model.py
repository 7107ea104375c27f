"""Which models of a preset or of llama-swap's file can be measured."""

from functools import partial

from pytest_specdec.errors import SuiteError, WhichModelError
from pytest_specdec.jobs.baselines import holds_results
from pytest_specdec.jobs.job import Options, scratch_job
from pytest_specdec.plan.planner import Planner
from pytest_specdec.suite import Suite, cells_of, parse_suite

_NO_MODEL = "*"  # asking for it gets a refusal that lists the file's models


def models_in(file: dict[str, str], options: Options) -> tuple[list[str], dict[str, str]]:
    """Those that the builds can take, and why they can't take each of the rest.

    `file` is a target's `preset` or `llama_swap`. The latter may start other programs too.
    """
    has_old_build = options.against and not holds_results(options.root / options.against)
    builds = [options.against, options.server] if has_old_build else [options.server]
    with scratch_job(_suite_of(file, _NO_MODEL, options), options) as job:
        planners = [job.planner_for(build) for build in builds]
        refusal_of = partial(_refusal, planners, file, options)
        names, refusals = _listed(file, refusal_of(_NO_MODEL)), {}
        for number, name in enumerate(names, 1):
            job.screen.status(f"specdec: checking model {number} of {len(names)}")
            refusals[name] = refusal_of(name)
        job.screen.status("")
    models = [name for name, refusal in refusals.items() if refusal is None]
    if not models:
        raise next(filter(None, refusals.values()))
    return models, {name: str(refusal) for name, refusal in refusals.items() if refusal}


def _listed(file: dict[str, str], refusal: SuiteError | None) -> list[str]:
    if isinstance(refusal, WhichModelError) and refusal.models:
        return refusal.models
    if isinstance(refusal, WhichModelError) or refusal is None:
        raise SuiteError(f"{', '.join(file.values())} lists no models. Check that it is the file.")
    raise refusal


def _refusal(
    planners: list[Planner], file: dict[str, str], options: Options, model: str
) -> SuiteError | None:
    baseline = cells_of(_suite_of(file, model, options), "regression")[0]
    try:
        for planner in planners:
            planner.why_not(baseline)
    except SuiteError as error:
        return error
    return None


def _suite_of(file: dict[str, str], model: str, options: Options) -> Suite:
    target = {"name": "model", "model": model, **file}
    return parse_suite({"name": "gate", "target": target}, options.root, "gate")
