"""The property that splits bad requests from good, and the findings that rest on it."""

import random
from dataclasses import replace

import pytest

from pytest_specdec.analysis.faults.splits import Case, only, splits, telling
from pytest_specdec.analysis.faults.symptoms import (
    cache_lost,
    leak,
    stops_being_accepted,
    stops_drafting,
)
from pytest_specdec.records import Record, Usage

REPLY = Record(
    prompt="p",
    block="",
    launch="",
    prompt_n=100,
    prompt_ms=1,
    predicted_n=128,
    predicted_ms=1,
    token_count=128,
    draft_n=200,
    draft_n_accepted=60,
)
BAD = (1, 4, 6, 9)  # of 12 requests


def requests(count=12, where=BAD, **changes):
    own = [replace(REPLY, prompt=f"p{at}", slot=0) for at in range(count)]
    return [replace(r, **changes) if at in where else r for at, r in enumerate(own)]


def named(records, wrong=BAD):
    return only(telling(splits([Case(r, at in wrong) for at, r in enumerate(records)])))


def messages(findings):
    return " ".join(finding.message for finding in findings)


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"slot": 1}, "in slot 1"),
        ({"prompt_n": 9000}, "beyond a depth of 100 tokens (first at 9,000)"),
        ({"users": 4}, "when requests overlap"),
        ({"stop_words": ["x"]}, "with a stop word"),
        ({"media": True}, "with images"),
        ({"domain": "code"}, "in code requests"),
    ],
)
def test_the_property_of_the_bad_requests_is_named(changes, words):
    assert named(requests(**changes)) == f", only {words}"


def test_an_order_is_named_by_the_last_good_request():
    assert named(requests(), wrong=range(5, 12)) == ", only after p4"


def test_two_properties_that_go_together_are_both_named():
    deep = requests(where=range(5, 12), prompt_n=9000)
    assert named(deep, wrong=range(5, 12)).endswith("(which is also after p4)")


def test_nothing_is_named_where_nothing_splits_them():
    assert named(requests()) == ""


def test_a_drafter_that_stops_beyond_a_depth_fails_the_cell():
    (finding,) = stops_drafting(requests(prompt_n=9000, draft_n=0, draft_n_accepted=0))
    assert finding.fails
    assert "stops drafting, only beyond a depth of 100" in finding.message


@pytest.mark.parametrize("excuse", [{"users": 4}, {"media": True}, {"token_count": 3}])
def test_a_server_may_draft_nothing_under_load_for_images_and_in_short_replies(excuse):
    records = requests(slot=1, draft_n=0, draft_n_accepted=0, **excuse)
    assert list(stops_drafting(records)) == []


def test_a_slot_that_only_overlapping_requests_reach_is_judged_too():
    records = requests(slot=1, users=2, draft_n_accepted=0)
    records[0] = replace(records[0], users=2)
    assert "stops being accepted, only in slot 1" in messages(stops_being_accepted(records))


def test_a_language_that_the_drafter_cannot_guess_is_no_fault():
    records = requests(prompt_n=9000, domain="thai", draft_n_accepted=0)
    assert list(stops_being_accepted(records)) == []


def test_a_poor_drafter_on_texts_of_any_hardness_raises_no_alarm():
    rng = random.Random(19)

    def reply(at):
        length, chance = rng.choice([24, 64, 128]), rng.betavariate(1.5, 4)
        accepted = sum(rng.random() < chance for _ in range(length // 2))
        sizes = {"predicted_n": length, "token_count": length, "prompt_n": 100 * at}
        return replace(REPLY, slot=rng.randrange(4), draft_n_accepted=accepted, **sizes)

    runs = ([reply(at) for at in range(rng.randint(4, 24))] for _ in range(500))
    assert [finding for records in runs for finding in stops_being_accepted(records)] == []


def two_turns(ours=None, earlier=None):
    """The baseline reads 13 tokens of the second turn, and the speculative server 47."""
    first = replace(REPLY, conversation="c", prompt_n=20, tokens=[1] * 14, text="a", stop="word")
    second = replace(first, prompt="turn 2", prompt_n=13, cache_n=34)
    lost = replace(second, prompt_n=47, cache_n=0, **(ours or {}))
    return [(replace(first, **(earlier or {})), first), (lost, second)]


def test_a_turn_that_reads_more_than_the_baseline_has_lost_its_cache():
    (finding,) = cache_lost(two_turns())
    assert "For turn 2 it read 47 tokens, against 13" in finding.message
    assert not finding.fails


@pytest.mark.parametrize(
    "excuse",
    [
        {"earlier": {"tokens": [2] * 14, "text": "another reply than the turn quotes"}},
        {"earlier": {"conversation": "another"}},
        {"earlier": {"launch": "another"}},
        {"ours": {"users": 2}},
    ],
)
def test_a_cache_that_may_differ_for_another_reason_is_not_lost(excuse):
    assert list(cache_lost(two_turns(**excuse))) == []


@pytest.mark.parametrize(
    ("ours", "theirs", "count"),
    [
        (range(100, 140, 4), [100] * 10, 1),
        (range(100, 140, 4), range(100, 140, 4), 0),
        ([100, 120, 130, 135, *[136] * 6], [100] * 10, 0),
        (range(100, 116, 4), [100] * 4, 0),
    ],
    ids=["a leak", "on both", "buffers that fill", "too few steps to tell"],
)
def test_only_steady_growth_beyond_the_baselines_is_a_leak(ours, theirs, count):
    sides = [[replace(REPLY, usage=Usage(ram_mib=mib)) for mib in own] for own in (ours, theirs)]
    assert bool(leak(list(zip(*sides, strict=True)))) == count
