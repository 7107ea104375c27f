"""A stand-in that really samples, drafts and verifies, and the catalogue of its faults.

Each fault is one line of FAULTS. It replaces one step of the speculative server's work.
"""

import math
import os
import random
import threading
import time
from dataclasses import dataclass
from functools import cache
from itertools import accumulate, takewhile
from operator import eq

from tests.support import standin
from tests.support.standin import BYTE_OFFSET, END_OF_TEXT, state_of, stream_body, text_of

LETTERS = [ord(letter) + BYTE_OFFSET for letter in "etaoinshrdlucmfwypvbgkqjxz ."]
JUNK, NUL = ord("#") + BYTE_OFFSET, BYTE_OFFSET
VOWELS = "root ::= [aeiou .]+"  # the grammar of a request with tools
DEFAULTS = {"temperature": 0.8, "top_k": 40, "top_p": 0.95, "min_p": 0.05, "presence_penalty": 0}
TOKEN_MS, DRAFT_MS, PREFILL_MS = 20.0, 3.0, 1.0


def same(value, *_):
    return value


CALL = {"id": "1", "function": {"name": "remove", "arguments": "{}"}}


def with_message(**parts):
    return lambda choice: choice | {"message": choice["message"] | parts}


def as_reasoning(choice):
    return with_message(content="", reasoning_content=choice["message"]["content"])(choice)


@dataclass(frozen=True)
class Situation:
    slot: int
    depth: int
    image: bool
    after_stop_word: bool
    after_sleep: bool
    after_longer: bool
    room: int  # tokens left in the context
    overlaps: bool
    is_warm_up: bool


@dataclass(frozen=True)
class Fault:
    # Or "sampled", which needs a temperature, "grammar", "client", "time", "state", or
    # "bump": a fault of state that llama.cpp has had, which the default gate must hold.
    kind: str = "output"
    when: object = lambda situation: True
    named: str = ""  # how a fault of state must be put
    needs: tuple = ()  # flags, without which it can't show
    token: object = same  # (token, position)
    settings: object = same
    accepts: object = lambda draft, drawn, chances: draft == drawn
    threshold: float = 0  # nats; it also accepts a draft that is less than this behind
    limit: object = same
    ends: object = lambda reason: True
    says: object = same  # the reason for stopping
    text: object = same
    delivers: object = same  # the chat route's choice, which its tokens don't show
    draft: object = same  # (token, position)
    round_ms: object = same  # (ms, a count of all rounds)
    prefill_ms: object = same
    waits: float = 0  # as a share of the time that it works
    k: object = same
    cached: object = same  # tokens
    counts: object = same  # accepted tokens
    leaks_mib: int = 0
    refuses: bool = False
    aborts: bool = False
    hangs: bool = False
    awaits_others: bool = False  # so that requests which are sent together do overlap


