"""API keys and tokens in a command: used for requests, and shown nowhere."""

import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from itertools import pairwise
from pathlib import Path

HIDDEN = "***"
_NAME = r"(?:[\w-]*[_-])?(?:api[_-]?key|token|secret|password|access[_-]key)|-hft"
_FLAG = re.compile(_NAME, re.IGNORECASE)
_ASSIGNED = re.compile(rf"(?<![\w-])((?:{_NAME})=)([^\s,;&]+)|(://)([^/@\s]+)(?=@)", re.IGNORECASE)
_LOGGED = re.compile(r"(api_keys: )\S+")  # the server prints the key's end
_SHORTEST_SCRUBBED = 4  # a shorter one would match ordinary text


def is_secret(name: str) -> bool:
    return bool(_FLAG.fullmatch(name))


class Secrets:
    def __init__(self, words: Sequence[str], environment: Mapping[str, str] | None = None) -> None:
        named = [*(environment or {}).items(), *pairwise(words)]
        named += [(m[1] or "url", m[2] or m[4]) for w in words for m in _ASSIGNED.finditer(w)]
        secret = [(n.rstrip("="), v) for n, v in named if n == "url" or is_secret(n.rstrip("="))]
        keys = [
            v for n, v in secret if re.fullmatch(r"(--|LLAMA_(ARG_)?)api.key", n, re.IGNORECASE)
        ]
        for name, path in named:
            if name in ("--api-key-file", "LLAMA_ARG_API_KEY_FILE"):
                with suppress(OSError, ValueError):  # the server says so when it starts
                    lines = Path(path).read_text().splitlines()
                    keys += [line for line in lines if line and not line.startswith("#")]
        self.api_key = keys[-1].split(",")[0].strip() if keys else None
        values = {part for value in [*keys, *(v for _, v in secret)] for part in value.split(",")}
        self._values = sorted((v for v in values if len(v) >= _SHORTEST_SCRUBBED), key=len)[::-1]

    def hidden(self, words: Sequence[str]) -> list[str]:
        return [
            HIDDEN if before.startswith("-") and is_secret(before) else _unassigned(word)
            for before, word in pairwise(["", *words])
        ]

    def scrubbed(self, text: str) -> str:
        for value in self._values:
            text = text.replace(value, HIDDEN)
        return _LOGGED.sub(rf"\1{HIDDEN}", _unassigned(text))


def _unassigned(text: str) -> str:
    return _ASSIGNED.sub(lambda match: (match[1] or match[3]) + HIDDEN, text)


def without_secrets(command: Sequence[str]) -> tuple[list[str], list[str]]:
    kept: list[str] = []
    variables = []
    for before, word in pairwise(["", *command]):
        name = word.partition("=")[0]
        if before.startswith("-") and is_secret(before):
            kept.pop()
            variables.append("LLAMA_API_KEY" if "api" in before.lower() else "HF_TOKEN")
        elif "=" in word and is_secret(name):
            kept += [name] * (before in ("-e", "--env"))  # a container then takes it from ours
            variables.append(name)
        else:
            kept.append(_unassigned(word))
    return kept, variables
