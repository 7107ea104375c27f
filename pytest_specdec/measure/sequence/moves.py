"""The moves that a sequence is drawn from. Real faults live in what a request leaves behind."""

import random
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from enum import Enum, auto
from itertools import cycle, islice

from pytest_specdec.abilities import HangsUp, Tokenizes
from pytest_specdec.analysis.faults.symptoms import WINDOW, is_growing
from pytest_specdec.deadline import Countdown
from pytest_specdec.engine import Request
from pytest_specdec.measure.requests import doubling_depths
from pytest_specdec.measure.sequence.texts import IMAGE, PHRASES, PROSE, TOOL_CALL
from pytest_specdec.measure.servers import Server
from pytest_specdec.records import Record
from pytest_specdec.records.findings import IMAGES, SHARED_CONTEXT, SLEEP

_SHORTEST_REPLY, _USUAL_REPLY = 20, 44  # tokens, so that replies end at every place in a draft
_OPENING, _ADDED, _LONGER = (80, 200), (8, 40), 400  # tokens of a prompt
_AT_ONCE = 4  # requests, at the most
_OVERLAP_REPLIES = (24, 128, 384, 384)  # tokens, since a small error takes long to add up
_ROOMY = 4096  # tokens, taken for a context that the server doesn't tell
_MORE_OVERLAPS = 5  # times, while replies change among others
_EDGES = 10  # requests that meet the end of the context, each at another place in a draft
_FORCE = 100  # a bias that leaves only the tokens that have it
_SLOWING = 1.5  # of the prefill, from one depth to its double
_SLEEPS, _MOST_SLEEPS, _MOST_REPEATS = 3, 3 * WINDOW // 2, 4 * WINDOW
_BRIEF_REPLY = 6  # tokens, which is enough for a round of drafting


@dataclass(frozen=True)
class Step:
    what: str  # completes "for ..." and "after ..."
    request: Request
    conversation: str = ""  # it goes on from the step before, if that has the same
    repeats: str = ""  # what it does over and over, for which memory shouldn't grow
    may_fail: bool = False  # a sound server may refuse it


# Sends steps at the same moment. A reply is None if the server gave none.
Send = Callable[[Sequence[Step]], list[Record | None]]
_Move = Callable[[], bool | None]  # False if there was no time for it


class Length(Enum):
    SHORT = auto()  # beside a timing, so it fills no context
    USUAL = auto()
    LONG = auto()  # it also looks for leaks, and names what it had no time for


LAPS = {Length.SHORT: 1, Length.USUAL: 2, Length.LONG: 3}  # through all the moves


@dataclass(frozen=True, kw_only=True)
class SequenceSettings:
    seed: int
    length: Length
    texts: Sequence[str] = ()  # the user's own, to make requests from
    depth: int | None = None

    @property
    def is_long(self) -> bool:
        return self.length is Length.LONG


