"""vLLM's replies as they were captured, and whole runs on a stand-in that is built from them."""

import random
import shlex

import pytest

from pytest_specdec.engines.shared.openai_stream import read_stream
from pytest_specdec.engines.shared.python_server import likely_cause
from pytest_specdec.engines.vllm import replies, samplers
from pytest_specdec.engines.vllm.arguments import Arguments
from pytest_specdec.engines.vllm.replies import reply_of, with_counts
from tests.support import catalogue, engines
from tests.support.engines import DRAFTING, PLAIN, install, vllm_urls
from tests.support.faulty import FAULTS
from tests.support.lab import is_running
from tests.support.standin_vllm import CAPTURES, SCHEDULE, captured

GREEDY = {"temperature": 0}
TELLING = ["--enable-scale-out", "--enable-per-request-metrics"]


def real_reply(name, rise=None, change=lambda data: data):
    stream = read_stream([(1.0, change((CAPTURES / name).read_bytes()))])
    return with_counts(reply_of(stream, True, lambda ids: "o" * len(ids)), stream, rise, True)


def real_totals():
    return replies.totals_in((CAPTURES / "metrics.txt").read_text())


def renamed(data):
    return data.replace(b"speculative_decoding", b"speculation")


@pytest.mark.parametrize(
    "reading",
    [
        {},
        {"change": lambda data: data.replace(b"per_step_", b"no_")},
        {"change": renamed, "rise": True},
    ],
    ids=["detailed", "summary", "totals"],
)
def test_each_source_gives_the_same_rounds(reading):
    rise = real_totals() if "rise" in reading else None
    reply = real_reply("chat.stream", **reading | {"rise": rise})
    assert reply.drafted == [3, 3, 3]
    assert reply.accepted == [3, 3, 3]
    assert len(reply.tokens) == 12


def test_totals_that_hold_other_traffic_are_not_counted():
    rise = real_totals()
    rise[replies.GENERATED] += 1
    reply = real_reply("chat.stream", rise, renamed)
    assert reply.uncounted
    assert reply.among_others


def test_a_reply_that_ends_at_a_stop_word_has_no_counters_of_its_own():
    reply = real_reply("stop-word.stream")
    assert reply.stop == "word"
    assert reply.uncounted


def test_ids_past_a_stop_word_are_dropped():
    def with_the_whole_round(data):
        data = data.replace(b"[78,78]", b"[78,78,78,78]")
        return data.replace(b'"completion_tokens":3', b'"completion_tokens":5')

    reply = real_reply("stop-word.stream", change=with_the_whole_round)
    assert reply.predicted_n == 5
    assert len(reply.tokens) == 3


def test_real_logprobs_are_read():
    choice = captured("logprobs.json")["choices"][0]
    top = samplers.logprobs_in(choice["logprobs"]["top_logprobs"][0])
    assert max(top, key=top.get) == choice["token_ids"][0]


def test_penalties_count_the_reply_and_not_the_prompt():
    penalties = {"presence_penalty": 1, "frequency_penalty": 0.5, "prompt_length": 1}
    top = samplers.penalised({1: -0.5, 2: -1, 3: -9}, [1, 2, 2], penalties)
    assert top == {1: -0.5, 2: -3, 3: -9}


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        (samplers.NO_PENALTY | {"temperature": 0.7}, "default samplers"),
        (samplers.NEUTRAL | {"repetition_penalty": 1.05}, "repetition_penalty"),
    ],
)
def test_samplers_that_cant_be_followed_are_named(settings, cause):
    assert cause in samplers.sampling_of(settings, 0).unknown


def test_the_first_exception_is_the_cause():
    log = (
        "(EngineCore pid=7) ERROR 12-29 05:16:03 [core.py:9] ValueError: no such layer\n"
        "(APIServer pid=5) RuntimeError: Engine core initialization failed.\n"
    )
    assert likely_cause(log).startswith("ValueError: no such layer | RuntimeError")


@pytest.fixture
def few(lab):
    lab.prompts(4)
    return lab


def test_check_swaps_the_servers_and_ends_their_workers(few):
    install(few, samplers=GREEDY, worker=True)
    status, output = few.check("--depth", 2048, "--", *DRAFTING, "--api-key", "hunter2hunter2")
    cell = few.own()
    assert status == 0
    assert "Speculation saves" in output
    assert cell["lossless"] in ("identical", "near-tie")
    assert 0.4 < cell["alpha_pooled"] < 0.8
    assert cell["by_depth"][-1]["depth"] > 1500
    assert "hunter2" not in few.everything_stored()
    assert not any(is_running(start["worker"]) for start in few.journal("start", "env/bin"))


def test_an_older_install_starts_without_our_flags_and_is_counted_from_its_totals(few):
    ours = [*TELLING, "--per-request-spec-decode-metrics"]
    install(few, samplers=GREEDY, lacks=ours)
    assert few.check("--", *DRAFTING)[0] == 0
    assert 0.4 < few.own()["alpha_pooled"] < 0.8
    assert "client-clock" in few.kinds()


def test_a_server_that_doesnt_start_gives_its_cause(few):
    install(few, last_words="ValueError: No available memory for the cache blocks.")
    status, output = few.check("--", *DRAFTING)
    assert status == 4
    assert "It ran out of memory. Lower its context" in output


