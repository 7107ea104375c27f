"""Each fault of `faulty.py`, crossed with what changes our path, and how the product scores."""

import json
import os
from dataclasses import dataclass
from itertools import product

from tests.support.faulty import FAULTS
from tests.support.lab import CELL, DRAFTER, DRAFTING, flat

TOOLS = [{"type": "function", "function": {"name": "f", "parameters": {"type": "object"}}}]
# The stand-in ends a reply to a prompt with "end" in it after 40 tokens.
ASKED = ["Go on", "Say more, then end", "And then"]
STOP_WORDS = [letter + end for letter in "etaoinshrd" for end in " ."]  # so that one is met
PLAIN_IN_TEXT = ("a wrong token", "cut short", "cut short, as if ended", "garbled text")
CAUGHT, UNSURE, FALSE_PASS, FALSE_ALARM, PASSED = OUTCOMES = (
    "caught",
    "couldn't tell",
    "false pass",
    "false alarm",
    "passed",
)


@dataclass(frozen=True)
class Path:
    command: str
    route: str
    sampled: bool
    tools: bool
    cached: bool
    servers: str

    def __str__(self):
        switches = [name for name in ("sampled", "tools", "cached") if getattr(self, name)]
        return "-".join([self.command, self.route, *switches, self.servers])


HEALTH = Path("health", "tokens", sampled=False, tools=False, cached=True, servers="swap")
BUMP = Path("bump", "tokens", sampled=False, tools=False, cached=True, servers="swap")


def paths():
    """Every path of `check`. Of the other commands', a half in which any two settings meet."""
    axes = ANSWERS, ("chat", "tokens"), *[(False, True)] * 3, ("together", "swap")
    for path in (Path(*own) for own in product(*axes)):
        if path.route == "tokens" and (path.tools or path.cached):
            continue
        if path.command in ("check", "tune") and not path.cached:  # as a client's requests go
            continue
        is_even = (path.sampled + path.tools + path.cached + (path.servers == "swap")) % 2 == 0
        if path.command == "tune":  # it chooses by itself whether to swap
            is_even = path.servers == "together" and path.sampled == path.tools
        if is_even or path.command == "check":
            yield path
    yield Path("gate", "tokens", False, False, False, "core")
    yield Path("gate", "chat", True, True, True, "core")


def applies(fault, path):
    """Only the gate passes or fails a time, and a stop word needs a chat request."""
    kind = FAULTS[fault].kind
    needs = {"sampled": path.sampled, "grammar": path.tools, "time": path.command == "gate"}
    needs["client"] = path.route == "chat"
    return needs.get(kind, True) and (path.route == "chat" or fault != "past a stop word")


def cases():
    """A fault of state needs the sequence of requests, which a sound server must pass too."""
    of_state = {"state": HEALTH, "bump": BUMP}
    others = [name for name, fault in FAULTS.items() if fault.kind not in of_state]
    crossed = [(fault, path) for fault in others for path in paths() if applies(fault, path)]
    crossed += [(name, of_state[own.kind]) for name, own in FAULTS.items() if name not in others]
    return crossed + [("none", path) for path in of_state.values()]


