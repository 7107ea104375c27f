"""A stand-in llama-server with recent flags, known truth and faults. It reports times without
sleeping. Standard library only, so that it starts quickly."""

import json
import os
import random
import re
import sys
import time
from contextlib import suppress
from itertools import chain, pairwise, takewhile
from operator import eq
from pathlib import Path

from tests.support.standin_routes import other_route

END_OF_TEXT, REPLY_STARTS, BYTE_OFFSET = 2, 1, 3
NEAR_TIE, WRONG = 1, 2  # the token so many ids above the best one is that
CAPTURES = Path(__file__).parents[1] / "data" / "82bb48500"
DEFAULTS = {"token_ms": 20.0, "round_ms": 30.0, "prefill_ms": 1.0, "agreement": 0.7, "spread": 0.2}


def help_text(build):
    """The real build's, with the kinds and defaults that a test wants."""
    text = (CAPTURES / "help.txt").read_text("utf-8")
    changes = {
        r"(?<=\n--spec-type )\S+": build.get("kinds", r"\g<0>,draft-novel"),
        r"(--spec-draft-n-max N .*default: )3": rf"\g<1>{build.get('default_k', 3)}",
        r"(draft-p-min P .*default: )0.00": rf"\g<1>{build.get('default_p', 0):.2f}",
    }
    for pattern, new in changes.items():
        text = re.sub(pattern, new, text)
    return text


def captured_start(kind, k):
    """What the real build logs about a kind as it starts, and the k that it then uses."""
    path = CAPTURES / f"{kind.removeprefix('draft-')}.log"
    start = path.read_text().partition("listening on")[0] if path.exists() else ""
    clamped = re.search(r".*clamping to (\d+)\n", start)
    if clamped and k <= int(clamped[1]):
        return start.replace(clamped[0], ""), k
    return start, int(clamped[1]) if clamped else k


def advance(state, token):
    return (state * 1000003 + token + 1) % (2**61 - 1)


def state_of(tokens):
    state = 7
    for token in tokens:
        state = advance(state, token)
    return state


def best_token(state):
    return 36 + state % 89


def play_rounds(seed, length, k, agreement, spread):
    """Drafted and accepted counts. Agreement at a position is the same at every k."""
    rng = random.Random(seed)
    chance = agreement + spread * (2 * rng.random() - 1)
    agrees = [rng.random() < chance for _ in range(length)]
    rounds, position = [], 1
    while position < length:
        size, kept = min(k, length - position - 1), 0
        while kept < size and agrees[position + kept]:
            kept += 1
        rounds.append((size, kept))
        position += kept + 1
    return rounds


def stream_body(tokens, pieces, rounds, final, costs=None):
    """As b9222 and later stream: a chunk for each token, with the running counters."""
    counters, drafted, accepted = [(0, 0, 0.001)], 0, 0
    whole_ms = final["timings"]["predicted_ms"]
    whole_ms = whole_ms if whole_ms and whole_ms > 0 else 0  # a test may make it senseless
    for done, (size, kept) in enumerate(rounds, 1):
        drafted, accepted = drafted + size, accepted + kept
        clock = 0.001 + (sum(costs[:done]) if costs else whole_ms * done / len(rounds))
        counters += [(drafted, accepted, clock)] * (kept + 1)
    lines = [
        f'data: {{"content":{json.dumps(piece)},"tokens":[{token}],"stop":false,"timings":'
        f'{{"predicted_n":{n},"predicted_ms":{clock},'
        f'"draft_n":{drafted},"draft_n_accepted":{accepted}}}}}'
        for n, (token, piece, (drafted, accepted, clock)) in enumerate(
            zip(tokens, pieces, counters, strict=False), 1
        )
    ]
    return "\n\n".join([*lines, f"data: {json.dumps(final | {'tokens': [], 'content': ''})}", ""])


def is_slice(request):
    return request["n_predict"] == 1 or (request["cache_prompt"] and request["n_predict"] < 19)


def text_of(tokens):
    return bytes(t - BYTE_OFFSET for t in tokens if 0 <= t - BYTE_OFFSET < 256).decode(
        errors="replace"
    )