SLOTS, DEPTH = ("-np", 2, "-c", 1200), ("-c", 4096)
SLEEP, IMAGES = ("--sleep-idle-seconds", 1), ("--mmproj", "draft.gguf")
FAULTS = {
    "none": Fault("sound", needs=(*SLOTS, *SLEEP, *IMAGES, *DEPTH)),
    "its own random numbers": Fault("sound", settings=lambda s: s | {"seed": s["seed"] + 10**6}),
    "a wrong token": Fault(token=lambda token, at: JUNK if at == 5 else token),
    "a wrong token, late": Fault(token=lambda token, at: JUNK if at == 30 else token),
    "cut short": Fault(limit=lambda count: min(count, 4)),
    "cut short, as if ended": Fault(limit=lambda count: min(count, 4), says=lambda _: "eos"),
    "cut late, as if ended": Fault(limit=lambda count: min(count, 70), says=lambda _: "eos"),
    "past its limit": Fault(limit=lambda count: count + 20),
    "past the end of text": Fault(ends=lambda reason: reason != "eos"),
    "past a stop word": Fault(ends=lambda reason: reason != "word"),
    "garbled text": Fault(text=lambda text: text.replace("e", "", 1)),
    "garbled text, late": Fault(text=lambda text: text[:66] + text[66:].upper()),
    "garbled for the client": Fault("client", delivers=with_message(content="###")),
    "delivered as reasoning": Fault("client", delivers=as_reasoning),
    "a tool call that it never wrote": Fault("client", delivers=with_message(tool_calls=[CALL])),
    "another finish reason": Fault("client", delivers=lambda c: c | {"finish_reason": "abort"}),
    "accepts every draft": Fault(accepts=lambda *_: True),
    "accepts within 0.2 nats": Fault(threshold=0.2),
    "accepts within 0.5 nats": Fault(threshold=0.5),
    "samples greedily": Fault("sampled", settings=lambda s: s | {"temperature": 0}),
    "a fixed temperature": Fault("sampled", settings=lambda s: s | {"temperature": 0.4}),
    "no cuts": Fault("sampled", settings=lambda s: s | {"top_k": 0, "top_p": 1, "min_p": 0}),
    "lenient acceptance": Fault("sampled", accepts=lambda draft, _, chances: draft in chances),
    "no grammar": Fault("grammar", settings=lambda s: s | {"grammar": ""}),
    "slower rounds": Fault("time", round_ms=lambda ms, _: 1.15 * ms),
    "stalls": Fault("time", round_ms=lambda ms, count: ms * (2 if count % 7 == 3 else 1)),
    "rare stalls": Fault("time", round_ms=lambda ms, count: ms * (9 if count % 53 == 3 else 1)),
    "slower prefill": Fault("time", prefill_ms=lambda ms: 1.6 * ms),
    "lower acceptance": Fault("time", draft=lambda token, at: JUNK if at % 2 == 0 else token),
    "waiting": Fault("time", waits=1),
    "no prompt cache": Fault("state", cached=lambda _: 0, named="tokens again"),
    "no cache after a stop word": Fault(
        "state",
        when=lambda now: now.after_stop_word,
        cached=lambda _: 0,
        named="For the turn after a stop word, it reads",
    ),
    "no cache in later slots": Fault(
        "state",
        needs=SLOTS,
        when=lambda now: now.slot > 0,
        cached=lambda _: 0,
        named="in slot 1, it reads",
    ),
    "no acceptance in later slots": Fault(
        "state",
        needs=SLOTS,
        when=lambda now: now.slot > 0,
        draft=lambda *_: JUNK,
        named="in slot 1, 0 drafted tokens are accepted",
    ),
    "no drafts when deep": Fault(
        "state",
        needs=DEPTH,
        when=lambda now: now.depth > 1500,
        k=lambda _: 0,
        named="tokens, it drafts nothing",
    ),
    "a wrong token when deep": Fault(
        "state",
        needs=DEPTH,
        when=lambda now: now.depth > 1500,
        token=lambda token, at: JUNK if at == 5 else token,
        named="the reply differs from that of the server without",
    ),
    "a leak in each sleep": Fault(
        "state",
        needs=SLEEP,
        when=lambda now: now.after_sleep,
        leaks_mib=4,
        named="MiB with each sleep",
    ),
    "hangs on waking": Fault(
        "state", needs=SLEEP, when=lambda now: now.after_sleep, hangs=True, named="hung"
    ),
    "images abort it": Fault(
        "state",
        needs=IMAGES,
        when=lambda now: now.image,
        aborts=True,
        named="For a request with an image, the server crashed",
    ),
    "aborts at once": Fault("bump", aborts=True, named="failed on its first request"),
    "aborts on waking": Fault(
        "bump",
        needs=SLEEP,
        when=lambda now: now.after_sleep,
        aborts=True,
        named="after a sleep, the server cr",
    ),
    "drafts without a cutoff": Fault(
        "bump", when=lambda now: not now.is_warm_up, k=lambda k: 6 * k, named="tokens in vain"
    ),
    "loses its own reply": Fault(
        "bump", cached=lambda kept: min(kept, 36), named="tokens again that the old build has"
    ),
    "no drafts after a longer request": Fault(
        "bump", when=lambda now: now.after_longer, k=lambda _: 0, named="it drafts nothing"
    ),
    "an error at the end of the context": Fault(
        "bump",
        when=lambda now: now.room < 20 and now.room % 4 == 1,
        refuses=True,
        named="at the end of the context, the server gave an error",
    ),
    "other text among others": Fault(
        "bump",
        needs=SLOTS,
        when=lambda now: now.overlaps,
        awaits_others=True,
        token=lambda token, at: token + (at == 5),
        named="For 2 requests at once",
    ),
    "miscounts": Fault(
        "bump", counts=lambda kept: kept + kept // 8, named="for the same drafts and reply"
    ),
}


@cache
def exact_logits(context):
    rng = random.Random(state_of(context))
    steps = accumulate(rng.expovariate(1.0) for _ in LETTERS[1:])
    found = dict(zip(rng.sample(LETTERS, len(LETTERS)), [0, *(-s for s in steps)], strict=True))
    return found | {JUNK: -14, NUL: -30, END_OF_TEXT: -30}


@cache
def rounding_at(length):
    rng = random.Random(length)
    return {token: rng.gauss(0, 1) for token in exact_logits(())}


def logits(tokens, noise=0.0):
    """They depend on the last three tokens, and rounding moves each by about `noise`."""
    errors, exact = rounding_at(len(tokens)), exact_logits(tuple(tokens[-3:]))
    found = {token: value + noise * errors[token] for token, value in exact.items()}
    if tokens[-41:-40] == [standin.REPLY_STARTS] and "end" in text_of(tokens[:-41]):
        found[END_OF_TEXT] = 20
    return found


