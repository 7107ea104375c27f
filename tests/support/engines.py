"""Stand-in installs of the other engines, and the catalogue of faults on each."""

import json
import sys
from contextlib import contextmanager
from itertools import product

from tests.support import catalogue
from tests.support.faulty import FAULTS
from tests.support.lab import ROOT, serving

PLAIN = ["env/bin/vllm", "serve", "model"]
EAGLE = {"method": "eagle3", "model": "head", "num_speculative_tokens": 3}
DRAFTING = [*PLAIN, "--speculative-config", json.dumps(EAGLE)]


def install(lab, name="env", module="standin_vllm", program="vllm", **truth):
    path = lab.folder / name / "bin" / program
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(
        f"#!{sys.executable} -S\nimport sys\nsys.path.insert(0, {str(ROOT)!r})\n"
        f"from tests.support.{module} import main\nmain({truth!r})\n"
    )
    path.chmod(0o755)
    return path


@contextmanager
def vllm_urls(*flags):
    with serving(*DRAFTING, *flags) as url, serving(*PLAIN, *flags) as baseline:
        yield ["--url", url, "--baseline-url", baseline]


@contextmanager
def text_urls(lab, baseline=None, **truth):
    """`baseline` is what is true of that server alone."""
    drafting = install(lab, "text", "standin_openai", "server", **truth)
    plain = install(lab, "plain", "standin_openai", "server", **truth | (baseline or {}))
    with serving(drafting, "--draft-model") as url, serving(plain) as baseline_url:
        yield ["--url", url, "--baseline-url", baseline_url]


def paths():
    for command, sampled, tools in product(ANSWERS, (False, True), (False, True)):
        servers = "swap" if sampled == tools and "url" not in command else "together"
        yield catalogue.Path(command, "chat", sampled, tools, True, servers)


def applies(fault, path):
    kind = FAULTS[fault].kind
    needs = {"sampled": path.sampled, "grammar": path.tools, "time": path.command == "vllm-gate"}
    return needs.get(kind, kind not in ("state", "client"))  # those are of llama.cpp's stand-in


def cases():
    return [(fault, path) for fault in FAULTS for path in paths() if applies(fault, path)]


def run(lab, fault, path):
    """One of `catalogue.OUTCOMES`."""
    catalogue.write_traffic(lab, path, count=6)
    samplers = {"temperature": 0.8 * path.sampled, "top_p": 0.95, "top_k": 20}
    truth = {"journal": False, "samplers": samplers, "heat": samplers["temperature"]}
    truth["noise_sd"] = 0.02 * (path.command == "vllm-gate")
    truth["clock"] = 0.05 if FAULTS[fault].waits else 1
    install(lab, fault=fault, **truth)
    install(lab, "old", **truth)
    return catalogue.scored(fault, ANSWERS[path.command](lab, path, truth | {"fault": fault}))


def vllm_check(lab, path, truth):
    return catalogue.check(lab, path, ["--max-tokens", 80, "--", *DRAFTING])


def vllm_url(lab, path, truth):
    with vllm_urls("--enable-scale-out", "--enable-per-request-metrics") as urls:
        return catalogue.check(lab, path, ["--max-tokens", 80, *urls])


def vllm_gate(lab, path, truth):
    (lab.folder / "specdec.toml").write_text(
        'name = "lab"\n[decoding]\nmax_tokens = 80\n[prompts]\nsets = "prompts.jsonl"\n'
        f'[measure]\nservers = "{path.servers}"\n[gate]\nlaunches = 4\nprompts_per_launch = 5\n'
        f'[[target]]\nname = "t"\ncommand = {json.dumps(DRAFTING)}\n'
    )
    verdict = lab.gate(lab.folder / "old")["t-own"]["verdict"]
    return {"regressed": "fail", "unchanged": "pass", "improved": "pass"}.get(verdict, "unsure")


def openai_url(lab, path, truth):
    with text_urls(lab, **truth) as urls:
        return catalogue.check(lab, path, ["--max-tokens", 80, *urls])


ANSWERS = {
    "vllm-check": vllm_check,
    "vllm-url": vllm_url,
    "vllm-gate": vllm_gate,
    "openai-url": openai_url,
}
