"""From a suite's list of sets to the prompts to run, in order."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from pytest_specdec.errors import PromptError
from pytest_specdec.prompts.files import PromptFile, read_prompt_file
from pytest_specdec.prompts.prompt import Prompt
from pytest_specdec.prompts.public import BENCHMARKS, SPEED_BENCH, read_benchmark, read_speed_bench
from pytest_specdec.prompts.sampling import stratified_order
from pytest_specdec.records.index import grouped
from pytest_specdec.resources import FIXTURES

SHIPPED = ("starter", "agent", "edit-and-prose")


@dataclass(frozen=True)
class PromptSet:
    prompts: list[Prompt]
    notes: list[str]
    warnings: list[str] = field(default_factory=list)  # those notes that are told before a run

    def up_to(self, max_chars: int | None) -> "PromptSet":
        kept = [p for p in self.prompts if max_chars is None or len(p.text) <= max_chars]
        if not kept:
            raise PromptError(f"Every prompt is longer than max_chars = {max_chars}. Raise it.")
        return replace(self, prompts=kept)


def read_sets(
    names: Sequence[str], folder: Path, data_dir: Path | None = None, turns: str | None = None
) -> PromptSet:
    """Every conversation of the named sets. Files are found from `folder`."""
    prompts: list[Prompt] = []
    notes: list[str] = []
    warnings: list[str] = []
    folders = [data_dir] if data_dir else []
    for name in names:
        key = name.lower()
        if key in BENCHMARKS:
            file, remarks = read_benchmark(key, folders)
            notes += remarks
        elif key in SPEED_BENCH:
            file = read_speed_bench(key, folders)
        else:
            file = _read_file(name, folder)
        warnings += file.warnings
        if file.placeholders:
            notes.append(f"{name}: {file.placeholders} placeholder rows were left out.")
        first_only = turns == "first" or (turns is None and key in BENCHMARKS)
        prompts += [replace(p, later_turns=()) if first_only else p for p in file.prompts]
    ids = Counter(turn.id for prompt in prompts for turn in prompt.turns())
    if repeated := [prompt_id for prompt_id, count in ids.items() if count > 1]:
        raise PromptError(
            f"Duplicate prompt id {repeated[0]!r} in {', '.join(names)}. Give each row its own "
            "id, and each file its own name."
        )
    return PromptSet(prompts, notes + warnings, warnings)


def _read_file(name: str, folder: Path) -> PromptFile:
    if name.lower() == "starter" or (name.lower() in SHIPPED and not (folder / name).is_file()):
        return read_prompt_file(FIXTURES / f"{name.lower()}.jsonl")
    path = folder / Path(name).expanduser()
    if not path.exists():
        known = ", ".join([*SHIPPED, *BENCHMARKS, *SPEED_BENCH])
        raise PromptError(f"No prompt file at {path}. Give a file, or one of: {known}.")
    return read_prompt_file(path)


def in_file_order(chosen: list[Prompt], pool: list[Prompt]) -> list[Prompt]:
    names = {prompt.id for prompt in chosen}
    return [prompt for prompt in pool if prompt.id in names]


def narrowed(
    prompts: list[Prompt], per_domain: int | None, limit: int | None, diverse: bool
) -> list[Prompt]:
    """The conversations to run, in the seeded order."""

    def choose(pool: list[Prompt], count: int) -> list[Prompt]:
        if not diverse:
            return stratified_order(pool)[:count]
        from pytest_specdec.prompts.diversity import diverse_prompts

        return diverse_prompts(pool, count)

    if per_domain:
        domains = grouped(prompts, lambda prompt: prompt.domain).values()
        prompts = [prompt for pool in domains for prompt in choose(pool, per_domain)]
    return stratified_order(choose(prompts, limit) if limit else prompts)
