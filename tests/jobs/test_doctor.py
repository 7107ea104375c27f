import json
from collections import namedtuple

import pytest

from pytest_specdec.errors import SpecdecError
from pytest_specdec.machine import device
from tests.support.lab import DRAFTER, write_gguf


def doctor(lab, *arguments):
    status, output = lab.specdec("doctor", *arguments)
    return status, " ".join(output.split())


def test_a_sound_suite_has_no_findings(lab):
    status, output = doctor(lab)
    assert status == 0
    assert output.endswith("Problems: 0. Warnings: 0.")
    assert len(lab.journal("timed")) == 1


@pytest.mark.parametrize(
    ("spoil", "status", "finding", "remedy"),
    [
        (lambda lab: lab.suite(DRAFTER + 'kind = "nope"'), 0, "will be absent", "newer build"),
        (
            lambda lab: write_gguf(lab.folder / "draft.gguf", vocabulary=999),
            1,
            "incompatible vocabularies",
            "own family",
        ),
        (
            lambda lab: write_gguf(lab.folder / "draft.gguf", "eagle3"),
            1,
            "is for kind eagle3",
            'Set kind = "eagle3"',
        ),
        (
            lambda lab: (lab.folder / "draft.gguf").write_bytes(b"GGUF"),
            1,
            "truncated",
            "fetch it again",
        ),
        (
            lambda lab: lab.prompts(3, {"id": "big", "prompt": "x" * 3000}),
            1,
            "1 of 4 prompts are over",
            "Raise `ctx`",
        ),
        (
            lambda lab: lab.build(agreement=0.0, spread=0.0),
            1,
            "alpha near zero",
            "made for this target",
        ),
        (lambda lab: lab.build(no_drafts=True), 1, "drafted nothing", "Check the drafter's kind"),
        (
            lambda lab: lab.build(wont_start_with="draft.gguf"),
            1,
            "'blk.0' is missing",
            "another build",
        ),
    ],
)
def test_each_finding_has_a_remedy(lab, spoil, status, finding, remedy):
    spoil(lab)
    found, output = doctor(lab)
    assert found == status
    assert finding in output
    assert remedy in output


def test_too_little_memory(lab, monkeypatch):
    monkeypatch.setattr(device, "free_ram", lambda: 10**8)
    assert "0.1 GB is free. Lower `ctx`" in doctor(lab)[1]


def test_too_little_disk_is_told_before_any_download(lab, monkeypatch):
    lab.suite(DRAFTER.replace("draft.gguf", "hf:some/repo/big.gguf"))
    monkeypatch.setattr(
        "pytest_specdec.engines.llamacpp.models.source.hub_file_size", lambda *_: 5 * 10**9
    )
    monkeypatch.setattr("shutil.disk_usage", lambda _: namedtuple("Usage", "free")(10**9))
    status, output = doctor(lab)
    assert status == 1
    assert "5.0 GB to download" in output
    assert "1.0 GB is free" in output
    with pytest.raises(SpecdecError, match=r"5\.0 GB of disk"):
        lab.run()


def test_hashes_are_compared_with_a_given_file(lab):
    lab.run()
    assert doctor(lab, "--hashes", lab.out / "model-hashes.json")[0] == 0
    (lab.folder / "theirs.json").write_text(json.dumps({"models/draft.gguf": {"sha256": "0" * 64}}))
    status, output = doctor(lab, "--hashes", "theirs.json")
    assert status == 1
    assert "draft.gguf has another hash" in output


def test_the_disk_that_downloads_go_to_is_the_one_checked(lab, monkeypatch):
    (hub := lab.folder / "hub").mkdir()
    lab.suite(DRAFTER.replace("draft.gguf", "hf:some/repo/big.gguf"))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(hub))
    monkeypatch.setattr(
        "pytest_specdec.engines.llamacpp.models.source.hub_file_size", lambda *_: 5 * 10**9
    )
    usage = namedtuple("Usage", "free")
    monkeypatch.setattr("shutil.disk_usage", lambda at: usage(10**9 if at == hub else 10**12))
    assert "1.0 GB is free" in doctor(lab)[1]
