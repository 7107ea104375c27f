"""A llama-server that is a real one behind a proxy, which adds a known fault to drafting cells."""

import os
import subprocess
import sys

import httpx

from pytest_specdec.engines.llamacpp.replies import read_stream
from pytest_specdec.machine.process import free_port
from tests.support.standin import serve, stream_body


def with_fault(body, fault, owed):
    reply = read_stream(body, None)
    rounds = list(zip(reply.drafted, reply.accepted, strict=True))
    before = len(rounds)
    if reply.lost_ids or not before:
        return body.decode()
    # Replies are short, so the fraction of a round that is owed carries over to the next.
    owed[0] += before / fault.get("tokens_per_round", 1) - before
    while owed[0] >= 0.5 and any(kept for _, kept in rounds):
        index = max(range(len(rounds)), key=lambda i: rounds[i][1])
        size, kept = rounds[index]
        rounds[index : index + 1] = [(size, 0), (size, kept - 1)]
        owed[0] -= 1
    tokens = list(reply.tokens)
    if len(tokens) > fault.get("wrong_token_at", 10**9):
        tokens[fault["wrong_token_at"]] = 40000
        if fault.get("once"):
            del fault["wrong_token_at"]
    timings = {
        "prompt_n": reply.prompt_n,
        "prompt_ms": reply.prompt_ms,
        "predicted_n": reply.predicted_n,
        "predicted_ms": reply.predicted_ms * len(rounds) / before,
        "draft_n": sum(size for size, _ in rounds),
        "draft_n_accepted": sum(kept for _, kept in rounds),
    }
    final = {"stop": True, "stop_type": reply.stop, "timings": timings}
    return stream_body(tokens, [reply.text] + [""] * len(tokens), rounds, final)


def main(fault):
    arguments = sys.argv[1:]
    if "--port" not in arguments or os.devnull in arguments:
        sys.exit(subprocess.run([fault["real"], *arguments]).returncode)
    at = arguments.index("--port") + 1
    port, arguments[at] = int(arguments[at]), str(free_port())
    subprocess.Popen([fault["real"], *arguments])  # it dies with our process group
    headers = {"Connection": "close"}
    real = httpx.Client(
        base_url=f"http://127.0.0.1:{arguments[at]}", timeout=300, headers=headers, trust_env=False
    )
    owed = [0.0]

    def answer(path, request):
        try:
            response = real.post(path, json=request) if request else real.get(path)
        except httpx.ConnectError:
            return 503, {}
        if request and request.get("stream") and "-md" in arguments and response.is_success:
            return 200, with_fault(response.content, fault, owed)
        return response.status_code, response.text

    serve(port, answer)
