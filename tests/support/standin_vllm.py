"""A stand-in vLLM. It fills real replies in with what `faulty.py` writes, on a virtual clock."""

import json
import math
import re
import subprocess
import sys
import time
from collections import Counter
from functools import cache
from itertools import accumulate, pairwise
from pathlib import Path
from threading import Lock

from tests.support import faulty, standin
from tests.support.standin import text_of

CAPTURES = Path(__file__).parents[1] / "data" / "vllm-0.36.0"
STEP_METRICS, SCHEDULE = (
    "--per-request-spec-decode-metrics",
    "num_speculative_tokens_per_batch_size",
)
SAMPLERS = {"temperature": 1.0, "top_k": 0, "top_p": 1.0, "min_p": 0.0}
CTX, MOST_LOGPROBS, GATHERING_S = 4096, 20, 0.08


def captured(name):
    return json.loads((CAPTURES / name).read_text())


@cache
def captured_events(path):
    return [json.loads(line[6:]) for line in path.read_text().splitlines() if line[:7] == "data: {"]


def as_stream(events):
    return "".join(f"data: {json.dumps(event)}\n\n" for event in events) + "data: [DONE]\n\n"


def speculation_in(arguments):
    config = {}
    for flag, value in pairwise(arguments):
        if flag in ("-sc", "--speculative-config"):
            config = json.loads(value)
        elif flag.startswith("-sc."):
            config[flag[4:]] = int(value) if value.isdigit() else value
    return config


def refusal(message):
    return 400, {"error": {"message": message, "type": "BadRequestError", "code": 400}}


def tokens_of(request):
    text = request.get("prompt")
    if text is None:
        text = "".join(f"{m['role']}: {m.get('content')}\n" for m in request["messages"]) + "\x01"
    if isinstance(text, list):
        return text
    return [b if b == standin.REPLY_STARTS else b + standin.BYTE_OFFSET for b in text.encode()]


def settings_of(request, defaults):
    """In the words of `faulty.py`."""
    return {key: request.get(key, usual) for key, usual in defaults.items()} | {
        "heated_first": True,
        "seed": request.get("seed", time.time_ns()),
        "n_predict": request["max_tokens"],
        "stop": request.get("stop", []),
        "logit_bias": [(int(token), bias) for token, bias in request.get("logit_bias", {}).items()],
        "grammar": faulty.VOWELS if "tools" in request else "",
    }


