"""Hold a speculative reply against the baseline's, asking the baseline about each difference."""

import math
import re
from bisect import bisect_right
from contextlib import suppress
from dataclasses import replace
from functools import cached_property

from pytest_specdec.abilities import GivesLogprobs, TopLogprobs
from pytest_specdec.analysis.output.damage import damaged_part, differing_part, wrong_ending
from pytest_specdec.analysis.output.draws import (
    distance_below,
    distance_to_the_cuts,
    excess_logprob,
)
from pytest_specdec.deadline import countdown
from pytest_specdec.errors import InvalidReplyError, RequestError
from pytest_specdec.records import (
    Audit,
    Calibration,
    Divergence,
    DivergenceKind,
    Draws,
    Record,
    Sampling,
)
from pytest_specdec.records.pairs import shared_length

MAX_DIVERGENCES = 16  # followed in one reply
MOST_FOLLOWED = 512  # tokens, after a reply's first difference
NO_LOGPROBS = "this server gives no log-probabilities to tell a near-tie from a fault"
_SAMPLED = (
    "they are sampled, and text alone can't show whether the draws are fair. "
    "Send requests with a temperature of 0"
)
_UNSEEN_GRAMMAR = "they differ under a grammar that the server can't be asked about. Compare them"
_LONGEST_DRAFT = 16
_RESYNC_TOKENS = 12  # what comes after the next divergence is wasted, so ask for little
_TOP_COUNTS = (20, 2000)
_CALIBRATION_TOKENS = 16
_CONTEXT_TOKENS = 24
_FORBIDDEN = 30.0  # the margin of a token that a grammar doesn't allow, in nats
_NEAR_A_CUT, _PLAINLY_WRONG = 0.3, 2.0  # nats
_THINKING_ENDS = r"</[\w:]*think\w*>|\[/THINK\]|<channel\|>|<\|end\|>|<\|END_THINKING\|>"


def audit_without_server(record: Record, base: Record, k: int = 0) -> Audit | None:
    """For a reply whose tokens agree as far as both go, and end rightly. None for the rest."""
    reply, agreed = record.tokens, shared_length(record.tokens, base.tokens)
    audit = Audit(prompt=record.prompt, block=record.block, checked=agreed, total=len(reply))
    is_text_only = not (reply or base.tokens)
    has_same_count = record.token_count == base.token_count
    if record.text == base.text and (is_text_only or (record.lost_ids and has_same_count)):
        count = len(reply) or record.token_count
        damaged = differing_part(record, base) if has_same_count else None
        return replace(audit, checked=count, total=count, divergences=[damaged] if damaged else [])
    if is_text_only and _overshoots(record, base):
        return replace(audit, checked=base.token_count, total=base.token_count)
    if is_text_only:
        return replace(audit, error=_SAMPLED) if base.is_sampled else None
    if record.lost_ids or base.lost_ids or not (reply and base.tokens):
        return replace(audit, checked=0, error="the server didn't give every token id")
    parted = agreed < min(len(reply), len(base.tokens))
    if parted or wrong_ending(record, base, k):
        return None
    is_alike = (reply, record.stop) == (base.tokens, base.stop)
    if is_alike and (damaged := differing_part(record, base)):
        return replace(audit, divergences=[damaged])
    return replace(audit, draws=Draws(shared=agreed)) if base.is_sampled else audit


def _overshoots(record: Record, base: Record) -> bool:
    """Some servers finish their last round at the token limit."""
    extra = record.token_count - base.token_count
    is_cut = record.stop == base.stop == "limit" and 0 < extra <= _LONGEST_DRAFT
    return is_cut and record.text.startswith(base.text.rstrip("\ufffd"))


