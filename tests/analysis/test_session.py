"""The time saved in a whole session, from known truth."""

import json
import random
import re
from dataclasses import replace

import pytest

from pytest_specdec import load
from pytest_specdec.analysis.session.saving import session_saving
from pytest_specdec.records import Run
from pytest_specdec.records.index import Turn
from tests.support import clocked
from tests.support.clocked import World
from tests.support.lab import DRAFTING, flat
from tests.support.truth import record_of


@pytest.fixture(autouse=True)
def engine(register_engine, monkeypatch):
    register_engine("clocked", clocked.__name__)
    monkeypatch.setattr("pytest_specdec.measure.progress.Progress.advance", lambda *_: None)


@pytest.mark.parametrize("recorded_k", [3, None])
def test_a_session_of_100k_tokens_is_answered_in_one_launch_and_its_budget(lab, recorded_k):
    world = World(recorded_k=recorded_k)
    output = clocked.run(lab, world)
    cell = lab.own()
    low, high = cell["traffic_time_saved_ci"]
    assert cell["traffic_time_saved"] == pytest.approx(world.time_saved(), abs=0.03)
    assert low < world.time_saved() < high
    assert cell["traffic"]["depth_reached"] > 90_000
    assert cell["traffic"]["by_recording"] == bool(recorded_k)
    assert cell["launches"] == 1
    assert world.now < 1.05 * 900
    assert f"Speculation saves {cell['traffic_time_saved']:.0%} of your session's time" in output


def test_a_session_that_fits_is_replayed_whole_and_each_token_is_read_once(lab):
    world = World(turns=12, depth=12_000, load_s=5, noise=0, luck=0)
    clocked.run(lab, world)
    replies = load(lab.out).replies
    own = replies[replies["drafter"].notna()]
    assert list(own["tokens"]) == world.replies
    assert own["prompt_n"].sum() < world.depths[-1] + 2 * world.turns
    assert lab.own()["traffic_time_saved"] == pytest.approx(world.time_saved(), abs=0.005)


@pytest.mark.parametrize("recorded_k", [0, 1, 12])
def test_counts_that_were_recorded_with_another_setting_mislead_no_interval(lab, recorded_k):
    world = World(recorded_k=recorded_k)
    clocked.run(lab, world)
    low, high = lab.own()["traffic_time_saved_ci"]
    assert low < world.time_saved() < high


def with_timings(**counts):
    """An edit of a log. Each count is a function of the recorded ones."""

    def edit(rows):
        for row in rows:
            timings = row["recorded"]["timings"]
            timings |= {name: count(timings) for name, count in counts.items()}
            yield row

    return edit


def test_the_starts_of_replies_do_not_vouch_for_a_recording_of_another_length(lab):
    world = World(seed=2, turns=20, depth=20_000, load_s=10, recorded_k=1)
    clocked.run(lab, world, k=8, budget="150s")
    low, high = lab.own()["traffic_time_saved_ci"] or (-1, 1)
    assert low < world.time_saved(8) < high


def test_a_cache_that_only_the_recorded_server_lost_is_not_charged(lab):
    world = World(turns=12, depth=12_000, load_s=5, recorded_k=3)
    read_again = with_timings(prompt_n=lambda t: t["prompt_n"] + t["cache_n"], cache_n=lambda _: 0)
    clocked.run(lab, world, edit=read_again)
    assert lab.own()["traffic_time_saved"] == pytest.approx(world.time_saved(), abs=0.03)


def test_a_recording_of_one_token_replies_saves_nothing(lab):
    world = World(turns=4, depth=4000, load_s=5, recorded_k=3)
    clocked.run(lab, world, edit=with_timings(predicted_n=lambda _: 1))
    assert lab.own()["traffic_time_saved"] == pytest.approx(1 - world.prefill_cost, abs=0.06)