class Model:
    def __init__(self, build, folder, arguments):
        def given(flag, default=None):
            values = (value for word, value in pairwise(arguments) if word == flag)
            return [default, *values][-1]

        self.build, self.folder = build, folder
        told = os.environ.get("LLAMA_ARG_SPEC_TYPE")
        self.kind = given("--spec-type", told or build.get("always_drafts"))
        k = given("--spec-draft-n-max") or given("--spec-ngram-simple-size-m")
        self.k = int(k or build.get("default_k", 3)) if self.kind else 0
        p_min = float(given("--spec-draft-p-min", build.get("default_p", 0)))
        self.slots = int(given("-np", 1))
        self.ctx = int(given("-c", 4096)) // self.slots
        self.ctx -= build.get("drafter_takes_ctx", 0) * bool(self.kind)
        self.temperature, self.file = float(given("--temp", 0)), given("-m")
        self.cached, self.past, self.leaked = [], [], []
        names = [Path(given(flag, "")).name for flag in ("-m", "-md")]
        key = "|".join([*names, str(self.k), f"{p_min:g}", str(self.ctx)])
        self.truth = DEFAULTS | build | build.get("cells", {}).get(key, {})
        for word in arguments:
            self.truth |= build.get("with_word", {}).get(word, {})
        self.truth["agreement"] -= self.truth.get("p_min_costs", 0) * p_min
        self.luck = random.gauss(1, self.truth.get("launch_sd", 0))
        said, self.k = captured_start(self.kind or "", self.k)
        print(re.sub(r"(?<=loading draft model ').*(?=')", lambda _: given("-md", ""), said))
        if "config_file" in build:
            print(f"using config file: {build['config_file']}")

    def faults(self):
        """Read at each request, so that a test can change them without changing the build."""
        path = self.folder / "faults.json"
        return json.loads(path.read_text()) if path.exists() else {}

    def note(self, **facts):
        if self.build.get("journal", True):
            with (self.folder / "journal.jsonl").open("a") as file:
                file.write(json.dumps({"pid": os.getpid(), "time": time.time(), **facts}) + "\n")

    def after_a_fault_of_state(self):
        """Whether this server has seen every one of the stresses that its fault needs."""
        needed = self.truth.get("spoiled_by") if self.kind or self.truth.get("spoils_all") else None
        return bool(needed) and all(any(past.get(key) for past in self.past) for key in needed)

    def generate(self, prompt, count, asked, seed=None):
        so_far = prompt[::-1].index(REPLY_STARTS) if REPLY_STARTS in prompt else 0
        chosen = self.kind and self.truth.get("faulty_prompt", "") in asked
        swaps = self.truth.get("swaps", {}) if chosen else {}
        swaps = swaps if self.kind else self.truth.get("baseline_swaps", {})
        if self.after_a_fault_of_state() and count > 8:
            swaps = {str(so_far + 5): WRONG}
        end = self.truth.get("ends_at", 10**9)
        runs_on = chosen and self.truth.get("runs_on")
        state, tokens = state_of(prompt), []
        for position in range(so_far, so_far + count):
            drawn = seed is not None and random.Random(seed + position).random() < 0.4
            token = best_token(state) + swaps.get(str(position), NEAR_TIE * drawn)
            tokens.append(END_OF_TEXT if position == end else token)
            if position == end and not runs_on:
                return tokens, "eos"
            if self.truth.get("loops_on", "\0") in asked:
                tokens[-1] = 70 + position % 3
            state = advance(state, tokens[-1])
        return tokens, "limit"

    def probabilities(self, prompt, tokens):
        entries, state = [], state_of(prompt)
        for token in tokens:
            best = best_token(state)
            rounding = random.Random(state).gauss(0, 0.05) if len(tokens) > 1 else 0
            logprobs = {best: -0.7, best + NEAR_TIE: -0.8 - abs(rounding), best + WRONG: -3.2}
            top = [{"id": i, "logprob": value} for i, value in logprobs.items()]
            entries.append({"id": token, "top_logprobs": top})
            state = advance(state, token)
        return entries

    def complete(self, request):
        prompt, truth = request["prompt"], self.truth
        if len(prompt) >= self.ctx:
            return 400, {"error": {"type": "exceed_context_size_error", "message": "too long"}}
        asked, started = text_of(prompt), time.time()
        if refusal := self.misbehave(request, asked):
            return refusal
        settings = {"temperature": request.get("temperature", self.temperature), "min_p": 0.2}
        settings["speculative.types"] = truth.get("tells_kinds", self.kind or "none")
        seed = request.get("seed", 0) if settings["temperature"] else None
        tokens, stop = self.generate(prompt, max(1, request["n_predict"]), asked, seed)
        same = takewhile(bool, map(eq, self.cached, prompt[:-1]))
        kept = sum(same) * request["cache_prompt"]
        collapsed = truth.get("collapses") and len(self.past) > 1
        self.cached = prompt + tokens
        self.past.append(request)
        self.leaked.append(b"x" * (truth.get("leaks_mib", 0) * bool(self.kind) << 20))
        if truth.get("sentinel_on", "\0") in asked:
            tokens = tokens[:1]
        k = 0 if truth.get("no_drafts") else self.k
        agreement = -1 if collapsed else truth["agreement"]
        rounds = play_rounds(state_of(prompt), len(tokens), k, agreement, truth["spread"])
        if self.kind and truth.get("plain_pass_between"):
            rounds = [(k, 1), (0, 0)] * (len(tokens) // 3) + [(0, 0)] * 2 if k < 4 else rounds
        fast = truth.get("fast_on", "\0") in asked and self.kind
        each = (
            truth["round_ms"] / (6 if fast else 1) + truth.get("ms_per_k", 0) * k
            if k
            else truth["token_ms"]
        )
        each *= 1 if is_slice(request) or not self.kind else truth.get("long_replies_cost", 1)
        noise = self.luck * random.gauss(1, truth.get("noise_sd", 0))
        timings = {
            "cache_n": kept,
            "prompt_n": len(prompt) - kept,
            "prompt_ms": 10 + truth["prefill_ms"] * (len(prompt) - kept),
            "predicted_n": len(tokens),
            "predicted_ms": len(rounds) * each * noise,
            "draft_n": sum(size for size, _ in rounds),
            "draft_n_accepted": sum(kept for _, kept in rounds),
        }
        answer = {"stop": True, "stop_type": stop, "timings": timings, "tokens": tokens}
        answer |= {"content": text_of(tokens), "generation_settings": settings}
        if request.get("n_probs"):
            answer["completion_probabilities"] = self.probabilities(prompt, tokens)
        if not request.get("stream"):
            return 200, answer
        self.note(
            event="slice" if is_slice(request) else "timed", asked=asked, k=self.k, started=started
        )
        return 200, stream_body(
            tokens, [chr(max(32, t - BYTE_OFFSET)) for t in tokens], rounds, answer
        )

    def misbehave(self, request, asked):
        faults = self.faults()
        if request.get("n_probs") and faults.get("no_probabilities"):
            return 500, {"error": {"message": "no probabilities"}}
        fault = faults.get("cell" if self.kind else "baseline", {})
        if not (request.get("stream") or fault.get("chat")):
            return None
        time.sleep(faults.get("sleep", 0))
        if not fault or fault["on"] not in asked:
            return None
        if fault.get("once"):
            (self.folder / "faults.json").unlink()
        if fault["do"] == "crash":
            print("GGML_ASSERT(drafts are sane) failed", flush=True)
            os._exit(134)
        if fault["do"] == "send":
            return 200, fault["body"]
        if fault["do"] == "ping":
            return 200, (time.sleep(0.1) or ":\n\n" for _ in range(36_000))
        if fault["do"] == "hang":
            time.sleep(3600)
        return 500, {"error": {"message": "it went wrong"}}

    def chat(self, request):
        self.note(event="chat", request=request, k=self.k)
        text = self.answer("/apply-template", request)[1]["prompt"]
        ids = self.answer("/tokenize", {"content": text})[1]["tokens"]
        own = {"prompt": ids, "n_predict": request["max_tokens"]}
        status, answer = self.complete({"cache_prompt": True} | request | own)
        return status, {"__verbose": answer} if status == 200 else answer

    def properties(self):
        return {
            "model_path": self.build.get("loads", self.file),
            "default_generation_settings": {"n_ctx": self.ctx},
        }

    def answer(self, path, request):
        if path == "/health":
            return 200, {}
        if request is None:
            return 200, self.properties()
        if path == "/v1/chat/completions":
            return self.chat(request)
        if path.startswith("/v1/"):
            return other_route(self, path, request)
        if path == "/apply-template":
            chat = "".join(f"{m['role']}: {m.get('content')}\n" for m in request["messages"])
            tools = "" if self.truth.get("ignores_tools") else request.get("tools", "")
            return 200, {"prompt": f"{tools}{chat}\x01"}
        if path == "/tokenize":
            data = request["content"].encode()
            return 200, {"tokens": [b if b == REPLY_STARTS else b + BYTE_OFFSET for b in data]}
        if path == "/detokenize":
            return 200, {"content": self.truth.get("says", "") + text_of(request["tokens"])}
        return self.complete(request)


def serve(port, answer):
    """By hand, since importing http.server would double the time of each of many launches."""
    from socket import create_server
    from threading import Thread

    def handle(connection):
        with connection, connection.makefile("rb") as stream, suppress(OSError, IndexError):
            head = b"".join(takewhile(bytes.strip, stream))
            length = re.search(rb"(?i)content-length: (\d+)", head)
            request = json.loads(stream.read(int(length[1]))) if length else None
            status, body = answer(head.split()[1].decode(), request)
            start = f"HTTP/1.0 {status} -\r\n"
            if isinstance(body, str | dict | list):
                data = (body if isinstance(body, str) else json.dumps(body)).encode()
                connection.sendall(f"{start}content-length: {len(data)}\r\n\r\n".encode() + data)
                return
            for part in chain([f"{start}\r\n"], body):
                connection.sendall(part.encode())

    listener = create_server(("127.0.0.1", port))
    while True:
        Thread(target=handle, args=(listener.accept()[0],), daemon=True).start()


def main(build, model_class=Model):
    arguments, folder = sys.argv[1:], Path(sys.argv[0]).parent
    sys.stdout.reconfigure(line_buffering=True)
    features = f"system_info: CPU : {build.get('features', 'AVX = 1 | AVX2 = 1 | NEON = 1')} |"
    if os.devnull in arguments:
        sys.exit(features if "-lv" in arguments else "failed to load the model")
    model = model_class(build, folder, arguments)
    environment = [name for name in os.environ if name.startswith("LLAMA_")]
    environment = [name for name in environment if not os.environ[name].endswith("/latch")]
    cpus = sorted(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else []
    model.note(event="start", arguments=arguments, environment=environment, cpus=cpus)
    if build.get("wont_start_with", "\0") in " ".join(arguments):
        sys.exit(build.get("last_words", "error loading model: tensor 'blk.0' is missing"))
    port = int(arguments[arguments.index("--port") + 1])
    return serve(port, model.answer)
