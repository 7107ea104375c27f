"""The rules that compare two servers' ways through one sequence, and the sequence itself."""

import random
from dataclasses import replace

import pytest

from pytest_specdec.analysis.faults.sequence import Exchange, suspects
from pytest_specdec.records import Failure, Record
from tests.support.lab import DRAFTING, flat, write_standin

REPLY = Record(
    prompt="p",
    block="",
    launch="",
    content="a",
    tokens=[1, 2],
    prompt_n=10,
    prompt_ms=1,
    predicted_n=40,
    predicted_ms=1,
    token_count=40,
    draft_n=30,
    draft_n_accepted=20,
)
SILENT = replace(REPLY, draft_n=0, draft_n_accepted=0)


def kinds(*pairs):
    exchanges = [Exchange(what="", ours=ours, theirs=theirs) for ours, theirs in pairs]
    found = suspects(exchanges, "old", other_drafts=True, remembers=False, same_settings=True)
    return [suspect.kind for suspect in found]


@pytest.mark.parametrize(
    ("ours", "theirs", "expected"),
    [
        (SILENT, REPLY, ["stops-drafting"]),
        (replace(SILENT, tokens=[1, 3]), REPLY, []),
        (replace(SILENT, among_others=True), REPLY, []),
        (Failure("", "error", "500"), REPLY, ["errors"]),
        (Failure("", "error", "500"), Failure("", "error", "500"), []),
        (Failure("", "over_context", "too long"), REPLY, []),
        (Failure("", "crash", "abort"), Failure("", "error", "500"), ["errors"]),
    ],
)
def test_only_what_differs_for_the_same_reply_is_suspect(ours, theirs, expected):
    assert kinds((ours, theirs)) == expected


@pytest.mark.parametrize(
    ("ours", "theirs", "least", "most"),
    [(0.1, 0.1, 0, 0.01), (0.5, 0.5, 0, 0.01), (0.75, 0, 0.97, 1)],
)
def test_replies_that_change_among_others_convict_only_one_sidedly(ours, theirs, least, most):
    rng = random.Random(3)

    def sixteen_overlaps():
        for name in map(str, range(16)):
            alone = replace(SILENT, content=name)
            yield alone, alone
            yield [
                replace(alone, users=2, tokens=[1, 2 + (rng.random() < chance)])
                for chance in (ours, theirs)
            ]

    assert least <= sum(bool(kinds(*sixteen_overlaps())) for _ in range(300)) / 300 <= most


@pytest.mark.sequence
def test_a_smaller_context_is_no_fault_of_the_output(lab):
    lab.build(drafter_takes_ctx=200)
    output = lab.check("--health", "--", *DRAFTING, "-c", 512)[1]
    assert not {"history", "errors"} & set(lab.kinds()), output


@pytest.mark.sequence
@pytest.mark.slow
def test_the_same_seed_gives_the_same_requests_and_a_finding_names_it(lab, monkeypatch):
    monkeypatch.setattr("pytest_specdec.measure.sequence.hunt._SHRINKING_TRIES", 0)
    lab.build(module="faulty", fault="an error at the end of the context")

    def requests(seed):
        output = lab.check("--health", "--fresh", "--seed", seed, "--", *DRAFTING, "-c", 300)[1]
        assert f"The seed was {seed}." in flat(output)
        script = max(lab.out.rglob("errors.sh"), key=lambda path: path.stat().st_mtime)
        return [line for line in script.read_text().splitlines() if "n_predict" in line]

    assert requests(5) == requests(5) != requests(6)


@pytest.mark.sequence
@pytest.mark.slow
def test_a_hang_of_two_requests_at_once_holds_the_build(lab):
    write_standin(lab.folder / "old", "faulty")
    new = write_standin(lab.folder / "build", "faulty", fault="hangs")
    fault = 'FAULTS["hangs"] = Fault("bump", when=lambda now: now.overlaps, hangs=True,'
    fault += " awaits_others=True)"
    new.write_text(
        new.read_text().replace("import main\n", f"import FAULTS, Fault, main\n{fault}\n")
    )
    lab.suite(target='model = "target.gguf"\nargs = ["-np", "2"]', tables="[measure]\ntimeout = 2")
    status, output = lab.specdec("gate", "--against", "old", "--budget", 14, "--out", lab.out)
    assert status == 1, output
    assert "the server hung" in flat(output)