def test_a_short_budget_skips_no_turn_whose_reply_the_next_one_needs(lab):
    rows = [{"turns": [f"Task {n}. " * 30, "Go on. " * 9, "And more. " * 9]} for n in range(40)]
    clocked.run(lab, World(turns=2, depth=3000, load_s=1), budget="200s", edit=lambda _: rows)
    assert 10 < lab.own()["n"] < 120


def test_nothing_is_said_to_help_while_half_of_the_tokens_lie_beyond_what_ran(lab):
    world = World(seed=2, turns=20, depth=20_000, load_s=10, gives_up_after=300)
    assert "Speculation saves" not in clocked.run(lab, world, budget="150s")


def test_rounds_that_cost_four_times_more_beyond_a_depth_show_at_that_depth(lab):
    world = World(turns=16, depth=6000, dearer_beyond=1500, load_s=5)
    clocked.run(lab, world)
    saved = {point["depth"]: point["time_saved"] for point in lab.own()["by_depth"]}
    assert all(share > 0.1 for depth, share in saved.items() if depth < 1000)
    assert all(share < -0.8 for depth, share in saved.items() if depth > 2200)
    assert min(saved) < 1000 < 2200 < max(saved)


def assert_parts_add_up(cell):
    for parts in (cell["by_depth"], cell["traffic"]["by_domain"].values()):
        assert sum(part["share"] for part in parts) == pytest.approx(1)
        whole = sum(part["share"] * part["time_saved"] for part in parts)
        assert whole == pytest.approx(cell["traffic_time_saved"])
    prefill, traffic = cell["traffic"]["prefill_share"], cell["traffic"]
    whole = prefill * traffic["prefill_time_saved"] + (1 - prefill) * traffic["decode_time_saved"]
    assert whole == pytest.approx(cell["traffic_time_saved"])


def test_a_slower_prefill_is_a_loss_on_the_default_session_and_its_parts_add_up(lab):
    lab.build(with_word={"draft-simple": {"prefill_ms": 3.0}})
    status, output = lab.specdec("check", "--out", lab.out, "--", *DRAFTING, "-c", 32768)
    assert status == 0
    assert "Speculation takes" in output
    assert lab.own()["traffic"]["depth"] > 32_000
    assert lab.own()["by_depth"][-1]["time_saved"] < -0.3
    assert_parts_add_up(lab.own())


def test_a_reply_that_only_one_server_wrote_as_recorded_is_no_saving_in_prefill():
    def run_of(cached):
        first = record_of("a", 0, [0] * 200, 4000.0, prompt_ms=10.0)
        second = replace(first, prompt="b", block="b", cache_n=cached, prompt_n=300 - cached)
        records = [replace(first, text=str(cached)), replace(second, prompt_ms=300.0 - cached)]
        return Run(name="", config=None, records=[replace(r, conversation="a") for r in records])

    turns = [Turn(prompt="a", size=40), Turn(prompt="b", size=1200, shared=840, is_later=True)]
    assert session_saving(turns, run_of(10), run_of(210)).prefill_time_saved == pytest.approx(0)


def test_two_runs_on_one_recording_agree(lab):
    world, found = World(recorded_k=3, luck=0), []
    for _ in range(2):
        clocked.run(lab, world, "--fresh")
        found.append(lab.own()["traffic_time_saved"])
    assert found[0] == pytest.approx(found[1], abs=0.025)


def test_the_depth_at_which_it_stops_paying_is_found(lab):
    world = World(draft_cost_at_100k=1.5)
    output = clocked.run(lab, world)
    paying = [point["depth"] for point in lab.own()["by_depth"] if point["time_saved"] > 0]
    assert world.crossing() / 2.5 < max(paying) < 2 * world.crossing()
    assert re.search(r"pays up to about \d+k tokens", output)


def test_what_a_short_budget_did_not_reach_is_marked(lab):
    output = clocked.run(lab, World(), budget="4m")
    assert lab.own()["traffic"]["extrapolated"]
    assert lab.own()["by_depth"][-1]["extrapolated"]
    assert "so the rest is extrapolated" in output


