"""Find the conversations in a log: a request goes on from one whose messages it starts with."""

from dataclasses import replace

from pytest_specdec.prompts.prompt import Prompt


def threaded(prompts: list[Prompt]) -> list[Prompt]:
    """Each with its conversation and the request before it. A row may also name its own."""
    by_history: dict[int, str] = {}
    names = []
    for prompt in prompts:
        history, name = 0, prompt.id
        # Agents change their system text as they go, so it doesn't count.
        for message in (m for m in prompt.messages if m[0] not in ("system", "developer")):
            name = by_history.get(history, name)
            history = hash((history, message))
        names.append(f"{prompt.benchmark}/{prompt.conversation}" if prompt.conversation else name)
        by_history[history] = names[-1]
    latest: dict[str, Prompt] = {}
    found = []
    for prompt, name in zip(prompts, names, strict=True):
        latest[name] = replace(prompt, conversation=name, previous=latest.get(name))
        found.append(latest[name])
    return [p if latest[p.conversation].previous else replace(p, conversation="") for p in found]


def conversations_in(prompts: list[Prompt]) -> list[list[Prompt]]:
    found: dict[str, list[Prompt]] = {}
    for prompt in prompts:
        found.setdefault(prompt.conversation or prompt.id, []).append(prompt)
    return list(found.values())
