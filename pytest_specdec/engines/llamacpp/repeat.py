"""Shell scripts that show a fault again, with nothing but llama-server and curl."""

from __future__ import annotations

import json
import re
import shlex
from collections.abc import Sequence
from dataclasses import replace
from pathlib import PurePath
from typing import TYPE_CHECKING, Any

from pytest_specdec.engines.llamacpp import replies
from pytest_specdec.engines.llamacpp.arguments import Arguments
from pytest_specdec.engines.llamacpp.samplers import COIN, GREEDY
from pytest_specdec.masking import API_KEY, HIDDEN, masked, matters
from pytest_specdec.shell import command_line, printable

if TYPE_CHECKING:
    from pytest_specdec.engine import Request
    from pytest_specdec.records import RunConfig

_LAUNCHED = """\
command -v curl >/dev/null || {{ echo "Install curl first." >&2; exit 1; }}
port=${{PORT:-18080}}
url=http://127.0.0.1:$port$LLAMA_ARG_API_PREFIX
log=$(mktemp)
export LLAMA_API_KEY="${{LLAMA_API_KEY:-$(od -An -N12 -tx1 /dev/urandom | tr -d ' ')}}"
stray=$(env | sed -n '/^LLAMA_ARG_API_PREFIX=/d; s/^\\(LLAMA_ARG_[A-Z0-9_]*\\)=.*/-u \\1/p')
{notes}health() {{ send -m 5 -o /dev/null -w '%{{http_code}}' "$url/health" 2>/dev/null; }}
fail() {{ tail -n 20 "$log"; echo "$1"; exit 1; }} >&2
end() {{ set -- $1 $(pgrep -P $1); kill $1; shift; for child; do end $child; done; }}
stop() {{
  [ -n "$server" ] || return
  end $server; wait $server; server=
  deadline=$(($(date +%s) + 30))  # a wrapper may end before its server does
  while [ "$(health)" != 000 ] && [ "$(date +%s)" -lt $deadline ]; do sleep 0.1; done
}} 2>/dev/null
start() {{
  [ "$(health)" = 000 ] || fail "Port $port is in use. Set PORT to a free one."
  echo "Starting the server. Its log is $log" >&2
  ({server}) >"$log" 2>&1 &
  server=$! deadline=$(($(date +%s) + 600))
  until status=$(health); [ "$status" = 200 ]; do
    case $status in 4*) fail "The server answers $status. Set LLAMA_API_KEY if it has a key.";; esac
    kill -0 $server 2>/dev/null || fail "The server stopped before it was ready."
    [ "$(date +%s)" -lt $deadline ] || fail "The server wasn't ready after 10 minutes."
    sleep 0.1
  done
}}
server=
trap stop EXIT
trap 'exit 130' INT TERM
"""
_RUNNING = """\
url=${URL:?Set it to the address of the server.}
start() { :; }
"""
_ASK = """\
send() { curl -sSN --noproxy 127.0.0.1 -H "Authorization: Bearer ${LLAMA_API_KEY%%,*}" "$@"; }
ask() { send -m 600 "$url${2:-/completion}" -d "$1"; echo; }
"""
_TWICE = """\
# It prints the last request's reply twice: from a fresh server, and after the other requests.
start
echo "Fresh:"
{last}
stop
start
echo "After the others:"
{others}
{last}
"""
_WHERE_TO_LOOK = {
    "acceptance": "Compare `timings.draft_n_accepted` and `timings.draft_n`.",
    "round-cost": "Compare `timings.predicted_ms`, over a few runs.",
    "decode": "Compare `timings.predicted_ms`, over a few runs.",
    "prefill": "Compare `timings.prompt_ms`, over a few runs.",
    "waiting": "Compare the whole request's time with `timings`, over a few runs.",
    "threads": "Compare `timings.predicted_ms`, with several threads and with `-t 1`.",
    "counts": "Compare `timings`, but for its times.",
    "output": "Compare `tokens`.",
    "broken": "It fails on the bad build alone.",
}
DROWSY_S = 2  # past its idle time, by which a server has gone to sleep
_MARK = "\0"  # around the name of a shell variable, inside a word