def test_the_starts_of_replies_give_no_interval_unless_the_rest_was_counted(lab):
    world = World(turns=12, depth=40_000, right=(0.3, 0.7))
    output = clocked.run(lab, world, "--max-tokens", 128)
    assert lab.own()["traffic_time_saved_ci"] is None
    assert "Only the starts of replies were timed" in output
    world.recorded_k = 3
    clocked.run(lab, world, "--max-tokens", 128)
    assert lab.own()["traffic_time_saved"] == pytest.approx(world.time_saved(), abs=0.03)


def test_depth_sets_how_far_it_goes(lab):
    clocked.run(lab, World(turns=20, depth=20_000), "--depth", 6000)
    assert 3000 < lab.own()["traffic"]["depth_reached"] < 8000


def test_a_server_that_loses_with_four_users_is_told_so(lab):
    world = World(turns=6, depth=4000, crowded_cost=0.3)
    output = clocked.run(lab, world, "--users", 4)
    saved = {point["users"]: point["time_saved"] for point in lab.own()["by_users"]}
    assert saved == pytest.approx({n: world.time_saved(users=n) for n in (1, 2, 4)}, abs=0.12)
    assert "pays up to 2 users" in output
    assert "Turn speculation off on a server that often has 4 users at once" in output


@pytest.mark.parametrize(("draft_cost", "right", "own"), [(0.5, 0.7, 8), (0.02, 0.93, 2)])
def test_tune_finds_the_best_length_from_a_few_and_shows_the_users_own(lab, draft_cost, right, own):
    costs = {"draft_cost": draft_cost, "draft_cost_at_100k": draft_cost}
    world = World(turns=12, depth=12_000, load_s=20, right=(right, right), **costs)
    clocked.run(lab, world, command="tune", k=own, budget="10m")
    found = lab.read("tune.json")
    k = int(found["command"].split()[1])
    assert world.whole(k) < 1.03 * min(map(world.whole, range(17)))
    assert world.now < 1.05 * 600
    standings = found["targets"][0]["standings"]
    assert sum(bool(standing["prompts"]) for standing in standings) <= 6
    assert "your setting" in [standing["outcome"] for standing in standings]


def test_a_cache_that_both_servers_lose_is_priced(lab):
    world = World(turns=20, depth=30_000, most_cached=2048)
    clocked.run(lab, world)
    assert lab.own()["traffic_time_saved"] == pytest.approx(world.time_saved(), abs=0.05)


def test_a_prompt_that_grows_inside_one_message_is_priced_as_cached(lab):
    def as_one_message(rows):
        for row, length in zip(rows, world.replies, strict=True):
            text = "".join(message["content"] for message in row["messages"])
            recorded = {"conversation": "a", "recorded": {"reply_tokens": length}}
            yield row | recorded | {"messages": [{"role": "user", "content": text}]}

    world = World(turns=20, depth=30_000)
    clocked.run(lab, world, edit=as_one_message)
    assert lab.own()["traffic_time_saved"] == pytest.approx(world.time_saved(), abs=0.05)


def test_thinking_that_the_history_drops_is_priced(lab):
    def without_thinking(rows):
        rows = list(rows)
        for message in (m for row in rows for m in row["messages"] if m["role"] == "assistant"):
            message["content"] = message["content"][:600]
        world.replies = [3000] * len(rows)
        return rows

    world = World(turns=10, depth=20_000)
    clocked.run(lab, world, edit=without_thinking)
    assert lab.own()["traffic"]["reply_tokens"] > 1000


def test_a_drafter_that_gives_up_in_a_long_request_is_not_said_to_help(lab):
    output = clocked.run(lab, World(turns=12, depth=30_000, gives_up_after=300))
    assert lab.own()["traffic_time_saved_ci"][0] < 0
    assert "Speculation saves" not in output


def test_tune_is_not_misled_by_small_requests_beside_a_deep_conversation(lab):
    titles = [[{"role": "user", "content": f"Title {n}? {n * 7919:x}" * 40}] for n in range(12)]
    small = [{"messages": messages, "recorded": {"reply_tokens": 200}} for messages in titles]
    world = World(turns=20, draft_cost=0.04, draft_cost_at_100k=1.2)
    clocked.run(lab, world, command="tune", k=1, budget="30m", edit=lambda rows: [*small, *rows])
    assert lab.read("tune.json")["command"] == "clocked 1"


