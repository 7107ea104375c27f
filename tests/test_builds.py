"""Choosing and installing a build for the machine."""

import hashlib
import io
import json
import tarfile
import zipfile

import pytest

from pytest_specdec.errors import BuildError
from pytest_specdec.jobs.bisect import builds_between
from pytest_specdec.report.warnings import unused_vectors
from pytest_specdec.server import conda, device, github
from pytest_specdec.server.locate import find_build
from tests.support.lab import write_standin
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
    assert "AVX2" in unused_vectors("CPU : SSE3 = 1 | AVX2 = 0 |", ["AVX", "AVX2", "AVX512"])
    assert unused_vectors("CPU : AVX = 1 | AVX2 = 1 |", ["AVX", "AVX2", "AVX512"]) is None
