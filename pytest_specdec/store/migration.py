"""What earlier releases stored is migrated here, as it is read.

The releases are 4cd4f5e, cf9fad3 and 20288e5. No file of theirs is rewritten for this.
"""

import json
import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from typing import Any

from pytest_specdec.cache import digest
from pytest_specdec.masking import hidden, hidden_digest, shown_option, shown_urls, shown_variables
from pytest_specdec.records import Asked, Entry, Record, Run, RunConfig, RunKey, Sampling
from pytest_specdec.records.index import EDITION
from pytest_specdec.records.pairs import LoadRun, lost_prompts, paired, runs_of
from pytest_specdec.records.runs import canonical
from pytest_specdec.registry import engine_module
from pytest_specdec.shell import runnable_line, split_words
from pytest_specdec.store.files import Files

_THIRD_EDITION = 3  # of the method, as 20288e5 has it
# The first release's defaults.
_DECODING = {
    "max_tokens": 256,
    "ctx": 2048,
    "temperature": 0.0,
    "top_k": 40,
    "top_p": 0.95,
    "seed": 42,
    "reasoning": False,
}
# Each type's fields as they were then. They hashed its repr.
_FIELDS = {
    "Cell": "campaign setup speculation experiment absent min_speedup min_alpha max_alpha_be",
    "Setup": "target model raw args decoding prompts synthetic_seeds concurrency input_length "
    "absent",
    "Speculation": "name kind model k p_min lookup args",
    "Kind": "name spec_type needs_model token_by_token remembers",
    "ModelRef": "model quant",
    "Decoding": " ".join(_DECODING),
    "Prompts": "sets per_domain limit select turns max_chars",
    "Hardware": "system cpu threads cpu_features gpus idle_gpus",
}


# Those that it always wrote, and that have a default.
_KEYS = {
    "Entry": "drafter kind draft_quant k p_min thresholds state reason run precision replayed_from "
    "side gate experiment concurrency input_length",
    "RunConfig": "baseline_run",
}
_INNER_KEYS = {
    "gate": "tolerance max_launches sequential cells",
    "thresholds": "min_speedup min_alpha max_alpha_be",
}


def is_whole(kind: type, document: dict[str, Any]) -> bool:
    parts = [(document, _KEYS.get(kind.__name__, ""))]
    parts += [(document[name], keys) for name, keys in _INNER_KEYS.items() if document.get(name)]
    return all(key in part for part, keys in parts for key in keys.split())


def run_digests(key: RunKey) -> tuple[str, str]:
    """Under which a run with this key may be stored."""
    return key.digest, digest(
        [
            [key.target, key.drafter, key.purpose, key.raw, key.concurrency],
            key.build,
            key.models,
            [key.arguments, key.named_files, sorted(key.environment.items())],
            _DECODING | key.decoding,
            key.prompts,
            _repr(key.hardware),
        ]
    )


def cell_digests(cell: object, prompt_files: list[str]) -> tuple[str, str]:
    return digest([canonical(cell), prompt_files]), digest([_repr(cell), prompt_files])


def _repr(value: Any) -> str:
    """A later field shows only when it is set, and then nothing of format 1 matches."""
    name = type(value).__name__
    if name not in _FIELDS:
        return repr(value)
    fields = dict.fromkeys([*_FIELDS[name].split(), *canonical(value)])
    return f"{name}({', '.join(f'{field}={_repr(getattr(value, field))}' for field in fields)})"


def migrated_config(config: RunConfig) -> RunConfig:
    """They stored words that are hidden now."""
    if config.edition == EDITION:
        return config
    shown = replace(
        config,
        build=shown_urls(config.build),
        command=hidden(config.command),
        extra_args=hidden(config.extra_args),
        environment=shown_variables(config.environment, config.environment),
    )
    if shown != config and config.to_paste:
        to_paste = runnable_line(hidden(split_words(config.to_paste)))
        shown = replace(shown, to_paste=to_paste, diff=None)
    return replace(shown, hidden_digest=hidden_digest(config.command or config.extra_args))


def migrated_asked(asked: Asked) -> Asked:
    """It has no edition, and hiding twice changes nothing."""
    options = [*map(shown_option, asked.options)]
    return replace(asked, options=options, commands=[*map(hidden, asked.commands)])


def migrated_run(run: Run, files: Files) -> Run:
    if run.config.edition == EDITION:
        return run
    run = _with_sliced_tokens(_with_command_and_samplers(run), files)
    launches = [
        replace(own, cpu_features=engine_module(run.config.engine).cpu_features(own.system_info))
        if own.system_info
        else own
        for own in run.launches
    ]
    return replace(run, records=[*map(_with_origin, run.records)], launches=launches)


def _with_sliced_tokens(run: Run, files: Files) -> Run:
    """Of their slices, only the count of tokens is still used."""
    counts = re.findall(rb'"generated":(\d+)', files.read(f"runs/{run.name}/slices.jsonl"))
    if not (counts and run.launches):
        return run
    first, *others = run.launches
    first = replace(first, generated=first.generated + sum(map(int, counts)))
    return replace(run, launches=[first, *others])


def _with_origin(record: Record) -> Record:
    """They kept only in a request's id what it was made from."""
    if record.origin or record.follows_our_reply:
        return record
    made_from = record.prompt if record.variant == "real" else record.prompt.rpartition("@")[0]
    origin = re.sub(r"~\d+$", "", made_from)
    follows = bool(re.search(r"#\d+$", origin))
    if origin == record.prompt and not follows:
        return record
    return replace(
        record, origin=origin if origin != record.prompt else "", follows_our_reply=follows
    )