def normalised(values, heat=1.0):
    best = max(values.values())
    weights = {token: math.exp((value - best) / heat) for token, value in values.items()}
    total = sum(weights.values())
    return {token: weights[token] / total for token in sorted(weights, key=weights.get)[::-1]}


def chances_of(values, settings):
    """In llama.cpp's order: top-k, top-p, min-p, and then the temperature."""
    if "top_k" not in settings.get("samplers", ["top_k"]):
        return normalised(values)
    if settings.get("heated_first") and (heat := settings["temperature"]):
        heated = {token: value / heat for token, value in values.items()}
        return chances_of(heated, settings | {"temperature": 1, "heated_first": False})
    ranked = list(normalised(values))[: settings["top_k"] or None]
    shares = normalised({token: values[token] for token in ranked})
    before = dict(zip(ranked, accumulate(shares.values(), initial=0), strict=False))
    floor = settings["min_p"] * shares[ranked[0]]
    kept = [t for t in ranked if before[t] < settings["top_p"] and shares[t] >= floor]
    heat = settings["temperature"]
    return normalised({token: values[token] for token in kept}, heat) if heat else {ranked[0]: 1}


def allows(grammar, written, token):
    if token == NUL:
        return False
    if grammar == 'root ::= "ab"':
        return "ab".startswith(written + text_of([token])) and token != END_OF_TEXT
    return grammar != VOWELS or text_of([token]) in "aeiou ."


def biased(values, biases):
    pairs = biases.items() if isinstance(biases, dict) else biases
    return values | {int(token): values.get(int(token), 0) + bias for token, bias in pairs}


def behind(values, draft, settings):
    allowed = {t: v for t, v in values.items() if allows(settings.get("grammar"), "", t)}
    return max(allowed.values()) - allowed.get(draft, -math.inf)


def sample(values, settings, rng):
    """A free draw first, and one among the allowed tokens if the grammar forbids it."""
    grammar, written = settings.get("grammar"), settings.get("generation_prompt", "")
    while True:
        chances = chances_of(values, settings)
        token = rng.choices(list(chances), list(chances.values()))[0]
        if not grammar or allows(grammar, written, token):
            return token, chances
        values = {other: v for other, v in values.items() if allows(grammar, written, other)}


