"""The requests and crashes in llama-server's log, whatever stands in front of its lines."""

import json
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import count

from pytest_specdec.records import Record
from pytest_specdec.records.replies import Crash, LoggedRequest, Silence

_TIME = r"eval time = +([\d.]+) ms / +(\d+) tokens"
_TASK = re.compile(r"id +(\d+) \| task (\d+) \|")
_CHILD = re.compile(r"\[ *(\d+)\] ")  # a router's port. A colon follows journalctl's process id
_OF_A_REQUEST = re.compile(
    rf"prompt {_TIME}|{_TIME}|draft acceptance[^(]*\( *(\d+) accepted / +(\d+) gen"
    r"|stop processing: n_(?:tokens|past) = (\d+)|processing task"
)
_MODEL = re.compile(r"loading model '(?:.*[/\\])?(.*?)(?:\.gguf)?'")
_SPAWNED = re.compile(r"instance with name=(\S+) on port (\d+)")
_EXITED = re.compile(r"instance name=(\S+) exited with status -?[1-9]\d*")
_DRAFTER = re.compile(r"loading draft model|creating MTP draft")
_CRASH = re.compile(
    r"terminate called|terminating (due to|with) uncaught|GGML_ASSERT|Segmentation fault"
    r"|core dumped|code=dumped|oom-kill|SIGSEGV|SIGABRT"
    r"|[/\\](ggml|llama|server|common)[\w/\\.-]{0,80}\.(cpp|cu|c|m):\d+: "  # any other abort
)
_LOAD_FAILED = re.compile(r"exiting due to|couldn't bind|error while handling arg|error: invalid")
_OWN_LINE = re.compile(
    r'[^"]*?(\d\.\d\d\.\d{3}\.\d{3}|\b(srv|slot) +[\w()]+: | time = +\d'
    r"|\b((llama|ggml|common|load|print)_\w+|load|main): )"
)
_COLOUR = re.compile(r"\x1b\[[\d;]*m")


@dataclass
class _Request:
    task: str
    users: int = 1
    prefill: tuple[float, int] | None = None  # ms and tokens
    decoding: tuple[float, int] | None = None
    drafts: tuple[int, int] = (0, 0)  # accepted and drafted tokens
    context: int | None = None  # tokens, once the slot is released


@dataclass
class _Launch:
    number: int
    model: str = ""
    has_drafter: bool = False
    has_crashed: bool = False
    slot: int = 0  # the last that was named, since older timing lines name none
    requests: dict[int, _Request] = field(default_factory=dict)  # by slot

    def ended(self, *slots: int) -> Iterator[LoggedRequest]:
        """One that was cancelled has no timings."""
        for slot in slots:
            own = self.requests.pop(slot, None)
            if not (own and own.prefill and own.decoding):
                continue
            (prompt_ms, read), (predicted_ms, written) = own.prefill, own.decoding
            record = Record(
                prompt=f"task {own.task}",
                block="",
                launch=str(self.number),
                slot=slot,
                users=own.users,
                prompt_n=read,
                prompt_ms=prompt_ms,
                # The reply's last token isn't in the context.
                cache_n=max(0, (own.context or 0) + 1 - written - read),
                predicted_n=written,
                token_count=written,
                predicted_ms=predicted_ms,
                draft_n_accepted=own.drafts[0],
                draft_n=own.drafts[1],
            )
            yield LoggedRequest(record, self.model, self.has_drafter)

    @property
    def running(self) -> list[_Request]:
        return [own for own in self.requests.values() if not own.decoding and own.context is None]

    def follow(self, task: str | None, event: re.Match[str]) -> Iterator[LoggedRequest]:
        prompt_ms, read, predicted_ms, written, accepted, drafted, context = event.groups()
        own = self.requests.get(self.slot)
        if not own or (task and task != own.task) or (read and own.prefill):
            yield from self.ended(self.slot)
            own = self.requests[self.slot] = _Request(task or "")
        if read:
            own.prefill = float(prompt_ms), int(read)
        elif written:
            own.decoding = float(predicted_ms), int(written)
        elif drafted:
            own.drafts = int(accepted), int(drafted)
        elif context:
            own.context = int(context)
            if own.decoding:  # older builds release the slot before they give its timings
                yield from self.ended(self.slot)
        else:
            for other in (running := self.running):
                other.users = max(other.users, len(running))


def read_log(lines: Iterable[str]) -> Iterator[LoggedRequest | Crash | Silence]:
    """Only the order of lines is used, since clocks jump."""
    numbers, ports, cause = count(), dict[str, str](), None
    launches = defaultdict[str, _Launch](lambda: _Launch(next(numbers)))  # by a router's port
    for number, line in _messages(lines):
        port = child[1] if "] " in line and (child := _CHILD.search(line)) else ""
        launch = launches[port]
        if task := "| task " in line and _TASK.search(line):
            launch.slot = int(task[1])
        if event := _OF_A_REQUEST.search(line, task.end() if task else 0):
            if task or event.lastindex:
                with suppress(ValueError):  # a line that another has torn
                    yield from launch.follow(task[2] if task else None, event)
            continue
        if task:
            continue
        if model := _MODEL.search(line):
            yield from launch.ended(*launch.requests)
            launches[port] = _Launch(next(numbers), model[1])
        elif _DRAFTER.search(line):
            launch.has_drafter = True
        elif spawned := _SPAWNED.search(line):
            ports[spawned[1]] = spawned[2]
        elif _LOAD_FAILED.search(line):
            cause = Silence(f"The server didn't start: {_shown(line)}. Mend that first.")
        elif "listening on" in line:
            cause = Silence("The server started, but finished no request. Send it some first.")
        elif exited := _EXITED.search(line):
            launch = launches[ports.get(exited[1], "")]
            if launch.running and not launch.has_crashed:  # a router also kills those that idle
                launch.has_crashed = True
                yield Crash(number, _shown(line))
        elif not launch.has_crashed and _CRASH.search(line):
            launch.has_crashed = True
            yield Crash(number, _shown(line))
    for launch in launches.values():
        yield from launch.ended(*launch.requests)
    yield cause or Silence(
        "It has none of llama-server's timing lines. They go to standard error, so add 2>&1, and "
        "take out --log-disable or an -lv below 3. Under llama-swap, set `logToStdout: both`."
    )


def is_log(head: str) -> bool:
    lines = [line for _, line in _messages(head.splitlines()) if line.strip()]
    own = sum(bool(_OWN_LINE.match(line)) for line in lines)
    return own > 1 and 2 * own > len(lines)


def _messages(lines: Iterable[str]) -> Iterator[tuple[int, str]]:
    """Out of JSON, if they are in it. A verbose log quotes users' text, which is left out."""
    for number, line in enumerate(lines, 1):
        if '"' not in line:
            yield number, line
        elif line.startswith("{") or '"type":"log"' in line:
            prefix, brace, rest = line.partition("{")
            with suppress(ValueError, RecursionError):
                row = json.loads(brace + rest)
                text = row.get("msg") or row.get("log") or row.get("MESSAGE") or ""
                for own in str(text).splitlines():
                    yield number, prefix + own.partition('"')[0]
        else:
            yield number, line.partition('"')[0]


def _shown(line: str) -> str:
    return " ".join(_COLOUR.sub("", line).split())[-200:]