def _with_command_and_samplers(run: Run) -> Run:
    """The first release stored no command to paste, and no samplers with a reply."""
    config = run.config
    if config.to_paste is not None:
        return run
    to_paste = engine_module(config.engine).without_pins(config)
    run = replace(run, config=replace(config, to_paste=to_paste))
    if not config.decoding.get("temperature"):
        return run
    sampling = Sampling(**{key: config.decoding[key] for key in ("temperature", "top_k", "top_p")})
    records = [
        replace(record, sampling=record.sampling or sampling)
        if record.variant == "real"
        else record
        for record in run.records
    ]
    return replace(run, records=records)


def reported_cells(files: Files) -> Iterator[tuple[str, str, str]]:
    """Campaign, id and side. The first release kept no list, so its last report stands in."""
    for cell in _published(files, "summary.json"):
        yield cell["campaign"], cell["id"], "new"
    if b'"stored": false' in files.read("gate.json"):
        yield from (("regression", cell["id"], "old") for cell in _published(files, "gate.json"))


def _published(files: Files, name: str) -> list[dict[str, Any]]:
    with suppress(ValueError, KeyError, TypeError):
        return [cell for cell in json.loads(files.read(name))["cells"] if cell["id"]]
    return []


def migrated_entries(entries: list[Entry], files: Files, load: LoadRun) -> list[Entry]:
    if all(entry.edition == EDITION for entry in entries):
        return entries
    figures = {(cell["campaign"], cell["id"]): cell for cell in _published(files, "summary.json")}
    gated = {cell["id"]: cell for cell in _published(files, "gate.json")}
    old_runs = {entry.id: entry.run for entry in entries if entry.side == "old"}

    def migrated(entry: Entry) -> Entry:
        is_gated = entry.gate and entry.side == "new"
        if entry.state == "done" and not entry.evidence:
            old_side = load(old_runs.get(entry.id)) if is_gated else None
            entry = replace(entry, lost=_lost_lines(entry, old_side, load))
        entry = _with_settled_figures(entry, figures.get((entry.campaign, entry.id), {}), load)
        then = gated.get(entry.id, {}) if is_gated else {}
        # The third release's gate is worked out again, unless slices timed its threads.
        is_settled = entry.edition < _THIRD_EDITION or then.get("threads_change_ci")
        return replace(entry, settled_gate=then if is_settled else {})

    return [entry if entry.edition == EDITION else migrated(entry) for entry in entries]


def _with_settled_figures(entry: Entry, published: dict[str, Any], load: LoadRun) -> Entry:
    """They had slices and another model of a session. The second had control variates too."""
    run = load(entry.run)
    is_traced = bool(run and entry.replayed_from and entry.replayed_from == run.config.baseline_run)
    is_sliced = published.get("timing") == "slices" or published.get("disagreement")
    is_its_own = published.get("run") == entry.run and published.get("status") == "ok"
    session = _settled_session(published)
    is_settled = is_its_own and (is_traced or is_sliced or entry.controlled_by or session)
    return replace(
        entry,
        settled=published | session if is_settled else {},
        replayed_from=None if is_traced else entry.replayed_from,
        evidence={
            name: {
                file: count
                for file, count in counts.items()
                if file not in ("traces.jsonl", "slices.jsonl")
            }
            for name, counts in entry.evidence.items()
        },
    )


def _settled_session(published: dict[str, Any]) -> dict[str, Any]:
    if not published.get("traffic"):
        return {}
    kept = ("prefill_share", "prefill_time_saved", "decode_time_saved", "by_depth", "by_users")
    saved = {key: published[f"traffic_{key}"] for key in ("time_saved", "time_saved_ci")}
    return {"session": {key: published[key] for key in kept} | published["traffic"] | saved}


def _lost_lines(entry: Entry, old_side: Run | None, load: LoadRun) -> str | None:
    """The first release counted no lines, so its files are checked against each other."""
    if not (runs := runs_of(entry, load)):
        return None
    run, baseline = runs
    file = _short_results(entry, run, baseline) or (old_side and _unpaired(run, old_side))
    reference = old_side if run is baseline else baseline
    file = file or (reference and _unaudited(run, reference))
    return f"runs/{file} has lost lines" if file else None


def _short_results(entry: Entry, run: Run, baseline: Run) -> str | None:
    pairs = paired(run, baseline)
    answered = {record.prompt for record, _ in pairs} | lost_prompts(run, pairs).keys()
    audited = {audit.prompt for audit in run.audits} if run is not baseline else set()
    stopped_early = entry.precision or entry.gate or entry.campaign in ("search", "tune")
    gave_up = len(pairs) >= 12 and not any(record.draft_n for record in run.records)
    is_short = not (stopped_early or gave_up) and len(answered) < run.config.prompt_count
    if is_short or audited - answered or not answered:
        return f"{min(run, baseline, key=lambda own: len(own.records)).name}/results.jsonl"
    return None


def _unpaired(new: Run, old: Run) -> str | None:
    """Both sides of a gate get every prompt."""
    ours, theirs = (
        {r.prompt for r in run.records} | {f.prompt for f in run.failures} for run in (new, old)
    )
    short = new if theirs - ours else old if ours - theirs else None
    return f"{short.name}/results.jsonl" if short else None


def _unaudited(run: Run, reference: Run) -> str | None:
    if run.config.decoding.get("temperature"):
        return None
    audits = {(audit.block, audit.prompt): audit for audit in run.audits}
    if any((record.block, record.prompt) not in audits for record, _ in paired(run, reference)):
        return f"{run.name}/audits.jsonl"
    divergences = (d for audit in audits.values() if not audit.error for d in audit.divergences)
    is_calibrated = any(calibration.shifts for calibration in reference.calibrations)
    if any(d.margin is not None for d in divergences) and not is_calibrated:
        return f"{reference.name}/calibrations.jsonl"
    return None
