"""Score the product on every fault and path: python -m scripts.catalogue [WORD ...]

Only the cases that have every WORD in their name run, such as `vllm` or `openai`.
The stand-in's clock is virtual.
"""

import sys
from collections import Counter, defaultdict
from concurrent.futures import ProcessPoolExecutor
from unittest.mock import patch

from tabulate import tabulate

from scripts.common import scratch_lab
from tests.support import catalogue, engines


def outcome(case):
    with scratch_lab() as lab, patch("pytest_specdec.screen.Terminal.say"):
        return (engines if case[1].command in engines.ANSWERS else catalogue).run(lab, *case)


def main(words):
    every = [*catalogue.cases(), *engines.cases()]
    cases = [case for case in every if all(w in f"{case[0]} {case[1]}" for w in words)]
    scores, wrong = defaultdict(Counter), 0
    with ProcessPoolExecutor() as workers:
        for (fault, path), found in zip(cases, workers.map(outcome, cases), strict=True):
            scores[fault][found] += 1
            if catalogue.is_wrong(fault, path, found):
                wrong += 1
                print(f"{found}: {fault}, on {path}", file=sys.stderr, flush=True)
    rows = [
        [fault, own.total(), *(own[name] for name in catalogue.OUTCOMES)]
        for fault, own in scores.items()
    ]
    print(tabulate(rows, ["Fault", "Paths", *catalogue.OUTCOMES], tablefmt="github"))
    return bool(wrong)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
