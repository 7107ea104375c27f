"""A tour for each thing that a server turns on."""

from dataclasses import replace

from pytest_specdec.analysis.faults.memory import WINDOW, is_growing
from pytest_specdec.engine import Request
from pytest_specdec.measure.health.bench import Bench
from pytest_specdec.measure.health.stresses import PLAIN, Stresses
from pytest_specdec.measure.health.tour import Tour
from pytest_specdec.measure.stop_rules.walk import doubling_depths
from pytest_specdec.records import Launch, Record
from pytest_specdec.remedies import remedy

_EDGE = 12  # tokens left in the context, so that the reply runs into its end
_ROOM = 128  # tokens left in the context, for a whole reply and the next turn
_SLOWING = 1.5  # of the prefill, from one depth to the next
_MEMORY_WINDOWS = 8
_FEWEST_SLEEPS, _MOST_SLEEPS = 3, 12
_BEFORE_STOP = 6  # tokens of a reply, before its stop word
_GREY_SQUARE = (
    "data:image/png;base64,"
    "iVBORw0KGgoAAAANSUhEUgAAAEAAAABACAAAAACPAi4CAAAAKUlEQVR42u3MQREAAAwCIKMb3RD77SAA6VEEAoFA"
    "IBAIBAKBQCAQfA8G320AeXC6efoAAAAASUVORK5CYII="
)