def write_traffic(lab, path, count=9):
    rows = []
    for index in range(count):
        text = f"{ASKED[index % 3]}: {index * 7919:x}{'abcdefghi'[index % 9]}"
        request = {"messages": [{"role": "user", "content": text}]}
        request |= {"stop": STOP_WORDS} if index % 3 == 2 else {}
        request |= {"tools": TOOLS} if path.tools else {}
        rows.append(request if path.route == "chat" else {"prompt": text})
    (lab.folder / "prompts.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))


def prepare_shared_core(lab):
    """A gate times a tiny model by whole replies."""
    os.truncate(lab.folder / "target.gguf", 2**21)


def run(lab, fault, path):
    """One of OUTCOMES."""
    write_traffic(lab, path)
    machine = {"module": "faulty", "journal": False, "noise_sd": 0.02 * (path.command == "gate")}
    machine["clock"] = 0.05 if FAULTS[fault].waits else 1  # waiting takes real time
    measure = f'servers = "{path.servers}"'
    if path.servers == "core":
        prepare_shared_core(lab)
        machine["module"], measure = "burning", "threads = 1"
    lab.build(fault=fault, **machine)
    lab.build("old", **machine)
    temperature = 0.8 * path.sampled
    decoding = f"max_tokens = 80\ntemperature = {temperature}\n"
    decoding += "prompt_cache = true" * path.cached
    tables = f"[measure]\n{measure}\n[gate]\nlaunches = 4\nprompts_per_launch = 5"
    lab.suite(DRAFTER, tables, decoding=decoding)
    command = ["--max-tokens", 80, "--", *DRAFTING, "--temp", temperature]
    if path in (HEALTH, BUMP):
        return scored(fault, (health if path == HEALTH else bump)(lab, fault))
    return scored(fault, ANSWERS[path.command](lab, path, command))


def scored(fault, answer):
    if FAULTS[fault].kind == "sound":
        return {"fail": FALSE_ALARM, "pass": PASSED}.get(answer, UNSURE)
    return {"fail": CAUGHT, "pass": FALSE_PASS}.get(answer, UNSURE)


def is_wrong(fault, path, outcome):
    """`unknown` is no way out: only where no test could tell is it the right answer."""
    return outcome in (FALSE_PASS, FALSE_ALARM) or (outcome == UNSURE and can_tell(fault, path))


def can_tell(fault, path):
    if fault == "rare stalls":  # a gate this short times too few rounds, and ends undecided
        return False
    if path.command == "openai-url":  # text alone shows neither a fair draw nor a late near-tie
        return not path.sampled and fault in PLAIN_IN_TEXT
    if path.command.startswith("vllm") and path.tools:  # its grammar can't be asked about
        return fault != "no grammar" and FAULTS[fault].kind != "sound"
    return True


def of_output(cell):
    if cell["lossless"] == "lossy" or cell["status"] == "failed":
        return "fail"
    return "unsure" if cell["lossless"] == "unknown" else "pass"


def check(lab, path, command):
    status, _ = lab.check("--servers", path.servers, *command)
    assert status == (of_output(lab.own()) == "fail")
    return of_output(lab.own())


def tune(lab, path, command):
    """The verdict on the drafter that it advises, or else on the present one."""
    _, output = lab.check("--k", 2, "--p-min", 0, "--budget", "4s", *command, command="tune")
    assert (lab.out / "tune.json").exists(), output
    advised = lab.read("tune.json")["targets"][0]
    confirmed = {c["id"]: c for c in lab.read("summary.json")["cells"] if c["campaign"] == "tune"}
    answer = of_output(confirmed[advised["choice"] if advised["drafter"] else "target-own"])
    return "pass" if answer == "fail" and advised["drafter"] else answer


def gate(lab, path, command):
    verdict = lab.gate(lab.folder / "old")[CELL]["verdict"]
    return {"regressed": "fail", "unchanged": "pass", "improved": "pass"}.get(verdict, "unsure")


def final(lab, path, command):
    return of_output(lab.run()[CELL])


def health(lab, fault):
    """A fault is caught only if its cause is named."""
    output = lab.check("--health", "--", *DRAFTING, "-c", 600, *FAULTS[fault].needs)[1]
    if set(lab.kinds()) - {"unprobed"} and FAULTS[fault].named in flat(output):
        return "fail"
    return "pass" if lab.own()["health"]["verdict"] == "sound" else "unsure"


def bump(lab, fault):
    words = ["--max-tokens", 16, "--", *DRAFTING, "-c", 600, *FAULTS[fault].needs]
    status, output = lab.check("--against", "old", "--seed", 1, *words, command="gate")
    is_named = FAULTS[fault].named in flat(output)
    return "fail" if status == 1 and is_named else "pass" if status == 0 else "unsure"


ANSWERS = {"check": check, "tune": tune, "gate": gate, "final": final}