class Moves:
    def __init__(
        self,
        server: Server,
        is_ours: bool,
        extent: SequenceSettings,
        send: Send,
        left: Countdown,
    ) -> None:
        """A server that isn't ours gets nothing that could harm it, or take its users' caches."""
        self._launch, self._is_ours, self._extent = server.started, is_ours, extent
        self._send, self._left = send, left
        self._has_tokens = isinstance(server.endpoint, Tokenizes)
        encode = server.endpoint.encode if isinstance(server.endpoint, Tokenizes) else _letters
        self._phrases = [encode(text) for text in PHRASES]
        self._material = encode(" ".join(extent.texts)) if extent.texts else []
        self._material += encode(PROSE)
        self._ctx = self._launch.ctx or 0
        self._can_hang_up = isinstance(server.endpoint, HangsUp) and is_ours
        self._rng = random.Random(extent.seed)
        self._read_s = self._write_s = 0.0  # for a token, of late
        self.covered: dict[str, int] = {}  # what was tried, and by which count of steps
        self.skipped: list[str] = []  # for lack of time
        self._steps, self._slot = 0, 0

    def play(self) -> None:
        """After each move comes a request that was sent before any, and must go as it did."""
        self._ask("the first request", self._phrase_request())
        self._ask("a request that repeats itself", self._one_token_request())
        for lap in range(LAPS[self._extent.length]):
            self._slot = lap % (self._launch.slots or 1)
            for number, (name, move) in enumerate(self._in_order(lap)):
                self._rng = random.Random(f"{self._extent.seed} {lap} {name}")
                if self._left() > 0 and move() is not False:
                    self.covered.setdefault(name, self._steps)
                    earlier = self._one_token_request if number % 2 else self._phrase_request
                    self._ask("an earlier request, sent again", earlier())
                elif not lap:
                    self.skipped.append(name)

    def _in_order(self, lap: int) -> list[tuple[str, _Move]]:
        """Images and sleep come first, and what costs most comes last. A seed shuffles the rest."""
        launch, slots, is_thorough = (
            self._launch,
            self._launch.slots or 1,
            self._is_ours and not lap,
        )
        first: dict[str, _Move] = {}
        if is_thorough and "vision" in launch.media:
            first[IMAGES] = self._image
        if is_thorough and launch.sleeps_after_s:
            first[SLEEP] = self._sleep
        cheap: dict[str, _Move] = {
            "the prompt cache": self._turns,
            "edited prompts": self._revisions,
            "a longer request": self._longer,
            "stop words": self._stop_word,
            "sampling": self._sampled,
            "tools": self._tools,
        }
        if self._has_tokens:
            cheap |= {"a grammar": self._grammar, "repeats": self._forced}
        if self._can_hang_up:
            cheap["a hang-up"] = self._hang_up
        if slots > 1:
            cheap[f"{slots} slots"] = self._together
        order = random.Random(f"{self._extent.seed} {lap}").sample(list(cheap.items()), len(cheap))
        last: dict[str, _Move] = {}
        if is_thorough and self._extent.is_long:
            last["memory"] = self._memory
        if (
            is_thorough
            and self._has_tokens
            and self._ctx
            and self._extent.length is not Length.SHORT
        ):
            last["a full context"] = self._fill
            if launch.shares_context:
                last[SHARED_CONTEXT] = self._overfill
        return [*first.items(), *order, *last.items()]

    def _turns(self) -> None:
        """A conversation that goes on after the server's own replies."""
        ids = self._text(*_OPENING)
        for turn in ("first", "second", "third", "fourth"):
            what = f"the {turn} turn"
            if not (reply := self._ask(what, self._request(ids, cached=True), "turns")):
                return
            ids = [*ids, *self._said(reply), *self._text(*_ADDED)]

    def _revisions(self) -> None:
        ids = self._text(*_OPENING)
        if not (reply := self._ask("a prompt", self._request(ids, cached=True), "revised")):
            return
        middle, cut = len(ids) // 2, self._rng.randint(*_ADDED)
        revised = {
            "the same prompt": ids,
            "a shorter copy of the prompt": ids[:-cut],
            "the prompt with its middle edited": [
                *ids[:middle],
                *self._text(*_ADDED),
                *ids[middle:],
            ],
            "a prompt that quotes a reply": [*ids, *self._said(reply), *ids[-cut:]],
        }
        for what, own in self._rng.sample(list(revised.items()), len(revised)):
            self._ask(what, self._request(own, cached=True), "revised")

    def _longer(self) -> None:
        ids = [*self._text(_LONGER, _LONGER), *self._phrases[1]]
        self._ask("a longer request", self._request(ids))

    def _stop_word(self) -> None:
        ids = [*self._text(*_ADDED), *self._phrases[1]]
        request = replace(self._request(ids, cached=True), max_tokens=_USUAL_REPLY)
        if not (reply := self._ask("a turn without a stop word", request, "stopped")):
            return
        request = replace(request, stop=_stop_words(reply))
        if reply := self._ask("a turn with a stop word", request, "stopped"):
            ids = [*ids, *self._said(reply), *self._text(*_ADDED)]
            self._ask("the turn after a stop word", self._request(ids, cached=True), "stopped")

    def _sampled(self) -> None:
        samplers = {"temperature": 0.8, "seed": self._rng.randrange(2**31)}
        request = replace(self._request(self._text(*_ADDED)), greedy=False, sampling=samplers)
        self._ask("a sampled request", request)

    def _tools(self) -> None:
        chat = Request(
            chat=TOOL_CALL, max_tokens=_USUAL_REPLY, sampling={"seed": self._extent.seed}
        )
        self._at_once([Step("a request with tools", chat)])

    def _grammar(self) -> None:
        request = replace(self._request(self._phrases[0]), pattern="[a-z, ]")
        self._ask("a request with a grammar", request)

    def _forced(self) -> None:
        """With few tokens to choose from, any model repeats itself, and so a lookup drafts."""
        tokens = self._rng.sample(sorted(set(self._phrases[0])), 3)
        misleading = [*tokens[:1] * _SHORTEST_REPLY, *self._text(*_OPENING)]
        request = replace(self._held_to(tokens[:1], misleading), max_tokens=_USUAL_REPLY)
        self._ask("a reply that its prompt mispredicts", request)
        request = self._held_to(tokens, self._rng.choices(tokens, k=_OPENING[0]))
        self._ask("a request held to three tokens", replace(request, max_tokens=2 * _USUAL_REPLY))

    def _hang_up(self) -> None:
        request = replace(
            self._request(self._phrases[1]), max_tokens=2 * _USUAL_REPLY, cancelled=True
        )
        self._ask("a request that the client hangs up on", request)

    def _together(self) -> None:
        """Each request goes alone first, and then among others."""
        users, lengths = min(self._launch.slots or 1, _AT_ONCE), list(_OVERLAP_REPLIES)
        for slot in range(1, users) if self._is_ours else ():
            self._ask("the first request", replace(self._phrase_request(), slot=slot))
        # In a shared context, which request finds it full would be a matter of chance.
        room = self._ctx // (users if self._launch.shares_context else 1) or _ROOMY
        for number, length in enumerate(lengths):
            if number and 2 * users * length * self._write_s > self._left() / 2:
                return
            prompts = [self._text(_ADDED[0], _OPENING[1])[: room // 2] for _ in range(users)]
            requests = [
                replace(
                    self._request(ids),
                    max_tokens=max(1, min(length, room - len(ids) - _SHORTEST_REPLY)),
                    slot=slot if self._is_ours else None,
                )
                for slot, ids in enumerate(prompts)
            ]
            alone = [self._ask("a request alone", own) for own in requests]
            among = self._at_once([Step(f"{users} requests at once", own) for own in requests])
            has_changed = [own and own.text for own in alone] != [own and own.text for own in among]
            if has_changed and len(lengths) == len(_OVERLAP_REPLIES):
                lengths += lengths[-1:] * _MORE_OVERLAPS

    def _image(self) -> None:
        self._at_once(
            [Step("a request with an image", Request(chat=IMAGE, max_tokens=_SHORTEST_REPLY))]
        )

    def _sleep(self) -> bool:
        """A long sequence goes on while memory grows, since a sound server's may at first."""
        idle_s, replies = self._launch.sleeps_after_s or 0, list[Record]()
        while len(replies) < _SLEEPS or (self._extent.is_long and is_growing(replies)):
            if idle_s + self._launch.load_s > self._left() or len(replies) > _MOST_SLEEPS:
                return bool(replies)
            step = Step(
                "a request after a sleep",
                replace(self._phrase_request(), idle_s=idle_s),
                repeats=SLEEP,
            )
            if not (reply := self._at_once([step])[0]):
                break
            replies.append(reply)
        return True

    def _memory(self) -> None:
        """One request over and over, which gives a prompt cache nothing new to keep."""
        step = Step(
            "a repeated request",
            replace(self._phrase_request(), max_tokens=_BRIEF_REPLY),
            repeats="request",
        )
        replies: list[Record] = []
        while len(replies) <= WINDOW or (is_growing(replies) and len(replies) < _MOST_REPEATS):
            if not (reply := self._at_once([step])[0]):
                return
            replies.append(reply)

    def _fill(self) -> bool:
        """One conversation that doubles, so that each token is read once, to the context's end."""
        roomy = min(self._extent.depth or self._ctx, self._ctx - 2 * _USUAL_REPLY)
        ids: list[int] = []
        for depth in doubling_depths(roomy) or [roomy]:
            if (depth - len(ids)) * self._read_s * _SLOWING > self._left():
                return False
            added = self._text(depth, depth)[: max(0, depth - len(ids) - len(self._phrases[0]))]
            ids = [*ids, *added, *self._phrases[0]][:depth]
            if not (
                reply := self._ask(f"a turn at {depth:,} tokens", self._request(ids, True), "deep")
            ):
                return True
            ids = [*ids, *self._said(reply)] if depth < roomy else ids
        if roomy == self._extent.depth:
            return True
        ids = [*ids, *self._text(self._ctx, self._ctx)]
        for room in sorted(self._rng.sample(range(2, _SHORTEST_REPLY), _EDGES), reverse=True):
            request = self._request(ids[: self._ctx - room], cached=True)
            self._ask("a request at the end of the context", request, "deep")
        return True

    def _overfill(self) -> bool:
        """Two requests that together need more than the context that the slots share."""
        size = self._ctx * 3 // 5
        if 2 * size * self._read_s * _SLOWING > self._left():
            return False
        requests = [replace(self._request(self._text(size, size)), slot=slot) for slot in (0, 1)]
        self._at_once(
            [Step("requests that fill the shared context", own, may_fail=True) for own in requests]
        )
        return True

    def _phrase_request(self) -> Request:
        """Which a trained model goes on with, and a trained drafter guesses."""
        return replace(self._request(self._phrases[0]), max_tokens=_USUAL_REPLY)

    def _one_token_request(self) -> Request:
        """Which any model answers with that token, over and over."""
        if not self._has_tokens:
            return replace(self._request(self._phrases[1]), max_tokens=_USUAL_REPLY)
        token = self._phrases[0][-1]
        return replace(self._held_to([token], [token] * _OPENING[0]), max_tokens=_USUAL_REPLY)

    def _text(self, least: int, most: int) -> list[int]:
        """From a place in the material. All but the deep moves leave room in a small context."""
        size, start = self._rng.randint(least, most), self._rng.randrange(len(self._material))
        size = min(size, self._ctx // 4) if self._ctx and most <= _LONGER else size
        return list(islice(cycle(self._material), start, start + size))

    def _said(self, reply: Record) -> list[int]:
        return reply.tokens if self._has_tokens else _letters(reply.text)

    def _held_to(self, tokens: Sequence[int], ids: list[int]) -> Request:
        biases = {str(token): _FORCE for token in tokens}
        return replace(self._request(ids), sampling={"logit_bias": biases})

    def _request(self, ids: list[int], cached: bool = False) -> Request:
        """In one slot for a whole lap, so that each meets what the one before left there."""
        request = Request(
            max_tokens=self._rng.randint(_SHORTEST_REPLY, _USUAL_REPLY), greedy=True, cached=cached
        )
        if self._has_tokens:
            return replace(request, ids=ids, slot=self._slot if self._is_ours else None)
        message = {"role": "user", "content": "".join(map(chr, ids))}
        return replace(request, chat={"messages": [message]})

    def _ask(self, what: str, request: Request, conversation: str = "") -> Record | None:
        what += f" in slot {request.slot}" if request.slot else ""
        reply = self._at_once([Step(what, request, conversation)])[0]
        if reply and reply.prompt_n >= _OPENING[0]:
            self._read_s = min(reply.prompt_ms, reply.wall_ms) / reply.prompt_n / 1000
        if reply and reply.token_count >= _SHORTEST_REPLY:
            self._write_s = min(reply.predicted_ms, reply.wall_ms) / reply.token_count / 1000
        return reply

    def _at_once(self, steps: Sequence[Step]) -> list[Record | None]:
        self._steps += len(steps)
        return self._send(steps)


def _letters(text: str) -> list[int]:
    """In place of tokens, for a server that takes only text."""
    return list(map(ord, text))


def _stop_words(reply: Record) -> tuple[str, ...]:
    """One that would end this reply inside an accepted draft, or else in its middle."""
    position = 1
    for accepted in reply.accepted:
        if accepted and _SHORTEST_REPLY <= position < len(reply.token_ends):
            return (reply.text[: reply.token_ends[position]],)
        position += accepted + 1
    half = reply.text[: len(reply.text) // 2]
    return (half,) if half else ()