class Auditor:
    """Follows one reply along the baseline. Raises RequestError if the baseline won't say."""

    def __init__(
        self, baseline: GivesLogprobs, prompt: list[int], record: Record, base: Record, k: int = 0
    ) -> None:
        self._baseline, self._prompt, self._k = baseline, prompt, k
        self._record, self._base, self._reply = record, base, record.tokens
        self._found: list[Divergence] = []
        self._scores: list[tuple[float, float]] = []
        self._doubt: str | None = None
        self._left = countdown(0)

    @property
    def _has_enough(self) -> bool:
        return len(self._found) >= MAX_DIVERGENCES or self._left() < 0

    def audit(self, seconds: float, either_side: bool = False) -> Audit:
        """After the first difference, it goes on for at most `seconds`.

        With `either_side`, the server that is asked is itself in doubt.
        """
        before, self._left = self._baseline.untimed_tokens, countdown(seconds)
        checked = shared = shared_length(self._reply, self._base.tokens)
        if ending := wrong_ending(self._record, self._base, self._k):
            position, kind = ending
            expected = self._base.tokens[position : position + 1] if position == shared else []
            self._note(position, kind, next(iter(expected), None))
        elif self._reply == self._base.tokens:
            self._found += filter(None, [differing_part(self._record, self._base)])
        elif shared < min(len(self._reply), len(self._base.tokens)):
            unknown = self._doubt = self._base.sampling.unknown if self._base.sampling else None
            checked = self._follow(shared, seconds > 0 and not unknown, either_side)
            if not unknown:
                self._excuse_forced_tokens()
                self._check_as_a_whole()
        return Audit(
            prompt=self._record.prompt,
            block=self._record.block,
            checked=checked,
            total=len(self._record.tokens),
            divergences=self._found,
            error=self._doubt,
            generated=self._baseline.untimed_tokens - before,
            prefix=self._repeat_ids(),
            draws=self._draws(shared),
        )

    def _follow(self, at: int, resync: bool, either_side: bool) -> int:
        """From the first difference. Returns how far the reply was checked."""
        expected, sampling = self._base.tokens[at], self._base.sampling
        self._reply = self._reply[: at + MOST_FOLLOWED]
        if sampling:
            self._weigh_draw(at, expected, sampling, either_side)
            return self._follow_draws(at + 1, sampling) if resync else at + 1
        self._weigh(at, expected, either_side)
        return self._follow_greedily(at + 1, either_side) if resync else at + 1

    def _excuse_forced_tokens(self) -> None:
        """A spent thinking budget forces the end of the thinking, which no probe shows."""
        message, reply = self._base.budget_message, self._record.tokens
        text = "" if message is None else self._baseline.decode(reply)
        if forced := re.search(f"(?:{re.escape(message or '')})?\\s*(?:{_THINKING_ENDS})", text):

            def length(tokens: int) -> int:
                return len(self._baseline.decode(reply[: tokens + 1]))

            first, last = (
                bisect_right(range(len(reply)), at, key=length)
                for at in (forced.start(), forced.end() - 1)
            )
            self._found = [
                replace(own, margin=0, odds=None) if first <= own.position <= last else own
                for own in self._found
            ]

    def _check_as_a_whole(self) -> None:
        """The baseline's reply says nothing of the end or the text of one that has left it."""
        record, sampling = self._record, self._base.sampling
        if any(own.margin is None or own.margin > _PLAINLY_WRONG for own in self._found):
            return
        spelt = self._baseline.decode(record.tokens)
        if not self._has_its_ending(spelt):
            self._reply = record.tokens
            self._note(len(record.tokens), "early-end", None)
        elif damaged := damaged_part(record, self._base, spelt, self._body(spelt)):
            self._found.append(damaged)
        elif sampling and sampling.grammar and self._is_constrained and "\ufffd" not in spelt:
            try:
                self._allowed(len(self._reply) - 1, sampling)
            except InvalidReplyError:
                return  # the build can't say
            except RequestError:
                self._doubt = "the baseline's grammar doesn't take a reply. Compare their texts"

    def _body(self, spelt: str) -> str:
        record = self._record
        body = self._baseline.decode(record.tokens[:-1]) if record.stop == "eos" else spelt
        for word in filter(None, self._base.stop_words):
            body = body.partition(word)[0]
        return body

    def _has_its_ending(self, spelt: str) -> bool:
        record, base = self._record, self._base
        *before, last = record.tokens
        if record.stop == "eos" and (base.stop, base.tokens[-1]) != ("eos", last):
            return self._baseline.may_end_text(self._prompt + before, last)
        return record.stop != "word" or any(word in spelt for word in base.stop_words)

    def _follow_greedily(self, at: int, either_side: bool) -> int:
        while at < len(self._reply) and not self._has_enough:
            expected, ended = self._continuation(at)
            agreed = shared_length(self._reply[at:], expected)
            at += agreed
            if at == len(self._reply) or not expected:
                break
            if agreed < len(expected):
                self._weigh(at, expected[agreed], either_side)
                at += 1
            elif ended:
                self._note(at, "past-end", None)
                break
        return at

    def _continuation(self, at: int) -> tuple[list[int], bool]:
        """What the baseline says after the speculative prefix, and whether it ends there."""
        prefix = self._prompt + self._reply[:at]
        count = min(_RESYNC_TOKENS, len(self._reply) - at)
        try:
            answer = self._baseline.continue_greedily(prefix, count, cached=True)
        except RequestError:  # it can't start inside a character, but it can be probed there
            return [_best(self._baseline.top_logprobs(prefix, _TOP_COUNTS[0]))], False
        return answer.tokens, answer.ended

    def _weigh(self, at: int, expected: int, either_side: bool) -> None:
        doubted = [self._reply[at], expected] if either_side else [self._reply[at]]
        top = self._top(at, self._reply[at])
        margin = max(top.values()) - min(top.get(token, min(top.values())) for token in doubted)
        self._note(at, "token", expected, margin)

    def _weigh_draw(self, at: int, expected: int, sampling: Sampling, either_side: bool) -> None:
        actual = self._reply[at]
        top = self._top(at, actual, expected)
        doubted = [(actual, expected), (expected, actual)] if either_side else [(actual, expected)]
        margin = max(self._first_margin(at, top, sampling, *pair) for pair in doubted)
        worst = min(top.values())
        odds = top.get(expected, worst) - top.get(actual, worst)
        self._note(at, "token", expected, margin, odds if sampling.temperature else None)

    def _first_margin(
        self, at: int, top: TopLogprobs, sampling: Sampling, token: int, other: int
    ) -> float:
        """`other` is what the other server drew there, so a grammar allows it."""
        if not self._is_constrained_at(at):
            return distance_to_the_cuts(top, token, sampling)
        with suppress(RequestError):
            if other in (allowed := self._allowed(at, sampling)):
                return _margin_under_grammar(top, allowed, token, sampling)
        is_forced = distance_to_the_cuts(top, other, sampling) > _NEAR_A_CUT
        if is_forced and top.get(token, -math.inf) > top.get(other, -math.inf) + _NEAR_A_CUT:
            self._doubt = _UNSEEN_GRAMMAR
        return distance_below(top, token, other, sampling)

    def _follow_draws(self, start: int, sampling: Sampling) -> int:
        """The draws are no longer shared, but each must be possible, and all together likely."""
        for at, token in enumerate(self._reply[start:], start):
            top = self._top(at, token)
            margin = distance_to_the_cuts(top, token, sampling)
            if margin and self._is_constrained_at(at):
                margin = self._later_margin(at, top, sampling, margin)
            if margin:
                self._note(at, "token", _best(top), margin)
            elif not self._is_constrained and (score := excess_logprob(top, token, sampling)):
                self._scores.append(score)
            if self._has_enough:
                return at + 1
        return len(self._reply)

    def _later_margin(self, at: int, top: TopLogprobs, sampling: Sampling, free: float) -> float:
        """A token beyond the cuts, by `free`, may be among the few that the grammar left."""
        try:
            allowed = self._allowed(at, sampling)
        except RequestError as error:
            if free > _NEAR_A_CUT:
                self._doubt = str(error)
            return 0
        return _margin_under_grammar(top, allowed, self._reply[at], sampling)

    def _top(self, at: int, *needed: int) -> TopLogprobs:
        sampling = self._base.sampling
        ids, penalties = self._prompt + self._reply[:at], sampling.penalties if sampling else None
        for count in _TOP_COUNTS:
            top = self._baseline.top_logprobs(ids, count, penalties=penalties, including=needed)
            if all(token in top for token in needed):
                break
        return top

    def _allowed(self, at: int, sampling: Sampling) -> TopLogprobs:
        """A trigger inside the model's thinking starts no grammar, so each is tried."""
        error = RequestError("its grammar is no longer known. Measure afresh")
        ids = self._prompt + self._reply[:at]
        for written in self._held_texts(at) if sampling.grammar else ():
            assert sampling.grammar
            try:
                return self._baseline.allowed_logprobs(
                    ids, _TOP_COUNTS[-1], sampling.grammar.rules, written, sampling.penalties
                )
            except RequestError as refusal:
                error = refusal
        raise error

    @cached_property
    def _is_constrained(self) -> bool:
        """Anywhere in the reply."""
        sampling = self._base.sampling
        if not (sampling and sampling.constrained):
            return False
        return not sampling.grammar or bool(self._held_texts(len(self._reply)))

    def _is_constrained_at(self, at: int) -> bool:
        sampling = self._base.sampling
        if not (sampling and self._is_constrained):
            return False
        return not sampling.grammar or bool(self._held_texts(at))

    def _held_texts(self, at: int) -> list[str]:
        assert self._base.sampling and self._base.sampling.grammar
        return self._base.sampling.grammar.texts_held(self._baseline.decode(self._reply[:at]))

    def _draws(self, shared: int) -> Draws | None:
        if not (self._base.sampling and self._base.is_sampled):
            return None
        return Draws(
            shared=shared,
            constrained=self._base.sampling.constrained,
            scored=len(self._scores),
            excess=round(sum(excess for excess, _ in self._scores), 4),
            variance=round(sum(variance for _, variance in self._scores), 4),
        )

    def _repeat_ids(self) -> list[int]:
        if not self._found:
            return []
        worst = max(self._found, key=lambda d: float("inf") if d.margin is None else d.margin)
        return self._prompt + self._reply[: worst.position]

    def _note(
        self,
        at: int,
        kind: DivergenceKind,
        expected: int | None,
        margin: float | None = None,
        odds: float | None = None,
    ) -> None:
        reply, text = self._reply, self._baseline.decode
        divergence = Divergence(
            position=at,
            kind=kind,
            margin=margin and round(margin, 4),
            odds=odds and round(odds, 4),
            expected=expected,
            actual=reply[at] if at < len(reply) else None,
            expected_text="" if expected is None else text([expected]),
            actual_text=text(reply[at : at + 1]),
            before=text(reply[max(0, at - _CONTEXT_TOKENS) : at]),
            after=text(reply[at + 1 : at + 1 + _CONTEXT_TOKENS // 3]),
        )
        self._found.append(divergence)


def _best(top: TopLogprobs) -> int:
    return max(top, key=top.__getitem__)


def _margin_under_grammar(
    top: TopLogprobs, allowed: TopLogprobs, token: int, sampling: Sampling
) -> float:
    """The server draws freely first, and among the allowed tokens if that draw is forbidden."""
    if token not in allowed and len(allowed) < _TOP_COUNTS[-1]:
        return _FORBIDDEN
    return min(distance_to_the_cuts(own, token, sampling) for own in (top, allowed))


def calibrate(
    target: GivesLogprobs,
    name: str,
    prompt: list[int],
    cached: bool = True,
    keeps_prompt: bool = False,
) -> Calibration:
    """Decode a little, prefill the same text, and see how far the top two's margin moved.

    Some builds crash as they roll a hybrid model's cache back, and need `cached` off. With
    `keeps_prompt`, the prompt is in the cache already, and only the decoded text is read again.
    """
    before = target.untimed_tokens
    keeps_prompt &= cached
    answer = target.continue_greedily(prompt, _CALIBRATION_TOKENS, cached=keeps_prompt, top=2)
    tokens, decoded = answer.tokens, answer.top
    if len(decoded) < len(tokens) / 2:  # drafted tokens come without log-probabilities
        decoded = {at: target.top_logprobs(prompt + tokens[:at], 2) for at in range(len(tokens))}
    if keeps_prompt:
        target.top_logprobs(prompt, 2)  # which drops the decoded text from the cache
    shifts: list[float] = []
    # Backwards, so that one prefill's cache serves every probe.
    for index, position in enumerate(sorted(decoded.keys() - {0}, reverse=True)):
        top = target.top_logprobs(
            prompt + tokens[:position],
            _TOP_COUNTS[0],
            cached=keeps_prompt or (cached and index > 0),
        )
        best = list(decoded[position].items())[:2]
        if len(best) == 2 and all(token in top for token, _ in best):
            (first, first_logprob), (second, second_logprob) = best
            shift = first_logprob - second_logprob - (top[first] - top[second])
            shifts.append(round(abs(shift), 4))
    return Calibration(name, shifts, target.untimed_tokens - before)
