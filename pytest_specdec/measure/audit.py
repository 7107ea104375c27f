"""Hold a speculative reply against the baseline's, asking the baseline about each difference."""

from collections.abc import Sequence
from dataclasses import replace

from pytest_specdec.analysis.draws import distance_to_the_cuts
from pytest_specdec.engine import Endpoint, TopLogprobs
from pytest_specdec.errors import RequestError
from pytest_specdec.records import Audit, Calibration, Divergence, DivergenceKind, Record

MAX_DIVERGENCES = 16  # followed in one reply
_RESYNC_TOKENS = 12  # what comes after the next divergence is wasted, so ask for little
_TOP_COUNTS = (20, 2000)
_CALIBRATION_TOKENS = 16
_CONTEXT_TOKENS = 24
_FOLLOWED_DRAWS = 32  # each costs a request


def _shared(ours: Sequence[int], theirs: Sequence[int]) -> int:
    pairs = zip(ours, theirs, strict=False)
    return next((i for i, (a, b) in enumerate(pairs) if a != b), min(len(ours), len(theirs)))


def audit_without_server(record: Record, base: Record) -> Audit | None:
    """For a reply that agrees as far as both go. None for the rest."""
    reply, agreed = record.tokens, _shared(record.tokens, base.tokens)
    audit = Audit(prompt=record.prompt, block=record.block, checked=agreed, total=len(reply))
    if record.lost_ids and (record.text, record.token_count) == (base.text, base.token_count):
        return replace(audit, checked=len(reply))
    if record.lost_ids or base.lost_ids or not (reply and base.tokens):
        return replace(audit, checked=0, error="the server didn't give every token id")
    stop = base.stop if agreed == len(base.tokens) else None
    if agreed == len(reply) and (record.stop != "eos" or stop):
        return audit
    return audit if stop and stop != "eos" else None


class Auditor:
    """Follows one reply along the baseline. Raises RequestError if the baseline won't say."""

    def __init__(self, baseline: Endpoint, prompt: list[int], record: Record, base: Record) -> None:
        self._baseline, self._prompt, self._record = baseline, prompt, record
        self._reply = record.tokens
        self._base = base

    def audit(self, resync: bool, either_side: bool = False) -> Audit:
        """With `either_side`, the server that is asked is itself in doubt."""
        record, reply, found = self._record, self._reply, list[Divergence]()
        at, expected, ended = 0, self._base.tokens, self._base.stop == "eos"
        before, sampling = self._baseline.untimed_tokens, self._base.sampling
        while expected:
            agreed = _shared(reply[at:], expected)
            at += agreed
            if at == len(reply):
                if record.stop == "eos" and not found and agreed < len(expected):
                    found.append(self._shown(at, "early-end", expected[agreed]))
                break
            if agreed < len(expected):
                found.append(self._weighed(at, expected[agreed], either_side))
                at += 1
                if resync and sampling and not sampling.constrained:
                    at = self._follow_draws(at, found)
                if at == len(reply) or sampling or not resync or len(found) >= MAX_DIVERGENCES:
                    break
            elif ended:
                found.append(self._shown(at, "past-end", None))
                break
            expected, ended = self._continuation(at)
        return Audit(
            prompt=record.prompt,
            block=record.block,
            checked=at,
            total=len(reply),
            divergences=found,
            generated=self._baseline.untimed_tokens - before,
            prefix=self._repeat_ids(found),
        )

    def _repeat_ids(self, divergences: list[Divergence]) -> list[int]:
        if not divergences:
            return []
        worst = max(divergences, key=lambda d: float("inf") if d.margin is None else d.margin)
        return self._prompt + self._reply[: worst.position]

    def _continuation(self, at: int) -> tuple[list[int], bool]:
        """What the baseline says after the speculative prefix, and whether it ends there."""
        prefix = self._prompt + self._reply[:at]
        count = min(_RESYNC_TOKENS, len(self._reply) - at)
        try:
            answer = self._baseline.continue_greedily(prefix, count, cached=True)
        except RequestError:  # it can't start inside a character, but it can be probed there
            top = self._baseline.top_logprobs(prefix, _TOP_COUNTS[0])
            return [max(top, key=top.__getitem__)], False
        return answer.tokens, answer.ended

    def _top(self, at: int, *needed: int) -> TopLogprobs:
        sampling = self._base.sampling
        ids, penalties = self._prompt + self._reply[:at], sampling.penalties if sampling else None
        for count in _TOP_COUNTS:
            top = self._baseline.top_logprobs(ids, count, penalties=penalties)
            if all(token in top for token in needed):
                break
        return top

    def _follow_draws(self, at: int, found: list[Divergence]) -> int:
        """The draws are no longer shared from here, but each token must still be possible."""
        assert self._base.sampling
        end = min(len(self._reply), at + _FOLLOWED_DRAWS)
        for position in range(at, end):
            top = self._top(position, token := self._reply[position])
            if margin := distance_to_the_cuts(top, token, self._base.sampling):
                best = max(top, key=top.__getitem__)
                found.append(self._shown(position, "token", best, round(margin, 4)))
        return end

    def _weighed(self, at: int, expected: int, either_side: bool) -> Divergence:
        actual, sampling = self._reply[at], self._base.sampling
        top = self._top(at, actual, *[expected] * bool(sampling))
        if sampling:
            odds = top.get(expected, min(top.values())) - top.get(actual, min(top.values()))
            margin = distance_to_the_cuts(top, actual, sampling, expected)
            if either_side:
                margin = max(margin, distance_to_the_cuts(top, expected, sampling, actual))
            shown = self._shown(at, "token", expected, round(margin, 4))
            return replace(shown, odds=round(odds, 4)) if sampling.temperature else shown
        # A token outside the list is at least as bad as the list's last.
        doubted = [actual, expected] if either_side else [actual]
        margin = max(top.values()) - min(top.get(token, min(top.values())) for token in doubted)
        return self._shown(at, "token", expected, round(margin, 4))

    def _shown(
        self, at: int, kind: DivergenceKind, expected: int | None, margin: float | None = None
    ) -> Divergence:
        reply, text = self._reply, self._baseline.decode
        return Divergence(
            position=at,
            kind=kind,
            margin=margin,
            expected=expected,
            actual=reply[at] if at < len(reply) else None,
            expected_text="" if expected is None else text([expected]),
            actual_text=text(reply[at : at + 1]),
            before=text(reply[max(0, at - _CONTEXT_TOKENS) : at]),
            after=text(reply[at + 1 : at + 1 + _CONTEXT_TOKENS // 3]),
        )


def calibrate(target: Endpoint, name: str, prompt: list[int], cached: bool = True) -> Calibration:
    """Decode a little, prefill the same text, and see how far the top two's margin moved.

    Some builds crash as they roll a hybrid model's cache back, and need `cached` off.
    """
    before = target.untimed_tokens
    answer = target.continue_greedily(prompt, _CALIBRATION_TOKENS, top=2)
    tokens, decoded = answer.tokens, answer.top
    shifts: list[float] = []
    # Backwards, so that one prefill's cache serves every probe.
    for index, position in enumerate(sorted(decoded.keys() - {0}, reverse=True)):
        top = target.top_logprobs(
            prompt + tokens[:position], _TOP_COUNTS[0], cached=cached and index > 0
        )
        best = list(decoded[position].items())[:2]
        if len(best) == 2 and all(token in top for token, _ in best):
            (first, first_logprob), (second, second_logprob) = best
            shift = first_logprob - second_logprob - (top[first] - top[second])
            shifts.append(round(abs(shift), 4))
    return Calibration(name, shifts, target.untimed_tokens - before)
