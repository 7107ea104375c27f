"""Choosing and installing a build for the machine."""

import hashlib
import io
import json
import os
import re
import subprocess
import tarfile
import zipfile

import pytest

from pytest_specdec.engines.llamacpp import conda, github
from pytest_specdec.engines.llamacpp.arguments import Arguments
from pytest_specdec.engines.llamacpp.locate import default_build, find_build
from pytest_specdec.engines.llamacpp.log import cpu_features
from pytest_specdec.engines.llamacpp.memory import memory_needed
from pytest_specdec.engines.llamacpp.models.source import Model
from pytest_specdec.errors import BuildError, UnreachableError
from pytest_specdec.jobs.bisect import builds_between
from pytest_specdec.machine import device
from pytest_specdec.report.answers.warnings import unused_vectors
from tests.support.lab import CELL, ROOT, write_gguf, write_standin
from tests.support.web import file_server

# The names in llama.cpp's release workflow.
ASSETS = [
    *(
        f"llama-b9222-bin-{name}.tar.gz"
        for name in (
            "macos-arm64",
            "macos-x64",
            "ubuntu-x64",
            "ubuntu-arm64",
            "ubuntu-vulkan-x64",
            "ubuntu-rocm-7.2-x64",
        )
    ),
    *(
        f"llama-b9222-bin-win-{name}.zip"
        for name in ("cpu-x64", "cpu-arm64", "cuda-12.4-x64", "cuda-13.3-x64", "vulkan-x64")
    ),
    *(f"cudart-llama-bin-win-cuda-{version}-x64.zip" for version in ("12.4", "13.3")),
]


@pytest.mark.parametrize(
    ("machine", "chosen"),
    [
        (("Darwin", "arm64", None, False), ["llama-b9222-bin-macos-arm64.tar.gz"]),
        (("Linux", "x86_64", None, False), ["llama-b9222-bin-ubuntu-x64.tar.gz"]),
        (("Linux", "aarch64", None, False), ["llama-b9222-bin-ubuntu-arm64.tar.gz"]),
        (("Linux", "x86_64", (12, 8), True), ["llama-b9222-bin-ubuntu-vulkan-x64.tar.gz"]),
        (
            ("Windows", "AMD64", (12, 8), True),
            ["llama-b9222-bin-win-cuda-12.4-x64.zip", "cudart-llama-bin-win-cuda-12.4-x64.zip"],
        ),
        (("Windows", "ARM64", None, True), ["llama-b9222-bin-win-cpu-arm64.zip"]),
        (("FreeBSD", "amd64", None, False), []),
    ],
)
def test_the_release_that_fits(machine, chosen):
    assert github.choose_assets(ASSETS, *machine) == chosen


@pytest.fixture
def publish(tmp_path, monkeypatch):
    """Serves releases on loopback."""
    monkeypatch.setattr("platform.system", lambda: "Linux")
    monkeypatch.setattr("platform.machine", lambda: "x86_64")
    program = write_standin(tmp_path / "source").read_bytes()
    releases = tmp_path / "site/repos/ggml-org/llama.cpp/releases"
    (releases / "tags").mkdir(parents=True)

    def add(number, member, suffix="tar.gz", digest=None):
        archive = tmp_path / "site" / f"llama-b{number}-bin-ubuntu-x64.{suffix}"
        if suffix == "zip":
            with zipfile.ZipFile(archive, "w") as zipped:
                zipped.writestr(member, program)
        else:
            with tarfile.open(archive, "w:gz") as tar:
                info = tarfile.TarInfo(member)
                info.size, info.mode = len(program), 0o755
                tar.addfile(info, io.BytesIO(program))
        digest = digest or f"sha256:{hashlib.sha256(archive.read_bytes()).hexdigest()}"
        asset = {
            "name": archive.name,
            "browser_download_url": f"{url}/{archive.name}",
            "digest": digest,
        }
        release = {"tag_name": f"b{number}", "assets": [asset]}
        (releases / "tags" / f"b{number}").write_text(json.dumps(release))
        (releases / "index.html").write_text(
            json.dumps([{"tag_name": "v1.0.0", "assets": []}, release])
        )
        return archive

    with file_server(tmp_path / "site") as url:
        monkeypatch.setenv("SPECDEC_GITHUB_API", url)
        yield add


@pytest.mark.parametrize(
    ("member", "suffix"), [("llama-b7/llama-server", "tar.gz"), ("build/bin/llama-server", "zip")]
)
def test_a_release_is_unpacked_and_cached(publish, tmp_path, member, suffix):
    archive = publish(7, member, suffix)
    build = find_build("github:latest", tmp_path)
    archive.unlink()
    assert (build.name, find_build("github:b7", tmp_path).id) == ("github:b7", build.id)


def test_a_bad_release_is_refused(publish, tmp_path):
    publish(1, "../../escaped")
    publish(2, "llama-server", digest="sha256:0")
    for number, message in (
        (1, "outside the destination"),
        (2, "published hash"),
        (3, "no release b3"),
    ):
        with pytest.raises(BuildError, match=message):
            find_build(f"github:b{number}", tmp_path)
    assert not list(tmp_path.parent.rglob("escaped"))