def completion_body(request: Request) -> dict[str, Any]:
    return {
        "prompt": request.ids,
        "n_predict": request.max_tokens,
        "return_tokens": True,
        "cache_prompt": request.cached,
        **(GREEDY if request.greedy else {}),
        **({} if request.coin_seed is None else COIN | {"seed": request.coin_seed}),
        **request.sampling,
        **({} if request.slot is None else {"id_slot": request.slot}),
        **({"stop": request.stop} if request.stop else {}),
        **({"grammar": f"root ::= {request.pattern}+"} if request.pattern else {}),
    }


def script_of(
    config: RunConfig, requests: Sequence[Request], title: str, portable: bool = False
) -> str:
    *earlier, last = requests
    shown = ["content", "tokens", "timings", "completion_probabilities"]
    asking = _line(last, {"response_fields": shown})
    steps = f"start\n{asking}\n"
    if earlier:
        steps = _TWICE.format(others="\n".join(map(_unseen, earlier)), last=asking)
    config = _portable(config) if portable else config
    comment = printable(title).replace("\n", " ")
    server = _launched(config) if config.command else _RUNNING
    return f"#!/bin/sh\n# {comment}\n{server}{_ASK}{steps}"


def _line(request: Request, more: dict[str, Any]) -> str:
    """The body is piped, since a deep prompt is too long to be an argument of curl."""
    prompt = request.ids or "Hello"  # a build that won't start has been sent none
    body, route = completion_body(request) | {"prompt": prompt} | more, ""
    if request.chat:
        body, route = {**request.chat, "max_tokens": request.max_tokens}, f" {replies.CHAT}"
    text = json.dumps(body, separators=(",", ":"))
    wait = f"sleep {request.idle_s + DROWSY_S:g}; " if request.idle_s else ""
    return f"{wait}printf %s {shlex.quote(text)} | ask @-{route}"


def _unseen(request: Request) -> str:
    hang_up = " 2>&1 | head -c 1000" if request.cancelled else ""
    background = " &" if request.alongside else ""
    return f"{_line(request, {'stream': request.cancelled})}{hang_up} >/dev/null{background}"


def _launched(config: RunConfig) -> str:
    """What was hidden comes from the environment, and a key that isn't there is made up."""
    needed = [name for name, value in config.environment.items() if value == HIDDEN]

    def from_environment(variable: str, value: str) -> str:
        needed.append(variable or f"HIDDEN_{len(needed) + 1}")
        return f"{_MARK}{needed[-1]}{_MARK}"

    variables = [f"{n}={v}" for n, v in config.environment.items() if v != HIDDEN or matters(n)]
    words = [*variables, *config.command]
    if not any("{port}" in word for word in words):
        words += ["--port", "{port}"]
    server = "exec env $stray " + " ".join(map(_quoted, masked(words, from_environment)))
    unknown = ", ".join(name for name in dict.fromkeys(needed) if name != API_KEY)
    note = f"These were not stored, so set them as they were: {unknown}"
    return _LAUNCHED.format(
        notes=f"echo {shlex.quote(note)} >&2\n" if unknown else "",
        server=f"cd {_quoted(config.folder)} && {server}" if config.folder else server,
    )


def _quoted(word: str) -> str:
    word = word.replace("{port}", f"{_MARK}port{_MARK}")
    parts = re.sub(r"(?<![^\s=:])~(?=[\\/]|$)", f"{_MARK}HOME{_MARK}", word).split(_MARK)
    quoted = (
        f'"${part}"' if at % 2 else shlex.quote(part) for at, part in enumerate(parts) if part
    )
    return "".join(quoted) or "''"


def without_pins(config: RunConfig) -> str:
    pinned = Arguments(config.command[: len(config.command) - len(config.extra_args)])
    places = ("-devd", "-ngld", "-td", "-tbd")
    kept = pinned.without(
        lambda f: f != "-m" and (f in places or not pinned.help.is_speculative(f))
    )
    return command_line([*kept, *config.extra_args])


def _portable(config: RunConfig) -> RunConfig:
    files = {file.name for file in (*config.target, *config.draft)}

    def short(word: str) -> str:
        return PurePath(word).name if PurePath(word).name in files else word

    variables = {name: short(value) for name, value in config.environment.items()}
    return replace(
        config,
        command=["llama" if "serve" in config.command[:2] else "llama-server"]
        + [short(word) for word in config.command[1:]],
        environment={n: value for n, value in variables.items() if not re.search(r"[\\/]", value)},
        folder=None,
    )


def what_to_compare(cause: str) -> str:
    return _WHERE_TO_LOOK[cause]
