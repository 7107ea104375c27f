"""The little of a cell that a later gate needs, and how two runs' inputs differ."""

import re
from dataclasses import replace

import numpy as np

from pytest_specdec.analysis.basis.intervals import Noise
from pytest_specdec.analysis.basis.sample import Sample
from pytest_specdec.analysis.cell.result import CellResult
from pytest_specdec.cache import digest
from pytest_specdec.known import LABELLED
from pytest_specdec.records import Record, RunConfig, StoredCell, StoredReply
from pytest_specdec.records.index import grouped
from pytest_specdec.records.pairs import LoadRun, Pair, on_one_clock, paired, runs_of, usable

_STORED_PROMPTS = 240
_STORED_REPLIES = 24


def differences(new: RunConfig, old: RunConfig) -> list[str]:
    def hashes(config: RunConfig) -> list[str]:
        return [file.sha256 for file in (*config.target, *config.draft)]

    # A setting that only one of them knows is new, and off unless it is true.
    settings = [{key: value for key, value in own.decoding.items() if value} for own in (new, old)]
    pairs = {
        "models": (hashes(new), hashes(old)),
        "decoding": settings,
        "hardware": (new.hardware, old.hardware),
        "prompts": (new.prompts_digest, old.prompts_digest),
        "arguments": (flags_of(new), flags_of(old))
        if old.command
        else (new.extra_args, old.extra_args),
    }
    if digests := other_hidden_words(new, old):
        pairs["arguments"] = digests
    return [name for name, (ours, theirs) in pairs.items() if ours != theirs]


def other_hidden_words(a: RunConfig, b: RunConfig) -> tuple[str, str] | None:
    """Their digests, if both have one and they differ."""
    ours, theirs = a.hidden_digest, b.hidden_digest
    return (ours, theirs) if ours and theirs and ours != theirs else None


def flags_of(config: RunConfig) -> dict[str, str]:
    """The user's own flags, each with its values. Where a model's file lies is left out."""
    files = {file.name for file in (*config.target, *config.draft)}
    flag, found = "", dict[str, list[str]]()
    for word in (word for word in config.chosen_words if word != LABELLED):
        if re.fullmatch(r"--?[A-Za-z][\w.-]*", word):
            found.setdefault(flag := word, [])
        else:
            name = re.split(r"[/\\]", word)[-1]
            found.setdefault(flag or "arguments", []).append(name if name in files else word)
    return {flag: " ".join(values) or "given" for flag, values in found.items()}


def pairs_of(result: CellResult, load: LoadRun) -> list[Pair]:
    runs = runs_of(result.entry, load)
    return usable(on_one_clock(paired(*runs))) if runs else []


def stored_cell(result: CellResult, load: LoadRun) -> StoredCell:
    assert result.config
    pairs = pairs_of(result, load)[:_STORED_PROMPTS]
    sample = Sample.of(pairs)
    rows = grouped(pairs, lambda pair: pair[0].content)
    noise = Noise.of_mean(sample.log_round_cost) + sample.shared_noise
    prompts = {
        content: (
            round(own[0][0].tokens_per_round, 6),
            round(float(np.exp(np.mean([np.log(r.tok_per_s / b.tok_per_s) for r, b in own]))), 4),
        )
        for content, own in rows.items()
    }
    # A later turn is asked after the new build's own reply, so only first turns can be compared.
    firsts = (record for (record, _), *_ in rows.values())
    whole = [r for r in firsts if not (r.lost_ids or r.follows_our_reply)]
    replies = {
        r.content: StoredReply(" ".join(map(str, r.tokens)), r.stop, _digests(r))
        for r in whole[:_STORED_REPLIES]
    }
    defaults = result.config.defaults if result.is_baseline else {}  # they are the build's
    command = result.config.command if result.config.as_typed else []  # ours follows from the rest
    config = replace(result.config, command=command, to_paste=None, folder=None, defaults=defaults)
    if result.timing == "core":  # its speedups are those of a machine with one thread
        config = replace(config, hardware=replace(config.hardware, threads=1))
    return StoredCell(
        id=result.id,
        config=config,
        lossless=result.lossless,
        tok_per_s=result.tok_per_s,
        prompts={} if result.is_baseline else prompts,
        variance=min(noise.variance, 1.0),
        launches=sample.launches,
        alpha=result.alpha_pooled,
        prefill={} if result.is_baseline else _prefill_ratios(pairs),
        replies=replies if result.is_baseline else {},
    )


def _prefill_ratios(pairs: list[Pair]) -> dict[str, float]:
    alike = (pair for pair in pairs if pair[0].prompt_n == pair[1].prompt_n and pair[1].prompt_ms)
    return {own.content: round(own.prompt_ms / base.prompt_ms, 3) for own, base in alike}


def _digests(record: Record) -> dict[str, str]:
    return {name: digest([text])[:8] for name, text in record.parts.items()}


def changed_parts(record: Record, stored: StoredReply) -> list[str]:
    now = _digests(record)
    return [name for name, then in stored.parts.items() if now.get(name, then) != then]
