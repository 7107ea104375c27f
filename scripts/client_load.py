"""Does our client keep up? python -m scripts.client_load [TOKENS_A_SECOND ...]

A server in another process sends vLLM's real chunks, one token in each, to 256 streams at a set
rate. The client's clock is held against the server's. Run it with nothing else on the machine.
"""

import asyncio
import json
import multiprocessing
import socket
import sys
import time
from statistics import fmean

from tabulate import tabulate

from pytest_specdec.engines.shared.openai_stream import CHAT, WARM_UP, read_stream
from pytest_specdec.engines.shared.transport import Transport
from pytest_specdec.engines.vllm.replies import reply_of
from pytest_specdec.measure.concurrency import as_a_wave
from tests.support.standin_vllm import CAPTURES, captured_events

STREAMS, SECONDS = 256, 6
RATES = (10_000, 100_000)  # the second is meant to be too much
HEAD = b"HTTP/1.1 200 OK\r\nconnection: close\r\ntransfer-encoding: chunked\r\n\r\n"


def chunk(event):
    data = f"data: {json.dumps(event)}\n\n".encode()
    return b"%x\r\n%b\r\n" % (len(data), data)


async def serve(listener, rate):
    """Like a batch, each pass gives every open stream a token."""
    _, sample, *_, ending, totals = captured_events(CAPTURES / "chat.stream")
    token, pass_s = chunk(sample), STREAMS / rate
    length, streams = round(SECONDS / pass_s), {}

    async def accept(reader, writer):
        await reader.readuntil(b"}]}")
        writer.write(HEAD)
        streams[writer] = []

    def finish(writer, times):
        usage = {"completion_tokens": len(times)}
        metrics = {"time_to_first_token_ms": 0, "generation_time_ms": 1000 * (times[-1] - times[0])}
        last = ending | {"choices": [{"finish_reason": "length"}]}
        writer.write(chunk(last) + chunk(totals | {"usage": usage, "metrics": metrics}))
        writer.write(b"0\r\n\r\n")
        writer.close()

    await asyncio.start_server(accept, sock=listener, backlog=STREAMS)
    due = time.perf_counter()
    while True:
        for writer, times in list(streams.items()):
            writer.write(token)
            times.append(time.perf_counter())
            if len(times) == length:
                finish(writer, streams.pop(writer))
        due = max(due + pass_s, time.perf_counter())
        await asyncio.sleep(due - time.perf_counter())


def measure(rate):
    listener = socket.create_server(("127.0.0.1", 0), backlog=STREAMS)
    http = Transport(f"http://127.0.0.1:{listener.getsockname()[1]}")
    forking = multiprocessing.get_context("fork")
    server = forking.Process(target=lambda: asyncio.run(serve(listener, rate)), daemon=True)
    server.start()

    def ask(_):
        stream = read_stream(http.pieces(CHAT, WARM_UP, 60))
        return [reply_of(stream, by_own_clock, str) for by_own_clock in (False, True)]

    began, cpu_s = time.perf_counter(), time.process_time()
    try:
        replies, fell_behind = as_a_wave(ask, range(STREAMS), STREAMS)
    finally:
        server.kill()
    share = (time.process_time() - cpu_s) / (time.perf_counter() - began)
    errors = [ours.predicted_ms / theirs.predicted_ms - 1 for ours, theirs in replies]
    return {
        "asked for": rate,
        "sent": round(sum(theirs.tok_per_s for _, theirs in replies)),
        "by our clock": round(sum(ours.tok_per_s for ours, _ in replies)),
        "mean error": f"{fmean(errors):+.1%}",
        "worst error": f"{max(errors, key=abs):+.1%}",
        "share of a core": f"{share:.0%}",
        "warns": fell_behind,
    }


if __name__ == "__main__":
    rates = list(map(int, sys.argv[1:])) or RATES
    print(tabulate(map(measure, rates), "keys", tablefmt="github"))
