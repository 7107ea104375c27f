"""What ngram-simple would draft, worked out from the tokens alone."""


def ngram_replay(
    kind: str, lookup: int, k: int, prompt: list[int], reply: list[int], limit: int
) -> tuple[list[int], list[int]] | None:
    """It finds the latest earlier place of the last `lookup` tokens, and proposes what followed."""
    if kind != "ngram-simple":
        return None
    tokens, latest, indexed = prompt + reply, dict[tuple[int, ...], int](), 1
    drafted, accepted, last = [], [], len(prompt)  # `last` is the token that was just sampled
    while last < len(tokens) - 1:
        for start in range(indexed, last - lookup):
            latest[tuple(tokens[start : start + lookup])] = start + lookup
        indexed = max(indexed, last - lookup)
        source = latest.get(tuple(tokens[last - lookup + 1 : last + 1]), last)
        draft = tokens[source : min(source + k, last)]
        if len(draft) < lookup or last <= lookup + k + 1:
            draft = []
        draft = draft[: limit - (last - len(prompt)) - 2]
        wrong = (
            at
            for at, pair in enumerate(zip(draft, tokens[last + 1 :], strict=False))
            if pair[0] != pair[1]
        )
        kept = next(wrong, min(len(draft), len(tokens) - last - 1))
        drafted.append(len(draft))
        accepted.append(kept)
        last += kept + 1
    return drafted, accepted