class Model(standin.Model):
    def __init__(self, build, folder, arguments):
        super().__init__(build, folder, arguments)
        is_spoiled = self.kind or build.get("spoils_baseline")
        self.given_fault = FAULTS[build.get("fault", "none") if is_spoiled else "none"]
        self.fault, self.lock = self.given_fault, threading.Lock()
        self.sees, self.sleeps = "--mmproj" in arguments, "--sleep-idle-seconds" in arguments
        self.served, self.last_stop, self.asleep = 0, None, False
        self.longest, self.in_flight = 0, []
        self.luck *= build.get("clock", 1)
        self.rounding, self.rounds = build.get("rounding", 0.03), 0

    def chat(self, request):
        status, answer = super().chat(request | ({"grammar": VOWELS} if "tools" in request else {}))
        if raw := answer.get("__verbose"):
            reason = "length" if raw["stop_type"] == "limit" else "stop"
            choice = {"message": {"content": raw["content"]}, "finish_reason": reason}
            answer["choices"] = [self.fault.delivers(choice)]
        return status, answer

    def properties(self):
        """It falls asleep as soon as it is asked whether it has, so that no test waits."""
        self.asleep = self.sleeps and self.served > 1
        told = {"total_slots": self.slots, "modalities": {"vision": self.sees}}
        return super().properties() | told | {"is_sleeping": self.asleep}

    def guess(self, tokens):
        """The drafter is right four times in five."""
        ranked = list(exact_logits(tuple(tokens[-3:])))
        return ranked[random.Random(state_of(tokens[-4:])).random() > 0.8]

    def write(self, prompt, settings):
        """The tokens, the rounds, why it stopped, and the last token's chances."""
        fault, rng = self.fault, random.Random(settings["seed"])
        limit, tokens, rounds = fault.limit(settings["n_predict"]), [], []
        while len(tokens) < limit:
            size = min(fault.k(self.k), limit - len(tokens) - 1) if tokens else 0
            rounds.append([size, 0])
            for at in range(size + 1):
                so_far = prompt + tokens
                values = logits(so_far, self.rounding * bool(tokens) * (-1 if size else 1))
                values = biased(values, settings["logit_bias"])
                token, chances = sample(values, settings, rng)
                draft = fault.draft(self.guess(so_far), len(tokens))
                is_near = fault.threshold and behind(values, draft, settings) < fault.threshold
                accepted = at < size and (is_near or fault.accepts(draft, token, chances))
                tokens.append(fault.token(draft if accepted else token, len(tokens)))
                if (reason := self.ending(tokens, settings)) and fault.ends(reason):
                    return tokens, rounds[1:], reason, chances
                if not accepted:
                    break
                rounds[-1][1] += 1
        return tokens, rounds[1:], fault.says("limit"), chances

    def ending(self, tokens, settings):
        if tokens[-1] == END_OF_TEXT:
            return "eos"
        return "word" if text_of(tokens).endswith(tuple(settings.get("stop", ()))) else None

    def timings(self, request, tokens, rounds):
        prompt, noise = request["prompt"], self.truth.get("noise_sd", 0)
        kept = sum(takewhile(bool, map(eq, self.cached, prompt[:-1]))) * request["cache_prompt"]
        kept = self.fault.cached(kept)
        self.cached, costs = prompt + tokens, []
        for size, _ in rounds:
            self.rounds += 1
            ms = self.fault.round_ms(TOKEN_MS + DRAFT_MS * size, self.rounds)
            costs.append(ms * self.luck * random.gauss(1, noise))
        reading = self.fault.prefill_ms(10 + PREFILL_MS * (len(prompt) - kept))
        return costs, {
            "cache_n": kept,
            "prompt_n": len(prompt) - kept,
            "prompt_ms": reading * self.luck * random.gauss(1, noise),
            "predicted_n": len(tokens),
            "predicted_ms": sum(costs),
            "draft_n": sum(size for size, _ in rounds),
            "draft_n_accepted": self.fault.counts(sum(kept for _, kept in rounds)),
        }

    def complete(self, request):
        """Its slots take turns, unless one is asked for. They share one cache."""
        self.in_flight.append(is_met := threading.Event())
        if self.given_fault.awaits_others:
            time.sleep(0.05)
        with self.lock:
            for other in self.in_flight * (len(self.in_flight) > 1):
                other.set()
            self.in_flight.remove(is_met)
            now = Situation(
                slot=request.get("id_slot", self.served % self.slots),
                depth=len(request["prompt"]),
                image="image_url" in str(request.get("messages")),
                after_stop_word=self.last_stop == "word",
                after_sleep=self.asleep,
                after_longer=self.longest > len(request["prompt"]) + 100,
                room=self.ctx - len(request["prompt"]),
                overlaps=is_met.is_set(),
                is_warm_up=not self.served,
            )
            self.longest = max(self.longest, now.depth)
            self.served, self.asleep = self.served + 1, False
            self.fault = self.given_fault if self.given_fault.when(now) else FAULTS["none"]
            if self.fault.aborts:
                os._exit(134)
            if self.fault.refuses:
                return 500, {"error": {"message": "no room"}}
            time.sleep(3600 * self.fault.hangs)
            self.leaked.append(b"x" * (self.fault.leaks_mib << 20))
            return self.reply(request, now.slot)

    def reply(self, request, slot):
        asked = DEFAULTS | {"temperature": self.temperature, "seed": 0, "logit_bias": []} | request
        if asked.get("grammar") == VOWELS and set(asked.get("generation_prompt", "")) - set(
            "aeiou ."
        ):
            return 500, {"error": {"message": "the grammar doesn't take that"}}
        tokens, rounds, stop, chances = self.write(request["prompt"], self.fault.settings(asked))
        self.last_stop = stop
        costs, timings = self.timings(request, tokens, rounds)
        told = {key: asked[key] for key in (*DEFAULTS, "grammar", "stop") if key in asked}
        told["logit_bias"] = list(biased({}, asked["logit_bias"]).items())
        text = text_of(tokens[: -len(asked["stop"][0])] if stop == "word" else tokens)
        answer = {"stop": True, "stop_type": stop, "timings": timings, "tokens": tokens}
        answer |= {"content": self.fault.text(text), "generation_settings": told, "id_slot": slot}
        if count := request.get("n_probs"):
            answer["completion_probabilities"] = self.listed(request, tokens, chances, count)
        if self.fault.waits:
            worked_s = (timings["prompt_ms"] + timings["predicted_ms"]) / 1000
            time.sleep(worked_s * (1 + self.fault.waits))
        if not request.get("stream"):
            return 200, answer
        pieces = [answer["content"], *[""] * len(tokens)]
        return 200, stream_body(tokens, pieces, rounds, answer, costs)

    def listed(self, request, tokens, chances, count):
        if request.get("post_sampling_probs"):
            top = [{"id": token, "prob": share} for token, share in chances.items()]
            return [{"id": tokens[0], "top_probs": top[:count]}]
        entries = []
        for at, token in enumerate(tokens):
            shares = normalised(logits(request["prompt"] + tokens[:at], self.rounding * bool(at)))
            top = [{"id": other, "logprob": math.log(share)} for other, share in shares.items()]
            entries.append({"id": token, "top_logprobs": top[:count]})
        return entries


def main(build):
    standin.main(build, Model)