def test_tune_prices_the_users_that_were_recorded(lab):
    def four_at_once(rows):
        for at, row in enumerate(rows):
            yield row | {"recorded": {"arrived": at // 4 * 100, "ended": at // 4 * 100 + 90}}

    world = World(turns=20, depth=20_000, crowded_cost=0.3)
    clocked.run(lab, world, command="tune", k=1, budget="30m", edit=four_at_once)
    assert lab.read("tune.json")["command"] in ("clocked 0", "clocked 1")  # one user would take 2
    assert lab.own()["traffic_time_saved"] < 0


def write_conversations(lab, count, turns, reply):
    rows = []
    for number in range(count):
        messages = []
        for turn in range(turns):
            messages = [*messages, {"role": "user", "content": f"Task {number}, step {turn}."}]
            rows.append({"messages": messages, "max_tokens": 4096})
            messages = [*messages, {"role": "assistant", "content": f"{turn}{reply}"}]
    (lab.folder / "prompts.jsonl").write_text("\n".join(map(json.dumps, rows)))


def test_replies_are_priced_at_the_lengths_that_the_history_shows(lab):
    lab.build(round_ms=100, prefill_ms=5, spread=0)
    write_conversations(lab, 1, 6, "x" * 600)
    lab.check("--max-tokens", 32, "--", *DRAFTING)
    cell = lab.own()
    assert cell["traffic"]["reply_tokens"] == pytest.approx(600, rel=0.05)
    assert cell["traffic_time_saved"] < cell["time_saved"] - 0.3


def test_where_nothing_shows_a_length_replies_run_to_their_end(lab):
    lab.build(ends_at=299)
    write_conversations(lab, 6, 1, "")
    lab.specdec("check", "--out", lab.out, "--prompts", "prompts.jsonl", "--", *DRAFTING)
    assert lab.own()["traffic"]["reply_tokens"] == 300


def test_with_no_traffic_it_walks_to_the_commands_context(lab):
    lab.specdec("check", "--out", lab.out, "--max-tokens", 32, "--", *DRAFTING, "-c", 16384)
    assert lab.own()["traffic"]["depth_reached"] == pytest.approx(16_000, rel=0.05)


def test_a_short_budget_is_spread_over_conversations(lab):
    world = World(turns=8, depth=30_000, load_s=5)
    for seed in range(4):
        World(**vars(world) | {"seed": seed}).write_log(lab.folder / f"{seed}.jsonl")
    world.write_log(lab.folder / "0.jsonl")
    logs = [word for seed in range(4) for word in ("--prompts", f"{seed}.jsonl")]
    with clocked.living_in(world):
        output = lab.check(*logs, "--max-tokens", 64, "--budget", "3m", "--", "clocked", 3)[1]
    assert lab.own()["conversations"] == 4, flat(output)
    assert lab.own()["n"] < 32


def test_the_interval_allows_for_the_lengths_of_replies_that_never_ran():
    """Half of the time is prefill, so the lengths decide how much a faster decoding saves."""
    rng, covered = random.Random(1), 0
    for _ in range(200):
        lengths = [int(50 + rng.lognormvariate(5, 0.8)) for _ in range(200)]

        def run_of(token_ms, lengths=lengths):
            records = [
                record_of(f"p{at}", at, [0] * length, token_ms * length, prompt_ms=2500.0)
                for at, length in enumerate(lengths[:12])
            ]
            return Run(name="", config=None, records=records)

        turns = [Turn(prompt=f"p{at}", size=40) for at in range(200)]
        low, high = session_saving(turns, run_of(4), run_of(10)).time_saved_ci
        covered += low < 6 * sum(lengths) / (10 * sum(lengths) + 2500 * 200) < high
    assert covered >= 180
