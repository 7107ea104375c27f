"""Streams as real builds sent them: (token, text, predicted_n, draft_n, draft_n_accepted)."""

import json
import re

import pytest
from hypothesis import given
from hypothesis import strategies as st

from pytest_specdec.analysis.speed.replay import replay
from pytest_specdec.engines.llamacpp.replies import read_stream
from pytest_specdec.errors import RequestError
from tests.support.standin import CAPTURES, play_rounds, stream_body


def body(chunks, stop, final_n=None):
    events = [
        {
            "tokens": [token],
            "content": text,
            "timings": {"predicted_n": n, "draft_n": d, "draft_n_accepted": a},
        }
        for token, text, n, d, a in chunks
    ]
    timings = events[-1]["timings"] | {"prompt_n": 9, "prompt_ms": 5, "predicted_ms": 100}
    timings["predicted_n"] = final_n or timings["predicted_n"]
    events.append({"tokens": [], "stop": True, "stop_type": stop, "timings": timings})
    return "".join(f"data: {json.dumps(event)}\n\n" for event in events).encode()


NEW_END = [(1, "a", 1, 0, 0), (5, "b", 2, 3, 1), (6, "c", 3, 3, 1), (2, "", 4, 6, 4)]
OLD_END = [(1, "a", 1, 0, 0), (5, "b", 3, 3, 1), (6, "c", 3, 3, 1), (2, "", 7, 6, 4)]


@pytest.mark.parametrize("chunks", [NEW_END, OLD_END])
def test_builds_agree_when_the_text_ends_inside_a_draft(chunks):
    reply = read_stream(body(chunks, "eos"), 3)
    assert reply.token_count == 4
    assert reply.rounds == 2
    assert reply.accepted == [1, 3]
    assert not reply.lost_ids
    assert reply.tok_per_s == 30


def test_an_old_build_that_stops_short_at_the_limit_lost_nothing():
    reply = read_stream(body([(1, "é", 1, 0, 0), (5, "b", 4, 2, 2)], "limit"), 3)
    assert reply.token_count == 4
    assert not reply.lost_ids


@pytest.mark.parametrize("ending", [(2, "", 4, 9, 3), (2, "", 7, 9, 3)])
def test_a_held_back_character_hides_an_id_and_a_round(ending):
    reply = read_stream(body([(1, "a", 1, 0, 0), (218, " 😀", 3, 6, 0), ending], "eos"), 3)
    assert reply.drafted == [3, 3, 3]
    assert reply.accepted == [0, 0, 3]
    assert reply.lost_ids


def test_plain_passes_between_drafts_are_rounds():
    chunks = [
        (1, "a", 1, 0, 0),
        (4, "b", 2, 0, 0),
        (5, "c", 4, 3, 1),
        (6, "d", 4, 3, 1),
        (7, "e", 5, 3, 1),
    ]
    assert read_stream(body(chunks, "limit"), 3).drafted == [0, 3, 0]


@pytest.mark.parametrize(
    "data", [b'data: {"error": {"code": 500, "message": "no"}}', b'data: {"tokens": [1]}']
)
def test_a_stream_that_fails_or_breaks_off_is_an_error(data):
    with pytest.raises(RequestError):
        read_stream(data, 3)


def played(seed, length, k):
    rounds = play_rounds(seed, length, k, 0.5, 0.2)
    counts = {"draft_n": sum(d for d, _ in rounds), "draft_n_accepted": sum(a for _, a in rounds)}
    timings = {"prompt_n": 1, "prompt_ms": 1, "predicted_n": length, "predicted_ms": 1} | counts
    text = stream_body([9] * length, ["x"] * length, rounds, {"stop": True, "timings": timings})
    return rounds, read_stream(text.encode(), k)


@given(st.integers(0, 999), st.integers(2, 80), st.integers(1, 10))
def test_rounds_come_back_from_the_stream(seed, length, k):
    rounds, reply = played(seed, length, k)
    assert list(zip(reply.drafted, reply.accepted, strict=True)) == rounds
    assert reply.rounds == reply.predicted_n - 1 - reply.draft_n_accepted


@given(st.integers(0, 999), st.integers(1, 8))
def test_replay_is_exact_when_the_long_run_saw_every_position(seed, k):
    rounds, _ = played(seed, 64, k)
    replayed = replay(played(seed, 64, 64)[1], k, unseen=0.5)
    assert (replayed.rounds, replayed.drafted) == (len(rounds), sum(d for d, _ in rounds))


@pytest.mark.parametrize(
    ("kind", "longest"), [("eagle3", 10), ("dflash", 6), ("dspark", 7), ("mtp", 2), ("chain", 2)]
)
def test_a_captured_stream_of_each_kind_adds_up_to_the_servers_own_log(kind, longest):
    reply = read_stream((CAPTURES / f"{kind}.stream").read_bytes(), 10)
    log = (CAPTURES / f"{kind}.log").read_text()
    accepted, drafted = map(int, re.search(r"(\d+) accepted / +(\d+) generated", log).groups())
    assert (sum(reply.accepted), sum(reply.drafted), max(reply.drafted)) == (
        accepted,
        drafted,
        longest,
    )
    assert reply.rounds + accepted + 1 == len(reply.tokens) == 16