class Model(faulty.Model):
    def __init__(self, build, folder, arguments):
        self.arguments, self.config = arguments, speculation_in(arguments)
        k = str(self.config.get("num_speculative_tokens", 0))
        drafting = ["--spec-type", self.config.get("method", "own"), "--spec-draft-n-max", k]
        super().__init__(build, folder, drafting if self.config else [])
        self.longest, self.defaults = self.k, SAMPLERS | build.get("samplers", {})
        self.totals, self.arrivals, self.lock, self.salt = Counter(), [], Lock(), None
        self.samples = captured_events(CAPTURES / "chat.stream")

    def answer(self, path, request):
        if request is None:
            return self.look_up(path)
        if path == "/detokenize":
            return 200, {"prompt": text_of(request["tokens"])}
        if (
            request.get("tools")
            and path != "/tokenize"
            and "tool_choice" not in request
            and "refuses_tools" in self.build
        ):
            return refusal('"auto" tool choice requires --enable-auto-tool-choice')
        self.note(event="asked", path=path, model=request.get("model"))
        prompt = tokens_of(request)
        if path == "/tokenize":
            return 200, {"count": len(prompt), "max_model_len": CTX, "tokens": prompt}
        if len(prompt) + request.get("max_tokens", 1) > CTX:
            return refusal(f"This model's maximum context length is {CTX} tokens.")
        if path.endswith("/render"):
            return self.render(prompt, "messages" in request)
        if request.get("temperature", 0) > 2 or request.get("logprobs", 0) > MOST_LOGPROBS:
            return refusal("a value is greater than max allowed")
        users = self.gathered() if request.get("stream") and "ridge" in self.build else 1
        with self.lock:
            return 200, self.generate(prompt, request, users)

    def look_up(self, path):
        known = {
            "/health": lambda: "",
            "/version": lambda: {"version": "0.36.0"},
            "/v1/models": lambda: {
                "data": captured("models.json")["data"] + self.build.get("adapters", [])
            },
            "/metrics": self.metrics,
        }
        return (200, known[path]()) if path in known else (404, {"detail": "Not Found"})

    def render(self, prompt, is_chat):
        if "--enable-scale-out" not in self.arguments:
            return 404, {"detail": "Not Found"}
        rendered = captured("render.json") | {"token_ids": prompt}
        rendered["sampling_params"] |= self.defaults
        return 200, rendered if is_chat else [rendered]

    def metrics(self):
        if "--disable-log-stats" in self.arguments:
            return ""
        self.totals["generation_tokens"] += self.build.get("others_write", 0)
        lines = re.findall(r"(?m)^vllm:(\w+)_total(\{.*\})", (CAPTURES / "metrics.txt").read_text())
        renamed = self.build.get("spec_prefix", "spec_")
        return "".join(
            f"vllm:{name.replace('spec_', renamed)}_total{labels} {self.total(name, labels)}\n"
            for name, labels in lines
            if self.config or not name.startswith("spec_")
        )

    def total(self, name, labels):
        return float(self.totals[name + "".join(re.findall(r'position="(\d+)"', labels))])

    def gathered(self):
        """How many requests came at once. Only this waits in real time."""
        with self.lock:
            if self.arrivals and time.monotonic() - self.arrivals[-1] > GATHERING_S:
                self.arrivals = []
            arrivals = self.arrivals
            arrivals.append(time.monotonic())
        while (left := arrivals[-1] + GATHERING_S - time.monotonic()) > 0:
            time.sleep(left)
        return len(arrivals)

    def generate(self, prompt, request, users):
        ranges = self.config.get(SCHEDULE) or [(1, 1, self.longest)]
        self.k = [k for first, _, k in ranges if first <= users][-1]
        settings = settings_of(request, self.defaults)
        settings["seed"] += 10**6 * bool(self.config)  # rejection sampling draws other numbers
        tokens, rounds, stop, _ = self.write(prompt, self.fault.settings(settings))
        text = self.fault.text(
            text_of(tokens[: -len(request["stop"][0])] if stop == "word" else tokens)
        )
        is_cached, self.salt = request.get("cache_salt") == self.salt, request.get("cache_salt")
        timings = self.timings({"prompt": prompt, "cache_prompt": is_cached}, tokens, rounds)[1]
        self.count(tokens, rounds, timings["cache_n"])
        self.totals["generation_tokens"] += stop == "word" and bool(self.config)  # a cut round's
        if "ridge" in self.build:  # tokens in a pass, beyond which each takes its own time
            timings["predicted_ms"] *= max(1, users * (self.k + 1) / self.build["ridge"])
        if self.fault.waits:
            time.sleep((timings["prompt_ms"] + timings["predicted_ms"]) / 500)
        ending = {
            "finish_reason": "length" if stop == "limit" else "stop",
            "stop_reason": request["stop"][0] if stop == "word" else None,
        }
        totals = self.totals_event(timings, None if stop == "word" else rounds)
        if request.get("stream"):
            return as_stream([*self.chunks(prompt, tokens, rounds, text, ending), totals])
        choice = captured("logprobs.json")["choices"][0] | ending | {"token_ids": tokens}
        choice["logprobs"]["top_logprobs"] = self.top_logprobs(prompt, tokens, request)
        return totals | {"choices": [choice]}

    def count(self, tokens, rounds, cached):
        self.totals.update(generation_tokens=len(tokens), prompt_tokens_cached=cached)
        for size, kept in (own for own in rounds if own[0]):
            rise = {"drafts": 1, "draft_tokens": size, "accepted_tokens": kept}
            rise |= {f"accepted_tokens_per_pos{at}": 1 for at in range(kept)}
            self.totals.update({f"spec_decode_num_{name}": n for name, n in rise.items()})

    def chunks(self, prompt, tokens, rounds, text, ending):
        opening, sample = self.samples[:2]
        yield opening | {"prompt_token_ids": prompt}
        starts = [0, *accumulate((kept + 1 for _, kept in rounds), initial=1)][:-1]
        for start, end in pairwise([*starts, None]):
            filled = {"delta": {"content": text[start:end]}, "token_ids": tokens[start:end]}
            yield sample | {"choices": [sample["choices"][0] | filled | ({} if end else ending)]}

    def totals_event(self, timings, rounds):
        sample, metrics = self.samples[-1], {}
        usage = {
            "prompt_tokens": timings["prompt_n"] + timings["cache_n"],
            "completion_tokens": timings["predicted_n"],
        }
        if "--enable-prompt-tokens-details" in self.arguments:
            usage["prompt_tokens_details"] = {"cached_tokens": timings["cache_n"]}
        if "--enable-per-request-metrics" in self.arguments:
            metrics["time_to_first_token_ms"] = timings["prompt_ms"]
            metrics["generation_time_ms"] = timings["predicted_ms"]
        if STEP_METRICS in self.arguments and rounds is not None:
            drafting = [own for own in rounds if own[0]]
            accepted = [kept for _, kept in drafting]
            metrics["speculative_decoding"] = {
                "acceptance_histogram": [accepted.count(n) for n in range(self.longest + 1)],
                "num_draft_tokens": sum(size for size, _ in drafting),
                "num_spec_tokens": self.longest,
                "per_step_accepted": accepted,
                "per_step_drafted": [size for size, _ in drafting],
            }
        return sample | {"usage": usage, "metrics": metrics or None}

    def top_logprobs(self, prompt, tokens, request):
        found = []
        for at in range(len(tokens) if "logprobs" in request else 0):
            shares = faulty.normalised(
                faulty.logits(prompt + tokens[:at], self.rounding * bool(at))
            )
            listed = request.get("logprob_token_ids") or list(shares)[: request["logprobs"]]
            found.append({f"token_id:{token}": math.log(shares[token]) for token in listed})
        return found


def main(build):
    arguments, folder = sys.argv[1:], Path(sys.argv[0]).parent
    if unknown := [word for word in arguments if word in build.get("lacks", ())]:
        sys.exit(f"vllm: error: unrecognized arguments: {' '.join(unknown)}")
    model = Model(build, folder, arguments)
    if STEP_METRICS in arguments and not model.config:
        sys.exit(f"ValueError: {STEP_METRICS} requires speculative decoding to be enabled")
    if "last_words" in build:
        sys.exit(build["last_words"])
    worker = build.get("worker") and subprocess.Popen(["sleep", "600"], start_new_session=True)
    model.note(event="start", arguments=arguments, worker=worker and worker.pid)
    standin.serve(int(arguments[arguments.index("--port") + 1]), model.answer)