class Tours:
    def __init__(self, bench: Bench, stresses: Stresses, ctx: int) -> None:
        self._bench, self._stresses, self._ctx = bench, stresses, ctx
        self._plain = stresses.subjects[PLAIN]

    def run(self, launch: Launch, depth: int) -> list[Tour]:
        """The cheap ones first. The depths take whatever time is left."""
        slots = launch.slots or 1
        tours = [self._slots(slots), self._memory(), self._cache(slots)]
        if "vision" in launch.media:
            tours.append(self._image())
        if launch.sleeps_after_s:
            tours.append(self._sleep(launch.sleeps_after_s))
        return [*tours, self._depths(depth)]

    def _affords(self, tour: Tour, seconds: float = 0) -> bool:
        """`seconds` is for one server. What it can't afford is named."""
        lacking = 2 * seconds - self._bench.seconds_left
        if lacking > 0:
            how_far = f" by at least {lacking:,.0f} s" if seconds else ""
            tour.fall_short(
                f"The budget didn't cover {tour.covers}. Raise it{how_far}.", needs_time=True
            )
        return lacking <= 0

    def _slots(self, count: int) -> Tour:
        """The first comes again at the end, which tells a slot's fault from one of order."""
        tour = Tour(self._bench, f"{count} slots" if count > 1 else "its one slot")
        for slot in (*range(count), 0):
            if not self._affords(tour):
                break
            tour.ask(f"a request in slot {slot}", replace(self._plain, slot=slot))
        return tour

    def _memory(self) -> Tour:
        """One request over and over, which gives a prompt cache nothing new to keep."""
        tour, request = Tour(self._bench, "memory", "request"), replace(self._plain, max_tokens=6)
        if self._affords(tour):
            for _ in range(_MEMORY_WINDOWS):
                answered = all(tour.ask("a repeated request", request) for _ in range(WINDOW + 1))
                if not (answered and is_growing(tour.records)):
                    break
        return tour

    def _cache(self, slots: int) -> Tour:
        """A turn after one that ran to its limit, after another user's, and after a stop word."""
        tour = Tour(self._bench, "the prompt cache")
        opening = replace(self._plain, ids=self._stresses.padded([], 1), slot=None)
        if not (self._affords(tour) and (first := tour.ask("turn 1", opening, "plain"))):
            return tour
        request = self._next_turn(opening, first)
        if self._fits(request) and (second := tour.ask("turn 2", request, "plain")):
            tour.ask("another conversation", replace(self._plain, cached=True, slot=None))
            if self._fits(request := self._next_turn(request, second)):
                tour.ask("turn 3", request, "plain")
        in_last = replace(opening, slot=slots - 1)
        if slots > 1 and (reply := tour.ask("a turn in the last slot", in_last, "last")):
            tour.ask("the next turn in the last slot", self._next_turn(in_last, reply), "last")
        stopping = replace(opening, stop=_stop_words(first), slot=0)
        if stopped := tour.ask("a turn with a stop word", stopping, "stopped"):
            tour.ask("the turn after a stop word", self._next_turn(stopping, stopped), "stopped")
        return tour

    def _next_turn(self, request: Request, reply: Record) -> Request:
        ids = self._stresses.padded(request.ids + reply.tokens, 1)
        return replace(request, ids=ids, cached=True, stop=())

    def _fits(self, request: Request) -> bool:
        return len(request.ids) + request.max_tokens < self._ctx

    def _image(self) -> Tour:
        tour = Tour(self._bench, "images")
        image = {"type": "image_url", "image_url": {"url": _GREY_SQUARE}}
        message = {"role": "user", "content": [image, {"type": "text", "text": "What is this?"}]}
        chat = {"messages": [message], "temperature": 0}
        anywhere = replace(self._plain, slot=None)
        if self._affords(tour):
            tour.ask("a request before an image", anywhere)
            if tour.ask("a request with an image", Request(chat=chat, max_tokens=24)):
                tour.ask("a request after an image", anywhere)
        return tour

    def _sleep(self, idle_s: float) -> Tour:
        """It sleeps for as long as memory grows, since a sound server's may at first."""
        tour, each_s = Tour(self._bench, "sleep", "sleep"), idle_s + self._bench.arm.load_s
        if not self._affords(tour, _FEWEST_SLEEPS * each_s):
            return tour
        tour.ask("the last request before a sleep", self._plain)
        for count in range(1, _MOST_SLEEPS + 1):
            if not tour.ask(f"a request after sleep {count}", replace(self._plain, idle_s=idle_s)):
                break
            if count >= _FEWEST_SLEEPS and not is_growing(tour.records):
                break
            if _FEWEST_SLEEPS <= count < _MOST_SLEEPS and not self._affords(tour, each_s):
                break
        return tour

    def _depths(self, wanted: int) -> Tour:
        """One conversation that doubles, so that each token is read once."""
        tour = Tour(self._bench, "a long conversation")
        start, last = list[int](), None
        for depth in self._stops(wanted):
            if not self._can_read(depth, last):
                tour.fall_short(
                    f"The probes reached a depth of {last.depth if last else 0:,} of {wanted:,} "
                    f"tokens. Raise the budget{remedy(', or lower --depth')}.",
                    needs_time=True,
                )
                break
            ids = self._stresses.padded(start, 0, depth)[:depth]
            request = replace(self._plain, ids=ids, cached=True)
            if not (last := tour.ask(f"a turn at {depth:,} tokens", request, "deep")):
                return tour
            start = ids + last.tokens
        if last:  # this tells a fault of depth from one of order
            tour.ask("a short request after the deepest", self._plain)
        return tour

    def _stops(self, wanted: int) -> list[int]:
        """A reply at the context's end is too short to judge, so one with room comes before it."""
        roomy = min(wanted, max(self._ctx - _ROOM, self._ctx // 2))
        stops = doubling_depths(roomy) or [roomy]
        return stops if wanted == roomy else [*stops, self._ctx - _EDGE]

    def _can_read(self, depth: int, last: Record | None) -> bool:
        """In the time that is left, on both servers."""
        if not last:
            return self._bench.seconds_left > 0
        token_s = _SLOWING * last.wall_ms / max(1, last.prompt_n) / 1000
        return 2 * token_s * (depth - last.depth) <= self._bench.seconds_left


def _stop_words(reply: Record) -> tuple[str, ...]:
    """One that would end this reply inside an accepted draft, or else in its middle."""
    position = 1
    for accepted in reply.accepted:
        if accepted and _BEFORE_STOP <= position < len(reply.token_ends):
            return (reply.text[: reply.token_ends[position]],)
        position += accepted + 1
    half = reply.text[: len(reply.text) // 2]
    return (half,) if half else ()
