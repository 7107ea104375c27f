"""What a command asks for in vain, each with its remedy."""

import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace

import psutil

from pytest_specdec.engines.llamacpp.arguments import Arguments
from pytest_specdec.engines.llamacpp.drafting import k_flags, lookup_flags
from pytest_specdec.engines.llamacpp.help_text import RENAMED, Help, Stage
from pytest_specdec.engines.llamacpp.models.header import (
    has_mtp_head,
    kind_of_file,
    vocabulary_mismatch,
)
from pytest_specdec.engines.llamacpp.models.source import Model
from pytest_specdec.errors import remedy
from pytest_specdec.kinds import Kind, chain_of, kind_named
from pytest_specdec.machine.device import Memory
from pytest_specdec.machine.running_servers import users_servers
from pytest_specdec.records import Finding


def kind_asked_for(given: Arguments, draft: Model | None = None) -> Kind | None:
    """With no kind named, recent builds go by the draft file, and old ones by its flag."""
    kinds = [kind_named(name) for name in given.spec_types]
    if not kinds and given.value("--spec-type") != "none" and _drafting_flags(given):
        made_for = kind_named(kind_of_file(draft.header) if draft else "draft-model")
        is_listed = made_for.spec_type in given.help.spec_types
        kinds.append(made_for if is_listed else kind_named("draft-model"))
    return chain_of(kinds) if kinds else None


def _drafting_flags(given: Arguments) -> list[str]:
    named = [item.flag for item in given.items if given.help.is_speculative(item.flag)]
    return ["LLAMA_ARG_SPEC_DRAFT_MODEL"] if given.names_a_draft and not named else named


def unused_drafter(given: Arguments, draft: Model | None) -> Finding | None:
    """Reported only if the server then drafts nothing: some builds draft all the same."""
    types, has_file = given.spec_types, given.names_a_draft
    if not all(kind_named(name).is_ngram for name in types) or given.value("--spec-type") == "none":
        return None
    if has_file and ("draft-simple" in given.help.spec_types or not given.help.options):
        wanted = kind_named(kind_of_file(draft.header) if draft else "draft-model").spec_type
        text = "Your drafter is loaded and never used, since no --spec-type runs it."
        advice = f"Add --spec-type {given.help.spelled(wanted)}."
        return Finding("unused-drafter", f"{text} {advice}", fails=True)
    if not (types or has_file) and (flags := _drafting_flags(given)):
        text = f"{flags[0]} does nothing, since no drafter is turned on. Add a --spec-type."
        return Finding("unused-drafter", text, fails=True)
    return None


def mistakes(given: Arguments, target: Model | None, draft: Model | None) -> Iterator[Finding]:
    flags, kind = given.help, kind_asked_for(given, draft)
    yield from _unknown_kinds(given)
    for flag in filter(given.has, ("--spec-synth-len", "--spec-synth-rates")):
        text = f"{flag} accepts drafts whatever they say, so the output isn't the target's."
        yield Finding("lossy-by-design", f"{text} Take it out.", fails=True)
    for item in given.items:
        if option := flags.removed.get(item.flag):
            said = re.sub(r"\(env: \w+\)", "", option.text.partition("has been removed")[2])
            text = f"This build has removed {item.flag}: {said.strip(' .,') or 'take it out'}."
            yield Finding("removed-flag", text, fails=True)
        if (option := flags.options.get(item.flag)) and option.takes_value and not item.words[1:]:
            usage = option.text.partition(f"{option.flags[-1]} ")[2].split()[0]
            text = f"On this build, {item.flag} needs a value. Write {item.flag} {usage}."
            yield Finding("no-value", text, fails=True)
        last = given.named(item.flag)[-1]
        accumulates = item.flag == "--spec-type" and "draft-simple" in flags.spec_types
        if flags.is_speculative(item.flag) and item.value != last.value and not accumulates:
            text = f"{' '.join(last.words)} replaces {' '.join(item.words)}. Keep one of them."
            yield Finding("replaced-key", text)
    if not (kind and target):
        return
    has_vocabulary = kind.includes("draft-model") and draft and draft.header.tokens
    if draft and has_vocabulary and (why := vocabulary_mismatch(target.header, draft.header)):
        text = f"The drafter has another vocabulary than the target ({why})."
        translates = "draft-simple" not in flags.spec_types
        yield Finding("vocabulary", f"{text} Use one of the target's family.", fails=not translates)
    has_head = draft or given.names_a_draft or has_mtp_head(target.header)
    if kind.includes("mtp") and not has_head and "nextn" not in str(given.value("--override-kv")):
        text = "The model's GGUF has no MTP head. Use one that has, or give a head with -md."
        yield Finding("no-head", text, fails=True)


def _unknown_kinds(given: Arguments) -> Iterator[Finding]:
    """Upstream and its forks spell a kind, and its settings, in different ways."""
    flags = given.help
    for stage in given.stages if flags.spec_names else ():
        is_listed = stage.name in flags.spec_names.values()
        if is_listed and (flags.has_stages or not stage.settings):
            continue
        advice = f"It has: {', '.join(flags.spec_names.values())}"
        if stage.spec_type in flags.spec_types:
            advice = f"Write {' '.join(_as_the_build_spells(stage, flags))}"
        text = f"This build doesn't know --spec-type {stage}. {advice}."
        yield Finding("unknown-kind", text, fails=True)


def _as_the_build_spells(stage: Stage, flags: Help) -> Iterator[str]:
    name = flags.spelled(stage.spec_type)
    yield f"--spec-type {replace(stage, name=name) if flags.has_stages else name}"
    kind = kind_named(stage.spec_type)
    for key, spellings in (
        ("n_max", k_flags(flags, kind)),
        ("p_min", RENAMED["p-min"]),
        ("ngram_size_n", lookup_flags(flags, kind)),
    ):
        if key in stage.settings and not flags.has_stages and (flag := flags.first(*spellings)):
            yield f"{flag} {stage.settings[key]}"


def memory_held(needed: Memory | None, free: Memory | None, model: str | None) -> Iterator[Finding]:
    """A server of the user's, if two of ours may not fit beside it."""
    if needed and free and 2 * needed.device < free.device:
        return
    for process in users_servers():
        with suppress(psutil.Error):
            if needed or model in process.cmdline():
                yield Finding(
                    "memory-held",
                    f"Another server (pid {process.pid}) is running and holds memory. It was "
                    "left alone. Stop it while you measure"
                    f"{remedy(', or use --running, which waits for that')}.",
                )
