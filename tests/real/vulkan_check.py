"""`check` on a real Vulkan build and Mesa's software device. Only `tox -e vulkan` runs it."""

import re

import pytest

from pytest_specdec.engines.llamacpp import build
from pytest_specdec.engines.llamacpp.locate import find_build
from tests.support.real import NEWEST

pytestmark = pytest.mark.real
MTP = ["-m", "hybrid-mtp.gguf", "-c", "512", "-t", "1", "--spec-type", "draft-mtp"]
MTP += ["--spec-draft-n-max", "2"]
LOG_THE_LAYERS = ["-lv", "4"]


def test_check_on_the_software_device(tiny, monkeypatch):
    # llama.cpp and we both leave it out otherwise, since it is slower than the CPU.
    monkeypatch.setenv("GGML_VK_VISIBLE_DEVICES", "0")
    monkeypatch.setattr(build, "_NOT_A_GPU", re.compile(r"^(BLAS|CPU)"))
    server = find_build(NEWEST, tiny.folder)
    assert server.gpus(), "This build lists no Vulkan device. See docs/machines.md."
    tiny.prompts(3)
    status, output = tiny.check("--max-tokens", 12, "--", server.binary, *MTP, *LOG_THE_LAYERS)
    assert status == 0, output
    cell = tiny.own()
    assert cell["lossless"] in ("identical", "near-tie"), output
    assert cell["draft_n_accepted"] > 0
    assert "llvmpipe" in tiny.read(f"runs/{cell['run']}/config.json")["hardware"]["gpus"][0]
    assert re.search(r"offloaded (\d+)/\1 layers to GPU", tiny.everything_stored())
