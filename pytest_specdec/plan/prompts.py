"""The prompts behind a suite's names, each set read once, and how far to walk through them."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from pytest_specdec.engine import Launcher
from pytest_specdec.errors import remedy
from pytest_specdec.measure.sequence.texts import PROMPTS
from pytest_specdec.measure.stop_rules.walk import WalkLimits
from pytest_specdec.prompts.conversations import turns_of
from pytest_specdec.prompts.prompt import Prompt, cycle_from
from pytest_specdec.prompts.public import throughput_set
from pytest_specdec.prompts.sampling import at_length, with_synthetic
from pytest_specdec.prompts.sets import PromptSet, in_file_order, narrowed, read_sets
from pytest_specdec.suite import Suite
from pytest_specdec.suite.cells import Setup
from pytest_specdec.suite.grid import SHIPPED_TRAFFIC
from pytest_specdec.suite.schema import Prompts

_LEAST_BLOCKS = 3  # of concurrent requests, for an interval


@dataclass
class PromptSource:
    suite: Suite
    data_dir: Path | None
    _pools: dict[Prompts, PromptSet] = field(default_factory=dict)
    _chosen: dict[Prompts, list[Prompt]] = field(default_factory=dict)

    def pool(self, settings: Prompts) -> PromptSet:
        """Every conversation that the settings allow, before any sample is taken."""
        if settings not in self._pools:
            found = read_sets(settings.sets, self.suite.folder, self.data_dir, settings.turns)
            self._pools[settings] = found.up_to(settings.max_chars)
        return self._pools[settings]

    def conversations(self, settings: Prompts) -> list[Prompt]:
        if settings not in self._chosen:
            pool, diverse = self.pool(settings).prompts, settings.select == "diverse"
            self._chosen[settings] = narrowed(pool, settings.per_domain, settings.limit, diverse)
        return self._chosen[settings]

    def in_order(self, setup: Setup) -> list[Prompt]:
        settings, pool = setup.prompts, self.pool(setup.prompts).prompts
        if not setup.sending.in_file_order:
            return self.conversations(settings)
        if settings.per_domain or settings.select == "diverse":
            return in_file_order(self.conversations(settings), pool)
        return pool[: settings.limit]

    def of(self, setup: Setup) -> PromptSet:
        """One prompt for each request of a cell, in order."""
        if setup.input_length:
            return self._at_length(setup, setup.input_length)
        if setup.probed:
            return PromptSet(PROMPTS, [])
        chosen = self.in_order(setup)
        notes = [*self.pool(setup.prompts).notes, *_overridden(chosen, setup)]
        if setup.synthetic_seeds:
            return PromptSet(with_synthetic(chosen, setup.synthetic_seeds), notes)
        if setup.concurrency:
            firsts = [p.turns()[0] for p in chosen[: self.suite.workload.concurrency_prompts]]
            blocks = max(_LEAST_BLOCKS, len(firsts) // setup.block_size)
            return PromptSet(cycle_from(firsts, 0, blocks * setup.block_size), notes)
        return PromptSet([turn for prompt in chosen for turn in prompt.turns()], notes)

    def _at_length(self, setup: Setup, length: int) -> PromptSet:
        sets = self.suite.workload.length_sets
        if sets == ("speed-bench",):
            sets = (throughput_set(length),)
        pool = self.pool(Prompts(sets=sets) if sets else setup.prompts)
        ordered = narrowed(pool.prompts, None, None, diverse=False)
        prompts, repeats = at_length(ordered, length, self.suite.workload.length_prompts)
        note = f"The prompts can't fill {length} tokens, so text repeats, which flatters drafters."
        return replace(pool, prompts=prompts, notes=[*pool.notes, note] if repeats else pool.notes)


def _overridden(prompts: list[Prompt], setup: Setup) -> Iterator[str]:
    """What the requests ask for, and the suite changes."""
    changed, decoding = Counter[str](), setup.decoding
    for request in (prompt.request for prompt in prompts if prompt.chat):
        own = (key for key in setup.insists_on if key in request)
        changed.update(key for key in own if request[key] != getattr(decoding, key))
        if not setup.sending.budgeted:  # or they count at their real lengths
            changed["max_tokens"] += not 0 < request.get("max_tokens", 1) <= decoding.max_tokens
    for key, count in (+changed).items():
        longer = remedy("Raise --max-tokens.", "Raise it in [decoding].")
        advice = longer if key == "max_tokens" else "Take it out of [decoding]."
        yield (
            f"{count} requests ask for another {key}, and are sent with {getattr(decoding, key)}. "
            f"{advice}"
        )


def limits_of(
    setup: Setup,
    prompts: Sequence[Prompt],
    launcher: Launcher,
    depth: int | None = None,
    users: int | None = None,
) -> WalkLimits:
    # A length that the user wrote out is that of their bare prompts' replies.
    is_written = "max_tokens" in setup.decoding.model_fields_set or not setup.sending.budgeted
    limit = setup.decoding.max_tokens if is_written else None
    turns = turns_of(prompts, limit, are_ours=setup.prompts.sets == (SHIPPED_TRAFFIC,))
    most = users or max(launcher.users, *(turn.users for turn in turns))
    return WalkLimits(turns=turns, longest_reply=limit, depth=depth, users=most)