def test_a_range_of_named_builds(monkeypatch):
    monkeypatch.setattr(conda, "versions", lambda: [1, 5, 6, 9, 12])
    assert builds_between("conda:1", "conda:9") == ["conda:1", "conda:5", "conda:6", "conda:9"]
    assert builds_between("github:b7", "github:b9") == ["github:b7", "github:b8", "github:b9"]


@pytest.mark.parametrize(
    ("system", "machine", "cuda", "first"),
    [
        ("Darwin", "arm64", None, "mps"),
        ("Linux", "x86_64", (12, 9), "cuda"),
        ("Linux", "x86_64", None, "cpu"),
    ],
)
def test_the_conda_variant_that_fits(monkeypatch, system, machine, cuda, first):
    monkeypatch.setattr("platform.system", lambda: system)
    monkeypatch.setattr("platform.machine", lambda: machine)
    monkeypatch.setattr(conda, "cuda_version", lambda: cuda)
    assert conda.variants()[0] == first


def test_a_build_is_known_by_its_libraries_too(tmp_path):
    write_standin(tmp_path / "bin")
    (tmp_path / "lib").mkdir()
    ids = set()
    for content in ("one", "another"):
        (tmp_path / "lib" / "libggml-cpu.so.0").write_text(content)
        ids.add(find_build(str(tmp_path), tmp_path).id)
    assert len(ids) == 2


def test_unified_memory_counts_once(tmp_path, monkeypatch):
    listed = [
        "MTL0: Apple M2 Pro (21000 MiB, 21000 MiB free)",
        "BLAS: Accelerate (0 MiB, 0 MiB free)",
    ]
    build = find_build(str(write_standin(tmp_path, devices=listed)), tmp_path)
    monkeypatch.setattr(device, "free_ram", lambda: 9 * 10**9)
    assert device.Device.for_worker(build).free_bytes(build) == 9 * 10**9


def test_a_build_without_the_cpus_vector_instructions_is_named():
    assert "AVX2" in unused_vectors(
        cpu_features("CPU : SSE3 = 1 | AVX2 = 0 |"), ["AVX", "AVX2", "AVX512"]
    )
    assert (
        unused_vectors(cpu_features("CPU : AVX = 1 | AVX2 = 1 |"), ["AVX", "AVX2", "AVX512"])
        is None
    )


@pytest.fixture
def conda_forge(tmp_path, monkeypatch):
    """One cached build, 5, and no llama-server on PATH."""
    monkeypatch.setattr("shutil.which", lambda _: None)
    monkeypatch.setattr(conda, "latest", lambda: 5)
    write_standin(conda.place(5) / "bin")


def test_the_default_is_the_official_release(publish, conda_forge):
    publish(7, "llama-b7/llama-server")
    said = []
    assert default_build([], said.append).name == "github:b7"
    assert "official release" in said[0]


def test_without_github_the_default_is_conda_forge_and_says_why_it_matters(publish, conda_forge):
    said = []
    assert default_build([], said.append).name == "conda:5"
    assert "rarely pays" in said[0]


def test_a_project_keeps_the_build_that_its_results_are_from(lab, publish, conda_forge):
    lab.run(server="conda:5")
    publish(7, "llama-b7/llama-server")
    suite = lab.folder / "specdec.toml"
    suite.write_text(suite.read_text().replace('server = "build"', ""))
    assert lab.run()[CELL]["reused"]


def test_a_rate_limit_is_never_a_bad_build(lab, monkeypatch):
    def limited(*_):
        raise UnreachableError("403 rate limit exceeded")

    monkeypatch.setattr(github, "install", limited)
    assert (
        lab.specdec("gate", "--bisect-run", "--server", "github:b3", "--against", "build")[0] == 128
    )
    status, output = lab.specdec("bisect", "build", "github:b3", lab.build("slow", round_ms=50.0))
    assert status == 4
    assert "rate limit" in output


def test_a_range_without_a_number_is_told(lab):
    status, output = lab.specdec("bisect", "conda:", "conda:9222")
    assert status == 4
    assert "two numbered builds" in output


def test_cuda_13_is_not_for_a_card_that_it_dropped():
    chosen = [
        github.choose_assets(ASSETS, "Windows", "AMD64", (13, 3), True, card)[0]
        for card in ((6, 1), (8, 9))
    ]
    assert [name.split("-")[5] for name in chosen] == ["12.4", "13.3"]


