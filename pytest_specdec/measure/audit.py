"""Hold a speculative reply against the baseline's, asking the baseline about each difference."""

from collections.abc import Sequence

from pytest_specdec.errors import RequestError
from pytest_specdec.records import Audit, Calibration, Divergence, DivergenceKind, Record
from pytest_specdec.server.client import Client, logprobs_of

MAX_DIVERGENCES = 16  # followed in one reply
_RESYNC_TOKENS = 12  # what comes after the next divergence is wasted, so ask for little
_TOP_COUNTS = (20, 2000)
_CALIBRATION_TOKENS = 16
_CONTEXT_TOKENS = 24


def _shared(ours: Sequence[int], theirs: Sequence[int]) -> int:
    pairs = zip(ours, theirs, strict=False)
    return next((i for i, (a, b) in enumerate(pairs) if a != b), min(len(ours), len(theirs)))


def audit_without_server(record: Record, base: Record) -> Audit | None:
    """For a reply that agrees as far as both go. None for the rest."""
    reply, agreed = record.tokens, _shared(record.tokens, base.tokens)
    audit = Audit(prompt=record.prompt, block=record.block, checked=agreed, total=len(reply))
    if record.lost_ids or base.lost_ids or not (reply and base.tokens):
        audit.checked, audit.error = 0, "the server didn't give every token id"
        return audit
    stop = base.stop if agreed == len(base.tokens) else None
    if agreed == len(reply) and (record.stop != "eos" or stop):
        return audit
    return audit if stop and stop != "eos" else None


class Auditor:
    """Follows one reply along the baseline. Raises RequestError if the baseline won't say."""

    def __init__(self, client: Client, prompt: list[int], record: Record, base: Record) -> None:
        self._client, self._prompt, self._record = client, prompt, record
        self._reply = record.tokens
        self._base = base

    def audit(self, resync: bool) -> Audit:
        record, reply = self._record, self._reply
        audit = Audit(prompt=record.prompt, block=record.block, checked=0, total=len(reply))
        at, expected, ended = 0, self._base.tokens, self._base.stop == "eos"
        while expected:
            agreed = _shared(reply[at:], expected)
            at += agreed
            if at == len(reply):
                if record.stop == "eos" and not audit.divergences and agreed < len(expected):
                    audit.divergences.append(self._shown(at, "early-end", expected[agreed]))
                break
            if agreed < len(expected):
                audit.divergences.append(self._weighed(at, expected[agreed]))
                at += 1
                if at == len(reply) or not resync or len(audit.divergences) >= MAX_DIVERGENCES:
                    break
            elif ended:
                audit.divergences.append(self._shown(at, "past-end", None))
                break
            expected, ended = self._continuation(at)
        audit.checked = at
        audit.prefix = self._repeat_ids(audit.divergences)
        return audit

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
            answer = self._client.complete(prefix, count, cache_prompt=True)
        except RequestError:  # it can't start inside a character, but it can be probed there
            top = self._client.top_logprobs(prefix, _TOP_COUNTS[0])
            return [max(top, key=top.__getitem__)], False
        return answer["tokens"], answer.get("stop_type") == "eos"

    def _weighed(self, at: int, expected: int) -> Divergence:
        actual = self._reply[at]
        for count in _TOP_COUNTS:
            top = self._client.top_logprobs(self._prompt + self._reply[:at], count)
            if actual in top:
                break
        # A token outside the list is at least as bad as the list's last.
        margin = max(top.values()) - top.get(actual, min(top.values()))
        return self._shown(at, "token", expected, round(margin, 4))

    def _shown(
        self, at: int, kind: DivergenceKind, expected: int | None, margin: float | None = None
    ) -> Divergence:
        reply, text = self._reply, self._client.detokenize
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


def calibrate(client: Client, name: str, prompt: list[int]) -> Calibration:
    """Decode a little, prefill the same text, and see how far the top two's margin moved."""
    before = client.untimed_tokens
    answer = client.complete(prompt, _CALIBRATION_TOKENS, n_probs=2, ignore_eos=True)
    tokens, decoded = answer["tokens"], {}
    remaining = list(answer.get("completion_probabilities", []))
    for position, token in enumerate(tokens):
        # Half a character has no entry.
        if remaining and remaining[0].get("id") == token and remaining[0].get("top_logprobs"):
            decoded[position] = logprobs_of(remaining.pop(0))
    shifts: list[float] = []
    # Backwards, so that one prefill's cache serves every probe.
    for index, position in enumerate(sorted(decoded.keys() - {0}, reverse=True)):
        top = client.top_logprobs(prompt + tokens[:position], _TOP_COUNTS[0], reuse_cache=index > 0)
        best = list(decoded[position].items())[:2]
        if len(best) == 2 and all(token in top for token, _ in best):
            (first, first_logprob), (second, second_logprob) = best
            shift = first_logprob - second_logprob - (top[first] - top[second])
            shifts.append(round(abs(shift), 4))
    return Calibration(name, shifts, client.untimed_tokens - before)