@pytest.mark.parametrize(
    ("truth", "kinds"), [({"others_write": 5}, ["other-traffic"]), ({"spec_prefix": "new_"}, [])]
)
def test_totals_that_arent_ours_cost_the_acceptance_alone(few, truth, kinds):
    install(few, samplers=GREEDY, **truth)
    with vllm_urls(*TELLING) as urls:
        status, output = few.check(*urls)
    assert status == 0
    assert few.kinds() == kinds
    assert few.own()["alpha_pooled"] is None
    assert few.own()["time_saved"] > 0
    assert "Not every request's drafts could be counted" in output


def test_a_running_baseline_that_drafts_is_refused(few):
    install(few, samplers=GREEDY)
    with vllm_urls(*TELLING) as (_, url, _, baseline):
        assert "the baseline drafts" in few.check("--url", baseline, "--baseline-url", url)[1]


@pytest.mark.slow
def test_tune_finds_a_drafter_and_its_k_by_users(few):
    install(few, samplers=GREEDY, ridge=4, rounding=0)
    words = ["--users", 4, "--k", 3, "-k", "ngram", "--max-tokens", 32, "--", *PLAIN]
    status, output = few.check(*words, command="tune")
    schedule = few.read("tune.json")["targets"][0]["schedule"]
    ranges = Arguments.of(shlex.split(schedule["command"])).speculation[SCHEDULE]
    assert status == 0
    assert ranges[0][2] > 0
    assert ranges[-1][1:] == [4, 0]
    assert "let k follow their number" in output


def test_versus_compares_two_commands(few):
    install(few, samplers=GREEDY, rounding=0)
    assert few.check("--", *PLAIN, "--", *DRAFTING, command="versus")[0] == 0
    assert few.read("versus.json")["time_saved"] > 0.3


def test_the_gate_holds_an_install_that_changes_the_output(few):
    install(few, samplers=GREEDY, fault="a wrong token")
    install(few, "old", samplers=GREEDY)
    words = ["--against", "old", "--max-tokens", 12, "--budget", "2s", "--", *DRAFTING]
    status, output = few.check(*words, command="gate")
    assert status == 1
    assert "the output changed" in output


def test_a_suites_cells_run(few):
    install(few)
    (few.folder / "specdec.toml").write_text(
        'name = "s"\nengine = "vllm"\nserver = "env"\n[prompts]\nsets = "prompts.jsonl"\n'
        '[decoding]\nmax_tokens = 32\n[[target]]\nname = "t"\nmodel = "model"\n'
        '[[target.drafter]]\nname = "mtp"\nkind = "mtp"\nk = [1, 3]\n'
    )
    cells = few.run()
    assert cells["t-mtp-k1"]["tokens_per_round"] < cells["t-mtp-k3"]["tokens_per_round"]
    assert cells["t-mtp-k3"]["lossless"] in ("identical", "near-tie")


@pytest.mark.parametrize("sampled", [False, True])
def test_a_drafter_that_ignores_the_grammar_doesnt_pass(lab, sampled):
    path = catalogue.Path(
        "vllm-check", "chat", sampled, tools=True, cached=True, servers="together"
    )
    assert engines.run(lab, "no grammar", path) != catalogue.FALSE_PASS


def sample():
    """For each engine, a sound server that samples, and a fault of the output."""
    rng = random.Random(22)
    for command in ("vllm-check", "openai-url"):
        cases = [
            case for case in engines.cases() if case[1].command == command and not case[1].tools
        ]
        sound = [case for case in cases if case[0] == "none" and case[1].sampled]
        faulty = [case for case in cases if FAULTS[case[0]].kind != "sound" and not case[1].sampled]
        for fault, path in (rng.choice(sound), rng.choice(faulty)):
            yield pytest.param(fault, path, id=f"{fault}-{path}")


@pytest.mark.parametrize(("fault", "path"), list(sample()))
def test_no_fault_passes_and_no_sound_server_fails(lab, fault, path):
    assert engines.run(lab, fault, path) not in (catalogue.FALSE_PASS, catalogue.FALSE_ALARM)


def test_tools_stay_in_the_prompt_of_a_server_that_picks_none(few):
    install(few, samplers=GREEDY, refuses_tools=True)
    few.prompts(2, {"prompt": "a", "tools": [{"type": "function", "function": {"name": "f"}}]})
    assert few.check("--", *DRAFTING)[0] == 0
    assert few.own()["n"] == 3
    assert "llama" not in few.printed
    assert "--chat-template-file" not in few.printed


def test_requests_for_an_adapter_never_go_to_its_base_model(few):
    install(few, samplers=GREEDY, adapters=[{"id": "sql", "parent": "model"}])
    few.prompts(0, {"model": "sql", "messages": [{"role": "user", "content": "a"}]})
    status, output = few.check("--", *DRAFTING)
    assert status == 4
    assert "the adapter sql" in output
    before = len(few.journal("asked", "env/bin"))
    assert few.check("--model", "sql", "--", *DRAFTING)[0] == 0
    assert {own["model"] for own in few.journal("asked", "env/bin")[before:]} == {"sql"}
