"""An engine in this process, with a large model's costs on a clock that it moves itself.

The truth is known: `World.whole` adds up what every turn of the traffic would take.
"""

import json
import math
import random
import threading
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from unittest.mock import patch

import numpy as np

from pytest_specdec.deadline import longest_wait
from pytest_specdec.engine import Description, Identity, Launcher
from pytest_specdec.errors import RefusedError
from pytest_specdec.jobs.tuning.grid import DEFAULT_K
from pytest_specdec.kinds import kind_named
from pytest_specdec.records import Launch, Reply
from tests.support.lab import flat

CHARS = 4  # in a token
REPLY_STARTS = "\1" * CHARS
START_TOKENS = 200  # of a reply, which are harder to guess than its body


@dataclass
class World:
    """A 27B model on one GPU, under a coding agent."""

    seed: int = 0
    turns: int = 60
    depth: int = 100_000
    load_s: float = 60
    draft_cost: float = 0.12  # of each drafted token, in plain tokens
    draft_cost_at_100k: float = 0.22
    crowded_cost: float = 0.0  # added to that for each user after the first
    right: tuple[float, float] = (0.62, 0.8)  # a draft's chance, at the start and in the body
    most_cached: float = math.inf  # tokens, on either server
    gives_up_after: float = math.inf  # tokens of one request, after which no draft is right
    dearer_beyond: float = math.inf  # the depth from which a round with drafts costs 4 times more
    prefill_cost: float = 1.08  # with speculation
    recorded_k: int | None = None  # that the session was recorded with, if it has counts
    noise: float = 0.02
    luck: float = 0.015
    now: float = 0.0
    replies: list[int] = field(default_factory=list)
    depths: list[int] = field(default_factory=list)

    def write_log(self, path):
        rng, first = random.Random(self.seed), self.depth // 30
        lengths = [
            int(rng.lognormvariate(0, 0.7) * 0.4 * self.depth / self.turns)
            for _ in range(self.turns)
        ]
        added = max(8, (self.depth - first - sum(lengths[:-1])) // (self.turns - 1))
        messages, self.replies, self.depths = [], lengths, []
        with path.open("w") as file:
            for length in lengths:
                size = added if messages else first
                messages.append({"role": "user", "content": rng.randbytes(size * CHARS // 2).hex()})
                self.depths.append(sum(len(m["content"]) for m in messages) // CHARS)
                print(
                    json.dumps({"messages": messages, "max_tokens": 8192} | self.told()), file=file
                )
                messages.append(
                    {"role": "assistant", "content": rng.randbytes(length * CHARS // 2).hex()}
                )

    def wait(self, seconds):
        """As a real engine's waits are, it is cut off after the deadline."""
        self.now += min(seconds, longest_wait())
        longest_wait()

    def told(self):
        """What the recorder would have kept of the latest turn."""
        if self.recorded_k is None:
            return {}
        turn, k = len(self.depths) - 1, self.recorded_k
        depth, length, cached = self.depths[turn] + 1, self.replies[turn], self.cached()[turn]
        accepted = self.accepted(depth, length, k)
        counts = {"prompt_n": depth - cached, "cache_n": cached, "predicted_n": length}
        drafts = {"draft_n": k * len(accepted), "draft_n_accepted": sum(accepted)}
        return {"recorded": {"reply_tokens": length, "timings": counts | drafts}}

    def cached(self):
        """A server keeps the prompt before, and its reply."""
        kept = [0, *map(sum, zip(self.depths, self.replies, strict=False))]
        return [int(min(own, self.most_cached)) for own in kept]

    def accepted(self, depth, count, k):
        """By round. A place is as easy to guess at every k, as it is for a real drafter."""
        guesses = random.Random(depth + self.seed)
        chances = [self.chance(depth + at, at) for at in (0, START_TOKENS)]
        right = [
            guesses.random() < chances[at >= START_TOKENS] and at < self.gives_up_after
            for at in range(count)
        ]
        accepted, at = [], 1
        while at < count:
            accepted.append([*right[at : min(at + k, count - 1)], False].index(False))
            at += accepted[-1] + 1
        return accepted

    def prefill_ms(self, cached, depth, k):
        cached = min(cached, self.most_cached)
        ms = 15 + (depth - cached) * (1 + (cached + depth) / 2 / 60_000)
        return ms * (self.prefill_cost if k else 1)

    def round_ms(self, depth, k, users=1):
        each = np.interp(depth, (0, 100_000), (self.draft_cost, self.draft_cost_at_100k))
        each += self.crowded_cost * (users - 1)
        step = 4 if k and depth > self.dearer_beyond else 1
        return step * 28 * (1 + depth / 150_000) * users**0.3 * (1 + k * each)

    def chance(self, depth, written):
        """Each turn is easier or harder than the others."""
        turn = int(np.searchsorted(self.depths, depth - written + 8))
        return self.right[written >= START_TOKENS] + random.Random(turn + self.seed).gauss(0, 0.04)

    def turn_ms(self, cached, depth, length, k, users=1):
        rounds = len(self.accepted(depth + 1, length, k))
        return self.prefill_ms(cached, depth, k) + rounds * self.round_ms(
            depth + length / 2, k, users
        )

    def whole(self, k, users=1):
        turns = zip(self.cached(), self.depths, self.replies, strict=False)
        return sum(self.turn_ms(*turn, k, users) for turn in turns)

    def time_saved(self, k=3, users=1):
        return 1 - self.whole(k, users) / self.whole(0, users)

    def crossing(self, k=3):
        """The depth at which a usual turn stops gaining, or None."""
        new, length = int(np.diff(self.depths).mean()), int(np.mean(self.replies))
        gaps = [
            self.turn_ms(d - new, d, length, k) - self.turn_ms(d - new, d, length, 0)
            for d in self.depths
        ]
        slope, intercept = np.polyfit(self.depths, gaps, 1)
        return -intercept / slope if slope > 0 else None


WORLD = World()


@contextmanager
def living_in(world):
    with ExitStack() as patches:
        patches.enter_context(patch(f"{__name__}.WORLD", world))
        patches.enter_context(patch("time.monotonic", lambda: world.now))
        yield world


def recognises(command):
    return command[0] == "clocked"


def open_engine(server, suite, place):
    return Engine()


class Engine:
    def launcher(self, cell, args=()):
        typed = cell.setup.source.command
        k = 0 if cell.is_baseline else int(typed[1]) if cell.as_typed else cell.k
        command = ["clocked", str(k)]
        return Launcher(
            open=lambda keep_log: Server(WORLD, k),
            command=command,
            identity=Identity(build="clocked", arguments=command),
            kind=kind_named("mtp") if k else None,
            k_limit=k,
            description=Description(to_paste=" ".join(command)),
        )

    def drafters_to_try(self, baseline):
        return [{"name": "mtp", "kind": "mtp", "k": list(DEFAULT_K)}]


class Server:
    has_chat_template = has_chat_route = True

    def __init__(self, world, k):
        world.wait(world.load_s)
        self.world, self.k, self.drafts = world, k, bool(k)
        self.rng = random.Random(f"{world.seed} {world.now}")
        self.luck, self.cache, self.barriers = self.rng.gauss(1, world.luck), np.zeros(0), {}
        self.started = Launch(ctx=131_072, k_limit=k or None, token_ms=world.round_ms(0, k))

    def encode(self, text):
        data = text.encode()
        return np.frombuffer(data + b" " * (-len(data) % CHARS), np.uint32).tolist()

    def encode_chat(self, chat):
        return self.encode("".join(m["content"] for m in chat["messages"])) + self.encode(
            REPLY_STARTS
        )

    def meet_the_others(self, users):
        """It fails unless that many requests are really in flight together."""
        self.barriers.setdefault(users, threading.Barrier(users)).wait(timeout=20)

    def generate(self, request):
        if not request.ids:
            raise RefusedError("it takes only tokens")
        world, ids, users = self.world, np.array(request.ids), request.users
        self.meet_the_others(users)
        shared = min(len(ids) - 1, len(self.cache))
        differing = np.flatnonzero(ids[:shared] != self.cache[:shared])
        cached, self.cache = int(differing[0]) if len(differing) else shared, ids
        cached = int(min(cached, world.most_cached))
        count = min(request.max_tokens, max(2, self.reply_length(len(ids))))
        accepted = world.accepted(len(ids), count, self.k)
        prompt_ms = world.prefill_ms(cached, len(ids), self.k) * self.noise()
        decode_ms = (
            len(accepted) * world.round_ms(len(ids) + count / 2, self.k, users) * self.noise()
        )
        world.wait((prompt_ms + decode_ms) / 1000 / users)
        return Reply(
            prompt_n=len(ids) - cached,
            cache_n=cached,
            prompt_ms=prompt_ms,
            predicted_n=count,
            token_count=count,
            predicted_ms=decode_ms,
            draft_n=self.k * len(accepted),
            draft_n_accepted=sum(accepted),
            drafted=[self.k] * len(accepted),
            accepted=accepted,
            tokens=list(range(count)),
            text="x" * CHARS * count,
            stop="limit" if count == request.max_tokens else "eos",
            max_tokens=request.max_tokens,
        )

    def reply_length(self, depth):
        turn = np.searchsorted(self.world.depths, depth - 8)
        return self.world.replies[min(turn, len(self.world.replies) - 1)]

    def noise(self):
        return self.luck * self.rng.gauss(1, self.world.noise)

    def decode(self, ids):
        return np.array(ids, np.uint32).tobytes().decode()

    def ordinary_tokens(self):
        return []

    def with_every_id(self, request, reply):
        return reply

    def processes(self):
        return []

    def why_gone(self, within=0):
        return None

    def close(self):
        return ""


def run(lab, world, *options, command="check", k=3, budget="15m", edit=list, expected=0):
    """With one server at a time, since its memory is unknown. Returns what it printed.

    `edit` takes the log's rows, and gives those to use.
    """
    world.write_log(log := lab.folder / "log.jsonl")
    rows = edit(map(json.loads, log.read_text().splitlines()))
    log.write_text("\n".join(map(json.dumps, rows)))
    with living_in(world):
        arguments = ["--prompts", "log.jsonl", "--out", lab.out, "--budget", budget, *options]
        status, output = lab.specdec(command, *arguments, "--", "clocked", k)
    assert status == expected, output
    return flat(output)