@pytest.mark.parametrize(("finds_a_gpu", "backend"), [(True, "cuda-12.8"), (False, "vulkan")])
def test_the_cuda_runtime_goes_beside_the_program_and_vulkan_is_the_fallback(
    monkeypatch, finds_a_gpu, backend
):
    def fetch(asset, folder):
        inner = folder / asset["name"].removesuffix(".tar.gz")
        inner.mkdir(parents=True)
        (inner / ("libcudart.so" if "cudart" in inner.name else "llama-server")).touch()

    names = [
        f"{start}-bin-ubuntu-{kind}-x64.tar.gz"
        for start, kind in (
            ("llama-b9", "cuda-12.8"),
            ("cudart-llama-b9", "cuda-12.8"),
            ("llama-b9", "vulkan"),
        )
    ]
    monkeypatch.setattr("platform.system", lambda: "Linux")
    monkeypatch.setattr("platform.machine", lambda: "x86_64")
    monkeypatch.setattr(github, "cuda_version", lambda: (12, 9))
    monkeypatch.setattr(github, "_get", lambda _: {"assets": [{"name": name} for name in names]})
    monkeypatch.setattr(github, "_fetch", fetch)
    (program,) = github.install(9, lambda _: finds_a_gpu).rglob("llama-server")
    assert backend in program.parent.name
    assert program.with_name("libcudart.so").exists() == finds_a_gpu


def test_a_ggml_that_is_installed_apart_counts(tmp_path, monkeypatch):
    write_standin(tmp_path / "llama")
    (tmp_path / "ggml").mkdir()
    lister = tmp_path / "otool"
    lister.write_text(f"#!/bin/sh\necho '  {tmp_path}/ggml/libggml.0.dylib (version 0)'\n")
    lister.chmod(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path}:{os.environ['PATH']}")
    ids = set()
    for content in ("one", "another"):
        (tmp_path / "ggml" / "libggml-metal.so").write_text(content)
        ids.add(find_build("llama", tmp_path).id)
    assert len(ids) == 2


def test_a_fork_whose_help_exits_with_1_is_taken(tmp_path):
    assert find_build(str(write_standin(tmp_path, help_status=1)), tmp_path).help.first("-md")


@pytest.mark.parametrize("name", ["AMD Ryzen 9 7950X (RADV RAPHAEL)", "Intel(R) Arc(TM) 140V GPU"])
def test_an_integrated_gpu_is_left_out_beside_a_card(tmp_path, name):
    listed = [f"Vulkan0: {name} (9 MiB, 9 MiB free)", "Vulkan1: Radeon RX 7900 (9 MiB, 9 MiB free)"]
    build = find_build(str(write_standin(tmp_path, devices=listed)), tmp_path)
    assert [gpu.name for gpu in build.gpus()] == ["Vulkan1"]


def test_threads_leave_out_efficiency_cores_and_hyperthreads(tmp_path, monkeypatch):
    monkeypatch.setattr("platform.system", lambda: "Linux")
    monkeypatch.setattr(device, "SYSTEM", tmp_path)
    for cpu, siblings in enumerate(["0-1", "0-1", "2-3", "2-3", "4", "5", "6", "7"]):
        (folder := tmp_path / f"system/cpu/cpu{cpu}/topology").mkdir(parents=True)
        (folder / "thread_siblings_list").write_text(siblings)
    assert device.fast_cores(tuple(range(8))) == 6
    (tmp_path / "cpu_atom").mkdir()
    (tmp_path / "cpu_atom" / "cpus").write_text("4-7\n")
    assert device.fast_cores(tuple(range(8))) == 2


@pytest.mark.parametrize(
    ("architecture", "args", "share"),
    [
        ("llama", "-ctk q8_0 -ctv q8_0", 8.5 / 16),
        ("llama", "-ngl 12", 1 / 4),
        ("gemma3", "", 1 / 6 + 5 / 6 * 1536 / 131072),
        ("gemma3", "--swa-full", 1),
    ],
)
def test_the_memory_estimate_follows_the_model_and_its_arguments(
    tmp_path, architecture, args, share
):
    sizes = {"block_count": 48, "attention__head_count": 8, "attention__key_length": 256}
    path = write_gguf(tmp_path / "m.gguf", architecture, attention__sliding_window=1024, **sizes)
    needed = memory_needed([Model.open([path])], Arguments(f"-c 131072 {args}".split()), True)
    assert needed.device - 400e6 == pytest.approx(share * 4 * 131072 * 48 * 8 * 256, rel=1e-3)


def test_experts_on_the_cpu_take_no_room_on_the_gpu(tmp_path):
    model = Model.open([write_gguf(tmp_path / "m.gguf", tensors=("attn", "ffn_up_exps"))])
    needed = memory_needed([model], Arguments(["-cmoe"]), True)
    assert needed.host == pytest.approx(1.05 * model.bytes / 2)


def test_a_stable_release_stands_for_the_build_that_it_names(publish, tmp_path):
    publish(7, "llama-b7/llama-server")
    (tmp_path / "site/tag.txt").write_text("b7\n")
    url = f"{os.environ['SPECDEC_GITHUB_API']}/tag.txt"
    release = {"assets": [{"name": "nightly-tag.txt", "browser_download_url": url}]}
    (tmp_path / "site/repos/ggml-org/llama.cpp/releases/tags/v0.3.0").write_text(
        json.dumps(release)
    )
    assert find_build("github:v0.3.0", tmp_path).name == "github:b7"
    for workflow in (ROOT / "examples/workflows").glob("*.yml"):
        for command in re.findall(r"tr -cd '.*?'", workflow.read_text()):
            assert subprocess.check_output(command, shell=True, input=b"v0.3.0\r\n") == b"v0.3.0"
